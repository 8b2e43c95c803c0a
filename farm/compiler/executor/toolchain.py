"""Names the versions that a whole model's records depend on. Importing this imports no framework."""

from farm.compiler.tir import toolchain as kernels
from farm.hardware.classes import HardwareClass
from farm.records.types import Toolchain

TUNER_NAME = "relax"  # the name under which whole models' records are stored

# Raise it when the same kernels come to run differently. A change to a kernel changes that kernel's own key.
_LOWERING = "1"


def toolchain(hardware: HardwareClass) -> Toolchain:
    return kernels.toolchain(hardware) | {"lowering": _LOWERING}
