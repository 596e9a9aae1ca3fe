"""The `TrainingRecord` that a node with labels derives from its own store, if another party coordinated."""

from datetime import datetime

from flower_base.storage.store import Record, Store
from flower_dmlp.config import DmlpConfig
from flower_dmlp.messages import CHECKPOINT_PREFIX, ENCRYPTED_CHECKPOINT_ROUND, CommittedModel
from flower_dmlp.models.losses import count_logits
from flower_dmlp.models.node_model import NETWORK_KEY, NetworkSchema
from flower_dmlp.node.model_commits import is_pending, load_committed_model
from flower_dmlp.node.model_records import (
    LABEL_HOLDER_METADATA_KEY,
    MODEL_RECORD_PREFIX,
    NODE_KEY,
    GossipModelMetadata,
    LabelHolderMetadata,
)
from flower_dmlp.server.records import TrainingRecord

_FIRST_FORMAT_WITHOUT_LABEL_NOISE = 3


def derive_training_record(store: Store, model_id: str) -> TrainingRecord | None:
    """Return the fields that a prediction with `model_id` needs, or None if the node's `store` lacks them."""
    if MODEL_RECORD_PREFIX + model_id not in store or is_pending(store, model_id):
        return None
    record = store.load(MODEL_RECORD_PREFIX + model_id)
    if NETWORK_KEY in record.meta:
        metadata = GossipModelMetadata.model_validate(record.meta)
        model = load_committed_model(store, model_id) or _migrate_gossip_model(model_id, record, metadata)
        if model is None:
            return None
        return TrainingRecord.model_construct(nodes=metadata.nodes, n_classes=len(metadata.classes), **dict(model))
    if LABEL_HOLDER_METADATA_KEY not in record.meta:
        return None
    leader = record.meta[NODE_KEY]
    nodes = sorted([leader, *LabelHolderMetadata.from_record(record).passive_parties])
    return TrainingRecord.model_construct(  # type: ignore[call-arg]
        model_id=model_id, nodes=nodes, leader=leader, is_encrypted=True
    )


def _migrate_gossip_model(model_id: str, record: Record, metadata: GossipModelMetadata) -> CommittedModel | None:
    """Reconstruct the commit that format 3 lacks, except for the mean outputs.

    Only the server knows the seed of any joint units, and the ε of the label noise that earlier formats may have.
    """
    architecture = NetworkSchema.model_validate(record.meta[NETWORK_KEY]).architecture
    has_joint_units = architecture.output_count > count_logits(architecture.n_classes)
    may_have_label_noise = record.format_version < _FIRST_FORMAT_WITHOUT_LABEL_NOISE
    if not metadata.is_sole_label_holder or has_joint_units or may_have_label_noise:
        return None
    config = DmlpConfig.parse({"preset": "paper"} if architecture.outputs_are_predictions else {})
    return CommittedModel(model_id=model_id, leader=record.meta[NODE_KEY], config=config, mean_outputs={})


def find_latest_model_id(store: Store) -> str | None:
    """Return the current model of a store in which none is selected: the newest that `derive_training_record` accepts.

    Two kinds of model rank below all others. One was committed without being selected. The other is of format 3, and
    its run left a checkpoint of the encrypted mode, so a passive party may never have stored it.
    """
    checkpoint_times = [
        store.get_modified_time(name)
        for name in store.list_names(CHECKPOINT_PREFIX)
        if name.endswith(f"-{ENCRYPTED_CHECKPOINT_ROUND}")
    ]

    def rank_model(model_id: str) -> tuple[bool, datetime]:
        time = store.get_modified_time(MODEL_RECORD_PREFIX + model_id)
        is_unfinished = any(checkpoint_time <= time for checkpoint_time in checkpoint_times)
        return not (is_unfinished or load_committed_model(store, model_id)), time

    model_ids = [name.removeprefix(MODEL_RECORD_PREFIX) for name in store.list_names(MODEL_RECORD_PREFIX)]
    ranked_ids = sorted(model_ids, key=rank_model, reverse=True)
    return next((model_id for model_id in ranked_ids if derive_training_record(store, model_id)), None)
