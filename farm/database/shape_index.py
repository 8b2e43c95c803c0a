"""The tasks of a family by their shapes, kept in memory so that a sweep does not read every shape for each shape."""

import json
import threading
from array import array
from collections import defaultdict
from math import isnan, log, nan
from typing import Any

import numpy as np
from sqlalchemy import Connection, func, select

from farm.canonical import Json, canonical
from farm.database.queries import batched
from farm.database.rows import short_label, task_key
from farm.database.schema import records, tasks, workloads
from farm.database.warm_start import device_kind
from farm.records.types import TaskId

_MEMBERS = select(workloads.c.family, tasks.c.task, tasks.c.hardware, workloads.c.body).join_from(
    tasks, workloads, workloads.c.key == tasks.c.workload
)


class Families:
    """Reads a family when it is first asked for, and from then on only the tasks of newer records.

    It may miss a task whose records a slower writer was still committing, which costs a search no more than a hint.
    """

    def __init__(self) -> None:
        self._families: dict[str, _Family] = {}
        self._serial = 0
        self._lock = threading.Lock()

    def nearest(self, connection: Connection, family: str, task: TaskId, shape: Json, count: int) -> list[str]:
        """Keys of other tasks on the same kind of device. Of equally near ones, those of the same class come first."""
        name = short_label(family)
        with self._lock:
            self._catch_up(connection)
            if name not in self._families:
                members = _Family()
                for row in connection.execute(_MEMBERS.where(workloads.c.family == name)):
                    members.add(row)
                self._families[name] = members
            return self._families[name].nearest(task, shape, count)

    def _catch_up(self, connection: Connection) -> None:
        newest = connection.scalar(select(func.max(records.c.serial))) or 0
        if self._families:
            active = set(connection.scalars(select(records.c.task).where(records.c.serial > self._serial)))
            for batch in batched(active, 5000):
                for row in connection.execute(_MEMBERS.where(tasks.c.task.in_(batch))):
                    if row.family in self._families:
                        self._families[row.family].add(row)
        self._serial = newest


class _Column:
    """One value for each task. Two positive numbers are their ratio's logarithm apart, other unequal values 1."""

    def __init__(self, missing: int = 0) -> None:
        self._known = {canonical(None): 0}
        self._codes, self._logs = array("q", [0]) * missing, array("d", [nan]) * missing

    def append(self, value: Any) -> None:
        self._codes.append(self._known.setdefault(canonical(value), len(self._known)))
        self._logs.append(_log(value))

    def distances(self, value: Any) -> np.ndarray:
        unequal = np.array(self._codes) != self._known.get(canonical(value), -1)
        if isnan(_log(value)):
            return unequal
        apart = np.abs(np.array(self._logs) - _log(value))
        return np.where(np.isnan(apart), unequal, apart)


class _Family:
    def __init__(self) -> None:
        self._keys: list[str] = []
        self._places: dict[str, int] = {}
        self._kinds, self._classes = _Column(), _Column()
        self._sizes: defaultdict[str, _Column] = defaultdict(lambda: _Column(len(self._keys)))

    def add(self, row: Any) -> None:
        if row.task in self._places:
            return
        shape = json.loads(row.body)["shape"]
        for name in {*self._sizes, *shape}:
            self._sizes[name].append(shape.get(name))
        self._kinds.append(device_kind(row.hardware))
        self._classes.append(row.hardware)
        self._places[row.task] = len(self._keys)
        self._keys.append(row.task)

    def nearest(self, task: TaskId, shape: Json, count: int) -> list[str]:
        distances = 1e-9 * self._classes.distances(task.hardware)  # only breaks ties
        for name, value in shape.items():
            distances += self._sizes[name].distances(value)
        distances[self._kinds.distances(device_kind(task.hardware))] = np.inf
        if (own := self._places.get(task_key(task))) is not None:
            distances[own] = np.inf
        places = np.argsort(distances, kind="stable")[:count]
        return [self._keys[place] for place in places if distances[place] < np.inf]


def _log(value: Any) -> float:
    return log(value) if isinstance(value, int | float) and value > 0 else nan
