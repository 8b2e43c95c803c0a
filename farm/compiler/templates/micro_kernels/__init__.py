"""Lists the micro-kernels, which are the innermost loops of a product, and says which of them suit one."""

import torch

from farm.compiler.schedules.cpu.machine import CpuSpec
from farm.compiler.templates.micro_kernels.amx import AmxBfloat16, AmxInt8, AmxSplitFloat32
from farm.compiler.templates.micro_kernels.base import MicroKernel
from farm.compiler.templates.micro_kernels.vector import Float32Fma, Int16Pairs, Int16Winograd, Vnni

# The fastest come first. Their names are part of stored tilings, so they must not change.
_KINDS: tuple[type[MicroKernel], ...] = (
    AmxSplitFloat32,
    AmxBfloat16,
    AmxInt8,
    Vnni,
    Int16Winograd,
    Int16Pairs,
    Float32Fma,
)


def micro_kernels(left: torch.dtype, right: torch.dtype, machine: CpuSpec, splits_float32: bool) -> list[MicroKernel]:
    """Returns the micro-kernels that can multiply operands of these dtypes on the machine, the fastest first.

    One that drops bits of a float32 is among them only with `splits_float32`.
    """
    kinds = [kind for kind in _KINDS if (left, right) in kind.operands and kind.features <= machine.features]
    return [kind(left, right, machine) for kind in kinds if splits_float32 or kind is not AmxSplitFloat32]
