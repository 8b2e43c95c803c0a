"""Writes an executable's files, and replaces none that `farm build` did not write or that has changed since.

A hidden file beside the executable lists the SHA-256 and name of each file that a build of it has written.
"""

import hashlib
import os
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import tvm

from farm.errors import InputError


def files_of(out: Path, has_parameters: bool) -> list[Path]:
    return [out, out.with_suffix(".params")] if has_parameters else [out]


def require_replaceable(files: Sequence[Path]) -> None:
    """Raises InputError unless each file is absent, empty, or as an earlier build of the first one left it."""
    record = _record_of(files[0])
    try:
        written = record.read_bytes().splitlines() if record.exists() else []
        for file in filter(os.path.lexists, files):
            if file.is_symlink() or not file.is_file() or (file.stat().st_size and _entry(file) not in written):
                raise InputError(
                    f"{file} exists, and is not as `farm build --out {files[0].name}` wrote it; "
                    "remove it, or choose another --out"
                )
    except OSError as error:
        raise InputError(f"cannot write {files[0]}: {error.strerror or error}") from None


def write_files(executable: Any, parameters: Sequence[Any], files: Sequence[Path]) -> None:
    """Writes the executable to the first file, and the parameters to a second if there is one."""
    out = files[0]
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=out.parent) as scratch:
            made = [Path(scratch) / file.name for file in files]
            executable.export_library(str(made[0]))
            if len(made) > 1:
                tvm.runtime.save_param_dict_to_file({str(n): x for n, x in enumerate(parameters)}, str(made[1]))
            require_replaceable(files)  # again, since building may have taken minutes
            with _record_of(out).open("ab") as record:  # first, so that an interrupted build can be repeated
                record.writelines(_entry(file) + b"\n" for file in made)
            for new, file in zip(made, files, strict=True):
                os.replace(new, file)
    except OSError as error:
        raise InputError(f"cannot write {out}: {error.strerror or error}") from None


def _record_of(out: Path) -> Path:
    return out.with_name(f".{out.name}.farm")


def _entry(file: Path) -> bytes:
    with file.open("rb") as content:
        return os.fsencode(f"{hashlib.file_digest(content, 'sha256').hexdigest()}  {file.name}")
