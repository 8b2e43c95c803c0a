"""Checks lowered convolutions and attention against PyTorch, and the kernels that whole layers fuse into."""

import pytest
import torch
from torch import nn
from torch.nn import functional

from farm.compiler.graph import winograd
from farm.compiler.graph.kernel import FusedKernel
from farm.compiler.graph.program import lower
from farm.errors import FallbackWarning
from farm.tuners.model.loading import backend_with
from tests.support.lowered import lowered
from tests.support.models import DEVICES, assert_compiles, assert_same, conv_net, in_tvm, transformer

pytestmark = pytest.mark.usefixtures("inference")


def program_of(module, inputs):
    """Returns the lowered program of the module's graph, without compiling any kernel."""
    programs = []

    def record(traced):
        programs.append(lower(traced.module, traced.weights))
        return traced.eager

    with torch.no_grad():
        torch.compile(module, backend=backend_with(record), dynamic=False, fullgraph=True)(*inputs)
    return programs[0]


class Branches(nn.ModuleList):
    """Applies each of its modules to the same input, so that one graph tests them all."""

    def forward(self, x):
        return [branch(x) for branch in self]


@pytest.mark.parametrize("device", DEVICES)
def test_convolutions(device):
    model = Branches(
        [
            nn.Conv2d(8, 12, (3, 2), stride=(2, 1), padding=(1, 2), dilation=(1, 2)),
            nn.Conv2d(8, 16, 3, groups=2),
            nn.Sequential(nn.ZeroPad2d((0, 1, 2, 1)), nn.Conv2d(8, 8, 3, 2, 1, groups=8), nn.ReLU6()),
            nn.Sequential(nn.Flatten(2), nn.Conv1d(8, 4, 5, 2, 1), nn.BatchNorm1d(4, affine=False)),
        ]
    )
    assert_compiles(model.eval().to(device), torch.randn(2, 8, 9, 11, device=device))


@pytest.mark.parametrize("device", DEVICES)
def test_explicit_padding_is_multiplied_by_a_weight_that_has_become_infinite(device):
    model = nn.Sequential(nn.ZeroPad2d(1), nn.Conv2d(8, 8, 3, groups=8)).to(device)
    compiled, x = in_tvm(model), torch.rand(1, 8, 6, 6, device=device) + 1
    assert_same(compiled, model, x, tolerance=1e-2)
    model[1].weight[0, 0, 0, 0] = torch.inf
    with pytest.warns(FallbackWarning, match="not finite"):
        assert assert_same(compiled, model, x, tolerance=1e-2).isnan().sum() == 11


@pytest.mark.parametrize(("size", "padding", "m"), [((23, 21), 1, 4), ((9, 10), 0, 2)])
def test_winograd_is_as_exact_as_a_direct_convolution(size, padding, m):
    conv, x = nn.Conv2d(48, 64, 3, padding=padding), torch.randn(1, 48, *size)
    residual = torch.randn_like(conv(x))

    def block(x, residual):
        return (conv(x) + residual).relu()

    assert winograd.tile_size(residual.permute(0, 2, 3, 1).shape, 48) == m
    assert_compiles(block, x, residual, tolerance=1e-5)


@pytest.mark.parametrize(("size", "padding"), [((23, 21), 1), ((9, 10), 0)])
@pytest.mark.parametrize("kernels", ["tvm", "pytorch"])
def test_winograd_keeps_nan_infinities_and_huge_values_from_the_outputs_that_do_not_read_them(size, padding, kernels):
    conv, x = nn.Conv2d(48, 64, 3, padding=padding), torch.randn(1, 48, *size)
    compiled = lowered(lambda x: conv(x) * 2, builds=kernels == "tvm")
    torch.testing.assert_close(compiled(x), conv(x) * 2)
    x[0, 0, 0, 0], x[0, 1, -1, -1], x[0, 2, 4, 0], x[0, 3, 4, 5] = torch.nan, torch.inf, -torch.inf, 1e9
    torch.testing.assert_close(compiled(x), conv(x) * 2, rtol=1e-3, atol=1e-5, equal_nan=True)


@pytest.mark.parametrize("device", DEVICES)
def test_attention_with_masks_groups_and_a_fully_masked_row(device):
    def attention(q, k, mask):
        attend = functional.scaled_dot_product_attention
        return attend(q, q, q, mask), attend(q, k, k, is_causal=True, scale=0.3, enable_gqa=True)

    mask = torch.rand(2, 1, 6, 6, device=device) > 0.3
    mask[1, 0, 2] = False
    q, k = torch.randn(2, 4, 6, 8, device=device), torch.randn(2, 2, 9, 8, device=device)
    masked, _ = assert_compiles(attention, q, k, mask)
    assert not masked[1, :, 2].any()


def test_attention_to_a_single_masked_key_is_zero():
    q, k, v = torch.randn(3, 2, 2, 1, 16)
    mask = torch.tensor([True, False]).view(2, 1, 1, 1)
    assert not assert_compiles(functional.scaled_dot_product_attention, q, k, v, mask)[1].any()


@pytest.mark.parametrize("device", DEVICES)
def test_the_fused_encoder_layer_is_decomposed(device):
    layer = nn.TransformerEncoderLayer(32, 4, 48, batch_first=True, activation="gelu").eval().to(device)
    padding = torch.arange(10, device=device) >= torch.tensor([[10], [6]], device=device)
    x = torch.randn(2, 10, 32, device=device)
    assert_compiles(lambda x, padding: layer(x, src_key_padding_mask=padding), x, padding, tolerance=1e-3)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.slow
def test_a_decoder_from_transformers(device):
    import transformers  # only here, since it takes seconds

    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(vocab_size=50, num_hidden_layers=1, use_cache=False, **sizes)
    model = transformers.LlamaForCausalLM(config).eval().to(device)
    compiled = in_tvm(model)
    assert_same(lambda x: compiled(x).logits, lambda x: model(x).logits, torch.randint(50, (2, 12), device=device))


def test_layers_become_few_kernels_and_equal_ones_share_a_key():
    names = [kernel.name for kernel in program_of(*conv_net()).kernels]
    assert names == ["copy", "conv_mul_add_relu", "max_pool", "copy", "matmul"]
    layers = torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in range(3)))
    keys = [kernel.key for kernel in program_of(layers, (torch.randn(5, 8),)).kernels]
    assert (len(keys), len(set(keys))) == (3, 1)


def test_a_kernel_rebuilt_from_its_description_has_the_same_key():
    for kernel in program_of(*transformer()).kernels:
        if kernel.is_tunable:
            assert FusedKernel.from_description(kernel.describe()).key == kernel.key
