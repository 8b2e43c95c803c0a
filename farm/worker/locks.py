"""Locks cores and GPUs across the host, so that a timing has its device to itself whichever campaign asks."""

import fcntl
import os
import threading
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Self


class WaitMeter:
    """Counts the seconds that this process has waited for devices while none of its own threads was timing.

    That is the time lost to other campaigns, which the driver does not charge to this one's budget.
    """

    def __init__(self) -> None:
        self._mutex = threading.Lock()
        self._waiting = self._timing = 0
        self._since = self._total = 0.0

    def update(self, waiting: int = 0, timing: int = 0) -> float:
        """Adds to the numbers of threads that are waiting and timing, and returns the seconds counted so far."""
        with self._mutex:
            now = time.monotonic()
            if self._waiting and not self._timing:
                self._total += now - self._since
            self._since = now
            self._waiting += waiting
            self._timing += timing
            return self._total


WAITS = WaitMeter()


class DeviceLock:
    """Locks some devices for a `with` block: shared for building and searching, or exclusively for timing.

    With flock alone, a stream of shared holders would starve an exclusive one. So each device has a second lock, its
    gate, which is held only while acquiring the first. A waiting timer therefore keeps new holders out, and the present
    ones see it in `is_wanted` and call `yield_to_timing`. The kernel frees the locks of a process that dies.
    """

    def __init__(self, devices: Iterable[str], exclusive: bool) -> None:
        self._devices = sorted(devices)  # one order for all, against deadlock
        self._exclusive = exclusive

    def __enter__(self) -> Self:
        self._gates = [_open(f"{device}.gate") for device in self._devices]
        self._locks = [_open(device) for device in self._devices]
        self._acquire()
        return self

    def __exit__(self, *_: object) -> None:
        for descriptor in self._gates + self._locks:
            os.close(descriptor)
        WAITS.update(timing=-self._exclusive)

    def is_wanted(self) -> bool:
        """Says whether a timer is waiting for any of these devices."""
        try:
            _flock(self._gates, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        finally:
            _flock(self._gates, fcntl.LOCK_UN)
        return False

    def yield_to_timing(self) -> None:
        """Releases the devices, and takes them again once the waiting timer has had them."""
        _flock(self._locks, fcntl.LOCK_UN)
        self._acquire()

    def _acquire(self) -> None:
        WAITS.update(waiting=1)
        _flock(self._gates + self._locks, fcntl.LOCK_EX if self._exclusive else fcntl.LOCK_SH)
        _flock(self._gates, fcntl.LOCK_UN)
        WAITS.update(waiting=-1, timing=self._exclusive)


def _flock(descriptors: list[int], operation: int) -> None:
    for descriptor in descriptors:
        fcntl.flock(descriptor, operation)


def _open(name: str) -> int:
    """Opens the lock file of this name, which is created if need be so that every user can lock it."""
    folder = Path(os.environ.get("FARM_LOCKS", "/dev/shm/farm-locks"))
    with suppress(FileExistsError):
        folder.mkdir()
        folder.chmod(0o777)  # other users' campaigns take the same locks
    descriptor = os.open(folder / name, os.O_RDONLY | os.O_CREAT | os.O_NOFOLLOW)
    with suppress(PermissionError):
        os.fchmod(descriptor, 0o444)
    return descriptor
