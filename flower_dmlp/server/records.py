"""The records in the server's store: `model`, `training-ID` and `checkpoint`."""

import secrets
from datetime import datetime
from typing import Any, ClassVar, Self

from pydantic import Field

from flower_base.errors import UserError
from flower_base.storage.store import Record, Store, StoredSchema, select_model
from flower_dmlp.config import DmlpConfig
from flower_dmlp.messages import (
    CURRENT_MODEL_RECORD,
    ENCRYPTED_CHECKPOINT_ROUND,
    Contribution,
    NodeMetadata,
    get_checkpoint_name,
)
from flower_dmlp.schedule import TrainingSchedule

ARCHIVED_TRAINING_PREFIX = "training-"
TRAINING_LOCK = "training"

_FORMAT_2_DEFAULT_PATIENCE = 10


def generate_id() -> str:
    """Return a random id for a model or a training run."""
    return secrets.token_hex(8)


class ServerCheckpoint(StoredSchema):
    """The server's state just before a round for which every node has saved its own checkpoint."""

    record_name: ClassVar[str] = "checkpoint"

    training_id: str = Field(alias="training")
    config: DmlpConfig = Field(alias="config")
    nodes: list[str] = Field(alias="nodes")  # Empty until the nodes have joined.
    schedule: TrainingSchedule = Field(alias="schedule")
    round_number: int = Field(default=0, alias="round")
    """0 at the start, where nodes need no checkpoint. `ENCRYPTED_CHECKPOINT_ROUND` in the encrypted mode."""
    history: list[dict[str, float]] = Field(default=[], alias="history")
    events: list[str] = Field(default=[], alias="events")
    final_model_id: str | None = Field(default=None, alias="final_model")  # Set once only the commit is left.

    @classmethod
    def create_initial(cls, config: DmlpConfig, nodes: list[str]) -> Self:
        """Return the checkpoint at the start of a new training run."""
        return cls(training_id=generate_id(), config=config, nodes=nodes, schedule=TrainingSchedule.from_config(config))

    @classmethod
    def load_if_exists(cls, store: Store) -> Self | None:
        """Return the checkpoint in `store`, or None."""
        if cls.record_name not in store:
            return None
        return cls.model_validate(migrate_checkpoint(store.load(cls.record_name).meta))

    def save(self, store: Store) -> None:
        """Write the checkpoint to `store`, replacing any other."""
        store.save(self.record_name, Record(self.model_dump(mode="json")))

    @property
    def has_progress(self) -> bool:
        """Whether the run is past its start."""
        return self.round_number != 0

    @property
    def is_encrypted(self) -> bool:
        """Whether the run has made progress in the encrypted mode."""
        return self.round_number == ENCRYPTED_CHECKPOINT_ROUND

    def is_resumable_by(self, node: NodeMetadata) -> bool:
        """Return whether `node` has the state that it needs to continue from this checkpoint."""
        return not self.has_progress or get_checkpoint_name(self.training_id, self.round_number) in node.checkpoints


def migrate_checkpoint(meta: dict[str, Any]) -> dict[str, Any]:
    """Convert the JSON of a checkpoint to the current format.

    Formats 1 and 2, whose schedules lack the key "brisk", stored the default for an unset `patience`. Unset it, so
    that the settings equal those of the resuming command. The schedule retains the value.
    """
    if "brisk" not in meta["schedule"] and meta["config"].get("patience") == _FORMAT_2_DEFAULT_PATIENCE:
        return meta | {"config": meta["config"] | {"patience": None}}
    return meta


class TrainingRecord(StoredSchema):
    """The server's record of a trained model. The weights are in the nodes' stores.

    `flower-dmlp train --json` prints the same keys. The defaults apply to keys that earlier formats lack.
    """

    record_name: ClassVar[str] = "model"

    model_id: str = Field(alias="model_id")
    config: DmlpConfig = Field(alias="config")
    nodes: list[str] = Field(alias="nodes")
    removed: list[str] = Field(alias="removed")
    """The nodes that were lost during training, and are not part of the model."""
    participants_fingerprint: str = Field(alias="roster")
    """The fingerprint of all names and public keys, which each node logs too."""
    is_encrypted: bool = Field(default=False, alias="blind")
    """Whether the encrypted mode trained it. Only the label holder then knows the classes, losses and scores."""
    n_classes: int = Field(default=0, alias="n_classes")
    """0 for regression."""
    label_epsilon: float | None = Field(default=None, alias="label_epsilon")
    """The ε of randomized response on the labels, which only formats 1 and 2 supported."""
    row_count: int = Field(alias="rows")
    node_row_counts: dict[str, int] = Field(alias="node_rows")
    leader: str = Field(alias="leader")
    rounds: int = Field(alias="rounds")
    best_round: int = Field(alias="best_round")
    history: list[dict[str, float]] = Field(alias="history")
    """For each round, the nodes' mean `loss` and, while rows are held out, `validation_loss`."""
    events: list[str] = Field(alias="events")
    contributions: dict[str, Contribution] = Field(default={}, alias="contributions")
    noise_cost: float | None = Field(default=None, alias="noise_cost")
    """The estimated fraction by which noise raises the RMSE or the log loss. Only the label holder knows it."""
    mean_outputs: dict[str, list[float]] = Field(default={}, alias="mean_outputs")
    date: datetime | None = Field(default=None, alias="date")

    @classmethod
    def load_if_exists(cls, store: Store) -> Self | None:
        """Return the record of the current model in `store`, or None."""
        return cls.model_validate(store.load(cls.record_name).meta) if cls.record_name in store else None

    @classmethod
    def load_all(cls, store: Store) -> dict[str, Self]:
        """Return the archived records and the current one, by model id."""
        archived = [cls.model_validate(store.load(name).meta) for name in store.list_names(ARCHIVED_TRAINING_PREFIX)]
        return {record.model_id: record for record in (*archived, cls.load_if_exists(store)) if record}

    def save(self, store: Store) -> None:
        """Make this the current model in `store`, and archive the previous one under its id."""
        previous = self.load_if_exists(store)
        if previous and previous.model_id != self.model_id:
            if not previous.date and store.is_persistent:
                previous.date = store.get_modified_time(self.record_name)
            store.save(ARCHIVED_TRAINING_PREFIX + previous.model_id, Record(previous.model_dump(mode="json")))
        store.save(self.record_name, Record(self.model_dump(mode="json")))
        store.delete(CURRENT_MODEL_RECORD)

    def get_scores(self) -> dict[str, float]:
        """Return the leader's validation scores by their JSON key, if this record has them."""
        return self.contributions[self.leader].get_scores() if self.leader in self.contributions else {}

    def allows_predictions_at(self, node: str | None) -> bool:
        """Return whether a coordinator that runs as `node`, or as no node, receives this model's predictions."""
        return not self.is_encrypted or node == self.leader


def load_training_record(store: Store, model_id: str | None = None) -> TrainingRecord:
    """Return the record of `model_id` in the server's `store`, or by default that of the current model."""
    if model_id is not None:
        return select_model(TrainingRecord.load_all(store), model_id)
    training = TrainingRecord.load_if_exists(store)
    if not training:
        raise UserError("The store holds no finished model. Train one, or specify the server's store.")
    return training
