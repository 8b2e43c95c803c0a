"""Merges a source of records into the database, for `farm merge`."""

from collections.abc import Callable

from farm.database.merge import Merged, MergeProblem, merge
from farm.database.store import Store
from farm.records.types import stamp
from farm.results.sources import RecordSource


def merge_source(
    store: Store, source: RecordSource, tracking_uri: str, report: Callable[[MergeProblem], None]
) -> Merged:
    """Adds the records that the database lacks, and writes nothing if there are none.

    New records are also queued for MLflow, under a run of their own, unless they came from `tracking_uri` itself.
    """
    run = stamp()["id"]
    source.known.store = store
    merged = merge(store, source.items, report, run, publish=source.tracking_uri != tracking_uri)
    merged.known += source.known.count
    if merged.added and source.tracking_uri != tracking_uri:
        store.start_run(f"merge {source.name}", {"source": source.name}, kind="merge", run=run)
        store.end_run(run, "finished", vars(merged))
    return merged
