"""Works out how the shapes of a model's inputs follow from the arguments that have ranges."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import Any, NamedTuple

import sympy
import torch
from torch.utils import _pytree as pytree

from farm.errors import InputError
from farm.tuners.model.loading import tensor_leaves
from farm.tuners.ranges import Bounds, Sizes
from farm.tuners.user_model import UserModel


def symbol(name: str) -> sympy.Symbol:
    """Returns the symbol that stands for a ranged argument."""
    return sympy.Symbol(name, integer=True, nonnegative=True)


def at(expression: Any, sizes: Sizes) -> Any:
    """Puts these values in place of their arguments' symbols."""
    return expression.xreplace({symbol(name): sympy.Integer(size) for name, size in sizes.items()})


class Axis(NamedTuple):
    """Names one axis of one input tensor, with its extent as an expression in the ranged arguments."""

    input: int
    axis: int
    extent: sympy.Expr

    def __str__(self) -> str:
        return f"axis {self.axis} of input {self.input}"


@dataclass(frozen=True)
class InputShapes:
    """Holds the axes of the inputs that vary within a range."""

    bounds: Bounds
    axes: list[Axis]

    @staticmethod
    def fitted(bounds: Bounds, examples: Sequence[tuple[Sizes, UserModel]]) -> "InputShapes":
        """Finds the extents from examples. Raises InputError unless the shapes alone tell each argument's value."""
        for sizes, model in examples[1:]:
            if _other_leaves(model) != _other_leaves(examples[0][1]):
                raise InputError(
                    f"an input that is no tensor changes between {examples[0][0]} and {sizes}, "
                    "but an executable takes tensors only"
                )
        points, axes = [sizes for sizes, _ in examples], []
        for number, tensors in enumerate(zip(*(tensor_leaves(model.inputs) for _, model in examples), strict=True)):
            for axis, extents in enumerate(zip(*(tensor.shape for tensor in tensors), strict=True)):
                if len(set(extents)) == 1:
                    continue
                if (extent := next(_fits(points, extents), None)) is None:
                    raise InputError(
                        f"axis {axis} of input {number} should be a ranged argument or a product of some, "
                        "perhaps times a constant and plus another"
                    )
                axes.append(Axis(number, axis, extent))
        shapes = InputShapes(bounds, axes)
        for name in bounds:
            shapes.source(name)
        return shapes

    def source(self, name: str) -> Axis:
        """Returns the first axis that depends on this argument alone, from which `main` finds its value."""
        for axis in self.axes:
            if axis.extent.free_symbols == {symbol(name)}:
                return axis
        raise InputError(f"--range {name}: no axis of an input depends on {name} alone, so no shape tells its value")

    def require_fit(self, sizes: Sizes, model: UserModel) -> None:
        """Raises InputError unless the example for these sizes has the extents that were fitted to the others."""
        tensors = tensor_leaves(model.inputs)
        for axis in self.axes:
            if (extent := tensors[axis.input].shape[axis.axis]) != at(axis.extent, sizes):
                raise InputError(f"at {sizes}, {axis} is {extent}, but at other sizes it is {axis.extent}")


def _fits(points: Sequence[Sizes], extents: Sequence[int]) -> Iterator[sympy.Expr]:
    """Yields each expression of the form `factor * product of arguments + constant` that gives all the extents."""
    for count in range(1, len(points[0]) + 1):
        for names in combinations(points[0], count):
            pairs = sorted(zip((math.prod(x[name] for name in names) for x in points), extents, strict=True))
            (low, first), (high, last) = pairs[0], pairs[-1]
            factor = (last - first) // max(high - low, 1)
            if all(extent == first + factor * (product - low) for product, extent in pairs):
                yield factor * math.prod(map(symbol, names)) + first - factor * low


def _other_leaves(model: UserModel) -> list[Any]:
    """Returns the inputs that are plain values, which tracing makes constants of."""
    leaves = pytree.tree_leaves(model.inputs)
    return [x for x in leaves if isinstance(x, int | float | str | torch.dtype | None)]
