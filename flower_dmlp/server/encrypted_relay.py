"""The encrypted mode on the server: relays ciphertexts between the label holder and the passive parties.

The label holder drives the exchange. Each of its replies is one chunk, with a ciphertext for some passive parties.
"""

import logging
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from flower_base.crypto.secure_channel import PeerKeys
from flower_base.errors import UserError
from flower_base.protocol.messages import PingReply, PingRequest
from flower_base.protocol.workflow import Job, NodeFailureError, Participants, Replies, Round, RoundKind, RoundMetrics
from flower_dmlp import messages as m
from flower_dmlp.messages import Phase, RelayReply, RelayRequest
from flower_dmlp.prediction import PREDICTION_FAILED, Prediction
from flower_dmlp.server.alignment import send_to_all
from flower_dmlp.server.commit import allocate_model_id
from flower_dmlp.server.records import TrainingRecord
from flower_dmlp.server.training_workflow import TrainingWorkflow

log = logging.getLogger(__name__)

_MAX_IDS = 8_000_000  # A node's part of the private set intersection must fit in one message.

_ACTIVITIES = {Phase.MATCHING: "Aligning rows", Phase.PRODUCTS: "Training", Phase.STORING: "Storing"}

type RelayRequests = dict[str, RelayRequest]
type RelayReplies = dict[str, RelayReply]


def _create_passive_requests(chunk: RelayReply, label_holder: str) -> RelayRequests:
    """Return the requests that deliver the ciphertexts of `chunk` to the passive parties."""
    return {
        name: RelayRequest(position=chunk.position, ciphertexts={label_holder: ciphertext})
        for name, ciphertext in chunk.ciphertexts.items()
    }


def _create_label_holder_request(chunk: RelayReply, replies: RelayReplies, label_holder: str) -> RelayRequest:
    """Return the request that delivers the passive parties' `replies` to `chunk`, and asks for the next chunk."""
    ciphertexts = {name: reply.ciphertexts.get(label_holder, b"") for name, reply in replies.items()}
    return RelayRequest(position=chunk.position, ciphertexts=ciphertexts)


class _PassivePartyRemovedError(Exception):
    """A passive party stayed absent, so the exchange must begin again without it."""


@dataclass
class EncryptedTrainingWorkflow(TrainingWorkflow):
    """Training in which the leader is the label holder, and does not disclose its labels."""

    validate_model: Callable[[str], None] | None
    _planned_rounds = 0

    def run(self) -> Job[TrainingRecord]:
        self.config.check_encrypted_mode_settings()
        for name, row_count in self._get_row_counts().items():
            if row_count > _MAX_IDS:
                raise UserError(f"{name} has {row_count:,} ids, but the encrypted mode allows {_MAX_IDS:,}. Use fewer.")
        model_id = None
        while not model_id:
            with suppress(_PassivePartyRemovedError):
                model_id = yield from self._train_with_current_nodes()

        rounds = self.completed_rounds
        training = self._create_record(
            model_id,
            row_count=self._get_row_counts()[self.leader],
            best_round=rounds,
            history=[{"round": index + 1} for index in range(rounds)],
        )
        training.is_encrypted = True
        commit = self._commit_model(training, is_finished=rounds == self._planned_rounds)
        try:
            if self.validate_model:
                self.validate_model(model_id)
        except UserError:
            yield from commit  # As for an accepted model, so that the passive parties cannot detect the rejection.
            raise
        training.save(self.store)
        yield from commit
        return training

    def _train_with_current_nodes(self) -> Job[str]:
        """Run the exchange until all nodes have stored the model, and return the model's id."""
        request = m.BeginEncryptedRequest(
            training_id=self.checkpoint.training_id,
            model_id=allocate_model_id(self.store),
            config=self.config,
            peers=PeerKeys.from_participants(self.participants, self.nodes),
            label_holder=self.leader,
            row_counts=self._get_row_counts(),
        )
        replies = yield from send_to_all(dict.fromkeys(self.nodes, request), RelayReply, "Preparing")
        self.checkpoint.round_number = m.ENCRYPTED_CHECKPOINT_ROUND
        self.checkpoint.save(self.store)
        chunk = replies[self.leader]
        self._planned_rounds = chunk.planned_rounds
        while True:
            replies = yield from self._send_to_passive_parties(chunk)
            if chunk.is_final:
                return request.model_id
            chunk = yield from self._send_to_label_holder(chunk, replies)

    def _send_to_passive_parties(self, chunk: RelayReply) -> Job[RelayReplies]:
        """Deliver `chunk`, report the end of a round, and return the passive parties' replies."""
        is_storing = chunk.position.phase is Phase.STORING
        self.completed_rounds = chunk.rounds if is_storing else max(chunk.rounds - 1, 0)
        requests = _create_passive_requests(chunk, self.leader)
        replies = yield from self._send_until_replied(requests, chunk, "train" if chunk.ends_round else "query")
        if replies and chunk.ends_round:
            yield RoundMetrics("train", chunk.rounds, {})  # Only the label holder knows the losses.
        return replies

    def _send_to_label_holder(self, chunk: RelayReply, passive_replies: RelayReplies) -> Job[RelayReply]:
        """Deliver the replies to `chunk` and any stop request, and return the next chunk."""
        request = _create_label_holder_request(chunk, passive_replies, self.leader)
        ends_training = bool(request.ciphertexts) and chunk.ends_round and chunk.rounds == self._planned_rounds
        while True:
            if self._stop_requested and _is_stoppable(chunk):
                if self._interrupted and not ends_training:
                    self._require_no_stored_model("The run was interrupted")
                request = request.model_copy(update={"stop": True})
            replies = yield from self._send_until_replied({self.leader: request}, chunk, "query")
            if replies:
                return replies[self.leader]

    def _send_until_replied(self, requests: RelayRequests, chunk: RelayReply, kind: RoundKind) -> Job[RelayReplies]:
        """Resend `requests` until every node has replied. Return no replies if the run is stopped first."""
        phase = chunk.position.phase
        results: RelayReplies = {}
        while pending := {name: request for name, request in requests.items() if name not in results}:
            replies = yield Round(
                pending,
                RelayReply,
                kind,
                is_stoppable=_is_stoppable(chunk) and not self._stop_requested,
                activity=_ACTIVITIES[phase],
                progress=(0, None) if phase is Phase.MATCHING else (self.completed_rounds, self._planned_rounds),
            )
            self._check_replies(replies)
            if not (replies.results or replies.failures):
                return {}
            if self._update_absence_counts(replies, required_node=self.leader):
                raise _PassivePartyRemovedError
            results |= replies.results
        return results


