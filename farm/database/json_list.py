"""Defines a list of JSON texts that are parsed only where they are read."""

import json
from collections.abc import Sequence
from typing import Any


class JsonList(Sequence[Any]):
    """Holds values as JSON texts, and unpickles as a plain list of the values.

    The driver sends thousands of stored trials to each searcher, and so need parse none of them.
    """

    def __init__(self, texts: list[str]) -> None:
        self._texts = texts

    def __len__(self) -> int:
        return len(self._texts)

    def __getitem__(self, index: Any) -> Any:
        return JsonList(self._texts[index]) if isinstance(index, slice) else json.loads(self._texts[index])

    def __reduce__(self) -> tuple[Any, ...]:
        return json.loads, (f"[{','.join(self._texts)}]",)
