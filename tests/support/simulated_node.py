"""Stands in for a worker's node: it runs a tuner in this process, and its calls take simulated time."""

from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

from farm.canonical import digest
from farm.hardware.classes import parse_class
from farm.hardware.cpu import Core
from farm.hardware.slots import Inventory, Slot
from farm.measure.outcomes import CandidateError
from farm.measure.ranking import rank
from farm.records.types import stamp
from farm.tuners.protocol import Site
from farm.tuners.registry import tuner_named
from farm.worker.node import Results, SearcherLostError

CPU = "cpu-znver3-avx2-1t"


class WorkerDiedError(Exception):
    """Raised by a fault to kill the node's worker, which loses every call that it has not answered."""


@dataclass(frozen=True)
class Durations:
    """Says how many simulated seconds each kind of work takes. Only trials and finals occupy a slot."""

    start: float = 2.0  # of a worker
    discover: float = 1.0  # also to resolve
    propose: float = 0.25
    trial: float = 0.5
    final: float = 2.0


@dataclass(frozen=True)
class SlotUse:
    """Records one batch or final on a slot, in simulated seconds. It waited for the slot from `sent` to `start`."""

    slot: Slot
    task: str  # its workload's name
    candidates: list
    is_final: bool
    sent: float
    start: float
    end: float


@dataclass(eq=False)
class SimulatedNode:
    """Describes a machine, and keeps its log. It outlasts the workers that run on it."""

    inventory: Inventory
    durations: Durations = field(default_factory=Durations)
    toolchain: dict | None = None  # of every tuner; by default, what the tuner finds in this process
    faults: defaultdict = field(default_factory=lambda: defaultdict(list))
    uses: list[SlotUse] = field(default_factory=list)
    searchers_built: list = field(default_factory=list)  # the Knowledge that each was built from
    built_ahead: list[str] = field(default_factory=list)  # the names of the tasks whose stock it was asked to build

    @property
    def name(self):
        return self.inventory.name

    def toolchain_of(self, tuner, hardware):
        return self.toolchain or tuner_named(tuner).toolchain(hardware)

    def fail(self, method, error, times=1, after=0):
        """Lets `after` calls of a WorkerNode method succeed, and makes the next `times` raise `error`."""
        self.faults[method] += [None] * after + [error] * times


def cpu_node(name, slots=1, hardware=CPU, **fields):
    cpu = parse_class(hardware)
    cores = tuple(Core(number, number, 0) for number in range(slots * cpu.threads))
    return SimulatedNode(Inventory(name, cpu, cores, ()), **fields)


class SimulatedWorker:
    """Has WorkerNode's methods. Each does its work at once, and sets `reply_time` to when it would have finished.

    A kernel's `time` is taken as it is, with no noise, so the tuner's kernels should compute it, as the toy tuner's do.
    """

    def __init__(self, node, campaign, clock):
        self._node, self._campaign, self._clock = node, campaign, clock
        self._searchers = {}
        self._free_at = defaultdict(float)  # by slot
        self.reply_time = clock()

    def discover(self, tuner, hardware, request):
        self._begin("discover", self._node.durations.discover)
        return tuner_named(tuner).discover(request, _site(hardware))

    def resolve(self, task, hardware, winners):
        self._begin("resolve", self._node.durations.discover)
        return _tuner(task).resolve(task, winners, _site(hardware))

    def propose(self, task, hardware, knowledge, results, count, index):
        key = (task.workload["key"], hardware, index)
        searcher = self._searchers.pop(key, None)  # so that a fault loses it
        self._begin("propose", self._node.durations.propose)
        if knowledge is not None:
            self._node.searchers_built.append(knowledge)
            searcher = _tuner(task).searcher(task, knowledge, _site(hardware))
        if searcher is None:
            raise SearcherLostError("this worker has no such searcher")
        self._searchers[key] = searcher
        searcher.observe(results)
        return searcher.propose(count)

    def build_stock_ahead(self, task, hardware):
        self._begin("build_stock_ahead")
        self._node.built_ahead.append(task.workload["name"])

    def measure(self, task, slot, candidates, best, is_eager):
        self._begin("measure")
        self._occupy(slot, task, candidates, is_final=False)
        return Results(self._trials(task, slot, candidates), 0)

    def final(self, task, slot, finalists, incumbents):
        self._begin("final")
        self._occupy(slot, task, finalists, is_final=True)
        trials = {digest(trial["candidate"]): trial for trial in self._trials(task, slot, finalists)}
        records = [trial for trial in trials.values() if trial["outcome"] != "ok"]
        if samples := {key: trial["samples"] for key, trial in trials.items() if trial["outcome"] == "ok"}:
            ranked = [_finalist(task, trials[key]) for key in rank(samples, incumbents)]
            final = {"kind": "final", "finalists": ranked, "baseline": None, "rivals": sorted(trials)}
            records.append(self._context(task, slot) | final)
        return Results(records, 0)

    def release(self, workload, hardware):
        self._begin("release")
        self._searchers = {key: each for key, each in self._searchers.items() if key[:2] != (workload, hardware)}

    def _begin(self, method, seconds=0.0):
        """Starts a call that takes `seconds`, and raises the fault that is due for it, if any."""
        self.reply_time = self._clock() + seconds
        if (faults := self._node.faults[method]) and (error := faults.pop(0)):
            raise error

    def _occupy(self, slot, task, candidates, is_final):
        durations, now = self._node.durations, self._clock()
        start = max(now, self._free_at[slot])
        end = start + (durations.final if is_final else durations.trial * len(candidates))
        self.reply_time = self._free_at[slot] = end
        self._node.uses.append(SlotUse(slot, task.workload["name"], list(candidates), is_final, now, start, end))

    def _trials(self, task, slot, candidates):
        tuner, site, trials = _tuner(task), _site(slot.hardware), []
        bench = tuner.bench(task, site)
        for candidate in candidates:
            try:
                kernel = bench.load(candidate, tuner.build(task, candidate, site))
                kernel.check()
                microseconds = kernel.time()
                result = {"outcome": "ok", "samples": [microseconds] * 3, "microseconds": microseconds}
            except CandidateError as error:
                result = {"outcome": error.outcome, "error": str(error), "samples": [], "microseconds": None}
            trials.append(self._context(task, slot) | {"kind": "trial", "candidate": candidate} | result)
        return trials

    def _context(self, task, slot):
        workload = task.workload
        return {
            **stamp(),
            **{key: workload[key] for key in ("tuner", "name", "shape")},
            "workload": workload["key"],
            "hardware": slot.hardware.name,
            "toolchain": self._node.toolchain_of(workload["tuner"], slot.hardware),
            "check": task.check,
            "cache": "warm",
            "node": self._node.name,
            "device": slot.device,
            "campaign": self._campaign,
        }


def _finalist(task, trial):
    return {key: trial[key] for key in ("candidate", "samples", "microseconds")} | {
        "stock": trial["candidate"] in task.stock
    }


def _tuner(task):
    return tuner_named(task.workload["tuner"])


def _site(hardware):
    return Site(hardware, Path(), Path())
