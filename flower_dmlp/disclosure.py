"""Estimates what a label holder could recover of a passive party's columns, by simulating trainings in the clear.

The attacker runs the label holder's own learner. It knows the party's columns for some rows, and regresses them on the
values that it got. Its own columns are unknown here, so what they add is not included.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd
from sklearn.ensemble import ExtraTreesRegressor
from sklearn.linear_model import RidgeCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from flower_base.errors import UserError
from flower_base.files.labels import Task
from flower_base.node.identity import create_seeded_identity
from flower_base.node.runtime import use_single_blas_thread
from flower_dmlp.config import DmlpConfig
from flower_dmlp.node.encrypted.feature_extractor import FeatureExtractor
from flower_dmlp.node.encrypted.label_holder.learner import LabelHolderLearner
from flower_dmlp.node.encrypted.label_holder.row_alignment import compute_min_residual_norm
from flower_dmlp.node.encrypted.label_holder.training_rows import MAX_SINGLE_OUTPUT_ROUNDS, TrainingRows
from flower_dmlp.node.encrypted.messages import TRAINING_NOISE_FACTOR
from flower_dmlp.node.label_outliers import KEEP_LABELS
from flower_dmlp.owner import Owner
from flower_dmlp.rows import Rows

KNOWN_ROW_COUNT = 300  # The attacker knows the party's columns for this many rows, or for half of a small table.
MAX_SIMULATED_VALUES = 120  # Bounds the time.
_MIN_ROW_COUNT = 100  # With fewer, the known half is too small to train on.
_MAX_ROW_COUNT = 3000
_MAX_LEVELS = 20  # The most frequent categories of a column that the attacker tries to recover.
_LABEL_DRAW_COUNT = 3  # True labels are unknown, so the estimate is a mean over this many generated ones.
_LOGIT_STD = 1.5  # Of generated labels. It gives the party an AUC of about 0.8.


class ColumnDisclosure(NamedTuple):
    """The R² with which `column` is recovered under each kind of labels."""

    column: str
    with_true_labels: float
    with_made_up_labels: float


def estimate_disclosure(x: pd.DataFrame, max_values: int, score_noise: float) -> list[ColumnDisclosure]:
    """Estimate what `max_values` values with `score_noise` disclose of each column of `x`."""
    if len(x) < _MIN_ROW_COUNT:
        raise UserError(f"--disclosure needs at least {_MIN_ROW_COUNT} rows, but the table has {len(x)}.")
    if not x.shape[1]:
        raise UserError("--disclosure has nothing to estimate: the table has no feature column.")
    rng = np.random.default_rng(0)
    x = x.iloc[rng.permutation(len(x))[:_MAX_ROW_COUNT]]
    known_count = min(KNOWN_ROW_COUNT, len(x) // 2)
    targets_by_column = [_encode_column(column) for _, column in x.items()]
    targets = np.hstack(targets_by_column)
    boundaries = np.cumsum([block.shape[1] for block in targets_by_column])[:-1]
    variance_shares = targets.var(axis=0)  # Each column's targets have a total variance of 1.

    def compute_column_r2(trainings: Iterable[np.ndarray]) -> np.ndarray:
        values = [training.T for training in trainings]
        r_squared = compute_reconstruction_r2(values, targets, known_count) if values else np.zeros(targets.shape[1])
        weighted = np.nan_to_num(r_squared) * variance_shares
        return np.array([block.sum() for block in np.split(weighted, boundaries)])

    with use_single_blas_thread():
        party = _SimulatedParty.from_table(x, score_noise, rng)
        true_draws = [
            compute_column_r2(party.retrain_on_generated_labels(max_values)) for _ in range(_LABEL_DRAW_COUNT)
        ]
        made_up = compute_column_r2(party.train_on_made_up_labels(targets, known_count, max_values))
    true = np.mean(true_draws, axis=0)
    made_up = np.maximum(true, made_up)  # A label holder that makes labels up could also use the true ones.
    results = zip(x.columns, true.tolist(), made_up.tolist(), strict=True)
    return [ColumnDisclosure(str(name), true_r2, made_up_r2) for name, true_r2, made_up_r2 in results]


def compute_reconstruction_r2(observations: Sequence[np.ndarray], targets: np.ndarray, known_count: int) -> np.ndarray:
    """Regress `targets` on `observations` over the first `known_count` rows, and return each one's R² on the others.

    It is that of ridge regression or of extra trees, whichever is better, at least 0, and NaN for a constant target.
    """
    x_known, x_unknown = np.split(np.hstack(observations), [known_count])
    y_known, y_unknown = np.split(targets, [known_count])
    ridge = make_pipeline(StandardScaler(), RidgeCV(np.logspace(-4, 4, 17), alpha_per_target=True))
    errors = []
    for model in (ridge, ExtraTreesRegressor(50, random_state=0)):
        predictions = model.fit(x_known, y_known.squeeze()).predict(x_unknown).reshape(y_unknown.shape)
        errors.append(np.square(predictions - y_unknown).mean(axis=0))
    variances = np.where(np.ptp(y_unknown, axis=0) > 0, y_unknown.var(axis=0), np.nan)
    return np.asarray((1 - np.min(errors, axis=0) / variances).clip(min=0))


def make_up_labels(targets: np.ndarray, known_count: int, label_count: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield `label_count` regression labels with their sample weights, which need only the known rows of `targets`.

    They are the principal components of those rows, and then random combinations of them. Other rows get no weight.
    """
    known = targets[:known_count] - targets[:known_count].mean(axis=0)
    left, singular_values, _ = np.linalg.svd(known, full_matrices=False)
    components = left[:, singular_values > 1e-6 * singular_values.max()]
    rng = np.random.default_rng(0)
    weights = (np.arange(len(targets)) < known_count).astype(float)
    for index in range(label_count if components.size else 0):
        if index < components.shape[1]:
            label = components[:, index]
        else:
            label = components @ rng.normal(size=components.shape[1])
        yield np.pad(label, (0, len(targets) - known_count)), weights


