"""Holds the constants, conversions and bit-level operations on one element that TVM does not get right by itself.

TVM treats data as it treats loop indices. Its simplifier, which runs when a function is made and in several lowering
passes, assumes that nothing is NaN, rounds or wraps, and it tells LLVM that integers do not overflow. It also rounds to
bfloat16 only when it stores a parameter. `opaque`, `wrapping` and `rounded` each take one of these liberties away.

A kernel's stored key hashes these exact expressions, so even an equivalent rewrite loses the winners that use one.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from tvm import ir, tirx

Expr = Any
HALF_PRECISION = (torch.float16, torch.bfloat16)
_INTEGER_OF = {"float32": "int32", "float64": "int64"}

# This says about how often an operator's expression repeats its operand, or how often TVM's simplifier goes through it.
# Fusion bounds the product along a chain.
REPEATS = (
    dict.fromkeys(("exp", "sigmoid", "silu", "erf", "gelu", "tanh"), 25)
    | dict.fromkeys(("relu", "clamp", "maximum", "minimum", "leaky_relu", "pow", "sign"), 4)
    | dict.fromkeys(("eq", "ne", "lt", "le", "gt", "ge", "bitwise_xor", "floor_divide", "remainder"), 4)
    | dict.fromkeys(("cast", "abs", "floor", "ceil", "trunc", "round"), 3)  # of bfloat16, or of integers
)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def working_dtype(dtype: torch.dtype) -> str:
    """Returns the dtype that arithmetic is done in. Half precision is only a storage format."""
    return "float32" if dtype in HALF_PRECISION else dtype_name(dtype)


def constant(value: float, dtype: str) -> Expr:
    """Returns a constant of that dtype, rounded, wrapped or overflowed as PyTorch would."""
    whole = torch.int64 if value < 2**63 else torch.uint64
    exact = torch.tensor(value, dtype=torch.float64 if isinstance(value, float) else whole)
    return tirx.const(exact.to(getattr(torch, dtype)).item(), dtype)


def dtype_of(x: Expr) -> str:
    return str(x.ty.dtype)


def like(x: Expr, value: float) -> Expr:
    """Returns a constant of the same dtype as `x`."""
    return constant(value, dtype_of(x))


def is_float(x: Expr) -> bool:
    return dtype_of(x) in _INTEGER_OF


def reinterpret(dtype: str, x: Expr) -> Expr:
    """Takes the bits of `x` as another dtype. TVM's own function leaves the call out where the dtypes are equal."""
    return ir.Call("tirx.reinterpret", [x], ret_ty=dtype)


def opaque(x: Expr) -> Expr:
    """Returns `x` in a form that TVM's simplifier knows nothing about, and that costs no instruction."""
    if dtype_of(x) == "bool":
        return opaque(x.astype("uint32")).astype("bool")
    if isinstance(x, tirx.FloatImm):  # CUDA cannot take a literal's bits
        size = ir.Call("tirx.fabs", [x], ret_ty=dtype_of(x))
        return size * like(x, math.copysign(1, x.value))
    if not is_float(x):  # TVM takes the bits of a literal 0, which `x` may turn out to be, for a null pointer
        x = x | opaque(tirx.const(0, "float32")).astype(dtype_of(x))
    return reinterpret(dtype_of(x), x)


def opaque_pair(a: Expr, b: Expr) -> tuple[Expr, Expr]:
    """Makes two numbers opaque in different ways, so that the simplifier cannot even tell whether they are equal."""
    return opaque(a), reinterpret(dtype_of(b), reinterpret(f"uint{b.ty.dtype.bits}", opaque(b)))


def wrapping(operation: Callable[[Expr, Expr], Expr], a: Expr, b: Expr, device: str) -> Expr:
    """Adds, subtracts or multiplies integers, and wraps around where the result does not fit.

    In CUDA, unsigned integers wrap. LLVM is told that those do not overflow either, so it gets integers of 128 bits,
    which it narrows again by itself. The result is not cast to a signed dtype, whose operand TVM simplifies twice.
    """
    dtype = dtype_of(a)
    if dtype not in ("int32", "int64"):
        return opaque(operation(opaque(a), opaque(b)))
    safe = f"u{dtype}" if device == "cuda" else "int128"
    return reinterpret(dtype, operation(opaque(a).astype(safe), opaque(b).astype(safe)).astype(f"u{dtype}"))


def is_nan(x: Expr) -> Expr:
    """Tests for NaN by the bits, since TVM does not vectorise isnan."""
    if not is_float(x) or isinstance(x, tirx.FloatImm):
        return tirx.const(isinstance(x, tirx.FloatImm) and math.isnan(x.value), "bool")
    bits = tirx.reinterpret(_INTEGER_OF[dtype_of(x)], x)
    infinity = 0x7F800000 if dtype_of(x) == "float32" else 0x7FF0000000000000
    return (bits & tirx.max_value(dtype_of(bits))) > like(bits, infinity)


def sort_key(x: Expr) -> Expr:
    """Returns an integer that orders as the float does, with NaN above all, and leaves an integer as it is.

    A maximum of such keys propagates NaN, and vectorises.
    """
    if not is_float(x):
        return x
    bits = tirx.reinterpret(_INTEGER_OF[dtype_of(x)], x)
    return tirx.Select(is_nan(x), tirx.max_value(dtype_of(bits)), _flip_negatives(bits))


def from_sort_key(key: Expr, dtype: str) -> Expr:
    """Undoes `sort_key`."""
    return tirx.reinterpret(dtype, _flip_negatives(key)) if dtype in _INTEGER_OF else key


def _flip_negatives(bits: Expr) -> Expr:
    return tirx.Select(bits < 0, bits ^ tirx.max_value(dtype_of(bits)), bits)


def convert(x: Expr, dtype: torch.dtype) -> Expr:
    """Converts `x` to `dtype` as PyTorch would, and returns it in that dtype's working dtype."""
    if dtype == torch.bool and dtype_of(x) != "bool":
        return tirx.Not(opaque(tirx.EQ(opaque(x), like(x, 0))))
    if dtype in HALF_PRECISION:
        return rounded(x.astype("float32"), dtype) if dtype_of(x) != "bool" else x.astype("float32")
    if is_float(x) and dtype in (torch.uint8, torch.int8, torch.int16):  # what does not fit wraps around
        x = opaque(x.astype("int64" if dtype == torch.uint8 else "int32"))
    return x.astype(dtype_name(dtype))


def rounded(x: Expr, dtype: torch.dtype) -> Expr:
    """Rounds a float32 to the nearest number of a half-precision dtype, or to the even one of two."""
    if dtype == torch.float16:
        return x.astype("float16").astype("float32")
    bits = reinterpret("uint32", x)
    carried = bits + (((bits >> 16) & 1) + tirx.const(0x7FFF, "uint32"))
    return tirx.Select(is_nan(x), like(x, math.nan), reinterpret("float32", carried >> 16 << 16))


def with_plain_nan(x: Expr) -> Expr:
    """Replaces any NaN with the usual one. When TVM stores a NaN with every bit set as bfloat16, it rounds to zero."""
    return tirx.Select(is_nan(x), like(x, math.nan), x)
