"""Any value as one line that MLflow accepts."""

import json
from typing import Any

_LONGEST_TEXT = 250


def text(value: Any, longest: int = _LONGEST_TEXT) -> str:
    written = value if isinstance(value, str) else json.dumps(value)
    return "".join(character if character.isprintable() else " " for character in written[:longest])