def _encode_column(column: pd.Series) -> np.ndarray:
    """Return the ranks of numbers or dates, or indicators of categories, with a total variance of 1 unless constant."""
    if column.dtype.kind in "biufM":
        values = column.rank(pct=True).fillna(0.5).to_numpy(float)[:, None]
    else:
        levels = column.value_counts(dropna=False).index[:_MAX_LEVELS]
        values = np.column_stack([column.isin([level]) for level in levels]).astype(float)
    return np.asarray(values / (values.var(axis=0).sum() ** 0.5 or 1))


@dataclass
class _SimulatedParty:
    """A passive party whose products are computed in the clear."""

    features: np.ndarray
    variances: np.ndarray
    score_noise: float
    rng: np.random.Generator

    @classmethod
    def from_table(cls, x: pd.DataFrame, score_noise: float, rng: np.random.Generator) -> _SimulatedParty:
        extractor = FeatureExtractor.fit(create_seeded_identity("party", 0, 0), x, "holder", None)
        features = np.vstack([batch for _, _, batch in extractor.iter_batches(x)])
        return cls(features, extractor.variances, score_noise, rng)

    def retrain_on_generated_labels(self, max_values: int) -> Iterator[np.ndarray]:
        """Draw two classes from the learner's prior, and yield the values of each training within `max_values`."""
        logits = self.features @ (self.variances**0.5 * self.rng.normal(size=len(self.variances)))
        y = _LOGIT_STD * logits / (logits.std() or 1) > self.rng.logistic(size=len(logits))
        for spent in range(0, max_values, MAX_SINGLE_OUTPUT_ROUNDS):
            yield self._train(y, None, "classification", DmlpConfig(seed=spent, max_rounds=max_values - spent))

    def train_on_made_up_labels(self, targets: np.ndarray, known_count: int, max_values: int) -> Iterator[np.ndarray]:
        """Yield the values of `max_values` trainings of one round, each on other labels."""
        for y, weights in make_up_labels(targets, known_count, max_values):
            yield self._train(y, weights, "regression", DmlpConfig(max_rounds=1))

    def _train(self, y: np.ndarray, weights: np.ndarray | None, task: Task, config: DmlpConfig) -> np.ndarray:
        """Return the (values, rows) that one training and a prediction of the same rows give to the label holder."""
        row_count = len(y)
        data = Rows(np.zeros((row_count, 0)), y, weights=weights)
        rows = TrainingRows.from_data(data, Owner(task=task, keep=[KEEP_LABELS]), config)
        learner = LabelHolderLearner.from_local_fit(rows, create_seeded_identity("holder", 0, 1), None)
        learner.add_party("party", self.variances, np.ones(row_count, bool))
        subspace = learner.subspaces["party"]
        training_noise = TRAINING_NOISE_FACTOR * self.score_noise
        for _ in range(rows.planned_rounds + 1):
            residuals = learner.compute_residuals()
            norm = max(np.linalg.norm(residuals), compute_min_residual_norm(residuals).item())
            subspace.gradient = self.rng.normal(residuals @ self.features, training_noise * norm)
            subspace.pending_scores = self.rng.normal(subspace.pending_directions @ self.features.T, training_noise)
            learner.complete_step()
        norm = max(np.linalg.norm(subspace.weights), learner.prediction_min_norm)
        final_scores = self.rng.normal(subspace.weights @ self.features.T, self.score_noise * norm)
        return np.vstack([subspace.scores.T, final_scores])
