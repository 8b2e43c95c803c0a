"""Schedules matmuls and convolutions on ordinary CUDA cores, with tiles in shared memory and sums in registers.

Each thread sums a strip of the output: some rows of four adjacent columns. The loops become:

    for block:                     blockIdx.x: a batch entry and a tile of the output
      for y, x:                    threadIdx.y and threadIdx.x
        for depth tile:            pipelined, if the tiling has several buffers
          all threads copy both operands' tiles to shared memory
          for step:                four terms, whose operands are copied to registers
            for i, k, j:           unrolled: the strip's rows, the terms, and the strip's columns
              sums += left * right
        epilogue
"""

from tvm.target import Target

from farm.compiler.schedules.alternatives import Alternatives
from farm.compiler.schedules.contraction import Contraction, as_matmul, inline_producers, is_weight, read_index
from farm.compiler.schedules.cuda.staging import fetch_tile, pipeline, prepack_if_needed, transpose
from farm.compiler.schedules.cuda.threads import VECTOR_BYTES, vector_width
from farm.compiler.schedules.cuda.tiles import CudaTiling, ranked_tilings
from farm.compiler.schedules.stages import BlockStage, item_bytes

# Each thread has four adjacent columns: a warp reads the right tile without conflicts and the left one by broadcast.
STRIP = 4
SHAPES = (
    CudaTiling(64, 128, 4, 32, 1.0),
    CudaTiling(128, 128, 8, 32, 0.97),
    CudaTiling(128, 64, 8, 16, 0.95),
    CudaTiling(64, 128, 8, 32, 0.88),
    CudaTiling(64, 64, 8, 16, 0.82),
    CudaTiling(32, 64, 8, 16, 0.62),
    CudaTiling(64, 32, 16, 8, 0.6),
    CudaTiling(32, 32, 16, 8, 0.42),
    CudaTiling(16, 32, 16, 8, 0.25),
    CudaTiling(16, 16, 16, 4, 0.14),
)


def schedule_matmul(c: Contraction, target: Target, alternatives: Alternatives) -> None:
    """Gives the contraction the loops that this module describes, at the tiling that `alternatives` picks."""
    sch = c.stage.sch
    tile = alternatives.pick(ranked_tilings(c, target, SHAPES, depths=(32, 16), buffers=2, staged_bytes=0))
    left_along_depth = c.runs_along(c.left, c.depth)
    right_along_columns = c.runs_along(c.right, c.columns) or is_weight(c.stage, c.right.source)

    matmul = as_matmul(c, flat_depth=True, multiples=(tile.rows, tile.columns, tile.depth))
    product, result = matmul.product, matmul.result
    inline_producers(matmul.left)
    transpose(matmul.right)
    left, right = matmul.left, prepack_if_needed(matmul.right, product)

    batch, row, column, depth = sch.get_loops(product.rv)
    block_row, y, i = sch.split(row, [None, tile.down, tile.rows // tile.down])
    block_column, x, j = sch.split(column, [None, tile.across, STRIP])
    depth_tile, step, k = sch.split(depth, [None, tile.depth // STRIP, STRIP])
    sch.reorder(block_row, block_column, y, x, depth_tile, step, i, k, j)
    sch.bind(sch.fuse(batch, block_row, block_column), "blockIdx.x")
    sch.bind(y, "threadIdx.y")
    sch.bind(x, "threadIdx.x")

    width = min(STRIP, vector_width(result))
    sch.set_scope(product.rv, 0, "local")
    sch.reverse_compute_at(result.rv, x, preserve_unit_loops=True)
    _unroll_strip(result, width)
    for staging, loop in ((left, i), (right, step)):
        registers = BlockStage(sch, sch.cache_read(product.rv, read_index(product, staging.output), "local"))
        width = min(STRIP, vector_width(registers))
        sch.compute_at(registers.rv, loop, preserve_unit_loops=True)
        _unroll_strip(registers, width)
    for staging, along_rows in ((left, left_along_depth), (right, right_along_columns)):
        skew = VECTOR_BYTES // item_bytes(staging.output)
        fetch_tile(staging, depth_tile, (tile.down, tile.across), skew=skew, along_rows=along_rows)

    for loop in (i, k, j):
        sch.unroll(loop)
    sch.decompose_reduction(product.rv, depth_tile)
    pipeline(sch, depth_tile, tile.buffers)


def _unroll_strip(stage: BlockStage, width: int) -> None:
    """Unrolls the stage's last two loops, in vectors of `width`. Constant indices keep a local array in registers."""
    sch = stage.sch
    rows, columns = sch.get_loops(stage.rv)[-2:]
    columns, lane = sch.split(columns, [None, width])
    sch.unroll(rows)
    sch.unroll(columns)
    if width > 1:
        sch.vectorize(lane)
