"""A class model with differential privacy: a quadratic form from a noisy count, mean and covariance.

This module sees only what `PrivateStatistics` releases, so everything that it returns has that guarantee.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import scipy.linalg
from scipy.special import expit, logit

from flower_onoc.models.holdout import HoldoutStatistics
from flower_onoc.models.private_statistics import PrivateStatistics
from flower_onoc.models.quadratic_form import FORM_ERRORS_KEY, NOISE_KEY, compute_quadratic_form, get_form_rank
from flower_onoc.owner import Arrays

# Shares of the privacy budget. The covariance gets the rest.
_COUNT_SHARE = 0.01
_HISTOGRAM_SHARE = 0.02
_MEAN_SHARE_BOUNDS = (0.06, 0.6)
_MEAN_SHARE_SLOPE = 6.0  # Times the noise level, since a small class is described mostly by its mean.

_MAX_NOISE_LEVEL = 0.5  # The noise level is the norm of the noise in the mean, if that had the whole budget.
_RADIUS_FACTOR = 1.1  # Deviations are clipped to this multiple of their root mean square.
_MIN_TOTAL_VARIANCE = 0.05
# The form's noise variance, from the largest eigenvalue of pure noise and from the mean variance of a feature.
_NOISE_EDGE_WEIGHT = 0.07
_MEAN_VARIANCE_WEIGHT = 0.2
_CURVE_POINT_COUNT = 12
# The bin edges of the log errors about their expected value. The bins widen outwards, to resolve any spread.
_BIN_OFFSETS = 0.03 * np.sinh(np.linspace(-4.5, 4.5, 19))
_LOCATION_GRID = 0.03 * np.sinh(np.linspace(-4.5, 4.5, 181))
_SCALE_GRID = np.geomspace(0.01, 0.6, 50)
_QUANTILE_COUNT = 199


class PrivateFit(NamedTuple):
    size: int  # The noisy count.
    arrays: Arrays
    holdout: HoldoutStatistics  # Its learning curve's sizes are in units of the noise scale.


@dataclass(frozen=True)
class _NoisePlan:
    """The division of the budget for a class of `size` samples, and the noise that follows from it."""

    size: float
    feature_count: int
    noise_scale: float

    @property
    def mean_share(self) -> float:
        noise_level = self.noise_scale * math.sqrt(self.feature_count) / self.size
        return float(np.clip(_MEAN_SHARE_SLOPE * noise_level, *_MEAN_SHARE_BOUNDS))

    @property
    def scatter_share(self) -> float:
        return 1 - _COUNT_SHARE - self.mean_share - _HISTOGRAM_SHARE

    @property
    def mean_noise(self) -> float:
        """The expected squared norm of the noise in the mean."""
        return self.feature_count * (self.noise_scale / self.size) ** 2 / self.mean_share

    def compute_radius(self, total_variance: float) -> float:
        """Return the norm to which deviations from the noisy mean are clipped."""
        return _RADIUS_FACTOR * math.sqrt(total_variance + self.mean_noise)

    def compute_noise_edge(self, total_variance: float) -> float:
        """Return the largest eigenvalue of the noise in the covariance."""
        entry_noise = self.noise_scale / math.sqrt(self.scatter_share) / self.size
        return self.compute_radius(total_variance) ** 2 * entry_noise * math.sqrt(2 * self.feature_count)


class _FormEstimate:
    """The form that `plan` gives for a class with these true `variances` along its leading directions.

    After the spiked matrix model of Benaych-Georges and Nadakuditi (Advances in Mathematics 227, 2011).
    """

    def __init__(self, variances: np.ndarray, total_variance: float, plan: _NoisePlan) -> None:
        noise_edge = plan.compute_noise_edge(total_variance)
        squared_cosines = 1 - np.square(noise_edge / np.maximum(2 * variances, noise_edge))
        self.captured_variances: np.ndarray = variances * squared_cosines  # Along the estimated directions.
        self.noise = _NOISE_EDGE_WEIGHT * noise_edge + _MEAN_VARIANCE_WEIGHT * total_variance / plan.feature_count
        self.weights: np.ndarray = self.captured_variances / (self.captured_variances + self.noise)
        removed_variance = float(self.weights @ self.captured_variances)
        residual = max(total_variance - removed_variance, _MIN_TOTAL_VARIANCE * total_variance)
        self.log_error = math.log(residual + plan.mean_noise)  # Of a new sample of the class.


def compute_min_size(feature_count: int, noise_scale: float) -> float:
    """Return the class size below which a model would be mostly noise."""
    return noise_scale * math.sqrt(feature_count) / _MAX_NOISE_LEVEL


def fit_private_subspace(statistics: PrivateStatistics, min_size: float) -> PrivateFit | None:
    """Fit a class, or return None if its noisy count is below `min_size`."""
    size = round(statistics.release_count(_COUNT_SHARE))
    if size < min_size:
        return None
    plan = _NoisePlan(size, statistics.feature_count, statistics.noise_scale)

    mean = statistics.release_sum(plan.mean_share) / size
    # The features have unit norm, so their total variance follows from the norm of their mean.
    total_variance = float(np.clip(1 - mean @ mean + plan.mean_noise, _MIN_TOTAL_VARIANCE, 1))
    radius = plan.compute_radius(total_variance)
    covariance = statistics.release_scatter(mean, radius, plan.scatter_share) * (radius**2 / size)
    variances, directions = _find_leading_directions(covariance, plan.compute_noise_edge(total_variance))
    estimate = _FormEstimate(variances, total_variance, plan)
    is_captured = estimate.captured_variances > 0
    arrays = {
        "mean": mean.astype(np.float32),
        "basis": np.ascontiguousarray(directions[:, is_captured], np.float32),
        "variances": estimate.captured_variances[is_captured].astype(np.float32),
        NOISE_KEY: np.asarray(estimate.noise),
    }

    form = compute_quadratic_form(arrays, None)
    counts = statistics.release_error_histogram(*form, estimate.log_error + _BIN_OFFSETS, statistics.remaining_share)
    # Training samples have lower errors than new ones, by twice the degrees of freedom over the size (Mallows' Cp).
    optimism = 2 * (1 + estimate.weights.sum()) / size
    errors = estimate.log_error + optimism + _fit_quantiles(counts / size)

    smallest_size = min(compute_min_size(plan.feature_count, plan.noise_scale), size)
    curve_sizes = np.geomspace(smallest_size, size, _CURVE_POINT_COUNT)
    curve = [_FormEstimate(variances, total_variance, replace(plan, size=curve_size)) for curve_size in curve_sizes]
    curve_errors = np.array([point.log_error for point in curve])
    holdout = HoldoutStatistics(errors, curve_sizes / plan.noise_scale, curve_errors)
    return PrivateFit(size, arrays | {FORM_ERRORS_KEY: errors}, holdout)


def _find_leading_directions(covariance: np.ndarray, noise_edge: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the leading eigenvalues of `covariance`, less what its noise adds to them, and their eigenvectors."""
    indices = len(covariance) - get_form_rank(len(covariance)), len(covariance) - 1
    observed, directions = scipy.linalg.eigh(covariance, subset_by_index=indices)
    excess = np.sqrt(np.maximum(observed**2 - noise_edge**2, 0))
    eigenvalues = np.where(observed > noise_edge, (observed + excess) / 2, 0)
    return eigenvalues[::-1], directions[:, ::-1]


def _fit_quantiles(fractions: np.ndarray) -> np.ndarray:
    """Return evenly spaced quantiles of the logistic distribution that best fits a noisy histogram's `fractions`."""
    grid = np.meshgrid(_LOCATION_GRID, _SCALE_GRID)
    locations, scales = (values.reshape(-1, 1) for values in grid)
    expected: np.ndarray = np.diff(expit((_BIN_OFFSETS - locations) / scales), prepend=0, append=1)
    best = np.square(expected - fractions).sum(axis=1).argmin()
    levels = np.arange(1, _QUANTILE_COUNT + 1) / (_QUANTILE_COUNT + 1)
    return np.asarray(locations[best] + scales[best] * logit(levels))
