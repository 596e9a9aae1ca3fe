import inspect
import signal
from copy import copy

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.datasets import load_breast_cancer, load_diabetes, load_digits, load_iris
from sklearn.metrics import recall_score, roc_auc_score
from sklearn.model_selection import GridSearchCV, train_test_split
from sklearn.utils.estimator_checks import parametrize_with_checks

from flower_base.errors import UserError
from flower_dmlp import DmlpClassifier, DmlpConfig, DmlpRegressor


def split_in_half(x, y):
    return train_test_split(x, y, test_size=0.5, random_state=0)


@pytest.fixture(scope="module")
def cancer():
    return split_in_half(*load_breast_cancer(return_X_y=True))


WEIGHT_EQUIVALENCE_FAILURE = "Repeated rows fall into other batches, and on both sides of the validation split."


@parametrize_with_checks(
    [DmlpClassifier(max_rounds=8), DmlpRegressor(max_rounds=8)],
    expected_failed_checks=lambda _: {
        f"check_sample_weight_equivalence_on_{layout}_data": WEIGHT_EQUIVALENCE_FAILURE
        for layout in ("dense", "sparse")
    },
)
def test_sklearn_estimator_checks(estimator, check):
    check(estimator)


def test_settings_are_estimator_parameters():
    missing = set(DmlpConfig.model_fields) - set(inspect.signature(DmlpRegressor).parameters)
    assert missing == {"seed", "max_absence"}


@pytest.mark.parametrize(
    "options",
    [
        {"n_nodes": 2},
        {"n_nodes": 7, "topology": "ring"},
        {"n_nodes": 6, "topology": "star"},
        {"n_nodes": 100, "overlap_ratio": 0.1, "max_rounds": 8},
        {"n_nodes": 4, "preset": "paper", "max_rounds": 150},
    ],
    ids=str,
)
def test_defaults_are_accurate_on_any_topology(cancer, options):
    x, x_test, y, y_test = cancer
    model = DmlpClassifier(**options).fit(x, y)
    assert len(model.groups_) == options["n_nodes"]
    assert roc_auc_score(y_test, model.predict_proba(x_test)[:, 1]) > 0.97


def test_classifier_handles_many_classes():
    x, x_test, y, y_test = split_in_half(*load_digits(return_X_y=True))
    assert DmlpClassifier(8, max_rounds=25).fit(x, y).score(x_test, y_test) > 0.94


def test_classifier_handles_few_rows():
    x, y = load_iris(return_X_y=True)
    assert DmlpClassifier().fit(x[::8], y[::8]).score(x, y) > 0.85


def test_regressor_matches_least_squares():
    x, x_test, y, y_test = split_in_half(*load_diabetes(return_X_y=True))
    weights = np.linalg.lstsq(np.c_[x, np.ones(len(x))], y)[0]
    pooled_rmse = np.sqrt(np.mean((x_test @ weights[:-1] + weights[-1] - y_test) ** 2))
    predictions = DmlpRegressor(3).fit(x, y).predict(x_test)
    assert np.sqrt(np.mean((predictions - y_test) ** 2)) < 1.02 * pooled_rmse


