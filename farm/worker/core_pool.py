"""Runs builds, searches and discovery, each on one core, on the cores that are not being used for timing."""

import threading
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

from farm.hardware.cpu import Core
from farm.hardware.gpus import Gpu
from farm.hardware.slots import lock_names
from farm.worker.calls import ChildError, MethodCall
from farm.worker.child import ChildHandler
from farm.worker.locks import DeviceLock
from farm.worker.processes import LEAK_BYTES, SETUP_SECONDS, Child, ProcessFactory

T = TypeVar("T")


class CorePool:
    """Gives each single-threaded call a core of its own, and keeps idle children for reuse. It is thread-safe.

    A call holds its core's lock shared, so it is paused whenever any campaign on the host times on that core.
    """

    def __init__(self, cores: Sequence[Core]) -> None:
        self._cores = list(cores)
        self._taken: set[Core] = set()
        self._excluded: set[Core] = set()
        self._avoided: Counter[Core] = Counter()  # how many slots want each core left alone
        self._urgent_waiters = 0
        self._changed = threading.Condition()
        self._idle: defaultdict[ProcessFactory, list[Child]] = defaultdict(list)

    def run(
        self,
        factory: ProcessFactory,
        call: MethodCall[ChildHandler, T],
        seconds: float = SETUP_SECONDS,
        urgent: bool = False,
        gpu: Gpu | None = None,
        fresh: bool = False,
    ) -> T:
        """Runs a call in an idle child of `factory`, or in a new one if none is idle or a `fresh` one is wanted.

        An `urgent` call gets the next free core ahead of the others. A call that may use a GPU names it in `gpu`,
        so that it is also paused for timings there.
        """
        factory.warm_up()
        with self._take_core(urgent) as core:
            with self._changed:
                idle = self._idle[factory].pop() if self._idle[factory] else None
            if idle and fresh:
                idle.end()
            child = idle if idle and idle.alive else factory.spawn()
            try:
                return _run_on_core(child, call, core, gpu, seconds)
            finally:
                self._keep_unless_leaking(factory, child)

    def run_in(self, child: Child, call: MethodCall[ChildHandler, T]) -> T:
        """Runs a call in the caller's own child, such as a searcher. It is urgent, since builds wait for proposals."""
        with self._take_core(urgent=True) as core:
            return _run_on_core(child, call, core, None, SETUP_SECONDS)

    def usable_cores(self) -> int:
        """Returns how many calls can run at once."""
        with self._changed:
            return sum(core not in self._excluded for core in self._cores)

    def set_cores(self, cores: Sequence[Core]) -> None:
        """Uses these cores from now on. Returns once the calls on any others have ended."""
        with self._changed:
            self._cores = list(cores)
            self._changed.notify_all()
            self._changed.wait_for(lambda: self._taken.issubset(self._cores))

    def exclude(self, cores: Sequence[Core]) -> None:
        """Starts no more calls on these cores, in place of those that were excluded before."""
        with self._changed:
            self._excluded = set(cores)
            self._changed.notify_all()

    def end_idle(self, factory: ProcessFactory) -> None:
        """Ends the factory's idle children."""
        with self._changed:
            children = self._idle.pop(factory, [])
        for child in children:
            child.end()

    @contextmanager
    def avoiding(self, cores: Sequence[Core]) -> Iterator[None]:
        """Starts no calls on these cores for the length of a `with` block."""
        with self._changed:
            self._avoided.update(cores)
        try:
            yield
        finally:
            with self._changed:
                self._avoided.subtract(cores)
                self._changed.notify_all()

    def _keep_unless_leaking(self, factory: ProcessFactory, child: Child) -> None:
        """Keeps a child for reuse, unless it is dead or has grown too much since its first call."""
        try:
            memory = child.call(ChildHandler.memory)
        except ChildError:
            return
        child.earlier_memory = child.earlier_memory or memory
        if memory > child.earlier_memory + LEAK_BYTES:
            child.end()
        else:
            with self._changed:
                self._idle[factory].append(child)

    @contextmanager
    def _take_core(self, urgent: bool) -> Iterator[Core]:
        def available() -> Core | None:
            if self._urgent_waiters and not urgent:
                return None
            free = (core for core in self._cores if core not in self._taken and core not in self._excluded)
            return next((core for core in free if not self._avoided[core]), None)

        with self._changed:
            self._urgent_waiters += urgent
            core = self._changed.wait_for(available)
            assert core
            self._urgent_waiters -= urgent
            self._taken.add(core)
            self._changed.notify_all()
        try:
            yield core
        finally:
            with self._changed:
                self._taken.remove(core)
                self._changed.notify_all()


def _run_on_core(child: Child, call: MethodCall[ChildHandler, T], core: Core, gpu: Gpu | None, seconds: float) -> T:
    with DeviceLock(lock_names([core], gpu), exclusive=False) as lock:
        child.pin([core])
        return child.run(call, seconds, shared=lock)
