"""All timing on one slot: brief screening of a batch, and finals."""

import math
import statistics
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial

from farm.hardware.roofline import estimated_microseconds
from farm.hardware.slots import Slot, lock_names
from farm.measure.interleaved import time_interleaved
from farm.measure.ranking import is_final_over
from farm.records.types import Peak
from farm.tuners.protocol import Task
from farm.worker.child import BASELINE
from farm.worker.core_pool import Background
from farm.worker.fork_server import ChildError
from farm.worker.locks import Hold
from farm.worker.processes import Child, Nursery
from farm.worker.runner import RETRIED, Built, Failure, Runner, TaskError

# After one sample and after two, this many times the best so far. A GPU's samples vary far less.
HOPELESS = {"cpu": (3.0, 1.4), "cuda": (1.6, 1.2)}
DISTURBED = 1.35  # times the reference kernel's best
_CALM_PATIENCE_SECONDS, _REPEATS = 2.0, 2


@dataclass
class Heat:
    """What one turn on the device found, by candidate key."""

    samples: dict[str, list[float]] = field(default_factory=dict)
    failures: dict[str, Failure] = field(default_factory=dict)
    baseline_name: str | None = None
    cache: str = "warm"
    slowdown: float = 1.0  # of the reference kernel, where the device never calmed down
    repeats: int = 0
    peak: Peak | None = None


@dataclass
class Preview:
    """Rough microseconds that steer a task until its final has timed everything properly."""

    baseline: float = math.inf
    roofline: float = 0.0


class Station:
    def __init__(self, slot: Slot, background: Background) -> None:
        self.slot, self._background = slot, background
        self._runners: dict[Nursery, Runner] = {}
        self._mutex = threading.Lock()
        self._best_reference = math.inf
        self._is_restless = False

    def wake_gpu(self, nursery: Nursery) -> None:
        """Starting CUDA takes seconds, which can pass while tasks are being discovered."""
        with self._mutex, Hold(lock_names(self.slot.cores, self.slot.gpu), exclusive=False) as hold:
            self._runner(nursery).wake(hold)

    def preview(self, nursery: Nursery, task: Task) -> Preview:
        """Sets up the bench while the first builds run."""
        preview = Preview()
        with self._owning(nursery) as runner:
            if "work" in task.workload and (peak := runner.ask(task, "peak")):
                preview.roofline = estimated_microseconds(task.workload["work"], peak)
            if runner.ask(task, "load_baseline"):
                sample = runner.attempt(task, partial(_sample, task, BASELINE, True))
                preview.baseline = math.inf if isinstance(sample, Failure) else sample
        return preview

    def needs_witnesses(self, nursery: Nursery, task: Task) -> bool:
        with self._owning(nursery) as runner:
            return runner.ask(task, "needs_witnesses")

    def hear(self, nursery: Nursery, task: Task, witnesses: Sequence[Built]) -> dict[str, Failure]:
        """Returns those that abstained by failing."""
        with self._owning(nursery) as runner:
            testimony = {built.key: runner.attempt(task, partial(_witness, task, built)) for built in witnesses}
        return {key: failure for key, failure in testimony.items() if failure}

    def screen(self, nursery: Nursery, task: Task, batch: Sequence[Built], best: float, struck: set[str]) -> Heat:
        """`struck` candidates have had one of their two tries."""

        def run(runner: Runner, heat: Heat) -> None:
            fastest = best
            for built in batch:
                if built.key in heat.failures:
                    continue
                limits = [fastest * factor for factor in HOPELESS[self.slot.hardware.device]]
                action = partial(_screen, runner, task, built, limits)
                result = runner.attempt(task, action)
                if isinstance(result, Failure) and result.outcome in RETRIED and built.key not in struck:
                    result = runner.attempt(task, action)
                if isinstance(result, Failure):
                    heat.failures[built.key] = result
                else:
                    heat.samples[built.key] = result
                    fastest = min(fastest, statistics.median_low(result))

        return self._undisturbed(nursery, task, run)

    def final(self, nursery: Nursery, task: Task, finalists: Sequence[Built], holders: Sequence[str]) -> Heat:
        struck: set[str] = set()

        def run(runner: Runner, heat: Heat) -> None:
            while standing := [built for built in finalists if built.key not in heat.failures]:
                heat.baseline_name = runner.ask(task, "load_baseline")
                fallen = _interleave(runner, task, standing, holders, heat)
                if fallen is None:
                    heat.peak = runner.ask(task, "peak") if "work" in task.workload else None
                    return
                key, failure = fallen
                heat.samples.clear()
                if key == BASELINE and key in struck:
                    raise TaskError(f"the baseline failed: {failure.error}")
                if key in struck or (key != BASELINE and failure.outcome not in RETRIED):
                    heat.failures[key] = failure
                struck.add(key)

        return self._undisturbed(nursery, task, run)

    def _undisturbed(self, nursery: Nursery, task: Task, run: Callable[[Runner, Heat], None]) -> Heat:
        """Repeats timings around which the reference kernel ran slowly, as long as the device calms down again."""
        heat = Heat()
        with self._owning(nursery) as runner:
            before = self._slowdown_once_calm(runner, task)
            while True:
                heat.samples.clear()
                run(runner, heat)
                heat.cache = runner.cache
                slowdown = max(before, self._slowdown(runner, task))
                if slowdown <= DISTURBED or not heat.samples:
                    return heat
                if heat.repeats == _REPEATS or (before := self._slowdown_once_calm(runner, task)) > DISTURBED:
                    heat.slowdown = slowdown
                    return heat
                heat.repeats += 1

    def _slowdown(self, runner: Runner, task: Task) -> float:
        seconds = math.inf
        for _ in range(2):  # one hiccup is no slow spell
            elapsed, alone = runner.ask(task, "reference_seconds")
            seconds, self._best_reference = min(seconds, elapsed), min(self._best_reference, alone, elapsed)
            if seconds <= DISTURBED * self._best_reference:
                break
        return seconds / self._best_reference

    def _slowdown_once_calm(self, runner: Runner, task: Task) -> float:
        """A device that stays slow is not waited for again until it has been seen calm."""
        deadline = time.monotonic() + (0 if self._is_restless else _CALM_PATIENCE_SECONDS)
        while (slowdown := self._slowdown(runner, task)) > DISTURBED and time.monotonic() < deadline:
            time.sleep(0.1)
        self._is_restless = slowdown > DISTURBED
        return slowdown

    @contextmanager
    def _owning(self, nursery: Nursery) -> Iterator[Runner]:
        nursery.warm_up()
        devices = lock_names(self.slot.cores, self.slot.gpu)
        with self._mutex, self._background.avoiding(self.slot.cores), Hold(devices, exclusive=True):
            yield self._runner(nursery)

    def _runner(self, nursery: Nursery) -> Runner:
        return self._runners.setdefault(nursery, Runner(nursery, self.slot))


