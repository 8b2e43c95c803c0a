"""Picks the configs of a batch, in one of three greedy ways.

Each function takes an array with a row for each candidate, and returns distinct row numbers.
"""

import numpy as np


def space_filling_rows(candidates: np.ndarray, tried: np.ndarray, count: int, rng: np.random.Generator) -> list[int]:
    """Picks the rows that share the fewest knob values with the rows tried and with each other.

    This is the initial design, for when nothing is known. Each overlap is squared, so that repeating a pair of values
    costs more than repeating two values apart. Ties are broken at random.
    """

    def overlap(row: np.ndarray) -> np.ndarray:
        return (np.abs(candidates - row) < 0.1).sum(axis=1) ** 2

    cost = sum(map(overlap, tried), start=rng.random(len(candidates)))
    rows: list[int] = []
    for _ in range(count):
        rows.append(int(cost.argmin()))
        cost += overlap(candidates[rows[-1]])
        cost[rows[-1]] = np.inf
    return rows


def exploring_rows(candidates: np.ndarray, tried: np.ndarray, upper_bound: np.ndarray, count: int) -> list[int]:
    """Picks the rows with the greatest product of `upper_bound` and distance to the nearest row tried or picked.

    `upper_bound` is an optimistic estimate of each candidate's speed. A space has several local optima, and expected
    improvement alone tends to settle on one.
    """
    from scipy.spatial.distance import cdist

    distance = cdist(candidates, tried).min(axis=1)
    rows: list[int] = []
    for _ in range(count):
        score = upper_bound * distance
        score[rows] = -np.inf
        rows.append(int(score.argmax()))
        distance = np.minimum(distance, cdist(candidates, candidates[rows[-1:]])[:, 0])
    return rows


def improving_rows(draws: np.ndarray, to_beat: np.ndarray, count: int) -> list[int]:
    """Picks the rows that maximise the batch's expected improvement, estimated by Monte Carlo.

    Each column of `draws` is one joint sample of the candidates' speeds, and `to_beat` has the best speed so far in
    each. Every pick raises `to_beat`, so a candidate that is fast only when an earlier pick is fast adds little.
    """
    draws, to_beat = draws.astype(np.float32), to_beat.astype(np.float32)
    rows: list[int] = []
    for _ in range(count):
        gains = np.maximum(draws - to_beat, 0).sum(axis=1)
        gains[rows] = -1
        rows.append(int(gains.argmax()))  # with no gain left, the first row that is free
        to_beat = np.maximum(to_beat, draws[rows[-1]])
    return rows
