"""Tests that dense layers with one input become one product, and that float32 is split only where that is allowed."""

import pytest
import torch
from torch.nn import functional

from farm.compiler.graph import program as programs
from farm.compiler.graph.program import lower
from farm.runtime.backend.assembly import build_executor
from farm.runtime.backend.options import BackendOptions
from farm.tuners.model.loading import backend_with
from tests.support.emulated_instructions import amx_class


class Layers(torch.nn.Module):
    def __init__(self, combine, bias=(True, True, True)):
        super().__init__()
        self.layers = torch.nn.ModuleList(torch.nn.Linear(16, n, b) for n, b in zip((32, 16, 16), bias, strict=True))
        self.combine = combine

    def forward(self, x):
        return self.combine(*(layer(x) for layer in self.layers))


def attend(*projections):
    query, key, value = (x.unflatten(-1, (-1, 8)).transpose(1, 2) for x in projections)
    return functional.scaled_dot_product_attention(query, key, value, enable_gqa=True)


def compiled_kernels(model, *inputs, dynamic=False):
    """Compiles the model for a class with AMX, compares it with eager on each input, and returns its kernels."""
    kernels = []

    def compiler(traced):
        program = lower(traced.module, traced.weights)
        kernels.extend(program.kernels)
        return build_executor(program, {}, amx_class(), BackendOptions(strict=True, keep_pytorch=False))

    torch.compiler.reset()
    compiled = torch.compile(model, backend=backend_with(compiler), dynamic=dynamic)
    with torch.no_grad():
        for x in inputs:
            torch.testing.assert_close(compiled(x), model(x), rtol=2e-4, atol=2e-4)
            model.layers[1].weight.mul_(-1)
    return kernels


@pytest.mark.parametrize(
    ("model", "dynamic", "columns"),
    [
        (Layers(attend), False, [64]),
        (Layers(attend, bias=(False, True, False)), True, [48, 16]),
        (Layers(lambda a, b, c: (torch.cat([a[..., 3:9], c], -1), b)), False, [48, 16]),  # an output stays apart
        (Layers(lambda a, b, c: torch.cat([a.flatten(1), b.flatten(1), c.relu().flatten(1)], 1)), False, [32, 16, 16]),
    ],
)
def test_layers_merge_where_their_readers_can_take_slices(model, dynamic, columns):
    kernels = compiled_kernels(model, torch.randn(2, 5, 16), torch.randn(2, 7 if dynamic else 5, 16), dynamic=dynamic)
    assert [kernel.nodes[0].shape[1] for kernel in kernels if kernel.is_product] == columns


@pytest.mark.parametrize(
    ("precision", "has_amx", "splits"), [("highest", True, False), ("high", False, False), ("high", True, True)]
)
def test_float32_is_split_only_at_high_precision_on_amx(precision, has_amx, splits, monkeypatch):
    hardware = amx_class()
    monkeypatch.setattr(programs, "cpu_class", lambda: hardware if has_amx else type(hardware)("cpu", "", ("avx2",)))
    torch.set_float32_matmul_precision(precision)
    try:
        kernels = compiled_kernels(Layers(attend), torch.randn(2, 5, 16))
    finally:
        torch.set_float32_matmul_precision("highest")
    assert [kernel.splits_float32 for kernel in kernels if kernel.is_product] == [splits]
