"""One task's builds on one node: each candidate is built once, and a slow one holds up no other."""

import statistics
import threading
import time
from collections.abc import Iterable, Sequence
from concurrent.futures import FIRST_COMPLETED, Executor, Future, wait

from farm.canonical import digest
from farm.records.types import Candidate
from farm.tuners.protocol import Task
from farm.worker.core_pool import Background
from farm.worker.fork_server import ChildError
from farm.worker.processes import Nursery
from farm.worker.runner import RETRIED, Built, Failure

_STRAGGLER_SECONDS, _EAGER_SECONDS = 2.0, 0.2
_SHORTEST_LIMIT, _LIMIT_IN_MEDIANS = 20.0, 10
_FEWEST_DURATIONS, _MOST_DURATIONS = 2, 64


class Builds:
    def __init__(self, nursery: Nursery, background: Background, threads: Executor) -> None:
        self._nursery, self._background, self._threads = nursery, background, threads
        self._builds: dict[str, Future[Built | Failure]] = {}
        self._durations: list[float] = []
        self._mutex = threading.Lock()

    def finished(self, task: Task, candidates: Sequence[Candidate]) -> tuple[list[Built], dict[str, Failure]]:
        results = {key: build.result() for key, build in self.start(task, candidates).items()}
        built = [result for result in results.values() if isinstance(result, Built)]
        return built, {key: result for key, result in results.items() if isinstance(result, Failure)}

    def unfinished(self, task: Task, candidates: Sequence[Candidate], is_eager: bool) -> list[Candidate]:
        """Waits for the first, and then a moment if `is_eager`, or while others keep finishing or wait for a core."""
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
        with self._mutex:
            for key in keys:
                self._builds.pop(key, None)

    def start(self, task: Task, candidates: Sequence[Candidate]) -> dict[str, Future[Built | Failure]]:
        started = {}
        with self._mutex:
            for candidate in candidates:
                build = self._builds.get(key := digest(candidate))
                if build is None or (build.done() and build.exception()):
                    build = self._builds[key] = self._threads.submit(self._build, task, candidate)
                started[key] = build
        return started

    def _build(self, task: Task, candidate: Candidate, is_retry: bool = False) -> Built | Failure:
        self._nursery.warm_up()  # a failed import is not the candidate's fault
        started, limit = time.monotonic(), self._limit(task, candidate)
        try:
            artifact = self._background.run(self._nursery, "build", task, candidate, seconds=limit, fresh=is_retry)
        except ChildError as error:
            if error.outcome in RETRIED and not is_retry:
                return self._build(task, candidate, is_retry=True)
            return Failure(error.outcome or "build_error", error.message)
        if len(self._durations) < _MOST_DURATIONS:
            self._durations.append(time.monotonic() - started)
        return Built(candidate, artifact)

    def _limit(self, task: Task, candidate: Candidate) -> float:
        """A search's guess that takes ten times as long as its peers is unrolled past all use."""
        if task.has_set_timeout or candidate in task.stock or len(self._durations) < _FEWEST_DURATIONS:
            return task.build_seconds
        return min(task.build_seconds, max(_SHORTEST_LIMIT, _LIMIT_IN_MEDIANS * statistics.median(self._durations)))
