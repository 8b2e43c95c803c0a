"""Vectorises loops, and peels off their tails, for all the CPU schedules."""

from tvm.s_tir import Schedule
from tvm.s_tir.schedule import LoopRV

from farm.compiler.schedules.stages import nominal


def can_peel(sch: Schedule, loop: LoopRV) -> bool:
    """Says whether `peel_tail` works on this loop. TVM loses its hint when it narrows a 64-bit loop."""
    return str(sch.get(loop).loop_var.ty.dtype) == "int32"


def peel_tail(sch: Schedule, loop: LoopRV) -> None:
    """Has lowering split off the iterations that need a bounds check, so that the others run without one."""
    sch.annotate(loop, "pragma_loop_partition_hint", 1)


def fitting_lanes(sch: Schedule, loop: LoopRV, lanes: int) -> int:
    """Halves `lanes` until it is no longer than the loop and, if no tail can be peeled off, divides it."""
    extent = nominal(sch.get(loop).extent)
    while lanes > extent or (extent % lanes and not can_peel(sch, loop)):
        lanes //= 2
    return lanes


def vectorize(sch: Schedule, loop: LoopRV, lanes: int, *, ragged: bool = False) -> LoopRV:
    """Splits a loop into registers and their lanes, vectorises the lanes, and returns the loop over registers.

    `ragged` says that the body is already under a bounds check on this loop.
    """
    extent = nominal(sch.get(loop).extent)
    lanes = fitting_lanes(sch, loop, lanes)
    outer, lane = sch.split(loop, [None, lanes])
    if lanes > 1:
        sch.vectorize(lane)
    if ragged or extent % lanes:
        peel_tail(sch, outer)
    return outer
