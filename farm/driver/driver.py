"""Runs a campaign's main loop. All user code, searching, building and timing happens on the workers."""

import gc
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass

from farm.campaign.placement import UnmetHardware, classes_for
from farm.campaign.plan import Item, Plan
from farm.canonical import digest
from farm.cluster.protocol import NO_CPUS, Reply, SlotDemand, Worker, WorkerPool
from farm.database.recorder import Recorder
from farm.database.rows import workload_row
from farm.database.store import Store
from farm.driver.budget import ClassClock
from farm.driver.demand import slot_demands
from farm.driver.discoveries import Discoveries, Discovery
from farm.driver.progress import ClassReport, Progress, ProgressListener
from farm.driver.queue_slots import WorkerSlot
from farm.driver.reports import TaskReports
from farm.driver.shared_state import SharedState
from farm.driver.task_queue import TaskQueue, error_message
from farm.driver.task_run import TaskRun, with_settings
from farm.driver.waiting import WaitingTasks
from farm.errors import InputError
from farm.hardware.classes import HardwareClass
from farm.records.types import TaskId
from farm.tuners.protocol import Task

_POLL_SECONDS = 0.25
_MAX_LISTED_PROBLEMS = 10
_LATE_NODE_SECONDS = 120  # to wait for a node that is still starting when all else is done: it may bring a new class
_ALLOCATIONS_PER_COLLECTION = 100_000  # a trace is hundreds of lists, and looking for cycles in them is slow


@dataclass(frozen=True)
class HardwareWait:
    """Says how many seconds the driver waits for hardware before it reports a failure."""

    missing: float  # from the start of the run, for hardware that no node has offered
    lost: float  # from the loss of a queue's last worker


