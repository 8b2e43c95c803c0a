import shutil
from pathlib import Path

import pytest

from farm.database.store import open_store
from farm.records.types import FORMAT_VERSION
from farm.runtime.folder import FOLDER_FORMAT, PulledFolder
from tests.support.clusters import free_port
from tests.support.records import CPU, final, workload

FORMATS = Path(__file__).parent / "formats"


@pytest.fixture(autouse=True)
def _leave_the_outbox_alone(monkeypatch):
    monkeypatch.setattr("farm.cli.changes._publish", lambda *_: None)


def test_merging_either_database_twice_changes_nothing(command, store, database_url):
    store.add([final({1: 5.0})], [workload()])
    assert command("merge", database_url, "--json").json == {"added": 1, "known": 0, "skipped": 0}
    assert command("merge", database_url, "--json").json == {"added": 0, "known": 1, "skipped": 0}
    assert open_store().winners() == store.winners()


def test_one_bad_source_changes_nothing(command, own_home, tmp_path):
    (tmp_path / "notes.txt").write_text("notes")
    (tmp_path / "torn.jsonl").write_text('{"id": ')
    (tmp_path / "newer.jsonl").write_text('{"farm_format": 2}\n{"id": "a", "kind": "b"}')
    bad = {
        tmp_path / "notes.txt": "not a farm database",
        tmp_path / "torn.jsonl": "torn.jsonl:1",
        tmp_path / "newer.jsonl": "upgrade farm",
        tmp_path / "typo.db": "does not exist",
        tmp_path: "not a farm database",
        FORMATS / "1" / "pulled": "is a pulled folder",
        f"sqlite:///{tmp_path}/typo.db": "no farm database",
        "ftp://user:hunter2@127.0.0.1": "not an MLflow tracking URI",
        f"http://user:hunter2@127.0.0.1:{free_port()}": "cannot read MLflow",
    }
    for source, cause in bad.items():
        result = command("merge", FORMATS / "1" / "records.jsonl", source)
        assert result.status == 2 and cause in result.err and "hunter2" not in result.err, result
    assert not own_home.exists() and not (tmp_path / "typo.db").exists()


def test_a_torn_line_is_named_and_the_rest_is_merged(command, tmp_path):
    lines = (FORMATS / "1" / "records.jsonl").read_text().splitlines()
    (tmp_path / "cut.jsonl").write_text("\n".join(lines)[:-10])
    result = command("merge", tmp_path / "cut.jsonl", "--json")
    assert f"cut.jsonl:{len(lines)}: torn" in result.err
    assert (result.status, result.json["added"], result.json["skipped"]) == (0, len(lines) - 3, 1)


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
@pytest.mark.parametrize("name", ["farm.db", "records.jsonl"])
def test_every_stored_format_still_gives_its_winner(command, tmp_path, version, name):
    source = shutil.copy(FORMATS / str(version) / name, tmp_path)
    assert command("pull-database", "--from", source, "--hardware", CPU, "--out", tmp_path / "pulled").status == 0
    assert PulledFolder(tmp_path / "pulled").sections() == PulledFolder(FORMATS / "1" / "pulled").sections()


@pytest.mark.parametrize("version", range(1, FOLDER_FORMAT + 1))
def test_every_folder_format_still_opens(version):
    ((winner,),) = (section.winners for section in PulledFolder(FORMATS / str(version) / "pulled").sections())
    assert (winner.candidate, winner.microseconds, winner.baseline) == ({"BLOCK": 2}, 6.0, ("torch", 100.0))


def test_a_stored_database_takes_new_records(tmp_path):
    store = open_store(shutil.copy(FORMATS / "1" / "farm.db", tmp_path), create=True)
    store.add([final({9: 5.0})])
    assert [each.best["candidate"] for each in store.winners()] == [{"BLOCK": 9}]
