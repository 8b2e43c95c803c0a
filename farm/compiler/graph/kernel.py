"""Defines the fused kernel, and the JSON that it is keyed and stored by."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

from farm.canonical import Json, digest
from farm.compiler.graph.eager import eager_function
from farm.compiler.graph.nodes import Evaluator, Node, Shape, ValueOf, View
from farm.compiler.graph.quantised_weights import Dequantization
from farm.compiler.graph.scalars import dtype_name
from farm.compiler.graph.sizes import Monomial, Size, Symbol, SymbolValues, polynomial, sizes_in, typical

# `winograd.py` writes the loops of these nodes itself, so their kernels take no schedule.
HAND_SCHEDULED = ("winograd_input", "winograd_output")


@dataclass(frozen=True, eq=False)
class FusedKernel:
    """Holds the nodes that compile to one TVM function, in order. The last one is its `output`."""

    nodes: tuple[Node, ...]
    is_generic: bool = False  # whether its symbols are its variables, which are named by their positions
    splits_float32: bool = False  # whether its product may multiply float32 numbers as pairs of bfloat16
    also_stored: tuple[Node, ...] = ()  # further results, which only the templates for streaming and rows can write

    @property
    def output(self) -> Node:
        return self.nodes[-1]

    @property
    def outputs(self) -> tuple[Node, ...]:
        return *self.also_stored, self.output

    @cached_property
    def inputs(self) -> list[View]:
        """Returns the distinct views that it reads from outside, one for each parameter. The outputs follow them."""
        outer = (view for node in self.nodes for view in node.operands() if view.node not in self.nodes)
        return list(dict.fromkeys(outer))

    @property
    def weights(self) -> list[int]:
        """Returns the positions of the parameters that a schedule may repack: the static right operands of products.

        Those of a quantised weight include its scales, zeros and offsets.
        """
        second = [node.args[1] for node in self.nodes if node.name in ("matmul", "conv")]
        second += [x for form in filter(None, map(Dequantization.of, self.nodes)) for x in form if isinstance(x, View)]
        return [self.inputs.index(view) for view in second if view.is_static]

    @cached_property
    def variables(self) -> list[Size]:
        """Returns the run-time sizes that it takes as arguments, before its inputs. A kernel of fixed shapes has none.

        Symbols that only occur as one product, such as a batch and a length that make the rows, are one variable. So
        the kernels for one sequence and for a batch of them are the same.
        """
        sizes = sizes_in([[node.sizes for node in self.nodes], [parameter_shape(view) for view in self.inputs]])
        monomials = [monomial for size in sizes for monomial, _ in size.terms]
        products: dict[tuple[int, ...], list[Symbol]] = {}
        for symbol in dict.fromkeys(symbol for monomial in monomials for symbol in monomial):
            products.setdefault(tuple(monomial.count(symbol) for monomial in monomials), []).append(symbol)
        if self.is_generic:  # the terms of a size are sorted by name, so the symbols may occur in another order now
            return [Size.of(Symbol(f"n{n}")) for n in range(len(products))]
        return [Size([(tuple(sorted(symbols)), 1)]) for symbols in products.values()]

    @cached_property
    def generic(self) -> "FusedKernel":
        """Returns the same kernel outside its graph. Its symbols are its variables, named n0, n1 and so on."""
        return FusedKernel.from_description(self.describe())

    @property
    def name(self) -> str:
        """Returns a name for people, such as "conv_mul_add_relu", from its first five distinct operators."""
        names = [node.name.strip("_") for node in self.nodes if node.name != "cast"] or ["cast"]
        return "_".join(list(dict.fromkeys(names))[:5])

    @property
    def dimensions(self) -> Json:
        """Returns the shapes of its first input and its output, as text that helps people to tell kernels apart."""
        sizes = {"in": parameter_shape(self.inputs[0]), "out": self.output.shape}
        return {name: "x".join(str(extent) for extent in shape if extent != 1) or "1" for name, shape in sizes.items()}

    @property
    def is_lookup(self) -> bool:
        return self.output.kind == "lookup"

    @property
    def is_hand_scheduled(self) -> bool:
        return any(node.name in HAND_SCHEDULED for node in self.nodes)

    @property
    def is_tunable(self) -> bool:
        """Says whether tuning could pay. Copies, masks, lookups and loops without options leave nothing to tune."""
        copies = all(node.name in ("copy", "cast") for node in self.nodes)
        reads_floats = any(view.dtype.is_floating_point and typical(view.node.size) > 1 for view in self.inputs)
        has_no_options = self.is_hand_scheduled or self.output.kind == "attention" or self.also_stored
        return reads_floats and not (copies or self.is_lookup or has_no_options)

    @property
    def is_product(self) -> bool:
        return any(node.name in ("matmul", "conv") for node in self.nodes)

    @cached_property
    def key(self) -> str:
        """Returns a digest that is equal for equal kernels, and far quicker to get than their PrimFunc's key."""
        return digest(self.describe())

    def evaluate(self, value_of: ValueOf, symbols: SymbolValues | None = None) -> torch.Tensor:
        """Computes the result in PyTorch, node by node."""
        return self.evaluator()(value_of, symbols)

    def evaluator(self) -> Evaluator:
        """Returns the function that does `evaluate`, as `Node.evaluator` does."""
        evaluators = {node: node.evaluator() for node in self.nodes}

        def evaluate(value_of: ValueOf, symbols: SymbolValues | None) -> torch.Tensor:
            inner: dict[Node, torch.Tensor] = {}
            for node, evaluator in evaluators.items():
                inner[node] = evaluator(lambda x: inner[x] if x in inner else value_of(x), symbols)
            return inner[self.output]

        return evaluate if len(evaluators) > 1 else evaluators[self.output]

    def describe(self) -> Json:
        """Returns the kernel as JSON, in which buffers are numbered: first the parameters, and then the nodes.

        This JSON is stored, and hashed into kernel and model keys, so its form must not change.
        """

        def powers(monomial: Monomial) -> list[int]:
            return [monomial.count(variable.terms[0][0][0]) for variable in self.variables]

        def to_json(value: Any) -> Any:
            if isinstance(value, Size):
                return {"size": sorted([powers(monomial), coefficient] for monomial, coefficient in value.terms)}
            if isinstance(value, View):
                inner = value.node in self.nodes
                number = len(self.inputs) + self.nodes.index(value.node) if inner else self.inputs.index(value)
                return {"buffer": number, "view": to_json([value.shape, value.strides, value.offset])}
            if isinstance(value, list | tuple):
                return [to_json(item) for item in value]
            return {"float": str(value)} if isinstance(value, float) and not math.isfinite(value) else value

        options = {"splits_float32": self.splits_float32, "also_stored": list(map(self.nodes.index, self.also_stored))}
        return {
            "inputs": [[to_json(parameter_shape(view)), dtype_name(view.dtype)] for view in self.inputs],
            "weights": self.weights,
            "nodes": [[x.kind, x.name, to_json(x.args), to_json(x.shape), dtype_name(x.dtype)] for x in self.nodes],
        } | {name: value for name, value in options.items() if value}

    @staticmethod
    def from_description(description: Json) -> "FusedKernel":
        """Rebuilds a kernel from what `describe` returned."""
        buffers: list[Node] = []

        def monomial(powers: list[int]) -> Monomial:
            return tuple(sorted(Symbol(f"n{n}") for n, power in enumerate(powers) for _ in range(power)))

        def from_json(value: Any) -> Any:
            match value:
                case {"float": text}:
                    return float(text)
                case {"size": terms}:
                    return polynomial((monomial(powers), coefficient) for powers, coefficient in terms)
                case {"buffer": number, "view": place}:
                    return View.of(buffers[number], *from_json(place))
            return [from_json(item) for item in value] if isinstance(value, list) else value

        for n, (shape, x) in enumerate(description["inputs"]):
            static = n in description["weights"]
            buffers.append(Node("input", "input", (), tuple(from_json(shape)), getattr(torch, x), static=static))
        for kind, name, args, shape, x in description["nodes"]:
            args, shape = tuple(from_json(args)), tuple(from_json(shape))
            buffers.append(Node(kind, name, args, shape, getattr(torch, x), eager_function(name)))
        nodes = tuple(buffers[len(description["inputs"]) :])
        also_stored = tuple(nodes[n] for n in description.get("also_stored", ()))
        return FusedKernel(nodes, True, description.get("splits_float32", False), also_stored)


Step = FusedKernel | Node  # of a program. A bare node runs in PyTorch.


def nodes_of(step: Step) -> Sequence[Node]:
    return step.nodes if isinstance(step, FusedKernel) else [step]


def operands_of(step: Step) -> list[View]:
    return step.inputs if isinstance(step, FusedKernel) else step.operands()


def parameter_shape(view: View) -> Shape:
    """Returns the shape in which a kernel takes the view's buffer.

    That is the view's axes in memory order, without broadcast and unit axes. A slice's buffer is taken flat.
    """
    return tuple(view.shape[axis] for axis in view.axes) if view.axes else (view.node.size,)
