"""The block tiles of CUDA matmuls, ranked by how well they fill the device."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from tvm.target import Target

from ..choices import ceil_div
from ..contraction import Contraction
from ..stages import item_bytes
from .staging import generation, shared_bytes
from .threads import MULTIPROCESSORS


@dataclass(frozen=True)
class Tile:
    """A thread block's share of the output, cut into `down` x `across` workers: warps on tensor cores, else threads."""

    rows: int
    columns: int
    down: int
    across: int
    efficiency: float  # a prior on the share of the peak that it sustains, given enough blocks
    depth: int = 32
    buffers: int = 3


def ranked(
    c: Contraction, target: Target, shapes: Sequence[Tile], depths: Sequence[int], staged_bytes: int
) -> list[Tile]:
    """The shapes at each depth and pipeline length that fits, the most promising first.

    `staged_bytes` is the shared memory that each output element passes through.
    """
    batch, rows, columns, depth = (c.extent(axes) for axes in (c.batch, c.rows, c.columns, c.depth))
    element = max(item_bytes(c.left.source), item_bytes(c.right.source))

    def footprint(tile: Tile) -> int:
        operands = tile.buffers * (tile.rows + tile.columns + tile.depth) * (tile.depth * element + 16)
        return max(operands, tile.rows * (tile.columns + 8) * staged_bytes)

    def cost(tile: Tile) -> float:
        blocks = batch * ceil_div(rows, tile.rows) * ceil_div(columns, tile.columns)
        work = tile.rows * tile.columns * ceil_div(depth, tile.depth) * tile.depth
        alone = 1.1 if 2 * footprint(tile) > shared_bytes(target) else 1  # no second block to hide its stalls
        pipeline = {1: 1.3, 2: 1.08, 3: 1, 4: 1.02}[tile.buffers] * (1 + 0.04 * depths.index(tile.depth))
        return ceil_div(blocks, MULTIPROCESSORS) * work / tile.efficiency * alone * pipeline

    lengths = (1, 2, 3, 4) if generation(target) >= 80 else (1,)
    tiles = [replace(shape, depth=d, buffers=n) for shape in shapes for d in depths for n in lengths]
    tiles = sorted((tile for tile in tiles if footprint(tile) <= shared_bytes(target)), key=cost)
    # The priors are rough, so several shapes are tried before a second variant of any.
    firsts = list({(t.rows, t.columns, t.down, t.across): t for t in reversed(tiles)}.values())
    unpipelined = [tile for tile in tiles if tile.buffers == 1]
    return list(dict.fromkeys([*sorted(firsts, key=cost)[:6], *unpipelined[:1], *tiles]))[:32]
