"""Replaces a folder so that a reader, or a crash, finds the old one or the new one and never a mixture."""

import ctypes
import errno
import os
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from farm.errors import FarmError, InputError
from farm.file_locks import locked

_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


def replace_folder(path: Path, files: Mapping[str, bytes], replaceable: Callable[[Path], set[str]]) -> None:
    """Replaces the folder `path` with one that holds `files`, or creates it.

    `replaceable` is called under the writers' lock, and names the old files that may go. The others are kept.
    """
    path = path.resolve()
    staging, backup = (path.with_name(f".{path.name}.farm-{role}") for role in ("new", "old"))
    if os.path.ismount(path):
        raise InputError(f"{path} is a mount point, which cannot be replaced in one step: name a folder inside it")
    if Path.cwd().is_relative_to(path):
        raise InputError(f"{path} holds the working directory, which would vanish with it: run this from outside")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with locked(path.parent):
            if backup.exists() and not path.exists():  # a writer was killed between its two renames
                backup.rename(path)
            old = replaceable(path)
            try:
                _remove(staging, backup)
                _write_files(staging, files)
                if path.exists():
                    _copy_kept_files(path, staging, old | set(files))
                    _exchange(staging, path, backup)
                else:
                    staging.rename(path)
            finally:
                _remove(staging, *([backup] if path.exists() else []))
    except (PermissionError, NotADirectoryError, FileExistsError) as error:
        raise InputError(f"cannot write {path}: {error}") from None
    except OSError as error:
        raise FarmError(f"cannot write {path}: {error}") from None


@contextmanager
def pause_replacements(path: Path) -> Iterator[None]:
    """Waits for a replacement of `path` that is under way, and keeps others from starting until the block ends."""
    with ExitStack() as stack:
        with suppress(OSError):  # with no parent to lock, there is no writer either
            stack.enter_context(locked(Path(os.path.realpath(path)).parent, shared=True))
        yield


def _write_files(staging: Path, files: Mapping[str, bytes]) -> None:
    for name, content in files.items():
        (staging / name).parent.mkdir(parents=True, exist_ok=True)
        with (staging / name).open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())


def _copy_kept_files(old: Path, new: Path, dropped: set[str]) -> None:
    """Copies the old folder's mode, and its files, links and empty folders that are not `dropped`, to the new one."""
    shutil.copymode(old, new)
    for entry in old.rglob("*"):
        name = entry.relative_to(old)
        is_folder = entry.is_dir() and not entry.is_symlink()
        if str(name) in dropped or (new / name).exists() or (is_folder and any(entry.iterdir())):
            continue
        (new / name).parent.mkdir(parents=True, exist_ok=True)
        if is_folder:
            (new / name).mkdir()
        else:
            shutil.copy2(entry, new / name, follow_symlinks=False)


def _exchange(new: Path, path: Path, backup: Path) -> None:
    """Puts `new` at `path`: atomically where the file system can, and otherwise in two steps through `backup`."""
    libc = ctypes.CDLL(None, use_errno=True)
    if libc.renameat2(_AT_FDCWD, bytes(new), _AT_FDCWD, bytes(path), _RENAME_EXCHANGE) == 0:
        return
    if (code := ctypes.get_errno()) not in (errno.EINVAL, errno.ENOSYS, errno.EXDEV):
        raise OSError(code, os.strerror(code))
    # NFS and a container image's lower layer cannot exchange. Readers wait out the gap in `pause_replacements`.
    shutil.move(path, backup)
    new.rename(path)


def _remove(*folders: Path) -> None:
    for folder in folders:
        shutil.rmtree(folder, ignore_errors=True)
