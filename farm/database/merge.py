"""Union by id, from any stream of records, in batches that leave room for other writers."""

import json
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from farm.database import schema
from farm.database.json_text import parse
from farm.database.rows import RecordRow, WorkloadRow, stored_record_row, workload_row
from farm.database.store import Store
from farm.errors import FarmError, InputError

_BATCH_RECORDS, _BATCH_BYTES = 10_000, 32 << 20


class Problem(NamedTuple):
    place: str
    cause: str

    def __str__(self) -> str:
        return f"{self.place}: {self.cause}"


MergeItem = RecordRow | WorkloadRow | Problem


@dataclass
class Merged:
    added: int = 0
    known: int = 0
    skipped: int = 0


def checked(to_row: Callable[[Any], MergeItem], value: Any, place: str) -> MergeItem:
    try:
        return to_row(value)
    except InputError as error:
        return Problem(place, str(error))


def read_store(store: Store) -> Iterator[MergeItem]:
    """Workloads come first, so that an interrupted merge leaves no record without one, and last, for a live source."""
    yield from _read_workloads(store)
    for serial, *stored in store.scan(schema.records, "candidate"):
        yield checked(lambda columns: stored_record_row(*columns), stored, f"{store.name}: row {serial} of records")
    yield from (item for item in _read_workloads(store) if not isinstance(item, Problem))


def merge(
    store: Store,
    items: Iterable[MergeItem],
    report: Callable[[Problem], None],
    run: str | None = None,
    publish: bool = True,
) -> Merged:
    merged = Merged()
    for batch in _batches(items):
        records = [item for item in batch if isinstance(item, RecordRow)]
        workloads = [item for item in batch if isinstance(item, WorkloadRow)]
        added = store.add_rows(records, workloads, run, publish=publish)
        conflicts = _conflicts(store, records) if added < len(records) else []
        merged.added += added
        merged.known += len(records) - added - len(conflicts)
        for problem in [item for item in batch if isinstance(item, Problem)] + conflicts:
            merged.skipped += 1
            report(problem)
    return merged


def _read_workloads(store: Store) -> Iterator[MergeItem]:
    for key, body in store.scan(schema.workloads):
        yield checked(_workload, body, f"{store.name}: row {key} of workloads")


def _workload(body: str) -> WorkloadRow:
    return workload_row(parse(body.encode())[0])


def _batches(items: Iterable[MergeItem]) -> Iterator[list[MergeItem]]:
    batch: list[MergeItem] = []
    size = 0
    try:
        for item in items:
            batch.append(item)
            size += 0 if isinstance(item, Problem) else len(item.body)
            if len(batch) >= _BATCH_RECORDS or size >= _BATCH_BYTES:
                yield batch
                batch, size = [], 0
    except FarmError:
        yield batch  # what a failing source did give is kept
        raise
    if batch:
        yield batch


def _conflicts(store: Store, records: list[RecordRow]) -> list[Problem]:
    stored = store.stored_bodies([row.id for row in records])
    cause = "differs from the stored record with that id, which stays"
    unlike = (row for row in records if stored[row.id] != row.body)
    return [Problem(f"record {row.id}", cause) for row in unlike if json.loads(stored[row.id]) != json.loads(row.body)]
