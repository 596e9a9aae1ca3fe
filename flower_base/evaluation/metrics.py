"""Prediction metrics and their 95% confidence intervals.

Training nodes import this module, so scikit-learn is imported only by the methods that need it.
"""

from dataclasses import dataclass
from functools import cached_property
from math import sqrt
from statistics import NormalDist
from typing import Any, Literal, TypedDict

import numpy as np

from flower_base.evaluation.calibration import compute_negative_log_likelihood

Metric = Literal["auc", "accuracy", "rmse"]

NO_CLASS = -1  # The class index of a label that the model does not know, and of a rejected prediction.

_Z_SCORE = NormalDist().inv_cdf(0.975)
_MAX_CALIBRATION_BINS = 10
_MIN_ROWS_PER_BIN = 10
_MIN_STANDARD_ERROR = 1e-9  # A smaller standard error is only rounding error.


def select_primary_metric(class_count: int, *, has_both_classes: bool) -> Metric:
    """Return the metric that heads a report. `class_count` is 0 for regression, and an AUC needs both classes."""
    if class_count == 2 and has_both_classes:
        return "auc"
    return "accuracy" if class_count else "rmse"


def compute_auc(is_positive: np.ndarray, scores: np.ndarray) -> float:
    """Return the unweighted area under the ROC curve. Ties count half."""
    negative_scores = np.sort(scores[~is_positive])
    positive_scores = scores[is_positive]
    lower_counts = np.searchsorted(negative_scores, positive_scores, "left")
    lower_or_equal_counts = np.searchsorted(negative_scores, positive_scores, "right")
    return float((lower_counts + lower_or_equal_counts).mean() / 2 / len(negative_scores))


def compute_squared_error(predictions: np.ndarray, targets: np.ndarray) -> float:
    """Return the mean squared distance of two (outputs, rows) arrays. For probabilities, this is the Brier score."""
    return float(np.square(predictions - targets).sum() / targets.shape[1])


def compute_rmse(y_true: np.ndarray, y_pred: np.ndarray) -> float:
    """Return the root mean squared error."""
    return float(np.sqrt(np.mean(np.square(y_pred - y_true))))


def compute_accuracy(y_true: np.ndarray, y_pred: np.ndarray) -> float:
    """Return the fraction of predictions that equal their labels."""
    return float((y_pred == y_true).mean())


def compute_class_recalls(y_true: np.ndarray, y_pred: np.ndarray) -> dict[str, float]:
    """Return the recall of each class in `y_true`, by class name."""
    is_correct = y_pred == y_true
    return {str(label): float(is_correct[y_true == label].mean()) for label in np.unique(y_true)}


def compute_flower_metrics_from_counts(correct_count: int, row_count: int) -> dict[str, float]:
    """Return the metrics of a federated evaluation that discloses only counts. Its `loss` is the error rate."""
    accuracy = correct_count / row_count
    return {"accuracy": accuracy, "loss": 1 - accuracy, "num-examples": row_count}


def compute_auc_interval(auc: float, positive_count: int, negative_count: int) -> tuple[float, float]:
    """Return the confidence interval of `auc`, after Hanley and McNeil (Radiology 143, 1982)."""
    q1 = auc / (2 - auc)  # The probability that two positives both outrank one negative.
    q2 = 2 * auc**2 / (1 + auc)  # The probability that one positive outranks two negatives.
    scaled_variance = auc * (1 - auc) + (positive_count - 1) * (q1 - auc**2) + (negative_count - 1) * (q2 - auc**2)
    margin = _Z_SCORE * sqrt(max(scaled_variance / (positive_count * negative_count), 0))
    return max(auc - margin, 0), min(auc + margin, 1)


def compute_wilson_interval(proportion: float, row_count: float) -> tuple[float, float]:
    """Return the Wilson interval of an accuracy or an error rate, which remains valid near 0 and 1."""
    shrinkage = _Z_SCORE**2 / row_count
    center = (proportion + shrinkage / 2) / (1 + shrinkage)
    margin = sqrt(shrinkage * proportion * (1 - proportion) + shrinkage**2 / 4) / (1 + shrinkage)
    return max(center - margin, 0), min(center + margin, 1)


def compute_rmse_interval(rmse: float, squared_error_std: float, row_count: int) -> tuple[float, float]:
    """Return the confidence interval of `rmse`, given the standard deviation of the squared errors."""
    margin = _Z_SCORE * squared_error_std / sqrt(row_count)
    return sqrt(max(rmse**2 - margin, 0)), sqrt(rmse**2 + margin)


class ClassMetrics(TypedDict):
    """An entry of `by_class` in the JSON output. None stands for an undefined value."""

    rows: int
    recall: float
    precision: float | None
    average_precision: float | None


class CalibrationBin(TypedDict):
    """An entry of `calibration` in the JSON output: a bin's size and weight, mean prediction and mean outcome."""

    rows: int
    share: float
    predicted: float
    observed: float


