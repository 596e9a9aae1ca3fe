"""How the leader learns which of its ids each peer has. Every message here is end-to-end encrypted.

Equal sets of ids are recognized by a fingerprint. Other sets go through a private set intersection, in which the peer
learns only the number of the leader's ids, and the leader none of the peer's other ids.
"""

import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import msgpack
import numpy as np

from flower_base.crypto import psi
from flower_base.crypto.keys import compute_digest
from flower_base.crypto.secure_channel import SecureChannel
from flower_base.protocol.serialization import ProtocolMessage
from flower_dmlp.ids import normalize_ids
from flower_dmlp.messages import AlignmentRequest

BLINDING_SECRET_PURPOSE = "blinding"
OPRF_KEY_BYTES = 32


class IdFingerprint(ProtocolMessage):
    """A peer's summary of its ids, for the leader."""

    digest: bytes
    row_count: int
    has_labels: bool  # In training.
    min_nodes: int  # In a prediction, the fewest nodes in a masked sum that the peer accepts.


class _IntersectionRequest(ProtocolMessage):
    blinded_ids: np.ndarray


class _IntersectionReply(ProtocolMessage):
    evaluated_ids: np.ndarray
    tags: np.ndarray


@dataclass
class IdMatcher:
    """One node's side of the matching. It is stateless, so any request can be repeated."""

    ids: Sequence[str] | None
    row_count: int
    channel: SecureChannel
    leader: str

    def create_fingerprint(self, leader_row_count: int, *, has_labels: bool = False, min_nodes: int = 0) -> bytes:
        """Encrypt this node's `IdFingerprint` for the leader.

        A hash can be tested against guesses, so it is omitted if the row counts already differ.
        """
        digest = self._digest if self.row_count == leader_row_count else b""
        fingerprint = IdFingerprint(digest=digest, row_count=self.row_count, has_labels=has_labels, min_nodes=min_nodes)
        return self.channel.encrypt(fingerprint, self.leader)

    def answer_intersection(self, ciphertext: bytes) -> bytes:
        """Evaluate the leader's blinded ids under a fresh key, and add the tags of this node's ids."""
        request = self.channel.decrypt(ciphertext, _IntersectionRequest, self.leader)
        oprf_key = secrets.token_bytes(OPRF_KEY_BYTES)
        oprf_values, _ = psi.evaluate_local_ids(self._normalized_ids, oprf_key)
        evaluated_ids = psi.evaluate_blinded_ids(request.blinded_ids, oprf_key)
        reply = _IntersectionReply(evaluated_ids=evaluated_ids, tags=psi.get_tags(oprf_values))
        return self.channel.encrypt(reply, self.leader)

    def decrypt_fingerprints(self, request: AlignmentRequest) -> dict[str, IdFingerprint]:
        """At the leader, return each peer's fingerprint."""
        return {
            peer: self.channel.decrypt(ciphertext, IdFingerprint, peer)
            for peer, ciphertext in request.fingerprints.items()
        }

    def list_differing_peers(self, fingerprints: Mapping[str, IdFingerprint]) -> list[str]:
        """At the leader, return the peers whose ids differ from its own."""
        return [peer for peer, fingerprint in fingerprints.items() if fingerprint.digest != self._digest]

    def create_queries(self, request: AlignmentRequest) -> dict[str, bytes]:
        """At the leader, encrypt its blinded ids for each peer whose ids differ, unless the peers have answered."""
        differing_peers = self.list_differing_peers(self.decrypt_fingerprints(request))
        if not differing_peers or request.responses is not None:
            return {}
        query = _IntersectionRequest(blinded_ids=psi.blind_ids(self._normalized_ids, self._blinding_secret))
        return {peer: self.channel.encrypt(query, peer) for peer in differing_peers}

    def compute_membership(self, request: AlignmentRequest) -> np.ndarray:
        """At the leader, return a (rows, peers) mask of the rows that each peer has."""
        membership = np.ones((self.row_count, len(request.fingerprints)), bool)
        for column, (peer, fingerprint) in enumerate(self.decrypt_fingerprints(request).items()):
            if fingerprint.digest != self._digest:
                reply = self.channel.decrypt((request.responses or {})[peer], _IntersectionReply, peer)
                oprf_values = psi.unblind_ids(self._normalized_ids, reply.evaluated_ids, self._blinding_secret)
                membership[:, column] = psi.find_matches(oprf_values, reply.tags) >= 0
        return membership

    @cached_property
    def _normalized_ids(self) -> list[str]:
        return normalize_ids(self.ids or ())

    @cached_property
    def _digest(self) -> bytes:
        return compute_digest(msgpack.packb(self.row_count if self.ids is None else sorted(self.ids)))

    @property
    def _blinding_secret(self) -> bytes:
        return self.channel.derive_local_secret(BLINDING_SECRET_PURPOSE)
