"""`farm merge`: sources into the database, and what was new on to MLflow."""

from collections.abc import Callable

from farm.database.merge import Merged, Problem, merge
from farm.database.store import Store
from farm.records.types import stamp
from farm.results.sources import Source


def merge_source(store: Store, source: Source, tracking_uri: str, report: Callable[[Problem], None]) -> Merged:
    """What is new joins the outbox, unless it came from `tracking_uri` itself. With nothing new, nothing is written."""
    run = stamp()["id"]
    merged = merge(store, source.items, report, run, publish=source.tracking_uri != tracking_uri)
    if merged.added and source.tracking_uri != tracking_uri:
        store.start_run(f"merge {source.name}", {"source": source.name}, kind="merge", run=run)
        store.end_run(run, "finished", vars(merged))
    return merged
