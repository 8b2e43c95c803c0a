"""Tests models whose weights alone are quantised, as torchao makes them and as people write them by hand."""

import pytest
import torch
from torch import nn
from torchao.prototype.quantization.int4.inference_workflow import PrototypeInt4WeightOnlyConfig
from torchao.quantization import Int8WeightOnlyConfig, IntxWeightOnlyConfig, PerAxis, PerGroup

from farm.compiler.graph.nodes import ancestry
from farm.compiler.graph.quantised_weights import Dequantization, unpacked_int4
from farm.errors import FallbackWarning
from tests.support.models import assert_same
from tests.support.quantised import quantized, with_programs

pytestmark = pytest.mark.usefixtures("inference")

CONFIGS = {
    "int8": (Int8WeightOnlyConfig(), 8, 1),
    "int8 groups": (Int8WeightOnlyConfig(granularity=PerGroup(32)), 8, 2),
    "int4": (IntxWeightOnlyConfig(torch.int4, PerAxis(0)), 4, 1),
    "packed int4": (PrototypeInt4WeightOnlyConfig(group_size=32), 4, 2),
}


def forms_in(program):
    """Returns the bits and the groups of each quantised weight that a product reads."""
    return [form[:2] for kernel in program.kernels if (form := Dequantization.of(kernel.nodes[0]))]


def largest_float_weight(program):
    nodes = ancestry([view.node for view in program.graph.outputs])
    return max(x.size for x in nodes if x.static and x.dtype and x.dtype.is_floating_point)


@pytest.mark.parametrize("name", CONFIGS)
def test_a_layer_is_one_kernel_that_reads_the_integers(name):
    config, bits, groups = CONFIGS[name]
    model = quantized(config, nn.Linear(64, 80), nn.ReLU())
    compiled, programs = with_programs(model, dynamic=name == "packed int4", builds=False)
    assert_same(compiled, model, torch.randn(2, 3, 64))
    (program,) = programs
    assert len(program.kernels) == 1 and forms_in(program) == [(bits, groups)]
    assert largest_float_weight(program) <= 2 * 80 * groups


class LastToken(nn.Module):
    def forward(self, x):
        return x[:, -2:]


@pytest.mark.slow
def test_an_int4_model_follows_its_weights_and_dequantises_only_the_rows_that_it_looks_up():
    config = IntxWeightOnlyConfig(torch.int4, PerGroup(16))
    model, ids = quantized(config, nn.Embedding(50, 32), LastToken(), nn.Linear(32, 50)), torch.randint(50, (2, 5))
    compiled, programs = with_programs(model)
    assert_same(compiled, model, ids)
    assert forms_in(programs[0]) == [(4, 2)]
    assert max(kernel.output.size for kernel in programs[0].kernels) == 2 * 5 * 32
    for weight in (model[0].weight, model[2].weight):
        for change in (weight.qdata.data.bitwise_not_, weight.scale.neg_, weight.zero_point.bitwise_not_):
            change()
            assert_same(compiled, model, ids)
    model[2].weight.qdata[0, 0] = 100
    with pytest.warns(FallbackWarning, match="does not fit 4 bits"):
        assert_same(compiled, model, ids)


class ByHand(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function
        self.register_buffer("weight", torch.randint(-128, 128, (24, 32), dtype=torch.int8))
        self.register_buffer("scale", torch.rand(24) / 100)

    def forward(self, x):
        return self.function(x, self.weight, self.scale)


BY_HAND = {
    "the operator": (torch._weight_int8pack_mm, [(8, 1)]),
    "promotion": (lambda x, weight, scale: x @ (scale[:, None] * weight).T, [(8, 1)]),
    "a scale along the depth": (lambda x, weight, scale: x[:, :24] @ (weight * scale[:, None]), []),
}


@pytest.mark.parametrize("name", BY_HAND)
def test_a_weight_that_is_dequantised_by_hand_is_never_kept_as_floats(name):
    function, forms = BY_HAND[name]
    compiled, programs = with_programs(model := ByHand(function), builds=False)
    assert_same(compiled, model, torch.randn(3, 32))
    assert forms_in(programs[0]) == forms and largest_float_weight(programs[0]) == 24


@pytest.mark.parametrize("shape", [(16, 32), (176, 96)])
def test_pytorchs_int4_layout_is_undone(shape):
    integers = torch.randint(16, shape, dtype=torch.int32)
    assert torch.equal(unpacked_int4(torch.ops.aten._convert_weight_to_int4pack_for_cpu(integers, 1)).int(), integers)