@dataclass(frozen=True)
class LabeledPredictions:
    """Weighted predictions and their labels.

    Confidence intervals come from each row's influence on the metric, which for an AUC is DeLong's method. The rows of
    one group count as one observation, and two models are compared by the difference of their influences.
    """

    classes: list[Any]  # Empty for regression.
    y_true: np.ndarray  # Class indices, or regression targets.
    y_pred: np.ndarray  # Probabilities (rows, classes), or regression predictions (rows,).
    weights: np.ndarray
    group_indices: np.ndarray  # Equal for the rows that have the same id.
    is_rejected: np.ndarray

    @classmethod
    def from_arrays(
        cls,
        classes: list[Any],
        y_true: np.ndarray,
        y_pred: np.ndarray,
        *,
        weights: np.ndarray | None = None,
        group_indices: np.ndarray | None = None,
        is_rejected: np.ndarray | None = None,
    ) -> LabeledPredictions:
        """Create an instance. By default, rows have equal weights, are independent, and are not rejected."""
        row_count = len(y_true)
        weights = np.ones(row_count) if weights is None else weights
        group_indices = np.arange(row_count) if group_indices is None else group_indices
        is_rejected = np.zeros(row_count, bool) if is_rejected is None else is_rejected
        return cls(classes, y_true, y_pred, weights, group_indices, is_rejected)

    def __getitem__(self, rows: np.ndarray) -> LabeledPredictions:
        arrays = self.y_true, self.y_pred, self.weights, self.group_indices, self.is_rejected
        return LabeledPredictions(self.classes, *(array[rows] for array in arrays))

    @cached_property
    def predicted_classes(self) -> np.ndarray:
        """The index of each row's most probable class, or `NO_CLASS` if the row is rejected."""
        return np.where(self.is_rejected, NO_CLASS, self.y_pred.argmax(axis=1))

    @cached_property
    def primary_metric(self) -> Metric:
        has_both_classes = len(self.classes) == 2 and set(self.y_true.tolist()) == {0, 1}
        return select_primary_metric(len(self.classes), has_both_classes=has_both_classes)

    def compute_weighted_mean(self, values: np.ndarray) -> float:
        """Return the weighted mean of `values`, which has one entry per row."""
        return float(np.average(values, weights=self.weights))

    def compute_metrics(self) -> dict[str, Any]:
        """Return all scalar metrics and their confidence intervals, by JSON key."""
        metrics = self.compute_metric_with_interval(self.primary_metric)
        if not self.classes:
            errors = self.y_pred - self.y_true
            metrics["mae"] = self.compute_weighted_mean(abs(errors))
            metrics["bias"] = self.compute_weighted_mean(errors)
            return metrics
        if self.primary_metric == "auc":
            false_positive_rates, true_positive_rates = self.compute_roc_curve()
            metrics["ks"] = float(abs(true_positive_rates - false_positive_rates).max())
            metrics["average_precision"] = self._compute_average_precision(1)
        metrics |= self.compute_metric_with_interval("accuracy")
        known = self[self.y_true != NO_CLASS]
        if len(known.y_true):
            label_probabilities = np.take_along_axis(known.y_pred, known.y_true[:, None], 1)[:, 0]
            metrics["log_loss"] = known.compute_weighted_mean(compute_negative_log_likelihood(label_probabilities))
        metrics["calibration_error"] = sum(
            abs(bin_["predicted"] - bin_["observed"]) * bin_["share"] for bin_ in self.compute_calibration_bins()
        )
        return metrics

    def compute_flower_metrics(self) -> dict[str, float]:
        """Return the metrics of a federated evaluation. Its `loss` is the log loss, or the RMSE for regression."""
        metrics = self[np.flatnonzero(self.weights)].compute_metrics()
        reported = {key: metrics[key] for key in ("accuracy", "auc", "rmse", "mae") if key in metrics}
        return reported | {"loss": metrics["log_loss" if self.classes else "rmse"], "num-examples": len(self.y_true)}

    def compute_metric_with_interval(self, metric: Metric) -> dict[str, Any]:
        """Return `metric` and its confidence interval by JSON key, or an empty dict if it is undefined."""
        if (estimate := self._estimate_metric(metric)) is None:
            return {}
        value, influences = estimate
        standard_error = self._compute_standard_error(influences)
        if metric == "rmse":
            interval = max(value - _Z_SCORE * standard_error, 0), value + _Z_SCORE * standard_error
        elif standard_error > _MIN_STANDARD_ERROR:
            effective_row_count = value * (1 - value) / standard_error**2
            interval = compute_wilson_interval(value, effective_row_count or 1)
        else:  # All rows are correct or all are wrong, so only their count bounds the metric.
            row_counts = np.bincount(self.y_true) if metric == "auc" else [len(self.y_true)]
            interval = compute_wilson_interval(value, int(min(row_counts)))
        return {metric: value, f"{metric}_interval": [float(bound) for bound in interval]}

    def compute_gain(self, baseline: LabeledPredictions, metric: Metric) -> dict[str, Any]:
        """Return the improvement of `metric` over `baseline`, on the same rows, and its interval, by JSON key."""
        estimate = self._estimate_metric(metric)
        baseline_estimate = baseline._estimate_metric(metric)
        if estimate is None or baseline_estimate is None:
            return {}
        value, influences = estimate
        baseline_value, baseline_influences = baseline_estimate
        gain = (value - baseline_value) * (-1 if metric == "rmse" else 1)
        margin = _Z_SCORE * self._compute_standard_error(influences - baseline_influences)
        return {"gain": gain, "gain_interval": [gain - margin, gain + margin]}

    def compute_roc_curve(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the false positive rates and the true positive rates."""
        from sklearn.metrics import roc_curve

        return roc_curve(self.y_true, self.y_pred[:, 1], sample_weight=self.weights)[:2]

    def compute_class_metrics(self) -> dict[str, ClassMetrics]:
        """Return the metrics of each class that has rows, by class name."""
        if not self.classes:
            return {}
        metrics: dict[str, ClassMetrics] = {}
        for index in np.unique(self.y_true).tolist():
            is_actual = self.y_true == index
            is_predicted = self.predicted_classes == index
            correct_weight = self.weights @ (is_actual & is_predicted)
            name = "(none of these)" if index == NO_CLASS else str(self.classes[index])
            metrics[name] = {
                "rows": int(is_actual.sum()),
                "recall": float(correct_weight / (self.weights @ is_actual)),
                "precision": float(correct_weight / (self.weights @ is_predicted)) if is_predicted.any() else None,
                "average_precision": None if index == NO_CLASS else self._compute_average_precision(index),
            }
        return metrics

    def compute_calibration_bins(self) -> list[CalibrationBin]:
        """Return the calibration curve by decile: of the second of two classes, or else of the most probable class."""
        predicted = self.y_pred
        observed = self.y_true
        if self.classes:
            class_indices = np.ones(len(observed), int) if len(self.classes) == 2 else predicted.argmax(axis=1)
            predicted = predicted[np.arange(len(observed)), class_indices]
            observed = observed == class_indices
        bin_count = int(np.clip(len(predicted) // _MIN_ROWS_PER_BIN, 1, _MAX_CALIBRATION_BINS))
        bin_indices = np.searchsorted(np.quantile(predicted, np.arange(1, bin_count) / bin_count), predicted)
        bin_masks = (bin_indices == index for index in np.unique(bin_indices))
        return [
            {
                "rows": int(mask.sum()),
                "share": self.compute_weighted_mean(mask),
                "predicted": float(np.average(predicted[mask], weights=self.weights[mask])),
                "observed": float(np.average(observed[mask], weights=self.weights[mask])),
            }
            for mask in bin_masks
        ]

    def _estimate_metric(self, metric: Metric) -> tuple[float, np.ndarray] | None:
        """Return `metric` and each row's influence on it, or None if it is undefined for these rows."""
        if metric == "auc":
            return self._estimate_auc() if self.primary_metric == "auc" else None
        row_values = self.predicted_classes == self.y_true if self.classes else (self.y_pred - self.y_true) ** 2
        mean = self.compute_weighted_mean(row_values)
        influences = self.weights * (row_values - mean) / self.weights.sum()
        if self.classes:
            return mean, influences
        rmse = mean**0.5
        return rmse, influences / (2 * rmse or 1)

    def _estimate_auc(self) -> tuple[float, np.ndarray]:
        _, ranks = np.unique(self.y_pred[:, 1], return_inverse=True)
        negative_weights, negatives_below = self._compute_class_distribution(0, ranks)
        positive_weights, positives_below = self._compute_class_distribution(1, ranks)
        auc = float(np.clip(positive_weights @ negatives_below, 0, 1))
        return auc, positive_weights * (negatives_below - auc) + negative_weights * (1 - positives_below - auc)

    def _compute_class_distribution(self, class_index: int, ranks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each row's share of the class's weight, and the share that ranks below the row. Ties count half."""
        weights = self.weights * (self.y_true == class_index)
        weights = weights / weights.sum()
        rank_weights = np.bincount(ranks, weights)
        return weights, (np.cumsum(rank_weights) - rank_weights / 2)[ranks]

    def _compute_standard_error(self, influences: np.ndarray) -> float:
        return float(np.linalg.norm(np.bincount(self.group_indices, influences)))

    def _compute_average_precision(self, class_index: int) -> float:
        from sklearn.metrics import average_precision_score

        is_actual = self.y_true == class_index
        return float(average_precision_score(is_actual, self.y_pred[:, class_index], sample_weight=self.weights))
