"""From Dynamo's graph and one call's arguments to a functional ATen graph with fixed shapes."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import fx
from torch._decomp import get_decompositions
from torch._functorch.aot_autograd import aot_function

from farm.compiler.graph import fast_paths
from farm.compiler.graph.importer import UntraceableError, draws_random_numbers

GraphRunner = Callable[[Sequence[torch.Tensor]], Sequence[Any]]

# Operators that are compositions of those that have rules.
_DECOMPOSED = """
    _fused_rms_norm _log_softmax _prelu_kernel addcdiv addcmul celu dot elu glu hardsigmoid hardswish isinf lerp
    isneginf isposinf linalg_vector_norm log_sigmoid_forward mish mv nan_to_num native_group_norm pixel_shuffle
    pixel_unshuffle reflection_pad1d reflection_pad2d repeat replication_pad1d replication_pad2d roll softplus stack
    threshold tril triu
"""


@dataclass(frozen=True)
class Traced:
    module: fx.GraphModule
    weights: list[bool]  # for each of its arguments
    inputs: list[torch.Tensor]  # the first call's
    changes_arguments: bool
    eager: GraphRunner  # what PyTorch would run, without changing the arguments

    @property
    def is_random(self) -> bool:
        return any(draws_random_numbers(node) for node in self.module.graph.nodes)

    @property
    def can_repeat(self) -> bool:
        """Whether an extra call gives the same, and goes unnoticed. Nobody knows what a user's operator does."""
        namespaces = {getattr(node.target, "namespace", "aten") for node in self.module.graph.nodes}
        return namespaces <= {"aten", "prims"} and not self.is_random


def is_weight(value: Any) -> bool:
    """Dynamo marks a module's parameters and buffers."""
    return isinstance(value, torch.nn.Parameter) or hasattr(value, "_dynamo_static_input_type")


class DynamoGraph:
    """A graph that may take sizes and other numbers as arguments. Each value of those is traced as a constant."""

    def __init__(self, module: fx.GraphModule, examples: Sequence[Any]) -> None:
        self.module = module
        placeholders = module.graph.find_nodes(op="placeholder")
        pairs = enumerate(zip(placeholders, examples, strict=True))
        self.numbers = [n for n, (node, x) in pairs if not isinstance(x, torch.Tensor) or _is_wrapped_number(node, x)]
        self.tensors = [n for n in range(len(examples)) if n not in self.numbers]
        self.weights = [is_weight(examples[n]) for n in self.tensors]
        self.parameters = [isinstance(examples[n], torch.nn.Parameter) for n in self.tensors]

    def specialized(self, args: Sequence[Any]) -> fx.GraphModule:
        """Takes the tensors alone."""
        if not self.numbers:
            return self.module
        graph = fx.Graph()
        placeholders = self.module.graph.find_nodes(op="placeholder")
        known: dict[fx.Node, Any] = {placeholders[n]: args[n] for n in self.numbers}
        for node, value in list(known.items()):
            if isinstance(value, torch.Tensor):
                known |= dict.fromkeys(node.users, value.item())
        graph.output(graph.graph_copy(self.module.graph, known))
        return fx.GraphModule(copy.copy(self.module), graph)


def _is_wrapped_number(node: fx.Node, example: torch.Tensor) -> bool:
    """A Python float that has changed between calls arrives as a tensor."""
    return example.dim() == 0 and bool(node.users) and all(user.target == "item" for user in node.users)


def functional(
    graph: DynamoGraph, module: fx.GraphModule, compiler: Callable[[Traced], GraphRunner]
) -> Callable[..., Sequence[Any]]:
    """`module`, a specialization of `graph`, for inference. Its first call traces it for `compiler`.

    AOTAutograd does the tracing, and around each call it writes changed arguments back and restores aliases.
    """

    def compile_later(aten: fx.GraphModule, _: Any) -> Callable[[list[torch.Tensor]], Any]:
        outputs = len(module.graph.output_node().args[0])
        pure = len(aten.graph.output_node().args[0]) == outputs
        runners: list[GraphRunner] = []

        # Not now: fake tensors are in force, and the real arguments are wanted.
        def run(args: list[torch.Tensor]) -> Any:
            if not runners:
                in_order = len(args) == len(graph.weights)  # arguments that alias a changed one are merged
                eager = module if pure and in_order and not autocast else aten
                # Buffers may be what it changes, as a cache's are.
                marks = (graph.weights if pure else graph.parameters) if in_order else [False] * len(args)
                runners.append(compiler(Traced(aten, marks, list(args), not pure, lambda tensors: eager(*tensors))))
            return runners[0](args)

        run._boxed_call = True  # type: ignore[attr-defined]
        traced.append(True)
        return run

    def call(*args: torch.Tensor) -> Sequence[Any]:
        try:
            return wrapped(*args)
        except Exception as error:
            if traced:
                raise
            raise UntraceableError(f"it cannot be traced ({str(error).strip().splitlines()[0]})") from error

    traced: list[bool] = []
    autocast = torch._C._is_any_autocast_enabled()  # which is off while the result runs
    wrapped = aot_function(module.forward, compile_later, decompositions=_decompositions())
    return call


@cache
def _decompositions() -> dict[Any, Any]:
    stock = get_decompositions([getattr(torch.ops.aten, name) for name in _DECOMPOSED.split()])
    return {**stock, **fast_paths.DECOMPOSITIONS}
