"""Holds the ATen rules for convolutions, pools, batch normalisation and attention. Images are stored channels last.

`aten_rules.py` says what a rule is. The nodes that a rule adds are part of stored keys.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from farm.compiler.graph import winograd
from farm.compiler.graph.aten_reduction_rules import unrounded_matmul
from farm.compiler.graph.aten_rules import AtenCall, BetterInPyTorchError, require, rule
from farm.compiler.graph.eager import is_captured
from farm.compiler.graph.gpu_attention import fused_attention
from farm.compiler.graph.nodes import UntraceableError, View, inverse, memory_order
from farm.compiler.graph.scalars import HALF_PRECISION
from farm.compiler.graph.sizes import sizes_in

_TO_NHWC, _TO_NCHW = (0, 2, 3, 1), (0, 3, 1, 2)

# With more attention scores than this, they leave the cache, and PyTorch's fused kernel, which stores none, wins.
_MAX_SCORES = 2**21
_CHANNEL_VECTOR = 8  # elements of half precision, in the 16 bytes that a GPU loads at once


def _pair(values: Sequence[int] | int) -> tuple[int, ...]:
    """Returns a value for the height and one for the width, where ATen may give one for both."""
    values = [values] if isinstance(values, int) else values
    return tuple(values) * (2 // len(values))


def _windowed(call: AtenCall, name: str, x: View, *args: Any, shape: Sequence[int] | None = None) -> View:
    """Adds a convolution or pool over `x`. The node works in NHWC, while `x`, `shape` and the result are NCHW."""
    require(len(x.shape) == 4 and call.dtype.is_floating_point)
    image, shape = call.build.contiguous(x.permute(_TO_NHWC)), shape or call.shape
    out = call.build.in_tvm("anchor", name, [image, *args], [shape[axis] for axis in _TO_NHWC], call.dtype)
    return out.permute(_TO_NCHW)


@rule("convolution")
def _convolution(call: AtenCall, x: View, weight: View, bias: View | None, *geometry: Any) -> View:
    """Lowers a convolution in one or two dimensions, by Winograd's method where that is faster.

    One in a single dimension runs on an image of height 1.
    """
    stride, padding, dilation, transposed, _, groups = geometry
    require(not transposed and len(x.shape) in (3, 4))
    x, widths = _unpadded(x) if weight.is_static else (x, [(0, 0)] * (len(x.shape) - 2))
    if any(map(any, widths)):
        checked = call.build.in_pytorch(_finite, [weight.node.whole], weight.node.shape, weight.dtype)
        weight = replace(weight, node=checked.node)
    shape = call.shape
    if len(x.shape) == 3:
        x, weight = x.unsqueeze(2), weight.unsqueeze(2)
        stride, padding, dilation, widths = (1, *stride), (0, *padding), (1, *dilation), [(0, 0), *widths]
        shape = (*shape[:2], 1, shape[2])
    stride, dilation = _pair(stride), _pair(dilation)
    widths = [(before + own, after + own) for (before, after), own in zip(widths, _pair(padding), strict=True)]
    suits_winograd = (weight.shape[2:], stride, dilation, groups) == ((3, 3), (1, 1), (1, 1), 1)
    if suits_winograd and weight.is_static and not x.sizes and (call.device, call.dtype) == ("cpu", torch.float32):
        stored = tuple(shape[axis] for axis in _TO_NHWC)
        if m := winograd.tile_size(stored, x.shape[1]):
            out = _winograd(call, x, weight, m, [before for before, _ in widths], stored)
            return (call.pointwise("add", out, bias) if bias else out).permute(_TO_NCHW)
    if call.device == "cuda" and weight.is_static and not sizes_in(x.shape[1]):
        if 1 < groups == x.shape[1] == shape[1]:
            weight = call.build.contiguous(weight.permute((1, 2, 3, 0))).permute((3, 0, 1, 2))  # vectors of channels
        elif groups == 1 and call.dtype in HALF_PRECISION and x.shape[1] % _CHANNEL_VECTOR:
            if weight.shape[2:] == stride and dilation == (1, 1) and not any(map(any, widths)):
                return call.build.reshape(_patches(call, x, weight, bias, shape), call.shape)
            x, weight = _with_whole_vectors(call, x, weight)
    out = _windowed(call, "conv", x, call.build.unsliced(weight), bias, stride, widths, dilation, groups, shape=shape)
    return call.build.reshape(out, call.shape)


def _patches(call: AtenCall, x: View, weight: View, bias: View | None, shape: Sequence[int]) -> View:
    """Lowers a convolution whose windows tile the image to a copy and a dense layer. All shapes are NCHW."""
    build, (batch, filters, *grid), (_, *window) = call.build, shape, weight.shape
    steps = x.strides[0], x.strides[2] * window[1], x.strides[3] * window[2], *x.strides[1:]
    patches = build.reshape(
        View.of(x.node, (batch, *grid, *window), steps, x.offset), (batch * math.prod(grid), math.prod(window))
    )
    product = build.matmul(patches, build.reshape(weight, (filters, math.prod(window))).permute((1, 0)), bias)
    return build.reshape(product, (batch, *grid, filters)).permute(_TO_NCHW)


def _with_whole_vectors(call: AtenCall, x: View, weight: View) -> tuple[View, View]:
    """Adds channels of zeros, as tensor cores need. cuDNN would do so in each call, and has kernels for 4 channels."""
    build, channels = call.build, x.shape[1]
    added = -channels % _CHANNEL_VECTOR if channels > 4 else int(channels == 3)
    if not added:
        return x, weight
    image, taps = x.permute(_TO_NHWC), weight.permute(_TO_NHWC)
    image = build.in_tvm(
        "shift", "pad", [image, [(0, 0)] * 3 + [(0, added)], 0], (*image.shape[:3], channels + added), x.dtype
    )
    taps = build.in_pytorch(torch.constant_pad_nd, [taps, (0, added)], (*taps.shape[:3], channels + added), x.dtype)
    return image.permute(_TO_NCHW), taps.permute(_TO_NCHW)


def _unpadded(x: View) -> tuple[View, list[tuple[int, int]]]:
    """Undoes an explicit zero padding of the spatial axes, since a convolution can add the zeros itself.

    Returns the image before the padding and the widths, or else `x` and widths of zero.
    """
    order = memory_order(x.shape, x.strides)
    if x.node.name == "pad" and x.permute(order).is_whole:
        source, stored_widths, fill = x.node.args
        widths = [stored_widths[axis] for axis in inverse(order)]
        if fill == 0 and not any(map(any, widths[:2])) and min(map(min, widths)) >= 0:
            return source.permute(inverse(order)), widths[2:]
    return x, [(0, 0)] * (len(x.shape) - 2)


def _finite(weight: torch.Tensor) -> torch.Tensor:
    """Returns a copy of a weight, or raises UntraceableError if it is not finite.

    Some kernels skip a convolution's padding, which differs from multiplying explicit zeros only for such a weight.
    """
    if not is_captured(weight) and not weight.isfinite().all():
        raise UntraceableError("a convolution of a padded image has a weight that is not finite")
    return weight.clone()


def _winograd(call: AtenCall, x: View, weight: View, m: int, padding: Sequence[int], shape: Sequence[int]) -> View:
    """Adds Winograd's input transform, batched matmul and output transform. `shape` and the result are NHWC."""
    build, points, grid = call.build, (m + 2) ** 2, winograd.tile_grid(shape, m)
    image, taps = build.contiguous(x.permute(_TO_NHWC)), build.contiguous(weight.permute((2, 3, 1, 0)))
    args = [image, m, padding, grid]
    tiles = build.in_tvm("anchor", "winograd_input", args, (points, math.prod(grid), x.shape[1]), call.dtype)
    filters = build.in_pytorch(winograd.transform_weight, [weight, m], (points, x.shape[1], shape[3]), call.dtype)
    args = [build.matmul(tiles, filters), m, shape, image, taps, padding]
    return build.in_tvm("anchor", "winograd_output", args, shape, call.dtype)


