"""Stands in for a cluster of GPU nodes, whose builds and kernels take the times that were recorded on an H100.

A node builds on all its cores but one, first come first served, and times one batch at a time on its GPU. A build takes
its config's recorded time, and a trial three times its kernel's plus `_TRIAL_SECONDS`.

The clock moves on by the CPU time of this process, less what the nodes use, and plus a fixed time for each call through
Ray and each wait for the disk. Arguments and replies are pickled, and the driver pays for its side of that.
"""

import csv
import gzip
import heapq
import itertools
import json
import pickle
import random
import time
from collections import Counter, defaultdict
from dataclasses import dataclass
from pathlib import Path

from farm.canonical import digest
from farm.cluster.protocol import Reply, Worker, WorkerCall
from farm.hardware.classes import parse_class
from farm.hardware.cpu import Core
from farm.hardware.gpus import Gpu
from farm.hardware.slots import Inventory
from farm.records.types import stamp
from farm.tuners.protocol import Case, Task
from farm.worker import builds
from farm.worker.node import Results, WorkerNode
from tests.support.plugin.toy_tuner import ToyTuner

DATA = Path(__file__).parent / "data"
H100, HOST = parse_class("cuda-h100-80gb-hbm3-sm90"), parse_class("cpu-sapphirerapids-avx512-1t")
TOOLCHAIN = {"triton": "3.6.0", "ptxas": "12.8"}
KNOBS = ("BLOCK_M", "BLOCK_N", "BLOCK_K", "GROUP_M", "num_warps", "num_stages")

_TRIAL_SECONDS = 0.04  # to load, check and time a candidate; this gives the 25 trials a second of the busiest real node
# These were not recorded, and are round figures.
_START_SECONDS = 5.0  # over which the nodes join
_NETWORK_SECONDS = 0.001  # each way
_COMMIT_SECONDS = 0.002  # of waiting for the disk, in each turn of the driver that has replies
_DISCOVER_SECONDS = 0.3
_PROPOSE_SECONDS = 0.005  # for each candidate
_FINAL_SECONDS = 0.5  # on the GPU


@dataclass(frozen=True)
class Costs:
    """Holds the costs that the command line sets."""

    build_factor: float
    has_traces: bool
    call_seconds: float


class ReplayedTuner(ToyTuner):
    """Plans entries for a GPU. The nodes do the rest themselves."""

    kinds = ("cuda",)


def read_landscape():
    """Returns, for each shape, a list of its configs with their build seconds and their microseconds or None."""
    shapes = defaultdict(list)
    with gzip.open(DATA / "h100-matmul-landscape.csv.gz", "rt") as file:
        for row in csv.DictReader(file):
            microseconds = float(row["microseconds"]) if row["status"] == "ok" else None
            config = {knob: int(row[knob]) for knob in KNOBS}
            shapes[int(row["M"]), int(row["N"]), int(row["K"])].append(
                (config, float(row["compile_seconds"]), microseconds)
            )
    for rows in shapes.values():
        random.Random(0).shuffle(rows)
    return list(shapes.items())


