"""Runs transactions on SQLite or PostgreSQL, retries them during an outage, and turns failures into farm's errors."""

import os
import sqlite3
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

import psutil
from sqlalchemy import URL, Connection, Engine, Table, create_engine, func, inspect, select, text
from sqlalchemy.dialects import postgresql, sqlite
from sqlalchemy.exc import DBAPIError, InterfaceError, NoSuchModuleError, OperationalError

from farm.database.schema import VERSION_TABLE
from farm.database.urls import describe_url, sqlite_file
from farm.errors import FarmError, InputError
from farm.file_locks import locked
from farm.passwords import redact
from farm.records.types import FORMAT_VERSION

T = TypeVar("T")

_MIGRATION_LOCK, _OUTBOX_LOCK = 0x6661726D01, 0x6661726D02  # PostgreSQL advisory locks: "farm" in ASCII, and a number
_POSTGRES_TIMEOUTS = {"connect_timeout": "5", "keepalives_idle": "10", "tcp_user_timeout": "30000"}
_NETWORK_FILE_SYSTEMS = (
    "nfs",
    "cifs",
    "smb",
    "lustre",
    "gpfs",
    "ceph",
    "beegfs",
    "wekafs",
    "panfs",
    "afs",
    "9p",
    "fuse.",
)


class UnavailableError(FarmError):
    """Raised when the database is locked, down or full. Nothing was changed, and a later attempt may work."""


class NoDatabaseError(InputError):
    """Raised when a reader finds that no database has been created at the URL yet."""


class Database:
    """Runs transactions on one database. It connects at its first use, and threads may share it."""

    def __init__(self, url: URL, cache_megabytes: int = 128) -> None:
        self.url = url
        self.name = describe_url(url)
        self.file = sqlite_file(url)  # None for PostgreSQL
        self.timeout = 60.0  # seconds for which a transaction is retried, unless its caller says otherwise
        try:
            self._engine = self._new_engine(cache_megabytes)
        except (ImportError, NoSuchModuleError):
            raise InputError(f"{self.name} needs a driver: pip install 'psycopg[binary]'") from None
        # Closing the last connection folds SQLite's log into its file, so that the file alone can be copied.
        self.close = weakref.finalize(self, self._engine.dispose)

    def read(self, work: Callable[[Connection], T], timeout: float | None = None) -> T:
        """Runs `work` on one snapshot. It may be retried for `timeout` seconds, so it must have no side effects."""
        begin = "BEGIN" if self.file else "SET TRANSACTION ISOLATION LEVEL REPEATABLE READ READ ONLY"
        return self._transact(begin, work, timeout)

    def read_with(self, other: Path, work: Callable[[Connection], T]) -> T:
        """Runs `work` as `read` does, with another SQLite file's tables in the schema `other`."""

        def attached(connection: Connection) -> T:
            connection.detach()  # so that it is closed afterwards, and the other file with it
            connection.exec_driver_sql("ATTACH ? AS other", (f"{other.as_uri()}?mode=rw",))
            return work(connection)

        return self.read(attached)

    def write(self, work: Callable[[Connection], T], timeout: float | None = None) -> T:
        """Runs `work` in one transaction. It may be retried for `timeout` seconds, so it must have no other effect."""
        return self._transact("BEGIN IMMEDIATE" if self.file else None, work, timeout)

    def insert(self, table: Table) -> Any:
        """Returns an INSERT in this database's dialect, which takes ON CONFLICT clauses."""
        return sqlite.insert(table) if self.file else postgresql.insert(table)

    def table_names(self) -> set[str]:
        """Returns the names of the tables, and none for a SQLite file that does not exist.

        This is the first contact with a database, so an unreachable server raises InputError at once: its URL may be
        wrong.
        """
        if self.file and not self.file.exists():
            return set()
        if self.file and not self.file.is_file():
            raise InputError(f"{self.name} is not a database file")
        try:
            return self.read(_table_names, timeout=None if self.file else 0)
        except UnavailableError as error:
            raise (error if self.file else InputError(str(error))) from None

    def prepare(self, create: bool) -> None:
        """Checks that this is a farm database in the current format, or raises InputError.

        With `create`, a missing database is created and an old one is migrated. Without it, nothing is changed.
        """
        names = self.table_names()
        if not names and not create:
            raise NoDatabaseError(f"there is no farm database at {self.name}: `farm tune` or `farm merge` makes one")
        version = self.read(self._version) if names else 0
        if version < FORMAT_VERSION:
            if not create:
                raise InputError(f"{self.name} has the old format {version}: `farm tune` or `farm merge` upgrades it")
            self._create_file()
            self.write(self._migrate)
        elif create and self.file and not os.access(self.file, os.W_OK):
            raise InputError(f"the database {self.name} is read-only")
        elif create and self.file and _is_on_network(self.file):
            self._engine.dispose()  # only the file's one connection can change its journal
            with suppress(sqlite3.Error):  # it is open elsewhere, and a later run changes it
                _set_journal(self.file, timeout=0)

    @contextmanager
    def outbox_lock(self) -> Iterator[None]:
        """Holds the lock that lets one process at a time publish the outbox. It is released if that process dies."""
        if self.file:
            with locked(Path(f"{self.file}-outbox"), create=True):
                yield
        else:
            with self._engine.begin() as connection:
                connection.execute(select(func.pg_advisory_xact_lock(_OUTBOX_LOCK)))
                yield

    def _new_engine(self, cache_megabytes: int) -> Engine:
        if self.file:
            return create_engine(self.url, creator=lambda file=self.file: _connect_sqlite(file, cache_megabytes))
        url = self.url.update_query_dict(_POSTGRES_TIMEOUTS | dict(self.url.query))
        return create_engine(url, pool_pre_ping=True)

    def _transact(self, begin: str | None, work: Callable[[Connection], T], timeout: float | None) -> T:
        deadline = time.monotonic() + (self.timeout if timeout is None else timeout)
        while True:
            try:
                with self._engine.begin() as connection:
                    if begin:
                        connection.exec_driver_sql(begin)
                    return work(connection)
            except DBAPIError as error:
                if not _is_transient(error) or time.monotonic() >= deadline:
                    raise self._explain(error) from None
            time.sleep(0.25)

    def _explain(self, error: DBAPIError) -> FarmError:
        """Turns a driver's error into InputError if the user must correct something, or else into UnavailableError."""
        cause = redact(str(error.orig).strip().partition("\n")[0])
        code = getattr(error.orig, "sqlite_errorname", "") or getattr(error.orig, "sqlstate", "") or ""
        if code.startswith(("SQLITE_NOTADB", "SQLITE_CORRUPT", "SQLITE_ERROR")):
            return InputError(f"{self.name} is not a farm database, or is damaged: {cause}")
        # PostgreSQL's class 42 includes missing privileges, and 25006 is a write on a read-only server.
        if code.startswith(("SQLITE_READONLY", "SQLITE_CANTOPEN", "42", "25006")):
            return InputError(f"cannot use the database {self.name}: {cause}")
        return UnavailableError(f"cannot use the database {self.name}: {cause}")

    def _version(self, connection: Connection) -> int:
        """Returns the format version, or 0 for an empty database. Raises InputError for a foreign or newer one."""
        names = _table_names(connection)
        if not names:
            return 0
        if VERSION_TABLE not in names:
            what = "an MLflow store" if is_mlflow_store(names) else f"something else's (it has the table {min(names)})"
            raise InputError(f"{self.name} is not a farm database but {what}")
        version = str(connection.scalar(text(f"SELECT version_num FROM {VERSION_TABLE}")))
        if not version.isdecimal() or int(version) > FORMAT_VERSION:
            raise InputError(
                f"{self.name} has format version {version}, newer than the {FORMAT_VERSION} "
                "that this farm reads: upgrade farm"
            )
        return int(version)

    def _create_file(self) -> None:
        if not self.file:
            return
        try:
            self.file.parent.mkdir(parents=True, exist_ok=True)
            # If two processes switch to WAL together, SQLite refuses one without waiting. Any lock prevents that.
            with self.outbox_lock():
                _set_journal(self.file, self.timeout)
        except (OSError, sqlite3.Error) as error:
            raise InputError(f"cannot create the database {self.name}: {error}") from None

    def _migrate(self, connection: Connection) -> None:
        from alembic import command
        from alembic.config import Config

        if not self.file:
            connection.execute(select(func.pg_advisory_xact_lock(_MIGRATION_LOCK)))
        self._version(connection)
        config = Config(attributes={"connection": connection})
        config.set_main_option("script_location", "farm.database:migrations")
        command.upgrade(config, str(FORMAT_VERSION))


