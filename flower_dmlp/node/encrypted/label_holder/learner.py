"""The label holder's optimization, with no cryptography in it. Arrays are (outputs, rows) unless stated.

A passive party's score is F w, where F is its matrix of whitened features. The label holder sends residuals r, and
receives Fᵀr. Since F is white, d = (Fᵀr + h w) / (h + λ / e) is nearly the next w of Newton's method, for the
curvature h, the ridge λ and the prior variances e. The label holder sends d, receives F d with noise for its own rows,
and then fits the model locally in the subspace of all such directions.
"""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
from pydantic import Field

from flower_base.crypto.bfv import SecretKey
from flower_base.node.identity import NodeIdentity
from flower_base.protocol.progress import report_progress
from flower_base.storage.store import Record, StoredSchema
from flower_dmlp.messages import Contribution
from flower_dmlp.models.losses import EPSILON
from flower_dmlp.models.ridge import RIDGE_GRID, compute_degrees_of_freedom, select_ridge, update_ridge
from flower_dmlp.node.encrypted.feature_extractor import FeatureExtractor
from flower_dmlp.node.encrypted.label_holder.boosted_trees import fit_trees
from flower_dmlp.node.encrypted.label_holder.category_effects import fit_category_effects
from flower_dmlp.node.encrypted.label_holder.leakage_check import has_target_leakage
from flower_dmlp.node.encrypted.label_holder.local_model import LocalModel
from flower_dmlp.node.encrypted.label_holder.model import LabelHolderModel
from flower_dmlp.node.encrypted.label_holder.objective import INTERCEPT_RIDGE, Objective, compute_margins
from flower_dmlp.node.encrypted.label_holder.subspace import SearchSubspace
from flower_dmlp.node.encrypted.label_holder.training_rows import STANDALONE_ROUND, TrainingRows
from flower_dmlp.node.encrypted.label_holder.validation_scores import ValidationScorer
from flower_dmlp.node.model_records import LabelHolderMetadata, PassivePartyMetadata, add_prefix, select_prefixed
from flower_dmlp.node.validation import resample_by_weight
from flower_dmlp.rows import MAX_SAMPLE_ROWS, subsample_evenly

log = logging.getLogger(__name__)

# A party's noise is relative to the norm of the weights that it is sent, or to these norms if they are larger. So the
# label holder does not ask for more precision than the model needs, and labels without signal get mostly noise. The
# unit is the residuals' standard deviation, or its equivalent in logits.
_SEARCH_MIN_NORM = 2.0  # The first rounds, whose weights differ most from the final ones, only guide the search.
_TEST_MIN_NORM = 1.0  # The rounds that the test for target leakage and the validation scores rely on.
_REFIT_MIN_NORM = 0.75  # The last rounds, which give the final weights.
_PREDICTION_MIN_NORM = 0.1
_MAX_NOISE_FACTOR = 3.0  # From the last validated round on. More noise would erase a weak party's weights.
_LOGIT_UNIT = 2.0  # One over the root of the logistic loss's largest curvature.
_LOCAL_FIT_PASSES = 4  # Alternations of fitting the weights and tuning the ridge.
_MIN_NOISE_VARIANCE = 1e-4  # Keeps the objective finite if the fit is exact.
_SUBSPACE_ARRAY_PREFIX = "span {party} "


class _LearnerState(StoredSchema):
    completed_steps: int = Field(default=0, alias="exchanges")
    """Each step brings a gradient, and the scores of the directions that followed from the previous gradient."""
    ridge: float = Field(default=1.0, alias="ridge")
    noise_variance: float = Field(default=1.0, alias="noise")  # The variance of the residuals, in regression.
    design_effect: float = Field(default=1.0, alias="overcount")
    """The row count over the effective sample size, which uneven weights and several rows for an id reduce."""
    history: list[dict[str, float]] = Field(default_factory=list, alias="history")
    contributions: dict[str, Contribution] = Field(default_factory=dict, alias="contributions")
    exclusion_reasons: dict[str, str] = Field(default_factory=dict, alias="faults")
    noise_cost: float = Field(default=0.0, alias="noise_cost")


