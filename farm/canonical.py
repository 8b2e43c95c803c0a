"""Keys: SHA-256 of canonical JSON, equal across processes and machines."""

import hashlib
import json
from typing import Any

Json = dict[str, Any]


def canonical(value: Any) -> str:
    return json.dumps(value, sort_keys=True, separators=(",", ":"), allow_nan=False)


def digest(value: Any) -> str:
    return hashlib.sha256(canonical(value).encode()).hexdigest()
