"""Schedules matmuls and convolutions of half-precision or 8-bit operands on tensor cores, through wmma.

A fragment is the 16 x 16 matrix that a warp handles in one wmma call. The loops become:

    for block:                     blockIdx.x: a batch entry and a tile of the output
      for warp:                    threadIdx.y
        for depth tile:            pipelined, if the tiling has several buffers
          all threads copy both operands' tiles to shared memory
          for step:                unrolled: 16 terms, whose operands are loaded into fragments
            for row, column:       unrolled: the warp's fragments of sums
              wmma multiply and add
        store the sums to shared memory
      all threads apply the epilogue
"""

from tvm.s_tir.schedule import SBlockRV
from tvm.target import Target

from farm.compiler.schedules.alternatives import Alternatives
from farm.compiler.schedules.contraction import Contraction, as_matmul, inline_producers, is_weight, read_index
from farm.compiler.schedules.cuda.staging import SHARED, fetch_tile, pipeline, prepack_if_needed, sm_version, transpose
from farm.compiler.schedules.cuda.threads import VECTOR_BYTES, WARP, bind_cooperatively, vector_width
from farm.compiler.schedules.cuda.tiles import CudaTiling, ranked_tilings
from farm.compiler.schedules.stages import BlockStage, item_bytes
from farm.compiler.tir.intrinsics import register_intrinsics

FRAGMENT = 16
SHAPES = (
    CudaTiling(256, 192, 4, 2, 1.14),
    CudaTiling(192, 256, 2, 4, 1.13),
    CudaTiling(128, 192, 2, 2, 1.07),
    CudaTiling(192, 128, 2, 2, 1.06),
    CudaTiling(128, 128, 2, 2, 1.0),
    CudaTiling(128, 256, 2, 4, 0.98),
    CudaTiling(128, 96, 2, 2, 0.95),
    CudaTiling(128, 128, 2, 4, 0.92),
    CudaTiling(128, 64, 2, 2, 0.85),
    CudaTiling(64, 128, 2, 2, 0.84),
    CudaTiling(64, 64, 2, 2, 0.68),
    CudaTiling(32, 64, 2, 2, 0.5),
    CudaTiling(32, 32, 2, 2, 0.33),
    CudaTiling(16, 64, 1, 4, 0.3),
)
# This maps the dtypes (operand, accumulator) to their names in TVM's intrinsics, and the first SM version with them.
_TYPES = {
    ("float16", "float32"): ("f16", "f32", 70),
    ("float16", "float16"): ("f16", "f16", 70),
    ("int8", "int32"): ("s8", "s32", 75),
}


def suits(c: Contraction, target: Target) -> bool:
    """Says whether the target has tensor cores for the contraction's dtypes."""
    types = _TYPES.get((str(c.left.source.dtype), str(c.stage.output.dtype)))
    return types is not None and c.left.source.dtype == c.right.source.dtype and sm_version(target) >= types[2]


def wmma_intrinsics(operand: str, accumulator: str, layout: str) -> dict[str, str]:
    """Returns the names of TVM's wmma intrinsics, by the roles that MetaSchedule gives them.

    `layout` is "_trans" if the right operand is stored as [column, depth], and "" if as [depth, column].
    """
    return {
        "init": f"wmma_fill_16x16x16_{accumulator}",
        "load_a": f"wmma_load_16x16x16_{operand}_a_shared_dyn",
        "load_b": f"wmma_load_16x16x16_{operand}_b{layout}_shared_dyn",
        "compute": f"wmma_sync_16x16x16_{operand}{operand}{accumulator}{layout}",
        "store": f"wmma_store_16x16x16_{accumulator}_shared_dyn",
    }


