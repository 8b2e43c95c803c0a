"""Tests the cluster that `farm tune` starts for itself."""

import ipaddress
import os
import signal
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from farm.cluster.session import ray_session
from farm.errors import FarmError
from tests.support.clusters import marked_processes, wait_until
from tests.support.commands import Farm
from tests.support.toys import logged_checks, toy

pytestmark = pytest.mark.slow


@pytest.fixture
def farm(tmp_path, mlflow_uri):
    """Publishes to MLflow, since that takes another process, which must end too."""
    return Farm(tmp_path, mlflow_uri)


def is_loopback(address):
    parsed = ipaddress.ip_address(address.ip)
    return (getattr(parsed, "ipv4_mapped", None) or parsed).is_loopback


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_it_stays_on_loopback_and_ends_with_its_driver(farm, number):
    checks = farm.folder / "check_log"
    file = farm.campaign(toy("stuck", faults={1: "hang"}, check_log=str(checks)))
    driver = farm.start("tune", file, TMPDIR=str(farm.folder))
    wait_until(lambda: len(logged_checks(checks)) == 2)
    processes = marked_processes("FARM_DATABASE", farm.database)
    sockets = [each for process in processes for each in process.info["net_connections"] or ()]
    assert sockets
    assert [each for each in sockets if not all(map(is_loopback, filter(None, (each.laddr, each.raddr))))] == []
    assert 52365 not in [each.laddr.port for each in sockets], "a cluster that starts later needs it for its jobs"
    (server,) = (process.info["environ"] for process in processes if process.info["name"] == "gcs_server")
    assert (server["RAY_USAGE_STATS_ENABLED"], server["RAY_AUTH_MODE"]) == ("0", "token")
    assert (Path(server["HOME"]) / "ray_bootstrap_config.yaml").exists(), "or Ray asks cloud metadata addresses"
    if number == signal.SIGINT:
        os.killpg(driver.pid, number)  # as a terminal does
    else:
        driver.kill()
    _, stderr = driver.communicate()
    assert "Traceback" not in stderr
    assert wait_until(lambda: not marked_processes("FARM_DATABASE", farm.database), seconds=60)
    wait_until(lambda: not list(farm.folder.glob("farm-worker-*")), seconds=30)


@pytest.mark.parametrize(("number", "moment"), [(signal.SIGTERM, "gcs_server"), (signal.SIGKILL, "agent.py")])
def test_a_signal_while_it_starts_leaves_nothing_behind(farm, number, moment):
    driver = farm.start("tune", farm.campaign(toy("stuck", faults={1: "hang"})))

    def homes_at_that_moment():
        started = psutil.Process(driver.pid).children(recursive=True)
        with suppress(psutil.Error):
            return [each.environ()["HOME"] for each in started if any(moment in word for word in each.cmdline()[:3])]

    home = wait_until(homes_at_that_moment)[0]
    assert "farm-ray-" in home
    driver.send_signal(number)
    driver.communicate()
    wait_until(lambda: not Path(home).exists() and not marked_processes("FARM_DATABASE", farm.database), seconds=30)


def test_hardware_that_this_machine_lacks_is_named_before_anything_starts(farm):
    result = farm("tune", farm.campaign(toy("wide", threads=4096)), status=1)
    assert "no worker for cpu with 4096 threads" in result.stderr
    assert not (farm.folder / "farm.db").exists()


def test_a_cluster_that_does_not_start_is_a_plain_error(monkeypatch):
    def time_out(**options):
        raise TimeoutError("the node timed out during startup")

    monkeypatch.setattr("ray.init", time_out)
    monkeypatch.setattr("ray.shutdown", lambda: None)
    with pytest.raises(FarmError, match="cannot start a private Ray cluster: the node timed out"), ray_session(None):
        pass
