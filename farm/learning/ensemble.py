"""An ensemble that predicts any config's slowdown at any shape. It is too slow to ship, so a tree learns from it."""

from collections.abc import Sequence

import numpy as np
import scipy.linalg
from sklearn.ensemble import ExtraTreesRegressor, HistGradientBoostingRegressor

from farm.canonical import Json
from farm.learning.features import Features
from farm.learning.slowdowns import Landscape

# The target is log(loss + this): telling 1.01 from 1.05 matters, and telling 3 from 4 does not.
_RESOLUTION = 0.05
_TREES, _BOOSTS = 48, 120
_MOST_ROWS_PER_TREE, _MOST_CENTRES = 20_000, 3000
_RIDGE, _CHUNK = 0.01, 256


class Teacher:
    def __init__(self, landscape: Landscape, features: Features) -> None:
        self._features = features
        rows, target = features.of_pairs(landscape.contexts), np.log(landscape.loss + _RESOLUTION)
        measured = np.isfinite(target)
        sample = {"bootstrap": True, "max_samples": _MOST_ROWS_PER_TREE} if measured.sum() > _MOST_ROWS_PER_TREE else {}
        common = {"max_features": 0.4, "random_state": 0}
        self._members = [
            ExtraTreesRegressor(_TREES, min_samples_leaf=2, **common, **sample),
            HistGradientBoostingRegressor(
                max_iter=_BOOSTS, min_samples_leaf=3, max_bins=63, early_stopping=False, **common
            ),
            _KernelRidge(),
        ]
        for member in self._members:
            member.fit(rows[measured], target[measured])
        self.completed = landscape.loss  # with the ensemble's guess wherever a config has no time
        if not measured.all():
            self.completed = np.where(measured, landscape.loss, self.opinions(landscape.contexts).mean(axis=0))

    def opinions(self, contexts: Sequence[Json]) -> np.ndarray:
        """[member, shape, config]: predicted losses."""
        rows = self._features.of_pairs(contexts)
        targets = [member.predict(rows.reshape(-1, rows.shape[-1])).reshape(rows.shape[:2]) for member in self._members]
        return np.maximum(np.exp(targets) - _RESOLUTION, 0)


class _KernelRidge:
    """Smooth where trees step, so it errs at other shapes than they do. In single precision, which is much faster."""

    def fit(self, rows: np.ndarray, target: np.ndarray) -> None:
        kept = np.random.default_rng(0).permutation(len(rows))[:_MOST_CENTRES]
        self._origin, spread = rows.mean(axis=0), rows.std(axis=0)
        # Two rows are then typically at a distance of 2.
        self._unit = np.where(spread > 1e-4, spread, 1) * (max(1, int((spread > 1e-4).sum())) / 2) ** 0.5
        self._centres, self._level = (rows[kept] - self._origin) / self._unit, target.mean()
        system = self._likeness(rows[kept]) + _RIDGE * np.eye(len(kept))
        self._weights = scipy.linalg.solve(system, target[kept] - self._level, assume_a="sym").astype(np.float32)

    def predict(self, rows: np.ndarray) -> np.ndarray:
        chunks = (rows[start : start + _CHUNK] for start in range(0, len(rows), _CHUNK))
        return np.asarray(self._level + np.concatenate([self._likeness(chunk) @ self._weights for chunk in chunks]))

    def _likeness(self, rows: np.ndarray) -> np.ndarray:
        """Matérn 3/2."""
        points = (rows - self._origin) / self._unit
        squares = (points**2).sum(axis=1)[:, None] + (self._centres**2).sum(axis=1) - 2 * points @ self._centres.T
        distances = np.sqrt(np.maximum(squares, 0))
        return np.asarray((1 + distances) * np.exp(-distances))
