"""Has workers discover the tasks of a campaign's items."""

import heapq
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from farm.campaign.plan import Item
from farm.cluster.protocol import Reply, Worker, WorkerPool
from farm.driver.task_queue import TaskQueue
from farm.hardware.classes import HardwareClass
from farm.tuners.protocol import Task
from farm.worker.node import WorkerNode

_MAX_ATTEMPTS = 12


@dataclass(eq=False)
class Discovery:
    """Holds an item whose tasks a worker of `queue` has yet to discover."""

    item: Item
    queue: TaskQueue
    attempts: int = 0


class Discoveries:
    """Holds the discoveries that have not ended, and keeps one in flight for each core of their queue's workers.

    `on_end` is given each one's last reply, which is a lost one only if its workers keep dying.
    """

    def __init__(self, pool: WorkerPool, on_end: Callable[[Discovery, Worker, Reply[list[Task]]], None]) -> None:
        self._pool, self._on_end = pool, on_end
        self._open: defaultdict[TaskQueue, dict[Discovery, None]] = defaultdict(dict)
        self._unsent: defaultdict[TaskQueue, deque[Discovery]] = defaultdict(deque)
        self._in_flight: Counter[tuple[TaskQueue, Worker]] = Counter()

    def __len__(self) -> int:
        return sum(map(len, self._open.values()))

    def of_queue(self, queue: TaskQueue) -> int:
        return len(self._open[queue])

    def of_class(self, hardware: HardwareClass) -> int:
        return sum(len(each) for queue, each in self._open.items() if queue.hardware == hardware)

    def add(self, items: Iterable[Item], queue: TaskQueue) -> None:
        for item in items:
            discovery = Discovery(item, queue)
            self._open[queue][discovery] = None
            self._unsent[queue].append(discovery)

    def give_up(self, queue: TaskQueue) -> list[Item]:
        """Drops a queue's discoveries, and returns their items. Replies that are still to come are ignored."""
        self._unsent.pop(queue, None)
        return [discovery.item for discovery in self._open.pop(queue, ())]

    def send(self) -> None:
        """Sends discoveries to workers that have a free core, each to the one that has the fewest."""
        for queue, unsent in self._unsent.items():
            if not unsent:
                continue
            loads = ((self._in_flight[queue, each], order, each) for order, each in enumerate(queue.slots.workers))
            free = sorted(entry for entry in loads if entry[0] < entry[2].cores)
            while unsent and free:
                load, order, worker = heapq.heappop(free)
                self._send(unsent.popleft(), worker)
                if load + 1 < worker.cores:
                    heapq.heappush(free, (load + 1, order, worker))

    def _send(self, discovery: Discovery, worker: Worker) -> None:
        queue = discovery.queue
        self._in_flight[queue, worker] += 1
        call = self._pool.call(worker, WorkerNode.discover, queue.tuner, queue.hardware, discovery.item.request)
        call.then(lambda reply: self._on_reply(discovery, worker, reply))

    def _on_reply(self, discovery: Discovery, worker: Worker, reply: Reply[list[Task]]) -> None:
        queue = discovery.queue
        self._in_flight[queue, worker] -= 1
        discovery.attempts += 1
        if discovery not in self._open[queue]:
            return
        if reply.lost and discovery.attempts < _MAX_ATTEMPTS:
            self._unsent[queue].appendleft(discovery)
        else:
            del self._open[queue][discovery]
            self._on_end(discovery, worker, reply)
