"""Attributes a prediction to nodes and columns, using only errors, which a querier may request for any probe.

The explained score is the log-odds of the predicted class against the runner-up:

    score = (error of the runner-up − error of the predicted class) / temperature
"""

from collections import Counter
from dataclasses import replace

import numpy as np

from flower_base.errors import UserError
from flower_base.evaluation.shapley import ShapleyEstimator, create_attribution_columns
from flower_base.protocol.workflow import Job
from flower_onoc.inference.ensemble import Ensemble, NodeErrors
from flower_onoc.inference.prediction import Prediction
from flower_onoc.inference.querier import MAX_BATCH_ROWS, Querier
from flower_onoc.samples import Samples, Table

_MIN_BACKGROUND_ROWS = 12  # Fewer rows do not give a representative baseline row.


def classify_and_explain(querier: Querier, batch: Samples, *, check_drift: bool = True) -> Job[Prediction]:
    """Return the prediction for `batch` with its `attributions`. Each coalition of columns costs one more probe."""
    if background := _get_background(querier):
        querier.require_budget(len(batch), queries_per_probe=_count_queries_per_probe(background), extra_count=1)
    prediction, node_errors = yield from querier.classify(batch, check_drift=check_drift)
    return (yield from _add_attributions(querier, batch, prediction, node_errors))


def count_explanation_queries(querier: Querier, probe_count: int) -> int:
    """Return the number of probes that `classify_and_explain` sends to each node for a batch of `probe_count`."""
    background = _get_background(querier)
    return probe_count * _count_queries_per_probe(background) + 1 if background else probe_count


def _count_queries_per_probe(background: Table) -> int:
    rows, _ = next(ShapleyEstimator(1, len(background.columns)).iter_coalitions())
    return 1 + len(rows)


def _get_background(querier: Querier) -> Table | None:
    """Return the table from which to compute the baseline row, if there is one."""
    background = querier.first_batch
    return background if isinstance(background, Table) and len(background) >= _MIN_BACKGROUND_ROWS else None


def _add_attributions(
    querier: Querier, batch: Samples, prediction: Prediction, node_errors: NodeErrors
) -> Job[Prediction]:
    """Return the `prediction` for `batch` with its `attributions`.

    For a table, the baseline is the typical row of the querier's first batch. For images, or if that batch is too
    small, the baseline is the mean error over the classes, and there are no column attributions.
    """
    is_scored = np.isfinite(prediction.errors)
    scored_counts = is_scored.sum(axis=1, keepdims=True)
    errors = np.where(is_scored, prediction.errors, 0)

    # score = (score_weights * errors).sum(axis=1), and is undefined without a runner-up.
    top_classes = prediction.errors.argsort(axis=1, kind="stable")[:, :2]
    score_weights = np.zeros(errors.shape)
    np.put_along_axis(score_weights, top_classes, np.array([-1, 1][: top_classes.shape[1]]), axis=1)
    score_weights *= np.where(scored_counts > 1, 1 / querier.ensemble.calibration.temperature, np.nan)

    if isinstance(batch, Table) and (background := _get_background(querier)):
        baseline_row = _compute_baseline_row(background)
        baseline_errors = yield from _query_errors(querier, baseline_row)
        column_attributions = yield from _attribute_to_columns(querier, batch, baseline_row, score_weights)
    else:
        baseline_errors = errors.sum(axis=1, keepdims=True) / scored_counts
        column_attributions = {}
    node_attributions = _attribute_to_nodes(querier.ensemble, node_errors, score_weights * (errors - baseline_errors))
    base_scores = (score_weights * baseline_errors).sum(axis=1)
    attributions = create_attribution_columns(base_scores, node_attributions, column_attributions)
    return replace(prediction, attributions=attributions)


def _attribute_to_nodes(
    ensemble: Ensemble, node_errors: NodeErrors, class_attributions: np.ndarray
) -> dict[str, np.ndarray]:
    """Divide each of `class_attributions` among the nodes that share the class, by their responsibilities."""
    pooled = ensemble.pool_errors(node_errors)
    shard_attributions = class_attributions[:, pooled.shard_classes] * pooled.responsibilities
    boundaries = np.cumsum([len(ensemble.active_nodes[name]) for name in node_errors])[:-1]
    # A node that failed gets zero, or NaN where the score is undefined.
    attributions = dict.fromkeys(ensemble.nodes, 0 * class_attributions[:, 0])
    for name, shards in zip(node_errors, np.split(shard_attributions, boundaries, axis=1), strict=True):
        attributions[name] = shards.sum(axis=1)
    return attributions


def _attribute_to_columns(
    querier: Querier, batch: Table, baseline_row: Table, score_weights: np.ndarray
) -> Job[dict[str, np.ndarray]]:
    """Estimate each column's Shapley value, replacing the cells outside a coalition with those of `baseline_row`."""
    is_text = batch.text_mask
    estimator = ShapleyEstimator(len(batch), len(is_text))
    for rows, in_coalition in estimator.iter_coalitions():
        numbers = np.where(in_coalition[:, ~is_text], batch.numbers[rows], baseline_row.numbers)
        texts = np.where(in_coalition[:, is_text], batch.texts[rows], baseline_row.texts)
        errors = yield from _query_errors(querier, Table(batch.columns, numbers, texts))
        estimator.add_scores(rows, (score_weights[rows] * errors).sum(axis=1))
    return dict(zip(batch.columns, estimator.attributions, strict=True))


def _query_errors(querier: Querier, table: Table) -> Job[np.ndarray]:
    """Return the errors of `table` by row and class, with zeros for the classes of missing nodes."""
    node_count = len(querier.ensemble.active_nodes)
    errors = []
    for start in range(0, len(table), MAX_BATCH_ROWS):
        node_errors = yield from querier.query_nodes(table[start : start + MAX_BATCH_ROWS])
        errors.append(querier.ensemble.predict(node_errors).errors)
    if len(querier.ensemble.active_nodes) < node_count:
        raise UserError("A node failed during an explanation. Run the job again.")
    return np.nan_to_num(np.concatenate(errors), posinf=0)


def _compute_baseline_row(background: Table) -> Table:
    """Return one row with the upper median of each numeric column, and the mode of each text column."""
    sorted_columns = [np.sort(cells[~np.isnan(cells)]) for cells in background.numbers.T]
    medians = [cells[len(cells) // 2] if len(cells) else np.nan for cells in sorted_columns]
    modes = [Counter(sorted(cells)).most_common(1)[0][0] for cells in background.texts.T]
    return Table(background.columns, np.array([medians]), np.array([modes], object))
