"""Says what each pointwise operator does to one element, with PyTorch's treatment of NaN and infinity.

LLVM calls libm once per lane for exp, erf and tanh, so on CPUs float32 gets polynomials that vectorise.

A kernel's stored key hashes these exact expressions, so even an equivalent rewrite loses the winners that use one.
"""

import math
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import torch
from tvm import tirx

Expr = Any
_INTEGER_OF = {"float32": "int32", "float64": "int64"}

# This says about how often an operator's expression repeats its operand. Fusion bounds the product along a chain.
REPEATS = dict.fromkeys(("exp", "sigmoid", "silu", "erf", "gelu", "tanh"), 25) | dict.fromkeys(
    ("relu", "clamp", "maximum", "minimum", "leaky_relu", "pow", "sign", "ne"), 4
)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def working_dtype(dtype: torch.dtype) -> str:
    """Returns the dtype that arithmetic is done in. Half precision is only a storage format."""
    return "float32" if dtype in (torch.float16, torch.bfloat16) else dtype_name(dtype)


def constant(value: float, dtype: str) -> Expr:
    """Returns a constant of that dtype, rounded, wrapped or overflowed as PyTorch would."""
    exact = torch.tensor(value, dtype=torch.float64 if isinstance(value, float) else torch.int64)
    return tirx.const(exact.to(getattr(torch, dtype)).item(), dtype)


def dtype_of(x: Expr) -> str:
    return str(x.ty.dtype)


def like(x: Expr, value: float) -> Expr:
    """Returns a constant of the same dtype as `x`."""
    return constant(value, dtype_of(x))


def is_nan(x: Expr) -> Expr:
    """Tests for NaN by the bits, since TVM simplifies x != x to false and does not vectorise isnan."""
    if dtype_of(x) not in _INTEGER_OF or isinstance(x, tirx.FloatImm):  # CUDA cannot take a literal's bits
        return tirx.const(isinstance(x, tirx.FloatImm) and math.isnan(x.value), "bool")
    bits = tirx.reinterpret(_INTEGER_OF[dtype_of(x)], x)
    infinity = 0x7F800000 if dtype_of(x) == "float32" else 0x7FF0000000000000
    return (bits & tirx.max_value(dtype_of(bits))) > like(bits, infinity)


def sort_key(x: Expr) -> Expr:
    """Returns an integer that orders as the float does, with NaN above all, and leaves an integer as it is.

    A maximum of such keys propagates NaN, and vectorises.
    """
    if dtype_of(x) not in _INTEGER_OF:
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
        return _not_equal(x, like(x, 0))
    return x.astype(dtype_name(dtype)).astype(working_dtype(dtype))


def _not_equal(a: Expr, b: Expr) -> Expr:
    return tirx.any(tirx.NE(a, b), is_nan(a), is_nan(b))  # TVM's != is false for NaN on CPUs


def _not(x: Expr) -> Expr:
    """Negates a boolean.

    A comparison goes through an integer, or TVM would turn not(a > b) into a <= b, which is false for NaN.
    """
    compares = isinstance(x, tirx.EQ | tirx.LT | tirx.LE | tirx.GT | tirx.GE | tirx.And | tirx.Or)
    return tirx.EQ(x.astype("int32") ^ 1, 1) if compares else tirx.Not(x)


def _clamp(x: Expr, low: Expr | None = None, high: Expr | None = None) -> Expr:
    x = x if low is None else tirx.Select(x < low, low, x)
    return x if high is None else tirx.Select(x > high, high, x)


def _polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    """Evaluates a polynomial by Horner's rule. The coefficient of the highest power comes first."""
    return reduce(lambda total, c: total * x + like(x, c), coefficients[1:], like(x, coefficients[0]))


