"""Keeps the files of the cache of compiled code: private, bounded in size, and each one whole or absent.

Processes share the folder without locks. A file is renamed into place once it is complete, and starts with a checksum
of its name and contents, so that a damaged one is a miss.
"""

import errno
import hashlib
import os
import re
import stat
import time
import uuid
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

from farm.errors import InputError

_DEFAULT_SIZE = "256M"
_UNITS = {"": 1, "K": 2**10, "M": 2**20, "G": 2**30, "T": 2**40}
_OURS = re.compile(r"[0-9a-f]{64}\.(entry|[0-9a-f]{32}\.partial)")  # nothing else in the folder is ever deleted
_ABANDONED_SECONDS = 3600  # after which a partial file's writer must have been killed
_BLOCK = 4096  # a file takes whole blocks of the disk
_HEADROOM = 16  # a trim frees one part in this many, so that the folder need not be listed again until that is used


class CacheFolder:
    """Stores bytes under keys of 64 hexadecimal digits. Whatever goes wrong with the disk, the result is a miss."""

    def __init__(self, path: Path, limit: int) -> None:
        self.path, self._limit = path, limit
        self._room = 0  # bytes that this process may add before it trims
        self._has_warned = False

    def get(self, key: str) -> bytes | None:
        if not self._limit:
            return None
        with suppress(OSError), self._opened() as folder:
            with open(os.open(f"{key}.entry", os.O_RDONLY | os.O_NONBLOCK, dir_fd=folder), "rb") as file:
                status = os.fstat(file.fileno())
                if not stat.S_ISREG(status.st_mode) or not _is_private(status):
                    return None
                checksum, data = file.read(32), file.read()
                with suppress(OSError):  # the folder may be read-only
                    os.utime(file.fileno())
            return data if checksum == _checksum(key, data) else None
        return None

    def is_writable(self) -> bool:
        """Makes the folder if it is missing, and says whether it is worth preparing something to `put`."""
        if not self._limit:
            return False
        try:
            self.path.mkdir(0o700, parents=True, exist_ok=True)
            with self._opened() as folder:
                return os.access(".", os.W_OK, dir_fd=folder, effective_ids=True)
        except OSError as error:
            self.warn(f"cannot be used ({error.strerror})")
            return False

    def put(self, key: str, data: bytes) -> None:
        contents = _checksum(key, data) + data
        size = _on_disk(len(contents))
        if size > self._limit or not self.is_writable():
            return
        try:
            with self._opened() as folder:
                if size > self._room:
                    self._room = self._trim(folder, max(size, self._limit // _HEADROOM))
                self._room -= size
                _write(folder, key, contents)
        except OSError as error:
            self.warn(f"cannot be written ({error.strerror})")

    def warn(self, problem: str) -> None:
        """Reports the first problem with this folder."""
        if not self._has_warned:
            self._has_warned = True
            message = f"the cache of compiled code in {self.path} (FARM_CACHE_DIR) {problem}"
            warnings.warn(f"{message}, so the next start will compile again", RuntimeWarning, stacklevel=2)

    @contextmanager
    def _opened(self) -> Iterator[int]:
        """Opens and checks the folder. Files are reached through its descriptor, so nobody can exchange it."""
        folder = os.open(self.path, os.O_RDONLY | os.O_DIRECTORY)
        try:
            if not _is_private(os.fstat(folder)):
                self.warn("is not used, since another user owns it or can write to it")
                raise PermissionError(errno.EACCES, "it is not private")
            yield folder
        finally:
            os.close(folder)

    def _trim(self, folder: int, room: int) -> int:
        """Deletes abandoned files, and the least recently used ones until `room` bytes are free. Returns `room`."""
        files = []
        for name in filter(_OURS.fullmatch, os.listdir(folder)):
            with suppress(FileNotFoundError):  # another process may be trimming too
                status = os.stat(name, dir_fd=folder)
                if name.endswith(".partial") and status.st_mtime < time.time() - _ABANDONED_SECONDS:
                    os.unlink(name, dir_fd=folder)
                else:
                    files.append((status.st_mtime_ns, name, _on_disk(status.st_size)))
        excess = sum(size for _, _, size in files) + room - self._limit
        for _, name, size in sorted(files):
            if excess <= 0:
                break
            with suppress(FileNotFoundError):
                os.unlink(name, dir_fd=folder)
            excess -= size
        return room


def cache_folder() -> CacheFolder:
    """Returns the folder that the environment names. Raises InputError if FARM_CACHE_SIZE is no size."""
    caches = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    path = os.path.expanduser(os.environ.get("FARM_CACHE_DIR") or f"{caches}/farm")
    size = os.environ.get("FARM_CACHE_SIZE") or _DEFAULT_SIZE
    if not (match := re.fullmatch(r"(\d+(?:\.\d+)?) *(?:([KMGT])I?)?B?", size.strip().upper())):
        raise InputError(f"FARM_CACHE_SIZE should be a size such as 500M or 2G, or 0 for no cache, not {size!r}")
    is_homeless = path.startswith("~")  # as a container's user with no entry in /etc/passwd may be
    return _folder(Path(path).absolute(), 0 if is_homeless else int(float(match[1]) * _UNITS[match[2] or ""]))


_folder = cache(CacheFolder)


def _write(folder: int, key: str, contents: bytes) -> None:
    partial = f"{key}.{uuid.uuid4().hex}.partial"
    try:
        # The folder's mode decides who may read, so that root can fill it for the user of an image.
        with open(os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o644, dir_fd=folder), "wb") as file:
            file.write(contents)
        with suppress(FileNotFoundError):  # another process has trimmed it away
            os.replace(partial, f"{key}.entry", src_dir_fd=folder, dst_dir_fd=folder)
    finally:
        with suppress(OSError):
            os.unlink(partial, dir_fd=folder)


def _is_private(status: os.stat_result) -> bool:
    """Says whether only this user and root can change the file or folder."""
    return status.st_uid in (os.geteuid(), 0) and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def _checksum(key: str, data: bytes) -> bytes:
    return hashlib.sha256(key.encode() + data).digest()


def _on_disk(size: int) -> int:
    return size + -size % _BLOCK
