"""Draws a campaign's speed-ups, convergence, roofline and timeline with matplotlib."""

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

_MAX_BARS, _MAX_CURVES, _MAX_WORKERS = 60, 10, 60
_LABEL_WIDTH = 64
_MARKERS = "os^vDx+<>p"


def pictures(pages: list[TaskPage]) -> Iterator[tuple[str, Figure]]:
    """Yields the file name and the figure of each picture for which the tasks have data."""
    rcParams.update({"text.parse_math": False, "font.size": 9, "savefig.bbox": "tight"})  # a $ in a name is text
    warnings.filterwarnings("ignore", "Glyph .* missing")
    pages = _with_short_labels(pages)
    if won := [page for page in pages if "speedup" in page.metrics]:
        yield "speedups.png", _speedups(won)
    if timed := [page for page in pages if page.curve]:
        yield "convergence.png", _convergence(timed)
    if on_roofline := [page for page in pages if "relative_intensity" in page.metrics]:
        yield "roofline.png", _roofline(on_roofline)
    if any(page.events for page in pages):
        yield "timeline.png", _timeline(pages)


def _with_short_labels(pages: list[TaskPage]) -> list[TaskPage]:
    """Returns the pages with labels of at most two lines.

    The hardware class is named only if there are several. It then comes first, so that it is never cut off.
    """
    parts = [page.label.rpartition(" on ") for page in pages]
    has_several = len({hardware for *_, hardware in parts}) > 1
    labels = [f"{hardware}: {task}" if task and has_several else task or hardware for task, _, hardware in parts]
    wrapped = (textwrap.fill(label, _LABEL_WIDTH, max_lines=2, placeholder=" …") for label in labels)
    return [replace(page, label=label) for page, label in zip(pages, wrapped, strict=True)]


def _speedups(pages: list[TaskPage]) -> Figure:
    """Plots whole models at the top, and below them the other tasks, the longest first."""
    by_time = sorted(pages, key=lambda page: (page.is_model, page.weight * page.metrics["baseline_microseconds"]))
    shown = by_time[-_MAX_BARS:]
    speedups = [page.metrics["speedup"] for page in shown]
    figure, axes = _figure(
        "Speed-up over the baseline" + _subset_note(len(shown), len(pages), "longest tasks"), len(shown)
    )
    colours = ["tab:blue" if speedup >= 1 else "tab:red" for speedup in speedups]
    bars = axes.barh(range(len(shown)), speedups, color=colours, tick_label=[page.label for page in shown])
    axes.bar_label(bars, fmt="%.2fx", padding=3)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.margins(x=0.1)
    return figure


def _convergence(pages: list[TaskPage]) -> Figure:
    shown = sorted(pages, key=lambda page: -page.curve[-1][0])[:_MAX_CURVES]
    figure, axes = _figure("Convergence" + _subset_note(len(shown), len(pages), "tasks with most trials"), 10)
    lines = []
    for page, marker in zip(shown, cycle(_MARKERS)):  # hollow, since curves coincide at the top
        numbers, times = zip(*page.curve, strict=True)
        shares = [times[-1] / time for time in times]
        lines += axes.step(numbers, shares, where="post", marker=marker, fillstyle="none", linewidth=1)
    axes.locator_params("x", integer=True)
    axes.set(xlabel="trial", ylabel="speed so far, as a share of the best", ylim=(0, 1.05))
    axes.legend(lines, [page.label for page in shown], loc="upper left", bbox_to_anchor=(0, -0.15), frameon=False)
    return figure


