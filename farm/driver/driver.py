"""The driver: has tasks discovered, keeps their queues moving, and runs no user code, search, build or timing."""

import gc
import math
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from farm.campaign.placement import UnmetHardware, classes_for
from farm.campaign.plan import Item, Plan
from farm.canonical import digest
from farm.cluster.autoscaling import Demand
from farm.cluster.pool import NO_CPUS, Fleet, Member, Reply
from farm.database.recorder import Recorder
from farm.database.store import Store
from farm.driver.budget import Clock
from farm.driver.progress import ClassReport, Progress, TaskReport
from farm.driver.task_queue import Commons, Queue, explained
from farm.driver.task_run import TaskRun, with_settings
from farm.errors import InputError
from farm.hardware.classes import HardwareClass
from farm.records.labels import describe_workload
from farm.records.types import TaskId

_MOST_DISCOVERY_ATTEMPTS = 12
_LATE_NODE_SECONDS = 120  # one that is still starting when all else is done may bring a class of its own
_ALLOCATIONS_PER_COLLECTION = 100_000  # a trace is hundreds of lists, and looking for cycles in them is slow


@dataclass(eq=False)
class _Discovery:
    item: Item
    queue: Queue
    attempts: int = 0
    is_sent: bool = False


@dataclass
class Patience:
    """Seconds to wait for hardware."""

    never_seen: float
    lost: float


