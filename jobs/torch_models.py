"""Two models in plain PyTorch, with random weights. Winners depend on shapes, so they serve trained ones too."""

import torch
from torch import nn
from torch.nn import functional


class TransformerBlock(nn.Module):
    def __init__(self, width, head_width=64):
        super().__init__()
        self.heads = width // head_width
        self.attention_norm, self.mlp_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.project = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x):
        q, k, v = self.qkv(self.attention_norm(x)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.project(attended.transpose(1, 2).flatten(2))
        return x + self.down(functional.gelu(self.up(self.mlp_norm(x))))


class Bottleneck(nn.Module):
    def __init__(self, width):
        super().__init__()
        narrow = width // 4
        self.body = nn.Sequential(
            _normed(width, narrow, 1), nn.ReLU(), _normed(narrow, narrow, 3), nn.ReLU(), _normed(narrow, width, 1)
        )

    def forward(self, x):
        return functional.relu(x + self.body(x))


def _normed(inputs, outputs, size, stride=1):
    return nn.Sequential(nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs))


def transformer_block(batch=4, length=512, width=2048, dtype="float16"):
    kind = getattr(torch, dtype)
    return TransformerBlock(width).to(kind).eval(), (torch.randn(batch, length, width).to(kind),)


def conv_net(batch=32, size=112, width=256, blocks=3, dtype="float16"):
    """A stem, a stage of ResNet's bottlenecks and a classifier."""
    kind, stage = getattr(torch, dtype), [Bottleneck(width) for _ in range(blocks)]
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 1000)]
    model = nn.Sequential(_normed(3, width, 3, stride=2), nn.ReLU(), *stage, *head)
    return model.to(kind).eval(), (torch.randn(batch, 3, size, size).to(kind),)
