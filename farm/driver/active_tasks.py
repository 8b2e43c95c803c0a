"""Keeps a queue's running tasks in order, so that a turn of the driver costs only as much as has changed."""

import heapq
import itertools
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from farm.cluster.protocol import Worker
from farm.driver import budget
from farm.driver.task_run import TaskRun

_Priority = tuple[float, int]  # the lowest is served first


class _Tally(NamedTuple):
    """Holds what one task adds to the totals."""

    candidates: int = 0
    unsent: int = 0
    searchers: tuple[Worker | None, ...] = ()
    common: tuple[str, bool] | None = None  # until it has its common candidates: its family, and whether it waits


class ActiveTasks:
    """Holds the tasks that are searching or in their final, with totals over them and their order of service.

    Call `update` after every change to a task, or to anything that its budget depends on.
    """

    def __init__(self) -> None:
        self._tallies: dict[TaskRun, _Tally] = {}
        self._numbers: dict[TaskRun, int] = {}
        self._counter = itertools.count()
        self._common: Counter[tuple[str, bool] | None] = Counter()
        self.candidates = 0  # that are proposed or in flight
        self.unsent = 0  # that are proposed or being proposed
        self.searchers: Counter[Worker | None] = Counter()  # on each worker
        # The tasks that have changed since they were last looked at for each purpose.
        self.to_finish, self.to_dispatch, self.to_refill = _TaskHeap(), _TaskHeap(), _TaskHeap()

    def __len__(self) -> int:
        return len(self._tallies)

    def __iter__(self) -> Iterator[TaskRun]:
        return iter(self._tallies)

    def __contains__(self, run: object) -> bool:
        return run in self._tallies

    @property
    def may_choose_common(self) -> bool:
        """Says whether some family waits for its common candidates, and has no task that is still searching."""
        return any(key and key[1] and (key[0], False) not in self._common for key in self._common)

    def add(self, run: TaskRun) -> None:
        self._tallies[run], self._numbers[run] = _Tally(), next(self._counter)
        self.update(run)

    def remove(self, run: TaskRun) -> None:
        self._set_tally(run, _Tally())
        del self._tallies[run], self._numbers[run]
        for heap in (self.to_finish, self.to_dispatch, self.to_refill):
            heap.discard(run)

    def update(self, run: TaskRun) -> None:
        """Counts a task again, and has it looked at for each purpose that may apply. One that has ended is ignored."""
        self.offer(run)
        self.check_if_over(run)

    def offer(self, run: TaskRun) -> None:
        """Counts a task again, and lines it up for a slot and for more candidates, as far as it can use them."""
        if run not in self._tallies:
            return
        self.recount(run)
        if run.proposed or (run.stage == "final" and not run.is_final_in_flight):
            self.to_dispatch.push(run, self._priority(run))
        if run.stage == "searching" and not run.is_exhausted:
            self.to_refill.push(run, self._priority(run))

    def offer_all(self) -> None:
        """Lines up every task again, since more slots let each have more under way."""
        for run in self._tallies:
            if run not in self.to_refill:
                self.offer(run)

    def check_if_over(self, run: TaskRun) -> None:
        """Has a task's search checked for its end, unless a reply is still to come."""
        if run in self._tallies and not run.in_flight and not run.searchers.requested:
            self.to_finish.push(run, self._priority(run))

    def recount(self, run: TaskRun) -> None:
        """Brings the totals up to date with a task, after a change that calls for no second look at it."""
        if run not in self._tallies:
            return
        proposed, workers = len(run.proposed), tuple(state.worker for state in run.searchers.states)
        needs_common = run.common and run.pending_common is None
        common = (run.task.workload["family"], run.shortlist is not None) if needs_common else None
        self._set_tally(run, _Tally(run.in_flight + proposed, run.searchers.requested + proposed, workers, common))

    def _set_tally(self, run: TaskRun, new: _Tally) -> None:
        old, self._tallies[run] = self._tallies[run], new
        self.candidates += new.candidates - old.candidates
        self.unsent += new.unsent - old.unsent
        if new.searchers != old.searchers:
            self.searchers.subtract(old.searchers)
            self.searchers.update(new.searchers)
        if new.common != old.common:
            self._common[old.common] -= 1
            self._common[new.common] += 1
            if not self._common[old.common]:
                del self._common[old.common]

    def _priority(self, run: TaskRun) -> _Priority:
        """Without a time limit, tasks keep the campaign's order, so that the first are finished first."""
        gain = budget.expected_gain(run.task.weight, run.trials, run.in_flight) if run.budget.minutes else 0
        return -gain, self._numbers[run]


class _TaskHeap:
    """Holds a set of tasks, each at the priority that it was last pushed with."""

    def __init__(self) -> None:
        self._priorities: dict[TaskRun, _Priority] = {}
        self._heap: list[tuple[_Priority, TaskRun]] = []  # with outdated entries, which are skipped

    def __len__(self) -> int:
        return len(self._priorities)

    def __contains__(self, run: object) -> bool:
        return run in self._priorities

    def push(self, run: TaskRun, priority: _Priority) -> None:
        if self._priorities.get(run) == priority:
            return
        self._priorities[run] = priority
        heapq.heappush(self._heap, (priority, run))
        if len(self._heap) > 4 * len(self._priorities):
            self._heap = sorted((priority, run) for run, priority in self._priorities.items())

    def pop(self) -> TaskRun:
        while True:
            priority, run = heapq.heappop(self._heap)
            if self._priorities.get(run) == priority:
                del self._priorities[run]
                return run

    def discard(self, run: TaskRun) -> None:
        self._priorities.pop(run, None)