@rule("max_pool2d_with_indices")
def _max_pool(call: AtenCall, x: View, window: Any, stride: Any, padding: Any, dilation: Any, ceil: bool) -> list[View]:
    """Returns the maxima without their indices."""
    return [_windowed(call, "max_pool", x, *map(_pair, (window, stride or window, padding, dilation)), ceil)]


@rule("avg_pool2d")
def _average_pool(
    call: AtenCall,
    x: View,
    window: Any,
    stride: Any,
    padding: Any,
    ceil: bool,
    counts_padding: bool,
    divisor: int | None,
) -> View:
    """Averages over the whole window, and then rescales the outputs for which PyTorch has another divisor."""
    geometry: Any = (*map(_pair, (window, stride or window, padding)), ceil)
    out = _windowed(call, "average_pool", x, *geometry)
    if not ceil and not divisor and (counts_padding or not any(geometry[2])):
        return out
    args = [x.shape[2:], geometry, counts_padding, divisor, call.dtype, call.examples[0].device]
    return call.pointwise("mul", out, call.build.in_pytorch(_pool_correction, args, call.shape[2:], call.dtype))


# This function's name becomes a node's name, so it must not change.
def _pool_correction(
    size: Sequence[int], geometry: Any, counts_padding: bool, divisor: int | None, dtype: torch.dtype, device: Any
) -> torch.Tensor:
    """Returns each output's factor from the mean over the whole window to the mean that was asked for."""
    ones, pool = torch.ones(1, *size, device=device), torch.nn.functional.avg_pool2d
    ratio = pool(ones, *geometry, counts_padding, divisor) / pool(ones, *geometry, True, math.prod(geometry[0]))
    return ratio[0].to(dtype)


