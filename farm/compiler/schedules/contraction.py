"""Recognises sums of products (matmuls, convolutions, einsums) and rewrites them as one batched matmul.

The CPU and CUDA schedules then have only that one form to tile.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from tvm import ir, tirx

from farm.compiler.schedules.stages import (
    BlockStage,
    absorb_epilogue,
    element_count,
    is_plain,
    main_function,
    position,
    stages,
    try_inline,
    without_casts,
)
from farm.compiler.tir.dataflow import find
from farm.compiler.tir.packing import PACKING_ANNOTATION


@dataclass(frozen=True)
class Contraction:
    """Describes a stage as a sum of products, by sorting its axes into four groups.

        out[batch, rows, columns] += left[batch, rows, depth] * right[batch, columns, depth]

    A convolution's rows are its output pixels, its columns are its filters, and its depth is the window and the input
    channels. Axes of extent 1 belong to no group.
    """

    stage: BlockStage
    left: ir.TensorLoad
    right: ir.TensorLoad
    batch: list[int]
    rows: list[int]
    columns: list[int]
    depth: list[int]

    def extent(self, axes: Sequence[int]) -> int:
        """Returns the product of the extents of a group of axes."""
        extents = self.stage.extents
        return math.prod(extents[axis] for axis in axes)

    def transposed(self) -> "Contraction":
        """Returns the same contraction with its operands swapped, and so its rows and columns too."""
        return replace(self, left=self.right, right=self.left, rows=self.columns, columns=self.rows)

    def runs_along(self, load: ir.TensorLoad, axes: Sequence[int]) -> bool:
        """Says whether the operand is contiguous in memory along the innermost of these axes."""
        moving = [index for index, n in zip(load.indices, load.source.shape, strict=True) if int(n) > 1]
        return bool(axes and moving) and axes[-1] in self.stage.axes_in(moving[-1])


@dataclass(frozen=True)
class StagedMatmul:
    """Holds the four stages that `as_matmul` makes of a contraction.

    `product` runs over the axes (batch, row, column, *depth). `left` and `right` are staging blocks: each copies an
    operand into a buffer that is indexed by the axes that it depends on, in that order. `result` reads the sums and
    applies the epilogue. A schedule inlines each copy, or places it where it packs a panel or fills shared memory.
    """

    product: BlockStage
    left: BlockStage
    right: BlockStage
    result: BlockStage


def match(stage: BlockStage) -> Contraction | None:
    """Returns the stage as a contraction, or None if it is not one.

    Either operand can be the right one. In order of importance, the right one should have four columns or more, be a
    weight, not be read through a sliding window, and supply the output's innermost axis.
    """
    operands = _operands(stage)
    if operands is None:
        return None
    extents = stage.extents
    left, right, out = (stage.moving_axes(access.indices) for access in (*operands, stage.block.body))
    depth = [axis for axis in stage.reduced if extents[axis] > 1]
    if not depth or set(out) | set(depth) != set(left) | set(right) or not set(depth) <= set(left) & set(right):
        return None
    found = Contraction(
        stage,
        *operands,
        batch=[axis for axis in out if axis in left and axis in right],
        rows=[axis for axis in out if axis not in right],
        columns=[axis for axis in out if axis not in left],
        depth=depth,
    )
    if not found.rows and not found.columns:
        return None

    def preference(c: Contraction) -> tuple[bool, ...]:
        plain = all(len(set(stage.axes_in(index)) - set(c.batch)) <= 1 for index in c.right.indices)
        return c.extent(c.columns) >= 4, is_weight(stage, c.right.source), plain, out[-1] in c.columns

    found = max(found, found.transposed(), key=preference)
    # Reducing in the left operand's memory order keeps its reads sequential; the right one can be repacked.
    return replace(found, depth=[axis for axis in stage.moving_axes(found.left.indices) if axis in depth])


def separate_groups(stage: BlockStage) -> None:
    """Splits the channel axis of a grouped convolution into the group and the channel within it.

    The group is then a batch axis for `match`. Groups of fewer than four filters, and other stages, are left alone.
    """
    if _operands(stage) is None:
        return
    variables = [iterator.var for iterator in stage.block.iter_vars]
    for division in find(stage.block.body.value, tirx.FloorDiv):
        axis = position(division.a, variables)
        if axis in stage.spatial and isinstance(division.b, tirx.IntImm):
            width, extent = int(division.b), stage.extents[axis]
            if 4 <= width < extent and extent % width == 0:
                _split_axis(stage, axis, width)
                return


def is_weight(stage: BlockStage, buffer: ir.Var) -> bool:
    """Says whether the buffer may be packed ahead of time: it is a layout-free parameter that just one block reads."""
    func = main_function(stage.sch)
    if position(buffer, func.params) not in [int(n) for n in func.attrs.get("layout_free_buffers", ())]:
        return False
    readers = [s for s in stages(stage.sch) if position(buffer, [r.source for r in s.block.reads]) is not None]
    return len(readers) == 1


def as_matmul(c: Contraction, *, flat_depth: bool, multiples: Sequence[int]) -> StagedMatmul:
    """Rewrites the contraction as a staged matmul, with one loop each for the batch, the rows and the columns.

    The depth becomes one loop if `flat_depth`, and otherwise keeps a loop for each axis. The row, the column and the
    innermost depth are padded with zeros to the given `multiples`.
    """
    sch, product, extents = c.stage.sch, c.stage, c.stage.extents
    groups = [c.batch, c.rows, c.columns, *([c.depth] if flat_depth else [[axis] for axis in c.depth])]

    def flatten(*axes: Any) -> list[Any]:
        flat = []
        for group in groups:
            index = axes[group[0]] if group else tirx.const(0, axes[0].ty.dtype)
            for axis in group[1:]:
                index = index * extents[axis] + axes[axis]
            flat.append(index)
        return flat

    sch.transform_block_layout(product.rv, index_map(product, flatten, len(extents)))
    left, right = (
        BlockStage(sch, sch.reindex(product.rv, ("read", read_index(product, x.source)))) for x in (c.left, c.right)
    )
    result = BlockStage(sch, sch.reindex(product.rv, ("write", 0)))
    absorb_epilogue(result)
    padding = [1, multiples[0], multiples[1], *[1] * (len(groups) - 4), multiples[2]]
    padding = [multiple if group else 1 for multiple, group in zip(padding, groups, strict=True)]
    if any(extent % multiple for extent, multiple in zip(product.extents, padding, strict=True)):
        sch.pad_einsum(product.rv, padding)
        left, right = _padded(left, product), _padded(right, product)
        (unpad,) = product.consumers()
        if not unpad.block.same_as(result.block):
            sch.compute_inline(unpad.rv)
    return StagedMatmul(product, left, right, result)


def inline_producers(stage: BlockStage, only: Callable[[BlockStage], bool] = lambda _: True) -> None:
    """Inlines the element-wise stages that feed this stage alone and that `only` accepts, and then theirs in turn."""
    while any(
        p.is_elementwise and is_plain(p) and len(p.consumers()) == 1 and only(p) and try_inline(p)
        for p in stage.producers()
    ):
        pass


def prepack(stage: BlockStage) -> bool:
    """Marks a staging block to run once, ahead of time, and returns whether it did.

    The block must read nothing but a weight, and keep its dtype.
    """
    reads = stage.block.reads
    if len(reads) != 1 or not is_weight(stage, reads[0].source) or reads[0].source.dtype != stage.output.dtype:
        return False
    stage.sch.annotate(stage.rv, PACKING_ANNOTATION, True)
    return True


def read_index(stage: BlockStage, buffer: ir.Var) -> int:
    """Returns the buffer's position among those that the stage reads, by which TVM's instructions name it."""
    index = position(buffer, [region.source for region in stage.block.reads])
    assert index is not None
    return index


def index_map(stage: BlockStage, mapping: Callable[..., Sequence[Any]], rank: int) -> tirx.IndexMap:
    """Makes an IndexMap of `rank` indices, in the integer dtype of the stage's iterators."""
    return tirx.IndexMap.from_func(mapping, ndim=rank, index_dtype=str(stage.block.iter_vars[0].var.ty.dtype))


