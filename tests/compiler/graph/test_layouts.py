"""Tests the layouts between kernels that a whole model's search tries."""

import pytest
import torch
from torch import nn
from torch.nn import functional
from torchao.quantization import Int8DynamicActivationInt8WeightConfig, quantize_

from farm.compiler.executor.executor import Executor
from farm.compiler.graph.program import lower, way_of
from farm.runtime.backend.assembly import build_executor
from farm.runtime.backend.options import BackendOptions
from farm.tuners.model.loading import backend_with
from tests.support.emulated_instructions import amx_class
from tests.support.layouts import Attention, Upsampling

pytestmark = pytest.mark.usefixtures("inference")


def checked_program(model, x, builds=True, tolerance=2e-4, **choices):
    """Compiles the model with these choices, compares it with eager, and returns its program."""
    programs = []

    def compiler(traced):
        programs.append(lower(traced.module, traced.weights, **choices))
        if builds:
            return build_executor(programs[0], {}, amx_class(), BackendOptions(strict=True, keep_pytorch=False))
        return Executor(programs[0], {}, 1, False)

    torch.compiler.reset()
    actual = torch.compile(model.eval(), backend=backend_with(compiler), dynamic=False, fullgraph=True)(x)
    torch.testing.assert_close(actual, model(x), rtol=tolerance, atol=tolerance, check_stride=True)
    return programs[0]


def layers_by_heads(program):
    return [kernel.output.shape for kernel in program.kernels if kernel.output.name == "by_heads"]


@pytest.mark.parametrize("kind", ["float32", "bfloat16", "int8"])
def test_a_merged_layer_stores_its_result_head_by_head(kind):
    dtype = torch.bfloat16 if kind == "bfloat16" else torch.float32
    model = Attention(48).to(dtype)
    if kind == "int8":
        quantize_(model, Int8DynamicActivationInt8WeightConfig())
    tolerance = 2e-4 if kind == "float32" else 0.03
    program = checked_program(model, torch.randn(2, 5, 32).to(dtype), tolerance=tolerance, heads_major=True)
    assert layers_by_heads(program) == [(4, 10, 48)]


def test_pytorch_can_compute_a_layer_head_by_head():
    program = checked_program(Attention(), torch.randn(2, 5, 32), builds=False, heads_major=True, merges=False)
    assert layers_by_heads(program) == [(2, 10, 16)]  # the keys and the values have one head


class AlsoReturningKeys(Attention):
    def attend(self, query, key, value):
        return super().attend(query, key, value), key[:, 0] + 1


class AcrossHeads(Attention):
    def attend(self, query, key, value):
        return functional.scaled_dot_product_attention(*(x.transpose(1, 2) for x in (query, query, query)))


@pytest.mark.parametrize("model", [Attention(8), AlsoReturningKeys(), AcrossHeads()])
def test_a_layer_keeps_its_layout_for_other_readers_and_narrow_heads(model):
    assert not layers_by_heads(checked_program(model, torch.randn(2, 5, 32), builds=False, heads_major=True))


@pytest.mark.filterwarnings("ignore::farm.errors.FallbackWarning")
def test_pytorchs_operators_take_images_channels_last_with_no_copies():
    model, x = Upsampling(), torch.randn(2, 3, 6, 5)
    names = [[x.name for x in checked_program(model, x, False, channels_last=on).kernels] for on in (False, True)]
    assert [each.count("copy") for each in names] == [4, 2]  # the input and the output keep eager's layout
    checked_program(nn.Sequential(model.up), torch.randn(1, 8, 1, 3), channels_last=True)


def test_a_candidate_without_layouts_has_the_defaults():
    way = way_of({"attention": "fused", "merges": True})
    assert way == {name: lower.__kwdefaults__[name] for name in way}
