"""Runs a quantised graph in PyTorch so that it rounds doubtful values as the compiled graph did.

A value close to halfway between two integers may round to either. That one step moves the next layer's inputs enough to
tip more of them, so two right results soon differ by as much as quantising itself costs, which would hide real faults.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx

from farm.compiler.executor.executor import Executor
from farm.compiler.graph.eager import integer_matmul
from farm.compiler.graph.trace import GraphRunner

Tolerance = Callable[[torch.Tensor], torch.Tensor]  # gives how far each element of a tensor may be off
Guide = Callable[[Sequence[Any]], GraphRunner]  # gives the reference for these inputs

_ROUNDING = ("round", "quantize_per_tensor")
# Each of these keeps or reverses the order of its first operand's values.
_MONOTONIC = ("add", "sub", "rsub", "clamp", "clamp_min", "clamp_max", "view", "_unsafe_view", "_to_copy")


def guide_for(executor: Executor, module: fx.GraphModule, tolerance: Tolerance) -> Guide | None:
    """Returns the guide of the graph that `executor` was compiled from, or None if it stores no quantised values."""
    stored = executor.stored_integers
    if not stored:
        return None
    integers_of = executor.returning(list(stored.values()))

    def guide(inputs: Sequence[Any]) -> GraphRunner:
        integers = dict(zip(stored, integers_of(inputs), strict=True))
        return lambda args: _GuidedInterpreter(module, integers, tolerance).run(*args)

    return guide


class _GuidedInterpreter(fx.Interpreter):
    """Takes each of the given integers if it results from rounding some value within the tolerance of PyTorch's."""

    def __init__(self, module: fx.GraphModule, integers: Mapping[fx.Node, torch.Tensor], tolerance: Tolerance) -> None:
        super().__init__(module)
        self._integers, self._tolerance = integers, tolerance
        self._ends: dict[fx.Node, list[torch.Tensor]] = {}  # what a node would be at either end of the tolerance

    def run_node(self, node: fx.Node) -> Any:
        result, name = super().run_node(node), getattr(node.target, "__name__", "").partition(".")[0]
        if name not in _ROUNDING and not (name in _MONOTONIC and node.args[0] in self._ends):
            return result
        (value, *args), kwargs = self.fetch_args_kwargs_from_env(node)
        if name not in _ROUNDING:
            ends = self._ends.pop(node.args[0])
        elif torch.is_tensor(value) and value.is_floating_point():
            slack = self._tolerance(value).to(value.dtype)
            ends = [value - slack, value + slack]
        else:
            return result
        ends = [node.target(end, *args, **kwargs) for end in ends]
        if node in self._integers:
            return result.copy_(self._integers[node].clamp(torch.minimum(*ends), torch.maximum(*ends)))
        self._ends[node] = ends
        return result

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        return (integer_matmul if target is torch.ops.aten._int_mm.default else target)(*args, **kwargs)
