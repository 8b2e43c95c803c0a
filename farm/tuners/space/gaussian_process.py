"""Implements Gaussian-process regression that fits a hundred points in milliseconds.

scikit-learn's has no priors on its hyperparameters, and without them a few dozen points overfit.
"""

from dataclasses import dataclass

import numpy as np
from scipy.linalg import cho_solve, cholesky, solve_triangular
from scipy.optimize import minimize
from scipy.spatial.distance import cdist

_CONSTANT_VARIANCE = 0.1  # the variance of the kernel's constant term
_PRIOR_NOISE = 0.01  # the expected standard deviation of a measurement
_SAMPLE_INFLATION = 1.3  # widens samples, since a process fitted to the points that it chose is overconfident


@dataclass(frozen=True)
class ProcessInputs:
    """Holds the inputs of a Gaussian process, with one row for each config.

    The modelled value is `prior_mean`, plus a linear function of `linear_features`, plus a smooth function of
    `features`. Columns of `features` that have the same number in `blocks` share a length scale.
    """

    features: np.ndarray
    blocks: np.ndarray
    linear_features: np.ndarray
    prior_mean: np.ndarray

    def __getitem__(self, rows: np.ndarray | slice) -> "ProcessInputs":
        return ProcessInputs(self.features[rows], self.blocks, self.linear_features[rows], self.prior_mean[rows])


class GaussianProcess:
    """Models values with the sum of a Matérn 3/2 kernel, a linear kernel, a constant and Gaussian noise.

    The Matérn kernel has a length scale for each block of features (automatic relevance determination). The
    hyperparameters are maximum a posteriori estimates. `amplitude` is the expected standard deviation of the smooth
    part.
    """

    def __init__(self, inputs: ProcessInputs, values: np.ndarray, *, amplitude: float) -> None:
        parameters = np.exp(_fit_hyperparameters(inputs, values - inputs.prior_mean, amplitude))
        self._scales = np.sqrt(parameters[inputs.blocks])
        self._smooth_variance, self._linear_variance, self._noise_variance = parameters[-3:]
        self.condition(inputs, values)

    def condition(self, inputs: ProcessInputs, values: np.ndarray) -> None:
        """Replaces the data that predictions are conditioned on, and keeps the fitted hyperparameters."""
        self._inputs = inputs
        covariance = self._kernel(inputs, inputs) + self._noise_variance * np.eye(len(values))
        self._cholesky = cholesky(covariance, lower=True)
        self._whitened_residuals = solve_triangular(self._cholesky, values - inputs.prior_mean, lower=True)

    def scaled(self, inputs: ProcessInputs) -> np.ndarray:
        """Returns the features in units of their length scales, so that a knob without effect adds no distance."""
        return inputs.features * self._scales

    def predict(self, inputs: ProcessInputs) -> tuple[np.ndarray, np.ndarray]:
        """Returns the posterior mean and standard deviation of a measurement at each input, noise included."""
        cross = self._whitened_covariance(inputs)
        linear = self._linear_variance * (inputs.linear_features**2).sum(axis=1)
        prior = self._smooth_variance + linear + _CONSTANT_VARIANCE
        variance = np.maximum(prior - (cross**2).sum(axis=0), 0) + self._noise_variance
        return inputs.prior_mean + self._whitened_residuals @ cross, np.sqrt(variance)

    def sample(self, inputs: ProcessInputs, count: int, rng: np.random.Generator) -> np.ndarray:
        """Returns `count` joint posterior samples of the measurements, a column each.

        They come in antithetic pairs, mirrored about the mean, which lowers the variance of an average over them.
        """
        cross = self._whitened_covariance(inputs)
        noise = self._noise_variance * np.eye(len(inputs.prior_mean))
        factor = cholesky(self._kernel(inputs, inputs) - cross.T @ cross + noise, lower=True)
        draws = _SAMPLE_INFLATION * factor @ rng.standard_normal((len(factor), count // 2))
        return (inputs.prior_mean + self._whitened_residuals @ cross)[:, None] + np.hstack([draws, -draws])

    def _whitened_covariance(self, inputs: ProcessInputs) -> np.ndarray:
        """Returns inverse(L) @ K(data, inputs), where L is the Cholesky factor of the data's covariance."""
        return solve_triangular(self._cholesky, self._kernel(self._inputs, inputs), lower=True, check_finite=False)

    def _kernel(self, left: ProcessInputs, right: ProcessInputs) -> np.ndarray:
        matern, _ = _matern(cdist(self.scaled(left), self.scaled(right), "sqeuclidean"))
        linear = self._linear_variance * left.linear_features @ right.linear_features.T
        return self._smooth_variance * matern + linear + _CONSTANT_VARIANCE


def _fit_hyperparameters(inputs: ProcessInputs, residuals: np.ndarray, amplitude: float) -> np.ndarray:
    """Returns the logarithms of the most probable hyperparameters, under log-normal priors.

    They are each block's inverse squared length scale, and then the smooth, linear and noise variances. With fewer than
    three observations they are the priors' centres.
    """
    parts = [inputs.features[:, inputs.blocks == block] for block in range(inputs.blocks.max() + 1)]
    prior = np.log([*[1.0] * len(parts), amplitude**2, 1.0, _PRIOR_NOISE**2])
    prior_deviation = np.array([*[1.4] * len(parts), 1.4, 1.4, 1.0])
    if len(residuals) < 3:
        return prior
    distances = np.stack([cdist(part, part, "sqeuclidean").ravel() for part in parts])
    gram = inputs.linear_features @ inputs.linear_features.T
    identity = np.eye(len(gram))

    def loss_and_gradient(logarithms: np.ndarray) -> tuple[float, np.ndarray]:
        """Returns the negative log posterior, up to a constant, and its gradient with respect to `logarithms`."""
        parameters = np.exp(logarithms)
        smooth, linear, noise = parameters[-3:]
        matern, slope = _matern((parameters[:-3] @ distances).reshape(gram.shape))
        factor = cholesky(smooth * matern + linear * gram + noise * identity + _CONSTANT_VARIANCE, lower=True)
        inverse = cho_solve((factor, True), identity, check_finite=False)
        weights = inverse @ residuals
        # The gradient with respect to the covariance matrix, and from it, by the chain rule, to each parameter.
        kernel_gradient = (inverse - np.outer(weights, weights)) / 2
        scale_gradients = smooth * (distances @ (kernel_gradient * slope).ravel())
        variance_gradients = np.vdot(kernel_gradient, matern), np.vdot(kernel_gradient, gram), kernel_gradient.trace()
        gradient = np.array([*scale_gradients, *variance_gradients])
        z_scores = (logarithms - prior) / prior_deviation
        loss = (residuals @ weights + z_scores @ z_scores) / 2 + np.log(factor.diagonal()).sum()
        return loss, gradient * parameters + z_scores / prior_deviation

    bounds = [(centre - 8, centre + 8) for centre in prior]  # these keep the kernel matrix positive definite
    options = {"maxfun": 20, "ftol": 1e-3}
    return minimize(loss_and_gradient, prior, jac=True, method="L-BFGS-B", bounds=bounds, options=options).x


def _matern(squared_distance: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the Matérn 3/2 kernel, and its derivative with respect to the squared distance."""
    distance = np.sqrt(3 * squared_distance)
    decay = np.exp(-distance)
    return (1 + distance) * decay, -1.5 * decay
