"""The workers: one on each node, replaced when it dies, and added when a node joins."""

import queue
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

import farm
from farm.campaign.placement import classes_for
from farm.campaign.plan import Plan
from farm.cluster.actor import Worker
from farm.errors import FarmError
from farm.hardware.classes import HardwareClass
from farm.hardware.slots import Inventory
from farm.records.types import Toolchain
from farm.worker.files import chunks, origin_of

NO_CPUS = "Ray was given none of its CPUs"
_LOOK_SECONDS = 1.0
_MOST_DEATHS_IN_A_ROW = 8
_START_SECONDS = 900  # a job's runtime environment may have to be installed first

_WorkerActor = ray.remote(num_cpus=0, max_concurrency=2000)(Worker)


@dataclass(eq=False)
class Member:
    node_id: str
    actor: Any
    inventory: Inventory
    toolchains: dict[tuple[str, HardwareClass], Toolchain] = field(default_factory=dict)
    lacks: list[str] = field(default_factory=list)  # why it has no toolchain for some of the campaign's tuners
    waited: float = 0.0
    alive: bool = True


@dataclass(frozen=True)
class Reply:
    """Of a call to a worker. With neither value nor error the worker was lost, and the call can be made elsewhere."""

    value: Any = None
    error: BaseException | None = None
    lost: bool = False


class Fleet:
    """It starts recruiting at once. Callbacks run in the thread that calls `attend`."""

    def __init__(self, plan: Plan | None) -> None:
        self._plan = plan
        self.on_join: Callable[[Member], None] = lambda member: None
        self.on_loss: Callable[[], None] = lambda: None
        self.members: dict[str, Member] = {}
        self.unusable: dict[str, str] = {}  # by node id
        self.hosts: dict[str, str] = {}
        self._actors: dict[str, Any] = {}
        self._deaths: Counter[str] = Counter()
        self._events: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._recruiters = ThreadPoolExecutor(16)
        self._next_look = 0.0
        self._look_for_nodes()

    @property
    def is_recruiting(self) -> bool:
        return self._next_look == 0 or len(self._actors) > len(self.members)

    def attend(self, seconds: float) -> None:
        """Waits for something to happen, and handles all that has."""
        if time.monotonic() >= self._next_look:
            self._look_for_nodes()
        with suppress(queue.Empty):
            self._events.get(timeout=seconds)()
            for _ in range(self._events.qsize()):
                self._events.get_nowait()()

    def call(self, member: Member, method: str, *arguments: Any, then: Callable[[Reply], None] | None = None) -> None:
        """Calls a method of the member's Node."""
        future = member.actor.call.remote(method, *arguments).future()
        if then:
            future.add_done_callback(lambda done: self._events.put(lambda: then(self._reply(member, done))))

    def close(self) -> None:
        self._recruiters.shutdown(wait=False, cancel_futures=True)
        with suppress(RayError):
            if closing := [member.actor.close.remote() for member in self.members.values()]:
                ray.wait(closing, num_returns=len(closing), timeout=10)
            for actor in list(self._actors.values()):
                ray.kill(actor)

    def _reply(self, member: Member, done: Future[Any]) -> Reply:
        error = done.exception()
        if error is None:
            self._deaths[member.node_id] = 0
            return Reply(done.result())
        if isinstance(error, RayTaskError) and not isinstance(error.cause, OSError | MemoryError):
            return Reply(error=error.cause)
        self._lose(member, _cause(error))  # its death, or trouble with its disk or memory
        return Reply(lost=True)

    def _lose(self, member: Member, why: str) -> None:
        if member.alive:
            member.alive = False
            del self.members[member.node_id]
            self._dismiss(member.node_id, why)
            self.on_loss()

    def _dismiss(self, node_id: str, why: str, for_good: bool = False) -> None:
        ray.kill(self._actors.pop(node_id))
        self._deaths[node_id] += 1
        self._next_look = 0
        if for_good or self._deaths[node_id] >= _MOST_DEATHS_IN_A_ROW:
            self.unusable[node_id] = why

    def _look_for_nodes(self) -> None:
        self._next_look = time.monotonic() + _LOOK_SECONDS
        nodes = {node["NodeID"]: node for node in ray.nodes() if node["Alive"]}
        for member in [member for node_id, member in self.members.items() if node_id not in nodes]:
            self._lose(member, "its node left the cluster")
        cpus_on_host: Counter[str] = Counter()
        for node_id, node in sorted(nodes.items()):
            host = self.hosts[node_id] = node["NodeManagerHostname"]
            cpus, gpus = (int(node["Resources"].get(resource, 0)) for resource in ("CPU", "GPU"))
            if not cpus:
                self.unusable[node_id] = NO_CPUS
            elif node_id not in self._actors and node_id not in self.unusable:
                here = NodeAffinitySchedulingStrategy(node_id, soft=False)
                actor = self._actors[node_id] = _WorkerActor.options(scheduling_strategy=here).remote()
                self._recruiters.submit(self._recruit, node_id, actor, (cpus, gpus, cpus_on_host[host]))
            cpus_on_host[host] += cpus

    def _recruit(self, node_id: str, actor: Any, share: tuple[int, int, int]) -> None:
        try:
            inventory = ray.get(actor.probe.remote(*share, farm.__version__), timeout=_START_SECONDS)
            member = Member(node_id, actor, inventory)
            if self._plan:
                self._equip(member, self._plan)
        except Exception as error:
            why, for_good = _cause(error), isinstance(getattr(error, "cause", error), FarmError)
            self._events.put(lambda: self._dismiss(node_id, why, for_good))
        else:
            self._events.put(lambda: self._admit(member))

    def _equip(self, member: Member, plan: Plan) -> None:
        wanted = {
            (tuner, hardware)
            for item in plan.items
            for hardware in classes_for(item, member.inventory)
            for tuner in (item.tuner.name, *item.tuner.uses)
        }
        if not wanted:
            return
        origin = origin_of(plan.sources, bool(ray.get_runtime_context().runtime_env.get("working_dir")))
        needs_files = ray.get(member.actor.enlist.remote(plan.name, origin))
        for tuner, hardware in wanted:
            self.call(member, "warm_up", tuner, hardware)
        found = ray.get(member.actor.toolchains.remote(list(wanted)))
        member.toolchains = {key: toolchain for key, toolchain in found.items() if not isinstance(toolchain, str)}
        member.lacks = sorted({why for why in found.values() if isinstance(why, str)})
        if not member.toolchains:
            raise FarmError(member.lacks[0])
        if needs_files:
            sent: list[Any] = []
            for chunk in chunks(plan.sources):
                sent.append(member.actor.receive.remote(*chunk))
                ray.get(sent[:-4])
                del sent[:-4]
            ray.get(sent)

    def _admit(self, member: Member) -> None:
        self.members[member.node_id] = member
        self.on_join(member)


def survey() -> Fleet:
    """The nodes of the connected cluster, probed."""
    fleet = Fleet(None)
    try:
        while fleet.is_recruiting:
            fleet.attend(0.2)
    finally:
        fleet.close()
    return fleet


def _cause(error: BaseException) -> str:
    return str(error.cause if isinstance(error, RayTaskError) else error).strip()[-500:]
