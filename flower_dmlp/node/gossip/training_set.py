"""A node's training data: encoded, shuffled, and split into training and validation rows."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from flower_base.errors import RemoteSafeError
from flower_dmlp.config import DmlpConfig
from flower_dmlp.models.additive_splines import SplineBasis
from flower_dmlp.models.class_imbalance import ClassImbalance
from flower_dmlp.models.head import OutputHead
from flower_dmlp.models.losses import Loss
from flower_dmlp.models.lower_bound import LowerBound, compute_min_prediction
from flower_dmlp.models.node_model import Architecture, is_frozen_module
from flower_dmlp.node.validation import DRAWS_PER_ROW, resample_by_weight, split_rows
from flower_dmlp.preprocessing.arrays import Matrix, RawFeatures
from flower_dmlp.preprocessing.feature_encoder import FeatureEncoder
from flower_dmlp.preprocessing.scaling import ScalingMode

if TYPE_CHECKING:
    from flower_dmlp.models.torch_network import ModuleSource

LOSS_SAMPLE_ROWS = 2048  # The training loss is estimated on this many of the first shuffled rows.
BLOCK_VALUES = 2**19  # The values that are processed at once, so that many classes need few full-size temporaries.
_MIN_PRIOR_LOSS = 0.1  # A very rare class has so small a prior loss that ordinary noise would look like divergence.
# A low-dimensional node has at most these inputs at these training rows, interpolated, and enough rows for each logit.
_LOW_DIMENSIONAL_ROWS = (400, 1600, 4800, 300_000)
_LOW_DIMENSIONAL_INPUTS = (4, 16, 16, 1000)
_LOW_DIMENSIONAL_ROWS_PER_LOGIT = 200


@dataclass(frozen=True)
class TrainingSet:
    """A node's data and model structure, which are constant during a run. The validation rows come last."""

    encoder: FeatureEncoder
    spline_basis: SplineBasis | None
    architecture: Architecture
    module: ModuleSource | None
    loss: Loss
    head: OutputHead
    inputs: Matrix  # (rows, inputs)
    targets: np.ndarray  # (logits, rows), standardized for regression.
    train_row_count: int
    original_indices: np.ndarray  # Each row's index before the shuffle.
    row_weights: np.ndarray | None
    min_prediction: float | None  # In the target's units. None for classes, and under the `paper` preset.

    @classmethod
    def from_data(
        cls,
        config: DmlpConfig,
        x: RawFeatures,
        y: np.ndarray,
        n_classes: int,
        *,
        module: ModuleSource | None = None,
        hidden: int | Sequence[int] | None = None,
        row_weights: np.ndarray | None = None,
        id_indices: np.ndarray | None = None,
        validation_mask: np.ndarray | None = None,
    ) -> TrainingSet:
        """Encode `x` and the class indices or values `y`, and split the rows by `split_rows`.

        `module` and `hidden` are as in `Owner`, and `id_indices` and `validation_mask` as in `AlignedSamples`.
        """
        y = np.asarray(y)
        _validate_labels(y, x.shape[0] if hasattr(x, "shape") else len(x))
        encoder, inputs = FeatureEncoder.fit(x, _select_scaling_mode(config, module))
        order, train_row_count = split_rows(y, n_classes, config, id_indices, validation_mask)
        mean, scale = (0.0, 1.0) if n_classes else _fit_target_scaling(y, row_weights)
        head = OutputHead(config, n_classes)
        loss = Loss(n_classes, config.loss)
        architecture = Architecture(
            n_classes=n_classes,
            input_count=inputs.shape[1],
            output_count=head.output_count,
            hidden_widths=_get_hidden_widths(config, hidden) if module is None else None,
            activation=config.activation,
            outputs_are_predictions=config.preset == "paper",
            target_scaling=(mean, scale),
        )
        # A model that is configured as linear stays linear, and the splines' Newton step assumes the canonical loss.
        is_nonlinear_mlp = architecture.hidden_widths and config.activation != "linear"
        has_splines = is_nonlinear_mlp and loss.is_canonical and config.preset != "paper"
        return cls(
            encoder=encoder,
            spline_basis=SplineBasis.fit(encoder, inputs, head.logit_count) if has_splines else None,
            architecture=architecture,
            module=module,
            loss=loss,
            head=head,
            inputs=inputs.take(order, axis=0) if isinstance(inputs, np.ndarray) else inputs[order],
            targets=loss.encode_targets((y[order] - mean) / scale, one_hot_dtype=np.int8),
            train_row_count=train_row_count,
            original_indices=order,
            row_weights=None if row_weights is None else row_weights[order],
            min_prediction=None if n_classes or config.preset == "paper" else compute_min_prediction(y, row_weights),
        )

    @property
    def row_count(self) -> int:
        """The number of training and validation rows together."""
        return self.targets.shape[1]

    @property
    def evaluation_rows(self) -> slice:
        """The rows on which the model is evaluated: the validation rows, or all rows if there are none."""
        return slice(self.train_row_count if self.train_row_count < self.row_count else 0, None)

    @cached_property
    def resampled_evaluation_rows(self) -> slice | np.ndarray:
        return self.resample_rows(self.evaluation_rows)

    @cached_property
    def prior_logits(self) -> np.ndarray:
        """The (logits, 1) constants with the lowest training loss."""
        rows = self.resample_rows(slice(self.train_row_count))
        return self.loss.compute_prior_logits(self.targets[:, rows])[:, None]

    @cached_property
    def prior_loss(self) -> float:
        """The loss of `prior_logits`, which is the reference for detecting divergence."""
        predictions = self.loss.predict(self.prior_logits)
        return max(self.loss.compute_value(predictions, self.targets[:, :LOSS_SAMPLE_ROWS]), _MIN_PRIOR_LOSS)

    @cached_property
    def imbalance(self) -> ClassImbalance:
        return ClassImbalance.from_targets(self.targets[:, : self.train_row_count], self.loss.n_classes)

    @cached_property
    def is_low_dimensional(self) -> bool:
        """Whether there are enough rows for the inputs and the classes that momentum does not cause overfitting."""
        if self.module is not None or self.architecture.outputs_are_predictions or self.head.joint_unit_count:
            return False
        max_inputs = np.interp(self.train_row_count, _LOW_DIMENSIONAL_ROWS, _LOW_DIMENSIONAL_INPUTS)
        has_enough_rows = self.train_row_count >= _LOW_DIMENSIONAL_ROWS_PER_LOGIT * self.head.logit_count
        return bool(self.inputs.shape[1] <= max_inputs) and has_enough_rows and self.imbalance.mean_balance == 1

    def fit_lower_bound(self, predictions: np.ndarray) -> LowerBound | None:
        """Fit the bound, if there is one, to a model's standardized `predictions`. It is in the target's units."""
        if self.min_prediction is None:
            return None
        mean, scale = self.architecture.target_scaling
        return LowerBound.fit(self.min_prediction, predictions.astype(np.float64) * scale + mean)

    def split_into_blocks(self, row_count: int) -> list[slice]:
        """Split `row_count` rows into blocks of even length, since a quantized byte may hold two rows."""
        size = 2 * max(BLOCK_VALUES // self.head.output_count // 2, 1)
        return [slice(start, min(start + size, row_count)) for start in range(0, row_count, size)]

    def apply_row_weights(self, values: np.ndarray, rows: slice) -> np.ndarray:
        """Return (outputs, rows) gradients or residuals `values`, multiplied by the weights of `rows`."""
        return values if self.row_weights is None else values * self.row_weights[rows]

    def resample_rows(self, rows: slice, draws_per_row: int = DRAWS_PER_ROW) -> slice | np.ndarray:
        """Return `rows`, repeated in proportion to their weights, so that any metric on them is weighted."""
        if self.row_weights is None:
            return rows
        return (rows.start or 0) + resample_by_weight(self.row_weights[rows], draws_per_row)

    def resample_evaluation_values(self, values: np.ndarray) -> np.ndarray:
        """Convert (outputs, rows) `values` of `evaluation_rows` to those of `resampled_evaluation_rows`."""
        rows = self.resampled_evaluation_rows
        return values if isinstance(rows, slice) else values[:, rows - self.evaluation_rows.start]


def _validate_labels(y: np.ndarray, row_count: int) -> None:
    if y.shape != (row_count,) or row_count < 2:
        raise RemoteSafeError(
            f"Training needs at least two rows with one label each, but `x` has {row_count} rows and `y` has shape "
            f"{y.shape}."
        )
    if not np.isfinite(y).all():
        raise RemoteSafeError("Some labels are missing or infinite. Remove those rows.")


def _select_scaling_mode(config: DmlpConfig, module: ModuleSource | None) -> ScalingMode:
    if module is not None:
        return "raw" if is_frozen_module(module) else "plain"
    return "min-max" if config.preset == "paper" else "robust"


def _fit_target_scaling(y: np.ndarray, row_weights: np.ndarray | None) -> tuple[float, float]:
    """Return the weighted mean and standard deviation of `y`. A deviation of zero is replaced by 1."""
    mean = float(np.average(y, weights=row_weights))
    return mean, float(np.average((y - mean) ** 2, weights=row_weights)) ** 0.5 or 1.0


def _get_hidden_widths(config: DmlpConfig, hidden: int | Sequence[int] | None) -> tuple[int, ...]:
    if hidden is None:
        return config.get_hidden_widths()
    widths = np.atleast_1d(hidden)
    if widths.size and (widths.ndim > 1 or widths.dtype.kind not in "iu" or widths.min() < 1):
        raise RemoteSafeError(f"`hidden` must be integer widths of at least 1, such as (64, 32), but is {hidden}.")
    return tuple(widths.tolist())
