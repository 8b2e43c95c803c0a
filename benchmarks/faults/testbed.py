"""Runs a Ray head, worker nodes and servers on hosts made of Linux namespaces, which have no route to anything else."""

import ctypes
import json
import os
import secrets
import struct
import sys
from contextlib import suppress

import psutil

from tests.deploy.hosts import Network
from tests.support.clusters import marked_processes, wait_until
from tests.support.servers import Mlflow, Postgres

NODES = ("node-0", "node-1")
ACTOR_TITLE, FORK_SERVER = "ray::WorkerActor", "farm.worker.fork_server"  # in the command lines of workers and children
GATE = "/tmp/gate"  # on each node; no candidate is checked while it is missing
SILENT_SECONDS = 5
_CLONE_NEWNET = 0x40000000

# Limits of a minute are cut to seconds, or the run would mostly wait for them.
_SHORT_LIMITS = {
    "FARM_SILENT_SECONDS": str(SILENT_SECONDS),
    "RAY_health_check_period_ms": "1000",
    "RAY_health_check_timeout_ms": "2000",
    "RAY_health_check_failure_threshold": "4",
}

# Linux has no namespace for the wall clock, so each Python process on a host adds that host's offset itself.
_SKEWED_CLOCK = """
import mmap, os, struct, time

with open(os.path.join(os.path.dirname(__file__), "offset"), "rb") as file:
    offset, true_ns = mmap.mmap(file.fileno(), 8, prot=mmap.PROT_READ), time.time_ns
time.time_ns = lambda: true_ns() + struct.unpack("q", offset)[0] * 10**9
time.time = lambda: time.time_ns() / 1e9
"""

_JOURNALLING_FARM = """
import json, os
from farm.canonical import digest
from farm.cli.main import main
from farm.database.recorder import Recorder

add, journal = Recorder.add_rows, open(os.environ["CHAOS_JOURNAL"], "a")

def add_and_note(self, records, *rest):
    add(self, records, *rest)
    print(json.dumps({row.id: digest(json.loads(row.body)) for row in records}), file=journal, flush=True)

Recorder.add_rows = add_and_note
main()
"""


def command_line(process):
    with suppress(psutil.Error):
        return " ".join(process.cmdline())
    return ""


def kill(processes):
    for process in processes:
        with suppress(psutil.Error):
            process.kill()


class Testbed:
    """Holds the hosts. This process joins the network of the servers' host, and starts the servers there."""

    def __init__(self, folder, stack):
        self._run = secrets.token_hex(8)
        variables = {"RAY_AUTH_TOKEN": secrets.token_hex(32), **_SHORT_LIMITS}
        self.network = Network(folder, ["head", "servers", *NODES], variables)
        stack.callback(self.network.close)
        self.hosts = {name: self.network.add_host(name) for name in self.network.addresses}
        for host in self.hosts.values():
            host.write({"clock/sitecustomize.py": _SKEWED_CLOCK, "clock/offset": "\0" * 8})
            host.environment["PYTHONPATH"] += f"{os.pathsep}{host.home}/clock"
        with open(f"/proc/{self.hosts['servers'].pid}/ns/net") as namespace:
            if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), _CLONE_NEWNET):
                raise OSError(ctypes.get_errno(), "cannot join the servers' network")
        address = self.network.addresses["servers"]
        self.postgres, self.mlflow = stack.enter_context(Postgres(address)), stack.enter_context(Mlflow(host=address))
        self.database = self.postgres.new_database()
        self._nodes, self.dead_nodes, self._starts = {}, [], 0  # a node is its mark, and its `ray start`
        self.drivers, self.driver = [], None
        self._start_ray("head", "--head", "--port=6379", "--num-cpus=0", "--include-dashboard=false")

    def start_node(self, name):
        """Starts a node with a core of its own. It tries again, since Ray gives a start only 30 s."""
        cpus = sorted(os.sched_getaffinity(0))
        pinned = ["taskset", "-c", str(cpus[NODES.index(name) % len(cpus)])]
        for _ in range(5):
            if self._start_ray(name, "--address=head:6379", "--num-cpus=1", prefix=pinned):
                return
            self.kill_node(name)
        raise RuntimeError(f"{name} does not start")

    def has_left(self, name):
        """Says whether a node's Ray has ended by itself, as it does once the head has given it up."""
        return self._nodes[name][1].poll() is not None

    def kill_node(self, name):
        """Kills a node as a preemption would, except that the worker's child processes get no signal."""
        kill([process for process in self.processes(name) if FORK_SERVER not in command_line(process)])
        self.dead_nodes.append(self._nodes[name][0])

    def processes(self, name):
        return marked_processes("CHAOS_MARK", self._nodes[name][0])

    def start_driver(self):
        """Starts the same `farm tune` command as ever, with a journal of its own."""
        variables = {"FARM_DATABASE": self.database, "MLFLOW_TRACKING_URI": self.mlflow.uri}
        variables |= {"CHAOS_JOURNAL": f"{len(self.drivers)}.journal", "CHAOS_MARK": f"{self._run}-driver"}
        arguments = ["tune", "chaos.yaml", "--json", "--address=head:6379", "--wait=10"]
        self.driver = self.hosts["head"].start(sys.executable, "-c", _JOURNALLING_FARM, *arguments, **variables)
        self.drivers.append(self.driver)

    def acknowledged(self):
        """Returns the digest of each record that any driver has journalled, by its id."""
        journals = self.hosts["head"].path(".").glob("*.journal")
        whole_lines = (line for file in journals for line in file.read_text().split("\n")[:-1])
        return {identity: content for line in whole_lines for identity, content in json.loads(line).items()}

    def set_clock(self, name, offset):
        with self.hosts[name].path("clock/offset").open("r+b") as file:
            file.write(struct.pack("q", offset))

    def set_gate(self, is_open):
        for gate in (self.hosts[name].path(GATE) for name in NODES):
            gate.touch() if is_open else gate.unlink(missing_ok=True)

    def left_behind(self):
        """Returns what should be gone: drivers, killed nodes, and all workers with their children and folders."""
        marks = [f"{self._run}-driver", *self.dead_nodes]
        left = [command_line(process) for mark in marks for process in marked_processes("CHAOS_MARK", mark)]
        for name in NODES:
            lines = map(command_line, self.processes(name))
            left += [line for line in lines if FORK_SERVER in line or ACTOR_TITLE in line]
            left += [f"{name}: {folder.name}" for folder in self.hosts[name].path("/tmp").glob("farm-worker-*")]
        return [line[:200] for line in left]

    def _start_ray(self, name, *options, prefix=()):
        self._starts += 1
        mark, address = f"{self._run}-{self._starts}", self.network.addresses[name]
        command = [*prefix, "ray", "start", "--block", f"--node-ip-address={address}", *options]
        process = self.hosts[name].start(*command, f"--object-store-memory={128 << 20}", CHAOS_MARK=mark)
        self._nodes[name] = (mark, process)
        wait_until(lambda: "Ray runtime started" in process.log.read_text() or process.poll() is not None, 300)
        return process.poll() is None
