"""Computes keys, which are the SHA-256 of a value's canonical JSON, and so are equal across processes and machines."""

import hashlib
import json
from typing import Any

Json = dict[str, Any]

# Checking for cycles would take almost half of the time to encode a trace, and a cycle raises RecursionError anyway.
_encode = json.JSONEncoder(sort_keys=True, separators=(",", ":"), allow_nan=False, check_circular=False).encode


class Encoded:
    """Holds a value's canonical JSON and its key, so that code which only passes it on need not encode it again.

    `canonical` and `digest` accept it in place of the value, but not nested inside another value.
    """

    __slots__ = ("key", "text")

    def __init__(self, text: str, key: str) -> None:
        self.text, self.key = text, key


def encoded(value: Any) -> Encoded:
    if isinstance(value, Encoded):
        return value
    text = canonical(value)
    return Encoded(text, digest_of_text(text))


def canonical(value: Any) -> str:
    """Returns the value as compact JSON with sorted keys. Raises TypeError or ValueError if it is not plain JSON."""
    if isinstance(value, Encoded):
        return value.text
    try:
        return _encode(value)
    except RecursionError:
        raise ValueError("it contains itself, or is nested too deeply") from None


def digest(value: Any) -> str:
    """Returns the value's key, as 64 hexadecimal digits."""
    return encoded(value).key


def digest_of_text(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()
