"""The end-to-end encrypted messages between the label holder and a passive party, and the sizes that both assume.

F is the passive party's (rows, features) matrix, r the label holder's residuals, and w the party's weights.
"""

import numpy as np
from pydantic import Field

from flower_base.crypto.encrypted_matmul import Side
from flower_base.protocol.serialization import ProtocolMessage
from flower_dmlp.rows import split_into_batches

MAX_CLASSES = 100
FEATURE_SCALE = 64  # F = round(FEATURE_SCALE × standardized features), as int16.
BLOCK_ROWS = 2**18  # The most rows of F that are stored and multiplied together, which bounds the memory of a product.
MAX_STORED_TILE_WIDTH = 16
"""Narrow tiles of the final weights keep the replies small, however many rows are predicted later."""
TRAINING_NOISE_FACTOR = 3  # Training has more noise than `Owner.score_noise`, since it discloses several values a row.


def compute_max_row_norm(feature_count: int) -> float:
    """Return a bound on the norm of a row of F, by which the label holder quantizes the weights."""
    return float(2**15 * feature_count**0.5)


def split_into_blocks(row_count: int) -> list[slice]:
    """Split a passive party's rows into the blocks in which it stores and multiplies them."""
    return split_into_batches(row_count, BLOCK_ROWS)


class MatchRequest(ProtocolMessage):
    """Asks for the private set intersection of the ids."""

    blinded_ids: np.ndarray | None  # None if rows are matched by position.
    planned_value_count: int = 0  # The rounds × outputs that the label holder is going to request.
    include_tags: bool = True  # False in a service's lookup, which has the tags already.


class MatchReply(ProtocolMessage):
    """The blinded ids under the passive party's OPRF key, and its rows' PSI tags. Training sets the other fields."""

    row_count: int
    evaluated_ids: np.ndarray | None = None
    tags: np.ndarray | None = None
    variances: np.ndarray = Field(default_factory=lambda: np.zeros(0))
    max_column_norm: float = 0.0

    @property
    def id_count(self) -> int:
        """The number of ids that were asked about. If rows are matched by position, it is that of all rows."""
        return self.row_count if self.evaluated_ids is None else len(self.evaluated_ids)


class ProductRequest(ProtocolMessage):
    """Asks for Fᵀr (the `left` operand), F w (the `right` one) or both, on one block of rows."""

    block_index: int = Field(ge=0)
    vector_count: int = Field(ge=1, le=MAX_CLASSES)
    operands: dict[Side, list[bytes]]


class ProductReply(ProtocolMessage):
    """The encrypted products of one block. Each row of F w is under a mask that is derived from `nonce`."""

    nonce: bytes
    results: dict[Side, list[bytes]]


class EncryptedWeights(ProtocolMessage):
    """The final weights of one group of outputs."""

    output_count: int = Field(ge=1, le=MAX_CLASSES)
    tile_width: int = Field(ge=1, le=MAX_STORED_TILE_WIDTH)
    ciphertexts: list[bytes]


class LabelHolderRequest(ProtocolMessage):
    """A message from the label holder. It sets one of `match`, `products`, `weights` and `score_indices`."""

    match: MatchRequest | None = None
    public_key: bytes = b""
    products: list[ProductRequest] = Field(default_factory=list)
    weights: list[EncryptedWeights] | None = None
    completed_rounds: int = Field(default=0, ge=0)  # With `weights`: the number of rounds that they follow from.
    score_indices: list[tuple[int, int]] = Field(default_factory=list)
    """In a prediction: pairs of the index of a block of rows and the index of a group of the stored weights."""


class PassivePartyReply(ProtocolMessage):
    """A message from a passive party."""

    match: MatchReply | None = None
    products: list[ProductReply] = Field(default_factory=list)
    score_noise: float = Field(default=0.0, ge=0, le=1)  # With the products of a training: the owner's setting.
