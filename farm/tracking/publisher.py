"""Drains the outbox to MLflow from a child process, so that neither MLflow's cost nor its outages reach a campaign."""

import json
import os
import subprocess
import sys
import tempfile
from contextlib import suppress
from typing import Self

from farm.database.outbox import Outbox
from farm.database.store import Store
from farm.errors import FarmError
from farm.passwords import shown
from farm.tracking.uris import checked_uri, mlflow_environment, store_file

_LOWEST_PRIORITY = 19
_INTERRUPTED_PATIENCE = 5.0


class Publisher:
    """Making one checks the URI, entering starts the child, and leaving waits `patience` seconds at most for it.

    End the run before leaving. Afterwards, `problem` says why something is left for a later run, if anything is.
    """

    def __init__(
        self, store: Store, tracking_uri: str | None = None, *, patience: float | None = None, background: bool = True
    ) -> None:
        self._store, self._background = store, background
        self._uri = checked_uri(tracking_uri)
        self.patience = patience if patience is not None else 90 if store_file(self._uri) else 30
        self.name = shown(self._uri)
        self.problem: str | None = None

    def link(self, run: str) -> str | None:
        """The run's page, once MLflow has it. For a store with no server, `farm ui` serves that page."""
        with suppress(FarmError):
            return Outbox(self._store).link(run)
        return None

    def __enter__(self) -> Self:
        self._log = tempfile.TemporaryFile()
        self._child = subprocess.Popen(
            [sys.executable, "-P", "-m", "farm.tracking.publisher_child"],
            stdin=subprocess.PIPE,
            stdout=self._log,
            stderr=subprocess.STDOUT,
            env=os.environ
            | mlflow_environment()
            | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path)), "OMP_NUM_THREADS": "1"},
            cwd="/",  # Ray may delete a job's working directory
            bufsize=0,
            process_group=0,  # Ctrl-C is for the parent, which then lets the child finish
        )
        if self._background:
            os.setpriority(os.PRIO_PROCESS, self._child.pid, _LOWEST_PRIORITY)
        # Arguments would show the passwords to every user of the machine.
        self._tell([self._store.database.url.render_as_string(hide_password=False), self._uri])
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        patience = min(self.patience, _INTERRUPTED_PATIENCE) if kind is KeyboardInterrupt else self.patience
        with suppress(OSError):  # only a privileged user may raise a priority
            os.setpriority(os.PRIO_PROCESS, self._child.pid, os.getpriority(os.PRIO_PROCESS, 0))
        self._tell("finish")
        try:
            cause = self._last_words() if self._child.wait(patience) else None
        except subprocess.TimeoutExpired:
            cause = f"it took over {patience:g} s"
        finally:
            self._child.kill()
            self._child.communicate()
            self._log.close()
        if cause:
            self.problem = (
                f"MLflow at {self.name} is not up to date ({cause}). "
                "Nothing is lost: the next `farm tune` or `farm merge` completes it."
            )

    def _tell(self, message: object) -> None:
        assert self._child.stdin
        with suppress(BrokenPipeError):
            self._child.stdin.write(f"{json.dumps(message)}\n".encode())

    def _last_words(self) -> str:
        self._log.seek(0)
        lines = self._log.read().decode(errors="replace").strip().splitlines()
        return shown(lines[-1])[:300] if lines else f"exit status {self._child.returncode}"
