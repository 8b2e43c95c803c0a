"""Gives a worker a temporary folder, and removes those that killed workers left behind."""

import os
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

from farm.file_locks import lock, locked

_PREFIX = "farm-worker-"


class Scratch:
    """Owns a temporary folder at `path` until `close`.

    Its owner keeps a marker file in it locked, so a folder whose marker can be locked is abandoned.
    """

    def __init__(self) -> None:
        for marker in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*/in-use"):
            with suppress(OSError), locked(marker, wait=False):
                shutil.rmtree(marker.parent)
        self.path = Path(tempfile.mkdtemp(prefix=_PREFIX))
        # The marker gets its name only once it is locked, or another worker could remove the new folder.
        self._marker = lock(self.path / "starting", create=True)
        (self.path / "starting").rename(self.path / "in-use")

    def close(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)
        os.close(self._marker)
