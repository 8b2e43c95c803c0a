"""Tests campaigns on a running Ray cluster."""

import json
import re
import signal
import subprocess
import sys
from collections import Counter
from itertools import pairwise

import pytest

from farm.driver.trials import TOO_DISTURBED
from farm.hardware.cpu import cpu_class
from tests.support import readme
from tests.support.clusters import REPOSITORY, STORAGE_VARIABLES, wait_until
from tests.support.toys import logged_checks, outcomes, toy

pytestmark = pytest.mark.slow

ONE_THREAD = cpu_class(1).name
SUBMITS_JOBS = True


@pytest.fixture
def farm(farm, cluster):
    return cluster.join(farm)


def submit(cluster, farm, *command, options=()):
    runtime = json.dumps({"env_vars": {name: farm.environment[name] for name in STORAGE_VARIABLES}})
    job = ["--runtime-env-json", runtime, *options]
    return cluster.ray("job", "submit", *job, "--", *command, cwd=farm.folder, timeout=400)


def farm_children(cluster, node):
    """Returns a node's fork servers and their children."""
    return [process for process in cluster.processes(node) if "farm.worker.fork_server" in str(process.info["cmdline"])]


def test_ray_job_submit_measures_each_record_on_its_own_class(cluster, farm):
    (farm.folder / "jobs").mkdir()
    (farm.folder / "jobs" / "kernels.py").write_text((REPOSITORY / "jobs" / "kernels.py").read_text())
    farm.campaign(
        {"op": "dense", "shapes": [{"m": 8, "n": 48, "k": 16}]},
        {"triton": "kernels.py:run_matmul", "shapes": [{"m": 16, "n": 32, "k": 32}]},
        hardware=["cpu", "interpreter"],
        budget={"trials": 3},
        file="jobs/quickstart.yaml",
    )
    words = readme.command("ray job submit")
    job = submit(cluster, farm, *words[words.index("--") + 1 :], options=words[3 : words.index("--")])
    assert job.returncode == 0, job.stdout + job.stderr
    assert "The results lie on" in job.stdout
    places = Counter((each["kind"], each["tuner"], each["hardware"], each["node"]) for each in farm.records())
    assert places == {
        ("trial", "metaschedule", ONE_THREAD, "cpu-node"): 3,
        ("final", "metaschedule", ONE_THREAD, "cpu-node"): 1,
        ("trial", "triton", "interpreter", "interpreter-node"): 3,
        ("final", "triton", "interpreter", "interpreter-node"): 1,
    }
    farm("pull-database", "--out", "winners", "--hardware", "cpu", "--hardware", "interpreter")
    report = farm("verify", "winners", "--campaign", "jobs/quickstart.yaml").stdout
    assert report.count("right;") == 2, report


def test_nodes_lists_classes_and_says_why_a_node_is_unusable(farm):
    nodes = farm.json("nodes")
    assert [(each["node"], each["hardware"]) for each in nodes if not each["problem"]] == [
        ("cpu-node", ONE_THREAD),
        ("interpreter-node", "interpreter"),
    ]
    assert ["none of its CPUs" in each["problem"] for each in nodes if each["problem"]] == [True]


def test_a_waiting_campaign_says_why_it_gave_up_a_node(cluster, farm):
    cluster.add_node("misconfigured", FARM_HARDWARE="abacus")
    driver = farm.start("tune", farm.campaign(toy("a"), threads=64), "--wait", 1)
    try:
        told = next((line for line in driver.stderr if "was not used" in line), "")
        later = driver.stderr.readline() + driver.stderr.readline()
    finally:
        driver.send_signal(signal.SIGINT)
        driver.communicate()
        cluster.kill_node("misconfigured")
    assert "abacus" in told
    assert "no worker for cpu yet" in later and "was not used" not in later


