"""Scalers for numeric columns. They impute missing values, and clip values to the training range."""

from typing import Literal

import numpy as np
from pydantic import Field

from flower_dmlp.preprocessing.arrays import Matrix, NamedArrays, StoredArrays, to_dense
from flower_dmlp.rows import subsample_evenly

ScalingMode = Literal["robust", "min-max", "plain", "raw"]
"""`robust` is the default and `min-max` the paper's. `plain` standardizes and `raw` does not scale."""
_LAYOUT_PRESERVING_MODES = ("plain", "raw")  # These neither drop nor add columns, as a custom module requires.

_MAX_ABS_INPUT = 32.0  # Bounds every scaled dense value, except in `raw` mode.
_MIN_RELATIVE_SCALE = 0.25  # A scale is at least this fraction of the range, so that rare values are not inflated.
_MAX_QUANTILE_ROWS = 2048  # More rows would give the same quantiles.
_MIN_ROW_MAJOR_WIDTH = 16  # NumPy reduces shorter rows slowly in row-major order.
_LONG_TAIL_DEVIATIONS = 12.0  # A tail is long if its extreme is this many median deviations from the median.
_MIN_LONG_TAIL_ROWS = 20  # Fewer values that differ from the median cannot estimate the median deviation.
_MIN_RELATIVE_TAIL_SCALE = 1 / 8  # As `_MIN_RELATIVE_SCALE`, for the asinh of a long tail.
_OUTLIER_MARGIN = 0.25  # A value is an outlier if it lies outside the training range by this fraction of its width.
_MIN_LEARNED_MISSING_ROWS = 30  # Training learns the effect of a missing value from this many rows,
_MIN_LEARNED_MISSING_RATE = 0.05  # or from this fraction of the rows.


