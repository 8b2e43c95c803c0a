"""Makes a campaign's records durable at once, even while the database is locked, down or full."""

import json
import logging
import os
import shutil
import threading
from collections.abc import Iterable
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Self

from farm import file_locks
from farm.canonical import digest
from farm.database.rows import RecordRow, WorkloadRow, record_row, workload_row
from farm.database.store import Store
from farm.errors import FarmError
from farm.home import farm_home
from farm.records.types import Workload, stamp

logger = logging.getLogger(__name__)

_WAIT_SECONDS = 2.0  # for the database, before a batch goes to the spool
_WAIT_SECONDS_PER_RECORD = 1e-4  # on top of that, since spooling a large cluster's batch would only double the work
_RETRY_SECONDS = 1.0  # between attempts to store what is in the spool
_CLOSE_SECONDS = 10.0  # for the writer thread to end

_Rows = tuple[list[RecordRow], list[WorkloadRow]]


class Recorder:
    """Writes one run's records to the database, or to a spool on disk while the database does not take them.

    A spool is a folder with a file for each batch, and its run keeps it locked. Creating a recorder stores what dead
    runs left in their spools, so create it before reading any history.

    A separate thread writes to the database, since a server that hangs can block its caller indefinitely.
    """

    def __init__(self, store: Store, run: str) -> None:
        self._store, self._run = store, run
        url = store.database.url
        database_key = digest([url.host, url.port, url.database, url.query.get("host"), url.query.get("options")])[:16]
        spools = farm_home() / "spool" / database_key
        self.spool = spools / run
        try:
            self._lock = _create_locked(self.spool)
            for other in sorted(spools.glob("[!.]*")):
                self._recover(other)
        except OSError as error:
            raise FarmError(f"cannot use the spool {self.spool}: {error}") from None
        self._reported: set[str] = set()  # the causes of outages
        self._jobs: SimpleQueue[tuple[_Rows, Future[int]] | None] = SimpleQueue()
        self._writer = threading.Thread(target=self._run_writer, name="farm-recorder", daemon=True)
        self._writer.start()

    @property
    def backlog(self) -> int:
        """Returns the number of batches that are in the spool and not yet in the database."""
        return len(_batch_files(self.spool))

    def add_rows(self, records: list[RecordRow], workloads: Iterable[Workload] = ()) -> None:
        """Returns once the rows are in the database or in the spool. Raises FarmError if neither can be written."""
        rows = records, list(map(workload_row, workloads))
        if self._has_backlog():
            with suppress(OSError):
                return self._write_to_spool(rows)
        stored: Future[int] = Future()
        self._jobs.put((rows, stored))
        try:
            stored.result(_WAIT_SECONDS + _WAIT_SECONDS_PER_RECORD * len(records))
        except (FarmError, TimeoutError) as error:
            cause = str(error) or f"the database {self._store.name} does not answer"
            try:
                self._write_to_spool(rows)
            except OSError as spool_error:
                raise FarmError(
                    f"{cause}, and the spool {self.spool} cannot be written either: {spool_error}"
                ) from None
            if cause not in self._reported:
                self._reported.add(cause)
                logger.warning("%s. Records are kept in %s until it is back.", cause, self.spool)

    def close(self) -> None:
        """Tries once more to store the backlog. What is left stays in the spool for the next run."""
        if self._lock < 0:
            return
        self._jobs.put(None)
        self._writer.join(_CLOSE_SECONDS)
        if not self.backlog:
            shutil.rmtree(self.spool, ignore_errors=True)
        os.close(self._lock)
        self._lock = -1

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _has_backlog(self) -> bool:
        with suppress(OSError), os.scandir(self.spool) as entries:  # unlike a glob, it can stop at the first file
            return any(entry.name.endswith(".json") for entry in entries)
        return False

    def _write_to_spool(self, rows: _Rows) -> None:
        records, workloads = (",".join(row.body for row in part) for part in rows)
        draft = self.spool / f"{stamp()['id']}.draft"
        with draft.open("w") as file:
            file.write(f'{{"records":[{records}],"workloads":[{workloads}]}}')
            file.flush()
            os.fsync(file.fileno())
        draft.rename(draft.with_suffix(".json"))
        os.fsync(self._lock)  # the lock is a descriptor of the folder, so this makes the rename durable

    def _run_writer(self) -> None:
        """Stores each submitted batch, and retries the spool when idle. A job of None ends the thread."""
        while True:
            try:
                job = self._jobs.get(timeout=_RETRY_SECONDS)
            except Empty:
                self._store_backlog(timeout=0)
                continue
            if job is None:
                return self._store_backlog(timeout=5)
            rows, stored = job
            try:
                stored.set_result(self._store.add_rows(*rows, self._run, timeout=0))
            except Exception as error:
                stored.set_exception(error)

    def _store_backlog(self, timeout: float) -> None:
        with suppress(FarmError, OSError):
            while self._has_backlog():
                self._replay(self.spool, timeout)

    def _replay(self, spool: Path, timeout: float | None = None) -> None:
        """Moves a spool's batches into the database, oldest first. A damaged file is set aside with a warning."""
        for file in _batch_files(spool):
            try:
                batch = json.loads(file.read_bytes())
                rows = list(map(record_row, batch["records"])), list(map(workload_row, batch["workloads"]))
            except (ValueError, KeyError, TypeError, FarmError) as error:
                kept = file.rename(spool.parent / f".damaged-{file.name}")
                logger.warning("Left out the damaged spool file %s: %s", kept, error)
                continue
            self._store.add_rows(*rows, spool.name, timeout=timeout)
            file.unlink()

    def _recover(self, spool: Path) -> None:
        """Stores and removes the spool of a run that has died, and marks that run as killed."""
        with suppress(BlockingIOError, FileNotFoundError):  # its run is alive, or another run has just recovered it
            lock = file_locks.lock(spool, wait=False)
            try:
                self._replay(spool)
                self._store.end_run(spool.name, "killed", {})
                shutil.rmtree(spool)
            finally:
                os.close(lock)


def _batch_files(spool: Path) -> list[Path]:
    return sorted(spool.glob("*.json"))


def _create_locked(spool: Path) -> int:
    """Creates a spool, and returns the descriptor that locks it.

    The folder gets its name only once it is locked. Otherwise another run could take it for a dead run's spool.
    """
    hidden = spool.with_name(f".{spool.name}")
    hidden.mkdir(parents=True)
    lock = file_locks.lock(hidden, wait=False)
    hidden.rename(spool)
    return lock
