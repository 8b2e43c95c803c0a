"""What related tasks say about a config before it is measured here."""

from collections.abc import Sequence

import numpy as np

from farm.tuners.space.config import Config, ConfigKey, Context, Group, key_of
from farm.tuners.space.encoding import Encoding
from farm.tuners.space.observations import relative_speeds, thin

_GROUPS = 12
_ROWS = 600  # per group
_WINNERS = 4  # per group
_TREES = 16


class Transfer:
    """Forests over config and context. The nearest groups train them together, so sparse ones fill each other in."""

    def __init__(self, examples: list[Config], context: Context, groups: Sequence[Group], seed: int) -> None:
        from sklearn.ensemble import ExtraTreesRegressor  # a second that cold searches need not spend

        contexts = [context, *(group.context for group in groups)]
        encoded = Encoding(contexts)(contexts)
        distances = ((encoded[1:] - encoded[0]) ** 2).sum(axis=1)
        nearest = np.argsort(distances, kind="stable")[:_GROUPS]
        self._contexts = encoded[[0, *(nearest + 1)]]
        closeness = 1 / (distances[nearest] + 0.1)
        self.weights = closeness / closeness.sum()

        rng = np.random.default_rng(seed)
        kept = [thin(groups[index].observations, _ROWS, rng) for index in nearest]
        self.winners = [rows[rank][0] for rank in range(_WINNERS) for rows in kept if rank < len(rows)]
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
        """The relative speed expected here, that in each group (a column each), and the chance of failing here."""
        keys = [key_of(config) for config in configs]
        if new := {key: config for key, config in zip(keys, configs, strict=True) if key not in self._predictions}:
            features = self._encoding(list(new.values()))
            inputs = [np.hstack([features, np.tile(context, (len(new), 1))]) for context in self._contexts]
            speeds = self._speed.predict(np.vstack(inputs)).reshape(len(inputs), -1).T
            self._predictions.update(zip(new, np.column_stack([speeds, self._failure.predict(inputs[0])]), strict=True))
        rows = np.array([self._predictions[key] for key in keys])
        here, by_group, risk = rows[:, 0], rows[:, 1:-1], rows[:, -1]
        return (here + by_group @ self.weights) / 2, by_group, risk
