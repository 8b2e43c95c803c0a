"""Starts real Ray clusters that stay on loopback and report nothing."""

import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

from farm.cluster.session import quiet_environment

RAY = [sys.executable, "-m", "ray.scripts.scripts"]
REPOSITORY = Path(__file__).parents[2]
TOY_TUNER = Path(__file__).parent / "plugin"


def with_toy_tuner(environment):
    """Returns the environment with the toy tuner and this repository on Python's path."""
    paths = [str(TOY_TUNER), str(REPOSITORY), *filter(None, [environment.get("PYTHONPATH")])]
    # Without SPT_NOENV, Ray's process titles overwrite the variables that `marked_processes` reads.
    return environment | {"PYTHONPATH": os.pathsep.join(paths), "SPT_NOENV": "1"}


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def wait_until(condition, seconds=180):
    """Returns the first true result of `condition`, or fails after `seconds`."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {condition}"
        time.sleep(0.05)
    return result


def marked_processes(variable, value):
    """Returns the live processes that have inherited a variable, which are exactly those that a test has caused."""
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.environ().get(variable) == value and process.status() != psutil.STATUS_ZOMBIE:
                process.info = process.as_dict(["name", "cmdline", "environ", "net_connections"])  # before it ends
                found.append(process)
    return found


class Cluster:
    """Runs a Ray head with no CPUs of its own, to which `add_node` adds worker nodes."""

    def __init__(self, dashboard=True):
        self.folder = Path(tempfile.mkdtemp(prefix="farm-test-", dir="/tmp"))
        self.environment = with_toy_tuner(os.environ | quiet_environment(self.folder))
        self.environment["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        self.address, self.dashboard = f"127.0.0.1:{free_port()}", f"http://127.0.0.1:{free_port()}"
        self.nodes = {}
        head = ["--head", f"--port={self.address.split(':')[1]}", f"--temp-dir={self.folder}", "--num-cpus=0"]
        head += [f"--include-dashboard={dashboard}", f"--dashboard-port={self.dashboard.split(':')[2]}"]
        head += [f"--ray-client-server-port={free_port()}", f"--dashboard-agent-listen-port={free_port()}"]
        head += ["--num-gpus=0", f"--object-store-memory={128 << 20}", "--min-worker-port=0", "--max-worker-port=0"]
        self._start("head", [*RAY, "start", "--block", *head], {})

    def add_node(self, name, cpus=1, **variables):
        self._start(name, [sys.executable, "-m", "tests.support.ray_node", self.address, str(cpus)], variables)

    def processes(self, name):
        return marked_processes("FARM_TEST_NODE", f"{self.folder}/{name}")

    def kill_node(self, name):
        """Kills a node as a preemption would, except that the worker's child processes get no signal."""
        node = self.nodes.pop(name)
        with suppress(ProcessLookupError):
            os.killpg(node.pid, signal.SIGKILL)
        node.wait()

    def ray(self, *arguments, **options):
        """Runs a `ray` command on this cluster."""
        environment = self.environment | {"RAY_API_SERVER_ADDRESS": self.dashboard}
        return subprocess.run([*RAY, *arguments], env=environment, capture_output=True, text=True, **options)

    def close(self):
        for name in reversed(list(self.nodes)):
            self.kill_node(name)
        for process in marked_processes("HOME", str(self.folder)):
            with suppress(psutil.Error):
                process.kill()
        shutil.rmtree(self.folder, ignore_errors=True)

    def _start(self, name, command, variables):
        log = self.folder / f"{name}.log"
        marks = {"FARM_NODE": name, "FARM_TEST_NODE": f"{self.folder}/{name}", "PYTHONUNBUFFERED": "1"}
        with log.open("w") as output:
            node = self.nodes[name] = subprocess.Popen(
                command,
                env=self.environment | marks | variables,
                stdout=output,
                stderr=output,
                process_group=0,
            )
        wait_until(lambda: "Ray runtime started" in log.read_text() or node.poll() is not None)
        assert node.poll() is None, log.read_text()
