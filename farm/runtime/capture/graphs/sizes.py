"""Stores the symbolic sizes of a dynamic graph as JSON, and evaluates them. It imports no framework.

An expression is a number, the name of a symbol, or a list of an operation's name and its operands.
"""

import operator
from collections.abc import Callable, Collection, Mapping
from functools import reduce
from typing import Any

Expression = Any


def _extreme(name: str, plain: Callable[[int, int], int]) -> Callable[[Any, Any], Any]:
    """Returns `min` or `max` in a form that does not compare symbolic sizes, which would add a guard."""

    def choose(one: Any, other: Any) -> Any:
        if isinstance(one, int) and isinstance(other, int):
            return plain(one, other)
        import torch

        return getattr(torch, name)(one, other)

    return choose


# By the names of SymPy's and PyTorch's classes.
_OPERATIONS: dict[str, Callable[[Any, Any], Any]] = {
    "Add": operator.add,
    "Mul": operator.mul,
    "Pow": operator.pow,
    "PowByNatural": operator.pow,
    "FloorDiv": operator.floordiv,
    "CleanDiv": operator.floordiv,
    "Mod": operator.mod,
    "PythonMod": operator.mod,
    "IntTrueDiv": operator.truediv,
    "Min": _extreme("sym_min", min),
    "Max": _extreme("sym_max", max),
    "Equality": operator.eq,
    "Unequality": operator.ne,
    "LessThan": operator.le,
    "GreaterThan": operator.ge,
    "StrictLessThan": operator.lt,
    "StrictGreaterThan": operator.gt,
    "And": operator.and_,
    "Or": operator.or_,
}


def encode_size(value: Any, symbols: Collection[str]) -> Expression:
    """Encodes an integer, a SymInt or a SymPy expression. Raises ValueError unless it follows from `symbols`."""
    if isinstance(value, int):
        return value
    expression = value.node.expr if hasattr(value, "node") else value
    name = type(expression).__name__
    if getattr(expression, "is_Integer", False):
        return int(expression)
    if name in ("BooleanTrue", "BooleanFalse"):
        return bool(expression)
    if expression.is_Symbol and str(expression) in symbols:
        return str(expression)
    if name not in _OPERATIONS:
        raise ValueError(f"the size {expression} does not follow from the sizes of its inputs")
    return [name, *(encode_size(each, symbols) for each in expression.args)]


def evaluate(expression: Expression, values: Mapping[str, Any]) -> Any:
    """Returns an expression's value. The symbols' `values` are integers or SymInts."""
    if isinstance(expression, list):
        return reduce(_OPERATIONS[expression[0]], (evaluate(each, values) for each in expression[1:]))
    return values[expression] if isinstance(expression, str) else expression
