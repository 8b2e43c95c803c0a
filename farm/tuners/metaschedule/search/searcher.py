"""Decides the order in which a task's candidates are tried."""

import logging
import math
from bisect import insort
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from itertools import islice
from typing import Any

import tvm_ffi
from tvm.s_tir import Schedule

from farm.canonical import Json, digest
from farm.compiler.schedules import expert_schedules
from farm.compiler.schedules.design_space import DesignSpace, is_sampled, lowered
from farm.compiler.tir.dataflow import Dataflow
from farm.compiler.tir.targets import target_for
from farm.compiler.tir.traces import candidate_of, replay
from farm.compiler.tir.workloads import from_definition
from farm.hardware.classes import parse_class
from farm.records.types import Candidate, Trial
from farm.tuners.metaschedule.search.evolution import Evolution
from farm.tuners.protocol import Knowledge, Site, Task

logger = logging.getLogger(__name__)

_EXPERTS_BEFORE_RELATED = 16
_MAX_RELATED = 8
# Learning from another searcher's trial takes a replay. Once a searcher has this many results, it replays only those
# that rank among the best few.
_ENOUGH_RESULTS, _BEST_FEW = 64, 8


class TraceSearcher:
    """Proposes the default schedule, the seeds, expert schedules and related tasks' winners, and then evolves more.

    It skips a schedule that is the same code as an earlier one. Searchers that begin together split the expert
    schedules between them.
    """

    def __init__(self, task: Task, knowledge: Knowledge, site: Site) -> None:
        self._task, self._hardware, self._target = task, site.hardware, target_for(site.hardware)
        self._func = from_definition(task.workload["definition"])
        self._compares_lowered = Dataflow(self._func).has_few_schedules
        self._seed = int(digest([task.workload["key"], len(knowledge.trials)])[:7], 16) + knowledge.seat[0]
        self._proposed: set[str] = set()  # digests of the candidates that any searcher has proposed
        self._fingerprints: set[int] = set()  # of the code that has been seen
        self._pending: dict[str, Schedule] = {}
        self._measured: list[tuple[Schedule, float | None]] = []  # which evolution has yet to learn from
        self._sampled_times: list[float] = []  # sorted
        self._known = self._known_candidates(knowledge)
        self._observe(knowledge.trials, is_history=True)

    def propose(self, count: int) -> list[Candidate] | None:
        if batch := list(islice(self._known, count)):
            return batch
        self._evolution.learn(self._measured)
        self._measured = []
        schedules = self._evolution.propose(count)
        return None if schedules is None else [new for sch in schedules if (new := self._record(sch))]

    def observe(self, trials: list[Trial]) -> None:
        self._observe(trials, is_history=False)

    def _observe(self, trials: list[Trial], is_history: bool) -> None:
        """Marks the trials as tried, and keeps those from the design space for evolution to learn from."""
        for trial in trials:
            key, from_space = digest(trial["candidate"]), is_sampled(trial["candidate"])
            microseconds = trial["microseconds"] if trial["outcome"] == "ok" else None
            sch = self._pending.pop(key, None)
            if key not in self._proposed:
                self._proposed.add(key)
                # Replaying a trace that crashed or hung another process may do the same to this one.
                is_safe = trial["outcome"] not in ("crash", "timeout")
                is_wanted = (
                    is_history or self._compares_lowered or (from_space and self._is_worth_replaying(microseconds))
                )
                if is_safe and is_wanted and (sch := self._replayed(trial["candidate"])):
                    self._is_new(sch)  # remembers its code
            if sch is not None and from_space:
                self._measured.append((sch, microseconds))
                insort(self._sampled_times, microseconds or math.inf)

    def _is_worth_replaying(self, microseconds: float | None) -> bool:
        return len(self._sampled_times) < _ENOUGH_RESULTS or (microseconds or math.inf) < self._sampled_times[_BEST_FEW]

    @cached_property
    def _space(self) -> DesignSpace:
        return DesignSpace(self._func, self._hardware, self._seed)

    @cached_property
    def _evolution(self) -> Evolution:
        return Evolution(self._space, self._is_new, self._seed)

    def _known_candidates(self, knowledge: Knowledge) -> Iterator[Candidate]:
        """Yields the untried candidates that need no search. Only the first searcher proposes the stock."""
        untried = [candidate for candidate in self._task.stock if digest(candidate) not in self._proposed]
        self._proposed.update(map(digest, untried))
        if knowledge.seat[0] == 0:
            yield from untried
        for candidate in self._task.stock:
            if sch := self._replayed(candidate):
                self._is_new(sch)  # remembers its code
        for seed in knowledge.seeds:
            if (sch := self._replayed(seed)) and self._is_new(sch) and self._record(sch, seed):
                yield seed
        for sch in self._expert_and_related(knowledge):
            if sch is not None and self._is_new(sch) and (new := self._record(sch)):
                yield new

    def _expert_and_related(self, knowledge: Knowledge) -> Iterator[Schedule | None]:
        """Yields this searcher's share of the expert schedules, with related tasks' winners after the first few.

        None stands for a winner that does not apply here. A searcher that joined later has no share.
        """
        number, searchers = knowledge.seat
        if number >= searchers:
            return
        experts = expert_schedules(self._func, self._target, number or searchers, searchers)
        yield from islice(experts, _EXPERTS_BEFORE_RELATED // searchers)  # a small budget must reach the related too
        for candidate in self._related_winners(knowledge.related):
            if is_sampled(candidate):
                yield _attempt(partial(self._space.adapt, candidate))
            else:
                yield self._replayed(candidate)
        yield from experts

    def _related_winners(self, trials: list[Trial]) -> list[Candidate]:
        """Returns the best candidate of each related task on this kind of device, nearest first."""
        best: dict[tuple[str, str], Trial] = {}
        traces = (trial for trial in trials if trial["outcome"] == "ok" and "trace" in trial["candidate"])
        for trial in sorted(traces, key=lambda t: t["microseconds"] or math.inf):
            if parse_class(trial["hardware"]).kind == self._hardware.kind:
                best.setdefault((trial["workload"], trial["hardware"]), trial)

        def distance(trial: Trial) -> float:
            is_other_class = trial["hardware"] != self._hardware.name
            return _shape_distance(trial["shape"], self._task.workload["shape"]) + is_other_class

        return [trial["candidate"] for trial in sorted(best.values(), key=distance)[:_MAX_RELATED]]

    def _replayed(self, candidate: Candidate) -> Schedule | None:
        return _attempt(partial(replay, self._func, candidate, self._target))

    def _record(self, sch: Schedule, candidate: Candidate | None = None) -> Candidate | None:
        """Marks the schedule as pending and returns its candidate, or None if that has been proposed already."""
        candidate = candidate or candidate_of(sch)
        if (key := digest(candidate)) in self._proposed:
            return None
        self._proposed.add(key)
        self._pending[key] = sch
        return candidate

    def _is_new(self, sch: Schedule) -> bool:
        """Says whether no earlier schedule was the same code, and remembers this one.

        A schedule that cannot be lowered is not worth a build, so it does not count as new.
        """
        module = _attempt(partial(lowered, sch.mod, self._target)) if self._compares_lowered else sch.mod
        if module is None:
            return False
        # Bodies only: the target among a function's attributes is hashed by its address.
        fingerprint = tvm_ffi.structural_hash([func.body for _, func in module.functions_items()], map_free_vars=True)
        if fingerprint in self._fingerprints:
            return False
        self._fingerprints.add(fingerprint)
        return True


def _attempt(step: Callable[[], Any]) -> Any:
    """Returns the step's result, or None if it raises."""
    try:
        return step()
    except Exception:  # TVM refuses with any of several unrelated types
        logger.debug("a schedule was skipped", exc_info=True)
        return None


def _shape_distance(a: Json, b: Json) -> float:
    """Returns the sum of the log ratios of the sizes that both shapes have."""
    pairs = [(a[key], b[key]) for key in a.keys() & b.keys()]
    return sum(abs(math.log(x / y)) for x, y in pairs if all(isinstance(n, int) and n > 0 for n in (x, y)))