class DenseScaler(StoredArrays):
    """Maps dense values to inputs: the scaled columns, then the asinh of long tails, then missing-value indicators."""

    retained_columns: np.ndarray = Field(alias="keep")
    long_tail_columns: np.ndarray = Field(alias="tails")
    missing_indicator_columns: np.ndarray = Field(alias="gaps")
    center: np.ndarray = Field(alias="center")  # (retained columns,)
    scale: np.ndarray = Field(alias="scale")  # (retained columns,)
    fill_values: np.ndarray = Field(alias="fill")  # (columns,)
    tail_parameters: np.ndarray = Field(alias="bend")  # (4, tails): center and scale before the asinh, and after it.
    bounds: np.ndarray = Field(alias="range")  # (2, inputs): the minimum and the maximum.

    @classmethod
    def fit(cls, x: np.ndarray, mode: ScalingMode, *, is_image: bool) -> tuple[DenseScaler, np.ndarray]:
        """Fit a scaler to (rows, columns) values `x`. Also return each column's count of missing values."""
        if x.shape[1] < _MIN_ROW_MAJOR_WIDTH:
            x = np.asfortranarray(x)
        x, missing_counts, minimum, maximum = _impute_medians(x)
        is_incomplete = missing_counts > 0
        value_range = maximum.astype(np.float64) - minimum
        sample = subsample_evenly(x, _MAX_QUANTILE_ROWS)
        # Computing in units of the range keeps the squares of huge values finite.
        unit = np.where(value_range > 0, value_range, 1)
        normalized = (sample - minimum) / unit.astype(x.dtype)
        center = minimum + unit * normalized.mean(axis=0)
        scale = unit * np.maximum(normalized.std(axis=0), _MIN_RELATIVE_SCALE)
        fill_values = center.copy()
        fill_values[is_incomplete] = np.median(sample[:, is_incomplete], axis=0)

        retained = np.arange(x.shape[1]) if mode in _LAYOUT_PRESERVING_MODES else np.flatnonzero(value_range > 0)
        tail_candidates = indicator_columns = np.zeros(0, np.int64)
        if mode == "robust":
            tail_candidates = retained
            indicator_columns = np.flatnonzero(is_incomplete & (missing_counts < len(x)))
        elif mode == "min-max":
            center = minimum.astype(np.float64)
            scale = unit
        elif mode == "raw":
            center[:] = 0
            scale[:] = 1
        elif is_image:  # All pixels share one scale, which preserves their relative intensities.
            center[:] = center.mean()
            scale[:] = max(sample.std(), value_range.max() * _MIN_RELATIVE_SCALE) or 1

        tail_columns, tail_parameters = _fit_long_tails(sample, normalized, tail_candidates, minimum, maximum)
        # The mean of a long-tailed column is atypical, so the median fills its missing values.
        is_complete_tail = ~is_incomplete[tail_columns]
        fill_values[tail_columns[is_complete_tail]] = tail_parameters[0, is_complete_tail]
        scaler = cls(
            retained_columns=retained,
            long_tail_columns=tail_columns,
            missing_indicator_columns=indicator_columns,
            center=center[retained],
            scale=scale[retained],
            fill_values=fill_values,
            tail_parameters=tail_parameters,
            bounds=_create_default_bounds(retained.size + tail_columns.size + indicator_columns.size),
        )
        if mode in _LAYOUT_PRESERVING_MODES and is_image:
            minimum[:] = minimum.min()
            maximum[:] = maximum.max()
        training_range = np.array([minimum, maximum])
        scaler.bounds = training_range.astype(np.float32) if mode == "raw" else scaler.transform(training_range)
        scaler.bounds[1, retained.size + tail_columns.size :] = 1
        return scaler, missing_counts

    @property
    def source_columns(self) -> np.ndarray:
        """The column that each input is derived from."""
        return np.concatenate([self.retained_columns, self.long_tail_columns, self.missing_indicator_columns])

    def transform(self, x: np.ndarray) -> np.ndarray:
        """Return the (rows, inputs) float32 inputs for (rows, columns) values `x`."""
        is_present = np.isfinite(x)
        if not is_present.all():
            x = np.where(is_present, x, self.fill_values)
        retained_count = self.retained_columns.size
        inputs = np.empty((len(x), self.bounds.shape[1]), np.float32)
        median, deviation, asinh_mean, asinh_scale = self.tail_parameters
        with np.errstate(over="ignore"):
            retained = x if retained_count == x.shape[1] else x.take(self.retained_columns, axis=1)
            centered = retained - self.center.astype(x.dtype)
            np.divide(centered, self.scale.astype(x.dtype), out=inputs[:, :retained_count])
            tails = (np.arcsinh((x[:, self.long_tail_columns] - median) / deviation) - asinh_mean) / asinh_scale
        inputs[:, retained_count:] = np.hstack([tails, ~is_present[:, self.missing_indicator_columns]])
        np.maximum(inputs, self.bounds[0], out=inputs)  # Two passes are faster than `np.clip`.
        return np.minimum(inputs, self.bounds[1], out=inputs)

    def split_inputs(self, inputs: Matrix) -> tuple[np.ndarray, Matrix]:
        """Split `inputs` into a value for each retained column, which for a long tail is its asinh, and indicators."""
        retained_count = len(self.retained_columns)
        numeric_count = retained_count + len(self.long_tail_columns)
        indices = np.arange(retained_count)
        tail_indices = np.searchsorted(self.retained_columns, self.long_tail_columns)
        indices[tail_indices] = np.arange(retained_count, numeric_count)
        return to_dense(inputs[:, :numeric_count])[:, indices], inputs[:, numeric_count:]

    def mask_outliers(self, x: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """Return `x` with NaN in place of the values in `columns` that lie far outside the training range."""
        columns = np.intersect1d(columns, self.retained_columns, assume_unique=True)
        indices = np.searchsorted(self.retained_columns, columns)
        minimum, maximum = self.center[indices] + self.scale[indices] * self.bounds[:, indices]
        margin = _OUTLIER_MARGIN * (maximum - minimum)
        rows, positions = np.nonzero((x[:, columns] < minimum - margin) | (x[:, columns] > maximum + margin))
        if rows.size:
            x = x.copy()
            x[rows, columns[positions]] = np.nan
        return x


class SparseScaler(StoredArrays):
    """Scales the columns of a sparse matrix without centering them, so that the inputs remain sparse."""

    retained_columns: np.ndarray = Field(alias="keep")
    scale: np.ndarray = Field(alias="scale")  # (retained columns,)
    fill_values: np.ndarray = Field(alias="fill")  # (retained columns,)
    bounds: np.ndarray = Field(alias="range")  # (2, retained columns): the minimum and the maximum.

    @classmethod
    def fit(cls, x: Matrix, mode: ScalingMode) -> tuple[SparseScaler, np.ndarray]:
        """Fit a scaler to the sparse matrix `x`. Also return each column's count of missing values."""
        x = _copy_as_csr(x)
        row_count, column_count = x.shape
        is_missing = ~np.isfinite(x.data)
        missing_counts = np.bincount(x.indices[is_missing], minlength=column_count)
        x.data[is_missing] = 0
        minimum = x.min(axis=0).toarray().ravel()
        maximum = x.max(axis=0).toarray().ravel()
        retained = np.arange(column_count) if mode in _LAYOUT_PRESERVING_MODES else np.flatnonzero(maximum > minimum)
        scale = np.maximum(maximum, -minimum)
        scale[scale == 0] = 1
        if mode == "raw":
            scale[:] = 1
        elif mode != "min-max":
            sums_of_squares = np.bincount(x.indices, np.square(x.data / scale[x.indices]), column_count)
            scale *= np.maximum(np.sqrt(sums_of_squares / row_count), _MIN_RELATIVE_SCALE)
        fill_values = x.mean(axis=0)
        fill_values[missing_counts > 0] = 0
        scaler = cls(
            retained_columns=retained,
            scale=scale[retained],
            fill_values=fill_values[retained].astype(np.float32),
            bounds=(np.array([minimum, maximum]) / scale)[:, retained].astype(np.float32),
        )
        return scaler, missing_counts

    @property
    def source_columns(self) -> np.ndarray:
        return self.retained_columns

    def transform(self, x: Matrix) -> Matrix:
        """Return the sparse (rows, inputs) float32 inputs for (rows, columns) values `x`."""
        from scipy import sparse

        x = _copy_as_csr(x)[:, self.retained_columns]
        minimum, maximum = self.bounds
        values = np.where(np.isfinite(x.data), x.data, self.fill_values[x.indices]) / self.scale[x.indices]
        x.data = np.clip(values, minimum[x.indices], maximum[x.indices])
        # Implicit zeros need clipping too, in a column whose training range excludes zero.
        clipped_zeros = np.clip(0, minimum, maximum)
        if clipped_zeros.any():
            x.data -= clipped_zeros[x.indices]
            x = x + sparse.csr_array(np.ones((x.shape[0], 1))) @ sparse.csr_array(clipped_zeros[None])
        return x.astype(np.float32)

    def split_inputs(self, inputs: Matrix) -> tuple[np.ndarray, Matrix]:
        """Return no numeric values, and all `inputs` as indicators."""
        return np.zeros((inputs.shape[0], 0), inputs.dtype), inputs


def find_columns_with_learned_missing(missing_counts: np.ndarray, row_count: int) -> np.ndarray:
    """Return the indices of the columns whose `missing_counts` suffice to learn the effect of a missing value."""
    return np.flatnonzero(missing_counts >= min(_MIN_LEARNED_MISSING_ROWS, _MIN_LEARNED_MISSING_RATE * row_count))


def migrate_scaler_arrays(arrays: NamedArrays) -> NamedArrays:
    """Add the arrays that format 1 lacks: the bounds, and a sparse scaler's fill values."""
    input_count = sum(arrays[name].size for name in ("keep", "tails", "gaps") if name in arrays)
    return {"range": _create_default_bounds(input_count), "fill": np.zeros(input_count)} | arrays


def _create_default_bounds(input_count: int) -> np.ndarray:
    return np.tile(np.array([[-_MAX_ABS_INPUT], [_MAX_ABS_INPUT]], np.float32), input_count)


def _impute_medians(x: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Return `x` with non-finite values set to the median, and each column's missing count, minimum and maximum."""
    minimum = x.min(axis=0)
    maximum = x.max(axis=0)
    missing_counts = np.zeros(x.shape[1], np.int64)
    incomplete_columns = np.flatnonzero(~(np.isfinite(minimum) & np.isfinite(maximum)))
    if not incomplete_columns.size:
        return x, missing_counts, minimum, maximum
    is_present = np.isfinite(x[:, incomplete_columns])
    missing_counts[incomplete_columns] = (~is_present).sum(axis=0)
    x = x.copy()
    for column, present_rows in zip(incomplete_columns, is_present.T, strict=True):
        x[~present_rows, column] = np.median(x[present_rows, column]) if present_rows.any() else 0
    return x, missing_counts, x.min(axis=0), x.max(axis=0)


def _fit_long_tails(
    sample: np.ndarray, normalized: np.ndarray, columns: np.ndarray, minimum: np.ndarray, maximum: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the `columns` that have a long tail, and their `DenseScaler.tail_parameters`.

    Scaled by its range, such a column is nearly constant, so it gets a second, logarithmic input. `normalized` is
    the (rows, columns) `sample` scaled to [0, 1]. Two cheap necessary conditions precede the exact test.
    """
    # Most values must lie near the mean, which needs no sorting.
    is_near_mean = np.abs(normalized - normalized.mean(axis=0)) < 2 / _LONG_TAIL_DEVIATIONS
    columns = columns[is_near_mean.mean(axis=0)[columns] > 0.5]

    # Half of the values must lie near the median, and so must one quartile.
    quartiles = np.sort(sample.T[columns], axis=1)[:, np.arange(1, 4) * len(sample) // 4]
    lower, median, upper = quartiles.T.astype(np.float64)
    max_deviation = np.maximum(maximum[columns] - median, median - minimum[columns])
    is_candidate = max_deviation >= _LONG_TAIL_DEVIATIONS * np.minimum(median - lower, upper - median)
    columns, median, max_deviation = (array[is_candidate] for array in (columns, median, max_deviation))

    # The median deviation is taken over the values that differ from the median.
    values = np.ascontiguousarray(sample[:, columns].T, dtype=np.float64)
    deviations = np.sort(np.abs(values - median[:, None]), axis=1)
    tie_counts = (deviations == 0).sum(axis=1)
    median_deviation = deviations[np.arange(len(columns)), (tie_counts + len(sample) - 1) // 2]
    is_long = (median_deviation > 0) & (max_deviation > _LONG_TAIL_DEVIATIONS * median_deviation)
    is_long &= len(sample) - tie_counts >= _MIN_LONG_TAIL_ROWS

    center = median[is_long]
    scale = median_deviation[is_long] / 2
    transformed = np.arcsinh((values[is_long] - center[:, None]) / scale[:, None])
    asinh_scale = np.maximum(transformed.std(axis=1), np.ptp(transformed, axis=1) * _MIN_RELATIVE_TAIL_SCALE)
    return columns[is_long], np.array([center, scale, transformed.mean(axis=1), asinh_scale])


def _copy_as_csr(x: Matrix) -> Matrix:
    from scipy import sparse

    x = sparse.csr_array(x, dtype=np.float64, copy=True)
    x.sum_duplicates()
    return x
