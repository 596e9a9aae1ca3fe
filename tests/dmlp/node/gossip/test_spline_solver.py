"""The splines that are added to a node's MLP."""

import numpy as np
import pytest

from flower_base.evaluation.metrics import compute_auc
from flower_dmlp import DmlpClassifier, DmlpRegressor
from flower_dmlp.config import DmlpConfig
from flower_dmlp.messages import StepDirective
from flower_dmlp.node.gossip.checkpoints import TrackingRuleState
from tests.dmlp.federation import make_learner


def make_fee_data(row_count):
    """Most rows have no fee. The label depends on which of 40 fees was paid, and not on its size."""
    rng = np.random.default_rng(0)
    fee_index = rng.integers(1, 41, row_count) * (rng.random(row_count) < 0.4)
    return np.c_[fee_index * 37.3, rng.normal(size=row_count)], fee_index % 2


def select_first_ridge(x, y):
    learner = make_learner(DmlpConfig(), x[:, None], y, n_classes=2, n_nodes=2, private_seed=0)
    learner.step(1, StepDirective())
    return TrackingRuleState.from_arrays(learner.get_state()).spline_ridge[0]


def test_value_indicators_are_learned_and_match_in_single_precision():
    x, y = make_fee_data(4000)
    model = DmlpClassifier(2, max_rounds=12).fit(x[:3000], y[:3000])
    assert model.score(x[3000:], y[3000:]) > 0.98
    assert model.score(x[3000:].astype(np.float32), y[3000:]) > 0.98


@pytest.mark.parametrize("settings", [{"hidden_layers": 0}, {"activation": "linear"}])
def test_linear_model_has_no_splines(settings):
    x = np.random.default_rng(0).uniform(-1, 1, (500, 2))
    model = DmlpRegressor(2, max_rounds=6, **settings).fit(x, 3 * x[:, 0] + np.abs(x[:, 0]))
    low, middle, high = model.predict([[-0.5, 0], [0, 0], [0.5, 0]])
    assert high - low > 1
    assert middle == pytest.approx((low + high) / 2, abs=1e-4)


def test_autocorrelated_rows_raise_ridge():
    rng = np.random.default_rng(0)
    x = rng.normal(size=60).repeat(30) + 0.002 * rng.normal(size=1800)
    y = rng.integers(0, 2, 60).repeat(30)
    shuffled = rng.permutation(1800)
    assert select_first_ridge(x, y) > 20 * select_first_ridge(x[shuffled], y[shuffled])


def test_thirty_single_column_nodes_approach_true_model():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(2000, 30))
    y = x.sum(axis=1) + rng.logistic(size=2000) > 0
    model = DmlpClassifier(30, max_rounds=36, local_steps=1).fit(x[:1000], y[:1000])
    probabilities = model.predict_proba(x[1000:])[:, 1]
    assert compute_auc(y[1000:], probabilities) > compute_auc(y[1000:], x[1000:].sum(axis=1)) - 0.01


def test_missing_spline_column_preserves_mean_prediction():
    x = np.random.default_rng(0).normal(size=(8000, 26))
    y = 2 * (np.abs(x[:, 0]) < 0.3) + 0.3 * x[:, 1:].sum(axis=1)
    model = DmlpRegressor(groups=[range(24), range(24, 26)], max_rounds=8).fit(x, y)
    x[:, 0] = np.nan
    assert model.predict(x).mean() == pytest.approx(y.mean(), abs=0.15)


def test_labels_of_zero_weight_rows_do_not_affect_splines():
    x = np.random.default_rng(0).normal(size=(2000, 2))
    y = np.sin(5 * x[:, 0])
    has_weight = np.arange(2000) % 20 > 0
    model = DmlpRegressor(max_rounds=8, hidden_units=1).fit(x, np.where(has_weight, y, -999), has_weight)
    assert model.score(x, y) > 0.6
