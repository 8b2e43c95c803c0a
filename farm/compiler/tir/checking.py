"""Draws inputs that a function can safely be run on, and says how far its outputs may be off."""

from collections.abc import Iterator
from typing import Any

import torch

from farm.compiler.tir.dataflow import Dataflow
from farm.measure.outputs import SPLIT_FLOAT32_EPSILON, tolerance

Tensors = dict[int, torch.Tensor]  # by the index of the parameter

_POSITIVE = (0.25, 1.0)
_FALLBACK_RANGES = (_POSITIVE, (-0.05, 0.05), (0.001, 0.01), (1.5, 4.0))


def relative_tolerance(flow: Dataflow, dtype: torch.dtype) -> float:
    """Returns the relative error that is allowed in an output of this dtype.

    An output is only as exact as the coarsest dtype that the function rounds to, or sums in.
    """
    epsilon = SPLIT_FLOAT32_EPSILON if flow.splits_float32 else 0.0
    for name, terms in flow.stored_dtypes().items():
        stored = getattr(torch, name, torch.int32)
        if stored.is_floating_point:
            # A sum that is accumulated in a narrow float loses more, the longer it is.
            growth = max(1.0, terms**0.5 / 4) if stored.itemsize < 4 else 1
            epsilon = max(epsilon, torch.finfo(stored).eps * growth)
    return tolerance(dtype, flow.reduction, epsilon)


def random_inputs(flow: Dataflow) -> Iterator[Tensors]:
    """Yields the same few sets of inputs on every call, so that a caller can take the first that gives usable outputs.

    The first set is normally distributed, except where a parameter must be positive. Each later one draws all floats
    from one of `_FALLBACK_RANGES`. Integers that are used as indices always stay within their buffers.
    """
    limits, positive, factors = flow.index_limits(), flow.needing_positive(), flow.summed_factors()
    for fallback in (None, *_FALLBACK_RANGES):
        generator, inputs = torch.Generator().manual_seed(0), {}
        for index in flow.inputs:
            layout = flow.layouts[index]
            if layout.dtype.is_floating_point:
                bounds = fallback or (_POSITIVE if index in positive else None)
                scale = factors.get(index, 1) ** -0.5  # keeps a sum of products about as large as its inputs
                values = _floats(layout.shape, bounds, generator) * scale
            else:
                low, high = _integer_range(layout.dtype, limits.get(index), index in positive)
                values = torch.randint(low, high, layout.shape, generator=generator)
            inputs[index] = values.to(layout.dtype)
        yield inputs


def _floats(shape: tuple[int, ...], bounds: Any, generator: torch.Generator) -> torch.Tensor:
    """Draws uniformly between the bounds, or without any, from the standard normal distribution."""
    if bounds is None:
        return torch.randn(shape, generator=generator)
    return torch.rand(shape, generator=generator, dtype=torch.float64) * (bounds[1] - bounds[0]) + bounds[0]


def _integer_range(dtype: torch.dtype, limit: int | None, positive: bool) -> tuple[int, int]:
    """Returns the half-open range to draw from. `limit` is given for a parameter that is used as an index."""
    if dtype == torch.bool:
        return 0, 2
    if limit is not None:
        return int(positive and limit > 1), min(limit, torch.iinfo(dtype).max)
    if dtype.itemsize == 1 and not positive:
        return torch.iinfo(dtype).min, torch.iinfo(dtype).max + 1
    return int(positive), 16
