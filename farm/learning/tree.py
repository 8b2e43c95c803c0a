"""Grows a tree that minimises slowdown: a split is worth the time that its two sides' own best configs save."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from farm.canonical import Json
from farm.runtime.heuristics.features import Feature

_RANKED = 10
_DEEPEST = 10
_LEAST_GAIN = 2e-4  # of mean loss
_SIMPLICITY = 1.03  # how much more a later, so more intricate, feature must gain
_YES_OR_NO = ("is", "divisible")


@dataclass(frozen=True)
class Examples:
    features: Sequence[Feature]
    answers: np.ndarray  # [shape, feature]
    opinions: np.ndarray  # [member, shape, config]: plausible losses
    weights: np.ndarray  # [shape], summing to 1


@dataclass
class _Bud:
    """A leaf, and the best way to split it."""

    rows: np.ndarray
    depth: int
    node: Json = field(default_factory=dict)
    gain: float = 0
    column: int = 0
    threshold: float = 0


def grow(examples: Examples, most_leaves: int) -> Json:
    cost = examples.opinions.mean(axis=0) * examples.weights[:, None]
    buds = [_bud(examples, cost, np.arange(len(cost)), 0)]
    root = buds[0].node
    while len(buds) < most_leaves and (best := max(buds, key=lambda bud: bud.gain)).gain > _LEAST_GAIN:
        is_low = examples.answers[best.rows, best.column] <= best.threshold
        low, high = (_bud(examples, cost, best.rows[side], best.depth + 1) for side in (is_low, ~is_low))
        best.node.update(feature=examples.features[best.column], threshold=best.threshold, low=low.node, high=high.node)
        buds = [*(bud for bud in buds if bud is not best), low, high]
    for bud in buds:
        bud.node.update(_leaf(examples.opinions[:, bud.rows], examples.weights[bud.rows]))
    return root


def _bud(examples: Examples, cost: np.ndarray, rows: np.ndarray, depth: int) -> _Bud:
    bud, here = _Bud(rows, depth), cost[rows]
    totals = here.sum(axis=0)
    for column in range(len(examples.features) if depth < _DEEPEST else 0):
        order = np.argsort(examples.answers[rows, column], kind="stable")
        values = examples.answers[rows[order], column]
        if not len(cuts := np.flatnonzero(values[1:] > values[:-1])):
            continue
        below = np.cumsum(here[order], axis=0)[cuts]
        gains = totals.min() - below.min(axis=1) - (totals - below).min(axis=1)
        if gains.max() > bud.gain * _SIMPLICITY:
            cut = cuts[gains.argmax()]
            bud.gain, bud.column = float(gains.max()), column
            is_yes_or_no = examples.features[column][0] in _YES_OR_NO
            bud.threshold = 0 if is_yes_or_no else _between(float(values[cut]), float(values[cut + 1]))
    return bud


def _between(low: float, high: float) -> float:
    """A number with few digits, near the middle on a logarithmic scale."""
    middle = math.sqrt(low * high) if low > 0 else (low + high) / 2
    rounded = (float(f"{middle:.{digits}g}") for digits in range(2, 17))
    number = next((each for each in rounded if low < each < high), low)
    return int(number) if number.is_integer() else number


def _leaf(opinions: np.ndarray, weights: np.ndarray) -> Json:
    """Each next config is the one that helps most where those before it may be slow, so a top k has variety."""
    losses = opinions.reshape(-1, opinions.shape[-1])
    chances = np.tile(weights / weights.sum() / len(opinions), len(opinions))
    expected = chances @ losses
    ranking: list[int] = []
    best_so_far = np.full(len(losses), np.inf)
    for _ in range(min(_RANKED, len(expected))):
        score = chances @ np.minimum(losses, best_so_far[:, None]) + 0.01 * expected
        score[ranking] = np.inf
        ranking.append(int(score.argmin()))
        best_so_far = np.minimum(best_so_far, losses[:, ranking[-1]])
    return {"ranking": ranking, "slowdown": round(math.exp(expected[ranking[0]]), 3)}
