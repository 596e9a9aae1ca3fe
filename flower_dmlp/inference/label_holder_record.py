"""What a coordinator that is also the label holder reads from its own record of an encrypted model."""

from flower_base.errors import UserError, format_bullet_list
from flower_base.node.identity import NodeIdentity
from flower_dmlp.node.model_records import MODEL_RECORD_PREFIX, load_label_holder_metadata
from flower_dmlp.server.records import TrainingRecord


def add_label_holder_metadata(training: TrainingRecord, identity: NodeIdentity) -> TrainingRecord:
    """Return `training` with the row count, class count, losses and scores, if `identity` is the label holder."""
    metadata = load_label_holder_metadata(identity, training.model_id) if training.is_encrypted else None
    if not metadata:
        return training
    completed = training.model_copy()
    completed.row_count = metadata.row_count
    completed.n_classes = len(metadata.classes)
    completed.history = metadata.history
    completed.contributions = metadata.contributions
    completed.noise_cost = metadata.noise_cost
    return completed


def reject_degraded_model(identity: NodeIdentity, model_id: str) -> None:
    """Delete the model and raise `UserError`, if `identity` is the label holder and had to exclude a passive party."""
    metadata = load_label_holder_metadata(identity, model_id)
    if metadata and metadata.exclusion_reasons:
        identity.store.delete(MODEL_RECORD_PREFIX + model_id)
        raise UserError(format_bullet_list("The model is not kept:", metadata.exclusion_reasons.values()))
