"""Tells Ray's autoscaler which nodes a campaign has work for."""

import time
from collections import defaultdict
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ray.util.placement_group import placement_group, placement_group_table, remove_placement_group

from farm.cluster.resources import NODE_LABEL
from farm.hardware.classes import parse_class, selector_kind

_MOST_PENDING = 32  # nodes of one kind; more are asked for as those arrive
_SETTLING_SECONDS = 5.0  # for a campaign to reserve a new node's slots, before it is taken to need yet another
_MOST_WRONG_NODES, _GIVING_UP_SECONDS = 2, 1800.0


def bundle_for(selector: str, threads: int) -> dict[str, float]:
    """Returns the Ray resources that stand for this hardware.

    Ray cannot see instruction sets, so worker groups declare `avx512` or `avx2` as a custom resource.
    """
    kind = selector_kind(selector)
    if kind == "cuda":
        return {"GPU": 1}
    if selector.startswith("cpu-"):
        hardware = parse_class(selector)
        selector, threads = hardware.features[0], hardware.threads
    return {"CPU": threads or 1} | ({selector: 1} if selector in ("avx2", "avx512") else {})


class Growth(NamedTuple):
    """Describes the nodes that a campaign would have the autoscaler add."""

    bundle: dict[str, float]  # the resources of each
    nodes: int
    suitable: frozenset[str] = frozenset()  # the known nodes that have what it is for


@dataclass
class _Request:
    """Holds the placement groups that stand for one kind of node."""

    groups: list[Any] = field(default_factory=list)
    landed_on: set[str] = field(default_factory=set)  # the new nodes on which one of them was placed
    not_before: float = 0.0


class AutoscalerRequest:
    """Asks for nodes by keeping a placement group pending for each. Its methods wait for Ray.

    Unlike Ray's `request_resources`, placement groups end with the job, and overwrite no other job's request. They
    exclude the nodes that the campaign knows, so they take nothing there. One that is placed on a new node stays until
    that node is probed, or the autoscaler would add another meanwhile.
    """

    def __init__(self) -> None:
        self._requests: defaultdict[Hashable, _Request] = defaultdict(_Request)

    def update(self, wanted: Mapping[Hashable, Growth], known: Mapping[str, Mapping[str, float]]) -> None:
        """Makes and withdraws requests. `known` holds the resources of each node that has been probed."""
        for key in {*wanted, *self._requests}:
            request, growth = self._requests[key], wanted.get(key, Growth({}, 0))
            self._withdraw_placed(request, known)
            wrong = (request.landed_on & known.keys()) - growth.suitable if growth.nodes else set()
            if len(wrong) >= _MOST_WRONG_NODES:  # Ray cannot tell them from the right ones, and would add ever more
                request.landed_on, request.not_before = set(), time.monotonic() + _GIVING_UP_SECONDS
                growth = Growth({}, 0)
            count = min(growth.nodes, _MOST_PENDING)
            while len(request.groups) > count:
                remove_placement_group(request.groups.pop())
            if len(request.groups) < count and time.monotonic() >= request.not_before:
                fitting = [
                    node
                    for node, resources in known.items()
                    if all(resources.get(name, 0) >= amount for name, amount in growth.bundle.items())
                ]
                elsewhere = [{NODE_LABEL: f"!in({','.join(fitting)})"}] if fitting else None
                for _ in range(count - len(request.groups)):
                    request.groups.append(placement_group([growth.bundle], bundle_label_selector=elsewhere))

    def _withdraw_placed(self, request: _Request, known: Mapping[str, object]) -> None:
        for group in list(request.groups):
            if node := placement_group_table(group).get("bundles_to_node_id", {}).get(0):
                request.landed_on.add(node)
                if node in known:
                    request.groups.remove(group)
                    remove_placement_group(group)
                    request.not_before = max(request.not_before, time.monotonic() + _SETTLING_SECONDS)