def is_mlflow_store(table_names: set[str]) -> bool:
    return table_names >= {"experiments", "runs", "metrics", "params"}


def _table_names(connection: Connection) -> set[str]:
    return set(inspect(connection).get_table_names())


def _set_journal(file: Path, timeout: float) -> None:
    """Gives a SQLite file a write-ahead log, so that no reader holds up a writer, unless other hosts may share it.

    That log's index is shared memory, so two hosts would each have their own, and corrupt the file.
    """
    with closing(sqlite3.connect(file, timeout=timeout)) as connection:
        connection.execute(f"PRAGMA journal_mode={'DELETE' if _is_on_network(file) else 'WAL'}")


def _is_on_network(file: Path) -> bool:
    path = file.resolve()
    mounts = [mount for mount in psutil.disk_partitions(all=True) if path.is_relative_to(mount.mountpoint)]
    # Of several at one place, such as an automounter's and the one that it mounted, the last is on top.
    innermost = max(reversed(mounts), key=lambda mount: len(mount.mountpoint), default=None)
    return innermost is not None and innermost.fstype.startswith(_NETWORK_FILE_SYSTEMS)


def _connect_sqlite(file: Path, cache_megabytes: int) -> sqlite3.Connection:
    # A reader of a WAL database makes files beside it, unless it is told that nobody is writing.
    immutable = not os.access(file.parent, os.W_OK) and not Path(f"{file}-wal").exists()
    uri = f"{file.as_uri()}?{'immutable=1' if immutable else 'mode=rw'}"
    connection = sqlite3.connect(uri, uri=True, timeout=1, isolation_level=None, check_same_thread=False)
    connection.executescript(f"PRAGMA synchronous=FULL; PRAGMA cache_size=-{cache_megabytes * 1024}")
    return connection


def _is_transient(error: DBAPIError) -> bool:
    """Tells whether the error may go away by itself, as a held lock or a lost connection does."""
    if isinstance(error.orig, sqlite3.Error):
        return getattr(error.orig, "sqlite_errorname", "").startswith(("SQLITE_BUSY", "SQLITE_PROTOCOL"))
    return isinstance(error, OperationalError | InterfaceError)
