"""Tests the check of a whole model, through the tuner's own calls."""

from pathlib import Path

import pytest
import torch
from torch import nn

from farm.compiler.graph import program
from farm.hardware.classes import HardwareClass
from farm.hardware.cpu import cpu_class
from farm.measure.outcomes import WrongResultError
from farm.results.executable.checking import executable_disagreement
from farm.tuners.model import bench
from farm.tuners.model.tuner import TUNER
from farm.tuners.protocol import Request, Site
from farm.tuners.user_model import UserModel

pytestmark = pytest.mark.usefixtures("inference")


def lookup():
    return nn.Embedding(10, 8), (torch.arange(4),)


def on_zeros():
    return nn.Sigmoid(), (torch.zeros(4, 8),)


def loaded(name, scratch):
    site = Site(cpu_class(1), Path(), scratch)
    *kernels, whole = TUNER.discover(Request(name, {}, {"model": f"{__file__}:{name}"}), site)
    return kernels, TUNER.bench(whole, site).load(whole.stock[0], None)


def test_a_model_with_nothing_to_tune_is_checked_and_timed(tmp_path):
    kernels, model = loaded("lookup", tmp_path)
    model.check()
    assert not kernels
    assert model.time() > 0


def test_a_model_that_is_right_only_on_its_example_is_wrong(tmp_path, monkeypatch):
    monkeypatch.setattr(bench, "build_executor", lambda *_: lambda inputs: [(-inputs[0]).sigmoid()])
    with pytest.raises(WrongResultError, match="random inputs"):
        loaded("on_zeros", tmp_path)[1].check()


class Rounds(nn.Module):
    """Multiplies numbers that it has rounded to `dtype`, and returns float32."""

    def __init__(self, dtype, sum_dtype, factor=1):
        super().__init__()
        self.weight = torch.randn(32, 32, generator=torch.Generator().manual_seed(0))
        self.dtype, self.sum_dtype, self.factor = dtype, sum_dtype, factor

    def forward(self, x):
        left, right = (each.to(self.dtype).to(self.sum_dtype) for each in (x, self.weight))
        return (left @ right).float() * self.factor


def problems_with(ours, eager):
    """Returns what a campaign and `farm build` find wrong with a model, or None for each."""
    x = torch.randn(16, 32, generator=torch.Generator().manual_seed(1))
    model, in_campaign = UserModel(eager, (x,)), None
    try:
        bench.ModelOutputs(model, [eager(x)]).require([ours(x)])
    except WrongResultError as error:
        in_campaign = str(error)
    return [in_campaign, executable_disagreement(lambda inputs: [ours(*inputs)], model)]


def test_a_float32_output_is_only_as_exact_as_the_bfloat16_that_it_comes_from():
    eager = Rounds(torch.bfloat16, torch.bfloat16)
    assert problems_with(Rounds(torch.bfloat16, torch.float32), eager) == [None, None]
    assert all(problems_with(Rounds(torch.bfloat16, torch.float32, factor=1.1), eager))


def test_pytorch_may_multiply_in_bfloat16_at_medium_precision_on_amx(monkeypatch):
    monkeypatch.setattr(program, "cpu_class", lambda: HardwareClass("cpu", "sapphirerapids", ("avx512", "amx")))
    exact = Rounds(torch.float32, torch.float32)

    def lossy(x):  # as within oneDNN, no operator shows a bfloat16
        left, right = ((each.view(torch.int32) + 2**15 & -(2**16)).view(torch.float32) for each in (x, exact.weight))
        return left @ right

    assert all(problems_with(exact, lossy))
    torch.set_float32_matmul_precision("medium")
    try:
        assert problems_with(exact, lossy) == [None, None]
        assert all(problems_with(Rounds(torch.float32, torch.float32, factor=1.5), lossy))
    finally:
        torch.set_float32_matmul_precision("highest")
