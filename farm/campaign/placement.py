"""The hardware that a campaign asks for, and which of it no node has offered."""

from collections.abc import Sequence

from farm.campaign.plan import Item, Plan
from farm.hardware.classes import HardwareClass, selector_kind
from farm.hardware.slots import Inventory


def classes_for(item: Item, inventory: Inventory) -> list[HardwareClass]:
    selectors: tuple[str | None, ...] = item.hardware or (None,)
    found = (hardware for selector in selectors for hardware in inventory.classes(selector, item.threads))
    return [hardware for hardware in dict.fromkeys(found) if hardware.kind in item.tuner.kinds]


class UnmetHardware:
    def __init__(self, plan: Plan) -> None:
        self._unmet = {item: _wants_of(item) for item in plan.items}
        self._unplaced = dict.fromkeys(plan.items)

    def serve(self, item: Item, hardware: HardwareClass) -> None:
        self._unplaced.pop(item, None)
        self._unmet[item] = {
            (selector, threads)
            for selector, threads in self._unmet[item]
            if not (hardware.matches(selector) and threads in (0, hardware.threads))
        }

    @property
    def is_hopeless(self) -> bool:
        return len(self._unplaced) == len(self._unmet)

    def missing(self) -> set[tuple[str, int]]:
        """Selectors, each with a number of threads or 0. If nothing at all can run, whatever would let it."""
        named = set().union(*self._unmet.values())
        return named or ({(item.tuner.kinds[0], 0) for item in self._unplaced} if self.is_hopeless else set())

    def problems(self, inventories: Sequence[Inventory]) -> list[str]:
        present = sorted({hardware.name for inventory in inventories for hardware in inventory.classes()})
        return [
            f"no worker for {selector}{f' with {threads} threads' if threads else ''}; "
            f"the cluster has {', '.join(present) or 'no usable node'}"
            for selector, threads in sorted(self.missing())
        ]

    def notes(self) -> list[str]:
        """An entry that names no hardware is for whatever is there, so it is no failure if nothing is."""
        skipped = {item.place: item.tuner.kinds for item in self._unplaced if not self._unmet[item]}
        return [
            f"{place} was skipped: it needs {' or '.join(kind for kind in kinds if kind != 'interpreter')}"
            + ("; `hardware: interpreter` checks it without a GPU" if "interpreter" in kinds else "")
            for place, kinds in skipped.items()
        ]


def _wants_of(item: Item) -> set[tuple[str, int]]:
    selectors = item.hardware or (("cpu",) if item.threads and "cpu" in item.tuner.kinds else ())
    return {
        (selector, threads)
        for selector in selectors
        for threads in (item.threads if _takes_threads(selector) and item.threads else (0,))
    }


def _takes_threads(selector: str) -> bool:
    return selector_kind(selector) == "cpu" and not selector.startswith("cpu-")
