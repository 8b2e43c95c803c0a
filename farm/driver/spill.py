"""Keeps the trials of running tasks in a temporary file.

The driver needs a task's trials until the task ends, to rebuild a lost searcher and to choose the finalists. Under a
`minutes` budget all tasks run until the end, so in memory their trials would make the driver grow with the campaign.
"""

import itertools
import json
import math
import sqlite3
from collections.abc import Collection, Iterable, Iterator, Mapping
from functools import cache
from typing import Any

from farm.database.json_list import JsonList
from farm.database.queries import KEYS_PER_QUERY, batched
from farm.records.types import Trial, slowdown_of

_owners = itertools.count()


class SpilledTrials:
    """Holds the latest trial of each of one task's candidates on disk, by the candidate's key.

    All instances share one unnamed SQLite file, which ends with the process. Call `clear` to free an instance's rows.
    """

    def __init__(self) -> None:
        self._owner, self._count = next(_owners), 0

    def __len__(self) -> int:
        return self._count

    def __contains__(self, key: str) -> bool:
        return self._select("1", "AND key = ?", key).fetchone() is not None

    def __getitem__(self, key: str) -> Trial:
        return json.loads(self._text(key))

    def among(self, keys: Iterable[str]) -> set[str]:
        """Returns those of the keys that it has a trial for."""
        return {key for (key,) in self._select_keys("key", keys)} if self._count else set()

    def for_sending(self, keys: Collection[str] | None = None) -> Any:
        """Returns these trials, or all, as an object that becomes a list of them when unpickled."""
        if keys is None:
            return JsonList([text for _, text in sorted(self._select("rowid, trial"))])
        texts = dict(self._select_keys("key, trial", keys))
        return JsonList([texts[key] for key in keys])

    def put(self, trials: Mapping[str, tuple[Trial, str]]) -> None:
        """Stores trials with their JSON, by key, in place of any earlier ones of their candidates."""
        rows = [(self._owner, key, *_times(trial), text) for key, (trial, text) in trials.items()]
        new = _file().executemany("INSERT OR IGNORE INTO trials VALUES (?, ?, ?, ?, ?)", rows).rowcount if rows else 0
        self._count += new
        if new < len(rows):
            _file().executemany("REPLACE INTO trials VALUES (?, ?, ?, ?, ?)", rows)

    def times(self) -> dict[str, tuple[float, float]]:
        """Returns the steady and the measured time of each trial that passed, oldest first, without parsing any."""
        rows = sorted(self._select("rowid, key, steady, measured", "AND steady NOT NULL"))
        return {key: (steady, measured) for _, key, steady, measured in rows}

    def values(self) -> Iterator[Trial]:
        """Yields the trials, oldest first."""
        return (self[key] for key in self._keys())

    def clear(self) -> None:
        _file().execute("DELETE FROM trials WHERE owner = ?", (self._owner,))
        self._count = 0

    def _keys(self) -> list[str]:
        return [key for _, key in sorted(self._select("rowid, key"))]

    def _text(self, key: str) -> str:
        return self._select("trial", "AND key = ?", key).fetchone()[0]

    def _select_keys(self, columns: str, keys: Iterable[str]) -> Iterator[Any]:
        for batch in batched(keys, KEYS_PER_QUERY):
            yield from self._select(columns, f"AND key IN ({','.join('?' * len(batch))})", *batch).fetchall()

    def _select(self, columns: str, condition: str = "", *values: str) -> sqlite3.Cursor:
        return _file().execute(f"SELECT {columns} FROM trials WHERE owner = ? {condition}", (self._owner, *values))


def _times(trial: Trial) -> tuple[float, float] | tuple[None, None]:
    return (steady_time(trial), float(trial["microseconds"] or math.inf)) if trial["outcome"] == "ok" else (None, None)


def steady_time(trial: Trial) -> float:
    """Estimates a trial's time on an undisturbed device, for choosing the finalists.

    Interference only ever adds time, so this is its fastest sample, divided by any slowdown of the reference kernel.
    """
    return min(trial["samples"] or [trial["microseconds"] or math.inf]) / slowdown_of(trial)


@cache
def _file() -> sqlite3.Connection:
    connection = sqlite3.connect("", isolation_level=None, check_same_thread=False)
    connection.execute("PRAGMA journal_mode=OFF")
    connection.execute("PRAGMA cache_size=-16384")  # in KiB; enough for the keys of the tasks under way
    connection.execute("CREATE TABLE trials (owner, key, steady, measured, trial, UNIQUE (owner, key))")
    connection.execute("BEGIN")  # never committed, since nothing else reads the file and a commit takes time
    return connection
