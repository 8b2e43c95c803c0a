"""Keeps a sum exact enough in whatever order a schedule adds up its terms.

Added one after another, n floats lose up to n roundings, where PyTorch adds in a tree or in blocks. So a long sum is
accumulated with more bits. A sum of integers is too, since LLVM is told that it does not overflow.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from tvm import tirx

from farm.compiler.graph.scalars import (
    HALF_PRECISION,
    Expr,
    dtype_name,
    dtype_of,
    like,
    opaque,
    opaque_pair,
    reinterpret,
    wrapping,
)
from farm.compiler.tir.sum_lengths import MAX_PRODUCTS, MAX_ROW_TERMS, MAX_STRIDED_TERMS, is_long

__all__ = ["MAX_PRODUCTS", "MAX_ROW_TERMS", "MAX_STRIDED_TERMS", "Accumulation", "accumulation"]


@dataclass(frozen=True)
class Accumulation:
    """Says how to add terms up: each of `parts` takes a part of a term, and `join` makes one sum of the parts' sums."""

    parts: Sequence[Callable[[Expr], Expr]] = (lambda term: term,)
    join: Callable[..., Expr] = lambda total: total


def accumulation(dtype: torch.dtype, terms: int, limit: int, device: str) -> Accumulation:
    """Returns the way to add up that many terms. `limit` is one of the constants of `sum_lengths`."""
    if dtype == torch.int64:
        return Accumulation(
            (lambda term: opaque(term) >> 32, lambda term: opaque(term) & like(term, 2**32 - 1)),
            lambda high, low: wrapping(tirx.Add, wrapping(tirx.Mul, high, like(high, 2**32), device), low, device),
        )
    if dtype == torch.int32:
        return _widened("int64", "int32")
    if dtype in (torch.float32, *HALF_PRECISION):
        return _widened("float64", "float32") if is_long(terms, limit, dtype_name(dtype)) else Accumulation()
    # A product that is split in two could not be tiled.
    if dtype == torch.float64 and terms > limit and limit != MAX_PRODUCTS:
        return Accumulation((_leading_bits, _trailing_bits), tirx.Add)
    return Accumulation()


def _widened(wide: str, narrow: str) -> Accumulation:
    def widen(term: Expr) -> Expr:
        return (opaque(term) if "int" in wide else term).astype(wide)

    return Accumulation((widen,), lambda total: total.astype(narrow))


def _leading_bits(x: Expr) -> Expr:
    """Keeps the upper half of a float64, so that billions of such terms add up with no rounding."""
    return reinterpret(dtype_of(x), reinterpret("int64", x) >> 32 << 32)


def _trailing_bits(x: Expr) -> Expr:
    """Returns what `_leading_bits` leaves out."""
    return tirx.Select(tirx.EQ(tirx.abs(x), like(x, math.inf)), like(x, 0), tirx.Sub(*opaque_pair(x, _leading_bits(x))))
