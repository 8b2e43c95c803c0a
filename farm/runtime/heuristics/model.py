"""Predicts the best configs for a shape with a learned decision tree."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from farm.canonical import Json
from farm.records.types import Candidate
from farm.runtime.heuristics.features import FUNCTIONS, Context, is_number

MODEL_FORMAT = 1


class Prediction(NamedTuple):
    """Holds the configs that a heuristic predicts for one shape, or the reason why it predicts none."""

    configs: list[Candidate]  # best first; empty if the model is unsure
    unsure: str | None = None  # the reason, if it is unsure
    aligned: bool = True  # whether each size is a multiple of the power of two that divided it throughout training


@dataclass(frozen=True)
class HeuristicModel:
    """Ranks configs for a shape with a decision tree, within the regions of shapes that it was trained on.

    Records and pulled folders store these fields by name.

    An inner node of `tree` is `{feature, threshold, low, high}`, and a shape goes to `low` if its feature is at most
    the threshold. A leaf is `{ranking, slowdown}`: indices into `configs`, best first, and the expected slowdown of the
    first against the shape's best config.

    There is a region for each combination of categories seen in training: `{when: {name: category}, ranges: {name:
    [minimum, maximum, common power of two]}}`.
    """

    configs: list[Candidate]  # best overall first
    tree: Json
    regions: list[Json]
    max_slowdown: float  # the model is unsure at a leaf that expects a greater slowdown

    def predict(self, context: Context, top_k: int = 1) -> Prediction:
        """Returns the `top_k` best configs, or none if the shape is outside every region or its leaf is too slow."""
        region = self._region(context)
        if region is None:
            categories = ", ".join(f"{name}={value}" for name, value in context.items() if not is_number(value))
            return Prediction([], f"it was not trained on {categories or 'these arguments'}")
        aligned = True
        for name, (low, high, divisor) in region["ranges"].items():
            value = context.get(name)
            if not (is_number(value) and low <= value <= high):
                return Prediction([], f"{name}={value} is outside its training range, {low} to {high}")
            aligned = aligned and context[name] % divisor == 0
        leaf = self.leaf(context)
        if leaf["slowdown"] > self.max_slowdown:
            return Prediction([], f"it expects its choice to take {leaf['slowdown']:.2f} times the best time")
        return Prediction(self.ranked(leaf, top_k), None, aligned)

    def leaf(self, context: Context) -> Json:
        """Returns the leaf that the shape falls in, whether or not the model is sure there."""
        node = self.tree
        while "feature" in node:
            name, *arguments = node["feature"]
            node = node["low" if FUNCTIONS[name](context, *arguments) <= node["threshold"] else "high"]
        return node

    def ranked(self, leaf: Json, top_k: int) -> list[Candidate]:
        """Returns the leaf's first `top_k` configs. Past the end of its ranking, the others follow in overall order."""
        ranking = leaf["ranking"]
        if top_k > len(ranking):
            ranking = ranking + [index for index in range(len(self.configs)) if index not in ranking]
        return [self.configs[index] for index in ranking[:top_k]]

    def _region(self, context: Context) -> Json | None:
        """Returns the region that has the context's categories and as many arguments, whatever its ranges."""
        items = context.items()
        for region in self.regions:
            if region["when"].items() <= items and len(region["when"]) + len(region["ranges"]) == len(items):
                return region
        return None


def leaves(tree: Json) -> Iterator[Json]:
    if "feature" in tree:
        yield from leaves(tree["low"])
        yield from leaves(tree["high"])
    else:
        yield tree
