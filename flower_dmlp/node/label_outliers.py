"""Detects regression labels that are codes for a missing value, or typing errors. One of them can dominate the loss.

A label is an outlier only if the tail of the other labels cannot explain it, so heavy-tailed labels are accepted.
"""

import re
from collections.abc import Sequence

import numpy as np

from flower_base.errors import RemoteSafeError, UserError
from flower_dmlp.rows import Rows

KEEP_LABELS = "labels"  # In `Owner.keep`, it disables the check.

_SENTINEL_PATTERN = re.compile(r"-1|-?9{2,}(\.9+)?|-9")
_MAX_OUTLIER_VALUES = 20  # More distinct values, or more than a hundredth of the rows, are a population of their own.
_MAX_OUTLIER_RATE = 0.05  # Of the rows. A sentinel may have any share.
_MIN_OTHER_VALUES = 3
_MIN_GAP_RANGES = 3  # An outlier lies beyond the other labels by this many times their range,
_MIN_SENTINEL_GAP_RANGES = 1.5  # or by this many if it looks like a sentinel.
_TAIL_ROWS = 50  # The tail index is estimated from this many of the most extreme labels.
_FALSE_ALARM_RATE = 1e-4  # For each tail of labels that have a Pareto distribution.
_MAX_TAIL_RATIO = 1000  # No tail with a finite mean explains a larger ratio of successive values.
_MAX_LISTED_ROWS = 5


def check_label_outliers(data: Rows, y: np.ndarray, keep: Sequence[str]) -> None:
    """Raise an error if `y`, the regression labels of `data`, has outliers. Rows with the weight 0 are ignored."""
    if KEEP_LABELS in keep:
        return
    rows = np.arange(len(y)) if data.weights is None else np.flatnonzero(data.weights)
    values, counts = np.unique(y[rows].astype(np.float64), return_counts=True)
    is_sentinel = np.zeros(len(values), bool)
    for index in {*range(len(values))[:_MAX_OUTLIER_VALUES], *range(len(values))[-_MAX_OUTLIER_VALUES:]}:
        is_sentinel[index] = bool(_SENTINEL_PATTERN.fullmatch(f"{values[index]:.15g}"))
    low_count = _count_negative_sentinels(values, is_sentinel)
    high_count = _count_upper_outliers(values[low_count:], counts[low_count:], is_sentinel[low_count:])
    inliers = slice(low_count, len(values) - high_count)
    low_count += _count_upper_outliers(-values[inliers][::-1], counts[inliers][::-1], is_sentinel[inliers][::-1])
    if not low_count + high_count:
        return
    minimum, maximum = values[low_count], values[-1 - high_count]
    outlier_rows = rows[(y[rows] < minimum) | (y[rows] > maximum)]
    listed_rows = ", ".join(
        f"{y[row]:.15g} in data row {row + 1}" + (f" (id {data.ids[row]!r})" if data.ids else "")
        for row in outlier_rows[:_MAX_LISTED_ROWS]
    )
    raise RemoteSafeError(
        f"{len(outlier_rows):,} of its labels lie far outside the others, like a code for a missing value or a typing "
        "error, and would distort the model. The node's log names their rows. Correct or delete those rows or, if the "
        f"labels are right, pass --keep {KEEP_LABELS} or `keep=[{KEEP_LABELS!r}]`."
    ) from UserError(f"The other labels range from {minimum:.15g} to {maximum:.15g}. The outliers: {listed_rows}.")


def _count_negative_sentinels(values: np.ndarray, is_sentinel: np.ndarray) -> int:
    """Count the negative ones among the sorted `values`, if all are sentinels and the others all exceed 1."""
    count = int(np.searchsorted(values, 0))
    is_isolated = len(values) - count >= _MIN_OTHER_VALUES and values[count] > 1
    return count if is_isolated and is_sentinel[:count].all() else 0


def _count_upper_outliers(values: np.ndarray, row_counts: np.ndarray, is_sentinel: np.ndarray) -> int:
    """Count the largest of the sorted, distinct `values` that are outliers. `row_counts` are their frequencies."""
    total_count = row_counts.sum()
    max_count = int(np.clip(total_count // 100, _MIN_OTHER_VALUES, _MAX_OUTLIER_VALUES))
    for count in range(min(max_count, len(values) - _MIN_OTHER_VALUES), 0, -1):
        others, candidate = values[:-count], values[-count]
        # The least values may be outliers too.
        trimmed_count = min(max_count, len(others) // 10)
        gap_ranges = (candidate - others[-1]) / (others[-1] - others[trimmed_count])
        if is_sentinel[-count:].all() and gap_ranges > _MIN_SENTINEL_GAP_RANGES:
            return count
        is_rare = row_counts[-count:].sum() <= max(_MAX_OUTLIER_RATE * total_count, 1)
        if is_rare and gap_ranges > _MIN_GAP_RANGES and _is_beyond_tail(candidate, others, row_counts[:-count]):
            return count
    return 0


def _is_beyond_tail(candidate: float, values: np.ndarray, row_counts: np.ndarray) -> bool:
    """Test whether `candidate` is too large to be the maximum of a Pareto tail that continues the sorted `values`.

    In such a tail, j × log(j-th largest / next largest) is exponential, and Hill's estimator is the mean of k of
    these. The ratio of one more to that mean exceeds t with the probability (1 + t / k) ** −k.
    """
    center = values[(len(values) - 1) // 2]
    tail = values.repeat(row_counts * (values > center))[-_TAIL_ROWS - 1 :]
    log_excess = np.log(tail - center)
    log_ratio = np.log(candidate - center) - log_excess[-1]
    if len(log_excess) == 1:
        return bool(log_ratio > np.log(_MAX_TAIL_RATIO))
    limit = (log_excess - log_excess[0]).sum() * (_FALSE_ALARM_RATE ** (-1 / (len(log_excess) - 1)) - 1)
    return bool(log_ratio > min(limit, np.log(_MAX_TAIL_RATIO)))
