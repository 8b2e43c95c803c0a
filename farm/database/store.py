"""The shared database, as the rest of farm sees it."""

import json
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from operator import itemgetter
from typing import TYPE_CHECKING, Any, Literal

from pydantic_core import to_json
from sqlalchemy import Connection, func, select, text, tuple_, update

from farm.canonical import Json, canonical
from farm.database import queries, schema, task_results, warm_start
from farm.database.connection import Database
from farm.database.rows import RecordRow, WorkloadRow, record_row, short_key, task_key, workload_row
from farm.database.task_results import Selection, TaskResult
from farm.database.urls import parse_url
from farm.passwords import redact
from farm.records.history import History
from farm.records.types import Candidate, TaskId, Trial, Workload, stamp

if TYPE_CHECKING:
    from farm.database.shape_index import Families

RunKind = Literal["campaign", "merge", "revocation", "heuristic"]
RunStatus = Literal["finished", "failed", "killed"]

NO_RUN = ""
_PAGE = 2000
_EVERYTHING = Selection()

# Written out, since binding each value through SQLAlchemy takes longer than storing it.
_INSERT = "INSERT INTO records (id, task, kind, status, microseconds, candidate, node, time, run, body)"
_SQLITE_INSERT = f"{_INSERT} VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?) ON CONFLICT DO NOTHING"
_POSTGRES_INSERT = text(
    f"{_INSERT} SELECT r->>0, r->>1, r->>2, r->>3, (r->>4)::float8, r->>5, r->>6, (r->>7)::float8, r->>8, r->>9 "
    "FROM jsonb_array_elements(CAST(:rows AS jsonb)) AS r ON CONFLICT DO NOTHING RETURNING serial"
)


def open_store(url: str | None = None, create: bool = False, cache_megabytes: int = 128) -> "Store":
    """Raises InputError, having changed nothing, if `url` is not a farm database and may not become one."""
    database = Database(parse_url(url), cache_megabytes)
    database.prepare(create)
    return Store(database)


