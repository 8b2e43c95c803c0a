"""Defines the errors and warnings that users see."""

import difflib
from collections.abc import Iterable


class FarmError(Exception):
    """Something failed, and the message says what. Exit status 1."""


class InputError(FarmError):
    """The user's input is at fault; the message names the place and the cause. Exit status 2."""


class MissError(FarmError, LookupError):
    """A pulled folder has no winner for what was asked, and the user wants no fallback."""


class FallbackWarning(UserWarning):
    """A model, or a part of one, runs in PyTorch because it could not be compiled."""


class MissWarning(UserWarning):
    """A pulled folder has no winner for what was asked, so something untuned runs."""


def suggestion(word: str, known: Iterable[str]) -> str:
    """Returns "; did you mean ...?" for the end of a message, or nothing if no known word is close."""
    close = difflib.get_close_matches(word.lower(), list(known), n=1)
    return f"; did you mean {close[0]!r}?" if close else ""
