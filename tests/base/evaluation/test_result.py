import numpy as np
import pytest

from flower_base.errors import UserError
from flower_base.evaluation.metrics import LabeledPredictions
from flower_base.evaluation.report import create_report_tables, save_report
from flower_base.evaluation.result import Ablation, EvaluationResult, encode_labels

ROW_PARTIES = np.array(["x", "x, y", "y"], object)
DEGENERATE_CASES = {  # Classes, labels and predictions. The last row has no prediction.
    "one class present": (["a", "b"], [1, 1, 1], [[0.8, 0.2], [0.1, 0.9], [np.nan] * 2]),
    "markup in class name": (["a", "$b_$", "c"], [0, 1, 2], [[1, 0, 0], [1, 0, 0], [np.nan] * 3]),
    "constant target": ([], [1.0, 1.0, 5.0], [1, 1, np.nan]),
}


def evaluate_predictions(predictions):
    ablations = [Ablation(["x"], predictions.y_pred), Ablation(["x", "y"], predictions.y_pred)]
    return EvaluationResult.from_predictions(predictions, ROW_PARTIES, ablations, {"nodes": ["x", "y"]})


@pytest.fixture(params=DEGENERATE_CASES)
def predictions(request):
    classes, y_true, y_pred = DEGENERATE_CASES[request.param]
    return LabeledPredictions.from_arrays(classes, np.array(y_true), np.array(y_pred))


@pytest.mark.parametrize(
    ("labels", "classes", "expected"),
    [(["YES", "no", "?"], ["No", "yes"], [1, 0, -1]), (["true", "1"], [1, True], [1, 0])],
)
def test_encode_labels_ignores_case_and_type(labels, classes, expected):
    assert encode_labels(np.array(labels), classes).tolist() == expected


def test_unscored_rows_are_counted_and_excluded(predictions):
    summary = evaluate_predictions(predictions).to_json()
    assert (summary["rows"], summary["unscored"]) == (2, 1)
    assert "auc" not in summary
    assert "1 more rows" in create_report_tables(summary)[0].note


def test_report_is_written_for_two_degenerate_rows(predictions, tmp_path):
    result = evaluate_predictions(predictions)
    save_report(tmp_path / "page.html", "Title", result, result.to_json())
    page = (tmp_path / "page.html").read_text()
    assert "x alone" in page
    assert page.count("<img") == 2


def test_evaluation_without_scored_rows_fails(predictions):
    with pytest.raises(UserError, match="No row could be scored"):
        EvaluationResult.from_predictions(predictions[np.array([2])], ROW_PARTIES[2:], [], {})


def test_binary_json_has_the_documented_keys():
    probabilities = np.array([[0.8, 0.2], [0.1, 0.9], [0.6, 0.4]])
    predictions = LabeledPredictions.from_arrays(["a", "b"], np.array([0, 1, 1]), probabilities)
    summary = evaluate_predictions(predictions).to_json()
    assert list(summary) == [
        *("nodes", "unscored", "rows", "metric", "auc", "auc_interval", "ks", "average_precision", "accuracy"),
        *("accuracy_interval", "log_loss", "calibration_error", "recall", "by_class", "positive", "calibration"),
        *("by_parties", "comparison", "notes"),
    ]
    assert list(summary["by_class"]["a"]) == ["rows", "recall", "precision", "average_precision"]
    assert list(summary["calibration"][0]) == ["rows", "share", "predicted", "observed"]
    assert list(summary["comparison"][1]) == ["parties", "auc", "auc_interval", "gain", "gain_interval"]


def test_regression_json_has_the_documented_keys():
    summary = evaluate_predictions(LabeledPredictions.from_arrays([], np.arange(3.0), np.ones(3))).to_json()
    metric_keys = ["rmse", "rmse_interval", "mae", "bias"]
    detail_keys = ["calibration", "by_parties", "comparison", "notes"]
    assert list(summary) == ["nodes", "unscored", "rows", "metric", *metric_keys, *detail_keys]
    assert list(summary["by_parties"][0]) == ["parties", "rows", *metric_keys, "gain", "gain_interval"]
