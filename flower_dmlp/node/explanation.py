"""Shapley attributions of a party's predictions, to each of its own columns and to each other party as a whole."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

import numpy as np

from flower_base.errors import RemoteSafeError
from flower_base.evaluation.shapley import ShapleyEstimator, compute_log_odds, create_attribution_columns
from flower_dmlp.prediction import Prediction
from flower_dmlp.preprocessing.feature_encoder import FeatureEncoder

if TYPE_CHECKING:
    import pandas as pd

type CoalitionPredictor = Callable[[np.ndarray, pd.DataFrame, np.ndarray], np.ndarray]
"""Predicts from row indices, replacement columns for those rows, and a (rows, other parties) mask of who is present."""

MISSING_RECORD = "missing_record"  # Stands for a party's name in the column that attributes missing records.


def explain_predictions(
    node_name: str,
    encoder: FeatureEncoder,
    x: pd.DataFrame,
    other_parties: Mapping[str, np.ndarray],
    prediction: Prediction,
    balanced: bool,
    predict: CoalitionPredictor,
    predict_complete: Callable[[pd.DataFrame], np.ndarray],
) -> dict[str, np.ndarray]:
    """Return the attribution columns of `prediction`, which was made for `x`. An unscored row has NaN.

    A column that is absent from a coalition takes its typical value. The explained quantity is the regression value,
    the log-odds of the second of two classes, or else those of the predicted class, which depends on `balanced`.

    `other_parties` has a mask of each party's rows. A party lacks the other rows in every coalition of `predict`, and
    gets no attribution for them. The base value comes from `predict_complete`, in which every party has the row and
    contributes its average. Its difference from the empty coalition is the effect of the missing records.
    """
    import pandas as pd

    if encoder.columns is None:
        raise RemoteSafeError("Only a model of named columns can be explained. Train on a table.")
    typical_row = encoder.get_typical_row()
    column_count = len(typical_row)
    column_values = {name: x[name].to_numpy() for name in typical_row}
    classes = prediction.classes
    scored_rows = np.flatnonzero(np.isfinite(prediction.values[:, 0] if classes else prediction.values))
    class_indices = prediction.get_class_indices(balanced) if len(classes) > 2 else np.ones(len(x), int)

    def compute_scores(values: np.ndarray, rows: np.ndarray) -> np.ndarray:
        return compute_log_odds(values, class_indices[rows]) if classes else values

    shapley = ShapleyEstimator(len(scored_rows), column_count + len(other_parties))
    for indices, is_present in shapley.iter_coalitions():
        rows = scored_rows[indices]
        masked_columns = {
            name: np.where(is_present[:, index], column_values[name][rows], typical_value)
            for index, (name, typical_value) in enumerate(typical_row.items())
        }
        values = predict(rows, pd.DataFrame(masked_columns, range(len(rows))), is_present[:, column_count:])
        shapley.add_scores(indices, compute_scores(values, rows))

    base_values = np.full(len(x), np.nan)
    typical_values = predict_complete(pd.DataFrame(typical_row, range(1)))
    base_values[scored_rows] = compute_scores(typical_values.repeat(len(scored_rows), axis=0), scored_rows)
    missing_record = np.full(len(x), np.nan)
    is_complete = prediction.status[scored_rows] == "ok"
    base_changes = shapley.base_values - base_values[scored_rows]
    missing_record[scored_rows] = np.where(is_complete, 0, base_changes)
    attributions = np.full((len(shapley.attributions), len(x)), np.nan)
    attributions[:, scored_rows] = shapley.attributions
    column_attributions, party_attributions = np.split(attributions, [column_count])
    for party_attribution, has_row in zip(party_attributions, other_parties.values(), strict=True):
        party_attribution[scored_rows[~has_row[scored_rows]]] = 0  # Removes the rounding errors of `predict`.
    local_total = column_attributions.sum(axis=0) + 0 * base_values  # NaN for an unscored row, even with no columns.
    by_party = {node_name: local_total} | dict(zip(other_parties, party_attributions, strict=True))
    by_party[MISSING_RECORD] = missing_record
    return create_attribution_columns(base_values, by_party, dict(zip(typical_row, column_attributions, strict=True)))
