"""Fits a heuristic by distilling an ensemble into a small decision tree.

A few dozen measured shapes are too few to place a tree's thresholds. So the ensemble predicts every config's loss (the
logarithm of its slowdown) at hundreds of synthetic shapes between them, and the tree is grown on the measured and the
synthetic shapes together.
"""

import math
import random
from collections import defaultdict

import numpy as np
from threadpoolctl import threadpool_limits

from farm.canonical import Json, canonical
from farm.learning.ensemble import Ensemble
from farm.learning.features import FeatureBuilder
from farm.learning.slowdowns import SlowdownMatrix
from farm.learning.tree import TreeTrainingData, grow
from farm.runtime.heuristics.features import is_number
from farm.runtime.heuristics.model import HeuristicModel, leaves

_MAX_LEAVES, _MAX_SLOWDOWN = 32, 1.25
_MAX_CONFIGS = 256
_SYNTHETIC_SHAPES = 600
_MEASURED_SHARE = 0.25  # the measured shapes' share of the training weight; the synthetic shapes have the rest


def fit(matrix: SlowdownMatrix, max_leaves: int = _MAX_LEAVES, max_slowdown: float = _MAX_SLOWDOWN) -> HeuristicModel:
    """Trains a model on the matrix. It is seeded, so the same matrix gives the same model."""
    matrix = matrix.with_configs(_shortlist(matrix))
    with threadpool_limits(1):  # the problems are small, and the result must not depend on the machine
        features = FeatureBuilder(matrix)
        ensemble = Ensemble(matrix, features)
        synthetic, shares = _synthetic_shapes(matrix.contexts, features.sizes)
        at_synthetic = ensemble.predict(synthetic)
        at_measured = np.broadcast_to(ensemble.imputed_loss, (len(at_synthetic), *ensemble.imputed_loss.shape))
        predictions = np.concatenate([at_measured, at_synthetic], axis=1)
        weights = [_MEASURED_SHARE / len(matrix.contexts)] * len(matrix.contexts)
        weights += [(1 - _MEASURED_SHARE) * share for share in shares]
        winners = predictions.mean(axis=0).argmin(axis=1)
        split_features, values = features.split_features(matrix.contexts + synthetic, winners)
        tree = grow(TreeTrainingData(split_features, values, predictions, np.array(weights)), max_leaves)

    # Keep only the configs that some leaf ranks, best overall first, and renumber the rankings to match.
    overall = ensemble.imputed_loss.mean(axis=0)
    ranked = {index for leaf in leaves(tree) for index in leaf["ranking"]}
    used = sorted(ranked, key=lambda index: (overall[index], index))
    for leaf in leaves(tree):
        leaf["ranking"] = [used.index(index) for index in leaf["ranking"]]
    return HeuristicModel([matrix.configs[index] for index in used], tree, _regions(matrix.contexts), max_slowdown)


def _shortlist(matrix: SlowdownMatrix) -> np.ndarray:
    """Returns the indices of the configs worth modelling: those that rank highest at some shape, or on average."""
    table = np.vstack([np.nan_to_num(matrix.loss, nan=np.inf), matrix.mean_loss()])
    ranks = table.argsort(axis=1, kind="stable").argsort(axis=1)
    best_ranks = np.where(np.isfinite(table), ranks, np.inf).min(axis=0)
    best = np.lexsort((matrix.mean_loss(), best_ranks))[:_MAX_CONFIGS]
    return np.sort(best[np.isfinite(best_ranks[best])])


def _synthetic_shapes(contexts: list[Json], sizes: list[str]) -> tuple[list[Json], list[float]]:
    """Draws shapes within the measured ranges. Returns the distinct ones, and each one's share of the draws.

    Each is a measured shape with its sizes drawn anew. Half of them recombine measured sizes, as real models do. The
    others draw each size log-uniformly, and round it to be as aligned as one of the measured sizes.
    """
    rng = random.Random(0)
    seen = {size: sorted({context[size] for context in contexts}) for size in sizes}
    equal = {size: _always_equal(contexts, size) for size in sizes}
    synthetic = defaultdict(list)
    for number in range(_SYNTHETIC_SHAPES):
        context = dict(rng.choice(contexts))
        for size, values in seen.items():
            step = _common_power_of_two([rng.choice(values)], limit=128)
            between = step * round(math.exp(rng.uniform(math.log(values[0]), math.log(values[-1]))) / step)
            drawn = min(max(between, values[0]), values[-1]) if number % 2 else rng.choice(values)
            context |= dict.fromkeys(equal[size], drawn)
        synthetic[canonical(context)].append(context)
    shapes = [repeats[0] for repeats in synthetic.values()]
    return shapes, [len(repeats) / _SYNTHETIC_SHAPES for repeats in synthetic.values()]


def _always_equal(contexts: list[Json], size: str) -> list[str]:
    """Returns the size and the arguments that equal it at every shape, such as strides, which must change with it."""
    return [name for name in contexts[0] if all(context.get(name) == context[size] for context in contexts)]


def _regions(contexts: list[Json]) -> list[Json]:
    """Returns the model's training regions: for each combination of categories, the range of each number."""
    groups = defaultdict(list)
    for context in contexts:
        groups[canonical({name: [] if is_number(value) else value for name, value in context.items()})].append(context)
    regions = []
    for _, members in sorted(groups.items()):
        numbers = {name: [each[name] for each in members] for name, value in members[0].items() if is_number(value)}
        when = {name: value for name, value in members[0].items() if name not in numbers}
        ranges = {name: [min(values), max(values), _common_power_of_two(values)] for name, values in numbers.items()}
        regions.append({"when": when, "ranges": ranges})
    return regions


def _common_power_of_two(values: list[float], limit: int = 1 << 16) -> int:
    """Returns the largest power of two, up to `limit`, that divides all values."""
    return math.gcd(limit, *map(int, values))
