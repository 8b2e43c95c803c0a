"""Writes each operator as a PrimFunc. Images are NHWC; weights keep PyTorch's order, since schedules repack them.

A task's stored key hashes its blocks' names and its exact expressions. Changing either loses that operator's winners.

That is also why these functions share no code with `graph/compute.py`, which writes the same operators for models. The
two name their blocks differently ("dense" and "add_bias" here, "matmul" and "out" there), give an epilogue one block
for each step here and one in all there, and use different approximations in activations. So an `op: dense` and an
equal Linear have different keys, and one function for both would lose the winners of one of them.
"""

import math
from collections.abc import Callable
from typing import Any

from tvm import te, tirx, topi
from tvm.tirx import PrimFunc

from farm.compiler.operators.catalog import Operator
from farm.compiler.tir.exponential import scaled_exp
from farm.compiler.tir.sum_lengths import MAX_PRODUCTS, MAX_ROW_TERMS, is_long


def operator_function(operator: Operator) -> PrimFunc:
    """Returns a function of the operator's arguments, then the weight's offsets if `unsigned`, then the output."""
    tensors = {}
    for name, (shape, dtype) in operator.arguments().items():
        shape = (shape[0], *shape[2:], shape[1]) if name == "x" and operator.is_convolution else shape
        tensors[name] = te.placeholder(shape, dtype, name)
    if operator.unsigned:
        tensors["offsets"] = te.placeholder((operator.features,), "int32", "offsets")
    result = _BODIES[operator.op](operator, tensors)
    for name in ("offsets", "bias"):
        if name in tensors:
            result = _plus(result, tensors[name], f"add_{name}")
    if operator.activation:
        result = _ACTIVATIONS[operator.activation](result)
    if str(result.dtype) != operator.output_dtype:
        result = _map(result, lambda value: value.astype(operator.output_dtype), "narrow")
    return te.create_prim_func([*tensors.values(), result], index_dtype_override="int32")


def _dense(operator: Operator, tensors: dict[str, te.Tensor]) -> te.Tensor:
    x, weight = tensors["x"], tensors["weight"]
    x = _map(x, _to_unsigned, "unsigned") if operator.unsigned else x
    k = te.reduce_axis((0, x.shape[1]), "k")
    shape = (x.shape[0], weight.shape[0])
    return _sum(operator, "dense", shape, lambda i, j: _wide(x[i, k]) * _wide(weight[j, k]), [k], MAX_PRODUCTS, weight)


def _batch_matmul(operator: Operator, tensors: dict[str, te.Tensor]) -> te.Tensor:
    x, y = tensors["x"], tensors["y"]
    k = te.reduce_axis((0, x.shape[2]), "k")
    shape = (x.shape[0], x.shape[1], y.shape[2])
    return _sum(
        operator, "batch_matmul", shape, lambda b, i, j: _wide(x[b, i, k]) * _wide(y[b, k, j]), [k], MAX_PRODUCTS
    )


def _convolution(operator: Operator, tensors: dict[str, te.Tensor]) -> te.Tensor:
    x, weight = _padded(operator, tensors["x"]), tensors["weight"]
    (step_h, step_w), (gap_h, gap_w) = operator.shape["stride"], operator.shape["dilation"]
    r, s = te.reduce_axis((0, weight.shape[2]), "r"), te.reduce_axis((0, weight.shape[3]), "s")
    c = te.reduce_axis((0, weight.shape[1]), "c")

    def element(n: Any, h: Any, w: Any, f: Any) -> Any:
        row, column = h * step_h + r * gap_h, w * step_w + s * gap_w
        if operator.op == "depthwise_conv2d":
            return _wide(x[n, row, column, f]) * _wide(weight[f, 0, r, s])
        return _wide(x[n, row, column, c]) * _wide(weight[f, c, r, s])

    axes = [r, s] if operator.op == "depthwise_conv2d" else [r, s, c]
    return _sum(operator, operator.op, operator.output_shape, element, axes, MAX_PRODUCTS, weight)


def _sum(
    operator: Operator,
    name: str,
    shape: Any,
    term: Callable[..., Any],
    axes: list[Any],
    limit: int,
    weight: te.Tensor | None = None,
) -> te.Tensor:
    """Adds `term` up over the axes, and floats in float64 if they are too many for `limit`. `weight` is repacked."""
    widens = not operator.is_integer and is_long(math.prod(int(x.dom.extent) for x in axes), limit, operator.dtype)

    def element(*at: Any) -> Any:
        return te.sum(term(*at).astype("float64") if widens else term(*at), axes)

    total = te.compute(shape, element, name, attrs=None if weight is None else {"layout_free_placeholders": [weight]})
    return _map(total, _wide, f"round_{name}") if widens else total


def _padded(operator: Operator, x: te.Tensor) -> te.Tensor:
    """Returns the image that a convolution reads: padded with zeros, and then shifted if the operator is `unsigned`."""
    top, left = operator.shape["padding"]
    if not (top or left):
        return _map(x, _to_unsigned, "unsigned") if operator.unsigned else x
    batch, height, width, channels = x.shape

    def element(n: Any, h: Any, w: Any, c: Any) -> Any:
        inside = tirx.all(h >= top, h < height + top, w >= left, w < width + left)
        value = tirx.if_then_else(inside, x[n, h - top, w - left, c], tirx.const(0, str(x.dtype)))
        return _to_unsigned(value) if operator.unsigned else value

    return te.compute((batch, height + 2 * top, width + 2 * left, channels), element, "pad")


