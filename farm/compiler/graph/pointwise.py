"""Says what each pointwise operator does to one element, with PyTorch's treatment of NaN, infinity and overflow.

No operator lets TVM's simplifier see an operand that it has unsound rules for. Those are all integers and booleans,
and the floats that are compared or subtracted. `operands.py` prepares the operands of the rest.

A kernel's stored key hashes these exact expressions, so even an equivalent rewrite loses the winners that use one.
"""

from collections.abc import Callable
from functools import partial, reduce

from tvm import ir, tirx

from farm.compiler.graph.elementary import ElementaryFunctions, clamp
from farm.compiler.graph.scalars import Expr, dtype_of, is_nan, like, opaque, opaque_pair, wrapping

Operator = Callable[..., Expr]


def _libm(name: str) -> Operator:
    """Returns an operator that calls the C library's function of that name."""
    return lambda x: tirx.call_pure_extern(dtype_of(x), name + "f" * (dtype_of(x) == "float32"), x)


def _comparison(compare: Operator) -> Operator:
    """Returns an operator that compares numbers or booleans. What reads its result makes that opaque."""

    def compared(*operands: Expr) -> Expr:
        return compare(*opaque_pair(*(x.astype("int32") if dtype_of(x) == "bool" else x for x in operands)))

    return compared


def _power(multiply: Operator, x: Expr, exponent: Expr) -> Expr:
    literal = exponent.value if isinstance(exponent, tirx.FloatImm | tirx.IntImm) else None
    if literal in (1, 2, 3, 4):
        return reduce(multiply, [x] * int(literal))
    if literal in (0.5, -0.5):
        return tirx.sqrt(x) if literal > 0 else like(x, 1) / tirx.sqrt(x)
    return ir.Call("tirx.pow", [x, exponent], ret_ty=dtype_of(x))  # `tirx.power` would print a warning


def _of_opaque(function: Operator) -> Operator:
    """Returns the operator with its operands made opaque, but for constants, for which TVM's rules are sound."""
    return lambda *operands: function(*(x if x is None or isinstance(x, tirx.IntImm) else opaque(x) for x in operands))


# Each key of these tables is an ATen operator's name and a node's name. The operator gets a rule by being listed.
_ON_ALL: dict[str, Operator] = {
    "where": tirx.Select,
    "isnan": is_nan,
    "eq": _comparison(tirx.EQ),
    "ne": _comparison(lambda a, b: tirx.Not(opaque(tirx.EQ(a, b)))),  # TVM's != is false for NaN on CPUs
    "lt": _comparison(tirx.LT),
    "le": _comparison(tirx.LE),
    "gt": _comparison(tirx.GT),
    "ge": _comparison(tirx.GE),
}
_ON_NUMBERS: dict[str, Operator] = {
    "sign": lambda x: (x > like(x, 0)).astype(dtype_of(x)) - (x < like(x, 0)).astype(dtype_of(x)),
    "relu": lambda x: clamp(x, like(x, 0)),
    "clamp": clamp,
    "maximum": lambda a, b: tirx.Select(tirx.Or(a > b, is_nan(a)), a, b),
    "minimum": lambda a, b: tirx.Select(tirx.Or(a < b, is_nan(a)), a, b),
}
_ON_FLOATS: dict[str, Operator] = _ON_NUMBERS | {
    "add": tirx.Add,
    "sub": tirx.Sub,
    "mul": tirx.Mul,
    "div": tirx.Div,
    "pow": partial(_power, tirx.Mul),
    "neg": lambda x: x * like(x, -1),
    "abs": tirx.abs,
    "reciprocal": lambda x: like(x, 1) / x,
    "rsqrt": lambda x: like(x, 1) / tirx.sqrt(x),
    "round": tirx.nearbyint,
    "leaky_relu": lambda x, slope: tirx.Select(x > like(x, 0), x, x * slope),
    **{name: getattr(tirx, name) for name in ("sqrt", "floor", "ceil", "trunc", "sin", "cos", "log", "log2")},
    **{name: _libm(name) for name in ("log1p", "expm1", "log10", "atan", "asin", "acos", "sinh", "cosh", "erfc")},
}
_ELEMENTARY = ("exp", "erf", "tanh", "sigmoid", "silu", "gelu")
_ON_INTEGERS: dict[str, Operator] = _ON_NUMBERS | {
    "floor_divide": tirx.floordiv,
    "remainder": tirx.floormod,
    **{name: getattr(tirx, name) for name in ("bitwise_and", "bitwise_or", "bitwise_xor", "bitwise_not")},
}
_ON_BOOLEANS: dict[str, Operator] = {
    **dict.fromkeys(("add", "maximum", "bitwise_or"), tirx.Or),
    **dict.fromkeys(("mul", "minimum", "bitwise_and"), tirx.And),
    **dict.fromkeys(("sign", "abs"), lambda x: x),
    "bitwise_xor": _ON_ALL["ne"],
    "bitwise_not": tirx.Not,
}
POINTWISE = frozenset((*_ON_ALL, *_ON_FLOATS, *_ELEMENTARY, *_ON_INTEGERS))


def _wrapping_operators(device: str) -> dict[str, Operator]:
    """Returns the operators on integers whose results may not fit."""
    add, subtract, multiply = (partial(wrapping, x, device=device) for x in (tirx.Add, tirx.Sub, tirx.Mul))
    return {
        "add": add,
        "sub": subtract,
        "mul": multiply,
        "pow": partial(_power, multiply),
        "neg": lambda x: subtract(like(x, 0), x),
        "abs": lambda x: (
            x if dtype_of(x) == "uint8" else multiply(x, (opaque(x) >> (x.ty.dtype.bits - 1)) | like(x, 1))
        ),
    }


def operator(name: str, dtype: str, device: str) -> Operator | None:
    """Returns the function that builds an operator's expression, or None if it takes no operands of that dtype."""
    if name in _ON_ALL:
        return _ON_ALL[name]
    if "float" in dtype:
        return getattr(ElementaryFunctions(device), name) if name in _ELEMENTARY else _ON_FLOATS.get(name)
    if dtype == "uint8" and name in _ON_NUMBERS:  # TVM fails to partition a loop that asks if one of these is below 0
        signed = _of_opaque(_ON_NUMBERS[name])
        return lambda *operands: signed(*(x if x is None else x.astype("int32") for x in operands)).astype(dtype)
    if function := (_ON_BOOLEANS if dtype == "bool" else _ON_INTEGERS).get(name):
        return _of_opaque(function)
    return None if dtype == "bool" else _wrapping_operators(device).get(name)
