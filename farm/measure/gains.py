"""Works out what winners have gained, one by one and in all, as their user would measure it.

Every ratio comes from a single final, and a difference within that final's noise counts as none.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from farm.measure.ranking import beats, is_clearly_faster
from farm.records.history import Winner
from farm.records.types import Timing, slowdown_of

Role = Literal["model", "part", "kernel"]  # a part is a kernel whose time is within that of a model with a winner

_FEWEST_SAMPLES = 3  # from which noise can be estimated


@dataclass(frozen=True)
class Gain:
    """Holds how many times faster a winner is than its baseline, and than what farm would run with no tuning.

    Each ratio is exactly 1 if it is within the noise, and None if the final did not measure it.
    """

    microseconds: float
    speedup: float | None
    tuning: float | None
    baseline_name: str | None
    is_busy: bool  # whether something else was using the device during the final


class WeightedGain(NamedTuple):
    """Holds a task's gain, with how often it runs."""

    hardware: str
    role: Role
    gain: Gain
    weight: float = 1.0


@dataclass(frozen=True)
class Total:
    """Holds what one class's winners gain together. Each counts by its time, and no time counts twice."""

    hardware: str
    models: int
    kernels: int  # outside those models
    baseline: str | None  # its name, if all have the same
    speedup: float
    tuning: float | None  # its factor of `speedup`, if every final has measured it

    def describe(self) -> str:
        counts = [counted(self.models, "whole model"), counted(self.kernels, "kernel")]
        is_one = self.models + self.kernels == 1
        over = " and ".join(filter(None, counts)) + ("" if is_one else ", weighted by time")
        baseline = {None: "the baselines", "stock": "the best stock choice"}.get(self.baseline, self.baseline)
        speed = f"{self.speedup:.2f}x as fast as" if self.speedup != 1 else "no measurable gain over"
        return f"On {self.hardware}, {over}: {speed} {baseline}.{self._describe_tuning()}"

    def _describe_tuning(self) -> str:
        if self.tuning is None:
            return " How much of that is due to tuning was not measured."
        if self.tuning == self.speedup:
            return " All of that is due to tuning." if self.speedup > 1 else ""
        tuning = f"{self.tuning:.2f}x" if self.tuning != 1 else "nothing measurable"
        return f" Untuned, farm gives {self.speedup / self.tuning:.2f}x; tuning adds {tuning}."


def gain_of(winner: Winner, is_model: bool) -> Gain:
    """Reads a winner's gain from its final, which may be from any release."""
    final, best = winner.final, winner.ranking[0]
    baseline, challengers = final["baseline"], max(1, len(final["finalists"]) - 1)
    untuned: Timing | None = final.get("untuned")
    # A model's stock candidate already runs its kernels' winners, so it stands for no tuning only as the baseline.
    if not untuned and (not is_model or (baseline and baseline["name"] == "stock")):
        stock = (each for each in winner.ranking if each["stock"])
        untuned = min(stock, key=lambda each: each["microseconds"], default=None) or baseline
    return Gain(
        microseconds=winner.microseconds,
        speedup=_ratio(best, baseline, challengers) if baseline else None,
        tuning=_ratio(best, untuned, challengers) if untuned else None,
        baseline_name=baseline["name"] if baseline else None,
        is_busy=slowdown_of(final) > 1,
    )


def totals(tasks: Iterable[WeightedGain]) -> list[Total]:
    """Returns the total of each class. Tasks that have no baseline are left out."""
    classes = defaultdict(list)
    for task in tasks:
        if task.role != "part" and task.gain.speedup:
            classes[task.hardware].append(task)
    return [_total(hardware, members) for hardware, members in sorted(classes.items())]


def display_order(is_model: bool, gain: Gain | None, weight: float) -> tuple[bool, float]:
    """Returns a key that sorts whole models first, and among equals those with no winner and then the longest."""
    return not is_model, -weight * gain.microseconds if gain else -math.inf


def describe_ratio(ratio: float | None) -> str:
    """Returns a ratio of a `Gain` as a table shows it."""
    return "-" if ratio is None else "none" if ratio == 1 else f"{ratio:.2f}x"


def counted(count: int, noun: str) -> str:
    """Returns a phrase such as "2 kernels", or nothing for none."""
    return f"{count} {noun}{'s' * (count > 1)}" if count else ""


def _total(hardware: str, tasks: Sequence[WeightedGain]) -> Total:
    times = [task.weight * task.gain.microseconds for task in tasks]

    def weighted(ratios: Sequence[float | None]) -> float:
        return math.fsum(time * (ratio or 1) for time, ratio in zip(times, ratios, strict=True)) / math.fsum(times)

    tunings, names = [task.gain.tuning for task in tasks], {task.gain.baseline_name for task in tasks}
    models = sum(task.role == "model" for task in tasks)
    return Total(
        hardware=hardware,
        models=models,
        kernels=len(tasks) - models,
        baseline=names.pop() if len(names) == 1 else None,
        speedup=weighted([task.gain.speedup for task in tasks]),
        tuning=weighted(tunings) if all(tunings) else None,
    )


def _ratio(ours: Timing, theirs: Timing, challengers: int) -> float:
    """Returns how many times faster `ours` is, or 1 if neither is faster by more than the noise."""
    faster, slower = sorted((ours, theirs), key=lambda timing: timing["microseconds"])
    if len(faster["samples"]) == len(slower["samples"]) >= _FEWEST_SAMPLES:
        differs = beats(faster["samples"], slower["samples"], challengers)
    else:
        differs = is_clearly_faster(faster["microseconds"], than=slower["microseconds"])
    return theirs["microseconds"] / ours["microseconds"] if differs else 1.0
