"""Three ways to fill a batch. Each returns distinct row numbers."""

import numpy as np


def cover(candidates: np.ndarray, tried: np.ndarray, count: int, rng: np.random.Generator) -> list[int]:
    """With nothing known: rows that repeat the fewest values, and pairs of values, of the rows tried."""

    def overlap(row: np.ndarray) -> np.ndarray:
        return (np.abs(candidates - row) < 0.1).sum(axis=1) ** 2

    cost = sum(map(overlap, tried), start=rng.random(len(candidates)))
    rows: list[int] = []
    for _ in range(count):
        rows.append(int(cost.argmin()))
        cost += overlap(candidates[rows[-1]])
        cost[rows[-1]] = np.inf
    return rows


def scout(candidates: np.ndarray, tried: np.ndarray, hope: np.ndarray, count: int) -> list[int]:
    """Hopeful rows far from all that were tried. Landscapes have several peaks, and a model settles on one."""
    from scipy.spatial.distance import cdist

    distance = cdist(candidates, tried).min(axis=1)
    rows: list[int] = []
    for _ in range(count):
        score = hope * distance
        score[rows] = -np.inf
        rows.append(int(score.argmax()))
        distance = np.minimum(distance, cdist(candidates, candidates[rows[-1:]])[:, 0])
    return rows


def improve(draws: np.ndarray, to_beat: np.ndarray, count: int) -> list[int]:
    """Rows that each add most to the mean best of the columns, so that a batch does not bet twice on one idea."""
    draws, to_beat = draws.astype(np.float32), to_beat.astype(np.float32)
    rows: list[int] = []
    for _ in range(count):
        gains = np.maximum(draws - to_beat, 0).sum(axis=1)
        gains[rows] = -1
        rows.append(int(gains.argmax()))  # with no gain left, the first row that is free
        to_beat = np.maximum(to_beat, draws[rows[-1]])
    return rows
