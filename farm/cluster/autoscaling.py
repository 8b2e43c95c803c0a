"""Tells Ray's autoscaler which hardware a campaign is waiting for."""

from typing import Any

from ray.util.placement_group import placement_group, remove_placement_group

from farm.campaign.placement import HardwareRequest
from farm.hardware.classes import parse_class, selector_kind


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


class AutoscalerRequest:
    """Asks for hardware by keeping a placement group pending for each request.

    Unlike Ray's `request_resources`, placement groups end with the job, and overwrite no other job's request.
    """

    def __init__(self) -> None:
        self._groups: dict[HardwareRequest, Any] = {}

    def update(self, wanted: set[HardwareRequest]) -> None:
        """Makes the requests that are new, and withdraws those that are no longer wanted."""
        for request in wanted - set(self._groups):
            self._groups[request] = placement_group([bundle_for(*request)])
        for request in set(self._groups) - wanted:
            remove_placement_group(self._groups.pop(request))
