"""Defines the features of a shape that a decision tree can split on.

A feature is stored as a list: a name from `FUNCTIONS`, then that function's arguments, as in `["ratio", "M", "N"]`.
Stored models hold these names, so they must not change. The arithmetic works on numbers and on numpy arrays alike, so
training and serving share it.
"""

from collections.abc import Callable, Mapping, Sequence
from math import prod
from typing import Any

# A shape as a model sees it. Each value is a number, or a category: a string, a boolean or None.
Context = Mapping[str, Any]
Feature = Sequence[Any]


def evaluate(feature: Feature, context: Context) -> Any:
    return FUNCTIONS[feature[0]](context, *feature[1:])


def is_number(value: Any) -> bool:
    """Tells numbers from categories. A boolean is a category."""
    return type(value) in (int, float)


def cdiv(size: Any, tile: Any) -> Any:
    return -(-size // tile)


def _intensity(context: Context, *sizes: str) -> Any:
    """Returns the arithmetic intensity, in operations per element moved.

    It assumes a contraction such as a matrix product, in which each operand lacks one of the sizes.
    """
    return 1 / sum(1 / context[size] for size in sizes)


def _waves(context: Context, tiles: Mapping[str, Any], units: int) -> Any:
    """Returns the number of tiles per multiprocessor, of which there are `units`. `tiles` maps sizes to tile sizes."""
    return prod(cdiv(context[size], tile) for size, tile in tiles.items()) / units


def _fill(context: Context, tiles: Mapping[str, Any], units: int) -> Any:
    """Returns the share of the multiprocessors that are busy, on average over the full waves and the last one."""
    waves = _waves(context, tiles, units)
    return waves / cdiv(waves, 1)


FUNCTIONS: dict[str, Callable[..., Any]] = {
    "value": lambda context, name: context[name],
    "is": lambda context, name, value: context.get(name) == value,
    "product": lambda context, *sizes: prod(context[size] for size in sizes),
    "ratio": lambda context, first, second: context[first] / context[second],
    "divisible": lambda context, size, divisor: context[size] % divisor == 0,
    "intensity": _intensity,
    "waves": _waves,
    "fill": _fill,
}
