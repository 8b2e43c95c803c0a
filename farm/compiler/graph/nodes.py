"""Defines the graph, in which every result is a contiguous buffer, and every operand a strided view of one.

Reshapes, transposes, slices and broadcasts therefore cost nothing, and a layout such as NHWC is only a view. An
extent, a stride or an offset is an int, or in a graph with dynamic shapes, perhaps a `sizes.Size`.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import zip_longest
from typing import Any, Literal

import torch

from farm.compiler.graph.sizes import CallSizes, Size, SymbolValues, resolved, sizes_in, typical

Shape = tuple[int, ...]
IntPair = Sequence[int]  # a height and a width, or the padding before and after an axis
ValueOf = Callable[["Node"], Any]  # gives the buffer of an operand's node
Evaluator = Callable[[ValueOf, SymbolValues | None], Any]

# A node's kind decides what it fuses with. These strings are part of stored keys and kernels, so they must not change.
NodeKind = Literal[
    "input",  # an argument or a constant of the graph
    "pointwise",  # reads each operand at the position that it writes
    "shift",  # reads its operands at other positions, each element once: concatenation, padding
    "row",  # reduces along the last axis
    "anchor",  # a product, a window or another reduction, whose kernel also computes its pointwise consumers
    "attention",  # the whole of attention, which fuses with nothing
    "lookup",  # reads at positions that the data give
    "pytorch",  # has no TVM form, or runs once, ahead of time
]


class UntraceableError(Exception):
    """Raised when the whole graph has to run in PyTorch. The message says why."""


@dataclass(eq=False)
class Node:
    """Holds one operation of the graph, and stands for the contiguous buffer that is its result.

    Nodes compare by identity. Unless the kind is "input" or "pytorch", `name` selects the node's TVM form in
    `compute.py` or `winograd.py`. Names are part of stored keys, so they must not change.
    """

    kind: NodeKind
    name: str
    args: tuple[Any, ...]  # views and plain values, perhaps in lists
    shape: Shape  # of the buffer, with the axes in memory order
    dtype: torch.dtype | None  # None if the value is opaque: it is not one tensor, or is passed on as PyTorch gave it
    function: Callable[..., Any] | None = None  # computes the result from `args` in PyTorch
    kwargs: dict[str, Any] = field(default_factory=dict)
    order: Shape | None = None  # how to permute what `function` returns, or an input, into `shape`
    static: bool = False  # whether it depends on weights and constants alone, and so runs ahead of time

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def whole(self) -> "View":
        """Returns the view of the entire buffer, in the buffer's own shape."""
        return View.of(self, self.shape, contiguous_strides(self.shape))

    def operands(self) -> list["View"]:
        return list(_views((self.args, tuple(self.kwargs.values()))))

    @property
    def sizes(self) -> list[Size]:
        """Returns the run-time sizes in its shape, its arguments and its operands."""
        return sizes_in((self.shape, map_views((self.args, tuple(self.kwargs.values())), lambda view: view.sizes)))

    def evaluate(self, value_of: ValueOf, symbols: SymbolValues | None = None) -> Any:
        """Computes the buffer in PyTorch."""
        return self.evaluator()(value_of, symbols)

    def evaluator(self) -> Evaluator:
        """Returns the function that does `evaluate`, with all worked out beforehand that is the same in every call.

        It checks the result, since tracing can predict another dtype or size than an operator really gives, and a
        kernel would misread that.
        """
        function, dtype, size, order = self.function, self.dtype, self.size, self.order
        assert function
        args, kwargs = _filler(self.args), {name: _filler(value) for name, value in self.kwargs.items()}

        def evaluate(value_of: ValueOf, symbols: SymbolValues | None) -> Any:
            options = {name: fill(value_of, symbols) for name, fill in kwargs.items()} if kwargs else {}
            result = function(*args(value_of, symbols), **options)
            if dtype is None:
                return result
            if result.dtype != dtype or result.numel() != (
                size if type(size) is int else resolved(size, symbols or {})
            ):
                real, traced = f"{result.dtype} {list(result.shape)}", f"{dtype} {list(self.shape)}"
                raise UntraceableError(f"{self.name} gives {real}, where PyTorch's tracer said {traced}")
            return (result.permute(order) if order else result).contiguous()

        return evaluate