def _exp(x: Expr) -> Expr:
    """Computes e^x in float32 to 2 ulp, as 2^n e^r with |r| <= ln(2)/2. What would be subnormal is zero."""
    bounded = _clamp(x, like(x, -86.5), like(x, 89.0))
    n = tirx.floor(bounded * math.log2(math.e) + 0.5)
    r = bounded - n * 0.693359375 - n * (math.log(2) - 0.693359375)  # the first product is exact
    twice_e_r = _polynomial(r, [2 * c for c in (1.3752832e-3, 8.366174e-3, 0.041669212, 0.16666542, 0.4999999, 1, 1)])
    half_two_n = tirx.reinterpret("float32", tirx.reinterpret("int32", n + (2.0**23 + 126)) << 23)
    return tirx.Select(x < -86.5, like(x, 0), twice_e_r * half_two_n)


def _odd_rational(x: Expr, limit: float, numerator: Sequence[float], denominator: Sequence[float]) -> Expr:
    """Evaluates x P(x²) / Q(x²), a minimax fit, to 3 ulp, of an odd function that rounds to 1 beyond `limit`."""
    square = x * x
    inside = x * _polynomial(square, numerator) / _polynomial(square, denominator)
    return tirx.Select(x > limit, like(x, 1), tirx.Select(x < -limit, like(x, -1), inside))


def _erf(x: Expr) -> Expr:
    numerator = (2.1082535e-06, 0.00028567662, 0.0036740373, 0.052480035, 0.18790027, 1.1283791)
    return _odd_rational(x, 3.85, numerator, (3.8731738e-05, 0.0011455257, 0.014785107, 0.11313001, 0.49985516, 1))


def _tanh(x: Expr) -> Expr:
    numerator = (1.464815e-08, 2.1508416e-05, 0.0035491642, 0.13425866, 1)
    return _odd_rational(x, 8.3, numerator, (8.2950635e-07, 0.00033739425, 0.02607993, 0.4675919, 1))


class ElementaryFunctions:
    """Holds the operators whose expression depends on the device or the dtype.

    `operator` finds a method by its node's name, which is part of stored keys, so the methods must not be renamed.
    """

    def __init__(self, device: str) -> None:
        self._on_cpu = device == "cpu"

    def exp(self, x: Expr) -> Expr:
        return _exp(x) if self._approximates(x) else tirx.exp(x)

    def erf(self, x: Expr) -> Expr:
        return _erf(x) if self._approximates(x) else tirx.erf(x)

    def tanh(self, x: Expr) -> Expr:
        return _tanh(x) if dtype_of(x) == "float32" else tirx.call_pure_extern("float64", "tanh", x)

    def sin(self, x: Expr) -> Expr:
        return self._without_fast_math(tirx.sin, x)

    def cos(self, x: Expr) -> Expr:
        return self._without_fast_math(tirx.cos, x)

    def log(self, x: Expr) -> Expr:
        return self._without_fast_math(tirx.log, x)

    def log2(self, x: Expr) -> Expr:
        return self._without_fast_math(tirx.log2, x)

    def pow(self, x: Expr, exponent: Expr) -> Expr:
        literal = exponent.value if isinstance(exponent, tirx.FloatImm | tirx.IntImm) else None
        if literal in (1, 2, 3, 4):
            return reduce(tirx.Mul, [x] * int(literal))
        if literal in (0.5, -0.5):
            return tirx.sqrt(x) if literal > 0 else like(x, 1) / tirx.sqrt(x)
        return self._without_fast_math(tirx.power, x, exponent)

    def sigmoid(self, x: Expr) -> Expr:
        return like(x, 1) / (self.exp(_negate(x)) + like(x, 1))

    def silu(self, x: Expr) -> Expr:
        return x * self.sigmoid(x)

    def gelu(self, x: Expr, approximate: str = "none") -> Expr:
        if approximate == "tanh":
            step = self.tanh(x * (x * x * like(x, 0.044715) + like(x, 1)) * like(x, math.sqrt(2 / math.pi)))
        else:
            step = self.erf(x * like(x, math.sqrt(0.5)))
        return x * (step * like(x, 0.5) + like(x, 0.5))

    def _without_fast_math(self, function: Callable[..., Expr], *operands: Expr) -> Expr:
        """Applies `function`, on CUDA in float64.

        TVM compiles CUDA with fast math, whose float32 sine drifts, and whose power of a negative number is NaN.
        """
        wide = operands if self._on_cpu else [x.astype("float64") for x in operands]
        return function(*wide).astype(dtype_of(operands[0]))

    def _approximates(self, x: Expr) -> bool:
        return self._on_cpu and dtype_of(x) == "float32"


