"""ON-OC's protocol messages. A node sends its metadata, and then only errors, as plaintext or encrypted."""

from collections.abc import Mapping
from typing import Annotated, Literal

import numpy as np
from pydantic import Field

from flower_base.crypto.secure_channel import PeerKeys
from flower_base.errors import RemoteSafeError
from flower_base.files.dicom import DicomScale
from flower_base.files.schema import Schema
from flower_base.protocol.serialization import ProtocolMessage
from flower_onoc.config import OnocConfig, Whitening
from flower_onoc.samples import ColumnTypes, Images, Samples, Table

METHOD = "onoc"

# The purposes of a job. For a prediction, a node reads its store but not its training data.
TRAIN_PURPOSE = "train"
PREDICT_PURPOSE = "predict"

# The keys of `component_fingerprints`. They are stored with each model, and must not change.
ENCODER_KEY = "encoder"
QUANTIZER_KEY = "quantizer"
DECODER_KEY = "own decoder"
DISTORTION_KEY = "own distortion"
AUTOENCODER_KEY = "autoencoder"
PRIVACY_KEY = "differential privacy"

Label = int | float | str


def uses_scattering(columns: Mapping[str, str] | None, component_fingerprints: Mapping[str, str]) -> bool:
    """Test whether models with these `columns` and components get their features from the scattering transform."""
    return not columns and component_fingerprints.keys().isdisjoint({ENCODER_KEY, AUTOENCODER_KEY})


class FeatureScale(ProtocolMessage):
    """The magnitudes from which a querier derives the fixed-point scale of encrypted probes."""

    radius: float = Field(gt=0)  # The approximate norm of the feature vectors, in the class where it is largest.
    min_error: float = Field(ge=0)
    """The approximate median error, in the class where it is lowest. The rounding error must stay below it."""


class ProbeUsage(ProtocolMessage):
    """A node's query budget, from which a querier can tell in advance that a job does not fit."""

    limit: int = Field(ge=0)
    spent: int = Field(ge=0)


class PrivacyMetadata(ProtocolMessage):
    """The differential privacy of a node's models. Its class sizes are noisy, and 1 until a class is fitted."""

    epsilon: float = Field(ge=0)  # Spent by all fits, in the class where it is largest.
    delta: float = Field(ge=0)
    min_effective_size: int = Field(ge=1)  # The least class size, in units of that class's noise scale.


class NodeMetadata(ProtocolMessage):
    """A node's classes, and everything that must agree between nodes."""

    classes: list[tuple[Label, Annotated[int, Field(ge=1)]]]
    """The label and size of each class, in the column order of the node's errors."""
    columns: dict[str, Literal["number", "date", "text"]] | None  # The column types of a table, or None for images.
    column_formats: Schema  # How the node's files format those columns: decimal marks, units and date order.
    component_fingerprints: dict[str, str]  # The name or hash of each custom component.
    config: OnocConfig | None  # The settings of the stored models, if there are any.
    trained_with: list[str]  # The participants of the node's last training job.
    feature_scale: FeatureScale | None = None  # None unless the stored models can score encrypted probes.
    has_test_data: bool = False
    model_id: str | None = None  # The random id of the stored model version, which changes with each fit.
    probe_usage: ProbeUsage | None = None  # None if the node has no limit.
    dicom_scale: DicomScale = "relative"  # How a querier must read DICOM probes for the stored models.
    whitening: Whitening = "auto"  # That of the stored models, which new models must match. "auto" leaves it open.
    privacy: PrivacyMetadata | None = None
    has_bounded_kernel: bool = False  # Whether a kernel model bounds its noise variance, as those of format 3 do not.

    def resolve_decoder(self, config: OnocConfig) -> str:
        """Return the name of the decoder that this node uses under `config`."""
        if AUTOENCODER_KEY in self.component_fingerprints:
            return "autoencoder"
        return config.resolve_decoder(
            is_table=self.columns is not None, has_custom_encoder=ENCODER_KEY in self.component_fingerprints
        )


class TrainRequest(ProtocolMessage):
    """Fit the classes that have no stored model. The reply is the updated `NodeMetadata`."""

    audit_name = "Train"

    config: OnocConfig
    nodes: list[str]


