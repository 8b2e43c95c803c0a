"""Tests the template of a dense layer: each kernel is built once, and compared with PyTorch at many row counts."""

import math

import pytest
import torch

from farm.compiler.graph.builder import GraphBuilder
from tests.support.fused_kernels import assert_right, avx512_assembly, kernel_of, operand, random_buffers, symbols

(ROWS,) = symbols("m")
COUNTS = [*range(1, 19), 61, 191, 192, 193, 385, 509]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def dense(depth, columns, dtype=torch.float32, rows=ROWS, transposed=False, residual=False):
    build = GraphBuilder()
    x = operand(depth, rows, dtype=dtype).permute((1, 0)) if transposed else operand(rows, depth, dtype=dtype)
    weight = operand(columns, depth, dtype=dtype, static=True).permute((1, 0))
    out = build.matmul(x, weight, operand(columns, dtype=dtype, static=True))
    if residual:
        wider = operand(rows + 1, columns + 3, dtype=dtype).narrow(0, 1, rows).narrow(1, 1, columns)
        build.add(wider.node, pure=False)
        build.pointwise("add", [build.pointwise("relu", [out], dtype), wider], dtype)
    return kernel_of(build)


@pytest.mark.parametrize(
    ("depth", "columns", "options"),
    [
        (1, 1, {}),
        (7, 3, {"transposed": True}),
        (64, 48, {}),
        (1031, 37, {"residual": True}),  # several blocks of the depth, of which the last is shorter
        (18, 43, {"dtype": torch.bfloat16, "residual": True}),
        (18, 43, {"dtype": torch.float16}),
    ],
)
def test_any_number_of_rows(depth, columns, options):
    kernel = dense(depth, columns, **options)
    for rows in COUNTS:
        buffers = random_buffers(kernel, {"m": rows})
        buffers[kernel.inputs[0].node] /= math.sqrt(depth)
        assert_right(kernel, {"m": rows}, buffers)


@pytest.mark.parametrize("rows", [1, 199])
def test_a_fixed_number_of_rows(rows):
    assert_right(dense(10, 21, rows=rows), {})


def test_millions_of_rows():
    assert_right(dense(1, 1), {"m": 4_000_003})


def test_nan_and_infinities_reach_only_their_own_rows_and_columns():
    kernel = dense(7, 3, transposed=True)
    buffers = random_buffers(kernel, {"m": 13})
    x, weight, _ = buffers.values()
    x[0, 12], x[3, 5], x[6, 0], weight[2, 6] = math.nan, math.inf, -math.inf, math.inf
    assert_right(kernel, {"m": 13}, buffers)


def test_it_builds_for_avx512():
    assert "zmm" in avx512_assembly(dense(18, 43, torch.bfloat16, residual=True))
