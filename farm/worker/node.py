"""Does one machine's work for one campaign. It knows no Ray, so `farm verify` uses it directly."""

import math
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache, wraps
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

from farm.canonical import digest
from farm.errors import FarmError, InputError
from farm.hardware.classes import HardwareClass
from farm.hardware.cpu import Core
from farm.hardware.slots import Inventory, Slot
from farm.records.history import Winner
from farm.records.types import Candidate, Final, Toolchain, Trial, Workload, stamp
from farm.tuners.protocol import Knowledge, Request, Task
from farm.tuners.registry import tuner_named
from farm.worker.batch_records import final_record, trial_record
from farm.worker.build_threads import BuildThreads
from farm.worker.builds import Builds
from farm.worker.calls import ChildError, MethodCall
from farm.worker.child import ChildHandler
from farm.worker.devices import Devices
from farm.worker.locks import WAITS
from farm.worker.processes import Child, ForkServerLostError, ProcessFactory
from farm.worker.runner import RETRIED_OUTCOMES, BuiltCandidate, Failure, TaskError
from farm.worker.timing import Preview, SlotTimer, TimingBatch

P = ParamSpec("P")
T = TypeVar("T")

_ARTIFACTS_KEPT = 12  # those of each task's fastest candidates, so that its final need not build them again
_SEARCHERS_KEPT = 48  # each is a process; the one that has been idle longest is ended first
_FORK_SERVER_TRIES = 5


class SearcherLostError(Exception):
    """Raised when a searcher has crashed or was dropped. Call `propose` again, with knowledge to rebuild it from."""


@dataclass
class Results:
    """Holds a node's answer to `measure` or `final`."""

    records: list[Trial | Final]
    waited: float  # seconds that this node has waited for other campaigns, in all
    unbuilt: list[Candidate] = field(default_factory=list)  # still building: ask for these again
    preview: Preview = field(default_factory=Preview)


@dataclass
class _TaskState:
    """Holds what a node keeps between the batches of one task on one hardware class."""

    builds: Builds
    fastest: dict[str, float] = field(default_factory=dict)  # microseconds by key, of those whose artifacts are kept
    retried: set[str] = field(default_factory=set)  # keys of those that hung or crashed as witnesses
    has_started: bool = False
    preview: Preview | None = None
    witnesses_run: int = 0  # how many of the stock candidates
    has_enough_witnesses: bool = False  # or the stock has run out
    witness_mutex: threading.Lock = field(default_factory=threading.Lock)


def _handling_child_errors(method: Callable[P, T]) -> Callable[P, T]:
    """Makes a method start over if the fork server dies, and raise a ChildError as InputError or TaskError."""

    @wraps(method)
    def call(*arguments: P.args, **keywords: P.kwargs) -> T:
        for _ in range(_FORK_SERVER_TRIES):
            try:
                return method(*arguments, **keywords)
            except ForkServerLostError:
                continue
            except ChildError as error:
                raise (InputError if error.bad_input else TaskError)(error.message) from None
        raise TaskError("the worker cannot keep a child process alive")

    return call


