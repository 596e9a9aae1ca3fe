import numpy as np
import pytest

from flower_base.files.drift import find_drifted_columns, has_column_drift, has_row_drift, is_category_drift


@pytest.mark.parametrize(("row_count", "expected"), [(0, False), (11, False), (12, True)])
def test_column_drift_needs_12_rows(row_count, expected):
    assert has_column_drift(row_count, row_count, 0.0) == expected


@pytest.mark.parametrize(("missing_count", "expected"), [(1900, False), (2100, True)])
def test_row_drift_needs_a_fifth_of_the_rows(missing_count, expected):
    assert has_row_drift(missing_count, 10_000, 0.0) == expected


def test_find_drifted_columns_compares_each_column_with_its_training_rate():
    missing_mask = np.tile([True, True, False, True], (50, 1))
    assert find_drifted_columns(missing_mask, {0: 0.0, 1: 0.95, 2: 0.0}) == [0]


@pytest.mark.parametrize(("empty_count", "expected"), [(4, True), (5, False)])
def test_category_drift_needs_mostly_non_empty_values(empty_count, expected):
    assert is_category_drift(np.arange(10) < empty_count) == expected
