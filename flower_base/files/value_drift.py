"""The test for gross drift in values, as after a broken export: another unit, only zeros, or two swapped columns.

Ordinary drift passes: later dates, inflation, or a batch from one segment of the training data. Each test needs both a
large effect and a false alarm probability under 10⁻⁶. Values are a (rows, columns) float matrix, with NaN if missing.
"""

import math
from functools import cached_property
from typing import NamedTuple

import numpy as np
from pydantic import Field

from flower_base.files.drift import MIN_LOG_EVIDENCE, compute_log_evidence
from flower_base.files.schema import ColumnKind
from flower_base.storage.store import StoredSchema


class _RangeTest(NamedTuple):
    """Fails if `min_fraction` of the values are a `factor` beyond the training's outer `percent` at either end."""

    percent: int
    factor: float
    min_fraction: float
    requires_same_shape: bool  # If not, it compares magnitudes.


# An interest rate can fall to a third, but unlike a change of unit, that does not keep the distribution's shape.
_RANGE_TESTS = (_RangeTest(5, 1.5, 0.5, True), _RangeTest(5, 5.0, 0.4, False), _RangeTest(1, 6.0, 0.1, False))
_MAJORITY_TOLERANCE = 0.5  # The relative change by which a standard price or fee still counts as the majority value.
_MIN_SHAPE_CORRELATION = 0.97  # Of the inner quantiles, as in a Q-Q plot.
_DATE_TOLERANCE_HOURS = 20 * 8766  # Dates have no scale, so they get 20 years in place of a factor.
_MIN_RANGE_VALUES = 20  # Fewer training values do not define a range.
_MIN_AFFECTED_FRACTION = 0.02  # Of all rows, so that the few entries of a nearly constant column stop nothing.
_MIN_CONSTANT_BASELINE = 0.3  # Detecting a constant column then takes at least 12 rows.
_QUANTILE_LEVELS = np.linspace(0, 1, 21)
_MIN_SWAP_DISTANCE = 0.2  # A Kolmogorov-Smirnov distance.
_MIN_BINARY_SWAP_DISTANCE = 0.4  # The indicators of two categories can trade their rates by ordinary drift.
_MIN_SWAP_CORRELATION_CHANGE = 0.15
_MAX_SWAP_RESIDUAL = 0.4  # Undoing a swap must leave at most this fraction of the distance from the training data.
_MAX_CORRELATED_COLUMNS = 100  # Bounds the size of a stored profile.


