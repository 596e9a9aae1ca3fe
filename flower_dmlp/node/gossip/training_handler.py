"""Handles the requests of one gossip training on a node: alignment, rounds, checkpoints and the finished model."""

from collections.abc import Callable, Collection
from functools import cached_property

import numpy as np
from pydantic import BaseModel

from flower_base.crypto.secure_channel import SecureChannel
from flower_base.errors import RemoteSafeError
from flower_base.node.identity import NodeIdentity
from flower_base.node.runtime import use_single_blas_thread
from flower_base.protocol.messages import EmptyReply
from flower_base.protocol.serialization import ProtocolMessage, decode, encode
from flower_base.storage.audit_log import SERVER_PEER, Disclosure
from flower_base.storage.store import Record
from flower_dmlp import messages
from flower_dmlp.node.alignment import AlignedSamples, SampleAligner
from flower_dmlp.node.channel import create_channel
from flower_dmlp.node.gossip.checkpoints import CheckpointMetadata, migrate_checkpoint_arrays
from flower_dmlp.node.gossip.learner import GossipLearner
from flower_dmlp.node.gossip.trained_model import GossipModel, OutputSummary
from flower_dmlp.node.gossip.training_set import TrainingSet
from flower_dmlp.node.job_handler import (
    BLINDED_IDS,
    ID_FINGERPRINT,
    INTERSECTION_TAGS,
    create_disclosure,
    create_out_of_order_error,
)
from flower_dmlp.node.model_records import ReferenceRows
from flower_dmlp.node.peer_consent import record_peer_set, require_gossip_consent, require_min_peers
from flower_dmlp.owner import Owner
from flower_dmlp.preprocessing.arrays import NamedArrays
from flower_dmlp.rows import MAX_SAMPLE_ROWS, Rows, compute_checksum, require_same_checksum, subsample_evenly

_HANDLER_STATE_KEY = "handler_state"


class PeerVector(ProtocolMessage):
    """A node's quantized estimate, which is encrypted for its peer."""

    values: np.ndarray


class HandlerState(BaseModel):
    """A node's progress in the protocol."""

    aligned_samples: AlignedSamples | None = None
    data_checksum: int | None = None  # Set when the learner is first built.
    membership_version: int = 0  # The server raises it when it removes a node.
    round: int = 0
    peer: str | None = None  # The peer of `round`, until its vector has been averaged.
    last_averaged_round: int = 0
    last_reply: messages.StepReply | None = None
    last_recipient: str | None = None  # The peer that can decrypt `last_reply`.


class _Snapshot(ProtocolMessage):
    state: HandlerState


