"""Locks files and folders between processes. The kernel frees the locks of a process that dies."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


def lock(path: Path, *, shared: bool = False, wait: bool = True, create: bool = False) -> int:
    """Locks a file or a folder, and returns the descriptor that holds the lock until it is closed.

    Without `wait`, it raises BlockingIOError if another descriptor holds the lock. `create` makes a missing file.
    """
    # NFS grants an exclusive lock only on a file that is open for writing.
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT if create else os.O_RDONLY, 0o666)
    try:
        fcntl.flock(descriptor, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | (0 if wait else fcntl.LOCK_NB))
    except BaseException:
        os.close(descriptor)
        raise
    return descriptor


@contextmanager
def locked(path: Path, *, shared: bool = False, wait: bool = True, create: bool = False) -> Iterator[None]:
    """Holds a `lock` for the length of a `with` block."""
    descriptor = lock(path, shared=shared, wait=wait, create=create)
    try:
        yield
    finally:
        os.close(descriptor)
