"""Tests the check of a whole model, through the tuner's own calls."""

from pathlib import Path

import pytest
import torch
from torch import nn

from farm.hardware.cpu import cpu_class
from farm.measure.outcomes import WrongResultError
from farm.tuners.model import bench
from farm.tuners.model.tuner import TUNER
from farm.tuners.protocol import Request, Site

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
