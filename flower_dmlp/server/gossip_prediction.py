"""Prediction with a gossip model: finds the nodes that have each row, and sums their outputs by secure aggregation."""

import logging
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from flower_base.crypto.secure_aggregation import sum_masked_outputs
from flower_base.crypto.secure_channel import PeerKeys
from flower_base.errors import UserError
from flower_base.evaluation.calibration import Calibration, compute_negative_log_likelihood
from flower_base.protocol.workflow import Job, Participants, Round
from flower_dmlp import messages as m
from flower_dmlp.match_rate import MatchRateMonitor
from flower_dmlp.models.head import OutputHead, correct_randomized_response, predict_from_mean_outputs
from flower_dmlp.models.lower_bound import LowerBound
from flower_dmlp.prediction import PREDICTION_FAILED, Prediction
from flower_dmlp.rows import group_rows_by_membership
from flower_dmlp.server.alignment import format_row_count_mismatch, match_ids, send_to_all
from flower_dmlp.server.records import TrainingRecord

log = logging.getLogger(__name__)

type Calibrator = Callable[[np.ndarray], np.ndarray]

# These two bound the sizes of a request's ids and of a reply's outputs.
_MAX_BATCH_ROWS = 100_000
_MAX_BATCH_VALUES = 2**21
_MIN_NODES_PER_SUM = 2  # The sum over a single node would disclose that node's outputs.


@dataclass(frozen=True)
class QueryRows:
    """The rows to predict."""

    ids: list[str] | None
    """An id is repeated for each of the leader's rows with that id. None if rows are matched by position."""
    occurrences: np.ndarray  # Each row's index among the leader's rows with the same id.
    membership: np.ndarray  # A mask of shape (rows, the model's nodes): which nodes have each row.

    def create_request(self, nodes: list[str], indices: np.ndarray) -> m.MaskedOutputsRequest:
        """Return the request to `nodes` for the rows at `indices`, which must be consecutive if there are no ids."""
        if self.ids is None:
            return m.MaskedOutputsRequest(nodes=nodes, start=int(indices[0]), stop=int(indices[-1]) + 1)
        occurrences = self.occurrences[indices].tolist() if self.occurrences.any() else []
        return m.MaskedOutputsRequest(nodes=nodes, ids=[self.ids[index] for index in indices], occurrences=occurrences)


@dataclass(frozen=True)
class GossipResult:
    """A prediction, with the rows and the output sums that it was computed from."""

    prediction: Prediction
    rows: QueryRows
    output_sums: np.ndarray


