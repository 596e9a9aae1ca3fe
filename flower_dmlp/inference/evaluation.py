"""Compares a prediction with labels that only this process has."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from flower_base.errors import UserError
from flower_base.evaluation.metrics import NO_CLASS, LabeledPredictions
from flower_base.evaluation.result import Ablation, EvaluationResult, encode_labels
from flower_dmlp.prediction import Prediction
from flower_dmlp.rows import Rows, group_rows_by_membership
from flower_dmlp.server.records import TrainingRecord

_MAX_LISTED_CLASSES = 10  # Keeps an error message short.


def create_evaluation_result(
    training: TrainingRecord,
    data: Rows,
    indices: np.ndarray,
    prediction: Prediction,
    membership: np.ndarray,
    ablations: Iterable[Ablation],
) -> EvaluationResult:
    """Evaluate `prediction`, whose rows are those of `data` at `indices`. `membership` has shape (rows, nodes)."""
    _, id_indices = np.unique(np.array(data.ids, object), return_inverse=True)
    labeled_predictions = LabeledPredictions.from_arrays(
        prediction.classes,
        encode_targets(data.y, prediction.classes)[indices],
        prediction.values,
        weights=None if data.weights is None else data.weights[indices],
        group_indices=id_indices[indices],
    )
    row_parties = np.empty(len(indices), object)
    for parties, rows in group_rows_by_membership(membership, training.nodes):
        row_parties[rows] = ", ".join(parties)
    metadata = {"model_id": training.model_id, "nodes": training.nodes}
    result = EvaluationResult.from_predictions(labeled_predictions, row_parties, ablations, metadata)
    result.metadata["unscored"] += len(data) - len(indices)
    return result


def encode_targets(y: np.ndarray, classes: list[Any]) -> np.ndarray:
    """Convert the labels `y` to indices into `classes` or, if that is empty, to regression targets."""
    if not classes:
        if y.dtype.kind not in "biuf":
            raise UserError("The model predicts a number, but the labels are text. Check --label.")
        return y.astype(np.float64)
    class_indices = encode_labels(y, classes)
    is_unknown = class_indices == NO_CLASS
    if is_unknown.any():
        listed_classes = ", ".join(map(str, classes[:_MAX_LISTED_CLASSES]))
        raise UserError(
            f"The label {y[is_unknown.argmax()].item()!r} is none of the model's classes ({listed_classes}). "
            "Spell it as in training, or delete its rows."
        )
    return class_indices
