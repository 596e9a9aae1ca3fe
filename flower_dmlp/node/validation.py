"""The selection of validation rows, and a node's scores on its validation rows and test rows."""

from math import sqrt
from typing import Any

import numpy as np

from flower_base.errors import RemoteSafeError
from flower_base.evaluation.metrics import LabeledPredictions, compute_auc, compute_squared_error, select_primary_metric
from flower_base.files.labels import validate_labels
from flower_dmlp.config import DmlpConfig
from flower_dmlp.messages import Contribution, EvaluateReply
from flower_dmlp.models.losses import Loss
from flower_dmlp.node.labels import Labels
from flower_dmlp.rows import Rows

MAX_VALIDATION_ROWS = 20_000  # More would not select the best round any better.
DRAWS_PER_ROW = 8  # Scores respect sample weights to the nearest eighth of the mean weight.
# These follow the public seed, to give each use its own random stream.
_RANDOM_SPLIT_STREAM = 2
_GROUP_SPLIT_STREAM = 5


def select_custom_validation_rows(
    data: Rows, row_indices: np.ndarray, labels: Labels, config: DmlpConfig
) -> np.ndarray | None:
    """Return a mask of the validation rows among `row_indices`, if `data` has groups or times that select them.

    Rows with the same group or time stay together.
    """
    if not (data.has_custom_split and config.validation_fraction):
        return None
    ranks = compute_dense_ranks(data.times if data.groups is None else data.groups, row_indices)
    sizes = np.bincount(ranks)
    target_count = min(config.validation_fraction * len(row_indices), MAX_VALIDATION_ROWS)
    if data.groups is None:
        order = np.arange(len(sizes))[::-1]
    else:  # In random order, except that a group that is too large by itself comes last.
        order = np.random.default_rng([config.seed, _GROUP_SPLIT_STREAM]).permutation(len(sizes))
        ordered_sizes = sizes[order]
        sort_keys = np.maximum(ordered_sizes, 2 * target_count)
        order = order[np.argsort(sort_keys, stable=True)]
    deviations = np.abs(np.cumsum(sizes[order]) - target_count)
    validation_mask = np.isin(ranks, order[: 1 + deviations.argmin()])
    if validation_mask.mean() > 0.5:
        subject = "latest time" if data.groups is None else "smallest group"
        raise RemoteSafeError(f"The {subject} has over half of the rows. Validate by a column with more values.")
    if labels.classes and len(np.unique(labels.values[~validation_mask])) < len(labels.classes):
        raise RemoteSafeError("A class has only validation rows. Validate by another column, or at random.")
    return validation_mask


def compute_dense_ranks(column: Any, row_indices: np.ndarray) -> np.ndarray:
    """Return for each of the rows `row_indices` the index of its value among the sorted values of `column`."""
    import pandas as pd

    ranks: np.ndarray = pd.factorize(pd.Series(column).iloc[row_indices], sort=True)[0]
    if (ranks < 0).any():
        raise RemoteSafeError("The column of groups or times has empty cells. Fill them in.")
    return ranks


