"""Holds discovered tasks back until the tasks that they depend on have ended."""

from collections import Counter
from collections.abc import Collection
from dataclasses import replace

from farm.cluster.protocol import Reply, WorkerPool
from farm.driver.task_queue import TaskQueue, error_message
from farm.driver.task_run import TaskRun
from farm.tuners.protocol import Task
from farm.worker.node import WorkerNode


class WaitingTasks:
    """Holds the tasks that are `waiting` or `resolving`, and starts each in its queue when it is ready.

    `queues` is a live view of all the campaign's queues, since a task may depend on another tuner's.
    """

    def __init__(self, pool: WorkerPool, queues: Collection[TaskQueue]) -> None:
        self._pool, self._queues = pool, queues
        self._waiting: list[tuple[TaskQueue, TaskRun]] = []
        self._blockers: dict[TaskRun, TaskRun] = {}  # for a waiting task, a predecessor that had not ended
        self._unresolved: Counter[TaskQueue] = Counter()

    def __len__(self) -> int:
        return len(self._waiting)

    def add(self, queue: TaskQueue, run: TaskRun) -> None:
        """Adds a discovered task. If its queue has an equal one, it joins that, or is dropped if that has started."""
        equal = queue.runs.setdefault(run.id.workload, run)
        if equal is run:
            self._waiting.append((queue, run))
        elif equal.stage == "waiting":
            equal.join(run)

    def start_ready(self) -> None:
        """Starts the tasks that wait for no other. One with `Task.after` is first resolved on a worker."""
        ready = [(queue, run) for queue, run in self._waiting if run.stage == "waiting" and self._is_free(queue, run)]
        is_idle = not any(queue.active for queue in self._queues)
        if not ready and is_idle and all(run.stage == "waiting" for _, run in self._waiting):
            ready = self._waiting[:1]  # they wait for each other, so one must go first
        self._unresolved = Counter(queue for queue, run in ready if run.task.after)
        for queue, run in ready:
            if not run.task.after:
                queue.start(run)
            elif queue.slots:
                self._resolve(queue, run)
        self._waiting = [(queue, run) for queue, run in self._waiting if run.stage in ("waiting", "resolving")]

    def unresolved(self, queue: TaskQueue) -> int:
        """Returns how many of a queue's tasks need a worker to resolve them now."""
        return self._unresolved[queue]

    def forget_blockers(self) -> None:
        """Has each task's predecessors found again. Call it when the queues' nodes have changed."""
        self._blockers.clear()

    def _is_free(self, queue: TaskQueue, run: TaskRun) -> bool:
        """Says whether all of a task's predecessors have ended. It looks at all only once the last that had not has."""
        if (blocker := self._blockers.get(run)) and not blocker.has_ended:
            return False
        if running := [other for other in self._predecessors(queue, run) if not other.has_ended]:
            self._blockers[run] = running[-1]
        return not running

    def _predecessors(self, queue: TaskQueue, run: TaskRun) -> list[TaskRun]:
        """Returns the tasks that `run` waits for.

        A class may have a queue for each of several toolchains, so only those that share a node with `queue` count.
        """
        if not run.task.after:
            return []
        nodes = queue.slots.nodes
        return [
            other.runs[key]
            for other in self._queues
            if other.hardware == queue.hardware and (not nodes or not nodes.isdisjoint(other.slots.nodes))
            for key in run.task.after
            if key in other.runs and other.runs[key] is not run
        ]

    def _resolve(self, queue: TaskQueue, run: TaskRun) -> None:
        run.stage = "resolving"
        done = (other for other in self._predecessors(queue, run) if other.stage == "done")
        winners = {other.id.workload: winner for other in done if (winner := other.trials.winner())}
        call = self._pool.call(queue.least_busy_worker(), WorkerNode.resolve, run.task, queue.hardware, winners)
        call.then(lambda reply: self._on_resolved(queue, run, reply))

    def _on_resolved(self, queue: TaskQueue, run: TaskRun, reply: Reply[Task]) -> None:
        if run.has_ended:
            return
        if reply.lost:
            run.stage = "waiting"
        elif reply.error:
            queue.end(run, error_message(reply.error))
        else:
            assert reply.value
            run.task = replace(reply.value, after=run.task.after)  # the summary finds a model's parts by it
            queue.start(run)
