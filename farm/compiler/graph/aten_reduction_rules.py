"""Holds the ATen rules for reductions, scans, softmax, layer normalisation and matrix products.

`aten_rules.py` says what a rule is. The nodes that a rule adds are part of stored keys.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch

from farm.compiler.graph.aten_rules import AtenCall, require, rule
from farm.compiler.graph.nodes import View
from farm.compiler.graph.scalars import HALF_PRECISION

_MAX_SCAN_TERMS = 2**22


def _axes(x: View, named: Sequence[int] | int | None) -> list[int]:
    """Returns the named axes as non-negative numbers, or all axes if none is named. It declines a scalar."""
    require(x.shape)
    named = [named] if isinstance(named, int) else named
    return [axis % len(x.shape) for axis in named or range(len(x.shape))]


@rule("sum", "mean", "amax", "amin", "max.default", "min.default", "any", "all")
def _reduce(call: AtenCall, x: View, axes: Any = None, *_: Any) -> View:
    """Reduces over some or all axes. Booleans are reduced as integers, so `any` is a maximum and `all` a minimum."""
    name = {"max": "amax", "min": "amin", "any": "amax", "all": "amin"}.get(call.name, call.name)
    require(axes != [] or call.name not in ("any", "all"))  # for these two, an empty list reduces nothing
    axes = _axes(x, None if isinstance(axes, torch.dtype) else axes)
    x = call.build.cast(x, torch.bool if call.name in ("any", "all") else call.dtype)
    reduced = call.build.reduce(name, call.build.cast(x, torch.int32) if x.dtype == torch.bool else x, axes)
    return call.build.reshape(call.build.cast(reduced, call.dtype), call.shape)


@rule("argmax", "argmin", "max.dim", "min.dim")
def _arg_extreme(call: AtenCall, x: View, axis: int | None, _: bool) -> Any:
    """Finds the position of a maximum or minimum. As in PyTorch, that is the first NaN, or else the first of equals."""
    build = call.build
    require(x.dtype != torch.bool)
    x, axis = (build.reshape(x, [math.prod(x.shape)]), 0) if axis is None else (x, _axes(x, axis)[0])
    best = build.reduce("amax" if "max" in call.name else "amin", x, [axis])
    is_best = build.pointwise("eq", [x, best], x.dtype, torch.bool)
    is_nan = build.pointwise("isnan", [x], x.dtype, torch.bool)
    matches = build.pointwise("bitwise_or", [is_best, is_nan], torch.bool)
    positions = build.pointwise("where", [matches, _positions(call, x, axis), x.shape[axis]], torch.int64)
    first = build.reshape(build.reduce("amin", positions, [axis]), call.shape)
    return first if call.name.startswith("arg") else [build.reshape(best, call.shape), first]


@rule("cumsum")
def _running_sum(call: AtenCall, x: View, axis: int, _: Any) -> View:
    """Computes each element as a masked sum of its whole axis.

    The work is quadratic, which suits a sequence's positions and nothing large.
    """
    build, (axis,) = call.build, _axes(x, axis)
    require(math.prod(x.shape) * x.shape[axis] <= _MAX_SCAN_TERMS)
    terms = x.unsqueeze(axis)
    source = _positions(call, terms, axis + 1)
    target = source.unsqueeze(-1)
    chosen = call.pointwise("where", build.pointwise("le", [source, target], torch.int64, torch.bool), terms, 0)
    return build.reshape(build.reduce("sum", chosen, [axis + 1]), call.shape)


def _positions(call: AtenCall, x: View, axis: int) -> View:
    """Returns 0, 1, 2 and so on, shaped to broadcast along that axis of `x`."""
    count = call.build.in_pytorch(_count, [x.shape[axis], call.examples[0].device], (x.shape[axis],), torch.int64)
    return call.build.reshape(count, [x.shape[axis], *[1] * (len(x.shape) - axis - 1)])


# This function's name becomes a node's name, so it must not change.
def _count(extent: int, device: torch.device) -> torch.Tensor:
    return torch.arange(extent, device=device)


@rule("var.correction", "var_mean.correction", "std.correction")
def _variance(call: AtenCall, x: View, axes: Any, correction: float | None, _: bool) -> Any:
    """Takes the mean and then the squared deviations from it, in float32 at least."""
    build, axes, wide = call.build, _axes(x, axes), torch.promote_types(call.dtype, torch.float32)
    mean = build.reduce("mean", build.cast(x, wide), axes)
    squares = build.pointwise("pow", [build.pointwise("sub", [x, mean], wide), 2], wide)
    freedom = math.prod(x.shape[axis] for axis in axes) - (1 if correction is None else correction)
    require(freedom > 0)
    spread = build.pointwise("div", [build.reduce("sum", squares, axes), freedom], wide)
    spread = build.pointwise("sqrt", [spread], wide) if call.name == "std" else spread
    results = [build.reshape(build.cast(value, call.dtype), call.shape) for value in (spread, mean)]
    return results if call.name == "var_mean" else results[0]


@rule("_softmax", "_safe_softmax")
def _softmax(call: AtenCall, x: View, axis: int, _: Any) -> View:
    x = call.build.cast(x, call.dtype)
    return call.build.map_rows("softmax", x, _axes(x, axis)[0], [None, 1, call.name == "_safe_softmax"])


@rule("native_layer_norm")
def _layer_norm(call: AtenCall, x: View, row: Sequence[int], weight: Any, bias: Any, epsilon: float) -> list[View]:
    """Returns the normalised tensor, without ATen's two further results, the mean and the reciprocal deviation."""
    build, outer = call.build, x.shape[: -len(row)]
    affine = [part and build.reshape(part, [math.prod(row)]) for part in (weight, bias)]
    rows = build.reshape(build.cast(x, call.dtype), (*outer, math.prod(row)))
    return [build.reshape(build.map_rows("layer_norm", rows, len(outer), [*affine, epsilon]), x.shape)]


@rule("mm.default", "bmm.default")
def _matmul(call: AtenCall, a: View, b: View) -> View:
    require(a.dtype == call.dtype)
    return call.build.matmul(a, b)


@rule("addmm.default", "baddbmm.default")
def _add_matmul(call: AtenCall, bias: View, a: View, b: View, beta: float, alpha: float) -> View:
    if call.name == "addmm" and beta == alpha == 1:
        return call.build.matmul(a, b, bias)
    require(alpha)  # whether the product is then read at all depends on PyTorch's library
    wide = call.widened
    total = wide.pointwise("mul", unrounded_matmul(call, a, b), alpha)
    return call.build.cast(
        wide.pointwise("add", total, wide.pointwise("mul", bias, beta)) if beta else total, call.dtype
    )


def unrounded_matmul(call: AtenCall, a: View, b: View) -> View:
    """Multiplies matrices, and keeps a product of half-precision ones in float32, in which it does not overflow."""
    product = call.build.matmul(a, b)
    if a.dtype not in HALF_PRECISION:
        return product
    return call.build.in_tvm("anchor", "matmul", [*product.node.args, "float32"], product.node.shape, torch.float32)
