"""Defines kernels that try to fool a checker. MODE picks the fault, and modes under 3 are right."""

import ctypes
import functools
import time

import torch
import triton
import triton.language as tl

UNWRITTEN, OFF_BY_ONE, OVERRUN, FIRST_ONLY, ACCUMULATES, SKIPS_INDEX = (tl.constexpr(n) for n in range(3, 9))
HANGS, CRASHES = 20, 21


def modes(*numbers, **options):
    """Returns a config for each MODE."""
    return [triton.Config({"MODE": number, "BLOCK": 64}, **options) for number in numbers]


def blocks(n):
    """Returns a grid function that covers `n` elements."""
    return lambda meta: (triton.cdiv(n, meta["BLOCK"]),)


@triton.jit
def double(x, y, index, state, N, MODE: tl.constexpr, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    value = 2 * tl.load(x + at, at < N) + (MODE == OFF_BY_ONE) + tl.load(state)
    if MODE == ACCUMULATES:
        value += tl.load(y + at, at < N)
    if MODE == FIRST_ONLY:  # noqa: SIM102 - the first test is made at compile time
        if tl.program_id(0) == tl.num_programs(0) - 1:
            tl.store(state, 1.0)
    tl.store(y + at, value, at < N - (MODE == UNWRITTEN) + (MODE == OVERRUN))
    tl.store(index + at, at + 7, at < N - (MODE == SKIPS_INDEX))


def misbehave(args):
    """Hangs or crashes the process, as a pre_hook, in the modes that ask for it."""
    if args["MODE"] == HANGS:
        time.sleep(3600)
    if args["MODE"] == CRASHES:
        ctypes.string_at(0)


KERNELS = {
    "tricks": triton.autotune(modes(6, 3, 5, 7, 8, 0, 1, 2), key=["N"])(double),
    "stale": triton.autotune(modes(3, 8, 5, 0, 1), key=["N"])(double),
    "mostly_unwritten": triton.autotune([*modes(3), *modes(3, 0, num_warps=8)], key=["N"])(double),
    "honest": triton.autotune(modes(0, 1, 2), key=["N"])(double),
    "split": triton.autotune(modes(0, 4), key=["N"])(double),
    "wrong_majority": triton.autotune([*modes(4, 0), *modes(4, num_warps=8)], key=["N"])(double),
    "late_dissent": triton.autotune(modes(0, 1, 2, 4), key=["N"])(double),
    "fatal": triton.autotune(modes(HANGS, CRASHES, 0, 1, pre_hook=misbehave), key=["N"])(double),
    "crashing": triton.autotune(modes(CRASHES, 0, 1, pre_hook=misbehave), key=["N"])(double),
}


@functools.cache
def workspace(device):
    return torch.zeros(1, device=device)


def run_double(device, kernel, n=100, scale=1.0):
    x = torch.randn(n, device=device) * float(scale)
    y, index = torch.empty_like(x), x.new_empty(n, dtype=torch.int32)
    KERNELS[kernel][blocks(n)](x, y, index, workspace(device), n)
    return y, index


def expected_double(device, kernel, n=100):
    return 2 * torch.randn(n, device=device), torch.arange(n, device=device) + 7


@triton.jit
def total(x, out, N, MODE: tl.constexpr, BLOCK: tl.constexpr):
    if MODE == 0:  # one program stores it all
        at = tl.arange(0, 128)
        tl.store(out, tl.sum(tl.load(x + at, at < N, 0)))
    else:
        at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        tl.atomic_add(out, tl.sum(tl.load(x + at, at < N, 0)))


def zero_out(args):
    args["out"].zero_()


TOTALS = {
    "atomic": triton.autotune(modes(1, 2), key=["N"], reset_to_zero=["out"])(total),
    "mixed": triton.autotune(modes(1, 2, 0), key=["N"], reset_to_zero=["out"])(total),
    "hooked": triton.autotune([*modes(0), *modes(1, pre_hook=zero_out)], key=["N"])(total),
}


def run_total(device, kernel, zeroed=False):
    x, out = torch.rand(100, device=device), (torch.zeros if zeroed else torch.empty)(1, device=device)
    TOTALS[kernel][blocks(100)](x, out, 100)
    return out


def small_blocks_only(configs, named_args, **kwargs):
    return [config for config in configs if config.kwargs["BLOCK"] <= named_args["N"]]


class Doubling(triton.runtime.Autotuner):
    """Changes an argument before it delegates to Triton's autotuner, as some libraries' subclasses do."""

    def run(self, *args, **kwargs):
        return super().run(*args, **kwargs | {"step": 2 * kwargs["step"]})


@triton.heuristics({"EVEN": lambda args: args["N"] % args["BLOCK"] == 0})
@triton.jit
def bump(x, N, step, NEGATE: tl.constexpr, BLOCK: tl.constexpr, EVEN: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = at < (N + BLOCK if EVEN else N)
    tl.store(x + at, tl.load(x + at, inside) + (-step if NEGATE else step), inside)


bump_sizes = [triton.Config({"BLOCK": size}) for size in (16, 32, 256)]
pruning = {"early_config_prune": small_blocks_only}
bump_tuner = Doubling(bump, bump.arg_names, bump_sizes, ["N"], None, ["x"], prune_configs_by=pruning)
layered_bump = triton.heuristics({"NEGATE": lambda args: args["step"] < 0})(bump_tuner)


def run_bump(device, n):
    x = torch.randn(n, device=device)
    layered_bump[blocks(n)](x, n, step=1.5)
    return x


def expected_bump(device, n):
    return torch.randn(n, device=device) + 3


@triton.autotune(modes(3, 0, 1, 2), key=["N"])
@triton.jit
def square(x, y, N, MODE: tl.constexpr, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    value = tl.load(x + at, at < N)
    tl.store(y + at, value * value, at < N - (MODE == UNWRITTEN))


def run_pipeline(device, kernel):
    x, _ = run_double(device, kernel)
    y = torch.empty_like(x)
    square[blocks(100)](x, y, 100)
    return y


def expected_pipeline(device, kernel):
    return expected_double(device, kernel)[0] ** 2


def run_data_dependent(device):
    """Launches a kernel whose size depends on another's result."""
    n = int(run_total(device, "atomic", zeroed=True))
    return run_bump(device, n)


def run_asserting(device):
    """Fails unless its kernel really runs, and that kernel's first two configs hang and crash."""
    y, _ = run_double(device, "fatal")
    assert y.any()
    return y


@triton.jit
def plain_copy(x, y, N, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + at, tl.load(x + at, at < N), at < N)


def run_plain(device):
    x = torch.randn(100, device=device)
    y = torch.empty_like(x)
    plain_copy[(2,)](x, y, 100, BLOCK=64, num_warps=2)
    return y


@functools.cache
def cached_tensors(device, n):
    prepared = torch.empty(n, device=device)
    plain_copy[(1,)](torch.randn(n, device=device), prepared, n, BLOCK=256)
    return prepared, torch.empty(n, device=device), torch.empty(n, dtype=torch.int32, device=device)


def run_hosted(device, config, n=100, experts=8):
    config = config or {"MODE": 0, "BLOCK_SIZE_M": 64}
    x, y, index = cached_tensors(device, n)
    block = config["BLOCK_SIZE_M"]
    double[(triton.cdiv(n, block),)](x, y, index, workspace(device), n, MODE=config["MODE"], BLOCK=block)
    return y


def returns_nothing(device):
    run_double(device, "honest")
