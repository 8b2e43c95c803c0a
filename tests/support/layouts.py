"""Small models on which the layouts between kernels can differ."""

import torch
from torch import nn
from torch.nn import functional


class Attention(nn.Module):
    def __init__(self, width=16):
        super().__init__()
        self.width = width
        self.layers = nn.ModuleList(nn.Linear(32, heads * width) for heads in (2, 1, 1))

    def forward(self, x):
        return self.attend(*(layer(x).unflatten(-1, (-1, self.width)).transpose(1, 2) for layer in self.layers))

    def attend(self, query, key, value):
        return functional.scaled_dot_product_attention(query, key, value, enable_gqa=True)


class Upsampling(nn.Sequential):
    """Has a transposed convolution, which stays in PyTorch, between two of ours."""

    def __init__(self):
        super().__init__()
        self.first, self.up, self.last = nn.Conv2d(3, 8, 1), nn.ConvTranspose2d(8, 4, 2, 2), nn.Conv2d(4, 2, 1)


def attention():
    return Attention(), (torch.randn(2, 5, 32),)


def upsampling():
    return Upsampling(), (torch.randn(1, 3, 6, 5),)
