"""Tiny models whose inputs have any batch and length."""

import math

import torch
from torch import nn
from torch.nn import functional


class Attending(nn.Module):
    """Uses sizes in each way that a transformer does, and branches on one. `bool` breaks a dynamic graph only."""

    def __init__(self, width):
        super().__init__()
        self.projection, self.norm, self.gain = nn.Linear(width, width), nn.LayerNorm(width), 0.5
        self.register_buffer("positions", torch.randn(512, width))

    def forward(self, x, mask):
        batch, length, width = mask.size(0), *x.shape[1:]
        x = self.norm(x + self.positions[:length]) * mask[..., None]
        heads = self.projection(x).view(*x.shape[:-1], 2, width // 2).transpose(1, 2) / math.sqrt(width)
        mixed = functional.scaled_dot_product_attention(heads, heads, heads, is_causal=bool(length > 1))
        rows = mixed.transpose(1, 2).reshape(batch * length, -1) * self.gain
        return rows.tanh() if length > 20 else rows[1:].sum(0) + x.sum()


class Broken(nn.Linear):
    def forward(self, x, skip):
        length = x.shape[0]
        x = super().forward(x)[1:]
        torch._dynamo.graph_break()
        return torch.cat([x, x]).sin() / length + skip


class Looping(nn.Linear):
    def forward(self, x):
        return sum(super(Looping, self).forward(x[row]) for row in range(x.shape[0]))


def attending(batch=2, length=8, width=12):
    return Attending(width), (torch.randn(batch, length, width), torch.ones(batch, length))


def broken(length):
    return Broken(12, 4), (torch.randn(length, 12), length + 100)


def looping(length):
    return Looping(4, 4), (torch.randn(length, 4),)


def pointwise(length, width=12):
    return nn.Softsign(), (torch.randn(length, width),)


def layer(length):
    return nn.Sequential(nn.Linear(12, 8), nn.Softsign()), (torch.randn(length, 12),)
