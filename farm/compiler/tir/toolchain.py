"""Names the versions and the target that decide which code a trace becomes. Importing this imports no framework."""

import re
from functools import cache
from importlib import metadata

from farm.canonical import Json
from farm.hardware.classes import HardwareClass
from farm.records.types import Toolchain

TUNER_NAME = "metaschedule"

# Raise a kind of device's when an unchanged trace would build into different code: other targets, passes or intrinsics.
_LOWERING = {"cpu": "1", "cuda": "2"}

_GENERIC_CPUS = {"base": "x86-64", "avx2": "x86-64-v3", "avx512": "x86-64-v4"}
_LLVM_FEATURES = {"vnni": "+avx512vnni", "bf16": "+avx512bf16"}
_UNNAMED_CPU = re.compile(r".*_\d+_\d+")  # known only by its family and model numbers
# The most that one block can use, by compute capability.
_SHARED_MEMORY_KIB = {(7, 0): 96, (7, 5): 64, (8, 0): 163, (8, 7): 163, (9, 0): 227, (10, 0): 227, (10, 3): 227}
STATIC_SHARED_MEMORY = 48 * 1024  # in bytes. A block can have more only as dynamic shared memory.


def toolchain(hardware: HardwareClass) -> Toolchain:
    """Returns the versions that a kernel's records depend on. TVM's wheel contains LLVM, so one version covers both."""
    versions = {"tvm": _tvm_version(), "lowering": _LOWERING["cuda" if hardware.kind == "cuda" else "cpu"]}
    return versions | {"nvrtc": _nvrtc_version()} if hardware.kind == "cuda" else versions


def target_config(hardware: HardwareClass) -> Json:
    """Returns the class's TVM target as JSON. It depends on the class alone, not on this machine."""
    return _cuda_config(hardware.capability) if hardware.kind == "cuda" else _cpu_config(hardware)


def _cpu_config(hardware: HardwareClass) -> Json:
    config = {"kind": "llvm", "num-cores": hardware.threads}
    level = hardware.features[0]
    if level == "neon":
        return config | {"mtriple": "aarch64-linux-gnu", "mattr": ["+neon"]}
    is_named = level != "base" and not _UNNAMED_CPU.fullmatch(hardware.product)
    # A virtual machine may hide features that its processor's name implies.
    features = [f"+{name[1:]}" if key in hardware.features else f"-{name[1:]}" for key, name in _LLVM_FEATURES.items()]
    amx = ["+amx-tile", "+amx-bf16", "+amx-int8"] if "amx" in hardware.features else []
    return config | {
        "mtriple": "x86_64-linux-gnu",
        "mcpu": hardware.product.replace("_", "-") if is_named else _GENERIC_CPUS[level],
        "mattr": (features if level == "avx512" else ["-avx512f"]) + amx,
    }


def _cuda_config(capability: tuple[int, int]) -> Json:
    kibibytes = _SHARED_MEMORY_KIB.get(capability, 99 if capability >= (8, 0) else 48)
    return {
        "kind": "cuda",
        "arch": f"sm_{capability[0]}{capability[1]}",
        "max_shared_memory_per_block": kibibytes * 1024,
        "max_threads_per_block": 1024,
        "max_num_threads": 1024,
        "thread_warp_size": 32,
        "registers_per_block": 65536,
        "host": {"kind": "llvm"},
    }


@cache
def _tvm_version() -> str:
    try:
        return metadata.version("apache-tvm")
    except metadata.PackageNotFoundError:
        return "absent"


@cache
def _nvrtc_version() -> str:
    try:
        from cuda.bindings import nvrtc

        _, major, minor = nvrtc.nvrtcVersion()
    except (ImportError, RuntimeError, OSError):
        return "absent"
    return f"{major}.{minor}"
