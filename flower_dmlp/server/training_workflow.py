"""The parts of a training run that both modes share: absent nodes, the event log, and the model's record."""

import logging
from abc import ABC, abstractmethod
from collections import Counter
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from flower_base.crypto.keys import compute_participants_fingerprint
from flower_base.errors import UserError, format_bullet_list
from flower_base.protocol.workflow import Job, Participants, Replies
from flower_base.storage.store import Store
from flower_dmlp import messages as m
from flower_dmlp.server.alignment import check_restarts, choose_leader
from flower_dmlp.server.commit import commit_model
from flower_dmlp.server.records import ServerCheckpoint, TrainingRecord

log = logging.getLogger(__name__)


@dataclass
class TrainingWorkflow(ABC):
    """One attempt at a training run: from `checkpoint` until the model is stored, or a node restarts."""

    checkpoint: ServerCheckpoint
    participants: Participants[m.NodeMetadata]
    store: Store

    def __post_init__(self) -> None:
        self.config = self.checkpoint.config
        self.nodes = list(self.checkpoint.nodes)
        self.events = list(self.checkpoint.events)
        self.leader = choose_leader({name: self.participants[name].metadata for name in self.nodes})
        self.completed_rounds = 0
        self._absence_counts: Counter[str] = Counter()
        self._stop_requested = False
        self._interrupted = False

    @abstractmethod
    def run(self) -> Job[TrainingRecord]:
        """Train and store the model. Raises `NodeRestartedError` if a node loses its state."""

    @property
    def removed_nodes(self) -> list[str]:
        """The participants that will not be part of the model."""
        return [name for name in self.participants if name not in self.nodes]

    def log_event(self, event: str) -> None:
        """Log `event` as a warning, and add it to the model's record."""
        self.events.append(f"Round {self.completed_rounds}: {event}")
        log.warning(self.events[-1])

    def _get_row_counts(self) -> dict[str, int]:
        return {name: self.participants[name].metadata.row_count for name in self.nodes}

    def _check_replies(self, replies: Replies[Any], consequence: str = "Training stopped") -> None:
        """Record a stop request, and raise if a node restarted or replied with an error.

        An error does not count as an absence, because continuing without the node would hide the fault.
        """
        check_restarts(replies)
        self._stop_requested |= replies.stop_requested
        self._interrupted |= replies.interrupted
        if any(failure.code == "refused" for failure in replies.failures.values()):
            replies.require_all(f"{consequence}. Fix the cause, then pass --resume.")

    def _update_absence_counts(self, replies: Replies[Any], required_node: str | None = None) -> list[str]:
        """Count consecutive absences, then remove and return the nodes that exceed `max_absence`."""
        for name in replies.results:
            if missed_count := self._absence_counts.pop(name, 0):
                unit = "round" if missed_count == 1 else "rounds"
                self.log_event(f"{name} is back after missing {missed_count} {unit}.")
        for name, failure in replies.failures.items():
            self._absence_counts[name] += 1
            if self._absence_counts[name] == 1:
                self.log_event(f"{name} missed the round. {failure.reason}")

        lost = [name for name in replies.failures if self._absence_counts[name] > self.config.max_absence]
        if not lost:
            return []
        remaining = [name for name in self.nodes if name not in lost]
        if len(remaining) < 2 or required_node in lost or all(self._absence_counts[name] for name in remaining):
            reasons = (f"{name}: {failure.reason}" for name, failure in replies.failures.items())
            raise UserError(format_bullet_list("Too few nodes are left. Restart them and resume.", reasons))
        for name in lost:
            self._require_no_stored_model(f"{name} is lost")
            self.log_event(f"{name} is removed, and will not be part of the model.")
        self.nodes = remaining
        return lost

    def _require_no_stored_model(self, cause: str) -> None:
        """Raise `UserError` if a run that `cause` left incomplete would replace a finished model."""
        if self.store.is_persistent and TrainingRecord.record_name in self.store:
            raise UserError(f"{cause}, so the store keeps its earlier model. Pass --resume to continue the run.")

    def _create_record(
        self, model_id: str, *, row_count: int, best_round: int, history: list[dict[str, float]]
    ) -> TrainingRecord:
        """Return the model's record. Save it only after every node has stored its local model."""
        public_keys = {name: self.participants[name].public_key for name in self.checkpoint.nodes}
        return TrainingRecord(
            model_id=model_id,
            config=self.config,
            nodes=self.nodes,
            removed=self.removed_nodes,
            participants_fingerprint=compute_participants_fingerprint(public_keys),
            row_count=row_count,
            node_row_counts=self._get_row_counts(),
            leader=self.leader,
            rounds=self.completed_rounds,
            best_round=best_round,
            history=history,
            events=self.events,
            date=datetime.now(UTC),
        )

    def _commit_model(self, training: TrainingRecord, *, is_finished: bool) -> Job[None]:
        """Commit `training` at its nodes. A run that lost a node, or that is not finished, stays resumable."""
        is_complete = is_finished and not self.removed_nodes
        if is_complete:
            self.checkpoint.final_model_id = training.model_id
            self.checkpoint.save(self.store)
        is_current = not self.removed_nodes and (is_finished or not self._interrupted)
        yield from commit_model(training, self.store, self.participants, is_current=is_current, is_complete=is_complete)
