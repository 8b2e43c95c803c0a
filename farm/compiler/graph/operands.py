"""Prepares the operands that a node reads within a kernel, so that fusing it changes nothing but the rounding.

In PyTorch, each operator reads numbers from memory. In a fused kernel it reads an expression, which TVM's simplifier
looks into, and which has not been rounded to half precision. Where neither can matter, as in a product's usual
epilogue, the operand is left as it is, and the kernel's stored key with it.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from farm.compiler.graph import scalars
from farm.compiler.graph.nodes import Node, View
from farm.compiler.graph.scalars import Expr, constant, opaque, working_dtype

Index = Sequence[Expr]
LazyValue = Callable[[Index], Expr]

_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
# For these, the last bit of an operand can decide the whole result.
_DISCONTINUOUS = (*_COMPARISONS, "cast", "floor", "ceil", "trunc", "round", "quantize")
# These give one of their operands, or a number that is already rounded.
_ROUNDED = ("cast", "floor", "ceil", "trunc", "round", "sign")
_SELECTING = ("copy", "cat", "neg", "abs", "relu", "maximum", "minimum", "amax", "amin", "max_pool")
_FOLDS_ZERO = ("add", "sub", "mul", "div", "leaky_relu")
_NUMBER = "number"  # stands for any constant among an expression's sources


class Operands:
    """Gives the operands of one kernel's nodes. `read` gives the lazy value of a view as it was computed."""

    def __init__(self, nodes: Sequence[Node], read: Callable[[View], LazyValue]) -> None:
        self._read = read
        self._sources: dict[Node, set[Any]] = {}  # the loads and constants that are visible in each node's expression
        self._unrounded: set[Node] = set()  # the half-precision nodes whose values have more bits than their dtype
        for node in nodes:
            views = node.operands()
            reduces = node.name in ("sum", "mean", "amax", "amin") and node.shape != views[0].shape
            self._sources[node] = {node} if reduces else set().union(*map(self._sources_of, (*views, *node.args)))
            selects = node.name in _SELECTING and not any(x.node in self._unrounded for x in views)
            if node.dtype in scalars.HALF_PRECISION and not selects and node.name not in _ROUNDED:
                self._unrounded.add(node)

    def read(self, view: View, *, exactly: bool = False) -> LazyValue:
        """Returns a view's lazy value. A float16 is rounded, since it may overflow, and a bfloat16 if `exactly`."""
        value = self._read(view)
        if view.node in self._unrounded and (exactly or view.dtype == torch.float16):
            return lambda index: scalars.rounded(value(index), view.dtype)
        if view.node in self._sources and view.node.name == "pad":  # in the border, it is a constant
            return lambda index: opaque(value(index))
        return value

    def of_pointwise(self, node: Node, dtype: torch.dtype) -> Callable[[Index], Sequence[Any]]:
        """Returns the function that gives a pointwise node's operands, whose numbers are of `dtype`, at an index."""
        cancels = node.name == "sub" and dtype.is_floating_point and self._share_a_source(*node.args)
        exactly = cancels or node.name in _DISCONTINUOUS
        values = [self._operand(node, x, dtype, exactly) for x in node.args]
        if cancels:
            return lambda index: scalars.opaque_pair(values[0](index), values[1](index))
        return lambda index: [value(index) for value in values]

    def _operand(self, node: Node, x: Any, dtype: torch.dtype, exactly: bool) -> LazyValue:
        if x is None or isinstance(x, str):
            return lambda _: x
        if not isinstance(x, View):
            # PyTorch rounds a number to a half-precision tensor's dtype in comparisons alone.
            number = constant(x, scalars.dtype_name(dtype)).value if node.name in _COMPARISONS else x
            literal = constant(number, working_dtype(dtype))
            return lambda _: opaque(literal) if literal.value == 0 and node.name in _FOLDS_ZERO else literal
        value = self.read(x, exactly=exactly)
        if node.name in ("cast", "where") and x.node in self._sources and not x.dtype.is_floating_point:
            return lambda index: opaque(value(index))
        return value

    def _sources_of(self, x: Any) -> set[Any]:
        if isinstance(x, View):
            return self._sources.get(x.node, {x.node})
        return {_NUMBER} if isinstance(x, int | float) else set()

    def _share_a_source(self, a: Any, b: Any) -> bool:
        return not self._sources_of(a).isdisjoint(self._sources_of(b))
