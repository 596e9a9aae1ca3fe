"""Exact products M v and Mᵀ u, where the responder has the matrix and the querier has the vectors.

The querier encrypts its vectors, and only the querier learns the products. The slots of a ciphertext form a tile of
shape (vectors, rows, columns). The responder multiplies slot by slot with each tile of M, and adds masks that are
uniformly random except for their sum. The querier decrypts the slots and sums them, so no rotations are needed.
"""

import hashlib
import math
import secrets
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, Literal
from weakref import WeakSet

import numpy as np

from flower_base.crypto import bfv
from flower_base.crypto.bfv import MODULUS, SLOT_COUNT, Ciphertext, Plaintext, PublicKey, SecretKey
from flower_base.errors import RemoteSafeError
from flower_base.protocol.progress import track_progress

Side = Literal["right", "left"]
"""The side of the matrix that the vectors multiply: `right` is M v, with one result per row, and `left` is Mᵀ u."""

_ROW_MASK_DOMAIN = b"pad "  # Domain separation. These bytes are part of the format, and must not change.
_SUM_AXIS = {"right": 2, "left": 1}
_OUTPUT_AXIS = {"right": 1, "left": 2}
_TILES_PER_CIPHERTEXT_COST = 8  # One ciphertext takes as long to transfer as this many tiles take to multiply.
_MAX_CACHED_TILES = 3000  # Per process. An encoded tile takes 196 KB, and is five times faster to reuse.


