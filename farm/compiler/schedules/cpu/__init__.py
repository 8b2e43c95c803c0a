"""Holds the schedule families for CPUs. `FAMILIES` lists them from the most ambitious to the one that fits anything."""

from contextlib import suppress

from tvm.s_tir import Schedule, ScheduleError
from tvm.target import Target

from farm.compiler.schedules.alternatives import Alternatives, ScheduleFamily
from farm.compiler.schedules.contraction import match, separate_groups
from farm.compiler.schedules.cpu.machine import CpuSpec
from farm.compiler.schedules.cpu.matmul import schedule_matmul, suits
from farm.compiler.schedules.cpu.streaming import pick_style, schedule_map, schedule_rows, schedule_window
from farm.compiler.schedules.rows import reduces_contiguously, row_group
from farm.compiler.schedules.stages import inline_cheap_stages, is_plain, stages


def tiled(sch: Schedule, target: Target, alternatives: Alternatives) -> None:
    """Cuts each contraction that is worth it into register tiles, and schedules the other stages as memory-bound."""
    inline_cheap_stages(sch)
    found = False
    for stage in [stage for stage in stages(sch) if stage.reduced]:
        separate_groups(stage)
        if (contraction := match(stage)) and suits(contraction):
            schedule_matmul(contraction, target, alternatives)
            found = True
    # With a matmul in the function, the family varies that alone.
    _schedule_memory_bound(sch, CpuSpec.of(target), Alternatives(0) if found else alternatives)


def streamed(sch: Schedule, target: Target, alternatives: Alternatives) -> None:
    """Schedules every stage as memory-bound, contractions too."""
    inline_cheap_stages(sch)
    _schedule_memory_bound(sch, CpuSpec.of(target), alternatives)


def outer_parallel(sch: Schedule, target: Target, alternatives: Alternatives) -> None:
    """Runs each nest's leading loops in parallel, where TVM can prove that safe. It needs no static shape."""
    for stage in stages(sch):
        if is_plain(stage) and stage.spatial[:1] == [0]:
            leading = 2 if stage.spatial[:3] == [0, 1, 2] else 1
            with suppress(ScheduleError):
                sch.parallel(sch.fuse(*sch.get_loops(stage.rv)[:leading]))


def as_written(sch: Schedule, target: Target, alternatives: Alternatives) -> None:
    """Leaves the loops as they are."""


def _schedule_memory_bound(sch: Schedule, machine: CpuSpec, alternatives: Alternatives) -> None:
    """Schedules the stages that are still plain: first the windows, and then the groups of rows and the maps."""
    plain = [stage for stage in stages(sch) if is_plain(stage)]
    style = pick_style(sum(stage.most_points for stage in plain), machine, alternatives)
    for stage in [stage for stage in plain if stage.reduced and stage.spatial]:
        if len(stage.block.writes) == 1 and not reduces_contiguously(stage):
            schedule_window(stage, machine, style)
    rest = stages(sch)
    while rest:
        group = row_group(rest)
        if group:
            schedule_rows(group, machine, style)
        elif is_plain(rest[0]) and rest[0].is_elementwise:
            schedule_map(rest[0], machine, style)
        rest = rest[len(group) or 1 :]


FAMILIES: tuple[ScheduleFamily, ...] = (tiled, streamed, outer_parallel, as_written)
