"""A campaign's pictures."""

import textwrap
import warnings
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from itertools import cycle
from typing import Any

from matplotlib import rcParams
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from farm.tracking.contents import TaskPage

_MOST_BARS, _MOST_CURVES, _MOST_WORKERS = 60, 10, 60
_LABEL_WIDTH = 64
_MARKERS = "os^vDx+<>p"


def pictures(reports: list[TaskPage]) -> Iterator[tuple[str, Figure]]:
    rcParams.update({"text.parse_math": False, "font.size": 9, "savefig.bbox": "tight"})  # a $ in a name is text
    warnings.filterwarnings("ignore", "Glyph .* missing")
    reports = _with_short_labels(reports)
    if won := [report for report in reports if "speedup" in report.metrics]:
        yield "speedups.png", _speedups(won)
    if timed := [report for report in reports if report.curve]:
        yield "convergence.png", _convergence(timed)
    if placed := [report for report in reports if "relative_intensity" in report.metrics]:
        yield "roofline.png", _roofline(placed)
    if any(report.events for report in reports):
        yield "timeline.png", _timeline(reports)


def _with_short_labels(reports: list[TaskPage]) -> list[TaskPage]:
    """A label takes two lines at most. A class is named only where there are several, and first, so it is never cut."""
    parts = [report.label.rpartition(" on ") for report in reports]
    has_several = len({hardware for *_, hardware in parts}) > 1
    labels = [f"{hardware}: {task}" if task and has_several else task or hardware for task, _, hardware in parts]
    wrapped = (textwrap.fill(label, _LABEL_WIDTH, max_lines=2, placeholder=" …") for label in labels)
    return [replace(report, label=label) for report, label in zip(reports, wrapped, strict=True)]


def _speedups(reports: list[TaskPage]) -> Figure:
    longest = sorted(reports, key=lambda report: -report.metrics["baseline_microseconds"])[:_MOST_BARS]
    shown = sorted(longest, key=lambda report: report.metrics["speedup"])
    speedups = [report.metrics["speedup"] for report in shown]
    figure, axes = _figure("Speed-up over the baseline" + _part(len(shown), len(reports), "longest tasks"), len(shown))
    colours = ["tab:blue" if speedup >= 1 else "tab:red" for speedup in speedups]
    bars = axes.barh(range(len(shown)), speedups, color=colours, tick_label=[report.label for report in shown])
    axes.bar_label(bars, fmt="%.2fx", padding=3)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.margins(x=0.1)
    return figure


def _convergence(reports: list[TaskPage]) -> Figure:
    shown = sorted(reports, key=lambda report: -report.curve[-1][0])[:_MOST_CURVES]
    figure, axes = _figure("Convergence" + _part(len(shown), len(reports), "tasks with most trials"), 10)
    lines = []
    for report, marker in zip(shown, cycle(_MARKERS)):  # hollow, since curves coincide at the top
        numbers, times = zip(*report.curve, strict=True)
        shares = [times[-1] / time for time in times]
        lines += axes.step(numbers, shares, where="post", marker=marker, fillstyle="none", linewidth=1)
    axes.locator_params("x", integer=True)
    axes.set(xlabel="trial", ylabel="speed so far, as a share of the best", ylim=(0, 1.05))
    axes.legend(lines, [report.label for report in shown], loc="upper left", bbox_to_anchor=(0, -0.15), frameon=False)
    return figure


def _roofline(reports: list[TaskPage]) -> Figure:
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
    caveat = "\nThe roof is PyTorch's matmul and main memory: a better kernel, or data in a cache, passes it."
    passes = any(report.metrics["roofline"] > 1 for report in shown)
    axes.set(
        xlabel=f"operations per byte, over the device's own ratio{caveat * passes}", ylabel="share of peak arithmetic"
    )
    labels = [f"{report.label}: {report.metrics['roofline']:.0%} of the roof" for report in shown]
    axes.legend(points, labels, loc="upper left", bbox_to_anchor=(0, -0.2), frameon=False)
    return figure


def _timeline(reports: list[TaskPage]) -> Figure:
    """A worker's time until a result is put down to that result's task, building and waiting included."""
    shown = sorted((report for report in reports if report.events), key=lambda report: -len(report.events))
    events = sorted(
        (time, worker, outcome, rank) for rank, each in enumerate(shown) for worker, time, outcome in each.events
    )
    workers = sorted({worker for _, worker, _, _ in events})
    rows = {worker: row for row, worker in enumerate(workers[:_MOST_WORKERS])}
    spans: defaultdict[tuple[int, int], list[tuple[float, float]]] = defaultdict(list)  # by row and task
    marks, latest = defaultdict(list), dict[int, float]()
    for time, worker, outcome, rank in events:
        if (row := rows.get(worker)) is None:
            continue
        now, bars = time - events[0][0], spans[row, min(rank, _MOST_CURVES - 1)]
        since, latest[row] = latest.get(row, now), now
        bars.append((bars.pop()[0] if bars and bars[-1][1] == since else since, now))
        if outcome != "ok":
            marks["final" if outcome == "final" else "failed"].append((now, row))
    figure, axes = _figure("What each worker did" + _part(len(rows), len(workers), "first"), len(rows))
    for (row, rank), bars in spans.items():
        axes.broken_barh([(start, end - start) for start, end in bars], (row - 0.3, 0.6), color=f"C{rank}")
    labels = [report.label for report in shown]
    labels = labels if len(labels) <= _MOST_CURVES else [*labels[: _MOST_CURVES - 1], "other tasks"]
    handles: list[Any] = [Patch(color=f"C{rank}") for rank in range(len(labels))]
    for outcome, marker in (("final", "d"), ("failed", "x")):
        if marks[outcome]:
            handles += axes.plot(*zip(*marks[outcome], strict=True), marker, color="black", markersize=4)
            labels.append(outcome)
    axes.set(xlabel="seconds", yticks=range(len(rows)), yticklabels=list(rows), ylim=(len(rows) - 0.5, -0.5))
    axes.legend(handles, labels, loc="upper left", bbox_to_anchor=(1.02, 1), frameon=False)
    return figure


def _figure(title: str, rows: int) -> tuple[Figure, Any]:
    figure = Figure(figsize=(8, 1 + 0.35 * rows), dpi=110)
    axes = figure.subplots()
    axes.set_title(title, loc="left")
    axes.spines[["top", "right"]].set_visible(False)
    return figure, axes


def _part(shown: int, total: int, which: str) -> str:
    return f" ({shown} {which}, of {total})" if shown < total else ""
