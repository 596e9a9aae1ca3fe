"""A node's side of a prediction with a gossip model: its outputs enter a secure aggregation."""

import logging
import math
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from itertools import compress, repeat

import numpy as np

from flower_base.crypto.keys import compute_digest
from flower_base.crypto.secure_aggregation import mask_outputs, sum_masked_outputs
from flower_base.crypto.secure_channel import MessageContext
from flower_base.errors import RemoteSafeError
from flower_base.evaluation.calibration import Calibration, compute_negative_log_likelihood
from flower_base.files.schema import Schema
from flower_base.node.identity import NodeIdentity
from flower_base.protocol.serialization import ProtocolMessage, encode
from flower_base.storage.audit_log import SERVER_PEER, Disclosure
from flower_dmlp import messages as m
from flower_dmlp.ids import IdIndex
from flower_dmlp.match_rate import MatchRateMonitor
from flower_dmlp.models.head import predict_from_mean_outputs
from flower_dmlp.node import job_handler
from flower_dmlp.node.channel import create_channel
from flower_dmlp.node.data_profile import ColumnModel, DataProfile
from flower_dmlp.node.gossip.trained_model import GossipModel
from flower_dmlp.node.id_matching import IdMatcher
from flower_dmlp.node.peer_consent import record_peer_set, require_min_peers, require_peer_consent
from flower_dmlp.node.validation import evaluate_test_rows
from flower_dmlp.owner import Owner
from flower_dmlp.rows import Rows, group_rows_by_id, split_into_batches

log = logging.getLogger(__name__)

_BATCH_ROWS = 2**15  # Bounds the memory of the encoded inputs.


