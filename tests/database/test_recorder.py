"""Each fault is really caused."""

import sqlite3
import subprocess
import sys
from contextlib import closing, contextmanager

import pytest

from farm.database.connection import UnavailableError
from farm.database.outbox import Outbox
from farm.database.recorder import Recorder
from farm.database.store import open_store
from tests.support.clusters import wait_until
from tests.support.records import task, trial, workload

PRELUDE = """
import os, resource, signal, sqlite3
from farm.database.recorder import Recorder
from farm.database.store import open_store
from farm.errors import FarmError
from tests.support.records import trial

store = open_store()
recorder = Recorder(store, store.start_run("doomed", {}))
"""


def run_python(script):
    return subprocess.run([sys.executable, "-c", PRELUDE + script], capture_output=True, text=True, timeout=120)


def blocks(store):
    return sorted(each["candidate"]["BLOCK"] for each in store.history(task()).trials)


@contextmanager
def locked(file):
    with closing(sqlite3.connect(file, isolation_level=None)) as holder:
        holder.execute("BEGIN EXCLUSIVE")
        yield


@pytest.fixture(params=["locked", "down", "paused"])
def outage(request, own_home):
    """A store, and a context in which it cannot be written."""
    if request.param == "locked":
        store = open_store(create=True)
        return store, locked(store.database.file)
    postgres = request.getfixturevalue("postgres")
    return open_store(postgres.new_database(), create=True), getattr(postgres, request.param)()


def test_records_are_spooled_during_an_outage_and_stored_once_after_it(outage):
    store, failing = outage
    with Recorder(store, store.start_run("nightly", {})) as recorder:
        recorder.add([trial(1, 5.0)])
        with failing:
            recorder.add([trial(2, 5.0)], [workload()])
            recorder.add([trial(3, 5.0)])
            assert recorder.backlog == 2
        wait_until(lambda: not recorder.backlog)
    assert blocks(store) == [1, 2, 3]
    assert store.workloads([task().workload])
    assert not recorder.spool.exists()


def test_the_next_run_replays_the_spool_of_a_killed_one_and_spares_a_live_one(home_store):
    alive = Recorder(home_store, home_store.start_run("alive", {}))
    killed = run_python("""
holder = sqlite3.connect(store.database.file, isolation_level=None)
holder.execute("BEGIN EXCLUSIVE")
recorder.add([trial(1, 5.0)])
(recorder.spool / "0.json").write_text('{"records": [{"id')
os.kill(os.getpid(), signal.SIGKILL)
""")
    assert killed.returncode == -9, killed.stderr
    assert blocks(home_store) == []
    Recorder(home_store, home_store.start_run("next", {})).close()
    assert blocks(home_store) == [1]
    statuses = {run.name: run.status for run in Outbox(home_store).due()}
    assert statuses == {"alive": "running", "doomed": "killed", "next": "running"}
    alive.close()


def test_a_full_disk_is_spooled_around_and_then_reported_with_nothing_acknowledged_lost(home_store):
    result = run_python("""
_, most = resource.getrlimit(resource.RLIMIT_FSIZE)
resource.setrlimit(resource.RLIMIT_FSIZE, (300_000, most))
for block in range(40):
    recorder.add([trial(block, 5.0, padding="x" * 20_000)])
assert recorder.backlog
resource.setrlimit(resource.RLIMIT_FSIZE, (0, most))
try:
    recorder.add([trial(40, 5.0)])
except FarmError as error:
    print(error)
""")
    assert "cannot be written either" in result.stdout, result.stderr
    Recorder(home_store, home_store.start_run("next", {})).close()
    assert blocks(home_store) == list(range(40))


def test_a_lock_holds_up_no_reader_and_a_writer_only_as_long_as_its_patience(home_store):
    home_store.add([trial(1, 5.0)])
    home_store.database.patience = 0
    with locked(home_store.database.file):
        assert blocks(open_store()) == [1]
        with pytest.raises(UnavailableError, match="locked"):
            home_store.add([trial(2, 5.0)])
