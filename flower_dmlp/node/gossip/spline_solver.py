"""Fits a node's spline coefficients by steps along the whitened gradient, with Newton's step length.

The model averages n nodes' splines, so a node with whitened coefficients w contributes w / n. With F the whitened
features, r the residuals, and λ, e and h as in `models/ridge.py`, the direction of a step is

    d = (Fᵀr − (λ / e) w / n) / (h + λ / e).

The linear features have λ = 1. The nonlinear features, which are made orthogonal to those, have the λ that
maximizes the marginal likelihood at the first step.
"""

import numpy as np

from flower_dmlp.models.additive_splines import SPLINE_SAMPLE_ROWS, SplineMlp
from flower_dmlp.models.losses import EPSILON
from flower_dmlp.models.ridge import select_ridge
from flower_dmlp.node.gossip.training_set import TrainingSet
from flower_dmlp.preprocessing.basis_expansion import compute_whitening

_NONLINEAR_VARIANCE_SCALE = 10  # Orthogonalization leaves rounding errors relative to this scale.
_MIN_EVIDENCE = 3.0  # The gain in deviance that nonlinearity needs,
_SMALL_SAMPLE_EVIDENCE = 200.0  # plus this over the curvature, since one row of a small class can look nonlinear.
_AUTOCORRELATION_ROWS = 2048
_MAX_AUTOCORRELATION = 0.99  # Keeps the variance inflation finite.
_INFLATION_POWER = 1.5  # Above 1, since autocorrelation also overstates the evidence.
_MAX_STEP_RMS = 2.0  # A trust region: the largest root-mean-square change of the logits in one step.


class SplineSolver:
    """Caches the spline features of all of a node's rows, and the basis in which they are white."""

    def __init__(self, network: SplineMlp, data: TrainingSet) -> None:
        self.coefficients = network.coefficients  # (logits, features), a view of the network's weights.
        self.ridge = 0.0  # The nonlinear features' λ, or 0 before it is selected.
        self._data = data
        self._features = network.compute_features(data.inputs).T  # (rows, features)
        sample = self._features[:SPLINE_SAMPLE_ROWS]
        gram = (sample.T @ sample).astype(np.float64) / len(sample)
        linear_count = 1 + len(data.encoder.retained_columns)
        linear_basis, self._linear_variances = compute_whitening(gram[:linear_count, :linear_count])
        linear_basis = np.pad(linear_basis, ((0, len(gram) - linear_count), (0, 0)))
        orthogonalizer = np.eye(len(gram)) - linear_basis @ linear_basis.T @ gram
        nonlinear_basis, self._nonlinear_variances = compute_whitening(
            orthogonalizer.T @ gram @ orthogonalizer, scale=_NONLINEAR_VARIANCE_SCALE
        )
        self._basis = np.hstack([linear_basis, orthogonalizer @ nonlinear_basis])  # (features, directions)
        self._dual_basis = gram @ self._basis  # Converts coefficients to whitened coefficients.

    def compute_logits(self, rows: slice) -> np.ndarray:
        """Return the splines' (logits, rows) contribution to `rows`."""
        return self.coefficients @ self._features[rows].T

    def step(self, logits: np.ndarray, node_count: int, learning_rate_scale: float) -> np.ndarray:
        """Take one step, given the estimated `logits` of the leading rows. Return the change of all rows' logits."""
        data = self._data
        rows = slice(logits.shape[1])
        predictions = data.loss.predict(logits)
        residuals = data.targets[:, rows] - predictions
        if data.loss.n_classes:
            row_curvatures = predictions * (1 - predictions)
        else:  # A Gaussian likelihood, whose precision is estimated from the residuals.
            row_curvatures = np.full_like(logits, 1 / (data.apply_row_weights(residuals**2, rows).mean() + EPSILON))
            residuals *= row_curvatures
        row_curvatures = data.apply_row_weights(row_curvatures, rows)
        curvature = row_curvatures.sum(axis=1, keepdims=True) + EPSILON
        gradient = data.apply_row_weights(residuals, rows).astype(np.float32) @ self._features[rows] @ self._basis
        if not self.ridge:
            self.ridge = self._select_ridge(gradient, residuals, float(curvature.mean()))

        penalties = np.r_[1 / self._linear_variances, self.ridge / self._nonlinear_variances]
        gradient -= penalties * (self.coefficients @ self._dual_basis) / node_count
        whitened_direction = gradient / (curvature + penalties)
        direction = (whitened_direction @ self._basis.T).astype(np.float32)
        logit_changes = direction @ self._features.T

        # The step length is Newton's for the penalized loss along `direction`.
        changes = logit_changes[:, rows]
        if data.loss.n_classes > 2:  # The softmax is invariant to a change that all classes share.
            changes = changes - (predictions * changes).sum(axis=0)
            row_curvatures = data.apply_row_weights(predictions, rows)
        second_derivative = np.vdot(row_curvatures * changes, changes) + (penalties * whitened_direction**2).sum()
        newton_length = learning_rate_scale * (gradient * whitened_direction).sum() / (second_derivative + 1e-30)
        max_length = _MAX_STEP_RMS / (np.sqrt(np.vdot(changes, changes) / changes.size) + EPSILON)
        step_length = float(min(newton_length, max_length))
        self.coefficients += step_length * direction
        return step_length * logit_changes

    def _select_ridge(self, gradient: np.ndarray, residuals: np.ndarray, curvature: float) -> float:
        """Return the maximum-likelihood λ, raised if consecutive rows are correlated, as in a recording.

        If the terms of Fᵀr have the lag-1 autocorrelation ρ in the original row order, then (1 + ρ) / (1 − ρ) rows
        carry the information of one independent row.
        """
        nonlinear = slice(len(self._linear_variances), None)
        shuffled_indices = np.argsort(self._data.original_indices)
        rows = shuffled_indices[shuffled_indices < residuals.shape[1]][:_AUTOCORRELATION_ROWS]
        features = self._features[rows] @ self._basis[:, nonlinear] * np.sqrt(self._nonlinear_variances)
        errors = residuals[:, rows].T
        feature_products = np.vecdot(features[1:], features[:-1])
        error_products = np.vecdot(errors[1:], errors[:-1])
        autocovariance = feature_products @ error_products
        variance = np.vecdot(features, features) @ np.vecdot(errors, errors)
        autocorrelation = np.clip(autocovariance / (variance + 1e-30), 0, _MAX_AUTOCORRELATION)
        inflation = float((1 + autocorrelation) / (1 - autocorrelation))
        threshold = (_MIN_EVIDENCE + _SMALL_SAMPLE_EVIDENCE / curvature) / self._data.imbalance.mean_balance**0.5
        ridge = select_ridge(gradient[:, nonlinear], self._nonlinear_variances, curvature, threshold)
        return inflation**_INFLATION_POWER * ridge
