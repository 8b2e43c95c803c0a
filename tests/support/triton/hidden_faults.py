"""Defines kernels whose tile is right with other values on one launch's contents, and wrong on a later launch's."""

import torch
import triton
import triton.language as tl

N = 64


@triton.jit
def sum_groups(x, bounds, y, n, BLOCK: tl.constexpr):
    """Sums groups that are padded to whole tiles, with a mask for the buffer's end alone."""
    total, group = tl.zeros([BLOCK], tl.float32), tl.program_id(0)
    for start in range(tl.load(bounds + group), tl.load(bounds + group + 1), BLOCK):
        at = start + tl.arange(0, BLOCK)
        total += tl.load(x + at, at < n, 0.0)
    tl.store(y + group, tl.sum(total))


def run_padded_groups(device, integers=(0, 32, 64)):
    y = torch.empty(2, device=device)
    sum_groups[(2,)](_floats(device), torch.tensor(integers, device=device), y, N, BLOCK=8)
    return y


@triton.jit
def sum_window(x, bounds, y, BLOCK: tl.constexpr):
    """Sums a window that starts on a tile's edge."""
    total, first, length = tl.zeros([BLOCK], tl.float32), tl.load(bounds), tl.load(bounds + 1)
    for tile in range(first // BLOCK, tl.cdiv(length, BLOCK)):
        at = tile * BLOCK + tl.arange(0, BLOCK)
        total += tl.load(x + at, at < length, 0.0)
    tl.store(y, tl.sum(total))


def run_window(device, integers=(0, 60)):
    y = torch.empty(1, device=device)
    sum_window[(1,)](_floats(device), torch.tensor(integers, device=device), y, BLOCK=8)
    return y


@triton.jit
def from_pages(x, table, y, MODE: tl.constexpr, PAGE: tl.constexpr, BLOCK: tl.constexpr):
    """Gathers pages. The modes "once" and "promised" need each tile to lie within one page."""
    start = tl.program_id(0) * BLOCK
    at = start + tl.arange(0, BLOCK)
    if MODE == "once":
        source = tl.load(table + start // PAGE) * PAGE + start % PAGE + tl.arange(0, BLOCK)
    else:
        source = tl.load(table + at // PAGE) * PAGE + at % PAGE
    if MODE == "promised":
        source = tl.max_contiguous(source, BLOCK)
    tl.store(y + at, tl.load(x + source))


def run_pages(device, mode):
    y = torch.empty(N, device=device)
    from_pages[(N // 8,)](_floats(device), torch.arange(N // 8, device=device), y, mode, PAGE=8, BLOCK=8)
    return y


@triton.jit
def centre_tiles(x, lengths, y, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = at < tl.load(lengths)
    values = tl.load(x + at, inside, 0.0)
    tl.store(y + at, 2 * values - tl.sum(values), inside)


def run_warm_up(device, integers=(3,)):
    y = torch.zeros(N, device=device)
    centre_tiles[(N // 8,)](_floats(device), torch.tensor(integers, device=device), y, BLOCK=8)
    return y


@triton.jit
def pad_with_zeros(x, lengths, y, n, BLOCK: tl.constexpr):
    """Fills up a sequence's last tile, for a second kernel that takes whole tiles."""
    start, length = tl.program_id(0) * BLOCK, tl.load(lengths)
    if start < length:
        at = start + tl.arange(0, BLOCK)
        tl.store(y + at, tl.load(x + at, at < length, 0.0), at < n)


def run_padding(device, integers=(64,)):
    y = torch.ones(N, device=device)
    pad_with_zeros[(N // 8,)](_floats(device), torch.tensor(integers, device=device), y, N, BLOCK=8)
    return y


@triton.jit
def double_packed(x, starts, y, BLOCK: tl.constexpr):
    """Takes the tiles of packed sequences from one axis, which has a spare program for each sequence."""
    sequence = 0
    for other in range(1, 4):
        sequence += (tl.load(starts + other) // BLOCK + other <= tl.program_id(0)).to(tl.int32)
    first, last = tl.load(starts + sequence), tl.load(starts + sequence + 1)
    at = first + (tl.program_id(0) - first // BLOCK - sequence) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + at, 2 * tl.load(x + at, at < last), at < last)


def run_packed(device, integers=(0, 64, 64, 64, 64)):
    y = torch.zeros(N, device=device)
    double_packed[(N // 8 + 4,)](_floats(device), torch.tensor(integers, device=device), y, BLOCK=8)
    return y


@triton.jit
def double_rows(x, lengths, y, width, MODE: tl.constexpr, BLOCK: tl.constexpr):
    """Doubles the start of two rows. The host's grid suits rows of any length up to `width`."""
    length, program = tl.load(lengths), tl.program_id(0)
    if MODE == "interleaved":
        _double_tile(x, y, program % 2 * width, program // 2, length, BLOCK)
    elif MODE == "counted":
        tiles = tl.cdiv(width, BLOCK)
        _double_tile(x, y, program // tiles * width, program % tiles, length, BLOCK)
    else:
        while program * BLOCK < length:
            _double_tile(x, y, 0, program, length, BLOCK)
            program += 6


@triton.jit
def _double_tile(x, y, first, tile, length, BLOCK: tl.constexpr):
    at = tile * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + first + at, 2 * tl.load(x + first + at, at < length), at < length)


def run_rows(device, mode):
    y = torch.zeros(N, device=device)
    double_rows[(6,)](_floats(device), torch.tensor([20], device=device), y, 24, mode, BLOCK=8)
    return y


@triton.jit
def add_at(x, index, y, n, BLOCK: tl.constexpr):
    """Adds terms to places that differ within a tile."""
    for start in range(0, n, BLOCK):
        at = start + tl.arange(0, BLOCK)
        target = y + tl.load(index + at, at < n, 0)
        tl.store(target, tl.load(target, at < n) + tl.load(x + at, at < n), at < n)


def run_scatter(device, integers=tuple(range(16))):
    y = torch.zeros(16, device=device)
    add_at[(1,)](_floats(device), torch.tensor(integers, device=device), y, 16, BLOCK=8)
    return y


@triton.jit
def sort_tiles(x, y, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + at, tl.sort(tl.load(x + at)))


def run_sort(device, integers=tuple(range(16))):
    y = torch.empty(16, dtype=torch.int32, device=device)
    sort_tiles[(2,)](torch.tensor(integers, dtype=torch.int32, device=device), y, BLOCK=8)
    return y


@triton.jit
def drop_small(x, y, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(x + at)
    if tl.max(tl.abs(values)) > 1e-3:
        tl.store(y + at, values)


def run_drop_small(device):
    y = torch.zeros(N, device=device)
    drop_small[(N // 8,)](_floats(device), y, BLOCK=8)
    return y


@triton.jit
def from_padded(x, y, n, BLOCK: tl.constexpr):
    """Loads with no mask from a buffer that is padded to whole tiles."""
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + at, tl.load(x + at), at < n)


def run_from_padded(device, n):
    y, tiles = torch.empty(n, device=device), triton.cdiv(n, 8)
    from_padded[(tiles,)](_floats(device)[: 8 * tiles].clone(), y, n, BLOCK=8)
    return y


@triton.jit
def sum_blocks(x, lengths, y, n, IS_RAGGED: tl.constexpr, BLOCK: tl.constexpr):
    length, total = tl.load(lengths), tl.zeros([BLOCK], tl.float32)
    block = tl.make_block_ptr(x, (length if IS_RAGGED else n,), (1,), (0,), (BLOCK,), (0,))
    for _ in range(0, length, BLOCK):
        total += tl.load(block, boundary_check=(0,), padding_option="zero")
        block = tl.advance(block, (BLOCK,))
    tl.store(y, tl.sum(total))


def run_blocks(device, is_ragged):
    y = torch.empty(1, device=device)
    sum_blocks[(1,)](_floats(device), torch.tensor([32], device=device), y, N, is_ragged, BLOCK=8)
    return y


@triton.jit
def causal_sums(x, lengths, y, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr):
    """Sums a window that ends at each position. All its masks are sound."""
    rows, length = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M), tl.load(lengths)
    if tl.program_id(0) * BLOCK_M >= length:
        return
    total, first = tl.zeros([BLOCK_M], tl.float32), max(tl.program_id(0) * BLOCK_M - 12, 0) // BLOCK_N * BLOCK_N
    for start in range(first, min((tl.program_id(0) + 1) * BLOCK_M, length), BLOCK_N):
        at = start + tl.arange(0, BLOCK_N)
        inside = (at[None] <= rows[:, None]) & (at[None] >= rows[:, None] - 12)
        total += tl.sum(tl.where(inside, tl.load(x + at, at < length, 0.0)[None], 0.0), 1)
    tl.store(y + rows, total, rows < length)


def run_causal(device, integers=(64,)):
    y = torch.zeros(N, device=device)
    causal_sums[(N // 16,)](_floats(device), torch.tensor(integers, device=device), y, BLOCK_M=16, BLOCK_N=16)
    return y


@triton.jit
def sum_counting_down(x, lengths, y, BLOCK: tl.constexpr):
    """Sums a length that is padded to whole tiles."""
    total = tl.zeros([BLOCK], tl.float32)
    for left in range(tl.load(lengths), 0, -BLOCK):
        total += tl.load(x + left - BLOCK + tl.arange(0, BLOCK))
    tl.store(y, tl.sum(total))


def _autotuned(kernel):
    configs = [triton.Config({"BLOCK": block}) for block in (4, 8)]
    return triton.autotune(configs, key=[], do_bench=lambda call, quantiles: [1.0] * 3)(kernel)


listed_groups, listed_pages, listed_rows = map(_autotuned, (sum_groups, from_pages, double_rows))
listed_countdown = _autotuned(sum_counting_down)
listed_causal = triton.autotune([triton.Config({"BLOCK_M": n, "BLOCK_N": n}) for n in (8, 16)], key=[])(causal_sums)


def run_listed_groups(device, integers=(0, 32, 64)):
    y = torch.empty(2, device=device)
    listed_groups[(2,)](_floats(device), torch.tensor(integers, device=device), y, N)
    return y


def run_listed_groups_twice(device):
    return run_listed_groups(device), run_listed_groups(device, (0, 8, 64))


def run_listed_countdown(device):
    y = torch.empty(1, device=device)
    listed_countdown[(1,)](_floats(device), torch.tensor([N], device=device), y)
    return y


def run_listed_pages(device, mode):
    y, table = torch.empty(N, device=device), torch.arange(N // 8, device=device)
    listed_pages[lambda meta: (N // meta["BLOCK"],)](_floats(device), table, y, mode, PAGE=8)
    return y


def run_listed_rows(device, follows):
    """Launches as many programs as a config needs or, unless the grid `follows`, as the smallest listed one does."""
    y, grid = torch.zeros(N, device=device), lambda meta: (64 // (meta["BLOCK"] if follows else 4),)
    listed_rows[grid](_floats(device), torch.tensor([12], device=device), y, 32, "interleaved")
    return y


def run_listed_causal(device, integers=(64,)):
    y = torch.zeros(N, device=device)
    listed_causal[lambda meta: (N // meta["BLOCK_M"],)](_floats(device), torch.tensor(integers, device=device), y)
    return y


def _floats(device):
    return torch.randn(N, generator=torch.Generator().manual_seed(0)).to(device)
