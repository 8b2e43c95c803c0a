"""A task's trials, kept out of the driver's memory."""

import itertools
import json
import math
import sqlite3
from collections.abc import Iterable, Iterator
from functools import cache
from typing import Any

from farm.records.types import Trial

_numbers = itertools.count()


class Shelf:
    """The latest trial of each candidate, by its key. Shelves share a nameless file that ends with the process."""

    def __init__(self) -> None:
        self._number, self._count = next(_numbers), 0

    def __len__(self) -> int:
        return self._count

    def __contains__(self, key: str) -> bool:
        return self._select("1", "AND key = ?", key).fetchone() is not None

    def __getitem__(self, key: str) -> Trial:
        return json.loads(self._text(key))

    def packed(self, keys: Iterable[str] | None = None) -> list[Any]:
        """These or all, for sending: each becomes a trial when it is unpickled, so the sender parses none."""
        return [_Packed(self._text(key)) for key in (self._keys() if keys is None else keys)]

    def put(self, key: str, trial: Trial, text: str) -> None:
        """`text` is its JSON."""
        self._count += key not in self
        times = (
            (steady_time(trial), float(trial["microseconds"] or math.inf)) if trial["outcome"] == "ok" else (None, None)
        )
        _file().execute("REPLACE INTO trials VALUES (?, ?, ?, ?, ?)", (self._number, key, *times, text))

    def times(self) -> dict[str, tuple[float, float]]:
        """The steady and the measured time of each that passed, oldest first, without unpacking any."""
        rows = sorted(self._select("rowid, key, steady, measured", "AND steady NOT NULL"))
        return {key: (steady, measured) for _, key, steady, measured in rows}

    def items(self) -> Iterator[tuple[str, Trial]]:
        """Oldest first."""
        return ((key, self[key]) for key in self._keys())

    def values(self) -> Iterator[Trial]:
        return (trial for _, trial in self.items())

    def clear(self) -> None:
        _file().execute("DELETE FROM trials WHERE shelf = ?", (self._number,))
        self._count = 0

    def _keys(self) -> list[str]:
        return [key for _, key in sorted(self._select("rowid, key"))]

    def _text(self, key: str) -> str:
        return self._select("trial", "AND key = ?", key).fetchone()[0]

    def _select(self, columns: str, condition: str = "", *values: str) -> sqlite3.Cursor:
        return _file().execute(f"SELECT {columns} FROM trials WHERE shelf = ? {condition}", (self._number, *values))


class _Packed:
    def __init__(self, text: str) -> None:
        self._text = text

    def __reduce__(self) -> tuple[Any, ...]:
        return json.loads, (self._text,)


def steady_time(trial: Trial) -> float:
    """Its least disturbed sample: interference only ever adds time. The final times it properly."""
    return min(trial["samples"] or [trial["microseconds"] or math.inf]) / trial.get("slowdown", 1.0)


@cache
def _file() -> sqlite3.Connection:
    connection = sqlite3.connect("", isolation_level=None, check_same_thread=False)
    connection.execute("PRAGMA journal_mode=OFF")
    connection.execute("CREATE TABLE trials (shelf, key, steady, measured, trial, UNIQUE (shelf, key))")
    return connection
