"""Measures the driver's records per second and its memory, with workers that make up timings and run nothing.

    python benchmarks/growth_driver.py [--trials 100000] [--tasks 200] [--slots 32] [--traces] [--database URL]

The driver, Ray, the database and the publishing to MLflow are the real ones. All tasks stay open until the end, as
under a `minutes` budget where none converges, the worst case for memory. The driver gets one core, and the
worker, which stands for other machines, the rest. Ends with a JSON line for a tenth of the trials and
tasks, and one for all.
"""

import argparse
import gc
import json
import math
import os
import random
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

from farm.api import tune
from farm.canonical import digest
from farm.cluster.actor import WorkerActor
from farm.cluster.session import ray_session
from farm.database.store import open_store
from farm.driver import budget
from farm.hardware.cpu import Core, cpu_class
from farm.hardware.slots import Inventory
from farm.records.types import stamp
from farm.tuners.protocol import Site
from farm.tuners.registry import tuner_named
from farm.worker.node import Results, WorkerNode

TOY_TUNER = str(Path(__file__).parents[1] / "tests" / "support" / "plugin")
CPUS = sorted(os.sched_getaffinity(0))
TRACE = json.loads((Path(__file__).parent / "data" / "dense-trace.json").read_text())


def pin(cpus):
    """Pins every thread of this process."""
    for thread in psutil.Process().threads():
        with suppress(ProcessLookupError):
            os.sched_setaffinity(thread.id, cpus)


def numbered_candidate(number, is_trace):
    if not is_trace:
        return {"n": number, "BLOCK_M": 128, "BLOCK_N": 64, "BLOCK_K": 32, "num_warps": 4, "num_stages": 3}
    return {"n": number, "trace": TRACE}


def timing():
    microseconds = round(random.lognormvariate(5, 0.5), 4)
    return {"samples": [microseconds] * 3, "microseconds": microseconds}


def record_fields(task, slot, kind):
    """Returns the fields that trials and finals share."""
    return {
        **{key: task.workload[key] for key in ("tuner", "name", "shape")},
        "kind": kind,
        "workload": task.workload["key"],
        "hardware": slot.hardware.name,
        "toolchain": tuner_named("toy").toolchain(slot.hardware),
        "check": task.check,
        "cache": "warm",
        "node": "replay",
        "device": slot.device,
        "campaign": "growth",
    }


class ReplayNode:
    """Has WorkerNode's methods, and answers each at once: with numbered candidates, and with random times."""

    def __init__(self, is_trace):
        self._is_trace, self._proposed = is_trace, {}

    def discover(self, tuner, hardware, request):
        return tuner_named(tuner).discover(request, Site(hardware, Path(), Path()))

    def propose(self, task, hardware, knowledge, results, count, index):
        key = task.workload["key"]
        first = len(knowledge.trials) if knowledge else self._proposed[key]
        self._proposed[key] = first + count
        return [numbered_candidate(number, self._is_trace) for number in range(first, first + count)]

    def measure(self, task, slot, candidates, best, is_eager):
        trials = [{"candidate": each, "outcome": "ok", **timing()} for each in candidates]
        context = record_fields(task, slot, "trial")
        return Results([stamp() | context | trial for trial in trials], 0)

    def final(self, task, slot, finalists, incumbents):
        ranked = [{"candidate": each, "stock": False, **timing()} for each in finalists]
        final = {"finalists": ranked, "baseline": None, "rivals": sorted(map(digest, finalists))}
        return Results([stamp() | record_fields(task, slot, "final") | final], 0)

    def warm_up(self, *_):
        pass

    hold = release = close = warm_up


def replay_actor(slots, is_trace, cpus):
    """Returns the class that replaces WorkerActor. It runs on `cpus`."""

    class ReplayActor(WorkerActor):
        """Offers `slots` one-thread slots that do not exist, and answers with a ReplayNode."""

        def probe(self, *_):
            return Inventory("replay", cpu_class(1), tuple(Core(cpu, cpu, 0) for cpu in range(slots)), ())

        def start(self, *_):
            pin(cpus)
            gc.disable()
            self._node = ReplayNode(is_trace)
            return False

        def call(self, function, *arguments):
            if getattr(WorkerNode, function.__name__, None) is function:
                function = getattr(ReplayNode, function.__name__)
            return function(self._node, *arguments)

    return ReplayActor


