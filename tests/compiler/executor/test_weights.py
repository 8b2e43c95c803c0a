"""Tests that a compiled model packs each weight once, and again when it changes."""

import gc
import weakref

import pytest
import torch
from torch import nn

import farm
from farm.compiler.executor.weights import Weight
from tests.support.models import DEVICES, assert_same, conv_net, dense, in_tvm

pytestmark = pytest.mark.usefixtures("inference")


@pytest.fixture
def packed(monkeypatch):
    """Returns a list that gains a weak reference to each weight that is packed."""
    made, compute = [], Weight.compute

    def counting(weight, sources):
        tensor = compute(weight, sources)
        if weight.packer:
            made.append(weakref.ref(tensor))
        return tensor

    monkeypatch.setattr(Weight, "compute", counting)
    return made


@pytest.mark.parametrize("device", DEVICES)
def test_updates_are_noticed(device):
    model, (x,) = conv_net()
    model, x = model.to(device), x.to(device)
    compiled, conv = in_tvm(model), model[0]
    for update in (
        lambda: None,
        lambda: conv.weight.mul_(2),
        lambda: model[1].running_mean.add_(1),
        lambda: model.load_state_dict(conv_net()[0].state_dict()),
        *[lambda: setattr(conv.weight, "data", torch.randn_like(conv.weight))] * 3,  # which reuses an address
        lambda: setattr(conv, "weight", nn.Parameter(torch.randn_like(conv.weight))),
        lambda: (conv.weight.data.mul_(2), farm.refresh()),
    ):
        update()
        for _ in range(4):
            assert_same(compiled, model, x, tolerance=2e-4)


def test_updates_that_leave_a_tensors_version_alone_are_noticed():
    model, (x,) = conv_net()
    compiled, weight = in_tvm(model), model[0].weight
    weight.grad = torch.randn_like(weight)
    for update in (lambda: None, torch.optim.SGD([weight], lr=0.1, fused=True).step, lambda: model.train()(x + 5)):
        update()
        model.eval()
        assert_same(compiled, model, x, tolerance=2e-4)


def test_instances_that_share_a_graph_pack_once_each(packed):
    models, (x,) = [dense()[0] for _ in range(2)], dense()[1]
    pairs = [(in_tvm(model), model) for model in models]
    for compiled, model in pairs * 3:
        assert_same(compiled, model, x)
    assert len(packed) == 2


def test_shapes_share_a_packed_weight(packed):
    model, _ = dense()
    compiled = in_tvm(model)
    for rows in (24, 48):
        assert_same(compiled, model, torch.randn(rows, 32))
    assert len(packed) == 1


def test_a_replaced_weight_takes_its_packed_copy_with_it(packed):
    model, inputs = dense()
    compiled = in_tvm(model)
    for _ in range(3):
        model[0].weight.data = torch.randn(48, 32)
        compiled(*inputs)
    gc.collect()
    assert [copy() is not None for copy in packed][1:] == [False, True]


def test_a_compiled_model_keeps_no_original_alive():
    model, inputs = dense()
    compiled = in_tvm(model)
    for _ in range(2):  # tracing may hold on to the first call's weights
        for parameter in model.parameters():
            parameter.data = torch.randn_like(parameter)
        compiled(*inputs)
    originals = [weakref.ref(parameter.untyped_storage()) for parameter in model.parameters()]
    for parameter in model.parameters():
        parameter.data = torch.randn_like(parameter)
    assert [original() for original in originals] == [None, None]


def test_a_buffer_that_the_model_changes_is_no_weight():
    class Counter(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("count", torch.zeros(4))

        def forward(self, x):
            return x + self.count.add_(1)

    with torch.inference_mode():  # where the change would go uncounted
        compiled = in_tvm(Counter())
        assert [compiled(torch.zeros(4))[0] for _ in range(3)] == [1, 2, 3]


def test_misaligned_weights_and_those_made_in_inference_mode():
    with torch.inference_mode():
        model, inputs = dense()
        for parameter in model.parameters():
            parameter.data = torch.randn(parameter.numel() + 1)[1:].view_as(parameter)
        assert_same(in_tvm(model), model, *inputs)
