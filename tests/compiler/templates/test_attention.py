"""Tests the template of attention: each kernel is built once, and compared with PyTorch at many lengths."""

import math

import pytest
import torch

from farm.compiler.executor.kernels import compile_kernel
from farm.compiler.graph.builder import GraphBuilder
from tests.support.emulated_instructions import amx_class
from tests.support.fused_kernels import (
    assert_close,
    assert_right,
    avx512_assembly,
    kernel_of,
    operand,
    random_buffers,
    run,
    symbols,
)

BATCH, QUERIES, KEYS = symbols("bqk")
LENGTHS = [(1, 1), (1, 7), (2, 2), (7, 3), (16, 16), (17, 65), (33, 96), (5, 97), (131, 129), (200, 11), (3, 301)]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def attention(width, dtype=torch.float32, queries=QUERIES, key_heads=4, mask=None, causal=False):
    """Returns a kernel with four query heads. `mask` is the mask's shape."""
    query = operand(BATCH, queries, 4, width, dtype=dtype).permute((0, 2, 1, 3))
    key = operand(BATCH, key_heads, KEYS, width, dtype=dtype)
    value = operand(BATCH, KEYS, key_heads, width + 1, dtype=dtype).narrow(3, 1, width).permute((0, 2, 1, 3))
    mask = mask and operand(*mask, dtype=dtype).expand((BATCH, 4, queries, KEYS))
    build = GraphBuilder()
    build.in_tvm("attention", "attention", [query, key, value, mask, 0.3, causal], (BATCH, queries, 4, width), dtype)
    return kernel_of(build)


KERNELS = {
    "plain": attention(16),
    "causal with grouped heads": attention(7, key_heads=2, causal=True),
    "masked": attention(10, key_heads=1, mask=(BATCH, 1, QUERIES, KEYS)),
    "padded in bfloat16": attention(8, torch.bfloat16, mask=(BATCH, 1, 1, KEYS)),
    "masked and causal in float16": attention(8, torch.float16, mask=(QUERIES, KEYS), causal=True),
    "one query": attention(80, queries=1, key_heads=2, mask=(BATCH, 4, 1, KEYS)),
    "one query in bfloat16": attention(16, torch.bfloat16, queries=1),
    "one query of an odd width": attention(5, queries=1),
}


@pytest.mark.parametrize("name", KERNELS)
def test_any_numbers_of_queries_and_keys(name):
    kernel = KERNELS[name]
    for number, (queries, keys) in enumerate(LENGTHS):
        sizes = {"b": 1 + number % 3, "q": queries, "k": keys}
        buffers = random_buffers(kernel, sizes)
        if mask := kernel.output.args[3]:
            buffers[mask.node].masked_fill_(buffers[mask.node] < -0.5, -math.inf)
        assert_right(kernel, sizes, buffers)


@pytest.mark.parametrize("name", ["masked", "one query"])
@pytest.mark.parametrize("hidden", [-math.inf, torch.finfo(torch.float32).min])
@pytest.mark.parametrize("keys", [slice(None), slice(200), slice(60, 200), slice(3, None)])
def test_a_mask_that_hides_whole_blocks_of_keys_or_all_of_them(name, hidden, keys):
    kernel, sizes = KERNELS[name], {"b": 2, "q": 19, "k": 230}
    buffers = random_buffers(kernel, sizes)
    buffers[kernel.output.args[3].node][0, :, ::2, keys] = hidden
    assert_right(kernel, sizes, buffers)


@pytest.mark.parametrize("name", ["masked", "one query", "padded in bfloat16"])
@pytest.mark.parametrize("special", [math.nan, math.inf, -math.inf, 1e4])
@pytest.mark.parametrize("argument", range(4))
def test_special_values_spread_as_the_formula_says(name, special, argument):
    kernel, sizes = KERNELS[name], {"b": 2, "q": 19, "k": 130}
    buffers, views = random_buffers(kernel, sizes), kernel.output.args[:4]
    query, key, value, mask = tensors = [x.on(buffers[x.node], sizes) for x in views]
    tensors[argument][0, 0, -1, 2] = special
    key, value = (x.float().repeat_interleave(4 // x.shape[1], 1) for x in (key, value))
    weights = torch.ops.aten._safe_softmax(query.float() @ key.mT * 0.3 + mask, -1)
    assert_close(run(kernel, sizes, buffers), (weights @ value).transpose(1, 2).to(query.dtype), sizes)


@pytest.mark.parametrize("causal", [False, True])
def test_bfloat16_on_amx(causal):
    kernel = attention(40, torch.bfloat16, key_heads=2, mask=(BATCH, 1, 1, KEYS), causal=causal)
    built = compile_kernel(kernel, None, amx_class(), None)
    for queries, keys in [(1, 1), (33, 31), (50, 141)]:
        assert_right(kernel, {"b": 1, "q": queries, "k": keys}, built=built)
    assert "tdpbf16ps" in avx512_assembly(kernel, ("amx",))


@pytest.mark.parametrize("name", ["masked and causal in float16", "one query in bfloat16"])
def test_it_builds_for_avx512(name):
    assert "zmm" in avx512_assembly(KERNELS[name])
