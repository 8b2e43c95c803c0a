"""Recognises floats that are computed from 8-bit integers as `(integers - zero) * scale`, and weights of that form.

Libraries write this in many ways, with casts and reshapes in between. Among nodes, those ways differ only in views.
"""

from dataclasses import dataclass, replace
from typing import Any

import torch

from farm.compiler.graph.nodes import View

BYTE_DTYPES = (torch.int8, torch.uint8)
_SMALLEST_GROUP = 8


@dataclass(frozen=True)
class Affine:
    """Stands for `(integers - zero) * scale`. The views have one shape, and None stands for no such step."""

    integers: View
    zero: View | float | None = None
    scale: View | float | None = None

    @property
    def parameters(self) -> list[View]:
        return [x for x in (self.zero, self.scale) if isinstance(x, View)]

    @property
    def is_uniform_in_rows(self) -> bool:
        """Says whether the zero and the scale stay the same along the last axis."""
        return not any(x.strides[-1] for x in self.parameters)


def operands_of(x: Any, name: str) -> list[Any] | None:
    """Returns the arguments from which a pointwise node of that name computes the view `x`, each in the shape of `x`.

    Returns None if `x` is anything else, or if an operand has no such view.
    """
    if not isinstance(x, View) or (x.node.kind, x.node.name) != ("pointwise", name) or (axes := x.axes) is None:
        return None
    found = []
    for operand in x.node.args:
        if isinstance(operand, View):
            if not (inner := operand.reshaped([x.shape[axis] for axis in axes])):
                return None
            strides = dict(zip(axes, inner.strides, strict=True))
            operand = View.of(inner.node, x.shape, [strides.get(axis, 0) for axis in range(len(x.shape))], inner.offset)
        found.append(operand)
    return found


def before_widening(x: Any) -> Any:
    """Returns what `x` was before any casts to a wider or a float dtype."""
    while (cast := operands_of(x, "cast")) and torch.promote_types(cast[0].dtype, x.dtype) == x.dtype:
        x = cast[0]
    return x


def affine_form(x: Any) -> Affine | None:
    """Returns the form of the view `x`, or None if it has none. Casts between floats count as rounding."""
    if not isinstance(x, View):
        return None
    if x.dtype in BYTE_DTYPES:
        return Affine(x)
    if not x.dtype.is_floating_point:
        return None
    if copied := operands_of(x, "cast") or operands_of(x, "copy"):
        return affine_form(copied[0])
    if (terms := operands_of(x, "sub")) and (inner := affine_form(terms[0])) and inner == Affine(inner.integers):
        return replace(inner, zero=before_widening(terms[1]))
    factors = operands_of(x, "mul") or []
    for value, scale in zip(factors, reversed(factors), strict=True):
        if (inner := affine_form(value)) and inner.scale is None:
            return replace(inner, scale=before_widening(scale))
    return None


def grouped_weight(x: View) -> Affine | None:
    """Returns the form of a matrix that is computed from weights, as [row, group, element of the group].

    A group is a run of a row with one zero and one scale, and may be the whole row.
    """
    if x.node.kind != "pointwise" or x.sizes:
        return None
    rows, length = x.shape
    for size in [length, *(n for n in range(length // 2, _SMALLEST_GROUP - 1, -1) if length % n == 0)]:
        form = affine_form(x.reshaped((rows, length // size, size)))
        if form and form.is_uniform_in_rows and all(part.is_static for part in (form.integers, *form.parameters)):
            return form
    return None
