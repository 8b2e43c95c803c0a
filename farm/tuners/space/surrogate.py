"""Chooses the next batch by Bayesian optimisation: the configs expected to improve most on the best so far."""

from collections.abc import Sequence

import numpy as np
from scipy.special import ndtr
from threadpoolctl import ThreadpoolController

from farm.tuners.space.batches import exploring_rows, improving_rows
from farm.tuners.space.config import Config, Context, Group, Observation
from farm.tuners.space.encoding import Encoding
from farm.tuners.space.gaussian_process import GaussianProcess, ProcessInputs
from farm.tuners.space.observations import relative_speeds, subsample
from farm.tuners.space.transfer import TransferModel

_EXPLORE_AFTER = 32  # a search that has related groups explores only once it has this many observations
_EXPLORING_SHARE = 1 / 3  # of each batch
_MAX_FITTED = 192  # observations; the cost of a fit grows with the cube of their number
_SHORTLIST = 256  # candidates that are sampled jointly
_DRAWS = 512  # Monte Carlo samples
_THREADS = ThreadpoolController()


class Surrogate:
    """Models relative speed and failure with a Gaussian process each, and picks batches with them.

    What the related groups predict is the prior mean of both. `examples` are configs that show which values the knobs
    take.
    """

    def __init__(self, examples: list[Config], context: Context, related: Sequence[Group], seed: int) -> None:
        self._encoding = Encoding(examples)
        self._transfer = TransferModel(examples, context, related, seed) if related else None
        self.related_winners = self._transfer.winners if self._transfer else []

    @_THREADS.wrap(limits=1)  # the matrices are small, and the other cores may be timing kernels
    def choose(
        self, candidates: list[Config], count: int, observations: list[Observation], pending: list[Config], seed: int
    ) -> list[Config]:
        """Returns `count` of the candidates: most for their expected improvement, and about a third to explore.

        Both criteria are weighted by the chance that a config runs. `pending` configs are being measured, so the batch
        is chosen to improve on what they may turn out to be.
        """
        rng = np.random.default_rng(seed)
        observations = subsample(observations, _MAX_FITTED, rng)
        speeds = relative_speeds(observations)
        any_ran = not np.isnan(speeds).all()
        configs = [*(config for config, _ in observations), *pending, *candidates]
        # Rows up to `seen` are observed, those from there up to `tried` are pending, and the rest are candidates.
        seen, tried = len(observations), len(observations) + len(pending)

        inputs, prior_failure = self._inputs(configs)
        model = self._speed_model(inputs[:seen], speeds)
        success = self._chance_of_success(inputs, prior_failure, np.isnan(speeds))
        mean, deviation = model.predict(inputs)

        exploring: list[int] = []
        if not self._transfer or seen >= _EXPLORE_AFTER:
            positions, upper_bound = model.scaled(inputs), success * (mean + deviation)
            exploring_count = int(count * _EXPLORING_SHARE + rng.random())
            picked = exploring_rows(positions[tried:], positions[:tried], upper_bound[tried:], exploring_count)
            exploring = [tried + row for row in picked]

        # Shortlist by each candidate's own expected improvement, then pick jointly from posterior samples.
        best = 1.0 if any_ran else 0.0
        improvement = success * _expected_improvement(mean, deviation, best)
        free = np.setdiff1d(np.arange(tried, len(configs)), exploring)
        shortlist = free[np.argsort(-improvement[free], kind="stable")[: max(_SHORTLIST, 2 * count)]]
        rows = np.array([*shortlist, *range(seen, tried), *exploring])
        draws = model.sample(inputs[rows], _DRAWS, rng)
        draws[rng.random(draws.shape) > success[rows, None]] = 0  # a failure has no speed
        to_beat = draws[len(shortlist) :].max(axis=0, initial=best)
        improving = shortlist[improving_rows(draws[: len(shortlist)], to_beat, count - len(exploring))]
        return [configs[row] for row in (*improving, *exploring)]

    def _inputs(self, configs: list[Config]) -> tuple[ProcessInputs, np.ndarray]:
        """Returns the configs as inputs of the speed model, and each one's chance to fail according to the groups."""
        features, blocks = self._encoding(configs), self._encoding.blocks
        if not self._transfer:
            inputs = ProcessInputs(features, blocks, features[:, :0], prior_mean=np.full(len(configs), 0.3))
            return inputs, np.zeros(len(configs))
        expected, by_group, prior_failure = self._transfer.predict(configs)
        weights = np.sqrt(self._transfer.weights)
        # The linear part learns which groups this one resembles; the smooth part, that configs which were alike
        # elsewhere are alike here.
        linear_features = np.column_stack([0.5 * weights * (by_group - expected[:, None]), 0.2 * expected])
        features = np.hstack([features, weights * by_group])
        blocks = np.concatenate([blocks, np.full(len(weights), blocks.max() + 1)])
        return ProcessInputs(features, blocks, linear_features, expected), prior_failure

    def _speed_model(self, seen: ProcessInputs, speeds: np.ndarray) -> GaussianProcess:
        """Fits the process of relative speed to the configs that ran. A NaN in `speeds` is a failure."""
        failed = np.isnan(speeds)
        model = GaussianProcess(seen[~failed], speeds[~failed], amplitude=0.1 if self._transfer else 0.25)
        if failed.any():
            # If failures were left out, the search would keep trying their neighbours. If they counted as slow, they
            # would hide the best configs, which often lie just inside a resource limit. So each counts as one
            # standard deviation slower than predicted.
            mean, deviation = model.predict(seen)
            model.condition(seen, np.where(failed, np.clip(mean - deviation, 0, 0.9), speeds))
        return model

    def _chance_of_success(self, inputs: ProcessInputs, prior_failure: np.ndarray, failed: np.ndarray) -> np.ndarray:
        """Returns each input's probability of running. `failed` has the outcomes of the first inputs.

        It regresses failure, as 0 or 1, on the knobs, and takes the posterior probability of a value below one half.
        The result is never zero, since what failed elsewhere may run here.
        """
        if not failed.any():
            return np.maximum(1 - prior_failure, 0.05)
        knobs = inputs.features[:, : len(self._encoding.blocks)]
        failure_inputs = ProcessInputs(knobs, self._encoding.blocks, 0.2 * (knobs - 0.5), prior_failure)
        model = GaussianProcess(failure_inputs[: len(failed)], failed.astype(float), amplitude=0.3)
        mean, deviation = model.predict(failure_inputs)
        return np.maximum(ndtr((0.5 - mean) / deviation), 0.01)


def _expected_improvement(mean: np.ndarray, deviation: np.ndarray, best: float) -> np.ndarray:
    """Returns E[max(X - best, 0)] for a normally distributed X."""
    z_score = (mean - best) / deviation
    return deviation * (z_score * ndtr(z_score) + np.exp(-(z_score**2) / 2) / np.sqrt(2 * np.pi))
