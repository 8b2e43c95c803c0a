"""Tracks the slots that a queue can measure on, and how much work each has room for."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from farm.cluster.protocol import Worker
from farm.hardware.classes import HardwareClass
from farm.hardware.slots import Slot

_SMALLEST_BATCH = 8
_MANY_SLOTS, _VERY_MANY_GPUS = 64, 400


class WorkerSlot(NamedTuple):
    """Names one slot of one worker."""

    worker: Worker
    slot: Slot


class SlotLoads:
    """Counts the candidates at each slot. All queues share it, since several tuners may use one slot."""

    def __init__(self) -> None:
        self.counts: Counter[WorkerSlot] = Counter()
        self.watchers: list[QueueSlots] = []

    def add(self, slot: WorkerSlot, candidates: int) -> None:
        load = self.counts[slot] = self.counts[slot] + candidates
        for watcher in self.watchers:
            watcher.note_load(slot, load - candidates, load)


class QueueSlots:
    """Holds the slots of one class on the workers that serve a queue, and the batch size that suits them."""

    def __init__(self, hardware: HardwareClass, load: SlotLoads) -> None:
        self._hardware, self._load = hardware, load.counts
        load.watchers.append(self)
        self._by_load: defaultdict[int, dict[WorkerSlot, None]] = defaultdict(dict)  # longest at that load first
        self.total_load = 0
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
        self._by_load.clear()
        for slot in self.all:
            self._by_load[self._load[slot]][slot] = None
        self.total_load = sum(load * len(slots) for load, slots in self._by_load.items())
        self.workers = list(dict.fromkeys(each.worker for each in self.all))
        self.cores = sum(worker.cores for worker in self.workers)
        if workers:
            # A batch gives every core a build. A GPU times while all of those build, so it needs half as many again.
            inventory = workers[0].inventory
            cores_per_slot = len(inventory.cores) // len(inventory.slots(self._hardware))
            is_gpu = self._hardware.kind == "cuda"
            builds = cores_per_slot * 3 // 2 if is_gpu else cores_per_slot
            # A call costs the driver as much as a dozen records do, so the more slots, the larger the batches.
            factor = 4 if is_gpu and len(self.all) > _VERY_MANY_GPUS else 2 if self.are_many else 1
            self.batch_size = max(_SMALLEST_BATCH, builds) * factor

    @property
    def capacity(self) -> int:
        """Returns how many candidates all the slots can hold at once."""
        return self._most_load * len(self.all)

    @property
    def are_many(self) -> bool:
        """Says whether there are so many that the driver's own time matters, and it should do less for each trial."""
        return len(self.all) > _MANY_SLOTS

    @property
    def lookahead(self) -> int:
        """Returns how many candidates may be asked for beyond what the slots hold, so that none waits for a searcher.

        A searcher uses one core, so slots with large batches need several tasks to propose at once.
        """
        return self.batch_size * max(self.batch_size // 4, 2 * len(self.all) if self.are_many else 0)

    @property
    def _most_load(self) -> int:
        """Returns how many candidates a slot holds: a batch that is being timed, and one that is being built.

        Where batches return whole, a third is timed while the second waits for its slowest build.
        """
        return (3 if self.are_many else 2) * self.batch_size

    def note_load(self, slot: WorkerSlot, before: int, after: int) -> None:
        if slot in self._by_load.get(before, ()):
            del self._by_load[before][slot]
            self._by_load[after][slot] = None
            self.total_load += after - before
            if not self._by_load[before]:
                del self._by_load[before]

    def room_at(self, slot: WorkerSlot) -> int:
        return self._most_load - self._load[slot]

    def open_slot(self) -> WorkerSlot | None:
        """Returns the least loaded slot, if it has room for half a batch. Less is not worth a call."""
        load = min(self._by_load)
        has_room = 2 * (self._most_load - load) >= self.batch_size
        return next(iter(self._by_load[load])) if has_room else None
