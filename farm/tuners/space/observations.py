"""Prepares observations for the models that learn from them."""

from collections.abc import Sequence

import numpy as np

from farm.tuners.space.config import Observation

_SPEED_EXPONENT = 1.5


def relative_speeds(observations: Sequence[Observation]) -> np.ndarray:
    """Returns a power of best time / time: 1 for the fastest, towards 0 for the slow, and NaN for a failure.

    Unlike times, these differ most among the best configs, which is where a model must be accurate.
    """
    times = np.array([time for _, time in observations], dtype=float)
    return (np.nanmin(times, initial=np.inf) / times) ** _SPEED_EXPONENT


def subsample(observations: Sequence[Observation], count: int, rng: np.random.Generator) -> list[Observation]:
    """Returns at most `count` observations, fastest first. Half are the best, and half are drawn from the rest."""
    ranked = sorted(observations, key=lambda observation: observation[1] or np.inf)
    if len(ranked) <= count:
        return ranked
    rest = rng.choice(np.arange(count // 2, len(ranked)), count - count // 2, replace=False)
    return [*ranked[: count // 2], *(ranked[index] for index in sorted(rest))]
