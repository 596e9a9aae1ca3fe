"""The schemas of a node's `model-ID` records. A record's kind is determined once, when it is read."""

from collections.abc import Mapping
from enum import Enum, auto
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import msgpack
import numpy as np
from pydantic import Field

from flower_base.errors import RemoteSafeError
from flower_base.files.schema import Schema
from flower_base.node.identity import NodeIdentity
from flower_base.protocol.serialization import unpack_message
from flower_base.storage.store import Record, Store, StoredSchema
from flower_dmlp.messages import Contribution
from flower_dmlp.models.lower_bound import LowerBound
from flower_dmlp.models.node_model import NodeModel
from flower_dmlp.node.data_profile import DataProfile
from flower_dmlp.preprocessing.feature_encoder import FeatureEncoder
from flower_dmlp.preprocessing.table_encoding import ColumnEncoding

MODEL_RECORD_PREFIX = "model-"
BASELINE_RECORD_PREFIX = "alone-"

NODE_KEY = "node"
LABEL_HOLDER_METADATA_KEY = "model"
ENCODER_ARRAY_PREFIX = "columns"
WEIGHTS_ARRAY_KEY = "encrypted"
_SCORE_NOISE_KEY = "noise"


class ReferenceRows(StoredSchema):
    """The labels of the rows on which a prediction with absent nodes is calibrated."""

    counts: list[int] = Field(alias="counts")
    """The number of rows of each class, in which the rows are sorted. For regression, only the total."""
    mean: float = Field(alias="mean")


class GossipModelMetadata(StoredSchema):
    """The JSON of a gossip model, besides its network. The defaults migrate format 1, which lacks those keys."""

    nodes: list[str] = Field(alias="nodes")
    classes: list[Any] = Field(alias="classes")
    class_priors: list[float] = Field(alias="shares")
    is_sole_label_holder: bool = Field(default=False, alias="sole_label_holder")
    data_profile: DataProfile = Field(default_factory=DataProfile, alias="coverage")
    reference: ReferenceRows | None = Field(default=None, alias="reference")
    training_schema: Schema = Field(default_factory=dict, alias="readings")
    lower_bound: LowerBound | None = Field(default=None, alias="lower_bound")  # Only for regression, from format 4.


class FeatureExtractorMetadata(StoredSchema):
    """The JSON that describes a party's columns in the encrypted mode. A passive party adds `ScoreNoise`."""

    node: str = Field(alias=NODE_KEY)
    label_holder: str = Field(alias="holder")
    columns: list[ColumnEncoding] | None = Field(alias="table")
    row_shape: tuple[int, ...] = Field(alias="shape")
    training_schema: Schema = Field(alias="readings")
    data_profile: DataProfile = Field(default_factory=DataProfile, alias="coverage")

    def create_encoder(self, arrays: Mapping[str, np.ndarray]) -> FeatureEncoder:
        """Rebuild the column encoder, given the `arrays` of the same record."""
        return FeatureEncoder.from_arrays(self.columns, self.row_shape, select_prefixed(ENCODER_ARRAY_PREFIX, arrays))


class ScoreNoise(StoredSchema):
    """The noise on a passive party's scores. A model keeps its level, since two levels would reveal the noise."""

    level: float = Field(default=0.0, alias="level")
    secret_hex: str = Field(default="", alias="secret")

    @classmethod
    def from_meta(cls, meta: Mapping[str, Any]) -> ScoreNoise:
        """Read it from the JSON of a record of `ModelKind.PASSIVE_PARTY`. Formats 2 and 3 have no noise."""
        return cls.model_validate(meta.get(_SCORE_NOISE_KEY, {}))

    def add_to(self, meta: dict[str, Any]) -> dict[str, Any]:
        """Return a copy of a record's JSON `meta` that includes this."""
        return meta | {_SCORE_NOISE_KEY: self.model_dump()}


class PassivePartyMetadata(StoredSchema):
    """What the label holder needs in order to decrypt one passive party's scores."""

    row_count: int = Field(alias="rows")
    matched_row_count: int = Field(alias="known")  # How many of the label holder's training rows the party had.
    feature_count: int = Field(alias="columns")
    tiles: list[tuple[int, int]] = Field(alias="tiles")
    """The output count and the tile width of each group of the encrypted weights."""
    scales: list[float] = Field(alias="scales")  # For each output, the factor by which its weights were quantized.

    @property
    def output_groups(self) -> list[slice]:
        """The outputs of each group of the encrypted weights."""
        boundaries = [0, *accumulate(output_count for output_count, _ in self.tiles)]
        return [slice(start, stop) for start, stop in pairwise(boundaries)]


class LabelHolderMetadata(StoredSchema):
    """What only the label holder knows about a model of the encrypted mode."""

    classes: list[Any] = Field(alias="classes")
    class_priors: list[float] = Field(alias="shares")
    target_scaling: tuple[float, float] = Field(alias="unit")
    row_count: int = Field(alias="rows")
    passive_parties: dict[str, PassivePartyMetadata] = Field(alias="partners")
    history: list[dict[str, float]] = Field(alias="history")
    contributions: dict[str, Contribution] = Field(alias="contributions")
    exclusion_reasons: dict[str, str] = Field(alias="faults")
    """For each passive party that the model does not use, the reason."""
    noise_cost: float = Field(default=0.0, alias="noise_cost")
    """The estimated fraction by which the passive parties' noise raises the RMSE, or the log loss."""
    min_prediction: float | None = Field(default=None, alias="min_prediction")
    """The lower bound of a regression. Formats 2 and 3 have none."""

    @classmethod
    def from_record(cls, record: Record) -> LabelHolderMetadata:
        """Read the metadata of a record of `ModelKind.LABEL_HOLDER`."""
        return cls.model_validate(record.meta[LABEL_HOLDER_METADATA_KEY])


