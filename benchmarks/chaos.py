"""Kills children, workers, nodes, the driver, PostgreSQL and MLflow during one campaign, and audits what is left.

    python -m benchmarks.chaos [--seed 0] [--kills 54] [--real-trials 16]

Every kill is a SIGKILL. The seed fixes their order and the downtimes. A record is acknowledged once the driver's
recorder has returned from taking it; the driver then notes it in a journal of its own, which the audit trusts
instead of the database. Prints one JSON line, and exits 1 unless it says `"passed": true`.
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil
import yaml

from farm.canonical import digest
from farm.database.store import open_store
from farm.passwords import redact
from farm.tracking.reader import read_mlflow
from tests.support.clusters import Cluster, marked_processes
from tests.support.servers import Mlflow, Postgres

SHARES = {"child": 22, "worker": 12, "node": 5, "driver": 6, "postgres": 6, "mlflow": 3}
TOY_TASKS, TRIALS_PER_KILL = 4, 24
LAST_KILL_AT = 0.75  # of the budget
ACTOR_TITLE, FORK_SERVER = "ray::WorkerActor", "farm.worker.fork_server"  # in the command lines of workers and children

JOURNALLING_FARM = """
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


def schedule(kills, chance):
    """Returns the kind of each kill, in a random order that spreads every kind over the whole campaign."""
    counts = {kind: -(-share * kills // sum(SHARES.values())) for kind, share in SHARES.items()}
    turns = [((turn + chance.random()) / count, kind) for kind, count in counts.items() for turn in range(count)]
    return [kind for _, kind in sorted(turns)]


def workloads(kills, real_trials):
    """Returns the campaign's entries. The toy candidates take 150 ms, and a few are wrong or crash by themselves."""
    trials = kills * TRIALS_PER_KILL // TOY_TASKS
    faults = {trials // 4: "wrong", trials // 2: "segfault", trials - 2: "build_raise"}
    toy = {"count": trials + 10, "fastest": trials, "seconds": 0.15, "faults": faults, "budget": {"trials": trials}}
    dense = {"op": "dense", "shapes": [{"m": 64, "n": 128, "k": 128}], "budget": {"trials": real_trials}}
    toys = [{"name": f"toy-{number}", "toy": f"toy-{number}", **toy} for number in range(TOY_TASKS)]
    return [{"name": "dense", **dense}] * bool(real_trials) + toys


def command_line(process):
    with suppress(psutil.Error):
        return " ".join(process.cmdline())
    return ""


def add_node(cluster, name):
    """Adds a node, with retries: Ray gives one 30 s to start, which a busy machine may miss."""
    for _ in range(3):
        with suppress(AssertionError):
            return cluster.add_node(name)
        cluster.kill_node(name)
    cluster.add_node(name)


class Drivers:
    """Starts the same `farm tune` command as often as needed, and keeps each run's output and journal."""

    def __init__(self, folder, cluster, variables):
        self._folder, self._arguments = folder, ["tune", folder / "chaos.yaml", "--json", "--address", cluster.address]
        self._environment = cluster.environment | variables | {"CHAOS_DRIVER": str(folder)}
        self.started, self.process = 0, None

    def start(self):
        self.started += 1
        journal = {"CHAOS_JOURNAL": str(self._file("journal"))}
        with self._file("out").open("w") as out, self._file("log").open("w") as log:
            command = [sys.executable, "-c", JOURNALLING_FARM, *self._arguments]
            self.process = subprocess.Popen(command, env=self._environment | journal, stdout=out, stderr=log)

    def output(self, kind):
        return self._file(kind).read_text()

    def acknowledged(self):
        """Returns the digest of each record that any run has journalled, by its id."""
        whole_lines = (line for file in self._folder.glob("*.journal") for line in file.read_text().split("\n")[:-1])
        return {identity: content for line in whole_lines for identity, content in json.loads(line).items()}

    def processes(self):
        return marked_processes("CHAOS_DRIVER", str(self._folder))

    def close(self):
        for process in self.processes():
            with suppress(psutil.Error):
                process.kill()

    def _file(self, kind):
        return self._folder / f"{self.started}.{kind}"


class Chaos:
    """Kills things as the campaign progresses, and brings nodes, servers and the driver back."""

    def __init__(self, cluster, drivers, servers, repairers, seed):
        self._cluster, self._drivers, self._servers = cluster, drivers, servers
        self._repairers, self._seed, self._chance, self._repairs = repairers, seed, random.Random(seed), {}
        self.nodes, self.dead_nodes = ["node-0", "node-1"], []
        self.kills, self.stops = Counter(), []

    def run(self, kinds, budget):
        """Makes the kills in `kinds`. Returns when the campaign has succeeded, or has stopped by itself too often."""
        trials_apart = LAST_KILL_AT * budget / len(kinds)
        self._drivers.start()
        while (status := self._drivers.process.poll()) != 0 and len(self.stops) < 10:
            if status is not None:
                if status != -9:
                    self.stops.append(redact(self._drivers.output("log").strip().splitlines()[-1]))
                self.await_repair("postgres")
                self._drivers.start()
            acknowledged = len(self._drivers.acknowledged())
            is_due = acknowledged > trials_apart * (self.kills.total() + 0.5)
            if is_due and (kind := next(filter(self._kill, kinds), None)):
                kinds.remove(kind)
                self.kills[kind] += 1
                print(f"kill {self.kills.total()}: {kind}, at {acknowledged} of {budget}", file=sys.stderr, flush=True)
            time.sleep(0.3)

    def await_repair(self, *kinds):
        for kind in set(kinds) & set(self._repairs):
            self._repairs.pop(kind).result()

    def _kill(self, kind):
        """Kills one thing of this kind. Returns False if there is none to kill at the moment."""
        if kind in self._repairs and not self._repairs[kind].done():
            return False
        self.await_repair(kind)
        if kind == "driver":
            return self._kill_one([psutil.Process(self._drivers.process.pid)])
        if kind in ("child", "worker"):
            mark = FORK_SERVER if kind == "child" else ACTOR_TITLE
            processes = (process for node in self.nodes for process in self._cluster.processes(node))
            return self._kill_one([process for process in processes if mark in command_line(process)])
        if kind == "node":
            self.dead_nodes.append(self.nodes.pop(0))
            self._cluster.kill_node(self.dead_nodes[-1])
            self.nodes.append(f"node-{len(self.dead_nodes) + 1}")
            self._repair_later(kind, add_node, self._cluster, self.nodes[-1])
        else:
            self._servers[kind].kill()
            self._repair_later(kind, self._servers[kind].start)
        return True

    def _kill_one(self, processes):
        with suppress(IndexError, psutil.NoSuchProcess):
            self._chance.choice(processes).kill()
            return True
        return False

    def _repair_later(self, kind, repair, *arguments):
        downtime = random.Random(f"{self._seed} {kind} {self.kills[kind]}").uniform(0.5, 5)
        self._repairs[kind] = self._repairers.submit(lambda: (time.sleep(downtime), repair(*arguments)))


def audit_records(records, acknowledged, budgets, winners):
    """Counts the records that were lost or stored twice, and checks that each budget was spent exactly."""
    contents = {record["id"]: digest(record) for record in records}
    trials = [record for record in records if record["kind"] == "trial"]
    tried = Counter((trial["name"], digest(trial["candidate"])) for trial in trials)
    # A finalist that fails in its final gets a second trial, which says so.
    passed = Counter((trial["name"], digest(trial["candidate"])) for trial in trials if trial["outcome"] == "ok")
    # A final on a disturbed device is held again by the next run, on purpose.
    finals = Counter(record["name"] for record in records if record["kind"] == "final" and "slowdown" not in record)
    repeats = [count - 1 - (passed[key] == 1 and count == 2) for key, count in tried.items()]
    return {
        "acknowledged": len(acknowledged),
        "stored": len(records),
        "lost": sum(contents.get(identity) != content for identity, content in acknowledged.items()),
        "doubled": len(records) - len(contents) + sum(repeats) + finals.total() - len(finals),
        "budget": sum(budgets.values()),
        "trials": len(tried),
        "budget_met": Counter(name for name, _ in tried) == budgets,
        "tasks_without_winner": len(set(budgets) - {each.record["name"] for each in winners if each.winner}),
        "outcomes": Counter(trial["outcome"] for trial in trials),
    }


def audit_mlflow(uri, records):
    """Counts the records that MLflow lacks or has twice, and the runs that it still shows as running."""
    published = Counter(item.body for item in read_mlflow(uri) if hasattr(item, "id"))
    contents = {digest(json.loads(body)) for body in published}
    from mlflow import MlflowClient

    client = MlflowClient(uri)
    runs = client.search_runs([client.get_experiment_by_name("farm").experiment_id], max_results=50_000)
    return {
        "mlflow_missing": sum(digest(record) not in contents for record in records),
        "mlflow_doubled": published.total() - len(published),
        "mlflow_runs_left_open": sum(run.info.status == "RUNNING" for run in runs),
    }


def processes_left(cluster, chaos, drivers):
    """Returns the command lines of what should have ended: drivers, killed nodes, and all workers and children."""
    deadline = time.monotonic() + 90
    while True:
        left = drivers.processes() + [process for node in chaos.dead_nodes for process in cluster.processes(node)]
        on_live_nodes = [command_line(process) for node in chaos.nodes for process in cluster.processes(node)]
        lines = [line for line in on_live_nodes if FORK_SERVER in line or ACTOR_TITLE in line]
        if not (lines := lines + list(map(command_line, left))) or time.monotonic() > deadline:
            return [line[:200] for line in lines]
        time.sleep(1)


def run(options, folder, stack):
    started = time.monotonic()
    kinds = schedule(options.kills, random.Random(options.seed))
    entries = workloads(len(kinds), options.real_trials)
    budgets = {entry["name"]: entry["budget"]["trials"] for entry in entries}
    (folder / "chaos.yaml").write_text(yaml.safe_dump({"hardware": "cpu", "workloads": entries}))
    postgres, mlflow = stack.enter_context(Postgres()), stack.enter_context(Mlflow())
    cluster = Cluster(dashboard=False)
    stack.callback(cluster.close)
    database = postgres.new_database()
    variables = {"FARM_HOME": str(folder / "home"), "FARM_DATABASE": database, "MLFLOW_TRACKING_URI": mlflow.uri}
    drivers = Drivers(folder, cluster, variables)
    stack.callback(drivers.close)
    servers, repairers = {"postgres": postgres, "mlflow": mlflow}, stack.enter_context(ThreadPoolExecutor(3))
    chaos = Chaos(cluster, drivers, servers, repairers, options.seed)
    for node in chaos.nodes:
        add_node(cluster, node)

    chaos.run(kinds, sum(budgets.values()))
    chaos.await_repair(*SHARES)
    drivers.start()  # once more, with no kills: it has nothing to measure, and completes what MLflow missed
    measured_again = json.loads(drivers.output("out"))["measured"] if drivers.process.wait() == 0 else None

    store = open_store(database)
    records = list(store.records())
    result = {"seed": options.seed, "kills": chaos.kills.total(), "killed": chaos.kills, "driver_stops": chaos.stops}
    result |= audit_records(records, drivers.acknowledged(), budgets, store.winners())
    result |= audit_mlflow(mlflow.uri, records)
    result |= {"measured_again": measured_again, "processes_left": processes_left(cluster, chaos, drivers)}
    faults = ["lost", "doubled", "tasks_without_winner", "processes_left", *(key for key in result if "mlflow" in key)]
    is_clean = not any(map(result.get, faults)) and all("the database" in stop for stop in chaos.stops)
    passed = is_clean and result["budget_met"] and measured_again == 0 and not kinds
    return result | {"seconds": round(time.monotonic() - started), "passed": passed}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--kills", type=int, default=54, help="at least; the campaign grows with them")
    parser.add_argument("--real-trials", type=int, default=16, help="of a dense layer, tuned by MetaSchedule")
    parser.add_argument("--logs", type=Path, help="a new folder in which to keep the drivers' output and journals")
    options = parser.parse_args()
    with ExitStack() as stack:
        folder = (options.logs or Path(stack.enter_context(tempfile.TemporaryDirectory()), "chaos")).absolute()
        folder.mkdir(parents=True)
        result = run(options, folder, stack)
    print(json.dumps(result))
    sys.exit(not result["passed"])


if __name__ == "__main__":
    main()
