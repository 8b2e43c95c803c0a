"""Holds the parts of the GPU tests that run in the worker, where Triton is imported."""

from pathlib import Path

import torch
import triton
import triton.language as tl

from farm.tuners.protocol import Site
from farm.tuners.triton.tuner import TUNER


def build_then_launch(task, candidate, hardware, root, scratch):
    """Builds the candidate and then runs it. Returns whether each compilation came from the cache."""
    site, hits = Site(hardware, Path(root), Path(scratch)), []
    triton.knobs.compilation.listener = lambda cache_hit, **_: hits.append(cache_hit)
    try:
        artifact = TUNER.build(task, candidate, site)
        TUNER.bench(task, site).witness(candidate, artifact)
    finally:
        triton.knobs.compilation.listener = None
    return hits


@triton.autotune([triton.Config({"DEPTH": 32}, num_warps=warps) for warps in (4, 8)], key=["K"])
@triton.jit
def fp32_matmul(a, b, c, K, DEPTH: tl.constexpr):
    at, depth = tl.arange(0, 64), tl.arange(0, DEPTH)
    total = tl.zeros((64, 64), tl.float32)
    for start in range(0, K, DEPTH):
        left = tl.load(a + at[:, None] * K + start + depth[None, :])
        total += tl.dot(left, tl.load(b + (start + depth)[:, None] * 64 + at[None, :]))
    tl.store(c + at[:, None] * 64 + at[None, :], total)


def multiply(a, b):
    c = torch.empty(64, 64, device=a.device)
    fp32_matmul[(1,)](a, b, c, 2048)
    return c


def operands(device):
    return torch.randn(64, 2048, device=device), torch.randn(2048, 64, device=device)


def run_fp32_matmul(device):
    return multiply(*operands(device))


def expected_fp32_matmul(device):
    a, b = operands(device)
    return a.double() @ b.double()


def eager_and_compiled():
    """Returns the num_warps that ran eagerly and under torch.compile, and whether the results agree."""
    from torch._higher_order_ops.triton_kernel_wrap import kernel_side_table

    a, b = operands("cuda")
    eager, compiled = multiply(a, b), torch.compile(multiply, fullgraph=True)(a, b)
    traced = kernel_side_table.get_kernel(max(kernel_side_table.id_to_kernel))
    warps = {"eager": fp32_matmul.best_config.num_warps, "compiled": [config.num_warps for config in traced.configs]}
    return warps, torch.allclose(eager, compiled, atol=1e-3)
