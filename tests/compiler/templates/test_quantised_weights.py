"""Tests the dense layers that widen a quantised weight. AMX is emulated where this processor lacks it."""

import math

import pytest
import torch

from farm.compiler.graph.builder import GraphBuilder
from farm.compiler.graph.primfunc import prim_func
from farm.compiler.templates.choice import template_for
from farm.compiler.tir.build import BuiltFunction
from farm.compiler.tir.targets import target_for
from tests.support.emulated_instructions import amx_class
from tests.support.fused_kernels import assert_right, kernel_of, operand, random_buffers, symbols

(ROWS,) = symbols("m")


def layer(rows, depth, columns, dtype, integers, bits, groups, zero, scale, offset):
    """Makes the kernel. A parameter is a number, None, or the dtype of a matrix."""
    builder, weight = GraphBuilder(), operand(columns, depth, dtype=integers, static=True).permute((1, 0))
    parameters = [
        operand(groups, columns, dtype=x, static=True) if isinstance(x, torch.dtype) else x
        for x in (zero, scale, offset)
    ]
    args = [operand(rows, depth, dtype=dtype), weight, None, (0, 1), None, [bits, groups, *parameters]]
    builder.in_tvm("anchor", "matmul", args, (rows, columns), dtype)
    return kernel_of(builder)


def buffers_for(kernel, sizes):
    """Returns random inputs that give results of about 1, which the tolerances are meant for."""
    buffers = random_buffers(kernel, sizes)
    buffers[kernel.inputs[0].node] /= kernel.evaluate(buffers.get, sizes).float().std()
    return buffers


F32, BF16 = torch.float32, torch.bfloat16
LAYERS = {
    "int4 groups": ("fma", (ROWS, 120, 43, F32, torch.int8, 4, 5, torch.int8, F32, None)),
    "a ragged depth": ("fma", (3, 37, 5, torch.float16, torch.int8, 8, 1, None, None, None)),
    "unsigned bytes": ("fma", (9, 70, 30, F32, torch.uint8, 8, 1, 131, 0.5, None)),
    "int4 on AMX": ("amx_bfloat16", (ROWS, 160, 48, BF16, torch.uint8, 4, 5, 8, BF16, BF16)),
    "int8 on AMX": ("amx_bfloat16", (20, 75, 33, BF16, torch.int8, 8, 1, None, None, None)),
}


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_is_right_at_any_number_of_rows_and_its_weight_stays_narrow(name):
    torch.manual_seed(0)
    (micro, shape), hardware = LAYERS[name], amx_class()
    template = template_for(kernel := layer(*shape), hardware)
    assert template.default["micro_kernel"] == micro
    scheduled = template.functions(template.default | {"depth_block": 52, "chunk_rows": 32})
    built = BuiltFunction.from_scheduled(scheduled, target_for(hardware), checks_arguments=False)
    for rows in (1, 2, 3, 4, 5, 18, 33, 70) if shape[0] is ROWS else shape[:1]:
        assert_right(kernel, {"m": rows}, buffers_for(kernel, {"m": rows}), built)
    packed, (_, depth, columns, _, _, bits, *_) = built.packers[1].layout, shape
    assert math.prod(packed.shape) * packed.dtype.itemsize <= (depth + 31) * (columns + 31) * bits / 8


def test_the_function_that_schedules_start_from_is_right():
    torch.manual_seed(0)
    kernel = layer(2, 32, 8, F32, torch.int8, 4, 2, torch.int8, F32, F32)
    built = BuiltFunction.from_scheduled(
        (prim_func(kernel, "cpu"), {}), target_for(amx_class()), checks_arguments=False
    )
    assert_right(kernel, {}, buffers_for(kernel, {}), built)
