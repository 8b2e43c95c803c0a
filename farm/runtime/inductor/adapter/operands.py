"""Describes the operands of a product that Inductor lowers as a Gemm."""

from typing import Any

import torch
from torch._inductor import ir
from torch._inductor.kernel_inputs import MMKernelInputs
from torch._inductor.select_algorithm import realize_inputs

from farm.canonical import Json
from farm.runtime.inductor.gemms import SCALED, SCALED_OUTPUTS, Gemm


def with_broadcast_bias(inputs: Any) -> Any:
    """Broadcasts addmm's bias as templates get it. Inductor hands ATen the bias as it is."""
    bias, left, right = inputs.nodes()
    size = [left.get_size()[0], right.get_size()[1]]
    if list(bias.get_size()) != size:
        bias = ir.ExpandView.create(bias, size)
    scalars = {name: inputs.get_scalar(name) for name in ("alpha", "beta")}
    return MMKernelInputs([realize_inputs(bias), left, right], scalars=scalars)


def gemm_of(inputs: Any, op: str) -> Gemm | None:
    """Describes Inductor's kernel inputs as a Gemm, or returns None if a size is symbolic."""
    try:
        *_, left, right = [[int(size) for size in sizes] for sizes in inputs.shapes_symbolic()]
        strides = [[int(stride) for stride in each] for each in inputs.strides_symbolic()]
        scalars: Json = {name: float(inputs.get_scalar(name)) for name in ("alpha", "beta") if op == "addmm"}
    except TypeError:  # a symbol
        return None
    (m, k), n, dtype = left[-2:], right[-1], inputs.dtype(-1)
    if op == "addmm":
        strides[0] = [stride * (size > 1) for stride, size in zip(strides[0], (m, n), strict=True)]
    tf32 = inputs.device_type == "cuda" and dtype == torch.float32
    tf32 = tf32 and torch.backends.cuda.matmul.fp32_precision == "tf32"
    name, batch = str(dtype).removeprefix("torch."), left[0] if op == "bmm" else 1
    return Gemm(op, name, dtype.itemsize, batch, m, n, k, strides, tf32=tf32, **scalars)


def scaled_gemm_of(inputs: Any, overrides: Any) -> Gemm | None:
    """Describes the inputs of a scaled_mm as a Gemm. `overrides` are the arguments that its lowering gives each kernel.

    Returns None unless the sizes are fixed, the output is wider than float8, and there is a float32 scale for each
    matrix or for each row and column.
    """
    try:
        (m, k), (_, n), *others = [[int(size) for size in sizes] for sizes in inputs.shapes_symbolic()]
        strides = [[int(stride) for stride in each] for each in inputs.strides_symbolic()]
    except TypeError:  # a symbol
        return None
    dtypes = [str(node.get_dtype()).removeprefix("torch.") for node in inputs.nodes()]
    output = str(inputs.out_dtype()).removeprefix("torch.")
    has_plain_scales = others[:2] == [[m, 1], [1, n]] or all(set(sizes) <= {1} for sizes in others[:2])
    if not has_plain_scales or dtypes[2:4] != ["float32"] * 2 or output not in SCALED_OUTPUTS:
        return None
    is_fast = any(
        value for each in overrides.values() for name, value in each.items() if name.lower() == "use_fast_accum"
    )
    scaling = {"dtypes": dtypes, "sizes": others, "output": output, "fast_accum": is_fast}
    return Gemm(SCALED, dtypes[0], 1, 1, m, n, k, strides, scaling=scaling)
