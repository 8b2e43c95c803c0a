"""Finds the tuners: every folder here with a tuner.py."""

from functools import cache
from importlib import import_module
from pathlib import Path

from farm.errors import FarmError
from farm.tuners.protocol import Tuner


@cache
def tuners() -> dict[str, Tuner]:
    folders = sorted(path.parent.name for path in Path(__file__).parent.glob("*/tuner.py"))
    found = (import_module(f"{__package__}.{folder}.tuner").TUNER for folder in folders)
    return {tuner.name: tuner for tuner in found}


def tuner_named(name: str) -> Tuner:
    if name not in tuners():
        raise FarmError(f"this version of farm has no tuner {name!r}")
    return tuners()[name]
