"""Makes a campaign's records durable at once, whatever state the database is in."""

import json
import logging
import os
import shutil
import threading
from collections.abc import Iterable, Mapping
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any, Self

from farm import file_locks
from farm.canonical import digest
from farm.database.rows import RecordRow, WorkloadRow, record_row, workload_row
from farm.database.store import Store
from farm.errors import FarmError
from farm.home import farm_home
from farm.records.types import Workload, stamp

logger = logging.getLogger(__name__)

_WAIT_SECONDS = 2.0
_RETRY_SECONDS = 1.0

_Rows = tuple[list[RecordRow], list[WorkloadRow]]


class Recorder:
    """Making one replays what dead runs left in their spools, so make it before reading any history.

    A spool is a folder with a file for each batch, locked by its run while that lives. The database is written by
    another thread, since a server that hangs can hold up its caller for any time.
    """

    def __init__(self, store: Store, run: str) -> None:
        self._store, self._run = store, run
        url = store.database.url
        spools = (
            farm_home()
            / "spool"
            / digest([url.host, url.port, url.database, *map(url.query.get, ("host", "options"))])[:16]
        )
        self.spool = spools / run
        try:
            self._lock = _claim(self.spool)
            for other in sorted(spools.glob("[!.]*")):
                self._recover(other)
        except OSError as error:
            raise FarmError(f"cannot use the spool {self.spool}: {error}") from None
        self._jobs: SimpleQueue[tuple[_Rows, Future[int]] | None] = SimpleQueue()
        self._writer = threading.Thread(target=self._write, name="farm-recorder", daemon=True)
        self._writer.start()

    @property
    def backlog(self) -> int:
        """Batches that are in the spool and not yet in the database."""
        return len(_batches(self.spool))

    def add(self, records: Iterable[Mapping[str, Any]], workloads: Iterable[Workload] = ()) -> None:
        """On return they are in the database or in the spool. Raises FarmError if neither can be written."""
        self.add_rows(list(map(record_row, records)), workloads)

    def add_rows(self, records: list[RecordRow], workloads: Iterable[Workload] = ()) -> None:
        rows = records, list(map(workload_row, workloads))
        if self._is_behind():
            with suppress(OSError):
                return self._spool(rows)
        stored: Future[int] = Future()
        self._jobs.put((rows, stored))
        try:
            stored.result(_WAIT_SECONDS)
        except (FarmError, TimeoutError) as error:
            cause = str(error) or f"the database {self._store.name} does not answer"
            try:
                self._spool(rows)
            except OSError as full:
                raise FarmError(f"{cause}, and the spool {self.spool} cannot be written either: {full}") from None
            logger.warning("%s. Records are kept in %s until it is back.", cause, self.spool)

    def close(self, patience: float = 10) -> int:
        """Returns the backlog that is left for the next run to store."""
        if self._lock < 0:
            return self.backlog
        self._jobs.put(None)
        self._writer.join(patience)
        if not (left := self.backlog):
            shutil.rmtree(self.spool, ignore_errors=True)
        os.close(self._lock)
        self._lock = -1
        return left

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _is_behind(self) -> bool:
        with suppress(OSError), os.scandir(self.spool) as entries:  # which, unlike a glob, stops at the first
            return any(entry.name.endswith(".json") for entry in entries)
        return False

    def _spool(self, rows: _Rows) -> None:
        records, workloads = (",".join(row.body for row in part) for part in rows)
        draft = self.spool / f"{stamp()['id']}.draft"
        with draft.open("w") as file:
            file.write(f'{{"records":[{records}],"workloads":[{workloads}]}}')
            file.flush()
            os.fsync(file.fileno())
        draft.rename(draft.with_suffix(".json"))
        os.fsync(self._lock)

    def _write(self) -> None:
        while True:
            try:
                job = self._jobs.get(timeout=_RETRY_SECONDS)
            except Empty:
                self._catch_up(patience=0)
                continue
            if job is None:
                return self._catch_up(patience=5)
            rows, stored = job
            try:
                stored.set_result(self._store.add_rows(*rows, self._run, patience=0))
            except Exception as error:
                stored.set_exception(error)

    def _catch_up(self, patience: float) -> None:
        with suppress(FarmError, OSError):
            while self._is_behind():
                self._replay(self.spool, patience)

    def _replay(self, spool: Path, patience: float | None = None) -> None:
        for file in _batches(spool):
            try:
                batch = json.loads(file.read_bytes())
                rows = list(map(record_row, batch["records"])), list(map(workload_row, batch["workloads"]))
            except (ValueError, KeyError, TypeError, FarmError) as error:
                kept = file.rename(spool.parent / f".damaged-{file.name}")
                logger.warning("Left out the damaged spool file %s: %s", kept, error)
                continue
            self._store.add_rows(*rows, spool.name, patience=patience)
            file.unlink()

    def _recover(self, spool: Path) -> None:
        with suppress(BlockingIOError, FileNotFoundError):  # its run lives, or another has just recovered it
            lock = file_locks.lock(spool, wait=False)
            try:
                self._replay(spool)
                self._store.end_run(spool.name, "killed", {})
                shutil.rmtree(spool)
            finally:
                os.close(lock)


def _batches(spool: Path) -> list[Path]:
    return sorted(spool.glob("*.json"))


def _claim(spool: Path) -> int:
    """It gets its name only once it is locked, or another run could take it for a dead one's."""
    hidden = spool.with_name(f".{spool.name}")
    hidden.mkdir(parents=True)
    lock = file_locks.lock(hidden, wait=False)
    hidden.rename(spool)
    return lock
