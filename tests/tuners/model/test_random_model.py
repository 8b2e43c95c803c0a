"""A model that samples, as a captured generation step may."""

from pathlib import Path

import pytest
import torch
from torch import nn

from farm.hardware.cpu import cpu_class
from farm.tuners.model.tuner import TUNER
from farm.tuners.protocol import Request, Site


class Sampling(nn.Module):
    def forward(self, weights):
        return weights.multinomial(8)


def sampling():
    return Sampling(), (torch.rand(4, 64),)


@pytest.mark.slow
@pytest.mark.usefixtures("inference")
def test_it_passes_the_check_against_eager_mode(tmp_path):
    site = Site(cpu_class(1), Path(), tmp_path)
    whole = TUNER.discover(Request("sampling", {}, {"model": f"{__file__}:sampling"}), site)[-1]
    model = TUNER.bench(whole, site).load(whole.stock[0], None)
    model.check()
    assert model.time() > 0
