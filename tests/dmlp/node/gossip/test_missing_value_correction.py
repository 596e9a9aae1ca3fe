"""Values that did not occur in training must not change the mean prediction."""

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import sparse

from flower_dmlp import DmlpClassifier, DmlpRegressor

GROUPS = {"a": ["plan", "day"], "b": ["debt", "age"]}


@pytest.fixture(scope="module")
def customers():
    """A table, and a noisy continuous target."""
    rng = np.random.default_rng(0)
    x = pd.DataFrame(
        {
            "plan": rng.choice(["basic", "plus", "gold"], 3000, p=[0.5, 0.3, 0.2]),
            "day": pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.integers(0, 31, 3000), "D"),
            "debt": rng.lognormal(0, 2, 3000),
            "age": rng.normal(size=3000),
        }
    )
    return x, 4 * (x.plan == "gold") + np.log(x.debt) / 2 + x.age + rng.logistic(size=3000)


def make_tables_with_unknown_column(x):
    return [
        x.assign(day=x.day + pd.Timedelta(days=182)),
        x.assign(day=x.day - pd.Timedelta(days=3640)),
        x.assign(day=pd.NaT),
        x.assign(plan="platinum"),
        x.assign(plan=None),
        x.assign(debt=np.nan),
        x.assign(age=np.nan),
    ]


@pytest.mark.parametrize(
    "settings",
    [
        pytest.param({}, id="default"),
        pytest.param({"preset": "paper", "max_rounds": 200}, id="paper"),
        pytest.param({"joint_units": 8}, id="joint"),
        pytest.param({"modules": {"a": torch.nn.Linear}, "local_steps": 40}, id="module"),
    ],
)
def test_unknown_column_preserves_mean_probability(customers, settings):
    x, target = customers
    model = DmlpClassifier(groups=GROUPS, **settings).fit(x, target > 3)
    expected = model.predict_proba(x)[:, 1].mean()
    for table in make_tables_with_unknown_column(x):
        assert model.predict_proba(table)[:, 1].mean() == pytest.approx(expected, abs=0.01)


def test_unknown_column_preserves_mean_of_each_class(customers):
    x, target = customers
    model = DmlpClassifier(groups=GROUPS).fit(x, np.digitize(target, [0, 4]))
    expected = model.predict_proba(x).mean(axis=0)
    for table in make_tables_with_unknown_column(x):
        assert model.predict_proba(table).mean(axis=0) == pytest.approx(expected, abs=0.01)


def test_unknown_column_preserves_mean_of_regression(customers):
    x, target = customers
    model = DmlpRegressor(groups=GROUPS).fit(x, 1000 * target)
    expected = model.predict(x).mean()
    for table in make_tables_with_unknown_column(x):
        assert model.predict(table).mean() == pytest.approx(expected, abs=20 * target.std())


def test_missing_column_of_wide_sparse_matrix_preserves_mean_probability():
    x = sparse.random_array((2000, 400), density=0.01, rng=0).toarray()
    x[:, 0] = np.arange(2000) % 5 == 0
    model = DmlpClassifier().fit(sparse.csr_array(x), x[:, 0] > 0)
    x[:, 0] = np.nan
    assert model.predict_proba(sparse.csr_array(x))[:, 1].mean() == pytest.approx(0.2, abs=0.01)


def test_missingness_that_was_learned_in_training_is_not_corrected():
    x = np.random.default_rng(0).normal(size=(2000, 2))
    y = np.arange(2000) < 60
    x[y, 0] = np.nan
    assert DmlpClassifier().fit(x, y).predict_proba(x[y])[:, 1].min() > 0.9


def test_outlier_in_significant_column_is_clipped_and_not_imputed():
    x = np.random.default_rng(0).random((2000, 2))
    model = DmlpRegressor().fit(x, 10 * x[:, 0] + np.resize([-1, 1], 2000))
    assert model.predict([[50, 0.5], [-50, 0.5]]) == pytest.approx([10, 0], abs=0.3)
