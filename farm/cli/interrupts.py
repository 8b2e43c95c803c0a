"""Stopping a campaign by a signal."""

import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import typer

_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


@contextmanager
def stopping_on_signals() -> Iterator[Callable[[], None]]:
    """Each of them acts as Ctrl-C. Yields a function that takes them back from a library that has set its own."""
    _catch()
    try:
        yield _catch
    except KeyboardInterrupt:
        print("Stopped. What was measured is stored, and the same command resumes.", file=sys.stderr)
        raise typer.Exit(130) from None


def _catch() -> None:
    for number in _SIGNALS:
        if signal.getsignal(number) != signal.SIG_IGN or number != signal.SIGHUP:  # as under nohup
            signal.signal(number, _interrupt)


def _interrupt(*_: object) -> None:
    for number in _SIGNALS:
        signal.signal(number, signal.SIG_DFL)  # the next one kills; every other process follows on its own
    raise KeyboardInterrupt
