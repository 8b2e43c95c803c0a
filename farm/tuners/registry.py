"""Finds the tuners: every folder here with a tuner.py, and other packages' `farm.tuners` entry points."""

from functools import cache
from importlib import import_module
from importlib.metadata import entry_points
from pathlib import Path

from farm.errors import FarmError
from farm.tuners.protocol import Tuner, Workload


@cache
def tuners() -> dict[str, Tuner]:
    """Returns every installed tuner by its name."""
    folders = sorted(path.parent.name for path in Path(__file__).parent.glob("*/tuner.py"))
    found = [import_module(f"{__package__}.{folder}.tuner").TUNER for folder in folders]
    found += [entry_point.load() for entry_point in entry_points(group="farm.tuners")]
    return {tuner.name: tuner for tuner in found}


def is_model(workload: Workload | None) -> bool:
    """Says whether a workload is a whole model. One that is unknown, or of a tuner that is not installed, is not."""
    return bool(workload and (tuner := tuners().get(workload["tuner"])) and tuner.is_model(workload))


def tuner_named(name: str) -> Tuner:
    if name not in tuners():
        raise FarmError(f"this version of farm has no tuner {name!r}")
    return tuners()[name]
