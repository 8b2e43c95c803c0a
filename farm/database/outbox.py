"""Keeps track of the records and runs that MLflow does not have yet.

A record enters the outbox in the transaction that stores it, and leaves only after MLflow has it. So it is never lost,
but it may be sent twice.
"""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from sqlalchemy import Connection, delete, func, or_, select, update

from farm.canonical import Json
from farm.database.queries import KEYS_PER_QUERY, batched
from farm.database.rows import TaskRow, task_key
from farm.database.schema import outbox, records, runs, tasks
from farm.database.store import Store
from farm.records.types import TaskId

_BATCH_BYTES = 8 << 20


@dataclass(frozen=True)
class Run:
    """Describes one campaign, merge, revocation or training, as MLflow is to show it.

    The defaults describe the run that collects records which were added without one.
    """

    id: str
    kind: str = "merge"
    name: str = "added records"
    status: str = "finished"
    started: float | None = None
    ended: float | None = None
    details: Json = field(default_factory=dict)
    summary: Json = field(default_factory=dict)
    link: str | None = None  # to its page, once it has reached an MLflow


@dataclass(frozen=True)
class OutboxBatch:
    """Holds some of a run's unsent records, which are sent and then removed from the outbox together."""

    serials: list[int]  # of the outbox's rows
    records: dict[TaskId | None, list[str]]  # as JSON, by task; under None are those that have no task


class Outbox:
    """Reads and clears a store's outbox. It hardly waits for a busy database, since publishing is tried again later."""

    def __init__(self, store: Store) -> None:
        self._database = store.database

    def pending_runs(self) -> list[Run]:
        """Returns the runs that have records or a status that MLflow lacks, oldest first."""

        def work(connection: Connection) -> list[Run]:
            waiting = set(connection.scalars(select(outbox.c.run).distinct()))
            stale = or_(runs.c.published.is_distinct_from(runs.c.status), runs.c.id.in_(waiting))
            known = {row.id: _run(row) for row in connection.execute(select(runs).where(stale))}
            return [known.get(run) or Run(run) for run in sorted(waiting | set(known))]

        return self._database.read(work, timeout=0)

    def batches(self, run: Run) -> Iterator[OutboxBatch]:
        """Yields the run's unsent records in batches. The same batch comes again until `mark_delivered` is called.

        Records that arrive meanwhile are left out, so that the loop ends even if the run keeps adding more.
        """
        waiting = outbox.c.run == run.id
        newest = select(func.coalesce(func.max(outbox.c.serial), 0)).where(waiting)
        last = self._database.read(lambda connection: connection.scalar(newest), timeout=0)
        query = select(outbox.c.serial, outbox.c.records).where(waiting, outbox.c.serial <= last)

        def work(connection: Connection) -> OutboxBatch | None:
            serials, by_task, size = [], defaultdict(list), 0
            for serial, listed in connection.execute(query.order_by(outbox.c.serial).limit(500)).all():
                serials.append(serial)
                listing = select(records.c.task, records.c.body).where(records.c.serial.in_(json.loads(listed)))
                for task, body in connection.execute(listing.order_by(records.c.serial)).all():
                    by_task[task].append(body)
                    size += len(body)
                if size >= _BATCH_BYTES:
                    break
            ids = _task_ids(connection, by_task)
            return OutboxBatch(serials, {ids.get(task): found for task, found in by_task.items()}) if serials else None

        while batch := self._database.read(work, timeout=0):
            yield batch

    def mark_delivered(self, run: Run, batch: OutboxBatch) -> None:
        """Removes the batch from the outbox. The run then stays pending until `mark_published` is called."""

        def work(connection: Connection) -> None:
            connection.execute(delete(outbox).where(outbox.c.serial.in_(batch.serials)))
            connection.execute(update(runs).where(runs.c.id == run.id).values(published=None))

        self._database.write(work, timeout=5)

    def mark_published(self, run: Run) -> None:
        """Notes that MLflow shows the run with the status that it had when it was read."""
        self._update(run.id, published=run.status)

    def set_link(self, run: Run, link: str) -> None:
        self._update(run.id, link=link)

    def link(self, run: str) -> str | None:
        query = select(runs.c.link).where(runs.c.id == run)
        return self._database.read(lambda connection: connection.scalar(query), timeout=0)

    def trials(self, task: TaskId) -> Sequence[Any]:
        """Returns a task's trials in the order stored, as rows of `time`, `status` and `microseconds`."""
        query = (
            select(records.c.time, records.c.status, records.c.microseconds)
            .where(records.c.task == task_key(task), records.c.kind == "trial")
            .order_by(records.c.serial)
        )
        return self._database.read(lambda connection: connection.execute(query).all(), timeout=0)

    def _update(self, run: str, **values: str) -> None:
        statement = update(runs).where(runs.c.id == run).values(**values)
        self._database.write(lambda connection: connection.execute(statement), timeout=5)


def _task_ids(connection: Connection, keys: Iterable[str]) -> dict[str, TaskId]:
    queries = (select(tasks).where(tasks.c.task.in_(batch)) for batch in batched(keys, KEYS_PER_QUERY))
    return {row.task: TaskRow(*row).id for query in queries for row in connection.execute(query)}


def _run(row: Any) -> Run:
    details, summary = json.loads(row.details), json.loads(row.summary)
    return Run(row.id, row.kind, row.name, row.status, row.started, row.ended, details, summary, row.link)
