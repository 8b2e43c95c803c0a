"""Defines what the driver needs from a pool of workers. It imports no Ray, so a simulated pool can stand in."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Concatenate, Generic, NamedTuple, ParamSpec, Protocol, TypeVar

from farm.campaign.placement import HardwareRequest
from farm.hardware.classes import HardwareClass
from farm.hardware.slots import Inventory, Slot
from farm.records.types import Toolchain

if TYPE_CHECKING:
    from farm.worker.node import WorkerNode

P = ParamSpec("P")
T = TypeVar("T")

NO_CPUS = "Ray was given none of its CPUs"  # why a node is unusable; this is normal for a head node


class Held(NamedTuple):
    """Holds the part of a node that a campaign has reserved, and may send work to."""

    slots: tuple[Slot, ...] = ()
    cores: int = 0


@dataclass(frozen=True)
class SlotDemand:
    """Says how many slots of a class, on the nodes that have the right toolchain, there is work for."""

    hardware: HardwareClass
    nodes: frozenset[str]
    usable: int = field(compare=False)  # would each get a candidate; so many are taken if they are free
    full: int = field(compare=False)  # would each get a whole batch; the autoscaler is asked for so many


@dataclass(eq=False)
class Worker:
    """Describes one worker process to the driver. A process that replaces it on the same node is another Worker."""

    node_id: str
    handle: Any  # what its pool reaches it by, such as a Ray actor
    inventory: Inventory
    toolchains: dict[tuple[str, HardwareClass], Toolchain] = field(default_factory=dict)  # by tuner and class
    toolchain_errors: list[str] = field(default_factory=list)  # why it cannot run some of the campaign's tuners
    waited: float = 0.0  # seconds that it has waited for other campaigns' locks, as last reported
    is_alive: bool = True
    held: Held | None = None  # None where the campaign has the whole cluster to itself
    calls: Counter[Slot | HardwareClass] = field(default_factory=Counter)  # under way, by the slot or class they name
    called: set[Slot | HardwareClass] = field(default_factory=set)  # by calls that have ended since the pool looked

    @property
    def cores(self) -> int:
        """Returns how many cores it may use now."""
        return len(self.inventory.cores) if self.held is None else self.held.cores

    def slots(self, hardware: HardwareClass) -> list[Slot]:
        """Returns the slots of a class that it may use now. With none, it may be sent no call for that class."""
        if self.held is None:
            return self.inventory.slots(hardware)
        return [slot for slot in self.held.slots if slot.hardware == hardware]


@dataclass(frozen=True)
class Reply(Generic[T]):
    """Holds how a call to a worker ended: it returned `value`, it raised `error`, or the worker was `lost`.

    A lost call can be made again on another worker.
    """

    value: T | None = None
    error: BaseException | None = None
    lost: bool = False


class WorkerCall(Generic[T]):
    """Stands for a call that a worker has not answered yet."""

    def __init__(self) -> None:
        self.callback: Callable[[Reply[T]], None] | None = None

    def then(self, callback: Callable[[Reply[T]], None]) -> None:
        """Has a later `WorkerPool.poll` pass the reply to `callback`. Without one, even a failure is ignored."""
        self.callback = callback


class WorkerPool(Protocol):
    """Keeps one worker on each usable node, replaces those that die, and adds one for each node that joins.

    Every callback runs inside `poll`, in its caller's thread, so the driver needs no locks.
    """

    workers: dict[str, Worker]  # those that are ready, by node id
    unusable: dict[str, str]  # why a node gets no worker, by node id
    hosts: dict[str, str]  # host names, by node id
    on_join: Callable[[Worker], None]  # called once the worker is in `workers`
    on_loss: Callable[[], None]  # called once a worker has left `workers`
    on_slots: Callable[[], None]  # called once some worker's `held` has changed
    on_wait: Callable[[list[str]], None]  # is told what the campaign is waiting for, of what others hold
    slot_demands: Callable[[], list[SlotDemand]]  # is asked a few times a second what to reserve

    @property
    def is_starting(self) -> bool:
        """Says whether some node's worker is on its way, and not yet in `workers`."""

    def poll(self, seconds: float) -> None:
        """Waits up to `seconds` for a reply, a new worker or a loss, and then handles all that have arrived."""

    def call(
        self,
        worker: Worker,
        function: Callable[Concatenate["WorkerNode", P], T],
        *arguments: P.args,
        **keywords: P.kwargs,
    ) -> WorkerCall[T]:
        """Starts `function(node, ...)` on the worker's WorkerNode, and returns at once.

        The function is pickled by its name, so it must be a method of WorkerNode or a module's top-level function.
        One of its positional arguments is the slot or else the class that it uses, which stays reserved until it ends.
        """

    def request_hardware(self, wanted: set[HardwareRequest]) -> None:
        """Asks the cluster's autoscaler for this hardware, and withdraws every other request of this campaign."""
