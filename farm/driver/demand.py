"""Works out how many slots a campaign's queues have work for."""

import math
from collections.abc import Callable, Iterable

from farm.cluster.protocol import SlotDemand
from farm.driver.task_queue import TaskQueue


def slot_demands(queues: Iterable[TaskQueue], other_calls: Callable[[TaskQueue], int]) -> list[SlotDemand]:
    """Returns the demand of the queues that have work. Those of one class on the same nodes share their slots.

    `other_calls` counts a queue's discoveries and tasks to resolve. Each needs a core, but is too short to add a node.
    """
    demands: dict[SlotDemand, SlotDemand] = {}
    for queue in queues:
        candidates, calls = queue.backlog(), other_calls(queue)
        if candidates or calls:
            key = SlotDemand(queue.hardware, queue.slots.nodes, 0, 0)
            before = demands.get(key, key)
            full = before.full + max(1, math.ceil(candidates / queue.slots.batch_size))
            demands[key] = SlotDemand(key.hardware, key.nodes, before.usable + candidates + calls, full)
    return list(demands.values())
