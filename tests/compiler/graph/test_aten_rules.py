"""Checks the ATen rules against PyTorch. Each test compiles many operators, since a graph costs more than a kernel."""

import math

import pytest
import torch
from torch.nn import functional

from tests.support.models import DEVICES, assert_compiles, in_tvm

pytestmark = pytest.mark.usefixtures("inference")

CORNERS = [0.0, -0.0, 1.0, -1.0, 0.5, 2.5, 1e-20, 88.5, 89.5, -104.0, 3e38, -3e38, math.inf, -math.inf, math.nan, -7.0]


@pytest.mark.parametrize("device", DEVICES)
def test_functions_of_one_operand_agree_on_nan_and_infinity(device):
    def functions(x):
        smooth = x.exp(), x.tanh(), x.erf(), x.sigmoid(), functional.silu(x), x.log(), x.rsqrt(), x**3, x * 0
        return *smooth, x.relu(), x.clamp(-1, 1), x.round(), x.bool(), x != x, x.sign(), functional.hardswish(x)

    assert_compiles(functions, torch.tensor(CORNERS, device=device))


def test_polynomials_are_as_exact_as_float32():
    def functions(x):
        return (x * 8).exp(), x.tanh(), x.erf(), x.sigmoid()

    x = torch.cat([torch.linspace(-10, 10, 8000), torch.logspace(-12, 0, 192)])
    for actual, expected in zip(in_tvm(functions)(x), functions(x.double()), strict=True):
        torch.testing.assert_close(actual.double(), expected, rtol=6e-7, atol=0)


@pytest.mark.parametrize("device", DEVICES)
def test_operands_are_broadcast_and_promoted(device):
    def functions(x, y, whole, flag):
        arithmetic = torch.add(x, whole, alpha=2), 3 - whole, whole / 2, whole // 3, whole % 3, x.double() * y, 2**y
        return *arithmetic, torch.maximum(x, y), x != y, whole > 0.5, x.masked_fill(~flag, -math.inf), flag + flag

    x = torch.tensor(CORNERS, device=device)
    assert_compiles(functions, x, x[:, None], torch.arange(-8, 8, device=device), x > 0)


@pytest.mark.parametrize("device", DEVICES)
def test_reductions(device):
    def functions(x, holed):
        plain = x.sum(), x.mean((0, 2)), x.var(1), x.log_softmax(-1), x.softmax(0), functional.normalize(x, dim=1)
        return *plain, holed.amax(-1), holed.amin(0), holed.softmax(-1), (x > 2).any(1), (x > 0).sum(-1)

    holed = torch.randn(5, 9, device=device)
    holed[0, 3], holed[1], holed[2, 8] = math.nan, -math.inf, math.inf
    assert_compiles(functions, torch.randn(3, 7, 10, device=device), holed)


@pytest.mark.parametrize("device", DEVICES)
def test_views_slices_and_writes_into_them(device):
    def functions(x):
        y = x.sin()
        first, second = y.chunk(2, -1)
        z = x * 2
        z[:, 1:3] += 1
        z[0] = 7
        moved = y.permute(2, 0, 1).reshape(8, -1) + 1, y[:, ::2, -1].exp(), torch.stack([first, -second], 1)
        return *moved, z, functional.pad(y, (1, -2, 0, 3), value=2.0), y.unfold(2, 3, 2).sum(-1), y[0].triu()

    assert_compiles(functions, torch.randn(3, 5, 8, device=device))


@pytest.mark.parametrize("device", DEVICES)
def test_products(device):
    def functions(a, b, c):
        scaled = torch.addmm(c[0], a[0], b[0], beta=0.5, alpha=2)
        return a @ b, scaled, a[:, 1:, 2:] @ b[0, 2:], a[0] @ a[0].T, a[0] @ b[0, :, 0], a[0, :, :1] @ c[:1]

    assert_compiles(functions, *(torch.randn(shape, device=device) for shape in ((2, 7, 13), (2, 13, 19), (7, 19))))


@pytest.mark.parametrize("device", DEVICES)
def test_pools(device):
    def functions(x):
        largest = functional.max_pool2d(x, 3, 2, 1), functional.max_pool2d(x, 2, 3, dilation=2, ceil_mode=True)
        means = functional.avg_pool2d(x, 3, 2, 1, ceil_mode=True), functional.avg_pool2d(x, 3, 1, 1, False, False)
        return *largest, *means, functional.adaptive_avg_pool2d(x, (5, 4)), functional.group_norm(x[:, 2:], 2)

    x = torch.randn(2, 6, 10, 8, device=device)
    x[0, 0, 0, 0], x[0, 1, :4] = math.nan, -math.inf
    assert_compiles(functions, x)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.half, 1e-2), (torch.bfloat16, 5e-2), (torch.double, 1e-12)])
def test_other_precisions(device, dtype, tolerance):
    layers = torch.nn.Linear(64, 32), torch.nn.GELU(), torch.nn.LayerNorm(32), torch.nn.Tanh()
    model = torch.nn.Sequential(*layers).to(device, dtype)
    assert_compiles(model, torch.randn(16, 64, device=device, dtype=dtype), tolerance=tolerance)


@pytest.mark.parametrize("device", DEVICES)
def test_positions_scans_and_lookups(device):
    def functions(x, ids):
        found = x.argmax(), x.argmin(0), *x.max(1), x.cumsum(0), (ids > 1).cumsum(1)
        return *found, x.gather(1, ids) + 1, x.index_select(0, ids[0]), x[:, ids], x.roll(2, 1)

    x = torch.randint(4, (5, 6), device=device).float()
    x[2, 3] = math.nan
    assert_compiles(functions, x, torch.randint(5, (5, 2), device=device))


@pytest.mark.parametrize("device", DEVICES)
def test_rarer_functions(device):
    def functions(x):
        shaped = x.repeat(2, 1, 1), functional.pad(x, (1, 2), "reflect")
        return *shaped, functional.softplus(x), functional.elu(x), functional.logsigmoid(x), x**4, (x * 1e3).sin()

    assert_compiles(functions, torch.randn(2, 3, 8, device=device))


def test_a_chain_of_polynomials_is_cut_before_its_expression_grows_too_large():
    def chain(x):
        for _ in range(8):
            x = x.tanh()
        return x

    assert_compiles(chain, torch.randn(32))
