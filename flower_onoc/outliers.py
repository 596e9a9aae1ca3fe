"""Outlier detection, so that class models are fitted without sentinel values and isolated rows.

A single cell of −999 would determine its column's scale, and a direction fitted to an isolated row would disclose
that row. Throughout, `x` has shape (rows, columns), and NaN marks a missing value.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

_ALL_NINES = 10.0 ** np.arange(2, 16) - 1  # 99, 999, ...: common codes for "unknown".
# The ratio of successive distances from the median that marks a jump. Early ratios are noisy, so they need more.
_JUMP_RATIO = 3.0
_EARLY_JUMP_RATIO = 200.0
_FREQUENT_VALUE_SHARE = 0.25  # A zero or a discrete level with this share of a column is never an outlier.
_SECOND_MODE_SHARE = 0.03  # Distant values with this share of a column form a second mode.
_MAX_MEDIAN_ROWS = 500  # Bounds the time of the column medians.
_MAX_DISTANCES_PER_BATCH = 5_000_000  # Bounds the memory of the pairwise distances.


def is_sentinel_like(x: np.ndarray) -> np.ndarray:
    """Return, for each cell, whether it is a negative integer or one of 99, 999 and so on."""
    return ((x < 0) & (x == np.floor(x))) | np.isin(x, _ALL_NINES)


def find_outlier_cells(x: np.ndarray, min_cluster_size: int) -> np.ndarray:
    """Return a mask of the sentinel values and typing errors. A value that fills half its column is neither."""
    sorted_x = np.sort(x, 0)
    observed_counts = np.isfinite(x).sum(0)
    quartile_indices = np.maximum(observed_counts - 1, 0) * np.array([[0.25], [0.5], [0.75]])
    lower, median, upper = np.take_along_axis(sorted_x, quartile_indices.round().astype(np.intp), 0)
    # A nearly constant column has no scale, so it uses the table's median interquartile range.
    ranges = (upper - lower)[upper > lower]
    table_scale = max(1.0, float(np.median(ranges))) if len(ranges) else 1.0
    # Most columns have no cell far enough from the median for a jump, and are skipped.
    is_distant = np.abs(x - median) > _JUMP_RATIO * np.minimum(median - lower, upper - median)
    outlier_cells = np.zeros(x.shape, bool)
    for column in np.flatnonzero((is_distant | is_sentinel_like(x)).any(0)):
        sorted_cells = sorted_x[: observed_counts[column], column].astype(float)
        outlier_values = _find_outlier_values(sorted_cells, table_scale, min_cluster_size)
        if len(outlier_values):
            outlier_cells[:, column] = np.isin(x[:, column], outlier_values)
    return outlier_cells


def _find_outlier_values(sorted_cells: np.ndarray, table_scale: float, min_cluster_size: int) -> np.ndarray:
    """Return a column's values beyond a jump, a single negative integer, and isolated values such as 999."""
    values, counts = np.unique(sorted_cells, return_counts=True)
    # Values such as 999 need no jump, so they are tested last, against the range of the inliers.
    is_nines = np.isin(np.abs(values), _ALL_NINES) & (2 * counts < len(sorted_cells))
    if is_nines.all():
        return values[:0]
    inliers = values[~is_nines]
    inliers = inliers[_find_values_before_jump(inliers, counts[~is_nines], table_scale, min_cluster_size)]
    if len(inliers) > 1 and inliers[0] < 0 <= inliers[1] and inliers[0] % 1 == 0:
        negative_share = counts[values == inliers[0]][0] / len(sorted_cells)
        # In an ordinal column such as −1, 0, 1, the negative value is a regular level.
        is_ordinal = inliers[1] - inliers[0] <= 2 and (inliers % 1 == 0).all()
        is_level = is_ordinal and (len(inliers) < min_cluster_size or negative_share > _SECOND_MODE_SHARE)
        if negative_share < 0.5 and not is_level:
            inliers = inliers[1:]
    distances = np.maximum(inliers[0] - values, values - inliers[-1])
    is_isolated = (distances > (inliers[-1] - inliers[0]) / 2) | ((values < 0) & (inliers[0] >= 0))
    return values[np.where(is_nines, is_isolated & (distances > np.abs(values) / 4), ~np.isin(values, inliers))]


