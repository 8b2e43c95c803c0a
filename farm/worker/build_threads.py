"""Runs the builds of all of a node's tasks, and fills idle threads with builds that will be needed later."""

import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")


class BuildThreads:
    """Runs builds in the order in which they are submitted, with a thread for each core. It is thread-safe."""

    def __init__(self, count: int) -> None:
        self._count, self._executor = count, ThreadPoolExecutor(count)
        self._unfinished = 0
        self._sources: deque[Callable[[], bool]] = deque()
        self._counting, self._filling = threading.Lock(), threading.Lock()

    def submit(self, build: Callable[[], T]) -> Future[T]:
        with self._counting:
            self._unfinished += 1
        return self._executor.submit(self._run, build)

    def when_idle(self, submit_next: Callable[[], bool]) -> None:
        """Calls `submit_next` whenever a thread would be idle, until it returns False to say that it has no more.

        No such build is queued, so one that is needed now waits only for those that are running.
        """
        with self._filling:
            self._sources.append(submit_next)
        self._fill()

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
            self._fill()

    def _fill(self) -> None:
        with self._filling:
            while self._sources and self._unfinished < self._count:
                if not self._sources[0]():
                    self._sources.popleft()
