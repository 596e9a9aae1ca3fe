"""A node's part of a finished gossip model."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from flower_base.errors import RemoteSafeError
from flower_base.files.schema import Schema, schema_of
from flower_base.node.identity import NodeIdentity
from flower_base.storage.store import Record
from flower_dmlp.models.lower_bound import LowerBound
from flower_dmlp.models.node_model import NodeModel
from flower_dmlp.node.alignment import AlignedSamples
from flower_dmlp.node.data_profile import DataProfile
from flower_dmlp.node.model_records import (
    MODEL_RECORD_PREFIX,
    NODE_KEY,
    GossipModelMetadata,
    ModelKind,
    ReferenceRows,
    load_model_record,
)
from flower_dmlp.rows import MAX_SAMPLE_ROWS, Rows, subsample_evenly

_REFERENCE_OUTPUTS_KEY = "reference"
_LABEL_SECRET_KEY = "label_secret"


class OutputSummary(NamedTuple):
    """Statistics of a trained network's outputs, in the target's units."""

    mean: np.ndarray
    standard_deviation: float
    reference: ReferenceRows
    reference_outputs: np.ndarray
    lower_bound: LowerBound | None  # Of the federation's predictions.


@dataclass(frozen=True)
class GossipModel:
    """A local network, the metadata of its training, and its (rows, outputs) outputs for the reference rows."""

    model: NodeModel
    metadata: GossipModelMetadata
    reference_outputs: np.ndarray
    label_secret: bytes  # The masks of a prediction depend on it. It is empty in a model of an earlier release.

    @classmethod
    def from_training(
        cls, model: NodeModel, nodes: list[str], data: Rows, samples: AlignedSamples, summary: OutputSummary
    ) -> GossipModel:
        """Describe a `model` that was trained with `nodes` on the aligned `samples` of `data`."""
        labels = samples.labels
        class_counts = np.bincount(labels.values, labels.weights) if labels.classes else np.zeros(0)
        x = data.take_features(subsample_evenly(samples.row_indices, MAX_SAMPLE_ROWS))
        metadata = GossipModelMetadata(
            nodes=nodes,
            classes=labels.classes,
            class_priors=(class_counts / len(labels.values)).tolist(),
            is_sole_label_holder=samples.is_sole_label_holder,
            training_schema=schema_of(data.x),
            data_profile=DataProfile.from_training_data(
                model, x, summary.standard_deviation, ids=data.ids, matched_count=len(samples.row_indices)
            ),
            reference=summary.reference,
            lower_bound=summary.lower_bound,
        )
        return cls(model, metadata, summary.reference_outputs, labels.compute_secret())

    @classmethod
    def load(cls, identity: NodeIdentity, model_id: str, module: Any = None) -> GossipModel:
        """Load this node's part of the model `model_id`. `module` is the owner's torch module, if it has one."""
        kind, _, record = load_model_record(identity, model_id)
        if kind is not ModelKind.GOSSIP:
            raise RemoteSafeError(f"Model {model_id} was trained in the encrypted mode. Run the job again.")
        reference_outputs = record.arrays.pop(_REFERENCE_OUTPUTS_KEY, np.empty(0))  # Format 1 has none.
        label_secret = record.arrays.pop(_LABEL_SECRET_KEY, np.empty(0)).tobytes()
        metadata = GossipModelMetadata.model_validate(record.meta)
        return cls(NodeModel.from_record(record, module), metadata, reference_outputs, label_secret)

    def save(self, identity: NodeIdentity, model_id: str) -> None:
        """Store the model under `model_id`. An existing record of this node is left unchanged."""
        if MODEL_RECORD_PREFIX + model_id in identity.store:
            load_model_record(identity, model_id)  # Raises if another node shares the store.
            return
        network = self.model.to_record()
        meta = {NODE_KEY: identity.name} | network.meta | self.metadata.model_dump(mode="json")
        arrays = network.arrays | {_REFERENCE_OUTPUTS_KEY: self.reference_outputs}
        arrays[_LABEL_SECRET_KEY] = np.frombuffer(self.label_secret, np.uint8)
        identity.store.save(MODEL_RECORD_PREFIX + model_id, Record(meta, arrays))

    @property
    def schema(self) -> Schema:
        """The column formats with which to read prediction data."""
        return self.model.encoder.get_schema(self.metadata.training_schema)
