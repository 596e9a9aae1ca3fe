"""The label holder's part of a finished model, which combines the passive parties' scores with its own margins."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from flower_base.crypto.bfv import SecretKey
from flower_base.storage.store import Record, Store
from flower_dmlp.models.head import format_predictions
from flower_dmlp.models.losses import Loss
from flower_dmlp.models.lower_bound import LowerBound
from flower_dmlp.node.encrypted.label_holder.local_model import LocalModel
from flower_dmlp.node.encrypted.label_holder.objective import INTERCEPT_RIDGE, Objective, compute_margins
from flower_dmlp.node.explanation import explain_predictions
from flower_dmlp.node.model_records import LABEL_HOLDER_METADATA_KEY, MODEL_RECORD_PREFIX, LabelHolderMetadata
from flower_dmlp.prediction import Prediction
from flower_dmlp.preprocessing.arrays import RawFeatures
from flower_dmlp.preprocessing.scaling import find_columns_with_learned_missing
from flower_dmlp.rows import group_rows_by_membership

_MAX_CACHED_FALLBACKS = 256  # There is one for each set of absent parties.
_FALLBACK_RIDGE = 0.1  # Weak, since a fallback has few inputs and thousands of reference rows.


@dataclass
class LabelHolderModel:
    """An additive model, whose margins are the sum of one term for each party.

    An array of *terms* is (2 + passive parties, outputs, rows). It holds the local baseline's margins, which are not
    part of the sum, then the label holder's term, and then each passive party's.
    """

    local_model: LocalModel
    metadata: LabelHolderMetadata
    secret_key: SecretKey
    weights: np.ndarray  # (outputs, inputs): the weights of the local model's inputs.
    missing_row_weights: np.ndarray
    """For each passive party, the weights of the inputs that replace its score where it lacks a row."""
    reference_terms: np.ndarray  # The terms of a sample of the training rows.
    _fallback_weights: dict[tuple[int, ...], np.ndarray] = field(default_factory=dict, init=False)

    @classmethod
    def from_record(cls, record: Record, module: Any) -> LabelHolderModel:
        arrays = record.arrays
        return cls(
            LocalModel.from_record(record, module),
            LabelHolderMetadata.from_record(record),
            SecretKey(arrays["key"].tobytes()),
            weights=arrays["weights"],
            missing_row_weights=arrays["gaps"],
            reference_terms=arrays["reference"],
        )

    def save(self, store: Store, model_id: str) -> None:
        """Store the model under `model_id`. An existing record is left unchanged."""
        if MODEL_RECORD_PREFIX + model_id in store:
            return
        local_record = self.local_model.to_record()
        meta = local_record.meta | {LABEL_HOLDER_METADATA_KEY: self.metadata.model_dump(mode="json")}
        arrays = local_record.arrays | {
            "key": np.frombuffer(self.secret_key.serialized, np.uint8),
            "weights": self.weights,
            "gaps": self.missing_row_weights,
            "reference": self.reference_terms,
        }
        store.save(MODEL_RECORD_PREFIX + model_id, Record(meta, arrays))

    @property
    def output_count(self) -> int:
        """The number of margins of each row."""
        return len(self.weights)

    def compute_local_margins(self, x: RawFeatures) -> np.ndarray:
        """Return the first two terms for the label holder's columns `x`."""
        return self.local_model.compute_margins(x, self.weights)

    def predict(
        self,
        local_margins: np.ndarray,
        readable_mask: np.ndarray,
        scores: Mapping[str, np.ndarray],
        membership: Mapping[str, np.ndarray],
    ) -> np.ndarray:
        """Return probabilities or regression values, given `scores` and `membership` of the parties that answered.

        That a party lacks a row is informative only if training had enough such rows. Otherwise, or if the party is
        absent, its term is unknown.
        """
        metadata = self.metadata
        baseline_margins, local_term = local_margins
        term_list = [baseline_margins, local_term]
        unknown_masks = [~readable_mask, ~readable_mask]
        for party, weights in zip(metadata.passive_parties, self.missing_row_weights, strict=True):
            has_row = membership.get(party, np.zeros(len(readable_mask), bool))
            missing_row_inputs = self.local_model.create_missing_row_inputs(baseline_margins, has_row)
            term_list.append(scores.get(party, 0) + weights @ missing_row_inputs.T)
            is_informative = party in membership and self._has_learned_missing_rows(party)
            unknown_masks.append(~has_row & (not is_informative))
        terms = np.array(term_list)
        values = np.empty(terms.shape[1:])
        for unknown_terms, rows in group_rows_by_membership(np.column_stack(unknown_masks), list(range(len(terms)))):
            values[:, rows] = self._predict_from_terms(terms[:, :, rows], unknown_terms)
            if metadata.min_prediction is not None:
                reference_values = self._predict_from_terms(self.reference_terms, unknown_terms)
                values[:, rows] = LowerBound.fit(metadata.min_prediction, reference_values).apply(values[:, rows])
        return format_predictions(values, len(metadata.classes))

    def predict_with_average_scores(self, x: RawFeatures) -> np.ndarray:
        """Predict the label holder's columns `x`, as if each party that the model uses had the rows and scored 0."""
        all_rows = np.ones(x.shape[0], bool)
        excluded_parties = self.metadata.exclusion_reasons
        membership = {party: all_rows & (party not in excluded_parties) for party in self.metadata.passive_parties}
        return self.predict(self.compute_local_margins(x), all_rows, {}, membership)

    def _has_learned_missing_rows(self, party: str) -> bool:
        row_count = self.metadata.row_count
        missing_count = row_count - self.metadata.passive_parties[party].matched_row_count
        return find_columns_with_learned_missing(np.array([missing_count]), row_count).size > 0

    def _predict_from_terms(self, terms: np.ndarray, unknown_terms: list[int]) -> np.ndarray:
        """Return the (outputs, rows) probabilities or unbounded regression values of `terms`."""
        margins = self._compute_fallback_margins(terms, unknown_terms) if unknown_terms else terms[1:].sum(axis=0)
        target_mean, target_scale = self.metadata.target_scaling
        return Loss(len(self.metadata.classes)).predict(margins.astype(np.float64)) * target_scale + target_mean

    def _compute_fallback_margins(self, terms: np.ndarray, unknown_terms: list[int]) -> np.ndarray:
        """Estimate the margins from the known `terms`, by a fit to the whole model on the reference rows."""
        if unknown_terms == list(range(2, len(terms))):
            return np.asarray(terms[0])  # With no passive party, the local baseline is the best model.
        cache_key = tuple(unknown_terms)
        if cache_key not in self._fallback_weights:
            if len(self._fallback_weights) >= _MAX_CACHED_FALLBACKS:
                self._fallback_weights.clear()
            self._fallback_weights[cache_key] = self._fit_fallback(unknown_terms)
        return compute_margins([_create_fallback_inputs(terms, unknown_terms)], [self._fallback_weights[cache_key]])

    def _fit_fallback(self, unknown_terms: list[int]) -> np.ndarray:
        inputs = _create_fallback_inputs(self.reference_terms, unknown_terms)
        slope_count = inputs.shape[1] - 1
        loss = Loss(len(self.metadata.classes))
        objective = Objective(loss, loss.predict(self.reference_terms[1:].sum(axis=0)), np.ones(len(inputs)))
        ridge = np.r_[INTERCEPT_RIDGE, np.full(slope_count, _FALLBACK_RIDGE)]
        weights = np.hstack([objective.prior_margins, np.zeros((self.output_count, slope_count))])
        for _ in range(2):  # The second pass starts with the right curvature.
            (weights,) = objective.minimize([inputs], [ridge], [weights])
        return weights