@dataclass(frozen=True)
class View:
    """Selects elements of a node's buffer by shape, strides and offset, as a PyTorch tensor does from its storage."""

    node: Node
    shape: Shape
    strides: Shape  # 0 on every axis of extent 1, so that equal views compare equal
    offset: int = 0

    @staticmethod
    def of(node: Node, shape: Sequence[int], strides: Sequence[int], offset: int = 0) -> "View":
        """Makes a view, with the stride of every axis of extent 1 set to 0."""
        moving = tuple(stride if extent != 1 else 0 for extent, stride in zip(shape, strides, strict=True))
        return View(node, tuple(shape), moving, offset)

    @property
    def dtype(self) -> torch.dtype:
        return self.node.dtype

    @property
    def sizes(self) -> list[Size]:
        return sizes_in((self.shape, self.strides, self.offset))

    @property
    def is_static(self) -> bool:
        """Says whether the view holds the same values in every call, as long as the weights do not change."""
        return self.node.static and not self.sizes

    @property
    def axes(self) -> list[int] | None:
        """Returns the axes that have a stride, outermost first, or None unless they cover the buffer exactly.

        A permutation or broadcast of the whole buffer has such axes, and a slice does not.
        """
        axes = sorted((axis for axis, stride in enumerate(self.strides) if stride), key=self._depth)
        extents = [self.shape[axis] for axis in axes]
        nested = tuple(self.strides[axis] for axis in axes) == contiguous_strides(extents)
        return axes if nested and not self.offset and math.prod(extents) == self.node.size else None

    def _depth(self, axis: int) -> int:
        return -typical(self.strides[axis])

    @property
    def is_dense(self) -> bool:
        """Says whether the view holds each element of the buffer exactly once, in any order."""
        return self.axes is not None and math.prod(self.shape) == self.node.size

    @property
    def is_contiguous(self) -> bool:
        """Says whether the view holds the entire buffer in the buffer's order, in any shape."""
        return self.is_dense and self.axes == sorted(self.axes or ())

    @property
    def is_whole(self) -> bool:
        """Says whether the view is the entire buffer in the buffer's own shape."""
        return self == self.node.whole

    def permute(self, order: Sequence[int]) -> "View":
        return replace(self, shape=tuple(self.shape[a] for a in order), strides=tuple(self.strides[a] for a in order))

    def expand(self, shape: Sequence[int]) -> "View":
        """Broadcasts the view to `shape`, adding leading axes as needed."""
        return View(self.node, tuple(shape), (0,) * (len(shape) - len(self.shape)) + self.strides, self.offset)

    def unsqueeze(self, axis: int) -> "View":
        """Adds an axis of extent 1, which will be at that position."""
        axis %= len(self.shape) + 1
        shape, strides = ((*x[:axis], new, *x[axis:]) for x, new in ((self.shape, 1), (self.strides, 0)))
        return View(self.node, shape, strides, self.offset)

    def narrow(self, axis: int, start: int, length: int, step: int = 1) -> "View":
        """Keeps `length` positions along an axis, from `start` on. They must exist."""
        shape, strides = list(self.shape), list(self.strides)
        shape[axis], strides[axis] = length, strides[axis] * step
        return View.of(self.node, shape, strides, self.offset + start * self.strides[axis])

    def reshaped(self, shape: Sequence[int]) -> "View | None":
        """Returns the view in another shape, or None if that would take a copy.

        Each run of axes that is contiguous in memory has to become a whole number of the new axes.
        """
        if math.prod(shape) != math.prod(self.shape):
            return None
        if 0 in shape:
            return View.of(self.node, shape, contiguous_strides([extent or 1 for extent in shape]), self.offset)
        runs: list[list[int]] = []  # the extent and the stride of each, the innermost first
        for extent, stride in zip(reversed(self.shape), reversed(self.strides), strict=True):
            if runs and (extent == 1 or stride == runs[-1][0] * runs[-1][1]):
                runs[-1][0] *= extent
            elif extent != 1:
                runs.append([extent, stride])
        strides, axis = [0] * len(shape), len(shape)
        for extent, stride in runs:
            covered = 1
            while covered != extent:
                if not axis:
                    return None
                axis -= 1
                strides[axis], covered = covered * stride, covered * shape[axis]
        return View.of(self.node, shape, strides, self.offset)

    def through(self, view_operator: Callable[[torch.Tensor], Any]) -> Any:
        """Applies one of PyTorch's view operators, and returns the resulting view or list of views.

        The operator runs on a meta tensor, so PyTorch works out the strides. That takes sizes that are known now.
        """
        for size in sizes_in((self.node.size, self.sizes)):
            int(size)  # raises UndecidedSizeError, which PyTorch would turn into another error

        def as_view(tensor: torch.Tensor) -> View:
            return View.of(self.node, tensor.shape, tensor.stride(), tensor.storage_offset())

        result = view_operator(self.on(torch.empty(self.node.size, device="meta")))
        return as_view(result) if isinstance(result, torch.Tensor) else [as_view(part) for part in result]

    def on(self, buffer: Any, symbols: SymbolValues | None = None) -> Any:
        """Returns the tensor that this view selects from `buffer`, its node's value. An opaque value is left as is."""
        if self.node.dtype is None:
            return buffer
        shape, strides, offset = self._fixed_place or self._place_in_call(symbols or {})
        return buffer.as_strided(shape, strides, buffer.storage_offset() + offset)

    @cached_property
    def _fixed_place(self) -> tuple[Shape, list[int], int] | None:
        return None if self.sizes else self._place({})

    @cached_property
    def _place_text(self) -> str:
        return repr((self.shape, self.strides, self.offset))

    def _place_in_call(self, symbols: SymbolValues) -> tuple[Shape, list[int], int]:
        known = symbols.places if isinstance(symbols, CallSizes) else {}
        return known.get(self._place_text) or known.setdefault(self._place_text, self._place(symbols))

    def _place(self, symbols: SymbolValues) -> tuple[Shape, list[int], int]:
        """Returns the shape, the strides and the offset that PyTorch is given."""
        sizes: tuple[Sequence[Any], ...] = self.shape, self.strides
        shape, strides = ([x if type(x) is int else x.at(symbols) for x in each] for each in sizes)
        # Libraries read the stride of an axis of extent 1 as a leading dimension, and copy if it is too small.
        inner = 1
        for axis in reversed(range(len(strides))):
            if shape[axis] == 1:
                strides[axis] = inner
            elif (reach := strides[axis] * shape[axis]) > inner:
                inner = reach
        return tuple(shape), strides, resolved(self.offset, symbols)


