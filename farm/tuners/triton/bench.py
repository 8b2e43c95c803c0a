"""Checks a task's configs on every one of its cases, and times them."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import torch
import triton
from triton.compiler.errors import CompilationError
from triton.runtime.errors import OutOfResources, PTXASError

from farm.canonical import Json, digest
from farm.measure.outcomes import BuildError, CandidateError, OutOfResourcesError
from farm.records.types import Candidate
from farm.tuners.protocol import Bench, Site, Task
from farm.tuners.triton.captured_runner import CapturedReplay
from farm.tuners.triton.case_runner import Replay, Timer, mean_timer
from farm.tuners.triton.function_runner import FunctionReplay
from farm.tuners.triton.host_config_runner import HostReplay
from farm.tuners.triton.scratch import scratch_path
from farm.tuners.triton.spaces import breaks_tie
from farm.tuners.triton.vote import Jury

OWN_RUNS, WIDENED_RUNS = 3, 6  # a race shows only now and then, and nobody has run a widened config before


class TritonBench(Bench):
    def __init__(self, task: Task, site: Site) -> None:
        self._task, device = task, site.hardware.device
        if device == "cuda":
            self.cache = "cold"
        self._replays = [_replay(task, case.spec, site) for case in task.cases]
        self._juries = [
            Jury(
                scratch_path(site, "juries", task.workload["key"], case.digest, sorted(map(digest, task.stock))),
                len(task.stock),
                case.spec["precision"],
                device,
                replay.reference,
            )
            for case, replay in zip(task.cases, self._replays, strict=True)
        ]

    def needs_witnesses(self) -> bool:
        return any(True for _ in self._unsettled())

    def witness(self, candidate: Candidate, artifact: Any) -> None:
        name, errors = digest(candidate), []
        for replay, jury in self._unsettled():
            if not jury.has_heard(name):
                try:
                    with _named_outcomes():
                        jury.hear(name, replay.testify(candidate))
                except Exception as error:
                    jury.excuse(name, str(error))
                    errors.append(error)
        if errors:
            raise errors[0]

    def load(self, candidate: Candidate, artifact: Any) -> "_Kernel":
        if breaks_tie(self._task, candidate):
            raise CandidateError("its tied knobs do not suit the entry's other shapes")
        return _Kernel(self, candidate)

    def baseline(self) -> tuple[str, Timer] | None:
        return ("config=None", self.timer(None)) if "host" in self._task.cases[0].spec else None

    def check(self, candidate: Candidate) -> None:
        runs = OWN_RUNS if candidate in self._task.stock else WIDENED_RUNS
        for replay, jury in zip(self._replays, self._juries, strict=True):
            answer, poisoned, all_need_reset = jury.verdict()
            with _named_outcomes():
                replay.check(candidate, answer, poisoned, [True] + [all_need_reset] * (runs - 1))

    def timer(self, candidate: Any) -> Timer:
        timers = [replay.timer(candidate) for replay in self._replays]
        return mean_timer(timers, [case.weight for case in self._task.cases])

    def _unsettled(self) -> Iterator[tuple[Replay, Jury]]:
        for case, replay, jury in zip(self._task.cases, self._replays, self._juries, strict=True):
            if (replay.reference is None or case.spec["resets"]) and not jury.is_settled():
                yield replay, jury


class _Kernel:
    def __init__(self, bench: TritonBench, candidate: Candidate) -> None:
        self._bench, self._candidate = bench, candidate

    def check(self) -> None:
        self._bench.check(self._candidate)

    def time(self) -> float:
        return self._timer()

    @cached_property
    def _timer(self) -> Timer:
        return self._bench.timer(self._candidate)


def _replay(task: Task, spec: Json, site: Site) -> Replay:
    if "host" in spec:
        return HostReplay(spec, site)
    if "function" in spec:
        return FunctionReplay(task.workload["key"], spec, site)
    if site.hardware.kind == "cuda":  # the program had set one, if its kernel makes tensor descriptors
        triton.set_allocator(lambda size, alignment, stream: torch.empty(size, dtype=torch.int8, device="cuda"))
    return CapturedReplay(spec, site)


@contextmanager
def _named_outcomes() -> Iterator[None]:
    """For what no builder could compile ahead, and for limits that show only when a binary is loaded."""
    try:
        yield
    except OutOfResources as error:
        raise OutOfResourcesError(str(error)) from None
    except (CompilationError, PTXASError) as error:
        raise BuildError(str(error)) from None
