"""Recognises the records that a database already holds by their text, so that a merge need not parse them again."""

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from sqlalchemy import Column, Connection, any_, func, select

from farm.database import schema
from farm.database.queries import batched
from farm.database.store import Store

PAGE_ROWS = 2000  # to ask about at once

_ROWS_THAT_OTHER_LACKS = (
    "SELECT ours.serial, ours.body, ours.candidate FROM main.records AS ours "
    "LEFT JOIN other.records AS theirs ON theirs.id = ours.id "
    "WHERE ours.serial > ? AND theirs.body IS NOT ours.body ORDER BY ours.serial LIMIT ?"
)


class KnownRecords:
    """Tells a source's reader which records and workloads to leave out, and counts those records.

    It knows none until `store` is set. Only an identical text counts, so a record that differs in any way from the
    stored one is still validated and compared.
    """

    def __init__(self) -> None:
        self.store: Store | None = None
        self.count = 0

    def unknown_rows(self, source: Store) -> Iterator[Sequence[Any]]:
        """Yields the serial, the text and the `candidate` column of each of the source's records that is not stored."""
        if self.store and self.store.database.file and source.database.file:
            yield from self._unknown_rows_by_join(source, self.store.database.file)
            return
        for page in batched(source.scan(schema.records, "candidate", "id"), PAGE_ROWS):
            _, bodies, _, ids = zip(*page, strict=True)
            yield from (page[at][:3] for at in self.unknown_records(ids, bodies))

    def unknown_records(self, ids: Sequence[str], texts: Sequence[str]) -> list[int]:
        """Returns the positions of the texts that are not stored. An id may be a guess."""
        unknown = self._unknown(schema.records.c.id, ids, texts)
        self.count += len(texts) - len(unknown)
        return unknown

    def unknown_workloads(self, keys: Sequence[str], texts: Sequence[str]) -> list[int]:
        return self._unknown(schema.workloads.c.key, keys, texts)

    def _unknown_rows_by_join(self, source: Store, file: Path) -> Iterator[Sequence[Any]]:
        """Has SQLite compare the two files itself, so that no known record passes through Python."""

        def read_page(after: int, connection: Connection) -> tuple[Sequence[Any], int | None]:
            page = connection.exec_driver_sql(_ROWS_THAT_OTHER_LACKS, (after, PAGE_ROWS)).all()
            is_last = len(page) < PAGE_ROWS
            return page, connection.exec_driver_sql("SELECT count(*) FROM main.records").scalar() if is_last else None

        after, unknown, total = 0, 0, None
        while total is None:
            page, total = source.database.read_with(file, partial(read_page, after))
            yield from page
            after, unknown = page[-1][0] if page else after, unknown + len(page)
        self.count += total - unknown

    def _unknown(self, column: Column[str], keys: Sequence[str], texts: Sequence[str]) -> list[int]:
        if self.store is None or not keys:
            return list(range(len(keys)))
        is_sqlite = self.store.database.file is not None

        def work(connection: Connection) -> list[str]:
            if is_sqlite:  # SQLAlchemy would take longer over each key and row than SQLite does
                sql = f"SELECT body FROM {column.table.name} WHERE {column.name} IN ({','.join('?' * len(keys))})"
                with connection.exec_driver_sql(sql, tuple(keys)) as result:
                    return [body for (body,) in result.cursor.fetchall()]
            # One text for all the keys, since the driver would convert each element of an array by itself.
            joined = "\n".join(key for key in keys if "\0" not in key)
            query = select(column.table.c.body).where(column == any_(func.string_to_array(joined, "\n")))
            return list(connection.scalars(query).all())

        found = self.store.database.read(work)
        if sorted(found) == sorted(texts):  # the usual case, which is quicker than hashing long texts
            return []
        stored = set(found)
        return [position for position, text in enumerate(texts) if not stored or text not in stored]
