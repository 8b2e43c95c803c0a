"""Has a lone GPU worker build the stock candidates of the next tasks, while its GPU is busy with earlier ones."""

import math
from collections import deque

from farm.cluster.protocol import WorkerPool
from farm.driver.queue_slots import QueueSlots
from farm.driver.releases import Releases
from farm.driver.task_run import TaskRun
from farm.hardware.classes import HardwareClass
from farm.worker.node import WorkerNode

MOST_TASKS_AHEAD = 16  # which bounds what the worker keeps for tasks that have not had a trial


class BuildingAhead:
    """Sends a queue's tasks to its worker in the campaign's order, before a slot has room for their candidates.

    With several workers it is not known which will need a task's builds, and on a CPU no core is idle.
    """

    def __init__(self, pool: WorkerPool, hardware: HardwareClass, slots: QueueSlots, releases: Releases) -> None:
        self._pool, self._hardware, self._slots, self._releases = pool, hardware, slots, releases
        self._unsent: deque[TaskRun] = deque()
        self._sent: list[TaskRun] = []

    def add(self, run: TaskRun) -> None:
        """Lines up a task that has started, if it is sure to try a whole list of stock candidates."""
        size = run.trials.stock_size
        tries_all = run.task.least_trials is None and size <= (run.most_trials or math.inf)
        if self._hardware.kind == "cuda" and size > 1 and tries_all:
            self._unsent.append(run)

    def send(self) -> None:
        if not self._unsent or len(self._slots.workers) != 1:
            return
        (worker,), self._sent = self._slots.workers, [*filter(_is_untried, self._sent)]
        while self._unsent and len(self._sent) < MOST_TASKS_AHEAD:
            if _is_untried(run := self._unsent.popleft()):
                self._sent.append(run)
                self._releases.note_use(run, worker)
                self._pool.call(worker, WorkerNode.build_stock_ahead, run.task, self._hardware)


def _is_untried(run: TaskRun) -> bool:
    return not run.has_ended and len(run.trials.untried_stock) == run.trials.stock_size