def _negate(x: Expr) -> Expr:
    return x * like(x, -1)


def _libm(name: str) -> Callable[[Expr], Expr]:
    """Returns an operator that calls the C library's function of that name."""
    return lambda x: tirx.call_pure_extern(dtype_of(x), name + "f" * (dtype_of(x) == "float32"), x)


def _logical(on_booleans: Callable[..., Expr], on_integers: Callable[..., Expr]) -> Callable[..., Expr]:
    """Returns an operator that has one form for booleans and another for numbers."""
    return lambda *operands: (on_booleans if dtype_of(operands[0]) == "bool" else on_integers)(*operands)


# Each key is an ATen operator's name and a node's name. The operator gets a rule just by being listed here.
_OPERATORS: dict[str, Callable[..., Expr]] = {
    "add": _logical(tirx.Or, tirx.Add),
    "sub": tirx.Sub,
    "mul": _logical(tirx.And, tirx.Mul),
    "div": tirx.Div,
    "floor_divide": tirx.floordiv,
    "remainder": tirx.floormod,
    "neg": _negate,
    "abs": tirx.abs,
    "sign": lambda x: (x > like(x, 0)).astype(dtype_of(x)) - (x < like(x, 0)).astype(dtype_of(x)),
    "reciprocal": lambda x: like(x, 1) / x,
    "sqrt": tirx.sqrt,
    "rsqrt": lambda x: like(x, 1) / tirx.sqrt(x),
    **{name: _libm(name) for name in ("log1p", "expm1", "log10", "atan", "asin", "acos", "sinh", "cosh", "erfc")},
    "floor": tirx.floor,
    "ceil": tirx.ceil,
    "trunc": tirx.trunc,
    "round": tirx.nearbyint,
    "relu": lambda x: _clamp(x, like(x, 0)),
    "leaky_relu": lambda x, slope: tirx.Select(x > like(x, 0), x, x * slope),
    "clamp": _clamp,
    "maximum": _logical(tirx.Or, lambda a, b: tirx.Select(tirx.Or(a > b, is_nan(a)), a, b)),
    "minimum": _logical(tirx.And, lambda a, b: tirx.Select(tirx.Or(a < b, is_nan(a)), a, b)),
    "where": tirx.Select,
    "isnan": is_nan,
    "eq": tirx.EQ,
    "ne": _not_equal,
    "lt": tirx.LT,
    "le": tirx.LE,
    "gt": tirx.GT,
    "ge": tirx.GE,
    "bitwise_and": _logical(tirx.And, tirx.bitwise_and),
    "bitwise_or": _logical(tirx.Or, tirx.bitwise_or),
    "bitwise_xor": _logical(tirx.NE, tirx.bitwise_xor),
    "bitwise_not": _logical(_not, tirx.bitwise_not),
}
_BY_DEVICE = ("exp", "erf", "tanh", "sigmoid", "silu", "gelu", "sin", "cos", "log", "log2", "pow")
POINTWISE = frozenset((*_OPERATORS, *_BY_DEVICE))


def operator(name: str, device: str) -> Callable[..., Expr]:
    """Returns the function that builds a pointwise operator's expression for that kind of device."""
    return getattr(ElementaryFunctions(device), name) if name in _BY_DEVICE else _OPERATORS[name]
