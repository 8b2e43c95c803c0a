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
    """Returns this processor's class with AMX added."""
    _emulator().start_emulating()  # each time, since Ray replaces the handler when a test joins a cluster
    hardware = cpu_class(threads)
    return replace(hardware, features=tuple(dict.fromkeys((*hardware.features, "amx"))))
