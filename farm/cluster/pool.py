"""Keeps a Ray actor running on each node that the campaign uses, and carries calls to it."""

import queue
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import partial
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, TypeVar

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from farm.campaign.placement import HardwareRequest
from farm.campaign.plan import Plan
from farm.cluster import starting
from farm.cluster.actor import WorkerActor
from farm.cluster.calls import OpenCalls, silent_seconds
from farm.cluster.protocol import NO_CPUS, Reply, SlotDemand, Worker, WorkerCall
from farm.cluster.reserving import Reserver
from farm.errors import FarmError
from farm.hardware.classes import HardwareClass
from farm.hardware.cpu import Core
from farm.hardware.slots import Slot

if TYPE_CHECKING:  # it is slow to import, and the workers should start first
    from farm.worker.node import WorkerNode

P = ParamSpec("P")
T = TypeVar("T")

_SCAN_SECONDS = 1.0  # between looks at the cluster's list of nodes
_MAX_DEATHS_IN_A_ROW = 8  # of one node's workers, before that node is given up
_UNUSED_SECONDS = 10.0  # after which a worker that holds nothing ends its actor, since a node with one is never idle

# Ray starts all of an actor's threads at once, which takes a second for the most. Calls beyond them wait their turn.
_FEWEST_THREADS, _THREADS_PER_DEVICE, _MOST_THREADS = 96, 32, 2000

_RemoteActor = ray.remote(num_cpus=0, concurrency_groups={"control": 16})(WorkerActor)