def schedule_matmul(c: Contraction, target: Target, alternatives: Alternatives) -> None:
    """Gives the contraction the loops that this module describes, at the tiling that `alternatives` picks."""
    register_intrinsics(target)
    sch = c.stage.sch
    operand, accumulator, _ = _TYPES[str(c.left.source.dtype), str(c.stage.output.dtype)]
    tile = alternatives.pick(
        ranked_tilings(c, target, SHAPES, depths=(64, 32), buffers=3, staged_bytes=item_bytes(c.stage.output))
    )
    skew = VECTOR_BYTES // item_bytes(c.left.source)
    left_along_depth, right_along_depth = (c.runs_along(load, c.depth) for load in (c.left, c.right))
    right_along_depth |= is_weight(c.stage, c.right.source) and not c.runs_along(c.right, c.columns)
    intrinsics = wmma_intrinsics(operand, accumulator, "_trans" if right_along_depth else "")

    matmul = as_matmul(c, flat_depth=True, multiples=(tile.rows, tile.columns, tile.depth))
    product, result = matmul.product, matmul.result
    inline_producers(matmul.left)
    if not right_along_depth:
        transpose(matmul.right)
    left, right = matmul.left, prepack_if_needed(matmul.right, product)

    batch, row, column, depth = sch.get_loops(product.rv)
    block_row, warp_row, fragment_row, i = sch.split(
        row, [None, tile.down, tile.rows // tile.down // FRAGMENT, FRAGMENT]
    )
    block_column, warp_column, fragment_column, j = sch.split(
        column, [None, tile.across, tile.columns // tile.across // FRAGMENT, FRAGMENT]
    )
    depth_tile, step, k = sch.split(depth, [None, tile.depth // FRAGMENT, FRAGMENT])
    sch.reorder(
        block_row, block_column, warp_row, warp_column, depth_tile, step, fragment_row, fragment_column, i, j, k
    )
    block, warp = sch.fuse(batch, block_row, block_column), sch.fuse(warp_row, warp_column)
    sch.bind(block, "blockIdx.x")
    sch.bind(warp, "threadIdx.y")
    threads = (tile.down * tile.across, WARP)

    # A fragment's layout is opaque, so the epilogue reads the sums back from shared memory.
    width = vector_width(result)
    sch.set_scope(product.rv, 0, SHARED)
    store = BlockStage(sch, sch.cache_write(product.rv, 0, "wmma.accumulator"))
    sch.reverse_compute_at(store.rv, warp, preserve_unit_loops=True)
    sch.reverse_compute_at(result.rv, block, preserve_unit_loops=True)
    bind_cooperatively(sch, sch.get_loops(result.rv)[-2:], threads, width, unroll=8)

    loads = []
    for staging, scope in ((left, "wmma.matrix_a"), (right, "wmma.matrix_b")):
        loads.append(BlockStage(sch, sch.cache_read(product.rv, read_index(product, staging.output), scope)))
        sch.compute_at(loads[-1].rv, step, preserve_unit_loops=True)
    fetch_tile(left, depth_tile, threads, skew=skew, along_rows=left_along_depth)
    fetch_tile(right, depth_tile, threads, skew=skew)

    for loop in (step, fragment_row, fragment_column):
        sch.unroll(loop)
    init = sch.decompose_reduction(product.rv, depth_tile)
    sch.tensorize(sch.get_loops(init)[-2], intrinsics["init"])
    _tensorize_copy(loads[0], intrinsics["load_a"])
    _tensorize_copy(loads[1], intrinsics["load_b"])
    sch.storage_align(_tensorize_copy(store, intrinsics["store"]), 0, -2, 16, 8)
    sch.tensorize(i, intrinsics["compute"])
    pipeline(sch, depth_tile, tile.buffers)


def _tensorize_copy(copy: BlockStage, intrinsic: str) -> SBlockRV:
    """Cuts a copy into fragments, moves each with the intrinsic, and returns the block that moves one."""
    sch = copy.sch
    (down, i), (across, j) = (sch.split(loop, [None, FRAGMENT]) for loop in sch.get_loops(copy.rv)[-2:])
    sch.reorder(down, across, i, j)
    sch.unroll(down)
    sch.unroll(across)
    fragment = sch.blockize(i)
    sch.tensorize(fragment, intrinsic)
    return fragment
