"""Finds the workloads that look like a campaign's items, without comparing each item with each workload."""

from collections import defaultdict
from collections.abc import Hashable, Iterable
from itertools import accumulate
from typing import Any

from farm.campaign.plan import Item, covers, is_bucket
from farm.records.types import Workload, names_of


class WorkloadIndex:
    """Indexes workloads by each of their names, and by each size of their shapes."""

    def __init__(self, workloads: Iterable[Workload]) -> None:
        self._workloads = list(workloads)
        # These hold positions in that list: by name, and by name, key and size.
        self._named: defaultdict[str, set[int]] = defaultdict(set)
        self._sized: defaultdict[tuple[str, str, Hashable], set[int]] = defaultdict(set)
        self._buckets: defaultdict[tuple[str, str], dict[Hashable, Any]] = defaultdict(dict)  # by name and key
        for position, workload in enumerate(self._workloads):
            for alias in names_of(workload):
                for name in accumulate(alias["name"].split("/"), "{}/{}".format):
                    self._named[name].add(position)
                    for key, size in alias["shape"].items():
                        self._sized[name, key, _frozen(size)].add(position)
                        if is_bucket(size):
                            self._buckets[name, key][_frozen(size)] = size

    def has_match(self, item: Item) -> bool:
        """Says whether `item.matches_workload` holds for any of the workloads."""
        name = item.request.name
        groups = [self._covering(name, key, size) for key, size in item.request.shape.items() if size is not None]
        smallest, *others = sorted(groups or [[self._named[name]]], key=lambda group: sum(map(len, group)))
        found = set().union(*smallest)
        for group in others:
            found = set().union(*(found & positions for positions in group))
        return any(item.matches_workload(self._workloads[position]) for position in found)

    def _covering(self, name: str, key: str, size: Any) -> list[set[int]]:
        """Returns the positions of the workloads that have this size, and of those in each bucket around it."""
        buckets = (frozen for frozen, bucket in self._buckets[name, key].items() if covers(bucket, size))
        return [self._sized[name, key, each] for each in (_frozen(size), *buckets)]


def _frozen(value: Any) -> Hashable:
    """Returns a hashable value that is equal for equal JSON values."""
    if isinstance(value, dict):
        return frozenset((key, _frozen(inner)) for key, inner in value.items())
    return tuple(map(_frozen, value)) if isinstance(value, list) else value
