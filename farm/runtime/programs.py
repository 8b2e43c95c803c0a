"""Starts the user's program, for `farm run` and `farm capture`."""

import os
import shutil
import signal
import subprocess
from typing import NoReturn

from farm.errors import InputError


def require_program(command: list[str]) -> None:
    """Raises InputError unless the command starts with a program that can be run."""
    if shutil.which(command[0]) is None:
        raise InputError(f"cannot run {command[0]!r}: no such program. Give the whole command, as in: -- python app.py")


def exec_program(command: list[str]) -> NoReturn:
    """Replaces this process with the program."""
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores them, and the program would inherit that
        signal.signal(number, signal.SIG_DFL)
    os.execvp(command[0], command)


def run_program(command: list[str]) -> int:
    """Runs the program to its end, and returns its exit status as a shell gives it.

    Signals are passed on to the program, so this process outlives one that ends it.
    """
    program = subprocess.Popen(command, close_fds=False)
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda received, _: program.send_signal(received))
    # A terminal sends Ctrl-C to the program too, and a second one could cut its clean-up short.
    signal.signal(signal.SIGINT, lambda received, _: None if _has_terminal() else program.send_signal(received))
    status = program.wait()
    return status if status >= 0 else 128 - status


def _has_terminal() -> bool:
    return any(os.isatty(stream) for stream in (0, 1, 2))