def test_running_again_measures_only_what_is_new(farm):
    def tune(most_finals, **keys):
        summary = farm.json("tune", farm.campaign(toy("a", **keys), toy("b", budget={"trials": 3})))
        undisturbed_finals = [each for each in farm.records("final") if each.get("slowdown", 1) < TOO_DISTURBED]
        return summary["measured"], summary["reused"], len(undisturbed_finals) <= most_finals

    assert tune(2, count=5, fastest=9) == (8, 0, True)
    assert tune(3, count=6, fastest=9) == (1, 8, True)
    assert tune(3, count=6, fastest=9) == (0, 9, True)
    assert tune(4, count=6, fastest=9, reference="edited", faults={5: "wrong"}) == (6, 3, True)
    assert {each["workload"]: each["candidate"] for each in farm.json("show")} == {"a": {"n": 4}, "b": {"n": 0}}


def test_an_entry_that_only_a_worker_can_see_is_bad_fails_alone(farm):
    result = farm("tune", farm.campaign(toy("fine"), toy("broken", task_fault="bad_input")), status=1)
    assert "campaign.yaml:4: workloads[1]" in result.stderr
    assert "it launches nothing" in result.stderr
    assert [each["workload"] for each in farm.json("show")] == ["fine"]


def test_a_stopped_driver_resumes_without_measuring_anything_stored(cluster, farm):
    checks = farm.folder / "check_log"
    file = farm.campaign(toy("long", count=120, fastest=119, seconds=0.03, check_log=str(checks)))

    # Each of these starts a driver, yields, and then stops it.
    def by_signal(number):
        driver = farm.start("tune", file)
        yield
        driver.send_signal(number)
        driver.communicate()
        assert driver.returncode == (130 if number == signal.SIGINT else -number)

    def by_ray_job_stop():
        submit(cluster, farm, "farm", "tune", str(file), options=["--no-wait", "--submission-id", "stopped"])
        yield
        assert cluster.ray("job", "stop", "stopped").returncode == 0

    stored = set()
    for interruption in (by_signal(signal.SIGINT), by_signal(signal.SIGKILL), by_ray_job_stop()):
        checks.unlink(missing_ok=True)
        next(interruption)
        wait_until(lambda stored=stored: len(farm.records("trial")) > len(stored))
        next(interruption, None)
        wait_until(lambda: not farm_children(cluster, "cpu-node"), seconds=60)
        assert not stored & {each.n for each in logged_checks(checks)} or len(farm.records("trial")) == 120
        stored = set(outcomes(farm.records(), "long"))
    summary = farm.json("tune", file)
    assert (summary["reused"], summary["measured"]) == (len(stored), 120 - len(stored))
    assert sorted(each["candidate"]["n"] for each in farm.records("trial")) == list(range(120))


def test_work_moves_from_killed_workers_and_nodes_to_one_that_joins(cluster, farm):
    checks = farm.folder / "check_log"
    entry = toy("long", count=100, seconds=0.1, check_log=str(checks), hardware="interpreter")
    driver = farm.start("tune", farm.campaign(entry), "--json")
    wait_until(lambda: farm.records("trial"))
    (worker,) = (each for each in cluster.processes("interpreter-node") if each.info["name"].startswith("ray::Worker"))
    orphans = farm_children(cluster, "interpreter-node")
    worker.kill()
    wait_until(lambda: not set(orphans) & set(cluster.processes("interpreter-node")), seconds=30)
    before = len(farm.records("trial"))
    wait_until(lambda: len(farm.records("trial")) > before)
    cluster.kill_node("interpreter-node")
    wait_until(lambda: not farm_children(cluster, "interpreter-node"), seconds=60)
    cluster.add_node("interpreter-node", FARM_HARDWARE="interpreter", FARM_NODE="newcomer")
    stdout, stderr = driver.communicate()
    assert driver.returncode == 0, stderr
    assert json.loads(stdout)["outcomes"] == {"ok": 100}
    trials = farm.records("trial")
    assert sorted(each["candidate"]["n"] for each in trials) == list(range(100))
    assert {each["node"] for each in trials} == {"interpreter-node", "newcomer"}


