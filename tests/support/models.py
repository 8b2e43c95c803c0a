"""Small models, and a way to compile them in which nothing falls back to PyTorch unnoticed."""

import warnings

import pytest
import torch
from torch import nn
from torch.nn import functional

from farm.errors import FallbackWarning

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.fixture
def inference():
    torch._dynamo.reset()
    torch.manual_seed(0)
    # cuDNN's TF32 would make eager the inexact side.
    with torch.no_grad(), warnings.catch_warnings(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        warnings.simplefilter("error", FallbackWarning)
        yield


def in_tvm(function, dynamic=None, **options):
    return torch.compile(function, backend="farm", dynamic=dynamic, options={"keep_pytorch": False} | options)


def assert_same(compiled, eager, *inputs, tolerance=2e-5):
    actual, expected = compiled(*inputs), eager(*inputs)
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance, equal_nan=True, check_stride=False)
    return actual


def assert_compiles(function, *inputs, tolerance=2e-5):
    return assert_same(in_tvm(function), function, *inputs, tolerance=tolerance)


def operators_run(function, *inputs):
    """The ATen operators that a call reaches."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        function(*inputs)
    return {event.name.removeprefix("aten::") for event in profile.events()}


class Transformer(nn.Module):
    def __init__(self, width=32):
        super().__init__()
        self.embedding = nn.Embedding(50, width)
        self.query, self.key, self.value = (nn.Linear(width, width) for _ in range(3))
        self.norm = nn.LayerNorm(width)

    def forward(self, ids, mask):
        x = self.embedding(ids)
        heads = (layer(x).unflatten(-1, (2, -1)).transpose(1, 2) for layer in (self.query, self.key, self.value))
        attended = functional.scaled_dot_product_attention(*heads, mask[:, None, None].bool())
        return self.norm(x + attended.transpose(1, 2).flatten(2))


def transformer(length=16):
    return Transformer().eval(), (torch.randint(50, (2, length)), torch.arange(length) < torch.tensor([[length], [9]]))


def conv_net():
    norm = nn.BatchNorm2d(16)
    norm.running_mean.normal_(), norm.running_var.uniform_(0.5, 2)
    layers = nn.Conv2d(3, 16, 3, padding=1, bias=False), norm, nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(16 * 36, 10)).eval(), (torch.randn(1, 3, 12, 12),)


def dense(rows=8):
    return nn.Sequential(nn.Linear(32, 48), nn.ReLU()).eval(), (torch.randn(rows, 32),)
