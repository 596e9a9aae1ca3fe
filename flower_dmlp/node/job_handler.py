"""The interface of a job's handler on a node, and the audit descriptions that several handlers share."""

from collections.abc import Iterable
from typing import Protocol

import numpy as np

from flower_base.errors import RemoteSafeError
from flower_base.protocol.serialization import ProtocolMessage
from flower_base.storage.audit_log import Disclosure
from flower_dmlp.messages import EvaluateReply

# Every disclosure description, here and in the handlers, is a stored value of the audit log. Do not reword one.
ID_FINGERPRINT = "the count of its ids, and perhaps a hash of them all"
BLINDED_IDS = "its ids, blinded"
INTERSECTION_TAGS = "tags that show which of the peer's ids it has"


class JobHandler(Protocol):
    """A node's side of one training or one prediction.

    `DmlpNode` authenticates the peers, creates the handler from the request that opens the job, and then passes it
    every request of the job, starting with the opening one.
    """

    @property
    def request(self) -> ProtocolMessage:
        """The request that opened the job."""

    def handle_request(self, request: ProtocolMessage) -> ProtocolMessage:
        """Return the reply to `request`, or raise `create_out_of_order_error()` if it is not part of this job."""

    def describe_disclosure(self, request: ProtocolMessage, reply: ProtocolMessage) -> Disclosure:
        """Describe for the audit log what `reply` discloses, and to whom."""

    def get_state(self) -> dict[str, np.ndarray]:
        """Return what another process needs to continue, besides the opening request, the store and the data."""

    def set_state(self, state: dict[str, np.ndarray]) -> None:
        """Continue from the result of `get_state`."""


def create_out_of_order_error() -> RemoteSafeError:
    """Create the error for a request that does not belong to the current job."""
    return RemoteSafeError("The request arrived out of order. Run the job again.")


def create_disclosure(
    description: str, peers: Iterable[str], row_count: int = 0, model_id: str | None = None
) -> Disclosure:
    """Create the audit record of a reply about `row_count` rows that `peers` can read."""
    return Disclosure(description=description, peers=list(peers), row_count=row_count, model_id=model_id)


def describe_evaluation(reply: EvaluateReply) -> Disclosure:
    """Describe what the leader's scores on its test rows disclose to the server."""
    return Disclosure(description="scores on its test rows", row_count=int(reply.metrics["num-examples"]))