def test_one_task_is_split_across_nodes_and_searchers_and_toolchains_stay_apart(cluster, farm, tmp_path):
    cluster.add_node("twin", 2, FARM_HARDWARE="cpu")
    cluster.add_node("triplet", FARM_HARDWARE="cpu")
    cluster.add_node("upgraded", FARM_HARDWARE="cpu", TOY_VERSION="2")
    task = toy("split", count=160, seconds=0.015, searchers=8, searcher_log=str(tmp_path / "searchers"))
    try:
        farm("tune", farm.campaign(task, threads=1))
    finally:
        for node in ("twin", "triplet", "upgraded"):
            cluster.kill_node(node)
    trials = farm.records("trial")
    places = {(each["toolchain"]["toy"], each["node"]) for each in trials}
    assert places == {("1", "cpu-node"), ("1", "twin"), ("1", "triplet"), ("2", "upgraded")}
    assert Counter((each["toolchain"]["toy"], each["candidate"]["n"]) for each in trials) == {
        (toolchain, n): 1 for toolchain in "12" for n in range(160)
    }
    assert sorted((tmp_path / "searchers").read_text().split()) == ["0", "0", "1"]


def test_another_toolchains_winner_is_not_served_but_tried_first(farm):
    file = farm.campaign(toy("old", count=20, fastest=17), threads=1)
    farm("tune", file, "--address", "local", TOY_VERSION="0")
    assert "toy 0" in farm("pull-database", "--out", "winners", status=1).stderr
    farm("tune", farm.campaign(toy("old", count=20, fastest=17), budget={"trials": 1}))
    assert [each["candidate"] for each in farm.records("trial") if each["toolchain"] == {"toy": "1"}] == [{"n": 17}]


def test_two_campaigns_take_turns_on_one_core(farm):
    farm.environment["FARM_TURN_SECONDS"] = "0.5"
    checks = farm.folder / "check_log"
    endless = farm.start(
        "tune", farm.campaign(toy("a", count=10_000, seconds=0.03, check_log=str(checks)), file="a.yaml")
    )
    wait_until(lambda: logged_checks(checks))
    farm("tune", farm.campaign(toy("b", count=48, seconds=0.03, check_log=str(checks)), file="b.yaml"))
    endless.send_signal(signal.SIGINT)
    endless.communicate()
    in_order = sorted(logged_checks(checks), key=lambda each: each.start)
    assert len({each.cpus for each in in_order}) == 1
    assert all(earlier.end <= later.start for earlier, later in pairwise(in_order))
    assert re.search("ba+b", "".join(each.toy for each in in_order))
    assert len(outcomes(farm.records(), "b")) == 48


def test_timings_are_repeated_when_a_node_turns_slow(farm):
    checks = farm.folder / "check_log"
    driver = farm.start("tune", farm.campaign(toy("noisy", count=40, seconds=0.06, check_log=str(checks))))
    wait_until(lambda: len(logged_checks(checks)) >= 10)
    command = ["taskset", "-c", logged_checks(checks)[0].cpus, sys.executable, "-c", "while True: pass"]
    busy_loops = [subprocess.Popen(command) for _ in range(4)]
    wait_until(lambda: len(logged_checks(checks)) >= 26)
    for busy_loop in busy_loops:
        busy_loop.kill()
        busy_loop.wait()
    driver.communicate()
    assert driver.returncode == 0
    trials, disturbed = farm.records("trial"), {each.n for each in logged_checks(checks)[17:26]}
    assert len(trials) == 40
    assert all("repeats" in each or "slowdown" in each for each in trials if each["candidate"]["n"] in disturbed)
    stayed_disturbed = "slowdown" in trials[-1]
    assert stayed_disturbed or max(Counter(each.n for each in logged_checks(checks) if each.n > 8).values()) > 1
