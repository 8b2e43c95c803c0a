"""Counts and times the calls of a program's entries, which are its Triton tasks and its compiled graphs.

It imports no framework. Its cost is the same with and without winners, and on a GPU it waits only at first calls.
"""

import atexit
import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from time import monotonic
from typing import Any

from farm.canonical import Json
from farm.runtime.timing import TIMING_VARIABLE
from farm.runtime.timing.log import CALLS, LAST_SEEN, SECONDS, STEADY_CALLS_TIMED, ProcessLog

_THINNING = 16  # on a GPU, the gap between two timed calls is this fraction of the calls so far
_BEFORE_OTHER_FINALIZERS = 1000


@dataclass(eq=False)
class Entry:
    """Stands for one Triton task or one compiled graph. Its `key` is the same in every run of the program."""

    key: str
    name: str
    is_tunable: bool
    on_gpu: bool
    is_kernel: bool = False
    log: ProcessLog | None = None  # the one that has its counters, which after a fork is another process's
    position: int = 0
    calls: int = 0
    last_timed: int = 1  # the number of the last call that was timed, or that was start-up


class _ThreadState(threading.local):
    entry: Entry | None = None  # the one that is being called or compiled
    is_compiling = False
    start_ups = 0  # grows whenever something compiles or autotunes


state = _ThreadState()


class Stopwatch:
    """Times the calls of one process."""

    def __init__(self, folder: Path) -> None:
        self._log = ProcessLog(folder)
        self._counters = self._log.counters
        self._pending: deque[tuple[Entry, int, Any, Any]] = deque()  # with the calls that two CUDA events stand for
        self._lock = threading.Lock()
        self._process, self._uses_gpu, self._has_finished = os.getpid(), False, False
        if multiprocessing := sys.modules.get("multiprocessing.util"):  # its forked children skip `atexit`
            multiprocessing.Finalize(None, self._finish, exitpriority=_BEFORE_OTHER_FINALIZERS)

    def call(self, entry: Entry, run: Callable[[], Any], sample: Callable[[Any], Json]) -> Any:
        """Makes one call of an entry. `sample` describes the outputs of its first call, given what that returned."""
        self._add(entry)
        entry.calls += 1
        self._counters[entry.position + CALLS] += 1
        outer, state.entry = state.entry, entry
        try:
            return self._first_call(entry, run, sample) if entry.calls == 1 else self._later_call(entry, run)
        finally:
            state.entry = outer
            self._counters[LAST_SEEN] = monotonic()

    def note(self, entry: Entry, event: Json) -> None:
        self._add(entry)
        self._log.write({"of": entry.key, **event})

    def note_start_up(self, start: float) -> None:
        """Counts the time from `start` until now as start-up."""
        self._log.write({"start": start, "end": monotonic()})
        state.start_ups += 1
        # The handler that is registered last runs first, before those with which the frameworks shut down.
        atexit.unregister(self._finish)
        atexit.register(self._finish)

    def _add(self, entry: Entry) -> None:
        if entry.log is not self._log:
            with self._lock:
                entry.position = self._log.add_entry(entry.key, entry.name, entry.is_tunable, entry.is_kernel)
                entry.log, entry.calls, entry.last_timed = self._log, 0, 1

    def _first_call(self, entry: Entry, run: Callable[[], Any], sample: Callable[[Any], Json]) -> Any:
        _wait_for_gpu(entry)  # what is still queued is steady work
        self._log.write({"first_call": (start := monotonic())})
        try:
            result = run()
            self._uses_gpu |= entry.on_gpu
            if not _is_recording_graph(entry):
                with suppress(Exception):  # tensors of any kind may come here, and the program must go on
                    self.note(entry, {"outputs": sample(result)})
                _wait_for_gpu(entry)
            return result
        finally:
            self.note_start_up(start)

    def _later_call(self, entry: Entry, run: Callable[[], Any]) -> Any:
        stands_for, before = entry.calls - entry.last_timed, None
        if entry.on_gpu and stands_for > entry.calls // _THINNING and not _is_recording_graph(entry):
            before = _recorded_event()
        start, start_ups = monotonic(), state.start_ups
        result = run()
        if state.start_ups != start_ups:  # it compiled or autotuned after all
            self.note_start_up(start)
        elif not entry.on_gpu:
            self._add_time(entry, 1, monotonic() - start)
        elif before is not None:
            self._pending.append((entry, stands_for, before, _recorded_event()))
            self._read_events()
        else:
            return result
        entry.last_timed = entry.calls
        return result

    def _add_time(self, entry: Entry, calls: int, seconds: float) -> None:
        self._counters[entry.position + STEADY_CALLS_TIMED] += calls
        self._counters[entry.position + SECONDS] += calls * seconds

    def _read_events(self) -> None:
        """Adds the times of the calls that the GPU has finished."""
        with self._lock:
            while self._pending and self._pending[0][-1].query():
                entry, calls, before, after = self._pending.popleft()
                self._add_time(entry, calls, before.elapsed_time(after) / 1000)

    def _finish(self) -> None:
        """Marks the end of the program's work, once."""
        if self._counters[LAST_SEEN] and not self._has_finished and self._process == os.getpid():
            self._has_finished = True
            if self._uses_gpu:
                with suppress(RuntimeError):  # the program has had a CUDA error of its own
                    sys.modules["torch"].cuda.synchronize()
                    self._read_events()
            self._counters[LAST_SEEN] = monotonic()


@cache
def stopwatch() -> Stopwatch | None:
    """Returns this process's stopwatch, or None if the program is not being timed."""
    with suppress(KeyError, OSError):
        return Stopwatch(Path(os.environ[TIMING_VARIABLE]))
    return None


os.register_at_fork(after_in_child=stopwatch.cache_clear)


def note_lookup(is_hit: bool) -> None:
    """Notes whether a pulled folder had a winner for what is being called or compiled, if the program is timed."""
    if state.entry and (watch := stopwatch()):
        watch.note(state.entry, {"is_hit": is_hit})


@contextmanager
def start_up(entry: Entry | None = None) -> Iterator[None]:
    """Counts a block as start-up, and the calls in it as no calls of the program's. Look-ups in it are `entry`'s."""
    outer, start = (state.entry, state.is_compiling), monotonic()
    state.entry, state.is_compiling = entry or state.entry, True
    try:
        yield
    finally:
        state.entry, state.is_compiling = outer
        if watch := stopwatch():
            watch.note_start_up(start)


def _is_recording_graph(entry: Entry) -> bool:
    return entry.on_gpu and sys.modules["torch"].cuda.is_current_stream_capturing()


def _wait_for_gpu(entry: Entry) -> None:
    if entry.on_gpu and not _is_recording_graph(entry):
        sys.modules["torch"].cuda.current_stream().synchronize()


def _recorded_event() -> Any:
    event = sys.modules["torch"].cuda.Event(enable_timing=True)
    event.record()
    return event
