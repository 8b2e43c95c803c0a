"""Checks and times candidates on one slot: briefly for trials, and interleaved for finals."""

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
from farm.measure.ranking import at_full_speed, is_final_over
from farm.records.types import Peak
from farm.tuners.protocol import Task
from farm.worker.calls import ChildError, MethodCall
from farm.worker.child import BASELINE, UNTUNED, ChildHandler
from farm.worker.core_pool import CorePool
from farm.worker.locks import DeviceLock
from farm.worker.processes import Child, ProcessFactory
from farm.worker.runner import RETRIED_OUTCOMES, BuiltCandidate, CandidateRunner, Failure, TaskError

# A trial takes three samples. It stops after the first or the second if the candidate is this many times slower than
# the best so far. A GPU's samples vary far less than a CPU's.
_EARLY_STOP_RATIOS = {"cpu": (3.0, 1.4), "cuda": (1.6, 1.2)}
_TOLERATED_SLOWDOWN = 1.35  # a device counts as disturbed if the reference kernel takes more, relative to its best
_RECOVERY_SECONDS = 2.0  # how long a disturbed device is waited for
_MAX_REPEATS = 2  # of a timing that was disturbed


@dataclass
class TimingBatch:
    """Holds what was measured in one turn on a slot. Samples are in microseconds, by key, BASELINE or UNTUNED."""

    samples: dict[str, list[float]] = field(default_factory=dict)
    failures: dict[str, Failure] = field(default_factory=dict)
    breakdowns: dict[str, dict[str, float]] = field(default_factory=dict)
    baseline_name: str | None = None
    cache: str = "warm"
    slowdown: float = 1.0  # of the reference kernel, if the samples had to be kept although they were disturbed
    repeats: int = 0  # how often disturbed samples were taken again
    peak: Peak | None = None


@dataclass
class Preview:
    """Holds rough times, in microseconds, that guide progress and budgets until a task's final has been run."""

    baseline: float = math.inf
    roofline: float = 0.0


