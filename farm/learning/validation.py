"""Judges a learner on shapes that it did not train on."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from farm.canonical import Json, canonical
from farm.learning.slowdowns import Landscape
from farm.runtime.heuristics.model import Model

_FOLDS, _FEW_SHAPES = 5, 12
_NOISE = 0.005


class Verdict(NamedTuple):
    """At one shape. The losses are those of the best guess, even where the model is unsure."""

    top_1: float
    top_5: float
    answered: bool
    measured: bool  # whether the first choice has a time here; if not, the next that has one stands in


def judge(model: Model, landscape: Landscape) -> Iterator[Verdict]:
    columns = {canonical(config): index for index, config in enumerate(landscape.configs)}
    for context, loss in zip(landscape.contexts, landscape.loss, strict=True):
        ranked = [columns.get(canonical(config)) for config in model.ranked(model.leaf(context), len(model.configs))]
        losses = [math.nan if column is None else float(loss[column]) for column in ranked]
        known = [each for each in losses if not math.isnan(each)] or [float(np.nanmax(loss))]
        yield Verdict(known[0], min(known[:5]), not model.predict(context).unsure, not math.isnan(losses[0]))


def cross_validate(landscape: Landscape, fit: Callable[[Landscape], Model], folds: int | None = None) -> list[Verdict]:
    """A verdict for each shape, in order. By default few shapes are left out one at a time."""
    count = len(landscape.contexts)
    folds = folds or (count if count <= _FEW_SHAPES else _FOLDS)
    fold_of = np.random.default_rng(0).permutation(count) % folds
    verdicts: dict[int, Verdict] = {}
    for fold in range(folds):
        kept, held_out = np.flatnonzero(fold_of != fold), np.flatnonzero(fold_of == fold)
        model = fit(landscape.with_shapes(kept))
        verdicts.update(zip(held_out, judge(model, landscape.with_shapes(held_out)), strict=True))
    return [verdicts[index] for index in range(count)]


def scores(verdicts: Sequence[Verdict]) -> Json:
    top_1, top_5, answered, measured = np.array(verdicts, dtype=float).T
    figures = {
        "top_1": np.exp(top_1.mean()),
        "top_5": np.exp(top_5.mean()),
        "worst": np.exp(top_1.max()),
        "answered": answered.mean(),
        "measured": measured.mean(),
    }
    return {name: round(float(value), 4) for name, value in figures.items()}


def best_fixed(landscape: Landscape) -> float:
    """The regret of the best single config, chosen with hindsight."""
    return round(math.exp(_fixed_losses(landscape).mean()), 4)


def beats_fixed(verdicts: Sequence[Verdict], landscape: Landscape) -> bool:
    """By more than timing noise, and by more than the standard error over these shapes."""
    gains = _fixed_losses(landscape) - [verdict.top_1 for verdict in verdicts]
    return bool(gains.mean() > max(_NOISE, gains.std(ddof=1) / math.sqrt(len(gains))))


def _fixed_losses(landscape: Landscape) -> np.ndarray:
    """Where a config has no time, the best one overall that has stands in."""
    ordered = landscape.loss[:, np.argsort(landscape.mean_loss(), kind="stable")]
    stand_ins = ordered[np.arange(len(ordered)), np.isfinite(ordered).argmax(axis=1)]
    losses = np.where(np.isfinite(ordered), ordered, stand_ins[:, None])
    return np.asarray(losses[:, losses.mean(axis=0).argmin()])
