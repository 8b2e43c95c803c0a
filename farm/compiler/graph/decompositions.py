"""Lists the operators that are rewritten, while a graph is traced, into ones that have rules."""

from functools import cache
from typing import Any

import torch
from torch._decomp import get_decompositions

from farm.compiler.graph import fast_paths

# PyTorch's own decompositions serve for these.
_DECOMPOSED = """
    _fused_rms_norm _log_softmax _prelu_kernel addcdiv addcmul celu dot elu glu hardsigmoid hardswish isinf lerp
    isneginf isposinf linalg_vector_norm log_sigmoid_forward mish mv nan_to_num native_group_norm pixel_shuffle
    pixel_unshuffle reflection_pad1d reflection_pad2d repeat replication_pad1d replication_pad2d roll softplus stack
    threshold tril triu
"""


@cache
def decompositions() -> dict[Any, Any]:
    stock = get_decompositions([getattr(torch.ops.aten, name) for name in _DECOMPOSED.split()])
    return {**stock, **fast_paths.DECOMPOSITIONS}
