"""Holds the driver's state for one task, from its discovery to its winner."""

import math
from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, TypeVar

from farm.campaign.plan import Item
from farm.canonical import canonical, digest
from farm.cluster.transit import Proposal
from farm.driver.budget import SearchEnd, more_generous, most_trials, search_end
from farm.driver.searchers import Searchers
from farm.driver.trials import TaskTrials
from farm.measure.gains import Gain
from farm.records.history import History
from farm.records.types import Candidate, TaskId, names_of
from farm.tuners.entry import Budget
from farm.tuners.protocol import Case, Task
from farm.tuners.registry import is_model, tuner_named

T = TypeVar("T")

_FULL_SHARE, _LEAST_FRACTION = 0.1, 1 / 8  # the share that gets all the default trials, and the least part of them

Shortlist = dict[str, tuple[float, Candidate]]  # by key: the log of a candidate's slowdown, and the candidate
TaskStage = Literal["waiting", "resolving", "searching", "final", "done", "failed"]


@dataclass(eq=False)
class TaskRun:
    """Holds one task's state in this run of the campaign. `WaitingTasks` and `TaskQueue` move it through its stages.

        waiting ──▶ (resolving) ──▶ searching ──▶ done or failed
                                       │ ▲
                                       ▼ │
                                      final

    From       To         When
    waiting    searching  it has no `Task.after`
    waiting    resolving  the tasks in its `after` have ended, or all tasks that are left wait for each other
    resolving  waiting    the worker that was resolving it is lost
    resolving  searching  a worker has resolved it with the winners of those tasks
    searching  final      its budget or its space has ended, nothing is in flight, and its finalists need a final
    final      searching  the final has replied or is lost; it searches no more, but may need the final again
    searching  done       its search is over, it needs no final or has held one, and it has a winner
    searching  failed     the same, but it has no winner
    any        failed     a call raises, its workers or searchers keep dying, or its class has no worker for too long

    A task with `common` stays in `searching` while it waits for its family's other shapes, and while it measures the
    common candidates.
    """

    id: TaskId
    task: Task
    budget: Budget
    stage: TaskStage = "waiting"
    error: str | None = None
    reused: int = 0  # trials from earlier runs
    outcomes: Counter[str] = field(default_factory=Counter)  # of this run's trials
    busy_trials: int = 0  # of those, the ones that were timed while something else used the device
    search_end: SearchEnd | None = None
    gain: Gain | None = None  # once it is done

    proposed: deque[Proposal] = field(default_factory=deque)  # not yet sent to a slot
    in_flight: int = 0  # candidates that workers are measuring
    seen: set[str] = field(default_factory=set)  # keys of the candidates that are proposed, in flight or barred
    searchers: Searchers = field(default_factory=Searchers)
    is_exhausted: bool = False  # whether its searchers are asked for nothing more
    retries: int = 0  # calls lost with a worker or a searcher, since its last result
    is_final_in_flight: bool = False
    has_held_final: bool = False
    baseline: float = math.inf  # rough microseconds, until a final has timed it
    roofline: float = 0.0  # its microseconds at the device's peak rates, where known

    common: int = 0  # how many candidates to measure on every shape of its family
    shortlist: Shortlist | None = None  # its fastest candidates, once its own search has ended
    pending_common: dict[str, Candidate] | None = None  # once they are chosen, those not yet proposed, by key
    common_proposals_left: int = 0  # after so many, those that are still pending must be outside its space

    def __post_init__(self) -> None:
        self.trials = TaskTrials(self.task, History())
        self.names = names_of(self.task.workload)  # from every entry that it stands for
        self.is_model = is_model(self.task.workload)

    @property
    def has_ended(self) -> bool:
        return self.stage in ("done", "failed")

    @property
    def most_trials(self) -> int | None:
        return most_trials(self.budget, self.task.default_trials)

    def join(self, other: "TaskRun") -> None:
        """Merges in another entry's task that has the same key."""
        self.task, self.budget = joined(self.task, other.task), more_generous(self.budget, other.budget)
        self.common = max(self.common, other.common)
        self.names += [name for name in other.names if name not in self.names]

    def start_search(self, history: History) -> None:
        self.trials = TaskTrials(self.task, history)
        self.reused = len(self.trials)
        self.seen = history.barred(self.task.check)
        self.searchers = Searchers(self.task.most_searchers)
        self.stage = "searching"

    def end_search(self) -> None:
        """Asks its searchers for nothing more, and notes how its own search ended."""
        count = tuner_named(self.task.workload["tuner"]).candidate_count(self.task)
        has_tried_all = len(self.trials) >= (count or math.inf)
        self.search_end = self.search_end or search_end(self.trials, has_tried_all or self.searchers.have_ended)
        self.is_exhausted = True
        self.proposed.clear()

    def start_common(self, common: list[Candidate]) -> None:
        """Starts measuring those of its family's common candidates that it has not tried.

        A new searcher gets them as seeds, since only a searcher knows which are valid for this shape. It proposes
        the untried stock and the valid seeds before anything else.
        """
        self.pending_common = self._only_new(common)
        untried_stock = sum(digest(candidate) not in self.trials for candidate in self.task.stock)
        self.common_proposals_left = len(self.pending_common) + untried_stock
        self.searchers, self.is_exhausted = Searchers(), not self.pending_common

    def accept(self, proposals: Sequence[Proposal]) -> int:
        """Queues the proposals that are new, and returns how many those are.

        After `start_common` it queues only common candidates, and counts every proposal as new.
        """
        if (pending := self.pending_common) is not None:
            self.common_proposals_left -= len(proposals)
            self.proposed.extend(pending.pop(key) for key in map(digest, proposals) if key in pending)
            self.is_exhausted = not pending or self.common_proposals_left <= 0
            return len(proposals)
        new = self._only_new(proposals)
        self.seen.update(new)
        self.proposed.extend(new.values())
        return len(new)

    def _only_new(self, candidates: Sequence[T]) -> dict[str, T]:
        """Returns, by key, the candidates that are neither tried, proposed, in flight nor barred."""
        by_key = {digest(candidate): candidate for candidate in candidates}
        tried = self.trials.spilled.among(by_key)
        return {key: each for key, each in by_key.items() if key not in self.seen and key not in tried}


