"""One machine's part in one campaign. It knows no Ray, so `farm verify` uses it directly."""

import math
import statistics
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import cache, wraps
from pathlib import Path
from typing import Any, ParamSpec, TypeVar, cast

from farm.canonical import digest
from farm.errors import InputError
from farm.hardware.classes import HardwareClass
from farm.hardware.slots import Inventory, Slot
from farm.measure.ranking import rank
from farm.records.history import Winner
from farm.records.types import Candidate, Final, Toolchain, Trial, Workload, stamp
from farm.tuners.protocol import Knowledge, Request, Site, Task
from farm.tuners.registry import tuner_named
from farm.worker.builds import Builds
from farm.worker.child import BASELINE
from farm.worker.core_pool import Background
from farm.worker.fork_server import ChildError
from farm.worker.locks import WAITS
from farm.worker.processes import Child, Nursery, ZygoteLostError
from farm.worker.runner import RETRIED, Built, Failure, TaskError
from farm.worker.timing import Heat, Preview, Station

P = ParamSpec("P")
T = TypeVar("T")

_ARTIFACTS_KEPT = 12  # of each task's fastest, for its final
_SEARCHERS_KEPT = 48


class SearcherLostError(Exception):
    """Propose again, with knowledge to rebuild it from."""


@dataclass
class Results:
    records: list[Trial | Final]
    waited: float  # seconds that this node has waited for other campaigns, in all
    unbuilt: list[Candidate] = field(default_factory=list)  # still building: ask for these again
    preview: Preview = field(default_factory=Preview)


@dataclass
class _TaskState:
    builds: Builds
    times: dict[str, float] = field(default_factory=dict)
    struck: set[str] = field(default_factory=set)
    witnesses_heard: int = 0
    is_settled: bool = False
    is_opened: bool = False
    preview: Preview | None = None
    hearing: threading.Lock = field(default_factory=threading.Lock)


def _reporting(method: Callable[P, T]) -> Callable[P, T]:
    """Survives a killed zygote, and turns a child's error into the task's."""

    @wraps(method)
    def call(*arguments: P.args, **keywords: P.kwargs) -> T:
        for _ in range(5):
            try:
                return method(*arguments, **keywords)
            except ZygoteLostError:
                continue
            except ChildError as error:
                raise (InputError if error.bad_input else TaskError)(error.message) from None
        raise TaskError("the worker cannot keep a child process alive")

    return call