class GossipPredictionHandler:
    """Applies a stored model to the rows from `load_rows`. With `is_serving`, it computes all outputs in advance."""

    def __init__(
        self,
        request: m.OpenGossipModelRequest,
        identity: NodeIdentity,
        owner: Owner,
        load_rows: Callable[[Schema], Rows],
        *,
        is_serving: bool,
    ) -> None:
        self.request = request
        self.identity = identity
        self.owner = owner
        self.trained_model = GossipModel.load(identity, request.model_id, owner.module)
        self.channel = create_channel(identity, request, self.trained_model.label_secret)
        self.model = self.trained_model.model
        self.metadata = self.trained_model.metadata
        self.schema = self.trained_model.schema
        self.data = load_rows(self.schema)
        target_mean, target_scale = self.model.architecture.target_scaling
        self._exponent = math.frexp(abs(target_mean) + target_scale)[1]
        self._min_nodes = owner.min_peers + 1 if owner.allow_missing else len(self.metadata.nodes)
        self._is_serving = is_serving
        self._cached_outputs: np.ndarray | None = None
        # At the leader, the sorted indices of the test rows that every peer has. Rows with ids are listed first.
        self._common_test_rows = np.arange(len(self.data) if request.use_test_data and self.data.ids is None else 0)

    def handle_request(self, request: ProtocolMessage) -> ProtocolMessage:
        match request:
            case m.OpenGossipModelRequest():
                return self._open()
            case m.FingerprintRequest():
                fingerprint = self._id_matcher.create_fingerprint(request.leader_row_count, min_nodes=self._min_nodes)
                return m.EncryptedReply(ciphertext=fingerprint)
            case m.IntersectRequest():
                return m.EncryptedReply(ciphertext=self._id_matcher.answer_intersection(request.ciphertext))
            case m.ListRowsRequest():
                return self._list_rows(request)
            case m.FindIdsRequest():
                return m.FindIdsReply(membership=[bool(self._id_index.get_rows(id_)) for id_ in request.ids])
            case m.MaskedOutputsRequest() if self.request.use_test_data:
                return self._encrypt_test_outputs(request)
            case m.MaskedOutputsRequest():
                return self._compute_masked_outputs(request)
            case m.CalibrateRequest():
                return self._calibrate(request)
            case m.ReferenceOutputsRequest(nodes=nodes):
                outputs = self._mask_reference_outputs(nodes)
                return m.EncryptedReply(ciphertext=self.channel.encrypt(outputs, nodes[0], tuple(nodes)))
            case m.EvaluateRequest():
                return self._evaluate(request)
        raise job_handler.create_out_of_order_error()

    def describe_disclosure(self, request: ProtocolMessage, reply: ProtocolMessage) -> Disclosure:
        def disclose(description: str, row_count: int = 0, peers: Iterable[str] = (SERVER_PEER,)) -> Disclosure:
            return job_handler.create_disclosure(description, peers, row_count, self.request.model_id)

        match request, reply:
            case _, m.OpenGossipModelReply(ids=ids):
                return disclose("the classes, and which of any named ids it has", len(ids))
            case m.FingerprintRequest(), _:
                return disclose(job_handler.ID_FINGERPRINT, peers=[self.request.leader])
            case m.IntersectRequest(), _:
                return disclose(job_handler.INTERSECTION_TAGS, self._id_matcher.row_count, [self.request.leader])
            case _, m.ListRowsReply(queries=queries) if queries:
                return disclose(job_handler.BLINDED_IDS, self._id_matcher.row_count, queries)
            case _, m.ListRowsReply(ids=ids):
                return disclose("the ids to predict, and who has each", len(ids))
            case _, m.FindIdsReply(membership=membership):
                return disclose("which of the named ids it has", len(membership))
            case _, m.MaskedOutputsReply(values=values):
                return disclose("masked outputs", len(values))
            case m.MaskedOutputsRequest(ids=ids, start=start, stop=stop), _:
                return disclose("masked outputs", len(ids or range(start, stop)), [self.request.leader])
            case m.CalibrateRequest(), _:
                return disclose("a calibration")
            case m.ReferenceOutputsRequest(nodes=nodes), _:
                row_count = len(self.trained_model.reference_outputs)
                return disclose("masked outputs for validation rows", row_count, nodes[:1])
            case _, m.EvaluateReply() as scores:
                return job_handler.describe_evaluation(scores)
        return Disclosure()

    def get_state(self) -> dict[str, np.ndarray]:
        return {"checksum": self.data.checksum, "common_test_rows": self._common_test_rows}

    def set_state(self, state: dict[str, np.ndarray]) -> None:
        self.data.require_unchanged(state["checksum"])  # Other rows under the same masks would reveal the difference.
        self._common_test_rows = state["common_test_rows"]

    @property
    def profiled_model(self) -> tuple[DataProfile, ColumnModel]:
        """The statistics of the training rows, and the model that reads those columns."""
        return self.metadata.data_profile, self.model

    def replace_rows(self, data: Rows) -> None:
        """Replace the prediction data by `data`, whose rows must all be readable. For a querier's own node."""
        self.data = data
        self._cached_outputs = None
        self._id_index = IdIndex(group_rows_by_id(data.ids or ()))

    def get_row_indices(self, ids: Sequence[str], occurrences: Iterable[int]) -> np.ndarray:
        """Return the row of each of `ids`, or -1. Where an id has several rows, `occurrences` selects one."""
        candidates = (self._id_index.get_rows(id_) or [-1] for id_ in ids)
        return np.array([rows[index % len(rows)] for rows, index in zip(candidates, occurrences, strict=False)], int)

    @property
    def _rows_by_id(self) -> dict[str, list[int]]:
        return self._id_index.rows_by_id

    @property
    def _training_match_rate(self) -> float:
        is_tested = self.identity.name == self.request.leader and not self.owner.allow_drift
        return self.metadata.data_profile.match_rate if is_tested else 0.0

    @cached_property
    def _id_index(self) -> IdIndex:
        """The row indices of each id. An id with an unreadable row is left out, so it counts as missing."""
        if self.data.ids is None:
            return IdIndex({})
        readable_mask = self.metadata.data_profile.find_scorable_rows(self.model, self.data.x)
        rows_by_id = group_rows_by_id(self.data.ids)
        if readable_mask.all():
            return IdIndex(rows_by_id)
        return IdIndex({id_: rows for id_, rows in rows_by_id.items() if readable_mask[rows].all()})

    @cached_property
    def _id_matcher(self) -> IdMatcher:
        self._check_nodes(list(self.request.peers.keys))
        return IdMatcher(sorted(self._rows_by_id), len(self._rows_by_id), self.channel, self.request.leader)

    def _open(self) -> m.OpenGossipModelReply:
        """Check the prediction data, and report which of the requested ids it has. Other ids are not disclosed."""
        data = self.data
        require_peer_consent(self.identity, self.owner, self.metadata.nodes)
        if self.identity.name != self.request.leader:
            data.require_distinct_ids()
        self.metadata.data_profile.check_drift(self.model, data, self.owner)
        data.warn_of_case_variants()
        record_peer_set(self.identity.store, self.metadata.nodes)
        row_count = len(data if data.ids is None else self._rows_by_id)
        if self._is_serving and len(data):
            batches = split_into_batches(len(data), _BATCH_ROWS)
            outputs = [self.model.compute_outputs(data.take_features(batch)) for batch in batches]
            self._cached_outputs = np.concatenate(outputs)
        return m.OpenGossipModelReply(
            row_count=row_count if self.request.ids is None else 0,
            has_ids=data.ids is not None,
            ids=[id_ for id_ in sorted(set(self.request.ids or ())) for _ in self._id_index.get_rows(id_)],
            nodes=self.metadata.nodes,
            classes=self.metadata.classes,
            class_priors=self.metadata.class_priors,
            exponent=self._exponent,
            min_nodes=self._min_nodes,
            match_rate=self._training_match_rate,
            lower_bound=self.metadata.lower_bound,
        )

    def _list_rows(self, request: m.ListRowsRequest) -> m.ListRowsReply:
        """At the leader, list the ids to predict and the peers that have each.

        A sole label holder is the querier, so all its ids are listed. Any other node lists only predictable ids.
        """
        if self.identity.name != self.request.leader:
            raise RemoteSafeError(f"Only the leader, {self.request.leader}, lists the rows. Run the job again.")
        if queries := self._id_matcher.create_queries(request):
            return m.ListRowsReply(queries=queries)
        membership = self._id_matcher.compute_membership(request)
        if self.request.use_test_data:
            common_ids = compress(sorted(self._rows_by_id), membership.all(axis=1))
            self._common_test_rows = np.array(sorted(row for id_ in common_ids for row in self._rows_by_id[id_]), int)
        fingerprints = self._id_matcher.decrypt_fingerprints(request)
        if not self.request.use_test_data:  # The server cannot test ids that are left out of the list.
            monitor = MatchRateMonitor(dict.fromkeys(fingerprints, self._training_match_rate))
            monitor.add_batch(sorted(self._rows_by_id), dict(zip(fingerprints, membership.T, strict=True)))
            if problem := monitor.describe_problem(self.identity.name):
                raise RemoteSafeError(problem)
        min_nodes = [max(fingerprint.min_nodes, request.min_nodes[peer]) for peer, fingerprint in fingerprints.items()]
        peer_min_nodes = membership * np.array(min_nodes)
        local_min_nodes = max(self._min_nodes, request.min_nodes[self.identity.name])
        is_listed = membership.sum(axis=1) + 1 >= peer_min_nodes.max(axis=1, initial=local_min_nodes)
        is_listed |= self.metadata.is_sole_label_holder and request.is_training_leader
        if omitted_count := len(is_listed) - is_listed.sum():
            log.info("%d ids are left out of the prediction, since peers lack them.", omitted_count)
        row_counts = {id_: len(self._rows_by_id[id_]) for id_ in compress(sorted(self._rows_by_id), is_listed)}
        ids = [id_ for id_, row_count in row_counts.items() for _ in range(row_count)]
        return m.ListRowsReply(ids=ids, membership=membership[is_listed].repeat(list(row_counts.values()), axis=0))

    def _compute_masked_outputs(self, request: m.MaskedOutputsRequest) -> m.MaskedOutputsReply:
        self._check_nodes(request.nodes)
        rows = self._select_rows(request)
        if self._cached_outputs is not None:
            return self._mask(self._cached_outputs[rows], request)
        return self._mask(self.model.compute_outputs(self.data.take_features(rows)), request)

    def _encrypt_test_outputs(self, request: m.MaskedOutputsRequest) -> m.EncryptedReply:
        """Encrypt this node's term for the leader, so that the server can neither complete the sum nor shift it."""
        if self.identity.name == self.request.leader:
            raise RemoteSafeError("The leader discloses no outputs for its test rows.")
        outputs = self._compute_masked_outputs(request)
        return m.EncryptedReply(ciphertext=self.channel.encrypt(outputs, self.request.leader, _create_context(request)))

    def _evaluate(self, request: m.EvaluateRequest) -> m.EvaluateReply:
        """At the leader, add its term to those of all other nodes, and score the predictions for its test rows."""
        outputs_request = request.outputs_request
        if not (self.request.use_test_data and outputs_request and self.identity.name == self.request.leader):
            raise job_handler.create_out_of_order_error()
        metadata = self.metadata
        row_indices = np.arange(len(self.data))[self._select_rows(outputs_request)]
        if not np.array_equal(np.sort(row_indices), self._common_test_rows):
            raise RemoteSafeError("The node scores only all common test rows at once: fewer would reveal their labels.")
        terms = [self._compute_masked_outputs(outputs_request)]
        context = _create_context(outputs_request)
        for peer in set(outputs_request.nodes) - {self.identity.name}:
            terms.append(self.channel.decrypt(request.ciphertexts.get(peer, b""), m.MaskedOutputsReply, peer, context))
        total = sum_masked_outputs([term.values for term in terms], self._exponent)
        values = predict_from_mean_outputs(total / len(metadata.nodes), request.config, len(metadata.classes))
        if metadata.lower_bound:
            values = metadata.lower_bound.apply(values)
        return evaluate_test_rows(self.data, row_indices, values, metadata.classes)

    def _calibrate(self, request: m.CalibrateRequest) -> m.CalibrateReply:
        """Calibrate the predictions of a subset of the nodes on the reference rows.

        The probability at an absent node's mean output is not the mean probability: it understates a rare class, and
        ignores what the other columns imply about the absent ones. A node fits the correction, and not the server,
        since that takes the labels of the reference rows.
        """
        metadata = self.metadata
        nodes = request.nodes
        terms = [self._mask_reference_outputs(nodes)]
        if metadata.reference is None:
            return m.CalibrateReply()
        for peer in nodes[1:]:
            terms.append(self.channel.decrypt(request.ciphertexts[peer], m.MaskedOutputsReply, peer, tuple(nodes)))
        total = sum_masked_outputs([term.values for term in terms], self._exponent) + request.imputed_output
        values = predict_from_mean_outputs(total / len(metadata.nodes), request.config, len(metadata.classes))
        if metadata.lower_bound:
            return m.CalibrateReply(bias=[metadata.lower_bound.compute_bias(values, metadata.reference.mean)])
        if not metadata.class_priors:
            return m.CalibrateReply(bias=[metadata.reference.mean - values.mean()])
        class_counts = metadata.reference.counts
        y = np.arange(len(metadata.class_priors)).repeat(class_counts)
        weights = (len(y) * np.array(metadata.class_priors) / np.maximum(class_counts, 1))[y]
        calibration = Calibration(1.0).fit(compute_negative_log_likelihood(values), y, weights)
        return m.CalibrateReply(temperature=calibration.temperature, bias=np.asarray(calibration.bias).tolist())

    def _mask_reference_outputs(self, nodes: list[str]) -> m.MaskedOutputsReply:
        self._check_nodes(nodes, is_calibration=True)
        outputs = self.trained_model.reference_outputs.astype(np.float64)
        return self._mask(outputs, m.ReferenceOutputsRequest(nodes=nodes))

    def _check_nodes(self, node_names: list[str], *, is_calibration: bool = False) -> None:
        """Raise `RemoteSafeError` unless the owner allows a sum over `node_names`."""
        nodes = set(node_names)
        if self.identity.name not in nodes or not nodes <= set(self.metadata.nodes):
            raise RemoteSafeError("The requested nodes are not those of the model. Run the job again.")
        if (is_calibration or len(nodes) < len(self.metadata.nodes)) and not self.owner.allow_missing:
            raise RemoteSafeError(
                "The node answers only with all of its peers. To consent to fewer, start it with --allow-missing, or "
                "pass `Owner(allow_missing=True)`."
            )
        require_min_peers(self.owner, len(nodes))

    def _mask(
        self, outputs: np.ndarray, request: m.MaskedOutputsRequest | m.ReferenceOutputsRequest
    ) -> m.MaskedOutputsReply:
        nodes = sorted(set(request.nodes))
        request_digest = compute_digest(self.request.model_id.encode(), encode(request))
        return m.MaskedOutputsReply(values=mask_outputs(outputs, self._exponent, self.channel, nodes, request_digest))

    def _select_rows(self, request: m.MaskedOutputsRequest) -> np.ndarray | slice:
        if request.ids and all(map(self._id_index.get_rows, request.ids)):
            return self.get_row_indices(request.ids, request.occurrences or repeat(0))
        if self.data.ids is None and request.ids is None and request.start < request.stop <= len(self.data):
            return slice(request.start, request.stop)
        raise RemoteSafeError("The request names rows that are not in the node's prediction data.")


def _create_context(request: m.MaskedOutputsRequest) -> MessageContext:
    """Return the context under which a reply to `request` decrypts, and no reply to another request does."""
    return (compute_digest(encode(request)).hex(),)