class WorkerNode:
    """Discovers tasks, and proposes, builds, checks and times their candidates, all in child processes.

    It is thread-safe. Its methods raise TaskError, or InputError where the campaign is at fault.
    """

    def __init__(self, inventory: Inventory, root: Path, scratch: Path, campaign: str) -> None:
        self._inventory, self._campaign = inventory, campaign
        self._devices = Devices(inventory, root, scratch)
        self._pool = self._devices.pool
        self._build_threads = BuildThreads(len(inventory.cores), self._pool.usable_cores)
        self._mutex = threading.Lock()
        self._tasks: dict[tuple[str, HardwareClass], _TaskState] = {}  # by workload key and class
        self._idle_searchers: dict[tuple[str, HardwareClass, int], Child] = {}  # by workload key, class and index
        self._has_imported: set[tuple[str, HardwareClass]] = set()  # by tuner and class

    @_handling_child_errors
    def warm_up(self, tuner: str, hardware: HardwareClass) -> None:
        """Imports the tuner's frameworks and starts CUDA on the class's GPUs, ahead of the first task."""
        factory = self._devices.factory(tuner, hardware)
        factory.warm_up()
        for timer in self._devices.gpu_timers(hardware):
            timer.warm_up_gpu(factory, MethodCall(ChildHandler.warm_up))

    @_handling_child_errors
    def discover(self, tuner: str, hardware: HardwareClass, request: Request) -> list[Task]:
        self._import_on_gpus(tuner, hardware, request)
        return self._run_user_code(tuner, hardware, MethodCall(ChildHandler.discover, request))

    @_handling_child_errors
    def resolve(self, task: Task, hardware: HardwareClass, winners: Mapping[str, Winner]) -> Task:
        return self._run_user_code(task.workload["tuner"], hardware, MethodCall(ChildHandler.resolve, task, winners))

    @_handling_child_errors
    def revive(self, workload: Workload, hardware: HardwareClass, winner: Candidate) -> Task | None:
        return self._run_user_code(workload["tuner"], hardware, MethodCall(ChildHandler.revive, workload, winner))

    @_handling_child_errors
    def propose(
        self,
        task: Task,
        hardware: HardwareClass,
        knowledge: Knowledge | None,
        results: list[Trial],
        count: int,
        searcher_index: int = 0,
    ) -> list[Candidate] | None:
        """Gives `results` to the task's searcher with this index, and returns what `Searcher.propose` does.

        With `knowledge`, it starts that searcher afresh. Raises SearcherLostError.
        """
        key = (task.workload["key"], hardware, searcher_index)
        with self._mutex:
            searcher = self._idle_searchers.pop(key, None)
        try:
            if knowledge is not None:
                if searcher:
                    searcher.end()
                factory = self._devices.factory(task.workload["tuner"], hardware)
                factory.warm_up()
                searcher = factory.spawn()
                self._pool.run_in(searcher, MethodCall(ChildHandler.start_search, task, knowledge))
            if searcher is None:
                raise SearcherLostError("it was dropped to save memory")
            proposals = self._pool.run_in(searcher, MethodCall(ChildHandler.propose, results, count))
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

    def build_stock_ahead(self, task: Task, hardware: HardwareClass) -> None:
        """Has idle cores build the task's stock candidates, and returns at once."""
        self._state(task, hardware).builds.start_ahead(task, task.stock)

    @_handling_child_errors
    def measure(
        self, task: Task, slot: Slot, candidates: Sequence[Candidate], best: float = math.inf, is_eager: bool = True
    ) -> Results:
        """Builds, checks and briefly times a batch, and returns a trial for each candidate.

        Those that build so slowly that they would hold up the others come back in `unbuilt` instead.
        `best` is the task's fastest time so far; a candidate that is far slower gets fewer samples.
        Unless it `is_eager`, a GPU too waits for most of the batch, so that the driver gets fewer replies.
        """
        state, timer, factory = self._resources(task, slot)
        if not state.has_started:
            state.has_started = True
            state.builds.start(task, candidates)  # they run while the bench is set up
            state.preview = timer.preview(factory, task)
        # Timing on a GPU pauses no builder, so there it need not wait for a full batch.
        unbuilt = state.builds.wait_for_some(task, candidates, is_eager=is_eager and slot.gpu is not None)
        candidates = [candidate for candidate in candidates if candidate not in unbuilt]
        built, failures = self._prepare(task, slot, candidates)
        batch = timer.screen(factory, task, built, best, state.retried) if built else TimingBatch()
        batch.failures |= failures
        trials = [trial_record(self._common_fields(task, slot, batch), batch, candidate) for candidate in candidates]
        self._keep_fastest_artifacts(state, trials)
        return Results(list(trials), WAITS.update(), unbuilt, _with_stock_baseline(state.preview, task, trials))

    @_handling_child_errors
    def final(
        self, task: Task, slot: Slot, finalists: Sequence[Candidate], incumbents: Sequence[str], untuned: bool = True
    ) -> Results:
        """Runs a final. Returns a trial for each finalist that fails now, and then the final unless all failed.

        `incumbents` are the keys of the finalists that win unless they are clearly beaten, in order of precedence.
        With `untuned`, it also times `Bench.untuned`.
        """
        _, timer, factory = self._resources(task, slot)
        built, failures = self._prepare(task, slot, finalists)
        batch = timer.final(factory, task, built, incumbents, untuned) if built else TimingBatch()
        batch.failures |= failures
        by_key = {digest(candidate): candidate for candidate in finalists}
        records: list[Trial | Final] = [
            trial_record(self._common_fields(task, slot, batch), batch, by_key[key]) for key in batch.failures
        ]
        if batch.samples:
            records.append(final_record(self._common_fields(task, slot, batch), batch, task, by_key, incumbents))
        return Results(records, WAITS.update())

    def release(self, workload: str, hardware: HardwareClass) -> None:
        """Frees the artifacts and the searchers of a task that has ended. `workload` is its key."""
        with self._mutex:
            state = self._tasks.pop((workload, hardware), None)
            keys = [key for key in self._idle_searchers if key[:2] == (workload, hardware)]
            searchers = [self._idle_searchers.pop(key) for key in keys]
        for searcher in searchers:
            searcher.end()
        if state:
            state.builds.finish()

    def hold(self, slots: Sequence[Slot], cores: Sequence[Core]) -> None:
        """Keeps to these slots and cores, as `Devices.hold` does. The tasks of a class that has none are released."""
        with self._mutex:
            tasks = {*self._tasks, *(key[:2] for key in self._idle_searchers)}
        classes = {slot.hardware for slot in slots}
        for workload, hardware in tasks:
            if hardware not in classes:
                self.release(workload, hardware)
        self._devices.hold(slots, cores)
        self._build_threads.fill()

    def close(self) -> None:
        """Cancels the queued builds, and kills every process that the node started."""
        self._build_threads.close()
        self._devices.close()

    def _import_on_gpus(self, tuner: str, hardware: HardwareClass, request: Request) -> None:
        """Has each GPU's child import the code of the tuner's first request, in the background.

        A library of kernels may take a quarter of a minute to import, for which the GPU would otherwise wait.
        """
        with self._mutex:
            if (tuner, hardware) in self._has_imported:
                return
            self._has_imported.add((tuner, hardware))
        factory = self._devices.factory(tuner, hardware)

        def import_on(timer: SlotTimer) -> None:
            with suppress(ChildError, ForkServerLostError):  # the discovery meets the same fault, and reports it
                factory.warm_up()
                timer.warm_up_gpu(factory, MethodCall(ChildHandler.import_user_code, request))

        for timer in self._devices.gpu_timers(hardware):
            threading.Thread(target=import_on, args=[timer], daemon=True).start()

    def _run_user_code(self, tuner: str, hardware: HardwareClass, call: MethodCall[ChildHandler, T]) -> T:
        """Runs a call that may use the GPU, ahead of the builds. After a crash it tries once more in a new child."""
        factory, gpu = self._devices.factory(tuner, hardware), self._devices.slots(hardware)[0].gpu
        try:
            return self._pool.run(factory, call, urgent=True, gpu=gpu)
        except ChildError as error:
            if error.outcome != "crash":
                raise
        return self._pool.run(factory, call, urgent=True, gpu=gpu, fresh=True)

    def _prepare(
        self, task: Task, slot: Slot, candidates: Sequence[Candidate]
    ) -> tuple[list[BuiltCandidate], dict[str, Failure]]:
        """Builds the candidates, and runs stock candidates as witnesses until the bench is able to check them."""
        state, timer, factory = self._resources(task, slot)
        built, build_failures = state.builds.wait_for_all(task, candidates)
        with state.witness_mutex:
            while built and not state.has_enough_witnesses:
                next_stock = task.stock[state.witnesses_run :][: max(4, len(self._inventory.cores))]
                if next_stock and timer.needs_witnesses(factory, task):
                    if state.witnesses_run:  # a few have not been enough, so build the rest while the next ones run
                        state.builds.start(task, task.stock[state.witnesses_run :])
                    witnesses, _ = state.builds.wait_for_all(task, next_stock)
                    failures = timer.run_witnesses(factory, task, witnesses)
                    state.retried |= {key for key, failure in failures.items() if failure.outcome in RETRIED_OUTCOMES}
                    state.witnesses_run += len(next_stock)
                else:
                    state.has_enough_witnesses = True
        return built, build_failures

    def _keep_fastest_artifacts(self, state: _TaskState, trials: list[Trial]) -> None:
        with self._mutex:
            state.fastest |= {digest(trial["candidate"]): trial["microseconds"] or math.inf for trial in trials}
            for key in sorted(state.fastest, key=state.fastest.__getitem__)[_ARTIFACTS_KEPT:]:
                del state.fastest[key]
                state.builds.forget([key])

    def _common_fields(self, task: Task, slot: Slot, batch: TimingBatch) -> dict[str, Any]:
        """Returns the fields that trials and finals share. They include a new id, so they serve one record only."""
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
            "cache": batch.cache,
            "node": self._inventory.name,
            "device": slot.device,
            "campaign": self._campaign,
            **({"slowdown": round(batch.slowdown, 2)} if batch.slowdown > 1 else {}),
            **({"repeats": batch.repeats} if batch.repeats else {}),
        }

    def _resources(self, task: Task, slot: Slot) -> tuple[_TaskState, SlotTimer, ProcessFactory]:
        """Returns what is needed to measure a task on a slot, making each part at its first use."""
        factory = self._devices.factory(task.workload["tuner"], slot.hardware)
        return self._state(task, slot.hardware), self._devices.timer(slot), factory

    def _state(self, task: Task, hardware: HardwareClass) -> _TaskState:
        factory = self._devices.factory(task.workload["tuner"], hardware)
        with self._mutex:
            fresh = _TaskState(Builds(factory, self._pool, self._build_threads))
            return self._tasks.setdefault((task.workload["key"], hardware), fresh)


@cache
def installed_toolchain(tuner: str, hardware: HardwareClass) -> Toolchain:
    """Returns the versions that a tuner would use here. Raises FarmError if it cannot tune here at all."""
    toolchain = tuner_named(tuner).toolchain(hardware)
    if toolchain.get("tvm") == "absent":
        raise FarmError("TVM is not installed. Triton and Inductor entries need none; for others, install all of farm")
    return toolchain


def _with_stock_baseline(preview: Preview | None, task: Task, trials: list[Trial]) -> Preview:
    """Takes the fastest stock candidate among `trials` as the baseline, if the bench gave none."""
    if preview is None or preview.baseline < math.inf:
        return preview or Preview()
    stock = (trial["microseconds"] or math.inf for trial in trials if trial["candidate"] in task.stock)
    return replace(preview, baseline=min(stock, default=math.inf))