@dataclass
class GossipPredictor:
    """The `Predictor` of a gossip model. `predict` runs `open_model`, `find_rows` and `predict_rows`."""

    training: TrainingRecord
    participants: Participants[m.NodeMetadata]
    allow_missing: bool = False
    leader: str = field(init=False)  # The node that lists the rows and calibrates the predictions.
    match_monitor: MatchRateMonitor = field(init=False)  # Of the leader's ids among those that are predicted.
    excluded_nodes: Collection[str] = field(init=False, default=())  # Those that cannot answer a service's request.
    _open_replies: dict[str, m.OpenGossipModelReply] = field(init=False, default_factory=dict)
    _calibrators: dict[tuple[str, ...], Calibrator] = field(init=False, default_factory=dict)

    def predict(self, ids: list[str] | None, *, balanced: bool = False, explain: bool = False) -> Job[Prediction]:
        """Implement `Predictor`. No node writes an output file, so `balanced` and `explain` do not apply."""
        return (yield from self.open_and_predict(ids)).prediction

    def open_and_predict(self, ids: list[str] | None) -> Job[GossipResult]:
        """Predict `ids`, or by default the leader's rows, and return the intermediate results too."""
        yield from self.open_model(ids)
        rows = yield from self.find_rows(ids)
        result = yield from self.predict_rows(rows)
        if problem := self.match_monitor.describe_problem(self.leader):
            raise UserError(problem)
        if self._missing_nodes and np.isnan(result.output_sums).all():
            raise self._create_missing_nodes_error()
        if not len(result.output_sums) and ids is None:
            raise UserError("No id is in the prediction data of every node. Check that they format their ids alike.")
        return result

    def predict_test_data(self) -> Job[m.EvaluateRequest]:
        """Implement `Predictor`. The leader computes the sum: predictions and metrics would reveal its labels."""
        yield from self.open_model(None, use_test_data=True)
        rows = yield from self.find_rows(None)
        indices = np.flatnonzero(rows.membership.all(axis=1))
        if not len(indices):
            raise UserError("No id is in the test data of every node. Check that they format their ids alike.")
        request = rows.create_request(self.training.nodes, indices)
        peers = [name for name in self.training.nodes if name != self.training.leader]
        replies = yield Round(dict.fromkeys(peers, request), m.EncryptedReply, "evaluate", activity="Testing")
        ciphertexts = {name: reply.ciphertext for name, reply in replies.require_all(PREDICTION_FAILED).items()}
        return m.EvaluateRequest(outputs_request=request, ciphertexts=ciphertexts, config=self.training.config)

    def open_model(
        self, ids: list[str] | None, *, preferred_leader: str | None = None, use_test_data: bool = False
    ) -> Job[None]:
        """Have the nodes load the model, for `ids` or for the ids that the leader will list."""
        training = self.training
        nodes = [name for name in training.nodes if name in self.participants]
        while True:  # The request names the leader, so it is repeated if the leader fails.
            self.leader = next(name for name in (preferred_leader, training.leader, *nodes) if name and name in nodes)
            request = m.OpenGossipModelRequest(
                model_id=training.model_id,
                peers=PeerKeys.from_participants(self.participants, nodes),
                ids=ids,
                leader=self.leader,
                use_test_data=use_test_data,
            )
            replies = yield Round(dict.fromkeys(nodes, request), m.OpenGossipModelReply, activity="Finding rows")
            if not (self.allow_missing and len(replies.results) >= _MIN_NODES_PER_SUM):
                replies.require_all(PREDICTION_FAILED)
            for name, failure in replies.failures.items():
                log.warning("Continuing without %s. %s", name, failure.reason)
            self._open_replies = replies.results
            nodes = self.present_nodes
            if self.leader in nodes:
                break

        # A node's record of format 1 does not contain its model id, so the local models are compared as well.
        leader_reply = self._open_replies[self.leader]
        expected = (training.nodes, leader_reply.class_priors, leader_reply.exponent)
        if any((reply.nodes, reply.class_priors, reply.exponent) != expected for reply in self._open_replies.values()):
            raise UserError("The nodes' local models are not from one training run. Restore their stores from backups.")
        if self._missing_nodes and not self.can_predict_without(()):
            raise self._create_missing_nodes_error()
        self.match_monitor = MatchRateMonitor(dict.fromkeys(nodes, leader_reply.match_rate))

    @property
    def present_nodes(self) -> list[str]:
        """The nodes that have opened the model, and are not excluded."""
        return [name for name in self._open_replies if name not in self.excluded_nodes]

    def can_predict_without(self, names: Collection[str]) -> bool:
        """Return whether the nodes that have opened the model, other than `names`, accept a sum among themselves."""
        min_counts = [count for name, count in self._get_min_nodes().items() if name not in names]
        return len(min_counts) >= max(min_counts, default=_MIN_NODES_PER_SUM)

    @property
    def allows_pairwise_sums(self) -> bool:
        """Whether every node accepts a sum with any single peer, so that each node's outputs may become known."""
        return all(reply.min_nodes <= _MIN_NODES_PER_SUM for reply in self._open_replies.values())

    @property
    def _missing_nodes(self) -> list[str]:
        return [name for name in self.training.nodes if name not in self._open_replies]

    def _create_missing_nodes_error(self) -> UserError:
        return UserError(
            f"No row can be predicted without {', '.join(self._missing_nodes)}. "
            "That requires at least two nodes, each started with --allow-missing."
        )

    def _get_min_nodes(self) -> dict[str, int]:
        """Return, for each present node, the fewest nodes in a sum that both it and the server accept."""
        if not self.allow_missing:
            return dict.fromkeys(self._open_replies, len(self.training.nodes))
        return {name: max(reply.min_nodes, _MIN_NODES_PER_SUM) for name, reply in self._open_replies.items()}

    def find_rows(self, ids: list[str] | None) -> Job[QueryRows]:
        """Determine the rows to predict, and which nodes have each. `ids` must be those given to `open_model`."""
        nodes = self.training.nodes
        replies = self._open_replies
        without_ids = [name for name, reply in replies.items() if not reply.has_ids]
        if ids is None and len(without_ids) == len(replies):
            row_counts = {name: reply.row_count for name, reply in replies.items()}
            if len(set(row_counts.values())) > 1:
                raise UserError(format_row_count_mismatch(row_counts))
            membership = np.tile([name in replies for name in nodes], (row_counts[self.leader], 1))
            return QueryRows(None, np.zeros(0), membership)
        if without_ids:
            raise UserError(f"The prediction data of {', '.join(without_ids)} has no ids. Provide ids at every node.")
        if ids is None:
            return (yield from self._list_leader_rows())

        leader_row_counts = Counter(replies[self.leader].ids)
        row_ids, occurrences = _repeat_ids((id_, leader_row_counts[id_] or 1) for id_ in ids)
        id_sets = [set(replies[name].ids if name in replies else ()) for name in nodes]
        membership = np.array([[id_ in id_set for id_ in row_ids] for id_set in id_sets], bool).T
        return QueryRows(row_ids, occurrences, membership)

    def _list_leader_rows(self) -> Job[QueryRows]:
        """Have the leader match its ids with its peers', and list those to predict."""
        nodes = self.training.nodes
        peers = [name for name in self.present_nodes if name != self.leader]
        fingerprint_request = m.FingerprintRequest(leader_row_count=self._open_replies[self.leader].row_count)
        replies = yield from send_to_all(dict.fromkeys(peers, fingerprint_request), m.EncryptedReply)
        request = m.ListRowsRequest(
            fingerprints={name: reply.ciphertext for name, reply in replies.items()},
            is_training_leader=self.leader == self.training.leader,
            min_nodes=self._get_min_nodes(),
        )
        listing = yield from match_ids(self.leader, request, m.ListRowsReply)
        membership = np.zeros((len(listing.ids), len(nodes)), bool)
        membership[:, nodes.index(self.leader)] = True
        membership[:, [nodes.index(name) for name in request.fingerprints]] = listing.membership
        row_ids, occurrences = _repeat_ids(Counter(listing.ids).items())
        return QueryRows(row_ids, occurrences, membership)

    def predict_rows(self, rows: QueryRows) -> Job[GossipResult]:
        """Predict each of `rows` that enough nodes have, and give every row its status."""
        nodes = self.training.nodes
        min_nodes = self._get_min_nodes()
        if rows.ids is not None:
            masks = {name: rows.membership[:, nodes.index(name)] for name in self.present_nodes}
            self.match_monitor.add_batch(rows.ids, masks, is_counted=masks[self.leader])
        status = np.full(len(rows.membership), "ok", object)
        membership = rows.membership.copy()
        for present, indices in group_rows_by_membership(rows.membership, nodes):
            absent = ", ".join(name for name in nodes if name not in present)
            if len(present) < max((min_nodes[name] for name in present), default=_MIN_NODES_PER_SUM):
                is_refused = self.allow_missing and len(present) >= _MIN_NODES_PER_SUM
                reason = "; not all the other owners allow that" if is_refused else ""
                status[indices] = f"missing at {absent}{reason}"
                membership[indices] = False
            elif absent:
                status[indices] = f"without {absent}"

        output_sums = yield from self.sum_outputs(replace(rows, membership=membership))
        yield from self.calibrate_subsets(membership)
        leader_reply = self._open_replies[self.leader]
        class_priors = self._correct_label_noise(np.array(leader_reply.class_priors))
        values = self.compute_values(output_sums, membership)
        return GossipResult(Prediction(rows.ids, values, status, leader_reply.classes, class_priors), rows, output_sums)

    def sum_outputs(self, rows: QueryRows) -> Job[np.ndarray]:
        """Return the sum of the nodes' outputs, of shape (rows, outputs).

        A node that lacks a row contributes its mean output. A row that no node has is NaN.
        """
        output_count = OutputHead(self.training.config, self.training.n_classes).output_count
        batch_size = max(1, min(_MAX_BATCH_ROWS, _MAX_BATCH_VALUES // output_count))
        output_sums = np.full((len(rows.membership), output_count), np.nan)
        completed_count = 0
        for present, indices in group_rows_by_membership(rows.membership, self.training.nodes):
            if not present:
                continue
            for batch in np.split(indices, range(batch_size, len(indices), batch_size)):
                replies = yield Round(
                    dict.fromkeys(present, rows.create_request(present, batch)),
                    m.MaskedOutputsReply,
                    "evaluate",
                    activity="Predicting",
                    progress=(completed_count, len(output_sums)),
                )
                masked_outputs = {name: reply.values for name, reply in replies.require_all(PREDICTION_FAILED).items()}
                for name, outputs in masked_outputs.items():
                    if outputs.shape != (len(batch), output_count) or outputs.dtype != np.uint64:
                        raise UserError(f"{name} sent outputs of the wrong shape or dtype. Check its version.")
                present_sum = sum_masked_outputs(masked_outputs.values(), self._open_replies[self.leader].exponent)
                output_sums[batch] = present_sum + self.impute_outputs(present)
                completed_count += len(batch)
        return output_sums

    def impute_outputs(self, present: Sequence[str]) -> np.ndarray:
        """Return the sum of the mean outputs of the nodes that are not `present`."""
        mean_outputs = [mean for name, mean in self.training.mean_outputs.items() if name not in present]
        return np.asarray(np.sum(mean_outputs, axis=0))

    def compute_values(self, output_sums: np.ndarray, membership: np.ndarray) -> np.ndarray:
        """Convert `output_sums` to probabilities or regression values. Requires `calibrate_subsets(membership)`."""
        training = self.training
        values = predict_from_mean_outputs(output_sums / len(training.nodes), training.config, training.n_classes)
        for present, indices in group_rows_by_membership(membership, training.nodes):
            if calibrate := self._calibrators.get(tuple(present)):
                values[indices] = calibrate(values[indices])
        if lower_bound := self._get_lower_bound():
            values = lower_bound.apply(values)
        return self._correct_label_noise(values)

    def _get_lower_bound(self) -> LowerBound | None:
        """Return that of the training's leader if it is present, since each node has its own estimate of the shift."""
        return self._open_replies.get(self.training.leader, self._open_replies[self.leader]).lower_bound

    def _correct_label_noise(self, probabilities: np.ndarray) -> np.ndarray:
        epsilon = self.training.label_epsilon
        return correct_randomized_response(probabilities, epsilon) if epsilon else probabilities

    def calibrate_subsets(self, membership: np.ndarray) -> Job[None]:
        """Fit a calibrator for each proper subset of the nodes that occurs in `membership`, unless it has one."""
        for present, _ in group_rows_by_membership(membership, self.training.nodes):
            if 0 < len(present) < len(self.training.nodes) and tuple(present) not in self._calibrators:
                self._calibrators[tuple(present)] = yield from self._fit_calibrator(present)

    def _fit_calibrator(self, present: list[str]) -> Job[Calibrator]:
        # The node that sums the reference outputs can infer a peer's, so the leader does it if it is present.
        nodes = sorted(present, key=lambda name: name != self.leader)
        aggregator, *peers = nodes
        reference_requests = dict.fromkeys(peers, m.ReferenceOutputsRequest(nodes=nodes))
        replies = yield Round(reference_requests, m.EncryptedReply, activity="Calibrating")
        request = m.CalibrateRequest(
            nodes=nodes,
            ciphertexts={name: reply.ciphertext for name, reply in replies.require_all(PREDICTION_FAILED).items()},
            imputed_output=self.impute_outputs(nodes).tolist(),
            config=self.training.config,
        )
        replies = yield Round({aggregator: request}, m.CalibrateReply)
        parameters = replies.require_all(PREDICTION_FAILED)[aggregator]
        if not self.training.n_classes:
            return lambda values: values + parameters.bias[0]
        calibration = Calibration(parameters.temperature, np.array(parameters.bias))
        return lambda values: calibration.compute_probabilities(compute_negative_log_likelihood(values))


def _repeat_ids(row_counts: Iterable[tuple[str, int]]) -> tuple[list[str], np.ndarray]:
    """Expand (id, row count) pairs to each row's id and occurrence index."""
    rows = [(id_, occurrence) for id_, row_count in row_counts for occurrence in range(row_count)]
    return [id_ for id_, _ in rows], np.array([occurrence for _, occurrence in rows], int)
