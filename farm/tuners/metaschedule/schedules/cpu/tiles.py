"""Ranks the ways to cut a matmul into register tiles and parallel tasks, by a simple model of the core."""

from dataclasses import dataclass, replace

from ..choices import ceil_div
from .machine import Machine

FMA_LATENCY = 4
FMAS_PER_CYCLE = LOADS_PER_CYCLE = 2
L2_SHARE_BYTES = 256 * 1024
L3_SHARE_BYTES = 2 * 1024 * 1024


@dataclass(frozen=True)
class Problem:
    batch: int
    rows: int
    columns: int
    depth: int
    left_bytes: int  # of one batch entry; a convolution's is less than rows x depth elements
    right_item_bytes: int
    lanes: int


@dataclass(frozen=True)
class Tiling:
    """A task multiplies `tiles` register tiles of `rows` rows by one panel that is `vectors` registers wide."""

    rows: int
    vectors: int
    tiles: int
    panel_major: bool  # consecutive tasks share their panel rather than their rows
    unroll: int = 4
    depth_block: int | None = None  # finish this much of the reduction on every tile before going on


def tilings(problem: Problem, machine: Machine) -> list[Tiling]:
    """The most promising first."""
    shapes = [
        (rows, vectors)
        for vectors in range(1, min(8, ceil_div(problem.columns, problem.lanes)) + 1)
        for rows in range(1, min(14, problem.rows) + 1)
        if rows * vectors + vectors + 1 <= machine.registers or rows == 1
    ]
    plans = (_tasks(problem, machine, rows, vectors) for rows, vectors in shapes)
    ranked = sorted(plans, key=lambda tiling: _cycles(problem, machine, tiling))[:8]
    variants = [variant for tiling in ranked[:3] for variant in _variants(problem, tiling)]
    return list(dict.fromkeys([*ranked[:4], *variants[:7], *ranked[4:], *variants[7:]]))


def _variants(problem: Problem, tiling: Tiling) -> list[Tiling]:
    all_tiles = ceil_div(problem.rows, tiling.rows)
    l1_depth = 24 * 1024 // (tiling.vectors * problem.lanes * problem.right_item_bytes)
    return [
        replace(tiling, depth_block=l1_depth),
        replace(tiling, unroll=1),
        replace(tiling, tiles=ceil_div(tiling.tiles, 2), panel_major=False),
        replace(tiling, tiles=min(all_tiles, tiling.tiles * 4), panel_major=True),
        replace(tiling, unroll=8),
        replace(tiling, tiles=ceil_div(tiling.tiles, 8), panel_major=False),
        replace(tiling, depth_block=4 * l1_depth, unroll=2),
    ]


def _tasks(problem: Problem, machine: Machine, rows: int, vectors: int) -> Tiling:
    """Keeps the smaller operand in cache while the larger one streams past, in tasks that share out evenly."""
    right_bytes = problem.columns * problem.depth * problem.right_item_bytes
    budget = L2_SHARE_BYTES // 2 if right_bytes <= L2_SHARE_BYTES else L3_SHARE_BYTES
    all_tiles = ceil_div(problem.rows, rows)
    fewest = min(all_tiles, ceil_div(problem.left_bytes, budget))
    panel_major = fewest == 1 and right_bytes > problem.left_bytes
    chunkings = range(fewest, min(all_tiles, fewest + 2 * machine.cores) + 1)
    options = (Tiling(rows, vectors, ceil_div(all_tiles, chunks), panel_major) for chunks in chunkings)
    return min(options, key=lambda tiling: _cycles(problem, machine, tiling))


def _cycles(problem: Problem, machine: Machine, tiling: Tiling) -> float:
    """Estimated time of the busiest core, for each step of the reduction."""

    def tile(rows: int) -> float:
        fmas, loads = rows * tiling.vectors, rows + tiling.vectors
        # Even loads that fit beside the FMAs cost a little, as does a tile with no slack over the FMA latency.
        return max(fmas / FMAS_PER_CYCLE, loads / LOADS_PER_CYCLE, FMA_LATENCY + 0.5) + 0.06 * loads if rows else 0

    chunk_rows = min(problem.rows, tiling.rows * tiling.tiles)
    panel_fetch = 0.5 * tiling.vectors
    task = chunk_rows // tiling.rows * tile(tiling.rows) + tile(chunk_rows % tiling.rows) + panel_fetch
    panels = ceil_div(problem.columns, tiling.vectors * problem.lanes)
    return ceil_div(problem.batch * panels * ceil_div(problem.rows, chunk_rows), machine.cores) * task