class WorkerNode:
    """Safe to call from many threads. Raises TaskError, or InputError where the campaign is at fault."""

    def __init__(self, inventory: Inventory, root: Path, scratch: Path, campaign: str) -> None:
        self._inventory, self._root, self._scratch, self._campaign = inventory, root, scratch, campaign
        self._background = Background(inventory.cores)
        self._builders = ThreadPoolExecutor(len(inventory.cores))
        self._mutex = threading.Lock()
        self._nurseries: dict[tuple[str, HardwareClass], Nursery] = {}
        self._stations: dict[Slot, Station] = {}
        self._tasks: dict[tuple[str, HardwareClass], _TaskState] = {}
        self._idle_searchers: dict[tuple[str, HardwareClass, int], Child] = {}

    @_reporting
    def warm_up(self, tuner: str, hardware: HardwareClass) -> None:
        nursery = self._nursery(tuner, hardware)
        nursery.warm_up()
        for slot in self._inventory.slots(hardware):
            if slot.gpu:
                self._station(slot).wake_gpu(nursery)

    @_reporting
    def discover(self, tuner: str, hardware: HardwareClass, request: Request) -> list[Task]:
        return self._inspect(tuner, hardware, "discover", request)

    @_reporting
    def resolve(self, task: Task, hardware: HardwareClass, winners: Mapping[str, Winner]) -> Task:
        return self._inspect(task.workload["tuner"], hardware, "resolve", task, winners)

    @_reporting
    def revive(self, workload: Workload, hardware: HardwareClass, winner: Candidate) -> Task | None:
        return self._inspect(workload["tuner"], hardware, "revive", workload, winner)

    @_reporting
    def propose(
        self,
        task: Task,
        hardware: HardwareClass,
        knowledge: Knowledge | None,
        results: list[Trial],
        count: int,
        seat: int = 0,
    ) -> list[Candidate] | None:
        """With `knowledge`, starts the search afresh."""
        key = (task.workload["key"], hardware, seat)
        with self._mutex:
            searcher = self._idle_searchers.pop(key, None)
        try:
            if knowledge is not None:
                if searcher:
                    searcher.end()
                nursery = self._nursery(task.workload["tuner"], hardware)
                nursery.warm_up()
                searcher = nursery.spawn()
                self._background.run_in(searcher, "start_search", task, knowledge)
            if searcher is None:
                raise SearcherLostError("it was dropped to save memory")
            proposals = self._background.run_in(searcher, "propose", results, count)
        except ChildError as error:
            if searcher:
                searcher.end()
            if error.outcome == "crash":
                raise SearcherLostError(error.message) from None
            raise TaskError(f"the search failed: {error}") from None
        with self._mutex:
            self._idle_searchers[key] = searcher
            if len(self._idle_searchers) > _SEARCHERS_KEPT:
                self._idle_searchers.pop(next(iter(self._idle_searchers))).end()
        return proposals

    @_reporting
    def measure(self, task: Task, slot: Slot, candidates: Sequence[Candidate], best: float = math.inf) -> Results:
        """A trial for each candidate, except those that build so slowly that they would hold up the others."""
        state, station, nursery = self._workplace(task, slot)
        if not state.is_opened:
            state.is_opened = True
            state.builds.start(task, candidates)
            state.preview = station.preview(nursery, task)
        # Timing on a GPU pauses no builder, so there it need not wait for a full batch.
        unbuilt = state.builds.unfinished(task, candidates, is_eager=slot.gpu is not None)
        candidates = [candidate for candidate in candidates if candidate not in unbuilt]
        built, failures = self._prepare(task, slot, candidates)
        heat = station.screen(nursery, task, built, best, state.struck) if built else Heat()
        heat.failures |= failures
        trials = [self._trial(task, slot, heat, candidate) for candidate in candidates]
        with self._mutex:
            state.times |= {digest(trial["candidate"]): trial["microseconds"] or math.inf for trial in trials}
            for key in sorted(state.times, key=state.times.__getitem__)[_ARTIFACTS_KEPT:]:
                del state.times[key]
                state.builds.forget([key])
        return Results(list(trials), WAITS.update(), unbuilt, _with_stock(state.preview, task, trials))

    @_reporting
    def final(self, task: Task, slot: Slot, finalists: Sequence[Candidate], holders: Sequence[str]) -> Results:
        """A trial for each finalist that fails now, and a final unless all do. `holders` must be clearly beaten."""
        _, station, nursery = self._workplace(task, slot)
        built, failures = self._prepare(task, slot, finalists)
        heat = station.final(nursery, task, built, holders) if built else Heat()
        heat.failures |= failures
        by_key = {digest(candidate): candidate for candidate in finalists}
        records: list[Trial | Final] = [self._trial(task, slot, heat, by_key[key]) for key in heat.failures]
        if samples := {key: times for key, times in heat.samples.items() if key != BASELINE}:
            stock = set(map(digest, task.stock))
            ranked = [
                {"candidate": by_key[key], "stock": key in stock, **_timing(samples[key])}
                for key in rank(samples, holders)
            ]
            if heat.baseline_name:
                baseline = {"name": heat.baseline_name, **_timing(heat.samples[BASELINE])}
            else:
                best_stock = min((samples[key] for key in stock & set(samples)), key=statistics.median, default=None)
                baseline = {"name": "stock", **_timing(best_stock)} if best_stock else {}
            final: dict[str, Any] = {"kind": "final", "finalists": ranked, "baseline": baseline or None}
            final["rivals"] = sorted(by_key)
            if heat.peak:
                final |= {"work": task.workload["work"], "peak": heat.peak}
            records.append(cast(Final, self._context(task, slot, heat) | final))
        return Results(records, WAITS.update())

    def release(self, workload: str, hardware: HardwareClass) -> None:
        with self._mutex:
            self._tasks.pop((workload, hardware), None)
            keys = [key for key in self._idle_searchers if key[:2] == (workload, hardware)]
            searchers = [self._idle_searchers.pop(key) for key in keys]
        for searcher in searchers:
            searcher.end()

    def close(self) -> None:
        self._builders.shutdown(wait=False, cancel_futures=True)
        for nursery in list(self._nurseries.values()):
            nursery.close()

    def _inspect(self, tuner: str, hardware: HardwareClass, method: str, *arguments: Any) -> Any:
        """Runs user code, which may use the GPU."""
        nursery, gpu = self._nursery(tuner, hardware), self._inventory.slots(hardware)[0].gpu
        try:
            return self._background.run(nursery, method, *arguments, urgent=True, gpu=gpu)
        except ChildError as error:
            if error.outcome != "crash":
                raise
        return self._background.run(nursery, method, *arguments, urgent=True, gpu=gpu, fresh=True)

    def _prepare(
        self, task: Task, slot: Slot, candidates: Sequence[Candidate]
    ) -> tuple[list[Built], dict[str, Failure]]:
        """Builds the candidates, and makes sure that the bench can judge them."""
        state, station, nursery = self._workplace(task, slot)
        prepared = state.builds.finished(task, candidates)
        with state.hearing:
            while prepared[0] and not state.is_settled:
                next_up = task.stock[state.witnesses_heard :][: max(4, len(self._inventory.cores))]
                if next_up and station.needs_witnesses(nursery, task):
                    abstained = station.hear(nursery, task, state.builds.finished(task, next_up)[0])
                    state.struck |= {key for key, failure in abstained.items() if failure.outcome in RETRIED}
                    state.witnesses_heard += len(next_up)
                else:
                    state.is_settled = True
        return prepared

    def _trial(self, task: Task, slot: Slot, heat: Heat, candidate: Candidate) -> Trial:
        key = digest(candidate)
        result: dict[str, Any]
        if failure := heat.failures.get(key):
            result = {"outcome": failure.outcome, "error": failure.error, "samples": [], "microseconds": None}
        else:
            result = {"outcome": "ok", **_timing(heat.samples[key])}
        return cast(Trial, self._context(task, slot, heat) | {"kind": "trial", "candidate": candidate} | result)

    def _context(self, task: Task, slot: Slot, heat: Heat) -> dict[str, Any]:
        workload = task.workload
        return {
            **stamp(),
            "workload": workload["key"],
            "tuner": workload["tuner"],
            "name": workload["name"],
            "shape": workload["shape"],
            "hardware": slot.hardware.name,
            "toolchain": installed_toolchain(workload["tuner"], slot.hardware),
            "check": task.check,
            "cache": heat.cache,
            "node": self._inventory.name,
            "device": slot.device,
            "campaign": self._campaign,
            **({"slowdown": round(heat.slowdown, 2)} if heat.slowdown > 1 else {}),
            **({"repeats": heat.repeats} if heat.repeats else {}),
        }

    def _workplace(self, task: Task, slot: Slot) -> tuple[_TaskState, Station, Nursery]:
        nursery = self._nursery(task.workload["tuner"], slot.hardware)
        with self._mutex:
            fresh = _TaskState(Builds(nursery, self._background, self._builders))
            state = self._tasks.setdefault((task.workload["key"], slot.hardware), fresh)
        return state, self._station(slot), nursery

    def _station(self, slot: Slot) -> Station:
        with self._mutex:
            if slot not in self._stations:
                self._stations[slot] = Station(slot, self._background)
                self._background.avoid(self._inventory.spared_cores(slot))
            return self._stations[slot]

    def _nursery(self, tuner: str, hardware: HardwareClass) -> Nursery:
        with self._mutex:
            if (tuner, hardware) not in self._nurseries:
                site = Site(hardware, self._root, self._scratch / hardware.name)
                site.scratch.mkdir(exist_ok=True)
                first_slot = self._inventory.slots(hardware)[0]
                self._nurseries[tuner, hardware] = Nursery(tuner_named(tuner), site, first_slot)
            return self._nurseries[tuner, hardware]


@cache
def installed_toolchain(tuner: str, hardware: HardwareClass) -> Toolchain:
    return tuner_named(tuner).toolchain(hardware)


def _with_stock(preview: Preview | None, task: Task, trials: list[Trial]) -> Preview:
    """Where the bench has no baseline, the best stock candidate is one."""
    if preview is None or preview.baseline < math.inf:
        return preview or Preview()
    stock = (trial["microseconds"] or math.inf for trial in trials if trial["candidate"] in task.stock)
    return replace(preview, baseline=min(stock, default=math.inf))


def _timing(samples: list[float]) -> dict[str, Any]:
    return {"samples": samples, "microseconds": statistics.median_low(samples)}
