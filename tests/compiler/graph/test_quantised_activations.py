"""Tests models that quantise their activations to 8 bits, as torchao's dynamic configs and PT2E make them."""

import math

import pytest
import torch
import torch.ao.quantization.fx._decomposed
from torch import nn
from torchao.quantization import Int8DynamicActivationInt8WeightConfig, MappingType

from farm.compiler.graph.eager import integer_matmul
from tests.support.lowered import assert_identical
from tests.support.models import assert_same
from tests.support.quantised import names_in, quantized, with_programs

pytestmark = pytest.mark.usefixtures("inference")
PT2E = torch.ops.quantized_decomposed


def integer_products(program):
    return [x for x in program.kernels if x.nodes[0].name == "matmul" and x.nodes[0].dtype == torch.int32 and x.weights]


@pytest.mark.slow
def test_a_dynamic_layer_multiplies_integers_at_any_size_and_follows_its_weights():
    model = quantized(Int8DynamicActivationInt8WeightConfig(), nn.Linear(72, 40), nn.ReLU())
    compiled, programs = with_programs(model, dynamic=True)
    x = torch.randn(2, 9, 72)
    x[0, 0], x[0, 1, 3], x[0, 2, 5] = 0, math.nan, math.inf
    for each in (x, torch.randn(3, 23, 72)):
        assert_same(compiled, model, each)
    (program,) = programs
    assert len(program.kernels) == 2 and integer_products(program) == program.kernels[-1:]
    assert "amin" not in names_in(program)[0]
    for change in (model[0].weight.qdata.neg_, model[0].weight.scale.data.sqrt_, model[0].bias.data.exp_):
        change()
        assert_same(compiled, model, x)
    other = quantized(Int8DynamicActivationInt8WeightConfig(), nn.Linear(72, 40), nn.ReLU())
    model.load_state_dict(other.state_dict())
    assert_same(compiled, other, x)


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        config = Int8DynamicActivationInt8WeightConfig(act_mapping_type=MappingType.ASYMMETRIC)
        self.query, self.key = (quantized(config, nn.Linear(32, 16)) for _ in range(2))
        self.plain = nn.Linear(16, 8)

    def forward(self, x):
        return self.plain(self.query(x) + self.key(x))


def test_layers_share_a_quantised_input_and_a_plain_one_keeps_its_weight():
    model = Mixed().eval()
    compiled, programs = with_programs(model, builds=False)
    assert_same(compiled, model, torch.randn(5, 32))
    assert sum(names.count("quantize") for names in names_in(programs[0])) == 1
    assert [len(kernel.weights) for kernel in programs[0].kernels if kernel.is_product] == [1, 1, 1]


class Block(nn.Module):
    """Has a norm that a residual sum reads too, three layers of one input, and a fourth after attention."""

    def __init__(self, norm, width, dtype, mapping):
        super().__init__()
        config = Int8DynamicActivationInt8WeightConfig(act_mapping_type=mapping)
        self.norm = norm(width, dtype=dtype)
        nn.init.normal_(self.norm.weight)
        sizes = (width, 16), (width, 8), (width, 8), (16, width)
        self.layers = nn.ModuleList(quantized(config, nn.Linear(*each, dtype=dtype)) for each in sizes)

    def forward(self, x):
        x = self.norm(x + 1)
        heads = (layer(x).unflatten(2, (-1, 8)).transpose(1, 2) for layer in self.layers[:3])
        attended = nn.functional.scaled_dot_product_attention(*heads, enable_gqa=True)
        return x + self.layers[3](attended.transpose(1, 2).flatten(2))


@pytest.mark.parametrize(
    ("norm", "width", "dtype", "mapping", "dynamic"),
    [
        (nn.LayerNorm, 77, torch.float32, MappingType.SYMMETRIC, True),
        (nn.RMSNorm, 64, torch.bfloat16, MappingType.SYMMETRIC, False),
        (nn.LayerNorm, 40, torch.float32, MappingType.ASYMMETRIC, False),
    ],
)
def test_a_norm_quantises_its_rows_and_layers_of_one_input_merge(norm, width, dtype, mapping, dynamic):
    model = Block(norm, width, dtype, mapping).eval()
    compiled, programs = with_programs(model, dynamic=dynamic)
    x = torch.randn(3, 7, width).to(dtype)
    x[0, 0, 3] = math.nan
    tolerance = 0.01 if dtype == torch.float32 else 0.05  # a value may round to either integer
    torch.testing.assert_close(compiled(x), model(x), atol=tolerance, rtol=tolerance, equal_nan=True)
    ends = [kernel.output.name for kernel in programs[0].kernels if kernel.output.shape[-1] != 1]
    assert len(ends) == 5 and ends[0] == ends[3] == "quantize" and len(integer_products(programs[0])) == 2


