"""Schedules the stages that are bound by memory rather than arithmetic, on CUDA.

There are three kinds. A map is element-wise. A window is a reduction with a thread for each output, such as a pool. A
group of rows, such as a softmax, has a thread block for each row. Each schedule takes the number of `threads` in a
thread block, and chooses one if that is None.
"""

import math
from collections.abc import Sequence

from farm.compiler.schedules.cuda.threads import MULTIPROCESSORS, WARP, bind_grid, vector_width
from farm.compiler.schedules.rows import row_rank
from farm.compiler.schedules.stages import (
    BlockStage,
    absorb_epilogue,
    allow_in_place,
    element_count,
    item_bytes,
    main_function,
    nominal,
    position,
)

MAX_SHARED_ROW_BYTES = 8192


def schedule_map(stage: BlockStage, threads: int | None) -> None:
    """Fuses an element-wise stage's loops, and gives each thread one element, or one vector if there are many."""
    allow_in_place(stage)
    # Vectors pay only once there are threads to spare.
    width = vector_width(stage) if stage.points >= MULTIPROCESSORS * 1024 else 1
    bind_grid(stage.sch, stage.sch.get_loops(stage.rv), threads or 256, width)


def schedule_window(stage: BlockStage, threads: int | None) -> None:
    """Has each thread reduce one output in a register and apply the epilogue. A window of up to 49 is unrolled."""
    sch = stage.sch
    result = BlockStage(sch, sch.cache_write(stage.rv, 0, "local"))
    absorb_epilogue(result)
    sch.compute_at(stage.rv, bind_grid(sch, sch.get_loops(result.rv), threads or 128), preserve_unit_loops=True)
    if stage.reduction_length <= 49:
        loops = sch.get_loops(stage.rv)[-len(stage.extents) :]
        for axis in stage.reduced:
            sch.unroll(loops[axis])


def fits_one_block(group: Sequence[BlockStage]) -> bool:
    """Says whether one thread block can take a row through all these stages.

    Whatever they pass to each other must fit in shared memory and be needed nowhere else. A single long row is refused
    too, since it would leave all the work to one thread block.
    """
    if len(group) == 1:
        return True
    rank, members = row_rank(group), [stage.block for stage in group]
    rows, params = math.prod(group[0].extents[:rank]), main_function(group[0].sch).params
    for stage in group:
        inside = [position(consumer.block, members) is not None for consumer in stage.consumers()]
        for buffer in (region.source for region in stage.block.writes):
            too_large = element_count(buffer) // rows * item_bytes(buffer) > MAX_SHARED_ROW_BYTES
            if any(inside) and (not all(inside) or too_large or position(buffer, params) is not None):
                return False
    return rows > 1 or max(stage.points for stage in group) <= 1 << 16


def schedule_rows(group: Sequence[BlockStage], threads: int | None) -> None:
    """Schedules a softmax, a norm or the like, so that a thread block takes one row through every stage.

    The stages' loops over rows are merged and bound to blockIdx.x. The rest of each stage is spread over threadIdx.x,
    so the threads reduce together. Intermediate results stay in shared memory.
    """
    sch, members = group[0].sch, [stage.block for stage in group]
    rank = row_rank(group) if len(group) > 1 else len(group[0].spatial)
    if threads is None:
        longest = max(stage.reduction_length for stage in group)
        rows = math.prod(group[0].extents[:rank])
        wanted = longest // (8 if rows >= 4 * MULTIPROCESSORS else 4)
        threads = min(256 if rows >= MULTIPROCESSORS else 1024, max(WARP, 1 << max(wanted - 1, 0).bit_length()))
    passed_on = [s for s in group if any(position(c.block, members) is not None for c in s.consumers())]
    row_loops = []
    for stage in group:
        loops = sch.get_loops(stage.rv)
        loops = [loops[axis] for axis in stage.spatial + stage.reduced]
        sch.reorder(*loops)
        inner = sch.fuse(*loops[rank:]) if loops[rank:] else sch.add_unit_loop(stage.rv)
        row_loops.append(sch.fuse(*loops[:rank]) if rank else sch.add_unit_loop(inner))
    sch.bind(sch.merge(*row_loops) if len(group) > 1 else row_loops[0], "blockIdx.x")
    for stage in passed_on:
        for index in range(len(stage.block.writes)):
            sch.set_scope(stage.rv, index, "shared")
    for stage in group:
        iteration, thread = sch.split(sch.get_loops(stage.rv)[-1], [None, threads])
        sch.bind(thread, "threadIdx.x")
        if nominal(sch.get(iteration).extent) <= 16:
            sch.unroll(iteration)
