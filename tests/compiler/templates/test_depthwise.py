"""Tests the template of a depthwise convolution against PyTorch, between guard bands."""

import math

import pytest
import torch

from farm.compiler.executor.kernels import compile_kernel
from farm.compiler.graph.builder import GraphBuilder
from farm.compiler.templates.choice import template_for
from farm.hardware.cpu import cpu_class
from tests.support.fused_kernels import assert_right, avx512_assembly, kernel_of, operand, random_buffers


def depthwise(image, window, stride, widths, dilation=(1, 1), dtype=torch.float32):
    builder, (batch, *extents, channels) = GraphBuilder(), image
    axes = zip(extents, window, stride, widths, dilation, strict=True)
    out = [(size + sum(pad) - gap * (taps - 1) - 1) // step + 1 for size, taps, step, pad, gap in axes]
    weight, bias = operand(channels, 1, *window, dtype=dtype, static=True), operand(channels, dtype=dtype, static=True)
    args = [operand(*image, dtype=dtype), weight, bias, stride, widths, dilation, channels]
    builder.pointwise("relu", [builder.in_tvm("anchor", "conv", args, (batch, *out, channels), dtype)], dtype)
    return kernel_of(builder)


KERNELS = {
    "3 x 3": depthwise((2, 9, 30, 48), (3, 3), (1, 1), [(1, 1), (1, 1)]),
    "strided, padded on one side": depthwise((1, 8, 18, 24), (3, 3), (2, 2), [(0, 1), (0, 1)], dtype=torch.bfloat16),
    "dilated": depthwise((1, 7, 6, 8), (2, 5), (1, 3), [(3, 3), (4, 4)], (3, 2), torch.float16),
    "causal, in one dimension": depthwise((3, 1, 11, 16), (1, 4), (1, 1), [(0, 0), (3, 0)]),
    "smaller than its window": depthwise((1, 2, 1, 8), (7, 7), (1, 1), [(3, 3), (3, 3)]),
}


@pytest.mark.parametrize("name", KERNELS)
def test_the_first_and_the_last_candidate_agree_with_pytorch(name):
    torch.manual_seed(0)
    kernel, hardware = KERNELS[name], cpu_class(2)
    buffers = random_buffers(kernel, {})
    buffers[kernel.inputs[0].node].view(-1)[[0, -1]] = torch.tensor([math.nan, math.inf], dtype=kernel.output.dtype)
    candidates = template_for(kernel, hardware).candidates()
    for candidate in (candidates[0], candidates[-1]):
        assert_right(kernel, {}, buffers, compile_kernel(kernel, candidate, hardware, None))


def test_a_tiling_that_it_does_not_have_is_refused():
    template = template_for(KERNELS["3 x 3"], cpu_class(2))
    with pytest.raises(ValueError, match="has no tiling"):
        template.functions(template.default | {"pixels": 0})


def test_it_builds_for_avx512():
    assert "zmm" in avx512_assembly(KERNELS["3 x 3"])
