"""Gives a worker a temporary folder that does not outlast it."""

import os
import secrets
import shutil
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

from farm.file_locks import lock, locked

_PREFIX = "farm-worker-"
# This waits in the background for its input to end. It is then no child of the worker's, which Ray would kill with it.
# It removes the folder twice, since the worker's children may write for a moment longer.
_REMOVER = 'exec 3<&0; (read _ <&3; [ -e "$0" ] || exit; rm -rf "$0"; sleep 1; rm -rf "$0") &'


class Scratch:
    """Owns a temporary folder at `path` until `close`, or until this process dies.

    Its owner keeps a marker file in it locked, so the next worker can remove one that a power cut has left.
    """

    def __init__(self) -> None:
        for marker in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*/in-use"):
            with suppress(OSError), locked(marker, wait=False):
                shutil.rmtree(marker.parent)
        self.path = Path(tempfile.gettempdir(), _PREFIX + secrets.token_hex(6))
        theirs, self._remover = os.pipe()
        quiet = subprocess.DEVNULL
        command, environment = ["/bin/sh", "-c", _REMOVER, str(self.path)], {"PATH": os.environ.get("PATH", os.defpath)}
        subprocess.run(command, stdin=theirs, stdout=quiet, stderr=quiet, env=environment, start_new_session=True)
        os.close(theirs)
        self.path.mkdir(mode=0o700)
        # The marker gets its name only once it is locked, or another worker could remove the new folder.
        self._marker = lock(self.path / "starting", create=True)
        (self.path / "starting").rename(self.path / "in-use")

    def close(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)
        os.close(self._marker)
        os.close(self._remover)