class GossipTrainingHandler:
    """The `JobHandler` of one attempt at one gossip training."""

    def __init__(
        self, request: messages.BeginGossipRequest, identity: NodeIdentity, owner: Owner, load_data: Callable[[], Rows]
    ) -> None:
        require_gossip_consent(request, identity.name, owner, has_labels=load_data().y is not None)
        self.request = request
        self.identity = identity
        self.owner = owner
        self.channel = create_channel(identity, request)
        self.state = HandlerState()
        self._load_data = load_data
        self._is_leader = identity.name == request.leader

    def handle_request(self, request: ProtocolMessage) -> ProtocolMessage:
        match request:
            case messages.BeginGossipRequest():
                return self._create_fingerprint()
            case messages.AlignmentRequest():
                return self._lead_alignment(request)
            case messages.IntersectRequest() if self.state.data_checksum is None:
                ciphertext = self._create_aligner().answer_intersection(request.ciphertext)
                return messages.EncryptedReply(ciphertext=ciphertext)
            case messages.StartRequest() if not self.state.round:
                self._start_training(request)
                return EmptyReply()
            case messages.StepRequest():
                return self.step(request)
            case messages.FinishRequest():
                return self._finish_training(request)
        raise create_out_of_order_error()

    def describe_disclosure(self, request: ProtocolMessage, reply: ProtocolMessage) -> Disclosure:
        aligned = self.state.aligned_samples
        row_count = len(aligned.row_indices) if aligned else 0
        leader = self.request.leader
        match request, reply:
            case messages.BeginGossipRequest(), messages.EncryptedReply(ciphertext=ciphertext) if ciphertext:
                return create_disclosure(ID_FINGERPRINT, [leader])
            case messages.IntersectRequest(), _:
                return create_disclosure(INTERSECTION_TAGS, [leader], self._create_aligner().id_matcher.row_count)
            case _, messages.AlignmentReply(queries=queries) if queries:
                return create_disclosure(BLINDED_IDS, queries, self._create_aligner().id_matcher.row_count)
            case _, messages.AlignmentReply(ciphertexts=recipients):
                return create_disclosure(self._describe_alignment(recipients), [SERVER_PEER, *recipients], row_count)
            case messages.StepRequest(peer=peer), _ if peer:
                description = "its estimate for each row; losses to the server"
                return create_disclosure(description, [peer, SERVER_PEER], row_count)
            case messages.StepRequest(), _:
                return Disclosure(description="losses")
            case messages.FinishRequest(model_id=model_id), _:
                return Disclosure(description="losses, scores and its mean output", model_id=model_id)
        return Disclosure()

    def get_state(self) -> NamedArrays:
        arrays = {} if self.state.data_checksum is None else self.learner.get_state()
        return arrays | {_HANDLER_STATE_KEY: np.frombuffer(encode(_Snapshot(state=self.state)), np.uint8)}

    def set_state(self, state: NamedArrays) -> None:
        self.state = decode(state[_HANDLER_STATE_KEY].tobytes(), [_Snapshot]).state
        if self.state.data_checksum is not None:
            self.learner.set_state(state)

    @cached_property
    def learner(self) -> GossipLearner:
        """The learner, which each process builds from the data on first use."""
        aligned = self._get_aligned_samples()
        x = self._load_data().take_features(aligned.row_indices)
        checksum = compute_checksum(x, aligned.compute_digest())
        if self.state.data_checksum not in (None, checksum):
            raise RemoteSafeError("The node's data changed during the run. Keep it unchanged, and run the job again.")
        data = TrainingSet.from_data(
            self.request.config,
            x,
            aligned.labels.values,
            len(aligned.labels.classes),
            module=self.owner.module,
            hidden=self.owner.hidden,
            row_weights=aligned.labels.weights,
            id_indices=aligned.id_indices,
            validation_mask=aligned.validation_mask,
        )
        self.state.data_checksum = checksum
        with use_single_blas_thread():
            return GossipLearner(self.request.config, data, len(self.request.peers.keys), self.identity.private_seed)

    def step(self, request: messages.StepRequest) -> messages.StepReply:
        """Average with the last peer, train for a round, and encrypt the vector for the next peer. It is idempotent."""
        state = self.state
        learner = self.learner
        if state.last_reply and (request.round, request.peer) == (state.round, state.last_recipient):
            return state.last_reply
        if request.round <= state.round or request.membership_version < state.membership_version:
            raise RemoteSafeError(f"The request is for a round that has passed: the node is at round {state.round}.")
        if request.membership_version > state.membership_version:
            require_min_peers(self.owner, request.node_count)
            learner.reset_offsets(request.node_count)
            state.membership_version = request.membership_version
            state.peer = None
        self._average_with_peer(request.peer_vector)
        if request.checkpoint_after is not None:
            self._save_checkpoint(request.round, request.checkpoint_after)
        # The matrix products are too small to gain from threads, and the thread count would change the rounding.
        with use_single_blas_thread():
            vector, report = learner.step(request.round, request.directive)
        context = (request.membership_version, request.round)
        peer = request.peer
        ciphertext = self._vector_channel.encrypt(PeerVector(values=vector), peer, context) if peer else b""
        state.round = request.round
        state.peer = state.last_recipient = peer
        state.last_reply = messages.StepReply(report=report, ciphertext=ciphertext)
        return state.last_reply

    @cached_property
    def _vector_channel(self) -> SecureChannel:
        """A vector reveals the labels, so only a peer that has them can decrypt it."""
        return create_channel(self.identity, self.request, self._get_aligned_samples().labels.compute_secret())

    def _create_aligner(self) -> SampleAligner:
        return SampleAligner(self._load_data(), self.owner, self.channel, self.request.leader, self.request.config)

    def _get_aligned_samples(self) -> AlignedSamples:
        if not self.state.aligned_samples:
            raise RemoteSafeError("The request arrived before the samples were aligned. Run the job again.")
        return self.state.aligned_samples

    def _create_fingerprint(self) -> messages.EncryptedReply:
        """Return the fingerprint of this node's ids, encrypted for the leader. The leader's own reply is empty."""
        if self._is_leader:
            return messages.EncryptedReply()
        has_labels = self._load_data().y is not None
        id_matcher = self._create_aligner().id_matcher
        fingerprint = id_matcher.create_fingerprint(self.request.leader_row_count, has_labels=has_labels)
        return messages.EncryptedReply(ciphertext=fingerprint)

    def _lead_alignment(self, request: messages.AlignmentRequest) -> messages.AlignmentReply:
        if not self._is_leader or self.state.data_checksum is not None:
            raise RemoteSafeError("Only the leader aligns the samples, and only before training starts.")
        reply, self.state.aligned_samples = self._create_aligner().lead_alignment(request)
        return reply

    def _describe_alignment(self, recipients: Collection[str]) -> str:
        """Return the audit log's description of the leader's final alignment reply to `recipients`."""
        aligned = self.state.aligned_samples
        label_recipients = sorted(set(recipients) & set(self.owner.share_labels_with))
        description = "counts of ids"
        if recipients:
            description += ", the common ids and a hash of their labels"
        if label_recipients:
            description += f"; their labels and weights to {', '.join(label_recipients)}"
        if aligned and aligned.validation_mask is not None:
            description += "; which are the validation rows"
        return description

    def _start_training(self, request: messages.StartRequest) -> None:
        """Build the learner, and restore the checkpoint that `request` names, if any."""
        if not self._is_leader and self.state.data_checksum is None:  # A retry must not replace the learner's rows.
            self.state.aligned_samples = self._create_aligner().accept_alignment(request.ciphertext)
        learner = self.learner
        if request.checkpoint_round:
            record = self.identity.store.load(self._get_checkpoint_name(request.checkpoint_round))
            assert self.state.data_checksum is not None
            stored_checksum = CheckpointMetadata.model_validate(record.meta).data_checksum
            require_same_checksum(stored_checksum, self.state.data_checksum)
            learner.set_state(migrate_checkpoint_arrays(record.arrays, learner.get_state()))

    def _get_checkpoint_name(self, round_number: int) -> str:
        return messages.get_checkpoint_name(self.request.training_id, round_number)

    def _save_checkpoint(self, round_number: int, previous_round: int) -> None:
        """Store the state before `round_number`. Keep `previous_round` too, until the server has recorded this one."""
        assert self.state.data_checksum is not None
        meta = CheckpointMetadata(data_checksum=self.state.data_checksum).model_dump()
        self.identity.store.save(self._get_checkpoint_name(round_number), Record(meta, self.learner.get_state()))
        self._delete_checkpoints(retained_rounds=[previous_round, round_number])

    def _delete_checkpoints(self, retained_rounds: Collection[int]) -> None:
        names = self.identity.store.list_names(messages.CHECKPOINT_PREFIX + self.request.training_id)
        for name in set(names) - set(map(self._get_checkpoint_name, retained_rounds)):
            self.identity.store.delete(name)

    def _average_with_peer(self, encrypted: messages.EncryptedVector | None) -> None:
        state = self.state
        # The server sends a vector again if the reply to the request that carried it was lost.
        if encrypted is None or encrypted.round == state.last_averaged_round:
            return
        if not state.peer:
            raise RemoteSafeError(f"The node received a vector for round {encrypted.round}, in which it had no peer.")
        context = (state.membership_version, state.round)
        vector = self._vector_channel.decrypt(encrypted.ciphertext, PeerVector, state.peer, context)
        self.learner.average_with_peer(vector.values, encrypted.momentum)
        state.last_averaged_round = state.round
        state.peer = None

    def _check_finish_request(self, request: messages.FinishRequest) -> None:
        nodes = set(request.nodes)
        if len(nodes) < len(request.nodes) or not {self.identity.name} <= nodes <= self.request.peers.keys.keys():
            raise RemoteSafeError("The model's nodes must be distinct nodes of this training, including this one.")
        require_min_peers(self.owner, len(nodes))
        if request.train_local_baseline and not self._is_leader:
            raise RemoteSafeError("Only the leader trains a local baseline.")

    def _finish_training(self, request: messages.FinishRequest) -> messages.FinishReply:
        """Store the best model so far and any local baseline, and report this node's contribution."""
        self._check_finish_request(request)
        self._average_with_peer(request.peer_vector)
        learner = self.learner
        aligned = self._get_aligned_samples()
        data = self._load_data()
        with use_single_blas_thread():
            model = learner.export_model(request.directive)
            summary = _summarize_outputs(learner, aligned.labels.values)
        trained_model = GossipModel.from_training(model, request.nodes, data, aligned, summary)
        # The peer set of a model that lost a node is recorded on its first use, since the run may still be resumed.
        if set(request.nodes) == set(self.request.peers.keys):
            record_peer_set(self.identity.store, request.nodes)
        trained_model.save(self.identity, request.model_id)
        if request.train_local_baseline:
            from flower_dmlp.node.gossip.local_baseline import train_local_baseline  # It imports the encrypted mode.

            with use_single_blas_thread():
                contribution = train_local_baseline(learner, data, aligned, self.identity, self.owner, request.model_id)
        else:
            contribution = learner.compute_contribution()
        return messages.FinishReply(contribution=contribution, mean_output=summary.mean.tolist())


