"""The label holder's training data: sorted by id, with targets, weights and a validation split."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from flower_base.errors import RemoteSafeError
from flower_dmlp.config import DmlpConfig
from flower_dmlp.models.losses import Loss, count_logits
from flower_dmlp.node.encrypted.messages import MAX_CLASSES
from flower_dmlp.node.labels import Labels, encode_labels
from flower_dmlp.node.target_leakage import check_target_leakage
from flower_dmlp.node.validation import compute_dense_ranks, select_custom_validation_rows, split_rows
from flower_dmlp.owner import Owner
from flower_dmlp.preprocessing.arrays import RawFeatures
from flower_dmlp.rows import Rows, compute_checksum, enumerate_id_runs

MAX_SINGLE_OUTPUT_ROUNDS = 6
_MAX_MULTI_OUTPUT_ROUNDS = 4  # Each round gives a direction for each output, so more would only disclose more.
_FOLD_COUNT = 5
_SMALL_DATA_ROWS = 5000  # Fewer rows get twice the folds, so that each model leaves out fewer.
_FOLD_STREAM = 4  # Follows the public seed, to give the folds their own random stream.
_REFIT_ROUNDS = 2  # The last rounds train on the validation rows too.
STANDALONE_ROUND = 2  # It asks for the weights with which each passive party would predict the labels by itself.


@dataclass(frozen=True)
class TrainingRows:
    """Nothing here changes during a training, and none of it leaves the label holder."""

    x: RawFeatures
    ids: list[str] | None
    labels: Labels
    id_indices: np.ndarray  # For each row, the index of its id. The rows of one id are adjacent.
    validation_mask: np.ndarray
    fold_groups: np.ndarray
    """Rows with the same value stay in one fold: those of one id, or of one of the owner's groups."""
    config: DmlpConfig
    leakage_exempt_parties: Sequence[str]
    checksum: int

    @classmethod
    def from_data(cls, data: Rows, owner: Owner, config: DmlpConfig) -> TrainingRows:
        """Check the labels of `data`, and split all its rows."""
        if data.y is None:
            raise RemoteSafeError("The node was named as the label holder, but has no labels. Run the job again.")
        row_indices = data.sort_by_id(np.arange(len(data)))
        labels = encode_labels(data, row_indices, owner.task, owner.keep)
        if len(labels.classes) > MAX_CLASSES:
            raise RemoteSafeError(
                f"In the encrypted mode the labels may have {MAX_CLASSES} classes. Check the label column, merge "
                "classes, or share the labels and train by gossip."
            )
        if data.ids:
            check_target_leakage(data, row_indices, labels, owner.keep)
        validation_mask = select_custom_validation_rows(data, row_indices, labels, config)
        return cls.from_split(data, row_indices, labels, validation_mask, owner, config)

    @classmethod
    def from_split(
        cls,
        data: Rows,
        row_indices: np.ndarray,
        labels: Labels,
        validation_mask: np.ndarray | None,
        owner: Owner,
        config: DmlpConfig,
    ) -> TrainingRows:
        """Take the rows `row_indices`, which are sorted by id. Without a `validation_mask`, split them at random."""
        x = data.take_features(row_indices)
        ids = data.get_ids(row_indices)
        id_indices = enumerate_id_runs(ids) if ids else np.arange(len(row_indices))
        fold_groups = id_indices if data.groups is None else compute_dense_ranks(data.groups, row_indices)
        order, train_count = split_rows(labels.values, len(labels.classes), config, id_indices, validation_mask)
        validation_mask = np.argsort(order) >= train_count
        checksum = compute_checksum(x, labels.compute_digest() + repr(ids).encode() + validation_mask.tobytes())
        return cls(x, ids, labels, id_indices, validation_mask, fold_groups, config, owner.keep, checksum)

    @property
    def loss(self) -> Loss:
        return Loss(len(self.labels.classes))

    @property
    def output_count(self) -> int:
        """The number of margins of each row."""
        return count_logits(self.loss.n_classes)

    @property
    def planned_rounds(self) -> int:
        """The number of rounds. It is fixed, since early stopping would tell a passive party about the labels."""
        limit = MAX_SINGLE_OUTPUT_ROUNDS if self.output_count == 1 else _MAX_MULTI_OUTPUT_ROUNDS
        return min(self.config.max_rounds, limit)

    @property
    def validated_rounds(self) -> int:
        """The number of rounds that hold the validation rows out."""
        return max(self.planned_rounds - _REFIT_ROUNDS, 1)

    @property
    def weights(self) -> np.ndarray:
        """The sample weights, with a mean of 1."""
        weights = self.labels.weights
        return np.ones(len(self.labels.values)) if weights is None else weights.astype(np.float64)

    @property
    def target_scaling(self) -> tuple[float, float]:
        """The mean and the scale by which a regression target is standardized."""
        if self.loss.n_classes:
            return 0.0, 1.0
        values = self.labels.values[self.weights > 0]
        return float(values.mean()), float(values.std()) or 1.0

    @property
    def standardized_min_prediction(self) -> float | None:
        """`Labels.min_prediction` in the units of `y`."""
        mean, scale = self.target_scaling
        minimum = self.labels.min_prediction
        return None if minimum is None else (minimum - mean) / scale

    @property
    def y(self) -> np.ndarray:
        """The class indices, or the standardized regression targets."""
        if self.loss.n_classes:
            return self.labels.values
        mean, scale = self.target_scaling
        return (self.labels.values - mean) / scale

    def assign_folds(self) -> np.ndarray:
        """Return each row's fold for cross-fitting. Fold 0 is the validation rows."""
        fold_count = 2 * _FOLD_COUNT if len(self.fold_groups) < _SMALL_DATA_ROWS else _FOLD_COUNT
        shuffled_groups = np.random.default_rng([self.config.seed, _FOLD_STREAM]).permutation(
            self.fold_groups.max() + 1
        )
        return np.where(self.validation_mask, 0, 1 + shuffled_groups[self.fold_groups] % (fold_count - 1))

    def count_effective_ids(self, row_mask: np.ndarray) -> float:
        """Return Kish's effective sample size of the ids in `row_mask`, without the validation rows."""
        id_weights = np.bincount(self.id_indices, self.weights * (row_mask & ~self.validation_mask))
        return float(id_weights.sum() ** 2 / np.square(id_weights).sum()) if id_weights.any() else 0.0