def joined(ours: Task, theirs: Task) -> Task:
    """Merges two tasks with one workload key. The result has the cases, stock and spaces of both."""
    cases: dict[str, Case] = {}
    for case in ours.cases + theirs.cases:
        same = cases.get(case.digest)
        cases[case.digest] = replace(same, weight=same.weight + case.weight) if same else case
    defaults = (ours.default_trials, theirs.default_trials)
    return replace(
        ours,
        cases=tuple(cases.values()),
        stock=_union(ours.stock, theirs.stock),
        spaces=_union(ours.spaces, theirs.spaces),
        after=_union(ours.after, theirs.after),
        default_trials=None if None in defaults else max(filter(None, defaults)),
        build_seconds=max(ours.build_seconds, theirs.build_seconds),
        has_set_timeout=ours.has_set_timeout or theirs.has_set_timeout,
        run_seconds=max(ours.run_seconds, theirs.run_seconds),
    )


def with_settings(task: Task, item: Item) -> Task:
    """Applies an entry's weight, share and timeouts to a task that was discovered for it."""
    return replace(
        task,
        cases=tuple(replace(case, weight=case.weight * item.weight) for case in task.cases),
        default_trials=_default_trials(task, item.share),
        build_seconds=item.timeouts.build or task.build_seconds,
        has_set_timeout=item.timeouts.build is not None,
        run_seconds=item.timeouts.run or task.run_seconds,
    )


def _default_trials(task: Task, share: float | None) -> int | None:
    """Returns a task's default trials, which are fewer if its entry takes little of a program's time."""
    if task.default_trials is None or share is None or share >= _FULL_SHARE:
        return task.default_trials
    scaled = round(task.default_trials * max(share / _FULL_SHARE, _LEAST_FRACTION))
    return min(task.default_trials, max(scaled, len(task.stock), 1))


def _union(first: tuple[T, ...], second: tuple[T, ...]) -> tuple[T, ...]:
    return tuple({canonical(value): value for value in first + second}.values())
