"""The settings and messages of split learning."""

from typing import Annotated, Literal, Self

import numpy as np
from pydantic import BeforeValidator, Field

from flower_base.protocol.serialization import ProtocolMessage
from flower_base.settings import Settings
from flower_dmlp.node.gossip.quantization import MAX_ABS_VALUE, Quantizer


class SplitConfig(Settings):
    """Settings of the split-learning baseline."""

    preset: Literal["default"] = Field("default", description="The only preset.")
    seed: int = Field(0, ge=0, description="Seed of the column partition, the batches and the initial weights.")
    overlap_ratio: float = Field(0.0, ge=0, le=1, description="Fraction of columns that all nodes have.")
    max_rounds: int = Field(3000, ge=1, description="Maximum number of steps. Each takes one round trip.")
    embedding: int = Field(4, ge=1, le=512, description="Size of the embedding that a node sends per row.")
    hidden_units: int = Field(32, ge=1, le=4096, description="Width of a node's hidden layer.")
    server_units: int = Field(96, ge=1, le=4096, description="Width of the server's hidden layer.")
    learning_rate: float = Field(0.01, gt=0, le=10, description="Learning rate of Adam.")
    batch_size: int = Field(512, ge=1, description="Rows per step.")
    weight_decay: float = Field(0.1, ge=0, le=1000, description="L2 penalty, as in DMLP.")
    sparsity: float = Field(0.1, ge=0, le=1000, description="Group-lasso penalty on the inputs, as in DMLP.")
    patience: int = Field(10, ge=1, description="Validations without improvement before early stopping.")
    refit: bool = Field(True, description="After early stopping, continue on all rows, as in DMLP.")
    vector_bits: Annotated[Literal[4, 8, 16, 32], BeforeValidator(int)] = Field(
        8, description="Bits per value of an embedding or a gradient."
    )


class QuantizedMatrix(ProtocolMessage):
    """Embeddings or gradients of shape (embedding, rows). Each unit is scaled to the range of DMLP's quantizer."""

    codes: np.ndarray
    scales: np.ndarray
    row_count: int

    @classmethod
    def from_array(cls, values: np.ndarray, bits: int) -> Self:
        scalar_quantizer = Quantizer(bits, (1, 1))
        max_representable = scalar_quantizer.decode(scalar_quantizer.encode(np.full((1, 1), MAX_ABS_VALUE, np.float32)))
        scales = np.maximum(np.abs(values).max(axis=1, keepdims=True) / max_representable, np.float32(1e-30))
        codes = Quantizer(bits, (len(values), values.shape[1])).encode(values / scales)
        return cls(codes=codes, scales=scales, row_count=values.shape[1])

    def to_array(self, bits: int) -> np.ndarray:
        return np.asarray(Quantizer(bits, (len(self.codes), self.row_count)).decode(self.codes) * self.scales)


class SetupRequest(ProtocolMessage):
    """The row order to which batches refer. The validation rows follow the first `train_count` rows."""

    rows: np.ndarray
    train_count: int


class StepRequest(ProtocolMessage):
    """Carries the gradient of the previous batch, and requests the embeddings of the row range `batch`."""

    step: int
    gradient: QuantizedMatrix | None
    lr_scale: float
    penalty_scale: float
    batch: tuple[int, int]
    validates: bool  # Whether to append the embeddings of the validation rows to those of the batch.
    save_best: bool  # Whether the weights that produced the previous validation embeddings are the best so far.
    load_best: bool  # Whether to restore the best weights, at the start of the refit.


class PredictRequest(ProtocolMessage):
    """Requests the embeddings of the test rows, from the best weights if `load_best`, or else the latest."""

    load_best: bool
