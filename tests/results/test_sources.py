"""Tests `farm merge` on good, damaged and unusable sources."""

from pathlib import Path

import pytest

from farm.database.store import open_store
from tests.support.clusters import free_port
from tests.support.records import final, workload

STORED = Path(__file__).parents[1] / "stored" / "toy_format_1"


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
        STORED / "pulled": "is a pulled folder",
        f"sqlite:///{tmp_path}/typo.db": "no farm database",
        "ftp://user:hunter2@127.0.0.1": "not an MLflow tracking URI",
        f"http://user:hunter2@127.0.0.1:{free_port()}": "cannot read MLflow",
    }
    for source, cause in bad.items():
        result = command("merge", STORED / "records.jsonl", source)
        assert result.status == 2 and cause in result.err and "hunter2" not in result.err, result
    assert not own_home.exists() and not (tmp_path / "typo.db").exists()


def test_a_torn_line_is_named_and_the_rest_is_merged(command, tmp_path):
    lines = (STORED / "records.jsonl").read_text().splitlines()
    (tmp_path / "cut.jsonl").write_text("\n".join(lines)[:-10])
    result = command("merge", tmp_path / "cut.jsonl", "--json")
    assert f"cut.jsonl:{len(lines)}: torn" in result.err
    assert (result.status, result.json["added"], result.json["skipped"]) == (0, len(lines) - 3, 1)