class ColumnDistribution(StoredSchema):
    """A summary of one column's training values. A text column has a numeric code for each category."""

    quantiles: list[float] = Field(alias="quantiles")  # At `_QUANTILE_LEVELS`.
    count: int = Field(alias="count")
    zero_rate: float = Field(alias="zero_rate")
    is_binary: bool = Field(alias="is_binary")
    is_continuous: bool = Field(alias="is_continuous")  # Whether it is a number, and most of its values are distinct.
    majority_value: float = Field(default=0.0, alias="majority_value")  # Like 0, it is left out of the range tests.
    range_value_count: int = Field(default=0, alias="range_value_count")
    limits: list[tuple[float, float]] = Field(default=[], alias="limits")  # Lower and upper, for each range test.
    is_date: bool = Field(alias="is_date")

    @classmethod
    def from_values(cls, values: np.ndarray, kind: ColumnKind) -> ColumnDistribution:
        """Summarize `values`, which have no NaN. Dates are in hours."""
        values = np.sort(values) if len(values) else np.zeros(1)  # A column of zeros passes every test.
        distinct_values, counts = np.unique(values, return_counts=True)
        distribution = cls(
            quantiles=_get_quantiles(values, _QUANTILE_LEVELS).tolist(),
            count=len(values),
            is_date=kind == "date",
            zero_rate=np.mean(values == 0),
            is_binary=len(distinct_values) <= 2,
            is_continuous=kind == "number" and len(distinct_values) > len(values) / 2,
        )
        if counts.max() > len(values) / 2:
            distribution.majority_value = float(distinct_values[counts.argmax()])
        range_values = values[(values != 0) & (values != distribution.majority_value)]
        if not len(range_values) and distribution.zero_rate:  # An indicator that is mostly set.
            range_values = values[values != 0]
        if kind != "text" and len(range_values) >= _MIN_RANGE_VALUES:
            distribution.range_value_count = len(range_values)
            distribution.limits = [_compute_limits(range_values, kind, test) for test in _RANGE_TESTS]
        return distribution

    def find_shifted_values(self, values: np.ndarray) -> np.ndarray:
        """Return a mask of the `values`, which have no NaN, that make the column fail a test."""
        is_zero = values == 0
        if self._has_excess_zeros(int(is_zero.sum()), len(values)):
            return np.asarray(is_zero)
        is_shifted = np.zeros(len(values), bool)
        if self.is_continuous and _is_significant(len(values), len(values), _MIN_CONSTANT_BASELINE):
            is_shifted |= values.min() == values.max() != self.majority_value
        majority_tolerance = 0 if self.is_date else _MAJORITY_TOLERANCE * abs(self.majority_value)
        is_tested = ~is_zero & (np.abs(values - self.majority_value) > majority_tolerance)
        tested_count = int(is_tested.sum())
        for test, (lower, upper) in zip(_RANGE_TESTS, self.limits, strict=False):
            # A negative value in a column that had none, such as -1 for unknown, keeps its sign.
            is_signed = test.requires_same_shape or self.is_date or self.quantiles[0] >= 0
            compared = values if is_signed else np.abs(values)
            is_outside = is_tested & ((compared < lower) | (compared > upper))
            outside_count = int(is_outside.sum())
            baseline_rate = 2 * (test.percent / 100 + 2 / self.range_value_count)  # The limits are estimates.
            is_large = outside_count >= max(test.min_fraction * tested_count, _MIN_AFFECTED_FRACTION * len(values))
            if not (is_large and _is_significant(outside_count, tested_count, baseline_rate)):
                continue
            if not test.requires_same_shape or self._has_same_shape(values):
                is_shifted |= is_outside
        return is_shifted

    def compute_distance(self, sorted_values: np.ndarray) -> float:
        """Return the Kolmogorov-Smirnov distance of `sorted_values` from the training values, at the `quantiles`."""
        fraction_below = np.searchsorted(sorted_values, self.quantiles, "left") / len(sorted_values)
        fraction_up_to = np.searchsorted(sorted_values, self.quantiles, "right") / len(sorted_values)
        return float(np.maximum(fraction_below - _QUANTILE_LEVELS, _QUANTILE_LEVELS - fraction_up_to).max())

    def _has_same_shape(self, values: np.ndarray) -> bool:
        """Test whether `values` are distributed like a linear function of the training values."""
        expected = self.quantiles[1:-1]
        observed = _get_quantiles(np.sort(values), _QUANTILE_LEVELS[1:-1])
        if len(set(expected)) < 3 or len(set(observed)) < 3:
            return False
        _, correlation, negated_correlation = np.corrcoef([expected, observed, -observed[::-1]])[0]
        return bool(max(correlation, negated_correlation) > _MIN_SHAPE_CORRELATION)

    def _has_excess_zeros(self, zero_count: int, value_count: int) -> bool:
        """Test whether nine tenths of the nonzero values are lost or, if training had no zeros, a fifth."""
        if self.zero_rate > 1 - _MIN_AFFECTED_FRACTION:
            return False
        retained_fraction, min_baseline_rate = (0.1, _MIN_CONSTANT_BASELINE) if self.zero_rate else (0.8, 0.02)
        is_large = value_count - zero_count < retained_fraction * (1 - self.zero_rate) * value_count
        baseline_rate = max(self.zero_rate + (1 - self.zero_rate) * 3 / (self.count + 3), min_baseline_rate)
        return is_large and _is_significant(zero_count, value_count, baseline_rate)


