"""Tests opening a database: migrations, read-only use, foreign files, bad URLs and passwords."""

import sqlite3
from contextlib import closing
from types import SimpleNamespace

import psutil
import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from farm.database import schema
from farm.database.connection import NoDatabaseError
from farm.database.store import open_store
from farm.errors import InputError
from farm.passwords import redact_url
from tests.support.clusters import free_port
from tests.support.records import final, trial, workload


def snapshot(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def test_the_migrations_make_the_schema(store):
    def differences(connection):
        context = MigrationContext.configure(connection, opts={"version_table": schema.VERSION_TABLE})
        return compare_metadata(context, schema.metadata)

    assert store.database.read(differences) == []


def test_a_file_on_a_network_disk_has_no_write_ahead_log(tmp_path, monkeypatch):
    def journal(name):
        with closing(open_store(str(tmp_path / name / "farm.db"), create=True)) as store:
            assert store.add([trial(1, 5.0)]) == 1
            return store.database.read(lambda connection: connection.exec_driver_sql("PRAGMA journal_mode").scalar())

    assert journal("home/moved") == "wal"
    mounts = [("/", "ext4"), (tmp_path / "home", "autofs"), (tmp_path / "home", "nfs4"), (tmp_path / "home/ssd", "xfs")]
    described = [SimpleNamespace(mountpoint=str(path), fstype=kind) for path, kind in mounts]
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: described)
    assert list(map(journal, ["home/new", "home/moved", "home/ssd", "homely"])) == ["delete", "delete", "wal", "wal"]


def test_reading_creates_nothing(database_url):
    for _ in range(2):
        with pytest.raises(NoDatabaseError):
            open_store(database_url)


def test_reading_changes_no_byte_and_leaves_no_file(tmp_path):
    folder = tmp_path / "sp ace %20 #é"
    with closing(open_store(str(folder / "farm.db"), create=True)) as store:
        store.add([final({1: 5.0})], [workload()])
    before = snapshot(folder)
    with closing(open_store(str(folder / "farm.db"))) as store:
        assert store.winners()
    assert snapshot(folder) == before


@pytest.mark.parametrize("create", [False, True])
def test_a_file_that_is_no_farm_database_is_refused_unchanged(tmp_path, create):
    (tmp_path / "notes.txt").write_text("not a database\n" * 100)
    with closing(sqlite3.connect(tmp_path / "shop.db")) as shop:
        shop.execute("CREATE TABLE records (artist TEXT)")
    (tmp_path / "cut.db").write_bytes((tmp_path / "shop.db").read_bytes()[:200])
    before = snapshot(tmp_path)
    for name in [*before, "."]:
        with pytest.raises(InputError, match=tmp_path.name):
            open_store(f"sqlite:///{tmp_path / name}", create)
    assert snapshot(tmp_path) == before


def test_a_newer_format_is_refused(store, database_url):
    store.database.write(lambda connection: connection.exec_driver_sql("UPDATE farm_format SET version_num = '2'"))
    with pytest.raises(InputError, match=r"format version 2.*upgrade farm"):
        open_store(database_url, create=True)


@pytest.mark.parametrize(
    "url",
    [
        "postgresql://user:hunter2@127.0.0.1:{port}/farm",
        "postgresql://user@127.0.0.1:{port}/farm?password=hunter2",
        "postgresql://user:a@hunter2@127.0.0.1:{port}/farm",
        "postgresql://user:hunter2@127.0.0.1:port/farm",
        "postgresql+nodriver://user:hunter2@127.0.0.1:{port}/farm",
        "postgresql:/user:hunter2@127.0.0.1/farm",
        "user:hunter2@127.0.0.1/farm",
        "oracle://user:hunter2 x@127.0.0.1:{port}/farm",
        "sqlite://",
    ],
)
def test_a_bad_url_is_bad_input_and_shows_no_password(url):
    with pytest.raises(InputError) as error:
        open_store(url.format(port=free_port()), create=True)
    assert "hunter2" not in str(error.value)


def test_a_url_with_no_password_is_shown_whole():
    for url in ("postgresql://user@host:5432/farm", "http://host:5000/a", "sqlite:////tmp/a@b/farm.db"):
        assert redact_url(url) == url


def test_runs_keep_no_password(store):
    store.start_run("nightly", {"nested": [{"database": "postgresql://user:hunter2@host/farm"}]})
    (run,) = store.database.read(lambda connection: connection.execute(schema.runs.select()).all())
    assert "user:***@host" in run.details


def test_a_read_only_role_reads_and_is_told_that_it_cannot_write(postgres):
    url = postgres.new_database()
    open_store(url, create=True).add([final({1: 5.0})], [workload()])
    role = f"CREATE ROLE reader LOGIN PASSWORD '{postgres.password}'"
    postgres.execute(url, f"{role} IN ROLE pg_read_all_data")
    reader = open_store(url.replace("//farm:", "//reader:"))
    assert reader.winners() and reader.workloads([workload()["key"]])
    with pytest.raises(InputError, match="permission denied"):
        reader.add([trial(1, 5.0)])
