"""Tests the cluster that `farm tune` starts for itself."""

import ipaddress
import os
import signal
from pathlib import Path

import pytest

from tests.support.clusters import marked_processes, wait_until
from tests.support.toys import logged_checks, toy

pytestmark = pytest.mark.slow


def is_loopback(address):
    parsed = ipaddress.ip_address(address.ip)
    return (getattr(parsed, "ipv4_mapped", None) or parsed).is_loopback


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_it_stays_on_loopback_and_ends_with_its_driver(farm, number):
    checks = farm.folder / "check_log"
    driver = farm.start("tune", farm.campaign(toy("stuck", faults={1: "hang"}, check_log=str(checks))))
    wait_until(lambda: len(logged_checks(checks)) == 2)
    processes = marked_processes("FARM_DATABASE", farm.database)
    sockets = [each for process in processes for each in process.info["net_connections"] or ()]
    assert sockets
    assert [each for each in sockets if not all(map(is_loopback, filter(None, (each.laddr, each.raddr))))] == []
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


def test_hardware_that_this_machine_lacks_is_named_before_anything_starts(farm):
    result = farm("tune", farm.campaign(toy("wide", threads=4096)), status=1)
    assert "no worker for cpu with 4096 threads" in result.stderr
    assert not (farm.folder / "farm.db").exists()
