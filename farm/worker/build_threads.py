"""Runs the builds of all of a node's tasks, and fills idle cores with builds that will be needed later."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")

BuildSource = Callable[[], bool]  # submits one more build, or returns False if it has none


class BuildThreads:
    """Runs builds in the order in which they are submitted, on `count` threads. It is thread-safe.

    `usable_cores` says how many builds can really run now, since some cores serve a GPU or are not reserved.
    """

    def __init__(self, count: int, usable_cores: Callable[[], int]) -> None:
        self._executor, self._usable_cores = ThreadPoolExecutor(count), usable_cores
        self._unfinished = 0
        self._sources: dict[BuildSource, None] = {}
        self._counting, self._filling = threading.Lock(), threading.Lock()

    def submit(self, build: Callable[[], T]) -> Future[T]:
        with self._counting:
            self._unfinished += 1
        return self._executor.submit(self._run, build)

    def add_source(self, source: BuildSource) -> None:
        """Has a source submit its builds when cores are idle, after those of earlier sources."""
        with self._filling:
            self._sources[source] = None
        self.fill()

    def remove_source(self, source: BuildSource) -> None:
        with self._filling:
            self._sources.pop(source, None)

    def fill(self) -> None:
        """Has the sources fill all idle cores but one, so that even builds that hang leave room for needed work."""
        with self._filling:
            while self._sources and self._unfinished < self._usable_cores() - 1:
                if not (source := next(iter(self._sources)))():
                    del self._sources[source]

    def close(self) -> None:
        """Cancels the builds that have not started."""
        with self._filling:
            self._sources.clear()
        self._executor.shutdown(wait=False, cancel_futures=True)

    def _run(self, build: Callable[[], T]) -> T:
        try:
            return build()
        finally:
            with self._counting:
                self._unfinished -= 1
            self.fill()
