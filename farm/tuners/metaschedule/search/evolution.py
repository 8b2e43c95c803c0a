"""Steady-state evolution in a design space.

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
_OFFSPRING_PER_PICK = 2
_RUNNERS_UP = 256
_MUTATION_SHARE = 0.7
_EXPLORATION_SHARE = 0.1
_PATIENCE_SECONDS = 2.0
# Barren attempts in a row after which tiles need no longer be plausible, and after which the space has ended.
_RELAX_AFTER, _END_AFTER = 24, 160


@dataclass(frozen=True, eq=False)
class _Offspring:
    sch: Schedule
    features: np.ndarray | None


class Evolution:
    def __init__(self, space: DesignSpace, is_new: Callable[[Schedule], bool], seed: int) -> None:
        self._space, self._is_new, self._random = space, is_new, random.Random(seed)
        self._model = CostModel(space.context)
        self._parents: list[tuple[float, Trace]] = []
        self._pool: list[_Offspring] = []
        self._features: dict[Schedule, np.ndarray | None] = {}  # of those that are being measured
        self._tried: set[str] = set()
        self._barren = 0 if space.sketches else _END_AFTER
        # TVM releases the GIL. The other cores are left to the builds.
        self._threads = min(8, max(1, len(os.sched_getaffinity(0)) // 2))

    def learn(self, measured: list[tuple[Schedule, float | None]]) -> None:
        for sch, microseconds in measured:
            features = self._features.pop(sch, None)
            features = self._model.features(sch) if features is None else features
            if features is not None:
                self._model.add(features, microseconds)
            if microseconds:
                self._parents.append((microseconds, sch.trace))
        self._parents = sorted(self._parents, key=lambda parent: parent[0])[:_PARENTS]

    def breed(self, count: int) -> list[Schedule] | None:
        """None once the space has ended."""
        self._model.train_if_due()
        wanted = len(self._pool) + count * (_OFFSPRING_PER_PICK if self._model.is_ready else 1)
        deadline = time.monotonic() + _PATIENCE_SECONDS
        with ThreadPoolExecutor(self._threads) as threads:
            while len(self._pool) < wanted and self._barren < _END_AFTER:
                self._grow(min(wanted - len(self._pool), 4 * self._threads), threads)
                if self._pool and time.monotonic() > deadline:
                    break
        return self._pick(count) if self._pool else None

    def _grow(self, attempts: int, threads: ThreadPoolExecutor) -> None:
        traces = [self._conceive() for _ in range(attempts)]
        seeds = [self._random.randrange(1, 2**30) for _ in traces]
        schedules = list(threads.map(self._space.apply, traces, seeds))
        fresh = [sch for sch in schedules if sch is not None and self._is_first(sch.trace) and self._is_new(sch)]
        self._barren = 0 if fresh else self._barren + attempts
        features = threads.map(self._model.features, fresh) if self._model.is_ready else [None] * len(fresh)
        self._pool += map(_Offspring, fresh, features)

    def _conceive(self) -> Trace:
        plausible = self._barren < _RELAX_AFTER
        if len(self._parents) >= _PARENTS // 2 and self._random.random() < _MUTATION_SHARE:
            for _ in range(8):
                _, parent = self._parents[int(len(self._parents) * self._random.random() ** 2)]
                child = self._space.mutate(parent, plausible)
                if child is not None and _signature(child) not in self._tried:
                    return child
        return self._space.sample(plausible)

    def _is_first(self, trace: Trace) -> bool:
        signature = _signature(trace)
        is_first = signature not in self._tried
        self._tried.add(signature)
        return is_first

    def _pick(self, count: int) -> list[Schedule]:
        scored = {child: child.features for child in self._pool if child.features is not None}
        if scored:
            speeds = dict(zip(scored, self._model.predict(list(scored.values())), strict=True))
            self._pool.sort(key=lambda child: -speeds.get(child, 0.0))
        picked: list[_Offspring] = []
        while self._pool and len(picked) < count:
            explores = self._random.random() < _EXPLORATION_SHARE
            picked.append(self._pool.pop(self._random.randrange(len(self._pool)) if explores else 0))
        del self._pool[_RUNNERS_UP:]
        self._features |= {child.sch: child.features for child in picked}
        return [child.sch for child in picked]


def _signature(trace: Trace) -> str:
    return "\n".join(trace.as_python(remove_postproc=True))
