"""Federated evaluation: a node classifies its own test data by querying its peers through the server.

In step t, a node sends its queries for batch t, replies to its peers' queries for batch t − 1, and receives the replies
for its batch t − 2. Probes are homomorphically encrypted unless the owner sets `open_probes`.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from flower_base.crypto.keys import compute_digest
from flower_base.crypto.secure_channel import SecureChannel
from flower_base.errors import RemoteSafeError
from flower_base.files.labels import validate_labels
from flower_base.node.dataset_adapters import to_samples_and_labels
from flower_base.protocol.serialization import ProtocolMessage, encode
from flower_onoc.inference.encryption import MAX_QUERY_BYTES, QueryEncryptor, check_encryption_support
from flower_onoc.inference.ensemble import Ensemble, NodeErrors
from flower_onoc.inference.querier import MAX_BATCH_ROWS
from flower_onoc.messages import EncryptedQueryReply, EvaluateReply, EvaluateRequest
from flower_onoc.node.scoring import AnyQueryReply, AnyQueryRequest, Scorer
from flower_onoc.samples import Images, Samples

_REPLY_DELAY_STEPS = 2
_NOT_PREDICTED = -2  # Differs from -1, the index of a label that no node has.
_OPEN_PROBES_REMEDY = "have its owner pass `Owner(open_probes=True)`, which reveals its test data to every node."

# The secure channel authenticates these with the batch index, so a message cannot be replayed in another role.
_QUERY_CONTEXT = "question"
_REPLY_CONTEXT = "answer"

# The fields of `EvaluationState` that are not arrays.
_INTEGER_FIELDS = ("batch_size", "next_step")
_BYTES_FIELDS = ("secret_key", "participants_digest")


class PeerQuery(ProtocolMessage):
    """A query between two nodes, which is end-to-end encrypted."""

    request: AnyQueryRequest


class PeerReply(ProtocolMessage):
    reply: AnyQueryReply


@contextmanager
def reply_to_peers(request: EvaluateRequest, channel: SecureChannel, scorer: Scorer) -> Iterator[dict[str, bytes]]:
    """Yield the replies to the queries that peers sent in the previous step, and charge them unless the block raises.

    Nodes without test data do this too.
    """
    batch_index = request.step - 1
    queries = [
        channel.decrypt(ciphertext, PeerQuery, peer, (_QUERY_CONTEXT, batch_index)).request
        for peer, ciphertext in request.queries.items()
    ]
    with scorer.answer_queries(queries) as replies:
        yield {
            peer: channel.encrypt(PeerReply(reply=reply), peer, (_REPLY_CONTEXT, batch_index))
            for peer, reply in zip(request.queries, replies, strict=True)
        }


def _compute_participants_digest(request: EvaluateRequest) -> bytes:
    """Return a digest of the fields that are the same in all steps of an evaluation."""
    return compute_digest(encode(request.model_copy(update={"step": 0, "queries": {}, "replies": {}})))


class EvaluationState(NamedTuple):
    """Everything that another process needs to continue an evaluation."""

    true_classes: np.ndarray
    predicted_classes: np.ndarray
    batch_size: int
    features: np.ndarray  # The encoded test data, so that it is encoded only once. Empty for plaintext probes.
    secret_key: bytes  # Empty for plaintext probes.
    participants_digest: bytes
    next_step: int = 0

    def to_arrays(self) -> dict[str, np.ndarray]:
        integers = {name: np.array([getattr(self, name)]) for name in _INTEGER_FIELDS}
        buffers = {name: np.frombuffer(getattr(self, name), np.uint8) for name in _BYTES_FIELDS}
        return self._asdict() | integers | buffers

    @classmethod
    def from_arrays(cls, arrays: dict[str, Any]) -> EvaluationState:
        integers = {name: arrays[name].item() for name in _INTEGER_FIELDS}
        buffers = {name: arrays[name].tobytes() for name in _BYTES_FIELDS}
        return cls(**(arrays | integers | buffers))

    def check_request(self, request: EvaluateRequest) -> None:
        """Refuse a `request` that is neither the next step of this evaluation nor a retry of the last.

        Otherwise a server could get a count for each batch, or for each of many versions of a peer's replies.
        """
        if _compute_participants_digest(request) != self.participants_digest:
            raise RemoteSafeError("The evaluation's `peers` or `metadata` changed during the job. Run the job again.")
        if request.step not in (self.next_step - 1, self.next_step):
            raise RemoteSafeError(
                f"The evaluation's `step` must be {self.next_step}, but is {request.step}. Run the job again."
            )

    def get_batch_rows(self, batch_index: int) -> slice | None:
        """Return the rows of a batch, or None if there is no such batch."""
        start = batch_index * self.batch_size
        return slice(start, start + self.batch_size) if 0 <= start < len(self.true_classes) else None


class Evaluator:
    """The querier for the test data that `load_test` returns. Given a `state`, it continues from there."""

    def __init__(
        self,
        channel: SecureChannel,
        request: EvaluateRequest,
        scorer: Scorer,
        load_test: Callable[[], Any],
        state: EvaluationState | None,
    ) -> None:
        self._channel = channel
        self._scorer = scorer
        self._load_test = load_test
        self._ensemble = Ensemble(request.metadata, is_encrypted=not scorer.owner.open_probes)
        self._peers = [name for name in self._ensemble.nodes if name != channel.name]
        self._encryptor: QueryEncryptor | None = None
        if not scorer.owner.open_probes:
            nodes = self._ensemble.nodes
            check_encryption_support(next(iter(nodes.values())), None, scorer.owner, _OPEN_PROBES_REMEDY)
            secret_key = state.secret_key if state else None
            self._encryptor = QueryEncryptor(nodes, scorer.owner, encrypt=True, serialized_key=secret_key)
        self.state = state or self._create_state(_compute_participants_digest(request))

    def run_step(self, request: EvaluateRequest, replies_to_peers: dict[str, bytes]) -> EvaluateReply:
        """Classify the batch whose replies are in `request`, and query the next. A retry classifies nothing."""
        self.state.check_request(request)
        replied_index = request.step - _REPLY_DELAY_STEPS
        if request.step == self.state.next_step:
            self._classify_batch(replied_index, request.replies)
            self.state = self.state._replace(next_step=request.step + 1)
        queries = self._create_queries(request.step)
        state = self.state
        if state.get_batch_rows(max(replied_index + 1, 0)) is not None:
            return EvaluateReply(queries=queries, replies=replies_to_peers, is_complete=False)
        return EvaluateReply(
            queries=queries,
            replies=replies_to_peers,
            is_complete=True,
            row_count=len(state.true_classes),
            correct_count=int((state.predicted_classes == state.true_classes).sum()),
        )

    @cached_property
    def _test_data(self) -> tuple[Samples, np.ndarray]:
        """The probes, and the class index of each."""
        x, y = to_samples_and_labels(self._load_test())
        if y is None:
            raise RemoteSafeError("The node's test data has no labels. Return `(x, y)` from `load_test`.")
        if not len(x):
            return Images([]), np.zeros(0, np.intp)
        probes = self._ensemble.validate_probes(x)
        labels = validate_labels(np.full(len(probes), y) if np.ndim(y) == 0 else y, "The test labels")
        if labels.shape != (len(probes),):
            raise RemoteSafeError(f"The test labels must have shape ({len(probes)},), but have shape {labels.shape}.")
        return probes, self._ensemble.classes.get_indices(labels.tolist())

    def _create_state(self, participants_digest: bytes) -> EvaluationState:
        probes, true_classes = self._test_data
        peer_count = max(len(self._ensemble.nodes) - 1, 1)
        if self._encryptor and len(probes):
            features = self._encryptor.encode(probes)
            batch_size = self._encryptor.compute_chunk_size(features.shape[1], peer_count)
            secret_key = self._encryptor.secret_key.serialized
        else:
            features = np.empty(0)
            batch_size = min(MAX_QUERY_BYTES // peer_count * len(probes) // max(probes.nbytes, 1), MAX_BATCH_ROWS)
            secret_key = b""
        predicted_classes = np.full_like(true_classes, _NOT_PREDICTED)
        batch_size = max(batch_size, 1)
        return EvaluationState(true_classes, predicted_classes, batch_size, features, secret_key, participants_digest)

    def _create_queries(self, batch_index: int) -> dict[str, bytes]:
        rows = self.state.get_batch_rows(batch_index)
        if rows is None or not self._peers:
            return {}
        requests = self._create_requests(rows)
        context = _QUERY_CONTEXT, batch_index
        return {peer: self._channel.encrypt(PeerQuery(request=requests[peer]), peer, context) for peer in self._peers}

    def _create_requests(self, rows: slice, *, is_local: bool = False) -> Mapping[str, AnyQueryRequest]:
        """Create each node's request for `rows`. A request that `is_local` to this node is not encrypted."""
        if not self._encryptor:
            probes, _ = self._test_data
            return self._ensemble.create_plaintext_requests(probes[rows])
        features = self.state.features[rows]
        request = self._encryptor.create_request(features, self._ensemble.common_size, is_local=is_local)
        return dict.fromkeys(self._ensemble.nodes, request)

    def _classify_batch(self, batch_index: int, ciphertexts: dict[str, bytes]) -> None:
        rows = self.state.get_batch_rows(batch_index)
        if rows is None:
            return
        context = _REPLY_CONTEXT, batch_index
        replies = {
            peer: self._channel.decrypt(ciphertexts.get(peer, b""), PeerReply, peer, context).reply
            for peer in self._peers
        }
        if self._channel.name in self._ensemble.nodes:
            request = self._create_requests(rows, is_local=True)[self._channel.name]
            replies[self._channel.name] = self._scorer.score_local_probes(request)
        node_errors: NodeErrors = {}
        for name, reply in replies.items():
            if isinstance(reply, EncryptedQueryReply):
                assert self._encryptor
                reply = self._encryptor.decrypt_reply(reply, self.state.features[rows])
            node_errors[name] = reply
        predicted_classes = self.state.predicted_classes.copy()
        predicted_classes[rows] = self._ensemble.predict(node_errors).errors.argmin(axis=1)
        self.state = self.state._replace(predicted_classes=predicted_classes)
