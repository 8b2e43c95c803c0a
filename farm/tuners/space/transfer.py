"""Predicts a config's speed from what related tasks measured, before it is measured for this task."""

from collections.abc import Sequence

import numpy as np

from farm.tuners.space.config import Config, ConfigKey, Context, Group, key_of
from farm.tuners.space.encoding import Encoding
from farm.tuners.space.observations import relative_speeds, subsample

_MAX_GROUPS = 12
_MAX_ROWS_PER_GROUP = 600
_WINNERS_PER_GROUP = 4
_TREES = 16


class TransferModel:
    """Fits two forests over config and context, one for relative speed and one for failure.

    The groups nearest to `context` train them together, so sparse groups fill each other in. `weights` gives each of
    those groups a share by its closeness. `winners` lists their best configs: every group's first, nearest group first,
    then every group's second, and so on.
    """

    def __init__(self, examples: list[Config], context: Context, groups: Sequence[Group], seed: int) -> None:
        from sklearn.ensemble import ExtraTreesRegressor  # takes a second, which a search with no groups can skip

        contexts = [context, *(group.context for group in groups)]
        encoded = Encoding(contexts)(contexts)
        distances = ((encoded[1:] - encoded[0]) ** 2).sum(axis=1)
        nearest = np.argsort(distances, kind="stable")[:_MAX_GROUPS]
        self._contexts = encoded[[0, *(nearest + 1)]]  # this task's, then those of the nearest groups
        closeness = 1 / (distances[nearest] + 0.1)
        self.weights = closeness / closeness.sum()

        rng = np.random.default_rng(seed)
        kept = [subsample(groups[index].observations, _MAX_ROWS_PER_GROUP, rng) for index in nearest]
        self.winners = [rows[rank][0] for rank in range(_WINNERS_PER_GROUP) for rows in kept if rank < len(rows)]
        configs = [config for rows in kept for config, _ in rows]
        # Groups may have varied knobs that are fixed here, and the forests must tell those configs apart.
        self._encoding = Encoding([*examples, *configs])
        inputs = np.hstack([self._encoding(configs), np.repeat(self._contexts[1:], list(map(len, kept)), axis=0)])
        speeds = np.concatenate([relative_speeds(rows) for rows in kept])
        failed = np.isnan(speeds)
        self._speed = ExtraTreesRegressor(_TREES, random_state=seed).fit(inputs[~failed], speeds[~failed])
        self._failure = ExtraTreesRegressor(_TREES, random_state=seed).fit(inputs, failed)
        self._predictions: dict[ConfigKey, np.ndarray] = {}

    def predict(self, configs: list[Config]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Returns each config's relative speed here, that in each group (a column each), and its chance to fail here.

        The speed here is the mean of two estimates: the forest's for this context, and the weighted mean over the
        groups.
        """
        keys = [key_of(config) for config in configs]
        if new := {key: config for key, config in zip(keys, configs, strict=True) if key not in self._predictions}:
            features = self._encoding(list(new.values()))
            inputs = [np.hstack([features, np.tile(context, (len(new), 1))]) for context in self._contexts]
            speeds = self._speed.predict(np.vstack(inputs)).reshape(len(inputs), -1).T
            self._predictions.update(zip(new, np.column_stack([speeds, self._failure.predict(inputs[0])]), strict=True))
        rows = np.array([self._predictions[key] for key in keys])
        here, by_group, failure_chance = rows[:, 0], rows[:, 1:-1], rows[:, -1]
        return (here + by_group @ self.weights) / 2, by_group, failure_chance
