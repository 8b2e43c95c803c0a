"""What the runs say, within MLflow's limits on keys and values."""

import json
import pprint
import re
import textwrap
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from math import inf, isfinite
from statistics import geometric_mean
from typing import Any

from farm.canonical import Json, digest
from farm.database.history import History, Winner
from farm.database.outbox import Run
from farm.database.records import Measured, Trial
from farm.database.standings import describe_shape, describe_task
from farm.hardware.roofline import share_of_roofline
from farm.runtime.folder import describe_toolchain

_LONGEST_KEY, _LONGEST_TEXT, _LONGEST_NOTE = 200, 250, 4500
_MOST_ENTRIES = 200


@dataclass(frozen=True)
class TaskReport:
    label: str
    metrics: dict[str, float]
    curve: list[tuple[int, float]]
    events: list[tuple[str, float, str]]  # worker, time and outcome of each record that this run made
    ended: float | None
    tags: dict[str, str] = field(default_factory=dict)
    files: Json = field(default_factory=dict)

    @property
    def has_winner(self) -> bool:
        return "microseconds" in self.metrics

    def without_files(self) -> "TaskReport":
        return replace(self, tags={}, files={})


def text(value: Any, longest: int = _LONGEST_TEXT) -> str:
    written = value if isinstance(value, str) else json.dumps(value)
    return "".join(character if character.isprintable() else " " for character in written[:longest])


def flattened(values: Json, prefix: str = "") -> Json:
    """{"a": {"b": 1}} as {"a.b": 1}, with keys that MLflow accepts."""
    flat: Json = {}
    for name, value in values.items():
        key = (prefix + (re.sub(r"[^\w-]", "_", name) or "_"))[:_LONGEST_KEY]
        flat |= flattened(value, f"{key}.") if isinstance(value, dict) else {key: value}
    return dict(list(flat.items())[:_MOST_ENTRIES])


def task_name(record: Measured) -> str:
    return text(describe_task(record))


def task_tags(record: Measured) -> dict[str, str]:
    return {key: text(value) for key, value in _facets(record).items()}


def task_params(record: Measured) -> Json:
    return _facets(record) | flattened({"shape": record["shape"], "toolchain": record["toolchain"]})


def best_so_far(results: Sequence[tuple[str, float | None]]) -> list[tuple[int, float]]:
    """The trial's number and the best time, at each improvement and at the end."""
    curve: list[tuple[int, float]] = []
    best = inf
    for number, (outcome, microseconds) in enumerate(results, 1):
        if outcome == "ok" and microseconds and microseconds < best:
            best = microseconds
            curve.append((number, best))
    if curve and curve[-1][0] < len(results):
        curve.append((len(results), best))
    return curve


def task_report(label: str, history: History, run: Run) -> TaskReport:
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
            metrics |= {"baseline_microseconds": baseline, "speedup": baseline / winner.microseconds}
        if share := share_of_roofline(winner.final, winner.microseconds):
            work, peak = winner.final["work"], winner.final["peak"]
            metrics |= {"roofline": share, "gflops": work["flops"] / winner.microseconds / 1e3}
            if work["flops"] and work["bytes"]:
                metrics["relative_intensity"] = work["flops"] / work["bytes"] * peak["bandwidth"] / peak["flops"]
        tags = {"check": winner.final["check"]["kind"], "winner": digest(winner.candidate)}
        files["winner.json"] = {
            "candidate": winner.candidate,
            "microseconds": winner.microseconds,
            "final": winner.final["id"],
        }
    tags["mlflow.note.content"] = _note(winner, failures)
    curve = best_so_far([(trial["outcome"], trial["microseconds"]) for trial in history.trials])
    return TaskReport(
        label, metrics, curve, events, max((time for _, time, _ in events), default=run.ended), tags, files
    )


def campaign_metrics(summary: Json, reports: list[TaskReport]) -> dict[str, float]:
    metrics = {
        key: value for key, value in flattened(summary).items() if type(value) in (int, float) and isfinite(value)
    }
    if speedups := [report.metrics["speedup"] for report in reports if "speedup" in report.metrics]:
        metrics["speedup"] = geometric_mean(speedups)
    return metrics


def failures_by_cause(trials: list[Trial]) -> list[Json]:
    """Commonest first. Messages that differ only in their numbers have one cause."""
    groups: dict[tuple[str, str], Json] = {}
    for trial in trials:
        if trial["outcome"] == "ok":
            continue
        lines = (trial.get("error") or "").strip().splitlines() or [""]
        headline = lines[-1] if lines[0].startswith("Traceback") else lines[0]
        cause = re.sub(r"\b(0x[0-9a-f]+|\d[\d.]*(e[-+]?\d+)?)\b", "N", headline)[:200]
        first = {
            "outcome": trial["outcome"],
            "cause": cause,
            "count": 0,
            "record": trial["id"],
            "error": trial.get("error"),
        }
        groups.setdefault((trial["outcome"], cause), first)["count"] += 1
    return sorted(groups.values(), key=lambda group: -group["count"])


def _facets(record: Measured) -> Json:
    return {
        "workload": record["name"],
        "shape": describe_shape(record["shape"]),
        "tuner": record["tuner"],
        "hardware": record["hardware"],
        "toolchain": describe_toolchain(record["toolchain"]),
        "campaign": record["campaign"],
    }


def _note(winner: Winner | None, failures: list[Json]) -> str:
    """Markdown. What users and compilers wrote is indented as code, so that it stays text."""
    parts = ["No winner."]
    if winner:
        candidate = textwrap.indent(pprint.pformat(winner.candidate, width=110), "    ")
        shortened = candidate if len(candidate) <= 3000 else f"{candidate[:3000]}\n    ... (see winner.json)"
        baseline = winner.baseline_microseconds
        against = f", {baseline / winner.microseconds:.2f}x the baseline's speed" if baseline else ""
        parts = [f"**Winner: {winner.microseconds:,.2f} µs{against}**", shortened]
    if failures:
        lines = (f"    {group['count']:5} {group['outcome']}: {text(group['cause'], 120)}" for group in failures[:8])
        parts += ["**Failures**", "\n".join(lines)]
    return "\n\n".join(parts)[:_LONGEST_NOTE]
