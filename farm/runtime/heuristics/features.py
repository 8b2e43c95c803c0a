"""What a tree may ask about a shape. A feature is data: the name of a function here, then its arguments.

The arithmetic works on numbers and on numpy arrays alike, so training and serving share it.
"""

from collections.abc import Callable, Mapping, Sequence
from math import prod
from typing import Any

Context = Mapping[str, Any]  # a shape: numbers, and strings, booleans or None for what has no order
Feature = Sequence[Any]


def evaluate(feature: Feature, context: Context) -> Any:
    return FUNCTIONS[feature[0]](context, *feature[1:])


def is_number(value: Any) -> bool:
    return type(value) in (int, float)


def cdiv(size: Any, tile: Any) -> Any:
    return -(-size // tile)


def _intensity(context: Context, *sizes: str) -> Any:
    """Operations per element moved, where each operand lacks one of the sizes, as in a contraction."""
    return 1 / sum(1 / context[size] for size in sizes)


def _waves(context: Context, tiles: Mapping[str, Any], units: int) -> Any:
    return prod(cdiv(context[size], tile) for size, tile in tiles.items()) / units


def _fill(context: Context, tiles: Mapping[str, Any], units: int) -> Any:
    """The share of the device that is busy, over whole waves."""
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