def _roofline(pages: list[TaskPage]) -> Figure:
    """Plots the tasks under one roof, by making both axes relative to each task's own device and dtype."""
    shown = sorted(pages, key=lambda page: -page.metrics["microseconds"])[:_MAX_CURVES]
    figure, axes = _figure("Roofline" + _subset_note(len(shown), len(pages), "longest tasks"), 10)
    intensities = [page.metrics["relative_intensity"] for page in shown]
    least, most = min(*intensities, 1) / 4, max(*intensities, 1) * 4
    axes.loglog([least, 1, most], [least, 1, 1], color="black", linewidth=0.8)
    for axis in (axes.xaxis, axes.yaxis):  # the default labels are written as maths
        axis.set_major_formatter("{x:g}")
        axis.set_minor_formatter("")
    points = []
    for page, intensity in zip(shown, intensities, strict=True):
        points += axes.plot(intensity, page.metrics["roofline"] * min(intensity, 1), "o")
    caveat = "\nThe roof is PyTorch's matmul and main memory: a better kernel, or data in a cache, passes it."
    passes = any(page.metrics["roofline"] > 1 for page in shown)
    axes.set(
        xlabel=f"operations per byte, over the device's own ratio{caveat * passes}", ylabel="share of peak arithmetic"
    )
    labels = [f"{page.label}: {page.metrics['roofline']:.0%} of the roof" for page in shown]
    axes.legend(points, labels, loc="upper left", bbox_to_anchor=(0, -0.2), frameon=False)
    return figure


def _timeline(pages: list[TaskPage]) -> Figure:
    """Plots what each worker did. All its time up to a result counts for that task, building and waiting included."""
    shown = sorted((page for page in pages if page.events), key=lambda page: -len(page.events))
    events = sorted(
        (time, worker, outcome, rank) for rank, each in enumerate(shown) for worker, time, outcome in each.events
    )
    workers = sorted({worker for _, worker, _, _ in events})
    rows = {worker: row for row, worker in enumerate(workers[:_MAX_WORKERS])}
    spans: defaultdict[tuple[int, int], list[tuple[float, float]]] = defaultdict(list)  # by row and task
    marks = defaultdict(list)
    latest: dict[int, float] = {}  # the time of each row's last event
    for time, worker, outcome, rank in events:
        if (row := rows.get(worker)) is None:
            continue
        now = time - events[0][0]
        start = latest.get(row, now)
        latest[row] = now
        bars = spans[row, min(rank, _MAX_CURVES - 1)]  # the last colour stands for all further tasks
        if bars and bars[-1][1] == start:  # joins bars that touch
            start = bars.pop()[0]
        bars.append((start, now))
        if outcome != "ok":
            marks["final" if outcome == "final" else "failed"].append((now, row))
    figure, axes = _figure("What each worker did" + _subset_note(len(rows), len(workers), "first"), len(rows))
    for (row, rank), bars in spans.items():
        axes.broken_barh([(start, end - start) for start, end in bars], (row - 0.3, 0.6), color=f"C{rank}")
    labels = [page.label for page in shown]
    labels = labels if len(labels) <= _MAX_CURVES else [*labels[: _MAX_CURVES - 1], "other tasks"]
    handles: list[Any] = [Patch(color=f"C{rank}") for rank in range(len(labels))]
    for outcome, marker in (("final", "d"), ("failed", "x")):
        if marks[outcome]:
            handles += axes.plot(*zip(*marks[outcome], strict=True), marker, color="black", markersize=4)
            labels.append(outcome)
    axes.set(xlabel="seconds", yticks=range(len(rows)), yticklabels=list(rows), ylim=(len(rows) - 0.5, -0.5))
    axes.legend(handles, labels, loc="upper left", bbox_to_anchor=(1.02, 1), frameon=False)
    return figure


def _figure(title: str, rows: int) -> tuple[Figure, Any]:
    """Returns a new figure and its axes, tall enough for `rows` bars."""
    figure = Figure(figsize=(8, 1 + 0.35 * rows), dpi=110)
    axes = figure.subplots()
    axes.set_title(title, loc="left")
    axes.spines[["top", "right"]].set_visible(False)
    return figure, axes


def _subset_note(shown: int, total: int, which: str) -> str:
    """Returns the end of a title that says that only some are shown, or nothing if all are."""
    return f" ({shown} {which}, of {total})" if shown < total else ""
