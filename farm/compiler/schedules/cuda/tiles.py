"""Ranks the ways to cut a CUDA matmul into thread blocks, by how well they fill the device."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from tvm.target import Target

from farm.compiler.schedules.arithmetic import ceil_div
from farm.compiler.schedules.contraction import Contraction
from farm.compiler.schedules.cuda.staging import shared_bytes, sm_version
from farm.compiler.schedules.cuda.threads import MULTIPROCESSORS, VECTOR_BYTES
from farm.compiler.schedules.stages import item_bytes


@dataclass(frozen=True)
class CudaTiling:
    """Says how a matmul is cut up on CUDA.

    A thread block computes `rows` x `columns` outputs with `down` x `across` workers, which are warps on tensor cores
    and otherwise threads.
    """

    rows: int
    columns: int
    down: int
    across: int
    efficiency: float  # a prior on the share of the peak that it sustains, given enough blocks
    depth: int = 32  # the number of terms that are brought into shared memory at a time
    buffers: int = 3  # the length of the pipeline, in copies of each operand's tile; 1 means no pipeline


def ranked_tilings(
    c: Contraction, target: Target, shapes: Sequence[CudaTiling], depths: Sequence[int], buffers: int, staged_bytes: int
) -> list[CudaTiling]:
    """Returns up to 32 tilings, the most promising first: the shapes at each depth and pipeline length that fits.

    `depths` are in order of preference, and `buffers` is the best pipeline length once the device is full.
    `staged_bytes` is the shared memory that each output element passes through.
    """
    batch, rows, columns, depth = (c.extent(axes) for axes in (c.batch, c.rows, c.columns, c.depth))
    element = max(item_bytes(c.left.source), item_bytes(c.right.source))

    def footprint(tile: CudaTiling) -> int:
        """Returns the bytes of shared memory that a thread block needs."""

        def padded(lines: int, length: int) -> int:
            return lines * (length * element + VECTOR_BYTES)

        right = max(padded(tile.columns, tile.depth), padded(tile.depth, tile.columns))
        return max(
            tile.buffers * (padded(tile.rows, tile.depth) + right), tile.rows * (tile.columns + 8) * staged_bytes
        )

    def cost(tile: CudaTiling) -> float:
        """Estimates the run time, in arbitrary units, as the waves of thread blocks times the time of one."""
        blocks = batch * ceil_div(rows, tile.rows) * ceil_div(columns, tile.columns)
        work = tile.rows * tile.columns * ceil_div(depth, tile.depth) * tile.depth
        # A block that is alone on its multiprocessor has only its own pipeline to hide latency with.
        wanted = buffers if blocks > MULTIPROCESSORS else 4
        stalls = 0.3 if tile.buffers == 1 else 0.02 * abs(tile.buffers - wanted) + 0.05 * depths.index(tile.depth)
        # Four warps that fill shared memory by themselves are too few to switch between.
        if tile.down * tile.across <= 4 and blocks > MULTIPROCESSORS and 2 * footprint(tile) > shared_bytes(target):
            stalls += 0.15
        return ceil_div(blocks, MULTIPROCESSORS) * work / tile.efficiency * (1 + stalls)

    lengths = (1, 2, 3, 4) if sm_version(target) >= 80 else (1,)
    tiles = [replace(shape, depth=d, buffers=n) for shape in shapes for d in depths for n in lengths]
    tiles = sorted((tile for tile in tiles if footprint(tile) <= shared_bytes(target)), key=cost)
    # The priors are rough, so several shapes are tried before a second variant of any.
    firsts = list({(t.rows, t.columns, t.down, t.across): t for t in reversed(tiles)}.values())
    unpipelined = [tile for tile in tiles if tile.buffers == 1]
    return list(dict.fromkeys([*sorted(firsts, key=cost)[:6], *unpipelined[:1], *tiles]))[:32]
