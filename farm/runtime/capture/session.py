"""Starts and finishes a capture, in the process that asked for it. It imports no framework."""

import json
import os
import shutil
import sys
import tempfile
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from farm.errors import InputError, require_path

if TYPE_CHECKING:
    from farm.runtime.capture.campaign import KeepEdits

CAPTURE_VARIABLE = "FARM_CAPTURE"
DEFAULT_MEGABYTES = 2048
MAX_SAMPLES = 4  # launches kept for each task
LAUNCH_FORMAT = 1  # the version of a captured launch's JSON


@dataclass(frozen=True)
class CaptureSettings:
    """Tells each process of a program how to record. It reaches them as JSON in `CAPTURE_VARIABLE`."""

    folder: str  # where every process logs, until the campaign is written
    most_bytes: int  # of saved tensors
    jit: bool  # also save the launches of plain jit kernels
    misses_only: bool  # record only the launches that have no winner

    @classmethod
    def parse(cls, text: str) -> "CaptureSettings":
        return cls(**json.loads(text))


class CaptureSession:
    """Runs one capture. Creating it tells the processes that start from now on to record their launches."""

    def __init__(
        self, out: Path, *, megabytes: float = DEFAULT_MEGABYTES, jit: bool = False, misses_only: bool = False
    ) -> None:
        require_path(out, "the campaign to write")
        self._out, self._owner = out.expanduser().resolve(), os.getpid()
        if self._out.is_dir() or self._out.suffix not in (".yaml", ".yml"):
            raise InputError(f"cannot write a campaign to {out}: name a .yaml file")
        try:
            self._out.parent.mkdir(parents=True, exist_ok=True)
            self._folder = Path(tempfile.mkdtemp(prefix=f".{self._out.stem}.capturing-", dir=self._out.parent))
        except OSError as error:
            raise InputError(f"cannot write {out}: {error.strerror}") from None
        (self._folder / "tensors").mkdir()
        settings = CaptureSettings(str(self._folder), int(megabytes * 2**20), jit, misses_only)
        os.environ[CAPTURE_VARIABLE] = json.dumps(asdict(settings))

    def finish(self, is_whole: bool = False, keep_edits: "KeepEdits | None" = None) -> bool:
        """Writes the campaign and prints what is in it. `is_whole` says that the program is known to have succeeded.

        Returns False, and writes nothing, if there was no launch or if this is a forked child of the session's process.
        """
        from farm.runtime.capture.campaign import write_campaign
        from farm.runtime.capture.logs import read_logs

        if os.getpid() != self._owner:
            return False
        try:
            launches = read_logs(self._folder)
            if launches.is_empty:
                return False
            for line in write_campaign(launches, self._folder / "tensors", self._out, is_whole, keep_edits):
                print(f"farm: {line}", file=sys.stderr)
            return True
        finally:
            shutil.rmtree(self._folder, ignore_errors=True)