class Shifted(nn.Module):
    """Multiplies as torchao does on a CPU with VNNI and no AMX. Each option changes the result."""

    def __init__(self, shift=128, factor=128, summed="weight", axis=0, alpha=1, dtype=torch.int8):
        super().__init__()
        self.shift, self.factor, self.summed, self.axis, self.alpha = shift, factor, summed, axis, alpha
        self.dtype = dtype
        for name in ("weight", "other"):
            self.register_buffer(name, torch.randint(-128, 128, (24, 24), dtype=torch.int8))

    def forward(self, x):
        product = torch._int_mm((x.to(self.dtype).int() + self.shift).byte(), self.weight.T)
        sums = getattr(self, self.summed).T.sum(self.axis, keepdim=True, dtype=torch.int32)
        return product.sub_(sums * self.factor, alpha=self.alpha)


@pytest.mark.skipif(torch.__version__ < "2.12", reason="`_int_mm` takes no uint8 before torch 2.12")
@pytest.mark.parametrize(
    "change",
    [{}, {"shift": 127}, {"factor": 127}, {"summed": "other"}, {"axis": 1}, {"alpha": 2}, {"dtype": torch.uint8}],
)
def test_a_shift_to_uint8_is_dropped_only_if_the_graph_subtracts_it_again(change):
    model, x = Shifted(**change), (torch.arange(24 * 24) % 256 - 128).to(torch.int8).view(24, 24)
    compiled, programs = with_programs(model, builds=False)
    assert torch.equal(compiled(x), model(x))
    assert (names_in(programs[0]) == [["matmul"]]) == (not change)


def quantized_rows(x):
    scale = x.abs().amax(-1, keepdim=True) / 127
    return (x / scale).round().clamp(-128, 127).to(torch.int8), scale


@pytest.mark.parametrize("shape", [(1, 3), (2, 150, 61)])
def test_rows_get_pytorchs_integers_and_scales(shape):
    x = torch.randn(shape)
    x[..., 1:2, 0], x[..., 2:3, -1], x[..., 3:4, -1] = -math.inf, math.nan, -9
    compiled, programs = with_programs(quantized_rows)
    torch.testing.assert_close(compiled(x), quantized_rows(x), rtol=0, atol=0, equal_nan=True)
    assert len(programs[0].kernels) == 1


def test_a_scale_that_another_row_or_an_earlier_step_reads_keeps_its_kernel():
    def function(x):
        scale = x.abs().amax(-1, keepdim=True) / 127
        other = x.amax(-1, keepdim=True) / 127
        early = other.T @ x
        return early, *((x / each).round().clamp(-128, 127).to(torch.int8) for each in (scale.T, other)), scale

    compiled, programs = with_programs(function, builds=False)
    assert_same(compiled, function, torch.randn(8, 8))
    assert not any(kernel.also_stored for kernel in programs[0].kernels)


class Converted(nn.Module):
    """Holds the operators that `convert_pt2e` writes for a linear layer, with weight zeros that are not 0."""

    def __init__(self, is_dynamic):
        super().__init__()
        self.is_dynamic = is_dynamic
        self.register_buffer("weight", torch.randint(-128, 128, (24, 40), dtype=torch.int8))
        self.register_buffer("scales", torch.rand(24) / 100)
        self.register_buffer("zeros", torch.randint(-9, 9, (24,)))
        self.register_buffer("bias", torch.randn(24))

    def forward(self, x):
        limits = 0, 255, torch.uint8
        if self.is_dynamic:
            affine = PT2E.choose_qparams.tensor(x, 0, 255, 1e-4, torch.uint8)
            x = PT2E.dequantize_per_tensor.tensor(
                PT2E.quantize_per_tensor.tensor(x, *affine, *limits), *affine, *limits
            )
        else:
            x = PT2E.dequantize_per_tensor(PT2E.quantize_per_tensor(x, 0.02, 117, *limits), 0.02, 117, *limits)
        weight = PT2E.dequantize_per_channel(self.weight, self.scales, self.zeros, 0, -128, 127, torch.int8)
        return nn.functional.linear(x, weight, self.bias)


@pytest.mark.parametrize("is_dynamic", [False, True])
def test_a_pt2e_layer_multiplies_integers(is_dynamic):
    model = Converted(is_dynamic)
    compiled, programs = with_programs(model, builds=not is_dynamic)
    assert_same(compiled, model, torch.randn(2, 7, 40))
    assert len(integer_products(programs[0])) == 1


def test_ties_round_to_even_and_the_ends_clamp():
    x = torch.cat([torch.arange(-300, 300) / 2, torch.tensor([math.inf, -math.inf, 1e30])])
    assert_identical(lambda x: (x.round() + 3).clamp(-128, 127).to(torch.int8), x)


def test_pytorchs_form_of_an_integer_product_is_exact_at_the_extremes():
    a, b = torch.full((2, 1501), 255, dtype=torch.uint8), torch.full((1501, 3), -127, dtype=torch.int8)
    assert torch.equal(integer_matmul(a, b), a.int() @ b.int())
