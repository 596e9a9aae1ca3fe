"""Temperature and bias calibration, which turns per-class errors into probabilities."""

from dataclasses import dataclass

import numpy as np

MIN_PROBABILITY = 1e-15  # Probabilities are clipped to this value, so that their logarithms are finite.
_PRIOR_PRECISION = 1.0  # A unit Gaussian prior keeps the fit stable on a few labeled rows.
_MAX_MARGIN = 1e3  # Keeps the loss finite when a class has an infinite error.


@dataclass(frozen=True)
class Calibration:
    """The map from errors to probabilities: softmax(−(errors + bias) / temperature)."""

    temperature: float
    bias: np.ndarray | float = 0.0

    def compute_probabilities(self, errors: np.ndarray) -> np.ndarray:
        """Return the probabilities for `errors` (rows, classes)."""
        errors = errors + self.bias
        weights = np.exp((errors.min(1, keepdims=True) - errors) / self.temperature)
        return weights / weights.sum(1, keepdims=True)

    def fit(self, errors: np.ndarray, y_true: np.ndarray, weights: np.ndarray | None = None) -> Calibration:
        """Return the maximum a posteriori calibration for class indices `y_true`, with a prior centered on this one."""
        from scipy.optimize import minimize
        from scipy.special import log_softmax

        margins = np.minimum((errors - errors.min(1, keepdims=True)) / self.temperature, _MAX_MARGIN)
        row_weights = np.ones((len(y_true), 1)) if weights is None else weights[:, None]
        targets = row_weights * (np.arange(errors.shape[1]) == y_true[:, None])

        def compute_loss_and_gradient(parameters: np.ndarray) -> tuple[float, np.ndarray]:
            """`parameters` holds the logarithm of the margins' scale, followed by one bias per class."""
            scaled_margins = margins * np.exp(parameters[0])
            log_probabilities = log_softmax(-scaled_margins - parameters[1:], axis=1)
            residuals = targets - row_weights * np.exp(log_probabilities)
            gradient = np.append((residuals * scaled_margins).sum(), residuals.sum(0))
            prior_gradient = _PRIOR_PRECISION * parameters
            return prior_gradient @ parameters / 2 - (log_probabilities * targets).sum(), gradient + prior_gradient

        optimum = minimize(compute_loss_and_gradient, np.zeros(1 + errors.shape[1]), jac=True, method="L-BFGS-B").x
        temperature = self.temperature / float(np.exp(optimum[0]))
        return Calibration(temperature, optimum[1:] * temperature)


def compute_negative_log_likelihood(probabilities: np.ndarray) -> np.ndarray:
    """Return −log p: the errors that a temperature of 1 maps to `probabilities`."""
    return np.asarray(-np.log(np.maximum(probabilities, MIN_PROBABILITY)))
