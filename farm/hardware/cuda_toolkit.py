"""Finds the CUDA files that compiling a kernel needs, and says what a machine lacks. It never initialises CUDA."""

import ctypes
import os
import shlex
import shutil
import sys
from functools import cache
from pathlib import Path

_SYSTEM_TOOLKIT = Path("/usr/local/cuda")
_HEADERS = ("cuda_runtime.h", "cuda/std/cstdint", "crt/mma.h")  # PyTorch's wheels bring only the first
_EXTRA_OPTIONS = "TVM_CUDA_NVRTC_EXTRA_OPTS"


def use_headers() -> None:
    """Points TVM at the first toolkit that has all the headers, through the variables that it reads.

    On its own it looks only beside whatever is called nvcc, and does not know the layout of NVIDIA's wheels.
    """
    if not (root := _complete_toolkit()):
        return
    os.environ["CUDA_PATH"] = str(root)
    options, cccl = shlex.split(os.environ.get(_EXTRA_OPTIONS, "")), root / "include" / "cccl"
    if cccl.is_dir() and f"-I{cccl}" not in options:
        os.environ[_EXTRA_OPTIONS] = shlex.join([*options, f"-I{cccl}"])


@cache
def compile_problem(capability: tuple[int, int]) -> str | None:
    """Returns why this machine cannot compile TVM's kernels for such a GPU, with the remedy, or None if it can."""
    try:
        from cuda.bindings import nvrtc

        _, major, minor = nvrtc.nvrtcVersion()
        _, architectures = nvrtc.nvrtcGetSupportedArchs()
    except (ImportError, RuntimeError, OSError):
        return "NVRTC is missing: pip install cuda-bindings 'cuda-toolkit[nvrtc,cudart,cccl,crt]'"
    if (wanted := 10 * capability[0] + capability[1]) not in architectures:
        age = "an older" if wanted < min(architectures) else "a newer"
        return f"NVRTC {major}.{minor} does not know sm_{wanted}: install a PyTorch that is built for {age} CUDA"
    if 0 < (driver := _driver_major()) < major:
        return (
            f"the driver runs code of CUDA {driver}, and NVRTC is {major}.{minor}: "
            f"upgrade the driver, or install a PyTorch that is built for CUDA {driver}"
        )
    if not _complete_toolkit():
        return "CUDA's headers are missing: pip install 'cuda-toolkit[cudart,cccl,crt]', or set CUDA_PATH to a toolkit"
    if not any(map(shutil.which, [os.environ.get("CXX", ""), "g++", "gcc", "clang++", "clang", "c++", "cc"])):
        return "there is no compiler to link kernels with: install g++"
    return None


def _complete_toolkit() -> Path | None:
    """Returns the first toolkit with all the headers: one that a variable names, the system's, or pip's."""
    roots = [Path(named) for name in ("CUDA_PATH", "CUDA_HOME") if (named := os.environ.get(name))]
    roots.append(_SYSTEM_TOOLKIT)
    roots += [root for folder in sys.path for root in sorted(Path(folder).glob("nvidia/cu[0-9]*"), reverse=True)]
    if nvcc := shutil.which("nvcc"):
        roots.append(Path(nvcc).resolve().parents[1])
    return next(filter(_has_headers, roots), None)


def _has_headers(root: Path) -> bool:
    folders = [root / "include", *root.glob("targets/*/include")]
    folders += [folder / "cccl" for folder in folders]
    return all(any((folder / header).is_file() for folder in folders) for header in _HEADERS)


def _driver_major() -> int:
    """Returns the newest major version of CUDA that the driver runs, or 0 if there is no driver."""
    version = ctypes.c_int(0)
    try:
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    except (OSError, AttributeError):
        return 0
    return version.value // 1000
