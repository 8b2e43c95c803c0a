"""Measures a heuristic's regret on shapes that it was not trained on.

Regret is the time of the chosen config over that of the shape's best config, and loss is its logarithm.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from farm.canonical import Json, canonical
from farm.learning.slowdowns import SlowdownMatrix
from farm.runtime.heuristics.model import HeuristicModel

_FOLDS = 5
_MAX_LEAVE_ONE_OUT = 12  # with more shapes than this, cross-validation uses `_FOLDS` folds
_TIMING_NOISE = 0.005  # a smaller gain in mean loss does not count


class ShapeScore(NamedTuple):
    """Holds how a model did at one shape. The losses are those of its best guess, even where it is unsure."""

    top_1: float  # the loss of the first choice
    top_5: float  # the least loss among the first five
    answered: bool  # whether the model was sure
    measured: bool  # whether the first choice has a time at this shape


def score_shapes(model: HeuristicModel, matrix: SlowdownMatrix) -> Iterator[ShapeScore]:
    """Scores the model at each shape of the matrix.

    Choices that have no time at a shape are skipped. If none has one, the shape's worst loss counts.
    """
    columns = {canonical(config): index for index, config in enumerate(matrix.configs)}
    for context, loss in zip(matrix.contexts, matrix.loss, strict=True):
        ranked = [columns.get(canonical(config)) for config in model.ranked(model.leaf(context), len(model.configs))]
        losses = [math.nan if column is None else float(loss[column]) for column in ranked]
        known = [each for each in losses if not math.isnan(each)] or [float(np.nanmax(loss))]
        yield ShapeScore(known[0], min(known[:5]), not model.predict(context).unsure, not math.isnan(losses[0]))


def cross_validate(
    matrix: SlowdownMatrix, fit: Callable[[SlowdownMatrix], HeuristicModel], folds: int | None = None
) -> list[ShapeScore]:
    """Scores each shape, in order, with a model that was trained without it.

    By default this is leave-one-out where the shapes are few, and five-fold otherwise.
    """
    count = len(matrix.contexts)
    folds = folds or (count if count <= _MAX_LEAVE_ONE_OUT else _FOLDS)
    fold_of = np.random.default_rng(0).permutation(count) % folds
    shape_scores: dict[int, ShapeScore] = {}
    for fold in range(folds):
        kept, held_out = np.flatnonzero(fold_of != fold), np.flatnonzero(fold_of == fold)
        model = fit(matrix.with_shapes(kept))
        shape_scores.update(zip(held_out, score_shapes(model, matrix.with_shapes(held_out)), strict=True))
    return [shape_scores[index] for index in range(count)]


def summarise(shape_scores: Sequence[ShapeScore]) -> Json:
    """Returns the geometric mean regrets, the worst regret, and the shares of shapes answered and measured."""
    top_1, top_5, answered, measured = np.array(shape_scores, dtype=float).T
    figures = {
        "top_1": np.exp(top_1.mean()),
        "top_5": np.exp(top_5.mean()),
        "worst": np.exp(top_1.max()),
        "answered": answered.mean(),
        "measured": measured.mean(),
    }
    return {name: round(float(value), 4) for name, value in figures.items()}


def best_fixed_regret(matrix: SlowdownMatrix) -> float:
    """Returns the geometric mean regret of the best single config, chosen with hindsight."""
    return round(math.exp(_fixed_losses(matrix).mean()), 4)


def beats_fixed(shape_scores: Sequence[ShapeScore], matrix: SlowdownMatrix) -> bool:
    """Tells whether the model beats the best single config by more than timing noise and chance.

    The comparison is paired by shape, and the mean gain must exceed its standard error.
    """
    gains = _fixed_losses(matrix) - [score.top_1 for score in shape_scores]
    return bool(gains.mean() > max(_TIMING_NOISE, gains.std(ddof=1) / math.sqrt(len(gains))))


def _fixed_losses(matrix: SlowdownMatrix) -> np.ndarray:
    """Returns the loss of the best single config at each shape.

    Where a config has no time, it takes the loss of the best config overall that has one.
    """
    ordered = matrix.loss[:, np.argsort(matrix.mean_loss(), kind="stable")]
    substitutes = ordered[np.arange(len(ordered)), np.isfinite(ordered).argmax(axis=1)]
    losses = np.where(np.isfinite(ordered), ordered, substitutes[:, None])
    return np.asarray(losses[:, losses.mean(axis=0).argmin()])
