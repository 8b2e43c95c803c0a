"""Searches a design space by steady-state evolution.

Stock MetaSchedule rebuilds and scores 2,500 schedules for each batch. This mutates the best measured ones, refuses
repeats and implausible tiles before applying them, and keeps the scored runners-up for the next batch.
"""

import os
import random
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
from tvm.s_tir import Schedule, Trace

from farm.compiler.schedules.design_space import DesignSpace
from farm.tuners.metaschedule.search.cost_model import CostModel

_PARENTS = 16
_GENERATED_PER_PICK = 2  # once there is a cost model to choose between them
_RUNNERS_UP = 256
_MUTATION_SHARE = 0.7
_EXPLORATION_SHARE = 0.1
_MAX_SECONDS_PER_BATCH = 2.0  # after which a batch may be smaller than was asked for
# Attempts in a row that gave no new schedule.
_ANY_TILES_AFTER = 24  # then tiles need no longer be plausible
_END_AFTER = 160  # then the space has ended


@dataclass(frozen=True, eq=False)
class _Proposal:
    """Holds a schedule that waits to be picked, and its features if the cost model can score it."""

    sch: Schedule
    features: np.ndarray | None


class Evolution:
    """Generates schedules by sampling and by mutating the fastest so far, and picks the most promising to measure.

    `is_new` says whether a schedule is code that the caller has not seen, and remembers it.
    """

    def __init__(self, space: DesignSpace, is_new: Callable[[Schedule], bool], seed: int) -> None:
        self._space, self._is_new, self._random = space, is_new, random.Random(seed)
        self._model = CostModel(space.context)
        self._parents: list[tuple[float, Trace]] = []  # the fastest so far with their times, best first
        self._pool: list[_Proposal] = []
        self._features: dict[Schedule, np.ndarray | None] = {}  # of those that are being measured
        self._tried: set[str] = set()
        self._failed_attempts = 0 if space.sketches else _END_AFTER
        # TVM releases the GIL. The other cores are left to the builds.
        self._threads = min(8, max(1, len(os.sched_getaffinity(0)) // 2))

    def learn(self, measured: list[tuple[Schedule, float | None]]) -> None:
        """Takes measured schedules with their microseconds, which are None for one that failed."""
        for sch, microseconds in measured:
            features = self._features.pop(sch, None)
            features = self._model.features(sch) if features is None else features
            if features is not None:
                self._model.add(features, microseconds)
            if microseconds:
                self._parents.append((microseconds, sch.trace))
        self._parents = sorted(self._parents, key=lambda parent: parent[0])[:_PARENTS]

    def propose(self, count: int) -> list[Schedule] | None:
        """Returns up to `count` new schedules, or None once the space has ended."""
        self._model.train_if_due()
        wanted = len(self._pool) + count * (_GENERATED_PER_PICK if self._model.is_ready else 1)
        deadline = time.monotonic() + _MAX_SECONDS_PER_BATCH
        with ThreadPoolExecutor(self._threads) as threads:
            while len(self._pool) < wanted and self._failed_attempts < _END_AFTER:
                self._fill_pool(min(wanted - len(self._pool), 4 * self._threads), threads)
                if self._pool and time.monotonic() > deadline:
                    break
        return self._pick(count) if self._pool else None

    def _fill_pool(self, attempts: int, threads: ThreadPoolExecutor) -> None:
        """Applies `attempts` traces in parallel, and adds the valid and new schedules to the pool."""
        traces = [self._next_trace() for _ in range(attempts)]
        seeds = [self._random.randrange(1, 2**30) for _ in traces]
        schedules = list(threads.map(self._space.apply, traces, seeds))
        fresh = [sch for sch in schedules if sch is not None and self._is_new_trace(sch.trace) and self._is_new(sch)]
        self._failed_attempts = 0 if fresh else self._failed_attempts + attempts
        features = threads.map(self._model.features, fresh) if self._model.is_ready else [None] * len(fresh)
        self._pool += map(_Proposal, fresh, features)

    def _next_trace(self) -> Trace:
        """Returns a mutation of a parent, more often of a faster one, or else a new sample of the space."""
        plausible = self._failed_attempts < _ANY_TILES_AFTER
        if len(self._parents) >= _PARENTS // 2 and self._random.random() < _MUTATION_SHARE:
            for _ in range(8):
                _, parent = self._parents[int(len(self._parents) * self._random.random() ** 2)]
                child = self._space.mutate(parent, plausible)
                if child is not None and _signature(child) not in self._tried:
                    return child
        return self._space.sample(plausible)

    def _is_new_trace(self, trace: Trace) -> bool:
        """Says whether the trace has not been tried, and remembers it."""
        signature = _signature(trace)
        is_new = signature not in self._tried
        self._tried.add(signature)
        return is_new

    def _pick(self, count: int) -> list[Schedule]:
        """Takes the schedules with the best predictions out of the pool, and now and then a random one."""
        scored = {entry: entry.features for entry in self._pool if entry.features is not None}
        if scored:
            speeds = dict(zip(scored, self._model.predict(list(scored.values())), strict=True))
            self._pool.sort(key=lambda entry: -speeds.get(entry, 0.0))
        picked: list[_Proposal] = []
        while self._pool and len(picked) < count:
            explores = self._random.random() < _EXPLORATION_SHARE
            picked.append(self._pool.pop(self._random.randrange(len(self._pool)) if explores else 0))
        del self._pool[_RUNNERS_UP:]
        self._features |= {entry.sch: entry.features for entry in picked}
        return [entry.sch for entry in picked]


def _signature(trace: Trace) -> str:
    return "\n".join(trace.as_python(remove_postproc=True))
