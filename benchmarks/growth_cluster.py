"""Measures how busy one driver keeps a cluster, with simulated nodes that replay recorded build and kernel times.

    python benchmarks/growth_cluster.py [--nodes 200] [--cores 12] [--build-factor 1] [--traces] [--publish]

The driver, the database and the outbox are the real ones. The clock is simulated, and moves on by the CPU time that the
driver's process uses, so other load on this machine hardly matters. `replayed_nodes.py` says what else is charged.

After `--warm-up` simulated seconds of trials it counts for `--seconds`, and then stops the campaign. `busy` is the
share of that time in which the nodes' GPUs worked, or their build cores if that is more, since a node is as fast as
the busier of the two. Ends with a line of JSON.
"""

import argparse
import json
import os
import sys
import tempfile
import time
from contextlib import closing, suppress
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from benchmarks.replayed_nodes import Costs, ReplayedPool, ReplayedTuner
from farm.campaign.plan import plan_campaign
from farm.database.outbox import Outbox
from farm.database.recorder import Recorder
from farm.database.store import open_store
from farm.driver.driver import Driver, HardwareWait
from farm.tuners.registry import tuners

_PROGRESS_SECONDS = 2.0  # as the display of `farm tune` asks, in a log


class WindowEndedError(Exception):
    """Stops the campaign once enough of it has been measured."""


class Window:
    """Notes the pool's counters when the measured window opens and when it closes. It is the progress listener."""

    def __init__(self, pool, warm_up, seconds):
        self._pool, self._offsets = pool, [warm_up, warm_up + seconds]
        self._next_progress = 0.0
        self.readings = []

    def __call__(self, describe):
        pool = self._pool
        if (started := pool.now()) >= self._next_progress:
            describe()
            self._next_progress = started + max(_PROGRESS_SECONDS, 20 * (pool.now() - started))
        if pool.first_trial is not None and pool.now() >= pool.first_trial + self._offsets[len(self.readings)]:
            self.readings.append(pool.reading())
            if len(self.readings) == len(self._offsets):
                raise WindowEndedError


def publishing_seconds(store, folder):
    """Sends the whole outbox to a new MLflow store, as the campaign's other process would. Returns the CPU seconds."""
    from farm.tracking.uris import mlflow_environment

    os.environ.update(mlflow_environment())
    from farm.tracking.client import writing_client
    from farm.tracking.writer import MlflowWriter

    uri = f"sqlite:///{folder}/mlflow.db"
    writing_client(uri)
    started = time.process_time()
    MlflowWriter(store, uri).publish_pending()
    assert not Outbox(store).pending_runs()
    return time.process_time() - started


def run(options, folder):
    """Runs one campaign, and returns its figures."""
    os.environ["FARM_HOME"] = folder
    tuners()["toy"] = ReplayedTuner()
    tasks = options.tasks or min(10_000, 8 * options.nodes)
    entries = [{"toy": str(number)} for number in range(tasks)]
    plan = plan_campaign({"name": "growth", "budget": {"trials": options.trials}, "workloads": entries})
    costs = Costs(options.build_factor, options.traces, options.call_microseconds / 1e6)
    with closing(open_store(options.database or f"sqlite:///{folder}/farm.db", create=True)) as store:
        run_id = store.start_run(plan.name, {})
        with Recorder(store, run_id) as recorder, suppress(WindowEndedError):
            pool = ReplayedPool(options.nodes, options.cores, costs)
            window = Window(pool, options.warm_up, options.seconds)
            Driver(plan, pool, store, recorder, HardwareWait(60, 60), pool.now).run(window)
            sys.exit("the campaign ended before the window did: give it more --tasks")
        store.end_run(run_id, "killed", {})
        first, last = window.readings
        assert sum(store.counts_by_node(0, 1e11).values()) == last["records"], "a record was lost or doubled"
        rate = {name: (last[name] - first[name]) / (last["seconds"] - first["seconds"]) for name in first}
        figures = {
            "nodes": options.nodes,
            "tasks": tasks,
            "busy": round(max(rate["gpu_seconds"], rate["core_seconds"] / (options.cores - 1)) / options.nodes, 3),
            "records_per_second": round(rate["records"]),
            "calls_per_second": round(rate["calls"]),
            "driver_busy": round(rate["driver_seconds"], 2),
            "seconds_to_first_trial": round(pool.first_trial, 1),
        }
        if options.publish:
            figures["published_per_cpu_second"] = round(last["records"] / publishing_seconds(store, folder))
    return figures


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--nodes", type=int, default=200, help="each has one GPU")
    parser.add_argument("--cores", type=int, default=12, help="of each node, of which all but one build")
    parser.add_argument("--tasks", type=int, help="default: eight for each node")
    parser.add_argument("--trials", type=int, default=256, help="of each task, at most 1,920")
    parser.add_argument("--build-factor", type=float, default=1.0, help="multiplies the recorded build times")
    parser.add_argument("--traces", action="store_true", help="each candidate holds a real TVM trace of 5 KB")
    parser.add_argument("--call-microseconds", type=float, default=600, help="of the driver's CPU, for each Ray call")
    parser.add_argument("--warm-up", type=float, default=20)
    parser.add_argument("--seconds", type=float, default=30)
    parser.add_argument("--database", help="an empty one; default: a temporary SQLite file")
    parser.add_argument("--publish", action="store_true", help="afterwards send the outbox to MLflow")
    with tempfile.TemporaryDirectory(prefix="farm-growth-") as folder:
        print(json.dumps(run(parser.parse_args(), folder)))


if __name__ == "__main__":
    main()
