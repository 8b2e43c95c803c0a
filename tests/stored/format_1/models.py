"""Two small models, one for the farm backend and one for Inductor."""

import torch
from torch import nn


def classifier():
    layers = nn.Linear(32, 48), nn.GELU(), nn.LayerNorm(48), nn.Linear(48, 16), nn.Softmax(-1)
    return nn.Sequential(*layers).eval(), (torch.randn(8, 32),)


class Waves(nn.Module):
    """Multiplies by an envelope that Inductor recomputes for every row, unless a setting makes it store it."""

    def __init__(self):
        super().__init__()
        self.project = nn.Linear(8, 1024)
        self.phase = nn.Parameter(torch.rand(1024))

    def forward(self, x):
        return self.project(x) * self.phase.sin().cos().tan().atan().sin().erf().cos()


def waves():
    return Waves().eval(), (torch.randn(256, 8),)
