"""Keeps a Ray actor running on each node of the cluster, and carries calls to it."""

import queue
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, TypeVar

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

import farm
from farm.campaign.placement import HardwareRequest, needed_toolchains
from farm.campaign.plan import Plan
from farm.cluster.actor import WorkerActor
from farm.cluster.autoscaling import AutoscalerRequest
from farm.cluster.protocol import NO_CPUS, Reply, Worker, WorkerCall
from farm.errors import FarmError
from farm.tuners.sources import Sources
from farm.worker.files import chunks, origin_of

if TYPE_CHECKING:  # it is slow to import, and the workers should start first
    from farm.worker.node import WorkerNode

P = ParamSpec("P")
T = TypeVar("T")

_SCAN_SECONDS = 1.0  # between looks at the cluster's list of nodes
_MAX_DEATHS_IN_A_ROW = 8  # of one node's workers, before that node is given up
_START_SECONDS = 900  # a job's runtime environment may have to be installed first
_MAX_CHUNKS_IN_FLIGHT = 4  # of the campaign's files, to each node

_RemoteActor = ray.remote(num_cpus=0, max_concurrency=2000)(WorkerActor)


class RayWorkerPool:
    """Implements `WorkerPool` on the connected Ray cluster, and starts its workers at once.

    With no plan it only probes the nodes. Workers start, and replies arrive, in other threads. Those only queue an
    event, which `poll` then handles.
    """

    def __init__(self, plan: Plan | None) -> None:
        self._plan = plan
        self.on_join: Callable[[Worker], None] = lambda worker: None
        self.on_loss: Callable[[], None] = lambda: None
        self.workers: dict[str, Worker] = {}
        self.unusable: dict[str, str] = {}
        self.hosts: dict[str, str] = {}
        self._actors: dict[str, Any] = {}  # by node id, also those that are still starting
        self._deaths: Counter[str] = Counter()  # on each node, since its last successful call
        self._events: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._starters = ThreadPoolExecutor(16)
        self._autoscaler = AutoscalerRequest()
        self._next_scan = 0.0  # 0 after a death, until the scan that replaces the worker
        self._scan_nodes()

    @property
    def is_starting(self) -> bool:
        return self._next_scan == 0 or len(self._actors) > len(self.workers)

    def poll(self, seconds: float) -> None:
        if time.monotonic() >= self._next_scan:
            self._scan_nodes()
        with suppress(queue.Empty):
            self._events.get(timeout=seconds)()
            for _ in range(self._events.qsize()):
                self._events.get_nowait()()

    def call(
        self,
        worker: Worker,
        function: Callable[Concatenate["WorkerNode", P], T],
        *arguments: P.args,
        **keywords: P.kwargs,
    ) -> WorkerCall[T]:
        call: WorkerCall[T] = WorkerCall()
        future = worker.handle.call.remote(function, *arguments, **keywords).future()
        future.add_done_callback(lambda done: self._events.put(lambda: self._deliver(worker, call, done)))
        return call

    def request_hardware(self, wanted: set[HardwareRequest]) -> None:
        self._autoscaler.update(wanted)

    def close(self) -> None:
        """Gives the workers ten seconds to end their children and remove their files, and then kills them."""
        self._starters.shutdown(wait=False, cancel_futures=True)
        with suppress(RayError):
            if closing := [worker.handle.close.remote() for worker in self.workers.values()]:
                ray.wait(closing, num_returns=len(closing), timeout=10)
            for actor in list(self._actors.values()):
                ray.kill(actor)

    def _deliver(self, worker: Worker, call: WorkerCall[T], done: Future[T]) -> None:
        """Passes a finished call's reply to its callback.

        Trouble with the node's disk or memory counts as the worker's death, since the call may succeed elsewhere.
        """
        if call.callback is None:
            return
        error = done.exception()
        if error is None:
            self._deaths[worker.node_id] = 0
            call.callback(Reply(done.result()))
        elif isinstance(error, RayTaskError) and not isinstance(error.cause, OSError | MemoryError):
            call.callback(Reply(error=error.cause))
        else:
            self._drop_worker(worker, _cause(error))
            call.callback(Reply(lost=True))

    def _add_worker(self, worker: Worker) -> None:
        self.workers[worker.node_id] = worker
        self.on_join(worker)

    def _drop_worker(self, worker: Worker, why: str) -> None:
        if worker.is_alive:
            worker.is_alive = False
            del self.workers[worker.node_id]
            self._kill_actor(worker.node_id, why)
            self.on_loss()

    def _kill_actor(self, node_id: str, why: str, is_permanent: bool = False) -> None:
        """Kills a node's actor. The next scan starts another, unless the failure is permanent or keeps recurring."""
        ray.kill(self._actors.pop(node_id))
        self._deaths[node_id] += 1
        self._next_scan = 0
        if is_permanent or self._deaths[node_id] >= _MAX_DEATHS_IN_A_ROW:
            self.unusable[node_id] = why

    def _scan_nodes(self) -> None:
        """Drops the workers of nodes that have left, and starts one on each usable node that has none."""
        self._next_scan = time.monotonic() + _SCAN_SECONDS
        nodes = {node["NodeID"]: node for node in ray.nodes() if node["Alive"]}
        for worker in [worker for node_id, worker in self.workers.items() if node_id not in nodes]:
            self._drop_worker(worker, "its node left the cluster")
        cpus_on_host: Counter[str] = Counter()  # nodes that share a host each skip the cores of those before them
        for node_id, node in sorted(nodes.items()):
            host = self.hosts[node_id] = node["NodeManagerHostname"]
            cpus, gpus = (int(node["Resources"].get(resource, 0)) for resource in ("CPU", "GPU"))
            if not cpus:
                self.unusable[node_id] = NO_CPUS
            elif node_id not in self._actors and node_id not in self.unusable:
                here = NodeAffinitySchedulingStrategy(node_id, soft=False)
                actor = self._actors[node_id] = _RemoteActor.options(scheduling_strategy=here).remote()
                self._starters.submit(self._start_worker, node_id, actor, cpus, gpus, cpus_on_host[host])
            cpus_on_host[host] += cpus

    def _start_worker(self, node_id: str, actor: Any, cpus: int, gpus: int, skipped_cpus: int) -> None:
        """Probes and prepares a node, in a thread of its own. After a FarmError the node is not tried again."""
        try:
            probe = actor.probe.remote(cpus, gpus, skipped_cpus, farm.__version__)
            worker = Worker(node_id, actor, ray.get(probe, timeout=_START_SECONDS))
            if self._plan:
                self._prepare(worker, self._plan)
        except Exception as error:
            why, is_permanent = _cause(error), isinstance(getattr(error, "cause", error), FarmError)
            self._events.put(lambda: self._kill_actor(node_id, why, is_permanent))
        else:
            self._events.put(lambda: self._add_worker(worker))

    def _prepare(self, worker: Worker, plan: Plan) -> None:
        """Starts the worker's tuners, reads their toolchains, and sends the campaign's files if it cannot see them."""
        needed = needed_toolchains(plan, worker.inventory)
        if not needed:
            return
        origin = origin_of(plan.sources, bool(ray.get_runtime_context().runtime_env.get("working_dir")))
        needs_files = ray.get(worker.handle.start.remote(plan.name, origin))
        for tuner, hardware in needed:
            worker.handle.warm_up.remote(tuner, hardware)  # not awaited
        found = ray.get(worker.handle.toolchains.remote(list(needed)))
        worker.toolchains = {key: toolchain for key, toolchain in found.items() if not isinstance(toolchain, str)}
        worker.toolchain_errors = sorted({why for why in found.values() if isinstance(why, str)})
        if not worker.toolchains:
            raise FarmError(worker.toolchain_errors[0])
        if needs_files:
            _send_files(worker, plan.sources)


def _send_files(worker: Worker, sources: Sources) -> None:
    in_flight: list[Any] = []
    for chunk in chunks(sources):
        in_flight.append(worker.handle.write_file.remote(*chunk))
        if len(in_flight) > _MAX_CHUNKS_IN_FLIGHT:
            ray.get(in_flight.pop(0))
    ray.get(in_flight)


def probe_nodes() -> RayWorkerPool:
    """Probes every node of the connected cluster. Returns the closed pool, whose attributes hold what it found."""
    pool = RayWorkerPool(None)
    try:
        while pool.is_starting:
            pool.poll(0.2)
    finally:
        pool.close()
    return pool


def _cause(error: BaseException) -> str:
    """Returns the end of an error's message, without the traceback that Ray wraps around it."""
    return str(error.cause if isinstance(error, RayTaskError) else error).strip()[-500:]
