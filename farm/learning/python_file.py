"""Writes the module of `farm learn --emit-python`. Its last line is a checksum, which shows whether it was edited."""

from pathlib import Path

from farm.errors import InputError
from farm.runtime.own_files import checksum, write_file, writing_errors

_LAST_LINE = b"# `farm learn` replaces this file only while the lines above have the SHA-256\n# "


def require_replaceable(path: Path) -> None:
    """Raises InputError unless `path` is free, or is a module that farm wrote and that nobody has changed."""
    if (path.exists() and not path.is_file()) or not path.parent.is_dir():
        raise InputError(f"--emit-python {path}: name a file in a folder that exists")
    with writing_errors(path):
        content = path.read_bytes().replace(b"\r\n", b"\n") if path.exists() else b""
    if content and content != _with_checksum(content.rpartition(_LAST_LINE)[0]):
        raise InputError(
            f"refusing to replace {path}, which farm did not write or which has been changed since. "
            "Move or delete it, or name another file"
        )


def write(path: Path, source: str) -> None:
    """Writes the module, if `require_replaceable` allows it."""
    require_replaceable(path)
    with writing_errors(path):
        write_file(path, _with_checksum(f"{source}\n\n".encode()))


def _with_checksum(source: bytes) -> bytes:
    return source + _LAST_LINE + checksum(source).encode() + b"\n"
