"""Starts real Ray clusters that stay on loopback and report nothing."""

import json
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
STORAGE_VARIABLES = ("FARM_HOME", "FARM_DATABASE", "MLFLOW_TRACKING_URI")
_FAKE_HEAD = "f" * 51 + "00000"
_FAKE_PROVIDER = {
    "RAY_FAKE_CLUSTER": "1",
    "RAY_enable_autoscaler_v2": "1",
    "RAY_CLOUD_INSTANCE_ID": _FAKE_HEAD,
    "RAY_OVERRIDE_NODE_ID_FOR_TESTING": _FAKE_HEAD,
    "AUTOSCALER_UPDATE_INTERVAL_S": "1",
}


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
    while True:
        before = time.thread_time()
        if result := condition():
            return result
        assert time.monotonic() < deadline, f"gave up waiting for {condition}"
        time.sleep(max(0.05, 8 * (time.thread_time() - before)))  # so that asking takes little from what is awaited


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

    def __init__(self, dashboard=True, autoscaling=None, **variables):
        """With `autoscaling`, the keys of an autoscaler's config, Ray's fake provider adds and removes nodes."""
        self.folder = Path(tempfile.mkdtemp(prefix="farm-test-", dir="/tmp"))
        self.environment = with_toy_tuner(os.environ | quiet_environment(self.folder))
        self.environment["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        self.address, self.dashboard = f"127.0.0.1:{free_port()}", f"http://127.0.0.1:{free_port()}"
        self.nodes = {}
        head = ["--head", f"--port={self.address.split(':')[1]}", f"--temp-dir={self.folder}", "--num-cpus=0"]
        head += [f"--include-dashboard={dashboard}", f"--dashboard-port={self.dashboard.split(':')[2]}"]
        head += [f"--ray-client-server-port={free_port()}", f"--dashboard-agent-listen-port={free_port()}"]
        head += ["--num-gpus=0", f"--object-store-memory={128 << 20}", "--min-worker-port=0", "--max-worker-port=0"]
        head.append("--include-log-monitor=false")  # it polls the logs, only to print them in the drivers
        if autoscaling:
            head.append(f"--autoscaling-config={self._write_autoscaling_config(autoscaling)}")
        self._start("head", [*RAY, "start", "--block", *head], variables | (_FAKE_PROVIDER if autoscaling else {}))

    def add_node(self, name, cpus=1, gpus="", **variables):
        command = [sys.executable, "-m", "tests.support.ray_node", self.address, str(cpus), str(gpus)]
        try:
            self._start(name, command, variables)
        except AssertionError:  # now and then, beside another test, Ray gives up on starting a node
            self.kill_node(name)
            self._start(name, command, variables)

    def join(self, farm):
        """Has a user's commands run on this cluster, with the user's own home and databases. Returns the user."""
        farm.environment = self.environment | {name: farm.environment[name] for name in STORAGE_VARIABLES}
        farm.environment["RAY_ADDRESS"] = self.address
        return farm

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

    def _write_autoscaling_config(self, keys):
        """Writes what `ray.cluster_utils.AutoscalingCluster` would, which stops every other Ray on the machine."""
        # It is named as an external provider, since Ray's wheel lacks the defaults of the type "fake_multinode".
        module = "ray.autoscaler._private.fake_multi_node.node_provider.FakeMultiNodeProvider"
        provider = {"type": "external", "module": module, "gcs_address": self.address, "head_node_id": _FAKE_HEAD}
        provider |= dict.fromkeys(["use_node_id_as_ip", "disable_node_updaters", "launch_multiple"], True)
        provider["disable_launch_config_check"] = True
        config = {"cluster_name": "test", "provider": provider, "head_node_type": "ray.head.default", "auth": {}}
        config |= {"upscaling_speed": 10, "file_mounts": {}, "cluster_synced_files": [], **keys}
        commands = ["initialization", "setup", "head_setup", "worker_setup", "head_start_ray", "worker_start_ray"]
        config |= {f"{name}_commands": [] for name in commands}
        head = {"resources": {"CPU": 0}, "node_config": {}, "max_workers": 0}
        config["available_node_types"] = {"ray.head.default": head, **keys["available_node_types"]}
        (self.folder / "autoscaling.json").write_text(json.dumps(config))
        return self.folder / "autoscaling.json"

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
