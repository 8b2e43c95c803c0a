"""Schedules matmuls and convolutions on a CPU, as register tiles of broadcast rows times a packed panel of columns.

A register tile is a few rows by a few vectors of sums, which stay in registers through the reduction. A panel is the
part of the right operand that such a tile reads, stored in the order in which it is read. The loops become:

    for task:                      in parallel: a batch entry, a panel and a chunk of rows
      for depth block:             only if the tiling has one
        for tile:                  the register tiles of the chunk
          for depth:               partly unrolled
            for row, vector:       unrolled
              for lane:            vectorised, or one VNNI instruction
                sums += left * right
          epilogue                 at the end of the task instead, if it is heavy or the depth is in blocks
"""

from dataclasses import dataclass
from typing import Any

from tvm import tirx
from tvm.s_tir.schedule import LoopRV
from tvm.target import Target

from farm.compiler.schedules.alternatives import Alternatives
from farm.compiler.schedules.arithmetic import ceil_div, largest_divisor
from farm.compiler.schedules.contraction import (
    Contraction,
    StagedMatmul,
    as_matmul,
    index_map,
    inline_producers,
    is_weight,
    prepack,
)
from farm.compiler.schedules.cpu.loops import can_peel, peel_tail, vectorize
from farm.compiler.schedules.cpu.machine import MIN_PARALLEL_WORK, CpuSpec
from farm.compiler.schedules.cpu.tiles import CpuTiling, MatmulShape, ranked_tilings
from farm.compiler.schedules.stages import BlockStage, element_count, item_bytes
from farm.compiler.tir.dataflow import find
from farm.compiler.tir.intrinsics import register_intrinsics

VNNI_INTRINSIC, VNNI_DEPTH = "dot_16x4_vnni", 4
_HEAVY_EPILOGUE = 6  # the number of multiplications from which an epilogue runs apart from the register tile


@dataclass(frozen=True)
class MatmulLoops:
    """Holds the loops of a tiled product that other blocks and annotations attach to."""

    task: LoopRV
    tile: LoopRV
    lane: LoopRV
    reduction: LoopRV  # the outermost loop over the depth
    finished: LoopRV  # each of its iterations completes some sums


def suits(c: Contraction) -> bool:
    """Says whether the contraction is worth tiling.

    Too few columns fill no vector, and too few rows do not repay transposing the right operand at run time.
    """
    if c.extent(c.columns) < 4:
        return False
    return c.extent(c.rows) > 3 or is_weight(c.stage, c.right.source) or c.runs_along(c.right, c.columns)


def schedule_matmul(c: Contraction, target: Target, alternatives: Alternatives) -> None:
    """Gives the contraction the loops that this module describes, at the tiling that `alternatives` picks.

    A weight is packed into panels ahead of time. Any other right operand is read in place if it is contiguous along the
    columns and packing would gain little. Otherwise each task packs its own panel if it covers all the rows, and
    failing that, the whole operand is packed before the product.
    """
    sch, machine = c.stage.sch, CpuSpec.of(target)
    batch, rows, columns, depth = (c.extent(axes) for axes in (c.batch, c.rows, c.columns, c.depth))
    lanes = machine.lanes(item_bytes(c.stage.output))
    left_bytes = element_count(c.left.source) * item_bytes(c.left.source) // batch
    pixels = c.extent(c.rows[-1:]) if len(c.rows) > 1 and len(c.depth) > 1 else 0
    problem = MatmulShape(batch, rows, columns, depth, left_bytes, item_bytes(c.right.source), lanes, pixels)
    tiling = alternatives.pick(ranked_tilings(problem, machine))
    width = tiling.vectors * lanes
    dtypes = [str(buffer.dtype) for buffer in (c.left.source, c.right.source, c.stage.output)]
    vnni = "vnni" in machine.features and dtypes == ["uint8", "int8", "int32"]
    in_place = (
        not vnni
        and not is_weight(c.stage, c.right.source)
        and len(c.columns) == 1
        and c.runs_along(c.right, c.columns)
        and columns % width == 0
        and (rows <= 2 * tiling.rows or columns <= 128)
    )

    row_multiple = 1 if can_peel(sch, sch.get_loops(c.stage.rv)[0]) else tiling.rows * tiling.tiles
    matmul = as_matmul(c, flat_depth=False, multiples=(row_multiple, width, VNNI_DEPTH if vnni else 1))
    inline_producers(matmul.left, only=lambda producer: producer.is_copy and _keeps_dtype(producer))
    if matmul.left.is_copy:
        sch.compute_inline(matmul.left.rv)
    packs_per_task = False
    if in_place:
        sch.compute_inline(matmul.right.rv)
    else:
        inline_producers(matmul.right)
        _lay_out_panels(matmul, batched=batch > 1, width=width, vnni=vnni)
        packs_per_task = not prepack(matmul.right) and tiling.rows * tiling.tiles >= rows

    nest = _tile(matmul, tiling, lanes, vnni)
    # Beside a polynomial's constants, LLVM would keep the tile's sums on the stack.
    is_heavy = len(find(matmul.result.block.body, tirx.Mul)) >= _HEAVY_EPILOGUE
    sch.reverse_compute_at(matmul.result.rv, nest.task if is_heavy else nest.finished, preserve_unit_loops=True)
    vectorize(sch, sch.get_loops(matmul.result.rv)[-1], lanes, ragged=columns % width != 0)
    if packs_per_task:
        sch.compute_at(matmul.right.rv, nest.task, preserve_unit_loops=True)
        if not vnni:
            vectorize(sch, sch.get_loops(matmul.right.rv)[-1], lanes)
    if machine.cores > 1 and batch * rows * columns * depth >= MIN_PARALLEL_WORK * lanes:
        sch.parallel(nest.task)
    if vnni:
        _use_vnni(matmul.product, nest, target)
    else:
        sch.vectorize(nest.lane)
        sch.decompose_reduction(matmul.product.rv, nest.reduction)
    if rows % (tiling.rows * tiling.tiles):
        peel_tail(sch, nest.tile)


