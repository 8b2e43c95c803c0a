"""Holds the queries that several modules share. Each runs inside its caller's transaction."""

import json
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any, TypeVar

from sqlalchemy import ColumnElement, Connection, and_, bindparam, not_, select, true

from farm.database.schema import records, workloads
from farm.records.history import History
from farm.records.types import Revocation, Workload

T = TypeVar("T")

KEYS_PER_QUERY = 5000  # in one IN clause, since databases limit the parameters of a statement

# These run several times for each task, and building a statement takes longer than running it.
_OF_KIND = (
    select(records.c.body).where(records.c.task == "", records.c.kind == bindparam("kind")).order_by(records.c.id)
)
_OF_TASK = select(records.c.body).where(records.c.task == bindparam("task"))


def batched(items: Iterable[T], size: int) -> Iterator[list[T]]:
    """Yields the items in lists of `size`. The last list may be shorter."""
    iterator = iter(items)
    while batch := list(islice(iterator, size)):
        yield batch


def bodies(connection: Connection, serials: Iterable[int]) -> Iterator[str]:
    """Yields the JSON of the records with these serials, in the order that they were stored."""
    for batch in batched(sorted(serials), KEYS_PER_QUERY):
        listed = ",".join(f"{serial:d}" for serial in batch)  # SQLAlchemy takes longer to bind one than to read its row
        query = f"SELECT body FROM records WHERE serial IN ({listed}) ORDER BY serial"
        yield from connection.exec_driver_sql(query).scalars().all()


def each_workload(connection: Connection, keys: Iterable[str]) -> Iterator[Workload]:
    """Yields the workloads with these keys. It reads a few at a time, since a definition may hold a whole function."""
    for batch in batched(set(keys), 500):
        yield from map(json.loads, connection.scalars(select(workloads.c.body).where(workloads.c.key.in_(batch))).all())


def workloads_by_key(connection: Connection, keys: Iterable[str]) -> dict[str, Workload]:
    return {workload["key"]: workload for workload in each_workload(connection, keys)}


def records_of_kind(connection: Connection, kind: str) -> list[Any]:
    """Returns the records of a kind that belongs to no task, such as revocations, ordered by id."""
    return [json.loads(body) for body in connection.scalars(_OF_KIND, {"kind": kind})]


class Revocations:
    """Reads the database's revocations once, and applies them in SQL or through a `History`."""

    def __init__(self, connection: Connection) -> None:
        self.all: list[Revocation] = records_of_kind(connection, "revocation")
        named = {identity for revocation in self.all for identity in revocation.get("records", ())}
        self._serials = [
            serial
            for batch in batched(named, KEYS_PER_QUERY)
            for serial in connection.scalars(select(records.c.serial).where(records.c.id.in_(batch)))
        ]

    @property
    def unrevoked(self) -> ColumnElement[bool]:
        """Returns the SQL condition for the unrevoked rows of `records`. It must agree with `is_revoked`."""
        terms = [
            not_(
                and_(
                    records.c.node == span["node"],
                    records.c.time.between(span.get("since", 0), span.get("until", 1e11)),
                )
            )
            for span in self.all
            if "node" in span
        ]
        if self._serials:
            terms.append(records.c.serial.not_in(bindparam(None, self._serials, expanding=True, literal_execute=True)))
        return and_(true(), *terms)

    def history(self, connection: Connection, task: str) -> History:
        """Reads the whole history of the task with this key."""
        found = connection.scalars(_OF_TASK, {"task": task})
        return History(map(json.loads, found), self.all)

    def finals_and_wrong_trials(self, connection: Connection, task: str) -> History:
        """Reads as much of a task's history as decides its winner."""
        deciding = (records.c.kind == "final") | (records.c.status == "wrong")
        found = connection.scalars(select(records.c.body).where(records.c.task == task, deciding))
        return History(map(json.loads, found), self.all)
