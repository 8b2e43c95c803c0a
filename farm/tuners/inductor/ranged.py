"""Tunes a model for a part of its ranges: loads it at each size to check, and finds the graphs that serve them all."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import permutations
from typing import Any

import torch

from farm.canonical import Json, canonical
from farm.errors import InputError
from farm.runtime.inductor.adapter.compiling import unlimited_recompiles
from farm.runtime.inductor.graphs import inputs_key
from farm.runtime.inductor.outlines import InputSize, Outline
from farm.tuners.inductor.model import InductorModel
from farm.tuners.inductor.tensors import map_tensors
from farm.tuners.protocol import Site
from farm.tuners.ranged_model import RangedModel
from farm.tuners.ranges import LISTED_WEIGHT, RangedShape, Sizes, typical_sizes

Examples = list[tuple[Sizes, InductorModel]]

_SIZES_OF_A_FIXED_DIMENSION = 3  # if Dynamo fixes a dimension at so many sizes, it will at every other one too


def load_examples(site: Site, spec: Json, ranged: RangedShape) -> Examples:
    """Returns the model on the device at each size to check, the typical one first. They share one module."""
    model = RangedModel.load(partial(InductorModel.load, site.root, spec["inductor"], mode=spec), ranged)
    dynamic = [sorted(dimensions) for dimensions in model.dimensions]
    return [(sizes, replace(each, dynamic=dynamic).to(site.hardware.device)) for sizes, each in model.examples]


def timing_weight(ranged: RangedShape, sizes: Sizes) -> int:
    """Returns the weight of some sizes in a range's time. It is timed at its middle, its ends and its listed sizes."""
    ends = [{name: each[end] for name, each in ranged.bounds.items()} for end in (0, 1)]
    return LISTED_WEIGHT if sizes in ranged.listed else int(sizes in (typical_sizes(ranged.bounds), *ends))


def ranged_graphs(examples: Examples, ranged: RangedShape) -> list[Json]:
    """Runs every example through Dynamo, and describes the graphs as `runtime.inductor.ranges` reads them.

    Raises InputError if the model fails at some size, or needs a graph for each.
    """
    for sizes, model in examples:
        try:
            model.require_working()
        except InputError as error:
            raise InputError(f"at {sizes}: {error}") from error
    dynamic = _Survey(examples, ranged)
    dynamic.require_dynamic()
    graphs = dynamic.described()
    # A program's first call is traced with fixed sizes, and Dynamo may then break the graph at other places.
    fixed = [(sizes, replace(x, inputs=map_tensors(_unmarked, x.inputs), dynamic=None)) for sizes, x in examples]
    if not {each["outline"] for each in _Survey(fixed[:1], ranged).described()} <= {each["outline"] for each in graphs}:
        survey = _Survey(fixed, ranged)
        survey.generalise()
        graphs += survey.described()
    distinct: dict[str | bytes, Json] = {}
    for graph in graphs:
        distinct.setdefault(canonical(graph | {"listed": {}}), graph)["listed"] |= graph["listed"]
    return list(distinct.values())


def _unmarked(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().requires_grad_(tensor.requires_grad)


@dataclass
class _Graph:
    """Holds a graph's outline, the names of the sizes of its inputs, and their values in the listed examples."""

    outline: Outline
    names: dict[int, tuple[str, int | None]]  # by index in the outline
    listed: dict[str, dict[int, int]] = field(default_factory=dict)


class _Survey:
    """Runs examples with itself as torch.compile's backend, and records their graphs and the sizes of the inputs.

    Sizes are recorded by name and not by graph, since a model that branches on a size has several graphs for a range.
    """

    def __init__(self, examples: Examples, ranged: RangedShape) -> None:
        self._examples = len(examples)
        self._graphs: list[_Graph] = []
        self._seen: dict[tuple[str, int | None], set[tuple[int, int]]] = defaultdict(set)  # of (example, size)
        torch.compiler.reset()
        for number, (sizes, model) in enumerate(examples):
            self._example, self._is_listed = number, sizes in ranged.listed
            with unlimited_recompiles():
                model.run(model.compiled(self.__call__))
        torch.compiler.reset()

    def __call__(self, module: Any, inputs: Sequence[Any]) -> Callable[..., Any]:
        from farm.runtime.inductor.adapter.guards import input_names

        outline, names = Outline.of(module, inputs), input_names(module)
        firsts: dict[InputSize, int] = {size: index for index, size in reversed(outline.inputs.items())}
        graph = _Graph(outline, {at: (name, x.dimension) for x, at in firsts.items() if (name := names[x.position])})
        self._graphs.append(graph)

        def run(*arguments: Any) -> Any:
            sizes = {index: outline.inputs[index].of(arguments) for index in sorted(graph.names)}
            sizes = {index: size for index, size in sizes.items() if type(size) is int}
            for index, size in sizes.items():
                self._seen[graph.names[index]].add((self._example, size))
            if self._is_listed:
                graph.listed[inputs_key(arguments)] = sizes
            return module(*arguments)

        return run

    def require_dynamic(self) -> None:
        dynamic = {name for graph in self._graphs for at, name in graph.names.items() if at in graph.outline.symbolic}
        for name, seen in self._seen.items():
            if name not in dynamic and len({size for _, size in seen if size > 1}) >= _SIZES_OF_A_FIXED_DIMENSION:
                raise InputError(
                    f"torch.compile makes a graph for each size of dimension {name[1]} of {name[0].partition(' ')[2]}, "
                    "as it does for a Python loop over it; list the sizes in `shapes`, with no range"
                )

    def generalise(self) -> None:
        """Takes the numbers in which graphs with one outline differ as varying, for graphs with fixed sizes."""
        for one, other in permutations((graph.outline for graph in self._graphs), 2):
            if one.key == other.key:
                one.symbolic.update(at for at, number in enumerate(one.numbers) if number != other.numbers[at])

    def described(self) -> list[Json]:
        return [self._described(graph) for graph in self._graphs]

    def _described(self, graph: _Graph) -> Json:
        """Describes a graph. An input that only some examples reach gets no limits: the model's branch sets those."""
        outline, varying, limits = graph.outline, sorted(graph.outline.symbolic), []
        for index in (index for index in varying if index in graph.names):
            seen = self._seen[graph.names[index]]
            if len({example for example, _ in seen}) == self._examples:
                limits.append([index, min(size for _, size in seen), max(size for _, size in seen)])
        listed = {key: [[at, sizes[at]] for at in varying if at in sizes] for key, sizes in graph.listed.items()}
        fixed = outline.digest_without(varying)
        return {"outline": outline.key, "varying": varying, "fixed": fixed, "limits": limits, "listed": listed}
