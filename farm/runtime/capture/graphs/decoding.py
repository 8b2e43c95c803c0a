"""Rebuilds a graph from the JSON that encoding.py wrote: to run it, or to give it to a backend as Dynamo would."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg

from farm.canonical import Json
from farm.runtime.capture.graphs.constants import decode_constant
from farm.runtime.capture.graphs.sizes import evaluate
from farm.runtime.inductor.outlines import is_assertion


def inputs_of(stored: Json) -> list[Json]:
    """Returns the nodes of a stored graph's inputs, and then those of the tensors that it holds."""
    return list(filter(_is_input, stored["nodes"]))


def _is_input(node: Json) -> bool:
    return node["op"] == "placeholder" or "role" in node


def empty_tensor(example: Json, symbols: Mapping[str, Any], device: str | None = None) -> torch.Tensor:
    """Returns an unfilled tensor with an example's layout at these sizes, on its own device unless one is given."""
    shape, strides = ([evaluate(each, symbols) for each in example[key]] for key in ("shape", "strides"))
    dtype = getattr(torch, example["dtype"])
    return torch.empty_strided(shape, strides, dtype=dtype, device=device or example["device"])


def autocast_of(stored: Json) -> torch.autocast:
    """Returns the autocast within which the program called a graph."""
    dtype = getattr(torch, stored["autocast"].removeprefix("torch.")) if stored["autocast"] else None
    return torch.autocast(stored["device"], dtype, enabled=dtype is not None)


def runnable_graph(nodes: Sequence[Json]) -> GraphModule:
    """Returns the graph as a function of all its `inputs_of`, among which its symbols are integers."""
    return GraphDecoder().module(nodes)


class GraphDecoder:
    """Adds stored nodes to a graph. Given the values of the `symbols`, it also gives nodes their example values.

    Those are made in the fake mode that is in force. With `folds`, a size that is the same in every call becomes a
    constant and has no node, as in a graph that Dynamo traces with that size fixed.
    """

    def __init__(self, symbols: Mapping[str, Any] | None = None, folds: bool = False) -> None:
        self._symbols, self._folds = symbols, folds

    def module(self, nodes: Sequence[Json]) -> GraphModule:
        root, graph = torch.nn.Module(), Graph()
        self.add(nodes, graph, root)
        return GraphModule(root, graph)

    def add(self, nodes: Sequence[Json], graph: Graph, root: torch.nn.Module, inputs: Sequence[Any] = ()) -> None:
        """Adds the nodes to `graph`, and their subgraphs to `root`.

        Any `inputs` stand for `inputs_of`. They are nodes, constants, or the names of attributes of `root`.
        """
        values: list[Any] = []
        given = iter(inputs)
        for index, stored in enumerate(nodes):
            if _is_input(stored) and inputs:
                value = next(given)
                values.append(graph.create_node("get_attr", value) if isinstance(value, str) else value)
                if isinstance(value, str):
                    values[-1].meta["example_value"] = empty_tensor(stored["example"], {})
            elif _is_input(stored):
                values.append(self._node(stored | {"op": "placeholder"}, f"node_{index}", graph, values))
            elif stored["op"] == "get_attr":
                value = self.module(stored["nodes"]) if "nodes" in stored else decode_constant(stored["target"])
                setattr(root, f"attribute_{index}", value)
                values.append(graph.create_node("get_attr", f"attribute_{index}"))
            else:
                values.append(self._node(stored, f"node_{index}", graph, values))

    def _node(self, stored: Json, name: str, graph: Graph, values: list[Any]) -> Any:
        """Adds one node and returns it, or returns the constant that takes its place."""
        op, target = stored["op"], decode_constant(stored.get("target", name))
        args = tuple(_argument(stored.get("args", []), values))
        kwargs = {key: _argument(each, values) for key, each in stored.get("kwargs", [])}
        if not all(each.isidentifier() for each in (*kwargs, target) if isinstance(each, str)):
            raise ValueError(f"{name} has a method or a keyword that is no name")
        node = graph.create_node(op, "output" if op == "output" else target, args, kwargs, name)
        if self._symbols is not None and "example" in stored:
            node.meta["example_value"] = self._example(stored["example"], node, self._symbols)
        if self._folds and op.startswith("call"):
            value = node.meta.get("example_value")
            if _is_constant(value) or (is_assertion(node) and not node.all_input_nodes):
                graph.erase_node(node)
                return tuple(value) if isinstance(value, tuple) else value
        return node

    def _example(self, example: Json, node: Node, symbols: Mapping[str, Any]) -> Any:
        if "computed" in example:
            args, kwargs = map_arg((node.args, node.kwargs), lambda each: each.meta["example_value"])
            if isinstance(node.target, str):
                owner = torch.Size(args[0]) if isinstance(args[0], tuple) else args[0]
                return getattr(owner, node.target)(*args[1:], **kwargs)
            return node.target(*args, **kwargs)
        if "number" in example:
            return decode_constant(example["number"])
        if "sizes" in example:
            return torch.Size(evaluate(each, symbols) for each in example["sizes"])
        if "size" in example:
            return evaluate(example["size"], symbols)
        return empty_tensor(example, symbols).requires_grad_(example["requires_grad"])


def _is_constant(value: Any) -> bool:
    return all(isinstance(each, int | float) for each in (value if isinstance(value, tuple) else [value]))


def _argument(value: Any, values: list[Any]) -> Any:
    match value:
        case list():
            return [_argument(each, values) for each in value]
        case {"node": index}:
            return values[index]
        case {"tuple": items}:
            return tuple(_argument(items, values))
        case {"size": items}:
            return torch.Size(_argument(items, values))
        case {"dict": pairs}:
            return dict(_argument(pairs, values))
        case {"slice": parts}:
            return slice(*_argument(parts, values))
        case {"range": parts}:
            return range(*_argument(parts, values))
    return decode_constant(value)
