"""Lists, selects and removes the models in a store, which may belong to a server, a node, or both."""

from flower_base.errors import UserError
from flower_base.storage.store import ModelVersion, Store, select_model
from flower_dmlp.inference.derived_record import derive_training_record, find_latest_model_id
from flower_dmlp.messages import CURRENT_MODEL_RECORD
from flower_dmlp.node import model_commits
from flower_dmlp.node.model_records import MODEL_RECORD_PREFIX, load_model_summaries
from flower_dmlp.server.records import ARCHIVED_TRAINING_PREFIX, TRAINING_LOCK, TrainingRecord


def list_model_versions(store: Store) -> list[ModelVersion]:
    """Return the store's models, oldest first. Only the store of a server, or of a node with labels, has a current."""
    current_id = _find_current_model_id(store)
    versions = {
        model_id: ModelVersion(
            id=model_id,
            date=store.get_modified_time(MODEL_RECORD_PREFIX + model_id),
            is_current=model_id == current_id,
            parties=summary.nodes,
            description=_describe_mode(summary.is_encrypted),
            scores=summary.scores,
        )
        for model_id, summary in load_model_summaries(store).items()
        if not model_commits.is_pending(store, model_id)
    }
    latest = TrainingRecord.load_if_exists(store)
    for model_id, training in TrainingRecord.load_all(store).items():
        record_name = TrainingRecord.record_name if training == latest else ARCHIVED_TRAINING_PREFIX + model_id
        node_scores = versions[model_id].scores if model_id in versions else {}
        versions[model_id] = ModelVersion(
            id=model_id,
            date=training.date or store.get_modified_time(record_name),
            is_current=model_id == current_id,
            parties=training.nodes,
            description=_describe_mode(training.is_encrypted),
            scores=training.get_scores() or node_scores,
        )
    return sorted(versions.values(), key=lambda version: version.date or 0)


def _describe_mode(is_encrypted: bool) -> str:
    return "blind partners" if is_encrypted else "gossip"  # The values of `about` in `models --json`.


def _find_current_model_id(store: Store) -> str | None:
    if model_id := model_commits.load_selected_model_id(store):
        return model_id
    training = TrainingRecord.load_if_exists(store)
    return training.model_id if training else find_latest_model_id(store)


def _load_training(store: Store, model_id: str | None) -> TrainingRecord:
    """Return the server's record of `model_id`, by default of the current model, or derive it from the node's."""
    model_id = model_id or _find_current_model_id(store)
    if model_id:
        training = TrainingRecord.load_all(store).get(model_id) or derive_training_record(store, model_id)
        if training:
            return training
    versions = {version.id: version for version in list_model_versions(store)}
    if model_id:
        select_model(versions, model_id)
    elif not versions:
        raise UserError("The store holds no finished model. Train one, or specify the server's store.")
    raise UserError(
        "The store holds only a node's part of the model. Specify the server's store, or copy `model.safetensors` "
        "from there into this one."
    )


def select_training(store: Store, model_id: str | None, node_name: str | None) -> TrainingRecord:
    """Return the record of `model_id`, or by default of the current model. It must include the node `node_name`."""
    training = _load_training(store, model_id)
    if node_name not in (None, *training.nodes):
        raise UserError(f"--name {node_name} is not a node of the model. Choose from {', '.join(training.nodes)}.")
    return training


def require_local_predictions(training: TrainingRecord, node_name: str | None) -> None:
    """Raise `UserError` unless a coordinator that runs as `node_name` receives the model's predictions."""
    if not training.allows_predictions_at(node_name):
        raise UserError(
            f"In the encrypted mode only {training.leader} receives the scores. That party must run this command, "
            f"with --name {training.leader} and its own store."
        )


def set_current_version(store: Store, model_id: str) -> None:
    """Make `model_id` the current model of `store`."""
    with store.acquire_lock(TRAINING_LOCK):
        training = _load_training(store, model_id)
        if model_id in TrainingRecord.load_all(store):
            training.save(store)
        else:
            model_commits.select_current_model(store, model_id)


def remove_version(store: Store, model_id: str) -> None:
    """Delete all records of `model_id` from `store`, even if it is pending. Each other party deletes its own."""
    with store.acquire_lock(TRAINING_LOCK):
        if not model_commits.is_pending(store, model_id):
            select_model({version.id: version for version in list_model_versions(store)}, model_id)
        latest = TrainingRecord.load_if_exists(store)
        if latest and latest.model_id == model_id:
            if model_id == _find_current_model_id(store) and len(TrainingRecord.load_all(store)) > 1:
                raise UserError(f"{model_id} is the current model. First `use` another.")
            store.delete(TrainingRecord.record_name)
        if model_commits.load_selected_model_id(store) == model_id:
            store.delete(CURRENT_MODEL_RECORD)
        store.delete(ARCHIVED_TRAINING_PREFIX + model_id)
        model_commits.delete_model(store, model_id)
