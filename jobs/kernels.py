"""Multiplies matrices with an ordinary autotuned kernel. The farm needs only a function that launches it."""

import torch
import triton
import triton.language as tl

TILES = [  # BLOCK_M, BLOCK_N, BLOCK_K, num_warps, num_stages
    (128, 256, 64, 8, 3),
    (128, 128, 64, 4, 4),
    (128, 64, 64, 4, 4),
    (64, 128, 64, 4, 4),
    (64, 64, 64, 4, 5),
    (32, 64, 128, 4, 4),
]


@triton.autotune(
    configs=[
        triton.Config({"BLOCK_M": m, "BLOCK_N": n, "BLOCK_K": k, "GROUP_M": 8}, num_warps=warps, num_stages=stages)
        for m, n, k, warps, stages in TILES
    ],
    key=["M", "N", "K"],
)
@triton.heuristics({"EVEN_K": lambda args: args["K"] % args["BLOCK_K"] == 0})
@triton.jit
def matmul_kernel(
    a,
    b,
    c,
    M,
    N,
    K,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    GROUP_M: tl.constexpr,
    EVEN_K: tl.constexpr,
):
    # Programs walk GROUP_M rows of tiles together, so that they share columns of b in the L2 cache.
    tiles_in_group = GROUP_M * tl.cdiv(N, BLOCK_N)
    first_row = tl.program_id(0) // tiles_in_group * GROUP_M
    height = tl.minimum(tl.cdiv(M, BLOCK_M) - first_row, GROUP_M)
    place = tl.program_id(0) % tiles_in_group
    rows = (first_row + place % height) * BLOCK_M + tl.arange(0, BLOCK_M)
    columns = place // height * BLOCK_N + tl.arange(0, BLOCK_N)
    depth = tl.arange(0, BLOCK_K)

    a += (rows % M)[:, None] * K + depth[None, :]
    b += depth[:, None] * N + (columns % N)[None, :]
    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for start in range(0, K, BLOCK_K):
        if EVEN_K:
            left, right = tl.load(a), tl.load(b)
        else:
            left = tl.load(a, mask=depth[None, :] < K - start, other=0)
            right = tl.load(b, mask=depth[:, None] < K - start, other=0)
        total = tl.dot(left, right, total)
        a += BLOCK_K
        b += BLOCK_K * N
    inside = (rows[:, None] < M) & (columns[None, :] < N)
    tl.store(c + rows[:, None] * N + columns[None, :], total.to(c.dtype.element_ty), mask=inside)


def matmul(a, b):
    (m, k), n = a.shape, b.shape[1]
    c = a.new_empty(m, n)

    def grid(meta):
        return (triton.cdiv(m, meta["BLOCK_M"]) * triton.cdiv(n, meta["BLOCK_N"]),)

    matmul_kernel[grid](a.contiguous(), b.contiguous(), c, m, n, k)
    return c


def operands(device, m, n, k):
    return torch.randn(m, k, device=device).half(), torch.randn(k, n, device=device).half()


def run_matmul(device, m, n, k):
    return matmul(*operands(device, m, n, k))


def expected_matmul(device, m, n, k):
    a, b = operands(device, m, n, k)
    return a.float() @ b.float()
