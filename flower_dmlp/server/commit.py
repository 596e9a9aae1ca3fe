"""The server's side of the two-phase commit that ends a training. `flower_dmlp/node/model_commits.py` has a node's.

The server notes a model's id before any node stores that model. Saving its `TrainingRecord` is the commit point. So
after any crash, a noted id that has a record is to be committed at the nodes, and one that has none is to be discarded.
"""

import logging
from collections.abc import Collection

from pydantic import Field

from flower_base.protocol.messages import EmptyReply
from flower_base.protocol.workflow import Job, Participants, Round
from flower_base.storage.store import Record, Store, StoredSchema
from flower_dmlp.messages import CommitRequest, CommittedModel, NodeMetadata
from flower_dmlp.server.records import ServerCheckpoint, TrainingRecord, generate_id

log = logging.getLogger(__name__)

_RECORD_NAME = "attempts"
_MAX_SENDS = 3  # A node that restarted misses one request.


class _Attempts(StoredSchema):
    model_ids: list[str] = Field(alias="models")  # The models that may be pending at a node.


def allocate_model_id(store: Store) -> str:
    """Return the id of a new model, and note it in the server's `store` until the nodes know its outcome."""
    model_id = generate_id()
    _save_attempts(store, [*_load_attempts(store), model_id])
    return model_id


def commit_model(
    training: TrainingRecord,
    store: Store,
    participants: Participants[NodeMetadata],
    *,
    is_current: bool,
    is_complete: bool,
) -> Job[None]:
    """Tell the nodes of `training` that all have stored it, and the outcome of earlier attempts.

    With `is_current`, it becomes the current model of each node with labels. With `is_complete`, all checkpoints are
    deleted, the server's last, so that `resume` can repeat this.
    """
    earlier_ids = [model_id for model_id in _load_attempts(store) if model_id != training.model_id]
    records = TrainingRecord.load_all(store) if earlier_ids else {}
    trainings = [*(records[model_id] for model_id in earlier_ids if model_id in records), training]
    requests = {
        name: CommitRequest(
            models=_describe_models(trainings, name, has_labels=participants[name].metadata.has_labels),
            current_model_id=training.model_id if is_current else None,
            discarded_model_ids=[model_id for model_id in earlier_ids if model_id not in records],
            is_complete=is_complete,
        )
        for name in training.nodes
    }
    for _ in range(_MAX_SENDS):
        replies = yield Round(requests, EmptyReply, activity="Storing")
        requests = {name: requests[name] for name in replies.failures}
        if all(failure.code != "restarted" for failure in replies.failures.values()):
            break
    for name, failure in replies.failures.items():
        log.warning("The model is stored, but %s lists it only after a run with --resume. %s", name, failure.reason)
    if not replies.failures:
        _save_attempts(store, [] if is_complete else earlier_ids)
        if is_complete:
            store.delete(ServerCheckpoint.record_name)


def _describe_models(trainings: Collection[TrainingRecord], name: str, *, has_labels: bool) -> list[CommittedModel]:
    return [
        CommittedModel(
            model_id=training.model_id,
            leader=training.leader,
            config=training.config,
            mean_outputs=training.mean_outputs if has_labels else {},
        )
        for training in trainings
        if name in training.nodes
    ]


def _load_attempts(store: Store) -> list[str]:
    return _Attempts.model_validate(store.load(_RECORD_NAME).meta).model_ids if _RECORD_NAME in store else []


def _save_attempts(store: Store, model_ids: list[str]) -> None:
    if model_ids:
        store.save(_RECORD_NAME, Record(_Attempts(model_ids=model_ids).model_dump()))
    else:
        store.delete(_RECORD_NAME)
