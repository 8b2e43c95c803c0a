"""Defines kernels whose listed configs are right wherever their hosts allow, and programs that launch them."""

import itertools
from unittest import mock

import programs
import torch
import triton
import triton.language as tl
from triton.runtime.errors import OutOfResources

import farm
from farm.runtime.triton import task_launcher
from farm.runtime.triton.intercept import LaunchHandler, handled_by

calls = itertools.count()


def sized(*blocks):
    return [triton.Config({"BLOCK": block}) for block in blocks]


@triton.autotune(sized(2, 4), key=[])
@triton.jit
def double(x, y, stride, seed, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + at, 2 * tl.load(x + at * (stride if BLOCK < 8 else 1)))


def doubled(x, y, rows, seed=0):
    """Needs `rows` to be a multiple of 4. A block of 8 is also wrong where x is not contiguous."""
    double[lambda meta: (rows // meta["BLOCK"],)](x, y, x.stride(0), seed)
    return y


def run_doubled(device, counts=False):
    return doubled(torch.randn(32, device=device), torch.zeros(32, device=device), 32, next(calls) * counts)


def doubling(*launches):
    """Returns whether the result is right and the block that ran, for each (length, rows, stride, contents)."""
    programs.fresh(double)
    runs = []
    for length, rows, stride, contents in launches:
        x = (torch.zeros if contents == "zeros" else torch.randn)(length, stride)[:, 0]
        y = doubled(x, 2 * x if contents == "answer" else torch.zeros(length), rows)
        runs.append((torch.equal(y[:rows], 2 * x[:rows]), double.best_config.kwargs["BLOCK"]))
    return runs


def checks_made(seeds):
    """Launches the tuned sizes with each seed. Returns the blocks that ran, and how many launches the kernel saw."""
    blocks, state = [], torch.get_rng_state()
    with mock.patch.object(double.fn, "run", wraps=double.fn.run) as run:
        for seed in seeds:
            doubled(torch.ones(32), torch.zeros(32), 32, seed)
            blocks.append(double.best_config.kwargs["BLOCK"])
    assert torch.equal(state, torch.get_rng_state())
    return blocks, run.call_count


def checks_made_with_a_limit(seeds, limit):
    with mock.patch.object(task_launcher, "_MAX_CHECKS", limit):
        return checks_made(seeds)


@triton.autotune([triton.Config({"BLOCK": 128}, num_warps=warps) for warps in (2, 4)], key=["N"])
@triton.jit
def row_sum(x, y, N, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    tl.store(y, tl.sum(tl.load(x + at, at < N, 0)))


def run_row_sum(device, n, filled=None, dtype="float32"):
    x = (torch.arange(n, device=device) < (filled or n)).to(getattr(torch, dtype))
    y = x.new_zeros(1)
    row_sum[(1,)](x, y, n)
    return y


def row_sums(*launches):
    """Returns the sum and the block that ran, for each launch's arguments of `run_row_sum`."""
    programs.fresh(row_sum)
    return [(run_row_sum("cpu", *launch).item(), row_sum.best_config.kwargs["BLOCK"]) for launch in launches]


@triton.autotune(sized(8, 16), key=[])
@triton.jit
def copy(x, y, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + at, tl.load(x + at))


def run_copy(device, n):
    x, y = torch.randn(n, device=device), torch.empty(n, device=device)
    copy[lambda meta: (triton.cdiv(n, meta["BLOCK"]),)](x, y)
    return y


def copied_block(n):
    run_copy("cpu", n)
    return copy.best_config.kwargs["BLOCK"]


def one_config_for_one_element(configs, named_args, **_):
    return configs[:1] if named_args["N"] == 1 else configs


@triton.autotune(
    sized(16, 32, 64),
    key=[],
    reset_to_zero=["total"],
    prune_configs_by={"early_config_prune": one_config_for_one_element},
)
@triton.jit
def count(x, total, N, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.atomic_add(total, tl.sum(tl.load(x + at, at < N, 0)))


def run_count(device, n, total=None):
    total = torch.zeros(1, device=device) if total is None else total
    count[lambda meta: (triton.cdiv(n, meta["BLOCK"]),)](torch.ones(n, device=device), total, n)
    return total


def counts_on_a_small_device(sizes, too_large):
    """Accumulates over `sizes`, on a device where the blocks in `too_large` do not fit a size that 16 divides.

    Returns the total and the block after each launch.
    """
    programs.fresh(count)
    count.do_bench = lambda call, quantiles: [call(), 1.0, 1.0, 1.0][1:]
    stock, total = count.fn.run, torch.full((1,), 7.0)

    def run(*args, **kwargs):
        if kwargs["BLOCK"] in too_large and args[2] % 16 == 0:
            raise OutOfResources(256 << 10, 227 << 10, "shared memory")
        return stock(*args, **kwargs)

    with mock.patch.object(count.fn, "run", run):
        return [(run_count("cpu", n, total).item(), count.best_config.kwargs["BLOCK"]) for n in sizes]


def counts_across_pulls(second):
    """Accumulates once under the present folder and once under `second`. Returns the totals and the blocks."""
    programs.fresh(count)
    total, runs = torch.zeros(1), []
    for _ in range(2):
        runs.append((run_count("cpu", 40, total).item(), count.best_config.kwargs["BLOCK"]))
        farm.apply(second)
    return runs


def lone_survivor():
    """Returns the total that a launch with one unpruned config leaves, under stock Triton and then when served."""
    programs.fresh(count)
    with handled_by(LaunchHandler()):
        stock = run_count("cpu", 1, torch.full((1,), 7.0)).item()
    programs.fresh(count)
    return stock, run_count("cpu", 1, torch.full((1,), 7.0)).item()


def count_when_triton_has_changed():
    """Launches as if Triton had dropped an attribute that only farm reads."""
    programs.fresh(count)
    moved = mock.patch.object(task_launcher, "Signer", side_effect=AttributeError("moved"))
    with moved, mock.patch("warnings.warn") as warn:
        return run_count("cpu", 40).item(), [call.args[0] for call in warn.call_args_list]