def _witness(task: Task, built: Built, child: Child) -> None:
    child.call("witness", built.candidate, built.artifact, seconds=task.run_seconds)


def _check(task: Task, built: Built, child: Child) -> None:
    child.call("check", built.key, built.candidate, built.artifact, seconds=task.run_seconds)


def _sample(task: Task, key: str, after_another: bool, child: Child) -> float:
    microseconds = child.call("time", key, after_another, seconds=task.run_seconds)
    if not 0 < microseconds < math.inf:
        raise ChildError(f"its timer read {microseconds}")
    return round(microseconds, 4)


def _screen(runner: Runner, task: Task, built: Built, limits: Sequence[float], child: Child) -> list[float]:
    _check(task, built, child)
    samples = [_sample(task, built.key, True, child)]
    while len(samples) <= len(limits) and min(samples) < limits[len(samples) - 1]:
        samples.append(_sample(task, built.key, False, child))
    runner.unload(child, built.key)
    return samples


def _interleave(
    runner: Runner, task: Task, finalists: Sequence[Built], holders: Sequence[str], heat: Heat
) -> tuple[str, Failure] | None:
    """Fills in the heat's samples, or returns the first to fail: the others may have been unloaded with it."""
    for built in finalists:
        if failure := runner.attempt(task, partial(_check, task, built)):
            return built.key, failure
    keys = [built.key for built in finalists] + ([BASELINE] if heat.baseline_name else [])

    def sample(key: str) -> float:
        microseconds = runner.attempt(task, partial(_sample, task, key, True))
        if isinstance(microseconds, Failure):
            raise _SampleError(key, microseconds)
        return microseconds

    is_over = partial(is_final_over, finalists=[built.key for built in finalists], holders=holders)
    try:
        heat.samples = time_interleaved({key: partial(sample, key) for key in keys}, until=is_over).samples
    except _SampleError as error:
        return error.key, error.failure
    return None


@dataclass
class _SampleError(Exception):
    """Ends an interleaved timing in which a kernel has failed."""

    key: str
    failure: Failure
