"""Tracks the slots that a queue can measure on, and how much work each has room for."""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from farm.cluster.protocol import Worker
from farm.hardware.classes import HardwareClass
from farm.hardware.slots import Slot

BATCHES_PER_SLOT = 2  # one is built while the other is timed
_SMALLEST_BATCH = 8


class WorkerSlot(NamedTuple):
    """Names one slot of one worker."""

    worker: Worker
    slot: Slot


class QueueSlots:
    """Holds the slots of one class on the workers that serve a queue, and the batch size that suits them.

    `load` counts the candidates at each slot. All queues share it, since several tuners may use one slot.
    """

    def __init__(self, hardware: HardwareClass, load: Counter[WorkerSlot]) -> None:
        self._hardware, self._load = hardware, load
        self.all: list[WorkerSlot] = []
        self.nodes: frozenset[str] = frozenset()  # that could serve the queue, whether or not a slot is held there
        self.workers: list[Worker] = []  # that hold a slot
        self.cores = 0  # that those workers hold
        self.batch_size = _SMALLEST_BATCH

    def __len__(self) -> int:
        return len(self.all)

    def set_workers(self, workers: Iterable[Worker]) -> None:
        workers = list(workers)
        self.nodes = frozenset(worker.node_id for worker in workers)
        self.all = [WorkerSlot(worker, slot) for worker in workers for slot in worker.slots(self._hardware)]
        self.workers = list(dict.fromkeys(each.worker for each in self.all))
        self.cores = sum(worker.cores for worker in self.workers)
        if workers:
            # A batch gives every core a build. A GPU times while all of those build, so it needs half as many again.
            inventory = workers[0].inventory
            cores_per_slot = len(inventory.cores) // len(inventory.slots(self._hardware))
            builds = cores_per_slot * 3 // 2 if self._hardware.kind == "cuda" else cores_per_slot
            self.batch_size = max(_SMALLEST_BATCH, builds)

    @property
    def capacity(self) -> int:
        """Returns how many candidates all the slots can hold at once."""
        return BATCHES_PER_SLOT * self.batch_size * len(self.all)

    @property
    def total_load(self) -> int:
        return sum(self._load[slot] for slot in self.all)

    def room_at(self, slot: WorkerSlot) -> int:
        return BATCHES_PER_SLOT * self.batch_size - self._load[slot]

    def open_slot(self) -> WorkerSlot | None:
        """Returns the least loaded slot, if it has room for half a batch. Less is not worth a call."""
        slot = min(self.all, key=self._load.__getitem__)
        return slot if 2 * self.room_at(slot) >= self.batch_size else None
