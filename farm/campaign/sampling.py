"""Draws an entry's shapes from ranges. A larger count keeps the shapes of a smaller one."""

import math
import random
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count, islice
from typing import Any

import numpy as np

from farm.canonical import Json, canonical
from farm.errors import InputError
from farm.tuners.entry import Range, Sample
from farm.tuners.space import Constraint

MAX_DRAWN_VALUES = 12_000_000
MAX_DRAWN_CHARACTERS = 16 << 20
_DRAWS_PER_SHAPE = 200
_FIRST_BLOCK, _LARGEST_BLOCK = 64, 1 << 16  # of values that are drawn together
_BLOCK_COST = 200  # what a block takes beyond its values, for each key and in values
_SMALL_SPACE = 1 << 17  # combinations
_CHARACTERS_PER_VALUE = 8  # of a constraint, which take as long to evaluate as a value takes to draw


@dataclass
class DrawLimit:
    """Counts what all of a campaign's samples have drawn, and raises InputError once that is too much."""

    values: int = 0  # those of rejected and repeated shapes too
    characters: int = 0  # of the shapes that were kept

    def add(self, values: int = 0, characters: int = 0) -> None:
        self.values += values
        self.characters += characters
        if self.values > MAX_DRAWN_VALUES:
            raise InputError(
                f"a campaign's samples may draw at most {MAX_DRAWN_VALUES:,} values in all: lower `count`, or narrow "
                "the ranges to the shapes that meet the constraints"
            )
        if self.characters > MAX_DRAWN_CHARACTERS:
            raise InputError(f"a campaign's sampled shapes may have at most {MAX_DRAWN_CHARACTERS >> 20} MiB of text")


def draw_shapes(sample: Sample, limit: DrawLimit) -> list[Json]:
    """Returns `sample.count` distinct shapes that meet the constraints, or fewer if the draws find no more."""
    names = sorted(sample.ranges)
    shapes: list[Json] = []
    try:
        axes = {name: _Axis(sample.ranges[name]) for name in names}
        constraints = [Constraint(text) for text in sample.constraints or ()]
        for constraint in constraints:
            constraint.check_names(names)
        for shape in islice(_distinct_shapes(axes, constraints, sample, limit), sample.count):
            limit.add(characters=len(canonical(shape)))
            shapes.append(shape)
    except ValueError as error:
        raise InputError(str(error)) from None
    if not shapes:
        raise InputError("no shape in the ranges meets the constraints")
    return shapes


class _Axis:
    """Holds the values of one key. A choice is an integer that stands for one of them."""

    def __init__(self, options: Range | list[Any]) -> None:
        self._options = options
        if isinstance(options, Range):
            self.size = options.multiples[1] - options.multiples[0] + 1
        else:
            first: dict[str, int] = {}
            self._positions = np.array([first.setdefault(canonical(each), at) for at, each in enumerate(options)])
            self.size = len(first)

    def choices(self, fractions: np.ndarray) -> list[int]:
        """Returns the choices at these fractions of the way through a list, or through a range on a log scale."""
        if not isinstance(self._options, Range):
            length = len(self._options)
            return self._positions[np.minimum((fractions * length).astype(np.int64), length - 1)].tolist()
        least, most = self._options.multiples
        # NumPy's exp rounds differently on different processors, and the shapes must not.
        factors = np.fromiter(map(math.exp, (fractions * math.log(most / least)).tolist()), float)
        return (np.clip(np.rint(least * factors), least, most).astype(np.int64) * self._options.multiple_of).tolist()

    def values(self, choices: list[int]) -> list[Any]:
        return choices if isinstance(self._options, Range) else list(map(self._options.__getitem__, choices))


def _distinct_shapes(
    axes: dict[str, _Axis], constraints: list[Constraint], sample: Sample, limit: DrawLimit
) -> Iterator[Json]:
    """Yields each new shape that meets the constraints as it is drawn, until the draws end or no other is left."""
    seen: set[tuple[int, ...]] = set()  # in a large space, only the choices that were kept
    combinations = math.prod(axis.size for axis in axes.values())
    cost = len(axes) + sum(1 + len(constraint.text) // _CHARACTERS_PER_VALUE for constraint in constraints)
    for block in _points(len(axes), sample.seed, _DRAWS_PER_SHAPE * sample.count):
        limit.add(values=len(block[0]) * cost + len(axes) * _BLOCK_COST)
        choices = list(map(_Axis.choices, axes.values(), block))
        values = map(_Axis.values, axes.values(), choices)
        for chosen, sizes in zip(zip(*choices, strict=True), zip(*values, strict=True), strict=True):
            if chosen in seen:
                continue
            shape = dict(zip(axes, sizes))  # noqa: B905  (the lengths are equal, and this loop is hot)
            for constraint in constraints:
                if not constraint.holds(shape):
                    break
            else:
                seen.add(chosen)
                yield shape
            if combinations <= _SMALL_SPACE:
                seen.add(chosen)
        if len(seen) == combinations:
            return


def _points(dimensions: int, seed: int, total: int) -> Iterator[list[np.ndarray]]:
    """Yields `total` points of the unit cube, in blocks that have an array for each dimension.

    First come two opposite corners, and then a Halton sequence that the seed shifts. The corners make a heuristic's
    training range the whole range. They mix low and high, since the largest size in every dimension may not fit in
    memory.
    """
    yield [np.array([axis % 2, (axis + 1) % 2], float) for axis in range(dimensions)]
    rng = random.Random(seed)  # only its random() is the same in every Python
    primes = (n for n in count(2) if all(n % divisor for divisor in range(2, math.isqrt(n) + 1)))
    axes = [(base, rng.random()) for base in islice(primes, dimensions)]
    start = 0
    while start < total - 2:
        indices = np.arange(start, min(start + max(_FIRST_BLOCK, min(start, _LARGEST_BLOCK // dimensions)), total - 2))
        yield [(_radical_inverse(indices, base) + shift) % 1 for base, shift in axes]
        start += len(indices)


def _radical_inverse(indices: np.ndarray, base: int) -> np.ndarray:
    """Returns the fractions whose digits in `base` are those of the indices reversed: 110 in base 2 gives 0.011."""
    higher, digits = np.divmod(indices, base)
    if not higher[-1]:
        return digits / base
    # The indices are consecutive, so many share their higher digits.
    return (digits + _radical_inverse(np.arange(higher[0], higher[-1] + 1), base)[higher - higher[0]]) / base