class ReplayedNode:
    """Has WorkerNode's methods. Each does its work at once, and sets when its cores are done and what the GPU owes."""

    def __init__(self, name, cores, pool):
        self.name, self._pool = name, pool
        self.free_cores = [0.0] * (cores - 1)  # when each is free, as a heap
        self._built = defaultdict(dict)  # when each candidate's build ends, by workload
        self._proposed = {}
        self.free_gpu = self.now = self.ready = self.gpu_seconds = 0.0

    def discover(self, tuner, hardware, request):
        self.ready = self._on_a_core(_DISCOVER_SECONDS)
        number = int(request.name)
        (m, n, k), _ = self._pool.landscape[number % len(self._pool.landscape)]
        workload = {"key": digest(number), "tuner": tuner, "name": "matmul", "family": "matmul"}
        workload |= {"shape": {"m": m + number, "n": n, "k": k}, "definition": {"number": number}}
        return [Task(workload, (Case("only", "reference", digest(number), {}),), ())]

    def propose(self, task, hardware, knowledge, results, count, index):
        self.ready = self._on_a_core(_PROPOSE_SECONDS * count)
        key, rows = task.workload["key"], self._rows(task)
        first = len(knowledge.trials) if knowledge else self._proposed[key]
        self._proposed[key] = first + count
        numbers = range(len(rows))[first : first + count]
        return [{"row": number, **rows[number][0], **self._pool.trace} for number in numbers] or None

    def measure(self, task, slot, candidates, best, is_eager):
        ends = self._build(task, candidates)
        if is_eager:
            self.ready = min(max(ends), min(ends) + builds._EAGER_SECONDS)
        else:
            gaps = itertools.pairwise(sorted(ends))
            late = (end + builds._STRAGGLER_SECONDS for end, after in gaps if after - end > builds._STRAGGLER_SECONDS)
            self.ready = next(late, max(ends))
        built = [each for each, end in zip(candidates, ends, strict=True) if end <= self.ready]
        unbuilt = [each for each, end in zip(candidates, ends, strict=True) if end > self.ready]
        common = self._common(task, slot, "trial")
        trials = [stamp() | common | {"candidate": each} | self._result(task, each) for each in built]
        self.gpu_seconds = sum(_TRIAL_SECONDS + sum(trial["samples"]) / 1e6 for trial in trials)
        return Results(trials, 0, unbuilt)

    def final(self, task, slot, finalists, incumbents):
        self.ready, self.gpu_seconds = max(self._build(task, finalists)), _FINAL_SECONDS
        ranked = [{"candidate": each, "stock": False, **self._result(task, each)} for each in finalists]
        ranked.sort(key=lambda finalist: finalist["microseconds"])
        final = {"finalists": ranked, "baseline": None, "rivals": sorted(map(digest, finalists))}
        return Results([stamp() | self._common(task, slot, "final") | final], 0)

    def release(self, workload, hardware):
        self._built.pop(workload, None)

    def _build(self, task, candidates):
        """Starts the builds that this node has not started yet. Returns when each of the candidates is built."""
        rows, built = self._rows(task), self._built[task.workload["key"]]
        for row in (each["row"] for each in candidates if each["row"] not in built):
            built[row] = self._on_a_core(rows[row][1] * self._pool.costs.build_factor)
        return [max(self.now, built[each["row"]]) for each in candidates]

    def _on_a_core(self, seconds):
        end = max(self.now, self.free_cores[0]) + seconds
        heapq.heapreplace(self.free_cores, end)
        self._pool.totals["core_seconds"] += seconds
        return end

    def _rows(self, task):
        return self._pool.landscape[task.workload["definition"]["number"] % len(self._pool.landscape)][1]

    def _result(self, task, candidate):
        if microseconds := self._rows(task)[candidate["row"]][2]:
            return {"outcome": "ok", "samples": [microseconds] * 3, "microseconds": microseconds}
        return {"outcome": "run_error", "error": "out of shared memory", "samples": [], "microseconds": None}

    def _common(self, task, slot, kind):
        named = {key: task.workload[key] for key in ("tuner", "name", "shape")}
        place = {"hardware": H100.name, "toolchain": TOOLCHAIN, "node": self.name, "device": slot.device}
        rest = {"kind": kind, "workload": task.workload["key"], "check": task.check, "cache": "cold"}
        return named | place | rest | {"campaign": "growth"}


