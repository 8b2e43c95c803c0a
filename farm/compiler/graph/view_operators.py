"""Applies PyTorch's view operators where sizes are known only at run time, so that no meta tensor can do it."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

from farm.compiler.graph.nodes import Shape, View
from farm.compiler.graph.sizes import UndecidedSizeError

_NO_END = 2**62  # ATen ends an open slice at the largest integer


def symbolic_view(name: str, x: View, args: Sequence[Any], shapes: Sequence[Shape]) -> View | list[View]:
    """Returns what the ATen operator of that name makes of `x`. `shapes` are those of its results, as traced.

    `args` are its other arguments, with the defaults filled in. Raises UndecidedSizeError if the place of a result
    depends on the sizes in a way that no polynomial expresses.
    """
    match name:
        case "alias" | "detach" | "lift_fresh":
            return x
        case "permute":
            return x.permute([axis % len(x.shape) for axis in args[0]])
        case "t" | "transpose":
            order, (a, b) = list(range(len(x.shape))), args or (0, -1)
            order[a], order[b] = order[b], order[a]
            return x.permute(order)
        case "expand":
            return x.expand(shapes[0])
        case "squeeze" | "unsqueeze" if reshaped := x.reshaped(shapes[0]):
            return reshaped
        case "select":
            axis, index = args
            return _selected(x, axis, index if index >= 0 else x.shape[axis] + index)
        case "unbind":
            return [_selected(x, args[0], index) for index in range(len(shapes))]
        case "slice":
            axis, start, end, step = args
            length = shapes[0][axis]
            return x.narrow(axis, _slice_start(x.shape[axis], start, end, step, length), length, step)
        case "split" | "split_with_sizes" | "unsafe_split" | "unsafe_split_with_sizes":
            lengths = [shape[args[1]] for shape in shapes]
            starts = accumulate(lengths[:-1], initial=0)
            return [x.narrow(args[1], start, length) for start, length in zip(starts, lengths, strict=True)]
    raise UndecidedSizeError(f"{name} takes fixed sizes")


def _selected(x: View, axis: int, index: int) -> View:
    axis %= len(x.shape)
    row = x.narrow(axis, index, 1)
    shape, strides = ((*each[:axis], *each[axis + 1 :]) for each in (row.shape, row.strides))
    return View(x.node, shape, strides, row.offset)


def _slice_start(extent: int, start: int | None, end: int | None, step: int, length: int) -> int:
    """Returns where a slice of that length begins. A start before the first element stands for the first."""
    if step == 1 and (end is None or (isinstance(end, int) and end >= _NO_END)):
        return extent - length
    if start is None or start >= 0:
        return start or 0
    return max(0, extent + start)