@pytest.fixture(scope="module")
def rare_class_model():
    """A fitted model, and test rows with their labels and true probabilities of the rare class."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(20_000, 6))
    true_probabilities = 1 / (1 + np.exp(4.5 - 0.7 * x.sum(axis=1)))
    y = np.where(rng.random(20_000) < true_probabilities, "fraud", "honest")
    return DmlpClassifier(3).fit(x[:10_000], y[:10_000]), x[10_000:], y[10_000:], true_probabilities[10_000:]


def test_rare_class_probabilities_are_calibrated(rare_class_model):
    model, x, _, true_probabilities = rare_class_model
    probabilities = model.predict_proba(x)[:, 0]
    assert probabilities.mean() == pytest.approx(true_probabilities.mean(), rel=0.15)
    assert np.abs(probabilities - true_probabilities).mean() < 0.01


def test_balanced_prediction_recalls_rare_class(rare_class_model):
    model, x, y, _ = rare_class_model
    assert recall_score(y, model.predict(x), average=None)[0] < 0.3
    assert recall_score(y, copy(model).set_params(balanced=True).predict(x), average=None).min() > 0.7


def test_named_groups_of_mixed_table_get_their_own_networks():
    rng = np.random.default_rng(0)
    table = pd.DataFrame(
        {
            "income": np.where(rng.random(1200) < 0.05, np.nan, rng.lognormal(10, 1.5, 1200)),
            "plan": rng.choice(["basic", "gold"], 1200),
            "note": [f"call {n}: {rng.choice(['angry', 'glad'])}" for n in range(1200)],
            "seen": pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.integers(0, 700, 1200), "D"),
            "colour": rng.choice(["red", "blue"], 1200),
        }
    )
    y = (
        np.log(table["income"].fillna(22_000) / 22_000)
        + 2 * (table["plan"] == "gold")
        + 2 * table["note"].str.contains("glad")
        + 2 * (table["seen"].dt.day_of_week > 4)
    ) > 2.5
    model = DmlpClassifier(
        groups={"bank": ["income"], "shop": ["plan", "note"], "phone": "seen", "idle": ["colour"]},
        hidden={"bank": (16, 8), "shop": ()},
        modules={"phone": lambda n_in, n_out: torch.nn.Linear(n_in, n_out)},
        max_rounds=40,
    ).fit(table[:900], y[:900])
    test_table = table[900:].copy()
    test_table.loc[::9, "colour"] = "never seen"
    assert roc_auc_score(y[900:], model.predict_proba(test_table)[:, 1]) > 0.95
    gains = {name: value.loss_without - value.loss for name, value in model.contributions_.items()}
    assert min(gains, key=gains.get) == "idle"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"groups": {"a": ["age"], "b": ["dept"]}}, r"lacks: \['dept'\]"),
        ({"groups": [[0], [7]]}, "does not fit the columns"),
        ({"hidden": {"bank": 8}}, r"no nodes named \['bank'\]"),
        ({"hidden": (8, 0)}, "`hidden` must be integer widths"),
        ({"n_nodes": 0}, "`n_nodes` must be .* but is 0"),
        ({"learning_rate": -1}, "learning-rate=-1"),
    ],
)
def test_fit_rejects_invalid_parameter(options, message):
    table = pd.DataFrame({"age": range(40), "debt": range(40)})
    with pytest.raises(UserError, match=message):
        DmlpClassifier(**options).fit(table, [0, 1] * 20)


def test_interrupt_keeps_best_model_so_far(cancer):
    class InterruptingLinear(torch.nn.Linear):
        batch_count = 0

        def forward(self, rows):
            self.batch_count += self.training
            if self.training and self.batch_count == 35:
                signal.raise_signal(signal.SIGINT)
            return super().forward(rows)

    x, x_test, y, y_test = cancer
    model = DmlpClassifier(modules={"node-0": InterruptingLinear(15, 1)}).fit(x, y)
    assert model.n_iter_ == 4
    assert roc_auc_score(y_test, model.predict_proba(x_test)[:, 1]) > 0.97


def test_grid_search_selects_setting(cancer):
    x, _, y, _ = cancer
    grid = {"learning_rate": np.array([1e-7, 0.03]), "max_rounds": np.array([5])}
    search = GridSearchCV(DmlpClassifier(), grid, cv=2).fit(x, y)
    assert search.best_params_["learning_rate"] == 0.03


@pytest.mark.parametrize("options", [{}, {"preset": "paper", "max_rounds": 300}], ids=str)
def test_sample_weights_shift_class_priors(options):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(4000, 4))
    y = rng.integers(2, size=4000)
    model = DmlpClassifier(**options).fit(x, y, sample_weight=np.where(y, 400, 100))
    assert model.predict_proba(x)[:, 1].mean() == pytest.approx(0.8, abs=0.03)


def test_zero_weight_rows_affect_neither_training_nor_validation():
    x = np.random.default_rng(0).normal(size=(3000, 4))
    is_valid = np.arange(3000) % 3 == 0
    y = np.where(is_valid, 1, -1) * x.sum(axis=1)
    model = DmlpRegressor().fit(x, y, sample_weight=is_valid)
    assert model.score(x, x.sum(axis=1)) > 0.95
    assert all(contribution.loss < 0.05 for contribution in model.contributions_.values())


@pytest.mark.parametrize("weight", [-1, np.nan])
def test_fit_rejects_invalid_sample_weight(cancer, weight):
    x, _, y, _ = cancer
    with pytest.raises(ValueError, match=r"none negative|sample_weight contains NaN"):
        DmlpClassifier().fit(x, y, sample_weight=[weight] + [1] * (len(y) - 1))
