"""A plan's work, beside what a local database already has for it."""

from contextlib import suppress

from farm.campaign.plan import Plan
from farm.canonical import Json
from farm.database.connection import NoDatabaseError
from farm.database.standings import Selection, Standing
from farm.database.store import open_store


def overview(plan: Plan, database: str | None) -> list[Json]:
    """Keys are known only once a worker has run the code, so winners are matched by name and shape."""
    standings: list[Standing] = []
    if not database or "://" not in database or database.startswith("sqlite"):  # planning needs no network
        with suppress(NoDatabaseError):
            standings = [each for each in open_store(database, create=False).winners(Selection()) if each.winner]
    return [
        {
            "workload": item.request.name,
            "shape": item.request.shape,
            "tuner": item.tuner.name,
            "hardware": list(item.hardware),
            "threads": list(item.threads) if "cpu" in item.tuner.kinds else [],
            "budget": item.budget.model_dump(exclude_none=True),
            "tuned_on": sorted(
                {
                    each.record["hardware"]
                    for each in standings
                    if item.is_origin_of(each.record["tuner"], each.record["name"], each.record["shape"])
                }
            ),
        }
        for item in plan.items
    ]
