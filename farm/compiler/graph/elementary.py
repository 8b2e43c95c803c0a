"""Computes the exponential, the error function and the like, for one element.

LLVM calls libm once per lane for exp, erf and tanh, so on CPUs float32 gets polynomials that vectorise.

A kernel's stored key hashes these exact expressions, so even an equivalent rewrite loses the winners that use one.
"""

import math
from collections.abc import Sequence

from tvm import tirx

from farm.compiler.graph.scalars import Expr, dtype_of, like
from farm.compiler.tir import exponential
from farm.compiler.tir.exponential import polynomial


def clamp(x: Expr, low: Expr | None = None, high: Expr | None = None) -> Expr:
    x = x if low is None else tirx.Select(x < low, low, x)
    return x if high is None else tirx.Select(x > high, high, x)


def _odd_rational(x: Expr, limit: float, numerator: Sequence[float], denominator: Sequence[float]) -> Expr:
    """Evaluates x P(x²) / Q(x²), a minimax fit, to 3 ulp, of an odd function that rounds to 1 beyond `limit`."""
    square = x * x
    inside = x * polynomial(square, numerator) / polynomial(square, denominator)
    return tirx.Select(x > limit, like(x, 1), tirx.Select(x < -limit, like(x, -1), inside))


def _erf(x: Expr) -> Expr:
    numerator = (2.1082535e-06, 0.00028567662, 0.0036740373, 0.052480035, 0.18790027, 1.1283791)
    return _odd_rational(x, 3.85, numerator, (3.8731738e-05, 0.0011455257, 0.014785107, 0.11313001, 0.49985516, 1))


def _tanh(x: Expr) -> Expr:
    numerator = (1.464815e-08, 2.1508416e-05, 0.0035491642, 0.13425866, 1)
    return _odd_rational(x, 8.3, numerator, (8.2950635e-07, 0.00033739425, 0.02607993, 0.4675919, 1))


class ElementaryFunctions:
    """Holds the functions whose expression depends on the device or the dtype.

    `pointwise.operator` finds a method by its node's name, which is part of stored keys, so none may be renamed.
    """

    def __init__(self, device: str) -> None:
        self._on_cpu = device == "cpu"

    def exp(self, x: Expr) -> Expr:
        return exponential.exp(x) if self._approximates(x) else tirx.exp(x)

    def normal_exp(self, x: Expr) -> Expr:
        """Computes e^x for a use in which results below 3e-38 may be zero, such as a term that is added to 1."""
        return exponential.normal_exp(x) if self._approximates(x) else tirx.exp(x)

    def erf(self, x: Expr) -> Expr:
        return _erf(x) if self._approximates(x) else tirx.erf(x)

    def tanh(self, x: Expr) -> Expr:
        return _tanh(x) if dtype_of(x) == "float32" else tirx.call_pure_extern("float64", "tanh", x)

    def sigmoid(self, x: Expr) -> Expr:
        return like(x, 1) / (self.normal_exp(x * like(x, -1)) + like(x, 1))

    def silu(self, x: Expr) -> Expr:
        return x * self.sigmoid(x)

    def gelu(self, x: Expr, approximate: str = "none") -> Expr:
        if approximate == "tanh":
            step = self.tanh(x * (x * x * like(x, 0.044715) + like(x, 1)) * like(x, math.sqrt(2 / math.pi)))
        else:
            step = self.erf(x * like(x, math.sqrt(0.5)))
        return x * (step * like(x, 0.5) + like(x, 0.5))

    def _approximates(self, x: Expr) -> bool:
        return self._on_cpu and dtype_of(x) == "float32"
