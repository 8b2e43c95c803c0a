"""The reads that several modules share. Each runs inside its caller's transaction."""

import json
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any, TypeVar

from sqlalchemy import ColumnElement, Connection, and_, bindparam, not_, select, true

from farm.database.schema import records, workloads
from farm.records.history import History
from farm.records.types import Revocation, Workload

T = TypeVar("T")


def batched(items: Iterable[T], size: int) -> Iterator[list[T]]:
    iterator = iter(items)
    while batch := list(islice(iterator, size)):
        yield batch


def bodies(connection: Connection, serials: Iterable[int]) -> Iterator[str]:
    """Records as JSON, in the order that they were stored."""
    for batch in batched(sorted(serials), 5000):
        query = select(records.c.body).where(records.c.serial.in_(batch)).order_by(records.c.serial)
        yield from connection.scalars(query).all()


def each_workload(connection: Connection, keys: Iterable[str]) -> Iterator[Workload]:
    """A few at a time, since a definition may hold a whole function."""
    for batch in batched(set(keys), 500):
        yield from map(json.loads, connection.scalars(select(workloads.c.body).where(workloads.c.key.in_(batch))).all())


def workloads_by_key(connection: Connection, keys: Iterable[str]) -> dict[str, Workload]:
    return {workload["key"]: workload for workload in each_workload(connection, keys)}


def records_of_kind(connection: Connection, kind: str) -> list[Any]:
    """Those of a kind that belongs to no task, by id."""
    query = select(records.c.body).where(records.c.task == "", records.c.kind == kind).order_by(records.c.id)
    return [json.loads(body) for body in connection.scalars(query)]


class Revoked:
    """The database's revocations, ready to apply in Python and in SQL."""

    def __init__(self, connection: Connection) -> None:
        self.revocations: list[Revocation] = records_of_kind(connection, "revocation")
        named = {identity for revocation in self.revocations for identity in revocation.get("records", ())}
        self._serials = [
            serial
            for batch in batched(named, 5000)
            for serial in connection.scalars(select(records.c.serial).where(records.c.id.in_(batch)))
        ]

    @property
    def spared(self) -> ColumnElement[bool]:
        """Holds for the rows of `records` that `history.is_revoked` lets through."""
        terms = [
            not_(
                and_(
                    records.c.node == span["node"],
                    records.c.time.between(span.get("since", 0), span.get("until", 1e11)),
                )
            )
            for span in self.revocations
            if "node" in span
        ]
        if self._serials:
            terms.append(records.c.serial.not_in(bindparam(None, self._serials, expanding=True, literal_execute=True)))
        return and_(true(), *terms)

    def history(self, connection: Connection, task: str) -> History:
        found = connection.scalars(select(records.c.body).where(records.c.task == task))
        return History(map(json.loads, found), self.revocations)
