"""Turns a kernel's measured times into the matrix of slowdowns that a heuristic is trained on."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from farm.canonical import Json, canonical
from farm.records.types import Candidate
from farm.tuners.space import Group

_FAILURE_LOSS = math.log(4)  # the least loss of a config that failed
_ENOUGH_SHAPES = 8  # a config that was tried on this many shapes, or on half of all, is common


@dataclass(frozen=True)
class SlowdownMatrix:
    """Holds how much slower each config is than the best config, at each shape.

    An entry is a loss: log(time / the shape's best time). So the best config has 0, shapes of any size weigh alike, and
    a mean loss is the logarithm of a geometric mean slowdown.
    """

    contexts: list[Json]
    configs: list[Candidate]
    loss: np.ndarray  # [shape, config]; NaN where the config was not measured

    @classmethod
    def from_groups(cls, groups: Sequence[Group]) -> "SlowdownMatrix":
        """Builds the matrix from a group of observations for each shape.

        It keeps the configs that are common to many shapes, and the shapes that compare at least two of those.
        """
        groups = [group for group in groups if any(time for _, time in group.observations)]
        rows = [{canonical(config): time for config, time in group.observations} for group in groups]
        configs = {canonical(config): config for group in groups for config, time in group.observations if time}
        keys = sorted(configs)
        loss = np.array([_losses(row, keys) for row in rows]).reshape(len(rows), len(keys))
        common = np.isfinite(loss).sum(axis=0) >= min(len(rows) / 2, _ENOUGH_SHAPES)
        compared = np.flatnonzero(np.isfinite(loss[:, common]).sum(axis=1) >= 2)
        whole = cls([dict(group.context) for group in groups], [configs[key] for key in keys], loss)
        return whole.with_configs(np.flatnonzero(common)).with_shapes(compared)

    def with_shapes(self, indices: np.ndarray) -> "SlowdownMatrix":
        return SlowdownMatrix([self.contexts[index] for index in indices], self.configs, self.loss[indices])

    def with_configs(self, indices: np.ndarray) -> "SlowdownMatrix":
        return SlowdownMatrix(self.contexts, [self.configs[index] for index in indices], self.loss[:, indices])

    def mean_loss(self) -> np.ndarray:
        """Returns each config's mean loss over the shapes where it was measured, or infinity if there are none."""
        counts = np.isfinite(self.loss).sum(axis=0)
        return np.where(counts, np.nansum(self.loss, axis=0) / np.maximum(counts, 1), np.inf)


def _losses(times: dict[str, float | None], keys: list[str]) -> list[float]:
    """Returns one shape's row. A failure counts as the slowest config, and as at least `_FAILURE_LOSS`."""
    best, slowest = min(filter(None, times.values())), max(filter(None, times.values()))
    failure = max(_FAILURE_LOSS, math.log(slowest / best))
    losses = {key: math.log(time / best) if time else failure for key, time in times.items()}
    return [losses.get(key, math.nan) for key in keys]
