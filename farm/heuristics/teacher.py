"""An ensemble that predicts any config's slowdown at any shape. It is too slow to ship, so a tree learns from it."""

from collections.abc import Sequence

import numpy as np
from scipy.spatial.distance import cdist
from sklearn.ensemble import ExtraTreesRegressor, HistGradientBoostingRegressor

from farm.canonical import Json
from farm.heuristics.features import Features
from farm.heuristics.landscape import Landscape

# The target is log(loss + this): telling 1.01 from 1.05 matters, and telling 3 from 4 does not.
_RESOLUTION = 0.05
_TREES, _BOOSTS = 48, 120
_MOST_ROWS_PER_TREE = 20_000
_REACH, _NOISE = 4.0, 0.02  # of the interpolation; the reach is a distance between logarithms of sizes


class Teacher:
    def __init__(self, landscape: Landscape, features: Features) -> None:
        self._features = features
        rows, target = features.of_pairs(landscape.contexts), np.log(landscape.loss + _RESOLUTION)
        measured = np.isfinite(target)
        sample = {"bootstrap": True, "max_samples": _MOST_ROWS_PER_TREE} if measured.sum() > _MOST_ROWS_PER_TREE else {}
        self._regressors = [
            ExtraTreesRegressor(_TREES, max_features=0.4, min_samples_leaf=2, random_state=0, **sample),
            HistGradientBoostingRegressor(
                max_iter=_BOOSTS,
                max_features=0.4,
                min_samples_leaf=3,
                max_bins=63,
                early_stopping=False,
                random_state=0,
            ),
        ]
        for regressor in self._regressors:
            regressor.fit(rows[measured], target[measured])
        # Trees extrapolate through features, but blur single configs; interpolating between shapes keeps them apart.
        completed = np.where(measured, target, np.mean(self._regressed(rows), axis=0))
        self.completed = np.exp(completed) - _RESOLUTION
        self._known = self._places(landscape.contexts)
        self._weights = np.linalg.solve(self._likeness(self._known) + _NOISE * np.eye(len(completed)), completed)

    def opinions(self, contexts: Sequence[Json]) -> np.ndarray:
        """[member, shape, config]: predicted losses."""
        interpolated = self._likeness(self._places(contexts)) @ self._weights
        targets = np.array([*self._regressed(self._features.of_pairs(contexts)), interpolated])
        return np.maximum(np.exp(targets) - _RESOLUTION, 0)

    def _regressed(self, rows: np.ndarray) -> list[np.ndarray]:
        flat = rows.reshape(-1, rows.shape[-1])
        return [regressor.predict(flat).reshape(rows.shape[:2]) for regressor in self._regressors]

    def _places(self, contexts: Sequence[Json]) -> np.ndarray:
        return np.arcsinh(self._features.of_shapes(contexts))

    def _likeness(self, places: np.ndarray) -> np.ndarray:
        return 1 + np.exp(-cdist(places, self._known) / _REACH)
