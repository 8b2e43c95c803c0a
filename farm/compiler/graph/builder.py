"""Adds nodes to a graph, each laid out as its operands lie, so that neighbours fuse and little is copied."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from farm.compiler.graph.eager import eager_function
from farm.compiler.graph.nodes import Node, NodeKind, Shape, View, inverse, map_views, memory_order
from farm.compiler.graph.scalars import dtype_name


class GraphBuilder:
    def __init__(self) -> None:
        self.nodes: dict[Node, int] = {}  # with their ages
        self._known: dict[tuple[Any, str], Node] = {}

    def add(self, node: Node, *, pure: bool = True) -> View:
        """An equal node that is already there stands in for a pure one."""
        if pure:
            described = map_views(
                (node.args, *node.kwargs.items()), lambda v: (id(v.node), v.shape, v.strides, v.offset)
            )
            node = self._known.setdefault((node.function, repr((described, node.dtype, node.order))), node)
        self.nodes.setdefault(node, len(self.nodes))
        return node.whole

    def in_tvm(self, kind: NodeKind, name: str, args: Sequence[Any], shape: Sequence[int], dtype: torch.dtype) -> View:
        return self.add(Node(kind, name, tuple(args), tuple(shape), dtype, eager_function(name)))

    def in_pytorch(self, function: Callable[..., Any], args: Sequence[Any], shape: Shape, dtype: torch.dtype) -> View:
        """A helper's result, which is computed ahead of time if all its operands are weights."""
        node = Node("pytorch", function.__name__, tuple(args), shape, dtype, function)
        node.static = all(view.node.static for view in node.operands())
        return self.add(node)

    def zero(self, dtype: torch.dtype, device: torch.device) -> View:
        return self.in_pytorch(_zero, [dtype, device], (), dtype)

    def copy(self, x: View) -> View:
        return self.in_tvm("pointwise", "copy", [x], x.shape, x.dtype)

    def contiguous(self, x: View) -> View:
        if x.is_contiguous:
            return x
        return self.in_pytorch(torch.clone, [x], x.shape, x.dtype) if x.node.static else self.copy(x)

    def unsliced(self, x: View) -> View:
        """With a buffer to itself, in any order: products take no slices."""
        if x.axes is not None:
            return x
        order = memory_order(x.shape, x.strides)
        return self.contiguous(x.permute(order)).permute(inverse(order))

    def reshape(self, x: View, shape: Sequence[int]) -> View:
        reshaped = x.reshaped(shape) or self.contiguous(x).reshaped(shape)
        assert reshaped
        return reshaped

    def cast(self, x: View, dtype: torch.dtype) -> View:
        return self.pointwise("copy", [x], dtype) if x.dtype != dtype else x

    def pointwise(
        self, name: str, operands: Sequence[Any], dtype: torch.dtype, result: torch.dtype | None = None
    ) -> View:
        """Computes in `dtype`, to which it converts the operands, and in the shape of the newest one's buffer."""
        shape = tuple(torch.broadcast_shapes(*(x.shape for x in operands if isinstance(x, View))))
        views = {n: x.expand(shape) for n, x in enumerate(operands) if isinstance(x, View)}
        lead = max(views.values(), key=lambda x: (sum(map(bool, x.strides)), x.is_dense, self.nodes[x.node]))
        order = memory_order(shape, lead.strides)
        views = {n: x.permute(order) for n, x in views.items()}
        space = ordered = lead.permute(order).shape
        if lead.is_dense:
            refitted = {n: fit for n, x in views.items() if (fit := x.reshaped(lead.node.shape))}
            if len(refitted) == len(views):
                views, space = refitted, lead.node.shape
        for n, x in views.items():
            if x.dtype != dtype and (name, n) != ("where", 0):
                views[n] = self.in_tvm("pointwise", "cast", [x, dtype_name(dtype)], space, dtype)
        args = [views.get(n, x) for n, x in enumerate(operands)]
        out = args[0] if name == "copy" else self.in_tvm("pointwise", name, args, space, result or dtype)
        return self.reshape(out, ordered).permute(inverse(order))

    def reduce(self, name: str, x: View, axes: Sequence[int]) -> View:
        """Keeps the reduced axes, with extent 1."""
        order = memory_order(x.shape, x.strides)
        x, axes = x.permute(order), sorted(order.index(axis) for axis in axes)
        kept = [1 if axis in axes else extent for axis, extent in enumerate(x.shape)]
        rows = self._as_rows(x, axes[0]) if math.prod(kept[axes[0] :]) == 1 else None
        if rows:
            out = self.in_tvm("row", name, [rows, (len(rows.shape) - 1,)], (*rows.shape[:-1], 1), x.dtype)
        else:
            out = self.in_tvm("anchor", name, [x, tuple(axes)], kept, x.dtype)
        return self.reshape(out, kept).permute(inverse(order))

    def map_rows(self, name: str, x: View, axis: int, args: Sequence[Any]) -> View:
        """An operator, such as softmax, that maps each row along `axis` to a row."""
        order = (*(other for other in memory_order(x.shape, x.strides) if other != axis), axis)
        x = x.permute(order)
        rows = self._as_rows(x, len(order) - 1) or x
        out = self.in_tvm("row", name, [rows, *args], rows.shape, x.dtype)
        return self.reshape(out, x.shape).permute(inverse(order))

    def matmul(self, a: View, b: View, bias: View | None = None, order: Sequence[int] | None = None) -> View:
        """`order` lays the product out."""
        shape = (*a.shape[:-1], b.shape[-1])
        order = tuple(order or range(len(shape)))
        args = [self.unsliced(a), self.unsliced(b), bias and bias.expand(shape), order]
        return self.in_tvm("anchor", "matmul", args, [shape[axis] for axis in order], a.dtype).permute(inverse(order))

    def concatenate(self, parts: Sequence[View], axis: int) -> View:
        lead = max(parts, key=lambda part: (not part.node.static, math.prod(part.shape)))
        order = memory_order(lead.shape, lead.strides)
        shape = [sum(part.shape[a] for part in parts) if a == axis else lead.shape[a] for a in order]
        args = [[part.permute(order) for part in parts], order.index(axis)]
        return self.in_tvm("shift", "cat", args, shape, lead.dtype).permute(inverse(order))

    def pad(self, x: View, widths: Sequence[Sequence[int]], value: float) -> View:
        order = memory_order(x.shape, x.strides)
        args = [x.permute(order), [tuple(widths[axis]) for axis in order], value]
        shape = [x.shape[axis] + sum(widths[axis]) for axis in order]
        return self.in_tvm("shift", "pad", args, shape, x.dtype).permute(inverse(order))

    @staticmethod
    def _as_rows(x: View, first: int) -> View | None:
        """With the axes from `first` on merged; in its buffer's own shape, if that has the same rows."""
        length = math.prod(x.shape[first:])
        if x.is_contiguous and x.node.shape[-1:] == (length,):
            return x.node.whole
        return x.reshaped((*x.shape[:first], length))


def _zero(dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    return torch.zeros((), dtype=dtype, device=device)
