"""Builds one task's candidates in parallel, so that each is built once and a slow one holds up no other."""

import statistics
import threading
import time
from collections.abc import Iterable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from functools import partial

from farm.canonical import digest
from farm.records.types import Candidate
from farm.tuners.protocol import Task
from farm.worker.build_threads import BuildThreads
from farm.worker.calls import ChildError, MethodCall
from farm.worker.child import ChildHandler
from farm.worker.core_pool import CorePool
from farm.worker.processes import ProcessFactory
from farm.worker.runner import RETRIED_OUTCOMES, BuiltCandidate, Failure

_STRAGGLER_SECONDS = 2.0  # a batch goes on without its running builds once none has finished for this long
_EAGER_SECONDS = 0.2  # an eager batch waits this long after its first build
_SHORTEST_LIMIT_SECONDS, _LIMIT_IN_MEDIANS = 20.0, 10
_MIN_DURATIONS, _MAX_DURATIONS = 2, 64  # from which that median is taken


class Builds:
    """Starts the builds of one task on one node, and keeps their results by candidate key. It is thread-safe."""

    def __init__(self, factory: ProcessFactory, pool: CorePool, threads: BuildThreads) -> None:
        self._factory, self._pool, self._threads = factory, pool, threads
        self._builds: dict[str, Future[BuiltCandidate | Failure]] = {}
        self._ahead: dict[str, tuple[Task, Candidate]] = {}  # to be built when a core is idle
        self._durations: list[float] = []
        self._mutex = threading.RLock()

    def start(self, task: Task, candidates: Sequence[Candidate]) -> dict[str, Future[BuiltCandidate | Failure]]:
        """Returns each candidate's build by key, starting those that are new.

        A build that raised, as when the fork server died, is started again. One that ended in a Failure is not.
        """
        started = {}
        with self._mutex:
            for candidate in candidates:
                build = self._builds.get(key := digest(candidate))
                if build is None or (build.done() and build.exception()):
                    build = self._builds[key] = self._threads.submit(partial(self._build, task, candidate))
                started[key] = build
                self._ahead.pop(key, None)
        return started

    def start_ahead(self, task: Task, candidates: Sequence[Candidate]) -> None:
        """Has the candidates built whenever no other build needs a core, unless they are asked for sooner."""
        with self._mutex:
            self._ahead |= {digest(candidate): (task, candidate) for candidate in candidates}
        self._threads.add_source(self._start_next)

    def wait_for_all(
        self, task: Task, candidates: Sequence[Candidate]
    ) -> tuple[list[BuiltCandidate], dict[str, Failure]]:
        """Builds the candidates. Returns those that were built, and the failures of the others by key."""
        results = {key: build.result() for key, build in self.start(task, candidates).items()}
        built = [result for result in results.values() if isinstance(result, BuiltCandidate)]
        return built, {key: result for key, result in results.items() if isinstance(result, Failure)}

    def wait_for_some(self, task: Task, candidates: Sequence[Candidate], is_eager: bool) -> list[Candidate]:
        """Waits for at least one of the candidates to be built, and returns those that are still building.

        If `is_eager`, it waits only a moment longer. Otherwise it waits while builds keep finishing or are queued.
        """
        builds = self.start(task, candidates)
        pending = wait(builds.values(), return_when=FIRST_COMPLETED).not_done
        if is_eager:
            pending = wait(pending, _EAGER_SECONDS).not_done
        while pending and not is_eager:
            done, pending = wait(pending, _STRAGGLER_SECONDS, FIRST_COMPLETED)
            if not done and all(build.running() for build in pending):
                break
        return [candidate for candidate in candidates if builds[digest(candidate)] in pending]

    def forget(self, keys: Iterable[str]) -> None:
        """Frees these candidates' artifacts. They are built again if they are asked for."""
        with self._mutex:
            for key in keys:
                self._builds.pop(key, None)

    def finish(self) -> None:
        """Starts no more builds ahead, and waits until none is queued or running."""
        self._threads.remove_source(self._start_next)
        with self._mutex:
            builds = list(self._builds.values())
        wait(builds)

    def _start_next(self) -> bool:
        with self._mutex:
            if not self._ahead:
                return False
            task, candidate = next(iter(self._ahead.values()))
            self.start(task, [candidate])
            return True

    def _build(self, task: Task, candidate: Candidate, is_retry: bool = False) -> BuiltCandidate | Failure:
        self._factory.warm_up()  # outside the `try`, since a failed import is not the candidate's fault
        started, limit = time.monotonic(), self._time_limit(task, candidate)
        call = MethodCall(ChildHandler.build, task, candidate)
        try:
            artifact = self._pool.run(self._factory, call, seconds=limit, fresh=is_retry)
        except ChildError as error:
            if error.outcome in RETRIED_OUTCOMES and not is_retry:
                return self._build(task, candidate, is_retry=True)
            return Failure(error.outcome or "build_error", error.message)
        if len(self._durations) < _MAX_DURATIONS:
            self._durations.append(time.monotonic() - started)
        return BuiltCandidate(candidate, artifact)

    def _time_limit(self, task: Task, candidate: Candidate) -> float:
        """Returns the seconds that a build may take.

        A searched candidate that takes ten times the median is usually unrolled too far to be of use, so it is cut
        short. Stock candidates get the task's whole limit, and so do all if the campaign has set one.
        """
        if task.has_set_timeout or candidate in task.stock or len(self._durations) < _MIN_DURATIONS:
            return task.build_seconds
        relative_limit = _LIMIT_IN_MEDIANS * statistics.median(self._durations)
        return min(task.build_seconds, max(_SHORTEST_LIMIT_SECONDS, relative_limit))
