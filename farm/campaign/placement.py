"""Matches the hardware that a campaign asks for with what the nodes offer."""

from collections.abc import Sequence

from farm.campaign.plan import Item, Plan
from farm.hardware.classes import HardwareClass, selector_kind
from farm.hardware.slots import Inventory

HardwareRequest = tuple[str, int]  # a selector or a class name, and a number of threads or 0 for any


def classes_for(item: Item, inventory: Inventory) -> list[HardwareClass]:
    """Returns the node's classes that the item asks for and that its tuner supports."""
    selectors: tuple[str | None, ...] = item.hardware or (None,)
    found = (hardware for selector in selectors for hardware in inventory.classes(selector, item.threads))
    return [hardware for hardware in dict.fromkeys(found) if hardware.kind in item.tuner.kinds]


def needed_toolchains(plan: Plan, inventory: Inventory) -> set[tuple[str, HardwareClass]]:
    """Returns each tuner and class that the campaign would run on a node."""
    return {
        (tuner, hardware)
        for item in (group[0] for group in plan.groups)
        for hardware in classes_for(item, inventory)
        for tuner in (item.tuner.name, *item.tuner.uses)
    }


class UnmetHardware:
    """Tracks the hardware that a campaign asks for and that no node has offered yet.

    The first item of each of the plan's groups stands for all of them.
    """

    def __init__(self, plan: Plan) -> None:
        self._groups = {group[0]: group for group in plan.groups}
        self._unmet = {item: _requests_of(item) for item in self._groups}
        self._unplaced = dict.fromkeys(self._groups)  # those that have no class at all

    def place(self, item: Item, hardware: HardwareClass) -> None:
        """Notes that the group which starts with this item runs on this class."""
        self._unplaced.pop(item, None)
        self._unmet[item] = {
            (selector, threads)
            for selector, threads in self._unmet[item]
            if not (hardware.matches(selector) and threads in (0, hardware.threads))
        }

    @property
    def nothing_can_run(self) -> bool:
        return len(self._unplaced) == len(self._unmet)

    def missing(self) -> set[HardwareRequest]:
        """Returns the named hardware that is absent. If none is, but no item can run, returns what each one needs."""
        named = set().union(*self._unmet.values())
        if not named and self.nothing_can_run:
            return {(item.tuner.kinds[0], 0) for item in self._unplaced}
        return named

    def problems(self, inventories: Sequence[Inventory]) -> list[str]:
        """Returns a failure message for each piece of missing hardware, which lists what the nodes do have."""
        present = sorted({hardware.name for inventory in inventories for hardware in inventory.classes()})
        return [
            f"no worker for {selector}{f' with {threads} threads' if threads else ''}; "
            f"the cluster has {', '.join(present) or 'no usable node'}"
            for selector, threads in sorted(self.missing())
        ]

    def notes(self) -> list[str]:
        """Returns a note for each entry that names no hardware and found none.

        Such an entry asks for whatever is there, so skipping it is no failure.
        """
        groups = (self._groups[first] for first in self._unplaced if not self._unmet[first])
        skipped = {item.place: item.tuner.kinds for group in groups for item in group}
        return [
            f"{place} was skipped: it needs {' or '.join(kind for kind in kinds if kind != 'interpreter')}"
            + ("; `hardware: interpreter` checks it without a GPU" if "interpreter" in kinds else "")
            for place, kinds in skipped.items()
        ]


def _requests_of(item: Item) -> set[HardwareRequest]:
    """Returns the hardware that an item names. Giving `threads` alone names the CPU."""
    selectors = item.hardware or (("cpu",) if item.threads and "cpu" in item.tuner.kinds else ())
    return {
        (selector, threads)
        for selector in selectors
        for threads in (item.threads if _takes_threads(selector) and item.threads else (0,))
    }


def _takes_threads(selector: str) -> bool:
    """Says whether `threads` applies to a selector. An exact CPU class already has its threads in its name."""
    return selector_kind(selector) == "cpu" and not selector.startswith("cpu-")
