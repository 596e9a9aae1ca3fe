"""How the nodes of a gossip training agree on rows and labels. All but the leader learn only the common rows."""

import json
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from itertools import compress

import numpy as np

from flower_base.crypto.keys import compute_digest
from flower_base.crypto.secure_channel import SecureChannel
from flower_base.errors import RemoteSafeError
from flower_base.protocol.serialization import ProtocolMessage
from flower_dmlp.config import DmlpConfig
from flower_dmlp.ids import normalize_ids
from flower_dmlp.messages import AlignmentReply, AlignmentRequest
from flower_dmlp.node.id_matching import IdMatcher
from flower_dmlp.node.labels import Labels, encode_labels
from flower_dmlp.node.target_leakage import check_target_leakage
from flower_dmlp.node.validation import select_custom_validation_rows
from flower_dmlp.owner import Owner
from flower_dmlp.rows import Rows, enumerate_id_runs

# A partial overlap must have the first count of ids, and also either the second count or the fraction.
_MIN_OVERLAP = 30
_SUFFICIENT_OVERLAP = 1000
_SUFFICIENT_OVERLAP_DIVISOR = 20

# A peer's claim to have labels cannot be verified on rows that it selects: a few labels can be guessed from their hash.
_ROW_SELECTION_RISK = "could learn this node's ids and labels, since the nodes' rows differ"


class AlignmentSpec(ProtocolMessage):
    """The leader's result, which it encrypts for each peer."""

    ids: list[str] | None  # The ids of the common rows, or None if they are all of the receiver's rows, each once.
    labels: Labels | None  # For a peer without labels.
    label_proof: bytes | None  # For a peer that has labels of its own.
    validation_mask: np.ndarray | None  # Set if the leader's groups or times selected the validation rows.


class AlignedSamples(ProtocolMessage):
    """The rows that a node trains on, in the common order, and their labels. It never leaves the node."""

    row_indices: np.ndarray
    labels: Labels
    id_indices: np.ndarray | None = None  # For each row, the index of its id. Set if some id has several rows.
    validation_mask: np.ndarray | None = None
    is_sole_label_holder: bool = False

    def compute_digest(self) -> bytes:
        """Return bytes that identify the labels and any custom validation rows."""
        mask_bytes = b"" if self.validation_mask is None else self.validation_mask.tobytes()
        return self.labels.compute_digest() + mask_bytes


def is_overlap_too_small(common_count: int, smallest_count: int) -> bool:
    """Test whether `common_count` shared ids, where the smallest party has `smallest_count`, suggest a mistake.

    Such an overlap is neither trained on nor disclosed.
    """
    threshold = max(_MIN_OVERLAP, min(_SUFFICIENT_OVERLAP, smallest_count / _SUFFICIENT_OVERLAP_DIVISOR))
    return common_count < min(smallest_count, threshold)


