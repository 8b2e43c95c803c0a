"""Grows a decision tree that minimises the expected loss, the logarithm of the slowdown, of the config it chooses.

A classification tree would count every wrong choice alike, though most cost a percent and a few cost a multiple. Here a
leaf costs the weighted loss of its best single config, and a split gains what is saved when each side chooses its own.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from farm.canonical import Json
from farm.runtime.heuristics.features import Feature

_RANKING_LENGTH = 10
_MAX_DEPTH = 10
_MIN_GAIN = 2e-4  # the least fall in mean loss that is worth a split
_LATER_FEATURE_MARGIN = 1.03  # features come simplest first, and a later one must gain this many times as much
_BOOLEAN_FEATURES = ("is", "divisible")


@dataclass(frozen=True)
class TreeTrainingData:
    """Holds the shapes that a tree is grown on, with their features, predicted losses and weights."""

    features: Sequence[Feature]
    feature_values: np.ndarray  # [shape, feature]
    predictions: np.ndarray  # [member, shape, config]: the loss according to each member of the ensemble
    weights: np.ndarray  # [shape], summing to 1


@dataclass
class _OpenLeaf:
    """Holds a leaf that may still be split, and its best split. `node` is its place in the tree, filled in later."""

    rows: np.ndarray  # the shapes that reach it
    depth: int
    node: Json = field(default_factory=dict)
    gain: float = 0
    column: int = 0  # the index of the feature to split on
    threshold: float = 0


def grow(data: TreeTrainingData, max_leaves: int) -> Json:
    """Grows a tree best first, always taking the split that gains most. Returns it as `HeuristicModel.tree`."""
    cost = data.predictions.mean(axis=0) * data.weights[:, None]
    open_leaves = [_open_leaf(data, cost, np.arange(len(cost)), 0)]
    root = open_leaves[0].node
    while len(open_leaves) < max_leaves:
        best = max(open_leaves, key=lambda leaf: leaf.gain)
        if best.gain <= _MIN_GAIN:
            break
        is_low = data.feature_values[best.rows, best.column] <= best.threshold
        low, high = (_open_leaf(data, cost, best.rows[side], best.depth + 1) for side in (is_low, ~is_low))
        best.node.update(feature=data.features[best.column], threshold=best.threshold, low=low.node, high=high.node)
        open_leaves = [*(leaf for leaf in open_leaves if leaf is not best), low, high]
    for leaf in open_leaves:
        leaf.node.update(_rank_configs(data.predictions[:, leaf.rows], data.weights[leaf.rows]))
    return root


def _open_leaf(data: TreeTrainingData, cost: np.ndarray, rows: np.ndarray, depth: int) -> _OpenLeaf:
    """Makes a leaf of `rows`, and finds its best split by trying every threshold of every feature.

    `cost` is the weighted mean predicted loss, as [shape, config].
    """
    leaf, leaf_cost = _OpenLeaf(rows, depth), cost[rows]
    totals = leaf_cost.sum(axis=0)
    for column in range(len(data.features) if depth < _MAX_DEPTH else 0):
        order = np.argsort(data.feature_values[rows, column], kind="stable")
        values = data.feature_values[rows[order], column]
        if not len(cuts := np.flatnonzero(values[1:] > values[:-1])):
            continue
        # For each threshold, each config's total cost on the low side; each side then takes its cheapest config.
        below = np.cumsum(leaf_cost[order], axis=0)[cuts]
        gains = totals.min() - below.min(axis=1) - (totals - below).min(axis=1)
        if gains.max() > leaf.gain * _LATER_FEATURE_MARGIN:
            cut = cuts[gains.argmax()]
            leaf.gain, leaf.column = float(gains.max()), column
            is_boolean = data.features[column][0] in _BOOLEAN_FEATURES
            leaf.threshold = 0 if is_boolean else _round_threshold(float(values[cut]), float(values[cut + 1]))
    return leaf


def _round_threshold(low: float, high: float) -> float:
    """Returns a threshold with few digits between two values, near their middle on a logarithmic scale."""
    middle = math.sqrt(low * high) if low > 0 else (low + high) / 2
    rounded = (float(f"{middle:.{digits}g}") for digits in range(2, 17))
    number = next((each for each in rounded if low < each < high), low)
    return int(number) if number.is_integer() else number


def _rank_configs(predictions: np.ndarray, weights: np.ndarray) -> Json:
    """Returns a finished leaf: its ranking of configs, and the geometric mean slowdown expected of the first.

    Each member's prediction at each shape is one scenario. The ranking is greedy: the next config is the one that most
    lowers the expected loss of the best config so far, with its own expected loss to break near ties. So a top k holds
    configs that cover for one another, and not k variants of the first.
    """
    losses = predictions.reshape(-1, predictions.shape[-1])
    probabilities = np.tile(weights / weights.sum() / len(predictions), len(predictions))
    expected = probabilities @ losses
    ranking: list[int] = []
    best_so_far = np.full(len(losses), np.inf)
    for _ in range(min(_RANKING_LENGTH, len(expected))):
        score = probabilities @ np.minimum(losses, best_so_far[:, None]) + 0.01 * expected
        score[ranking] = np.inf
        ranking.append(int(score.argmin()))
        best_so_far = np.minimum(best_so_far, losses[:, ranking[-1]])
    return {"ranking": ranking, "slowdown": round(math.exp(expected[ranking[0]]), 3)}
