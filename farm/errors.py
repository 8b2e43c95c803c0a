"""Defines the errors and warnings that users see."""

import difflib
from collections.abc import Iterable
from os import PathLike, fspath

from farm.passwords import is_address, redact, redact_url


class FarmError(Exception):
    """Raised when something fails and the message can say what. A command then exits with status 1.

    Passwords are masked in the message, since it often quotes what the user gave.
    """

    def __init__(self, *arguments: object) -> None:
        super().__init__(*(redact(each) if isinstance(each, str) else each for each in arguments))


class InputError(FarmError):
    """Raised when the user's input is at fault. The message names the place and the cause. The exit status is 2."""


class MissError(FarmError, LookupError):
    """Raised when a pulled folder has no winner for what was asked, and the user wants no fallback."""


class FallbackWarning(UserWarning):
    """Warns that a model, or a part of one, runs in PyTorch because it could not be compiled."""


class MissWarning(UserWarning):
    """Warns that a pulled folder has no winner for what was asked, so that something untuned runs."""


def suggestion(word: str, known: Iterable[str]) -> str:
    """Returns "; did you mean ...?" for the end of a message, or nothing if no known word is close."""
    close = difflib.get_close_matches(word.lower(), list(known), n=1)
    return f"; did you mean {close[0]!r}?" if close else ""


def require_path(path: str | PathLike[str], purpose: str) -> None:
    """Raises InputError for a URL or a connection string, whose password would otherwise end up in a file's name."""
    if is_address(text := fspath(path)):
        raise InputError(f"{purpose} should be a path on this machine, not the address {redact_url(text)}")
