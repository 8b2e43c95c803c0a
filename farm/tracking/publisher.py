"""Publishes the outbox from a child process, so that neither MLflow's cost nor its outages affect a campaign."""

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
from farm.passwords import redact_url
from farm.tracking.uris import NO_TRACKING, checked_uri, mlflow_environment, store_file

_LOWEST_PRIORITY = 19
_TIMEOUT_AFTER_INTERRUPT = 5.0


class Publisher:
    """Runs the child process that sends the outbox to MLflow, for the length of a `with` block.

    Creating it checks the URI. Entering starts the child, at the lowest priority if `background` is set. Leaving waits
    up to `timeout` seconds for the child to finish, so end the run first. Afterwards, `problem` says why something is
    left for a later run, if anything is. With NO_TRACKING there is no child.
    """

    def __init__(
        self, store: Store, tracking_uri: str | None = None, *, timeout: float | None = None, background: bool = True
    ) -> None:
        self._store, self._background = store, background
        self._uri = checked_uri(tracking_uri)
        if timeout is None:
            timeout = 90 if store_file(self._uri) else 30
        self._timeout = timeout
        self._name = redact_url(self._uri)
        self.problem: str | None = None

    def link(self, run: str) -> str | None:
        """Returns the URL of the run's page once MLflow has it. For a store with no server, `farm ui` serves it."""
        with suppress(FarmError):
            return Outbox(self._store).link(run)
        return None

    def __enter__(self) -> Self:
        if self._uri == NO_TRACKING:
            return self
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
        # The URLs go through the pipe, since arguments would show their passwords to every user of the machine.
        self._send([self._store.database.url.render_as_string(hide_password=False), self._uri])
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if self._uri == NO_TRACKING:
            return
        timeout = min(self._timeout, _TIMEOUT_AFTER_INTERRUPT) if kind is KeyboardInterrupt else self._timeout
        with suppress(OSError):  # only a privileged user may raise a priority
            os.setpriority(os.PRIO_PROCESS, self._child.pid, os.getpriority(os.PRIO_PROCESS, 0))
        self._send("finish")
        try:
            cause = self._failure_cause() if self._child.wait(timeout) else None
        except subprocess.TimeoutExpired:
            cause = f"it took over {timeout:g} s"
        finally:
            self._child.kill()
            self._child.communicate()
            self._log.close()
        if cause:
            self.problem = (
                f"MLflow at {self._name} is not up to date ({cause}). "
                "Nothing is lost: the next `farm tune` or `farm merge` completes it."
            )

    def _send(self, message: object) -> None:
        assert self._child.stdin
        with suppress(BrokenPipeError):
            self._child.stdin.write(f"{json.dumps(message)}\n".encode())

    def _failure_cause(self) -> str:
        """Returns the last line that the child printed, or else its exit status."""
        self._log.seek(0)
        lines = self._log.read().decode(errors="replace").strip().splitlines()
        return redact_url(lines[-1])[:300] if lines else f"exit status {self._child.returncode}"