def _use_vnni(product: BlockStage, nest: MatmulLoops, target: Target) -> None:
    """Replaces the loops over 16 lanes and 4 terms with the VNNI intrinsic, and initialises the sums apart."""
    sch = product.sch
    register_intrinsics(target)
    sch.vectorize(sch.get_loops(sch.decompose_reduction(product.rv, nest.reduction))[-1])
    # The outer block takes the bounds check on rows, which the intrinsic would not match.
    (dot,) = sch.get_child_blocks(sch.blockize(nest.lane))
    sch.tensorize(sch.get_loops(dot)[0], VNNI_INTRINSIC)


def _keeps_dtype(copy: BlockStage) -> bool:
    return copy.output.dtype == copy.loads[0].source.dtype


def _lay_out_panels(matmul: StagedMatmul, *, batched: bool, width: int, vnni: bool) -> None:
    """Stores the right operand in the order in which the tiles read it, and writes it in that order too.

    That is [batch, panel, depth, column]. For VNNI, four consecutive terms of a column are kept together, innermost.
    """

    def panels(*axes: Any) -> list[Any]:
        batch, (column, *depth) = axes[:batched], axes[batched:]  # a batch of one has no axis
        if vnni:
            return [
                *batch,
                column // width,
                *depth[:-1],
                depth[-1] // VNNI_DEPTH,
                column % width,
                depth[-1] % VNNI_DEPTH,
            ]
        return [*batch, column // width, *depth, column % width]

    right = matmul.right
    layout = index_map(right, panels, len(right.extents))
    right.sch.transform_layout(right.rv, ("write", 0), layout)
    right.sch.transform_block_layout(right.rv, layout)


def _tile(matmul: StagedMatmul, tiling: CpuTiling, lanes: int, vnni: bool) -> MatmulLoops:
    """Splits, reorders and unrolls the product's loops into the nest that this module describes."""
    sch = matmul.product.sch
    batch, row, column, *depth = sch.get_loops(matmul.product.rv)
    extents = matmul.product.extents
    chunk, tile, tile_row = sch.split(
        row, [ceil_div(extents[1], tiling.tiles * tiling.rows), tiling.tiles, tiling.rows]
    )
    panel, vector, lane = sch.split(column, [None, tiling.vectors, lanes])
    within_lane, innermost = [], extents[-1]
    if vnni:
        depth[-1], quad = sch.split(depth[-1], [None, VNNI_DEPTH])
        within_lane, innermost = [quad], innermost // VNNI_DEPTH
    depth[-1], step = sch.split(depth[-1], [None, largest_divisor(innermost, tiling.unroll)])
    outer = []
    if tiling.depth_block and tiling.tiles > 1:
        leading = int(sch.get(depth[0]).extent)
        # Only the outermost depth loop is cut into blocks. Each of its iterations covers `below` terms.
        below = matmul.product.points // (extents[0] * extents[1] * extents[2] * leading)
        block = largest_divisor(leading, tiling.depth_block // below)
        if block < leading and block * below >= 8:
            blocks, depth[0] = sch.split(depth[0], [None, block])
            outer = [blocks]
    tasks = [batch, panel, chunk] if tiling.panel_major else [batch, chunk, panel]
    sch.reorder(*tasks, *outer, tile, *depth, step, tile_row, vector, lane, *within_lane)
    for loop in (step, tile_row, vector):
        sch.unroll(loop)
    task = sch.fuse(*tasks)
    return MatmulLoops(task, tile, lane, reduction=[*outer, *depth][0], finished=task if outer else tile)
