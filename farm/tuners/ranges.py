"""Defines an entry's `ranges`, and picks the sizes at which a range is cut, checked and timed.

It imports no framework, since campaigns are planned with it. `ranged_model.py` loads and compiles a model for a range.
"""

import ast
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import product
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, model_validator

from farm.canonical import Json, canonical
from farm.errors import InputError, suggestion
from farm.tuners.entry import Section
from farm.tuners.sources import require_callable_with

Bounds = Mapping[str, Sequence[int]]  # the least and the greatest value of each ranged argument
Sizes = dict[str, int]  # one value of each

LISTED_WEIGHT = 4  # of a size that `shapes` lists, against any other that a range is timed at


def _whole_number(value: Any) -> Any:
    if type(value) is not int:
        raise ValueError(f"should be a whole number, not {value!r}")
    return value


_End = Annotated[int, Field(ge=0, lt=1 << 31), BeforeValidator(_whole_number)]


class SizeRange(Section):
    """Holds the sizes that one argument may have, with both ends included."""

    least: _End = Field(alias="from")
    most: _End = Field(alias="to")

    @model_validator(mode="before")
    @classmethod
    def _is_a_mapping(cls, value: Any) -> Any:
        if not isinstance(value, dict | SizeRange):
            raise ValueError(f"should look like {{from: 1, to: 256}}, not {value!r}")
        return value

    @model_validator(mode="after")
    def _is_in_order(self) -> "SizeRange":
        if self.least > self.most:
            raise ValueError(f"`from` is {self.least}, which is above `to`, {self.most}")
        return self


Ranges = Annotated[
    dict[str, SizeRange],
    Field(min_length=1, max_length=4, description="Arguments of the function that may have any size within a range."),
]


@dataclass(frozen=True)
class RangedShape:
    """Describes the calls of a user's function in which some arguments are fixed and the others have ranges."""

    fixed: Json
    bounds: Bounds
    listed: list[Sizes] = field(default_factory=list)  # the sizes that `shapes` lists within the bounds

    @property
    def shape(self) -> Json:
        """Returns the shape of a request or a workload, in which a range is `{from, to}`."""
        ranged = {name: {"from": low, "to": high} if low < high else low for name, (low, high) in self.bounds.items()}
        return self.fixed | ranged

    def within(self, bounds: Bounds) -> "RangedShape":
        return RangedShape(self.fixed, bounds, [sizes for sizes in self.listed if contains(bounds, sizes)])


def ranged_shapes(
    definition: ast.AST | None, place: str, ranges: Mapping[str, SizeRange], shapes: Iterable[Json]
) -> list[RangedShape]:
    """Groups an entry's shapes by their arguments that have no range. Raises InputError for a bad name or size.

    `definition` is what `Sources.function` gave for `place`. A shape that gives no ranged argument lists no size.
    """
    bounds = {name: (each.least, each.most) for name, each in ranges.items()}
    defaults = _defaults(definition, place, bounds)
    groups: dict[str | bytes, RangedShape] = {}
    for shape in shapes:
        fixed = {name: value for name, value in shape.items() if name not in bounds}
        require_callable_with(definition, place, {name: low for name, (low, _) in bounds.items()} | shape)
        try:
            group = groups.setdefault(canonical(fixed), RangedShape(fixed, bounds))
        except ValueError:
            raise InputError(f"shape {shape}: a number must be finite, or be passed as text") from None
        if fixed != shape and (sizes := _listed_sizes(shape, defaults, bounds)) not in group.listed:
            group.listed.append(sizes)
    return list(groups.values())


def contains(bounds: Bounds, sizes: Sizes) -> bool:
    return all(low <= sizes[name] <= high for name, (low, high) in bounds.items())


def regions(bounds: Bounds) -> list[Bounds]:
    """Splits bounds where Dynamo starts another graph: it never treats a size of 0 or 1 as dynamic."""
    pieces = [
        [(size, size) for size in (0, 1) if low <= size <= high] + [(max(low, 2), high)] * (high > 1)
        for low, high in bounds.values()
    ]
    return [dict(zip(bounds, each, strict=True)) for each in product(*pieces)]


def awkward_sizes(low: int, high: int) -> list[int]:
    """Returns a range's ends, and the sizes within it at which tiles, vectors and masks tend to go wrong.

    Those are 1 and 2, a prime in the middle and one near the top, and a power of two with its neighbours.
    """
    power = 1 << max(high - 1, 1).bit_length() - 1
    sizes = {low, high, 1, 2, _prime_up_to(_middle(low, high)), _prime_up_to(high - 1), power - 1, power, power + 1}
    return sorted(size for size in sizes if low <= size <= high)


def typical_sizes(bounds: Bounds) -> Sizes:
    """Returns sizes near the geometric middle. They differ where they can, since Dynamo may tie equal sizes."""
    sizes: Sizes = {}
    for name, (low, high) in bounds.items():
        size = _middle(low, high)
        while size in sizes.values() and size < high:
            size += 1
        sizes[name] = size
    return sizes


def sizes_to_check(bounds: Bounds, listed: Iterable[Sizes] = ()) -> list[Sizes]:
    """Returns the typical sizes, then every combination of the ends, each awkward size once, and the listed sizes."""
    corners = (dict(zip(bounds, ends, strict=True)) for ends in product(*bounds.values()))
    inner = [[size for size in awkward_sizes(*ends) if size not in ends] or list(ends) for ends in bounds.values()]
    # Each argument starts at another of its sizes, so that two with the same range are not always equal.
    awkward = (
        {
            name: sizes[(turn + shift) % len(sizes)]
            for shift, (name, sizes) in enumerate(zip(bounds, inner, strict=True))
        }
        for turn in range(max(map(len, inner), default=0))
    )
    found = [typical_sizes(bounds), *corners, *awkward, *listed]
    return [sizes for index, sizes in enumerate(found) if sizes not in found[:index]]


def _middle(low: int, high: int) -> int:
    return min(max(round(math.sqrt(max(low, 1) * high)), low, 2), high)


def _prime_up_to(limit: int) -> int:
    return next((n for n in range(limit, 1, -1) if all(n % factor for factor in range(2, math.isqrt(n) + 1))), 2)


def _defaults(definition: ast.AST | None, place: str, names: Iterable[str]) -> Json:
    """Returns the function's default values that are literals. Raises InputError if it does not take one of `names`."""
    if not isinstance(definition, ast.FunctionDef) or definition.decorator_list:
        return {}  # only running it can tell
    arguments = definition.args
    taken = [argument.arg for argument in arguments.args + arguments.kwonlyargs]
    for name in names:
        if name not in taken and not arguments.kwarg:
            raise InputError(f"ranges: {place} takes no argument {name!r}{suggestion(name, taken)}")
    pairs = [*zip(arguments.args[::-1], arguments.defaults[::-1], strict=False)]
    given = [*pairs, *zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True)]
    return {argument.arg: default.value for argument, default in given if isinstance(default, ast.Constant)}


def _listed_sizes(shape: Json, defaults: Json, bounds: Bounds) -> Sizes:
    sizes = defaults | shape
    for name, (low, high) in bounds.items():
        if name not in sizes:
            raise InputError(f"shape {shape}: {name} is missing; give a size for every name in `ranges`, or for none")
        if type(sizes[name]) is not int or not low <= sizes[name] <= high:
            raise InputError(f"shape {shape}: {name} is {sizes[name]!r}, which is not in its range, {low} to {high}")
    return {name: sizes[name] for name in bounds}
