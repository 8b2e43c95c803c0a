"""Chooses the slots that a campaign gives back: idle ones, and those that another campaign is due."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from farm.cluster.holding import Grant, Holding, overlaps
from farm.cluster.protocol import SlotDemand
from farm.cluster.sharing import Limit, Standing, limits_from, taken_cores, turn_seconds
from farm.hardware.classes import HardwareClass

_SPARE_SECONDS, _IDLE_SECONDS = 1.0, 10.0  # how long an idle slot is kept: one that no queue wants, and any other
_REGROWTH_SECONDS = 30.0  # between steps of growth, after a queue has left a slot idle that it wanted


@dataclass
class _Cap:
    """Limits a class whose queues wanted more slots than they could keep busy, as when a search proposes slowly."""

    slots: int
    wanted: int
    since: float


class IdleSlots:
    """Closes the slots that get no calls, and keeps a class from asking for the same number again at once."""

    def __init__(self) -> None:
        self._caps: dict[HardwareClass, _Cap] = {}

    def cap(self, demand: SlotDemand, now: float) -> float:
        """Returns the most slots that the class should have now."""
        cap = self._caps.get(demand.hardware)
        if cap is None or demand.usable > cap.wanted:
            self._caps.pop(demand.hardware, None)
            return math.inf
        if now > cap.since + _REGROWTH_SECONDS:
            cap.slots, cap.since = min(cap.wanted, math.ceil(cap.slots * 1.5)), now
        return cap.slots

    def close(self, holdings: Collection[Holding], demands: Sequence[SlotDemand], now: float) -> None:
        """Closes idle slots, newest first. A queue that has work keeps its last."""
        idle = []
        for holding in holdings:
            _note_use(holding, now)
            idle += [(holding, each) for each in holding.grants if each.state == "open" and each.last_used < now]
        held = {
            demand: sum(each.count(demand.hardware) for each in holdings if each.worker.node_id in demand.nodes)
            for demand in demands
        }
        for holding, grant in reversed(idle):
            hardware, seconds = grant.slot.hardware, now - grant.last_used
            served = [each for each in demands if each.hardware == hardware and holding.worker.node_id in each.nodes]
            wanting = [each for each in served if held[each] <= each.usable]
            if seconds < (_IDLE_SECONDS if wanting else _SPARE_SECONDS) or any(held[each] == 1 for each in wanting):
                continue
            holding.close(grant)
            for demand in served:
                held[demand] -= 1
            for demand in wanting:
                self._caps[hardware] = _Cap(held[demand], demand.usable, now)


def close_claimed(holdings: Mapping[str, Holding], ours: Standing, others: Sequence[Standing], now: float) -> None:
    """Closes what is above the level of another campaign's claim, newest first. The last slot first has its turn."""
    for limit in limits_from(ours, others):
        claimed = [holding for node, holding in holdings.items() if node in limit.nodes]
        limit.held = sum(_cost(limit, holding.staying) for holding in claimed)
        for holding in reversed(claimed):
            for grant in reversed(holding.grants):
                if limit.room >= 0 or grant.state != "open" or not (cost := _cost(limit, [grant])):
                    continue
                if now - grant.opened >= turn_seconds() or not (limit.claim.is_turn or limit.held <= cost):
                    before = _cost(limit, holding.staying)
                    holding.close(grant)
                    limit.held -= before - _cost(limit, holding.staying)


def close_overlapping(holdings: Mapping[str, Holding], ours: Standing, others: Sequence[Standing]) -> None:
    """Moves off cores that another campaign chose at the same moment. Until then the device locks part the two."""
    for other in others:
        for node in other.cores.keys() & ours.cores.keys() if other.id < ours.id else ():
            holding, taken = holdings[node], taken_cores(node, [ours, *others])
            for grant in holding.grants:
                if grant.state == "open" and not grant.slot.gpu and overlaps(grant.slot, other.cores[node]):
                    slots = holding.worker.inventory.slots(grant.slot.hardware)
                    if not all(overlaps(slot, taken) for slot in slots):
                        holding.close(grant)


def _cost(limit: Limit, grants: Sequence[Grant]) -> int:
    cores = {core for grant in grants for core in grant.cores}
    return limit.cost(len(cores), sum(bool(grant.slot.gpu) for grant in grants))


def _note_use(holding: Holding, now: float) -> None:
    """Notes the slots that have had a call since the last look. A class's other calls each use a core of its oldest."""
    calls, called, holding.worker.called = holding.worker.calls, holding.worker.called, set()
    for hardware in {grant.slot.hardware for grant in holding.grants}:
        grants = holding.of_class(hardware)
        cores = max(calls[hardware], hardware in called)
        for grant in grants:
            if cores > 0 or calls[grant.slot] or grant.slot in called:
                grant.last_used = grants[0].last_used = now
            cores -= len(grant.cores)
