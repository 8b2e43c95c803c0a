"""Tests that a compiled model packs each weight once, and again when it changes."""

import gc
import warnings
import weakref

import pytest
import torch
from torch import nn

import farm
from farm.compiler.executor import changes, pages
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
        lambda: conv.weight.data.mul_(2),
        lambda: model[5].weight.data[3, 100].add_(9),
        lambda: model[5].bias.data.add_(1),
        farm.refresh,
    ):
        update()
        for _ in range(4):
            assert_same(compiled, model, x, tolerance=2e-4)


@pytest.mark.parametrize("device", DEVICES)
def test_updates_that_leave_a_tensors_version_alone_are_noticed(device):
    model, (x,) = conv_net()
    model, x = model.to(device), x.to(device)
    compiled, weight = in_tvm(model), model[0].weight
    weight.grad = torch.randn_like(weight)
    for update in (lambda: None, torch.optim.SGD([weight], lr=0.1, fused=True).step, lambda: model.train()(x + 5)):
        update()
        model.eval()
        assert_same(compiled, model, x, tolerance=2e-4)


@pytest.mark.parametrize("device", DEVICES)
def test_a_weight_that_becomes_another_view_of_its_memory_is_noticed(device):
    model = nn.Sequential(*(nn.Linear(32, 32) for _ in range(8)), nn.Linear(32, 32, bias=False), nn.ReLU())
    model, x = model.eval().to(device), torch.randn(4, 32, device=device)
    compiled, weight = in_tvm(model), model[-2].weight
    for view in (weight.data, weight.data._neg_view(), weight.data.t(), weight.data[:16]):
        weight.data = view
        with warnings.catch_warnings(action="ignore", category=farm.FallbackWarning):  # where Dynamo misses the shape
            for _ in range(5):  # so that a CUDA graph is replayed
                assert_same(compiled, model, x)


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
        compiled = in_tvm(model)
        assert_same(compiled, model, *inputs)
        model.load_state_dict(dense()[0].state_dict())
        assert_same(compiled, model, *inputs)


class Tied(nn.Module):
    """Reads one weight both in place and packed, as a language model's embedding and head do."""

    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(320, 64), nn.Linear(64, 320)
        self.head.weight = self.embedding.weight

    def forward(self, ids):
        return self.head(self.embedding(ids).tanh())


@pytest.mark.parametrize("protects", [True, False])
@pytest.mark.parametrize("device", DEVICES)
def test_reading_a_weight_in_place_is_no_change_to_it(device, protects, packed, monkeypatch):
    if not protects:
        monkeypatch.setattr(pages, "can_protect", lambda: False)
    model, ids = Tied().to(device), torch.arange(8, device=device)
    compiled = in_tvm(model)
    for _ in range(4):
        assert_same(compiled, model, ids)
    before = len(packed)
    with monkeypatch.context() as patch:
        patch.setattr(changes, "checksum", None)
        for _ in range(3):
            compiled(ids)
    assert len(packed) == before
    model.head.weight.data[3] += 1
    assert_same(compiled, model, ids)


def test_a_model_whose_weights_are_a_mapped_file(tmp_path, packed):
    model, ids = Tied(), torch.arange(8)
    torch.save(model.state_dict(), tmp_path / "model.pt")
    model.load_state_dict(torch.load(tmp_path / "model.pt", mmap=True), assign=True)
    compiled = in_tvm(model)
    for _ in range(2):
        assert_same(compiled, model, ids)
    assert len(packed) == 1
    model.head.weight.data[150, 1] += 1
    assert_same(compiled, model, ids)


@pytest.mark.gpu
def test_the_callers_cuda_graph_follows_the_weights():
    model, (x,) = conv_net()
    model, x = model.cuda(), x.cuda()
    compiled, graph = in_tvm(model), torch.cuda.CUDAGraph()
    compiled(x)
    with torch.cuda.graph(graph):
        output = compiled(x)
    model[0].weight.data.mul_(2)
    assert_same(compiled, model, x, tolerance=2e-4)
    graph.replay()
    torch.testing.assert_close(output, model(x), rtol=2e-4, atol=2e-4)


@pytest.mark.gpu
def test_an_optimiser_that_was_captured_before_the_first_call_is_noticed():
    model, (x,) = conv_net()
    model, x, rate = model.cuda(), x.cuda(), torch.zeros((), device="cuda")
    for parameter in model.parameters():
        parameter.grad = torch.randn_like(parameter)
    optimizer = torch.optim.Adam(model.parameters(), lr=rate, fused=True, capturable=True)
    optimizer.step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        optimizer.step()
    compiled, step = in_tvm(model), graph.replay
    for value in (0, 0, 0.1, 0.1):  # as a warm-up begins
        for _ in range(5):
            compiled(x)
        rate.fill_(value)
        step()
        actual = compiled(x)
        torch.testing.assert_close(actual, model(x), rtol=2e-3, atol=2e-3)


def test_a_weight_that_gets_another_shape_of_the_same_size_is_noticed():
    model, x = nn.Linear(8, 1), torch.randn(8, 8)

    def scaled(x):
        return x * model.weight

    compiled = in_tvm(scaled)
    for view in (model.weight.data, model.weight.data.t()):
        model.weight.data = view
        with warnings.catch_warnings(action="ignore", category=farm.FallbackWarning):  # where Dynamo misses the shape
            assert_same(compiled, scaled, x)