class SlotTimer:
    """Does all checking and timing on one slot, for every task and tuner. It is thread-safe.

    It locks the slot against all campaigns on the host. Other programs take no such lock, so it also times a fixed
    reference kernel before and after each batch, to see whether they disturbed it.
    """

    def __init__(self, slot: Slot, pool: CorePool) -> None:
        self._slot, self._pool = slot, pool
        self._runners: dict[ProcessFactory, CandidateRunner] = {}
        self._mutex = threading.Lock()
        self._best_reference_seconds = math.inf
        self._stayed_disturbed = False  # through the last wait for the device to recover
        self._is_closed = False

    def warm_up_gpu(self, factory: ProcessFactory, call: MethodCall[ChildHandler, None]) -> None:
        """Has the slot's child start CUDA or import code. That takes seconds, which can pass during discovery."""
        with self._mutex, DeviceLock(lock_names(self._slot.cores, self._slot.gpu), exclusive=False) as lock:
            if not self._is_closed:
                self._runner(factory).warm_up(call, lock)

    def close(self) -> None:
        """Ends the slot's children, which frees its device."""
        with self._mutex:
            self._is_closed = True
            for runner in self._runners.values():
                runner.close()

    def preview(self, factory: ProcessFactory, task: Task) -> Preview:
        """Opens the task's bench, estimates its roofline and takes one sample of its baseline."""
        preview = Preview()
        with self._locked_runner(factory) as runner:
            if "work" in task.workload and (peak := runner.ask(task, ChildHandler.peak)):
                preview.roofline = estimated_microseconds(task.workload["work"], peak)
            if runner.ask(task, ChildHandler.load_baseline):
                sample = runner.attempt(task, partial(_sample, task, BASELINE))
                preview.baseline = math.inf if isinstance(sample, Failure) else sample
        return preview

    def needs_witnesses(self, factory: ProcessFactory, task: Task) -> bool:
        """Says whether the bench must see more stock candidates run before it knows the expected outputs."""
        with self._locked_runner(factory) as runner:
            return runner.ask(task, ChildHandler.needs_witnesses)

    def run_witnesses(
        self, factory: ProcessFactory, task: Task, witnesses: Sequence[BuiltCandidate]
    ) -> dict[str, Failure]:
        """Passes each candidate to `Bench.witness`, and returns the failures by key."""
        with self._locked_runner(factory) as runner:
            results = {built.key: runner.attempt(task, partial(_witness, task, built)) for built in witnesses}
        return {key: failure for key, failure in results.items() if failure}

    def screen(
        self, factory: ProcessFactory, task: Task, candidates: Sequence[BuiltCandidate], best: float, retried: set[str]
    ) -> TimingBatch:
        """Checks and briefly times a batch. `best` is the task's fastest time so far.

        A candidate that hangs or crashes gets a second try, unless it is in `retried`, having done so once already.
        """

        def measure(runner: CandidateRunner, batch: TimingBatch) -> None:
            fastest = best
            for built in candidates:
                if built.key in batch.failures:
                    continue
                limits = [fastest * ratio for ratio in _EARLY_STOP_RATIOS[self._slot.hardware.device]]
                action = partial(_screen_one, runner, task, built, limits, batch)
                result = runner.attempt(task, action)
                if isinstance(result, Failure) and result.outcome in RETRIED_OUTCOMES and built.key not in retried:
                    result = runner.attempt(task, action)
                if isinstance(result, Failure):
                    batch.failures[built.key] = result
                else:
                    batch.samples[built.key] = result
                    fastest = min(fastest, statistics.median_low(result))

        return self._repeat_if_disturbed(factory, task, measure)

    def final(
        self,
        factory: ProcessFactory,
        task: Task,
        finalists: Sequence[BuiltCandidate],
        incumbents: Sequence[str],
        untuned: bool,
    ) -> TimingBatch:
        """Checks the finalists again, and times them interleaved with the baseline and, if asked, the `untuned` form.

        Any failure starts the timing over. A finalist is then left out, except after its first hang or crash.
        The baseline's second failure raises TaskError. The untuned form is only for the report, and has one try.
        """
        retried: set[str] = set()

        def measure(runner: CandidateRunner, batch: TimingBatch) -> None:
            while remaining := [built for built in finalists if built.key not in batch.failures]:
                batch.baseline_name = runner.ask(task, ChildHandler.load_baseline)
                try:
                    others = [BASELINE] * bool(batch.baseline_name) + [UNTUNED] * (untuned and UNTUNED not in retried)
                    batch.samples = _time_finalists(runner, task, remaining, incumbents, others)
                except _KernelFailedError as error:
                    key, failure = error.key, error.failure
                else:
                    batch.peak = runner.ask(task, ChildHandler.peak) if "work" in task.workload else None
                    return
                if key == BASELINE and key in retried:
                    raise TaskError(f"the baseline failed: {failure.error}")
                if key in retried or (key not in (BASELINE, UNTUNED) and failure.outcome not in RETRIED_OUTCOMES):
                    batch.failures[key] = failure
                retried.add(key)

        return self._repeat_if_disturbed(factory, task, measure)

    def _repeat_if_disturbed(
        self, factory: ProcessFactory, task: Task, measure: Callable[[CandidateRunner, TimingBatch], None]
    ) -> TimingBatch:
        """Has `measure` fill in a batch, and again if the reference kernel ran slowly before or after it.

        If the device does not recover, or the repeats run out, the samples are kept and marked with the slowdown.
        """
        batch = TimingBatch()
        with self._locked_runner(factory) as runner:
            before = self._await_recovery(runner, task)
            while True:
                batch.samples.clear()
                measure(runner, batch)
                batch.cache = runner.cache
                slowdown = max(before, self._slowdown(runner, task))
                if slowdown <= _TOLERATED_SLOWDOWN or not batch.samples:
                    return batch
                if batch.repeats == _MAX_REPEATS:
                    break
                before = self._await_recovery(runner, task)
                if before > _TOLERATED_SLOWDOWN:
                    break
                batch.repeats += 1
        batch.slowdown = slowdown
        return batch

    def _slowdown(self, runner: CandidateRunner, task: Task) -> float:
        """Returns the reference kernel's time now, as a multiple of its best on this slot."""
        seconds = math.inf
        for _ in range(2):  # a single slow run may be chance
            elapsed, undisturbed = runner.ask(task, ChildHandler.reference_seconds)
            seconds = min(seconds, elapsed)
            self._best_reference_seconds = min(self._best_reference_seconds, undisturbed, elapsed)
            if seconds <= _TOLERATED_SLOWDOWN * self._best_reference_seconds:
                break
        return seconds / self._best_reference_seconds

    def _await_recovery(self, runner: CandidateRunner, task: Task) -> float:
        """Waits briefly for the device to be undisturbed, and returns its last slowdown.

        A device that stays disturbed is not waited for again until it has been seen to recover.
        """
        deadline = time.monotonic() + (0 if self._stayed_disturbed else _RECOVERY_SECONDS)
        while (slowdown := self._slowdown(runner, task)) > _TOLERATED_SLOWDOWN and time.monotonic() < deadline:
            time.sleep(0.1)
        self._stayed_disturbed = slowdown > _TOLERATED_SLOWDOWN
        return slowdown

    @contextmanager
    def _locked_runner(self, factory: ProcessFactory) -> Iterator[CandidateRunner]:
        """Yields the factory's runner, with the slot locked exclusively and all other work on it paused."""
        factory.warm_up()
        devices = lock_names(self._slot.cores, self._slot.gpu)
        with self._mutex, self._pool.avoiding(self._slot.cores), DeviceLock(devices, exclusive=True):
            yield self._runner(factory)

    def _runner(self, factory: ProcessFactory) -> CandidateRunner:
        return self._runners.setdefault(factory, CandidateRunner(factory, self._slot))


