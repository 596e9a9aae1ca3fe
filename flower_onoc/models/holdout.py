"""Cross-validation of a class model on the class's own samples.

A model of a larger class reconstructs every probe better, which biases predictions toward that class. The learning
curve gives an offset that corrects this. The distribution of the held-out errors gives the rejection threshold.
"""

from collections.abc import Callable, Mapping
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

MAX_TRAINING_SAMPLES = 30_000  # A larger class is fitted on a random subset of this size, which bounds time and memory.

_FOLD_COUNT = 5
_MIN_TOTAL_HOLDOUT = 100  # No further fold is fitted once this many samples have been held out.
_MAX_FOLD_SIZE = 500
_CURVE_SIZES = (6, 25, 100, 450, 1800, 7200)  # The training set sizes of the learning curve.
# Training set size reduces out-of-class errors less than in-class errors, so a full correction would overshoot.
_CORRECTION_FACTOR = 0.8
# Extrapolates the learning curve: the log error falls by about this much per unit of log size.
_EXTRAPOLATION_SLOPE = 0.2
_STORED_NAMES = ("errors", "sizes", "means")  # Of the fields of `HoldoutStatistics`.

type Fold = tuple[np.ndarray, np.ndarray]  # The indices of the training rows and of the held-out rows.


class HoldoutStatistics(NamedTuple):
    """The sorted held-out errors, and the learning curve, which is empty if it was not measured."""

    errors: np.ndarray
    curve_sizes: np.ndarray = np.empty(0)
    curve_mean_errors: np.ndarray = np.empty(0)

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray], prefix: str) -> HoldoutStatistics:
        return cls(*(arrays[prefix + name] for name in _STORED_NAMES))

    def to_arrays(self, prefix: str) -> dict[str, np.ndarray]:
        return {prefix + name: array for name, array in zip(_STORED_NAMES, self, strict=True)}

    def compute_size_offset(self, size: int, common_size: int) -> float:
        """Compute what to add to the errors of a class of `size` samples to match a class of `common_size`."""
        if not len(self.curve_sizes):
            return 0.0
        if common_size > size:
            return _CORRECTION_FACTOR * _EXTRAPOLATION_SLOPE * float(np.log(size / common_size))
        mean_error = np.interp(np.log(common_size), np.log(self.curve_sizes), self.curve_mean_errors)
        return _CORRECTION_FACTOR * max(float(mean_error - self.curve_mean_errors[-1]), 0.0)

    def compute_rejection_threshold(self, rate: float) -> float | None:
        """Compute the error that the class's own probes exceed at `rate`, or None with fewer than two errors."""
        count = len(self.errors)
        if count < 2:
            return None
        if rate * (count + 1) >= 1:
            return float(np.quantile(self.errors, 1 - rate, method="weibull"))
        # The quantile lies beyond the largest error, so extrapolate along a normal tail.
        z_distance = NormalDist().inv_cdf(1 / (count + 1)) - NormalDist().inv_cdf(rate)
        return float(self.errors.max() + z_distance * self.errors.std(ddof=1))


def get_fold_size(sample_count: int) -> int:
    """Return how many of `sample_count` samples one fold holds out."""
    return min(-(-sample_count // _FOLD_COUNT), _MAX_FOLD_SIZE)


def create_folds(sample_count: int, *, with_learning_curve: bool) -> dict[int, list[Fold]]:
    """Return the folds for each training set size. The last size is `sample_count` itself."""
    if sample_count < 2:
        return {}
    rows = np.arange(sample_count)
    fold_size = get_fold_size(sample_count)
    holdouts = [rows[start : start + fold_size] for start in range(0, min(sample_count, _MIN_TOTAL_HOLDOUT), fold_size)]
    sizes = [size for size in _CURVE_SIZES if with_learning_curve and 1.5 * size < sample_count - fold_size]
    return {
        size: [(np.delete(rows, holdout)[:size], holdout) for holdout in holdouts] for size in [*sizes, sample_count]
    }


def cross_validate(
    sample_count: int, compute_fold_errors: Callable[[np.ndarray, np.ndarray], np.ndarray], *, with_learning_curve: bool
) -> HoldoutStatistics:
    """Call `compute_fold_errors(training_rows, holdout_rows)` for each fold. The samples must be shuffled."""
    folds_by_size = create_folds(sample_count, with_learning_curve=with_learning_curve)
    if not folds_by_size:
        return HoldoutStatistics(np.empty(0))
    errors = [np.concatenate([compute_fold_errors(*fold) for fold in folds]) for folds in folds_by_size.values()]
    if not with_learning_curve:
        return HoldoutStatistics(np.sort(errors[-1]))
    return HoldoutStatistics(np.sort(errors[-1]), np.array(list(folds_by_size)), np.mean(errors, 1))
