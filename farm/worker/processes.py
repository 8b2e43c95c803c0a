"""Starts and calls child processes, pauses them while a device is timed, and kills those that hang.

This is the parent's side. `farm.worker.fork_server` and `farm.worker.child` hold what the processes run.
"""

import os
import signal
import socket
import struct
import subprocess
import sys
import threading
import time
import uuid
from collections.abc import Callable, Sequence
from contextlib import suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from multiprocessing.reduction import send_handle
from pathlib import Path
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar

import psutil

import farm
from farm.hardware.cpu import Core
from farm.hardware.slots import Slot, lock_names
from farm.tuners.protocol import Site, Tuner
from farm.worker.calls import ChildError, Handler, MethodCall, shortened
from farm.worker.child import ChildHandler, thread_variables
from farm.worker.files import working_directory
from farm.worker.fork_server import ForkServer, signal_group
from farm.worker.locks import DeviceLock

P = ParamSpec("P")
T = TypeVar("T")

SETUP_SECONDS = 1800  # the time limit for what is not a candidate: imports, discovery, references, searches
LEAK_BYTES = 1 << 30  # a child that grows by more is replaced
_POLL_SECONDS = 0.03  # how soon a process is paused once its devices are wanted for timing
_MEMORY_SHARE = 0.75  # a process that takes more of the machine's memory is killed
_FROZEN_SECONDS = 10  # so is one that something else has stopped, for this long, or that stalls within a message


class Pulse:
    """Counts the times that a thread has looked after a process. While that goes on, every call has a time limit."""

    beats = 0


class ForkServerLostError(Exception):
    """Raised when the fork server has died. No candidate is to blame: call `ProcessFactory.warm_up` and try again."""


