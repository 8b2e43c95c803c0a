"""Writes farm's files in a folder that the user shares, replacing only those that farm wrote and that are unchanged.

The folder is updated in place, so that the user's files, mounts, modes and owners are never touched. An update is
still all or nothing: its files are first committed as one hidden folder, and only then moved to their places.
"""

import errno
import hashlib
import json
import os
import secrets
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from farm.errors import FarmError, InputError
from farm.file_locks import locked

Checksums = dict[str, str]  # the SHA-256 of each file, by its path in the folder

_STAGING, _COMMITTED = ".farm-staging", ".farm-committed"
_CHANGES = ".changes.json"  # in those two: each name to write or delete, in order, with the checksum of its old file
_CHECKSUMS = ".farm-checksums.json"
_MAX_LISTED_FILES = 5


def checksum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def update_folder(folder: Path, files: Mapping[str, bytes], written: Callable[[Path], Checksums]) -> None:
    """Writes `files` in the folder, in their order, and deletes the others that farm wrote and nobody has changed.

    `written` is called under the writers' lock, and says what farm wrote. Raises InputError, having changed nothing, if
    one of `files` would replace anything else.
    """
    with writing_errors(folder):
        folder.mkdir(parents=True, exist_ok=True)
        with locked(folder):
            _finish_update(folder)
            changes = _changes(folder, files, written(folder))
            _commit(folder, {name: files[name] for name in changes if name in files}, changes)
            _finish_update(folder)


def add_files(folder: Path, files: Mapping[str, bytes]) -> None:
    """Writes `files` as `update_folder` does, but deletes none. A hidden file in the folder keeps their checksums."""
    with writing_errors(folder):
        earlier = _recorded(folder)
        record = json.dumps(earlier | {name: checksum(content) for name, content in files.items()}, sort_keys=True)
    ours = {name: earlier[name] for name in files if name in earlier}
    with_record = {**files, _CHECKSUMS: record.encode()}
    update_folder(folder, with_record, lambda _: ours | {_CHECKSUMS: _checksum_at(folder / _CHECKSUMS) or ""})


def can_add(folder: Path, name: str, content: bytes) -> bool:
    """Tells whether `add_files` would write this file, since nothing of the user's is in its place."""
    return _checksum_at(folder / name) in (None, checksum(content), _recorded(folder).get(name))


def current_file(folder: Path, name: str) -> Path:
    """Returns where to read one of farm's files, which is not in its place yet if a writer was killed."""
    committed = folder / _COMMITTED / name
    return committed if committed.exists() else folder / name


@contextmanager
def pause_updates(folder: Path) -> Iterator[None]:
    """Waits for an update of the folder that is under way, and keeps others from starting until the block ends."""
    with ExitStack() as stack:
        with suppress(OSError):  # with no folder to lock, there is no writer either
            stack.enter_context(locked(folder, shared=True))
        yield


def write_file(path: Path, content: bytes) -> None:
    """Creates or replaces a file in one step. One that is replaced keeps its mode and, if possible, its owner."""
    path = path.resolve()
    draft = path.with_name(f".farm-{secrets.token_hex(8)}")
    try:
        _write_like(draft, content, path)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


@contextmanager
def writing_errors(path: Path) -> Iterator[None]:
    """Turns an OSError into InputError if the user named an unsuitable place, and else into FarmError."""
    try:
        yield
    except (PermissionError, NotADirectoryError, FileExistsError) as error:
        raise InputError(f"cannot write {path}: {error}") from None
    except OSError as error:
        raise FarmError(f"cannot write {path}: {error}") from None


def _recorded(folder: Path) -> Checksums:
    with suppress(FileNotFoundError, ValueError, TypeError):
        return dict(json.loads(current_file(folder, _CHECKSUMS).read_bytes()))
    return {}


def _checksum_at(path: Path) -> str | None:
    """Returns a file's checksum, None if nothing is there to lose, and "" for a folder or anything else."""
    if not path.is_file():
        return "" if os.path.lexists(path) else None
    return checksum(content) if (content := path.read_bytes()) else None


