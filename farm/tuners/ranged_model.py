"""Loads a user's model at several sizes of a range, and compiles it with the dimensions that vary marked dynamic."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import combinations
from typing import Any, Generic, TypeVar

import torch

from farm.canonical import Json
from farm.errors import InputError
from farm.tuners.inductor.tensors import tensors_in
from farm.tuners.ranges import RangedShape, Sizes, sizes_to_check
from farm.tuners.user_model import UserModel, compile_module

ModelT = TypeVar("ModelT", bound=UserModel)
Dimensions = list[dict[int, set[str]]]  # for each input tensor, the dimensions that vary, and with which arguments


@dataclass(frozen=True)
class RangedModel(Generic[ModelT]):
    """Holds one module, with example inputs for each of the sizes that a range is checked at.

    Dynamo gives a dimension of 0 or 1 a graph of its own. For one graph, load each of `ranges.regions` by itself.
    """

    examples: list[tuple[Sizes, ModelT]]  # the typical sizes come first
    dimensions: Dimensions  # in the order of `tensors_in`

    @staticmethod
    def load(load: Callable[[Json], ModelT], ranged: RangedShape) -> "RangedModel[ModelT]":
        """Calls `load` with each shape to check. Raises InputError unless only the inputs change between them."""
        examples: list[tuple[Sizes, ModelT]] = []
        for sizes in sizes_to_check(ranged.bounds, ranged.listed):
            try:
                model = load(ranged.fixed | sizes)
            except InputError as error:
                raise InputError(f"at {sizes}: {error}") from error
            if examples:
                _require_alike(examples[0], (sizes, model))
                model = replace(model, module=examples[0][1].module)
            examples.append((sizes, model))
        return RangedModel(examples, _varying_dimensions(examples))

    @property
    def typical(self) -> ModelT:
        return self.examples[0][1]

    def compiled(self, backend: Callable[..., Any]) -> Callable[..., Any]:
        """Returns the compiled module, which marks the varying dimensions of whatever inputs it is called with.

        Dynamo's automatic dynamic shapes see to inputs that are Python integers, and to graphs after a break.
        """
        compiled = compile_module(self.typical.module, backend)

        def call(*inputs: Any) -> Any:
            self.mark(inputs)
            return compiled(*inputs)

        return call

    def mark(self, inputs: Sequence[Any]) -> None:
        """Marks the dimensions that vary as dynamic. Unlike `mark_dynamic`, this lets the model fix one after all."""
        for tensor, dimensions in zip(tensors_in(inputs), self.dimensions, strict=True):
            for dimension in dimensions:
                torch._dynamo.maybe_mark_dynamic(tensor, dimension)


def _require_alike(first: tuple[Sizes, UserModel], other: tuple[Sizes, UserModel]) -> None:
    where = f"between {first[0]} and {other[0]}"
    ours, theirs = (_weight_shapes(model.module) for _, model in (first, other))
    if changed := sorted(name for name in ours.keys() | theirs.keys() if ours.get(name) != theirs.get(name)):
        raise InputError(f"the model's {changed[0]} changes its shape {where}; a range may change the inputs only")
    kinds = [[(each.dtype, each.ndim) for each in tensors_in(model.inputs)] for _, model in (first, other)]
    if kinds[0] != kinds[1]:
        raise InputError(f"the inputs change in number, rank or dtype {where}; a range may change their sizes only")


def _weight_shapes(module: torch.nn.Module) -> dict[str, torch.Size]:
    named = [*module.named_parameters(), *module.named_buffers()]
    return {name: tensor.shape for name, tensor in named if not torch.nn.parameter.is_lazy(tensor)}


def _varying_dimensions(examples: Sequence[tuple[Sizes, UserModel]]) -> Dimensions:
    """Compares the examples in pairs. Where two differ in one argument alone, that one explains their difference."""
    shapes = [(sizes, [tensor.shape for tensor in tensors_in(model.inputs)]) for sizes, model in examples]
    found: Dimensions = [{} for _ in shapes[0][1]]
    for (sizes, ours), (other_sizes, theirs) in combinations(shapes, 2):
        names = {name for name in sizes if sizes[name] != other_sizes[name]}
        for dimensions, one, other in zip(found, ours, theirs, strict=True):
            for dimension in (index for index, size in enumerate(one) if size != other[index]):
                dimensions.setdefault(dimension, set()).update(names if len(names) == 1 else ())
    return found
