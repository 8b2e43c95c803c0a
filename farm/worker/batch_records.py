"""Turns what was measured in a batch into trial and final records.

Each function takes `common`, the fields of `farm.records.types.Measured`, which say where and when it was measured.
"""

import statistics
from collections.abc import Mapping, Sequence
from typing import Any, cast

from farm.canonical import digest
from farm.measure.ranking import rank
from farm.records.types import Candidate, Final, Trial
from farm.tuners.protocol import Task
from farm.worker.child import BASELINE, UNTUNED
from farm.worker.timing import TimingBatch


def trial_record(common: dict[str, Any], batch: TimingBatch, candidate: Candidate) -> Trial:
    key = digest(candidate)
    result: dict[str, Any]
    if failure := batch.failures.get(key):
        result = {"outcome": failure.outcome, "error": failure.error, "samples": [], "microseconds": None}
    else:
        result = {"outcome": "ok", **_timing(batch.samples[key])}
        result |= {"breakdown": batch.breakdowns[key]} if key in batch.breakdowns else {}
    return cast(Trial, common | {"kind": "trial", "candidate": candidate} | result)


def final_record(
    common: dict[str, Any],
    batch: TimingBatch,
    task: Task,
    finalists: Mapping[str, Candidate],
    incumbents: Sequence[str],
) -> Final:
    """Ranks the finalists that were timed. `finalists` holds all by key, including those that failed."""
    samples = {key: times for key, times in batch.samples.items() if key in finalists}
    stock = set(map(digest, task.stock))
    ranked = [
        {"candidate": finalists[key], "stock": key in stock, **_timing(samples[key])}
        for key in rank(samples, incumbents)
    ]
    final = {"kind": "final", "finalists": ranked, "baseline": _baseline(batch, stock), "rivals": sorted(finalists)}
    roofline = {"work": task.workload["work"], "peak": batch.peak} if batch.peak else {}
    untuned = {"untuned": _timing(batch.samples[UNTUNED])} if UNTUNED in batch.samples else {}
    return cast(Final, common | final | roofline | untuned)


def _baseline(batch: TimingBatch, stock: set[str]) -> dict[str, Any] | None:
    """Returns the timing of the bench's own baseline, or else of the fastest stock finalist, if there is one."""
    if batch.baseline_name:
        return {"name": batch.baseline_name, **_timing(batch.samples[BASELINE])}
    best_stock = min((batch.samples[key] for key in stock & set(batch.samples)), key=statistics.median, default=None)
    return {"name": "stock", **_timing(best_stock)} if best_stock else None


def _timing(samples: list[float]) -> dict[str, Any]:
    return {"samples": samples, "microseconds": statistics.median_low(samples)}
