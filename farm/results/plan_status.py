"""Lists a plan's work beside what a local database already has for it, for `farm plan`."""

import glob
from collections import defaultdict
from contextlib import suppress

from farm.campaign.coverage import WorkloadIndex
from farm.campaign.plan import Plan
from farm.canonical import Json
from farm.database.connection import NoDatabaseError
from farm.database.store import Store, open_store
from farm.database.task_results import Selection, known_class
from farm.hardware.classes import HardwareClass
from farm.records.types import Workload


def describe_plan(plan: Plan, database: str | None) -> list[Json]:
    """Returns a row for each item, as `farm plan --json` prints it, with the classes on which it is already tuned.

    Keys are known only once a worker has run the code, so winners are matched by name and shape.
    """
    tuned: list[tuple[HardwareClass, Workload]] = []
    if not database or "://" not in database or database.startswith("sqlite"):  # planning never uses the network
        with suppress(NoDatabaseError):
            tuned = _tuned_workloads(plan, open_store(database, create=False))
    by_class = defaultdict(list)
    for hardware, workload in tuned:
        by_class[hardware].append(workload)
    indexes = {hardware: WorkloadIndex(workloads) for hardware, workloads in by_class.items()}
    return [
        {
            "workload": item.request.name,
            "shape": item.request.shape,
            "options": item.options,
            "tuner": item.tuner.name,
            "hardware": list(item.hardware),
            "threads": list(item.threads) if "cpu" in item.tuner.kinds else [],
            "budget": item.budget.model_dump(exclude_none=True),
            "tuned_on": sorted(
                each.name for each, index in indexes.items() if item.is_for(each) and index.has_match(item)
            ),
        }
        for item in plan.items
    ]


def _tuned_workloads(plan: Plan, store: Store) -> list[tuple[HardwareClass, Workload]]:
    """Returns the class and the workload of each winner that has one of the plan's names."""
    names = [pattern for item in plan.items for pattern in (item.request.name, f"{glob.escape(item.request.name)}/*")]
    selection = Selection(list(set(names)), tuners=list({item.tuner.name for item in plan.items}))
    finals = [each.record for each in store.winners(selection) if each.winner]
    workloads = store.workloads({final["workload"] for final in finals})
    return [
        (hardware, {**workloads[final["workload"]], "name": final["name"], "shape": final["shape"]})
        for final in finals
        if final["workload"] in workloads and (hardware := known_class(final["hardware"]))
    ]