def _summarize_outputs(learner: GossipLearner, labels: np.ndarray) -> OutputSummary:
    """Summarize the trained network's outputs, for predictions that lack a node or a column.

    The reference rows are a stratified sample of the evaluation rows. Their outputs come from the model before the
    refit, since a model is overconfident on the rows that it was trained on.
    """
    data = learner.data
    architecture = data.architecture
    y = labels[data.original_indices]
    all_rows = np.arange(data.row_count)
    evaluation_rows = all_rows[data.resample_rows(data.evaluation_rows, draws_per_row=1)]
    strata = [evaluation_rows]
    if architecture.n_classes:
        strata = [evaluation_rows[y[evaluation_rows] == label] for label in range(architecture.n_classes)]
    strata = [subsample_evenly(stratum, MAX_SAMPLE_ROWS // len(strata)) for stratum in strata]
    reference_rows = np.concatenate(strata)

    # The refit shifts and scales the outputs, so the reference outputs are matched to the final model's moments.
    sample_rows = subsample_evenly(all_rows, MAX_SAMPLE_ROWS)
    final_mean, final_std = _compute_mean_and_std(learner.compute_outputs(sample_rows, after_refit=True))
    best_mean, best_std = _compute_mean_and_std(learner.compute_outputs(sample_rows, after_refit=False))
    outputs = learner.compute_outputs(reference_rows, after_refit=False)
    outputs -= best_mean
    outputs *= final_std / (best_std + 1e-300)
    outputs += final_mean
    _, target_scale = architecture.target_scaling
    return OutputSummary(
        mean=architecture.to_target_units(final_mean)[0],
        standard_deviation=float(np.sqrt(np.square(final_std).mean())) * target_scale,
        reference=ReferenceRows(counts=[len(stratum) for stratum in strata], mean=y[reference_rows].mean()),
        reference_outputs=np.ascontiguousarray(architecture.to_target_units(outputs), np.float32),
        lower_bound=learner.estimate_lower_bound(),
    )


def _compute_mean_and_std(outputs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the (outputs, 1) means and standard deviations of `outputs`, which is centered in place."""
    mean = outputs.mean(axis=1, keepdims=True, dtype=np.float64)
    outputs -= mean
    return mean, np.sqrt(np.vecdot(outputs, outputs, dtype=np.float64) / outputs.shape[1])[:, None]
