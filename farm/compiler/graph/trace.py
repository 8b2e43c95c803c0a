"""Traces Dynamo's graph, at one call's arguments, into a functional ATen graph with fixed shapes."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx
from torch._functorch.aot_autograd import aot_function

from farm.compiler.graph.decompositions import decompositions
from farm.compiler.graph.importer import KNOWN_NAMESPACES, UntraceableError, draws_random_numbers
from farm.compiler.graph.overrides import with_overrides

GraphRunner = Callable[[Sequence[torch.Tensor]], Sequence[Any]]


@dataclass(frozen=True)
class Traced:
    """Holds a functional ATen graph, and what a compiler needs to know about the call that it was traced from."""

    module: fx.GraphModule
    weights: list[bool]  # for each argument, whether it is a weight, which seldom changes
    inputs: list[torch.Tensor]  # the arguments of the first call
    changes_arguments: bool
    eager: GraphRunner  # what PyTorch would run, without changing the arguments

    @property
    def is_random(self) -> bool:
        return any(draws_random_numbers(node) for node in self.module.graph.nodes)

    @property
    def can_repeat(self) -> bool:
        """Says whether an extra call would give the same results and have no side effect.

        A graph with a user's operator does not qualify, since nobody knows what that does.
        """
        namespaces = {getattr(node.target, "namespace", "aten") for node in self.module.graph.nodes}
        return namespaces <= set(KNOWN_NAMESPACES) and not self.is_random


def is_weight(value: Any) -> bool:
    """Says whether the value is a module's parameter or buffer, which Dynamo marks."""
    return isinstance(value, torch.nn.Parameter) or hasattr(value, "_dynamo_static_input_type")


class DynamoGraph:
    """Holds a graph from Dynamo, which may take sizes and other numbers as arguments besides tensors.

    Each value of those numbers is traced as a constant. `numbers` and `tensors` are positions among the arguments, and
    `weights` and `parameters` have a flag for each tensor.
    """

    def __init__(self, module: fx.GraphModule, examples: Sequence[Any]) -> None:
        self.module = module
        placeholders = module.graph.find_nodes(op="placeholder")
        pairs = enumerate(zip(placeholders, examples, strict=True))
        self.numbers = [n for n, (node, x) in pairs if not isinstance(x, torch.Tensor) or _is_wrapped_number(node, x)]
        self.tensors = [n for n in range(len(examples)) if n not in self.numbers]
        self.weights = [is_weight(examples[n]) for n in self.tensors]
        self.parameters = [isinstance(examples[n], torch.nn.Parameter) for n in self.tensors]

    def specialized(self, args: Sequence[Any]) -> fx.GraphModule:
        """Returns a module that takes the tensors alone, with the numbers in `args` as constants."""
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
    """Says whether the argument is really a Python float. One that has changed between calls arrives as a tensor."""
    return example.dim() == 0 and bool(node.users) and all(user.target == "item" for user in node.users)


def functional(
    graph: DynamoGraph, module: fx.GraphModule, compiler: Callable[[Traced], GraphRunner]
) -> Callable[..., Sequence[Any]]:
    """Wraps `module`, a specialization of `graph`, for inference.

    The wrapper's first call traces the module and gives the trace to `compiler`, whose result then runs every call. It
    raises UntraceableError if tracing fails. AOTAutograd does the tracing, and around each call it writes changed
    arguments back and restores aliases.
    """

    def compile_later(aten: fx.GraphModule, _: Any) -> Callable[[list[torch.Tensor]], Any]:
        outputs = len(module.graph.output_node().args[0])
        # The functional graph has an extra output for each argument that it changes.
        pure = len(aten.graph.output_node().args[0]) == outputs
        runners: list[GraphRunner] = []

        # Compiling waits for the first run: here fake tensors are in force, and the compiler needs real arguments.
        def run(args: list[torch.Tensor]) -> Any:
            if not runners:
                in_order = len(args) == len(graph.weights)  # arguments that alias a changed one are merged
                eager = module if pure and in_order and not autocast else aten
                # A graph that changes arguments may change buffers, such as a cache, so only parameters are weights.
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
    autocast = torch._C._is_any_autocast_enabled()  # AOTAutograd turns it off while the traced graph runs
    wrapped = aot_function(with_overrides(module.forward), compile_later, decompositions=decompositions())
    return call
