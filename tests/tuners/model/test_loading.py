"""Tests that loading leaves a model as its first call would, whatever its buffers and inputs hold."""

import threading
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from farm.errors import InputError
from farm.tuners.model.loading import load_model, outputs_of

SENTINEL = object()


class FillsOnFirstCall(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("table", torch.zeros(2))
        self.is_filled = False

    def forward(self, x):
        if not self.is_filled:
            self.table.fill_(2)
            self.is_filled = True
        return x * self.table


class Doubles(torch.nn.Module):
    def forward(self, x, other=None):
        return x.mul_(3 if type(other) is object and other is not SENTINEL else 2)


def lazy():
    return FillsOnFirstCall(), (torch.ones(2),)


def uncopyable_input():
    return Doubles(), (torch.ones(2), SimpleNamespace(lock=threading.Lock()))


def sentinel_input():
    return Doubles(), (torch.ones(2), SENTINEL)


def keywords():
    return Doubles(), {"other": None, "x": torch.ones(2)}


def huge_sparse_buffer():
    module = Doubles()
    module.register_buffer("edges", torch.sparse_coo_tensor([[0], [0]], [1.0], (10**6, 10**6), check_invariants=True))
    return module, (torch.ones(2),)


def missing_input():
    return Doubles(), ()


@pytest.mark.parametrize("name", ["lazy", "uncopyable_input", "sentinel_input", "keywords", "huge_sparse_buffer"])
def test_every_later_call_gives_the_models_own_result(name):
    model = load_model(Path(), f"{__file__}:{name}", {}, "cpu")
    assert [outputs_of(model, model.module)[0].tolist() for _ in range(2)] == [[2, 2], [2, 2]]


def test_a_model_that_fails_on_its_inputs_is_named():
    with pytest.raises(InputError, match="missing_input fails on its inputs: TypeError"):
        load_model(Path(), f"{__file__}:missing_input", {}, "cpu")


def allows_tf32_everywhere():
    torch.backends.fp32_precision = "tf32"
    return lazy()


def test_pytorchs_general_precision_reaches_a_cpus_products_as_in_a_new_process():
    load_model(Path(), f"{__file__}:allows_tf32_everywhere", {}, "cpu")
    allowed = torch.backends.mkldnn.matmul.fp32_precision
    load_model(Path(), f"{__file__}:lazy", {}, "cpu")
    assert (allowed, torch.backends.mkldnn.matmul.fp32_precision) == ("tf32", "none")
