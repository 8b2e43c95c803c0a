"""Runs stock tuners and the farm's campaigns from empty caches, and times the kernels that they find."""

import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from farm.database.store import open_store
from farm.measure.interleaved import time_interleaved
from farm.measure.noise import wait_for_idle_threads
from tests.support.clusters import Cluster

ROUNDS = 25


@dataclass
class CampaignRun:
    """Holds the time at which a campaign was submitted, and its records, oldest first."""

    started: float
    trials: list
    finals: list

    @property
    def seconds(self):
        """Returns the time from submitting the campaign until its last winner was decided."""
        return max(final["time"] for final in self.finals) - self.started

    @property
    def winner(self):
        return self.finals[-1]["finalists"][0]["candidate"]


class Harness:
    """Owns a scratch folder and a cluster of `nodes` nodes with `cores` cores each.

    The cluster starts with the first campaign, and stops whenever a stock tuner runs. `cluster_seconds` is how long it
    last took to start.
    """

    def __init__(self, cores, nodes=1, **variables):
        self.folder = Path(tempfile.mkdtemp(prefix="farm-versus-"))
        self._cores, self._variables = cores, variables | {"TRITON_CACHE_DIR": str(self.folder / "triton")}
        self._nodes, self._cluster = nodes, None

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self._stop_cluster()
        shutil.rmtree(self.folder)

    def run_stock(self, *command, **variables):
        """Runs a stock tuner with the machine to itself. Returns its seconds and its output."""
        self._stop_cluster()
        self._empty_caches()
        started = time.monotonic()
        output = _run([sys.executable, *command], os.environ | self._variables | variables)
        seconds = time.monotonic() - started
        print(f"stock: {seconds:.1f} s", file=sys.stderr, flush=True)
        return seconds, output

    def tune(self, *entries, files=(), **settings):
        """Runs a campaign on an empty database, with copies of `files` beside it."""
        if self._cluster is None:
            started = time.monotonic()
            self._cluster = Cluster(dashboard=False)
            for index in range(self._nodes):
                self._cluster.add_node(f"worker{index}", self._cores, **self._variables)
            self.cluster_seconds = time.monotonic() - started
        self._empty_caches()
        home, job = (Path(tempfile.mkdtemp(dir=self.folder)) for _ in range(2))
        for file in files:
            shutil.copy(file, job)
        (job / "campaign.yaml").write_text(json.dumps({"workloads": entries, **settings}))
        database = f"sqlite:///{home / 'farm.db'}"
        environment = self._cluster.environment | self._variables | {"FARM_HOME": str(home), "FARM_DATABASE": database}
        environment.pop("MLFLOW_TRACKING_URI", None)
        started = time.time()
        _run(
            [sys.executable, "-m", "farm", "tune", job / "campaign.yaml", "--address", self._cluster.address],
            environment,
        )
        records = sorted(open_store(database).records(), key=lambda record: record["time"])
        return CampaignRun(started, *([r for r in records if r["kind"] == kind] for kind in ("trial", "final")))

    def _empty_caches(self):
        shutil.rmtree(self.folder / "triton", ignore_errors=True)

    def _stop_cluster(self):
        if self._cluster:
            self._cluster.close()
        self._cluster = None


def median_times(timers):
    """Returns each timer's median microseconds over interleaved rounds."""

    def once_idle(timer):
        wait_for_idle_threads()
        return timer()

    waiting = {name: partial(once_idle, timer) for name, timer in timers.items()}
    samples = time_interleaved(waiting, until=lambda timings: timings.rounds == ROUNDS).samples
    return {name: statistics.median(values) for name, values in samples.items()}


def _run(command, environment):
    process = subprocess.run(command, env=environment, capture_output=True, text=True)
    if process.returncode:
        sys.exit(f"{' '.join(map(str, command))} failed:\n{process.stdout[-2000:]}{process.stderr[-4000:]}")
    return process.stdout