def _softmax(operator: Operator, tensors: dict[str, te.Tensor]) -> te.Tensor:
    x = tensors["x"]
    peak = _along_rows(operator, x, te.max, lambda i, k: _wide(x[i, k]), "max")
    exp = te.compute(x.shape, lambda i, j: _wide(x[i, j]) - peak[i], "shift")
    exp = _map(exp, scaled_exp, "exp")  # the division cancels the scale
    total = _along_rows(operator, x, te.sum, lambda i, k: exp[i, k], "sum")
    return te.compute(x.shape, lambda i, j: exp[i, j] / total[i], "softmax")


def _layer_norm(operator: Operator, tensors: dict[str, te.Tensor]) -> te.Tensor:
    """Normalises in two passes, because E[x²] - E[x]² cancels when the mean is large."""
    x, weight, share = tensors["x"], tensors["weight"], 1 / operator.shape["n"]
    total = _along_rows(operator, x, te.sum, lambda i, k: _wide(x[i, k]), "sum")

    def centred(i: Any, j: Any) -> Any:
        return _wide(x[i, j]) - total[i] * share

    squares = _along_rows(operator, x, te.sum, lambda i, k: centred(i, k) * centred(i, k), "squares")
    scale = _map(squares, lambda value: 1.0 / te.sqrt(value * share + operator.shape["eps"]), "scale")
    return te.compute(x.shape, lambda i, j: centred(i, j) * scale[i] * _wide(weight[j]), "layer_norm")


def _along_rows(
    operator: Operator, x: te.Tensor, reducer: Any, term: Callable[[Any, Any], Any], name: str
) -> te.Tensor:
    """Reduces `term(row, column)` over the columns of `x`, to one value for each row."""
    k = te.reduce_axis((0, x.shape[1]), "k")
    if reducer is te.sum:
        return _sum(operator, name, x.shape[:1], lambda i: term(i, k), [k], MAX_ROW_TERMS)
    return te.compute((x.shape[0],), lambda i: reducer(term(i, k), k), name)


def _map(x: te.Tensor, function: Callable[[Any], Any], name: str) -> te.Tensor:
    return te.compute(x.shape, lambda *at: function(x(*at)), name)


def _plus(x: te.Tensor, vector: te.Tensor, name: str) -> te.Tensor:
    """Adds a vector along the last axis."""
    return te.compute(x.shape, lambda *at: x(*at) + _wide(vector[at[-1]]), name)


def _keeping_nan(approximation: Callable[[te.Tensor], te.Tensor], x: te.Tensor) -> te.Tensor:
    """Applies one of TVM's vectorisable approximations, and restores NaN, which their clamping turns into a number."""
    y = approximation(x)
    return te.compute(x.shape, lambda *at: tirx.Select(tirx.isnan(x(*at)), x(*at), y(*at)), "keep_nan")


def _clamped(x: te.Tensor, high: int | None = None) -> te.Tensor:
    """Computes ReLU, capped at `high` if that is given."""

    def element(value: Any) -> Any:
        zero = tirx.const(0, str(x.dtype))
        positive = tirx.Select(value < zero, zero, value)  # unlike max, it keeps NaN
        return positive if high is None else tirx.Select(value > high, tirx.const(high, str(x.dtype)), positive)

    return _map(x, element, "relu")


def _gelu(x: te.Tensor) -> te.Tensor:
    erf = topi.fast_erf(_map(x, lambda value: value * 0.5**0.5, "gelu_scale"))
    return te.compute(x.shape, lambda *at: x(*at) * (erf(*at) * 0.5 + 0.5), "gelu")


def _silu(x: te.Tensor) -> te.Tensor:
    exp = topi.fast_exp(_map(x, lambda value: value * -1.0, "negate"))
    return te.compute(x.shape, lambda *at: x(*at) / (exp(*at) + 1.0), "silu")


def _sigmoid(x: te.Tensor) -> te.Tensor:
    exp = topi.fast_exp(_map(x, lambda value: value * -1.0, "negate"))
    return _map(exp, lambda value: 1.0 / (value + 1.0), "sigmoid")


def _wide(value: Any) -> Any:
    """Converts a value to the 32-bit dtype in which sums are accumulated."""
    value = value.asobject() if isinstance(value, te.TensorSlice) else value
    return value.astype("int32" if "int" in str(value.ty) else "float32")


def _to_unsigned(value: Any) -> Any:
    """Adds 128 to a signed byte, by flipping its top bit."""
    return value.astype("uint8") ^ tirx.const(128, "uint8")


_BODIES = {
    "dense": _dense,
    "batch_matmul": _batch_matmul,
    "conv2d": _convolution,
    "depthwise_conv2d": _convolution,
    "softmax": _softmax,
    "layer_norm": _layer_norm,
}
_ACTIVATIONS: dict[str, Callable[[te.Tensor], te.Tensor]] = {
    "relu": _clamped,
    "relu6": lambda x: _clamped(x, 6),
    "gelu": _gelu,
    "silu": _silu,
    "sigmoid": lambda x: _keeping_nan(_sigmoid, x),
    "tanh": lambda x: _keeping_nan(topi.fast_tanh, x),
}
