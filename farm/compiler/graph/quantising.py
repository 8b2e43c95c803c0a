"""Joins the steps that quantise each row of an activation, and the norm before them, into one kernel for a CPU.

Such a kernel has several results: the integers, each row's scale, and the floats if a residual sum reads them too.
`templates/row_passes.py` writes its loops, in which a row stays in L1 from the first step to the last.
"""

import math
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

import torch

from farm.compiler.graph.kernel import FusedKernel, Step, operands_of
from farm.compiler.graph.nodes import Node, View

Matrix = tuple[Any, int]  # the number of rows, which may be a run-time size, and their length

_ROW_OPERATORS = ("layer_norm", "sum", "mean", "amax", "amin")
_FLOATS = (torch.float32, torch.bfloat16, torch.float16)
_DTYPES = {*_FLOATS, torch.int8, torch.uint8, torch.int32}
_LENGTHS = range(2, 2**15 + 1)  # the partial sums of a longer row would lose too many bits in float32
_MOST_NODES = 64


def with_quantising_joined(steps: Sequence[Step], outputs: Collection[Node]) -> list[Step]:
    """Returns steps that compute the same `outputs`. The nodes that it joins are changed in place, into matrices."""
    steps = list(steps)
    for last in [step for step in steps if isinstance(step, FusedKernel) and step.output.name == "quantize"]:
        place = steps.index(last)
        earlier, later = steps[:place], steps[place + 1 :]
        if not (matrix := _reduced_matrix(last, earlier)) or not _fits(last, matrix):
            continue
        group = _with_producers(last, earlier, matrix)
        read_later = {*outputs, *(node for step in later for node in _read_by(step))}
        if also_stored := tuple(kernel.output for kernel in group[:-1] if kernel.output in read_later):
            nodes = tuple(node for kernel in group for node in kernel.nodes)
            for node in nodes:
                reshaped = _as_matrix(node, matrix)
                assert reshaped
                node.args, node.shape = reshaped.args, reshaped.shape
            steps = [*(x for x in earlier if x not in group), FusedKernel(nodes, also_stored=also_stored), *later]
    return steps


def _read_by(step: Step) -> set[Node]:
    return {view.node for view in operands_of(step)}


def _reduced_matrix(last: FusedKernel, earlier: Sequence[Step]) -> Matrix | None:
    """Returns the rows of the nearest reduction that leads to the kernel, if they are as large as its result."""
    needed = _read_by(last)
    for step in reversed(earlier):
        if isinstance(step, FusedKernel) and step.output in needed and not step.is_product:
            if row := next((node for node in step.nodes if node.kind == "row"), None):
                rows, length = math.prod(row.shape[:-1]), row.args[0].shape[-1]
                fits = isinstance(length, int) and length in _LENGTHS and rows * length == last.output.size
                return (rows, length) if fits else None
            needed |= _read_by(step)
    return None


def _with_producers(last: FusedKernel, earlier: Sequence[Step], matrix: Matrix) -> list[FusedKernel]:
    """Returns, in order, the kernel and those that lead to it, work on the same rows, and can wait until it runs."""
    group, needed = [last], _read_by(last)
    read_between: set[Node] = set()
    for step in reversed(earlier):
        if isinstance(step, FusedKernel) and step.output in needed - read_between and _can_feed(step, group, matrix):
            group.insert(0, step)
            needed |= _read_by(step)
        else:
            read_between |= _read_by(step)
    return group


def _can_feed(kernel: FusedKernel, group: Sequence[FusedKernel], matrix: Matrix) -> bool:
    """Says whether the kernel can join the group, which must read each row of its result only for that same row."""
    readers = [node for member in group for node in member.nodes]
    has_room = len(readers) + len(kernel.nodes) <= _MOST_NODES and not kernel.also_stored
    return has_room and _fits(kernel, matrix) and _reads_own_rows(readers, [kernel.output], matrix)


def _fits(kernel: FusedKernel, matrix: Matrix) -> bool:
    is_shaped = all(_as_matrix(node, matrix) for node in kernel.nodes)
    return is_shaped and _reads_own_rows(kernel.nodes, kernel.nodes, matrix)


def _reads_own_rows(readers: Sequence[Node], sources: Sequence[Node], matrix: Matrix) -> bool:
    for reader in filter(None, (_as_matrix(node, matrix) for node in readers)):
        for view in (x for x in reader.operands() if x.node in sources):
            strides = (1, 0) if view.node.size == matrix[0] else (matrix[1], 1)
            if view != View.of(view.node, reader.shape if reader.kind == "pointwise" else matrix, strides):
                return False
    return True


def _as_matrix(node: Node, matrix: Matrix) -> Node | None:
    """Returns a copy of the node as this matrix, or as one value for each row. Returns None if it is neither."""
    rows, length = matrix
    views = node.operands()
    if not views or node.size not in (rows, rows * length) or {node.dtype, *(x.dtype for x in views)} - _DTYPES:
        return None
    shape = (rows, 1) if node.size == rows else matrix
    if node.kind == "pointwise":
        args = tuple(_along_rows(x, shape) if isinstance(x, View) else x for x in node.args)
        reshaped = replace(node, args=args, shape=shape)
        return reshaped if len(reshaped.operands()) == len(views) else None
    if node.kind != "row" or node.name not in _ROW_OPERATORS or node.dtype not in _FLOATS:
        return None
    source, *rest = node.args
    if source.shape[-1] != length or not (source := _along_rows(source, matrix)):
        return None
    return replace(node, args=(source, *(rest if node.name == "layer_norm" else [(1,)])), shape=shape)


def _along_rows(view: View, shape: Matrix) -> View | None:
    """Returns the view in that shape, unless that takes a copy or leaves gaps within a row."""
    reshaped = view.reshaped(shape)
    return reshaped if reshaped and reshaped.strides[1] in (0, 1) else None
