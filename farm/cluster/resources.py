"""Reserves Ray's resources, sees which are free, and exchanges standings with the cluster's other campaigns.

Every function here waits for Ray, so the pool calls them in other threads than the driver's.
"""

import json
import time
from contextlib import suppress
from dataclasses import asdict
from typing import Any

import ray
from ray._private.state import available_resources_per_node
from ray.exceptions import RayError
from ray.experimental import internal_kv
from ray.util.placement_group import placement_group, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from farm.cluster.allocation import View
from farm.cluster.holding import Amount
from farm.cluster.sharing import Claim, Standing

NODE_LABEL = "ray.io/node-id"
_GRANT_SECONDS = 3.0  # for resources that were free a moment ago
_GPU_NAME_SECONDS = 120
_STALE_SECONDS = 10.0  # a standing that has not been written again for so long is of a driver that has died
_NAMESPACE = b"farm-campaigns-1"  # in Ray's key-value store; the number is that of a standing's format


@ray.remote(num_cpus=0, num_gpus=1, max_retries=0)
def _name_gpu() -> list[str]:
    return ray.get_runtime_context().get_accelerator_ids()["GPU"]


def reserve(node_id: str, amounts: list[Amount], names_gpus: bool) -> list[tuple[Any, str | None] | None]:
    """Returns for each amount its placement group and its GPU, or None if the node does not have it free.

    A placement group needs no process, and ends with the job. It does not say which GPU it holds, so with `names_gpus`
    a task in it is asked. An amount of nothing needs no group.
    """
    bundles = [{name: count for name, count in zip(("CPU", "GPU"), amount, strict=True) if count} for amount in amounts]
    here = [{NODE_LABEL: node_id}]
    groups = [placement_group([bundle], bundle_label_selector=here) if bundle else None for bundle in bundles]
    answers: list[tuple[Any, str | None] | None] = [None] * len(groups)
    try:
        deadline, names = time.monotonic() + _GRANT_SECONDS, {}
        for index, group in enumerate(groups):
            if group and not group.wait(max(1.0, deadline - time.monotonic())):
                break
            deadline = max(deadline, time.monotonic() + _GRANT_SECONDS)
            if amounts[index].gpus and names_gpus:
                names[index] = _name_gpu.options(scheduling_strategy=PlacementGroupSchedulingStrategy(group)).remote()
            else:
                answers[index] = (group, None)
        for index, name in names.items():
            with suppress(RayError, ValueError):
                (gpu,) = ray.get(name, timeout=_GPU_NAME_SECONDS)
                answers[index] = (groups[index], gpu)
    finally:
        for group, answer in zip(groups, answers, strict=True):
            if answer is None:
                give_back(group)
    return answers


def give_back(group: Any) -> None:
    if group:
        remove_placement_group(group)


class Board:
    """Publishes this campaign's standing in Ray's key-value store, and reads the others'.

    A standing counts once it has been seen to change, so that one left by a killed driver holds nobody up, and no two
    hosts' clocks are compared.
    """

    def __init__(self, identity: str) -> None:
        self._key, self._writes = f"campaign-{identity}".encode(), 0
        self._seen: dict[bytes, tuple[bytes, float]] = {}  # each standing as last read, and since when it is so
        self._alive: set[bytes] = set()

    def look(self, ours: Standing) -> View:
        """Returns what is free and what the others hold. The first look at a cluster that has others takes a second."""
        self._exchange(ours)
        if self._writes == 1 and self._seen:
            time.sleep(1)
            self._exchange(ours)
        free = {
            node: Amount(resources.get("CPU", 0), int(resources.get("GPU", 0)))
            for node, resources in available_resources_per_node().items()
        }
        return View(free, [_standing(self._seen[key][0]) for key in sorted(self._alive)])

    def leave(self) -> None:
        internal_kv._internal_kv_del(self._key, namespace=_NAMESPACE)

    def _exchange(self, ours: Standing) -> None:
        self._writes += 1
        text = json.dumps([self._writes, asdict(ours)])
        internal_kv._internal_kv_put(self._key, text, namespace=_NAMESPACE)
        seen, now = {}, time.monotonic()
        for key in set(internal_kv._internal_kv_list(b"campaign-", namespace=_NAMESPACE)) - {self._key}:
            if not (value := internal_kv._internal_kv_get(key, namespace=_NAMESPACE)):
                continue
            before, since = self._seen.get(key, (b"", now))
            if value != before or now - since < _STALE_SECONDS:
                seen[key] = (value, since if value == before else now)
            else:
                internal_kv._internal_kv_del(key, namespace=_NAMESPACE)
        self._alive = {key for key in seen if key in self._alive or self._seen.get(key, seen[key]) != seen[key]}
        self._seen = seen


def _standing(text: bytes) -> Standing:
    _, fields = json.loads(text)
    return Standing(**fields | {"claims": [Claim(**claim) for claim in fields["claims"]]})
