"""Exact evaluation of e = s² |x − μ|² − |B (x − μ)|², where the querier has x and the responder has μ and B.

The querier encrypts x. The responder draws a uniform mask m, and returns v = B (x − μ) + m and

    c = 2 (Bᵀm − s² μ) · x + s² |μ|² − 2 m · B μ + |m|²

Then e = s² |x|² − |v|² + c, modulo `MODULUS`. Since v is uniform, and c follows from v and e, the querier learns e and
nothing else. All values are integers, and e must lie in `ERROR_RANGE`.
"""

import secrets
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache

import numpy as np

from flower_base.crypto.bfv import MODULUS, SLOT_COUNT, Ciphertext, PublicKey, SecretKey
from flower_base.crypto.encrypted_matmul import (
    PlaintextMatrix,
    TileLayout,
    decrypt_product,
    derive_row_masks,
    encrypt_vectors,
    sample_uniform,
    to_signed,
)

_SEED_BYTES = 32
SCALE = 512  # s: the fixed-point representation of 1 in B.
ERROR_RANGE = range(-MODULUS // 16, MODULUS - MODULUS // 16 - 1)
"""It extends below zero because rounding can make B stretch a direction by up to 3%."""

# The measured cost of each operation on one core. A ciphertext's cost includes sending and receiving it.
_QUERY_CIPHERTEXT_MS = 3.5
_REPLY_CIPHERTEXT_MS = 5.2
_TILE_ENCODING_MS = 0.6
_PRODUCT_MS = 0.16
_MAX_TILES = 1000  # Bounds the memory of one form's encoded tiles.


@lru_cache
def select_layout(probe_count: int, row_count: int, column_count: int) -> TileLayout:
    """Return the fastest layout for `probe_count` probes. `row_count` is the number of rows of B, plus one for c."""
    layouts = (
        TileLayout(block_size, row_count, column_count, SLOT_COUNT // (block_size * tile_height))
        for block_size in (2**power for power in range(10))
        for tile_height in (1, 2, 4, 8, 16, 32)
        if block_size * tile_height <= SLOT_COUNT
    )
    feasible = (layout for layout in layouts if layout.vector_count == 1 or layout.tile_count <= _MAX_TILES)
    return min(feasible, key=lambda layout: estimate_seconds(layout, probe_count))


def estimate_seconds(layout: TileLayout, probe_count: int) -> float:
    """Estimate both parties' total time to evaluate one form on `probe_count` probes."""
    grid_rows, grid_columns = layout.grid_shape
    query_ms = grid_columns * (_QUERY_CIPHERTEXT_MS + _TILE_ENCODING_MS)
    reply_ms = grid_rows * (_REPLY_CIPHERTEXT_MS + grid_columns * _PRODUCT_MS)
    block_count = -(-probe_count // layout.vector_count)
    return (block_count * (query_ms + reply_ms) + layout.tile_count * _TILE_ENCODING_MS / 4) / 1000


def encrypt_probes(key: SecretKey, layout: TileLayout, x: np.ndarray) -> list[list[bytes]]:
    """Encrypt `x` (probes, columns) in zero-padded blocks of `layout.vector_count` probes."""
    padded = np.pad(x, ((0, -len(x) % layout.vector_count), (0, 0)))
    blocks = np.split(padded, len(padded) // layout.vector_count)
    return [encrypt_vectors(key, layout, "right", block) for block in blocks]


def decrypt_errors(
    key: SecretKey, layout: TileLayout, squared_norms: np.ndarray, reply: Sequence[Sequence[bytes]]
) -> np.ndarray:
    """Return e for each probe, given the responder's `reply` and each probe's |x|²."""
    products = np.vstack([decrypt_product(key, layout, "right", block) for block in reply])
    products = products[: len(squared_norms)].astype(object)  # Their squares have 80 bits.
    errors = SCALE**2 * squared_norms.astype(object) - (products[:, :-1] ** 2).sum(axis=1) + products[:, -1]
    return np.array((errors - ERROR_RANGE.start) % MODULUS + ERROR_RANGE.start, np.int64)


@dataclass
class QuadraticForm:
    """The responder's matrix B, of integers up to about `SCALE`."""

    matrix: np.ndarray
    _cached_matrices: dict[TileLayout, PlaintextMatrix] = field(default_factory=dict, init=False)

    def evaluate_plaintext(self, mean: np.ndarray, x: np.ndarray) -> np.ndarray:
        """Return e for unencrypted probes `x`. All intermediate sums are exact in float64."""
        centered = (x - mean).astype(np.float64)
        projected = centered @ self.matrix.T.astype(np.float64)
        return np.asarray(SCALE**2 * np.square(centered).sum(axis=1) - np.square(projected).sum(axis=1), np.int64)

    def evaluate_encrypted(
        self,
        key: PublicKey,
        layout: TileLayout,
        mean: np.ndarray,
        blocks: list[list[Ciphertext]],
        probe_count: int,
        mask_seed: bytes = b"",
    ) -> Iterator[list[bytes]]:
        """Yield a reply for each of the loaded `blocks`. The padding after `probe_count` probes gets only noise.

        With the same secret `mask_seed`, a repeated query decrypts to the same values. Under new masks, one whose rows
        of a tile hold different vectors would give a new equation in B each time.
        """
        seed = np.frombuffer(mask_seed or secrets.token_bytes(_SEED_BYTES), np.uint8)[None]
        matrix = self.matrix.astype(np.int64)
        # The row for c differs between probes, and so does the last row of tiles. All earlier tiles are shared.
        split = (layout.grid_shape[0] - 1) * layout.tile_shape[1]
        shared_matrix = self._cached_matrices.get(layout)
        if shared_matrix is None:
            shared_matrix = PlaintextMatrix(matrix[:split], replace(layout, row_count=split), cache_tiles=True)
            if shared_matrix.is_cached and split:
                self._cached_matrices[layout] = shared_matrix
        tail_layout = replace(layout, row_count=layout.row_count - split)
        tail_rows = np.broadcast_to(matrix[split:], (layout.vector_count, *matrix[split:].shape))
        projected_mean = matrix @ mean
        for block_index, block in enumerate(blocks):
            masks = derive_row_masks(seed, block_index.to_bytes(4), layout.vector_count * len(matrix))
            masks = masks.reshape(layout.vector_count, len(matrix))
            c_coefficients = to_signed(2 * (_multiply_masks(masks, matrix) - SCALE**2 * mean))
            exact_masks = masks.astype(object)
            c_constants = SCALE**2 * int(mean @ mean) + (exact_masks * (exact_masks - 2 * projected_mean)).sum(axis=1)
            offsets = np.column_stack([masks - projected_mean, np.array(c_constants % MODULUS, np.int64)])
            padding_offsets = offsets[max(probe_count - block_index * layout.vector_count, 0) :]
            padding_offsets[:] = sample_uniform(*padding_offsets.shape)
            tail_matrix = PlaintextMatrix(np.concatenate([tail_rows, c_coefficients[:, None]], axis=1), tail_layout)
            shared_reply = shared_matrix.multiply_loaded(key, {"right": block}, offsets[:, :split], reuse_tiles=True)
            tail_reply = tail_matrix.multiply_loaded(key, {"right": block}, offsets[:, split:], reuse_tiles=False)
            yield shared_reply["right"] + tail_reply["right"]


def _multiply_masks(masks: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    """Return `masks @ matrix`, which is below 2⁶² for up to 4,000 rows.

    BLAS multiplies only floats. The products of each 20-bit half of the masks are exact in float64.
    """
    halves = np.array(np.divmod(masks, 2**20), np.float64)
    high_product, low_product = (halves @ matrix.astype(np.float64)).astype(np.int64)
    return np.asarray(high_product * 2**20 + low_product)
