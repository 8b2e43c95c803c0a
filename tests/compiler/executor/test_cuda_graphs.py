"""Tests which sizes are captured as CUDA graphs, and that graphs which share their memory stay right."""

import random

import pytest
import torch

from farm.compiler.executor import cuda_graphs
from tests.support.models import assert_same, dense, in_tvm


@pytest.fixture
def captured(monkeypatch):
    """Stands in for the GPU, and returns a list that gains the result of each captured call."""
    results = []

    class Graph:
        def __init__(self, inputs, run, beside):
            results.append(result := run(inputs))
            self.replay = lambda _: result

    monkeypatch.setattr(cuda_graphs, "_Graph", Graph)
    return results


def serve(graphs, sizes):
    for size in sizes:
        assert graphs.call(size, {}, lambda _, size=size: size) == size


def test_more_sizes_than_graphs_are_not_captured_over_and_over(captured):
    serve(cuda_graphs.CudaGraphs(0), random.Random(0).choices(range(50), k=5000))
    assert 16 <= len(captured) <= 20


def test_sizes_that_no_longer_come_give_way(captured):
    serve(cuda_graphs.CudaGraphs(0), [*range(16)] * 3 + [*range(100, 5000)] + [20] * 16 + [21] * 15)
    assert captured == [*range(16), 20]


@pytest.mark.gpu
@pytest.mark.usefixtures("inference")
def test_graphs_of_several_sizes_stay_right_in_any_order_and_when_the_arena_grows():
    model = torch.nn.Sequential(dense()[0], torch.nn.Softmax(0), torch.nn.Linear(48, 8)).cuda()
    compiled = in_tvm(model, dynamic=True)
    for rows in [5, 9, 3] * 3 + [3, 9, 5, 70] * 4:
        assert_same(compiled, model, torch.randn(rows, 32, device="cuda"), tolerance=1e-4)
