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
    """Fewer than `count` only if the ranges hold no more."""
    names = sorted(sample.ranges)
    shapes: dict[str, Json] = {}
    try:
        constraints = [Constraint(text) for text in sample.constraints or ()]
        for constraint in constraints:
            constraint.check_names(names)
        for point in islice(_points(len(names), sample.seed), _DRAWS_PER_SHAPE * sample.count):
            shape = {name: _value(sample.ranges[name], place) for name, place in zip(names, point, strict=True)}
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
    """Two opposite corners, so that a model's training range is the whole range; then a Halton sequence.

    The corners mix low and high, since the largest size in every dimension may not fit in memory.
    """
    for corner in (0, 1):
        yield [(corner + axis) % 2 for axis in range(dimensions)]
    rng = random.Random(seed)  # only its random() is the same in every Python
    primes = (number for number in count(2) if all(number % divisor for divisor in range(2, number)))
    axes = [(base, rng.random()) for base in islice(primes, dimensions)]
    for index in count():
        yield [(_mirrored(index, base) + shift) % 1 for base, shift in axes]


def _mirrored(index: int, base: int) -> float:
    """Its digits in that base, behind the point in reverse."""
    return (index % base + _mirrored(index // base, base)) / base if index else 0


def _value(options: Any, place: float) -> Any:
    if not isinstance(options, Range):
        return options[min(int(place * len(options)), len(options) - 1)]
    least, most = options.multiples
    return options.multiple_of * min(max(round(least * math.exp(place * math.log(most / least))), least), most)
