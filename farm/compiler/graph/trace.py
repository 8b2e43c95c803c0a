"""Traces Dynamo's graph into a functional ATen graph, at one call's sizes or with symbolic ones."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import fx
from torch._dynamo.exc import RestartAnalysis
from torch._functorch._aot_autograd.descriptors import PlainAOTInput, SubclassGetAttrAOTInput
from torch._functorch.aot_autograd import aot_function, aot_module_simplified
from torch._guards import TracingContext

from farm.compiler.graph.decompositions import decompositions
from farm.compiler.graph.importer import KNOWN_NAMESPACES, draws_random_numbers
from farm.compiler.graph.nodes import UntraceableError
from farm.compiler.graph.overrides import with_overrides
from farm.compiler.graph.quantised_weights import declares_four_bits

GraphRunner = Callable[[Sequence[Any]], Sequence[Any]]  # takes tensors and, with dynamic shapes, sizes


@dataclass(frozen=True)
class Traced:
    """Holds a functional ATen graph, and what a compiler needs to know about the call that it was traced from."""

    module: fx.GraphModule
    weights: list[bool]  # for each argument, whether it is a weight, which seldom changes
    inputs: list[Any]  # the arguments of the first call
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

    def call(*args: torch.Tensor) -> Sequence[Any]:
        try:
            return wrapped(*args)
        except Exception as error:
            if later.is_traced:
                raise
            raise _untraceable(error) from error

    later = _LaterCompiler(module, graph.weights, graph.parameters, compiler)
    wrapped = aot_function(with_overrides(module.forward), later, decompositions=decompositions())
    return call


def symbolic(
    module: fx.GraphModule, examples: Sequence[Any], compiler: Callable[[Traced], GraphRunner], *, detach: bool
) -> Callable[..., Sequence[Any]]:
    """Traces Dynamo's graph now, with its symbolic sizes, and wraps it as `functional` does.

    It must run within Dynamo's call of the backend. With `detach`, the wrapper must be given detached tensors.
    """
    weights, parameters = list(map(is_weight, examples)), [isinstance(x, torch.nn.Parameter) for x in examples]
    later = _LaterCompiler(module, weights, parameters, compiler)
    trace = with_overrides(partial(aot_module_simplified, decompositions=decompositions()))
    try:
        wrapped: Callable[..., Sequence[Any]] = trace(
            module, list(map(_detached, examples)) if detach else examples, later
        )
    except RestartAnalysis:  # PyTorch asks Dynamo to trace again, with a float as a constant
        raise
    except Exception as error:
        raise _untraceable(error) from error
    return wrapped


def _detached(example: Any) -> Any:
    """Detaches a tensor, and tells PyTorch's tracer that the result has the same symbolic sizes."""
    if not isinstance(example, torch.Tensor) or not example.requires_grad:
        return example
    detached, contexts = example.detach(), TracingContext.get().tensor_to_context
    if example in contexts:
        contexts[detached] = contexts[example]
    return detached


def _untraceable(error: Exception) -> UntraceableError:
    return UntraceableError(f"it cannot be traced ({(str(error).strip() or repr(error)).splitlines()[0]})")


def _origin(description: Any) -> int | None:
    """Returns the position of the argument that an input of the ATen graph is, or is an inner tensor of.

    AOTAutograd unpacks a tensor subclass, such as a quantised weight, into the plain tensors that it holds.
    """
    while isinstance(description, SubclassGetAttrAOTInput):
        description = description.base
    return description.idx if isinstance(description, PlainAOTInput) else None


class _LaterCompiler:
    """Stands as AOTAutograd's compiler, and calls ours in the graph's first run.

    While tracing, fake tensors are in force, and our compiler needs real arguments. `weights` and `parameters` have a
    flag for each argument of `module`.
    """

    def __init__(
        self,
        module: fx.GraphModule,
        weights: list[bool],
        parameters: list[bool],
        compiler: Callable[[Traced], GraphRunner],
    ) -> None:
        self._module, self._weights, self._parameters, self._compiler = module, weights, parameters, compiler
        self._autocast = torch._C._is_any_autocast_enabled()  # AOTAutograd turns it off while the traced graph runs
        self.is_traced = False

    def __call__(self, aten: fx.GraphModule, _: Any) -> Callable[[list[Any]], Any]:
        runners: list[GraphRunner] = []

        def run(args: list[Any]) -> Any:
            if not runners:
                runners.append(self._compiler(self._traced(aten, args)))
            return runners[0](args)

        run._boxed_call = True  # type: ignore[attr-defined]
        self.is_traced = True
        return run

    def _traced(self, aten: fx.GraphModule, args: list[Any]) -> Traced:
        # The functional graph has an extra output for each argument that it changes.
        pure = len(aten.graph.output_node().args[0]) == len(self._module.graph.output_node().args[0])
        origins = [_origin(node.meta.get("desc")) for node in aten.graph.find_nodes(op="placeholder")]
        is_unpacked = any(isinstance(node.meta.get("desc"), SubclassGetAttrAOTInput) for node in aten.graph.nodes)
        in_order = len(args) == len(self._weights) and not is_unpacked  # those that alias a changed one are merged
        eager = self._module if pure and in_order and not self._autocast else aten
        # A graph that changes arguments may change buffers, such as a cache, so only parameters are weights.
        marks = self._weights if pure else self._parameters
        if not in_order:
            marks = [is_unpacked and origin is not None and marks[origin] for origin in origins]
        self._mark_four_bits(aten)
        return Traced(aten, marks, list(args), not pure, lambda arguments: eager(*arguments))

    def _mark_four_bits(self, aten: fx.GraphModule) -> None:
        """Marks the integers that only their subclass knows to be narrow, for the importer. Dynamo guards on that."""
        given = self._module.graph.find_nodes(op="placeholder")
        for node in aten.graph.find_nodes(op="placeholder"):
            description = node.meta.get("desc")
            if getattr(description, "attr", None) == "qdata" and (origin := _origin(description)) is not None:
                node.meta["four_bits"] = declares_four_bits(given[origin].meta.get("example_value"))
