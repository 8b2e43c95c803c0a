"""Holds the ATen rules and patterns for products of 8-bit integers, and for those of floats and quantised weights.

`aten_rules.py` says what a rule and a pattern are. The nodes that they add are part of stored keys.
"""

import math
from typing import Any

import torch

from farm.compiler.graph.affine import BYTE_DTYPES, Affine, affine_form, grouped_weight, operands_of
from farm.compiler.graph.aten_rules import AtenCall, BetterInPyTorchError, pattern, require, rule
from farm.compiler.graph.builder import GraphBuilder
from farm.compiler.graph.nodes import View
from farm.compiler.graph.quantised_weights import Dequantization, unpacked_int4, within_four_bits
from farm.compiler.graph.scalars import working_dtype

_MAX_DEPTH = 2**31 // (255 * 128)  # up to which no sum of products overflows 32 bits
_GROUP_STEP = 8  # a kernel reads up to this many integers at once, which must be of one group
_INT4_GROUP_SIZES = (32, 64, 128, 256)
_TO_UNSIGNED = 128  # adding this turns every int8 into a uint8


def _is_shallow(depth: Any) -> bool:
    return isinstance(depth, int) and depth <= _MAX_DEPTH


def _integer_product(build: GraphBuilder, a: View, b: View) -> View:
    args = [build.contiguous(a), build.unsliced(b), None, (0, 1), "int32"]
    return build.in_tvm("anchor", "matmul", args, (a.shape[0], b.shape[1]), torch.int32)


@rule("_int_mm.default")
def _integer_matmul(call: AtenCall, a: View, b: View) -> View:
    if call.device != "cpu" or not _is_shallow(a.shape[1]):
        raise BetterInPyTorchError
    require(a.dtype in BYTE_DTYPES and b.dtype == torch.int8)
    return _integer_product(call.build, a, b)


@pattern("sub.Tensor")
def _signed_matmul(call: AtenCall, product: View, correction: Any, alpha: float) -> View | None:
    """Multiplies the int8 matrix itself where the graph computes `(a + 128) @ b - b.sum(0) * 128`.

    torchao writes that on CPUs that have VNNI and no AMX. The shift would keep a norm from quantising its own rows.
    """
    is_whole_product = product.node.name == "matmul" and product.is_whole and product.shape == call.shape
    if not is_whole_product or alpha != 1 or not product.dtype == call.dtype == torch.int32:
        return None
    shifted, b = product.node.args[:2]
    if (a := _before_shift(shifted)) and _is_shift_correction(correction, b):
        return _integer_product(call.build, a, b)
    return None


def _before_shift(x: View) -> View | None:
    """Returns `a` if `x` is `(a.int() + 128).byte()` and `a` holds int8."""
    narrowed = operands_of(x, "cast") if x.dtype == torch.uint8 else None
    terms = operands_of(narrowed[0], "add") if narrowed and narrowed[0].dtype == torch.int32 else None
    widened = operands_of(terms[0], "cast") if terms and terms[1] == _TO_UNSIGNED else None
    return widened[0] if widened and widened[0].dtype == torch.int8 else None


def _is_shift_correction(x: Any, b: View) -> bool:
    """Says whether `x` is `b.sum(0, keepdim=True) * 128` in int32, for a weight `b`."""

    def arguments(row: Any, operator: str) -> tuple[Any, ...]:
        is_row = isinstance(row, View) and row == View.of(row.node, (1, b.shape[1]), (0, 1))
        covers_node = is_row and row.dtype == torch.int32 and row.node.size == b.shape[1]
        return row.node.args if covers_node and row.node.name == operator else ()

    factors = arguments(x, "aten.mul.Tensor")
    return factors[1:] == (_TO_UNSIGNED,) and arguments(factors[0], "aten.sum.dim_IntList") == (b, [0], True)


