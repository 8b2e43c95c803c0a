"""Small models that between them reach most kinds of node."""

import torch
from torch import nn
from torch.nn import functional


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.forward = function


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.norm = nn.Embedding(50, 32), nn.LayerNorm(32)
        self.qkv, self.up = nn.Linear(32, 96), nn.Linear(32, 64)

    def forward(self, ids):
        x = self.embedding(ids)
        heads = self.qkv(x).unflatten(-1, (3, 2, 16)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(*heads, is_causal=True)
        return functional.gelu(self.up(self.norm(x + attended.transpose(1, 2).flatten(2)))).softmax(-1)


def encoder():
    return Encoder(), (torch.arange(16).view(2, 8),)


def conv_net():
    """Its second convolution has enough channels and tiles for Winograd's algorithm."""
    return nn.Sequential(
        *(nn.Conv2d(3, 48, 3, padding=1, bias=False), nn.BatchNorm2d(48), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(48, 48, 3, padding=1), nn.Hardswish(), nn.AvgPool2d(3, 2, 1, count_include_pad=False)),
        *(nn.Conv2d(48, 48, 3, groups=48), nn.SiLU(), nn.AdaptiveAvgPool2d(1)),
    ), (torch.ones(1, 3, 16, 16),)


def partly_in_pytorch():
    """Its sort has no TVM form. Its statistics are inputs, so the helpers that fold them are named in its key."""

    def forward(x, mean, variance):
        return functional.batch_norm(x, mean, variance).sort(-1).values.tanh()

    return Function(forward), (torch.ones(4, 16), torch.zeros(16), torch.ones(16))


def assorted():
    """It has reductions, shifts, lookups, casts, and the pointwise operators that farm writes out itself."""

    def forward(x, ids):
        shifted = functional.pad(torch.cat([x, x.sigmoid()], 1), (1, 1))
        curved = x.exp().log().erf() + x.abs().sqrt().rsqrt() - x.sin() * x.cos() / x.pow(2).clamp(1, 2)
        chosen = torch.where(x > 0.5, functional.gelu(x, approximate="tanh"), functional.leaky_relu(x))
        reduced = x.sum(0), x.mean(1), x.amax(1), x.amin(0), x.var(1), x.argmax(1), x.cumsum(1)
        return shifted, curved, chosen.half(), *reduced, x[ids], x.index_select(1, ids), x.gather(1, ids[None])

    return Function(forward), (torch.ones(4, 16), torch.arange(3))


class Mixer(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(32, 64, bias=False), nn.Linear(16, 24)

    def forward(self, x):
        hidden = self.up(x).relu()
        return self.down(hidden @ hidden.transpose(1, 2) / 64)


def mixer():
    """It has an mm, a bmm and an addmm. Its values are exact, since Inductor's check digest covers them."""
    module = Mixer()
    for parameter in module.parameters():
        nn.init.constant_(parameter, 0.25)
    return module, (torch.arange(1024.0).view(2, 16, 32) / 1024,)


def ranged_mixer(batch):
    return mixer()[0], (torch.ones(batch, 16, 32),)
