"""What the handlers of the encrypted mode share: the dispatch of requests, the audit, and checkpoint names."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np

from flower_base.files.schema import Schema
from flower_base.node.identity import NodeIdentity
from flower_base.node.runtime import use_single_blas_thread
from flower_base.protocol.serialization import ProtocolMessage
from flower_base.storage.audit_log import SERVER_PEER, Disclosure
from flower_base.storage.store import Record, Store
from flower_dmlp import messages as m
from flower_dmlp.node.channel import create_channel
from flower_dmlp.node.job_handler import create_disclosure, create_out_of_order_error, describe_evaluation
from flower_dmlp.owner import Owner
from flower_dmlp.rows import Rows


class PhaseDisclosure(NamedTuple):
    """The audit's `description` of a phase's ciphertexts, and whether the audit counts the node's rows for them."""

    description: str
    counts_rows: bool = True


@dataclass(repr=False)
class _EncryptedHandler[R: m.BeginEncryptedRequest | m.OpenEncryptedModelRequest](ABC):
    """The label holder's or a passive party's side of one job."""

    disclosures: ClassVar[dict[m.Phase, PhaseDisclosure]]

    request: R
    identity: NodeIdentity
    owner: Owner

    def __post_init__(self) -> None:
        self.channel = create_channel(self.identity, self.request)

    def handle_request(self, request: ProtocolMessage) -> ProtocolMessage:
        match request:
            case m.BeginEncryptedRequest() | m.OpenEncryptedModelRequest():
                with use_single_blas_thread():  # The number of threads would change the rounding.
                    return self._open()
            case m.RelayRequest():
                with use_single_blas_thread():
                    return self._relay(request)
        raise create_out_of_order_error()

    def describe_disclosure(self, request: ProtocolMessage, reply: ProtocolMessage) -> Disclosure:
        model_id = self.request.model_id
        match reply:
            case m.EvaluateReply():
                return describe_evaluation(reply)
            case m.RelayReply(prediction=m.SharedPrediction(status=status)):
                return create_disclosure("the predictions, with their ids", [SERVER_PEER], len(status), model_id)
            case m.RelayReply() if reply.ciphertexts:
                description, counts_rows = self.disclosures[reply.position.phase]
                return create_disclosure(description, reply.ciphertexts, self.row_count if counts_rows else 0, model_id)
            case m.RelayReply():
                return Disclosure(model_id=model_id)
        return Disclosure()

    @property
    @abstractmethod
    def row_count(self) -> int:
        """The number of rows that the audit records: the label holder's, or the ids that it asked a party about."""

    @abstractmethod
    def _open(self) -> m.RelayReply:
        """Prepare the job. The label holder also returns its first messages."""

    @abstractmethod
    def _relay(self, relay: m.RelayRequest) -> m.RelayReply:
        """Process the other side's messages in `relay`, and return the next ones."""


@dataclass(repr=False)
class EncryptedTrainingHandler(_EncryptedHandler[m.BeginEncryptedRequest]):
    """One attempt at one training. All its state is in the store, so any process can answer any request."""

    load_rows: Callable[[], Rows]

    def get_state(self) -> dict[str, np.ndarray]:
        return {}

    def set_state(self, state: dict[str, np.ndarray]) -> None:
        pass

    @property
    def row_count(self) -> int:
        return self.request.row_counts[self.identity.name]

    @property
    def _main_checkpoint_name(self) -> str:
        """The names of the training's other records start with it."""
        return m.get_checkpoint_name(self.request.training_id, m.ENCRYPTED_CHECKPOINT_ROUND)


@dataclass(repr=False)
class EncryptedPredictionHandler(_EncryptedHandler[m.OpenEncryptedModelRequest]):
    """One prediction with the model in `record`."""

    record: Record
    load_rows: Callable[[Schema], Rows]


def delete_checkpoints(store: Store) -> None:
    """Delete the checkpoints of every encrypted training. They are as large as the data, so a node keeps only one."""
    for name in store.list_names(m.CHECKPOINT_PREFIX):
        if f"-{m.ENCRYPTED_CHECKPOINT_ROUND}" in name.removeprefix(m.CHECKPOINT_PREFIX):
            store.delete(name)
