"""Tests that a quantised model can be tuned, through the tuner's own calls."""

from pathlib import Path

import pytest
import torch
from torch import nn
from torchao.quantization import Int8DynamicActivationInt8WeightConfig, IntxWeightOnlyConfig, PerGroup

from farm.hardware.cpu import cpu_class
from farm.tuners.model.tuner import TUNER
from farm.tuners.protocol import Request, Site
from farm.tuners.registry import tuners
from tests.support.quantised import quantized

pytestmark = pytest.mark.usefixtures("inference")


def model():
    first = quantized(Int8DynamicActivationInt8WeightConfig(), nn.Linear(32, 32))
    second = quantized(IntxWeightOnlyConfig(torch.int4, PerGroup(16)), nn.Linear(32, 16))
    return nn.Sequential(first, second), (torch.randn(2, 32),)


@pytest.mark.slow
def test_each_kernel_and_the_whole_model_pass_their_checks(tmp_path):
    site = Site(cpu_class(1), Path(), tmp_path)
    *kernels, whole = TUNER.discover(Request("model", {}, {"model": f"{__file__}:model"}), site)
    assert len(kernels) == 2
    for task in kernels:
        tuner = tuners()[task.workload["tuner"]]
        tuner.bench(task, site).load(task.stock[0], tuner.build(task, task.stock[0], site)).check()
    TUNER.bench(whole, site).load(whole.stock[0], None).check()
