"""Describes a graph so that it reads the same whether Dynamo traced it with fixed sizes or with dynamic ones.

A dynamic graph has further inputs, and nodes that compute sizes. Those are replaced by their values in the call that
was traced. All numbers are then taken out of the description, so that a range can say which of them may vary.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule, Node

from farm.canonical import digest
from farm.runtime.inductor.graphs import described, graph_state, needs_gradients

_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_NUMBERS = (int, float, *_SYMBOLIC)
_ASSERTIONS = ("_check", "_assert_scalar", "sym_constrain_range")  # how their functions' names start


class InputSize(NamedTuple):
    """Names a dimension of one of a graph's inputs or, with no `dimension`, an input that is an integer."""

    position: int
    dimension: int | None

    def of(self, inputs: Sequence[Any]) -> int:
        return inputs[self.position] if self.dimension is None else inputs[self.position].shape[self.dimension]


@dataclass
class Outline:
    """Holds a graph's numbers, and a key of all the rest. The other fields refer to numbers by their indices."""

    key: str = ""
    numbers: list[Any] = field(default_factory=list)
    symbolic: set[int] = field(default_factory=set)
    inputs: dict[int, InputSize] = field(default_factory=dict)

    @staticmethod
    def of(graph: GraphModule, inputs: Sequence[Any]) -> "Outline":
        outline = Outline()
        outline.key = digest([_Describer(outline, graph, is_outermost=True).lines(), graph_state(graph, inputs)])
        return outline

    def digest_without(self, varying: Sequence[int]) -> str:
        """Hashes the numbers whose indices are not in `varying`."""
        left_out = set(varying)
        return digest([f"{number:.12g}" for index, number in enumerate(self.numbers) if index not in left_out])


class _Describer:
    """Describes the tensor operations of one graph or subgraph, and adds their numbers to an outline."""

    def __init__(self, outline: Outline, graph: GraphModule, is_outermost: bool = False) -> None:
        self._outline, self._graph = outline, graph
        placeholders = graph.graph.find_nodes(op="placeholder") if is_outermost else []
        self._positions = {node: position for position, node in enumerate(placeholders)}
        self._names: dict[Node, int] = {}
        self._lines: list[Any] = []

    def lines(self) -> list[Any]:
        for node in self._graph.graph.nodes:
            if node.op == "output":
                self._lines.append(sorted(self._name(each) for each in node.all_input_nodes if not is_size(each)))
            elif node.op != "placeholder" and not is_size(node) and not is_assertion(node):
                self._add(node, self._operation(node))
        return self._lines

    def _add(self, node: Node, line: Any) -> None:
        self._names[node] = len(self._lines)
        self._lines.append(line)

    def _name(self, node: Node) -> int:
        """Numbers an input at its first use, since one that is asked for its size comes earlier in a dynamic graph."""
        if node not in self._names:
            self._add(node, self._input(node))
        return self._names[node]

    def _input(self, node: Node) -> Any:
        value = node.meta.get("example_value")
        if not isinstance(value, torch.Tensor):
            return type(value).__name__
        sizes = [self._number(size, node, dimension) for dimension, size in enumerate(value.shape)]
        if value.layout == torch.strided:
            for size, stride in zip(value.shape, value.stride(), strict=True):
                self._number(0 if isinstance(size, int) and size == 1 else stride)  # that of one element means nothing
        return [str(value.dtype), str(value.layout), sizes] + ["gradient"] * needs_gradients([value])

    def _operation(self, node: Node) -> Any:
        if node.op in ("get_attr", "call_module"):
            target = attrgetter(node.target)(self._graph)
            name = _Describer(self._outline, target).lines() if isinstance(target, GraphModule) else described(target)
        else:
            name = described(node.target)
        if isinstance(node.target, torch._ops.HigherOrderOperator):  # a dynamic subgraph takes its sizes as operands
            return [name, sorted(self._name(each) for each in node.all_input_nodes if not is_size(each))]
        return [node.op, name, self._argument(node.args), self._argument(node.kwargs)]

    def _argument(self, value: Any) -> Any:
        if isinstance(value, Node):
            if not is_size(value):
                return f"%{self._name(value)}"
            example = value.meta["example_value"]
            return self._number(example, value) if isinstance(example, _NUMBERS) else self._argument(example)
        if isinstance(value, _NUMBERS):
            return self._number(value)
        if isinstance(value, tuple | list):
            return [self._argument(each) for each in value]
        if isinstance(value, dict):
            return {str(name): self._argument(each) for name, each in value.items()}
        if isinstance(value, slice):
            return {"slice": self._argument((value.start, value.stop, value.step))}
        return described(value)

    def _number(self, value: Any, node: Node | None = None, dimension: int | None = None) -> str:
        """Adds a number, which may be the value of `node` or one of its dimensions, and returns what stands for it."""
        outline, index = self._outline, len(self._outline.numbers)
        if isinstance(value, _SYMBOLIC):
            if value.node.hint is None:
                return "?"  # it depends on the data
            if value.node.expr.free_symbols:
                outline.symbolic.add(index)
            value = value.node.hint
        if node in self._positions:
            outline.inputs[index] = InputSize(self._positions[node], dimension)
        outline.numbers.append(value if isinstance(value, int) else float(value))
        return "#"


def is_size(node: Node) -> bool:
    """Says whether a node gives a number or a shape that is known without looking at any tensor's data."""
    value = node.meta.get("example_value")
    parts = value if isinstance(value, tuple | list) and value else [value]
    return all(
        each.node.hint is not None if isinstance(each, _SYMBOLIC) else isinstance(each, _NUMBERS) for each in parts
    )


def is_assertion(node: Node) -> bool:
    return not node.users and getattr(node.target, "__name__", "").startswith(_ASSERTIONS)
