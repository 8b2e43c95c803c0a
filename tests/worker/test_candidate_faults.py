"""Runs one campaign on a private cluster, in which candidates and searches fail in every way that they can."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest

from farm.database.store import open_store
from tests.support.clusters import marked_processes, wait_until
from tests.support.commands import Farm
from tests.support.toys import logged_checks, outcomes, toy

pytestmark = pytest.mark.slow

IN_BUILD = {1: "build_hang", 2: "build_segfault", 3: "build_raise", 4: "build_too_big", 5: "build_exit"}
IN_RUN = {1: "hang", 2: "segfault", 3: "raise", 4: "too_big", 5: "wrong"}


@pytest.fixture(scope="module")
def campaign(tmp_path_factory, empty_mlflow_store):
    folder = tmp_path_factory.mktemp("faults")
    farm = Farm(folder, f"sqlite:///{shutil.copy(empty_mlflow_store, folder)}")
    checks = farm.folder / "check_log"
    file = farm.campaign(
        toy("builds", faults=IN_BUILD, fastest=2, untuned="segfault", timeouts={"build": 1.5}),
        toy("runs", faults=IN_RUN, fastest=5, has_breakdown=True, timeouts={"run": 1.5}, check_log=str(checks)),
        toy("leaks", faults=dict.fromkeys(range(5), "leak"), count=12, fastest=11, check_log=str(checks)),
        toy("search-raises", task_fault="raise"),
        toy("search-crashes", task_fault="segfault"),
        toy("search-is-barren", task_fault="barren"),
        toy("uncheckable", task_fault="uncheckable"),
        toy("disputed", count=1, faults={0: "disagreement"}),
        toy("all-wrong", count=2, faults={0: "wrong", 1: "wrong"}),
        toy("follower", after="runs", untuned="ok"),
        toy("elsewhere", hardware="cpu-power9-vsx-4t"),
    )
    result = farm("tune", file, "--json", status=1)
    winners = {each["workload"]: each for each in farm.json("show")}
    return SimpleNamespace(
        farm=farm, result=result, records=farm.records(), checks=logged_checks(checks), winners=winners
    )


def test_build_faults_become_records(campaign):
    failures = {1: "timeout", 2: "crash", 3: "build_error", 4: "out_of_resources", 5: "build_error"}
    assert outcomes(campaign.records, "builds") == dict.fromkeys(range(8), "ok") | failures
    assert campaign.winners["builds"]["candidate"] == {"n": 0}


def test_run_faults_become_records_and_never_win(campaign):
    failures = {1: "timeout", 2: "crash", 3: "run_error", 4: "out_of_resources", 5: "wrong"}
    assert outcomes(campaign.records, "runs") == dict.fromkeys(range(8), "ok") | failures
    assert campaign.winners["runs"]["candidate"] == {"n": 6}
    assert any("SIGSEGV" in each.get("error", "") for each in campaign.records if each.get("name") == "runs")


def test_hangs_and_crashes_are_retried_once_in_a_new_child(campaign):
    pids = {n: [each.pid for each in campaign.checks if (each.toy, each.n) == ("runs", n)] for n in IN_RUN}
    assert [len(set(pids[n])) for n in IN_RUN] == [len(pids[n]) for n in IN_RUN] == [2, 2, 1, 1, 1]
    assert pids[3] != pids[4], "an error may be sticky"


def test_a_final_times_the_untuned_form_and_goes_on_without_one_that_crashes(campaign):
    untuned = {each["name"]: each.get("untuned") for each in campaign.records if each["kind"] == "final"}
    assert (untuned["follower"]["microseconds"], untuned["builds"], untuned["runs"]) == (200, None, None)


def test_a_leaking_child_is_replaced(campaign):
    first_pass = [each.pid for each in campaign.checks if each.toy == "leaks"][:5]
    assert len(set(first_pass)) > 1
    assert set(outcomes(campaign.records, "leaks").values()) == {"ok"}


@pytest.mark.parametrize(
    ("task", "reason"),
    [
        ("search-raises", "no such luck"),
        ("search-crashes", "SIGSEGV"),
        ("search-is-barren", "found no candidate"),
        ("uncheckable", "all zero"),
        ("disputed", "two answers"),
        ("all-wrong", "2 wrong"),
    ],
)
def test_a_task_with_no_winner_says_why(campaign, task, reason):
    (line,) = (line for line in campaign.result.stderr.splitlines() if line.startswith(f"farm: {task} on "))
    assert reason in line
    assert task not in campaign.winners


def test_only_a_disagreement_is_recorded_against_a_tasks_winners(campaign):
    assert [(each["reason"], "disputed" in each) for each in campaign.farm.records("revocation")] == [
        ("two answers", True)
    ]


def test_a_missing_class_is_reported_by_name(campaign):
    assert "no worker for cpu-power9-vsx-4t" in campaign.result.stderr


def test_a_task_gets_the_winners_that_it_waits_for(campaign):
    assert campaign.winners["follower"]["candidate"] == {"n": 6}


def test_stdout_is_one_json_value_that_counts_each_candidate_once(campaign):
    summary = json.loads(campaign.result.stdout)
    assert summary["measured"] == sum(summary["outcomes"].values()) == 8 + 8 + 12 + 2 + 8
    assert summary["reused"] == 0


def test_workers_of_a_private_cluster_have_the_real_home(campaign):
    key = campaign.winners["runs"]["workload_key"]
    workload = open_store(campaign.farm.database, create=False).workloads([key])[key]
    assert workload["definition"]["home"] == str(Path.home())


def test_mlflow_takes_every_kind_of_failure(campaign):
    assert "Results: farm ui" in campaign.result.stderr and "not up to date" not in campaign.result.stderr


def test_no_process_is_left(campaign):
    assert wait_until(lambda: not marked_processes("FARM_DATABASE", campaign.farm.database), seconds=20)


def test_a_trial_that_passes_has_a_breakdown_if_its_task_asks_for_one(campaign):
    trials = [each for each in campaign.records if each["kind"] == "trial"]
    found = {(x["name"], x["candidate"]["n"]): x["breakdown"] for x in trials if "breakdown" in x}
    assert found == {("runs", 0): {"half": 52.5}, ("runs", 6): {"half": 50.5}, ("runs", 7): {"half": 51}}
