"""Tests publishing to MLflow and reading back from it, against real stores and a real server."""

import json
import shutil
import subprocess
import sys
from contextlib import ExitStack

import psutil
import pytest
from mlflow import MlflowClient

from farm.canonical import digest
from farm.database.outbox import Outbox
from farm.database.store import open_store
from farm.errors import InputError
from farm.runtime.folder import PulledFolder
from farm.tracking.publisher import Publisher
from farm.tracking.uris import artifact_folder, checked_uri, store_file
from farm.tracking.writer import MlflowWriter
from tests.support.clusters import wait_until
from tests.support.records import CPU, final, revocation, task, trial, workload
from tests.support.servers import Mlflow, is_gone

pytestmark = pytest.mark.slow

TIMEOUT = 240


def campaign(store, name="dense"):
    """Stores a finished campaign of one task, with failures, trials and a final, and returns its run's id."""
    run = store.start_run(f"tune {name}", {"budget": {"trials": 5}, "odd key[0]": "x" * 9000})
    failures = [trial(block, name=name, outcome="build_error", error=f"needs {block} bytes") for block in (7, 8)]
    records = [*failures, trial(1, 9.0, name), trial(2, 4.0, name), trial(3, 6.0, name)]
    roof = {"work": {"flops": 1000, "bytes": 10, "dtype": "float32"}, "peak": {"flops": 1e9, "bandwidth": 1e9}}
    records.append(final({2: 5.0, 3: 6.0}, name, stock=[3], **roof))
    store.add(records, [workload(name, work=roof["work"])], run)
    store.end_run(run, "finished", {"measured": 5, "outcomes": {"ok": 3}})
    return run


def runs(uri, condition=""):
    client = MlflowClient(uri)
    return client.search_runs([client.get_experiment_by_name("farm").experiment_id], condition)


def by_id(store):
    return {record["id"]: record for record in store.records()}


