"""Tests a campaign beside another Ray job, under Ray's autoscaler, and with workers that hang."""

import json
import os
import shutil
import signal
import subprocess
from contextlib import closing

import pytest

from farm.database.store import open_store
from farm.hardware.cpu import cpu_class, usable_cores
from farm.worker.locks import DeviceLock
from tests.cluster.neighbour import Neighbour
from tests.hardware.test_gpus import DRIVER
from tests.support.clusters import Cluster, wait_until
from tests.support.servers import is_gone
from tests.support.toys import logged_checks, toy

pytestmark = pytest.mark.slow

SEES = "import os\n\ndef gpu():\n    return os.environ['CUDA_VISIBLE_DEVICES']\n"


@pytest.fixture
def start(farm):
    """Returns a function that starts a campaign. One that is still running when the test ends is stopped."""
    drivers = []

    def start(*entries, options=(), **settings):
        drivers.append(farm.start("tune", farm.campaign(*entries, **settings), "--json", *options))
        return drivers[-1]

    yield start
    for driver in drivers:
        driver.send_signal(signal.SIGINT)
        driver.wait()


@pytest.fixture
def neighbour(cluster, farm, tmp_path):
    """Adds a node with two cores and two GPUs that are not there, and starts another job on the cluster."""
    if len(usable_cores()) < 2 or not shutil.which("cc"):
        pytest.skip("it needs two cores and a C compiler")
    compiler = ["cc", "-shared", "-fPIC", "-xc", "-", "-DINIT_STATUS=0", "-o", tmp_path / "libcuda.so.1"]
    subprocess.run([*compiler, "-Wl,-soname,libcuda.so.1"], input=DRIVER, text=True, check=True)
    variables = {"LD_LIBRARY_PATH": str(tmp_path), "CUDA_VISIBLE_DEVICES": "MIG-a,MIG-b", "TOY_FAKES_GPU": "1"}
    cluster.add_node("shared", cpus=2, gpus=2, RAY_OVERRIDE_LABELS='{"name": "shared"}', **variables)
    cluster.join(farm).environment["TOY_FAKES_GPU"] = "1"
    with closing(Neighbour(cluster)) as job:
        yield job
    cluster.kill_node("shared")


def read_until(driver, text):
    """Returns the first line of the driver's progress that has this text."""
    lines = []
    for line in driver.stderr:
        if text in line:
            return line
        lines.append(line)
    pytest.fail("".join(lines))


def finish(driver):
    stdout, stderr = driver.communicate()
    assert driver.returncode == 0, stderr
    return json.loads(stdout)


def test_a_campaign_and_another_job_never_run_on_each_others_gpus_or_cores(cluster, farm, neighbour, start):
    (farm.folder / "sees.py").write_text(SEES)
    on_gpu, on_cores = farm.folder / "gpu_log", farm.folder / "cpu_log"
    first, second = neighbour("hold", "first", 1, 1), neighbour("hold", "second", 0, 1)
    driver = start(
        toy("gpu", hardware="cuda", count=24, seconds=0.1, function="sees.py:gpu", check_log=str(on_gpu)),
        toy("wide", threads=2, count=24, seconds=0.1, check_log=str(on_cores)),
    )
    waiting = read_until(driver, "whose GPUs are held by other Ray jobs")
    assert f"{cpu_class(2)}, whose CPUs are held by other Ray jobs" in waiting
    assert neighbour("free")["CPU"] == 3, "a campaign that waits holds nothing"
    wait_until(lambda: not [each for each in cluster.processes("shared") if each.info["name"].startswith("ray::Work")])

    released = neighbour("release", "second")
    wait_until(lambda: logged_checks(on_gpu))
    third = neighbour("hold", "third", 1, 1)  # it gets these once the GPU's task has ended, while the campaign goes on
    assert driver.poll() is None
    checks = logged_checks(on_gpu)
    assert len({check.n for check in checks}) == 24
    assert [*{check.cpus for check in checks}] == second["gpus"] == third["gpus"] != first["gpus"]
    assert all(released < check.start < check.end < third["since"] for check in checks)

    neighbour("release", "third")
    released = neighbour("release", "first")
    wait_until(lambda: logged_checks(on_cores))
    fourth = neighbour("hold", "fourth", 1, 0)
    assert finish(driver)["outcomes"] == {"ok": 48}
    assert all(released < check.start < check.end < fourth["since"] for check in logged_checks(on_cores))
    (key,) = {each["workload"] for each in farm.records() if each["name"] == "gpu"}
    assert [open_store(farm.database).workloads([key])[key]["definition"]["function"]] == second["gpus"]


def test_the_cluster_grows_for_a_campaign_and_shrinks_while_it_has_work_of_another_class(farm, start):
    level = cpu_class().features[0]
    if level not in ("avx2", "avx512"):
        pytest.skip("no resource stands for this CPU")
    group = {"resources": {"CPU": 1, level: 1, "object_store_memory": 100 << 20}, "node_config": {}, "max_workers": 4}
    keys = {"available_node_types": {"cpu": group | {"min_workers": 0}}, "max_workers": 4, "idle_timeout_minutes": 0.05}
    with closing(Cluster(dashboard=False, autoscaling=keys, FARM_HARDWARE="cpu")) as cluster:
        # It may have the same core as a node that is added, and would keep that locked while it is at its gate.
        cluster.add_node("standing", FARM_HARDWARE="interpreter", FARM_LOCKS=str(farm.folder / "locks"))
        cluster.join(farm)
        gate = farm.folder / "gate"
        with closing(Neighbour(cluster)) as other_job:
            sizes = set()

            def added_nodes():
                sizes.add(count := sum(level in node for node in other_job("nodes")))
                return count

            driver = start(
                toy("grows", hardware=level, count=96, gate=str(gate)),
                toy("lasts", hardware="interpreter", gate=str(farm.folder / "last_gate")),
                max_slots=2,
                timeouts={"run": 600},
                options=["--wait", 5],
            )
            wait_until(lambda: added_nodes() == 2 or driver.poll() is not None)
            wait_until(lambda: "CPU" not in other_job("free") or driver.poll() is not None)
            gate.touch()
            wait_until(lambda: not added_nodes())
            assert driver.poll() is None
            assert [final["name"] for final in farm.records("final")] == ["grows"]
            (farm.folder / "last_gate").touch()
            assert finish(driver)["outcomes"] == {"ok": 104}
        assert max(sizes) == 2


def test_a_frozen_worker_loses_its_batches_but_a_slow_one_or_one_that_waits_for_a_lock_does_not(cluster, farm, start):
    def worker():
        (process,) = (each for each in cluster.processes("cpu-node") if each.info["name"].startswith("ray::Worker"))
        return process

    gate = farm.folder / "gate"
    cluster.join(farm).environment["FARM_SILENT_SECONDS"] = "3"
    with DeviceLock([f"core-{core.identity}" for core in usable_cores()], exclusive=True):
        driver = start(toy("slow", count=24, seconds=0.1, gate=str(gate)), timeouts={"run": 600})
        read_until(driver, "waiting for another campaign's device locks on cpu-node")
        frozen = worker()
    for _ in range(2):
        read_until(driver, "1 of 1 slots busy")  # seconds apart, while the first candidate is at the gate
    gate.touch()
    wait_until(lambda: farm.records("trial"))
    assert worker() == frozen
    os.kill(frozen.pid, signal.SIGSTOP)
    assert finish(driver)["outcomes"] == {"ok": 24}
    assert sorted(each["candidate"]["n"] for each in farm.records("trial")) == list(range(24))
    assert is_gone(frozen)
