"""A task as the driver follows it, from discovery to its winner."""

import math
from collections import Counter, deque
from dataclasses import dataclass, field, replace
from typing import Literal, TypeVar

from farm.campaign.plan import Item
from farm.canonical import canonical, digest
from farm.driver.budget import more_generous, most_trials
from farm.driver.searchers import Searchers
from farm.driver.trials import Ledger
from farm.records.history import History
from farm.records.types import Candidate, TaskId, names_of
from farm.tuners.entry import Budget
from farm.tuners.protocol import Case, Task

T = TypeVar("T")

Shortlist = dict[str, tuple[float, Candidate]]  # the logarithm of each one's slowdown, by its key
Stage = Literal["waiting", "resolving", "searching", "final", "done", "failed"]


@dataclass(eq=False)
class TaskRun:
    id: TaskId
    task: Task
    budget: Budget
    stage: Stage = "waiting"
    error: str | None = None
    reused: int = 0
    outcomes: Counter[str] = field(default_factory=Counter)  # of this run's trials

    proposed: deque[Candidate] = field(default_factory=deque)
    in_flight: int = 0  # candidates with a worker
    seen: set[str] = field(default_factory=set)  # keys that are proposed, in flight or barred
    searchers: Searchers = field(default_factory=Searchers)
    is_exhausted: bool = False
    setbacks: int = 0  # workers and searchers lost since its last result
    is_in_final: bool = False
    has_held_final: bool = False
    baseline: float = math.inf  # rough microseconds, until a final has timed it
    roofline: float = 0.0  # the least microseconds that the device allows, where known

    common: int = 0  # candidates to measure on every shape of its family
    shortlist: Shortlist | None = None  # its best, once its own search has ended
    owed: dict[str, Candidate] | None = None  # the common ones that its searcher has yet to propose
    offers_left: int = 0  # proposals after which those that are still owed must be outside its space

    def __post_init__(self) -> None:
        self.ledger = Ledger(self.task, History())
        self.names = names_of(self.task.workload)  # of every entry that it stands for

    @property
    def has_ended(self) -> bool:
        return self.stage in ("done", "failed")

    @property
    def most_trials(self) -> int | None:
        return most_trials(self.budget, self.task.default_trials)

    def join(self, other: "TaskRun") -> None:
        """Takes on another entry's task with the same key."""
        self.task, self.budget = joined(self.task, other.task), more_generous(self.budget, other.budget)
        self.common = max(self.common, other.common)
        self.names += [name for name in other.names if name not in self.names]

    def begin(self, history: History) -> None:
        self.ledger = Ledger(self.task, history)
        self.reused = len(self.ledger.trials)
        self.seen = history.barred(self.task.check)
        self.searchers = Searchers(self.task.most_searchers)
        self.stage = "searching"

    def owe(self, common: list[Candidate]) -> None:
        """A new searcher gets them as seeds, since it alone knows which are valid for this shape."""
        keyed = {digest(candidate): candidate for candidate in common}
        self.owed = {key: each for key, each in keyed.items() if key not in self.seen and key not in self.ledger.trials}
        self.offers_left = len(self.owed) + sum(digest(each) not in self.ledger.trials for each in self.task.stock)
        self.searchers, self.is_exhausted = Searchers(), not self.owed

    def accept(self, proposals: list[Candidate]) -> int:
        """Returns how many were new."""
        if self.owed is not None:
            self.offers_left -= len(proposals)
            self.proposed.extend(self.owed.pop(key) for key in map(digest, proposals) if key in self.owed)
            self.is_exhausted = not self.owed or self.offers_left <= 0
            return len(proposals)
        keyed = {digest(candidate): candidate for candidate in proposals}
        fresh = [key for key in keyed if key not in self.seen and key not in self.ledger.trials]
        self.seen.update(fresh)
        self.proposed.extend(keyed[key] for key in fresh)
        return len(fresh)


def joined(ours: Task, theirs: Task) -> Task:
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
    return replace(
        task,
        cases=tuple(replace(case, weight=case.weight * item.weight) for case in task.cases),
        build_seconds=item.timeouts.build or task.build_seconds,
        has_set_timeout=item.timeouts.build is not None,
        run_seconds=item.timeouts.run or task.run_seconds,
    )


def _union(first: tuple[T, ...], second: tuple[T, ...]) -> tuple[T, ...]:
    return tuple({canonical(value): value for value in first + second}.values())