@dataclass
class SampleAligner:
    """One node's side of the alignment. It is stateless, so any request can be repeated."""

    data: Rows
    owner: Owner
    channel: SecureChannel
    leader: str
    config: DmlpConfig

    @cached_property
    def id_matcher(self) -> IdMatcher:
        if self.channel.name != self.leader:
            self.data.require_distinct_ids()
        self.data.warn_of_case_variants()
        return IdMatcher(self.data.unique_ids, len(self.data.unique_ids or self.data), self.channel, self.leader)

    def lead_alignment(self, request: AlignmentRequest) -> tuple[AlignmentReply, AlignedSamples | None]:
        """At the leader, request an intersection from each peer whose ids differ, or else fix the common rows."""
        fingerprints = self.id_matcher.decrypt_fingerprints(request)
        if set(fingerprints) != set(self.channel.peers.keys) - {self.leader}:
            raise RemoteSafeError("The server omitted a peer's fingerprint. Run the job again.")
        unlabeled_peers = [peer for peer, fingerprint in fingerprints.items() if not fingerprint.has_labels]
        selects_rows = self.data.has_repeated_ids or bool(self.id_matcher.list_differing_peers(fingerprints))
        self._require_label_consent(unlabeled_peers, "would need this node's labels")
        if selects_rows:
            self._require_label_consent(fingerprints, _ROW_SELECTION_RISK)
        if queries := self.id_matcher.create_queries(request):
            return AlignmentReply(queries=queries), None

        membership = self.id_matcher.compute_membership(request)
        overlap_counts = dict(zip(fingerprints, membership.sum(axis=0).tolist(), strict=True))
        common_mask = np.asarray(membership.all(axis=1))
        common_count = int(common_mask.sum())
        smallest_count = min([len(membership), *(fingerprint.row_count for fingerprint in fingerprints.values())])
        if is_overlap_too_small(common_count, smallest_count):
            return AlignmentReply(overlap_counts=overlap_counts, common_id_count=common_count), None

        if self.data.has_repeated_ids:
            common_ids = set(compress(self.data.unique_ids or (), common_mask))
            common_mask = np.array([id_ in common_ids for id_ in self.data.ids or ()])
        row_indices = self.data.sort_by_id(np.flatnonzero(common_mask))
        labels = encode_labels(self.data, row_indices, self.owner.task, self.owner.keep)
        validation_mask = select_custom_validation_rows(self.data, row_indices, labels, self.config)
        ids = self.data.get_ids(row_indices)
        label_proof = self._compute_label_proof(labels)
        ciphertexts = {}
        for peer, fingerprint in fingerprints.items():
            spec = AlignmentSpec(
                ids=ids if selects_rows else None,
                labels=None if fingerprint.has_labels else labels,
                label_proof=label_proof if fingerprint.has_labels else None,
                validation_mask=validation_mask,
            )
            ciphertexts[peer] = self.channel.encrypt(spec, peer)
        reply = AlignmentReply(
            overlap_counts=overlap_counts,
            common_id_count=len(set(ids or row_indices)),
            row_count=len(row_indices),
            n_classes=len(labels.classes),
            ciphertexts=ciphertexts,
        )
        is_sole = len(unlabeled_peers) == len(fingerprints)
        return reply, self._create_samples(row_indices, labels, validation_mask, is_sole_label_holder=is_sole)

    def answer_intersection(self, ciphertext: bytes) -> bytes:
        """At any other node, answer the leader's blinded ids."""
        self._require_label_consent([self.leader], _ROW_SELECTION_RISK)
        return self.id_matcher.answer_intersection(ciphertext)

    def accept_alignment(self, ciphertext: bytes) -> AlignedSamples:
        """At any other node, adopt the leader's rows, and either adopt its labels or compare them with the local."""
        spec = self.channel.decrypt(ciphertext, AlignmentSpec, self.leader)
        if spec.ids is None:
            row_indices = self.data.sort_by_id(np.arange(len(self.data)))
        else:
            self._require_label_consent([self.leader], _ROW_SELECTION_RISK)
            row_by_id = {id_: row for row, id_ in enumerate(normalize_ids(self.data.ids or ()))}
            row_indices = np.array([row_by_id[id_] for id_ in normalize_ids(spec.ids)])
        if self.data.y is None:
            assert spec.labels
            return self._create_samples(row_indices, spec.labels, spec.validation_mask, is_sole_label_holder=False)
        if self.data.has_custom_split and spec.validation_mask is None and self.config.validation_fraction:
            raise RemoteSafeError(
                f"Only the leader, {self.leader}, can select the validation rows. Give groups or times only there."
            )
        labels = encode_labels(self.data, row_indices, self.owner.task, self.owner.keep)
        if self._compute_label_proof(labels) != spec.label_proof:
            raise RemoteSafeError(
                f"The node's labels disagree with those of {self.leader}. Check that both name the same column, with "
                "the same spelling and with the same weights, on rows with the same ids or in the same order; or "
                "give labels to one node only."
            )
        return self._create_samples(row_indices, labels, spec.validation_mask, is_sole_label_holder=False)

    def _require_label_consent(self, peers: Collection[str], reason: str) -> None:
        """Raise `RemoteSafeError` if this node has labels, and its owner does not share them with all of `peers`."""
        unauthorized_peers = [peer for peer in peers if peer not in self.owner.share_labels_with]
        if self.data.y is not None and unauthorized_peers:
            names = sorted({*self.owner.share_labels_with, *peers})
            raise RemoteSafeError(
                f"{', '.join(unauthorized_peers)} {reason}, and its owner has not consented. To consent, start the "
                f"node with --share-labels-with {','.join(names)}, or pass "
                f"`Owner(share_labels_with={json.dumps(names)})`."
            )

    def _compute_label_proof(self, labels: Labels) -> bytes:
        """Return a hash of `labels` that is valid only in this attempt, so that its receiver cannot reuse it."""
        return compute_digest(self.channel.peers.token, labels.compute_secret())

    def _create_samples(
        self, row_indices: np.ndarray, labels: Labels, validation_mask: np.ndarray | None, is_sole_label_holder: bool
    ) -> AlignedSamples:
        # Labeled rows without ids are one user's own table, partitioned by position, and are not checked.
        if self.data.ids is not None or self.data.y is None:
            check_target_leakage(self.data, row_indices, labels, self.owner.keep)
        ids = self.data.get_ids(row_indices) or []
        return AlignedSamples(
            row_indices=row_indices,
            labels=labels,
            id_indices=enumerate_id_runs(ids) if len(set(ids)) < len(ids) else None,
            validation_mask=validation_mask,
            is_sole_label_holder=is_sole_label_holder,
        )
