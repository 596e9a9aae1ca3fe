"""The entry point of a training run: selects the mode and the starting checkpoint, and recovers from restarts."""

import logging
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from flower_base.errors import UserError
from flower_base.protocol.workflow import Job, JobSpec, Participants
from flower_base.storage.store import Store
from flower_dmlp import messages as m
from flower_dmlp.config import DmlpConfig
from flower_dmlp.server.alignment import NodeRestartedError, requires_encrypted_mode
from flower_dmlp.server.commit import commit_model
from flower_dmlp.server.encrypted_relay import EncryptedTrainingWorkflow
from flower_dmlp.server.gossip_training import GossipTrainingWorkflow
from flower_dmlp.server.predictor import run_federated_evaluation
from flower_dmlp.server.records import TRAINING_LOCK, ServerCheckpoint, TrainingRecord
from flower_dmlp.server.training_workflow import TrainingWorkflow

log = logging.getLogger(__name__)

_MAX_RESTARTS = 20  # Ends a run in which a node crashes at the same point every time.


@dataclass
class Coordinator:
    """Trains one model. `DmlpStrategy` documents the options from `config` to `alone`."""

    config: DmlpConfig | None = None
    nodes: int | Collection[str] = 2
    store: Store = field(default_factory=Store)
    resume: bool = False
    overwrite: bool = False
    alone: bool = False
    checkpoint_every: float = 20.0  # The seconds between checkpoints in gossip training.
    validate_model: Callable[[str], None] | None = None
    """In the encrypted mode, called with the model's id before it is recorded. It may raise `UserError`."""

    def create_job_spec(self) -> JobSpec[TrainingRecord]:
        """Return the training job. A resumed run requires the nodes that it began with."""
        checkpoint = ServerCheckpoint.load_if_exists(self.store) if self.resume else None
        if checkpoint and self.config not in (None, checkpoint.config):
            raise UserError("The run began with other settings. To resume it, omit the settings.")
        nodes = checkpoint.nodes if checkpoint and checkpoint.nodes else self.nodes
        return JobSpec(
            m.METHOD, m.NodeMetadata, self._train, nodes, purpose=m.TRAIN_PURPOSE, acquire_lock=self._lock_store
        )

    def find_finished_training(self) -> TrainingRecord | None:
        """Return the current model if `resume` has nothing to continue, and the model matches `config` and `nodes`."""
        if not self.resume or self.overwrite or ServerCheckpoint.record_name in self.store:
            return None
        training = TrainingRecord.load_if_exists(self.store)
        if not training or self.config not in (None, training.config):
            return None
        if isinstance(self.nodes, int):
            return training if len(training.nodes) >= self.nodes else None
        return training if set(training.nodes) == set(self.nodes) else None

    @contextmanager
    def _lock_store(self) -> Iterator[None]:
        """Exclude other training runs, and record this one at once, so that `resume` finds it after any crash."""
        with self.store.acquire_lock(TRAINING_LOCK):
            checkpoint = ServerCheckpoint.load_if_exists(self.store)
            if not (self.resume and checkpoint):
                self._check_overwrite(checkpoint)
                if self.resume:
                    log.warning("The store holds no run to resume, so a new run starts.")
                ServerCheckpoint.create_initial(self.config or DmlpConfig(), []).save(self.store)
            yield

    def _check_overwrite(self, checkpoint: ServerCheckpoint | None) -> None:
        """Raise `UserError` if a new run would replace a model or a run's progress without `overwrite`."""
        if self.overwrite or not self.store.is_persistent:
            return
        if TrainingRecord.record_name in self.store:
            raise UserError("The store holds a finished model. Specify another store, or pass --overwrite.")
        if checkpoint and checkpoint.has_progress:
            raise UserError("The store holds an unfinished run. Pass --resume, or --overwrite.")

    def _train(self, participants: Participants[m.NodeMetadata]) -> Job[TrainingRecord]:
        checkpoint = ServerCheckpoint.load_if_exists(self.store)
        assert checkpoint
        final_id = checkpoint.final_model_id
        if final_id and (training := TrainingRecord.load_all(self.store).get(final_id)):
            yield from commit_model(training, self.store, participants, is_current=True, is_complete=True)
        else:
            training = yield from self._run_workflows(checkpoint, participants)
        yield from run_federated_evaluation(training, participants)
        return training

    def _run_workflows(
        self, checkpoint: ServerCheckpoint, participants: Participants[m.NodeMetadata]
    ) -> Job[TrainingRecord]:
        """Train from `checkpoint` if the nodes can, or else from the start, and roll back whenever a node restarts."""
        metadata = {name: participants[name].metadata for name in checkpoint.nodes or participants}
        is_encrypted = requires_encrypted_mode(metadata)
        has_same_mode = not checkpoint.has_progress or checkpoint.is_encrypted == is_encrypted
        if not (checkpoint.nodes and has_same_mode and all(map(checkpoint.is_resumable_by, metadata.values()))):
            checkpoint = ServerCheckpoint.create_initial(checkpoint.config, list(metadata))

        def create_workflow(start: ServerCheckpoint) -> TrainingWorkflow:
            if is_encrypted:
                return EncryptedTrainingWorkflow(start, participants, self.store, self.validate_model)
            return GossipTrainingWorkflow(start, participants, self.store, self.alone, self.checkpoint_every)

        workflow = create_workflow(checkpoint)
        checkpoint.save(self.store)
        for _ in range(_MAX_RESTARTS):
            try:
                return (yield from workflow.run())
            except NodeRestartedError as error:
                # Training is deterministic, so the next attempt reaches the same result.
                workflow = create_workflow(_roll_back(workflow, error.node))
        raise UserError(f"Nodes restarted {_MAX_RESTARTS} times. Fix the cause, then pass --resume.")


def _roll_back(workflow: TrainingWorkflow, restarted_node: str) -> ServerCheckpoint:
    """Log the restart, and return the checkpoint from which all of the workflow's nodes can continue."""
    checkpoint = workflow.checkpoint
    if workflow.removed_nodes or not checkpoint.is_resumable_by(workflow.participants[restarted_node].metadata):
        checkpoint = ServerCheckpoint.create_initial(checkpoint.config, workflow.nodes)
    round_number = workflow.completed_rounds + 1 if checkpoint.is_encrypted else checkpoint.round_number
    workflow.log_event(f"{restarted_node} restarted, so all nodes go back to round {max(round_number, 1)}.")
    return checkpoint.model_copy(update={"events": workflow.events})
