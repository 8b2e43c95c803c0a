"""Schedules the stages that are bound by memory rather than arithmetic, on a CPU.

There are three kinds. A map is element-wise. A window reduces along axes that are not contiguous, as a pool does. A
group of rows reduces along contiguous rows, as a softmax does.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from tvm import ir, tirx
from tvm.s_tir.schedule import LoopRV

from farm.compiler.schedules.alternatives import Alternatives
from farm.compiler.schedules.arithmetic import largest_divisor
from farm.compiler.schedules.contraction import index_map, inline_producers, prepack, read_index
from farm.compiler.schedules.cpu.loops import fitting_lanes, peel_tail, vectorize
from farm.compiler.schedules.cpu.machine import MIN_PARALLEL_WORK, CpuSpec
from farm.compiler.schedules.rows import reduces_contiguously, row_rank
from farm.compiler.schedules.stages import (
    BlockStage,
    absorb_epilogue,
    allow_in_place,
    element_count,
    item_bytes,
    nominal,
    position,
    without_casts,
)


@dataclass(frozen=True)
class StreamingStyle:
    """Holds the options that a family varies for its memory-bound stages."""

    vectors: int  # independent accumulators, which hide the latency of a reduction
    parallel: bool
    inline_padding: bool = True  # whether a window checks its bounds as it reads, instead of reading a padded copy


def pick_style(work: float, machine: CpuSpec, alternatives: Alternatives) -> StreamingStyle:
    """Picks a style for stages whose bodies run `work` times in all. For little work, threads may or may not pay."""
    parallel = machine.cores > 1 and work >= MIN_PARALLEL_WORK
    styles = [
        StreamingStyle(4, parallel),
        StreamingStyle(2, parallel),
        StreamingStyle(8, parallel),
        StreamingStyle(4, parallel, False),
        StreamingStyle(1, parallel),
    ]
    if machine.cores > 1 and work < 64 * MIN_PARALLEL_WORK:
        styles.insert(1, StreamingStyle(4, not parallel))
    return alternatives.pick(styles)


def schedule_map(stage: BlockStage, machine: CpuSpec, style: StreamingStyle) -> None:
    """Vectorises an element-wise stage along its output's contiguous axis, and runs the outer loops in parallel.

    A transpose goes in blocks of up to 16 x 16. Long rows are cut into strips if they are too few to occupy the cores.
    """
    sch, extents = stage.sch, stage.extents
    allow_in_place(stage)
    loops = sch.get_loops(stage.rv)
    lanes = _lanes(stage, machine)
    inner = _output_axis(stage)
    outer = [loop for axis, loop in enumerate(loops) if axis != inner]
    across = _transposed_axis(stage, inner)
    if across is not None:
        # Square blocks use every element of the cache lines that they touch, on both sides.
        block, within = sch.split(loops[across], [None, largest_divisor(extents[across], 16)])
        outer = [block if axis == across else loop for axis, loop in enumerate(loops) if axis != inner]
        strip, column = sch.split(loops[inner], [None, largest_divisor(extents[inner], 16)])
        sch.reorder(*outer, strip, within, column)
        vectorize(sch, column, lanes)
        outer.append(strip)
    else:
        column = loops[inner]
        if math.prod(extents) // extents[inner] < 4 * machine.cores and extents[inner] > 1024:
            strip, column = sch.split(column, [None, 32 * lanes])
            outer.append(strip)
        sch.reorder(*outer, column)
        vectorize(sch, column, lanes, ragged=extents[inner] % nominal(sch.get(column).extent) != 0)
    if style.parallel and outer and stage.most_points >= MIN_PARALLEL_WORK // 4:
        sch.parallel(sch.fuse(*_enough_tasks(stage, outer, machine)))


def schedule_window(stage: BlockStage, machine: CpuSpec, style: StreamingStyle) -> None:
    """Schedules a pool, a depthwise convolution or a sum over outer axes, so that each lane reduces its own output.

    The output's contiguous axis is cut into strips of a few vectors. The loops become (outer axes, strip, window,
    vector, lane), and the epilogue follows each strip. A window of up to nine elements is unrolled.
    """
    sch, extents, inner = stage.sch, stage.extents, _output_axis(stage)
    lanes = fitting_lanes(sch, sch.get_loops(stage.rv)[inner], _lanes(stage, machine))
    if style.inline_padding:
        inline_producers(stage, only=_is_padding_of_whole_vectors)
    for load in stage.loads:
        _make_contiguous(stage, load, inner)
    result = BlockStage(sch, sch.cache_write(stage.rv, 0, "global"))
    absorb_epilogue(result)
    loops = sch.get_loops(stage.rv)
    ragged = extents[inner] % lanes != 0
    vectors = 1 if ragged else largest_divisor(extents[inner] // lanes, style.vectors)
    strip, vector, lane = sch.split(loops[inner], [None, vectors, lanes])
    outer = [loops[axis] for axis in stage.spatial if axis != inner]
    window = [loops[axis] for axis in stage.reduced]
    sch.reorder(*outer, strip, *window, vector, lane)
    sch.reverse_compute_at(result.rv, strip)
    if vectors * lanes > 1:
        vectorize(sch, sch.get_loops(result.rv)[-1], lanes)
    tasks = outer if ragged else [*outer, strip]
    if style.parallel and tasks:
        sch.parallel(sch.fuse(*_enough_tasks(stage, tasks, machine)))
    sch.unroll(vector)
    sch.vectorize(lane)
    if stage.reduction_length <= 9:
        for loop in window:
            sch.unroll(loop)
    sch.decompose_reduction(stage.rv, window[0])
    if ragged:
        peel_tail(sch, strip)


def schedule_rows(group: Sequence[BlockStage], machine: CpuSpec, style: StreamingStyle) -> None:
    """Schedules a softmax, a norm or the like, so that every stage finishes a row while that row is in cache.

    The stages' loops over rows are merged into one, which may be parallel. Within a row, element-wise stages are
    vectorised, and reductions are split across the lanes.
    """
    sch, rank = group[0].sch, row_rank(group)
    nests: list[BlockStage] = []
    partials = []  # what `_split_across_lanes` returned for each reduction that it split
    for stage in group:
        if stage.reduced and (partial := _split_across_lanes(stage, machine, style)):
            partials.append(partial)
            nests.append(partial[0])
        elif not stage.reduced and len(stage.extents) > rank:
            vectorize(sch, sch.get_loops(stage.rv)[-1], _lanes(stage, machine))
        nests.append(stage)
    if rank:
        rows = [sch.fuse(*sch.get_loops(stage.rv)[:rank]) for stage in nests]
        row = sch.merge(*rows) if len(rows) > 1 else rows[0]
        if style.parallel:
            sch.parallel(row)
    for stage, depth, ragged in partials:
        loops = sch.get_loops(stage.rv)
        if ragged:
            peel_tail(sch, loops[-3])
        else:
            sch.decompose_reduction(stage.rv, loops[-2 - depth])


def _make_contiguous(stage: BlockStage, load: ir.TensorLoad, inner: int) -> None:
    """Copies a much-reused operand, such as a depthwise filter, so that it is contiguous along the axis `inner`.

    A weight is copied ahead of time.
    """
    dimension = position(stage.block.iter_vars[inner].var, load.indices)
    if (
        dimension is None
        or stage.moving_axes(load.indices)[-1:] in ([], [inner])
        or 8 * element_count(load.source) > stage.points
    ):
        return
    if sum(other.source.same_as(load.source) for other in stage.loads) == 1:
        copy = BlockStage(stage.sch, stage.sch.cache_read(stage.rv, read_index(stage, load.source), "global"))
        rotate = index_map(copy, lambda *i: [*i[:dimension], *i[dimension + 1 :], i[dimension]], len(load.indices))
        stage.sch.transform_layout(copy.rv, ("write", 0), rotate)
        prepack(copy)


def _split_across_lanes(
    stage: BlockStage, machine: CpuSpec, style: StreamingStyle
) -> tuple[BlockStage, int, bool] | None:
    """Splits a reduction so that each lane has a partial result, which the original stage then combines.

    Returns the stage of partial results, its number of reduction loops, and whether its last vector is incomplete.
    Returns None, and changes nothing, if the reduction does not suit this.
    """
    sch, lanes = stage.sch, _lanes(stage, machine)
    extent, depth = stage.extents[stage.reduced[-1]], len(stage.reduced)
    # Lanes would change which of several equal elements an argmax finds.
    if extent < 2 * lanes or len(stage.block.writes) > 1 or not reduces_contiguously(stage):
        return None
    # A run-time length may be shorter than a vector, and the lanes beyond it would never be initialised.
    if not isinstance(stage.block.iter_vars[stage.reduced[-1]].dom.extent, tirx.IntImm):
        return None
    total = stage.reduction_length
    vectors = largest_divisor(extent // lanes, min(style.vectors, total // (16 * lanes))) if extent % lanes == 0 else 1
    loops = sch.get_loops(stage.rv)
    sch.reorder(*(loops[axis] for axis in stage.spatial + stage.reduced))
    _, slot = sch.split(loops[stage.reduced[-1]], [None, vectors * lanes])
    partial = BlockStage(sch, sch.rfactor(slot, len(stage.output.shape)))
    vector, lane = sch.split(sch.get_loops(partial.rv)[-1], [vectors, lanes])
    sch.unroll(vector)
    sch.vectorize(lane)
    return partial, depth, extent % lanes != 0


def _lanes(stage: BlockStage, machine: CpuSpec) -> int:
    return machine.lanes(item_bytes(stage.output))


def _output_axis(stage: BlockStage) -> int:
    """Returns the axis along which the output is contiguous."""
    extents = stage.extents
    axes = [axis for axis in stage.axes_in([r.min for r in stage.block.writes[0].region]) if extents[axis] > 1]
    return axes[-1] if axes else stage.spatial[-1]


def _transposed_axis(stage: BlockStage, inner: int) -> int | None:
    """Returns the axis along which an input is contiguous, if `inner`, the output's axis, strides through that input.

    Returns None if there is none, or if either extent is not a multiple of four.
    """
    extents = stage.extents
    for load in stage.loads:
        axes = [axis for axis in stage.axes_in(load.indices) if extents[axis] > 1]
        if inner in axes and inner not in stage.axes_in(load.indices[-1]) and axes[-1] != inner:
            return axes[-1] if extents[inner] % 4 == 0 and extents[axes[-1]] % 4 == 0 else None
    return None


def _is_padding_of_whole_vectors(stage: BlockStage) -> bool:
    """Says whether the stage is a copy, or a padding whose condition is the same for all the lanes of a vector."""
    is_padding = stage.is_padding or _is_seldom_read_widening(stage)
    return stage.is_copy or (is_padding and _output_axis(stage) not in stage.axes_in(stage.block.body.value.args[0]))


def _is_seldom_read_widening(stage: BlockStage) -> bool:
    """Says whether the stage pads and widens for a strided window, for which storing costs more than widening again."""
    value = stage.block.body.value
    if not (isinstance(value, ir.Call) and value.op.name.endswith("if_then_else")):
        return False
    _, inside, outside = value.args
    widens = isinstance(without_casts(inside), ir.TensorLoad) and isinstance(outside, tirx.FloatImm)
    return widens and sum(consumer.points for consumer in stage.consumers()) <= 3 * stage.points


def _enough_tasks(stage: BlockStage, loops: Sequence[LoopRV], machine: CpuSpec) -> Sequence[LoopRV]:
    """Returns the fewest leading loops that give each core 16 tasks, since fusing more only adds index arithmetic."""
    tasks = 1
    for count, loop in enumerate(loops, 1):
        tasks *= nominal(stage.sch.get(loop).extent)
        if tasks >= 16 * machine.cores:
            return loops[:count]
    return loops
