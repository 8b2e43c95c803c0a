"""What MLflow has not been told yet. A parcel leaves the outbox only after MLflow has it, so it may go twice."""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from sqlalchemy import Connection, delete, func, or_, select, update

from farm.canonical import Json
from farm.database.queries import batched
from farm.database.rows import TaskRow, task_key
from farm.database.schema import outbox, records, runs, tasks
from farm.database.store import Store
from farm.records.types import TaskId

_PARCEL_BYTES = 8 << 20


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
    link: str | None = None  # set once an MLflow has it


@dataclass(frozen=True)
class Parcel:
    serials: list[int]  # of the outbox's rows
    records: dict[TaskId | None, list[str]]  # as JSON, by their task if they have one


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

    def parcels(self, run: Run) -> Iterator[Parcel]:
        """What waits now, so that a busy run cannot keep its reader for ever. Each repeats until it is `delivered`."""
        waiting = outbox.c.run == run.id
        newest = select(func.coalesce(func.max(outbox.c.serial), 0)).where(waiting)
        last = self._database.read(lambda connection: connection.scalar(newest), patience=0)
        query = select(outbox.c.serial, outbox.c.records).where(waiting, outbox.c.serial <= last)

        def work(connection: Connection) -> Parcel | None:
            serials, by_task, size = [], defaultdict(list), 0
            for serial, listed in connection.execute(query.order_by(outbox.c.serial).limit(500)).all():
                serials.append(serial)
                listing = select(records.c.task, records.c.body).where(records.c.serial.in_(json.loads(listed)))
                for task, body in connection.execute(listing.order_by(records.c.serial)).all():
                    by_task[task].append(body)
                    size += len(body)
                if size >= _PARCEL_BYTES:
                    break
            ids = _task_ids(connection, by_task)
            return Parcel(serials, {ids.get(task): found for task, found in by_task.items()}) if serials else None

        while parcel := self._database.read(work, patience=0):
            yield parcel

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


def _task_ids(connection: Connection, keys: Iterable[str]) -> dict[str, TaskId]:
    queries = (select(tasks).where(tasks.c.task.in_(batch)) for batch in batched(keys, 5000))
    return {row.task: TaskRow(*row).id for query in queries for row in connection.execute(query)}


def _run(row: Any) -> Run:
    details, summary = json.loads(row.details), json.loads(row.summary)
    return Run(row.id, row.kind, row.name, row.status, row.started, row.ended, details, summary, row.link)
