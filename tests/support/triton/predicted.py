"""Holds programs that run on a heuristic's configs."""

import programs
import torch
import tricky
import triton
import triton.language as tl

import farm


def fastest_of(folder, top_k, n):
    """Runs under a clock by which the second config to be timed is fastest.

    Returns whether the result is right, the block that ran, and how many of the clock's three times are left.
    """
    farm.apply(folder, top_k=top_k)
    programs.fresh(tricky.bump_tuner)
    times = [2.0, 1.0, 3.0]
    tricky.bump_tuner.do_bench = lambda call, quantiles: [call(), times.pop(0)][1:] * 3
    torch.manual_seed(0)
    result = tricky.run_bump("cpu", n)
    torch.manual_seed(0)
    return result.allclose(tricky.expected_bump("cpu", n)), tricky.bump_tuner.best_config.kwargs["BLOCK"], len(times)


@triton.autotune([triton.Config({"BLOCK": 16}), triton.Config({"BLOCK": 32})], key=["N"])
@triton.jit
def gram_kernel(x, y, N, BLOCK: tl.constexpr):
    rows, depth = tl.arange(0, 64), tl.arange(0, BLOCK)
    total = tl.zeros((64, 64), tl.float32)
    for start in range(0, N, BLOCK):
        left = tl.load(x + rows[:, None] * N + start + depth[None, :])
        total = tl.dot(left, tl.load(x + rows[None, :] * N + start + depth[:, None]), total)
    tl.store(y + rows[:, None] * 64 + rows[None, :], total)


def run_gram(device, n):
    x, y = torch.ones(64, n, device=device).half(), torch.empty(64, 64, device=device)
    gram_kernel[(1,)](x, y, n)
    return y


def gram_stages(folder, n):
    """Returns whether the result is right, and the num_stages that ran."""
    farm.apply(folder, top_k=2)
    return bool((run_gram("cuda", n) == n).all()), gram_kernel.best_config.num_stages
