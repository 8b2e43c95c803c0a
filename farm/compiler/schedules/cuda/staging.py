"""Brings a matmul's operands into shared memory, for the schedules on CUDA cores and on tensor cores alike.

A staging block is the stage that `contraction.as_matmul` adds to copy one operand.
"""

from tvm.s_tir import Schedule
from tvm.s_tir.schedule import LoopRV
from tvm.target import Target

from farm.compiler.schedules.contraction import Contraction, index_map, inline_producers, prepack, read_index
from farm.compiler.schedules.cuda.threads import bind_cooperatively, bind_grid, vector_width
from farm.compiler.schedules.stages import BlockStage

SHARED = "shared.dyn"


def shared_bytes(target: Target) -> int:
    """Returns the most shared memory that one thread block may use."""
    return int(target.attrs.get("max_shared_memory_per_block", 48 * 1024))


def sm_version(target: Target) -> int:
    """Returns the number of the target's architecture, such as 90 for sm_90a."""
    return int("".join(filter(str.isdigit, str(target.attrs.get("arch", "sm_50")))))


def suits(c: Contraction) -> bool:
    """Says whether the contraction is worth tiling. A product with a vector reuses nothing from shared memory."""
    return min(c.extent(c.rows), c.extent(c.columns)) > 4


def transpose(staging: BlockStage) -> None:
    """Swaps the last two axes of a staged operand."""
    swap = index_map(staging, lambda *axes: [*axes[:-2], axes[-1], axes[-2]], len(staging.extents))
    staging.sch.transform_layout(staging.rv, ("write", 0), swap)
    staging.sch.transform_block_layout(staging.rv, swap)


def prepack_if_needed(staging: BlockStage, product: BlockStage) -> BlockStage:
    """Returns the block that will fill shared memory with an operand.

    That is the staging block, unless it reads a weight that it cannot copy in 16-byte vectors. Then it packs the weight
    ahead of time, and a new block copies from the packed weight.
    """
    sch = staging.sch
    inline_producers(staging)
    if (staging.is_copy and vector_width(staging) * staging.output.dtype.bits == 128) or not prepack(staging):
        return staging
    copy = BlockStage(sch, sch.cache_read(product.rv, read_index(product, staging.output), "global"))
    bind_grid(sch, sch.get_loops(staging.rv))
    return copy


def fetch_tile(
    staging: BlockStage, at: LoopRV, threads: tuple[int, int], *, skew: int, along_rows: bool = True
) -> None:
    """Moves a staging block under the loop `at`, where the (y, x) `threads` copy one tile to shared memory together.

    `skew` elements of padding on each row avoid bank conflicts. `along_rows` says that the source is contiguous along
    the tile's rows, which allows vectors. Otherwise neighbouring threads go down the columns.
    """
    sch = staging.sch
    width = vector_width(staging) if along_rows else 1
    sch.set_scope(staging.rv, 0, SHARED)
    sch.compute_at(staging.rv, at, preserve_unit_loops=True)
    rows, columns = sch.get_loops(staging.rv)[-2:]
    if skew:
        sch.storage_align(staging.rv, 0, -2, 2 * skew, skew)
    if not along_rows:
        sch.reorder(columns, rows)
        rows, columns = columns, rows
    bind_cooperatively(sch, [rows, columns], threads, width)


def pipeline(sch: Schedule, loop: LoopRV, buffers: int) -> None:
    """Fetches later tiles with cp.async while this one is multiplied, through up to `buffers` copies of each tile.

    The loop's body must be the two copies, and then the product.
    """
    buffers = min(buffers, int(sch.get(loop).extent))
    if buffers > 1:
        sch.annotate(loop, "software_pipeline_stage", [0, 0, buffers - 1])
        sch.annotate(loop, "software_pipeline_order", [0, 1, 2])
        sch.annotate(loop, "software_pipeline_async_stages", [0])
