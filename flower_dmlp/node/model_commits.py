"""A node's side of the two-phase commit that ends a training. `flower_dmlp/server/commit.py` has the server's.

A node marks a model as pending before it stores its part. The model is listed only once the server has confirmed that
every node stored its own. A pending model still predicts, since the server may have recorded it just before a crash.
"""

import logging

from pydantic import Field

from flower_base.node.identity import NodeIdentity
from flower_base.storage.store import Record, Store, StoredSchema
from flower_dmlp.messages import CHECKPOINT_PREFIX, CURRENT_MODEL_RECORD, CommitRequest, CommittedModel
from flower_dmlp.node.model_records import BASELINE_RECORD_PREFIX, MODEL_RECORD_PREFIX, load_label_holder_metadata

log = logging.getLogger(__name__)

_PENDING_PREFIX = "pending-"
_COMMIT_PREFIX = "commit-"


class _CurrentModel(StoredSchema):
    """The record that selects the current model of a node with labels. It overrides the server's record `model`."""

    model_id: str = Field(alias="model_id")


def mark_pending(store: Store, model_id: str) -> None:
    """Mark `model_id` as pending, unless `store` has that model already."""
    if store.is_persistent and MODEL_RECORD_PREFIX + model_id not in store:
        store.save(_PENDING_PREFIX + model_id, Record())


def is_pending(store: Store, model_id: str) -> bool:
    """Return whether the server has yet to confirm that every node stored its part of `model_id`."""
    return _PENDING_PREFIX + model_id in store and _COMMIT_PREFIX + model_id not in store


def load_committed_model(store: Store, model_id: str) -> CommittedModel | None:
    """Return what the server told this node of `model_id`. Only a node with labels has it, since format 4."""
    name = _COMMIT_PREFIX + model_id
    return CommittedModel.model_validate(store.load(name).meta) if name in store else None


def load_selected_model_id(store: Store) -> str | None:
    """Return the id of the model that the last commit or `use` selected, if any."""
    if CURRENT_MODEL_RECORD not in store:
        return None
    return _CurrentModel.model_validate(store.load(CURRENT_MODEL_RECORD).meta).model_id


def select_current_model(store: Store, model_id: str) -> None:
    """Make `model_id` the current model of the node's `store`."""
    store.save(CURRENT_MODEL_RECORD, Record(_CurrentModel(model_id=model_id).model_dump()))


def delete_model(store: Store, model_id: str) -> None:
    """Delete the node's records of `model_id`. The mark goes last, so that a crash cannot expose a pending model."""
    for prefix in (BASELINE_RECORD_PREFIX, MODEL_RECORD_PREFIX, _COMMIT_PREFIX, _PENDING_PREFIX):
        store.delete(prefix + model_id)


def apply_commit(identity: NodeIdentity, request: CommitRequest) -> None:
    """Resolve the pending models that `request` names. It is idempotent, and never changes a committed model."""
    store = identity.store
    for model in request.models:
        if _PENDING_PREFIX + model.model_id in store and MODEL_RECORD_PREFIX + model.model_id in store:
            _commit_model(identity, model, is_current=model.model_id == request.current_model_id)
    if not request.is_complete:
        return
    for name in store.list_names(_PENDING_PREFIX):
        model_id = name.removeprefix(_PENDING_PREFIX)
        # Any other stored model may be one that another coordinator has recorded.
        is_discarded = model_id in request.discarded_model_ids and is_pending(store, model_id)
        if is_discarded or MODEL_RECORD_PREFIX + model_id not in store:
            delete_model(store, model_id)
    for name in store.list_names(CHECKPOINT_PREFIX):
        store.delete(name)


def _commit_model(identity: NodeIdentity, model: CommittedModel, *, is_current: bool) -> None:
    store = identity.store
    label_holder_metadata = load_label_holder_metadata(identity, model.model_id)
    if label_holder_metadata or model.mean_outputs:
        store.save(_COMMIT_PREFIX + model.model_id, Record(model.model_dump(mode="json")))
        if label_holder_metadata and label_holder_metadata.exclusion_reasons:
            log.warning("Model %s does not use every party, so it replaces no earlier model.", model.model_id)
        elif is_current:
            select_current_model(store, model.model_id)
    store.delete(_PENDING_PREFIX + model.model_id)
