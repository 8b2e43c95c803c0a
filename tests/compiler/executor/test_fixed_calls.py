"""Tests that consecutive kernels run in one native call, with PyTorch's steps and errors between them."""

import pytest
import torch
import tvm_ffi
from torch import nn

from farm.compiler.executor import executor
from farm.compiler.executor.fixed_calls import CallStep, FixedCall
from tests.support.models import assert_same, in_tvm

pytestmark = pytest.mark.usefixtures("inference")


class Interrupted(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.table = nn.Linear(32, 32), nn.Embedding(32, 32)

    def forward(self, x):
        hidden = self.layer(self.layer(self.layer(x).relu()).relu()).relu()
        rows = self.table(hidden.argmax(1)) + hidden  # PyTorch looks them up
        return self.layer(self.layer(self.layer(rows).relu()).relu()).relu(), self.table.weight[3]


def test_kernels_between_pytorchs_steps_are_joined(monkeypatch):
    counts, run_steps = [], executor._run_steps
    monkeypatch.setattr(executor, "_run_steps", lambda steps, x: (counts.append(len(steps)), run_steps(steps, x)))
    model = Interrupted().eval()
    compiled = in_tvm(model)
    for _ in range(3):
        assert_same(compiled, model, torch.randn(4, 32))
        model.table.weight.data.normal_()
        model.layer.weight.data.mul_(1.1)
    assert counts and counts[-1] <= 8


def test_an_error_in_a_kernel_ends_the_run_and_is_raised():
    seen = []

    def kernel(*tensors):
        seen.append([torch.from_dlpack(x).item() for x in tensors])
        if len(tensors) == 1:
            raise IndexError("out of range")

    steps = [CallStep(None, keys, kernel=tvm_ffi.convert(kernel)) for keys in ("ab", "bab", "a", "ba")]
    (joined,) = FixedCall(steps, {"a": torch.ones(1), "b": torch.zeros(1)}, []).steps
    with pytest.raises(IndexError, match="out of range"):
        joined.run({})
    assert seen == [[1, 0], [0, 1, 0], [1]]
