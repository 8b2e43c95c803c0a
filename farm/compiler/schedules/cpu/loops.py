"""Vectorises loops, and peels off their tails, for all the CPU schedules."""

from collections.abc import Sequence
from typing import Any

from tvm import ir, s_tir, tirx
from tvm.s_tir import Schedule
from tvm.s_tir.schedule import LoopRV

from farm.compiler.schedules.stages import main_function, nominal, position
from farm.compiler.tir.dataflow import find

_COMPARISONS = (tirx.LT, tirx.LE, tirx.GT, tirx.GE, tirx.EQ, tirx.NE)


def can_peel(sch: Schedule, loop: LoopRV) -> bool:
    """Says whether `peel_tail` works on this loop. TVM loses its hint when it narrows a 64-bit loop."""
    return str(sch.get(loop).loop_var.ty.dtype) == "int32"


def peel_tail(sch: Schedule, loop: LoopRV) -> None:
    """Has lowering split off the iterations that need a bounds check, so that the others run without one."""
    if not _has_cuts_in_any_order(sch, loop):
        sch.annotate(loop, "pragma_loop_partition_hint", 1)


def _has_cuts_in_any_order(sch: Schedule, loop: LoopRV) -> bool:
    """Says whether the loop's body compares its position, as a padding does, and a run-time size decides a bound.

    TVM cuts the loop at each comparison too, and takes it that every cut lies within the loop. One that lies beyond a
    short row would have the kernel write past that row, with no bounds check.
    """
    statement, sizes = sch.get(loop), [x for x in main_function(sch).params if isinstance(x.ty, ir.PrimType)]

    def mentions(node: Any, variables: Sequence[ir.Var]) -> bool:
        return any(position(x, variables) is not None for x in find(node, ir.Var))

    for realize in find(statement, s_tir.SBlockRealize) if sizes else ():
        bindings = zip(realize.block.iter_vars, realize.iter_values, strict=True)
        moving = [axis.var for axis, value in bindings if mentions(value, [statement.loop_var])]
        tests = [
            x for x in find(realize.block.body, _COMPARISONS) if not find(x, ir.TensorLoad) and mentions(x, moving)
        ]
        if tests and mentions([realize.predicate, *tests], sizes):
            return True
    return False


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
