"""Finds the versions that shape Inductor's code, without importing PyTorch."""

import importlib.util
import re
from pathlib import Path

from farm.errors import FarmError
from farm.hardware.classes import HardwareClass
from farm.records.types import Toolchain
from farm.runtime.triton.toolchain import toolchain as triton_toolchain

TUNER_NAME = "inductor"

# Raise it when an unchanged recipe would compile into different code.
RECIPES_VERSION = 1


def toolchain(hardware: HardwareClass) -> Toolchain:
    """Returns the versions that a recipe's records depend on. A toolchain that names no `recipes` has the first."""
    spec = importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:
        raise FarmError("PyTorch is not installed")
    # Not the distribution's version, which may leave out the CUDA release that it was built for.
    version = re.findall(r"__version__ = ['\"](.+?)['\"]", Path(spec.origin).with_name("version.py").read_text())[0]
    versions = {"torch": version} | ({"recipes": str(RECIPES_VERSION)} if RECIPES_VERSION > 1 else {})
    return versions | (triton_toolchain(hardware) if hardware.kind == "cuda" else {})
