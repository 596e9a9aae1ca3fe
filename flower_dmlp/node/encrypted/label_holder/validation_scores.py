"""Scores the label holder's model on its validation rows: each party's contribution, and the cost of the noise."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from flower_dmlp.messages import Contribution
from flower_dmlp.models.losses import EPSILON
from flower_dmlp.models.lower_bound import bound_predictions
from flower_dmlp.node.encrypted.label_holder.objective import Objective, compute_margins
from flower_dmlp.node.encrypted.label_holder.subspace import SearchSubspace
from flower_dmlp.node.encrypted.label_holder.training_rows import TrainingRows
from flower_dmlp.node.validation import compute_contribution, resample_by_weight

_MIN_NOISELESS_LOSS_SHARE = 0.05  # A smaller remainder of the validation loss is within its sampling error.


@dataclass
class ValidationScorer:
    """Scores `margins` (outputs, rows) on the validation rows, or on all rows if there are none.

    The margins have the noise of training, which exceeds that of a prediction. To second order, noise of variance v
    raises a row's loss by its curvature × v / 2. That is exact for regression, whose scores are corrected by it.
    """

    rows: TrainingRows
    margins: np.ndarray
    subspaces: Mapping[str, SearchSubspace]
    prediction_min_norm: float

    def compute_contributions(
        self, label_holder: str, baseline_margins: np.ndarray, *, held_out: bool
    ) -> dict[str, Contribution]:
        """Score the model, and the model without each party. `held_out` is False once it has trained on all rows."""
        loss = self.rows.loss
        sample = self._sample
        # What replaces a party's score on rows that it lacks comes from the label holder, and is credited to it.
        scores = {party: compute_margins([item.scores], [item.coefficients]) for party, item in self.subspaces.items()}
        terms = {label_holder: self.margins - sum(scores.values()), **scores}
        alone = bound_predictions(loss.predict(baseline_margins[:, sample]), self._min_prediction)
        return {
            name: compute_contribution(
                loss,
                self._objective.targets,
                target_scale=self.rows.target_scaling[1],
                held_out=held_out and bool(self.rows.validation_mask.any()),
                together=self._predict(self.margins[:, sample]),
                without=self._predict(
                    self.margins[:, sample] - term[:, sample] + term.mean(axis=1, keepdims=True), name
                ),
                alone=alone if name == label_holder else None,
            )
            for name, term in terms.items()
        }

    def estimate_noise_cost(self) -> float:
        """Return the fraction by which the noise of a prediction will raise the RMSE, or the log loss."""
        noiseless_loss, predicted_loss = self._estimate_losses(self.margins[:, self._sample])
        ratio = predicted_loss / noiseless_loss
        return float(ratio if self.rows.loss.n_classes else ratio**0.5) - 1

    @cached_property
    def _sample(self) -> np.ndarray:
        rows = self.rows
        sample = np.flatnonzero(rows.validation_mask | (not rows.validation_mask.any()))
        return sample if rows.labels.weights is None else sample[resample_by_weight(rows.weights[sample])]

    @cached_property
    def _min_prediction(self) -> float | None:
        return self.rows.standardized_min_prediction

    @cached_property
    def _objective(self) -> Objective:
        loss = self.rows.loss
        return Objective(loss, loss.encode_targets(self.rows.y[self._sample]), np.ones(len(self._sample)))

    def _estimate_losses(self, margins: np.ndarray, omitted_party: str = "") -> tuple[float, float]:
        """Return the loss of the sample's `margins` without any noise, and with that of a prediction."""
        row_curvatures = self._objective.compute_curvatures(margins)
        training_increase = prediction_increase = 0.0
        for party, subspace in self.subspaces.items():
            if party != omitted_party:
                half_curvature = row_curvatures[subspace.membership[self._sample]].sum() / 2
                training_increase += half_curvature * subspace.compute_training_noise(subspace.coefficients).sum()
                prediction_increase += (
                    half_curvature * subspace.compute_prediction_noise(self.prediction_min_norm).sum()
                )
        observed_loss = self._objective.compute_value(margins)
        noiseless_loss = max(observed_loss - training_increase, _MIN_NOISELESS_LOSS_SHARE * observed_loss, EPSILON)
        return noiseless_loss, noiseless_loss + prediction_increase

    def _predict(self, margins: np.ndarray, omitted_party: str = "") -> np.ndarray:
        """Return the predictions of the sample's `margins`. A regression's errors are scaled to a prediction's size."""
        if self.rows.loss.n_classes:
            return self.rows.loss.predict(margins)
        _, predicted_loss = self._estimate_losses(margins, omitted_party)
        targets = self._objective.targets
        ratio = predicted_loss / max(self._objective.compute_value(margins), EPSILON)
        return np.asarray(targets + (bound_predictions(margins, self._min_prediction) - targets) * ratio**0.5)
