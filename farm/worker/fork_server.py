"""Runs the fork server: a process that imports a tuner's frameworks once, and forks the children that use them.

A fork takes milliseconds where the imports take seconds, so a child is cheap to replace. `farm.worker.processes`
starts this process and calls it.
"""

import ctypes
import gc
import os
import signal
import sys
import traceback
from contextlib import suppress
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle
from pathlib import Path

from farm.hardware.classes import HardwareClass
from farm.tuners.protocol import Site
from farm.tuners.registry import tuner_named
from farm.worker.calls import serve
from farm.worker.child import ChildHandler

_PR_SET_PDEATHSIG = 1  # the prctl option that signals a process when its parent dies


class ForkServer:
    """Answers the worker's calls in the fork server's process. `preload` must come first."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self.children: set[int] = set()

    def preload(self, tuner: str, hardware: HardwareClass) -> None:
        """Imports the tuner and its frameworks, for every child to inherit."""
        gc.disable()  # imports leave little garbage, and looking for it takes a tenth of their time
        self._tuner = tuner_named(tuner)
        self._tuner.preload(hardware)
        gc.freeze()  # or each child's first collection copies every page
        gc.enable()
        # From now on it must outlive the worker, to end its children. If it is stopped then, it must wake up.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGCONT)

    def fork(self, site: Site, threads: int, environment: dict[str, str], log: Path) -> int:
        """Forks a child that leads its own process group and prints to `log`, and returns its pid.

        Right after this call, the worker must send the descriptor on which the child is to answer calls.
        """
        descriptor = recv_handle(self._connection)
        if pid := os.fork():
            os.close(descriptor)
            with suppress(OSError):
                os.setpgid(pid, pid)  # both sides set the group, since either may run first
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
            serve(Connection(descriptor), ChildHandler(self._tuner, site, threads))
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)

    def reap(self, pid: int) -> int:
        """Kills a child with all that it started, and returns its exit code."""
        signal_group(pid, signal.SIGKILL)
        self.children.discard(pid)
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def signal_group(leader: int, number: signal.Signals) -> None:
    """Signals a process group, unless it is gone already."""
    with suppress(ProcessLookupError):
        os.killpg(leader, number)


def main() -> None:
    """Serves the worker on the descriptor that is the last command-line argument."""
    connection = Connection(int(sys.argv.pop()))
    server = ForkServer(connection)
    try:
        serve(connection, server)
    finally:  # the worker is gone, perhaps killed
        for pid in list(server.children):
            server.reap(pid)
        os._exit(0)