class QueryRequest(ProtocolMessage):
    """The options of any request to score probes."""

    common_size: int = Field(ge=1)  # The class size to which all errors are corrected.
    rejection_rate: float | None = Field(default=None, gt=0, lt=1)
    """The false-rejection rate for which the node must return thresholds."""
    bound_kernel: bool = False  # Whether kernel models of format 3 must bound their noise, to compare with newer ones.


class PlaintextQueryRequest(QueryRequest):
    """Score plaintext probes: stacks of images, or the cells of a table."""

    audit_name = "Probes"

    images: list[np.ndarray] = Field(default_factory=list)
    numbers: np.ndarray | None = None
    missing_mask: np.ndarray | None = None  # Marks the missing `numbers`, since a message cannot contain NaN.
    texts: list[list[str]] = Field(default_factory=list)  # The cells of each text column.

    @classmethod
    def from_samples(cls, probes: Samples, common_size: int, rejection_rate: float | None) -> PlaintextQueryRequest:
        if isinstance(probes, Images):
            return cls(images=list(probes.iter_batches()), common_size=common_size, rejection_rate=rejection_rate)
        return cls(
            numbers=np.nan_to_num(probes.numbers),
            missing_mask=np.isnan(probes.numbers),
            texts=probes.texts.T.tolist(),
            common_size=common_size,
            rejection_rate=rejection_rate,
        )

    def to_samples(self, columns: ColumnTypes | None) -> Samples:
        """Return the probes, after validating them against the models' `columns`."""
        if columns is None and self.images:
            return Images([image for stack in self.images for image in Images.from_arrays(stack).items])
        if columns is not None and self.numbers is not None and self.missing_mask is not None:
            row_count = len(self.numbers)
            text_count = list(columns.values()).count("text")
            has_valid_numbers = self.numbers.shape == self.missing_mask.shape == (row_count, len(columns) - text_count)
            has_valid_texts = list(map(len, self.texts)) == [row_count] * text_count
            if has_valid_numbers and has_valid_texts:
                texts = np.array(self.texts, object).reshape(text_count, row_count).T
                return Table(columns, np.where(self.missing_mask, np.nan, self.numbers), texts)
        raise RemoteSafeError("The probes do not have the format of the node's training data. Check the probes.")


class PlaintextQueryReply(ProtocolMessage):
    """A node's reconstruction errors."""

    errors: np.ndarray  # Shape (probes, classes of the node).
    thresholds: list[float | None] | None = None
    """For each class, the error above which it rejects a probe. None without a `rejection_rate`."""
    blank_rows: list[int] = Field(default_factory=list)
    """The rows of a table in which every cell is missing or an unknown category."""
    drifted_columns: list[str] = Field(default_factory=list)  # The columns with far more such cells than in training.


class EncryptedQueryRequest(QueryRequest):
    """Score the quantized feature vectors of probes, in encrypted `blocks`."""

    audit_name = "Codes"

    scale: float = Field(gt=0)  # The factor by which the feature vectors were multiplied before rounding.
    probe_count: int = Field(ge=1)
    public_key: bytes = b""
    blocks: list[list[bytes]] = Field(default_factory=list)
    plaintext: np.ndarray | None = None
    """Replaces `public_key` and `blocks` in the `rounded` query mode, which measures accuracy without encrypting."""


class EncryptedQueryReply(ProtocolMessage):
    """The values of a node's quadratic forms. An error is the logarithm of a value, plus its class's offset."""

    blocks: list[list[list[bytes]]] = Field(default_factory=list)  # The encrypted blocks of each class.
    plaintext: np.ndarray | None = None
    offsets: list[float]
    thresholds: list[float | None] | None = None


class EvaluateRequest(ProtocolMessage):
    """One step of federated evaluation. `queries` and `replies` are end-to-end encrypted, and keyed by sender."""

    audit_name = "Test"

    peers: PeerKeys
    metadata: dict[str, NodeMetadata]
    step: int = Field(ge=0)
    queries: dict[str, bytes]
    replies: dict[str, bytes]


class EvaluateReply(ProtocolMessage):
    """A node's encrypted messages, keyed by recipient, and its counts once it has classified all its test data."""

    queries: dict[str, bytes]
    replies: dict[str, bytes]
    is_complete: bool
    row_count: int = Field(default=0, ge=0)
    correct_count: int = Field(default=0, ge=0)
