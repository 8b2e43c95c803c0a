"""A learned heuristic: a decision tree whose leaves rank configs, and the shapes that it may answer for."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from farm.canonical import Json
from farm.records.types import Candidate
from farm.runtime.heuristics.features import FUNCTIONS, Context, is_number

MODEL_FORMAT = 1


class Prediction(NamedTuple):
    configs: list[Candidate]  # best first; none where the model is unsure
    unsure: str | None = None  # why
    aligned: bool = True  # whether each size is as divisible as all those that the configs were checked on


@dataclass(frozen=True)
class Model:
    configs: list[Candidate]  # best overall first
    tree: Json  # {feature, threshold, low, high}, down to leaves {ranking: indices of configs, slowdown: expected}
    regions: list[Json]  # {when: {name: category}, ranges: {name: [least, most, common power of two]}}
    max_slowdown: float  # a leaf that expects more is unsure

    def predict(self, context: Context, top_k: int = 1) -> Prediction:
        region = self._region(context)
        if region is None:
            categories = ", ".join(f"{name}={value}" for name, value in context.items() if not is_number(value))
            return Prediction([], f"it was not trained on {categories or 'these arguments'}")
        aligned = True
        for name, (least, most, step) in region["ranges"].items():
            value = context.get(name)
            if not (is_number(value) and least <= value <= most):
                return Prediction([], f"{name}={value} is outside its training range, {least} to {most}")
            aligned = aligned and context[name] % step == 0
        leaf = self.leaf(context)
        if leaf["slowdown"] > self.max_slowdown:
            return Prediction([], f"it expects its choice to take {leaf['slowdown']:.2f} times the best time")
        return Prediction(self.ranked(leaf, top_k), None, aligned)

    def leaf(self, context: Context) -> Json:
        """The best guess, however unsure."""
        node = self.tree
        while "feature" in node:
            name, *arguments = node["feature"]
            node = node["low" if FUNCTIONS[name](context, *arguments) <= node["threshold"] else "high"]
        return node

    def ranked(self, leaf: Json, top_k: int) -> list[Candidate]:
        ranking = leaf["ranking"]
        if top_k > len(ranking):
            ranking = ranking + [index for index in range(len(self.configs)) if index not in ranking]
        return [self.configs[index] for index in ranking[:top_k]]

    def _region(self, context: Context) -> Json | None:
        items = context.items()
        for region in self.regions:
            if region["when"].items() <= items and len(region["when"]) + len(region["ranges"]) == len(items):
                return region
        return None


def nodes(tree: Json) -> Iterator[Json]:
    yield tree
    if "feature" in tree:
        yield from nodes(tree["low"])
        yield from nodes(tree["high"])
