"""Makes faults as a campaign advances, and repairs what the product cannot: nodes, servers, links and the driver."""

import random
import sys
import time
from collections import Counter
from contextlib import suppress

import psutil

from benchmarks.faults.testbed import ACTOR_TITLE, FORK_SERVER, NODES, SILENT_SECONDS, command_line
from farm.passwords import redact

# Of every 200 faults. Those that are cheap to recover from are the most common, as they are in use.
SHARES = {
    "kill_child": 44,
    "kill_worker": 26,
    "kill_node": 10,
    "kill_driver": 12,
    "kill_postgres": 12,
    "kill_mlflow": 4,
    "freeze_worker": 20,
    "freeze_child": 10,
    "partition_node": 20,
    "partition_servers": 10,
    "skew_clock": 32,
}
TRIALS_PER_FAULT = 8  # a batch
_MOST_DRIVER_STOPS, _STALL_SECONDS = 10, 600
_LONG_PARTITION_SECONDS = 20  # after which Ray has given the node up


def schedule(faults, chance):
    """Returns the kind of each fault, in a random order that spreads every kind over the whole campaign."""
    counts = {kind: -(-share * faults // sum(SHARES.values())) for kind, share in SHARES.items()}
    turns = [((turn + chance.random()) / count, kind) for kind, count in counts.items() for turn in range(count)]
    return [kind for _, kind in sorted(turns)]


class Chaos:
    """Has a method for each kind of fault, which returns False if there is nothing to do it to at the moment."""

    def __init__(self, testbed, repairers, seed):
        self._bed, self._repairers, self._chance = testbed, repairers, random.Random(seed)
        self._repairs = {}  # by the host or server that is down
        self.made, self.stops, self.nodes_given_up = Counter(), [], 0

    def run(self, kinds):
        """Makes the faults in `kinds`. Returns when the campaign has succeeded, stalled or stopped itself too often.

        A fault is due after each batch of new records. The gate holds the campaign back while it is two faults ahead,
        so every fault meets work under way, and the campaign need be no longer than that.
        """
        bed, acknowledged, last_progress = self._bed, 0, time.monotonic()
        bed.start_driver()
        while (status := bed.driver.poll()) != 0 and len(self.stops) < _MOST_DRIVER_STOPS:
            if status is not None:
                if status != -9:
                    self.stops.append(redact(bed.driver.log.read_text().strip().splitlines()[-1]))
                self.await_repairs("postgres", "servers")
                bed.start_driver()
            self._replace_nodes_that_left()
            if (count := len(bed.acknowledged())) > acknowledged:
                acknowledged, last_progress = count, time.monotonic()
            if time.monotonic() > last_progress + _STALL_SECONDS:
                self.stops.append("the campaign has stalled")
                return
            due = acknowledged // TRIALS_PER_FAULT - self.made.total()
            bed.set_gate(is_open=due < 2 or not kinds)
            if due > 0 and (kind := next((kind for kind in kinds if getattr(self, kind)()), None)):
                kinds.remove(kind)
                self.made[kind] += 1
                print(f"fault {self.made.total()}: {kind}, at {acknowledged} records", file=sys.stderr, flush=True)
            time.sleep(0.3)

    def await_repairs(self, *names):
        for name in set(names or self._repairs) & set(self._repairs):
            self._repairs.pop(name).result()

    def kill_child(self):
        return self._signal(self._on_nodes(FORK_SERVER), psutil.Process.kill)

    def kill_worker(self):
        return self._signal(self._on_nodes(ACTOR_TITLE), psutil.Process.kill)

    def kill_driver(self):
        with suppress(psutil.Error):
            return self._signal(psutil.Process(self._bed.driver.pid).children(), psutil.Process.kill)
        return False

    def freeze_child(self):
        return self._signal(self._on_nodes(FORK_SERVER), psutil.Process.suspend)

    def freeze_worker(self):
        """Stops a worker: for good, or until about when the driver gives it up, so that its replies come late."""

        def freeze(process):
            process.suspend()
            if self.made["freeze_worker"] % 2:
                self._repairers.submit(_after, self._chance.uniform(0.8, 2) * SILENT_SECONDS, process.resume)

        return self._signal(self._on_nodes(ACTOR_TITLE), freeze)

    def kill_node(self):
        if name := self._sound_node():
            self._bed.kill_node(name)
            self._repair(name, self._downtime(), self._bed.start_node, name)
        return bool(name)

    def kill_postgres(self):
        return self._kill_server("postgres")

    def kill_mlflow(self):
        return self._kill_server("mlflow")

    def partition_node(self):
        """Cuts a node off: briefly, until the driver has given its worker up, or every fourth time until Ray has."""
        if name := self._sound_node():
            is_long = self.made["partition_node"] % 4 == 1
            self._partition(name, _LONG_PARTITION_SECONDS if is_long else self._chance.uniform(0.2, 2) * SILENT_SECONDS)
        return bool(name)

    def partition_servers(self):
        if is_up := self._is_up("servers"):
            self._partition("servers", self._downtime())
        return is_up

    def skew_clock(self):
        """Makes the clock of the driver's host or of a node jump, to between a minute and a year from the truth."""
        offset = self._chance.choice([-1, 1]) * round(60 * 525_600 ** self._chance.random())
        self._bed.set_clock(self._chance.choice(["head", *NODES]), offset)
        return True

    def _kill_server(self, name):
        if is_up := self._is_up(name):
            server = getattr(self._bed, name)
            server.kill()
            self._repair(name, self._downtime(), server.start)
        return is_up

    def _partition(self, name, seconds):
        self._bed.network.set_connected(name, False)
        self._repair(name, seconds, self._bed.network.set_connected, name, True)

    def _replace_nodes_that_left(self):
        for name in NODES:
            if self._is_up(name) and self._bed.has_left(name):
                self.nodes_given_up += 1
                self._bed.kill_node(name)
                self._repair(name, 0, self._bed.start_node, name)

    def _sound_node(self):
        return self._chance.choice(list(filter(self._is_up, NODES)) or [None])

    def _is_up(self, name):
        if name in self._repairs and self._repairs[name].done():
            self.await_repairs(name)
        return name not in self._repairs

    def _on_nodes(self, mark):
        return [process for name in NODES for process in self._bed.processes(name) if mark in command_line(process)]

    def _signal(self, processes, send):
        with suppress(IndexError, psutil.NoSuchProcess):
            send(self._chance.choice([each for each in processes if each.status() != psutil.STATUS_STOPPED]))
            return True
        return False

    def _downtime(self):
        return self._chance.uniform(0.5, 5)

    def _repair(self, name, seconds, repair, *arguments):
        self._repairs[name] = self._repairers.submit(_after, seconds, repair, *arguments)


def _after(seconds, function, *arguments):
    time.sleep(seconds)
    function(*arguments)