def contiguous_strides(shape: Sequence[int]) -> Shape:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def memory_order(shape: Sequence[int], strides: Sequence[int]) -> Shape:
    """Returns the axes from the outermost in memory to the innermost. Broadcast and unit axes keep their places."""
    moving = [axis for axis, stride in enumerate(strides) if stride and shape[axis] not in (0, 1)]
    by_stride = iter(sorted(moving, key=lambda axis: -typical(strides[axis])))
    return tuple(next(by_stride) if axis in moving else axis for axis in range(len(shape)))


def broadcast_shape(shapes: Sequence[Shape]) -> Shape:
    """Returns the shape that these broadcast to. Tracing has already made sure that they do."""
    columns = zip_longest(*map(reversed, shapes), fillvalue=1)
    return tuple(reversed([next((extent for extent in column if extent != 1), 1) for column in columns]))


def inverse(order: Sequence[int]) -> Shape:
    """Returns the permutation that undoes `order`."""
    return tuple(sorted(range(len(order)), key=order.__getitem__))


def map_views(value: Any, function: Callable[[View], Any]) -> Any:
    """Replaces each view in nested lists and tuples with what `function` makes of it."""
    if isinstance(value, list | tuple):
        return (tuple if isinstance(value, tuple) else list)(map_views(item, function) for item in value)
    return function(value) if isinstance(value, View) else value


def readers_among(nodes: Sequence[Node]) -> dict[Node, list[tuple[Node, View]]]:
    """Returns, for any node, those of these nodes that read it, each with the view that it takes."""
    readers: dict[Node, list[tuple[Node, View]]] = defaultdict(list)
    for node in nodes:
        for view in node.operands():
            readers[view.node].append((node, view))
    return readers


def ancestry(roots: Sequence[Node]) -> list[Node]:
    """Returns the roots and all that they depend on, each after its operands."""
    done: dict[Node, None] = {}
    pending = list(reversed(roots))
    while pending:
        if waiting := [view.node for view in pending[-1].operands() if view.node not in done]:
            pending += reversed(waiting)
        else:
            done[pending.pop()] = None
    return list(done)


def _filler(value: Any) -> Evaluator:
    """Returns the function that gives an argument in one call, with tensors for its views and numbers for its sizes."""
    if isinstance(value, View):
        return lambda value_of, symbols: value.on(value_of(value.node), symbols)
    if isinstance(value, Size):
        return lambda _, symbols: value.at(symbols) if symbols else value
    if not isinstance(value, list | tuple):
        return lambda *_: value
    varying = [(n, _filler(item)) for n, item in enumerate(value) if any(_views(item)) or sizes_in(item)]
    kind = tuple if isinstance(value, tuple) else list

    def fill(value_of: ValueOf, symbols: SymbolValues | None) -> Any:
        items = list(value)
        for n, item in varying:
            items[n] = item(value_of, symbols)
        return kind(items)

    return fill


def _views(value: Any) -> Iterator[View]:
    if isinstance(value, View):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _views(item)
