"""Basis functions in which a nonlinear function of a numeric column is linear, and their PCA whitening."""

import numpy as np
from pydantic import Field

from flower_dmlp.preprocessing.arrays import Matrix, StoredArrays
from flower_dmlp.rows import subsample_evenly

MAX_WHITENED_DIMENSIONS = 256  # Bounds the cost of a step on whitened features.
_MIN_RELATIVE_VARIANCE = 1e-6  # A smaller eigenvalue, relative to the largest, is rounding error.

_MAX_SEGMENTS = 16  # For one column.
_COLUMN_VARIANCE = 0.5  # The total variance of a column's segments, so that their number does not affect the prior.
_VARIANCE_SAMPLE_ROWS = 512
_SEGMENTS_PER_UNIT_VARIANCE = 24  # Sets a floor on the variance, so that nearly constant segments are not inflated.
_UFUNC_BUFFER_SIZE = 256  # NumPy copies a row that is shorter than its buffer, at four times the cost.

_MAX_DISCRETE_VALUES = 256  # A column with more distinct values is continuous.
_MIN_INDICATOR_ROWS = 10  # A value in fewer rows could only be memorized.
_MAX_INDICATORS_PER_COLUMN = 100  # This limit and the next two bound memory and time.
_MAX_INDICATORS = 300
_MAX_INDICATOR_COLUMNS = 40
_MATCH_TOLERANCE = 2e-6  # A scaled value can differ by this much between single- and double-precision files.


def compute_whitening(
    covariance: np.ndarray, scale: float = 1e-3, max_count: int = MAX_WHITENED_DIMENSIONS
) -> tuple[np.ndarray, np.ndarray]:
    """Return the (features, directions) matrix that whitens the leading principal directions, and their variances.

    There are at most `max_count`. A direction is dropped if its variance is negligible beside the largest variance,
    or beside `scale`.
    """
    variances, directions = np.linalg.eigh(covariance)
    is_significant = variances > _MIN_RELATIVE_VARIANCE * variances.max(initial=scale)
    leading = np.flatnonzero(is_significant)[::-1][:max_count]
    return directions[:, leading] / np.sqrt(variances[leading]), variances[leading]


def compute_total_variance(values: Matrix) -> float:
    """Return the sum of the variances of the columns of `values`."""
    return float(((values * values).mean(axis=0) - values.mean(axis=0) ** 2).sum())


class PiecewiseLinearBasis(StoredArrays):
    """One ramp function for each segment between two quantiles of a column: clip((x − start) × slope, 0, height)."""

    columns: np.ndarray = Field(alias="ramped")  # (segments,): the column that each segment belongs to.
    parameters: np.ndarray = Field(alias="ramps")  # (3, segments): the start, the slope and the height.

    @classmethod
    def fit(cls, numbers: np.ndarray, max_size: int) -> PiecewiseLinearBasis:
        """Fit about `max_size` segments in all, and at least one a column, to (rows, columns) `numbers`."""
        segment_count = int(np.clip(max_size // max(numbers.shape[1], 1), 1, _MAX_SEGMENTS))
        columns = []
        parameters: list[np.ndarray] = [np.zeros((3, 0))]
        for index, sorted_values in enumerate(np.sort(numbers, axis=0).T):
            knots = _select_knots(sorted_values, segment_count)
            widths = np.maximum(np.diff(knots), 1e-30)
            sample = subsample_evenly(sorted_values, _VARIANCE_SAMPLE_ROWS)
            starts = knots[:-1]
            positions = (sample[:, None] - starts) / widths
            variance = compute_total_variance(np.clip(positions, 0, 1))
            height = (_COLUMN_VARIANCE / max(variance, len(widths) / _SEGMENTS_PER_UNIT_VARIANCE)) ** 0.5
            columns += [index] * len(widths)
            slopes, heights = height / widths, np.full(len(widths), height)
            parameters.append(np.array([starts, slopes, heights]))
        return cls(columns=np.array(columns, np.int64), parameters=np.hstack(parameters).astype(np.float32))

    def transform(self, numbers: np.ndarray) -> np.ndarray:
        """Return the (rows, segments) values of the basis for (rows, columns) `numbers`."""
        return self.transform_into(numbers, np.empty((len(self.columns), len(numbers)), numbers.dtype)).T

    def transform_into(self, numbers: np.ndarray, out: np.ndarray) -> np.ndarray:
        """Write the values of the basis for `numbers` to the (segments, rows) array `out`, and return it."""
        start, slope, height = self.parameters.astype(out.dtype)[..., None]
        np.take(numbers.T, self.columns, axis=0, out=out, mode="clip")
        with np.errstate():  # Restores the buffer size on exit.
            np.setbufsize(_UFUNC_BUFFER_SIZE)
            out -= start
            out *= slope
            return np.clip(out, 0, height, out=out)


def _select_knots(sorted_values: np.ndarray, segment_count: int) -> np.ndarray:
    """Return at least two increasing knots, at the quantiles of `sorted_values`."""
    distinct_values = sorted_values[np.diff(sorted_values, prepend=-np.inf) > 0]
    knots = np.unique(sorted_values[np.linspace(0, len(sorted_values) - 1, segment_count + 1).astype(int)])
    # Where ties merge quantiles, the unused knots are spread over the distinct values, both extremes included.
    extra_count = min(segment_count + 3 - len(knots), len(distinct_values))
    knots = np.union1d(knots, distinct_values[np.linspace(0, len(distinct_values) - 1, extra_count).astype(int)])
    return knots if len(knots) >= 2 else np.array([knots[0], knots[0] + 1])


class IndicatorBasis(StoredArrays):
    """One indicator for each frequent value of a discrete column whose mode has most rows, such as a fee."""

    columns: np.ndarray = Field(alias="marked")  # (indicators,): the column that each indicator tests.
    values: np.ndarray = Field(alias="marks")  # (indicators,)

    @classmethod
    def fit(cls, numbers: np.ndarray, max_size: int = _MAX_INDICATORS) -> IndicatorBasis:
        """Select at most `max_size` of the most frequent values in (rows, columns) `numbers`."""
        candidates = []
        for index, column in enumerate(numbers.T if numbers.shape[1] <= _MAX_INDICATOR_COLUMNS else ()):
            if len(np.unique(column[: 2 * _MAX_DISCRETE_VALUES])) > _MAX_DISCRETE_VALUES:  # Avoids a full sort.
                continue
            values, counts = np.unique(column, return_counts=True)
            if _MAX_SEGMENTS < len(values) <= _MAX_DISCRETE_VALUES and 2 * counts.max() > len(column):
                frequent = np.argsort(-counts, stable=True)[:_MAX_INDICATORS_PER_COLUMN]
                candidates += [(counts[i], index, values[i]) for i in frequent if counts[i] >= _MIN_INDICATOR_ROWS]
        _, columns, values = np.array(sorted(candidates)[-min(max_size, _MAX_INDICATORS) :]).reshape(-1, 3).T
        return cls(columns=columns.astype(np.int64), values=values.astype(np.float32))

    def transform(self, numbers: np.ndarray) -> np.ndarray:
        """Return the (rows, indicators) boolean values of the basis for (rows, columns) `numbers`."""
        return np.asarray(np.abs(numbers[:, self.columns] - self.values) < _MATCH_TOLERANCE)
