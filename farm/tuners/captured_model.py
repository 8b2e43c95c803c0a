"""Makes a model of a graph that `farm capture` recorded, with weights and inputs that are drawn from its summaries."""

import json
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from farm.canonical import Json
from farm.runtime.capture.graphs.contents import fill
from farm.runtime.capture.graphs.decoding import GraphDecoder, autocast_of, empty_tensor, inputs_of, runnable_graph
from farm.runtime.capture.graphs.sizes import evaluate


def load_captured(path: Path, /, **shape: int) -> tuple["CapturedModule", tuple[Any, ...]]:
    """Returns the module and its example inputs, on the CPU, and sets the program's precision of products."""
    stored = json.loads(path.read_bytes())
    symbols = {symbol: evaluate(formula, shape) for symbol, formula in stored["symbols"].items()}
    graph, nodes = _StoredGraph(stored), inputs_of(stored)
    dynamic = [size for node in nodes for size in node["example"].get("shape", ()) if not isinstance(size, int)]
    resized = list({(evaluate(size, stored["sampled_at"]), evaluate(size, symbols)) for size in dynamic})

    def drawn(position: int, resized: Sequence[tuple[int, int]] = ()) -> torch.Tensor:
        example = nodes[position]["example"]
        tensor = fill(empty_tensor(example, symbols, "cpu"), stored["contents"][str(position)], resized)
        return tensor.requires_grad_(example["requires_grad"])

    weights = [(drawn(position), nodes[position]["role"]) for position in graph.weights]
    inputs = [*(drawn(position, resized) for position in graph.inputs), *map(symbols.__getitem__, graph.integers)]
    torch.set_float32_matmul_precision(stored["precision"])
    return CapturedModule(graph, weights), tuple(inputs)


class CapturedModule(torch.nn.Module):
    """Runs a captured graph. It takes the tensors that are no weights, and then the symbols that are no size or stride.

    Tracing the graph a second time would not always give the same graph, and its winners would then be misses. So
    `compiled` has Dynamo trace only the inputs, and gives the backend the captured nodes.
    """

    def __init__(self, graph: "_StoredGraph", weights: list[tuple[torch.Tensor, str]]) -> None:
        super().__init__()
        self._names = [f"weight_{number}" for number in range(len(weights))]
        for name, (tensor, role) in zip(self._names, weights, strict=True):
            if role == "parameter":
                self.register_parameter(name, torch.nn.Parameter(tensor, tensor.requires_grad))
            else:
                self.register_buffer(name, tensor)
        self._graph = lambda: graph  # a function, so that copies and snapshots of the module leave the graph out

    def forward(self, *inputs: Any) -> Any:
        return self._graph().run([*(getattr(self, name) for name in self._names), *inputs])

    def compiled(self, backend: Callable[..., Any], **keywords: Any) -> Callable[..., Any]:
        graph = self._graph()
        traced = torch.compile(self._take, backend=_Substituting(graph, backend), fullgraph=True, **keywords)

        def call(*inputs: Any) -> Any:
            with graph.state(), graph.recording_gradients(inputs):
                return traced(*inputs)

        return call

    def _take(self, *inputs: Any) -> Any:
        return _placeholder(*[getattr(self, name) for name in self._names], *inputs)


@torch.compiler.allow_in_graph
def _placeholder(*values: Any) -> torch.Tensor:
    """Stands for the captured nodes while Dynamo traces."""
    return torch.empty(0)


