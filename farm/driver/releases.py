"""Tells the workers that took part in a task when it has ended, so that they free what they hold for it."""

from collections import defaultdict

from farm.cluster import measuring
from farm.cluster.protocol import Worker, WorkerPool
from farm.driver.task_run import TaskRun
from farm.hardware.classes import HardwareClass

_CALLS_PER_SECOND = 50


class Releases:
    """Sends each worker the tasks of one class that have ended. On a large cluster, one call carries several."""

    def __init__(self, pool: WorkerPool, hardware: HardwareClass) -> None:
        self._pool, self._hardware = pool, hardware
        self._users: defaultdict[TaskRun, dict[Worker, None]] = defaultdict(dict)
        self._ended: defaultdict[Worker, list[str]] = defaultdict(list)  # workload keys
        self._next_send = 0.0

    def note_use(self, run: TaskRun, worker: Worker) -> None:
        self._users[run][worker] = None

    def note_end(self, run: TaskRun) -> None:
        for worker in self._users.pop(run, ()):
            self._ended[worker].append(run.id.workload)

    def send(self, seconds: float, at_once: bool) -> None:
        """Sends what is due at this time on the class's clock, or `at_once` all that is left."""
        if self._ended and (at_once or seconds >= self._next_send):
            ended, self._ended = self._ended, defaultdict(list)
            self._next_send = seconds + len(ended) / _CALLS_PER_SECOND
            for worker, workloads in ended.items():
                if worker.is_alive:
                    self._pool.call(worker, measuring.release, workloads, self._hardware)
