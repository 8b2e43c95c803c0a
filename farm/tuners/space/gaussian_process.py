"""Gaussian-process regression that fits a hundred points in milliseconds.

scikit-learn's has no priors on its hyperparameters, without which a few dozen points overfit.
"""

from dataclasses import dataclass

import numpy as np
from scipy.linalg import cho_solve, cholesky, solve_triangular
from scipy.optimize import minimize
from scipy.spatial.distance import cdist

_OFFSET = 0.1  # variance of the constant term
_NOISE = 0.01  # the expected standard deviation of a measurement
_DOUBT = 1.3  # widens draws, since a process fitted to the points that it chose is too sure of itself


@dataclass(frozen=True)
class Points:
    """One row per config.

    The modelled value is `guess`, plus a linear function of `hints`, plus a smooth function of `features`. Columns of
    `features` with the same number in `blocks` share a length scale.
    """

    features: np.ndarray
    blocks: np.ndarray
    hints: np.ndarray
    guess: np.ndarray

    def __getitem__(self, rows: np.ndarray | slice) -> "Points":
        return Points(self.features[rows], self.blocks, self.hints[rows], self.guess[rows])


class GaussianProcess:
    """A Matérn 3/2 kernel and a linear one, fitted by maximum a posteriori.

    `amplitude` is the expected standard deviation of the smooth part.
    """

    def __init__(self, points: Points, values: np.ndarray, *, amplitude: float) -> None:
        parameters = np.exp(_fit(points, values - points.guess, amplitude))
        self._scales = np.sqrt(parameters[points.blocks])
        self._smooth, self._linear, self._noise = parameters[-3:]
        self.condition(points, values)

    def condition(self, points: Points, values: np.ndarray) -> None:
        """Predict from these data instead, with the hyperparameters as they were fitted."""
        self._points = points
        self._factor = cholesky(self._kernel(points, points) + self._noise * np.eye(len(values)), lower=True)
        self._whitened = solve_triangular(self._factor, values - points.guess, lower=True)

    def scaled(self, points: Points) -> np.ndarray:
        """The features in units of their length scales, so that a knob without effect adds no distance."""
        return points.features * self._scales

    def predict(self, points: Points) -> tuple[np.ndarray, np.ndarray]:
        """The mean and standard deviation of a measurement at each point."""
        explained = self._explained(points)
        prior = self._smooth + self._linear * (points.hints**2).sum(axis=1) + _OFFSET
        variance = np.maximum(prior - (explained**2).sum(axis=0), 0) + self._noise
        return points.guess + self._whitened @ explained, np.sqrt(variance)

    def sample(self, points: Points, count: int, rng: np.random.Generator) -> np.ndarray:
        """`count` joint draws of measurements, a column each, in mirrored pairs."""
        explained = self._explained(points)
        covariance = self._kernel(points, points) - explained.T @ explained + self._noise * np.eye(len(points.guess))
        draws = _DOUBT * cholesky(covariance, lower=True) @ rng.standard_normal((len(covariance), count // 2))
        return (points.guess + self._whitened @ explained)[:, None] + np.hstack([draws, -draws])

    def _explained(self, points: Points) -> np.ndarray:
        return solve_triangular(self._factor, self._kernel(self._points, points), lower=True, check_finite=False)

    def _kernel(self, left: Points, right: Points) -> np.ndarray:
        matern, _ = _matern(cdist(self.scaled(left), self.scaled(right), "sqeuclidean"))
        return self._smooth * matern + self._linear * left.hints @ right.hints.T + _OFFSET


def _fit(points: Points, residuals: np.ndarray, amplitude: float) -> np.ndarray:
    """Logarithms of each block's inverse squared length scale, then of the smooth, linear and noise variances."""
    parts = [points.features[:, points.blocks == block] for block in range(points.blocks.max() + 1)]
    prior = np.log([*[1.0] * len(parts), amplitude**2, 1.0, _NOISE**2])
    prior_spread = np.array([*[1.4] * len(parts), 1.4, 1.4, 1.0])
    if len(residuals) < 3:
        return prior
    distances = np.stack([cdist(part, part, "sqeuclidean").ravel() for part in parts])
    gram = points.hints @ points.hints.T
    identity = np.eye(len(gram))

    def loss_and_gradient(logarithms: np.ndarray) -> tuple[float, np.ndarray]:
        parameters = np.exp(logarithms)
        smooth, linear, noise = parameters[-3:]
        matern, slope = _matern((parameters[:-3] @ distances).reshape(gram.shape))
        factor = cholesky(smooth * matern + linear * gram + noise * identity + _OFFSET, lower=True)
        inverse = cho_solve((factor, True), identity, check_finite=False)
        weights = inverse @ residuals
        by_kernel = (inverse - np.outer(weights, weights)) / 2
        by_scales = smooth * (distances @ (by_kernel * slope).ravel())
        gradient = np.array([*by_scales, np.vdot(by_kernel, matern), np.vdot(by_kernel, gram), by_kernel.trace()])
        surprise = (logarithms - prior) / prior_spread
        loss = (residuals @ weights + surprise @ surprise) / 2 + np.log(factor.diagonal()).sum()
        return loss, gradient * parameters + surprise / prior_spread

    bounds = [(centre - 8, centre + 8) for centre in prior]  # these keep the kernel matrix positive definite
    options = {"maxfun": 20, "ftol": 1e-3}
    return minimize(loss_and_gradient, prior, jac=True, method="L-BFGS-B", bounds=bounds, options=options).x


def _matern(squared_distance: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The kernel, and its derivative by the squared distance."""
    distance = np.sqrt(3 * squared_distance)
    decay = np.exp(-distance)
    return (1 + distance) * decay, -1.5 * decay
