"""Draws an entry's shapes from ranges. A larger count keeps the shapes of a smaller one."""

import math
import random
from collections.abc import Iterator
from itertools import count, islice
from typing import Any

from farm.canonical import Json, canonical
from farm.errors import InputError
from farm.tuners.entry import Range, Sample
from farm.tuners.space import Constraint

_DRAWS_PER_SHAPE = 200


def draw_shapes(sample: Sample) -> list[Json]:
    """Returns `sample.count` distinct shapes that meet the constraints, or fewer if the draws find no more."""
    names = sorted(sample.ranges)
    shapes: dict[str, Json] = {}
    try:
        constraints = [Constraint(text) for text in sample.constraints or ()]
        for constraint in constraints:
            constraint.check_names(names)
        for point in islice(_points(len(names), sample.seed), _DRAWS_PER_SHAPE * sample.count):
            shape = {
                name: _value_at(sample.ranges[name], fraction) for name, fraction in zip(names, point, strict=True)
            }
            if all(constraint.holds(shape) for constraint in constraints):
                shapes[canonical(shape)] = shape
            if len(shapes) == sample.count:
                break
    except ValueError as error:
        raise InputError(str(error)) from None
    if not shapes:
        raise InputError("no shape in the ranges meets the constraints")
    return list(shapes.values())


def _points(dimensions: int, seed: int) -> Iterator[list[float]]:
    """Yields points of the unit cube: two opposite corners, then a Halton sequence that the seed shifts.

    The corners make a heuristic's training range the whole range. They mix low and high, since the largest size in
    every dimension may not fit in memory.
    """
    for corner in (0, 1):
        yield [(corner + axis) % 2 for axis in range(dimensions)]
    rng = random.Random(seed)  # only its random() is the same in every Python
    primes = (number for number in count(2) if all(number % divisor for divisor in range(2, number)))
    axes = [(base, rng.random()) for base in islice(primes, dimensions)]
    for index in count():
        yield [(_radical_inverse(index, base) + shift) % 1 for base, shift in axes]


def _radical_inverse(index: int, base: int) -> float:
    """Returns the fraction whose digits in `base` are those of `index` reversed: 110 in base 2 gives 0.011."""
    return (index % base + _radical_inverse(index // base, base)) / base if index else 0


def _value_at(options: Any, fraction: float) -> Any:
    """Returns the value at a `fraction` of the way through a list, or through a range on a log scale."""
    if not isinstance(options, Range):
        return options[min(int(fraction * len(options)), len(options) - 1)]
    least, most = options.multiples
    return options.multiple_of * min(max(round(least * math.exp(fraction * math.log(most / least))), least), most)