class RayWorkerPool:
    """Implements `WorkerPool` on the connected Ray cluster, and starts its workers at once.

    With no plan it only probes the nodes. Workers start, and replies arrive, in other threads. Those only queue an
    event, which `poll` then handles. On a cluster that `is_private` there is nobody to reserve anything against.

    A worker that is not in use stays in `workers` with no `handle`, and gets a new actor when it is granted a slot.
    """

    def __init__(self, plan: Plan | None, is_private: bool = False) -> None:
        self._plan = plan
        self.on_join: Callable[[Worker], None] = lambda worker: None
        self.on_loss: Callable[[], None] = lambda: None
        self.on_slots: Callable[[], None] = lambda: None
        self.on_wait: Callable[[list[str]], None] = lambda waits: None
        self.slot_demands: Callable[[], list[SlotDemand]] = list
        self.workers: dict[str, Worker] = {}
        self.unusable: dict[str, str] = {}
        self.hosts: dict[str, str] = {}
        self._actors: dict[str, Any] = {}  # by node id, also those that are still starting
        self._probing: dict[str, dict[str, float]] = {}  # the resources of the nodes whose worker is starting
        self._known: dict[str, dict[str, float]] = {}  # and of the others
        self._calls: dict[Worker, OpenCalls] = {}
        self._last_needed: dict[Worker, float] = {}
        self._warmed: defaultdict[str, set[HardwareClass]] = defaultdict(set)  # the classes that each node has held
        self._deaths: Counter[str] = Counter()  # on each node, since its last successful call
        self._events: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._starters = ThreadPoolExecutor(16)
        self._have_slots_changed = False
        self._reserver = None
        if plan and (plan.max_slots or not is_private):
            self._reserver = Reserver(plan, self._tell, self._events.put)
            self._reserver.allocator.on_change = partial(setattr, self, "_have_slots_changed", True)
        self._next_scan = 0.0  # 0 after a death, until the scan that replaces the worker
        self._last_scan = time.monotonic()
        with ExitStack() as unless_started:
            unless_started.callback(self.close)
            self._scan_nodes()
            unless_started.pop_all()

    @property
    def is_starting(self) -> bool:
        return self._next_scan == 0 or bool(self._probing)

    def poll(self, seconds: float) -> None:
        if time.monotonic() >= self._next_scan:
            self._scan_nodes()
            self._watch_workers()
        if self._reserver:
            self._reserver.update(self.slot_demands, self._known)
        with suppress(queue.Empty):
            self._events.get(timeout=0 if self._have_slots_changed else seconds)()
            for _ in range(self._events.qsize()):
                self._events.get_nowait()()
        if self._have_slots_changed:
            self._have_slots_changed = False
            self.on_slots()

    def call(
        self,
        worker: Worker,
        function: Callable[Concatenate["WorkerNode", P], T],
        *arguments: P.args,
        **keywords: P.kwargs,
    ) -> WorkerCall[T]:
        call: WorkerCall[T] = WorkerCall()
        if worker.is_alive and worker.handle:
            self._track(worker, call, worker.handle.call.remote(function, *arguments, **keywords), arguments)
        else:
            self._events.put(partial(_report_lost, call))
        return call

    def request_hardware(self, wanted: set[HardwareRequest]) -> None:
        if self._reserver:
            self._reserver.absent = wanted

    def close(self) -> None:
        """Gives the workers ten seconds to end their children, kills them, and gives back what was reserved.

        Its threads end here even if it is interrupted, since a call to Ray after the session would start a new cluster.
        """
        with ExitStack() as afterwards, suppress(RayError):
            if self._reserver:
                afterwards.callback(self._reserver.close)
            afterwards.callback(self._starters.shutdown, cancel_futures=True)
            for actor in self._actors.values():
                afterwards.callback(_kill, actor)
            if closing := [worker.handle.close.remote() for worker in self.workers.values() if worker.handle]:
                ray.wait(closing, num_returns=len(closing), timeout=10)

    def _track(
        self, worker: Worker, call: WorkerCall[T], reference: Any, arguments: tuple[Any, ...], is_work: bool = True
    ) -> None:
        self._calls[worker].add(call, arguments)
        self._when_done(reference, partial(self._deliver, worker, call, is_work))

    def _when_done(self, reference: Any, then: Callable[[Future[Any]], None]) -> None:
        reference.future().add_done_callback(lambda done: self._events.put(partial(then, done)))

    def _deliver(self, worker: Worker, call: WorkerCall[T], is_work: bool, done: Future[T]) -> None:
        """Passes a finished call's reply to its callback, unless the call was given up, and so has been made again.

        Trouble with the node's disk or memory counts as the worker's death, since the call may succeed elsewhere.
        """
        if not (worker.is_alive and self._calls[worker].end(call)) or call.callback is None:
            return
        error = done.exception()
        if error is None:
            if is_work:
                self._deaths[worker.node_id] = 0
            call.callback(Reply(done.result()))
        elif is_work and isinstance(error, RayTaskError) and not isinstance(error.cause, OSError | MemoryError):
            call.callback(Reply(error=error.cause))
        else:
            self._drop_worker(worker, _cause(error))
            call.callback(Reply(lost=True))

    def _tell(self, worker: Worker, slots: list[Slot], cores: list[Core], then: Callable[[], None]) -> None:
        """Has a worker keep to these slots and cores.

        A node's first slot of a class starts all its tuners. Later ones start only when called, as some may be done.
        """
        if worker.handle is None:
            again = partial(self._tell, worker, slots, cores, then)
            self._start_actor(worker.node_id, partial(self._restart, worker, again))
            return

        def on_reply(reply: Reply[None]) -> None:
            if not reply.lost:
                classes = {slot.hardware for slot in slots} - self._warmed[worker.node_id]
                for key in (key for key in worker.toolchains if key[1] in classes):
                    self._track(worker, WorkerCall(), worker.handle.warm_up.remote(*key), key)
                self._warmed[worker.node_id] |= classes
                then()

        call: WorkerCall[None] = WorkerCall()
        call.then(on_reply)
        self._track(worker, call, worker.handle.hold.remote(slots, cores), (), is_work=False)

    def _watch_workers(self) -> None:
        """Drops the workers that hang, ends the actors that are not in use, and says what the campaign waits for."""
        now = time.monotonic()
        seconds, self._last_scan = min(now - self._last_scan, 2 * _SCAN_SECONDS), now  # the driver itself may stall
        for worker, calls in list(self._calls.items()):
            calls.pass_time(seconds)
            if calls.has_hung:
                self._drop_worker(worker, f"its worker made no progress for {silent_seconds():g} s")
            elif calls.needs_pulse:
                calls.is_taking_pulse = True
                self._when_done(worker.handle.pulse.remote(), partial(_note_pulse, calls))
            elif calls or not worker.handle or self._is_needed(worker):
                self._last_needed[worker] = now
            elif now - self._last_needed.setdefault(worker, now) > _UNUSED_SECONDS:
                self._end_actor(worker)
        locked = sorted({worker.inventory.name for worker, calls in self._calls.items() if calls.waits_for_locks})
        waits = [f"waiting for another campaign's device locks on {', '.join(locked[:5])}"] if locked else []
        self.on_wait(waits + (self._reserver.allocator.waits if self._reserver else []))

    def _is_needed(self, worker: Worker) -> bool:
        """Says whether a worker holds something, or has had a turn and is waiting for its next turn."""
        if self._reserver is None:
            return True
        holding = self._reserver.allocator.holdings[worker.node_id]
        is_next = bool(self._warmed[worker.node_id]) and self._reserver.allocator.awaits_turn(worker.node_id)
        return bool(holding.grants) or not holding.is_settled or is_next

    def _end_actor(self, worker: Worker) -> None:
        ray.kill(self._actors.pop(worker.node_id))  # its children and its files end with it
        worker.handle, worker.waited, self._calls[worker] = None, 0.0, OpenCalls(worker)

    def _add_worker(self, worker: Worker) -> None:
        resources = self._known[worker.node_id] = self._probing.pop(worker.node_id)
        self.workers[worker.node_id], self._calls[worker] = worker, OpenCalls(worker)
        if self._reserver:
            self._reserver.add_worker(worker, resources)
        self.on_join(worker)

    def _drop_worker(self, worker: Worker, why: str) -> None:
        if worker.is_alive:
            worker.is_alive = False
            del self.workers[worker.node_id]
            self._kill_actor(worker.node_id, why)
            self._last_needed.pop(worker, None)
            if self._reserver:
                self._reserver.allocator.remove_worker(worker)
            self.on_loss()
            for call in self._calls.pop(worker).give_up():
                self._events.put(partial(_report_lost, call))

    def _kill_actor(self, node_id: str, why: str, is_permanent: bool = False) -> None:
        """Kills a node's actor. The next scan starts another, unless the failure is permanent or keeps recurring."""
        if actor := self._actors.pop(node_id, None):
            ray.kill(actor)
        if node_id in self._probing:
            self._known[node_id] = self._probing.pop(node_id)
        self._deaths[node_id] += 1
        self._next_scan = 0
        if is_permanent or self._deaths[node_id] >= _MAX_DEATHS_IN_A_ROW:
            self.unusable[node_id] = why

    def _scan_nodes(self) -> None:
        """Drops the workers of nodes that have left, and starts one on each usable node that has none."""
        nodes = {node["NodeID"]: node for node in ray.nodes() if node["Alive"]}
        for worker in [worker for node_id, worker in self.workers.items() if node_id not in nodes]:
            self._drop_worker(worker, "its node left the cluster")
        self._next_scan = time.monotonic() + _SCAN_SECONDS
        self._known = {node_id: resources for node_id, resources in self._known.items() if node_id in nodes}
        cpus_on_host: Counter[str] = Counter()  # nodes that share a host each skip the cores of those before them
        for node_id, node in sorted(nodes.items()):
            host = self.hosts[node_id] = node["NodeManagerHostname"]
            cpus, gpus = (int(node["Resources"].get(resource, 0)) for resource in ("CPU", "GPU"))
            if not cpus:
                self.unusable[node_id], self._known[node_id] = NO_CPUS, node["Resources"]
            elif not (node_id in self.workers or node_id in self._probing or node_id in self.unusable):
                self._probing[node_id] = node["Resources"]
                self._start_actor(node_id, partial(self._start_worker, node_id, cpus, gpus, cpus_on_host[host]))
            cpus_on_host[host] += cpus

    def _start_actor(self, node_id: str, start: Callable[[Any], Callable[[], None]]) -> None:
        """Has another thread call `start` on a new actor, and `poll` what that returns. A FarmError is permanent."""
        here = NodeAffinitySchedulingStrategy(node_id, soft=False)
        resources = self._probing.get(node_id) or self._known.get(node_id, {})
        devices = int(resources.get("CPU", 0) + resources.get("GPU", 0))
        threads = min(_FEWEST_THREADS + _THREADS_PER_DEVICE * devices, _MOST_THREADS)
        actor = self._actors[node_id] = _RemoteActor.options(scheduling_strategy=here, max_concurrency=threads).remote()

        def on_failure(error: Exception) -> None:
            if node_id in self.workers:
                self._drop_worker(self.workers[node_id], _cause(error))
            else:
                self._kill_actor(node_id, _cause(error), isinstance(getattr(error, "cause", error), FarmError))

        def run() -> None:
            try:
                starting.await_actor(actor)
                then = start(actor)
            except Exception as error:
                then = partial(on_failure, error)
            self._events.put(lambda: then() if self._actors.get(node_id) is actor else None)

        self._starters.submit(run)

    def _start_worker(self, node_id: str, cpus: int, gpus: int, skipped_cpus: int, actor: Any) -> Callable[[], None]:
        worker = Worker(node_id, actor, starting.probe(actor, cpus, gpus, skipped_cpus))
        if self._plan:
            starting.prepare(worker, actor, self._plan, warms_up=self._reserver is None)
        return partial(self._add_worker, worker)

    def _restart(self, worker: Worker, then: Callable[[], None], actor: Any) -> Callable[[], None]:
        assert self._plan
        starting.prepare(worker, actor, self._plan, warms_up=False)

        def resume() -> None:
            worker.handle = actor
            then()

        return resume


def _kill(actor: Any) -> None:
    with suppress(RayError):
        ray.kill(actor)


def _report_lost(call: WorkerCall[Any]) -> None:
    if call.callback:
        call.callback(Reply(lost=True))


def _note_pulse(calls: OpenCalls, done: Future[tuple[int, float]]) -> None:
    if done.exception() is None:
        calls.note_pulse(done.result())


def _cause(error: BaseException) -> str:
    """Returns the end of an error's message, without the traceback that Ray wraps around it."""
    return str(error.cause if isinstance(error, RayTaskError) else error).strip()[-500:]