class ValueProfile(StoredSchema):
    """The distributions of a training table's columns. It contains cell values, so it stays with their owner."""

    columns: list[ColumnDistribution] = Field(default=[], alias="columns")
    correlations: list[list[float]] = Field(default=[], alias="correlations")  # Of ranks. Empty for a wide table.

    @classmethod
    def from_values(cls, values: np.ndarray, kinds: list[ColumnKind]) -> ValueProfile:
        """Summarize the training `values`, whose columns have these `kinds`."""
        columns = [
            ColumnDistribution.from_values(column[~np.isnan(column)], kind)
            for column, kind in zip(values.T, kinds, strict=True)
        ]
        if len(columns) > _MAX_CORRELATED_COLUMNS:
            return cls(columns=columns)
        return cls(columns=columns, correlations=_compute_rank_correlations(values).round(3).tolist())

    def find_shifted_cells(self, values: np.ndarray) -> np.ndarray:
        """Return a mask of the `values` by which their column is far outside its training range, or constant."""
        is_shifted = np.zeros(values.shape, bool)
        for index, (distribution, column) in enumerate(zip(self.columns, values.T, strict=True)):
            is_present = ~np.isnan(column)
            is_shifted[is_present, index] = distribution.find_shifted_values(column[is_present])
        # If one indicator is 1 throughout, the batch is of one category, such as a month, and others are rightly 0.
        if np.any(self._is_binary & (values == 1).all(axis=0)):
            is_shifted[:, self._is_binary] &= values[:, self._is_binary] != 0
        return is_shifted

    def find_swapped_columns(self, values: np.ndarray) -> list[int]:
        """Return the columns that have each other's training distribution, or each other's correlations."""
        return sorted(self._find_swapped_distributions(values) | self._find_swapped_correlations(values))

    @cached_property
    def _is_binary(self) -> np.ndarray:
        return np.array([distribution.is_binary for distribution in self.columns], bool)

    def _find_swapped_distributions(self, values: np.ndarray) -> set[int]:
        suspects = {}  # By column index: its sorted values, and the distance within which they fit another column.
        for index, (distribution, column) in enumerate(zip(self.columns, values.T, strict=True)):
            sorted_values = np.sort(column[~np.isnan(column)])
            if len(sorted_values) == 0 or sorted_values[0] == sorted_values[-1]:
                continue
            distance = distribution.compute_distance(sorted_values)
            is_binary = distribution.is_binary and len(np.unique(sorted_values)) == 2
            min_distance = _MIN_BINARY_SWAP_DISTANCE if is_binary else _MIN_SWAP_DISTANCE
            chance_distance = math.sqrt(MIN_LOG_EVIDENCE / 2 * (1 / len(sorted_values) + 1 / distribution.count))
            if distance > max(min_distance, chance_distance):
                suspects[index] = sorted_values, _MAX_SWAP_RESIDUAL * distance
        if len(suspects) > _MAX_CORRELATED_COLUMNS:  # Among so many, as in images of one class, some fit by chance.
            return set()
        fits = {
            (index, other)
            for index, (sorted_values, max_distance) in suspects.items()
            for other in suspects
            if self.columns[other].compute_distance(sorted_values) < max_distance
        }
        # Three or more columns may have rotated, so the fit need not be mutual.
        displaced = {index for index, _ in fits}
        return {index for index, other in fits if other in displaced}

    def _find_swapped_correlations(self, values: np.ndarray) -> set[int]:
        if len(self.correlations) < 3 or len(values) < 2:
            return set()
        expected = np.array(self.correlations)
        observed = _compute_rank_correlations(values)
        # The correlations of a column depend on its rows other than the majority, which may be few.
        is_informative = ~np.isnan(values) & (values != [column.majority_value for column in self.columns])
        row_counts = np.minimum(is_informative.sum(axis=0), [column.count for column in self.columns]).clip(min=1)
        chance_change = np.sqrt(2 * MIN_LOG_EVIDENCE / np.minimum.outer(row_counts, row_counts))
        is_changed = np.abs(observed - expected) > np.maximum(chance_change, _MIN_SWAP_CORRELATION_CHANGE)
        suspects = np.flatnonzero(is_changed.any(axis=1)).tolist()
        swapped = set()
        for pair in ([first, second] for first in suspects for second in suspects if first < second):
            others = np.delete(np.arange(len(expected)), pair)
            observed_rows, expected_rows = observed[pair][:, others], expected[pair][:, others]
            distances = np.linalg.norm(observed_rows - expected_rows, axis=1)
            swapped_differences = observed_rows - expected_rows[::-1]
            swapped_distances = np.linalg.norm(swapped_differences, axis=1)
            if is_changed[pair][:, others].any(axis=1).all() and np.all(
                swapped_distances < _MAX_SWAP_RESIDUAL * distances
            ):
                swapped.update(pair)
        return swapped


def describe_value_drift(columns: str, *, override: str = "pass --allow-drift") -> str:
    """Return the error message for drift in `columns`, a phrase such as "3 columns". `override` disables the test."""
    return (
        f"In {columns}, the values differ grossly from those in training, as with another unit, only zeros, or swapped "
        f"columns. Export them as for training or, if the values are right, train again or {override}."
    )


def _get_quantiles(sorted_values: np.ndarray, levels: np.ndarray) -> np.ndarray:
    """Return the least value up to which there are `levels` of the values. It is faster than `np.quantile`."""
    return np.asarray(sorted_values[(np.ceil(levels * len(sorted_values)).astype(int) - 1).clip(min=0)])


def _compute_limits(values: np.ndarray, kind: ColumnKind, test: _RangeTest) -> tuple[float, float]:
    is_signed = test.requires_same_shape or kind == "date"
    levels = np.array([test.percent, 100 - test.percent]) / 100
    lower, upper = _get_quantiles(np.sort(values if is_signed else np.abs(values)), levels).tolist()
    if kind == "date":
        return lower - _DATE_TOLERANCE_HOURS, upper + _DATE_TOLERANCE_HOURS
    return min(lower * test.factor, lower / test.factor), max(upper * test.factor, upper / test.factor)


def _is_significant(count: int, total: int, baseline_rate: float) -> bool:
    return compute_log_evidence(count, total, baseline_rate) > MIN_LOG_EVIDENCE


def _compute_rank_correlations(values: np.ndarray) -> np.ndarray:
    """Return Spearman's correlations of the columns. NaN has the middle rank, and a constant column correlates at 0."""
    ranks = np.zeros(values.shape)
    for index, column in enumerate(values.T):
        is_present = ~np.isnan(column)
        _, inverse, counts = np.unique(column[is_present], return_inverse=True, return_counts=True)
        ranks[is_present, index] = (2 * np.cumsum(counts) - counts - counts.sum())[inverse]
    ranks /= np.linalg.norm(ranks, axis=0).clip(min=1)
    return np.asarray(ranks.T @ ranks)
