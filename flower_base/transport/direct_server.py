"""The server's end of direct connections, which bypass the SuperLink after one message."""

import logging
import secrets
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from flwr.app import DEFAULT_TTL

from flower_base.crypto.keys import compute_digest, create_self_signed_certificate
from flower_base.errors import RemoteSafeError
from flower_base.protocol.messages import DIRECT_HOST_NAME, ConnectReply, ConnectRequest, ErrorReply
from flower_base.protocol.serialization import ProtocolMessage, decode, encode
from flower_base.protocol.workflow import RoundKind
from flower_base.transport.flower_transport import FlowerTransport
from flower_base.transport.grpc_server import GrpcTransport, listen_for_nodes

log = logging.getLogger(__name__)

# A connection occupies its SuperNode, so it is closed if Flower's loop ends before the job does.
_IDLE_TIMEOUT = 30.0
# The node's handler must return before its message expires, and may be in a long request.
_MAX_CONNECTION_AGE = 0.75 * DEFAULT_TTL
_CONNECT_FAILED_REASON = (
    "The node cannot connect to the `server-address` in its node config. Check that this address "
    "reaches the strategy's `listen` port, or remove the key. The node's log has the cause."
)


class DirectTransport:
    """Reaches a node over its gRPC stream if it has one, and otherwise through `flower_transport`.

    A request to a node without a stream is wrapped in a `ConnectRequest`. The node either replies
    to it through Flower, or connects and then gets the request again on its stream. As on
    `flower_transport`, an `address` is a Flower node id.
    """

    def __init__(self, flower_transport: FlowerTransport, certificate: bytes) -> None:
        self.grpc_transport = GrpcTransport(
            authenticate=self._redeem_token, idle_timeout=_IDLE_TIMEOUT, max_connection_age=_MAX_CONNECTION_AGE
        )
        self._flower_transport = flower_transport
        self._certificate = certificate
        self._pending: dict[str, ConnectRequest] = {}  # Those whose node has neither connected nor replied.
        self._valid_tokens: dict[bytes, tuple[str, bytes]] = {}
        """The address and connection id of each token. Digests as keys avoid a timing channel."""
        self._last_connection_ids: dict[str, bytes] = {}
        self._indirect_addresses: set[str] = set()
        """The nodes that cannot or do not connect, and so get ordinary Flower messages."""

    def get_addresses(self) -> set[str]:
        return {*self._flower_transport.get_addresses(), *self.grpc_transport.get_addresses()}

    def send_requests(self, kind: RoundKind, requests: Mapping[str, bytes]) -> None:
        self._forward_pending_requests()
        connected = set(self.grpc_transport.get_addresses()) - self._pending.keys()
        flower_requests = {}
        for address, request in requests.items():
            if address in connected:
                self.grpc_transport.send_requests(kind, {address: request})
            elif address in self._indirect_addresses:
                flower_requests[address] = request
            else:
                flower_requests[address] = self._create_connect_request(address, request)
        if flower_requests:
            self._flower_transport.send_requests(kind, flower_requests)

    def collect_replies(self, timeout: float) -> dict[str, bytes | None]:
        replies = self.grpc_transport.collect_replies(timeout)
        self._forward_pending_requests()
        for address, reply in self._flower_transport.collect_replies(0).items():
            was_invited = self._revoke_connect_request(address)
            if was_invited and reply is not None:
                reply = self._read_connect_reply(address, reply)
            replies[address] = reply
        return replies

    def get_last_transfer_time(self, address: str) -> float:
        return self.grpc_transport.get_last_transfer_time(address)

    def _create_connect_request(self, address: str, request: bytes) -> bytes:
        self._revoke_connect_request(address)
        self.grpc_transport.cancel(address)
        connect_request = ConnectRequest(
            request=request,
            certificate=self._certificate,
            token=secrets.token_bytes(32),
            connection_id=secrets.token_bytes(8),
            previous_connection_id=self._last_connection_ids.get(address, b""),
        )
        self._valid_tokens[compute_digest(connect_request.token)] = address, connect_request.connection_id
        self._pending[address] = connect_request
        return encode(connect_request)

    def _redeem_token(self, token: bytes) -> str | None:
        """Return the address that `token` was issued to, at most once. Runs on gRPC's threads."""
        issued_for = self._valid_tokens.pop(compute_digest(token), None)
        if issued_for is None:
            return None
        address, connection_id = issued_for
        self._last_connection_ids[address] = connection_id
        return address

    def _revoke_connect_request(self, address: str) -> bool:
        """Invalidate the pending `ConnectRequest` of `address`. Return whether there was one."""
        pending = self._pending.pop(address, None)
        if pending:
            self._valid_tokens.pop(compute_digest(pending.token), None)
        return pending is not None

    def _forward_pending_requests(self) -> None:
        """Send each newly connected node the request that its `ConnectRequest` wrapped."""
        for address in self._pending.keys() & self.grpc_transport.get_addresses():
            self.grpc_transport.send_requests("query", {address: self._pending[address].request})
            self._revoke_connect_request(address)
            self._flower_transport.cancel(address)

    def _read_connect_reply(self, address: str, reply: bytes) -> bytes | None:
        """Interpret a reply that came through Flower. Return None to have the request retried."""
        has_connected = address in self._last_connection_ids
        try:
            message: ProtocolMessage | None = decode(reply, (ConnectReply, ErrorReply))
        except RemoteSafeError:  # It is the reply to the wrapped request.
            message = None
        if isinstance(message, ConnectReply):
            if has_connected:
                if not message.was_connected:
                    log.warning("Node %s cannot reconnect to its `server-address`.", address)
                return None
            message = ErrorReply(reason=_CONNECT_FAILED_REASON)
        if has_connected:
            return reply
        self._indirect_addresses.add(address)
        if isinstance(message, ErrorReply):  # The node has not given its name, so do not wait for it.
            return encode(ErrorReply(reason=message.reason, code="broken"))
        log.warning(
            "Node %s has no `server-address` in its node config. It gets ordinary messages, "
            "and every round waits for them.",
            address,
        )
        return reply


@contextmanager
def open_direct_transport(flower_transport: FlowerTransport, listen_address: str) -> Iterator[DirectTransport]:
    """Listen on `listen_address` for one job, with a new TLS certificate."""
    certificate, private_key = create_self_signed_certificate(DIRECT_HOST_NAME)
    transport = DirectTransport(flower_transport, certificate)
    with listen_for_nodes(transport.grpc_transport, listen_address, (certificate, private_key)):
        yield transport
