"""Finds the versions that shape Inductor's code, without importing PyTorch."""

import importlib.util
import re
from pathlib import Path

from farm.errors import FarmError
from farm.hardware.classes import HardwareClass
from farm.records.types import Toolchain
from farm.runtime.triton.toolchain import toolchain as triton_toolchain

TUNER_NAME = "inductor"


def toolchain(hardware: HardwareClass) -> Toolchain:
    spec = importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:
        raise FarmError("PyTorch is not installed")
    # Not the distribution's version, which may leave out the CUDA release that it was built for.
    version = re.findall(r"__version__ = ['\"](.+?)['\"]", Path(spec.origin).with_name("version.py").read_text())[0]
    return {"torch": version} | (triton_toolchain(hardware) if hardware.kind == "cuda" else {})
