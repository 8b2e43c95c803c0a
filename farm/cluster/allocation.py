"""Reserves slots as a campaign's queues need them, and gives them back when they are idle or another campaign's due.

It imports no Ray, and waits for nothing: the cluster answers later, through callbacks in the driver's thread.
"""

import math
import secrets
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import zip_longest
from typing import NamedTuple, Protocol

from farm.cluster.holding import Amount, Ask, Holding
from farm.cluster.protocol import Held, SlotDemand, Worker
from farm.cluster.releasing import IdleSlots, close_claimed, close_overlapping
from farm.cluster.sharing import Claim, Limit, Resource, Standing, limits_from, make_claim, next_ticket, taken_cores
from farm.hardware.classes import HardwareClass
from farm.hardware.cpu import Core
from farm.hardware.slots import Slot

_RETRY_SECONDS, _WRONG_GPU_SECONDS = 1.0, 30.0


class Granted(NamedTuple):
    """Holds Ray's answer to one request that it has met."""

    gpu: str | None  # the value of CUDA_VISIBLE_DEVICES that selects the GPU
    give_back: Callable[[], None]


class Cluster(Protocol):
    """Does for an Allocator what takes time."""

    def reserve(self, worker: Worker, amounts: list[Amount], then: Callable[[list[Granted | None]], None]) -> None:
        """Asks for each amount on the worker's node. None stands for one that was not free."""

    def tell(self, worker: Worker, slots: list[Slot], cores: list[Core], then: Callable[[], None]) -> None:
        """Has the worker keep to these slots and cores. `then` is called once it does, unless it is lost."""


@dataclass(frozen=True)
class View:
    """Holds what was last seen of the cluster."""

    free: dict[str, Amount] = field(default_factory=dict)  # by node
    others: Sequence[Standing] = ()  # of the other campaigns


