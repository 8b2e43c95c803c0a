"""Holds the schedule families for CUDA. `FAMILIES` lists them from the most ambitious to the one that does nothing."""

from tvm import tirx
from tvm.s_tir import Schedule, ScheduleError
from tvm.s_tir.schedule import LoopRV, SBlockRV
from tvm.target import Target

from farm.compiler.schedules.alternatives import Alternatives, ScheduleFamily
from farm.compiler.schedules.contraction import match, separate_groups
from farm.compiler.schedules.cuda import matmul, staging, tensor_core
from farm.compiler.schedules.cuda.streaming import fits_one_block, schedule_map, schedule_rows, schedule_window
from farm.compiler.schedules.cuda.threads import WARP, bind_grid
from farm.compiler.schedules.rows import row_group
from farm.compiler.schedules.stages import (
    BlockStage,
    element_count,
    inline_cheap_stages,
    is_plain,
    main_function,
    stages,
)
from farm.compiler.tir.dataflow import find


def on_tensor_cores(sch: Schedule, target: Target, alternatives: Alternatives) -> None:
    """Tiles each contraction that is worth it, on tensor cores where they take its dtypes. The rest is `streamed`."""
    _tile_contractions(sch, target, alternatives, tensor_cores=True)


def on_cuda_cores(sch: Schedule, target: Target, alternatives: Alternatives) -> None:
    """Does what `on_tensor_cores` does without tensor cores, for a function on which that fails."""
    _tile_contractions(sch, target, alternatives, tensor_cores=False)


def streamed(sch: Schedule, target: Target, alternatives: Alternatives) -> None:
    """Schedules each stage that has no threads yet as memory-bound. The members differ in their threads per block."""
    inline_cheap_stages(sch, recompute=True)
    threads = alternatives.pick([None, 128, 256, 64, 512, 32, 1024])  # None leaves the number to each schedule
    rest = _unbound(sch)
    while rest:
        stage, group = rest[0], row_group(rest)
        while group and not fits_one_block(group):
            group = row_group(group[:-1])
        if not is_plain(stage):
            _bind_any(stage)
        elif group and max(member.reduction_length for member in group) >= WARP // 2:
            schedule_rows(group, threads)
        elif stage.is_elementwise:
            schedule_map(stage, threads)
        elif stage.reduction_length >= max(256, element_count(stage.output) // 2):
            schedule_rows([stage], threads)  # strided, but too few outputs to give each just one thread
        elif stage.spatial and len(stage.block.writes) == 1:
            schedule_window(stage, threads)
        else:
            _bind_any(stage)
        rest = _unbound(sch)


def thread_per_output(sch: Schedule, target: Target, alternatives: Alternatives) -> None:
    """Gives each output element of each stage a thread, and inlines nothing. It needs no static shape."""
    while rest := _unbound(sch):
        _bind_any(rest[0])


def as_written(sch: Schedule, target: Target, alternatives: Alternatives) -> None:
    """Leaves a function that binds its own threads as it is, and refuses any other."""
    # Without this check, TVM may build host code that dereferences device pointers.
    if not _binds_threads(main_function(sch).body):
        raise ScheduleError("the function binds no threads")


def _tile_contractions(sch: Schedule, target: Target, alternatives: Alternatives, *, tensor_cores: bool) -> None:
    inline_cheap_stages(sch)
    tiled = False
    for stage in [stage for stage in stages(sch) if stage.reduced]:
        separate_groups(stage)
        if (contraction := match(stage)) and staging.suits(contraction):
            backend = tensor_core if tensor_cores and tensor_core.suits(contraction, target) else matmul
            backend.schedule_matmul(contraction, target, alternatives)
            tiled = True
    # With a matmul in the function, the family varies that alone.
    streamed(sch, target, Alternatives(0) if tiled else alternatives)


def _unbound(sch: Schedule) -> list[BlockStage]:
    """Returns the stages whose loops are not bound to threads yet."""
    return [stage for stage in stages(sch) if not _binds_threads(sch.get(_outermost(stage)))]


def _binds_threads(statement: tirx.Stmt) -> bool:
    loops = (loop.kind == tirx.ForKind.THREAD_BINDING for loop in find(statement, tirx.For))
    return any(loops) or any(attribute.attr_key == "thread_extent" for attribute in find(statement, tirx.AttrStmt))


def _outermost(stage: BlockStage) -> LoopRV | SBlockRV:
    """Returns the stage's outermost loop, or the block itself if it has no loops."""
    return next(iter(stage.sch.get_loops(stage.rv)), stage.rv)


def _bind_any(stage: BlockStage) -> None:
    """Gives each output of a plain stage a thread, and runs any other stage in a single thread."""
    if not (is_plain(stage) and stage.spatial):
        _bind_one_thread(stage)
        return
    loops = stage.sch.get_loops(stage.rv)
    stage.sch.reorder(*(loops[axis] for axis in stage.spatial + stage.reduced))
    bind_grid(stage.sch, [loops[axis] for axis in stage.spatial])


def _bind_one_thread(stage: BlockStage) -> None:
    stage.sch.bind(stage.sch.add_unit_loop(_outermost(stage)), "threadIdx.x")


FAMILIES: tuple[ScheduleFamily, ...] = (on_tensor_cores, on_cuda_cores, streamed, thread_per_output, as_written)
