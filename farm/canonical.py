"""Keys: SHA-256 of canonical JSON, equal across processes and machines."""

import hashlib
import json
from typing import Any

Json = dict[str, Any]

# Looking out for cycles would take almost half of a trace's time, and one ends in a RecursionError anyway.
_encode = json.JSONEncoder(sort_keys=True, separators=(",", ":"), allow_nan=False, check_circular=False).encode


class Encoded:
    """Stands for a value that is only passed on. `canonical` and `digest` take it whole, but not inside another."""

    __slots__ = ("key", "text")

    def __init__(self, text: str, key: str) -> None:
        self.text, self.key = text, key


def encoded(value: Any) -> Encoded:
    if isinstance(value, Encoded):
        return value
    text = canonical(value)
    return Encoded(text, digest_of_text(text))


def canonical(value: Any) -> str:
    if isinstance(value, Encoded):
        return value.text
    try:
        return _encode(value)
    except RecursionError:
        raise ValueError("it contains itself, or is nested too deeply") from None


def digest(value: Any) -> str:
    return encoded(value).key


def digest_of_text(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()