class _Process(Generic[Handler]):
    """Calls the methods of a handler in another process, one at a time.

    That process leads a process group, so signals also reach whatever it has started.
    """

    def __init__(self, pid: int, connection: Connection, log: Path) -> None:
        self.pid, self.alive = pid, True
        self._connection, self._log = connection, log
        with socket.socket(fileno=os.dup(connection.fileno())) as ours:
            for option in (socket.SO_SNDTIMEO, socket.SO_RCVTIMEO):
                ours.setsockopt(socket.SOL_SOCKET, option, struct.pack("ll", 3 * _FROZEN_SECONDS, 0))

    def call(self, method: Callable[Concatenate[Handler, P], T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        """Does `run` with its default options."""
        return self.run(MethodCall(method, *args, **kwargs))

    def run(self, call: MethodCall[Handler, T], seconds: float = SETUP_SECONDS, shared: DeviceLock | None = None) -> T:
        """Returns the call's result. Raises ChildError if it raises, crashes or takes longer than `seconds`.

        `shared` is a shared lock that the caller holds. While its devices are wanted for timing, the process is paused,
        and the pause does not count against `seconds`.
        """
        try:
            os.truncate(self._log, 0)
            self._connection.send(call)
            return self._await_reply(seconds, shared)
        except (EOFError, OSError):
            log_tail = self._log.read_text(errors="replace")[-1000:] if self._log.exists() else ""
            raise ChildError(shortened(f"{_describe_exit(self.end())}\n{log_tail}"), "crash") from None

    def end(self) -> int | None:
        """Kills the process, and returns its exit code where that can be known."""
        raise NotImplementedError

    def _await_reply(self, seconds: float, shared: DeviceLock | None) -> Any:
        Pulse.beats += 1
        last_ran = time.monotonic()
        deadline = last_ran + seconds
        most_memory = _MEMORY_SHARE * psutil.virtual_memory().total
        while not self._connection.poll(_POLL_SECONDS if shared else min(seconds, 0.5)):
            Pulse.beats += 1
            resident_bytes, is_stopped = self._state()
            if not is_stopped:
                last_ran = time.monotonic()
            elif time.monotonic() > last_ran + _FROZEN_SECONDS:
                self.end()
                raise ChildError("the process was stopped", "crash")
            if time.monotonic() > deadline:
                self.end()
                raise ChildError(f"no answer after {seconds:g} s", "timeout")
            if resident_bytes > most_memory:
                self.end()
                raise ChildError("it took most of the machine's memory", "crash")
            if shared and shared.is_wanted():
                paused = time.monotonic()
                signal_group(self.pid, signal.SIGSTOP)
                shared.yield_to_timing()
                signal_group(self.pid, signal.SIGCONT)
                last_ran = time.monotonic()
                deadline += last_ran - paused
        reply = self._connection.recv()
        if isinstance(reply, ChildError):
            raise reply
        return reply

    def _state(self) -> tuple[int, bool]:
        """Returns the process's memory, and whether it is stopped. Raises EOFError if it died and left no reply."""
        with suppress(psutil.Error):
            process = psutil.Process(self.pid)
            if (status := process.status()) != psutil.STATUS_ZOMBIE:
                return process.memory_info().rss, status == psutil.STATUS_STOPPED
        if self._connection.poll():
            return 0, False
        raise EOFError  # it is dead, and something that it forked keeps the connection open


class Child(_Process[ChildHandler]):
    """Controls one child of a fork server, and calls its ChildHandler."""

    def __init__(self, pid: int, connection: Connection, log: Path, server: "_ForkServerProcess") -> None:
        super().__init__(pid, connection, log)
        self._server = server
        self.earlier_memory: int | None = None  # the reading from which its owner measures a leak

    def pin(self, cores: Sequence[Core]) -> None:
        self.call(ChildHandler.pin, [core.cpu for core in cores])

    def end(self) -> int | None:
        if not self.alive:
            return None
        self.alive = False
        code = self._server.reap(self.pid)
        self._connection.close()
        self._log.unlink(missing_ok=True)
        return code


class _ForkServerProcess(_Process[ForkServer]):
    """Starts and controls a fork server. Many threads may call `fork` and `reap`."""

    def __init__(self, environment: dict[str, str], root: Path, log: Path) -> None:
        ours, theirs = Pipe()
        here = working_directory()
        # The server runs in `root`, where relative entries would mean other folders.
        python_path = [str(here / entry) for entry in environment.get("PYTHONPATH", "").split(os.pathsep) if entry]
        searched_last = [str(here), str(Path(farm.__file__).parent.parent)]
        code = f"import sys; sys.path += {searched_last!r}; from farm.worker.fork_server import main; main()"
        # Until `preload` has ended, the server dies with the thread that waits for it. Option 1 is PR_SET_PDEATHSIG.
        code = f"import ctypes; ctypes.CDLL(None).prctl(1, {signal.SIGKILL:d}); {code}"
        with theirs, log.open("ab") as output:
            # In a group of its own it outlives a kill of the worker's group, just long enough to end its children.
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", code, str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                env=environment | {"PYTHONPATH": os.pathsep.join(python_path)},
                cwd=root,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                process_group=0,
            )
        with suppress(OSError):  # undoes Ray's niceness, where permitted
            os.setpriority(os.PRIO_PROCESS, self._process.pid, 0)
        super().__init__(self._process.pid, ours, log)
        self._mutex = threading.RLock()
        self.is_preloaded = False

    def fork(self, site: Site, threads: int, environment: dict[str, str], log: Path) -> Child:
        ours, theirs = Pipe()
        log.touch()
        with self._mutex, theirs:
            try:
                self._connection.send(MethodCall(ForkServer.fork, site, threads, environment, log))
                send_handle(self._connection, theirs.fileno(), self.pid)
                return Child(self._await_reply(SETUP_SECONDS, None), ours, log, self)
            except (EOFError, OSError):
                raise ChildError(f"cannot fork: {_describe_exit(self.end())}", "crash") from None

    def reap(self, pid: int) -> int | None:
        """Kills a child, and returns its exit code. Only the server can read that, so it is None if the server died."""
        with self._mutex, suppress(ChildError):
            return self.call(ForkServer.reap, pid)
        signal_group(pid, signal.SIGKILL)
        return None

    def end(self) -> int | None:
        if self.alive:
            self.alive = False
            with suppress(psutil.Error):
                for child in psutil.Process(self.pid).children():
                    signal_group(child.pid, signal.SIGKILL)
            signal_group(self.pid, signal.SIGKILL)
        return self._process.wait()


class ProcessFactory:
    """Makes the children of one tuner for one hardware class, from a fork server that it keeps running."""

    def __init__(self, tuner: Tuner, site: Site, first_slot: Slot) -> None:
        self._tuner, self._site = tuner, site
        self.first_slot = first_slot  # whose GPU the children see that have no slot of their own
        self._server: _ForkServerProcess | None = None
        self._closed = False
        self._mutex = threading.Lock()

    def warm_up(self) -> None:
        """Starts the fork server, unless it is running. That takes device locks, so the caller must hold none."""
        with self._mutex:
            if self._closed:
                raise ChildError("the worker is closing")
            if self._server and self._server.alive:
                return
            hardware, cores = self._site.hardware, self.first_slot.cores
            environment = os.environ | thread_variables(hardware.threads) | self._tuner.environment(hardware)
            self._server = _ForkServerProcess(environment, self._site.root, self._new_log())
            # OpenMP and MKL size themselves by the cores that they see when they are loaded.
            os.sched_setaffinity(self._server.pid, [core.cpu for core in cores])
            try:
                with DeviceLock(lock_names(cores), exclusive=False) as lock:
                    self._server.run(MethodCall(ForkServer.preload, self._tuner.name, hardware), shared=lock)
            except ChildError:
                self._server.end()
                raise
            self._server.is_preloaded = True

    def spawn(self, slot: Slot | None = None) -> Child:
        """Returns a new child for timing on `slot`, or with none, for single-threaded work.

        Raises ForkServerLostError unless `warm_up` has started a server that still runs.
        """
        gpu = (slot or self.first_slot).gpu
        environment = {"CUDA_VISIBLE_DEVICES": gpu.visible_as if gpu else ""}
        if (server := self._server) and server.alive and server.is_preloaded:
            with suppress(ChildError):
                return server.fork(self._site, slot.hardware.threads if slot else 1, environment, self._new_log())
        raise ForkServerLostError

    def close(self) -> None:
        """Kills the fork server and all its children, for good."""
        self._closed = True
        if self._server:
            self._server.end()

    def _new_log(self) -> Path:
        return self._site.scratch / f"{uuid.uuid4().hex}.log"


def _describe_exit(code: int | None) -> str:
    if code is None:
        return "the process died"
    return f"killed by {signal.Signals(-code).name}" if code < 0 else f"exited with status {code}"
