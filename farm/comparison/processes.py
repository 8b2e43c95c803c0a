"""Finds and ends the processes of one run of a program, even those that have left its session or lost their parent."""

import ctypes
import os
import signal
from contextlib import suppress
from time import monotonic, sleep

import psutil

POLL_SECONDS = 0.02

_GRACE_SECONDS = 10.0  # between asking processes to end and killing them
_PR_SET_CHILD_SUBREAPER = 36  # the prctl option that makes a process the parent of its orphaned descendants


class RunProcesses:
    """Stands for all that this process starts within the block, and ends it afterwards."""

    def __enter__(self) -> "RunProcesses":
        self._earlier = set(psutil.Process().children())
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1)
        return self

    def __exit__(self, *_: object) -> None:
        try:
            for number in (signal.SIGTERM, signal.SIGKILL):
                for process in self._all():
                    with suppress(psutil.Error):
                        process.send_signal(number)
                deadline = monotonic() + _GRACE_SECONDS
                while self.cpu_seconds() and monotonic() < deadline:
                    sleep(POLL_SECONDS)
            for child in self._children():
                with suppress(ChildProcessError):
                    os.waitpid(child.pid, os.WNOHANG)
        finally:
            ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 0)

    def cpu_seconds(self) -> dict[int, float]:
        """Returns the CPU time of each of the processes that is still alive."""
        used = {}
        for process in self._all():
            with suppress(psutil.Error):
                if process.status() != psutil.STATUS_ZOMBIE:
                    used[process.pid] = sum(process.cpu_times()[:2])
        return used

    def _children(self) -> set[psutil.Process]:
        return set(psutil.Process().children()) - self._earlier

    def _all(self) -> set[psutil.Process]:
        found = self._children()
        for child in list(found):
            with suppress(psutil.Error):
                found.update(child.children(recursive=True))
        return found
