"""The order in which a task's candidates are tried."""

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
_MOST_RELATED = 8
_LESSONS, _LEADERS = 64, 8  # past its first lessons, it learns from other searchers only what is among the best


class TraceSearcher:
    def __init__(self, task: Task, knowledge: Knowledge, site: Site) -> None:
        self._task, self._hardware, self._target = task, site.hardware, target_for(site.hardware)
        self._func = from_definition(task.workload["definition"])
        self._lowers = Dataflow(self._func).has_few_schedules
        self._seed = int(digest([task.workload["key"], len(knowledge.trials)])[:7], 16) + knowledge.seat[0]
        self._proposed: set[str] = set()
        self._fingerprints: set[int] = set()
        self._pending: dict[str, Schedule] = {}
        self._measured: list[tuple[Schedule, float | None]] = []
        self._sampled_times: list[float] = []  # sorted
        self._opening = self._known_candidates(knowledge)
        self._observe(knowledge.trials, is_history=True)

    def propose(self, count: int) -> list[Candidate] | None:
        if batch := list(islice(self._opening, count)):
            return batch
        self._evolution.learn(self._measured)
        self._measured = []
        schedules = self._evolution.breed(count)
        return None if schedules is None else [new for sch in schedules if (new := self._record(sch))]

    def observe(self, trials: list[Trial]) -> None:
        self._observe(trials, is_history=False)

    def _observe(self, trials: list[Trial], is_history: bool) -> None:
        for trial in trials:
            key, is_lesson = digest(trial["candidate"]), is_sampled(trial["candidate"])
            microseconds = trial["microseconds"] if trial["outcome"] == "ok" else None
            sch = self._pending.pop(key, None)
            if key not in self._proposed:
                self._proposed.add(key)
                # What took a child down with it may take this one too.
                is_safe = trial["outcome"] not in ("crash", "timeout")
                is_wanted = is_history or self._lowers or (is_lesson and self._is_worth_replaying(microseconds))
                if is_safe and is_wanted and (sch := self._replayed(trial["candidate"])):
                    self._is_new(sch)
            if sch is not None and is_lesson:
                self._measured.append((sch, microseconds))
                insort(self._sampled_times, microseconds or math.inf)

    def _is_worth_replaying(self, microseconds: float | None) -> bool:
        return len(self._sampled_times) < _LESSONS or (microseconds or math.inf) < self._sampled_times[_LEADERS]

    @cached_property
    def _space(self) -> DesignSpace:
        return DesignSpace(self._func, self._hardware, self._seed)

    @cached_property
    def _evolution(self) -> Evolution:
        return Evolution(self._space, self._is_new, self._seed)

    def _known_candidates(self, knowledge: Knowledge) -> Iterator[Candidate]:
        untried = [candidate for candidate in self._task.stock if digest(candidate) not in self._proposed]
        self._proposed.update(map(digest, untried))
        if knowledge.seat[0] == 0:
            yield from untried
        for candidate in self._task.stock:
            if sch := self._replayed(candidate):
                self._is_new(sch)
        for seed in knowledge.seeds:
            if (sch := self._replayed(seed)) and self._is_new(sch) and self._record(sch, seed):
                yield seed
        for sch in self._guesses(knowledge):
            if sch is not None and self._is_new(sch) and (guess := self._record(sch)):
                yield guess

    def _guesses(self, knowledge: Knowledge) -> Iterator[Schedule | None]:
        seat, founders = knowledge.seat
        if seat >= founders:
            return
        experts = expert_schedules(self._func, self._target, seat or founders, founders)
        yield from islice(experts, _EXPERTS_BEFORE_RELATED // founders)  # a small budget must reach the related too
        for candidate in self._related_winners(knowledge.related):
            if is_sampled(candidate):
                yield _attempt(partial(self._space.adapt, candidate))
            else:
                yield self._replayed(candidate)
        yield from experts

    def _related_winners(self, trials: list[Trial]) -> list[Candidate]:
        """The best of each other task that this class can run, nearest first."""
        best: dict[tuple[str, str], Trial] = {}
        for trial in sorted((t for t in trials if t["outcome"] == "ok"), key=lambda t: t["microseconds"] or math.inf):
            if parse_class(trial["hardware"]).kind == self._hardware.kind:
                best.setdefault((trial["workload"], trial["hardware"]), trial)

        def remoteness(trial: Trial) -> float:
            return _distance(trial["shape"], self._task.workload["shape"]) + (trial["hardware"] != self._hardware.name)

        return [trial["candidate"] for trial in sorted(best.values(), key=remoteness)[:_MOST_RELATED]]

    def _replayed(self, candidate: Candidate) -> Schedule | None:
        return _attempt(partial(replay, self._func, candidate, self._target))

    def _record(self, sch: Schedule, candidate: Candidate | None = None) -> Candidate | None:
        """The schedule's candidate, unless it has been proposed."""
        candidate = candidate or candidate_of(sch)
        if (key := digest(candidate)) in self._proposed:
            return None
        self._proposed.add(key)
        self._pending[key] = sch
        return candidate

    def _is_new(self, sch: Schedule) -> bool:
        """Whether no schedule so far was the same code. One that cannot be lowered is not worth a build."""
        module = _attempt(partial(lowered, sch.mod, self._target)) if self._lowers else sch.mod
        if module is None:
            return False
        # Bodies only: the target among a function's attributes is hashed by its address.
        fingerprint = tvm_ffi.structural_hash([func.body for _, func in module.functions_items()], map_free_vars=True)
        if fingerprint in self._fingerprints:
            return False
        self._fingerprints.add(fingerprint)
        return True


def _attempt(step: Callable[[], Any]) -> Any:
    try:
        return step()
    except Exception:  # TVM refuses with any of several unrelated types
        logger.debug("a schedule was skipped", exc_info=True)
        return None


def _distance(a: Json, b: Json) -> float:
    pairs = [(a[key], b[key]) for key in a.keys() & b.keys()]
    return sum(abs(math.log(x / y)) for x, y in pairs if all(isinstance(n, int) and n > 0 for n in (x, y)))
