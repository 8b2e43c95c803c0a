"""Turns any value into one line of text that MLflow accepts."""

import json
from typing import Any

_LONGEST_TEXT = 250


def one_line(value: Any, longest: int = _LONGEST_TEXT) -> str:
    """Returns the string, or else the value's JSON, cut to `longest` and with spaces for unprintable characters."""
    written = value if isinstance(value, str) else json.dumps(value)
    return "".join(character if character.isprintable() else " " for character in written[:longest])
