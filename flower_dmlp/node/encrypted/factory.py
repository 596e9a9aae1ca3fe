"""Selects the handler for a node's role in a job of the encrypted mode."""

from collections.abc import Callable
from dataclasses import dataclass, field

from flower_base.errors import RemoteSafeError
from flower_base.files.schema import Schema
from flower_base.node.identity import NodeIdentity
from flower_dmlp.messages import BeginEncryptedRequest, OpenEncryptedModelRequest
from flower_dmlp.node.encrypted.label_holder.prediction_handler import LabelHolderPredictionHandler
from flower_dmlp.node.encrypted.label_holder.service_handler import LabelHolderServiceHandler, MaskedScores
from flower_dmlp.node.encrypted.label_holder.training_handler import LabelHolderTrainingHandler
from flower_dmlp.node.encrypted.passive_party.prediction_handler import PassivePartyPredictionHandler, TaggedRowsCache
from flower_dmlp.node.encrypted.passive_party.training_handler import PassivePartyTrainingHandler
from flower_dmlp.node.job_handler import JobHandler
from flower_dmlp.node.model_records import ModelKind, load_model_record
from flower_dmlp.owner import Owner
from flower_dmlp.rows import Rows


@dataclass
class _ServiceCache:
    """What a service reuses in its next session with the model `model_id`."""

    model_id: str
    scores: dict[str, MaskedScores] = field(default_factory=dict)
    rows: TaggedRowsCache = field(default_factory=TaggedRowsCache)


class EncryptedHandlerFactory:
    """Creates one node's handlers, and holds the cache that outlives a service's sessions."""

    _service_cache: _ServiceCache | None = None

    def create_training_handler(
        self, request: BeginEncryptedRequest, identity: NodeIdentity, owner: Owner, load_rows: Callable[[], Rows]
    ) -> JobHandler:
        """Create the handler for the role that `request` gives this node."""
        if owner.hidden is not None:
            raise RemoteSafeError(
                "`Owner(hidden=)` or --hidden has no effect in the encrypted mode, where a node derives its hidden "
                "layer from its columns. Omit it, or train by gossip."
            )
        if request.label_holder == identity.name:
            return LabelHolderTrainingHandler(request, identity, owner, load_rows)
        return PassivePartyTrainingHandler(request, identity, owner, load_rows)

    def create_prediction_handler(
        self,
        request: OpenEncryptedModelRequest,
        identity: NodeIdentity,
        owner: Owner,
        load_rows: Callable[[Schema], Rows],
        *,
        is_serving: bool,
    ) -> JobHandler:
        """Create the handler for the role that this node had in the training of the requested model."""
        kind, _, record = load_model_record(identity, request.model_id)
        if kind is ModelKind.GOSSIP:
            raise RemoteSafeError(f"Model {request.model_id} was trained by gossip. Run the job again.")
        cache = self._service_cache
        if not is_serving or cache is None or cache.model_id != request.model_id:
            cache = _ServiceCache(request.model_id)
        self._service_cache = cache if is_serving else None
        if kind is ModelKind.PASSIVE_PARTY:
            return PassivePartyPredictionHandler(request, identity, owner, record, load_rows, cache.rows)
        if is_serving:
            return LabelHolderServiceHandler(request, identity, owner, record, load_rows, cache.scores)
        return LabelHolderPredictionHandler(request, identity, owner, record, load_rows)
