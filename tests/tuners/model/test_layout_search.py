"""Tests that a model's layouts are candidates where they change its program, through the tuner's own calls."""

from pathlib import Path

import pytest

from farm.hardware.cpu import cpu_class
from farm.tuners.model.tuner import TUNER
from farm.tuners.protocol import Request, Site
from farm.tuners.registry import tuners
from tests.support import layouts

pytestmark = pytest.mark.usefixtures("inference")


def discovered(name, site):
    *kernels, whole = TUNER.discover(Request("model", {}, {"model": f"{layouts.__file__}:{name}"}), site)
    return kernels, whole, whole.spaces[0]["candidates"]


def test_heads_major_is_a_candidate_whose_layer_is_tuned(tmp_path):
    site = Site(cpu_class(1), Path(), tmp_path)
    kernels, whole, candidates = discovered("attention", site)
    assert candidates[0] == whole.stock[0] == {"attention": "fused", "merges": True}
    assert candidates[4:] == [candidates[0] | {"heads_major": True}]
    (layer,) = (task for task in kernels if "by_heads" in task.workload["name"])
    tuner = tuners()[layer.workload["tuner"]]
    for candidate in layer.stock:
        tuner.bench(layer, site).load(candidate, tuner.build(layer, candidate, site)).check()
    TUNER.bench(whole, site).load(candidates[-1], None).check()


def test_channels_last_is_a_candidate_around_pytorchs_operators(tmp_path):
    _, _, candidates = discovered("upsampling", Site(cpu_class(1), Path(), tmp_path))
    assert [x.get("channels_last", False) for x in candidates] == [False, True]
