"""Tests that the recorder loses no record. The locks, outages, kills and write failures are real, not mocked."""

import sqlite3
import subprocess
import sys
from contextlib import closing, contextmanager

import pytest

from farm.database.connection import UnavailableError
from farm.database.outbox import Outbox
from farm.database.recorder import Recorder
from farm.database.rows import record_row
from farm.database.store import open_store
from tests.support.clusters import wait_until
from tests.support.records import task, trial, workload

PRELUDE = """
import os, resource, signal, sqlite3
from farm.database.recorder import Recorder
from farm.database.rows import record_row
from farm.database.store import open_store
from farm.errors import FarmError
from tests.support.records import trial

store = open_store()
recorder = Recorder(store, store.start_run("crashed", {}))
"""


def run_python(script):
    return subprocess.run([sys.executable, "-c", PRELUDE + script], capture_output=True, text=True, timeout=120)


def blocks(store):
    return sorted(each["candidate"]["BLOCK"] for each in store.history(task()).trials)


@contextmanager
def locked(file):
    with closing(sqlite3.connect(file, isolation_level=None)) as blocker:
        blocker.execute("BEGIN EXCLUSIVE")
        yield


@pytest.fixture(params=["locked", "down", "paused"])
def outage(request, own_home):
    """Returns a store, and a context manager inside which it cannot be written."""
    if request.param == "locked":
        store = open_store(create=True)
        return store, locked(store.database.file)
    postgres = request.getfixturevalue("postgres")
    return open_store(postgres.new_database(), create=True), getattr(postgres, request.param)()


@pytest.mark.slow
def test_records_are_spooled_during_an_outage_and_stored_once_after_it(outage):
    store, failing = outage
    with Recorder(store, store.start_run("nightly", {})) as recorder:
        recorder.add_rows([record_row(trial(1, 5.0))])
        with failing:
            recorder.add_rows([record_row(trial(2, 5.0))], [workload()])
            recorder.add_rows([record_row(trial(3, 5.0))])
            assert recorder.backlog == 2
        wait_until(lambda: not recorder.backlog)
    assert blocks(store) == [1, 2, 3]
    assert store.workloads([task().workload])
    assert not recorder.spool.exists()


def test_the_next_run_replays_the_spool_of_a_killed_one_and_spares_a_live_one(home_store):
    alive = Recorder(home_store, home_store.start_run("alive", {}))
    killed = run_python("""
blocker = sqlite3.connect(store.database.file, isolation_level=None)
blocker.execute("BEGIN EXCLUSIVE")
recorder.add_rows([record_row(trial(1, 5.0))])
(recorder.spool / "0.json").write_text('{"records": [{"id')
os.kill(os.getpid(), signal.SIGKILL)
""")
    assert killed.returncode == -9, killed.stderr
    assert blocks(home_store) == []
    Recorder(home_store, home_store.start_run("next", {})).close()
    assert blocks(home_store) == [1]
    statuses = {run.name: run.status for run in Outbox(home_store).pending_runs()}
    assert statuses == {"alive": "running", "crashed": "killed", "next": "running"}
    alive.close()


def test_a_full_disk_loses_no_acknowledged_record_and_is_reported_once_the_spool_fails_too(home_store):
    result = run_python("""
_, most = resource.getrlimit(resource.RLIMIT_FSIZE)
resource.setrlimit(resource.RLIMIT_FSIZE, (300_000, most))
for block in range(40):
    recorder.add_rows([record_row(trial(block, 5.0, padding="x" * 20_000))])
assert recorder.backlog
resource.setrlimit(resource.RLIMIT_FSIZE, (0, most))
try:
    recorder.add_rows([record_row(trial(40, 5.0))])
except FarmError as error:
    print(error)
""")
    assert "cannot be written either" in result.stdout, result.stderr
    Recorder(home_store, home_store.start_run("next", {})).close()
    assert blocks(home_store) == list(range(40))


def test_a_lock_holds_up_no_reader_and_a_writer_only_until_its_timeout(home_store):
    home_store.add([trial(1, 5.0)])
    home_store.database.timeout = 0
    with locked(home_store.database.file):
        assert blocks(open_store()) == [1]
        with pytest.raises(UnavailableError, match="locked"):
            home_store.add([trial(2, 5.0)])
