"""A node's hardware, and the disjoint slots that each class cuts it into."""

import os
import socket
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

from farm.hardware.classes import INTERPRETER, HardwareClass, parse_class, selector_kind
from farm.hardware.cpu import Core, cpu_class, default_threads, usable_cores
from farm.hardware.gpus import Gpu, visible_gpus


@dataclass(frozen=True)
class Slot:
    hardware: HardwareClass
    cores: tuple[Core, ...]
    gpu: Gpu | None = None

    @property
    def device(self) -> str:
        return self.gpu.uuid if self.gpu else "cores " + ",".join(str(core.cpu) for core in self.cores)


def lock_names(cores: Sequence[Core], gpu: Gpu | None = None) -> list[str]:
    return [f"core-{core.identity}" for core in cores] + ([gpu.uuid] if gpu else [])


@dataclass(frozen=True)
class Inventory:
    name: str
    cpu: HardwareClass  # with its default threads
    cores: tuple[Core, ...]
    gpus: tuple[Gpu, ...]
    offers: tuple[str, ...] = ()  # selectors that limit what this node is used for

    def classes(self, selector: str | None = None, threads: Sequence[int] | None = None) -> list[HardwareClass]:
        """The classes that a campaign's selector means here. With none, every real one."""
        known = [self.cpu.with_threads(count) for count in threads or [self.cpu.threads]]
        known += [gpu.hardware for gpu in self.gpus]
        if selector and selector.startswith("cpu-"):
            known = [self.cpu.with_threads(parse_class(selector).threads)]
        elif selector == "interpreter":
            known = [INTERPRETER]
        wanted = (hardware for hardware in dict.fromkeys(known) if not selector or hardware.matches(selector))
        return [hardware for hardware in wanted if self.slots(hardware)]

    def slots(self, hardware: HardwareClass) -> list[Slot]:
        if self.offers and not any(map(hardware.matches, self.offers)):
            return []
        if hardware.kind == "cuda":
            hosts = zip(self.gpus, self._gpu_hosts(), strict=True)
            return [Slot(hardware, (core,), gpu) for gpu, core in hosts if gpu.hardware == hardware]
        if hardware not in (INTERPRETER, self.cpu.with_threads(hardware.threads)):
            return []
        size = hardware.threads
        numa_nodes = [tuple(cores) for _, cores in groupby(self.cores, key=lambda core: core.numa_node)]
        return [
            Slot(hardware, cores[start : start + size])
            for cores in numa_nodes
            for start in range(0, len(cores) - size + 1, size)
        ]

    def spared_cores(self, slot: Slot) -> tuple[Core, ...]:
        """Those that build nothing once the slot is in use: a GPU's host core, where enough others are left."""
        return slot.cores if slot.gpu and len(self.cores) > 3 * len(self.gpus) else ()

    def _gpu_hosts(self) -> list[Core]:
        return [self.cores[-1 - index % len(self.cores)] for index in range(len(self.gpus))]


def take_inventory(cpus: int | None = None, gpus: int | None = None, skipped_cpus: int = 0) -> Inventory:
    """Probes this machine, within what Ray was told that the node has.

    `skipped_cpus` belong to other nodes on the same host, so that these get different cores where there are enough.
    """
    cores = usable_cores()
    first = skipped_cpus % len(cores)
    cores = sorted((cores[first:] + cores[:first])[:cpus], key=lambda core: (core.numa_node, core.cpu))
    offers = tuple(filter(None, os.environ.get("FARM_HARDWARE", "").replace(" ", "").split(",")))
    for selector in offers:
        selector_kind(selector)
    return Inventory(
        name=os.environ.get("FARM_NODE") or socket.gethostname(),
        cpu=cpu_class(default_threads(cores)),
        cores=tuple(cores),
        gpus=() if gpus == 0 else tuple(visible_gpus()[:gpus]),
        offers=offers,
    )
