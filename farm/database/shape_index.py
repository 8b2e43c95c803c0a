"""Finds the tasks of a family whose shapes are nearest to a given one.

The shapes are kept in memory. Otherwise a sweep over many shapes would read all of them again for each of its tasks.
"""

import json
import threading
from array import array
from collections import defaultdict
from math import isnan, log, nan
from typing import Any

import numpy as np
from sqlalchemy import Connection, func, select

from farm.canonical import Json, canonical
from farm.database.queries import KEYS_PER_QUERY, batched
from farm.database.rows import short_label, task_key
from farm.database.schema import records, tasks, workloads
from farm.database.warm_start import device_kind
from farm.records.types import TaskId

_TASKS_WITH_WORKLOADS = select(workloads.c.family, tasks.c.task, tasks.c.hardware, workloads.c.body).join_from(
    tasks, workloads, workloads.c.key == tasks.c.workload
)
_NEWEST_SERIAL = select(func.max(records.c.serial))


class ShapeIndex:
    """Indexes tasks by shape. It reads a family when first asked for it, and later only the tasks of newer records.

    It may miss a task whose records a slower writer was still committing. That only costs a search some of its warm
    start.
    """

    def __init__(self) -> None:
        self._families: dict[str, _Family] = {}
        self._last_serial = 0
        self._indexed: set[str] = set()  # the keys of the tasks whose family need not be looked up again
        self._lock = threading.Lock()

    def nearest(self, connection: Connection, family: str, task: TaskId, shape: Json, count: int) -> list[str]:
        """Returns the keys of up to `count` other tasks on the same kind of device, nearest first.

        Among equally near tasks, those of the same hardware class come first.
        """
        name = short_label(family)
        with self._lock:
            self._add_new_tasks(connection)
            if name not in self._families:
                members = _Family()
                for row in connection.execute(_TASKS_WITH_WORKLOADS.where(workloads.c.family == name)):
                    members.add(row)
                self._families[name] = members
            return self._families[name].nearest(task, shape, count)

    def _add_new_tasks(self, connection: Connection) -> None:
        """Adds the tasks of the records that were stored since the last call, if their families are loaded."""
        newest = connection.scalar(_NEWEST_SERIAL) or 0
        if self._families and newest != self._last_serial:
            active = connection.scalars(select(records.c.task).where(records.c.serial > self._last_serial)).all()
            for batch in batched(set(active) - self._indexed, KEYS_PER_QUERY):
                for row in connection.execute(_TASKS_WITH_WORKLOADS.where(tasks.c.task.in_(batch))):
                    self._indexed.add(row.task)
                    if row.family in self._families:
                        self._families[row.family].add(row)
        self._last_serial = newest


class _Column:
    """Holds one value for each task of a family, such as a dimension of its shape."""

    def __init__(self, missing: int = 0) -> None:
        """Starts with None for each of the `missing` tasks that were added before the column existed."""
        self._code_of = {canonical(None): 0}  # numbers the distinct values
        self._codes, self._logs = array("q", [0]) * missing, array("d", [nan]) * missing

    def append(self, value: Any) -> None:
        self._codes.append(self._code_of.setdefault(canonical(value), len(self._code_of)))
        self._logs.append(_log(value))

    def distances(self, value: Any) -> np.ndarray:
        """Returns each task's distance from `value`.

        Between positive numbers it is the absolute logarithm of their ratio. Otherwise it is 0 if equal, and 1 if not.
        """
        unequal = np.array(self._codes) != self._code_of.get(canonical(value), -1)
        if isnan(_log(value)):
            return unequal
        log_ratios = np.abs(np.array(self._logs) - _log(value))
        return np.where(np.isnan(log_ratios), unequal, log_ratios)


class _Family:
    """Holds the shapes and hardware classes of one family's tasks, as columns."""

    def __init__(self) -> None:
        self._keys: list[str] = []
        self._positions: dict[str, int] = {}
        self._kinds, self._classes = _Column(), _Column()
        self._dimensions: defaultdict[str, _Column] = defaultdict(lambda: _Column(len(self._keys)))

    def add(self, row: Any) -> None:
        if row.task in self._positions:
            return
        shape = json.loads(row.body)["shape"]
        for name in {*self._dimensions, *shape}:
            self._dimensions[name].append(shape.get(name))
        self._kinds.append(device_kind(row.hardware))
        self._classes.append(row.hardware)
        self._positions[row.task] = len(self._keys)
        self._keys.append(row.task)

    def nearest(self, task: TaskId, shape: Json, count: int) -> list[str]:
        distances = 1e-9 * self._classes.distances(task.hardware)  # only breaks ties
        for name, value in shape.items():
            distances += self._dimensions[name].distances(value)
        distances[self._kinds.distances(device_kind(task.hardware))] = np.inf
        if (own := self._positions.get(task_key(task))) is not None:
            distances[own] = np.inf
        positions = np.argsort(distances, kind="stable")[:count]
        return [self._keys[position] for position in positions if distances[position] < np.inf]


def _log(value: Any) -> float:
    """Returns the logarithm of a positive number, and NaN for any other value."""
    return log(value) if isinstance(value, int | float) and value > 0 else nan
