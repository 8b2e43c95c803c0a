"""Keys: SHA-256 of canonical JSON, equal across processes and machines."""

import hashlib
import json
from typing import Any

Json = dict[str, Any]

# Looking out for cycles would take almost half of a trace's time, and one ends in a RecursionError anyway.
_encode = json.JSONEncoder(sort_keys=True, separators=(",", ":"), allow_nan=False, check_circular=False).encode


def canonical(value: Any) -> str:
    try:
        return _encode(value)
    except RecursionError:
        raise ValueError("it contains itself, or is nested too deeply") from None


def digest(value: Any) -> str:
    return digest_of_text(canonical(value))


def digest_of_text(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()