class _StoredGraph:
    """Holds a captured graph. Its methods take the module's weights followed by the module's inputs."""

    def __init__(self, stored: Json) -> None:
        self._stored, self._placeholders = stored, inputs_of(stored)
        roles = [node.get("role") for node in self._placeholders]
        self.weights = [position for position, role in enumerate(roles) if role in ("parameter", "buffer")]
        self.inputs = [position for position, role in enumerate(roles) if role == "input"]
        self._dimensions = {
            size: (position, getter, dimension)
            for key, getter in (("strides", torch.Tensor.stride), ("shape", torch.Tensor.size))
            for position in reversed(self.inputs)
            for dimension, size in enumerate(self._placeholders[position]["example"][key])
            if isinstance(size, str)
        }
        self.integers = [symbol for symbol in stored["symbols"] if symbol not in self._dimensions]
        self._runnable = runnable_graph(stored["nodes"])

    @contextmanager
    def state(self) -> Iterator[None]:
        """Sets the program's autocast, and afterwards undoes what the graph did to the gradient mode."""
        is_set_by_entry = self._stored["kind"] == "inductor"
        with (
            nullcontext() if is_set_by_entry else autocast_of(self._stored),
            torch.set_grad_enabled(torch.is_grad_enabled()),
        ):
            yield

    def recording_gradients(self, inputs: Sequence[Any]) -> AbstractContextManager[Any]:
        """Switches gradients on for a graph that was called with them on, and that switches them off itself.

        Its entry does not train, but Inductor's winners are found by the mode and by which inputs require gradients.
        """
        if self._stored["kind"] != "inductor" or self._stored["trains"] or not self._stored["gradients"]:
            return nullcontext()
        for position, tensor in zip(self.inputs, inputs, strict=False):
            tensor.requires_grad_(self._placeholders[position]["example"]["requires_grad"])
        return torch.enable_grad()

    def run(self, values: Sequence[Any]) -> Any:
        with self.state():
            return self._runnable(*self._arguments(*self._split(values)))

    def substitute(self, traced: GraphModule, examples: Sequence[Any]) -> list[int]:
        """Puts the captured nodes in the place of `_placeholder`. Returns the former position of each input."""
        former = traced.graph.find_nodes(op="placeholder")
        (call,) = traced.graph.find_nodes(op="call_function", target=_placeholder)
        tensors, symbols = self._split(_example(each) for each in call.args)
        for position, tensor in tensors.items():  # this tells the tracer which sizes are equal
            shape = [evaluate(size, symbols) for size in self._placeholders[position]["example"]["shape"]]
            if list(tensor.shape) != shape:
                raise ValueError(f"an input has the shape {list(tensor.shape)}, and the captured graph needs {shape}")
        nodes = dict(zip([*self.weights, *self.inputs], call.args, strict=False))
        held = {
            position: nodes.pop(position)
            for position in self.weights
            if self._placeholders[position]["op"] == "get_attr"
        }
        names = {position: _hold(traced, node, examples[former.index(node)]) for position, node in held.items()}
        sizes = [node for node in former if isinstance(_example(node), torch.SymInt)]
        graph = Graph()
        copies = {node: _copied(node, graph) for node in [*sizes, *(nodes[position] for position in sorted(nodes))]}
        by_size = {_example(node).node.expr: copies[node] for node in sizes}
        arguments = self._arguments({position: copies[node] for position, node in nodes.items()} | names, symbols)
        inputs = [_node_of(each, by_size, graph) if isinstance(each, torch.SymInt) else each for each in arguments]
        with call.meta["example_value"].fake_mode:
            GraphDecoder(symbols, folds=bool(symbols)).add(self._stored["nodes"], graph, traced, inputs)
        for node in [node for node, copy in copies.items() if symbols and not copy.users and node not in sizes]:
            graph.erase_node(copies.pop(node))
        traced.graph = graph
        return [former.index(node) for node in copies]

    def _split(self, values: Any) -> tuple[dict[int, Any], dict[str, Any]]:
        """Returns the tensors by their positions in the captured graph, and the values of the symbols."""
        remaining = iter(values)
        tensors = dict(zip([*self.weights, *self.inputs], remaining, strict=False))
        sizes = {symbol: getter(tensors[position], at) for symbol, (position, getter, at) in self._dimensions.items()}
        return tensors, sizes | dict(zip(self.integers, remaining, strict=True))

    def _arguments(self, tensors: dict[int, Any], symbols: dict[str, Any]) -> list[Any]:
        return [
            tensors[position] if position in tensors else evaluate(node["example"]["size"], symbols)
            for position, node in enumerate(self._placeholders)
        ]


@dataclass(frozen=True)
class _Substituting:
    """Acts as a backend that gives the captured graph to another. Equal ones share what Dynamo has compiled."""

    graph: _StoredGraph
    backend: Callable[..., Any]

    def __call__(self, traced: GraphModule, examples: Sequence[Any]) -> Callable[..., Any]:
        order = self.graph.substitute(traced, examples)
        compiled = self.backend(traced, [examples[position] for position in order])
        return lambda *arguments: (tuple(compiled(*[arguments[position] for position in order])),)


def _example(value: Any) -> Any:
    return value.meta["example_value"] if isinstance(value, Node) else value


def _hold(traced: GraphModule, placeholder: Node, tensor: torch.Tensor) -> str:
    """Makes an input an attribute of the graph, as Dynamo does with an optimizer's weights. Returns its name."""
    name = placeholder.name
    (traced.register_parameter if isinstance(tensor, torch.nn.Parameter) else traced.register_buffer)(name, tensor)
    traced._param_name_to_source[name] = placeholder._dynamo_source
    return name


def _copied(placeholder: Node, graph: Graph) -> Node:
    copy = graph.node_copy(placeholder)
    copy._dynamo_source = placeholder._dynamo_source
    return copy


def _node_of(size: torch.SymInt, by_size: dict[Any, Node], graph: Graph) -> Node | int:
    """Returns the input that has a size, or adds the nodes that compute it from the inputs."""

    def added(expression: Any) -> Any:
        if expression in by_size or expression.is_Integer:
            return by_size[expression] if expression in by_size else int(expression)
        operation = {"Add": operator.add, "Mul": operator.mul, "FloorDiv": operator.floordiv}[type(expression).__name__]
        result, *others = map(added, expression.args)
        for other in others:
            value = operation(_example(result), _example(other))
            result = graph.call_function(operation, (result, other))
            result.meta["example_value"] = value
        return result

    return added(size.node.expr)