class StoredWeightGroup(StoredSchema):
    """The encrypted weights of one group of outputs."""

    output_count: int = Field(alias="vectors")
    tile_width: int = Field(alias="width")
    ciphertexts: list[bytes] = Field(alias="ciphertexts")


class StoredWeights(StoredSchema):
    """A passive party's weights, encrypted under the label holder's `public_key`.

    They are stored as one byte array, in the layout of a message of protocol 4, whatever the current protocol is.
    """

    public_key: bytes = Field(alias="key")
    groups: list[StoredWeightGroup] = Field(alias="weights")

    @classmethod
    def from_array(cls, array: np.ndarray) -> StoredWeights:
        return cls.model_validate(unpack_message(array.tobytes()).fields)

    def to_array(self) -> np.ndarray:
        fields: dict[str, Any] = {"match": None, "key": b"", "questions": [], "weights": None, "scores": []}
        return np.frombuffer(msgpack.packb([4, "Request", fields | self.model_dump()]), np.uint8)


class ModelKind(Enum):
    """The role that a node had in the training that wrote a record."""

    GOSSIP = auto()
    PASSIVE_PARTY = auto()
    LABEL_HOLDER = auto()


class ModelRecord(NamedTuple):
    """A `model-ID` record, tagged with its `kind` and with the `node` that wrote it."""

    kind: ModelKind
    node: str
    record: Record


class ModelSummary(NamedTuple):
    """What a listing shows of a model. A passive party knows no `nodes` but itself and the label holder."""

    node: str
    nodes: list[str]
    is_encrypted: bool
    is_label_holder: bool
    scores: dict[str, float]


def _read_model_record(store: Store, name: str) -> ModelRecord:
    record = store.load(name)
    if "network" in record.meta:
        kind = ModelKind.GOSSIP
    elif LABEL_HOLDER_METADATA_KEY in record.meta:
        kind = ModelKind.LABEL_HOLDER
    else:
        kind = ModelKind.PASSIVE_PARTY
    return ModelRecord(kind, record.meta[NODE_KEY], record)


def load_model_record(identity: NodeIdentity, model_id: str) -> ModelRecord:
    """Load this node's part of the model `model_id`, of either mode."""
    name = MODEL_RECORD_PREFIX + model_id
    if name not in identity.store:
        raise RemoteSafeError(
            f"The node's store holds no part of model {model_id}. Start the node with the store that it had in that "
            "training, or train again."
        )
    model_record = _read_model_record(identity.store, name)
    if model_record.node != identity.name:
        raise RemoteSafeError(f"The store belongs to the node {model_record.node}. Give each node a separate store.")
    return model_record


def load_label_holder_metadata(identity: NodeIdentity, model_id: str) -> LabelHolderMetadata | None:
    """Load the label holder's metadata of the model `model_id`, or return None if this node has another role."""
    kind, _, record = load_model_record(identity, model_id)
    return LabelHolderMetadata.from_record(record) if kind is ModelKind.LABEL_HOLDER else None


def load_model_inputs(identity: NodeIdentity, model_id: str) -> tuple[Schema, list[Any]]:
    """Load the schema of this node's columns and the model's classes. The node must not be a passive party."""
    kind, _, record = load_model_record(identity, model_id)
    if kind is ModelKind.GOSSIP:
        metadata = GossipModelMetadata.model_validate(record.meta)
        return NodeModel.from_record(record, None).encoder.get_schema(metadata.training_schema), metadata.classes
    extractor = FeatureExtractorMetadata.model_validate(record.meta)
    schema = extractor.create_encoder(record.arrays).get_schema(extractor.training_schema)
    return schema, LabelHolderMetadata.from_record(record).classes


def load_model_summaries(store: Store) -> dict[str, ModelSummary]:
    """Summarize every model of which `store` holds a node's part, by model id."""
    summaries = {}
    for name in store.list_names(MODEL_RECORD_PREFIX):
        kind, node, record = _read_model_record(store, name)
        scores = {}
        match kind:
            case ModelKind.GOSSIP:
                nodes = GossipModelMetadata.model_validate(record.meta).nodes
            case ModelKind.PASSIVE_PARTY:
                nodes = [node, FeatureExtractorMetadata.model_validate(record.meta).label_holder]
            case ModelKind.LABEL_HOLDER:
                metadata = LabelHolderMetadata.from_record(record)
                nodes = [node, *metadata.passive_parties]
                scores = metadata.contributions[node].get_scores()
        summaries[name.removeprefix(MODEL_RECORD_PREFIX)] = ModelSummary(
            node, sorted(nodes), kind is not ModelKind.GOSSIP, kind is ModelKind.LABEL_HOLDER, scores
        )
    return summaries


def migrate_peer_sets(store: Store) -> list[list[str]]:
    """Derive the `peer-sets` record, which format 1 lacks. Each model of that format may have been queried."""
    metas = (store.load(name).meta for name in store.list_names(MODEL_RECORD_PREFIX))
    return [sorted(meta["nodes"]) for meta in metas if "coverage" not in meta]


def add_prefix(prefix: str, arrays: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Return `arrays` under the names `PREFIX.NAME`, so that several groups can share one record."""
    return {f"{prefix}.{name}": array for name, array in arrays.items()}


def select_prefixed(prefix: str, arrays: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Return the group that `add_prefix` put under `prefix`."""
    start = f"{prefix}."
    return {name.removeprefix(start): array for name, array in arrays.items() if name.startswith(start)}