class ReplayedPool:
    """Implements `WorkerPool` on replayed nodes, and keeps the clock."""

    def __init__(self, nodes, cores, costs):
        self.landscape, self.costs = read_landscape(), costs
        self.trace = {"trace": json.loads((DATA / "dense-trace.json").read_text())} if costs.has_traces else {}
        self.workers, self.unusable, self.hosts = {}, {}, {}
        self.totals, self.first_trial = Counter(), None
        self._nodes, self._order = nodes, itertools.count()
        self._on_nodes, self._on_driver = [], []  # heaps of events
        self._idle, self._charged = 0.0, -time.process_time()
        for number in range(nodes):
            self._at(self._on_driver, _START_SECONDS * number / nodes, self._join, f"node-{number}", cores)

    @property
    def is_starting(self):
        return len(self.workers) < self._nodes

    def now(self):
        return self._idle + self._charged + time.process_time()

    def reading(self):
        """Returns the time, and how much has been done so far."""
        now = self.now()
        done, nodes = dict(self.totals), [worker.handle for worker in self.workers.values()]
        # Work is counted when it is queued, so what is still queued comes off.
        done["gpu_seconds"] -= sum(max(0, node.free_gpu - now) for node in nodes)
        done["core_seconds"] -= sum(max(0, free - now) for node in nodes for free in node.free_cores)
        return {"seconds": now, "driver_seconds": now - self._idle, **done}

    def poll(self, seconds):
        started, now = time.process_time(), self.now()
        until = now + seconds
        # The nodes catch up with the clock, and go on for as long as the driver has nothing to do.
        while self._on_nodes and self._on_nodes[0][0] <= (until := self._wake_time(now, until)):
            moment, _, function, arguments = heapq.heappop(self._on_nodes)
            function(moment, *arguments)
        until = self._wake_time(now, until)
        self._idle += until - now
        self._charged -= time.process_time() - started
        self._charged += _COMMIT_SECONDS * bool(self._on_driver and self._on_driver[0][0] <= until)
        while self._on_driver and self._on_driver[0][0] <= until:
            _, _, function, arguments = heapq.heappop(self._on_driver)
            function(*arguments)

    def call(self, worker, function, *arguments, **keywords):
        pickle.dumps((function, arguments, keywords))
        self._charged += self.costs.call_seconds
        self.totals["calls"] += 1
        call = WorkerCall()
        arrival = self.now() + _NETWORK_SECONDS
        self._at(self._on_nodes, arrival, self._run, worker.handle, call, function, arguments, keywords)
        return call

    def request_hardware(self, wanted):
        pass

    def _wake_time(self, now, until):
        return min(until, max(now, self._on_driver[0][0])) if self._on_driver else until

    def _at(self, events, moment, function, *arguments):
        heapq.heappush(events, (moment, next(self._order), function, arguments))

    def _join(self, name, cores):
        inventory = Inventory(name, HOST, tuple(Core(cpu, cpu, 0) for cpu in range(cores)), (Gpu(H100, name, "0"),))
        self.hosts[name] = name
        self.workers[name] = Worker(name, ReplayedNode(name, cores, self), inventory, {("toy", H100): TOOLCHAIN})
        self.on_join(self.workers[name])

    def _run(self, moment, node, call, function, arguments, keywords):
        node.now, node.ready, node.gpu_seconds = moment, moment, 0.0
        if getattr(WorkerNode, function.__name__, None) is function:
            function = getattr(ReplayedNode, function.__name__)
        reply = pickle.dumps(function(node, *arguments, **keywords))
        self._at(self._on_nodes, node.ready, self._time_and_reply, node, node.gpu_seconds, call, reply)

    def _time_and_reply(self, moment, node, gpu_seconds, call, reply):
        if gpu_seconds:
            moment = node.free_gpu = max(moment, node.free_gpu) + gpu_seconds
            self.totals["gpu_seconds"] += gpu_seconds
        self._at(self._on_driver, moment + _NETWORK_SECONDS, self._deliver, call, reply)

    def _deliver(self, call, reply):
        if isinstance(value := pickle.loads(reply), Results):
            self.totals["records"] += len(value.records)
            self.first_trial = self.first_trial or self.now()
        if call.callback:
            call.callback(Reply(value))
