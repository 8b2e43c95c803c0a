"""Computes each node in PyTorch. That is a kernel's baseline, and what runs in its place where the baseline wins.

Each function takes a node's arguments as they are, so images are NHWC.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from farm.compiler.graph import winograd
from farm.compiler.graph.nodes import IntPair
from farm.compiler.graph.quantised_weights import Dequantization

_EXACT_DEPTH = 512  # float32 holds any sum of this many products of 8-bit integers exactly


def eager_function(name: str) -> Callable[..., Tensor]:
    """Returns the function for the node of that name. A name that is not listed below is that of an ATen operator."""
    return _FUNCTIONS.get(name) or getattr(torch.ops.aten, name)


def _matmul(
    a: Tensor, b: Tensor, bias: Tensor | None, order: Sequence[int], dtype: str | None = None, quantized: Any = None
) -> Tensor:
    if quantized:
        b = Dequantization(*quantized).applied_to(b).to(a.dtype)
    if dtype == "int32":
        return integer_matmul(a, b)
    if dtype:
        a, b = a.to(getattr(torch, dtype)), b.to(getattr(torch, dtype))
    return (torch.matmul(a, b) if bias is None else torch.addmm(bias, a, b)).permute(order)


def integer_matmul(a: Tensor, b: Tensor) -> Tensor:
    """Multiplies matrices of 8-bit integers exactly. Without VNNI, PyTorch's own kernel is far slower than floats."""
    if a.dtype == torch.int8 and (a.is_cuda or torch.cpu._is_vnni_supported()):
        return torch._int_mm(a, b)
    total = a.new_zeros(a.shape[0], b.shape[1], dtype=torch.int32)
    for left, right in zip(a.split(_EXACT_DEPTH, 1), b.split(_EXACT_DEPTH), strict=True):
        total += (left.float() @ right.float()).int()
    return total


def _quantize(x: Tensor, zero: Tensor | int, low: int, high: int, dtype: str) -> Tensor:
    return (x.float().round() + zero).clamp(low, high).round().to(getattr(torch, dtype))


def _conv(
    x: Tensor, weight: Tensor, bias: Tensor | None, stride: IntPair, widths: Sequence[IntPair], *rest: Any
) -> Tensor:
    """Convolves, after padding explicitly if opposite sides differ, which conv2d cannot express."""
    (top, bottom), (left, right) = widths
    if (top, left) != (bottom, right):
        x, top, left = functional.pad(x, (0, 0, left, right, top, bottom)), 0, 0
    return _channels_last(functional.conv2d, x, weight, bias, stride, (top, left), *rest)


def _max_pool(x: Tensor, window: IntPair, stride: IntPair, padding: IntPair, dilation: IntPair, ceil: bool) -> Tensor:
    return _channels_last(functional.max_pool2d, x, window, stride, padding, dilation, ceil)


def _average_pool(x: Tensor, window: IntPair, stride: IntPair, padding: IntPair, ceil: bool) -> Tensor:
    """Divides by the size of the whole window, even where that reaches past the image."""
    return _channels_last(functional.avg_pool2d, x, window, stride, padding, ceil, True, window[0] * window[1])


def _channels_last(function: Callable[..., Tensor], x: Tensor, *args: Any) -> Tensor:
    """Applies a function that expects NCHW to an NHWC image, and returns NHWC."""
    return function(x.permute(0, 3, 1, 2), *args).permute(0, 2, 3, 1)


def _softmax(x: Tensor, mask: Tensor | None, scale: float, safe: bool) -> Tensor:
    x = x if scale == 1 else x * scale
    x = x if mask is None else x + mask
    return torch.ops.aten._safe_softmax(x, -1) if safe else x.softmax(-1)


def _attention(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float, causal: bool) -> Tensor:
    if query.is_cuda:
        mask = None if mask is None else mask[tuple(slice(None if step else 1) for step in mask.stride()[:2])]
        options = {"is_causal": causal, "scale": scale, "enable_gqa": key.shape[1] != query.shape[1]}
        return functional.scaled_dot_product_attention(query, key, value, mask, **options).transpose(1, 2)
    attend = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    return attend(query, key, value, 0.0, causal, attn_mask=mask, scale=scale)[0].transpose(1, 2)


def _arange(start: int, step: int, shape: Sequence[int], device: str) -> Tensor:
    return (torch.arange(math.prod(shape), device=device) * step + start).view(shape)


def _reduction(name: str) -> Callable[..., Tensor]:
    return lambda x, axes: getattr(torch, name)(x, list(axes), keepdim=True).to(x.dtype)


_FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    "copy": lambda x: x.clone(memory_format=torch.contiguous_format),
    "cast": lambda x, dtype: x.to(getattr(torch, dtype)),
    "clamp": torch.clamp,
    "quantize": _quantize,
    "scale_shift": lambda x, scale, shift: torch.addcmul(shift, x, scale).to(x.dtype),
    "gelu": lambda x, approximate: functional.gelu(x, approximate=approximate),
    "where": torch.where,
    "pad": lambda x, widths, value: functional.pad(x, [n for pair in reversed(widths) for n in pair], value=value),
    "by_heads": lambda x, width: x.unflatten(1, (-1, width)).transpose(0, 1),
    "matmul": _matmul,
    "conv": _conv,
    "max_pool": _max_pool,
    "average_pool": _average_pool,
    "softmax": _softmax,
    "attention": _attention,
    "arange": _arange,
    "layer_norm": lambda x, weight, bias, epsilon: functional.layer_norm(x, x.shape[-1:], weight, bias, epsilon),
    "winograd_input": winograd.transform_input,
    "winograd_output": winograd.transform_output,
    **{name: _reduction(name) for name in ("sum", "mean", "amax", "amin")},
}


def is_captured(tensor: Tensor) -> bool:
    """Says whether work on the tensor is only being recorded in a CUDA graph, so that no result can be read."""
    return bool(tensor.is_cuda and torch.cuda.is_current_stream_capturing())