class Store:
    """Each method is one transaction, and may be called from any thread.

    While the database is locked or down a method waits for a minute, and then raises UnavailableError.
    """

    def __init__(self, database: Database) -> None:
        self.database = database
        self.name = database.name  # without the password

    def add(
        self, records: Iterable[Mapping[str, Any]], workloads: Iterable[Workload] = (), run: str | None = None
    ) -> int:
        """Union by id. Returns how many records were new; those also wait in the outbox for MLflow."""
        return self.add_rows(list(map(record_row, records)), list(map(workload_row, workloads)), run)

    def add_rows(
        self,
        records: Sequence[RecordRow],
        workloads: Sequence[WorkloadRow],
        run: str | None,
        *,
        publish: bool = True,
        patience: float | None = None,
    ) -> int:
        def work(connection: Connection) -> int:
            self._insert_workloads(connection, workloads)
            serials = self._insert_records(connection, records, run)
            if serials and publish:
                parcels = queries.batched(sorted(serials), _PAGE)
                rows = [{"run": run or NO_RUN, "records": canonical(parcel)} for parcel in parcels]
                connection.execute(schema.outbox.insert(), rows)
            return len(serials)

        return self.database.write(work, patience)

    def history(self, task: TaskId) -> History:
        return self.database.read(lambda connection: queries.Revoked(connection).history(connection, task_key(task)))

    def has_changed(self, task: TaskId, history: History) -> bool:
        """Whether the task has records, or there are revocations, other than those that `history` was given."""
        count, columns = select(func.count()).select_from(schema.records), schema.records.c
        counts = (
            count.where(columns.task == task_key(task)),
            count.where(columns.task == "", columns.kind == "revocation"),
        )
        return self.database.read(lambda connection: tuple(map(connection.scalar, counts))) != history.extent

    def seeds(self, task: TaskId, limit: int) -> list[Candidate]:
        """This workload's winners under other toolchains, then its best imports, then other classes' winners."""
        return self.database.read(lambda connection: warm_start.seeds(connection, task, limit))

    def related(self, family: str, exclude: TaskId, limit: int, shape: Json | None = None) -> list[Trial]:
        """Checked trials of the family's tasks on the same kind of device that are nearest to `exclude`.

        Give its `shape` unless the database knows its workload.
        """

        def work(connection: Connection) -> list[Trial]:
            stored = queries.workloads_by_key(connection, [] if shape else [exclude.workload]).get(exclude.workload)
            sizes = stored["shape"] if stored else shape or {}
            nearest = self._families.nearest(connection, family, exclude, sizes, warm_start.most_related_tasks(limit))
            return warm_start.related(connection, nearest, limit)

        return self.database.read(work)

    def winners(self, selection: Selection = _EVERYTHING) -> list[TaskResult]:
        """Provisional ones too. Their order follows from the records alone."""
        return sorted(
            self.database.read(lambda connection: task_results.selected(connection, selection)), key=_reading_order
        )

    def tasks(self, selection: Selection = _EVERYTHING) -> list[TaskId]:
        """All that have a record, good or bad."""
        rows = self.database.read(lambda connection: task_results.selected_tasks(connection, selection))
        return sorted(row.id for row in rows)

    def workloads(self, keys: Iterable[str]) -> dict[str, Workload]:
        wanted = list(keys)
        return self.database.read(lambda connection: queries.workloads_by_key(connection, wanted))

    def records_of_kind(self, kind: str) -> list[Json]:
        """Revocations, or any other kind that is neither trial nor final."""
        return self.database.read(lambda connection: queries.records_of_kind(connection, kind))

    def records(self) -> Iterator[Json]:
        """All of them, revoked ones too, a page at a time."""
        return (json.loads(body) for _, body in self.scan(schema.records))

    def scan(self, table: Any, *columns: str) -> Iterator[tuple[Any, ...]]:
        """The primary key, the JSON and any further `columns` of each row of `records` or `workloads`."""
        (key,) = table.primary_key
        query = first_page = select(key, table.c.body, *(table.c[name] for name in columns)).order_by(key).limit(_PAGE)
        while page := self._rows(query):
            yield from page
            query = first_page.where(key > page[-1][0])

    def stored_bodies(self, ids: Sequence[str]) -> dict[str, str]:
        query = select(schema.records.c.id, schema.records.c.body)
        batches = queries.batched(ids, 5000)
        return {key: body for batch in batches for key, body in self._rows(query.where(schema.records.c.id.in_(batch)))}

    def start_run(self, name: str, details: Json, kind: RunKind = "campaign", run: str | None = None) -> str:
        """`details` become the MLflow run's params."""
        run = run or stamp()["id"]
        row = {"id": run, "kind": kind, "name": redact(name), "status": "running", "started": time.time()}
        insert = self.database.insert(schema.runs).values(**row, details=_public(details), summary="{}")
        self.database.write(lambda connection: connection.execute(insert.on_conflict_do_nothing()))
        return run

    def end_run(self, run: str, status: RunStatus, summary: Json, patience: float | None = None) -> None:
        """The numbers in `summary` become the MLflow run's metrics. The first ending stands."""
        ending = (
            update(schema.runs)
            .where(schema.runs.c.id == run, schema.runs.c.status == "running")
            .values(status=status, ended=time.time(), summary=_public(summary))
        )
        self.database.write(lambda connection: connection.execute(ending), patience)

    def close(self) -> None:
        self.database.close()

    @cached_property
    def _families(self) -> "Families":
        from farm.database.shape_index import Families  # brings NumPy, which only a campaign needs

        return Families()

    def _rows(self, query: Any) -> Sequence[Any]:
        return self.database.read(lambda connection: connection.execute(query).all())

    # Rows go in by order of their keys, so that two writers never wait for each other in a circle.

    def _insert_workloads(self, connection: Connection, workloads: Sequence[WorkloadRow]) -> None:
        """Of two bodies with one key the longer stays, as it may hold newer fields; of equal lengths, the greater."""
        if not workloads:
            return
        best = {row.key: row for row in sorted(workloads, key=lambda row: (row.key, len(row.body), row.body))}
        insert = self.database.insert(schema.workloads)
        new, old = insert.excluded.body, schema.workloads.c.body
        upsert = insert.on_conflict_do_update(
            index_elements=["key"],
            set_={"body": new, "family": insert.excluded.family},
            where=tuple_(func.length(new), new) > tuple_(func.length(old), old),
        )
        connection.execute(upsert, [row._asdict() for row in best.values()])

    def _insert_records(self, connection: Connection, records: Sequence[RecordRow], run: str | None) -> list[int]:
        if not records:
            return []
        if labelled := sorted({(row.task, row.label) for row in records if row.task}):
            tasks = [task._asdict() for task, _ in labelled]
            labels = [{"task": task.task, "campaign": campaign, "name": name} for task, (campaign, name) in labelled]
            connection.execute(self.database.insert(schema.tasks).on_conflict_do_nothing(), tasks)
            connection.execute(self.database.insert(schema.labels).on_conflict_do_nothing(), labels)
        rows = [
            (identity, task.task if task else "", kind, status, timed, key and short_key(key), node, at, run, body)
            for identity, kind, at, body, task, _, node, status, timed, key in records
        ]
        rows.sort(key=itemgetter(0))
        if not self.database.file:
            pages = (to_json(page).decode() for page in queries.batched(rows, _PAGE))
            return [serial for page in pages for serial in connection.scalars(_POSTGRES_INSERT, {"rows": page})]
        # SQLite has one writer at a time, and no RETURNING before 3.35, which RHEL 9 lacks.
        last = connection.scalar(select(func.max(schema.records.c.serial))) or 0
        added = connection.exec_driver_sql(_SQLITE_INSERT, rows).rowcount
        return list(range(last + 1, last + 1 + added))


def _public(value: Json) -> str:
    """As JSON, with no password in any string."""

    def cleaned(item: Any) -> Any:
        if isinstance(item, dict):
            return {key: cleaned(inner) for key, inner in item.items()}
        if isinstance(item, list):
            return list(map(cleaned, item))
        return redact(item) if isinstance(item, str) else item

    return json.dumps(cleaned(json.loads(json.dumps(value, default=str))))


def _reading_order(standing: TaskResult) -> tuple[Any, ...]:
    record = standing.record
    sizes = [value for value in record["shape"].values() if isinstance(value, int | float)]
    return record["hardware"], record["name"], sizes, record["workload"], sorted(record["toolchain"].items())