def _create_fallback_inputs(terms: np.ndarray, unknown_terms: list[int]) -> np.ndarray:
    """Return (rows, inputs): a constant, the first two `terms`, and the sum of the others, with unknown ones at 0."""
    known = terms * ~np.isin(range(len(terms)), unknown_terms)[:, None, None]
    return np.vstack([np.ones((1, terms.shape[2])), known[0], known[1], known[2:].sum(axis=0)], dtype=np.float32).T


@dataclass
class ScoredRows:
    """The label holder's rows `x` with the passive parties' scores. No method needs another message."""

    model: LabelHolderModel
    x: RawFeatures
    readable_mask: np.ndarray
    scores: dict[str, np.ndarray]  # For each passive party that answered, its (outputs, rows) scores.
    membership: dict[str, np.ndarray]  # For each such party, a mask of the rows that it has.

    @cached_property
    def _local_margins(self) -> np.ndarray:
        return self.model.compute_local_margins(self.x)

    def predict_values(self, passive_parties: Collection[str]) -> np.ndarray:
        """Return probabilities or regression values as if only `passive_parties` had answered."""
        scores = {party: self.scores[party] for party in self.scores if party in passive_parties}
        membership = {party: self.membership[party] for party in scores}
        return self.model.predict(self._local_margins, self.readable_mask, scores, membership)

    def create_prediction(self, ids: list[str] | None, explain: bool, balanced: bool) -> Prediction:
        """Predict with every party that answered. With `explain`, add the attributions."""
        metadata = self.model.metadata
        extractor = self.model.local_model.feature_extractor
        label_holder = extractor.metadata.node
        parties = list(metadata.passive_parties)
        no_rows = np.zeros(len(self.readable_mask), bool)
        membership = np.column_stack([self.readable_mask, *(self.membership.get(party, no_rows) for party in parties)])
        status = np.empty(len(membership), object)
        for absent_nodes, rows in group_rows_by_membership(~membership, [label_holder, *parties]):
            status[rows] = f"without {', '.join(absent_nodes)}" if absent_nodes else "ok"
        values = self.predict_values(self.membership)
        prediction = Prediction(ids, values, status, metadata.classes, np.array(metadata.class_priors))
        if not explain:
            return prediction
        attributions = explain_predictions(
            label_holder,
            extractor.encoder,
            self.x,
            dict(zip(parties, membership.T[1:], strict=True)),
            prediction,
            balanced,
            self._predict_coalitions,
            self.model.predict_with_average_scores,
        )
        return replace(prediction, attributions=attributions)

    def _predict_coalitions(self, rows: np.ndarray, x: RawFeatures, party_mask: np.ndarray) -> np.ndarray:
        """Predict `rows` with the local columns `x`. A party outside `party_mask` scores 0 on the rows that it has."""
        is_included = dict(zip(self.model.metadata.passive_parties, party_mask.T, strict=True))
        scores = {party: values[:, rows] * is_included[party] for party, values in self.scores.items()}
        membership = {party: mask[rows] for party, mask in self.membership.items()}
        return self.model.predict(self.model.compute_local_margins(x), self.readable_mask[rows], scores, membership)
