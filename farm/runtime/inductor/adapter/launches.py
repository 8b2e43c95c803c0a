"""Fixes the launch sizes of generated GPU kernels from a recipe. max-autotune would benchmark them in a first call."""

from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import Any
from unittest import mock

from torch._inductor import config, ir
from torch._inductor.codegen.simd_kernel_features import SIMDKernelFeatures
from torch._inductor.codegen.triton import FixedTritonConfig, TritonKernel
from torch._inductor.runtime.hints import ReductionHint
from torch._inductor.runtime.runtime_utils import next_power_of_2

from farm.canonical import Json

_MIN_BLOCKS = 512  # it takes this many to fill a GPU
_ROW_LENGTHS = range(512, 16384 + 1)  # shorter ones share a block, and longer ones do not fit its registers
_WARP_THREADS, _MAX_WARPS = 32, 16
# Options of config.triton under which a reduction needs other block sizes. A program may set them when it is served.
_OWN_BLOCK_SIZES = ("use_block_ptr", "use_tensor_descriptor")
# Methods of a kernel's features, in newer releases, that return a number if Inductor has fixed how it loops.
_LOOPING = ("get_grid_split", "strict_reduction_rblock")


def pointwise_launch(settings: Json, features: Any, tiling: Any) -> Json:
    """Returns the options that give a large pointwise kernel the recipe's block size, or none.

    Inductor gives a thread 2 to 8 elements. With more, a thread reuses what it computed from a broadcast operand.
    """
    block = settings.get("pointwise_block", 0)
    if block and "y" not in tiling and features.numel.is_number and features.numel >= _MIN_BLOCKS * block:
        return {"fixed_config": FixedTritonConfig({"XBLOCK": block, "num_warps": settings.get("pointwise_warps", 4)})}
    return {}


def row_launch(settings: Json, features: Any, tiling: Any) -> Json:
    """Returns the options under which each block of a reduction holds one row in registers, or none.

    Beyond 1024 elements Inductor would loop over the row, and read it twice.
    """
    elements = settings.get("row_elements_per_thread")
    if not elements or any(getattr(config.triton, name, False) for name in _OWN_BLOCK_SIZES):
        return {}
    length = row_length(features.scheduler_nodes())
    must_loop = any(getattr(features, name)() is not None for name in _LOOPING if hasattr(features, name))
    if not length or must_loop or set(tiling) != {"x", "r0_"}:
        return {}
    warps = min(max(1, next_power_of_2(length) // (elements * _WARP_THREADS)), _MAX_WARPS)
    return {
        "fixed_config": FixedTritonConfig({"XBLOCK": 1, "num_warps": warps}),
        "override_persistent_reduction": True,
        "override_cooperative_reduction": False,
    }


def two_dimensional_rows() -> AbstractContextManager[Any]:
    """Stops Inductor from dropping a dimension of a one-row block, which breaks masked loads in 2.11."""
    return mock.patch.object(TritonKernel, "want_no_x_dim", lambda kernel: False)


def row_length(nodes: Iterable[Any]) -> int:
    """Returns the length of the rows if a GPU kernel reduces many long, contiguous ones, and otherwise 0."""
    reductions = [node for node in nodes if node.is_reduction()]
    shapes = {node.group[1] for node in reductions}
    if len(shapes) != 1 or not all(map(_is_along_rows, reductions)):
        return 0
    ((rows, length),) = shapes
    fits = rows.is_number and length.is_number and rows >= _MIN_BLOCKS and int(length) in _ROW_LENGTHS
    return int(length) if fits else 0


def _is_along_rows(node: Any) -> bool:
    is_plain = node.is_gpu() and isinstance(node.node.data, ir.Reduction)  # scans and sorts count as reductions too
    return is_plain and SIMDKernelFeatures.reduction_hint(node) == ReductionHint.INNER
