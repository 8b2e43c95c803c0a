"""Decides how the campaigns on one cluster share its slots. Ray itself gives them to whoever asks first.

Each campaign publishes its `Standing`, and reads the others'. One that has less than its fair share makes a `Claim`,
and the others give back what they have above that share. Where there is not a slot for each, they take turns.
"""

import math
import os
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Literal

Resource = Literal["cores", "gpus"]


def turn_seconds() -> float:
    """Returns how long a campaign keeps its last slot while another waits for it."""
    return float(os.environ.get("FARM_TURN_SECONDS", 30))


@dataclass(frozen=True)
class Claim:
    """Says that a campaign wants more of a resource on some nodes."""

    resource: Resource
    nodes: list[str]
    missing: int
    level: float | None = None  # the most that another campaign may hold there; None if this one has its share
    is_turn: bool = False  # whether the others may first finish their turn
    ticket: int | None = None  # its place in the line of campaigns that have no slot of their class


@dataclass(frozen=True)
class Standing:
    """Says what one campaign holds, and what it wants."""

    id: str
    name: str
    cores: dict[str, list[int]] = field(default_factory=dict)  # by node, their identities
    gpus: dict[str, int] = field(default_factory=dict)  # by node, how many
    claims: list[Claim] = field(default_factory=list)

    def amount(self, resource: Resource, nodes: Collection[str]) -> int:
        if resource == "gpus":
            return sum(self.gpus.get(node, 0) for node in nodes)
        return sum(len(self.cores.get(node, ())) for node in nodes)

    def appetite(self, resource: Resource, nodes: set[str]) -> int:
        """Returns how much of a resource it would hold on these nodes if it were alone."""
        claims = (claim for claim in self.claims if claim.resource == resource and not nodes.isdisjoint(claim.nodes))
        return self.amount(resource, nodes) + sum(claim.missing for claim in claims)


def fair_level(total: float, appetites: Sequence[float]) -> float:
    """Returns the most that anyone gets if `total` is shared equally, and what one does not want goes to the others."""
    for served, appetite in enumerate(sorted(appetites)):
        if appetite > (level := total / (len(appetites) - served)):
            return level
        total -= appetite
    return math.inf


def make_claim(
    ours: Standing,
    others: Sequence[Standing],
    resource: Resource,
    free: dict[str, int],
    size: int,
    missing: int,
    ticket: int | None,
) -> Claim | None:
    """Returns the claim for `missing` more of a resource in pieces of `size`, or None if no campaign is in the way.

    `free` is what nobody holds on each suitable node. What other Ray jobs hold cannot be claimed.
    """
    theirs = {node: sum(other.amount(resource, [node]) for other in others) for node in free}
    contested = sorted(node for node in free if theirs[node] and theirs[node] + free[node] >= size)
    if not contested:
        return None
    nodes = {*contested, *(node for node in free if ours.amount(resource, [node]))}
    held = ours.amount(resource, nodes)
    total = held + sum(theirs[node] + free[node] for node in nodes)
    level = fair_level(total, [held + missing, *(other.appetite(resource, nodes) for other in others)])
    if held + size <= level < math.inf:
        return Claim(resource, sorted(nodes), missing, level, ticket=ticket)
    if ticket is None:
        return Claim(resource, sorted(nodes), missing)
    node = contested[ticket % len(contested)]
    holders = sum(bool(other.amount(resource, [node])) for other in others)
    return Claim(resource, [node], missing, (theirs[node] + free[node] - size) / holders, True, ticket)


def taken_cores(node: str, standings: Sequence[Standing]) -> set[int]:
    return {identity for standing in standings for identity in standing.cores.get(node, ())}


def next_ticket(others: Sequence[Standing]) -> int:
    return 1 + max((claim.ticket or 0 for other in others for claim in other.claims), default=0)


class Limit:
    """Tracks how much more this campaign may take under another's claim. A negative `room` is to be given back."""

    def __init__(self, claim: Claim, claimant: Standing, ours: Standing) -> None:
        assert claim.level is not None
        self.claim, self.nodes, self._claimant, self._id = claim, set(claim.nodes), claimant.id, ours.id
        self.held = ours.amount(claim.resource, claim.nodes)
        self._level = claim.level

    @property
    def room(self) -> float:
        return self._level - self.held

    def cost(self, cores: int, gpus: int) -> int:
        return gpus if self.claim.resource == "gpus" else cores

    def binds(self, node: str, ticket: int | None) -> bool:
        """Says whether it applies on a node. A class with no slot has a `ticket`, and lets only earlier ones pass."""
        if node not in self.nodes:
            return False
        return ticket is None or (self.claim.ticket or math.inf, self._claimant) < (ticket, self._id)


def limits_from(ours: Standing, others: Sequence[Standing]) -> list[Limit]:
    return [Limit(claim, other, ours) for other in others for claim in other.claims if claim.level is not None]
