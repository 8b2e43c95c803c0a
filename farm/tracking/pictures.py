"""A campaign's pictures."""

import warnings
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from matplotlib import rcParams
from matplotlib.figure import Figure

from farm.tracking.contents import TaskReport

_MOST_BARS, _MOST_CURVES, _MOST_WORKERS = 60, 10, 60
_COLOURS = {"ok": "tab:blue", "failed": "tab:red", "final": "tab:green"}


def pictures(reports: list[TaskReport]) -> Iterator[tuple[str, Figure]]:
    rcParams.update({"text.parse_math": False, "font.size": 9, "savefig.bbox": "tight"})  # a $ in a name is text
    warnings.filterwarnings("ignore", "Glyph .* missing")
    if won := [report for report in reports if "speedup" in report.metrics]:
        yield "speedups.png", _speedups(won)
    if timed := [report for report in reports if report.curve]:
        yield "convergence.png", _convergence(timed)
    if placed := [report for report in reports if "relative_intensity" in report.metrics]:
        yield "roofline.png", _roofline(placed)
    if any(report.events for report in reports):
        yield "timeline.png", _timeline(reports)


def _speedups(reports: list[TaskReport]) -> Figure:
    longest = sorted(reports, key=lambda report: -report.metrics["baseline_microseconds"])[:_MOST_BARS]
    shown = sorted(longest, key=lambda report: report.metrics["speedup"])
    speedups = [report.metrics["speedup"] for report in shown]
    figure, axes = _figure("Speed-up over the baseline" + _part(len(shown), len(reports), "longest tasks"), len(shown))
    colours = [_COLOURS["ok" if speedup >= 1 else "failed"] for speedup in speedups]
    bars = axes.barh(range(len(shown)), speedups, color=colours, tick_label=[report.label for report in shown])
    axes.bar_label(bars, fmt="%.2fx", padding=3)
    axes.axvline(1, color="black", linewidth=0.8)
    return figure


def _convergence(reports: list[TaskReport]) -> Figure:
    shown = sorted(reports, key=lambda report: -report.curve[-1][0])[:_MOST_CURVES]
    figure, axes = _figure("Convergence" + _part(len(shown), len(reports), "tasks with most trials"), 10)
    lines = []
    for report in shown:
        numbers, times = zip(*report.curve, strict=True)
        lines += axes.step(numbers, [times[-1] / time for time in times], where="post", marker=".")
    axes.set(xlabel="trial", ylabel="speed so far, as a share of the best", ylim=(0, 1.05))
    axes.legend(lines, [report.label for report in shown], loc="upper left", bbox_to_anchor=(0, -0.15), frameon=False)
    return figure


def _roofline(reports: list[TaskReport]) -> Figure:
    """Both axes are relative to a task's own device and dtype, so that all tasks lie under one roof."""
    shown = sorted(reports, key=lambda report: -report.metrics["microseconds"])[:_MOST_CURVES]
    figure, axes = _figure("Roofline" + _part(len(shown), len(reports), "longest tasks"), 10)
    intensities = [report.metrics["relative_intensity"] for report in shown]
    least, most = min(*intensities, 1) / 4, max(*intensities, 1) * 4
    axes.loglog([least, 1, most], [least, 1, 1], color="black", linewidth=0.8)
    for axis in (axes.xaxis, axes.yaxis):  # the default labels are written as maths
        axis.set_major_formatter("{x:g}")
        axis.set_minor_formatter("")
    points = []
    for report, intensity in zip(shown, intensities, strict=True):
        points += axes.plot(intensity, report.metrics["roofline"] * min(intensity, 1), "o")
    axes.set(xlabel="operations per byte, over the device's own ratio", ylabel="share of peak arithmetic")
    labels = [f"{report.label}: {report.metrics['roofline']:.0%} of the roof" for report in shown]
    axes.legend(points, labels, loc="upper left", bbox_to_anchor=(0, -0.15), frameon=False)
    return figure


def _timeline(reports: list[TaskReport]) -> Figure:
    events = [event for report in reports for event in report.events]
    start = min(time for _, time, _ in events)
    workers = sorted({worker for worker, _, _ in events})
    rows = {worker: row for row, worker in enumerate(workers[:_MOST_WORKERS])}
    marks = defaultdict(list)
    for worker, time, outcome in events:
        if worker in rows:
            marks[outcome if outcome in _COLOURS else "failed"].append((time - start, rows[worker]))
    figure, axes = _figure("When each worker delivered results" + _part(len(rows), len(workers), "first"), len(rows))
    for outcome, colour in _COLOURS.items():
        if marks[outcome]:
            axes.plot(*zip(*marks[outcome], strict=True), "|", markersize=14, color=colour, label=outcome)
    axes.set(xlabel="seconds", yticks=range(len(rows)), yticklabels=list(rows), ylim=(len(rows) - 0.5, -0.5))
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    return figure


def _figure(title: str, rows: int) -> tuple[Figure, Any]:
    figure = Figure(figsize=(8, 1 + 0.3 * rows), dpi=110)
    axes = figure.subplots()
    axes.set_title(title, loc="left")
    axes.spines[["top", "right"]].set_visible(False)
    return figure, axes


def _part(shown: int, total: int, which: str) -> str:
    return f" ({shown} {which}, of {total})" if shown < total else ""
