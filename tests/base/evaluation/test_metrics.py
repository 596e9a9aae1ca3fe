import numpy as np
import pytest
from scipy.stats import binomtest, ks_2samp, norm
from sklearn import metrics as sklearn_metrics

from flower_base.evaluation.metrics import (
    LabeledPredictions,
    compute_accuracy,
    compute_auc,
    compute_auc_interval,
    compute_class_recalls,
    compute_flower_metrics_from_counts,
    compute_rmse,
    compute_rmse_interval,
    compute_squared_error,
    compute_wilson_interval,
)


def create_binary_predictions(y_true, scores, **options):
    probabilities = np.column_stack([1 - np.asarray(scores), scores])
    return LabeledPredictions.from_arrays(["no", "yes"], np.asarray(y_true), probabilities, **options)


def sample_labels_and_scores(rng, row_count):
    """Sample two classes that are one standard deviation apart, so that the true AUC is Φ(1 / √2)."""
    y_true = (rng.random(row_count) < 0.3).astype(int)
    return y_true, 1 / (1 + np.exp(1.3 - y_true - rng.normal(size=row_count)))


@pytest.fixture
def tied_scores():
    y_true, scores = sample_labels_and_scores(np.random.default_rng(0), 500)
    return y_true, scores.round(1).clip(0.01, 0.99)


@pytest.mark.parametrize("weights", [None, np.random.default_rng(1).random(500)], ids=["unweighted", "weighted"])
def test_binary_metrics_match_scikit_learn(tied_scores, weights):
    y_true, scores = tied_scores
    metrics = create_binary_predictions(y_true, scores, weights=weights).compute_metrics()
    expected_accuracy = sklearn_metrics.accuracy_score(y_true, scores > 0.5, sample_weight=weights)
    assert metrics["auc"] == pytest.approx(sklearn_metrics.roc_auc_score(y_true, scores, sample_weight=weights))
    assert metrics["log_loss"] == pytest.approx(sklearn_metrics.log_loss(y_true, scores, sample_weight=weights))
    assert metrics["accuracy"] == pytest.approx(expected_accuracy)


def test_ks_statistic_matches_scipy(tied_scores):
    y_true, scores = tied_scores
    expected = ks_2samp(scores[y_true == 0], scores[y_true == 1]).statistic
    assert create_binary_predictions(y_true, scores).compute_metrics()["ks"] == pytest.approx(expected)


def test_compute_auc_matches_scikit_learn(tied_scores):
    y_true, scores = tied_scores
    assert compute_auc(y_true == 1, scores) == pytest.approx(sklearn_metrics.roc_auc_score(y_true, scores))


def test_regression_metrics_match_manual_calculation():
    y_true = np.array([1.0, 2, 3, 4])
    y_pred = np.array([1.0, 2, 6, 3])
    metrics = LabeledPredictions.from_arrays([], y_true, y_pred).compute_metrics()
    assert (metrics["rmse"], metrics["mae"], metrics["bias"]) == (2.5**0.5, 1, 0.5)
    assert compute_rmse(y_true, y_pred) == 2.5**0.5
    assert compute_squared_error(y_pred[None], y_true[None]) == 2.5


def test_class_metrics_match_manual_calculation():
    y_true = np.array([0, 0, 1, 2])
    y_pred = np.array([0, 1, 1, 1])
    class_metrics = LabeledPredictions.from_arrays(list("abc"), y_true, np.eye(3)[y_pred]).compute_class_metrics()
    assert [metrics["recall"] for metrics in class_metrics.values()] == [0.5, 1, 0]
    assert [metrics["precision"] for metrics in class_metrics.values()] == [1, pytest.approx(1 / 3), None]
    assert compute_class_recalls(y_true, y_pred) == {"0": 0.5, "1": 1, "2": 0}
    assert compute_accuracy(y_true, y_pred) == 0.5


def test_flower_metrics_count_zero_weight_rows_but_do_not_score_them():
    predictions = create_binary_predictions([0, 1, 1], [0.2, 0.8, 0.1], weights=np.array([1.0, 1, 0]))
    expected = {"accuracy": 1, "auc": 1, "loss": -np.log(0.8), "num-examples": 3}
    assert predictions.compute_flower_metrics() == pytest.approx(expected)


def test_flower_metrics_from_counts_use_error_rate_as_loss():
    assert compute_flower_metrics_from_counts(3, 4) == {"accuracy": 0.75, "loss": 0.25, "num-examples": 4}


@pytest.mark.parametrize("rows_per_id", [1, 4])
def test_intervals_have_95_percent_coverage(rows_per_id):
    rng = np.random.default_rng(1)
    ids = np.arange(150).repeat(rows_per_id)
    true_values = [norm.cdf(0.5**0.5), 0, 1]  # The AUC, the gain over an equally good model, and the RMSE.
    is_covered = []
    for _ in range(400):
        y_true, scores = (array[ids] for array in sample_labels_and_scores(rng, 150))
        model = create_binary_predictions(y_true, scores, group_indices=ids)
        baseline_scores = 1 / (1 + np.exp(-y_true - rng.normal(size=150)[ids]))
        baseline = create_binary_predictions(y_true, baseline_scores, group_indices=ids)
        errors = rng.normal(size=150)[ids]
        regression = LabeledPredictions.from_arrays([], np.zeros(len(ids)), errors, group_indices=ids)
        intervals = [
            model.compute_metric_with_interval("auc")["auc_interval"],
            model.compute_gain(baseline, "auc")["gain_interval"],
            regression.compute_metric_with_interval("rmse")["rmse_interval"],
        ]
        lower, upper = np.transpose(intervals)
        is_covered.append((lower <= true_values) & (true_values <= upper))
    assert np.mean(is_covered, axis=0) == pytest.approx([0.95] * 3, abs=0.025)


def test_perfect_auc_on_few_rows_has_wide_interval():
    predictions = create_binary_predictions([0] * 20 + [1] * 3, [0.1] * 20 + [0.9] * 3)
    lower, upper = predictions.compute_metrics()["auc_interval"]
    assert lower < 0.5 < 0.99 < upper


@pytest.mark.parametrize(("exponent", "expected", "tolerance"), [(1, 0, 0.015), (0.5, 1 / 6, 0.01)])
def test_calibration_error_measures_overestimation(exponent, expected, tolerance):
    rng = np.random.default_rng(0)
    probabilities = rng.random(20_000)
    y_true = (rng.random(20_000) < probabilities).astype(int)
    metrics = create_binary_predictions(y_true, probabilities**exponent).compute_metrics()
    assert metrics["calibration_error"] == pytest.approx(expected, abs=tolerance)


def test_auc_interval_matches_manual_calculation():
    # Q1 = 2/3 and Q2 = 32/45, so the variance is (0.16 + 9 * 2/75 + 19 * 16/225) / 200.
    margin = 1.959964 * 0.0935711
    assert compute_auc_interval(0.8, 10, 20) == pytest.approx((0.8 - margin, 0.8 + margin), abs=1e-5)
    assert compute_auc_interval(1.0, 10, 20) == (1, 1)


@pytest.mark.parametrize("correct_count", [0, 37, 50])
def test_wilson_interval_matches_scipy(correct_count):
    expected = binomtest(correct_count, 50).proportion_ci(method="wilson")
    assert compute_wilson_interval(correct_count / 50, 50) == pytest.approx(tuple(expected))


def test_rmse_interval_is_root_of_mean_squared_error_interval():
    assert compute_rmse_interval(2, 10, 100) == pytest.approx((2.04**0.5, 5.96**0.5), abs=1e-4)
