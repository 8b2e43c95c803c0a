"""Loop idioms shared by the CPU rules."""

from tvm.s_tir import Schedule
from tvm.s_tir.schedule import LoopRV


def peel_tail(sch: Schedule, loop: LoopRV) -> None:
    """Has lowering split off the iterations that need a bounds check, so that the others run without one."""
    sch.annotate(loop, "pragma_loop_partition_hint", 1)


def vectorize(sch: Schedule, loop: LoopRV, lanes: int, *, ragged: bool = False) -> LoopRV:
    """Runs a loop one register at a time and returns the loop over registers.

    `ragged` says that the body is already under a bounds check on this loop.
    """
    extent = int(sch.get(loop).extent)
    while lanes > extent:
        lanes //= 2
    outer, lane = sch.split(loop, [None, lanes])
    if lanes > 1:
        sch.vectorize(lane)
    if ragged or extent % lanes:
        peel_tail(sch, outer)
    return outer