class Driver:
    """Has the workers discover a campaign's tasks, and keeps the queues moving until every task has ended.

    There is a queue for each tuner, class and toolchain that the workers offer. The driver runs in one thread. It
    knows the cluster only through `pool`, and the time only through `clock`, which returns seconds.
    """

    def __init__(
        self,
        plan: Plan,
        pool: WorkerPool,
        store: Store,
        recorder: Recorder,
        wait: HardwareWait,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._plan, self._pool, self._wait, self._now = plan, pool, wait, clock
        pool.on_join, pool.on_loss = self._on_join, self._on_change
        pool.on_slots, pool.on_wait, pool.slot_demands = self._on_change, self._on_wait, self._slot_demands
        self._waits: list[str] = []
        self._shared = SharedState(pool, store, recorder)
        self._queues: dict[tuple[str, HardwareClass, str], TaskQueue] = {}  # by tuner, class and toolchain digest
        self._class_clocks: defaultdict[HardwareClass, ClassClock] = defaultdict(lambda: ClassClock(clock))
        self._planned: set[tuple[Item, TaskQueue]] = set()  # the first item of each group, for every discovery so far
        self._discoveries = Discoveries(pool, self._on_discovered)
        self._discovered: dict[Item, list[tuple[TaskQueue, TaskRun]]] = {}  # until their class's discoveries end
        self._waiting = WaitingTasks(pool, self._queues.values())
        self._reports = TaskReports(self._queues.values())
        self._unmet = UnmetHardware(plan)
        self._last_had_workers: dict[TaskQueue, float] = {}
        self.problems: list[str] = []  # failures that belong to no task
        self._has_bad_entry = self._have_slots_changed = False

    def run(self, on_progress: ProgressListener) -> None:
        """Runs the campaign to its end.

        An entry that cannot be discovered is added to `problems`, and the others go on. Raises InputError only if bad
        entries leave nothing to tune.
        """
        started = last_work = self._now()
        thresholds = gc.get_threshold()
        gc.set_threshold(_ALLOCATIONS_PER_COLLECTION)
        try:
            while True:
                self._pool.poll(_POLL_SECONDS)
                self._advance()
                self._shared.save()  # only now, so that the workers need not wait for the disk
                on_progress(self.progress)
                lost = {(queue.hardware.name, 0) for queue in self._wait_for_lost_workers()}
                may_wait = self._now() - started < self._wait.missing
                missing = self._unmet.missing() if may_wait and not self._pool.is_starting else set()
                self._pool.request_hardware(missing | lost)
                has_work = self._discoveries or self._waiting or any(queue.active for queue in self._queues.values())
                if has_work or not self._queues:
                    last_work = self._now()
                awaits_node = self._pool.is_starting and self._now() - last_work < _LATE_NODE_SECONDS
                if not (has_work or missing or awaits_node):
                    break
            self.problems += self._unmet.problems([worker.inventory for worker in self._pool.workers.values()])
            self._pool.request_hardware(set())
            if self._has_bad_entry and not any(queue.runs for queue in self._queues.values()):
                more = len(self.problems) - _MAX_LISTED_PROBLEMS
                raise InputError("\n".join(self.problems[:_MAX_LISTED_PROBLEMS] + [f"and {more} more"] * (more > 0)))
        finally:
            gc.set_threshold(*thresholds)
            self._shared.save()

    def notes(self) -> list[str]:
        """Returns messages that are no failures: unused nodes, missing toolchains and skipped entries."""
        toolchain_errors = [
            f"node {self._pool.hosts[worker.node_id]} has {why}"
            for worker in self._pool.workers.values()
            for why in worker.toolchain_errors
        ]
        return self._unused_nodes() + toolchain_errors + self._unmet.notes()

    def progress(self) -> Progress:
        slots: defaultdict[str, set[WorkerSlot]] = defaultdict(set)
        for queue in self._queues.values():
            slots[queue.hardware.name].update(queue.slots.all)
        busy = Counter(slot.hardware.name for (_, slot), load in self._shared.load.counts.items() if load)
        classes = [ClassReport(name, len(of_class), busy[name]) for name, of_class in slots.items()]
        missing = [] if self._pool.is_starting else sorted({selector for selector, _ in self._unmet.missing()})
        given_up = self._unused_nodes() + self.problems
        return Progress(self._reports.now(), classes, len(self._discoveries), missing, given_up, self._waits)

    def _on_wait(self, waits: list[str]) -> None:
        self._waits = waits

    def _slot_demands(self) -> list[SlotDemand]:
        discoveries, waiting = self._discoveries, self._waiting
        return slot_demands(self._queues.values(), lambda each: discoveries.of_queue(each) + waiting.unresolved(each))

    def _unused_nodes(self) -> list[str]:
        failed = {node: why for node, why in self._pool.unusable.items() if why != NO_CPUS}
        return [f"node {self._pool.hosts[node]} was not used: {why}" for node, why in failed.items()]

    def _on_join(self, worker: Worker) -> None:
        """Plans the discovery of each item on every class and toolchain that this worker is the first to offer."""
        for items in self._plan.groups:
            first = items[0]
            for hardware in classes_for(first, worker.inventory):
                if all((tuner, hardware) in worker.toolchains for tuner in (first.tuner.name, *first.tuner.uses)):
                    queue = self._queue(first.tuner.name, hardware, worker)
                    if (first, queue) not in self._planned:
                        self._planned.add((first, queue))
                        self._discoveries.add(items, queue)
                        self._unmet.place(first, hardware)
        self._on_change()

    def _queue(self, tuner: str, hardware: HardwareClass, worker: Worker) -> TaskQueue:
        """Returns the queue for the toolchain that this worker has, and makes it if it is new."""
        toolchain = worker.toolchains[tuner, hardware]
        key = (tuner, hardware, digest(toolchain))
        if key not in self._queues:
            self._queues[key] = TaskQueue(tuner, hardware, toolchain, self._class_clocks[hardware], self._shared)
            self._queues[key].refresh_slots()
        return self._queues[key]

    def _on_change(self) -> None:
        """Notes that the workers or their slots have changed. Hundreds may in one turn, which looks at them once."""
        self._have_slots_changed = True

    def _advance(self) -> None:
        if self._have_slots_changed:
            self._have_slots_changed = False
            for queue in self._queues.values():
                queue.refresh_slots()
            self._waiting.forget_blockers()
        for hardware, clock in self._class_clocks.items():
            clock.tick(any(queue.slots for queue in self._queues.values() if queue.hardware == hardware))
        self._discoveries.send()
        self._waiting.start_ready()
        for queue in list(self._queues.values()):
            queue.advance()

    def _on_discovered(self, discovery: Discovery, worker: Worker, reply: Reply[list[Task]]) -> None:
        item, hardware = discovery.item, discovery.queue.hardware
        error = reply.error or _unstorable(reply.value or [])
        if reply.lost or error:
            why = error_message(error) if error else "its workers keep dying"
            self.problems.append(f"{item.place}: {item.label} on {hardware}: {why}")
            self._has_bad_entry |= isinstance(error, InputError)
        for task in () if error else reply.value or ():
            queue = self._queue(task.workload["tuner"], hardware, worker)
            task_id = TaskId(task.workload["key"], hardware.name, digest(queue.toolchain))
            run = TaskRun(task_id, with_settings(task, item), item.budget, common=item.common)
            self._discovered.setdefault(item, []).append((queue, run))
        self._release_discovered(hardware)

    def _release_discovered(self, hardware: HardwareClass) -> None:
        """Lets a class's tasks start, in the campaign's order, once all its discoveries have ended.

        They must wait until then, since equal tasks can be joined only before they start.
        """
        if self._discoveries.of_class(hardware):
            return
        for item in self._plan.items:
            found = self._discovered.get(item, [])
            self._discovered[item] = [(queue, run) for queue, run in found if queue.hardware != hardware]
            for queue, run in found:
                if queue.hardware == hardware:
                    self._waiting.add(queue, run)

    def _wait_for_lost_workers(self) -> list[TaskQueue]:
        """Returns the queues that have work and no workers. Fails the work of those that have waited too long."""
        waiting, now = [], self._now()
        for queue in self._queues.values():
            if queue.slots.nodes or self._pool.is_starting:
                self._last_had_workers[queue] = now
                continue
            runs = [run for run in queue.runs.values() if not run.has_ended]
            if now - self._last_had_workers.setdefault(queue, now) < self._wait.lost:
                if runs or self._discoveries.of_queue(queue):
                    waiting.append(queue)
                continue
            why = f"the cluster has lost its {queue.hardware} workers"
            for run in runs:
                queue.end(run, why)
            if items := self._discoveries.give_up(queue):
                self.problems += [f"{item.place}: {why}" for item in items]
                self._release_discovered(queue.hardware)
        return waiting


def _unstorable(tasks: list[Task]) -> InputError | None:
    """Returns why the database would refuse one of the tasks' workloads, and with it other tasks' records."""
    try:
        for task in tasks:
            workload_row(task.workload)
    except InputError as error:
        return error
    return None
