"""Defines a Triton matmul with 432 configs. As a script, it lets @triton.autotune choose, and prints the choice."""

import itertools
import json
import os

import torch
import triton
import triton.language as tl

CONFIGS = [
    triton.Config({"BLOCK_M": m, "BLOCK_N": n, "BLOCK_K": k, "GROUP_M": group}, num_warps=warps, num_stages=stages)
    for m, n, k, group, warps, stages in itertools.product(
        (32, 64, 128), (32, 64, 128, 256), (32, 64, 128), (1, 8), (4, 8), (2, 3, 4)
    )
][:: int(os.environ.get("CONFIG_STRIDE", 1))]


@triton.autotune(configs=CONFIGS, key=["size"])
@triton.jit
def matmul_kernel(
    a, b, c, size, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, GROUP_M: tl.constexpr
):
    across = size // BLOCK_N
    row, column = tl.program_id(0) // across, tl.program_id(0) % across
    row, column = tl.swizzle2d(row, column, size // BLOCK_M, across, GROUP_M)
    rows, columns = row * BLOCK_M + tl.arange(0, BLOCK_M), column * BLOCK_N + tl.arange(0, BLOCK_N)
    depth = tl.arange(0, BLOCK_K)
    a += rows[:, None] * size + depth[None, :]
    b += depth[:, None] * size + columns[None, :]
    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for _ in range(0, size, BLOCK_K):
        total = tl.dot(tl.load(a), tl.load(b), total)
        a += BLOCK_K
        b += BLOCK_K * size
    tl.store(c + rows[:, None] * size + columns[None, :], total.to(tl.float16))


def operands(device, size):
    """Returns two square fp16 matrices. The kernel masks nothing, so `size` must be a multiple of 256."""
    return [torch.randn(size, size, device=device).half() for _ in range(2)]


def matmul(a, b, config=None):
    """Multiplies with the given config, or through the autotuner if there is none."""
    size, c = len(a), torch.empty_like(a)
    kernel = matmul_kernel if config is None else matmul_kernel.fn
    kernel[lambda meta: (size // meta["BLOCK_M"] * (size // meta["BLOCK_N"]),)](a, b, c, size, **(config or {}))
    return c


def run(device, size):
    return matmul(*operands(device, size))


def expected(device, size):
    a, b = operands(device, size)
    return a.float() @ b.float()


if __name__ == "__main__":
    run("cuda", int(os.environ["SIZE"]))
    torch.cuda.synchronize()
    print(json.dumps(matmul_kernel.best_config.all_kwargs()))
