"""A worker's temporary folder. Those of killed workers are removed by the next."""

import fcntl
import os
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

_PREFIX = "farm-worker-"


class Scratch:
    def __init__(self) -> None:
        for marker in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*/in-use"):
            with suppress(OSError), marker.open("rb") as file:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(marker.parent)
        self.path = Path(tempfile.mkdtemp(prefix=_PREFIX))
        self._marker = os.open(self.path / "starting", os.O_CREAT | os.O_RDONLY)
        fcntl.flock(self._marker, fcntl.LOCK_EX)
        (self.path / "starting").rename(self.path / "in-use")

    def close(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)
        os.close(self._marker)
