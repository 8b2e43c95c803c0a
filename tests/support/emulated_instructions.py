"""Gives tests a CPU class with AMX, and a target with VNNI. Where this processor lacks those, they are emulated."""

import ctypes
import subprocess
import tempfile
from dataclasses import replace
from functools import cache
from pathlib import Path

from farm.hardware.cpu import cpu_class


@cache
def _emulator():
    with tempfile.TemporaryDirectory() as folder:
        source, built = Path(__file__).with_suffix(".c"), Path(folder, "emulator.so")
        subprocess.run(["cc", "-O2", "-shared", "-fPIC", source, "-o", built], check=True)
        return ctypes.CDLL(str(built))


def amx_class(threads=2):
    """Returns this processor's class with AMX added.

    Where AMX is emulated the class names no processor, since LLVM may rename tile registers when it builds for AMD's.
    """
    _emulator().start_emulating()  # each time, since Ray replaces the handler when a test joins a cluster
    hardware = cpu_class(threads)
    if "amx" in hardware.features:
        return hardware
    return replace(hardware, product="emulated_0_0", features=(*hardware.features, "amx"))
