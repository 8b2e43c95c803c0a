"""Keeps the processes that a worker runs on its cores and GPUs, and ends those on devices that it gives back."""

import threading
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from farm.hardware.classes import HardwareClass
from farm.hardware.cpu import Core
from farm.hardware.slots import Inventory, Slot
from farm.tuners.protocol import Site
from farm.tuners.registry import tuner_named
from farm.worker.core_pool import CorePool
from farm.worker.processes import ProcessFactory
from farm.worker.timing import SlotTimer


class Devices:
    """Makes a fork server for each tuner and class, and a timer for each slot, at their first use. It is thread-safe.

    It uses the whole inventory, until `hold` names a part of it.
    """

    def __init__(self, inventory: Inventory, root: Path, scratch: Path) -> None:
        self._inventory, self._root, self._scratch = inventory, root, scratch
        self._held: Sequence[Slot] | None = None
        self.pool = CorePool(inventory.cores)
        self._mutex = threading.RLock()
        self._factories: dict[tuple[str, HardwareClass], ProcessFactory] = {}  # by tuner and class
        self._timers: dict[Slot, SlotTimer] = {}
        self._usable = inventory  # with only the cores and GPUs that are held

    def slots(self, hardware: HardwareClass) -> list[Slot]:
        """Returns the class's slots that may be used. Discovery, builds and searches see the GPU of the first."""
        if self._held is None:
            return self._inventory.slots(hardware)
        return [slot for slot in self._held if slot.hardware == hardware]

    def hold(self, slots: Sequence[Slot], cores: Sequence[Core]) -> None:
        """Uses only these slots and cores from now on. Returns once no process runs on another, or has its GPU open.

        No call may be under way on a slot that is left out, nor on its class if it was the last or the first GPU.
        """
        gpus = tuple(slot.gpu for slot in slots if slot.gpu)
        with self._mutex:
            self._held = slots
            self._usable = replace(self._inventory, cores=tuple(cores), gpus=gpus)
            timers = [self._timers.pop(slot) for slot in set(self._timers).difference(slots)]
            self._exclude_host_cores()
            factories = dict(self._factories)
        for timer in timers:
            timer.close()
        for (_, hardware), factory in factories.items():
            if remaining := self.slots(hardware):
                factory.first_slot = remaining[0]
            else:
                self.pool.end_idle(factory)
        self.pool.set_cores(cores)

    def timer(self, slot: Slot) -> SlotTimer:
        with self._mutex:
            if slot not in self._timers:
                self._timers[slot] = SlotTimer(slot, self.pool)
                self._exclude_host_cores()
            return self._timers[slot]

    def gpu_timers(self, hardware: HardwareClass) -> list[SlotTimer]:
        """Returns the timers of the class's GPUs that may be used."""
        with self._mutex:
            return [self.timer(slot) for slot in self.slots(hardware) if slot.gpu]

    def factory(self, tuner: str, hardware: HardwareClass) -> ProcessFactory:
        with self._mutex:
            if (tuner, hardware) not in self._factories:
                site = Site(hardware, self._root, self._scratch / hardware.name)
                site.scratch.mkdir(exist_ok=True)
                self._factories[tuner, hardware] = ProcessFactory(tuner_named(tuner), site, self.slots(hardware)[0])
            return self._factories[tuner, hardware]

    def close(self) -> None:
        for factory in list(self._factories.values()):
            factory.close()

    def _exclude_host_cores(self) -> None:
        self.pool.exclude([core for slot in self._timers for core in self._usable.reserved_cores(slot)])