def _find_values_before_jump(
    values: np.ndarray, counts: np.ndarray, table_scale: float, min_cluster_size: int
) -> np.ndarray:
    """Return a mask of the sorted unique `values` that precede the first jump in distance from the median.

    With the distances in order, 0 = d_0 ≤ d_1 ≤ ..., a jump is d_(k+1) > (3 + 200 / k²) d_k. A long tail has none.
    A jump does not count within the nearer half of the cells, or before a second mode of many values.
    """
    total = counts.sum()
    median = values[np.searchsorted(counts.cumsum(), total / 2)]
    # A frequent zero, or a frequent value of a discrete column, is valid at any distance.
    is_frequent = counts >= max(min_cluster_size, _FREQUENT_VALUE_SHARE * total)
    is_exempt = (is_frequent & ((values == 0) | (len(values) <= min_cluster_size))) | (2 * counts >= total)
    is_inlier = np.ones(len(values), bool)
    order = np.argsort(np.abs(values - median), kind="stable")
    while len(remaining := order[is_inlier[order]]) > 1:
        k = np.arange(len(remaining) - 1)
        distances = np.abs(values[remaining] - median)
        min_distance = max(table_scale, abs(median)) if is_exempt[remaining[0]] else 0
        inner_distances = np.maximum(distances[:-1], min_distance * (k < min_cluster_size - 1))
        is_jump = distances[1:] > (_JUMP_RATIO + _EARLY_JUMP_RATIO / np.maximum(k, 2) ** 2) * inner_distances
        is_jump &= 2 * counts[remaining].cumsum()[:-1] > counts[remaining].sum()
        rare_counts = (counts * ~is_exempt)[remaining]
        outer_counts = rare_counts.sum() - rare_counts.cumsum()[:-1]
        is_minor = (len(k) - k < min_cluster_size) | (outer_counts < _SECOND_MODE_SHARE * rare_counts.sum())
        is_jump &= (outer_counts > 0) & is_minor
        is_jump[0] &= len(remaining) == 2  # Several values beside one dominant value are valid.
        if not is_jump.any():
            break
        beyond_jump = remaining[is_jump.argmax() + 1 :]
        is_inlier[beyond_jump] = is_exempt[beyond_jump]
    return is_inlier


def find_outlier_rows(x: np.ndarray, outlier_cells: np.ndarray, min_cluster_size: int) -> np.ndarray:
    """Return a mask of the rows that consist mostly of `outlier_cells`, or that are isolated.

    A row is isolated if fewer than `min_cluster_size` rows lie within twice the class's radius: the distance from
    the median that covers three quarters of the rows. The radius of n rows and D columns may be small by chance,
    so the exact factor is 2 + 5 / n + 40 / (n D).
    """
    if not x.size:
        return np.zeros(len(x), bool)
    x = x - np.median(x[:_MAX_MEDIAN_ROWS], 0)
    squared_norms = np.einsum("ij,ij->i", x, x)
    threshold = (2 + 5 / len(x) + 40 / x.size) ** 2 * np.quantile(squared_norms, 0.75, method="lower")
    is_isolated = (squared_norms > threshold) & (threshold > 0)
    batch_count = is_isolated.sum() * len(x) // _MAX_DISTANCES_PER_BATCH + 1
    for rows in np.array_split(np.flatnonzero(is_isolated), batch_count):
        squared_distances = compute_relative_distances(x[rows], x) + squared_norms[rows, None]
        is_isolated[rows] = (squared_distances <= threshold).sum(1) < min_cluster_size
    return is_isolated | (outlier_cells.mean(1) > 0.5 + outlier_cells.mean())


def remove_outliers(
    x: np.ndarray, outlier_cells: np.ndarray, outlier_rows: np.ndarray, min_cluster_size: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return `x` without `outlier_rows` and with NaN in `outlier_cells`, and the indices of the remaining rows.

    Where that would leave fewer than `min_cluster_size` values, outliers are replaced by the column's median instead.
    """
    is_removed = (outlier_cells | outlier_rows[:, None]) & np.isfinite(x)
    x = np.where(is_removed, np.nan, x)
    observed_counts = np.isfinite(x).sum(0)
    is_imputed = is_removed & (observed_counts < min_cluster_size) & (observed_counts > is_removed.sum(0))
    columns = is_imputed.any(0)
    if columns.any():
        values, mask = x[:, columns], is_imputed[:, columns]
        medians = np.nanmedian(values, 0)
        x[:, columns] = np.where(mask, medians, values)
    row_count = max(min_cluster_size, np.sum(~outlier_rows))
    row_indices = np.sort(np.argsort(outlier_rows, kind="stable")[:row_count])
    return x[row_indices], row_indices


class OutlierBounds(NamedTuple):
    """The range of each column in which a class's values are expected."""

    lower: np.ndarray
    upper: np.ndarray

    @classmethod
    def fit(cls, x: np.ndarray, scale: np.ndarray | float, min_cluster_size: int) -> OutlierBounds:
        """Fit to the means of the `min_cluster_size` smallest and largest values. One extreme would be a sample."""
        smallest = np.nan_to_num(np.sort(x, 0)[:min_cluster_size].mean(0))
        largest = np.nan_to_num(-np.sort(-x, 0)[:min_cluster_size].mean(0))
        margin = (largest - smallest) / 4 + 2 * scale
        lower = np.where((x < 0).any(0), smallest - margin, np.maximum(smallest - margin, 0))
        return cls(lower, largest + margin)

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> OutlierBounds:
        return cls(arrays["low"], arrays["high"])

    def to_arrays(self) -> dict[str, np.ndarray]:
        return {"low": self.lower, "high": self.upper}

    def find_violations(self, x: np.ndarray) -> np.ndarray:
        """Return a mask of the cells a whole range outside the bounds, or outside them and like a sentinel."""
        excess = np.maximum(self.lower - x, x - self.upper)
        is_sentinel = excess > 0
        is_sentinel[is_sentinel] = is_sentinel_like(x[is_sentinel])
        return is_sentinel | (excess > self.upper - self.lower)


def compute_relative_distances(x: np.ndarray, centres: np.ndarray) -> np.ndarray:
    """Return |x − centre|² − |x|² for each row and centre, which orders the centres as the distance does."""
    distances = x @ (-2 * centres.T)
    distances += np.einsum("ij,ij->i", centres, centres)
    return distances
