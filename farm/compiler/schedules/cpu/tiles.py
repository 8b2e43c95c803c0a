"""Ranks the ways to cut a matmul into register tiles and parallel tasks, by a simple model of the core.

`matmul.py` shows the loops that a tiling stands for.
"""

from dataclasses import dataclass, replace

from farm.compiler.schedules.arithmetic import ceil_div
from farm.compiler.schedules.cpu.machine import CpuSpec

FMA_LATENCY = 4
FMAS_PER_CYCLE = LOADS_PER_CYCLE = 2
L2_SHARE_BYTES = 256 * 1024
L3_SHARE_BYTES = 2 * 1024 * 1024
# With few rows and a weight in DRAM, depth blocks this short let the hardware prefetch while the later tiles compute.
STREAMING_DEPTH = 16
PLACE_CYCLES = 6  # to find a pixel's place, which a tile that may span two rows of the image does for each


@dataclass(frozen=True)
class MatmulShape:
    """Holds the sizes of a matmul that decide its tiling."""

    batch: int
    rows: int
    columns: int
    depth: int
    left_bytes: int  # of one batch entry; a convolution's is less than rows x depth elements
    right_item_bytes: int
    lanes: int  # the number of sums in one vector register
    width: int = 0  # of a convolution's output, if each row is a pixel whose place takes a division to find


@dataclass(frozen=True)
class CpuTiling:
    """Says how a matmul is cut up on a CPU.

    A task multiplies `tiles` register tiles of `rows` rows by one panel that is `vectors` registers wide.
    """

    rows: int
    vectors: int
    tiles: int
    panel_major: bool  # whether consecutive tasks share their panel rather than their rows
    unroll: int = 4  # the most steps of the reduction that are unrolled
    depth_block: int | None = None  # finish this much of the reduction on every tile before going on


def ranked_tilings(problem: MatmulShape, machine: CpuSpec) -> list[CpuTiling]:
    """Returns the best eight register tiles that fit, and variants of the best three, the most promising first."""
    shapes = [
        (rows, vectors)
        for vectors in range(1, min(8, ceil_div(problem.columns, problem.lanes)) + 1)
        for rows in range(1, min(14, problem.rows) + 1)
        if rows * vectors + vectors + 1 <= machine.registers or rows == 1
    ]
    plans = (_split_into_tasks(problem, machine, rows, vectors) for rows, vectors in shapes)
    ranked = sorted(plans, key=lambda tiling: _estimated_cycles(problem, machine, tiling))[:8]
    variants = [variant for tiling in ranked[:3] for variant in _variants(problem, tiling)]
    family = [*ranked[:4], *variants[:8], *ranked[4:], *variants[8:]]
    return list(dict.fromkeys(_peelable(problem, tiling) for tiling in family))


def _peelable(problem: MatmulShape, tiling: CpuTiling) -> CpuTiling:
    """Gives a task at least two tiles if the last tile is short.

    A short tile is peeled off the loop over a task's tiles. Without that loop, every tile would check its rows.
    """
    return replace(tiling, tiles=2) if tiling.tiles == 1 and problem.rows % tiling.rows else tiling


def _variants(problem: MatmulShape, tiling: CpuTiling) -> list[CpuTiling]:
    """Returns the tiling with other depth blocks, unrolling and task sizes, which only a measurement can judge."""
    all_tiles = ceil_div(problem.rows, tiling.rows)
    l1_depth = 24 * 1024 // (tiling.vectors * problem.lanes * problem.right_item_bytes)
    return [
        replace(tiling, depth_block=l1_depth),
        replace(tiling, unroll=1),
        replace(tiling, tiles=ceil_div(tiling.tiles, 2), panel_major=False),
        replace(tiling, tiles=min(all_tiles, tiling.tiles * 4), panel_major=True),
        replace(tiling, unroll=8),
        replace(tiling, tiles=ceil_div(tiling.tiles, 8), panel_major=False),
        replace(tiling, depth_block=None if tiling.depth_block else 4 * l1_depth, unroll=2),
        replace(tiling, depth_block=STREAMING_DEPTH),
    ]


def _split_into_tasks(problem: MatmulShape, machine: CpuSpec, rows: int, vectors: int) -> CpuTiling:
    """Returns the best tiling for a register tile of that size.

    It keeps the smaller operand in cache while the larger one streams past, in tasks that share out evenly.
    """
    right_bytes = problem.columns * problem.depth * problem.right_item_bytes
    budget = L2_SHARE_BYTES // 2 if right_bytes <= L2_SHARE_BYTES else L3_SHARE_BYTES
    all_tiles = ceil_div(problem.rows, rows)
    fewest = min(all_tiles, ceil_div(problem.left_bytes, budget))
    panel_major = fewest == 1 and right_bytes > problem.left_bytes
    chunkings = range(fewest, min(all_tiles, fewest + 2 * machine.cores) + 1)
    step_bytes = vectors * problem.lanes * problem.right_item_bytes
    depth_block = L2_SHARE_BYTES // 4 // step_bytes if problem.depth * step_bytes > 2 * L2_SHARE_BYTES else None
    if all_tiles <= 4 and problem.batch * right_bytes > 2 * L3_SHARE_BYTES:
        depth_block = STREAMING_DEPTH
    options = (
        CpuTiling(rows, vectors, ceil_div(all_tiles, n), panel_major, depth_block=depth_block) for n in chunkings
    )
    return min(
        (_peelable(problem, tiling) for tiling in options),
        key=lambda tiling: _estimated_cycles(problem, machine, tiling),
    )


def _estimated_cycles(problem: MatmulShape, machine: CpuSpec, tiling: CpuTiling) -> float:
    """Estimates the cycles that the busiest core takes for each step of the reduction."""

    def tile(rows: int) -> float:
        fmas, loads = rows * tiling.vectors, rows + tiling.vectors
        # A tile with no slack over the FMA latency stalls. Loads cost a little even where they fit beside the FMAs,
        # and the panel's more so, since they come from L2.
        busy = max(fmas / FMAS_PER_CYCLE, loads / LOADS_PER_CYCLE, FMA_LATENCY + 0.5)
        return busy + 0.2 * rows + 0.3 * tiling.vectors if rows else 0

    chunk_rows = min(problem.rows, tiling.rows * tiling.tiles)
    panel_fetch = 0.5 * tiling.vectors
    task = chunk_rows // tiling.rows * tile(tiling.rows) + tile(chunk_rows % tiling.rows) + panel_fetch
    if problem.width % tiling.rows:
        task += chunk_rows * PLACE_CYCLES / problem.depth
    # Each row needs an address register, and rows a multiple of 4 KiB apart compete for one set of L1.
    aliased = problem.left_bytes // problem.rows % 4096 == 0
    if tiling.rows > (machine.registers // 4 + 1 if aliased else 9):
        task *= 1.06
    panels = ceil_div(problem.columns, tiling.vectors * problem.lanes)
    return ceil_div(problem.batch * panels * ceil_div(problem.rows, chunk_rows), machine.cores) * task
