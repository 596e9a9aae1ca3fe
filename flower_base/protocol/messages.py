"""The messages that every method uses: the handshake, liveness checks, errors and direct connections."""

from typing import Literal

from pydantic import Field, field_validator

from flower_base.errors import replace_control_characters
from flower_base.protocol.limits import NODE_NAME_PATTERN
from flower_base.protocol.serialization import ProtocolMessage, encode

NONCE_BYTES = 16

SERVE_PURPOSE = "serve"
"""The `purpose` of a job that stays open for prediction requests. It ends when a node's files change."""

DIRECT_HOST_NAME = "direct-connection.invalid"
"""The host name in a job's certificate. A node verifies it instead of the host name that it connects to."""

_PUBLIC_KEY_BYTES = 32
_MAX_REASON_LENGTH = 2000


class EmptyReply(ProtocolMessage):
    """Acknowledges a request that has no result."""


class ErrorReply(ProtocolMessage):
    """Replaces the expected reply. `reason` contains no data value or path."""

    reason: str
    code: Literal["refused", "absent", "restarted", "broken"] = "refused"
    """- `refused`: the node raised an error.
    - `absent`: the node did not reply, or needs a new handshake.
    - `restarted`: the node lost the job's state, or its files changed.
    - `broken`: the node's app failed before it could reply to the handshake.
    """

    @property
    def is_transient(self) -> bool:
        """Whether the node was absent or restarted, so that a new job may succeed."""
        return self.code in ("absent", "restarted")

    @field_validator("reason")
    @classmethod
    def _sanitize_reason(cls, reason: str) -> str:
        """Make another party's text safe for a terminal and a log."""
        return replace_control_characters(reason[:_MAX_REASON_LENGTH].replace("\n", " "))


class HandshakeRequest(ProtocolMessage):
    """Asks a node to authenticate itself. A new `session_id` makes the node discard its job state."""

    audit_name = "Hello"

    method: str
    purpose: str
    session_id: bytes
    challenge: bytes = Field(min_length=_PUBLIC_KEY_BYTES, max_length=_PUBLIC_KEY_BYTES)
    """An ephemeral public key, from which the node computes its proof."""


class HandshakeReply(ProtocolMessage):
    """A node's name and public key, with a proof that it holds the private key."""

    name: str = Field(pattern=NODE_NAME_PATTERN)
    public_key: bytes = Field(min_length=_PUBLIC_KEY_BYTES, max_length=_PUBLIC_KEY_BYTES)
    proof: bytes
    nonce: bytes = Field(min_length=NONCE_BYTES, max_length=NONCE_BYTES)
    metadata: bytes
    """The method's encoded node metadata, or an `ErrorReply` that tells the server not to wait for this node."""


class HandshakeRejection(ErrorReply):
    """Tells a client why the server does not accept it."""

    audit_name = "Dismissal"


class PingRequest(ProtocolMessage):
    """Checks that a node is alive, can answer `query_count` queries and, in a service, has unchanged files."""

    audit_name = "Ping"

    query_count: int = Field(default=0, ge=0)


class PingReply(ProtocolMessage):
    """What the node's query budget has left, or None if it has no limit."""

    remaining_queries: int | None = None


ENCODED_PING_REQUEST = encode(PingRequest())


class Heartbeat(ProtocolMessage):
    """Sent instead of a reply by a node in a long task. The server responds with a `PollRequest`."""

    activity: str = Field(pattern=r"^[A-Za-z ]{1,40}$")
    progress: tuple[int, int | None]


class PollRequest(ProtocolMessage):
    """Asks for the reply that a node is still computing."""


ENCODED_POLL_REQUEST = encode(PollRequest())


class ConnectRequest(ProtocolMessage):
    """Wraps `request` in a Flower message, and invites the node to open a direct connection.

    A node without a `server-address` handles `request` as if it were not wrapped.
    """

    request: bytes
    certificate: bytes
    token: bytes  # Authenticates the node for one connection.
    connection_id: bytes
    previous_connection_id: bytes  # Identifies the node's last connection in this job. It is empty before the first.


class ConnectReply(ProtocolMessage):
    """The reply to a `ConnectRequest`, once the direct connection has ended or failed to open."""

    was_connected: bool