def split_rows(
    y: np.ndarray,
    n_classes: int,
    config: DmlpConfig,
    id_indices: np.ndarray | None = None,
    validation_mask: np.ndarray | None = None,
) -> tuple[np.ndarray, int]:
    """Return a shuffled order of the rows with the training rows first, and the number of training rows.

    The result depends only on `y` and the public seed, so every node computes the same. The rows of one id, which are
    adjacent in `id_indices`, stay with the first of them. A `validation_mask` replaces the random selection.
    """
    order = np.random.default_rng([config.seed, _RANDOM_SPLIT_STREAM]).permutation(len(y))
    if validation_mask is not None:
        return order[np.argsort(validation_mask[order], stable=True)], len(y) - int(validation_mask.sum())
    if id_indices is None:
        id_indices = np.arange(len(y))
    first_rows = order[np.diff(id_indices, prepend=-1)[order] > 0]
    fraction = min(config.validation_fraction, MAX_VALIDATION_ROWS / len(y))
    # Every n-th row in the order of the labels gives a stratified sample, for regression too.
    sort_keys = y[first_rows].astype(np.min_scalar_type(n_classes) if n_classes else y.dtype)  # Narrow keys sort fast.
    sorted_rows = first_rows[np.argsort(sort_keys, kind="stable")]
    is_validation_id = np.zeros(len(sorted_rows), bool)
    is_validation_id[id_indices[sorted_rows]] = np.diff(np.floor(np.arange(len(sorted_rows) + 1) * fraction + 0.5)) > 0
    if n_classes:  # Each class keeps a training row.
        first_row_by_class = sorted_rows[np.diff(y[sorted_rows], prepend=-1) > 0]
        is_validation_id[id_indices[first_row_by_class]] = False
    is_validation = is_validation_id[id_indices[order]]
    return np.concatenate([order[~is_validation], order[is_validation]]), len(y) - int(is_validation.sum())


def resample_by_weight(weights: np.ndarray, draws_per_row: int = DRAWS_PER_ROW) -> np.ndarray:
    """Return row indices, repeated in proportion to `weights`, so that an unweighted metric of them is weighted."""
    cumulative_weights = np.cumsum(weights + 1e-12, dtype=np.float64)
    draw_count = draws_per_row * len(weights)
    quantiles = (np.arange(draw_count) + 0.5) / draw_count
    return np.asarray(np.searchsorted(cumulative_weights, quantiles * cumulative_weights[-1]))


def compute_contribution(
    loss: Loss,
    targets: np.ndarray,
    target_scale: float,
    held_out: bool,
    together: np.ndarray,
    without: np.ndarray,
    alone: np.ndarray | None,
) -> Contribution:
    """Score a node by three (outputs, rows) predictions: of all nodes `together`, `without` it, and of it `alone`.

    `target_scale` is the factor by which a regression target was standardized.
    """
    metric = select_primary_metric(loss.n_classes, has_both_classes=0 < targets.mean() < 1)

    def compute_accuracy(predictions: np.ndarray) -> float:
        if loss.n_classes == 2:
            return float(((predictions > 0.5) == targets).mean())
        return float((predictions.argmax(axis=0) == targets.argmax(axis=0)).mean())

    def compute_score(predictions: np.ndarray) -> float:
        if metric == "auc":
            return compute_auc(targets[0] > 0, predictions[0])
        if metric == "rmse":
            return sqrt(compute_squared_error(predictions, targets)) * target_scale
        return compute_accuracy(predictions)

    return Contribution(
        held_out=held_out,
        loss=loss.compute_value(together, targets),
        loss_without=loss.compute_value(without, targets),
        metric=metric,
        score=None if alone is None else compute_score(together),
        accuracy=compute_accuracy(together) if loss.n_classes and alone is not None else None,
        loss_alone=None if alone is None else loss.compute_value(alone, targets),
        score_alone=None if alone is None else compute_score(alone),
    )


def evaluate_test_rows(data: Rows, row_indices: np.ndarray, values: np.ndarray, classes: list[Any]) -> EvaluateReply:
    """Score the predicted `values` of the leader's test rows `row_indices`. `loss` is the log loss or the RMSE."""
    from flower_base.evaluation.result import encode_labels

    if data.y is None:
        raise RemoteSafeError("The leader's test rows have no labels. Return labels from its test loader.")
    y = validate_labels(data.y, "The test labels")[row_indices]
    targets = encode_labels(y, classes) if classes else y.astype(np.float64)
    if not len(row_indices) or (classes and (targets < 0).all()):
        raise RemoteSafeError("No test row has both a prediction and a class of the model. Check the test data.")
    weights = None if data.weights is None else data.weights[row_indices]
    predictions = LabeledPredictions.from_arrays(classes, targets, values, weights=weights)
    return EvaluateReply(metrics=predictions.compute_flower_metrics())
