"""Merges a stream of records into a store as a union by id. It commits in batches, so other writers get their turn."""

import json
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from farm.database import schema
from farm.database.json_text import parse
from farm.database.known import PAGE_ROWS, KnownRecords
from farm.database.queries import batched
from farm.database.rows import RecordRow, WorkloadRow, stored_record_row, workload_row
from farm.database.store import Store
from farm.errors import FarmError, InputError

_BATCH_RECORDS, _BATCH_BYTES = 10_000, 32 << 20


class MergeProblem(NamedTuple):
    """Says where in a source something was skipped, and why."""

    place: str
    cause: str

    def __str__(self) -> str:
        return f"{self.place}: {self.cause}"


MergeItem = RecordRow | WorkloadRow | MergeProblem


@dataclass
class Merged:
    """Counts what a merge did with the records of its source."""

    added: int = 0
    known: int = 0  # stored already, with the same content
    skipped: int = 0  # one for each `MergeProblem`


def row_or_problem(to_row: Callable[[Any], MergeItem], value: Any, place: str) -> MergeItem:
    """Returns `to_row(value)`, or a `MergeProblem` at `place` if the value is invalid."""
    try:
        return to_row(value)
    except InputError as error:
        return MergeProblem(place, str(error))


def read_store(store: Store, known: KnownRecords | None = None) -> Iterator[MergeItem]:
    """Yields the workloads and records of another farm database, except those that are `known`.

    Workloads come first, so that an interrupted merge leaves no record without its workload. They come again at the
    end, since the source may have gained some meanwhile.
    """
    known = known or KnownRecords()
    yield from _read_workloads(store, known)
    for serial, body, candidate in known.unknown_rows(store):
        place = f"{store.name}: row {serial} of records"
        yield row_or_problem(lambda columns: stored_record_row(*columns), (body, candidate), place)
    yield from (item for item in _read_workloads(store, known) if not isinstance(item, MergeProblem))


def merge(
    store: Store,
    items: Iterable[MergeItem],
    report: Callable[[MergeProblem], None],
    run: str | None = None,
    publish: bool = True,
) -> Merged:
    """Adds the items to the store, and calls `report` for each one that is skipped.

    With `publish`, the new records also enter the outbox for MLflow, under `run`.
    """
    merged = Merged()
    for batch in _batches(items):
        records = [item for item in batch if isinstance(item, RecordRow)]
        workloads = [item for item in batch if isinstance(item, WorkloadRow)]
        added = store.add_rows(records, workloads, run, publish=publish)
        conflicts = _conflicts(store, records) if added < len(records) else []
        merged.added += added
        merged.known += len(records) - added - len(conflicts)
        for problem in [item for item in batch if isinstance(item, MergeProblem)] + conflicts:
            merged.skipped += 1
            report(problem)
    return merged


def _read_workloads(store: Store, known: KnownRecords) -> Iterator[MergeItem]:
    for page in batched(store.scan(schema.workloads), PAGE_ROWS):
        keys, bodies = zip(*page, strict=True)
        for at in known.unknown_workloads(keys, bodies):
            yield row_or_problem(_stored_workload_row, bodies[at], f"{store.name}: row {keys[at]} of workloads")


def _stored_workload_row(body: str) -> WorkloadRow:
    return workload_row(parse(body.encode())[0])


def _batches(items: Iterable[MergeItem]) -> Iterator[list[MergeItem]]:
    batch: list[MergeItem] = []
    size = 0
    try:
        for item in items:
            batch.append(item)
            size += 0 if isinstance(item, MergeProblem) else len(item.body)
            if len(batch) >= _BATCH_RECORDS or size >= _BATCH_BYTES:
                yield batch
                batch, size = [], 0
    except FarmError:
        yield batch  # keeps what the source gave before it failed
        raise
    if batch:
        yield batch


def _conflicts(store: Store, records: list[RecordRow]) -> list[MergeProblem]:
    """Returns a problem for each record whose id is stored with different content."""
    stored = store.stored_bodies([row.id for row in records])
    cause = "differs from the stored record with that id, which stays"
    return [MergeProblem(f"record {row.id}", cause) for row in records if not _same_json(stored[row.id], row.body)]


def _same_json(first: str, second: str) -> bool:
    return first == second or json.loads(first) == json.loads(second)
