"""All that the label holder knows of one passive party's features: the weights that it asked about, and their scores.

The notation is that of `learner`: h is the curvature, λ the ridge, and e the features' prior variances.
"""

from collections.abc import Mapping

import numpy as np
from pydantic import Field

from flower_dmlp.models.losses import EPSILON
from flower_dmlp.models.ridge import RIDGE_GRID, select_prior_variances, select_ridge
from flower_dmlp.node.encrypted.messages import TRAINING_NOISE_FACTOR
from flower_dmlp.preprocessing.arrays import StoredArrays

_SIGNAL_EVIDENCE = 12.0  # A drop in deviance of about 3.5 standard deviations, which random labels rarely reach.


class SearchSubspace(StoredArrays):
    """The span of the `directions`, each of which is Newton's estimate of the whole weights w in one round.

    They are nearly parallel, so later rounds disclose little, and a combination of their scores averages the noise.
    Their norms are at most 1, and the noise on their scores is that of a direction with norm 1.
    """

    variances: np.ndarray = Field(alias="variances")
    membership: np.ndarray = Field(alias="known")  # The label holder's rows that the party has. The others score zero.
    ridge: float = Field(alias="ridge", exclude=True)  # `to_arrays` stores it as an array of one element.
    score_noise: float = Field(alias="noise", exclude=True)  # The party's `Owner.score_noise`, stored likewise.
    has_signal: bool = Field(alias="signal", exclude=True)  # Whether any gradient was beyond chance, stored likewise.
    directions: np.ndarray = Field(alias="directions")  # (directions, features).
    scores: np.ndarray = Field(alias="scores")  # (rows, directions).
    coefficients: np.ndarray = Field(alias="steps")  # (outputs, directions).
    missing_row_weights: np.ndarray = Field(alias="gaps")  # The weights of `LocalModel.create_missing_row_inputs`.
    pending_directions: np.ndarray = Field(alias="pending")  # (outputs, features): scored in the current step.
    pending_scores: np.ndarray = Field(alias="incoming")  # (outputs, rows): those scores, filled in chunk by chunk.
    gradient: np.ndarray = Field(alias="gradient")  # (outputs, features): Fᵀr, summed chunk by chunk.

    @classmethod
    def create_empty(cls, variances: np.ndarray, membership: np.ndarray, output_count: int) -> SearchSubspace:
        return cls(
            variances=variances,
            membership=membership,
            ridge=1.0,
            score_noise=0.0,
            has_signal=False,
            directions=np.zeros((0, len(variances))),
            scores=np.zeros((len(membership), 0), np.float32),
            coefficients=np.zeros((output_count, 0)),
            missing_row_weights=np.zeros((output_count, 1 + output_count)),
            pending_directions=np.zeros((output_count, len(variances))),
            pending_scores=np.zeros((output_count, len(membership)), np.float32),
            gradient=np.zeros((output_count, len(variances))),
        )

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> SearchSubspace:
        """Copy the stored `arrays`, since some are updated in place."""
        copies = {key: array.copy() for key, array in arrays.items()}
        # Formats 2 and 3 have only the ridge.
        scalars = {key: arrays.get(key, np.zeros(1)).item() for key in ("ridge", "noise", "signal")}
        return cls.model_validate(copies | scalars, by_name=False)

    def to_arrays(self) -> dict[str, np.ndarray]:
        scalars = {"ridge": self.ridge, "noise": self.score_noise, "signal": self.has_signal}
        return super().to_arrays() | {key: np.array([value]) for key, value in scalars.items()}

    @property
    def weights(self) -> np.ndarray:
        """The party's (outputs, features) weights w."""
        return np.asarray(self.coefficients @ self.directions)

    @property
    def penalty(self) -> np.ndarray:
        """The matrix R for which the ridge penalty of the coefficients c is c R cᵀ / 2 = λ Σ w² / e / 2."""
        return np.asarray(self.ridge * (self.directions / self.variances) @ self.directions.T)

    def consume_gradient(self, curvature: float) -> np.ndarray:
        """Reset `gradient`, and return Newton's target Fᵀr + h w. The first call also selects e and λ."""
        newton_target = self.gradient + curvature * self.weights
        if not self.pending_directions.any() and not len(self.directions):
            self.variances = select_prior_variances(newton_target, self.variances, curvature)
            self.ridge = select_ridge(newton_target, self.variances, curvature)
        if select_ridge(newton_target, self.variances, curvature, _SIGNAL_EVIDENCE) < RIDGE_GRID[-1]:
            self.has_signal = True
        self.gradient = np.zeros_like(newton_target)
        return np.asarray(newton_target)

    def append_pending_directions(self) -> None:
        """Add the pending directions, whose scores have arrived, with coefficients of zero."""
        self.directions = np.vstack([self.directions, self.pending_directions])
        new_scores = self.pending_scores.T * self.membership[:, None]
        self.scores = np.hstack([self.scores, new_scores])
        self.coefficients = np.pad(self.coefficients, ((0, 0), (0, len(self.pending_directions))))

    def clear_rows(self) -> None:
        """Continue as if the party had none of the rows."""
        self.membership = np.zeros_like(self.membership)
        self.scores = self.scores * 0
        self.coefficients = self.coefficients * 0

    def select_next_directions(
        self, newton_target: np.ndarray, curvature: float, min_norm: float, max_noise_factor: float
    ) -> None:
        """Make Newton's next weights pending, divided by the larger of their norm and `min_norm`.

        If the party has any signal, `min_norm` raises the noise by at most `max_noise_factor`.
        """
        weights = newton_target / (curvature + self.ridge / self.variances) * self.membership.any()
        norms = np.linalg.norm(weights, axis=1, keepdims=True).clip(min=EPSILON)
        noise_factors = (min_norm / norms).clip(1, max_noise_factor if self.has_signal else None)
        self.pending_directions = weights / (norms * noise_factors)

    def compute_training_noise(self, coefficients: np.ndarray) -> np.ndarray:
        """Return for each output the variance of the noise in a combination of `scores` with these `coefficients`."""
        return np.asarray((TRAINING_NOISE_FACTOR * self.score_noise) ** 2 * np.square(coefficients).sum(axis=1))

    def compute_prediction_noise(self, min_norm: float) -> np.ndarray:
        """Return for each output the variance of the noise that a prediction with the current weights would have."""
        return np.asarray((self.score_noise * np.maximum(np.linalg.norm(self.weights, axis=1), min_norm)) ** 2)