class _LearnerMetadata(StoredSchema):
    """The learner's JSON in a checkpoint, beside that of its local model."""

    state: _LearnerState = Field(alias="state")
    passive_parties: list[str] = Field(alias="spans")


@dataclass
class LabelHolderLearner:
    """The label holder's model during training."""

    rows: TrainingRows
    local_model: LocalModel
    out_of_fold_margins: np.ndarray  # For each row, the margins of the trees, and then those of any category effects.
    weights: np.ndarray  # (outputs, inputs): the weights of the local model's inputs.
    state: _LearnerState = field(default_factory=_LearnerState)
    subspaces: dict[str, SearchSubspace] = field(default_factory=dict)
    _cached_margins: np.ndarray | None = field(default=None, init=False)

    @classmethod
    def from_local_fit(cls, rows: TrainingRows, identity: NodeIdentity, module: Any) -> LabelHolderLearner:
        """Fit the local baseline to `rows`: on the extracted features, and on boosted trees too if they do better."""
        extractor = FeatureExtractor.fit(identity, rows.x, identity.name, module)
        extractor.metadata.data_profile.record_ids(rows.ids)
        output_count = rows.output_count
        weights = np.zeros((output_count, 1 + output_count + len(extractor.variances)))
        local_model = LocalModel(extractor, None, weights, np.zeros(output_count), np.zeros(output_count))
        learner = cls(rows, local_model, np.zeros((len(rows.validation_mask), output_count), np.float32), weights)
        objective = learner._create_objective(include_validation=True)
        learner.state.design_effect = _estimate_design_effect(objective, rows.id_indices)
        learner._fit_local_baseline()
        validation_objective = replace(objective, weights=rows.weights * rows.validation_mask)
        if module is None and (result := fit_trees(rows, extractor.encoder, validation_objective, learner._margins)):
            local_model.trees, learner.out_of_fold_margins = result
            local_model.mean_tree_margins[:] = learner.out_of_fold_margins.mean(axis=0)
            learner._inputs[:, 1 : 1 + output_count] = learner.out_of_fold_margins - local_model.mean_tree_margins
            learner._fit_local_baseline()
        if module is None and (rare_inputs := extractor.encoder.find_rare_categories()).size:
            learner._add_category_effects(rare_inputs)
        local_model.baseline_weights = learner.weights
        local_model.mean_baseline_margins[:] = learner._margins.mean(axis=1)
        learner._update_validation_scores()
        return learner

    @classmethod
    def from_record(cls, record: Record, rows: TrainingRows, module: Any) -> LabelHolderLearner:
        arrays = record.arrays
        metadata = _LearnerMetadata.model_validate(record.meta)
        subspaces = {
            party: SearchSubspace.from_arrays(select_prefixed(_SUBSPACE_ARRAY_PREFIX.format(party=party), arrays))
            for party in metadata.passive_parties
        }
        local_model = LocalModel.from_record(record, module)
        return cls(rows, local_model, arrays["out_of_fold"], arrays["weights"], metadata.state, subspaces)

    def to_record(self) -> Record:
        local_record = self.local_model.to_record()
        arrays = local_record.arrays | {"out_of_fold": self.out_of_fold_margins, "weights": self.weights}
        for party, subspace in self.subspaces.items():
            arrays |= add_prefix(_SUBSPACE_ARRAY_PREFIX.format(party=party), subspace.to_arrays())
        metadata = _LearnerMetadata(state=self.state, passive_parties=list(self.subspaces))
        return Record(local_record.meta | metadata.model_dump(), arrays)

    @property
    def completed_rounds(self) -> int:
        """The number of steps that have brought scores, which is all but the first."""
        return max(self.state.completed_steps - 1, 0)

    @cached_property
    def baseline_margins(self) -> np.ndarray:
        return compute_margins([self._inputs], [self.local_model.baseline_weights])

    @property
    def prediction_min_norm(self) -> float:
        """The least norm by which the final weights are quantized."""
        return _PREDICTION_MIN_NORM * self._margin_unit

    def add_party(self, party: str, variances: np.ndarray, membership: np.ndarray) -> None:
        """Add a passive party, whose features have `variances`, and which has the rows in `membership`."""
        self.subspaces[party] = SearchSubspace.create_empty(variances, membership, self.rows.output_count)

    def retain_parties(self, parties: Sequence[str]) -> None:
        """Drop all passive parties but `parties`, discard the gradients of an unfinished step, and refit."""
        self.subspaces = {party: subspace for party, subspace in self.subspaces.items() if party in parties}
        for subspace in self.subspaces.values():
            subspace.gradient[:] = 0
        self._fit_weights(include_validation=self._is_refitting)
        self._update_validation_scores()

    def exclude_party(self, party: str, reason: str) -> None:
        """Stop using `party`. It is still queried, since stopping would reveal `reason` to it."""
        log.error("%s The model does not use %s. Training continues, so that it cannot detect that.", reason, party)
        self.subspaces[party].clear_rows()
        self.state.exclusion_reasons[party] = reason

    def compute_residuals(self) -> np.ndarray:
        """Return the residuals r that the passive parties multiply in the current step."""
        objective, margins = self._get_query_point()
        return objective.compute_residuals(margins)

    def complete_step(self) -> None:
        """Refit with the products of the current step, which are in `subspaces`, and select the next directions."""
        report_progress("Learning")
        objective, margins = self._get_query_point()
        row_curvatures = objective.compute_curvatures(margins)
        newton_steps = []
        for subspace in self.subspaces.values():
            curvature = row_curvatures[subspace.membership].sum() + EPSILON
            newton_steps.append((subspace, subspace.consume_gradient(curvature), curvature))
        self.state.completed_steps += 1
        if self.completed_rounds:
            self._complete_round()
        is_search_round = self.completed_rounds + 1 < self.rows.validated_rounds
        max_noise_factor = math.inf if is_search_round else _MAX_NOISE_FACTOR
        for subspace, newton_target, curvature in newton_steps:
            subspace.select_next_directions(newton_target, curvature, self._next_round_min_norm, max_noise_factor)

    def create_model(self, secret_key: SecretKey, passive_parties: dict[str, PassivePartyMetadata]) -> LabelHolderModel:
        """Return the current model. Training can continue afterwards."""
        rows = self.rows
        row_count = len(rows.validation_mask)
        class_counts = np.bincount(rows.labels.values, rows.weights) if rows.labels.classes else np.zeros(0)
        metadata = LabelHolderMetadata(
            classes=rows.labels.classes,
            class_priors=(class_counts / row_count).tolist(),
            target_scaling=rows.target_scaling,
            row_count=row_count,
            passive_parties=passive_parties,
            history=self.state.history,
            contributions=self.state.contributions,
            exclusion_reasons=self.state.exclusion_reasons,
            noise_cost=self.state.noise_cost,
            min_prediction=rows.labels.min_prediction,
        )
        sample = subsample_evenly(resample_by_weight(rows.weights, draws_per_row=1), MAX_SAMPLE_ROWS)
        sampled_terms = [term[:, sample] for term in (self.baseline_margins, *self._compute_terms())]
        terms = np.array(sampled_terms, np.float32)
        missing_row_weights = np.array([subspace.missing_row_weights for subspace in self.subspaces.values()])
        return LabelHolderModel(self.local_model, metadata, secret_key, self.weights, missing_row_weights, terms)

    @property
    def _is_refitting(self) -> bool:
        return self.completed_rounds > self.rows.validated_rounds

    @property
    def _margin_unit(self) -> float:
        return _LOGIT_UNIT if self.rows.loss.n_classes else float(self.state.noise_variance**0.5)

    @property
    def _next_round_min_norm(self) -> float:
        next_round = self.completed_rounds + 1
        if next_round > self.rows.validated_rounds:
            return _REFIT_MIN_NORM * self._margin_unit
        is_tested = next_round in (STANDALONE_ROUND, self.rows.validated_rounds)
        return (_TEST_MIN_NORM if is_tested else _SEARCH_MIN_NORM) * self._margin_unit

    @cached_property
    def _inputs(self) -> np.ndarray:
        return self.local_model.compute_inputs(self.rows.x, self.out_of_fold_margins)

    @property
    def _margins(self) -> np.ndarray:
        if self._cached_margins is None:
            self._cached_margins = np.sum(self._compute_terms(), axis=0)
        return self._cached_margins

    def _compute_terms(self) -> list[np.ndarray]:
        """Return the label holder's term of the margins, followed by each passive party's."""
        terms = [compute_margins([self._inputs], [self.weights])]
        for subspace in self.subspaces.values():
            weights = [subspace.missing_row_weights, subspace.coefficients]
            terms.append(compute_margins(self._create_input_blocks(subspace), weights))
        return terms

    def _create_input_blocks(self, subspace: SearchSubspace) -> list[np.ndarray]:
        return [self.local_model.create_missing_row_inputs(self.baseline_margins, subspace.membership), subspace.scores]

    def _create_objective(self, *, include_validation: bool) -> Objective:
        rows = self.rows
        weights = rows.weights * (include_validation | ~rows.validation_mask)
        weights = weights / (self.state.noise_variance * self.state.design_effect)
        return Objective(rows.loss, rows.loss.encode_targets(rows.y), weights)

    def _get_query_point(self) -> tuple[Objective, np.ndarray]:
        """Return the objective and the margins at which the current step requests the gradient."""
        objective = self._create_objective(include_validation=self.state.completed_steps >= self.rows.validated_rounds)
        if self.state.completed_steps + 1 != STANDALONE_ROUND:
            return objective, self._margins
        # The first step has not changed the margins, so the second asks what each party predicts by itself.
        prior_margins = self._create_objective(include_validation=False).prior_margins
        return objective, np.broadcast_to(prior_margins, self._margins.shape)

    def _complete_round(self) -> None:
        for subspace in self.subspaces.values():
            subspace.append_pending_directions()
        excluded_count = len(self.state.exclusion_reasons)
        for party, subspace in self.subspaces.items():
            if has_target_leakage(party, subspace, self.rows, self.completed_rounds):
                self.exclude_party(
                    party,
                    f"The columns of {party} give the label away, so a model would fail wherever the outcome is not "
                    "yet known. Have its owner omit that column with --drop or, if it really is known in advance, "
                    f"start the label holder with --keep {party}.",
                )
        self._fit_weights(include_validation=self._is_refitting)
        self._tune_hyperparameters(restart=len(self.state.exclusion_reasons) > excluded_count)
        self.state.history.append({"round": self.completed_rounds, **self._compute_losses()})
        if not self._is_refitting:
            self._update_validation_scores()
        if self.completed_rounds == self.rows.planned_rounds == self.rows.validated_rounds:
            self._fit_weights(include_validation=True)

    def _fit_weights(self, *, include_validation: bool) -> None:
        """Fit the local weights and every subspace's coefficients jointly."""
        output_count = self.rows.output_count
        feature_ridges = self.state.ridge / self.local_model.feature_extractor.variances
        input_blocks = [self._inputs]
        initial_weights = [self.weights]
        ridges = [np.r_[INTERCEPT_RIDGE, np.ones(self.local_model.first_feature_index - 1), feature_ridges]]
        for subspace in self.subspaces.values():
            input_blocks += self._create_input_blocks(subspace)
            initial_weights += [subspace.missing_row_weights, subspace.coefficients]
            ridges += [np.ones(1 + output_count), subspace.penalty]
        objective = self._create_objective(include_validation=include_validation)
        fitted_weights = iter(objective.minimize(input_blocks, ridges, initial_weights))
        self.weights = next(fitted_weights)
        for subspace in self.subspaces.values():
            subspace.missing_row_weights = next(fitted_weights)
            subspace.coefficients = next(fitted_weights)
        self._cached_margins = None

    def _tune_hyperparameters(self, *, restart: bool) -> None:
        """Update the ridges, and the noise variance of a regression. With `restart`, select the local ridge anew."""
        state = self.state
        objective = self._create_objective(include_validation=self._is_refitting)
        variances = self.local_model.feature_extractor.variances
        first_feature = self.local_model.first_feature_index
        feature_weights = self.weights[:, first_feature:]
        row_curvatures = objective.compute_curvatures(self._margins)
        curvature = row_curvatures.sum()
        subspaces = [(subspace, row_curvatures[subspace.membership].sum()) for subspace in self.subspaces.values()]
        if not objective.loss.n_classes:
            party_dof = sum(compute_degrees_of_freedom(item.ridge, item.variances, h) for item, h in subspaces)
            local_dof = compute_degrees_of_freedom(state.ridge, variances, curvature)
            sample_size = objective.weights.sum() * state.noise_variance
            residual_dof = max(sample_size - party_dof - local_dof, sample_size / 10)
            squared_error = 2 * objective.compute_value(self._margins) * state.noise_variance
            state.noise_variance = max(squared_error / residual_dof, _MIN_NOISE_VARIANCE)
        # By round 2 the passive parties explain their part of the labels, which changes the best local ridge.
        if restart or self.completed_rounds == 2:
            gradient = objective.compute_residuals(self._margins).astype(np.float32) @ self._inputs
            state.ridge = select_ridge(gradient[:, first_feature:] + curvature * feature_weights, variances, curvature)
        if not restart and self.completed_rounds != 1:
            state.ridge = update_ridge(state.ridge, feature_weights, variances, curvature)
            for subspace, party_curvature in subspaces:
                subspace.ridge = update_ridge(subspace.ridge, subspace.weights, subspace.variances, party_curvature)

    def _add_category_effects(self, input_indices: np.ndarray) -> None:
        """Extend the local baseline by the effects of the categories at `input_indices`, and refit it."""
        local_model = self.local_model
        local_model.category_effects, margins = fit_category_effects(
            local_model.feature_extractor.encoder.transform(self.rows.x),
            input_indices,
            self._create_objective(include_validation=True),
            self._margins,
            self.rows.assign_folds(),
        )
        self.out_of_fold_margins = np.hstack([self.out_of_fold_margins, margins])
        self.weights = local_model.baseline_weights = np.pad(self.weights, ((0, 0), (0, self.rows.output_count)))
        del self._inputs
        self._fit_local_baseline()

    def _fit_local_baseline(self) -> None:
        self.state.ridge = RIDGE_GRID[-1]
        self.weights = np.zeros_like(self.weights)
        self.weights[:, :1] = self._create_objective(include_validation=False).prior_margins
        for pass_index in range(_LOCAL_FIT_PASSES):
            report_progress("Fitting the local model")
            self._fit_weights(include_validation=False)
            self._tune_hyperparameters(restart=pass_index == 0)

    def _compute_losses(self) -> dict[str, float]:
        objective = self._create_objective(include_validation=True)
        validation_mask = self.rows.validation_mask & (not self._is_refitting)
        losses = {}
        for name, mask in (("loss", ~validation_mask), ("validation_loss", validation_mask)):
            weights = objective.weights * mask
            if weights.any():
                losses[name] = replace(objective, weights=weights / weights.sum()).compute_value(self._margins)
        return losses

    def _update_validation_scores(self) -> None:
        scorer = ValidationScorer(self.rows, self._margins, self.subspaces, self.prediction_min_norm)
        label_holder = self.local_model.feature_extractor.metadata.node
        self.state.contributions = scorer.compute_contributions(
            label_holder, self.baseline_margins, held_out=not self._is_refitting
        )
        self.state.noise_cost = scorer.estimate_noise_cost()


def _estimate_design_effect(objective: Objective, id_indices: np.ndarray) -> float:
    """Return the variance of the residuals summed by id, over what independent rows would have; at least 1."""
    prior_margins = objective.prior_margins
    residuals = objective.compute_residuals(prior_margins)
    clustered = sum(np.square(np.bincount(id_indices, output)).sum() for output in residuals)
    independent = (np.square(objective.targets - objective.loss.predict(prior_margins)) * objective.weights).sum()
    return max(float(clustered / max(independent, 1e-30)), 1.0)
