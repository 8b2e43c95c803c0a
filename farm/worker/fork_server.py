"""The far end of `children`: a process that imports a tuner's frameworks once, and forks the children that use them."""

import ctypes
import gc
import os
import signal
import sys
import traceback
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle
from pathlib import Path

from farm.errors import FarmError, InputError
from farm.hardware.classes import HardwareClass
from farm.measure.outcomes import CandidateError, UncheckableError
from farm.records.types import Outcome
from farm.tuners.protocol import Site
from farm.tuners.registry import tuner_named
from farm.worker.child import Service

_PR_SET_PDEATHSIG = 1
_MESSAGE_LENGTH = 2000


@dataclass
class ChildError(Exception):
    """What went wrong in a child, in terms that the parent can unpickle."""

    message: str
    outcome: Outcome | None = None
    bad_input: bool = False
    uncheckable: bool = False

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return ChildError, (self.message, self.outcome, self.bad_input, self.uncheckable)

    def __str__(self) -> str:
        return self.message


def shortened(text: str) -> str:
    """Compilers put the cause at either end of a long message."""
    text = text.strip()
    half = _MESSAGE_LENGTH // 2
    return text if len(text) <= _MESSAGE_LENGTH else f"{text[:half]} [...] {text[-half:]}"


class Zygote:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self.children: set[int] = set()

    def preload(self, tuner: str, hardware: HardwareClass) -> None:
        gc.disable()  # imports leave little garbage, and looking for it takes a tenth of their time
        self._tuner = tuner_named(tuner)
        self._tuner.preload(hardware)
        gc.freeze()  # or each child's first collection copies every page
        gc.enable()

    def fork(self, site: Site, threads: int, environment: dict[str, str], log: Path) -> int:
        descriptor = recv_handle(self._connection)
        if pid := os.fork():
            os.close(descriptor)
            with suppress(OSError):
                os.setpgid(pid, pid)
            self.children.add(pid)
            return pid
        try:
            self._connection.close()
            os.setpgid(0, 0)
            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
            os.set_inheritable(descriptor, False)
            output = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
            os.dup2(output, 1)
            os.dup2(output, 2)
            os.environ.update(environment)
            _serve(Connection(descriptor), Service(self._tuner, site, threads))
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)

    def reap(self, pid: int) -> int:
        """Ends a child with all that it started, and returns its exit code."""
        with suppress(ProcessLookupError):
            os.killpg(pid, signal.SIGKILL)
        self.children.discard(pid)
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def _serve(connection: Connection, target: object) -> None:
    while True:
        try:
            method, arguments = connection.recv()
        except (EOFError, ConnectionError):
            return
        try:
            connection.send(getattr(target, method)(*arguments))
        except (Exception, SystemExit) as error:
            traceback.print_exc()
            connection.send(_described(error))


def _described(error: BaseException) -> ChildError:
    message = str(error) if isinstance(error, FarmError) else f"{type(error).__name__}: {error}"
    return ChildError(
        shortened(message),
        outcome=error.outcome if isinstance(error, CandidateError) else None,
        bad_input=isinstance(error, InputError),
        uncheckable=isinstance(error, UncheckableError),
    )


def main() -> None:
    connection = Connection(int(sys.argv.pop()))
    zygote = Zygote(connection)
    try:
        _serve(connection, zygote)
    finally:  # the worker is gone, perhaps killed
        for pid in list(zygote.children):
            zygote.reap(pid)
        os._exit(0)