def _changes(folder: Path, files: Mapping[str, bytes], written: Checksums) -> dict[str, str | None]:
    """Returns the names to write and then those to delete, with their present checksums. The last of `files` is last.

    Raises InputError if a name is taken by something of the user's.
    """

    def is_plain(name: str) -> bool:
        return (folder / name).resolve() == folder.resolve() / name  # no link leads to it

    found = {name: _checksum_at(folder / name) for name in [*files, *filter(is_plain, written)]}
    changed = [name for name, content in files.items() if found[name] != checksum(content)]
    if taken := [name for name in changed if not is_plain(name) or found[name] not in (None, written.get(name))]:
        more = f" and {len(taken) - _MAX_LISTED_FILES} more" if taken[_MAX_LISTED_FILES:] else ""
        raise InputError(
            f"refusing to replace what farm did not write, or what has been changed since, in {folder}: "
            f"{', '.join(taken[:_MAX_LISTED_FILES])}{more}. Move or delete it, or name another folder"
        )
    obsolete = [name for name in found if name not in files and found[name] == written[name]]
    for name in changed + obsolete:
        if not os.access(parent := _nearest_existing((folder / name).parent), os.W_OK) or not parent.is_dir():
            raise InputError(f"cannot write in {parent}")
    return {name: found[name] for name in changed[:-1] + obsolete + changed[-1:]}


def _commit(folder: Path, files: Mapping[str, bytes], changes: Mapping[str, str | None]) -> None:
    """Stores an update in a hidden folder, which gets its name only once it is whole."""
    staging = folder / _STAGING
    shutil.rmtree(staging, ignore_errors=True)
    if not changes:
        return
    try:
        for name, content in {**files, _CHANGES: json.dumps(changes).encode()}.items():
            _make_folder((staging / name).parent)
            _write_like(staging / name, content, folder / name)
        staging.rename(folder / _COMMITTED)
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def _finish_update(folder: Path) -> None:
    """Moves the files of a committed update to their places. It may be interrupted and called again at any point."""
    if not (committed := folder / _COMMITTED).exists():
        return
    for name, old in json.loads((committed / _CHANGES).read_bytes()).items():
        new, target = committed / name, folder / name
        if not target.resolve().is_relative_to(folder.resolve()) or _checksum_at(target) not in (None, old):
            continue  # it has been moved already, or the user has changed it since
        if new.exists():
            _move(new, target)
        elif target.exists() and _checksum_at(target) == old:
            target.unlink()
            with suppress(OSError):  # at the first folder that still holds something, or is a mount point
                for parent in Path(name).parents[:-1]:
                    (folder / parent).rmdir()
    shutil.rmtree(committed.rename(folder / _STAGING))


def _move(file: Path, target: Path) -> None:
    _make_folder(target.parent)
    try:
        file.replace(target)
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
        write_file(target, file.read_bytes())  # it is on a volume that is mounted inside the folder


def _write_like(path: Path, content: bytes, original: Path) -> None:
    """Creates a file to take the place of `original`, with its mode and owner, or else the owner of its folder."""
    with path.open("xb") as file:
        _copy_owner(_nearest_existing(original), path)
        if original.exists():
            shutil.copymode(original, path)
        file.write(content)
        file.flush()
        os.fsync(file.fileno())


def _make_folder(path: Path) -> None:
    if not path.exists():
        _make_folder(path.parent)
        path.mkdir()
        _copy_owner(path.parent, path)


def _copy_owner(source: Path, target: Path) -> None:
    """Gives `target` the owner and group of `source`, as far as this user may, so that root takes nothing over."""
    status = source.stat()
    with suppress(OSError):
        os.chown(target, status.st_uid if os.geteuid() == 0 else -1, status.st_gid)


def _nearest_existing(path: Path) -> Path:
    return next(each for each in (path, *path.parents) if each.exists())
