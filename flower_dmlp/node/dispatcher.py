"""A DMLP node: authenticates each job's peers, creates the job's handler, and passes requests to it."""

import logging
from collections.abc import Callable
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, get_args

import numpy as np
from pydantic import BaseModel

from flower_base.crypto.keys import compute_digest, compute_participants_fingerprint
from flower_base.errors import RemoteSafeError
from flower_base.files.schema import Schema
from flower_base.node.dataset_adapters import is_dataset, unpack_dataset
from flower_base.node.identity import NodeIdentity
from flower_base.node.readiness import find_query_budget
from flower_base.protocol.messages import SERVE_PURPOSE, EmptyReply
from flower_base.protocol.progress import report_progress
from flower_base.protocol.serialization import ProtocolMessage, decode, encode
from flower_base.storage.audit_log import Disclosure
from flower_base.storage.query_budget import QueryBudget
from flower_base.storage.store import Record
from flower_dmlp import messages as m
from flower_dmlp.node.channel import OpeningRequest, TrainingRequest
from flower_dmlp.node.gossip.prediction_handler import GossipPredictionHandler
from flower_dmlp.node.gossip.training_handler import GossipTrainingHandler
from flower_dmlp.node.job_handler import JobHandler, create_out_of_order_error
from flower_dmlp.node.model_commits import apply_commit, mark_pending
from flower_dmlp.node.model_records import add_prefix, select_prefixed
from flower_dmlp.node.peer_consent import require_min_peers, require_peer_consent
from flower_dmlp.owner import Owner
from flower_dmlp.rows import Rows

if TYPE_CHECKING:
    from flower_dmlp.node.encrypted.factory import EncryptedHandlerFactory

log = logging.getLogger(__name__)


class _JobState(BaseModel):
    """What a node knows of the current job, besides its handler. Bytes are hexadecimal, as a snapshot is JSON."""

    nonce: str = ""
    is_serving: bool = False
    is_training: bool = False
    used_tokens: set[str] = set()
    retryable_digest: str | None = None  # The digest of the opening request, until a later request arrives.


