"""Detects target leakage at a passive party, whose noisy scores are all that the label holder sees of its columns."""

import logging
from typing import NamedTuple

import numpy as np

from flower_dmlp.models.head import format_predictions
from flower_dmlp.node.encrypted.label_holder.objective import Objective, compute_margins
from flower_dmlp.node.encrypted.label_holder.subspace import SearchSubspace
from flower_dmlp.node.encrypted.label_holder.training_rows import STANDALONE_ROUND, TrainingRows
from flower_dmlp.preprocessing.basis_expansion import MAX_WHITENED_DIMENSIONS
from flower_dmlp.rows import subsample_evenly

log = logging.getLogger(__name__)

# Thresholds on the R² of one party's scores. Well-separated classes stay under the second until the standalone round.
_LEAKAGE_R_SQUARED = 0.999
_STANDALONE_LEAKAGE_R_SQUARED = 0.992
_SUSPICIOUS_R_SQUARED = 0.95

_MAX_FIT_ROWS = 20_000  # Ample for a regression on a few scores.
_MIN_TEST_ROWS = 10  # With fewer, a high R² may be chance.
_MIN_ROWS_PER_FEATURE = 2  # With fewer, the weights can fit the training rows' labels by chance.
_MAX_NOISE_SHARE = 0.5  # Of the variance of a fit. With more noise, dividing by the rest would amplify chance.
_TOLERANCE_STANDARD_ERRORS = 4  # The noise also disturbs the weights, which lowers a copy's R² on few rows.
_MAX_TOLERANCE = 0.01
_MAX_STANDARD_ERROR = 0.005  # A less precise R² cannot tell a copy of the labels from a strong predictor.

# A threshold on one column separates the classes, and has an imperfect R² only within one segment of that column.
_MIN_SEPARATION_ROWS = 500  # In a smaller table, honest columns often separate the classes together.
_MAX_SEPARATION_ERROR = 0.006  # The balanced error rate that the noise causes beside the threshold.
_MIN_SEPARATION_R_SQUARED = 0.75
_WIDE_SEPARATION_R_SQUARED = 0.99  # Applies instead to a party with more than about four columns.
_MAX_SEPARATION_VARIANCE = 0.03  # Of a class's residual: twice that of a segment in which both classes are as common.
_SEPARATION_RIDGE = 0.01


class _RSquared(NamedTuple):
    estimate: float = 0.0
    standard_error: float = 0.0  # What the noise adds.


def has_target_leakage(party: str, subspace: SearchSubspace, rows: TrainingRows, round_number: int) -> bool:
    """Test after `round_number` whether the scores of `party` determine the labels, and warn if they come close.

    The test runs at most twice, since each run is a chance for the noise to exclude a strong predictor.
    """
    standalone_round = min(STANDALONE_ROUND, rows.planned_rounds)
    is_last_test = round_number == max(rows.validated_rounds, standalone_round)
    is_standalone_test = round_number == standalone_round and rows.loss.n_classes > 0
    if not rows.ids or party in rows.leakage_exempt_parties or not (is_last_test or is_standalone_test):
        return False
    estimate, standard_error = _estimate_r_squared(subspace, rows.loss.encode_targets(rows.y), rows.validation_mask)
    threshold = _STANDALONE_LEAKAGE_R_SQUARED if is_standalone_test else _LEAKAGE_R_SQUARED
    tolerance = min(_TOLERANCE_STANDARD_ERRORS * standard_error, _MAX_TOLERANCE)
    if standard_error <= _MAX_STANDARD_ERROR and estimate + tolerance > threshold:
        return True
    if is_last_test and _separates_classes(subspace, rows, estimate):
        # Many honest columns may separate the classes together, and their scores do not show whether one did it.
        if len(subspace.variances) < MAX_WHITENED_DIMENSIONS or estimate > _WIDE_SEPARATION_R_SQUARED:
            return True
        log.warning("%s alone classifies nearly every row correctly. Check it for leakage.", party)
    elif is_last_test and estimate > _SUSPICIOUS_R_SQUARED:
        log.warning("%s alone explains %.0f%% of the labels. Check it for leakage.", party, 100 * min(estimate, 1))
    return False


def _separates_classes(subspace: SearchSubspace, rows: TrainingRows, r_squared: float) -> bool:
    """Test whether the party's scores, which have `r_squared`, by themselves classify nearly every row correctly."""
    loss = rows.loss
    id_count = len(np.unique(rows.id_indices[subspace.membership]))
    min_id_count = max(_MIN_SEPARATION_ROWS, _MIN_ROWS_PER_FEATURE * len(subspace.variances))
    if not loss.n_classes or r_squared < _MIN_SEPARATION_R_SQUARED or id_count < min_id_count:
        return False
    sample = subsample_evenly(np.flatnonzero(subspace.membership), _MAX_FIT_ROWS)
    y = rows.y[sample]
    targets = loss.encode_targets(y)
    class_sizes = np.bincount(y)[y]
    if class_sizes.min() < _MIN_TEST_ROWS or (1 - r_squared) * targets.var(axis=1).max() > _MAX_SEPARATION_VARIANCE:
        return False
    objective = Objective(loss, targets, len(y) / loss.n_classes / class_sizes)
    x = np.column_stack([np.ones(len(y)), subspace.scores[sample]]).astype(np.float32)
    weights = [np.zeros((len(targets), x.shape[1]))]
    for _ in range(3):  # The curvature vanishes as the classes separate, and each pass estimates it anew.
        weights = objective.minimize([x], [np.full(x.shape[1], _SEPARATION_RIDGE)], weights)
    predicted = format_predictions(loss.predict(compute_margins([x], weights)), loss.n_classes).argmax(axis=1)
    return bool(np.average(predicted != y, weights=objective.weights) <= _MAX_SEPARATION_ERROR)


def _estimate_r_squared(subspace: SearchSubspace, targets: np.ndarray, validation_mask: np.ndarray) -> _RSquared:
    """Estimate the R² of a regression of `targets` on noiseless scores, or return 0 if there are too few rows.

    It is measured on all rows if they are too many to overfit, since that averages more noise, and otherwise on the
    validation rows.
    """
    fit_rows = np.flatnonzero(subspace.membership & ~validation_mask)
    can_overfit = len(fit_rows) < _MIN_ROWS_PER_FEATURE * len(subspace.variances)
    test_rows = np.flatnonzero(subspace.membership & (validation_mask | (not can_overfit)))
    if len(test_rows) < _MIN_TEST_ROWS:
        return _RSquared()
    fit_rows = subsample_evenly(fit_rows, _MAX_FIT_ROWS)
    x = np.column_stack([np.ones(len(validation_mask)), subspace.scores])
    coefficients = np.linalg.lstsq(x[fit_rows], targets.T[fit_rows])[0].T
    fitted = coefficients @ x[test_rows].T
    actual = targets[:, test_rows]
    fitted_variance = fitted.var(axis=1).sum()
    actual_variance = actual.var(axis=1).sum()
    if not fitted_variance * actual_variance:
        return _RSquared()
    covariance = ((fitted - fitted.mean(axis=1, keepdims=True)) * actual).mean(axis=1).sum()
    noise_share = min(subspace.compute_training_noise(coefficients[:, 1:]).sum() / fitted_variance, _MAX_NOISE_SHARE)
    estimate = covariance**2 / (fitted_variance * actual_variance) / (1 - noise_share)
    standard_error = noise_share * (2 / len(test_rows)) ** 0.5
    return _RSquared(float(estimate), float(standard_error))
