"""Decomposes the fast paths of nn.MultiheadAttention and nn.TransformerEncoderLayer into operators that have rules.

In eval mode, PyTorch runs each of those modules as one fused operator. The functions here take that operator's
arguments, in its order.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

_KEY_PADDING = 1  # the `mask_type` of a mask over (batch, key)


def _multi_head_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    width: int,
    heads: int,
    qkv_weight: Tensor,
    qkv_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    mask: Tensor | None = None,
    need_weights: bool = True,
    average_attn_weights: bool = True,
    mask_type: int | None = None,
) -> Any:
    """Returns the output, and the attention weights if they are needed.

    As in the fused operator, any mask counts as boolean, and a fully masked row gives NaN.
    """
    q, k, v = (
        functional.linear(x, weight, bias).unflatten(-1, (heads, -1)).transpose(1, 2)
        for x, weight, bias in zip((query, key, value), qkv_weight.split(width), qkv_bias.split(width), strict=True)
    )
    scores = q @ k.transpose(-1, -2) * (width // heads) ** -0.5
    if mask is not None:
        mask = mask[:, None, None] if mask_type == _KEY_PADDING and mask.dim() == 2 else mask
        scores = scores.masked_fill(mask.bool(), -math.inf)
    weights = scores.softmax(-1)
    out = functional.linear((weights @ v).transpose(1, 2).flatten(2), out_weight, out_bias)
    return out, (weights.mean(1) if average_attn_weights else weights) if need_weights else None


def _encoder_layer(
    x: Tensor,
    width: int,
    heads: int,
    qkv_weight: Tensor,
    qkv_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    use_gelu: bool,
    norm_first: bool,
    epsilon: float,
    norm_weight_1: Tensor,
    norm_bias_1: Tensor,
    norm_weight_2: Tensor,
    norm_bias_2: Tensor,
    ffn_weight_1: Tensor,
    ffn_bias_1: Tensor,
    ffn_weight_2: Tensor,
    ffn_bias_2: Tensor,
    mask: Tensor | None = None,
    mask_type: int | None = None,
) -> Tensor:
    def attend(x: Tensor) -> Tensor:
        projections = qkv_weight, qkv_bias, out_weight, out_bias
        return _multi_head_attention(x, x, x, width, heads, *projections, mask, False, False, mask_type)[0]

    def feed_forward(x: Tensor) -> Tensor:
        activation = functional.gelu if use_gelu else functional.relu
        return functional.linear(activation(functional.linear(x, ffn_weight_1, ffn_bias_1)), ffn_weight_2, ffn_bias_2)

    for layer, weight, bias in ((attend, norm_weight_1, norm_bias_1), (feed_forward, norm_weight_2, norm_bias_2)):
        if norm_first:
            x = x + layer(functional.layer_norm(x, [width], weight, bias, epsilon))
        else:
            x = functional.layer_norm(x + layer(x), [width], weight, bias, epsilon)
    return x


DECOMPOSITIONS = {
    torch.ops.aten._native_multi_head_attention.default: _multi_head_attention,
    torch.ops.aten._transformer_encoder_layer_fwd.default: _encoder_layer,
}