def _operands(stage: BlockStage) -> tuple[ir.TensorLoad, ir.TensorLoad] | None:
    """Returns the two loads of a plain stage that computes `out += a * b`, apart from casts, or else None."""
    store = stage.block.body
    if not stage.reduced or stage.block.init is None or not isinstance(store, tirx.BufferStore) or not is_plain(stage):
        return None
    if not isinstance(store.value, tirx.Add) or element_count(store.buffer) * stage.reduction_length != stage.points:
        return None
    for total, term in ((store.value.a, store.value.b), (store.value.b, store.value.a)):
        term = without_casts(term)
        if isinstance(total, ir.TensorLoad) and total.source.same_as(store.buffer) and isinstance(term, tirx.Mul):
            a, b = without_casts(term.a), without_casts(term.b)
            both_loads = isinstance(a, ir.TensorLoad) and isinstance(b, ir.TensorLoad)
            if both_loads and len(stage.loads) == 2 and not a.source.same_as(b.source):
                return a, b
    return None


def _split_axis(stage: BlockStage, axis: int, width: int) -> None:
    def split(*axes: Any) -> list[Any]:
        return [*axes[:axis], axes[axis] // width, axes[axis] % width, *axes[axis + 1 :]]

    stage.sch.transform_block_layout(stage.rv, index_map(stage, split, len(stage.extents)))


def _padded(staging: BlockStage, product: BlockStage) -> BlockStage:
    """Merges a staging block into the block that pads its result, if there is one, and returns the one that remains."""
    (consumer,) = staging.consumers()
    if consumer.block.same_as(product.block):
        return staging
    staging.sch.compute_inline(staging.rv)
    return consumer
