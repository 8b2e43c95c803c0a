"""Tests that dense layers with one input become one product, and that float32 is split only where that is allowed."""

from types import SimpleNamespace

import pytest
import torch
from torch.nn import functional

from farm.compiler.graph import program as programs
from farm.compiler.graph.program import lower
from farm.hardware.classes import HardwareClass
from farm.results.executable.plan import plan_model
from farm.runtime.backend.assembly import build_executor
from farm.runtime.backend.graph_compiler import GraphCompiler
from farm.runtime.backend.options import BackendOptions
from farm.runtime.backend.winners import ProgramWinners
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


class Decoder(torch.nn.Module):
    """Attends to one input in each of its blocks, as a decoder does to the encoder's output."""

    def __init__(self):
        super().__init__()
        self.layers = torch.nn.ModuleList(torch.nn.Linear(16, 16) for _ in range(6))

    def forward(self, x):
        query = x.unflatten(-1, (2, 8)).transpose(1, 2)
        for pair in zip(self.layers[::2], self.layers[1::2], strict=True):
            key, value = (layer(x).unflatten(-1, (2, 8)).transpose(1, 2) for layer in pair)
            query = functional.scaled_dot_product_attention(query, key, value)
        return query


def test_the_layers_of_different_blocks_stay_apart():
    kernels = compiled_kernels(Decoder(), torch.randn(2, 5, 16))
    assert [kernel.output.shape[1] for kernel in kernels if kernel.is_product] == [32, 32, 32]


class BiasByLength(Layers):
    def forward(self, x):
        table = self.layers[0].weight
        return self.combine([functional.linear(x, layer.weight, table[len(x)]) for layer in self.layers[1:]])


def test_a_bias_that_a_size_selects_is_not_prepared_ahead_of_time():
    compiled_kernels(BiasByLength(torch.cat), torch.randn(3, 16), torch.randn(4, 16), dynamic=True)


def test_a_dynamic_graph_finds_the_sizes_at_which_only_unmerged_layers_were_tuned(monkeypatch):
    tuned = [SimpleNamespace(workload={"shape": {"out": f"14x{columns}"}}) for columns in (32, 16)]
    monkeypatch.setattr(GraphCompiler, "_winners", lambda *_: ProgramWinners(pulled_kernels=tuned))
    has_fixed_sizes = []

    def executor(self, traced, program, *_, **__):
        has_fixed_sizes.append(not program.graph.symbols)
        return traced.eager

    monkeypatch.setattr(GraphCompiler, "_executor", executor)
    torch.compiler.reset()
    compiled = torch.compile(Layers(lambda *parts: torch.cat(parts, -1)), backend="farm", dynamic=True)
    with torch.no_grad():
        compiled(torch.randn(5, 16))
        compiled(torch.randn(14, 16))
    assert has_fixed_sizes == [False, True]


def at_high_precision():
    torch.set_float32_matmul_precision("high")
    return torch.nn.Linear(16, 8), (torch.randn(2, 16),)


@pytest.mark.parametrize("has_amx", [False, True])
def test_an_executable_is_split_for_its_class_whatever_machine_builds_it(has_amx, monkeypatch):
    classes = [HardwareClass("cpu", "sapphirerapids", ("avx512", *extra)) for extra in ((), ("amx",))]
    monkeypatch.setattr(programs, "cpu_class", lambda: classes[not has_amx])
    try:
        (part,) = plan_model(f"{__file__}:at_high_precision", {}, {}, classes[has_amx]).parts
        assert [kernel.splits_float32 for kernel in part.model.program.kernels if kernel.is_product] == [has_amx]
    finally:
        torch.set_float32_matmul_precision("highest")
