"""The test for missing-rate drift: whether new rows have far more missing values than the training rows had.

A model accepts missing values and unknown categories, and both count as missing here. Without this test, a failed
export, or one whose category codes have changed, would be scored as if every row were the average row.
"""

import math
from collections.abc import Mapping, Sequence

import numpy as np

MIN_LOG_EVIDENCE = math.log(1e6)  # Sampling noise alone should almost never stop a prediction.


def compute_log_evidence(count: int, total: int, baseline_rate: float) -> float:
    """Return −log of the Chernoff bound on `count` or more events in `total` trials: total · KL(rate ‖ baseline)."""
    observed_rate = count / max(total, 1)
    if observed_rate <= baseline_rate:
        return 0.0
    outcome_rates = [(observed_rate, baseline_rate), (1 - observed_rate, 1 - baseline_rate)]
    return total * sum(observed * math.log(observed / baseline) for observed, baseline in outcome_rates if observed)


def has_missing_rate_drift(
    missing_count: int, row_count: int, training_rate: float, *, retained_fraction: float, min_baseline_rate: float
) -> bool:
    """Test whether `missing_count / row_count` is both substantially and significantly above `training_rate`.

    The increase is substantial if less than `retained_fraction` of the non-missing rate remains. It is significant if
    its probability is below 10⁻⁶ at `training_rate`, or at `min_baseline_rate` if that is higher.
    """
    is_substantial = row_count - missing_count < retained_fraction * (1 - training_rate) * row_count
    baseline_rate = max(training_rate, min_baseline_rate)
    return is_substantial and compute_log_evidence(missing_count, row_count, baseline_rate) > MIN_LOG_EVIDENCE


def has_row_drift(missing_count: int, row_count: int, training_rate: float) -> bool:
    """Test whether a fifth of the usable rows are lost. `missing_count` counts the rows with only missing values."""
    return has_missing_rate_drift(
        missing_count, row_count, training_rate, retained_fraction=0.8, min_baseline_rate=0.02
    )


def has_column_drift(missing_count: int, row_count: int, training_rate: float) -> bool:
    """Test whether four fifths of one column's usable values are lost. Detecting that takes at least 12 rows."""
    return has_missing_rate_drift(missing_count, row_count, training_rate, retained_fraction=0.2, min_baseline_rate=0.3)


def find_drifted_columns(missing_mask: np.ndarray, training_rates: Mapping[int, float]) -> list[int]:
    """Return the columns of `missing_mask` (rows, columns) that drifted from `training_rates`, both by index."""
    missing_counts = missing_mask.sum(axis=0).tolist()
    row_count = len(missing_mask)
    return [index for index, rate in training_rates.items() if has_column_drift(missing_counts[index], row_count, rate)]


def is_category_drift(empty_mask: np.ndarray) -> bool:
    """Test whether a drifted text column has new categories, and not empty values. `empty_mask` marks the latter.

    New categories, such as the name of the current month, are acceptable if the model hardly depends on the column.
    """
    return bool(empty_mask.mean() < 0.5)


def format_column_names(names: Sequence[str]) -> str:
    """List the first ten `names` for an error message."""
    return ", ".join(map(repr, names[:10]))


def describe_column_drift(columns: str, *, override: str = "pass --allow-gaps") -> str:
    """Return the error message for drift in `columns`, a phrase such as "3 columns". `override` disables the test."""
    return (
        f"In {columns}, most values are missing or are categories that did not occur in training. "
        f"Export them as for training or, if the values really are unknown, {override}."
    )