@dataclass
class _KernelFailedError(Exception):
    """Raised when a finalist or the baseline fails during a final."""

    key: str
    failure: Failure


def _witness(task: Task, built: BuiltCandidate, child: Child) -> None:
    child.run(MethodCall(ChildHandler.witness, built.candidate, built.artifact), task.run_seconds)


def _check(task: Task, built: BuiltCandidate, child: Child) -> None:
    child.run(MethodCall(ChildHandler.check, built.key, built.candidate, built.artifact), task.run_seconds)


def _load_untuned(task: Task, child: Child) -> bool:
    return child.run(MethodCall(ChildHandler.load_untuned), task.run_seconds)


def _sample(task: Task, key: str, child: Child, after_another: bool = True) -> float:
    microseconds = child.run(MethodCall(ChildHandler.time, key, after_another), task.run_seconds)
    if not 0 < microseconds < math.inf:
        raise ChildError(f"its timer read {microseconds}")
    return round(microseconds, 4)


def _screen_one(
    runner: CandidateRunner,
    task: Task,
    built: BuiltCandidate,
    limits: Sequence[float],
    batch: TimingBatch,
    child: Child,
) -> list[float]:
    """Checks a candidate and takes a sample, then one more for each of `limits` while its best sample is below it.

    If the task has a breakdown, it adds the candidate's to the batch.
    """
    _check(task, built, child)
    samples = [_sample(task, built.key, child)]
    for limit in limits:
        if min(samples) >= limit:
            break
        samples.append(_sample(task, built.key, child, after_another=False))
    if task.has_breakdown:
        batch.breakdowns[built.key] = child.run(MethodCall(ChildHandler.breakdown, built.key), task.run_seconds)
    runner.unload(child, built.key)
    return samples


def _time_finalists(
    runner: CandidateRunner,
    task: Task,
    finalists: Sequence[BuiltCandidate],
    incumbents: Sequence[str],
    others: Sequence[str],
) -> dict[str, list[float]]:
    """Checks the finalists, and returns by key their interleaved samples and those of the `others` that exist.

    Raises _KernelFailedError at the first failure, since that may have unloaded the other kernels too.
    """
    for built in finalists:
        if failure := runner.attempt(task, partial(_check, task, built)):
            raise _KernelFailedError(built.key, failure)

    has_untuned = UNTUNED in others and runner.attempt(task, partial(_load_untuned, task))
    if isinstance(has_untuned, Failure):
        raise _KernelFailedError(UNTUNED, has_untuned)

    def sample(key: str) -> float:
        result = runner.attempt(task, partial(_sample, task, key))
        if isinstance(result, Failure):
            raise _KernelFailedError(key, result)
        return result

    keys = [built.key for built in finalists]
    timers = {key: partial(sample, key) for key in (*keys, *others) if has_untuned or key != UNTUNED}
    timings = time_interleaved(timers, until=partial(is_final_over, finalists=keys, incumbents=incumbents))
    return at_full_speed(timings.samples)
