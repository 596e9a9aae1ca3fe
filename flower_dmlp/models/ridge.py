"""Empirical Bayes selection of the ridge penalty λ of a linear model on whitened features F.

A direction whose variance was e before whitening (`variances`) has a weight with prior variance e / λ. The loss's
`curvature` h, the sum of p (1 − p) over rows in classification, is about equal in all whitened directions.
A `gradient` is g = Fᵀr for residuals r, and has shape (outputs, directions).
"""

import numpy as np

RIDGE_GRID = np.logspace(-4, 8, 97)  # Eight values a decade. The largest in effect removes the weights.
_VARIANCE_POWERS = (1, 0.75, 1.25, 1.5)  # A higher power favors smoother functions. Ties go to the first.
_MAX_UPDATE_FACTOR = 10  # Damps the fixed-point iteration.


def select_ridge(gradient: np.ndarray, variances: np.ndarray, curvature: float, evidence_threshold: float = 0) -> float:
    """Return the λ that maximizes the marginal likelihood of `gradient`.

    Return the largest λ unless another improves on its deviance by more than `evidence_threshold`.
    """
    deviances = _compute_deviances(gradient, variances, curvature)
    deviances[-1] -= evidence_threshold
    return float(RIDGE_GRID[deviances.argmin()])


def select_prior_variances(gradient: np.ndarray, variances: np.ndarray, curvature: float) -> np.ndarray:
    """Return the power of `variances` that maximizes the marginal likelihood of `gradient`."""
    candidates = (variances**power for power in _VARIANCE_POWERS)
    return min(candidates, key=lambda candidate: _compute_deviances(gradient, candidate, curvature).min())


def compute_degrees_of_freedom(ridge: float, variances: np.ndarray, curvature: float) -> float:
    """Return one output's effective number of parameters, γ = Σ h / (h + λ / e)."""
    return float((curvature / (curvature + ridge / variances)).sum())


def update_ridge(ridge: float, weights: np.ndarray, variances: np.ndarray, curvature: float) -> float:
    """Return the next λ by MacKay's update, λ ← γ / Σ w² / e, for (outputs, directions) `weights`."""
    squared_norm = (np.square(weights) / variances).sum() / max(len(weights) - 1, 1)
    proposed = compute_degrees_of_freedom(ridge, variances, curvature) / max(squared_norm, 1e-30)
    damped = np.clip(proposed, ridge / _MAX_UPDATE_FACTOR, ridge * _MAX_UPDATE_FACTOR)
    return float(np.clip(damped, RIDGE_GRID[0], RIDGE_GRID[-1]))


def _compute_deviances(gradient: np.ndarray, variances: np.ndarray, curvature: float) -> np.ndarray:
    """Return Σ log V + g² / V for each λ in `RIDGE_GRID`, where V = h + h² e / λ is the marginal variance of g."""
    marginal_variances = curvature + curvature**2 * variances / RIDGE_GRID[:, None]
    terms = len(gradient) * np.log(marginal_variances) + np.square(gradient).sum(axis=0) / marginal_variances
    return np.asarray(terms.sum(axis=1))