class Driver:
    def __init__(self, plan: Plan, fleet: Fleet, store: Store, recorder: Recorder, patience: Patience) -> None:
        self._plan, self._patience = plan, patience
        self._fleet = fleet
        fleet.on_join, fleet.on_loss = self._welcome, self._refresh_places
        self._commons = Commons(self._fleet, store, recorder)
        self._queues: dict[tuple[str, HardwareClass, str], Queue] = {}
        self._clocks: defaultdict[HardwareClass, Clock] = defaultdict(Clock)
        self._planned: set[tuple[Item, Queue]] = set()
        self._discoveries: list[_Discovery] = []
        self._found: dict[Item, list[tuple[Queue, TaskRun]]] = {}
        self._waiting: list[tuple[Queue, TaskRun]] = []
        self._wants = UnmetHardware(plan)
        self._last_served: dict[Queue, float] = {}
        self.problems: list[str] = []  # that belong to no task

    def run(self, on_progress: Callable[[Callable[[], Progress]], None]) -> None:
        """Raises InputError if discovery shows the campaign to be at fault before anything is measured."""
        demand, started, thresholds = Demand(), time.monotonic(), gc.get_threshold()
        last_work = started
        gc.set_threshold(_ALLOCATIONS_PER_COLLECTION)
        try:
            while True:
                self._fleet.attend(0.25)
                self._advance()
                self._commons.save()  # only now, so that the workers need not wait for the disk
                on_progress(self.progress)
                deserted = self._deserted_queues()
                is_patient = time.monotonic() - started < self._patience.never_seen
                missing = self._wants.missing() if is_patient and not self._fleet.is_recruiting else set()
                demand.update(missing | {(queue.hardware.name, 0) for queue in deserted})
                has_work = self._discoveries or self._waiting or any(queue.active for queue in self._queues.values())
                last_work = time.monotonic() if has_work or not self._queues else last_work
                awaits_node = self._fleet.is_recruiting and time.monotonic() - last_work < _LATE_NODE_SECONDS
                if not (has_work or missing or awaits_node):
                    break
            self.problems += self._wants.problems([member.inventory for member in self._fleet.members.values()])
            demand.update(set())
        finally:
            gc.set_threshold(*thresholds)
            self._commons.save()

    def notes(self) -> list[str]:
        members = self._fleet.members.values()
        lacking = [f"node {self._fleet.hosts[each.node_id]} has {why}" for each in members for why in each.lacks]
        return self._given_up() + lacking + self._wants.notes()

    def progress(self) -> Progress:
        tasks = [self._report(queue, run) for queue in self._queues.values() for run in queue.runs.values()]
        places: defaultdict[str, set[object]] = defaultdict(set)
        for queue in self._queues.values():
            places[queue.hardware.name].update(queue.places)
        busy = Counter(slot.hardware.name for (_, slot), load in self._commons.load.items() if load)
        classes = [ClassReport(name, len(slots), busy[name]) for name, slots in places.items()]
        missing = [] if self._fleet.is_recruiting else sorted({selector for selector, _ in self._wants.missing()})
        return Progress(tasks, classes, len(self._discoveries), missing, self._given_up())

    def _given_up(self) -> list[str]:
        failed = {node: why for node, why in self._fleet.unusable.items() if why != NO_CPUS}
        return [f"node {self._fleet.hosts[node]} was not used: {why}" for node, why in failed.items()]

    def _welcome(self, member: Member) -> None:
        for item in self._plan.items:
            for hardware in classes_for(item, member.inventory):
                if all((tuner, hardware) in member.toolchains for tuner in (item.tuner.name, *item.tuner.uses)):
                    self._wants.serve(item, hardware)
                    queue = self._queue(item.tuner.name, hardware, member)
                    if (item, queue) not in self._planned:
                        self._planned.add((item, queue))
                        self._discoveries.append(_Discovery(item, queue))
        self._refresh_places()

    def _queue(self, tuner: str, hardware: HardwareClass, member: Member) -> Queue:
        toolchain = member.toolchains[tuner, hardware]
        key = (tuner, hardware, digest(toolchain))
        if key not in self._queues:
            self._queues[key] = Queue(tuner, hardware, toolchain, self._clocks[hardware], self._commons)
            self._queues[key].refresh_places()
        return self._queues[key]

    def _refresh_places(self) -> None:
        for queue in self._queues.values():
            queue.refresh_places()

    def _advance(self) -> None:
        for hardware, clock in self._clocks.items():
            clock.tick(any(queue.places for queue in self._queues.values() if queue.hardware == hardware))
        self._discover()
        self._start_waiting_tasks()
        for queue in list(self._queues.values()):
            queue.advance()

    def _discover(self) -> None:
        sent = Counter(discovery.queue for discovery in self._discoveries if discovery.is_sent)
        for discovery in self._discoveries:
            queue = discovery.queue
            members = list(dict.fromkeys(member for member, _ in queue.places))
            if not discovery.is_sent and sent[queue] < sum(len(member.inventory.cores) for member in members):
                member = members[sent[queue] % len(members)]
                sent[queue] += 1
                discovery.is_sent = True
                arguments = (queue.tuner, queue.hardware, discovery.item.request)
                self._fleet.call(member, "discover", *arguments, then=partial(self._discovered, discovery, member))

    def _discovered(self, discovery: _Discovery, member: Member, reply: Reply) -> None:
        item, hardware = discovery.item, discovery.queue.hardware
        discovery.attempts += 1
        discovery.is_sent = False
        if discovery not in self._discoveries or (reply.lost and discovery.attempts < _MOST_DISCOVERY_ATTEMPTS):
            return
        self._discoveries.remove(discovery)
        if reply.lost or reply.error:
            why = explained(reply.error) if reply.error else "its workers keep dying"
            problem = f"{item.place}: {item.label} on {hardware}: {why}"
            has_results = any(run.outcomes for queue in self._queues.values() for run in queue.runs.values())
            if isinstance(reply.error, InputError) and not has_results:
                raise InputError(problem)
            self.problems.append(problem)
        for task in reply.value or ():
            queue = self._queue(task.workload["tuner"], hardware, member)
            task_id = TaskId(task.workload["key"], hardware.name, digest(queue.toolchain))
            self._found.setdefault(item, []).append(
                (queue, TaskRun(task_id, with_settings(task, item), item.budget, common=item.common))
            )
        if not any(other.queue.hardware == hardware for other in self._discoveries):
            self._enqueue_found(hardware)

    def _enqueue_found(self, hardware: HardwareClass) -> None:
        """Equal tasks are joined, so a class starts once all of its tasks are known, in the campaign's order."""
        for item in self._plan.items:
            found = self._found.pop(item, [])
            self._found[item] = [(queue, run) for queue, run in found if queue.hardware != hardware]
            for queue, run in found:
                if queue.hardware != hardware:
                    continue
                same = queue.runs.setdefault(run.id.workload, run)
                if same is run:
                    self._waiting.append((queue, run))
                elif same.stage == "waiting":
                    same.join(run)

    def _start_waiting_tasks(self) -> None:
        ready = [
            (queue, run)
            for queue, run in self._waiting
            if run.stage == "waiting" and all(other.has_ended for other in self._predecessors(queue, run))
        ]
        is_idle = not any(queue.active for queue in self._queues.values())
        if not ready and is_idle and all(run.stage == "waiting" for _, run in self._waiting):
            ready = self._waiting[:1]  # they wait for each other
        for queue, run in ready:
            if not run.task.after:
                queue.begin(run)
            elif queue.places:
                run.stage = "resolving"
                ended = (other for other in self._predecessors(queue, run) if other.stage == "done")
                winners = {other.id.workload: other.ledger.winner() for other in ended}
                then = partial(self._resolved, queue, run)
                self._fleet.call(queue.least_busy_member(), "resolve", run.task, queue.hardware, winners, then=then)
        self._waiting = [(queue, run) for queue, run in self._waiting if run.stage in ("waiting", "resolving")]

    def _predecessors(self, queue: Queue, run: TaskRun) -> list[TaskRun]:
        members = {member for member, _ in queue.places}
        return [
            other.runs[key]
            for other in (self._queues.values() if run.task.after else ())
            if other.hardware == queue.hardware and (not members or members & {member for member, _ in other.places})
            for key in run.task.after
            if key in other.runs and other.runs[key] is not run
        ]

    def _resolved(self, queue: Queue, run: TaskRun, reply: Reply) -> None:
        if run.has_ended:
            return
        if reply.lost:
            run.stage = "waiting"
        elif reply.error:
            queue.end(run, explained(reply.error))
        else:
            run.task = reply.value
            queue.begin(run)

    def _deserted_queues(self) -> list[Queue]:
        """Those with work and no workers. Their work fails once patience runs out."""
        deserted, now = [], time.monotonic()
        for queue in self._queues.values():
            if queue.places or self._fleet.is_recruiting:
                self._last_served[queue] = now
                continue
            runs = [run for run in queue.runs.values() if not run.has_ended]
            discoveries = [discovery for discovery in self._discoveries if discovery.queue is queue]
            if now - self._last_served.setdefault(queue, now) < self._patience.lost:
                deserted += [queue] if runs or discoveries else []
                continue
            why = f"the cluster has lost its {queue.hardware} workers"
            for run in runs:
                queue.end(run, why)
            for discovery in discoveries:
                self._discoveries.remove(discovery)
                self.problems.append(f"{discovery.item.place}: {why}")
            if discoveries and not any(other.queue.hardware == queue.hardware for other in self._discoveries):
                self._enqueue_found(queue.hardware)
        return deserted

    def _report(self, queue: Queue, run: TaskRun) -> TaskReport:
        workload, winner = run.task.workload, run.ledger.winner() if run.stage == "done" else None
        rough_baseline = run.baseline if run.baseline < math.inf else None
        return TaskReport(
            id=run.id,
            label=describe_workload(workload),
            stage=run.stage,
            reused=run.reused,
            outcomes=dict(run.outcomes),
            most_trials=run.most_trials,
            seconds_left=queue.seconds_left(run),
            microseconds=winner.microseconds if winner else run.ledger.best,
            baseline_microseconds=winner.baseline_microseconds if winner else rough_baseline,
            error=run.error,
            slowdown=winner.final.get("slowdown", 1.0) if winner else 1.0,
        )
