"""Names the versions that a whole model's records depend on. Importing this imports no framework."""

from farm.compiler.tir import toolchain as kernels
from farm.hardware.classes import HardwareClass
from farm.records.types import Toolchain

TUNER_NAME = "relax"  # the name under which whole models' records are stored

# Raise it when the same kernels come to run differently.
_EXECUTOR = 1


def toolchain(hardware: HardwareClass) -> Toolchain:
    """Returns the kernels' versions, and the executor's. Stored toolchains that name no executor are of the first."""
    return kernels.toolchain(hardware) | ({"executor": str(_EXECUTOR)} if _EXECUTOR > 1 else {})
