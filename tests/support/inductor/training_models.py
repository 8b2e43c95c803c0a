"""Models that are tuned for training."""

from pathlib import Path

import torch
from torch import nn

FOLDER = Path(__file__).parent


def layer():
    return nn.Sequential(nn.Linear(8, 32), nn.Tanh()), (torch.randn(16, 8, requires_grad=True),)


def dropping():
    return nn.Sequential(nn.Linear(8, 32), nn.Dropout()), (torch.randn(16, 8),)


def pretrained():
    return nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8)).eval(), (torch.randn(16, 8),)


def partly_frozen():
    return nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8).eval()), (torch.randn(16, 8),)
