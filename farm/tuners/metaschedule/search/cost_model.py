"""Ranks schedules that have not been built, from MetaSchedule's features of those that have."""

import sys
from functools import cache
from typing import Any

import numpy as np
from tvm.s_tir import Schedule
from tvm.s_tir import meta_schedule as ms

_MIN_SAMPLES = 16
_GROWTH = 1.25  # it is trained again when the samples have grown by this factor
_ROUNDS = 30
_BOOSTER = {"max_depth": 4, "eta": 0.25, "colsample_bynode": 0.3, "max_bin": 16, "min_child_weight": 0.2, "nthread": 1}


class CostModel:
    """Predicts a schedule's speed with a small XGBoost model.

    Stock XGBModel trains for up to 10,000 rounds on every batch, which takes longer than building the batch.
    """

    def __init__(self, context: ms.TuneContext) -> None:
        self._context, self._extractor = context, ms.feature_extractor.PerStoreFeature()
        self._features: list[np.ndarray] = []
        self._speeds: list[float] = []
        self._booster: Any = None
        self._trained_on = 0

    @property
    def is_ready(self) -> bool:
        return self._booster is not None

    def features(self, sch: Schedule) -> np.ndarray | None:
        """Returns the schedule's feature vector, or None if TVM cannot extract one.

        TVM gives a row for each store. The vector joins the row with the most arithmetic to the maximum over all rows.
        """
        try:
            (rows,) = self._extractor.extract_from(self._context, [ms.MeasureCandidate(sch, [])])
            rows = rows.numpy()
            return np.concatenate([rows[rows[:, :7].sum(1).argmax()], rows.max(0)])
        except Exception:  # it lowers the schedule, and a function may have no store
            return None

    def add(self, features: np.ndarray, microseconds: float | None) -> None:
        """Adds a training sample. A candidate that failed has no time, and counts as having no speed."""
        self._features.append(features)
        self._speeds.append(1 / microseconds if microseconds else 0.0)

    def train_if_due(self) -> None:
        if len(self._speeds) < max(_MIN_SAMPLES, _GROWTH * self._trained_on) or not any(self._speeds):
            return
        xgboost = _xgboost()
        speeds = np.array(self._speeds) / max(self._speeds)
        samples = xgboost.DMatrix(np.stack(self._features), speeds, weight=speeds + 0.2, nthread=1)
        self._booster, self._trained_on = xgboost.train(_BOOSTER, samples, _ROUNDS), len(speeds)

    def predict(self, features: list[np.ndarray]) -> np.ndarray:
        """Returns each schedule's predicted speed, as a share of the best that it was trained on."""
        return np.asarray(self._booster.inplace_predict(np.stack(features)))


@cache
def _xgboost() -> Any:
    """Imports XGBoost late, and without sklearn and pandas, which would leave the builders idle for two seconds."""
    hidden = [name for name in ("sklearn", "pandas") if name not in sys.modules]
    sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]
    try:
        import xgboost
    finally:
        for name in hidden:
            del sys.modules[name]
    return xgboost
