"""The offline estimate of what a passive party's columns would disclose."""

import numpy as np
import pandas as pd
import pytest

from flower_base.errors import UserError
from flower_dmlp.disclosure import compute_reconstruction_r2, estimate_disclosure


@pytest.fixture(scope="module")
def table():
    rng = np.random.default_rng(0)
    columns = {f"amount {index}": rng.lognormal(size=400) for index in range(4)}
    since = pd.Series(pd.Timestamp("2020") + pd.to_timedelta(rng.integers(999, size=400), "D")).where(
        rng.random(400) < 0.9
    )
    return pd.DataFrame(columns | {"since": since, "plan": rng.choice(["a", "b", None], 400), "constant": 1.0})


def estimate_by_column(table, max_values, score_noise=0.05):
    return pd.DataFrame(estimate_disclosure(table, max_values, score_noise)).set_index("column")


def test_made_up_labels_disclose_more_than_true_ones_and_grow_with_the_budget(table):
    small, large = (estimate_by_column(table, max_values) for max_values in (1, 9))
    assert list(large.index) == list(table.columns)
    assert large.loc["constant"].tolist() == [0, 0]
    assert large.with_made_up_labels.drop("constant").min() > 0.8
    assert large.with_true_labels.mean() < 0.3
    assert small.with_made_up_labels.mean() < 0.3


def test_noise_lowers_the_estimate_for_true_labels(table):
    exact, noisy = (estimate_by_column(table.iloc[:, :2], 6, noise).with_true_labels.mean() for noise in (0, 0.05))
    assert exact > noisy + 0.1


def test_budget_of_zero_discloses_nothing(table):
    assert not estimate_by_column(table, 0).to_numpy().any()


@pytest.mark.parametrize(("rows", "columns", "message"), [(99, 2, "at least 100 rows"), (400, 0, "no feature column")])
def test_table_that_is_too_small_is_rejected(table, rows, columns, message):
    with pytest.raises(UserError, match=message):
        estimate_disclosure(table.iloc[:rows, :columns], 6, 0.05)


def test_table_of_constants_discloses_nothing(table):
    assert not estimate_by_column(table[["constant"]], 6).to_numpy().any()


def test_reconstruction_is_scored_only_on_unknown_rows():
    x, noise = np.random.default_rng(0).normal(size=(2, 300, 1))
    targets = np.hstack([x, np.abs(x), noise, np.ones_like(x)])
    np.testing.assert_allclose(compute_reconstruction_r2([x], targets, 150), [1, 1, 0, np.nan], atol=0.05)
