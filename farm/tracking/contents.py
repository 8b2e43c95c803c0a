"""Computes the names, params, tags and metrics of MLflow runs, within MLflow's limits on keys and values."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from math import inf, isfinite
from typing import Any

from farm.canonical import Json, digest
from farm.database.outbox import Run
from farm.hardware.roofline import share_of_roofline
from farm.measure.gains import Gain, Role, Total, WeightedGain, gain_of, totals
from farm.records.history import History
from farm.records.labels import describe_shape, describe_task, options_of
from farm.records.types import Measured, Trial, Workload, slowdown_of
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
    gain: Gain | None = None
    is_model: bool = False
    name: str = ""  # of its workload, if it has a winner
    hardware: str = ""
    weight: float = 1.0  # how often it runs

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


def task_page(label: str, history: History, run: Run, is_model: bool, noted: Json) -> TaskPage:
    """Describes a task. `noted` is what its campaign's summary holds of it, which is nothing if that was killed."""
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
    winner = history.winner()
    gain = gain_of(winner, is_model) if winner else None
    if winner and gain:
        metrics["microseconds"] = winner.microseconds
        if gain.tuning:
            metrics["tuning_speedup"] = _rounded(gain.tuning)
        if gain.is_busy:
            metrics["device_slowdown"] = slowdown_of(winner.final)
        if gain.speedup:
            metrics |= {"baseline_microseconds": winner.baseline_microseconds, "speedup": _rounded(gain.speedup)}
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
    if search := noted.get("search"):
        tags["search"] = search
    tags[NOTE_TAG] = task_note(winner, gain, search, failures)
    curve = best_so_far([(trial["outcome"], trial["microseconds"]) for trial in history.trials])
    ended = max((time for _, time, _ in events), default=run.ended)
    name, hardware = (winner.final["name"], winner.final["hardware"]) if winner else ("", "")
    weight = noted.get("weight", 1.0)
    return TaskPage(label, metrics, curve, events, ended, tags, files, gain, is_model, name, hardware, weight)


def with_gains(summary: Json, pages: Sequence[TaskPage]) -> Json:
    """Returns a run's summary with its `gains` and `findings`.

    A run that was killed, or that an earlier release made, has stored neither. Its pages then stand in, although they
    lack the tasks that it did not measure, and do not say how often each task runs.
    """
    if "gains" in summary or not (found := _totals_of(pages)):
        return summary
    caveat = "This counts one call of each task that this run measured. Whether their searches converged is not known."
    return summary | {"gains": list(map(asdict, found)), "findings": [*(each.describe() for each in found), caveat]}


def _totals_of(pages: Sequence[TaskPage]) -> list[Total]:
    models = {(page.name, page.hardware) for page in pages if page.is_model and page.gain}
    gains = []
    for page in pages:
        is_part = (page.name.rpartition("/")[0], page.hardware) in models  # parts are named MODEL/KERNEL
        role: Role = "model" if page.is_model else "part" if is_part else "kernel"
        if page.gain:
            gains.append(WeightedGain(page.hardware, role, page.gain))
    return totals(gains)


def campaign_metrics(summary: Json) -> dict[str, float]:
    """Returns the finite numbers in a run's summary, and its gains. Of several classes, the lowest is the headline."""
    metrics = {
        key: value for key, value in flattened(summary).items() if type(value) in (int, float) and isfinite(value)
    }
    gains = sorted(summary.get("gains", ()), key=lambda total: total["speedup"])
    for name, key in (("speedup", "speedup"), ("tuning_speedup", "tuning")):
        if gains and gains[0][key]:
            metrics[name] = _rounded(gains[0][key])
        if len(gains) > 1:
            metrics |= flattened({name: {each["hardware"]: _rounded(each[key]) for each in gains if each[key]}})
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
