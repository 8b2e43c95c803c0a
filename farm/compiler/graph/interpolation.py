"""Traces `interpolate` so that it gives what PyTorch's kernels give, where PyTorch's own decomposition does not."""

import inspect
import math
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode


def with_eager_interpolation(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps a function that is about to be traced. Tracing decomposes `interpolate` before any table is asked."""

    def wrapped(*args: Any) -> Any:
        with _EagerInterpolation():
            return function(*args)

    return wrapped


class _EagerInterpolation(TorchFunctionMode):
    """Replaces the calls of `interpolate` whose decomposition is not faithful."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is not functional.interpolate:
            return function(*args, **(kwargs or {}))
        call = inspect.signature(function).bind(*args, **(kwargs or {}))
        call.apply_defaults()
        x, _, factor, mode, corners, recomputes, antialias = call.args
        result = function(*call.args)
        factors = factor if isinstance(factor, list | tuple) else [factor] * (x.dim() - 2)
        if factor is not None and not recomputes and any(map(_may_be_ignored, factors, x.shape[2:])):
            return _interpolate(x, [float(each) for each in factors], mode, corners, antialias)
        return result


def _may_be_ignored(factor: float, extent: int) -> bool:
    """Says whether a scale factor is neither 1 nor 2, yet keeps or doubles the extent.

    Some of PyTorch's kernels then use the 1 or the 2. Which one runs depends on the device, the layout and the size.
    """
    return factor not in (1, 2) and math.floor(extent * factor) in (extent, 2 * extent)


def _in_pytorch(
    x: torch.Tensor, factors: list[float], mode: str, corners: bool | None, antialias: bool
) -> torch.Tensor:
    return functional.interpolate(x, None, factors, mode, corners, antialias=antialias)


# Tracing does not look into an operator of our own, so it runs in PyTorch.
_interpolate = torch.library.custom_op("farm::interpolate", _in_pytorch, mutates_args=())
_interpolate.register_fake(_in_pytorch)