class Gauge:
    """Reads the clocks and the driver's memory, twice a second as the live display would."""

    def __init__(self, cpu):
        self.readings, self._next, self._cpu = [], 0, cpu

    def __call__(self, describe):
        if not self.readings:  # only now, or Ray's processes and the publisher would inherit it
            pin([self._cpu])
        if time.monotonic() >= self._next:
            self._next = time.monotonic() + 0.5
            self.read(sum(task.trials for task in describe().tasks))

    def read(self, trials):
        megabytes = psutil.Process().memory_info().rss / 2**20
        self.readings.append({"trials": trials, "wall": time.monotonic(), "cpu": time.process_time(), "mb": megabytes})

    def at(self, trials):
        """Returns the first reading with at least that many trials."""
        return next(reading for reading in self.readings if reading["trials"] >= trials)


def run(options, trials, tasks, folder):
    """Runs one campaign, and returns its figures."""
    each = trials // tasks
    campaign = {
        "name": "growth",
        "budget": {"trials": each, "minutes": 1e6},
        "workloads": [{"toy": f"task-{number}-of-{tasks}"} for number in range(tasks)],
    }
    os.environ["FARM_HOME"] = folder
    database, gauge = options.database or f"sqlite:///{folder}/farm.db", Gauge(CPUS[0])
    started = time.monotonic()
    summary = tune(campaign, database=database, tracking_uri=f"sqlite:///{folder}/mlflow.db", on_progress=gauge)
    returned = time.monotonic()
    pin(CPUS)
    ours = {task.id for task in summary.tasks}
    stored = sum(result.trials for result in open_store(database).winners() if result.task in ours)
    assert not summary.failures and stored == summary.measured == each * tasks, (stored, summary.failures)
    first, tenth, last = gauge.at(1), gauge.at(stored / 10), gauge.readings[-1]
    assert last["trials"] > first["trials"], "too few trials to take a rate from"
    return {
        "trials": stored,
        "tasks": tasks,
        "slots": options.slots,
        "candidates": "traces" if options.traces else "configs",
        "database": database.partition(":")[0],
        "records_per_second": round((last["trials"] - first["trials"]) / (last["wall"] - first["wall"])),
        "records_per_driver_cpu_second": round((last["trials"] - first["trials"]) / (last["cpu"] - first["cpu"])),
        "megabytes_at_a_tenth": round(tenth["mb"]),
        "megabytes_by_fifth": [round(gauge.at(last["trials"] * fifth / 5)["mb"]) for fifth in range(1, 6)],
        "megabytes_at_most": round(max(reading["mb"] for reading in gauge.readings)),
        "seconds_awaiting_mlflow": round(returned - started - summary.seconds, 1),
        "notes": [note for note in summary.notes if "MLflow at" in note],
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--trials", type=int, default=100_000)
    parser.add_argument("--tasks", type=int, default=200, help="10 or more")
    parser.add_argument("--slots", type=int, default=32)
    parser.add_argument("--traces", action="store_true", help="each candidate holds a real TVM trace of 5 KB")
    parser.add_argument("--database", help="an empty one; default: a temporary SQLite file")
    options = parser.parse_args()
    sys.path.append(TOY_TUNER)
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [TOY_TUNER, os.environ.get("PYTHONPATH")]))
    budget._CONVERGED_AFTER = math.inf
    with ray_session(None):
        import ray

        from farm.cluster import pool

        actor = replay_actor(options.slots, options.traces, CPUS[1:] or CPUS)
        pool._RemoteActor = ray.remote(num_cpus=0, concurrency_groups={"control": 16})(actor)
        pool._FEWEST_THREADS = pool._MOST_THREADS  # Ray does not know of the slots
        for part in (10, 1):
            with tempfile.TemporaryDirectory(prefix="farm-growth-") as folder:
                print(json.dumps(run(options, options.trials // part, options.tasks // part, folder)), flush=True)


if __name__ == "__main__":
    main()