def _is_stoppable(chunk: RelayReply) -> bool:
    return chunk.position.phase is Phase.PRODUCTS and chunk.rounds > 0


def _require_id_budgets(open_replies: RelayReplies, label_holder: str) -> Job[None]:
    """Have each passive party whose budget is too small refuse the prediction, before any other is charged."""
    id_count = open_replies[label_holder].id_count
    requests = {
        name: PingRequest(query_count=id_count)
        for name, reply in open_replies.items()
        if reply.remaining_ids is not None and reply.remaining_ids < id_count
    }
    if requests:
        replies = yield Round(requests, PingReply)
        replies.require_all(PREDICTION_FAILED)


@dataclass
class EncryptedPredictor:
    """The `Predictor` of the encrypted mode, in which the label holder computes the predictions."""

    training: TrainingRecord
    participants: Participants[m.NodeMetadata]
    allow_missing: bool = False

    def __post_init__(self) -> None:
        self.excluded_nodes: Collection[str] = ()  # The passive parties that cannot answer a service's next lookup.
        self.present_nodes = [name for name in self.training.nodes if name in self.participants]
        if self.training.leader not in self.present_nodes:
            raise UserError(f"No row can be predicted without {self.training.leader}, which holds the model's key.")

    def predict(self, ids: list[str] | None, *, balanced: bool = False, explain: bool = False) -> Job[Prediction]:
        """Implement `Predictor`. The result has no rows unless the label holder shares its predictions."""
        shared = yield from self._run_prediction(ids, balanced=balanced, explain=explain)
        if not shared:
            return Prediction([], np.zeros(0), np.zeros(0, object), [], np.zeros(0), kept_by=self.training.leader)
        values = shared.values.copy()
        values[~shared.is_scored] = np.nan
        status = np.array(shared.status, object)
        return Prediction(shared.ids, values, status, shared.classes, np.array(shared.class_priors))

    def predict_test_data(self) -> Job[m.EvaluateRequest]:
        """Implement `Predictor`."""
        yield from self._run_prediction(None, use_test_data=True)
        return m.EvaluateRequest(config=self.training.config)

    def can_predict_without(self, names: Collection[str]) -> bool:
        """Return whether a prediction may go on without the nodes `names`."""
        return self.allow_missing and self.training.leader not in names

    def run_lookup(self) -> Job[None]:
        """In a service, after `predict`, look up the label holder's pending ids at the passive parties that answer."""
        label_holder = self.training.leader
        replies = yield Round({label_holder: m.LookupRequest()}, RelayReply)
        chunk = replies.require_all(PREDICTION_FAILED)[label_holder]
        requests = _create_passive_requests(chunk, label_holder)
        requests = {name: request for name, request in requests.items() if name not in self.excluded_nodes}
        replies = yield Round(requests, RelayReply, "evaluate", activity="Predicting")
        results = replies.results if self.allow_missing else replies.require_all(PREDICTION_FAILED)
        replies = yield Round({label_holder: _create_label_holder_request(chunk, results, label_holder)}, RelayReply)
        replies.require_all(PREDICTION_FAILED)

    def _run_prediction(
        self, ids: list[str] | None, *, balanced: bool = False, explain: bool = False, use_test_data: bool = False
    ) -> Job[m.SharedPrediction | None]:
        """Open the model, without failing passive parties if `allow_missing` is set, and run the exchange."""
        label_holder = self.training.leader
        while True:
            peers = PeerKeys.from_participants(self.participants, self.present_nodes)
            request = m.OpenEncryptedModelRequest(
                model_id=self.training.model_id, peers=peers, use_test_data=use_test_data
            )
            requests = dict.fromkeys(self.present_nodes, request)
            requests[label_holder] = request.model_copy(update={"ids": ids, "balanced": balanced, "explain": explain})
            replies = yield Round(requests, RelayReply, activity="Finding rows")
            try:
                yield from _require_id_budgets(replies.require_all(PREDICTION_FAILED), label_holder)
                return (yield from self._relay_chunks(replies)).prediction
            except NodeFailureError as error:
                if not self.can_predict_without(error.failures):
                    raise
                for name, failure in error.failures.items():
                    log.warning("Continuing without %s. %s", name, failure.reason)
                    self.present_nodes.remove(name)

    def _relay_chunks(self, replies: Replies[RelayReply]) -> Job[RelayReply]:
        """Run the exchange from the label holder's chunk in `replies`, and return its final chunk."""
        label_holder = self.training.leader
        while not (chunk := replies.require_all(PREDICTION_FAILED)[label_holder]).is_final:
            requests = _create_passive_requests(chunk, label_holder)
            replies = yield Round(requests, RelayReply, "evaluate", activity="Predicting")
            request = _create_label_holder_request(chunk, replies.require_all(PREDICTION_FAILED), label_holder)
            replies = yield Round({label_holder: request}, RelayReply)
        return chunk
