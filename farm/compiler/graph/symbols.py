"""Converts the symbolic integers of PyTorch's tracer to sizes, and finds their values in each call."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import sympy
import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from farm.compiler.graph.nodes import Shape, UntraceableError
from farm.compiler.graph.sizes import Size, Symbol, SymbolValues


class Placement(NamedTuple):
    """Says where a tensor's elements lie in its storage."""

    shape: Shape
    strides: Shape
    offset: int


class SymbolTable:
    """Holds the symbols of one graph.

    It reads PyTorch's symbolic integers without comparing them, which would add guards that Dynamo no longer installs.
    A part of an expression that is no polynomial, such as a rounded division, becomes a symbol of its own.
    """

    def __init__(self, arguments: Sequence[Any]) -> None:
        """Takes the graph's arguments as traced. Dynamo passes each symbol as an integer argument."""
        self._positions: dict[sympy.Symbol, int] = {}
        for position, value in enumerate(arguments):
            if isinstance(value, torch.SymInt) and value.node.expr.is_Symbol:
                self._positions.setdefault(value.node.expr, position)
        self._names = {symbol: f"s{number}" for number, symbol in enumerate(self._positions)}
        self._arguments = [(self._names[symbol], position) for symbol, position in self._positions.items()]
        self._derived: list[sympy.Expr] = []

    def __bool__(self) -> bool:
        return bool(self._positions)

    @property
    def expressions(self) -> dict[str, sympy.Expr]:
        """Returns what each symbol stands for, by its name, in the symbols of PyTorch's tracer."""
        return {name: expression for expression, name in self._names.items()}

    def values(self, arguments: Sequence[Any]) -> SymbolValues:
        """Returns the value of each symbol in a call with these arguments."""
        values = {name: arguments[position] for name, position in self._arguments}
        if self._derived:
            given = {symbol: sympy.Integer(arguments[position]) for symbol, position in self._positions.items()}
            values |= {self._names[expression]: int(expression.xreplace(given)) for expression in self._derived}
        return values

    def can_express(self, value: Any) -> bool:
        """Says whether the value is an integer that follows from the symbols, and not from a tensor's data."""
        if isinstance(value, torch.SymInt):
            return bool(value.node.expr.free_symbols <= self._positions.keys())
        return type(value) is int

    def size(self, value: int | torch.SymInt) -> Any:
        """Returns an int or a `Size`. Raises UntraceableError if the value depends on a tensor's data."""
        return value if isinstance(value, int) else self._converted(value.node.expr, value.node.shape_env)

    def placement(self, example: torch.Tensor) -> Placement:
        """Returns the placement of a traced tensor.

        PyTorch builds strides from `max(1, extent)`. That differs from the extent only in an empty tensor, whose
        strides do not matter, so it is dropped.
        """

        def stride(value: int | torch.SymInt) -> Any:
            if isinstance(value, int):
                return value
            plain = value.node.expr.replace(_is_at_least_one, lambda maximum: maximum.args[1])
            return self._converted(plain, value.node.shape_env)

        def extent(value: int | torch.SymInt) -> Any:
            # PyTorch broadcasts an extent such as `n // 2` under a guard that it is 1, and keeps the expression.
            is_one = isinstance(value, torch.SymInt) and value.node.hint == 1 and statically_known_true(value == 1)
            return 1 if is_one else self.size(value)

        shape, strides = tuple(map(extent, example.shape)), tuple(map(stride, example.stride()))
        return Placement(shape, strides, self.size(example.storage_offset()))

    def _converted(self, expression: sympy.Expr, environment: Any) -> Any:
        if expression.is_Integer:
            return int(expression)
        if not expression.free_symbols <= self._positions.keys():
            raise UntraceableError("it has a size that depends on the data")
        if expression.is_Pow and expression.exp.is_Integer and expression.exp > 0:
            return math.prod([self._converted(expression.base, environment)] * int(expression.exp))
        if (expression.is_Add or expression.is_Mul) and all(part.is_integer for part in expression.args):
            return (sum if expression.is_Add else math.prod)(self._converted(x, environment) for x in expression.args)
        if expression not in self._names:
            self._names[expression] = f"s{len(self._names)}"
            self._derived.append(expression)
        least = environment.bound_sympy(expression).lower
        return Size.of(Symbol(self._names[expression], int(least) if isinstance(least, sympy.Integer) else -math.inf))


def _is_at_least_one(expression: sympy.Expr) -> bool:
    return type(expression).__name__ == "Max" and len(expression.args) == 2 and expression.args[0] == 1
