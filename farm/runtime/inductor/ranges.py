"""Finds the recipe of a graph that belongs to a model which was tuned for a range of sizes."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace

from farm.canonical import Json
from farm.runtime.inductor.outlines import Outline
from farm.runtime.inductor.recipes import Recipe

Limits = dict[int, tuple[int, int]]  # the least and the greatest value of some of an outline's numbers, by index


@dataclass(frozen=True)
class TunedRange:
    """Holds the recipe of one graph of a model, for a part of the model's ranges."""

    recipe: Recipe
    may_search: bool  # whether Inductor may search on
    bounds: dict[str, tuple[int, int]]  # of the arguments of the user's function
    varying: list[int]  # the indices of the outline's numbers that follow those arguments
    fixed: str  # a digest of its other numbers
    limits: Limits  # of the inputs' sizes
    listed: dict[str, Limits]  # the sizes that may have a recipe of their own, by their `inputs_key`

    def covers(self, outline: Outline) -> bool:
        return all(low <= outline.numbers[index] <= high for index, (low, high) in self.limits.items())

    def limits_for(self, outline: Outline) -> Limits:
        """Returns the limits that keep a graph within this range, even if more of its sizes are dynamic than vary."""
        pinned = (outline.symbolic & outline.inputs.keys()).difference(self.varying)
        return {index: (outline.numbers[index],) * 2 for index in pinned} | self.limits

    def joined_to(self, other: "TunedRange") -> "TunedRange | None":
        """Returns one range for this and the next, or None unless they touch and compile alike."""
        ours, theirs = ((x.recipe, x.varying, x.fixed, x.bounds.keys(), x.limits.keys()) for x in (self, other))
        if ours != theirs:
            return None
        gaps = [other.bounds[name][0] - ends[1] for name, ends in self.bounds.items() if ends != other.bounds[name]]
        if gaps != [1]:
            return None
        bounds = {name: _hull(ends, other.bounds[name]) for name, ends in self.bounds.items()}
        limits = {index: _hull(ends, other.limits[index]) for index, ends in self.limits.items()}
        return replace(self, bounds=bounds, limits=limits, listed=self.listed | other.listed)


class TunedRanges:
    """Holds tuned ranges by their graphs' outlines. A range is cut only where the recipe changes."""

    def __init__(self, winners: list[tuple[Json, Recipe]]) -> None:
        """Takes the definition and the recipe of each winner that was tuned for a range."""
        self._by_outline: dict[str, list[TunedRange]] = defaultdict(list)
        for definition, recipe in sorted(winners, key=lambda pair: sorted(pair[0]["bounds"].items())):
            for key, part in _ranges_of(definition, recipe):
                known = self._by_outline[key]
                for index, earlier in enumerate(known):
                    if joined := earlier.joined_to(part):
                        known[index] = joined
                        break
                else:
                    known.append(part)

    def __bool__(self) -> bool:
        return bool(self._by_outline)

    def like(self, outline: Outline) -> list[TunedRange]:
        """Returns the ranges that a graph belongs to at some sizes, those in which the most may vary first."""
        alike = (
            each for each in self._by_outline.get(outline.key, ()) if each.fixed == outline.digest_without(each.varying)
        )
        return sorted(alike, key=lambda each: -len(each.varying))


def _ranges_of(definition: Json, recipe: Recipe) -> Iterator[tuple[str, TunedRange]]:
    bounds = {name: (low, high) for name, (low, high) in definition["bounds"].items()}
    may_search = bool(definition["other_templates"])
    for graph in definition["ranges"]:
        # These are written into Dynamo's guards, so only integers pass.
        limits = {int(index): (int(low), int(high)) for index, low, high in graph["limits"]}
        listed = {key: {int(at): (int(n), int(n)) for at, n in sizes} for key, sizes in graph["listed"].items()}
        yield graph["outline"], TunedRange(recipe, may_search, bounds, graph["varying"], graph["fixed"], limits, listed)


def _hull(one: tuple[int, int], other: tuple[int, int]) -> tuple[int, int]:
    return min(one[0], other[0]), max(one[1], other[1])
