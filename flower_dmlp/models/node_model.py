"""One node's trained part of a gossip model, and the schema in which it is stored."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from pydantic import Field

from flower_base.errors import RemoteSafeError
from flower_base.storage.store import Record, StoredSchema
from flower_dmlp.config import Activation
from flower_dmlp.models.additive_splines import SplineBasis, SplineMlp
from flower_dmlp.models.losses import Loss, count_logits
from flower_dmlp.models.mlp import Mlp, Network
from flower_dmlp.preprocessing.arrays import NamedArrays, RawFeatures, StoredArrays
from flower_dmlp.preprocessing.feature_encoder import NO_COLUMNS, FeatureEncoder
from flower_dmlp.preprocessing.table_encoding import ColumnEncoding

if TYPE_CHECKING:
    from flower_dmlp.models.torch_network import ModuleSource

MISSING_MODULE_MESSAGE = "This node's model was trained with a custom `module`. Pass the same module."
NETWORK_KEY = "network"  # The JSON key of a record's `NetworkSchema`.
_WEIGHTS_KEY = "weights"


def is_module_instance(module: ModuleSource | None) -> bool:
    """Return whether `module` is a torch module, not a function or class that builds one. It imports no torch."""
    return hasattr(module, "training")


def is_frozen_module(module: ModuleSource) -> bool:
    """Return whether `module` is a module instance with no trainable parameters."""
    if not is_module_instance(module):
        return False
    return not any(parameter.requires_grad for parameter in module.parameters())  # type: ignore[union-attr]


class Architecture(StoredSchema):
    """The shape of a node's network, and the meaning of its outputs."""

    n_classes: int = Field(alias="n_classes")  # 0 for regression.
    input_count: int = Field(alias="n_inputs")
    output_count: int = Field(alias="n_outputs")
    hidden_widths: tuple[int, ...] | None = Field(alias="hidden")  # None for a custom module.
    activation: Activation = Field(alias="activation")
    outputs_are_predictions: bool = Field(alias="probabilities")  # The `paper` preset averages predictions, not logits.
    target_scaling: tuple[float, float] = Field(default=(0.0, 1.0), alias="target")  # The target's mean and scale.

    def to_target_units(self, outputs: np.ndarray) -> np.ndarray:
        """Convert (outputs, rows) `outputs` to (rows, outputs) in the units of the regression target.

        The joint units are scaled too, since a positive factor commutes with their ReLU.
        """
        mean, scale = self.target_scaling
        values = outputs * scale
        values[0] += mean
        return values.T

    def build_network(
        self,
        encoder: FeatureEncoder,
        spline_basis: SplineBasis | None,
        module: ModuleSource | None,
        *,
        seed: int = 0,
        dtype: type = np.float32,
    ) -> Network | SplineMlp:
        """Return an untrained network. `dtype` applies only to an MLP, and `seed` only to a custom `module`."""
        if self.hidden_widths is not None:
            mlp = Mlp((self.input_count, *self.hidden_widths, self.output_count), self.activation, dtype)
            return SplineMlp(mlp, encoder, spline_basis, count_logits(self.n_classes)) if spline_basis else mlp
        if module is None:
            raise RemoteSafeError(MISSING_MODULE_MESSAGE)
        from flower_dmlp.models.torch_network import TorchNetwork

        return TorchNetwork(module, encoder.input_shape, self.output_count, seed)


class NetworkSchema(StoredSchema):
    """The JSON of a stored `NodeModel`."""

    architecture: Architecture = Field(alias="blueprint")
    columns: list[ColumnEncoding] | None = Field(alias="table")
    row_shape: tuple[int, ...] = Field(alias="shape")


class MissingValueCorrection(StoredArrays):
    """Output shifts that preserve the mean prediction for unknown values. See `fit_missing_value_correction`."""

    columns: np.ndarray = Field(alias="shifted")
    shifts: np.ndarray = Field(alias="shifts")  # (logits, columns)
    insignificant_columns: np.ndarray = Field(alias="idle")  # In these, a far outlier counts as unknown too.


def migrate_correction_arrays(arrays: NamedArrays) -> NamedArrays:
    """Add an empty correction to the arrays of format 1, which has none."""
    return {"shifted": NO_COLUMNS, "shifts": np.zeros((0, 0)), "idle": NO_COLUMNS} | arrays


@dataclass(frozen=True)
class NodeModel:
    """Maps a node's raw columns to outputs. `predict_from_mean_outputs` converts their mean over the nodes."""

    architecture: Architecture
    encoder: FeatureEncoder
    spline_basis: SplineBasis | None
    correction: MissingValueCorrection
    weights: np.ndarray
    module: ModuleSource | None

    @classmethod
    def from_record(cls, record: Record, module: ModuleSource | None) -> NodeModel:
        """Read the model from a `record` of any format, ignoring other keys and arrays. `module` is never stored."""
        schema = NetworkSchema.model_validate(record.meta[NETWORK_KEY])
        return cls(
            architecture=schema.architecture,
            encoder=FeatureEncoder.from_arrays(schema.columns, schema.row_shape, record.arrays),
            spline_basis=SplineBasis.from_arrays(record.arrays),
            correction=MissingValueCorrection.from_arrays(migrate_correction_arrays(record.arrays)),
            weights=record.arrays[_WEIGHTS_KEY],
            module=module,
        )

    def to_record(self) -> Record:
        """Return everything but the custom module as a record."""
        encoder = self.encoder
        schema = NetworkSchema(architecture=self.architecture, columns=encoder.columns, row_shape=encoder.row_shape)
        arrays = {_WEIGHTS_KEY: self.weights} | encoder.to_arrays() | self.correction.to_arrays()
        if self.spline_basis:
            arrays |= self.spline_basis.to_arrays()
        return Record({NETWORK_KEY: schema.model_dump(mode="json")}, arrays)

    def compute_outputs(self, x: RawFeatures) -> np.ndarray:
        """Return this node's (rows, outputs) outputs for `x`, in the units of the target."""
        correction = self.correction
        outlier_columns = correction.insignificant_columns
        inputs, is_unknown = self.encoder.transform_with_missing(x, correction.columns, outlier_columns)
        # In double precision, a row's prediction does not depend on the other rows of its batch.
        network = self.architecture.build_network(self.encoder, self.spline_basis, self.module, dtype=np.float64)
        outputs = load_weights(network, self.weights).compute_outputs(inputs).astype(np.float64)
        if self.architecture.outputs_are_predictions:
            outputs = Loss(self.architecture.n_classes).predict(outputs)
        if is_unknown.any():
            outputs[: len(correction.shifts)] += correction.shifts @ is_unknown.T
        if not np.isfinite(outputs).all():
            raise RemoteSafeError("The node's model returned outputs that are not finite. Train it again.")
        return self.architecture.to_target_units(outputs)


def load_weights[NetworkType: Network | SplineMlp](network: NetworkType, weights: np.ndarray) -> NetworkType:
    """Copy the stored `weights` into `network`, and return it."""
    if network.weights.shape != weights.shape:
        raise RemoteSafeError(
            f"The node's {weights.size} stored weights do not fit its network, which has {network.weights.size}. "
            "If it was trained with a custom `module`, pass the same module."
        )
    network.weights[:] = weights
    return network