class DmlpNode:
    """One party of a DMLP federation.

    Each loader returns what `Rows.from_loader_result` accepts. `load_offer` returns the rows that may be predicted,
    and is passed the schema with which training read the columns.
    """

    method = m.METHOD
    request_types: tuple[type[ProtocolMessage], ...] = (
        *get_args(OpeningRequest),
        m.AlignmentRequest,
        m.CalibrateRequest,
        m.CommitRequest,
        m.EvaluateRequest,
        m.FindIdsRequest,
        m.FingerprintRequest,
        m.FinishRequest,
        m.IntersectRequest,
        m.ListRowsRequest,
        m.LookupRequest,
        m.MaskedOutputsRequest,
        m.ReferenceOutputsRequest,
        m.RelayRequest,
        m.StartRequest,
        m.StepRequest,
    )

    def __init__(
        self,
        identity: NodeIdentity,
        load_data: Callable[[], Any] | None = None,
        load_offer: Callable[[Schema], Any] | None = None,
        owner: Owner | None = None,
        load_test: Callable[[], Any] | None = None,
    ) -> None:
        self.identity = identity
        self.owner = owner or Owner()
        self._load_training_data = load_data
        self._load_prediction_data = load_offer
        self._load_test_data = load_test
        self._job = _JobState()
        self._training_rows: Rows | None = None
        self._handler: JobHandler | None = None

    def get_handler[H: JobHandler](self, handler_type: type[H]) -> H:
        """Return the current job's handler, for code in the same process that knows its `handler_type`."""
        if not isinstance(self._handler, handler_type):
            raise TypeError(f"The node's handler is {type(self._handler).__name__}, not {handler_type.__name__}.")
        return self._handler

    def start_job(self, nonce: bytes, purpose: str) -> m.NodeMetadata:
        self._job = _JobState(
            nonce=nonce.hex(), is_serving=purpose == SERVE_PURPOSE, is_training=purpose == m.TRAIN_PURPOSE
        )
        self._training_rows = None
        self._handler = None
        if purpose != m.TRAIN_PURPOSE:
            return m.NodeMetadata()
        data = self._get_training_rows()
        return m.NodeMetadata(
            row_count=len(data.unique_ids or data),
            has_repeated_ids=data.has_repeated_ids,
            has_custom_split=data.has_custom_split,
            has_ids=data.ids is not None,
            has_labels=data.y is not None,
            shares_labels_with=list(self.owner.share_labels_with),
            accepts_labels_from=list(self.owner.accept_labels_from),
            has_test_data=self._load_test_data is not None,
            checkpoints=self.identity.store.list_names(m.CHECKPOINT_PREFIX),
        )

    def handle_request(self, request: ProtocolMessage) -> ProtocolMessage:
        # Progress extends the server's timeout. Only a round of gossip can go on without a slow node.
        if not isinstance(request, m.StepRequest):
            report_progress("Working")
        if isinstance(request, OpeningRequest):
            return self._open_job(request)
        if isinstance(request, m.CommitRequest) and self._job.is_training:
            self._job.retryable_digest = None
            apply_commit(self.identity, request)
            return EmptyReply()
        if self._handler is None:
            raise create_out_of_order_error()
        self._job.retryable_digest = None
        if isinstance(request, m.FinishRequest) and isinstance(self._handler, GossipTrainingHandler):
            mark_pending(self.identity.store, request.model_id)
        return self._handler.handle_request(request)

    def describe_disclosure(self, request: ProtocolMessage, reply: ProtocolMessage) -> Disclosure:
        return self._handler.describe_disclosure(request, reply) if self._handler else Disclosure()

    def get_query_budget(self) -> QueryBudget | None:
        """Implement `QueryBudgetProvider`."""
        return find_query_budget(self._handler)

    def get_state(self) -> Record:
        arrays = {}
        if self._handler:
            arrays = add_prefix("handler", self._handler.get_state())
            arrays["request"] = np.frombuffer(encode(self._handler.request), np.uint8)
        return Record(self._job.model_dump(mode="json"), arrays)

    def set_state(self, state: Record) -> None:
        self._job = _JobState.model_validate(state.meta)
        if "request" not in state.arrays:
            self._handler = None
            return
        request = decode(state.arrays["request"].tobytes(), get_args(OpeningRequest))
        # A handler of the same request is reused, so that this process encodes the data only once.
        if self._handler is None or self._handler.request != request:
            self._handler = self._create_handler(request)
        self._handler.set_state(select_prefixed("handler", state.arrays))

    def _open_job(self, request: OpeningRequest) -> ProtocolMessage:
        """Check the peers of `request`, and install a new handler if it accepts the job."""
        peer_keys = request.peers.keys
        # A label holder's outputs never reach the server, so it may predict with every passive party absent.
        if not isinstance(request, m.OpenEncryptedModelRequest):
            require_min_peers(self.owner, len(peer_keys))
        self.identity.verify_peer_keys(request.peers, bytes.fromhex(self._job.nonce))
        self._consume_token(request)
        if isinstance(request, TrainingRequest) and self.identity.store.is_persistent:
            log.info("Training with %s; roster %s.", ", ".join(peer_keys), compute_participants_fingerprint(peer_keys))
        if isinstance(request, m.BeginGossipRequest):
            require_peer_consent(self.identity, self.owner, peer_keys)
        self._handler = None
        handler = self._create_handler(request)
        if isinstance(request, m.BeginEncryptedRequest):  # A resumed label holder may store the model at once.
            mark_pending(self.identity.store, request.model_id)
        reply = handler.handle_request(request)
        self._handler = handler
        return reply

    def _consume_token(self, request: OpeningRequest) -> None:
        """Reject a used token, unless `request` is a retry. A new handler would reuse its channel keys and masks."""
        token = request.peers.token.hex()
        digest = compute_digest(encode(request)).hex()
        if token in self._job.used_tokens and digest != self._job.retryable_digest:
            raise RemoteSafeError("The request that opens the job is replayed: its token was used. Run the job again.")
        self._job.used_tokens.add(token)
        self._job.retryable_digest = digest

    def _create_handler(self, request: OpeningRequest) -> JobHandler:
        identity = self.identity
        if isinstance(request, m.BeginGossipRequest):
            return GossipTrainingHandler(request, identity, self.owner, self._get_training_rows)
        if isinstance(request, m.BeginEncryptedRequest):
            return self._encrypted.create_training_handler(request, identity, self.owner, self._get_training_rows)
        load_rows = partial(self._load_prediction_rows, use_test_data=request.use_test_data)
        if isinstance(request, m.OpenGossipModelRequest):
            return GossipPredictionHandler(request, identity, self.owner, load_rows, is_serving=self._job.is_serving)
        return self._encrypted.create_prediction_handler(
            request, identity, self.owner, load_rows, is_serving=self._job.is_serving
        )

    @cached_property
    def _encrypted(self) -> EncryptedHandlerFactory:
        from flower_dmlp.node.encrypted.factory import EncryptedHandlerFactory  # Gossip does not need SEAL.

        return EncryptedHandlerFactory()

    def _get_training_rows(self) -> Rows:
        """Return the training rows, which are loaded once for each job."""
        if self._training_rows is None:
            if not self._load_training_data:
                raise RemoteSafeError(f"`{self.identity.name}` has no training data. Start it with --data.")
            self._training_rows = _to_rows(self._load_training_data())
        return self._training_rows

    def _load_prediction_rows(self, schema: Schema, *, use_test_data: bool) -> Rows:
        if use_test_data and self._load_test_data:
            return _to_rows(self._load_test_data())
        if use_test_data or not self._load_prediction_data:
            raise RemoteSafeError("The node has no prediction data. Start it with --predict-data.")
        return _to_rows(self._load_prediction_data(schema))


def _to_rows(loader_result: Any) -> Rows:
    return Rows.from_loader_result(unpack_dataset(loader_result) if is_dataset(loader_result) else loader_result)
