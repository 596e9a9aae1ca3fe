"""Fits the correction that preserves a model's mean prediction when a column's values are unknown.

The encoder imputes an unknown value with its column's average. The prediction for an average is not the average
prediction, so the node adds a shift to its outputs, fitted on its training rows.

An outlier is clipped to the training range, so a shifted column of pure noise would apply a chance effect to every
row. In a column with no significant effect, a far outlier therefore counts as unknown too.
"""

import numpy as np

from flower_base.evaluation.metrics import compute_squared_error
from flower_dmlp.models.mlp import Mlp
from flower_dmlp.models.node_model import MissingValueCorrection
from flower_dmlp.node.gossip.update_rules import UpdateRule
from flower_dmlp.preprocessing.arrays import Matrix

_MAX_MLP_COLUMNS = 16  # Each column costs a pass over the sample, so only the most influential get a shift.
_MAX_MODULE_COLUMNS = 64  # A module's columns cannot be ranked, and one of an image's many pixels matters little.
_SAMPLE_VALUES = 2**17  # The sample has about this many inputs or outputs, within the next two limits on its rows.
_MIN_SAMPLE_ROWS = 256
_MAX_SAMPLE_ROWS = 2048
_MAX_ITERATIONS = 8  # Of the fixed-point iteration, which stops once a step is below the tolerance.
_TOLERANCE = 1e-3
_MIN_CHI_SQUARED = 49.0  # Seven standard errors, which a network's fit to noise does not reach.


def fit_missing_value_correction(rule: UpdateRule, offset: np.ndarray, node_count: int) -> MissingValueCorrection:
    """Fit a shift for each influential column of the model of `rule`, and test whether its effect is significant.

    With outputs f, or f′ if the column is unknown, the shift b solves mean predict(e + (f′ − f + b) / n) =
    mean predict(e), where e is the estimate f + `offset` and n is `node_count`. The test statistic is
    rows × mean (change in prediction)² / mean (residual)², which is χ²-distributed for a column of noise.
    """
    data = rule.data
    row_width = max(data.inputs.shape[1], data.head.output_count)
    rows = slice(min(max(_SAMPLE_VALUES // row_width, _MIN_SAMPLE_ROWS), _MAX_SAMPLE_ROWS))
    inputs = data.inputs[rows]
    source_columns = data.encoder.source_columns
    missing_row = data.encoder.encode_missing_row()
    columns = _select_columns(rule, inputs, source_columns)
    outputs = rule.compute_outputs(inputs)
    estimate = outputs + offset[:, rows]
    predictions = rule.predict(estimate)
    target_constant = _compute_equivalent_constant(rule, estimate)
    squared_standard_error = compute_squared_error(predictions, data.targets[:, rows]) / data.row_count

    shifts = np.zeros((data.head.logit_count, len(columns)))
    insignificant_columns = []
    for shift, column in zip(shifts.T, columns, strict=True):
        imputed_outputs = rule.compute_outputs(_replace_inputs(inputs, source_columns == column, missing_row))
        shifted_estimate = estimate + (imputed_outputs - outputs) / node_count
        for _ in range(_MAX_ITERATIONS):
            step = target_constant - _compute_equivalent_constant(rule, shifted_estimate)
            shifted_estimate[: len(step)] += step[:, None]
            shift += node_count * step
            if np.abs(step).max() < _TOLERANCE:
                break
        effect = compute_squared_error(rule.predict(shifted_estimate), predictions)
        if effect < _MIN_CHI_SQUARED * squared_standard_error:
            insignificant_columns.append(column)
    return MissingValueCorrection(
        columns=columns, shifts=shifts, insignificant_columns=np.array(insignificant_columns, np.int64)
    )


def _compute_equivalent_constant(rule: UpdateRule, estimate: np.ndarray) -> np.ndarray:
    """Return the (logits,) constant outputs whose prediction is the mean prediction of `estimate`."""
    predictions = rule.predict(estimate)
    if rule.data.architecture.outputs_are_predictions:
        return predictions.mean(axis=1)
    return rule.data.loss.compute_prior_logits(predictions)


def _select_columns(rule: UpdateRule, inputs: Matrix, source_columns: np.ndarray) -> np.ndarray:
    """Return the columns that can be unknown, and have a spline or add the most variance to the first layer."""
    encoder = rule.data.encoder
    columns = np.setdiff1d(source_columns, encoder.imputation.learned_missing_columns)
    if not isinstance(rule.network, Mlp):
        return columns if len(columns) <= _MAX_MODULE_COLUMNS else columns[:0]
    input_variances = (inputs * inputs).mean(axis=0) - inputs.mean(axis=0) ** 2
    influence = np.bincount(source_columns, input_variances * np.square(rule.network.layers[0].matrix).sum(axis=1))
    most_influential = columns[np.argsort(-influence[columns], kind="stable")[:_MAX_MLP_COLUMNS]]
    spline_columns = encoder.retained_columns if rule.data.spline_basis else ()
    return columns[np.isin(columns, most_influential) | np.isin(columns, spline_columns)]


def _replace_inputs(inputs: Matrix, mask: np.ndarray, values: np.ndarray) -> Matrix:
    """Return a copy of `inputs` in which the inputs in `mask` have the (inputs,) `values` in every row."""
    if isinstance(inputs, np.ndarray):
        replaced = inputs.copy()
        replaced[:, mask] = values[mask]
        return replaced
    from scipy import sparse

    ones = sparse.csr_array(np.ones((inputs.shape[0], 1), np.float32))
    return (inputs * ~mask).tocsr() + ones @ sparse.csr_array((values * mask)[None])
