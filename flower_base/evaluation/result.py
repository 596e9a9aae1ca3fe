"""The result of `evaluate`: metrics of all rows, of groups of rows, and of the model with fewer parties."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from flower_base.errors import UserError
from flower_base.evaluation.metrics import NO_CLASS, LabeledPredictions
from flower_base.name_matching import normalize_label

_MAX_PARTY_GROUPS = 50  # The number of distinct groups can grow exponentially with the number of parties.


class Ablation(NamedTuple):
    """The predictions of a subset of the parties. `is_rejected` defaults to that of the full model."""

    parties: Sequence[str]
    y_pred: np.ndarray
    is_rejected: np.ndarray | None = None


def encode_labels(labels: np.ndarray, classes: Sequence[Any]) -> np.ndarray:
    """Return the index of each label in `classes`, or `NO_CLASS` for an unknown label."""
    class_indices = {normalize_label(name): index for index, name in enumerate(classes)}
    unique_labels, inverse = np.unique(labels, return_inverse=True)
    return np.array([class_indices.get(normalize_label(label), NO_CLASS) for label in unique_labels.tolist()])[inverse]


@dataclass
class EvaluationResult:
    """The result of an evaluation. Rows without a prediction, or with zero weight, count in no metric."""

    predictions: LabeledPredictions
    row_parties: np.ndarray  # For each row, the comma-separated names of the parties that have it.
    metadata: dict[str, Any]  # JSON fields that describe the model.
    baseline: LabeledPredictions | None = None  # The predictions against which gains are measured.
    comparison: list[dict[str, Any]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @classmethod
    def from_predictions(
        cls,
        predictions: LabeledPredictions,
        row_parties: np.ndarray,
        ablations: Iterable[Ablation],
        metadata: dict[str, Any],
    ) -> EvaluationResult:
        """Evaluate `predictions` and `ablations`. The first ablation is the baseline."""
        is_scored = np.isfinite(predictions.y_pred.reshape(len(predictions.y_true), -1)).all(axis=1)
        rows = np.flatnonzero(is_scored & (predictions.weights > 0))
        if not len(rows):
            raise UserError("No row could be scored. Check that the prediction data of every node has these ids.")
        result = cls(predictions[rows], row_parties[rows], metadata | {"unscored": int((~is_scored).sum())})
        metric = result.predictions.primary_metric
        for ablation in ablations:
            is_rejected = predictions.is_rejected if ablation.is_rejected is None else ablation.is_rejected
            ablated = replace(predictions, y_pred=ablation.y_pred, is_rejected=is_rejected)[rows]
            entry = {"parties": list(ablation.parties)} | ablated.compute_metric_with_interval(metric)
            if result.baseline is None:
                result.baseline = ablated
            else:
                entry |= ablated.compute_gain(result.baseline, metric)
            result.comparison.append(entry)
        return result

    def to_json(self) -> dict[str, Any]:
        """Return the output of `--json`. Its keys are documented in docs/service.md, and must not change."""
        predictions = self.predictions
        output = self.metadata | {"rows": len(self.row_parties), "metric": predictions.primary_metric}
        output |= predictions.compute_metrics()
        if class_metrics := predictions.compute_class_metrics():
            output["recall"] = {name: metrics["recall"] for name, metrics in class_metrics.items()}
            output["by_class"] = class_metrics
        if len(predictions.classes) == 2:
            output["positive"] = predictions.classes[1]
        groups = Counter(self.row_parties).most_common(_MAX_PARTY_GROUPS)
        output["calibration"] = predictions.compute_calibration_bins()
        output["by_parties"] = [self._evaluate_group(parties) for parties, _ in groups]
        output["comparison"] = self.comparison
        output["notes"] = self.notes
        return output

    def _evaluate_group(self, parties: str) -> dict[str, Any]:
        """Return the entry of `by_parties` for the rows that exactly these `parties` have."""
        rows = np.flatnonzero(self.row_parties == parties)
        predictions = self.predictions[rows]
        entry = {"parties": parties.split(", ") if parties else [], "rows": len(rows)} | predictions.compute_metrics()
        if self.baseline is not None:
            entry |= predictions.compute_gain(self.baseline[rows], self.predictions.primary_metric)
        return entry
