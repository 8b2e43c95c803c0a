"""The versions that shape Triton's code, found without importing it."""

import importlib.util
import os
import re
import subprocess
from functools import cache
from pathlib import Path

from farm.errors import FarmError
from farm.hardware.classes import HardwareClass
from farm.records.types import Toolchain

_ASSEMBLERS = {"ptxas": "TRITON_PTXAS_PATH", "ptxas-blackwell": "TRITON_PTXAS_BLACKWELL_PATH"}


def toolchain(hardware: HardwareClass) -> Toolchain:
    spec = importlib.util.find_spec("triton")
    if spec is None or spec.origin is None:
        raise FarmError("Triton is not installed")
    package = Path(spec.origin)
    # Not the distribution's version: that goes by several names, and may describe another copy on the path.
    versions = {"triton": re.findall(r"__version__ = ['\"](.+?)['\"]", package.read_text())[0]}
    if hardware.kind == "cuda":
        # Which of its two assemblers Triton uses for an architecture changes between releases, so both count.
        bundled = package.parent / "backends" / "nvidia" / "bin"
        paths = (_chosen_assembler(variable) or bundled / name for name, variable in _ASSEMBLERS.items())
        versions["ptxas"] = "+".join(dict.fromkeys(_release(path) for path in paths if path.is_file()))
    return versions


def _chosen_assembler(variable: str) -> Path | None:
    """The user's. Inductor names PyTorch's own at its first compilation, which must not change a running program's
    toolchain, or that of its subprocesses."""
    if not (value := os.environ.get(variable)):
        return None
    return None if Path(value).parts[-3:] == ("torch", "bin", "ptxas") else Path(value)


@cache
def _release(assembler: Path) -> str:
    banner = subprocess.run([assembler, "--version"], capture_output=True, text=True, check=True).stdout
    return re.findall(r", V(\d[\d.]*)", banner)[0]
