"""Runs the user's command again and again on the same input, within a time limit, and leaves no process behind."""

import os
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Mapping
from dataclasses import dataclass
from time import monotonic, sleep
from typing import IO

from farm.comparison.processes import POLL_SECONDS, RunProcesses
from farm.comparison.replay import ReplayedInput
from farm.errors import InputError
from farm.runtime.programs import require_program

_FIRST_NOTICE_SECONDS = 120.0
_IDLE_SECONDS = 1.0  # a process that outlives the command and computes nothing for this long is not waited for
_KEPT_OUTPUT, _KEPT_ERRORS, _QUOTED_LINES = 4 << 20, 4 << 10, 12


@dataclass(frozen=True)
class Ending:
    """Describes how one run of a program ended."""

    status: int | None  # negative for a signal, and None if the time limit ended it
    seconds: float
    output: str  # the start of its stdout
    errors: str  # the end of its stderr, or of its stdout if it wrote no errors

    def describe_failure(self, circumstance: str) -> str:
        """Returns a message that says how the program failed in that `circumstance`, with its last lines."""
        if self.status is None:
            how = f"was stopped after {self.seconds:.0f} s {circumstance}. It must end by itself: give it a fixed "
            how += "amount of work, or raise --timeout"
        elif self.status < 0:
            how = f"was killed by signal {-self.status} ({signal.strsignal(-self.status)}) {circumstance}"
        else:
            how = f"exited with status {self.status} {circumstance}"
        lines = [f"  {line}" for line in self.errors.splitlines()[-_QUOTED_LINES:]]
        return "\n".join([f"the program {how}." + " Its last lines:" * bool(lines), *lines])


class Program:
    """Stands for the user's command. Raises InputError if there is no such program."""

    def __init__(self, command: list[str], timeout: float) -> None:
        require_program(command)
        self.command, self.timeout = command, timeout
        self.environment = dict(os.environ)  # as the user gave it, before any library has added to it
        self._input = ReplayedInput()

    def run(self, environment: Mapping[str, str], timeout: float | None = None) -> Ending:
        """Runs the command once. Every process that it started has ended when this returns or is interrupted."""
        with tempfile.TemporaryFile() as output, tempfile.TemporaryFile() as errors, self._input.from_start() as stdin:
            with RunProcesses() as processes:
                start = monotonic()
                try:
                    process = subprocess.Popen(
                        self.command, stdin=stdin, stdout=output, stderr=errors, env=environment, start_new_session=True
                    )
                except OSError as error:
                    raise InputError(f"cannot run {self.command[0]!r}: {error.strerror}") from None
                deadline = start + min(timeout or self.timeout, self.timeout)
                if (end := _wait(process, start, deadline)) and process.returncode == 0:
                    end = _wait_for_ranks(processes, end, deadline)
                status, seconds = (process.returncode, end - start) if end else (None, monotonic() - start)
            output.seek(0)
            printed = output.read(_KEPT_OUTPUT).decode(errors="replace")
            return Ending(status, seconds, printed, _tail(errors) or _tail(output))


def _wait(process: "subprocess.Popen[bytes]", start: float, deadline: float) -> float | None:
    """Returns the moment at which the program ended, or None at the deadline."""
    ends: list[float] = []

    def wait() -> None:  # with a timeout, `Popen.wait` would poll, and so add up to 50 ms
        process.wait()
        ends.append(monotonic())

    waiter, notice = threading.Thread(target=wait, daemon=True), _FIRST_NOTICE_SECONDS
    waiter.start()
    while True:
        waiter.join(min(deadline, start + notice) - monotonic())
        if ends:
            return ends[0]
        if monotonic() >= deadline:
            return None
        limit = f"It is stopped at {deadline - start:.0f} s, or by Ctrl-C"
        print(f"farm: the program has run for {notice:.0f} s. {limit}.", file=sys.stderr, flush=True)
        notice *= 2


def _wait_for_ranks(processes: RunProcesses, end: float, deadline: float) -> float | None:
    """Waits for the processes that the command left running, as long as they compute. Returns when they last did."""
    used = processes.cpu_seconds()
    while used and monotonic() < end + _IDLE_SECONDS:
        if monotonic() >= deadline:
            return None
        sleep(POLL_SECONDS)
        before, used = used, processes.cpu_seconds()
        if any(seconds > before[pid] for pid, seconds in used.items() if pid in before):
            end = monotonic()
    return end


def _tail(file: IO[bytes]) -> str:
    file.seek(max(0, file.seek(0, os.SEEK_END) - _KEPT_ERRORS))
    return file.read().decode(errors="replace").strip()
