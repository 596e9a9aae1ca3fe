"""The label holder's side of the private set intersection, and its mapping to a passive party's rows."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from flower_base.crypto import psi
from flower_base.crypto.encrypted_matmul import derive_row_masks, quantize_vectors, to_signed
from flower_base.errors import RemoteSafeError
from flower_dmlp.ids import normalize_ids
from flower_dmlp.node.encrypted.label_holder.exchange import MaskedSlice
from flower_dmlp.node.encrypted.messages import FEATURE_SCALE, MatchReply, split_into_blocks
from flower_dmlp.node.model_records import add_prefix, select_prefixed

_ARRAY_PREFIX = "contact {party} "
_MIN_EQUIVALENT_ROWS = 30  # The noise on Fᵀr is at least that of this many rows with the largest residual.


def compute_min_residual_norm(residuals: np.ndarray) -> np.ndarray:
    """Return the (outputs, 1) least norms by which `residuals` are quantized.

    A passive party's noise is relative to that norm, so it hides the features of a row that dominates the sums.
    """
    return np.asarray(_MIN_EQUIVALENT_ROWS**0.5 * np.abs(residuals).max(axis=1, keepdims=True, initial=0))


@dataclass
class RowAlignment:
    """Where the label holder's rows are among those of one passive party."""

    party_row_indices: np.ndarray  # For each of the label holder's rows; -1 where the party lacks it.
    row_secrets: np.ndarray  # For each of the label holder's rows, the secret from which its masks are derived.
    party_row_count: int
    max_column_norm: float

    @classmethod
    def from_arrays(cls, party: str, arrays: Mapping[str, np.ndarray]) -> RowAlignment:
        stored = select_prefixed(_ARRAY_PREFIX.format(party=party), arrays)
        row_count, max_column_norm = stored["sizes"].tolist()
        return cls(stored["places"], stored["secrets"], int(row_count), max_column_norm)

    def to_arrays(self, party: str) -> dict[str, np.ndarray]:
        """Return the stored arrays, under names that include `party`."""
        sizes = np.array([self.party_row_count, self.max_column_norm])
        arrays = {"places": self.party_row_indices, "secrets": self.row_secrets, "sizes": sizes}
        return add_prefix(_ARRAY_PREFIX.format(party=party), arrays)

    @property
    def membership(self) -> np.ndarray:
        """A mask of the label holder's rows that the party has."""
        return self.party_row_indices >= 0

    def quantize_residuals(self, residuals: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return `residuals` as (outputs, the party's rows) integers, zero at unmatched rows, and their scales."""
        membership = self.membership
        party_rows, first_indices, inverse = np.unique(
            self.party_row_indices[membership], return_index=True, return_inverse=True
        )
        # They are scaled in the label holder's order, so that the order of the tags cannot change the rounding.
        order = np.argsort(first_indices)
        sums = np.array([np.bincount(inverse, output[membership], len(party_rows))[order] for output in residuals])
        # Each block's sums are decrypted separately, with only that block's share of the noise.
        min_norm = compute_min_residual_norm(sums) * len(split_into_blocks(self.party_row_count)) ** 0.5
        quantized, scales = quantize_vectors(sums, self.max_column_norm, min_norm)
        scattered = np.zeros((len(residuals), self.party_row_count), np.int64)
        scattered[:, party_rows[order]] = quantized
        return scattered, scales

    def unmask_scores(self, masked: MaskedSlice, scales: np.ndarray, out: np.ndarray) -> None:
        """Write the scores of the label holder's rows in `masked` to `out`, which is (all outputs, all its rows)."""
        indices = self.party_row_indices
        rows = np.flatnonzero((masked.rows.start <= indices) & (indices < masked.rows.stop))
        row_masks = derive_row_masks(self.row_secrets[rows], masked.nonce, len(masked.values))
        quantized = to_signed(masked.values[:, indices[rows] - masked.rows.start] - row_masks)
        out[masked.outputs, rows] = quantized / (scales[masked.outputs] * FEATURE_SCALE)


@dataclass
class IdQuery:
    """The label holder's `ids`, one for each row, in one job. None matches rows by position."""

    ids: Sequence[str] | None
    row_count: int
    blinding_secret: bytes  # If another job reused it, a passive party would see that an id is queried again.

    @cached_property
    def _normalized_ids(self) -> list[str]:
        return normalize_ids(self.ids or ())

    @cached_property
    def _index_by_id(self) -> dict[str, int]:
        return {id_: index for index, id_ in enumerate(dict.fromkeys(self._normalized_ids))}

    @cached_property
    def blinded_ids(self) -> np.ndarray | None:
        """The distinct ids, as they are sent to the passive parties."""
        return None if self.ids is None else psi.blind_ids(list(self._index_by_id), self.blinding_secret)

    def align_rows(self, party: str, reply: MatchReply) -> RowAlignment:
        """Locate the label holder's rows, given the `reply` of `party` to `blinded_ids`."""
        if self.ids is None:
            if reply.row_count != self.row_count:
                raise RemoteSafeError(
                    f"Without ids, rows are matched by position, but the label holder has {self.row_count:,} and "
                    f"{party} has {reply.row_count:,}. Give ids at every node."
                )
            no_secrets = np.zeros((self.row_count, 0), np.uint8)
            return RowAlignment(np.arange(self.row_count), no_secrets, reply.row_count, reply.max_column_norm)
        assert reply.evaluated_ids is not None
        assert reply.tags is not None
        distinct_values = psi.unblind_ids(list(self._index_by_id), reply.evaluated_ids, self.blinding_secret)
        oprf_values = distinct_values[[self._index_by_id[id_] for id_ in self._normalized_ids]]
        party_row_indices = psi.find_matches(oprf_values, reply.tags)
        return RowAlignment(party_row_indices, psi.get_row_secrets(oprf_values), reply.row_count, reply.max_column_norm)
