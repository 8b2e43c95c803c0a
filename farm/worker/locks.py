"""Host-wide locks on cores and GPUs, so that timing owns its device whichever campaign asks."""

import fcntl
import os
import threading
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Self


class WaitMeter:
    """Seconds that this process has waited for devices while none of its own threads was timing."""

    def __init__(self) -> None:
        self._mutex = threading.Lock()
        self._waiting = self._timing = 0
        self._since = self._total = 0.0

    def update(self, waiting: int = 0, timing: int = 0) -> float:
        with self._mutex:
            now = time.monotonic()
            if self._waiting and not self._timing:
                self._total += now - self._since
            self._since = now
            self._waiting += waiting
            self._timing += timing
            return self._total


WAITS = WaitMeter()


class Hold:
    """Some devices, held shared for building and searching or exclusively for timing.

    flock lets a stream of sharers starve whoever wants a lock alone. So each device also has a gate, which a
    timer shuts while it waits; sharers see that in `is_wanted` and step aside. The kernel frees a dead holder's locks.
    """

    def __init__(self, devices: Iterable[str], exclusive: bool) -> None:
        self._devices = sorted(devices)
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
        try:
            _flock(self._gates, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        finally:
            _flock(self._gates, fcntl.LOCK_UN)
        return False

    def step_aside(self) -> None:
        """Returns once the timer that wanted these devices has had them."""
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
    folder = Path(os.environ.get("FARM_LOCKS", "/dev/shm/farm-locks"))
    with suppress(FileExistsError):
        folder.mkdir()
        folder.chmod(0o777)  # other users' campaigns take the same locks
    descriptor = os.open(folder / name, os.O_RDONLY | os.O_CREAT | os.O_NOFOLLOW)
    with suppress(PermissionError):
        os.fchmod(descriptor, 0o444)
    return descriptor
