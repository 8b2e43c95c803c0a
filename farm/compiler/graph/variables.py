"""Writes run-time sizes as TVM expressions, in the variables that a kernel takes as arguments."""

import math
from collections.abc import Sequence
from functools import cache
from typing import Any

from tvm import tirx

from farm.compiler.graph.sizes import Size


def in_tir(size: Any) -> Any:
    """Returns an int as it is, and a `Size` as an expression."""
    if not isinstance(size, Size):
        return size
    return sum(math.prod([_variable(x.name) for x in monomial], start=factor) for monomial, factor in size.terms)


def shape_in_tir(shape: Sequence[Any]) -> tuple[Any, ...]:
    return tuple(map(in_tir, shape))


@cache
def _variable(name: str) -> tirx.Var:
    return tirx.Var(name, "int32")
