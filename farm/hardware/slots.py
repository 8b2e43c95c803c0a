"""Lists a node's hardware, and divides it into the slots on which candidates are timed."""

import os
import socket
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

from farm.hardware.classes import INTERPRETER, HardwareClass, parse_class, selector_kind
from farm.hardware.cpu import Core, class_of_cores, core_order, timed_cores, usable_cores
from farm.hardware.cuda_toolkit import compile_problem
from farm.hardware.gpus import Gpu, visible_gpus


@dataclass(frozen=True)
class Slot:
    """Holds the devices that one timing needs to itself: a core for each thread, or a GPU and its host core."""

    hardware: HardwareClass
    cores: tuple[Core, ...]
    gpu: Gpu | None = None

    @property
    def device(self) -> str:
        """Returns the name that records give this slot."""
        return self.gpu.uuid if self.gpu else "cores " + ",".join(str(core.cpu) for core in self.cores)


def lock_names(cores: Sequence[Core], gpu: Gpu | None = None) -> list[str]:
    """Returns the names under which every process on the host locks these devices."""
    return [f"core-{core.identity}" for core in cores] + ([gpu.uuid] if gpu else [])


@dataclass(frozen=True)
class Inventory:
    """Holds the cores and GPUs that a node may use."""

    name: str
    cpu: HardwareClass  # with its default threads
    cores: tuple[Core, ...]
    gpus: tuple[Gpu, ...]
    offers: tuple[str, ...] = ()  # the selectors in FARM_HARDWARE; if there are any, no other class has a slot
    cannot_compile: tuple[tuple[HardwareClass, str], ...] = ()  # GPUs that TVM cannot compile for here, and why

    def classes(self, selector: str | None = None, threads: Sequence[int] | None = None) -> list[HardwareClass]:
        """Returns the classes that a selector means on this node, or with none, all but the interpreter.

        The CPU gives one class for each count in `threads`. A class that has no slot here is left out.
        """
        known = [self.cpu.with_threads(count) for count in threads or [self.cpu.threads]]
        known += [gpu.hardware for gpu in self.gpus]
        if selector and selector.startswith("cpu-"):
            known = [self.cpu.with_threads(parse_class(selector).threads)]
        elif selector == "interpreter":
            known = [INTERPRETER]
        wanted = (hardware for hardware in dict.fromkeys(known) if not selector or hardware.matches(selector))
        return [hardware for hardware in wanted if self.slots(hardware)]

    def slots(self, hardware: HardwareClass) -> list[Slot]:
        """Returns the node's slots for a class. Those of a CPU share no core.

        Each lies within one NUMA node, unless it takes several whole ones, or all the cores.
        """
        if self.offers and not any(map(hardware.matches, self.offers)):
            return []
        if hardware.kind == "cuda":
            hosts = zip(self.gpus, self._host_cores(), strict=True)
            return [Slot(hardware, (core,), gpu) for gpu, core in hosts if gpu.hardware == hardware]
        if hardware not in (INTERPRETER, self.cpu.with_threads(hardware.threads)):
            return []
        size, timed = hardware.threads, tuple(timed_cores(self.cores))
        numa_nodes = [tuple(cores) for _, cores in groupby(timed, key=lambda core: core.numa_node)]
        largest = max(map(len, numa_nodes), default=1)
        if size == len(timed) or (size > largest and size % largest == 0):
            numa_nodes = [timed]
        return [
            Slot(hardware, cores[start : start + size])
            for cores in numa_nodes
            for start in range(0, len(cores) - size + 1, size)
        ]

    def compile_problem(self, hardware: HardwareClass) -> str | None:
        """Returns why TVM cannot compile for one of the node's classes, with the remedy, or None if it can."""
        return dict(self.cannot_compile).get(hardware)

    def reserved_cores(self, slot: Slot) -> tuple[Core, ...]:
        """Returns the cores that build nothing once the slot is in use: a GPU's host core, if enough are left."""
        return slot.cores if slot.gpu and len(self.cores) > 3 * len(self.gpus) else ()

    def _host_cores(self) -> list[Core]:
        """Returns the core that launches each GPU's kernels, counting back from the last timed core."""
        timed = timed_cores(self.cores)
        return [timed[-1 - index % len(timed)] for index in range(len(self.gpus))]


def take_inventory(cpus: int | None = None, gpus: int | None = None, skipped_cpus: int = 0) -> Inventory:
    """Probes this machine, and keeps at most the `cpus` and `gpus` that Ray was told that the node has.

    `skipped_cpus` counts the cores of other nodes on the same host, so that nodes get different cores if enough exist.
    """
    cores = usable_cores()
    first = skipped_cpus % len(cores)
    cores = sorted((cores[first:] + cores[:first])[:cpus], key=core_order)
    offers = tuple(filter(None, os.environ.get("FARM_HARDWARE", "").replace(" ", "").split(",")))
    for selector in offers:
        selector_kind(selector)  # raises InputError for a misspelt one
    devices = () if gpus == 0 else tuple(visible_gpus()[:gpus])
    problems = {gpu.hardware: compile_problem(gpu.hardware.capability) for gpu in devices}
    return Inventory(
        name=os.environ.get("FARM_NODE") or socket.gethostname(),
        cpu=class_of_cores(cores),
        cores=tuple(cores),
        gpus=devices,
        offers=offers,
        cannot_compile=tuple((hardware, why) for hardware, why in problems.items() if why),
    )
