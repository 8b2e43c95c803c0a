"""Stops a campaign cleanly on SIGINT, SIGTERM or SIGHUP."""

import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import typer

_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_RESUMES = "Stopped. What was measured is stored, and the same command resumes."


@contextmanager
def stop_on_signals(message: str = _RESUMES) -> Iterator[Callable[[], None]]:
    """Makes each of these signals act as Ctrl-C, which ends the command with status 130.

    Yields a function that installs the handlers again, for use after a library such as Ray has set its own.
    """
    _install_handlers()
    try:
        yield _install_handlers
    except KeyboardInterrupt:
        print(message, file=sys.stderr)
        raise typer.Exit(130) from None


def _install_handlers() -> None:
    for number in _SIGNALS:
        is_under_nohup = number == signal.SIGHUP and signal.getsignal(number) == signal.SIG_IGN
        if not is_under_nohup:
            signal.signal(number, _interrupt)


def _interrupt(*_: object) -> None:
    for number in _SIGNALS:
        signal.signal(number, signal.SIG_DFL)  # a second signal kills this process, and the others end with it
    raise KeyboardInterrupt
