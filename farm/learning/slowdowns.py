"""What is learned from: how much slower than the best each config is, at each shape."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from farm.canonical import Json, canonical
from farm.records.types import Candidate
from farm.tuners.space import Group

_FAILURE = math.log(4)  # or the shape's slowest config, if that is worse
_ENOUGH_SIGHTINGS = 8


@dataclass(frozen=True)
class Landscape:
    contexts: list[Json]
    configs: list[Candidate]
    loss: np.ndarray  # [shape, config]: the logarithm of the slowdown; NaN where it was not measured

    @classmethod
    def of(cls, groups: Sequence[Group]) -> "Landscape":
        """Keeps the configs that are common to many shapes, and the shapes that compare at least two of them."""
        groups = [group for group in groups if any(time for _, time in group.observations)]
        rows = [{canonical(config): time for config, time in group.observations} for group in groups]
        configs = {canonical(config): config for group in groups for config, time in group.observations if time}
        keys = sorted(configs)
        loss = np.array([_losses(row, keys) for row in rows]).reshape(len(rows), len(keys))
        common = np.isfinite(loss).sum(axis=0) >= min(len(rows) / 2, _ENOUGH_SIGHTINGS)
        compared = np.flatnonzero(np.isfinite(loss[:, common]).sum(axis=1) >= 2)
        whole = cls([dict(group.context) for group in groups], [configs[key] for key in keys], loss)
        return whole.with_configs(np.flatnonzero(common)).with_shapes(compared)

    def with_shapes(self, indices: np.ndarray) -> "Landscape":
        return Landscape([self.contexts[index] for index in indices], self.configs, self.loss[indices])

    def with_configs(self, indices: np.ndarray) -> "Landscape":
        return Landscape(self.contexts, [self.configs[index] for index in indices], self.loss[:, indices])

    def mean_loss(self) -> np.ndarray:
        """Of each config, where it was measured."""
        sightings = np.isfinite(self.loss).sum(axis=0)
        return np.where(sightings, np.nansum(self.loss, axis=0) / np.maximum(sightings, 1), np.inf)


def _losses(times: dict[str, float | None], keys: list[str]) -> list[float]:
    best, slowest = min(filter(None, times.values())), max(filter(None, times.values()))
    failure = max(_FAILURE, math.log(slowest / best))
    losses = {key: math.log(time / best) if time else failure for key, time in times.items()}
    return [losses.get(key, math.nan) for key in keys]
