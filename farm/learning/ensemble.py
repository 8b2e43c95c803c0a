"""Predicts the loss (the logarithm of the slowdown) of any config at any shape, with an ensemble of regressors.

The ensemble is too slow to ship, so `distill` grows a small decision tree on its predictions.
"""

from collections.abc import Sequence

import numpy as np
import scipy.linalg
from sklearn.ensemble import ExtraTreesRegressor, HistGradientBoostingRegressor

from farm.canonical import Json
from farm.learning.features import FeatureBuilder
from farm.learning.slowdowns import SlowdownMatrix

# The regression target is log(loss + this), since a slowdown of 1.01 against 1.05 matters, and 3 against 4 does not.
_LOSS_OFFSET = 0.05
_TREES, _BOOSTING_ROUNDS = 48, 120
_MAX_ROWS_PER_TREE, _MAX_CENTRES = 20_000, 3000
_RIDGE = 0.01  # the strength of the regularisation
_CHUNK_ROWS = 256  # rows predicted at once, which bounds the size of the kernel matrix


class Ensemble:
    """Fits extra trees, gradient boosting and kernel ridge regression to the measured entries of a matrix.

    The members' predictions are kept apart, because their disagreement stands for the uncertainty. `imputed_loss` is
    the matrix with each missing entry replaced by their mean.
    """

    def __init__(self, matrix: SlowdownMatrix, features: FeatureBuilder) -> None:
        self._features = features
        rows, target = features.pair_features(matrix.contexts), np.log(matrix.loss + _LOSS_OFFSET)
        measured = np.isfinite(target)
        is_large = measured.sum() > _MAX_ROWS_PER_TREE
        sample = {"bootstrap": True, "max_samples": _MAX_ROWS_PER_TREE} if is_large else {}
        common = {"max_features": 0.4, "random_state": 0}
        self._members = [
            ExtraTreesRegressor(_TREES, min_samples_leaf=2, **common, **sample),
            HistGradientBoostingRegressor(
                max_iter=_BOOSTING_ROUNDS, min_samples_leaf=3, max_bins=63, early_stopping=False, **common
            ),
            _KernelRidge(),
        ]
        for member in self._members:
            member.fit(rows[measured], target[measured])
        self.imputed_loss = matrix.loss
        if not measured.all():
            self.imputed_loss = np.where(measured, matrix.loss, self.predict(matrix.contexts).mean(axis=0))

    def predict(self, contexts: Sequence[Json]) -> np.ndarray:
        """Returns the predicted losses, indexed by [member, shape, config]."""
        rows = self._features.pair_features(contexts)
        targets = [member.predict(rows.reshape(-1, rows.shape[-1])).reshape(rows.shape[:2]) for member in self._members]
        return np.maximum(np.exp(targets) - _LOSS_OFFSET, 0)


class _KernelRidge:
    """Fits kernel ridge regression to a random subset of the rows, the centres.

    It is smooth where trees are piecewise constant, so it errs at other shapes than they do. It predicts in single
    precision, which is much faster.
    """

    def fit(self, rows: np.ndarray, target: np.ndarray) -> None:
        kept = np.random.default_rng(0).permutation(len(rows))[:_MAX_CENTRES]
        self._mean, deviation = rows.mean(axis=0), rows.std(axis=0)
        # Standardise each feature that varies, then scale all so that two rows are typically at a distance of 2.
        varies = deviation > 1e-4
        self._scale = np.where(varies, deviation, 1) * (max(1, int(varies.sum())) / 2) ** 0.5
        self._centres, self._intercept = (rows[kept] - self._mean) / self._scale, target.mean()
        system = self._kernel(rows[kept]) + _RIDGE * np.eye(len(kept))
        self._weights = scipy.linalg.solve(system, target[kept] - self._intercept, assume_a="sym").astype(np.float32)

    def predict(self, rows: np.ndarray) -> np.ndarray:
        chunks = (rows[start : start + _CHUNK_ROWS] for start in range(0, len(rows), _CHUNK_ROWS))
        return np.asarray(self._intercept + np.concatenate([self._kernel(chunk) @ self._weights for chunk in chunks]))

    def _kernel(self, rows: np.ndarray) -> np.ndarray:
        """Returns the Matérn 3/2 kernel between each row and each centre."""
        points = (rows - self._mean) / self._scale
        squared = (points**2).sum(axis=1)[:, None] + (self._centres**2).sum(axis=1) - 2 * points @ self._centres.T
        distances = np.sqrt(np.maximum(squared, 0))
        return np.asarray((1 + distances) * np.exp(-distances))
