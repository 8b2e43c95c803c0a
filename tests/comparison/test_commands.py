"""`farm compare` and `farm optimize`, around programs that launch nothing."""

import shlex
import signal
import sqlite3
import sys
import time
from contextlib import closing
from types import SimpleNamespace

import psutil
import pytest

from farm.comparison.optimizing import Workspace, has_failed
from farm.comparison.running import Program
from farm.driver.progress import Summary
from farm.runtime.folder import write_folder
from farm.tracking.uris import artifact_folder


@pytest.fixture(autouse=True)
def _in_a_folder_with_winners(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_folder("winners", [])


@pytest.mark.slow
def test_the_comparison_reaches_mlflow_and_no_secret_does(command, own_home, mlflow_uri, tmp_path, monkeypatch):
    monkeypatch.setenv("MY_SETTING", "hunter2-variable")
    (tmp_path / "app.py").write_text("import os, sys; print(sys.argv, os.environ['MY_SETTING'])")
    program = ["env", "A=hunter2-assigned", sys.executable, "app.py", "hunter2-argument"]
    result = command("compare", "--database", "winners", "--json", "--tracking-uri", mlflow_uri, "--", *program)
    assert result.status == 0 and result.json["significant"] is False and "Nothing to gain here" in result.err
    assert (result.json["hits"], result.json["misses"], result.json["basis"]) == (0, 0, "whole")

    store = mlflow_uri.removeprefix("sqlite:///")
    with closing(sqlite3.connect(store)) as mlflow, closing(sqlite3.connect(own_home / "farm.db")) as ours:
        ((run,),) = mlflow.execute("select run_uuid from runs where name = 'compare app.py'")
        metrics = dict(mlflow.execute("select key, value from metrics where run_uuid = ?", [run]))
        stored = "".join([*mlflow.iterdump(), *ours.iterdump()])
    assert metrics["speedup"] == pytest.approx(result.json["speedup"]) and run in result.err
    summary = artifact_folder(mlflow_uri) / run / "artifacts" / "summary.json"
    assert "Nothing to gain here" in summary.read_text() and "hunter2" not in stored + summary.read_text()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("compare --database nowhere -- touch ran", "nowhere is not a pulled folder"),
        ("compare --database winners -- app.py", "no such program"),
        ("compare --database winners --rounds 1 -- touch ran", "--rounds"),
        ("compare --database winners --tracking-uri nonsense -- touch ran", "not an MLflow tracking URI"),
        ("optimize --out out --minutes 0 -- touch ran", "above 0"),
        ("optimize --out out --minutes nan -- touch ran", "above 0"),
        ("optimize --out . -- touch ran", "this farm did not write"),
        ("optimize --out winners/manifest.json -- touch ran", "is a file"),
    ],
)
def test_bad_input_is_refused_before_the_program_runs(command, tmp_path, arguments, message):
    result = command(*shlex.split(arguments))
    assert result.status == 2 and message in result.err and not (tmp_path / "ran").exists()


def test_optimize_finds_nothing_to_gain_in_a_program_that_launches_nothing(command):
    result = command("optimize", "--out", "out", "--json", "--", "echo", "not JSON")
    assert result.status == 0 and result.json["verdict"].startswith("Nothing to gain here")
    assert [result.json[key] for key in ("speedup", "significant", "hits", "misses")] == [1, False, 0, 0]


@pytest.mark.parametrize(
    ("script", "message"), [("echo broken; exit 3", "status 3 while it was being captured"), ("sleep 600", "stopped")]
)
def test_optimize_stops_at_a_program_that_fails_or_hangs(command, tmp_path, script, message):
    (tmp_path / "winners" / "campaign.yaml").write_text(mine := "workloads: [{op: dense}]  # mine\n")
    result = command("optimize", "--out", "winners", "--timeout", "1", "--", "sh", "-c", script)
    assert result.status == 1 and message in result.err and (tmp_path / "winners/campaign.yaml").read_text() == mine


@pytest.mark.parametrize(
    ("error", "others", "expected"),
    [("uncheckable: all zero", [], False), ("uncheckable: all zero", ["no node"], True), ("no candidate", [], True)],
)
def test_an_uncheckable_task_is_no_failure_of_optimize(error, others, expected):
    tasks = [SimpleNamespace(error=each) for each in (None, error)]
    assert has_failed(Summary(tasks, 1, [error, *others])) == expected


def test_two_commands_do_not_share_a_folder(command, tmp_path):
    with Workspace(tmp_path / "out", Program(["true"], 60)).opened():
        result = command("optimize", "--out", "out", "--", "true")
    assert result.status == 2 and "another `farm optimize`" in result.err


@pytest.mark.parametrize(
    ("budget", "minutes", "expected"),
    [("{}", None, (None, 5)), ("{trials: 7}", None, (7, None)), ("{trials: 7, minutes: 9}", 2, (7, 2))],
)
def test_the_users_budget_holds_unless_minutes_are_given(tmp_path, budget, minutes, expected):
    entry = "{op: dense, shapes: {m: 8, n: 8, k: 8}}"
    (tmp_path / "campaign.yaml").write_text(f"budget: {budget}\nworkloads: [{entry}]\n")
    (item,) = Workspace(tmp_path, Program(["true"], 60)).plan(minutes).items
    assert (item.budget.trials, item.budget.minutes) == expected


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "number"), [("compare --database", signal.SIGINT), ("optimize --out", signal.SIGTERM)]
)
def test_a_signal_ends_the_program_and_leaves_nothing_behind(farm, tmp_path, name, number):
    (scratch := tmp_path / "scratch").mkdir()
    script = "sleep 600 & echo $! > draft; mv draft rank; wait"
    process = farm.start(*name.split(), "winners", "--", "sh", "-c", script, TMPDIR=str(scratch))
    while not (tmp_path / "rank").exists():
        assert process.poll() is None
        time.sleep(0.05)
    rank = psutil.Process(int((tmp_path / "rank").read_text()))
    process.send_signal(number)
    _, errors = process.communicate()
    assert process.returncode == 130 and "Stopped" in errors and "Traceback" not in errors
    assert not rank.is_running() or rank.status() == psutil.STATUS_ZOMBIE
    assert not list(scratch.iterdir()) and not list(tmp_path.glob("winners/.campaign*"))


def test_a_capture_is_repeated_once_the_command_or_its_code_has_changed(tmp_path):
    def workspace(*arguments):
        return Workspace(tmp_path / "winners", Program([sys.executable, "src/app.py", *arguments], 60))

    (tmp_path / "src").mkdir()
    for name in ("src/app.py", "src/model.py", "winners/campaign.yaml"):
        (tmp_path / name).write_text("# first")
    workspace()._state.write_bytes(workspace()._fingerprint())
    assert workspace().is_captured and not workspace("--batch", "2").is_captured
    (tmp_path / "src/model.py").write_text("# second")
    assert not workspace().is_captured


def test_a_capture_is_repeated_for_a_changed_package_or_without_jit(tmp_path):
    def workspace(jit=True):
        return Workspace(tmp_path / "winners", Program([sys.executable, "-m", "app.train"], 60), jit)

    (tmp_path / "app/layers").mkdir(parents=True)
    for name in ("app/train.py", "app/layers/norm.py", "winners/campaign.yaml"):
        (tmp_path / name).write_text("# first")
    workspace()._state.write_bytes(workspace()._fingerprint())
    assert workspace().is_captured and not workspace(jit=False).is_captured
    (tmp_path / "app/layers/norm.py").write_text("# second")
    assert not workspace().is_captured
