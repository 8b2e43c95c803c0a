"""Tests that a model from `quantize_dynamic` costs no more than it must, and changes nothing for other models."""

from functools import partial

import pytest
import torch
from torch import nn
from torch._C._dynamo.eval_frame import get_eval_frame_callback
from torch.ao.quantization import quantize_dynamic

from farm.runtime.backend.graph_compiler import GraphCompiler

pytestmark = [pytest.mark.usefixtures("inference"), pytest.mark.filterwarnings("ignore")]


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.first, self.second = nn.LayerNorm(8), nn.Linear(8, 8), nn.Linear(8, 8)

    def forward(self, x, shift=0):
        return self.second(self.first(self.norm(x)).relu()).tanh() + shift


@pytest.fixture
def compiled_graphs(monkeypatch):
    """The number of products in each graph that reaches the compiler, which PyTorch then runs."""
    found = []

    def compile_graph(self, traced):
        found.append(sum("addmm" in str(node.target) for node in traced.module.graph.nodes))
        return traced.eager

    monkeypatch.setattr(GraphCompiler, "__call__", compile_graph)
    torch.compiler.reset()
    return found


def calls_under_dynamo(model):
    """Returns a list to which each call of the model's quantised layer adds whether Dynamo is watching."""
    calls, stock = [], model.second.forward

    def forward(x):
        calls.append(get_eval_frame_callback() is not None)
        return stock(x)

    torch._dynamo.eval_frame.skip_code(forward.__code__)
    model.second.forward = forward
    return calls


@pytest.mark.parametrize("in_place", [False, True])
def test_a_quantised_model_goes_round_dynamo_and_a_float_one_of_its_class_does_not(compiled_graphs, in_place):
    x = torch.randn(3, 8)
    for _ in range(2):  # the second reuses the first one's fragments
        model = quantize_dynamic(Model().eval())
        expected, calls = model(x), calls_under_dynamo(model)
        compiled = (model.compile(backend="farm") or model) if in_place else torch.compile(model, backend="farm")
        assert all(torch.equal(compiled(x), expected) for _ in range(2))
        assert calls == [True, False]
    assert compiled_graphs == []
    torch.compile(Model().eval(), backend="farm")(x)
    assert compiled_graphs == [2]


def test_what_the_program_has_put_around_a_model_stays(compiled_graphs):
    model, x = quantize_dynamic(Model().eval()), torch.randn(3, 8)
    expected, compiled = model(x, shift=1), torch.compile(model, backend="farm")
    for forward in (partial(compiled.forward, shift=1), torch.compile(lambda x: model(x) + 1, backend="farm")):
        compiled.forward = forward
        assert all(torch.equal(compiled(x), expected) for _ in range(2))
    model.forward = torch.compile(model.forward, backend="farm")
    model.compile(backend="eager")
    assert torch.equal(model(x, shift=1), expected) and model._compiled_call_impl


def test_a_layer_that_has_no_weights_yet_does_no_harm(compiled_graphs):
    model, x = quantize_dynamic(Model().eval()), torch.randn(3, 8)
    model.unused = nn.LazyLinear(4)
    assert torch.equal(torch.compile(model, backend="farm")(x), model(x))


def test_only_the_fragments_with_float_products_are_compiled(compiled_graphs):
    model, x = quantize_dynamic(Model().eval(), {"second"}), torch.randn(3, 8)
    compiled = torch.compile(model, backend="farm")
    assert all(torch.equal(compiled(x), model(x)) for _ in range(2))
    assert compiled_graphs == [1]


def test_a_compiled_function_leaves_its_fragments_to_pytorch(compiled_graphs):
    model, x = quantize_dynamic(Model().eval()), torch.randn(3, 8)
    assert torch.equal(torch.compile(lambda x: model(x), backend="farm")(x), model(x))
    assert compiled_graphs == []
