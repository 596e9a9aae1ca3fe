"""Gossip training on the server: pairs the nodes in each round, relays their vectors, and decides when to stop."""

import logging
import time
from collections.abc import Mapping
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from flower_base.crypto.secure_channel import PeerKeys
from flower_base.protocol.messages import EmptyReply
from flower_base.protocol.workflow import Job, Replies, Round, RoundMetrics
from flower_dmlp import messages as m
from flower_dmlp.server.alignment import check_overlap, match_ids, send_to_all
from flower_dmlp.server.commit import allocate_model_id
from flower_dmlp.server.records import TrainingRecord
from flower_dmlp.server.topology import Topology
from flower_dmlp.server.training_workflow import TrainingWorkflow

log = logging.getLogger(__name__)


@dataclass
class GossipTrainingWorkflow(TrainingWorkflow):
    """Training in which every node has the labels, or receives them from the leader."""

    train_local_baseline: bool
    checkpoint_interval: float

    def __post_init__(self) -> None:
        super().__post_init__()
        is_fair = self.config.preset != "paper"
        self._topology = Topology(self.config.topology, list(self.participants), self.config.seed, is_fair=is_fair)
        for name in self.removed_nodes:
            self._topology.remove_node(name)
        self._schedule = self.checkpoint.schedule.model_copy(deep=True)
        self.completed_rounds = self._schedule.round
        self._history = list(self.checkpoint.history)
        self._membership_version = 0
        self._undelivered_vectors: dict[str, m.EncryptedVector] = {}
        self._last_checkpoint_time = time.monotonic()

    def run(self) -> Job[TrainingRecord]:
        alignment = yield from self._align_rows()
        while True:  # Losing a node while the model is stored resets the schedule, so training continues.
            while not (self._schedule.finished or self._stop_requested):
                yield from self._run_round(self.completed_rounds + 1)
            if self._interrupted and not self._schedule.finished:
                self._require_no_stored_model("The run was interrupted")
            if training := (yield from self._store_model(alignment)):
                return training

    def _align_rows(self) -> Job[m.AlignmentReply]:
        """Give every node the same rows and labels, and have it load the checkpoint."""
        row_counts = self._get_row_counts()
        begin_request = m.BeginGossipRequest(
            training_id=self.checkpoint.training_id,
            config=self.config,
            peers=PeerKeys.from_participants(self.participants, self.nodes),
            leader=self.leader,
            leader_row_count=row_counts[self.leader],
        )
        replies = yield from send_to_all(dict.fromkeys(self.nodes, begin_request), m.EncryptedReply)
        fingerprints = {name: reply.ciphertext for name, reply in replies.items() if name != self.leader}
        alignment = yield from match_ids(self.leader, m.AlignmentRequest(fingerprints=fingerprints), m.AlignmentReply)
        check_overlap(alignment, row_counts, self.leader)
        start_round = self.checkpoint.round_number
        start_requests = {
            name: m.StartRequest(ciphertext=alignment.ciphertexts.get(name, b""), checkpoint_round=start_round)
            for name in self.nodes
        }
        yield from send_to_all(start_requests, EmptyReply)
        return alignment

    def _run_round(self, round_number: int) -> Job[None]:
        """Run one round trip: each node receives its previous peer's vector, and encrypts one for its next peer."""
        present = {name for name in self.nodes if not self._absence_counts[name]}
        peers = self._topology.compute_matching(round_number, present) if self.config.gossip else {}
        is_checkpoint_due = self._is_checkpoint_due()
        directive = self._schedule.get_directive()
        requests = {
            name: m.StepRequest(
                membership_version=self._membership_version,
                round=round_number,
                node_count=len(self.nodes),
                directive=directive,
                peer_vector=self._undelivered_vectors.get(name),
                peer=peers.get(name),
                checkpoint_after=self.checkpoint.round_number if is_checkpoint_due else None,
            )
            for name in self.nodes
        }
        replies: Replies[m.StepReply] = yield Round(
            requests,
            m.StepReply,
            kind="train",
            activity="Training",
            progress=(round_number - 1, self.config.max_rounds),
            metrics=self._get_latest_metrics(),
            is_stoppable=True,
        )
        self._check_replies(replies)
        results = replies.results
        if not (results or replies.failures):  # The run was stopped before the round was sent.
            return
        if is_checkpoint_due and not replies.failures:
            self._save_checkpoint(round_number)
        reports = {name: result.report for name, result in results.items()}
        self._record_reports(round_number, reports, paired_fraction=len(peers) / len(self.nodes))
        for name in results:
            self._undelivered_vectors.pop(name, None)
            # A pair exchanges both vectors or neither, so that the offsets still sum to zero.
            if name in peers and peers[name] in results:
                self._undelivered_vectors[name] = m.EncryptedVector(
                    round=round_number, ciphertext=results[peers[name]].ciphertext, momentum=self._schedule.momentum
                )
        yield RoundMetrics("train", round_number, self._get_latest_metrics())
        self._remove_lost_nodes(replies)

    def _get_latest_metrics(self) -> dict[str, float]:
        latest = self._history[-1] if self._history else {}
        return {key: value for key, value in latest.items() if key != "round"}

    def _record_reports(self, round_number: int, reports: Mapping[str, m.StepReport], paired_fraction: float) -> None:
        """Update the schedule, the history and the event log with the reports of one round."""
        self.completed_rounds = round_number
        self._schedule.record_round(round_number, reports, paired_fraction)
        entry: dict[str, float] = {"round": round_number}
        if reports:
            entry["loss"] = fmean([report.loss for report in reports.values()])
        losses = [report.validation_loss for report in reports.values() if report.validation_loss is not None]
        if losses:
            entry["validation_loss"] = fmean(losses)
        self._history.append(entry)
        for name, report in reports.items():
            if report.diverged:
                self.log_event(f"{name} diverged, reverted its step and lowered its learning rate.")

    def _remove_lost_nodes(self, replies: Replies[Any]) -> None:
        """Remove nodes that stay absent. The others' offsets then no longer cancel, so all must reset them."""
        for name in self._update_absence_counts(replies):
            self._topology.remove_node(name)
            self._membership_version += 1
            self._undelivered_vectors.clear()
            self._schedule.reset()

    def _store_model(self, alignment: m.AlignmentReply) -> Job[TrainingRecord | None]:
        """Have every node store its local model, and then save the record. Return None if a node is lost meanwhile."""
        model_id = allocate_model_id(self.store)
        nodes = self.nodes
        directive = self._schedule.get_directive()
        requests = {
            name: m.FinishRequest(
                model_id=model_id, nodes=nodes, directive=directive, peer_vector=self._undelivered_vectors.get(name)
            )
            for name in nodes
        }
        results: dict[str, m.FinishReply] = {}
        while pending := {name: request for name, request in requests.items() if name not in results}:
            replies: Replies[m.FinishReply] = yield Round(pending, m.FinishReply, activity="Storing")
            self._check_replies(replies, "The model was not stored")
            results |= replies.results
            self._remove_lost_nodes(Replies(results, replies.failures))
            if self.nodes != nodes:
                return None

        best_round = self._schedule.best_round or self.completed_rounds
        training = self._create_record(
            model_id, row_count=alignment.row_count, best_round=best_round, history=self._history
        )
        training.n_classes = alignment.n_classes
        training.contributions = {name: results[name].contribution for name in nodes}
        training.mean_outputs = {name: results[name].mean_output for name in nodes}
        training.save(self.store)
        if self.train_local_baseline and self.leader in nodes:
            yield from self._train_local_baseline(training, requests[self.leader])
        yield from self._commit_model(training, is_finished=self._schedule.finished)
        return training

    def _train_local_baseline(self, training: TrainingRecord, finish_request: m.FinishRequest) -> Job[None]:
        """Add the scores of the leader's local baseline to `training`.

        This takes as long as the training did, so it runs after the model is stored, and a failure is only logged.
        """
        request = finish_request.model_copy(update={"train_local_baseline": True})
        replies = yield Round({self.leader: request}, m.FinishReply, activity=f"Training {self.leader} alone")
        if self.leader in replies.results:
            training.contributions[self.leader] = replies.results[self.leader].contribution
            training.save(self.store)
        else:
            log.warning("The model is stored, but %s did not report its scores.", self.leader)

    def _is_checkpoint_due(self) -> bool:
        has_all_nodes = not self.removed_nodes and not any(self._absence_counts.values())
        elapsed = time.monotonic() - self._last_checkpoint_time
        return self.store.is_persistent and has_all_nodes and elapsed >= self.checkpoint_interval

    def _save_checkpoint(self, round_number: int) -> None:
        self.checkpoint.round_number = round_number
        self.checkpoint.schedule = self._schedule.model_copy(deep=True)
        self.checkpoint.history = list(self._history)
        self.checkpoint.events = list(self.events)
        self.checkpoint.save(self.store)
        self._last_checkpoint_time = time.monotonic()
