"""Computes attention with an online softmax, which never holds the whole matrix of scores."""

import torch
import triton
import triton.language as tl


@triton.autotune(
    configs=[
        triton.Config({"BLOCK_M": m, "BLOCK_N": n}, num_warps=warps, num_stages=3)
        for m, n, warps in [(64, 32, 4), (64, 64, 4), (128, 64, 8)]
    ],
    key=["LENGTH", "DIM", "CAUSAL"],
)
@triton.jit
def attention_kernel(
    q, k, v, out, scale, LENGTH, DIM: tl.constexpr, CAUSAL: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr
):
    head = tl.program_id(1).to(tl.int64) * LENGTH * DIM
    first_row = (tl.num_programs(0) - 1 - tl.program_id(0)) * BLOCK_M  # causal rows take longer, so the last go first
    rows, features = first_row + tl.arange(0, BLOCK_M), tl.arange(0, DIM)
    queries = tl.load(q + head + rows[:, None] * DIM + features[None, :], mask=rows[:, None] < LENGTH, other=0)

    highest = tl.full((BLOCK_M,), -float("inf"), tl.float32)
    mass = tl.zeros((BLOCK_M,), tl.float32)
    total = tl.zeros((BLOCK_M, DIM), tl.float32)
    end = tl.minimum(first_row + BLOCK_M, LENGTH) if CAUSAL else LENGTH
    for start in range(0, end, BLOCK_N):
        columns = start + tl.arange(0, BLOCK_N)
        block, present = head + columns[:, None] * DIM + features[None, :], columns[:, None] < LENGTH
        scores = tl.dot(queries, tl.trans(tl.load(k + block, mask=present, other=0))) * scale
        visible = columns[None, :] <= rows[:, None] if CAUSAL else columns[None, :] < LENGTH
        scores = tl.where(visible, scores, -float("inf"))
        new_highest = tl.maximum(highest, tl.max(scores, 1))
        weights, fade = tl.exp2(scores - new_highest[:, None]), tl.exp2(highest - new_highest)
        mass = mass * fade + tl.sum(weights, 1)
        values = tl.load(v + block, mask=present, other=0)
        total = tl.dot(weights.to(values.dtype), values, total * fade[:, None])
        highest = new_highest
    result = (total / mass[:, None]).to(out.dtype.element_ty)
    tl.store(out + head + rows[:, None] * DIM + features[None, :], result, mask=rows[:, None] < LENGTH)


def attention(q, k, v, causal):
    """Takes contiguous [heads, length, dim] tensors."""
    heads, length, dim = q.shape
    out, scale_in_base_2 = torch.empty_like(q), 1.4426950408889634 / dim**0.5

    def grid(meta):
        return triton.cdiv(length, meta["BLOCK_M"]), heads

    attention_kernel[grid](q, k, v, out, scale_in_base_2, length, dim, causal)
    return out


def run_attention(device, heads, length, dim, causal):
    return attention(*torch.randn(3, heads, length, dim, device=device).half(), causal)


def expected_attention(device, heads, length, dim, causal):
    q, k, v = torch.randn(3, 1, heads, length, dim, device=device).half().float()
    return torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=causal)[0]
