"""Observations in the form that the models learn from."""

from collections.abc import Sequence

import numpy as np

from farm.tuners.space.config import Observation

_SHARPNESS = 1.5


def relative_speeds(observations: Sequence[Observation]) -> np.ndarray:
    """1 for the fastest, towards 0 for the slow, NaN for failures: unlike times, these differ most among the best."""
    times = np.array([time for _, time in observations], dtype=float)
    return (np.nanmin(times, initial=np.inf) / times) ** _SHARPNESS


def thin(observations: Sequence[Observation], count: int, rng: np.random.Generator) -> list[Observation]:
    """At most `count` observations, fastest first: half are the best, half are drawn from the rest."""
    ranked = sorted(observations, key=lambda observation: observation[1] or np.inf)
    if len(ranked) <= count:
        return ranked
    rest = rng.choice(np.arange(count // 2, len(ranked)), count - count // 2, replace=False)
    return [*ranked[: count // 2], *(ranked[index] for index in sorted(rest))]
