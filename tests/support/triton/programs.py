"""Holds small programs that report what Triton did for them."""

import functools
import pickle
from unittest import mock

import torch
import tricky
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from farm.runtime.triton.intercept import LaunchHandler, _intercept_autotuner, handled_by


def fresh(kernel):
    """Empties an autotuner's cache, as in a new process. Returns a list that grows with each benchmark."""
    benchmarks = []
    kernel.cache.clear()
    kernel.do_bench = lambda call, quantiles: benchmarks.append(call()) or [0.0] * 3
    return benchmarks


def bump(*sizes, device="cpu"):
    """Returns, for each size, whether the result is right and the block that ran; and the number of benchmarks."""
    benchmarks, runs = fresh(tricky.bump_tuner), []
    for n in sizes:
        torch.manual_seed(0)
        result = tricky.run_bump(device, n)
        torch.manual_seed(0)
        runs.append((result.allclose(tricky.expected_bump(device, n)), tricky.bump_tuner.best_config.kwargs["BLOCK"]))
    return runs, len(benchmarks)


def bump_under_a_patch(*sizes):
    """Counts the launches that reach a library's wrapper of `Autotuner.run`, installed before the farm's."""
    kind, calls = triton.runtime.Autotuner, []
    stock = kind.farm_run

    def patch(*args, **kwargs):
        return calls.append(1) or stock(*args, **kwargs)

    with mock.patch.object(kind, "run", functools.wraps(stock)(patch)), mock.patch.object(kind, "farm_run"):
        _intercept_autotuner(kind)
        bump(*sizes)
    return len(calls)


def bump_on_an_edited_cache(n):
    """Returns the blocks that ran: twice as tuned, with the cached config replaced, and with only one config left."""
    kernel, blocks = tricky.bump_tuner, [block for _, block in bump(n, n)[0]]
    kernel.cache.update(dict.fromkeys(kernel.cache, kernel.configs[1]))
    for configs in (kernel.configs, kernel.configs[:1]):
        with mock.patch.object(kernel, "configs", configs):
            tricky.run_bump("cpu", n)
        blocks.append(kernel.best_config.kwargs["BLOCK"])
    return blocks


def accumulate_twice(stock):
    """Returns the total after each of two launches into one buffer, and whether anything was benchmarked."""
    kernel, x, out = tricky.TOTALS["atomic"], torch.ones(100), torch.full((1,), 7.0)
    benchmarks, totals = fresh(kernel), []
    for _ in range(2):
        if stock:
            with handled_by(LaunchHandler()):
                kernel[tricky.blocks(100)](x, out, 100)
        else:
            kernel[tricky.blocks(100)](x, out, 100)
        totals.append(out.item())
    return totals, bool(benchmarks)


def hooked_total():
    out = torch.full((1,), 7.0)
    tricky.TOTALS["hooked"][tricky.blocks(100)](torch.ones(100), out, 100)
    return out.item()


def plain_options():
    """Returns the num_warps with which a plain jit kernel was launched."""
    seen, kind = [], type(tricky.plain_copy)
    stock = kind.farm_run
    kind.farm_run = staticmethod(lambda *args, **kwargs: seen.append(kwargs["num_warps"]) or stock(*args, **kwargs))
    try:
        tricky.run_plain("cpu")
    finally:
        kind.farm_run = staticmethod(stock)
    return seen


class OwnLoop(triton.runtime.Autotuner):
    """Tunes in its own loop, and never calls its parent's `run`."""

    def run(self, *args, **kwargs):
        self.nargs = dict(zip(self.arg_names, args, strict=False))
        self.best_config = min(self.configs, key=lambda config: self._bench(*args, config=config, **kwargs))
        return self.fn.run(*args, **kwargs, **self.best_config.all_kwargs())


own_loop = OwnLoop(tricky.square.fn, tricky.square.arg_names, tricky.modes(0, 1, 2), ["N"], None, None)


def run_own_loop(device):
    x = torch.randn(100, device=device)
    y = torch.empty_like(x)
    own_loop[tricky.blocks(100)](x, y, 100)
    return y


def own_loop_choice():
    benchmarks = fresh(own_loop)
    run_own_loop("cpu")
    return own_loop.best_config.kwargs["MODE"], len(benchmarks)


@triton.jit
def int_matmul(a, b, c):
    at = tl.arange(0, 32)
    square = at[:, None] * 32 + at[None, :]
    tl.store(c + square, tl.dot(tl.load(a + square), tl.trans(tl.load(b + square))))


def int_operands(device):
    a, b = (torch.randint(-9, 9, (32, 32), dtype=torch.int8, device=device) for _ in range(2))
    return a, b.t(), torch.empty(32, 32, dtype=torch.int32, device=device)


def run_int_matmul(device, config):
    operands = int_operands(device)
    int_matmul[(1,)](*operands)
    return operands[2]


def torchao_choice(file):
    """Looks a call up as torchao's autotuner does."""
    key = sum(((tensor.dtype, tensor.size(), tensor.stride()) for tensor in int_operands("cpu")), ())
    config, milliseconds = pickle.loads(file.read_bytes())[key]
    return config.kwargs, config.num_warps, milliseconds


def compiled_square():
    """Returns the distinct results under torch.compile, the MODE that ran, and the number of benchmarks."""

    def square(x):
        y = torch.empty_like(x)
        tricky.square[tricky.blocks(100)](x + 1, y, 100)
        return y - 1

    benchmarks = fresh(tricky.square)
    result = torch.compile(square, backend="eager")(torch.ones(100))
    return result.unique().tolist(), tricky.square.best_config.kwargs["MODE"], len(benchmarks)


def bump_both_ways():
    """Launches with both values of NEGATE, a constexpr outside the autotune key.

    Returns the number of benchmarks so far after each launch.
    """
    benchmarks, counts = fresh(tricky.bump_tuner), []
    for step in (1.0, -1.0):
        tricky.layered_bump[tricky.blocks(100)](torch.ones(100), 100, step=step)
        counts.append(len(benchmarks))
    return counts


grid_sizes = set()


def run_in_a_loop(device):
    """Launches one task twice, with grid functions that share a variable."""
    results = []
    for n in (16, 64):

        def grid(meta):
            grid_sizes.add((n, int(meta["N"].handle.data[0])))  # noqa: B023
            return (n // 16,)  # noqa: B023

        results.append(torch.empty(n, device=device))
        tricky.plain_copy[grid](torch.rand(n, device=device), results[-1], n, BLOCK=16)
    return results


def seen_grid_sizes():
    return grid_sizes


@triton.autotune(tricky.modes(0, 1), key=["N"])
@triton.jit
def described_copy(source, targets, N, MODE: tl.constexpr, BLOCK: tl.constexpr):
    tl.store(targets[0] + tl.arange(0, BLOCK), source.load([0]))


def run_described(device, source="float32", target="float32"):
    x, y = (torch.ones(64, device=device, dtype=getattr(torch, dtype)) for dtype in (source, target))
    described_copy[(1,)](TensorDescriptor.from_tensor(x, [64]), (y,), 64)
    return y


def described_three_ways():
    run_described("cpu"), run_described("cpu", source="float16"), run_described("cpu", target="float16")