def test_a_campaign_becomes_a_parent_run_with_a_child_for_each_task(home_store, own_home, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with Publisher(home_store, timeout=TIMEOUT) as publisher:
        run = campaign(home_store, r"dense $\x$")
    assert publisher.problem is None and not Outbox(home_store).pending_runs()
    assert list(tmp_path.iterdir()) == [own_home]

    uri = checked_uri(None)
    client = MlflowClient(uri)
    (parent,) = runs(uri, "params.`budget.trials` = '5'")
    (child,) = runs(uri, f"params.hardware = '{CPU}' AND params.`shape.m` = '128' AND tags.toolchain = 'compiler 1.0'")
    assert f"/runs/{parent.info.run_id}?" in publisher.link(run)
    assert child.data.tags["mlflow.parentRunId"] == parent.info.run_id
    assert child.info.run_name == rf"dense $\x$ float32 m=128 on {CPU}"
    assert (parent.info.status, child.info.status) == ("FINISHED", "FINISHED")
    assert parent.data.metrics == {"measured": 5, "outcomes.ok": 3, "speedup": 20, "tuning_speedup": 1.2}
    assert child.data.metrics["roofline"] == pytest.approx(0.2)
    curve = client.get_metric_history(child.info.run_id, "best_microseconds")
    assert sorted((point.step, point.value) for point in curve) == [(3, 9.0), (4, 4.0), (5, 4.0)]
    files = artifact_folder(uri) / child.info.run_id / "artifacts"
    assert json.loads((files / "winner.json").read_text())["candidate"] == {"BLOCK": 2}
    assert [(each["cause"], each["count"]) for each in json.loads((files / "failures.json").read_text())] == [
        ("needs N bytes", 2)
    ]
    pictures = {each.path for each in client.list_artifacts(parent.info.run_id)}
    assert pictures >= {"speedups.png", "convergence.png", "roofline.png", "timeline.png"}
    assert child.data.params["dtype"] == "float32"
    assert "        2 build_error: needs N bytes" in child.data.tags["mlflow.note.content"]
    note = parent.data.tags["mlflow.note.content"]
    assert (
        f"5.0   20.00x   1.20x  {child.info.run_name}" in note
        and f"{parent.info.run_id}/artifacts/speedups.png" in note
    )


def test_mlflow_alone_rebuilds_every_record_also_after_it_was_moved(command, store, mlflow_uri, tmp_path, monkeypatch):
    monkeypatch.setattr("farm.tracking.client._PAGE_SIZE", 2)
    monkeypatch.setattr("farm.tracking.writer._CAN_DRAW", False)  # as with mlflow-skinny
    writer = MlflowWriter(store, mlflow_uri)
    run = store.start_run("long", {})
    for name in ("a", "b", "c", "a"):
        store.add([trial(1, 5.0, name), final({1: 5.0, 2: 6.0}, name)], [workload(name)], run)
        writer.publish_pending()
    store.add(
        [revocation(workload=task("a").workload, candidate=digest({"BLOCK": 1})), {"id": "x", "kind": "future_kind"}]
    )
    store.end_run(run, "killed", {})
    writer.publish_pending()
    published = runs(mlflow_uri)
    assert sorted(each.info.status for each in published) == ["FINISHED"] * 4 + ["KILLED"]
    MlflowClient(mlflow_uri).delete_run(published[0].info.run_id)

    moved = shutil.copytree(store_file(mlflow_uri).parent, tmp_path / "moved") / "mlflow.db"
    shutil.rmtree(artifact_folder(mlflow_uri))
    assert "artifacts are not there" in command("merge", mlflow_uri).err
    monkeypatch.setattr("farm.cli.changes._publish", lambda *_: None)
    assert [command("merge", moved, "--json", "--tracking-uri", moved).json["added"] for _ in range(2)] == [10, 0]
    assert by_id(open_store()) == by_id(store) and open_store().winners() == store.winners()
    assert not Outbox(open_store()).pending_runs()  # records that came from this MLflow are not sent back to it


def test_a_publisher_that_dies_after_uploading_doubles_nothing(home_store, mlflow_uri, monkeypatch):
    run = home_store.start_run("nightly", {})
    home_store.add([trial(1, 5.0)], [workload()], run)
    with monkeypatch.context() as dying, pytest.raises(SystemExit):
        dying.setattr(Outbox, "mark_delivered", lambda *_: sys.exit())
        MlflowWriter(home_store, mlflow_uri).publish_pending()
    home_store.add([trial(2, 4.0)], run=run)
    MlflowWriter(home_store, mlflow_uri).publish_pending()
    assert len(runs(mlflow_uri)) == 2
    (archive,) = artifact_folder(mlflow_uri).rglob("*.jsonl")
    assert archive.read_text().count('"kind":"trial"') == 2


def test_a_live_campaign_keeps_its_records_from_another_users_mlflow(
    home_store, mlflow_uri, empty_mlflow_store, tmp_path
):
    elsewhere = f"sqlite:///{shutil.copy(empty_mlflow_store, tmp_path)}"
    run = home_store.start_run("nightly", {})
    MlflowWriter(home_store, mlflow_uri).publish_pending()
    home_store.add([trial(1, 5.0)], [workload()], run)
    for uri in (elsewhere, mlflow_uri):
        MlflowWriter(home_store, uri).publish_pending()
    assert (len(runs(elsewhere)), len(runs(mlflow_uri))) == (0, 2)


def test_a_failed_download_fails_a_pull_and_a_merge_keeps_the_rest(command, home_store, mlflow_uri, tmp_path):
    home_store.add([final({1: 5.0})], [workload()])
    MlflowWriter(home_store, mlflow_uri).publish_pending()
    client = MlflowClient(mlflow_uri)
    client.create_run(client.create_experiment("lost", "nowhere://bucket"), tags={"farm.run": "x"})
    pull = command("pull-database", "--from", mlflow_uri, "--hardware", CPU, "--out", tmp_path / "pulled")
    assert pull.status == 1 and "cannot fetch" in pull.err and not (tmp_path / "pulled").exists()
    assert command("merge", mlflow_uri, "--database", tmp_path / "other.db").status == 1
    assert open_store(str(tmp_path / "other.db")).winners() == home_store.winners()


@pytest.fixture
def mlflow_server(empty_mlflow_store):
    """Yields a server that has not been started yet."""
    pytest.importorskip("flask", reason="mlflow-skinny has no server")
    with ExitStack() as cleanup:
        yield cleanup.push(Mlflow(empty_mlflow_store))


def test_a_server_that_is_down_or_hangs_stops_nothing_and_is_caught_up_later(
    command, home_store, mlflow_server, tmp_path
):
    with_password = mlflow_server.uri.replace("//", "//user:hunter2@")
    with Publisher(home_store, with_password, timeout=TIMEOUT) as publisher:
        campaign(home_store, "outage")
    assert "refused" in publisher.problem and "hunter2" not in publisher.problem
    mlflow_server.start()
    with mlflow_server.paused(), Publisher(home_store, mlflow_server.uri, timeout=1) as publisher:
        pass
    assert "took over 1 s" in publisher.problem

    revoked = command("revoke", "--workload", "outage", "--tracking-uri", mlflow_server.uri)
    assert (revoked.status, revoked.err) == (0, "")
    (child,) = runs(mlflow_server.uri, "params.workload = 'outage'")
    assert child.info.status == "FINISHED" and child.info.artifact_uri.startswith("mlflow-artifacts:")
    command("pull-database", "--from", mlflow_server.uri, "--hardware", CPU, "--out", tmp_path / "pulled")
    (section,) = PulledFolder(tmp_path / "pulled").sections()
    assert [each.candidate for each in section.winners if each.workload["name"] == "outage"] == [{"BLOCK": 3}]
    assert f"{mlflow_server.uri}/#/experiments/" in command("ui", "--tracking-uri", mlflow_server.uri).out


def test_with_none_for_a_uri_the_records_wait_for_a_later_command(command, home_store, own_home):
    run = campaign(home_store)
    revoked = command("revoke", "--workload", "dense", "--tracking-uri", "none")
    assert (revoked.status, revoked.err) == (0, "")
    assert run in [each.id for each in Outbox(home_store).pending_runs()] and not list(own_home.glob("mlflow*"))
    assert "is none" in command("ui", "--tracking-uri", "none").err


def test_the_child_has_the_lowest_priority_and_dies_with_its_parent(home_store):
    script = """
from farm.database.store import open_store
from farm.tracking.publisher import Publisher
with Publisher(open_store()):
    input("ready\\n")
"""
    with psutil.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as parent:
        parent.stdout.readline()
        (child,) = parent.children()
        assert child.nice() == 19
        parent.kill()
    wait_until(lambda: is_gone(child))


@pytest.mark.parametrize(
    "uri", ["localhost:5000", "htp://host", "http://", "http://host:port", "./mlruns", "sqlite://"]
)
def test_a_malformed_uri_is_bad_input(home_store, uri):
    with pytest.raises(InputError):
        Publisher(home_store, uri)


def test_the_two_kinds_of_database_are_not_taken_for_each_other(home_store, mlflow_uri):
    with pytest.raises(InputError, match="not MLflow's"):
        Publisher(home_store, f"sqlite:///{home_store.name}")
    with pytest.raises(InputError, match="an MLflow store"):
        open_store(mlflow_uri, create=True)


def test_the_store_lies_in_a_home_whose_name_has_a_urls_special_characters(command, tmp_path, monkeypatch):
    home = tmp_path / "homes" / "what?a=%41 #1"
    monkeypatch.setenv("FARM_HOME", str(home))
    monkeypatch.delenv("MLFLOW_TRACKING_URI")
    open_store(str(tmp_path / "laptop.db"), create=True).add([final({1: 5.0})], [workload()])
    assert command("merge", tmp_path / "laptop.db").err == ""
    assert list(home.parent.iterdir()) == [home]
    assert (
        command("pull-database", "--from", home / "mlflow.db", "--out", tmp_path / "out", "--hardware", "cpu").status
        == 0
    )
