"""Telling Ray's autoscaler which hardware a campaign is waiting for."""

from typing import Any

from ray.util.placement_group import placement_group, remove_placement_group

from farm.hardware.classes import parse_class, selector_kind


def bundle_for(selector: str, threads: int) -> dict[str, float]:
    """Ray cannot see instruction sets, so worker groups declare `avx512` or `avx2` as a custom resource."""
    kind = selector_kind(selector)
    if kind == "cuda":
        return {"GPU": 1}
    if selector.startswith("cpu-"):
        hardware = parse_class(selector)
        selector, threads = hardware.features[0], hardware.threads
    return {"CPU": threads or 1} | ({selector: 1} if selector in ("avx2", "avx512") else {})


class Demand:
    """Pending placement groups. Unlike `request_resources`, they end with the job and overwrite nobody else's."""

    def __init__(self) -> None:
        self._groups: dict[tuple[str, int], Any] = {}

    def update(self, wanted: set[tuple[str, int]]) -> None:
        for want in wanted - set(self._groups):
            self._groups[want] = placement_group([bundle_for(*want)])
        for want in set(self._groups) - wanted:
            remove_placement_group(self._groups.pop(want))
