"""Training with a rare class, and with a few informative columns among thousands."""

import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression

from flower_base.evaluation.metrics import compute_auc
from flower_dmlp import DmlpClassifier, DmlpRegressor
from flower_dmlp.config import DmlpConfig
from flower_dmlp.messages import StepDirective
from flower_dmlp.node.gossip.checkpoints import TrackingRuleState
from flower_dmlp.node.gossip.learner import GossipLearner
from tests.dmlp.federation import make_learner


def make_features(row_count, column_count):
    return np.random.default_rng(0).standard_normal((row_count, column_count), np.float32)


def make_high_dimensional_learner():
    x = make_features(300, 500)
    return make_learner(DmlpConfig(), x, x[:, :3] @ [8, 3, 1], n_classes=0, n_nodes=1, private_seed=0)


def get_relevance(learner):
    return TrackingRuleState.from_arrays(learner.get_state()).relevance


@pytest.mark.parametrize(
    ("row_count", "prior", "n_classes", "node_count"),
    [(30_000, 0.002, 2, 3), (10_000, 0.005, 2, 9), (5000, 0.002, 2, 2), (20_000, 0.003, 3, 3)],
)
def test_rare_class_is_calibrated_and_ranked_like_logistic_regression(row_count, prior, n_classes, node_count):
    train = slice(row_count)
    test = slice(row_count, None)
    y = np.r_[np.arange(row_count) % (n_classes - 1), np.arange(6000) % n_classes]
    y[: round(prior * row_count)] = n_classes - 1
    is_rare = y == n_classes - 1
    x = make_features(len(y), 9) + 0.52 * is_rare[:, None]
    x[:, 0] += 2 * (y == 1) * ~is_rare
    probabilities = DmlpClassifier(node_count).fit(x[train], y[train]).predict_proba(x)[:, -1]
    baseline = LogisticRegression().fit(x[train], y[train]).predict_proba(x)[:, -1]
    assert compute_auc(is_rare[test], probabilities[test]) > compute_auc(is_rare[test], baseline[test]) - 0.02
    assert probabilities[train].mean() == pytest.approx(prior, rel=0.15)


def test_rare_class_that_is_not_linearly_separable_is_learned():
    y = np.r_[np.arange(30_000) < 60, np.arange(4000) % 2 > 0]
    x = make_features(len(y), 9)
    x[y, :3] *= 2.5
    model = DmlpClassifier(3).fit(x[:30_000], y[:30_000])
    assert compute_auc(y[30_000:], model.predict_proba(x[30_000:])[:, 1]) > 0.88


def test_five_informative_columns_are_found_among_ten_thousand():
    x = make_features(1500, 10_000)
    y = x[:, :5].sum(axis=1) > 0
    model = DmlpClassifier(2, max_rounds=30).fit(x[:500], y[:500])
    accuracy = model.score(x[500:], y[500:])
    assert accuracy > 0.93
    assert model.predict_proba(x[500:]).max(axis=1).mean() == pytest.approx(accuracy, abs=0.07)


def test_weak_columns_are_found_after_strong_ones_are_fitted():
    x = make_features(800, 2000)
    y = x[:, :4] @ [8, 4, 2, 1]
    # Without the last two columns, R² is at most 80 / 85.
    assert DmlpRegressor(2, max_rounds=60).fit(x[:300], y[:300]).score(x[300:], y[300:]) > 0.98


def test_screening_ignores_validation_rows():
    learner = make_high_dimensional_learner()
    data = learner.data
    validation_rows = slice(data.train_row_count, None)
    data.inputs[validation_rows, 9] = 9 * data.targets[0, validation_rows]
    np.testing.assert_array_equal(get_relevance(GossipLearner(DmlpConfig(), data, 1, 0)), get_relevance(learner))


def test_restored_learner_keeps_relevance_from_rescreening():
    original = make_high_dimensional_learner()
    restored = make_high_dimensional_learner()
    for round_number in range(1, 10):
        original.step(round_number, StepDirective())
    assert get_relevance(restored)[2] < 0.5 < get_relevance(original)[2]
    restored.set_state(original.get_state())
    np.testing.assert_array_equal(restored.step(10, StepDirective())[0], original.step(10, StepDirective())[0])
