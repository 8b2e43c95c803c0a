"""Builds, checks and times one FlexAttention kernel under a config, on the masks that its models use."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from farm.measure.timers import timer
from farm.records.types import Candidate
from farm.runtime.inductor.adapter.compiling import backward_at_once, compile_with
from farm.runtime.inductor.attention import Attention
from farm.runtime.inductor.recipes import Recipe
from farm.tuners.inductor.attention_calls import call_as_model
from farm.tuners.inductor.gemm_bench import classifying_resource_errors
from farm.tuners.inductor.model import InductorModel, calibrated_outputs
from farm.tuners.inductor.model_bench import on_poison
from farm.tuners.inductor.tensors import tensors_in
from farm.tuners.inductor.training_check import TrainingResults
from farm.tuners.protocol import Bench, Site, Task


def build(task: Task, config: Candidate, site: Site) -> None:
    """Compiles a config, launching nothing. The binaries stay in Triton's cache on this node."""
    for case in task.cases:
        _compiled(call_as_model(case.spec, is_filled=False), task.workload["key"], config, site)


def _compiled(call: InductorModel, key: str, config: Candidate, site: Site) -> Callable[..., Any]:
    """Compiles both passes of a call. The one that is not being tuned gets Inductor's default config."""
    recipe, graph = Recipe(attention={key: config}), copy.deepcopy(call.module)
    with classifying_resource_errors(), call.settings(), backward_at_once():
        return call.forward(lambda *inputs: compile_with(recipe, site.hardware.name, graph, inputs)[0])


class AttentionBench(Bench):
    """Holds each call of a kernel with its eager results. In training those include the gradients."""

    def __init__(self, attention: Attention, task: Task, site: Site) -> None:
        self.is_backward, self._key, self._site = attention.is_backward, attention.key, site
        self.cache = "cold" if site.hardware.kind == "cuda" else "warm"
        self.calls = [call_as_model(case.spec) for case in task.cases]
        self.weights = [case.weight for case in task.cases]
        self.right = [TrainingResults(x, x.module) if x.backward else calibrated_outputs(x) for x in self.calls]

    def load(self, candidate: Candidate, artifact: None) -> "AttentionKernel":
        return AttentionKernel(self, [_compiled(call, self._key, candidate, self._site) for call in self.calls])


class AttentionKernel:
    """Checks both passes under one config, and times the pass that it is for."""

    def __init__(self, bench: AttentionBench, compiled: list[Callable[..., Any]]) -> None:
        self._bench, self._compiled = bench, compiled
        make_timer = _backward_timer if bench.is_backward else _forward_timer
        self._timers = list(map(make_timer, bench.calls, compiled))

    def check(self) -> None:
        for call, right, compiled in zip(self._bench.calls, self._bench.right, self._compiled, strict=True):
            with classifying_resource_errors():
                right.require(call.run(partial(on_poison, compiled, right.tensors)))

    def time(self) -> float:
        total = 0.0
        for call, weight, sample in zip(self._bench.calls, self._bench.weights, self._timers, strict=True):
            with call.settings():
                total += weight * sample()
        return total / sum(self._bench.weights)


def _forward_timer(call: InductorModel, compiled: Callable[..., Any]) -> Callable[[], float]:
    return timer(call.device, partial(call.forward, compiled))


def _backward_timer(call: InductorModel, compiled: Callable[..., Any]) -> Callable[[], float]:
    """Returns a timer of the backward pass, before which the forward pass runs untimed."""
    backward, leaves, results = call.backward, list(call.leaves), list[list[torch.Tensor]]()
    assert backward
    return timer(
        call.device, lambda: backward(results.pop(), leaves), lambda: results.append(tensors_in(call.forward(compiled)))
    )
