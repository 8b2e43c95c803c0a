"""Describes the stages of a function, what they access, and which of them are worth inlining.

A stage is one TVM block: the statement that computes a buffer, with an iterator for each of its axes. A spatial axis
runs over the output, and a reduced axis over the terms of one output element.
"""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import tvm_ffi
from tvm import ir, s_tir, tirx
from tvm.s_tir import Schedule, ScheduleError
from tvm.s_tir.schedule import SBlockRV
from tvm.sym import Analyzer

from farm.compiler.tir.dataflow import find

# Inlining copies an expression into each use, and polynomial approximations use their argument dozens of times.
MAX_INLINED_OPERATIONS = 4000
ARITHMETIC = (tirx.Add, tirx.Sub, tirx.Mul, tirx.Min, tirx.Max, tirx.Cast, tirx.Select)


def position(item: Any, items: Sequence[Any]) -> int | None:
    """Returns the item's index, or None. It compares by identity, since == on IR nodes builds an expression."""
    return next((n for n, other in enumerate(items) if other.same_as(item)), None)


def item_bytes(buffer: ir.Var) -> int:
    return max(1, buffer.dtype.bits // 8)


def nominal(extent: Any) -> int:
    """Returns a fixed extent, or a stand-in for one that is known only at run time.

    The stand-in is a prime times whatever always divides the extent. It only steers choices: TVM adds a bounds check to
    a split that may leave a remainder, and refuses a transformation that needs the true extent.
    """
    if isinstance(extent, tirx.IntImm):
        return int(extent)
    multiples = Analyzer().modular_set(extent)
    return 61 * math.gcd(int(multiples.coeff), int(multiples.base))


def element_count(buffer: ir.Var) -> int:
    return math.prod(map(nominal, buffer.shape))


@dataclass(frozen=True)
class BlockStage:
    """Refers to one block of a schedule, and answers questions about it.

    An axis is the position of one of the block's iterators. Each property reads the schedule as it is now, so it may
    change with a transformation.
    """

    sch: Schedule
    rv: SBlockRV

    @property
    def block(self) -> s_tir.SBlock:
        return self.sch.get(self.rv)

    @property
    def extents(self) -> list[int]:
        return [nominal(iterator.dom.extent) for iterator in self.block.iter_vars]

    @property
    def points(self) -> int:
        """Returns how many times the block's body runs."""
        return math.prod(self.extents)

    @property
    def most_points(self) -> float:
        """Returns `points`, or infinity if an extent is known only at run time."""
        is_fixed = all(isinstance(iterator.dom.extent, tirx.IntImm) for iterator in self.block.iter_vars)
        return self.points if is_fixed else math.inf

    @property
    def spatial(self) -> list[int]:
        return [n for n, it in enumerate(self.block.iter_vars) if it.iter_type == tirx.IterVar.DataPar]

    @property
    def reduced(self) -> list[int]:
        return [n for n, it in enumerate(self.block.iter_vars) if it.iter_type == tirx.IterVar.CommReduce]

    @property
    def reduction_length(self) -> int:
        """Returns the number of terms in each output element, which is 1 if nothing is reduced."""
        extents = self.extents
        return math.prod(extents[axis] for axis in self.reduced)

    @property
    def output(self) -> ir.Var:
        return self.block.writes[0].source

    @property
    def loads(self) -> list[ir.TensorLoad]:
        """Returns the loads of buffers other than the block's own accumulators."""
        written = [region.source for region in self.block.writes]
        return [load for load in find(self.block.body, ir.TensorLoad) if position(load.source, written) is None]

    @property
    def is_elementwise(self) -> bool:
        return isinstance(self.block.body, tirx.BufferStore) and len(self.spatial) == len(self.block.iter_vars)

    @property
    def is_copy(self) -> bool:
        """Says whether the block only moves or converts elements."""
        return self.is_elementwise and isinstance(without_casts(self.block.body.value), ir.TensorLoad)

    @property
    def is_padding(self) -> bool:
        """Says whether the block copies under a condition, and otherwise writes a constant."""
        value = self.block.body.value if self.is_elementwise else None
        while isinstance(value, ir.Call) and value.op.name.endswith("if_then_else"):
            if not isinstance(value.args[2], tirx.FloatImm | tirx.IntImm):
                return False
            value = value.args[1]
        return isinstance(value, ir.TensorLoad) and not self.is_copy

    def axes_in(self, node: Any) -> list[int]:
        """Returns the axes that an expression mentions, in order of appearance."""
        variables = [iterator.var for iterator in self.block.iter_vars]
        axes = (position(variable, variables) for variable in find(node, ir.Var))
        return list(dict.fromkeys(axis for axis in axes if axis is not None))

    def moving_axes(self, indices: Sequence[Any]) -> list[int]:
        """Returns the axes that these indices still mention once they are simplified, outermost first."""
        analyzer = Analyzer()
        for iterator in self.block.iter_vars:
            analyzer.bind(iterator.var, iterator.dom)
        return self.axes_in([analyzer.simplify(index) for index in indices])

    def producers(self) -> list["BlockStage"]:
        return [BlockStage(self.sch, rv) for rv in self.sch.get_producers(self.rv)]

    def consumers(self) -> list["BlockStage"]:
        return [BlockStage(self.sch, rv) for rv in self.sch.get_consumers(self.rv)]


def without_casts(value: Any) -> Any:
    while isinstance(value, tirx.Cast):
        value = value.value
    return value


def main_function(sch: Schedule) -> tirx.PrimFunc:
    return sch.mod["main"]


def stages(sch: Schedule) -> list[BlockStage]:
    """Returns the function's top-level blocks in order. Raises ScheduleError if it has none."""
    root = sch.get_sblock(main_function(sch).body.block.name_hint)
    if not (blocks := sch.get_child_blocks(root)):
        raise ScheduleError("the function has no blocks")
    return [BlockStage(sch, rv) for rv in blocks]


def is_plain(stage: BlockStage) -> bool:
    """Says whether the block is alone in a nest of serial loops, one for each iterator, as TE writes them.

    Schedules take such a stage to be unscheduled, and count on loop n being axis n.
    """
    loops = [stage.sch.get(loop) for loop in stage.sch.get_loops(stage.rv)]
    if not loops or any(loop.kind != tirx.ForKind.SERIAL for loop in loops):
        return False
    realize = loops[0]
    while isinstance(realize, tirx.For):
        realize = realize.body
    return (
        isinstance(realize, s_tir.SBlockRealize)
        and isinstance(realize.predicate, tirx.IntImm)
        and len(loops) == len(realize.iter_values) == len(stage.spatial) + len(stage.reduced)
        and all(loop.loop_var.same_as(value) for loop, value in zip(loops, realize.iter_values, strict=True))
        and not find(stage.block.body, (tirx.For, s_tir.SBlock))
    )


def allow_in_place(stage: BlockStage) -> None:
    """Hides from TVM that the block reads its own output, if each element reads only itself.

    TVM would otherwise refuse to run the block in parallel.
    """
    block = stage.block
    own = [n for n, region in enumerate(block.reads) if region.source.same_as(stage.output)]
    loads = [load for load in find(block.body, ir.TensorLoad) if load.source.same_as(stage.output)]
    variables = [iterator.var for iterator in block.iter_vars]
    if own and all(tvm_ffi.structural_equal(access.indices, variables) for access in (block.body, *loads)):
        stage.sch.unsafe_hide_buffer_access(stage.rv, "read", own)


def try_inline(stage: BlockStage) -> bool:
    with suppress(ScheduleError):
        stage.sch.compute_inline(stage.rv)
        return True
    return False


def inline_cheap_stages(sch: Schedule, *, recompute: bool = False) -> None:
    """Merges element-wise stages into their consumers. Only with `recompute` does it do so where that repeats work."""
    for stage in reversed(stages(sch)):
        if stage.is_elementwise and is_plain(stage) and _worth_inlining(stage, recompute):
            try_inline(stage)


def absorb_epilogue(stage: BlockStage) -> None:
    """Merges the chain of element-wise consumers that follows an element-wise stage into it."""
    while len(consumers := stage.consumers()) == 1:
        (consumer,) = consumers
        if not (consumer.is_elementwise and is_plain(consumer) and consumer.points == element_count(stage.output)):
            return
        # The merged block runs in this one's place, where another producer may not have run yet.
        order = [other.block for other in stages(stage.sch)]
        if max(position(p.block, order) or 0 for p in consumer.producers()) != position(stage.block, order):
            return
        try:
            stage.sch.reverse_compute_inline(consumer.rv)
        except ScheduleError:
            return


def _worth_inlining(stage: BlockStage, recompute: bool) -> bool:
    consumers = stage.consumers()
    if not consumers or not all(is_plain(consumer) for consumer in consumers):
        return False
    value = stage.block.body.value
    operations, costly = len(find(value, ARITHMETIC)), bool(find(value, (ir.Call, tirx.Div)))
    evaluations = 0
    for consumer in consumers:
        uses = [load for load in consumer.loads if load.source.same_as(stage.output)]
        if len(uses) * operations > MAX_INLINED_OPERATIONS:
            return False
        widens = stage.is_copy and item_bytes(stage.output) > item_bytes(stage.loads[0].source)
        if consumer.reduced and consumer.points > stage.points and not (widens or (recompute and stage.is_padding)):
            return False  # it is an operand of a product or a window, and that consumer's schedule places it
        evaluations += consumer.points * len({tvm_ffi.structural_hash(use.indices) for use in uses})
    return recompute or evaluations <= stage.points or stage.is_copy or (operations <= 2 and not costly)
