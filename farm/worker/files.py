"""Copies a campaign's files to nodes that do not share the driver's disk."""

import os
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from farm.errors import InputError
from farm.tuners.sources import Sources

_CHUNK_BYTES = 32 << 20
_MAX_CODE_FILES = 20_000


@dataclass(frozen=True)
class Origin:
    """Describes the campaign's folder on the driver, so that a node can tell whether it needs a copy."""

    root: Path
    identity: tuple[str, int, int] | None  # None if every node must take a copy
    within_job: Path | None  # relative to the job's working directory, of which Ray gives each node a copy

    def is_visible(self) -> bool:
        """Says whether this process sees the driver's very folder at `root`, and so can use it in place."""
        return self.identity is not None and self.identity == _identity(self.root)


def working_directory() -> Path:
    """Returns the working directory, even if it has been deleted.

    Ray unpacks a job's files anew, in place, for each node that shares the host.
    """
    return Path(os.readlink("/proc/self/cwd").removesuffix(" (deleted)"))


def origin_of(sources: Sources, job_has_working_directory: bool) -> Origin:
    """Describes the campaign's folder. It is called on the driver."""
    here = working_directory()
    is_within_job = job_has_working_directory and sources.root.is_relative_to(here)
    holds_attachments = all(path == sources.root / relative for relative, path in sources.attachments.items())
    identity = _identity(sources.root) if holds_attachments and not is_within_job else None
    return Origin(sources.root, identity, sources.root.relative_to(here) if is_within_job else None)


def chunks(sources: Sources) -> Iterator[tuple[Path, int, bytes]]:
    """Yields the files that a node needs, in pieces of (path on the driver, offset, bytes).

    They are the attachments, the code that the campaign names, and the Python files around that code.
    """
    folders = {_code_folder(path) for path in sources.code}
    neighbours = {path for folder in folders for path in _python_files(folder)}
    files = {path: path for path in sources.code | neighbours}
    files |= {sources.root / relative: path for relative, path in sources.attachments.items()}
    for destination, path in files.items():
        with path.open("rb") as file:
            for offset in range(0, max(1, path.stat().st_size), _CHUNK_BYTES):
                yield Path(os.path.normpath(destination)), offset, file.read(_CHUNK_BYTES)


class CampaignCopy:
    """Holds a node's copy of the campaign's files.

    It repeats the driver's absolute paths under `folder`, so that relative references keep their meaning. A campaign
    within a Ray job starts from this node's copy of the job's working directory.
    """

    def __init__(self, origin: Origin, folder: Path) -> None:
        self._folder = folder
        self.root = self._local(origin.root)
        if origin.within_job is not None:
            depth = len(origin.within_job.parts)
            job = origin.root.parents[depth - 1] if depth else origin.root  # the working directory on the driver
            shutil.copytree(working_directory(), self._local(job), copy_function=shutil.copyfile)
        self.root.mkdir(parents=True, exist_ok=True)

    def write(self, path: Path, offset: int, data: bytes) -> None:
        """Stores one of the pieces that `chunks` yields."""
        local = self._local(path)
        local.parent.mkdir(parents=True, exist_ok=True)
        with open(os.open(local, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
            file.seek(offset)
            file.write(data)

    def _local(self, path: Path) -> Path:
        return self._folder / path.relative_to(path.anchor)


def _identity(folder: Path) -> tuple[str, int, int] | None:
    """Returns the host's boot id with the folder's device and inode, or None if they cannot be read."""
    try:
        status = folder.stat()
        return Path("/proc/sys/kernel/random/boot_id").read_text(), status.st_dev, status.st_ino
    except OSError:
        return None


def _code_folder(path: Path) -> Path:
    """Returns the outermost package that holds a file, or its own folder if it is in no package."""
    folder = Path(os.path.normpath(path.parent))
    while (folder / "__init__.py").is_file() and (folder.parent / "__init__.py").is_file():
        folder = folder.parent
    return folder


def _python_files(top: Path) -> list[Path]:
    """Lists the Python files under a folder, except in hidden folders and installed environments."""
    found: list[Path] = []
    for folder, subfolders, names in os.walk(top):
        if "pyvenv.cfg" in names or "conda-meta" in subfolders:
            subfolders.clear()
            continue
        subfolders[:] = [name for name in subfolders if not name.startswith(".") and name != "site-packages"]
        found += [path for name in names if name.endswith(".py") and (path := Path(folder, name)).is_file()]
        if len(found) > _MAX_CODE_FILES:
            raise InputError(f"{top} holds over {_MAX_CODE_FILES:,} Python files: give the campaign's code a folder")
    return found
