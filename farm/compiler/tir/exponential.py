"""Computes the exponential of a float32 with a polynomial, which vectorises where a call of libm does not.

A kernel's stored key hashes these exact expressions, so even an equivalent rewrite loses the winners that use one.
"""

import ctypes
import math
from collections.abc import Sequence
from functools import reduce
from typing import Any

from tvm import tirx

Expr = Any


def _float(value: float) -> Expr:
    return tirx.const(ctypes.c_float(value).value, "float32")


def polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    """Evaluates a float32 polynomial by Horner's rule. The coefficient of the highest power comes first."""
    return reduce(lambda total, c: total * x + _float(c), coefficients[1:], _float(coefficients[0]))


def _exp_parts(x: Expr, lowest: float) -> tuple[Expr, Expr]:
    """Returns n and 2 e^r, for which e^x is 2^n e^r to 2 ulp of float32, with |r| <= ln(2)/2."""
    bounded = tirx.Select(x < _float(lowest), _float(lowest), x)
    bounded = tirx.Select(bounded > _float(89.0), _float(89.0), bounded)
    n = tirx.floor(bounded * math.log2(math.e) + 0.5)
    r = bounded - n * 0.693359375 - n * (math.log(2) - 0.693359375)  # the first product is exact
    return n, polynomial(r, [2 * c for c in (1.3752832e-3, 8.366174e-3, 0.041669212, 0.16666542, 0.4999999, 1, 1)])


def _power_of_two(n: Expr, shift: int | Expr) -> Expr:
    """Returns 2^(n + shift - 127), which must be a normal float32, for a whole number n."""
    return tirx.reinterpret("float32", tirx.reinterpret("int32", n + (2.0**23 + shift)) << 23)


def normal_exp(x: Expr) -> Expr:
    """Computes e^x in float32, except that what is near the subnormal numbers or among them becomes zero."""
    n, twice_e_r = _exp_parts(x, -86.5)
    return tirx.Select(x < -86.5, _float(0), twice_e_r * _power_of_two(n, 126))


def exp(x: Expr) -> Expr:
    """Computes e^x in float32. For a negative x, 2^n is split into two factors, so that each is a normal number.

    Where the result is zero, so is a factor, since many processors are slow to underflow.
    """
    n, twice_e_r = _exp_parts(x, -104.0)
    large = twice_e_r * _power_of_two(n, tirx.Select(x < 0, _float(190), _float(126)))
    return large * tirx.Select(x < -104.0, _float(0), tirx.Select(x < 0, _float(2.0**-64), _float(1)))


def scaled_exp(x: Expr) -> Expr:
    """Computes 2^64 e^x for an x of at most zero. That is a normal number wherever float32 can hold e^x."""
    n, twice_e_r = _exp_parts(x, -104.0)
    return tirx.Select(x < -104.0, _float(0), twice_e_r * _power_of_two(n, 190))
