"""Chooses the batch that is expected to improve most on the best time so far."""

from collections.abc import Sequence

import numpy as np
from scipy.special import ndtr
from threadpoolctl import ThreadpoolController

from farm.tuners.space.batches import improve, scout
from farm.tuners.space.config import Config, Context, Group, Observation
from farm.tuners.space.encoding import Encoding
from farm.tuners.space.gaussian_process import GaussianProcess, Points
from farm.tuners.space.observations import relative_speeds, thin
from farm.tuners.space.transfer import Transfer

_TRUSTING = 32  # observations before a warm search sends scouts too
_SCOUT_SHARE = 1 / 3
_FITTED = 192  # observations; the cost of a fit grows with their cube
_SHORTLIST = 256
_DRAWS = 512
_THREADS = ThreadpoolController()


class Surrogate:
    """Two Gaussian processes, of relative speed and of failure, on top of what related groups predict.

    `examples` are configs that show which values the knobs take.
    """

    def __init__(self, examples: list[Config], context: Context, related: Sequence[Group], seed: int) -> None:
        self._encoding = Encoding(examples)
        self._transfer = Transfer(examples, context, related, seed) if related else None
        self.related_winners = self._transfer.winners if self._transfer else []

    @_THREADS.wrap(limits=1)  # the matrices are small, and the other cores may be timing kernels
    def choose(
        self, candidates: list[Config], count: int, observations: list[Observation], pending: list[Config], seed: int
    ) -> list[Config]:
        rng = np.random.default_rng(seed)
        observations = thin(observations, _FITTED, rng)
        speeds = relative_speeds(observations)
        any_ran = not np.isnan(speeds).all()
        configs = [*(config for config, _ in observations), *pending, *candidates]
        seen, tried = len(observations), len(observations) + len(pending)

        points, risk = self._describe(configs)
        model = self._speed_model(points[:seen], speeds)
        success = self._chance_of_success(points, risk, np.isnan(speeds))
        mean, spread = model.predict(points)

        scouts: list[int] = []
        if not self._transfer or seen >= _TRUSTING:
            places, hope = model.scaled(points), success * (mean + spread)
            scout_count = int(count * _SCOUT_SHARE + rng.random())
            scouts = [tried + row for row in scout(places[tried:], places[:tried], hope[tried:], scout_count)]

        best = 1.0 if any_ran else 0.0
        promise = success * _expected_improvement(mean, spread, best)
        free = np.setdiff1d(np.arange(tried, len(configs)), scouts)
        shortlist = free[np.argsort(-promise[free], kind="stable")[: max(_SHORTLIST, 2 * count)]]
        rows = np.array([*shortlist, *range(seen, tried), *scouts])
        draws = model.sample(points[rows], _DRAWS, rng)
        draws[rng.random(draws.shape) > success[rows, None]] = 0
        to_beat = draws[len(shortlist) :].max(axis=0, initial=best)
        improvers = shortlist[improve(draws[: len(shortlist)], to_beat, count - len(scouts))]
        return [configs[row] for row in (*improvers, *scouts)]

    def _describe(self, configs: list[Config]) -> tuple[Points, np.ndarray]:
        """The configs as the speed model sees them, and the chance of failure that related groups give them."""
        features, blocks = self._encoding(configs), self._encoding.blocks
        if not self._transfer:
            return Points(features, blocks, features[:, :0], np.full(len(configs), 0.3)), np.zeros(len(configs))
        expected, by_group, risk = self._transfer.predict(configs)
        weights = np.sqrt(self._transfer.weights)
        # The linear part learns which groups this one resembles; the smooth part, that configs which were alike
        # elsewhere are alike here.
        hints = np.column_stack([0.5 * weights * (by_group - expected[:, None]), 0.2 * expected])
        features = np.hstack([features, weights * by_group])
        blocks = np.concatenate([blocks, np.full(len(weights), blocks.max() + 1)])
        return Points(features, blocks, hints, expected), risk

    def _speed_model(self, seen: Points, speeds: np.ndarray) -> GaussianProcess:
        failed = np.isnan(speeds)
        model = GaussianProcess(seen[~failed], speeds[~failed], amplitude=0.1 if self._transfer else 0.25)
        if failed.any():
            # Left out, failures would stay tempting for ever; taken as slow, they would hide the best configs, which
            # often lie just inside a resource limit. So they count as mild disappointments.
            mean, spread = model.predict(seen)
            model.condition(seen, np.where(failed, np.clip(mean - spread, 0, 0.9), speeds))
        return model

    def _chance_of_success(self, points: Points, risk: np.ndarray, failed: np.ndarray) -> np.ndarray:
        """For all points, the first of which were observed. Never zero: what failed elsewhere may run here."""
        if not failed.any():
            return np.maximum(1 - risk, 0.05)
        knobs = points.features[:, : len(self._encoding.blocks)]
        risks = Points(knobs, self._encoding.blocks, 0.2 * (knobs - 0.5), risk)
        mean, spread = GaussianProcess(risks[: len(failed)], failed.astype(float), amplitude=0.3).predict(risks)
        return np.maximum(ndtr((0.5 - mean) / spread), 0.01)


def _expected_improvement(mean: np.ndarray, spread: np.ndarray, best: float) -> np.ndarray:
    score = (mean - best) / spread
    return spread * (score * ndtr(score) + np.exp(-(score**2) / 2) / np.sqrt(2 * np.pi))
