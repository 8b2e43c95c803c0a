"""Warm child processes that can be paused for a timing, and killed when they hang."""

import os
import signal
import subprocess
import sys
import threading
import time
import uuid
from collections.abc import Sequence
from contextlib import suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from multiprocessing.reduction import send_handle
from pathlib import Path
from typing import Any

import psutil

import farm
from farm.hardware.cpu import Core
from farm.hardware.slots import Slot, lock_names
from farm.tuners.protocol import Site, Tuner
from farm.worker.child import thread_variables
from farm.worker.files import working_directory
from farm.worker.fork_server import ChildError, shortened
from farm.worker.locks import Hold

SETUP_SECONDS = 1800  # for what is not a candidate: imports, discovery, references, searches
LEAK_BYTES = 1 << 30
_POLL_SECONDS = 0.03
_MEMORY_SHARE = 0.75


class Process:
    """Answers calls over a connection, one at a time. It leads a process group, which holds all that it starts."""

    def __init__(self, pid: int, connection: Connection, log: Path) -> None:
        self.pid, self.alive = pid, True
        self._connection, self._log = connection, log

    def call(self, method: str, *arguments: Any, seconds: float = SETUP_SECONDS, shared: Hold | None = None) -> Any:
        """Raises ChildError. Under a `shared` hold, the process and its clock stop while another is timing."""
        try:
            os.truncate(self._log, 0)
            self._connection.send((method, arguments))
            return self._reply(seconds, shared)
        except (EOFError, OSError):
            last_words = self._log.read_text(errors="replace")[-1000:] if self._log.exists() else ""
            raise ChildError(shortened(f"{_cause_of_death(self.end())}\n{last_words}"), "crash") from None

    def end(self) -> int | None:
        """Returns its exit code, where that can be known."""
        raise NotImplementedError

    def _reply(self, seconds: float, shared: Hold | None) -> Any:
        deadline = time.monotonic() + seconds
        most_memory = _MEMORY_SHARE * psutil.virtual_memory().total
        while not self._connection.poll(_POLL_SECONDS if shared else min(seconds, 0.5)):
            if time.monotonic() > deadline:
                self.end()
                raise ChildError(f"no answer after {seconds:g} s", "timeout")
            if self._resident_bytes() > most_memory:
                self.end()
                raise ChildError("it took most of the machine's memory", "crash")
            if shared and shared.is_wanted():
                paused = time.monotonic()
                self._signal(signal.SIGSTOP)
                shared.step_aside()
                self._signal(signal.SIGCONT)
                deadline += time.monotonic() - paused
        reply = self._connection.recv()
        if isinstance(reply, ChildError):
            raise reply
        return reply

    def _resident_bytes(self) -> int:
        with suppress(psutil.Error):
            process = psutil.Process(self.pid)
            if process.status() != psutil.STATUS_ZOMBIE:
                return process.memory_info().rss
        if self._connection.poll():
            return 0
        raise EOFError  # it is dead, and something that it forked keeps the connection open

    def _signal(self, number: int) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self.pid, number)


class Child(Process):
    def __init__(self, pid: int, connection: Connection, log: Path, zygote: "_Zygote") -> None:
        super().__init__(pid, connection, log)
        self._zygote = zygote
        self.settled_memory: int | None = None

    def pin(self, cores: Sequence[Core]) -> None:
        self.call("pin", [core.cpu for core in cores])

    def end(self) -> int | None:
        if not self.alive:
            return None
        self.alive = False
        code = self._zygote.reap(self.pid)
        self._connection.close()
        self._log.unlink(missing_ok=True)
        return code


class _Zygote(Process):
    def __init__(self, environment: dict[str, str], root: Path, log: Path) -> None:
        ours, theirs = Pipe()
        here = working_directory()
        inherited = [str(here / entry) for entry in environment.get("PYTHONPATH", "").split(os.pathsep) if entry]
        last_resorts = [str(here), str(Path(farm.__file__).parent.parent)]
        code = f"import sys; sys.path += {last_resorts!r}; from farm.worker.fork_server import main; main()"
        with theirs, log.open("ab") as output:
            # Outside the worker's group it outlives a kill of that group, just long enough to end its children.
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", code, str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                env=environment | {"PYTHONPATH": os.pathsep.join(inherited)},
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
        self.is_warm = False

    def fork(self, site: Site, threads: int, environment: dict[str, str], log: Path) -> Child:
        ours, theirs = Pipe()
        log.touch()
        with self._mutex, theirs:
            try:
                self._connection.send(("fork", (site, threads, environment, log)))
                send_handle(self._connection, theirs.fileno(), self.pid)
                return Child(self._reply(SETUP_SECONDS, None), ours, log, self)
            except (EOFError, OSError):
                raise ChildError(f"cannot fork: {_cause_of_death(self.end())}", "crash") from None

    def reap(self, pid: int) -> int | None:
        with self._mutex, suppress(ChildError):
            return self.call("reap", pid)
        with suppress(ProcessLookupError):
            os.killpg(pid, signal.SIGKILL)
        return None

    def end(self) -> int | None:
        if self.alive:
            self.alive = False
            with suppress(psutil.Error):
                for child in psutil.Process(self.pid).children():
                    with suppress(ProcessLookupError):
                        os.killpg(child.pid, signal.SIGKILL)
            self._signal(signal.SIGKILL)
        return self._process.wait()


class Nursery:
    """Makes the children of one tuner for one class."""

    def __init__(self, tuner: Tuner, site: Site, first_slot: Slot) -> None:
        self._tuner, self._site, self._first_slot = tuner, site, first_slot
        self._zygote: _Zygote | None = None
        self._closed = False
        self._mutex = threading.Lock()

    def warm_up(self) -> None:
        """Takes device locks if it must import, so the caller holds none."""
        with self._mutex:
            if self._closed:
                raise ChildError("the worker is closing")
            if self._zygote is None or not self._zygote.alive:
                hardware, cores = self._site.hardware, self._first_slot.cores
                environment = os.environ | thread_variables(hardware.threads) | self._tuner.environment(hardware)
                self._zygote = _Zygote(environment, self._site.root, self._new_log())
                # OpenMP and MKL size themselves by the cores that they see when they are loaded.
                os.sched_setaffinity(self._zygote.pid, [core.cpu for core in cores])
                try:
                    with Hold(lock_names(cores), exclusive=False) as hold:
                        self._zygote.call("preload", self._tuner.name, hardware, shared=hold)
                except ChildError:
                    self._zygote.end()
                    raise
                self._zygote.is_warm = True

    def spawn(self, slot: Slot | None = None) -> Child:
        """A child that times on `slot`, or else one for single-threaded work. Raises ZygoteLostError."""
        gpu = (slot or self._first_slot).gpu
        environment = {"CUDA_VISIBLE_DEVICES": gpu.visible_as if gpu else ""}
        if (zygote := self._zygote) and zygote.alive and zygote.is_warm:
            with suppress(ChildError):
                return zygote.fork(self._site, slot.hardware.threads if slot else 1, environment, self._new_log())
        raise ZygoteLostError

    def close(self) -> None:
        self._closed = True
        if self._zygote:
            self._zygote.end()

    def _new_log(self) -> Path:
        return self._site.scratch / f"{uuid.uuid4().hex}.log"


class ZygoteLostError(Exception):
    """No candidate is to blame. The work can be done again after `Nursery.warm_up`."""


def _cause_of_death(code: int | None) -> str:
    if code is None:
        return "the process died"
    return f"killed by {signal.Signals(-code).name}" if code < 0 else f"exited with status {code}"
