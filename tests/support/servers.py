"""Runs throw-away PostgreSQL and MLflow servers on loopback, which a test may kill, pause and start again."""

import os
import secrets
import shutil
import subprocess
import sys
import tempfile
import urllib.request
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest

from farm.database.store import open_store
from farm.tracking.uris import mlflow_environment
from tests.support.clusters import free_port, wait_until

POSTGRES_BIN = max(Path("/usr/lib/postgresql").glob("*/bin"), key=lambda path: float(path.parent.name), default=None)


def answers(url):
    """Tells whether a GET of the URL succeeds, without any proxy."""
    with suppress(OSError), urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=5):
        return True
    return False


def is_gone(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


class Server:
    """Runs a server for the length of a `with` block. Its port and its data survive `kill`, so it can start again."""

    def __init__(self, host):
        self.host, self.folder = host, Path(tempfile.mkdtemp(prefix="farm-server-"))
        self.port = free_port()
        self._process = None

    def start(self):
        """Starts the server unless it is running, and returns once it answers."""
        if self._process is None:
            with (self.folder / "log").open("a") as log:
                self._process = self._launch(stdin=subprocess.DEVNULL, stdout=log, stderr=log, cwd=self.folder)
            wait_until(lambda: self._process.poll() is not None or self._is_ready(), 240)
            assert self._process.poll() is None, (self.folder / "log").read_text()

    def kill(self):
        """Sends SIGKILL to all the server's processes, and waits until they are gone."""
        if self._process is not None:
            processes = self._suspend()
            for process in processes:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            self._process.wait()
            wait_until(lambda: all(map(is_gone, processes)))
            self._process = None

    @contextmanager
    def down(self):
        """Kills the server, and starts it again after the block."""
        self.kill()
        try:
            yield
        finally:
            self.start()

    @contextmanager
    def paused(self):
        """Suspends the server inside the block, so that connections are accepted but never answered."""
        processes = self._suspend()
        try:
            yield
        finally:
            for process in processes:
                with suppress(psutil.NoSuchProcess):
                    process.resume()

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.kill()
        shutil.rmtree(self.folder)

    def _suspend(self):
        """Suspends all the server's processes, and returns them."""
        self._process.suspend()  # first, so that it starts no more children
        children = self._process.children(recursive=True)
        for child in children:
            with suppress(psutil.NoSuchProcess):
                child.suspend()
        return [self._process, *children]


class Postgres(Server):
    """Runs a PostgreSQL server whose user is "farm", with a random password."""

    def __init__(self, host="127.0.0.1"):
        super().__init__(host)
        self.password = secrets.token_hex(8)
        self._account = {"user": "nobody"} if os.geteuid() == 0 else {}  # it refuses to run as root
        (self.folder / "password").write_text(self.password)
        if self._account:
            shutil.chown(self.folder, **self._account)
        options = ["-D", "data", "-U", "farm", "-A", "password", "--pwfile=password", "-E", "UTF8", "--no-locale", "-N"]
        subprocess.run(
            [POSTGRES_BIN / "initdb", *options], check=True, capture_output=True, cwd=self.folder, **self._account
        )
        with (self.folder / "data" / "pg_hba.conf").open("a") as rules:
            rules.write("host all all samenet password\n")

    def url(self, database, user="farm"):
        return f"postgresql://{user}:{self.password}@{self.host}:{self.port}/{database}"

    def new_database(self):
        """Returns the URL of an empty database. It is really a schema, which needs a thousandth of the files."""
        name = f"farm_{secrets.token_hex(4)}"
        self.execute(self.url("postgres"), f"CREATE SCHEMA {name}")
        return f"{self.url('postgres')}?options=-csearch_path%3D{name}"

    def execute(self, url, statements):
        import psycopg

        with psycopg.connect(url, autocommit=True) as connection:
            connection.execute(statements)

    def _launch(self, **options):
        # Killing the server loses nothing that it has written, so it need not wait for the disk.
        settings = ["-h", self.host, "-p", str(self.port), "-k", "", "-c", "fsync=off"]
        return psutil.Popen([POSTGRES_BIN / "postgres", "-D", "data", *settings], **options, **self._account)

    def _is_ready(self):
        probe = [POSTGRES_BIN / "pg_isready", "-q", "-h", self.host, "-p", str(self.port), "-U", "farm"]
        return subprocess.run(probe).returncode == 0


class Mlflow(Server):
    """Runs an MLflow server that proxies its artifacts. Given an empty `store` file, it copies that to start faster."""

    def __init__(self, store=None, host="127.0.0.1"):
        super().__init__(host)
        self.uri = f"http://{self.host}:{self.port}"
        if store:
            shutil.copy(store, self.folder / "mlflow.db")

    def _launch(self, **options):
        where = ["--host", self.host, "--port", str(self.port), "--workers", "1"]
        data = ["--backend-store-uri", "sqlite:///mlflow.db", "--artifacts-destination", "artifacts"]
        environment = os.environ | mlflow_environment() | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
        return psutil.Popen([sys.executable, "-m", "mlflow", "server", *where, *data], env=environment, **options)

    def _is_ready(self):
        return answers(f"{self.uri}/health")


@pytest.fixture(scope="session")
def postgres():
    if POSTGRES_BIN is None:
        pytest.skip("PostgreSQL is not installed")
    with Postgres() as server:
        yield server


@pytest.fixture(scope="session")
def empty_mlflow_store(tmp_path_factory):
    """Returns an empty store's file for tests to copy, since MLflow takes seconds to make one."""
    from farm.tracking.client import writing_client

    file = tmp_path_factory.mktemp("mlflow") / "mlflow.db"
    writing_client(f"sqlite:///{file}")
    return file


@pytest.fixture
def mlflow_uri(empty_mlflow_store, tmp_path_factory):
    """Returns the URI of an empty MLflow store of the test's own, with no server."""
    return f"sqlite:///{shutil.copy(empty_mlflow_store, tmp_path_factory.mktemp('mlflow'))}"


@pytest.fixture(params=["sqlite", "postgres"])
def database_url(request, tmp_path_factory):
    """Returns a URL at which there is no database yet, for SQLite and for PostgreSQL in turn."""
    if request.param == "postgres":
        return request.getfixturevalue("postgres").new_database()
    return f"sqlite:///{tmp_path_factory.mktemp('database')}/farm.db"


@pytest.fixture
def store(database_url):
    opened = open_store(database_url, create=True)
    yield opened
    opened.close()
