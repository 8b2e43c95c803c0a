"""Builds, searches and discovery: single-threaded work on every core that is not timing."""

import threading
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from farm.hardware.cpu import Core
from farm.hardware.gpus import Gpu
from farm.hardware.slots import lock_names
from farm.worker.fork_server import ChildError
from farm.worker.locks import Hold
from farm.worker.processes import LEAK_BYTES, SETUP_SECONDS, Child, Nursery


class Background:
    def __init__(self, cores: Sequence[Core]) -> None:
        self._free = list(cores)
        self._timing: Counter[Core] = Counter()
        self._urgent_waiters = 0
        self._changed = threading.Condition()
        self._idle: defaultdict[Nursery, list[Child]] = defaultdict(list)

    def run(
        self,
        nursery: Nursery,
        method: str,
        *arguments: Any,
        seconds: float = SETUP_SECONDS,
        urgent: bool = False,
        gpu: Gpu | None = None,
        fresh: bool = False,
    ) -> Any:
        """Calls an idle child of `nursery`, or a new one if there is none or a `fresh` one is wanted."""
        nursery.warm_up()
        with self._core(urgent) as core:
            with self._changed:
                idle = self._idle[nursery].pop() if self._idle[nursery] else None
            if idle and fresh:
                idle.end()
            child = idle if idle and idle.alive else nursery.spawn()
            try:
                return self._call(child, core, gpu, method, arguments, seconds)
            finally:
                self._keep_unless_leaking(nursery, child)

    def run_in(self, child: Child, method: str, *arguments: Any) -> Any:
        """Calls a child that has state, ahead of the builds: they will run dry without it."""
        with self._core(urgent=True) as core:
            return self._call(child, core, None, method, arguments, SETUP_SECONDS)

    def avoid(self, cores: Sequence[Core]) -> None:
        with self._changed:
            self._timing.update(cores)

    @contextmanager
    def avoiding(self, cores: Sequence[Core]) -> Iterator[None]:
        self.avoid(cores)
        try:
            yield
        finally:
            with self._changed:
                self._timing.subtract(cores)
                self._changed.notify_all()

    def _call(self, child: Child, core: Core, gpu: Gpu | None, method: str, arguments: Any, seconds: float) -> Any:
        with Hold(lock_names([core], gpu), exclusive=False) as hold:
            child.pin([core])
            return child.call(method, *arguments, seconds=seconds, shared=hold)

    def _keep_unless_leaking(self, nursery: Nursery, child: Child) -> None:
        try:
            memory = child.call("memory")
        except ChildError:
            return
        child.settled_memory = child.settled_memory or memory
        if memory > child.settled_memory + LEAK_BYTES:
            child.end()
        else:
            with self._changed:
                self._idle[nursery].append(child)

    @contextmanager
    def _core(self, urgent: bool) -> Iterator[Core]:
        def available() -> Core | None:
            if self._urgent_waiters and not urgent:
                return None
            return next((core for core in self._free if not self._timing[core]), None)

        with self._changed:
            self._urgent_waiters += urgent
            core = self._changed.wait_for(available)
            assert core
            self._urgent_waiters -= urgent
            self._free.remove(core)
            self._changed.notify_all()
        try:
            yield core
        finally:
            with self._changed:
                self._free.append(core)
                self._changed.notify_all()
