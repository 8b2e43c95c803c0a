"""What MLflow has not been told yet. A parcel leaves the outbox only after MLflow has it, so it may go twice."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from sqlalchemy import Connection, delete, or_, select, update

from farm.canonical import Json
from farm.database.queries import bodies
from farm.database.records import TaskId
from farm.database.rows import task_key
from farm.database.schema import outbox, records, runs
from farm.database.store import Store

_PARCEL_RECORDS, _PARCEL_BYTES = 20_000, 16 << 20


@dataclass(frozen=True)
class Run:
    """The defaults stand for records that came with no run."""

    id: str
    kind: str = "merge"
    name: str = "added records"
    status: str = "finished"
    started: float | None = None
    ended: float | None = None
    details: Json = field(default_factory=dict)
    summary: Json = field(default_factory=dict)


@dataclass(frozen=True)
class Parcel:
    serials: list[int]  # of the outbox's rows
    records: list[Json]


class Outbox:
    def __init__(self, store: Store) -> None:
        self._database = store.database

    def due(self) -> list[Run]:
        """Runs with records or a status that MLflow lacks, oldest first."""

        def work(connection: Connection) -> list[Run]:
            waiting = set(connection.scalars(select(outbox.c.run).distinct()))
            stale = or_(runs.c.published.is_distinct_from(runs.c.status), runs.c.id.in_(waiting))
            known = {row.id: _run(row) for row in connection.execute(select(runs).where(stale))}
            return [known.get(run) or Run(run) for run in sorted(waiting | set(known))]

        return self._database.read(work, patience=0)

    def next_parcel(self, run: Run) -> Parcel | None:
        def work(connection: Connection) -> Parcel | None:
            query = select(outbox.c.serial, outbox.c.records).where(outbox.c.run == run.id).order_by(outbox.c.serial)
            parcel, size = Parcel([], []), 0
            for serial, listed in connection.execute(query.limit(500)).all():
                found = list(bodies(connection, json.loads(listed)))
                parcel.serials.append(serial)
                parcel.records.extend(map(json.loads, found))
                size += sum(map(len, found))
                if len(parcel.records) >= _PARCEL_RECORDS or size >= _PARCEL_BYTES:
                    break
            return parcel if parcel.serials else None

        return self._database.read(work, patience=0)

    def delivered(self, run: Run, parcel: Parcel) -> None:
        def work(connection: Connection) -> None:
            connection.execute(delete(outbox).where(outbox.c.serial.in_(parcel.serials)))
            connection.execute(update(runs).where(runs.c.id == run.id).values(published=None))

        self._database.write(work, patience=5)

    def published(self, run: Run) -> None:
        self._update(run.id, published=run.status)

    def set_link(self, run: Run, link: str) -> None:
        self._update(run.id, link=link)

    def link(self, run: str) -> str | None:
        query = select(runs.c.link).where(runs.c.id == run)
        return self._database.read(lambda connection: connection.scalar(query), patience=0)

    def timeline(self, task: TaskId) -> Sequence[Any]:
        """A task's trials as they arrived, each with `time`, `status`, `microseconds` and `candidate`."""
        query = (
            select(records.c.time, records.c.status, records.c.microseconds, records.c.candidate)
            .where(records.c.task == task_key(task), records.c.kind == "trial")
            .order_by(records.c.serial)
        )
        return self._database.read(lambda connection: connection.execute(query).all(), patience=0)

    def _update(self, run: str, **values: str) -> None:
        statement = update(runs).where(runs.c.id == run).values(**values)
        self._database.write(lambda connection: connection.execute(statement), patience=5)


def _run(row: Any) -> Run:
    details, summary = json.loads(row.details), json.loads(row.summary)
    return Run(row.id, row.kind, row.name, row.status, row.started, row.ended, details, summary)
