"""Tests which sizes are captured as CUDA graphs, and that graphs which share their memory stay right."""

import gc
import itertools
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch

from farm.compiler.executor import cuda_graphs
from farm.errors import FallbackWarning
from tests.support.models import assert_same, dense, in_tvm


@pytest.fixture
def captured(monkeypatch):
    """Stands in for the GPU, and returns a list that gains the result of each captured call."""
    results = []

    class Graph:
        size = 2**26

        def __init__(self, args, copied, addresses, run, pool):
            results.append(result := run(args))
            self.addresses, self.replay = addresses, lambda _: result

    monkeypatch.setattr(cuda_graphs, "_Graph", Graph)
    return results


def serve(graphs, sizes):
    for size in sizes:
        assert graphs.call(size, [], lambda _, size=size: size) == size


def test_more_sizes_than_graphs_are_not_captured_over_and_over(captured):
    serve(cuda_graphs.CudaGraphs([], None), random.Random(0).choices(range(50), k=5000))
    assert 16 <= len(captured) <= 20


def test_sizes_that_no_longer_come_give_way(captured):
    serve(cuda_graphs.CudaGraphs([], None), [*range(16)] * 3 + [*range(100, 5000)] + [20] * 16 + [21] * 15)
    assert captured == [*range(16), 20]


def test_small_graphs_are_all_kept(captured):
    cuda_graphs._Graph.size = 2**20
    serve(cuda_graphs.CudaGraphs([], None), [*range(100)] * 5)
    assert captured == [*range(100)]


def test_after_the_arena_moves_a_size_is_captured_again_at_once(captured):
    serve(graphs := cuda_graphs.CudaGraphs([], None), [1, 1, 1])
    graphs.follow(1)
    serve(graphs, [1])
    assert captured == [1, 1]


def test_a_thread_runs_a_call_before_it_captures_it(captured):
    graphs, threads = cuda_graphs.CudaGraphs([], None), []

    def call():
        graphs.call(1, [], lambda _: threads.append(threading.current_thread()) or len(threads))

    call()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(call).result()
    assert captured == [3] and threads[0] is not threads[1] is threads[2]


def test_pools_capture_on_streams_of_their_own_while_nothing_is_collected(monkeypatch):
    numbers, used = itertools.cycle(range(32)), []
    monkeypatch.setattr(cuda_graphs, "_pools", type(cuda_graphs._pools)())
    monkeypatch.setattr(torch.cuda, "Stream", lambda: SimpleNamespace(cuda_stream=next(numbers)))
    monkeypatch.setattr(torch.cuda, "stream", lambda x: nullcontext(used.append(x.cuda_stream)))
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (1, 1))
    monkeypatch.setattr(torch.cuda, "graph_pool_handle", object)
    (lasting := cuda_graphs.GraphPool()).capture(Mock(), dict)
    assert not any(cuda_graphs.GraphPool().capture(Mock(), gc.isenabled) for _ in range(40))
    assert used.count(lasting._stream.cuda_stream) == 1 and gc.isenabled()


@pytest.mark.parametrize(("size", "captures"), [(2**18, [1, 6]), (4, [1])])
def test_a_large_argument_is_read_in_place_until_it_moves(captured, size, captures):
    graphs, cache, inputs = cuda_graphs.CudaGraphs([0, 1], None), torch.zeros(size), torch.zeros(12, size)
    for n, x in enumerate(inputs):
        graphs.call((), [cache if n < 6 else inputs[n - 1], x], lambda _, n=n: n)
    assert captured == captures


@pytest.mark.gpu
@pytest.mark.usefixtures("inference")
def test_a_replay_follows_changed_weights_moved_inputs_and_other_instances():
    def layers():
        return torch.nn.Sequential(torch.nn.Conv2d(8, 8, 3), torch.nn.BatchNorm2d(8), torch.nn.ReLU()).cuda().eval()

    first, second, x = layers(), layers(), torch.randn(2, 8, 129, 129, device="cuda")
    compiled = torch.compile(lambda model, x: model(x), backend="farm")
    changes = [
        lambda: first[0].weight.data.mul_(2),
        lambda: first[1].running_mean.add_(1),
        lambda: setattr(first[1].bias, "data", torch.randn(8, device="cuda")),
        lambda: x.set_(torch.randn_like(x)),
        lambda: x.mul_(2),
    ]
    for model, change in [(first, change) for change in changes] + [(second, changes[0]), (first, changes[1])]:
        for _ in range(8):
            compiled(model, x)
        change()
        torch.testing.assert_close(compiled(model, x), model(x), rtol=1e-4, atol=1e-4)


@pytest.mark.gpu
@pytest.mark.usefixtures("inference")
def test_graphs_of_several_sizes_stay_right_in_any_order_and_when_the_arena_grows():
    model = torch.nn.Sequential(dense()[0], torch.nn.Softmax(0), torch.nn.Linear(48, 8)).cuda()
    compiled = in_tvm(model, dynamic=True)
    for rows in [5, 9, 3] * 3 + [3, 9, 5, 70] * 4:
        assert_same(compiled, model, torch.randn(rows, 32, device="cuda"), tolerance=1e-4)


@pytest.mark.gpu
def test_a_new_thread_can_be_the_one_that_captures():
    model = dense()[0].cuda()
    compiled = in_tvm(model, dynamic=True)

    @torch.no_grad()
    def call(rows):
        assert_same(compiled, model, torch.randn(rows, 32, device="cuda"), tolerance=1e-4)

    call(5), call(9)
    with ThreadPoolExecutor(1) as pool:
        list(pool.map(call, [9, 9, 5]))


@pytest.mark.gpu
def test_a_call_whose_capture_fails_runs_without_a_graph_and_leaves_pytorch_usable():
    graphs, x = cuda_graphs.CudaGraphs([0], cuda_graphs.GraphPool()), torch.ones(4, device="cuda")
    with pytest.warns(FallbackWarning, match="could not be captured") as warned:
        sums = [graphs.call((), [x * n], lambda args: {0: args[0].sum().item()})[0] for n in range(5)]
    assert sums == [0, 4, 8, 12, 16] and len(warned) == 1
    torch.cuda.empty_cache()
    assert torch.rand(9, device="cuda").sum() > 0
