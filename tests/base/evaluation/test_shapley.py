import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from flower_base.errors import RemoteSafeError
from flower_base.evaluation.shapley import ShapleyEstimator, compute_log_odds


def explain_scores(compute_scores, row_count, feature_count):
    estimator = ShapleyEstimator(row_count, feature_count)
    for rows, coalitions in estimator.iter_coalitions():
        estimator.add_scores(rows, compute_scores(rows, coalitions))
    return estimator


def compute_pairwise_scores(weights, coalitions):
    return 7 + np.einsum("ri,rij,rj->r", coalitions, weights, coalitions)


@given(st.integers(1, 12), st.integers(0, 99))
def test_attributions_are_exact_for_pairwise_interactions(feature_count, seed):
    weights = np.random.default_rng(seed).normal(size=(3, feature_count, feature_count))
    estimator = explain_scores(lambda rows, masks: compute_pairwise_scores(weights[rows], masks), 3, feature_count)
    assert estimator.base_values == pytest.approx(7)
    assert pytest.approx((weights.sum(axis=1) + weights.sum(axis=2)) / 2) == estimator.attributions.T


@given(st.integers(1, 12), st.integers(0, 99))
def test_attributions_add_up_to_any_score(feature_count, seed):
    weights = np.random.default_rng(seed).normal(size=(3, feature_count, feature_count))
    estimator = explain_scores(
        lambda rows, masks: np.sin(compute_pairwise_scores(weights[rows], masks)), 3, feature_count
    )
    expected = np.sin(7 + weights.sum(axis=(1, 2)))
    assert estimator.base_values + estimator.attributions.sum(axis=0) == pytest.approx(expected)


def test_attributions_stay_with_their_rows_across_batches():
    attributions = explain_scores(lambda rows, masks: rows * masks[:, 5], 300, 100).attributions
    assert attributions[5].tolist() == list(range(300))
    assert not np.delete(attributions, 5, axis=0).any()


def test_estimator_rejects_too_many_features():
    with pytest.raises(RemoteSafeError, match="At most 1,000"):
        ShapleyEstimator(1, 1001)


def test_log_odds_compare_one_class_with_the_rest():
    log_odds = compute_log_odds(np.array([[0.5, 0.3, 0.2], [0, 0, 1]]), np.array([2, 2]))
    assert log_odds[0] == pytest.approx(np.log(1 / 4))
    assert 30 < log_odds[1] < np.inf
