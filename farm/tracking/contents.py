"""Computes the names, params, tags and metrics of MLflow runs, within MLflow's limits on keys and values."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from math import inf, isfinite
from statistics import geometric_mean
from typing import Any

from farm.canonical import Json, digest
from farm.database.outbox import Run
from farm.hardware.roofline import share_of_roofline
from farm.records.history import History
from farm.records.labels import describe_shape, describe_task, options_of
from farm.records.types import Measured, Trial, Workload
from farm.runtime.folder import describe_toolchain
from farm.tracking.notes import NOTE_TAG, task_note
from farm.tracking.texts import one_line

_LONGEST_KEY = 200
_MAX_ENTRIES = 200


@dataclass(frozen=True)
class TaskPage:
    """Holds what the MLflow run of one task shows."""

    label: str
    metrics: dict[str, float]
    curve: list[tuple[int, float]]  # see `best_so_far`
    events: list[tuple[str, float, str]]  # the worker, time and outcome of each record made during the campaign
    ended: float | None
    tags: dict[str, str] = field(default_factory=dict)
    files: Json = field(default_factory=dict)

    @property
    def has_winner(self) -> bool:
        return "microseconds" in self.metrics

    def without_files(self) -> "TaskPage":
        """Returns a copy without the bulky files and tags, which the campaign's summary does not need."""
        return replace(self, tags={}, files={})


def flattened(values: Json, prefix: str = "") -> Json:
    """Turns {"a": {"b": 1}} into {"a.b": 1}, with keys that MLflow accepts. Entries past a limit are dropped."""
    flat: Json = {}
    for name, value in values.items():
        key = (prefix + (re.sub(r"[^\w-]", "_", name) or "_"))[:_LONGEST_KEY]
        flat |= flattened(value, f"{key}.") if isinstance(value, dict) else {key: value}
    return dict(list(flat.items())[:_MAX_ENTRIES])


def task_name(record: Measured, workload: Workload | None) -> str:
    return one_line(describe_task(record, workload))


def task_tags(record: Measured, workload: Workload | None) -> dict[str, str]:
    return {key: one_line(value) for key, value in _filter_fields(record, workload).items()}


def task_params(record: Measured, workload: Workload | None) -> Json:
    return _filter_fields(record, workload) | flattened({"shape": record["shape"], "toolchain": record["toolchain"]})


def best_so_far(results: Sequence[tuple[str, float | None]]) -> list[tuple[int, float]]:
    """Returns the trial's number and the best time so far, at each improvement and at the last trial.

    `results` holds each trial's outcome and microseconds.
    """
    curve: list[tuple[int, float]] = []
    best = inf
    for number, (outcome, microseconds) in enumerate(results, 1):
        if outcome == "ok" and microseconds and microseconds < best:
            best = microseconds
            curve.append((number, best))
    if curve and curve[-1][0] < len(results):
        curve.append((len(results), best))
    return curve


def task_page(label: str, history: History, run: Run) -> TaskPage:
    records: list[Any] = [*history.trials, *history.finals]
    events = [
        (f"{record['node']} {record['device']}", record["time"], record.get("outcome", "final"))
        for record in records
        if (run.started or 0) <= record["time"] <= (run.ended or inf)
    ]
    metrics: Json = flattened({"outcomes": dict(Counter(trial["outcome"] for trial in history.trials))})
    tags: dict[str, str] = {}
    files: Json = {}
    if failures := failures_by_cause(history.trials):
        files["failures.json"] = failures
    if winner := history.winner():
        metrics["microseconds"] = winner.microseconds
        if baseline := winner.baseline_microseconds:
            metrics |= {"baseline_microseconds": baseline, "speedup": _rounded(baseline / winner.microseconds)}
        if share := share_of_roofline(winner.final, winner.microseconds):
            work, peak = winner.final["work"], winner.final["peak"]
            metrics |= {"roofline": _rounded(share), "gflops": work["flops"] / winner.microseconds / 1e3}
            if work["flops"] and work["bytes"]:
                metrics["relative_intensity"] = work["flops"] / work["bytes"] * peak["bandwidth"] / peak["flops"]
        tags = {"check": winner.final["check"]["kind"], "winner": digest(winner.candidate)}
        files["winner.json"] = {
            "candidate": winner.candidate,
            "microseconds": winner.microseconds,
            "final": winner.final["id"],
        }
    tags[NOTE_TAG] = task_note(winner, failures)
    curve = best_so_far([(trial["outcome"], trial["microseconds"]) for trial in history.trials])
    ended = max((time for _, time, _ in events), default=run.ended)
    return TaskPage(label, metrics, curve, events, ended, tags, files)


def campaign_metrics(summary: Json, pages: list[TaskPage]) -> dict[str, float]:
    """Returns the finite numbers in a run's summary, and the geometric mean of its tasks' speed-ups."""
    metrics = {
        key: value for key, value in flattened(summary).items() if type(value) in (int, float) and isfinite(value)
    }
    if speedups := [page.metrics["speedup"] for page in pages if "speedup" in page.metrics]:
        metrics["speedup"] = _rounded(geometric_mean(speedups))
    return metrics


def failures_by_cause(trials: list[Trial]) -> list[Json]:
    """Groups the failed trials by outcome and message, the commonest first.

    Messages that differ only in their numbers form one group, whose cause has N in place of each number.
    """
    groups: dict[tuple[str, str], Json] = {}
    for trial in trials:
        if trial["outcome"] == "ok":
            continue
        lines = (trial.get("error") or "").strip().splitlines() or [""]
        headline = lines[-1] if lines[0].startswith("Traceback") else lines[0]
        cause = re.sub(r"\b(0x[0-9a-f]+|\d[\d.]*(e[-+]?\d+)?)\b", "N", headline)[:200]
        first = {
            "outcome": trial["outcome"],
            "cause": headline[:200],
            "count": 0,
            "record": trial["id"],
            "error": trial.get("error"),
        }
        group = groups.setdefault((trial["outcome"], cause), first)
        group["count"] += 1
        if group["cause"] != first["cause"]:
            group["cause"] = cause
    return sorted(groups.values(), key=lambda group: -group["count"])


def _rounded(ratio: float) -> float:
    """Rounds to seven digits, since MLflow prints every digit and cuts off what does not fit its column."""
    return float(f"{ratio:.7g}")


def _filter_fields(record: Measured, workload: Workload | None) -> Json:
    """Returns the fields by which users filter a task's run. They become both tags and params."""
    return {
        "workload": record["name"],
        "shape": describe_shape(record["shape"]),
        "tuner": record["tuner"],
        "hardware": record["hardware"],
        "toolchain": describe_toolchain(record["toolchain"]),
        "campaign": record["campaign"],
    } | {name: value for name, value in options_of(workload).items() if value is not None}