class Allocator:
    """Decides which slots a campaign holds, up to `most` of each class. It keeps each worker's `held` up to date."""

    def __init__(self, name: str, most: int | None, cluster: Cluster, clock: Callable[[], float]) -> None:
        self._most, self._cluster, self._now = most or math.inf, cluster, clock
        self.holdings: dict[str, Holding] = {}  # by node
        self.view = View()
        self.standing = Standing(secrets.token_hex(8), name)
        self.waits: list[str] = []  # what each class that has work and no slot is waiting for
        self.unmet: dict[SlotDemand, int] = {}  # slots that have a full load waiting, and that no node has free
        self.on_change: Callable[[], None] = lambda: None
        self._tickets: dict[SlotDemand, int] = {}
        self._claims: dict[SlotDemand, list[Claim]] = {}
        self._idle = IdleSlots()

    def add_worker(self, worker: Worker, total: Amount) -> None:
        worker.held = Held()
        self.holdings[worker.node_id] = Holding(worker, total)

    def remove_worker(self, worker: Worker) -> None:
        for reservation in self.holdings.pop(worker.node_id).reservations:
            reservation.give_back()

    def update(self, demands: Sequence[SlotDemand]) -> None:
        """Gives back, asks and claims, for what the queues want now. Call it several times a second."""
        self._note_holdings()
        others, now = self.view.others, self._now()
        self._idle.close(self.holdings.values(), demands, now)
        close_claimed(self.holdings, self.standing, others, now)
        close_overlapping(self.holdings, self.standing, others)
        for holding in self.holdings.values():
            self._settle(holding)
        limits, claims, tickets = limits_from(self.standing, others), {}, {}
        self.waits, self.unmet = [], {}
        for demand in demands:
            hardware = demand.hardware
            holdings = [holding for node, holding in self.holdings.items() if node in demand.nodes]
            held = sum(holding.count(hardware) for holding in holdings)
            in_all = sum(holding.count(hardware) for holding in self.holdings.values())
            room = min(self._most - in_all, max(self._idle.cap(demand, now) - in_all, not held))
            if holdings and held == sum(holding.asked[hardware] for holding in holdings):
                tickets[demand] = self._tickets.get(demand) or next_ticket(others)
            missing = int(max(0, min(demand.usable - held, room))) if holdings else 0
            left = self._ask(hardware, holdings, missing, limits, tickets.get(demand)) if missing else 0
            if (unmet := min(left, demand.full - held - (missing - left))) > 0:
                self.unmet[demand] = unmet
            if any(holding.asked[hardware] for holding in holdings):
                claims[demand] = self._claims.get(demand, [])  # or another could take what was freed for this one
            elif left:
                claims[demand] = self._new_claims(hardware, holdings, left, tickets.get(demand))
                if not held and all(holding.is_settled for holding in holdings):
                    self.waits.append(self._describe_wait(hardware, holdings))
        self._add_lacking_cores(limits)
        self._tickets, self._claims = tickets, claims
        self.standing = replace(self.standing, claims=[claim for each in claims.values() for claim in each])

    def awaits_turn(self, node: str) -> bool:
        """Says whether a queue that the node could serve has work and no slot."""
        return any(node in demand.nodes for demand in self._tickets)

    def _note_holdings(self) -> None:
        used = {node: each for node, each in self.holdings.items() if each.reservations}
        cores = {node: sorted(core.identity for core in each.cores) for node, each in used.items()}
        gpus = {node: sum(bool(one.gpu) for one in each.reservations) for node, each in used.items()}
        self.standing = replace(self.standing, cores=cores, gpus=gpus)

    def _settle(self, holding: Holding) -> None:
        """Takes closing slots from the queues, and tells the worker of any change. Ray is told after the worker."""
        self._publish(holding)
        if holding.is_telling or holding.asked:
            return
        holding.remove_drained()
        if holding.has_changed:
            holding.is_telling, holding.has_changed = True, False
            cores = {core for grant in holding.grants for core in grant.cores}
            in_order = [core for core in holding.worker.inventory.cores if core in cores]
            slots = [grant.slot for grant in holding.grants]
            self._cluster.tell(holding.worker, slots, in_order, partial(self._on_told, holding))

    def _on_told(self, holding: Holding) -> None:
        holding.is_telling = False
        for grant in holding.grants:
            if grant.state == "new":
                grant.state = "open"
                grant.opened = grant.last_used = self._now()
        holding.give_back_unused()
        self._publish(holding)

    def _publish(self, holding: Holding) -> None:
        grants = [grant for grant in holding.grants if grant.state == "open"]
        held = Held(tuple(grant.slot for grant in grants), len({core for grant in grants for core in grant.cores}))
        if held != holding.worker.held:
            holding.worker.held = held
            self.on_change()

    def _ask(
        self, hardware: HardwareClass, holdings: list[Holding], missing: int, limits: list[Limit], ticket: int | None
    ) -> int:
        """Asks for free slots, first on the nodes that are in use already. Returns how many are still missing."""
        for holding in sorted(holdings, key=lambda holding: not holding.grants):
            node = holding.worker.node_id
            if missing and holding.is_settled and self._now() >= holding.not_before:
                binding = [limit for limit in limits if limit.binds(node, ticket)]
                fitting = holding.asks(hardware, self._free(node), self._taken(node), missing)
                if asks := [ask for ask in fitting if _take(binding, ask.cores, ask.gpus)]:
                    self._reserve(holding, hardware, asks)
                    missing -= len(asks)
        return missing

    def _add_lacking_cores(self, limits: list[Limit]) -> None:
        """Asks for the cores that have come free on nodes whose GPUs were granted with too few to build for them."""
        for node, holding in self.holdings.items():
            if holding.grants and holding.is_settled and self._now() >= holding.not_before:
                count = min(holding.lacking_cores(), holding.cores_in(self._free(node)))
                if count and _take([limit for limit in limits if limit.binds(node, None)], count, 0):
                    self._reserve(holding, holding.grants[0].slot.hardware, [], count)

    def _reserve(self, holding: Holding, hardware: HardwareClass, asks: list[Ask], more_cores: int = 0) -> None:
        node, holding.asked[hardware] = holding.worker.node_id, len(asks)
        amounts = list(map(holding.amount, asks)) or [Amount(holding.amount(Ask(more_cores)).cpus)]
        free = self._free(node)
        self.view.free[node] = Amount(
            max(0, free.cpus - sum(each.cpus for each in amounts)), free.gpus - sum(each.gpus for each in amounts)
        )

        def on_answers(answers: list[Granted | None]) -> None:
            holding.asked.clear()
            for ask, answer in zip_longest(asks, answers):
                if answer is None:
                    holding.not_before = self._now() + _RETRY_SECONDS
                elif self.holdings.get(node) is not holding:
                    answer.give_back()
                elif ask is None:
                    holding.add_cores(more_cores, self._taken(node), answer.give_back)
                else:
                    self._add(holding, hardware, ask, answer)
            if self.holdings.get(node) is holding:
                self._settle(holding)

        self._cluster.reserve(holding.worker, amounts, on_answers)

    def _add(self, holding: Holding, hardware: HardwareClass, ask: Ask, answer: Granted) -> None:
        gpus = (slot.gpu for slot in holding.worker.inventory.slots(hardware))
        gpu = next((gpu for gpu in gpus if gpu and gpu.visible_as == answer.gpu), None)
        if ask.gpus and gpu is None:  # the node has several products, and Ray cannot be asked for one of them
            holding.not_before = self._now() + _WRONG_GPU_SECONDS
            answer.give_back()
        elif not holding.add(ask, gpu, self._taken(holding.worker.node_id), answer.give_back):
            answer.give_back()

    def _new_claims(
        self, hardware: HardwareClass, holdings: list[Holding], slots: int, ticket: int | None
    ) -> list[Claim]:
        """Returns the claims for missing slots. A GPU that is free may still lack a core."""
        if not self.view.others:
            return []
        free = {holding.worker.node_id: self._free(holding.worker.node_id) for holding in holdings}
        cores = {node: self.holdings[node].cores_in(amount) for node, amount in free.items()}
        wants: list[tuple[Resource, dict[str, int], int, int]] = [("cores", cores, hardware.threads, slots)]
        if hardware.kind == "cuda":
            gpus = {node: amount.gpus for node, amount in free.items()}
            beside_free_gpu = {node: count for node, count in cores.items() if gpus[node]}
            wants = [("gpus", gpus, 1, slots), ("cores", beside_free_gpu, 1, slots * holdings[0].cores_per_gpu)]
        claims = (
            make_claim(self.standing, self.view.others, resource, amounts, size, count * size, ticket)
            for resource, amounts, size, count in wants
        )
        return list(filter(None, claims))

    def _describe_wait(self, hardware: HardwareClass, holdings: list[Holding]) -> str:
        nodes = [holding.worker.node_id for holding in holdings]
        names = sorted({other.name for other in self.view.others if other.amount("cores", nodes)})
        holders = f"campaign {', '.join(names)}" if names else "other Ray jobs"
        resource = "GPUs" if hardware.kind == "cuda" and not any(self._free(node).gpus for node in nodes) else "CPUs"
        return f"waiting for a slot of {hardware}, whose {resource} are held by {holders}"

    def _free(self, node: str) -> Amount:
        """Returns what is free on a node. What a campaign has given back counts only once its standing says so."""
        free, holding, others = self.view.free.get(node, Amount()), self.holdings[node], self.view.others
        if not others:
            return free
        cores = len(holding.worker.inventory.cores)
        unclaimed = cores - len(holding.cores) - sum(other.amount("cores", [node]) for other in others)
        gpus = holding.total.gpus - sum(each.amount("gpus", [node]) for each in (self.standing, *others))
        return Amount(max(0, min(free.cpus, holding.total.cpus * unclaimed / cores)), max(0, min(free.gpus, gpus)))

    def _taken(self, node: str) -> set[int]:
        return taken_cores(node, self.view.others)


def _take(limits: list[Limit], cores: int, gpus: int) -> bool:
    """Counts these devices against the limits, if all have room for them."""
    if any(limit.cost(cores, gpus) > max(0, limit.room) for limit in limits):
        return False
    for limit in limits:
        limit.held += limit.cost(cores, gpus)
    return True
