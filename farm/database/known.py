"""Recognises the records that a database already holds by their text, so that a merge need not parse them again."""

from collections.abc import Sequence

from sqlalchemy import Column, Connection, Text, any_, bindparam, select
from sqlalchemy.dialects.postgresql import ARRAY

from farm.database import schema
from farm.database.store import Store

PAGE_ROWS = 2000  # to ask about at once


class KnownRecords:
    """Tells a source's reader which records and workloads to leave out, and counts those records.

    It knows none until `store` is set. Only an identical text counts, so a record that differs in any way from the
    stored one is still validated and compared.
    """

    def __init__(self) -> None:
        self.store: Store | None = None
        self.count = 0

    def unknown_records(self, ids: Sequence[str], texts: Sequence[str]) -> list[int]:
        """Returns the positions of the texts that are not stored. An id may be a guess."""
        unknown = self._unknown(schema.records.c.id, ids, texts)
        self.count += len(texts) - len(unknown)
        return unknown

    def unknown_workloads(self, keys: Sequence[str], texts: Sequence[str]) -> list[int]:
        return self._unknown(schema.workloads.c.key, keys, texts)

    def _unknown(self, column: Column[str], keys: Sequence[str], texts: Sequence[str]) -> list[int]:
        if self.store is None or not keys:
            return list(range(len(keys)))
        is_sqlite = self.store.database.file is not None

        def work(connection: Connection) -> list[str]:
            if is_sqlite:  # SQLAlchemy would take longer over each key and row than SQLite does
                query = f"SELECT body FROM {column.table.name} WHERE {column.name} IN ({','.join('?' * len(keys))})"
                with connection.exec_driver_sql(query, tuple(keys)) as result:
                    return [body for (body,) in result.cursor.fetchall()]
            wanted = bindparam("keys", [key for key in keys if "\0" not in key], ARRAY(Text))
            return list(connection.scalars(select(column.table.c.body).where(column == any_(wanted))))

        found = self.store.database.read(work)
        if sorted(found) == sorted(texts):  # the usual case, which is quicker than hashing long texts
            return []
        stored = set(found)
        return [position for position, text in enumerate(texts) if not stored or text not in stored]
