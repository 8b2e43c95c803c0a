"""Finds the versions that shape Triton's code, without importing Triton."""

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
    """Returns the version of Triton and, for a GPU, of ptxas. Records and pulled folders store both."""
    spec = importlib.util.find_spec("triton")
    if spec is None or spec.origin is None:
        raise FarmError("Triton is not installed")
    package = Path(spec.origin)
    # Package metadata will not do: the distribution has several names, and may describe another copy on the path.
    versions = {"triton": re.findall(r"__version__ = ['\"](.+?)['\"]", package.read_text())[0]}
    if hardware.kind == "cuda":
        # Which of its two assemblers Triton uses for an architecture changes between releases, so both count.
        bundled = package.parent / "backends" / "nvidia" / "bin"
        paths = (_users_assembler(variable) or bundled / name for name, variable in _ASSEMBLERS.items())
        versions["ptxas"] = "+".join(dict.fromkeys(_release(path) for path in paths if path.is_file()))
    return versions


def _users_assembler(variable: str) -> Path | None:
    """Returns the ptxas that the user named in an environment variable, if any.

    Inductor sets the variable to PyTorch's own ptxas at its first compilation. That is ignored, since it must not
    change the toolchain of a running program, or of its subprocesses.
    """
    if not (value := os.environ.get(variable)):
        return None
    return None if Path(value).parts[-3:] == ("torch", "bin", "ptxas") else Path(value)


@cache
def _release(assembler: Path) -> str:
    banner = subprocess.run([assembler, "--version"], capture_output=True, text=True, check=True).stdout
    return re.findall(r", V(\d[\d.]*)", banner)[0]