@pattern("mm.default", "bmm.default")
def _quantized_matmul(call: AtenCall, a: View, b: View, bias: View | None = None) -> View | None:
    """Multiplies by a weight's integers where the graph dequantises them first."""
    if call.device != "cpu" or working_dtype(call.dtype) != "float32" or a.dtype != call.dtype or any(b.strides[:-2]):
        return None
    matrix = View(b.node, b.shape[-2:], b.strides[-2:], b.offset)
    if not (weight := grouped_weight(matrix.permute((1, 0)))):
        return None
    build, depth = call.build, matrix.shape[0]
    a = build.reshape(a, (math.prod(a.shape[:-1]), depth))
    left = affine_form(a)
    takes_integers = weight.integers.dtype == torch.int8 and weight.integers.shape[1] == 1 and _is_shallow(depth)
    bits = 4 if weight.integers.node.function is within_four_bits else 8
    if left and left.is_uniform_in_rows and takes_integers and bits == 8:
        product = _affine_product(call.widened, left, weight)
        product = call.widened.pointwise("add", product, bias) if bias else product
        return build.reshape(build.cast(product, call.dtype), call.shape)
    columns, groups, size = weight.integers.shape
    if groups > 1 and size % _GROUP_STEP:
        return None

    def by_group(x: Any) -> Any:
        return build.reshape(x.narrow(2, 0, 1), (columns, groups)).permute((1, 0)) if isinstance(x, View) else x

    form = Dequantization(bits, groups, by_group(weight.zero), by_group(weight.scale))
    integers = build.reshape(weight.integers, (columns, depth))
    return build.reshape(_weight_only_product(build, a, integers, form, bias), call.shape)


@pattern("addmm.default")
def _quantized_add_matmul(call: AtenCall, bias: View, a: View, b: View, beta: float, alpha: float) -> View | None:
    return _quantized_matmul(call, a, b, bias) if beta == alpha == 1 else None


@rule("_weight_int8pack_mm.default")
def _int8_weight_matmul(call: AtenCall, a: View, integers: View, scales: View) -> View:
    if call.device != "cpu" or not (integers.is_static and scales.is_static):
        raise BetterInPyTorchError
    return _weight_only_product(call.build, a, integers, Dequantization(8, 1, scale=scales.unsqueeze(0)))


@rule("_weight_int4pack_mm_for_cpu.default")
def _int4_weight_matmul(call: AtenCall, a: View, packed: View, size: int, parameters: View) -> View:
    """Takes a scale and an offset for each [group, column]. PyTorch refuses all that this leaves to it."""
    groups, columns, _ = parameters.shape
    is_valid = size in _INT4_GROUP_SIZES and groups * size == a.shape[1] and columns == call.shape[1]
    if not (packed.is_static and parameters.is_static and is_valid and columns % 16 == 0):
        raise BetterInPyTorchError
    integers = call.build.in_pytorch(unpacked_int4, [packed], (columns, a.shape[1]), torch.uint8)
    scale, offset = (call.build.reshape(parameters.narrow(2, n, 1), (groups, columns)) for n in (0, 1))
    return _weight_only_product(call.build, a, integers, Dequantization(4, groups, 8, scale, offset))


def _weight_only_product(
    build: GraphBuilder, a: View, integers: View, form: Dequantization, bias: View | None = None
) -> View:
    """Multiplies floats by the weight that `form` makes of `integers`, which are [column, depth]."""
    parameters = (
        build.in_pytorch(torch.clone, [x], x.shape, x.dtype) if isinstance(x, View) else x for x in form.parameters
    )
    shape, weight = (a.shape[0], integers.shape[0]), build.unsliced(integers).permute((1, 0))
    args = [build.unsliced(a), weight, bias and bias.expand(shape), (0, 1), None, [*form[:2], *parameters]]
    return build.in_tvm("anchor", "matmul", args, shape, a.dtype)


def _affine_product(call: AtenCall, left: Affine, weight: Affine) -> View:
    """Multiplies the integers, and corrects each sum for the zeros and scales of its row and its column."""
    build, (columns, _, depth) = call.build, weight.integers.shape
    b = build.reshape(weight.integers, (columns, depth)).permute((1, 0))
    total = build.cast(_integer_product(build, left.integers, b), call.dtype)

    def by_row(x: Any) -> Any:
        return x.narrow(1, 0, 1).expand(total.shape) if isinstance(x, View) else x

    def by_column(x: Any) -> Any:
        return build.reshape(x.narrow(2, 0, 1), (columns,)).expand(total.shape) if isinstance(x, View) else x

    if left.zero is not None:
        sums = build.in_pytorch(_column_sums, [b], (columns,), call.dtype).expand(total.shape)
        total = call.pointwise("sub", total, call.pointwise("mul", sums, by_row(left.zero)))
    if weight.zero is not None:
        centred = build.cast(left.integers, call.dtype)
        centred = centred if left.zero is None else call.pointwise("sub", centred, left.zero)
        sums = build.reduce("sum", centred, [1]).expand(total.shape)
        total = call.pointwise("sub", total, call.pointwise("mul", sums, by_column(weight.zero)))
    for scale in (by_row(left.scale), by_column(weight.scale)):
        total = total if scale is None else call.pointwise("mul", total, scale)
    return total


def _column_sums(b: torch.Tensor) -> torch.Tensor:
    return b.sum(0, dtype=torch.int32).float()