@dataclass(frozen=True)
class TileLayout:
    """The tiling of a product of vectors and a matrix. Both parties derive it from the counts."""

    vector_count: int
    row_count: int
    column_count: int
    tile_width: int  # With an equal width, one query for M v serves matrices with any number of rows.

    @classmethod
    def from_shape(cls, vector_count: int, row_count: int, column_count: int) -> TileLayout:
        """Return the layout with the lowest total cost of ciphertexts and tiles."""
        max_width = min(max(column_count, 1), SLOT_COUNT // vector_count)
        layouts = (cls(vector_count, row_count, column_count, width) for width in range(1, max_width + 1))
        return min(layouts, key=lambda layout: sum(layout.grid_shape) + layout.tile_count / _TILES_PER_CIPHERTEXT_COST)

    @property
    def tile_shape(self) -> tuple[int, int, int]:
        """The shape (vectors, rows, columns) of a ciphertext's slots."""
        return self.vector_count, SLOT_COUNT // (self.vector_count * self.tile_width), self.tile_width

    @property
    def grid_shape(self) -> tuple[int, int]:
        """The numbers of tiles that cover the rows and the columns."""
        return -(-self.row_count // self.tile_shape[1]), -(-self.column_count // self.tile_width)

    @property
    def tile_count(self) -> int:
        return math.prod(self.grid_shape)

    def count_ciphertexts(self, side: Side) -> tuple[int, int]:
        """Return the numbers of ciphertexts in a query for `side` and in its reply."""
        grid_rows, grid_columns = self.grid_shape
        return (grid_columns, grid_rows) if side == "right" else (grid_rows, grid_columns)

    def split_vectors(self, vectors: np.ndarray, axis: int) -> Iterator[np.ndarray]:
        """Split `vectors` (vectors, length) into zero-padded segments that are as long as a tile's `axis`."""
        size = self.tile_shape[axis]
        padded = np.pad(vectors, ((0, 0), (0, -vectors.shape[1] % size)))
        return (padded[:, start : start + size] for start in range(0, padded.shape[1], size))


def compute_quantized_norm(max_operand_norm: float) -> float:
    """Return the norm to which `quantize_vectors` scales a vector.

    `max_operand_norm` bounds the norm of any vector that it will multiply. Rounding at most doubles a number, so by
    the Cauchy-Schwarz inequality no product reaches half the modulus.
    """
    return (MODULUS // 4 - 1) / max(max_operand_norm, 1)


def quantize_vectors(
    vectors: np.ndarray, max_operand_norm: float, min_norm: np.ndarray | float = 0.0
) -> tuple[np.ndarray, np.ndarray]:
    """Scale and round real `vectors` to integers. Return them and their scale factors (vectors, 1).

    A vector that is shorter than `min_norm` gets the scale factor of a vector with that norm.
    """
    norms = np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), min_norm)
    scales = compute_quantized_norm(max_operand_norm) / np.where(norms > 0, norms, 1)
    return np.rint(vectors * scales).astype(np.int64), scales


def encrypt_vectors(key: SecretKey, layout: TileLayout, side: Side, vectors: np.ndarray) -> list[bytes]:
    """Encrypt integer `vectors` (vectors, length) as a query for one `side` of the matrix."""
    query_count, _ = layout.count_ciphertexts(side)
    segments = track_progress(layout.split_vectors(vectors, _SUM_AXIS[side]), "Encrypting", query_count)
    tiles = (np.broadcast_to(np.expand_dims(segment, _OUTPUT_AXIS[side]), layout.tile_shape) for segment in segments)
    return [key.encrypt(tile) for tile in tiles]


def load_query(layout: TileLayout, side: Side, query: Sequence[bytes]) -> list[Ciphertext]:
    """Deserialize `query`, for multiplication by any matrix with this `layout`."""
    query_count, _ = layout.count_ciphertexts(side)
    _check_ciphertext_count(query, query_count)
    return list(map(bfv.load_ciphertext, query))


def decrypt_product(key: SecretKey, layout: TileLayout, side: Side, reply: Sequence[bytes]) -> np.ndarray:
    """Return M v (vectors, rows), including any row masks, or Mᵀ u (vectors, columns)."""
    _, reply_count = layout.count_ciphertexts(side)
    _check_ciphertext_count(reply, reply_count)
    sums = [np.zeros((layout.vector_count, 0), np.int64)]
    for ciphertext in track_progress(reply, "Decrypting", len(reply)):
        slots = key.decrypt(ciphertext)[: math.prod(layout.tile_shape)]
        sums.append(slots.reshape(layout.tile_shape).sum(axis=_SUM_AXIS[side]))
    output_length = layout.row_count if side == "right" else layout.column_count
    return to_signed(np.hstack(sums)[:, :output_length])


def to_signed(values: np.ndarray) -> np.ndarray:
    """Return the residues of `values` modulo `MODULUS` that are nearest to zero."""
    return (values + MODULUS // 2) % MODULUS - MODULUS // 2


def derive_row_masks(row_secrets: np.ndarray, nonce: bytes, vector_count: int) -> np.ndarray:
    """Return masks (vectors, rows) that are pseudorandom without each row's secret. `nonce` must never be reused.

    Each mask is 128 bits of SHAKE modulo `MODULUS`, which is within 2⁻⁸⁸ of uniform. If the secrets are empty, the
    querier may read all rows, and the masks are zero.
    """
    masks = np.zeros((vector_count, len(row_secrets)), np.int64)
    secret_size = row_secrets.shape[1]
    if not secret_size:
        return masks
    data = row_secrets.tobytes()
    stream = b"".join(
        hashlib.shake_128(_ROW_MASK_DOMAIN + data[offset : offset + secret_size] + nonce).digest(16 * vector_count)
        for offset in range(0, len(data), secret_size)
    )
    for digit in np.frombuffer(stream, "<u2").reshape(-1, vector_count, 8).T:
        masks = (masks * 2**16 + digit) % MODULUS
    return masks


def sample_uniform(*shape: int) -> np.ndarray:
    """Return integers that are uniform in [0, MODULUS), by rejection sampling of the operating system's randomness."""
    size = math.prod(shape)
    samples = np.zeros(0, np.int64)
    while len(samples) < size:
        candidates = np.frombuffer(secrets.token_bytes(8 * size), np.int64) % 2 ** MODULUS.bit_length()
        samples = np.r_[samples, candidates[candidates < MODULUS]]
    return samples[:size].reshape(shape)


class PlaintextMatrix:
    """The responder's integer matrix (rows, columns), or one matrix per vector (vectors, rows, columns).

    With `cache_tiles`, the encoded tiles are cached if they fit within the limit of the process.
    """

    _cached_matrices: ClassVar[WeakSet[PlaintextMatrix]] = WeakSet()

    def __init__(self, values: np.ndarray, layout: TileLayout, *, cache_tiles: bool = False) -> None:
        self.values = values
        self.layout = layout
        if cache_tiles:
            tile_count = sum(matrix.layout.tile_count for matrix in (self, *self._cached_matrices))
            if tile_count <= _MAX_CACHED_TILES:
                self._cached_matrices.add(self)

    @property
    def is_cached(self) -> bool:
        """Whether this matrix caches its tiles, and is therefore worth reusing."""
        return self in self._cached_matrices

    def multiply(
        self,
        key: PublicKey,
        queries: Mapping[Side, Sequence[bytes]],
        row_masks: np.ndarray | int,
        column_offsets: np.ndarray | int = 0,
    ) -> dict[Side, list[bytes]]:
        """Reply to `queries` for one or both sides in a single pass.

        `row_masks` (vectors, rows) are added to M v, and `column_offsets` (vectors, columns) to Mᵀ u.
        """
        loaded_queries = {side: load_query(self.layout, side, query) for side, query in queries.items()}
        return self.multiply_loaded(key, loaded_queries, row_masks, column_offsets, reuse_tiles=self.is_cached)

    def multiply_loaded(
        self,
        key: PublicKey,
        queries: Mapping[Side, list[Ciphertext]],
        row_masks: np.ndarray | int,
        column_offsets: np.ndarray | int = 0,
        *,
        reuse_tiles: bool,
    ) -> dict[Side, list[bytes]]:
        """Reply to `queries` from `load_query`. With `reuse_tiles`, keep the encoded tiles for later calls."""
        layout = self.layout
        totals = {side: [None] * layout.count_ciphertexts(side)[1] for side in queries}
        tiles = track_progress(self._tiles if reuse_tiles else self._encode_tiles(), "Multiplying", layout.tile_count)
        for (row, column), tile in zip(np.ndindex(layout.grid_shape), tiles, strict=True):
            for side, sums in totals.items():
                input_index, output_index = (column, row) if side == "right" else (row, column)
                sums[output_index] = bfv.add_product(sums[output_index], queries[side][input_index], tile)
        replies = {}
        for side, sums in totals.items():
            offsets, length = (
                (row_masks, layout.row_count) if side == "right" else (column_offsets, layout.column_count)
            )
            mask_sums = np.broadcast_to(offsets, (layout.vector_count, length))
            segments = layout.split_vectors(mask_sums, _OUTPUT_AXIS[side])
            masks = (_sample_slot_masks(layout.tile_shape, _SUM_AXIS[side], segment) for segment in segments)
            replies[side] = [key.encrypt_reply(total, mask) for total, mask in zip(sums, masks, strict=True)]
        return replies

    @cached_property
    def _tiles(self) -> list[Plaintext | None]:
        return list(track_progress(self._encode_tiles(), "Multiplying", self.layout.tile_count))

    def _encode_tiles(self) -> Iterator[Plaintext | None]:
        vector_count, height, width = self.layout.tile_shape
        repeat_count = vector_count if self.values.ndim == 2 else 1
        for row, column in np.ndindex(self.layout.grid_shape):
            block = self.values[..., row * height :, column * width :][..., :height, :width]
            tile = np.zeros((*block.shape[:-2], height, width), self.values.dtype)
            tile[..., : block.shape[-2], : block.shape[-1]] = block
            yield bfv.encode_factor(tile, repeat_count)


def _sample_slot_masks(tile_shape: tuple[int, int, int], axis: int, sums: np.ndarray) -> np.ndarray:
    """Return a tile that is uniformly random, except that it adds up to `sums` along `axis`."""
    masks = sample_uniform(*tile_shape)
    np.moveaxis(masks, axis, 0)[0] += sums - masks.sum(axis=axis)
    return to_signed(masks)


def _check_ciphertext_count(ciphertexts: Sequence[bytes], expected_count: int) -> None:
    if len(ciphertexts) != expected_count:
        raise RemoteSafeError(
            f"A peer sent {len(ciphertexts)} ciphertexts, but {expected_count} were expected. Check its version."
        )