@rule("_adaptive_avg_pool2d")
def _adaptive_pool(call: AtenCall, x: View, size: Sequence[int]) -> View:
    """Lowers an adaptive pool whose output size divides the image, which makes it an ordinary pool."""
    require(not any(extent % parts for extent, parts in zip(x.shape[-2:], size, strict=True)))
    window = tuple(extent // parts for extent, parts in zip(x.shape[-2:], size, strict=True))
    return _windowed(call, "average_pool", x, window, window, (0, 0), False)


@rule("_native_batch_norm_legit_no_training", "native_batch_norm", "cudnn_batch_norm")
def _batch_norm(call: AtenCall, x: View, weight: Any, bias: Any, mean: Any, variance: Any, *rest: Any) -> list[View]:
    """Lowers inference to a multiplication and an addition, which fuse into a preceding convolution."""
    *training, _, epsilon = rest
    require(not any(training))
    build, wide = call.build, torch.promote_types(call.dtype, torch.float32)
    scale = build.in_pytorch(_norm_scale, [weight, variance, epsilon, wide], mean.shape, wide)
    shift = build.in_pytorch(_norm_shift, [bias, mean, scale], mean.shape, wide)
    scale, shift = (build.reshape(each, (*mean.shape, *[1] * (len(x.shape) - 2))) for each in (scale, shift))
    if (call.device, x.dtype) == ("cpu", torch.bfloat16):  # where rounding for each cast takes as long as AMX's product
        return [build.pointwise("scale_shift", [x, scale, shift], wide, call.dtype)]
    x = build.pointwise("add", [build.pointwise("mul", [x, scale], wide), shift], wide)
    return [build.cast(x, call.dtype)]


# The names of these two functions become nodes' names, which stored model keys hash, so they must not change.
def _norm_scale(weight: Any, variance: torch.Tensor, epsilon: float, dtype: torch.dtype) -> torch.Tensor:
    return (variance.to(dtype) + epsilon).rsqrt() * (1 if weight is None else weight)


def _norm_shift(bias: Any, mean: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
    return (0 if bias is None else bias) - mean * scale


@rule("_scaled_dot_product_flash_attention_for_cpu")
def _attention(
    call: AtenCall, query: View, key: View, value: View, dropout: float, causal: bool, mask: Any, scale: float | None
) -> list[View]:
    """Lowers attention to one node, or to a matmul, a softmax and a matmul, or leaves it to PyTorch's fused kernel.

    With run-time sizes, it is one node. Unless `call.attention` decides, it becomes three only on a CPU, and only if
    the scores fit in the cache.
    """
    build, shape = call.build, (*query.shape[:3], key.shape[2])
    is_dynamic, heads_and_widths = (
        any(x.sizes for x in (query, key, value, mask) if x),
        (query.shape[1::2], value.shape[1::2]),
    )
    can_fuse = not (dropout or call.dtype == torch.float64 or sizes_in(heads_and_widths))
    if call.device == "cuda":
        if can_fuse and call.attention == "fused" and not (causal and mask) and 0 not in (*query.shape, *value.shape):
            scale = query.shape[3] ** -0.5 if scale is None else scale
            return [fused_attention(call, query, key, value, mask, scale, causal)]
        can_fuse = False
    if is_dynamic and not can_fuse:
        raise BetterInPyTorchError
    if is_dynamic or (call.attention == "fused" and can_fuse and 0 not in (*query.shape, *value.shape)):
        args = [query, key, value, mask and mask.expand(shape), query.shape[3] ** -0.5 if scale is None else scale]
        stored = (query.shape[0], query.shape[2], query.shape[1], value.shape[3])
        return [build.in_tvm("attention", "attention", [*args, causal], stored, call.dtype).permute((0, 2, 1, 3))]
    small = call.device == "cpu" and math.prod(shape) * (2 if causal else 1) <= _MAX_SCORES
    runs_in = call.attention if call.attention in ("tvm", "pytorch") else "tvm" if small else "pytorch"
    if dropout or (causal and mask) or runs_in == "pytorch":
        raise BetterInPyTorchError
    if causal:
        mask = build.in_pytorch(_causal_mask, [shape[2:], call.examples[0].device], shape[2:], torch.float32)
    # Query heads that share keys and values become an axis of their own, along which those are broadcast.
    heads = (key.shape[1], query.shape[1] // key.shape[1])
    query, mask = (x and x.through(lambda t: t.unflatten(1, heads)) for x in (query, mask and mask.expand(shape)))
    key, value = (x.through(lambda t: t.unsqueeze(2).expand(-1, -1, heads[1], -1, -1)) for x in (key, value))
    scores = unrounded_matmul(call, query, key.permute((0, 1, 2, 4, 3)))
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    weights = build.in_tvm("row", "softmax", [scores, mask, scale, True], scores.shape, scores.dtype)
    return [build.reshape(build.matmul(build.cast(weights, call.dtype), value, order=(0, 3, 1, 2, 4)), call.shape)]


@rule("_scaled_dot_product_flash_attention.default")
def _flash_attention(call: AtenCall, query: View, key: View, value: View, *rest: Any) -> list[View]:
    dropout, causal, _, scale = rest
    return _attention(call, query, key, value, dropout, causal, None, scale)


@rule("_scaled_dot_product_efficient_attention", "_scaled_dot_product_cudnn_attention")
def _masked_attention(call: AtenCall, query: View, key: View, value: View, mask: Any, *rest: Any) -> list[View]:
    _, dropout, causal, *_, scale = rest
    return _attention(call, query, key, value, dropout, causal, mask, scale)


# This function's name becomes a node's name, so it must not change.
def _causal_mask(shape: Sequence[int], device: Any) -> torch.Tensor:
    return torch.full(shape, -math.inf, device=device).triu(1)
