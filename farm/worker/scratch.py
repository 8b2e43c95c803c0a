"""A worker's temporary folder. Those of killed workers are removed by the next."""

import os
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

from farm.file_locks import lock, locked

_PREFIX = "farm-worker-"


class Scratch:
    def __init__(self) -> None:
        for marker in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*/in-use"):
            with suppress(OSError), locked(marker, wait=False):
                shutil.rmtree(marker.parent)
        self.path = Path(tempfile.mkdtemp(prefix=_PREFIX))
        self._marker = lock(self.path / "starting", create=True)
        (self.path / "starting").rename(self.path / "in-use")

    def close(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)
        os.close(self._marker)
