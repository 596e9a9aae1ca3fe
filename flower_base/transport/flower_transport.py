"""Tracks the requests that are sent through Flower, and detects those that were lost.

A SuperLink reports neither a dead SuperNode nor a dead ClientApp process:

- A dead SuperNode disappears from the list of nodes when its heartbeat expires.
- A SuperNode handles its messages one at a time, in order. So a slow request is followed by a
  ping, and a reply to the ping alone proves that the request's process died.
"""

import logging
import math
import time
from abc import abstractmethod
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto

from flower_base.protocol.messages import ENCODED_PING_REQUEST, ErrorReply, HandshakeReply
from flower_base.protocol.serialization import encode, has_type
from flower_base.protocol.workflow import RoundKind, Transport
from flower_base.transport.flower_integration import is_deployment_runtime

log = logging.getLogger(__name__)

_NODE_CHECK_INTERVAL = 2.0  # Each check is a request to the SuperLink.
# A SuperNode needs 40 to 60 s to give up on a dead process, so an earlier ping would only wait.
_FIRST_PING_DELAY = 30.0
# A ping can crash too. Each one costs the node a process start, so later ones are rare.
_PING_BACKOFF_FACTOR = 4
_MAX_CONSECUTIVE_CRASHES = 3


class DeliveryError(Enum):
    """Why a message will get no reply."""

    NODE_UNAVAILABLE = auto()
    CLIENT_APP_CRASHED = auto()


@dataclass
class _PendingRequest:
    message_id: str | None  # None if Flower did not accept the message.
    ping_delay: float
    sent_at: float = field(default_factory=time.monotonic)
    ping_ids: set[str] = field(default_factory=set)
    crash_deadline: float = math.inf  # Set by the reply to a ping. The request's own reply must have arrived by then.


class FlowerTransport(Transport):
    """Base class of the transports over Flower's two APIs. Addresses are Flower's node ids."""

    max_reply_reordering = 0.0  # Seconds by which `receive_replies` may return a reply later than one that followed it.

    def __init__(self) -> None:
        self._pending: dict[str, _PendingRequest] = {}
        self._crash_counts: Counter[str] = Counter()
        self._last_node_check_time = time.monotonic()
        # The simulation engine reports a crash itself. It also runs a node's messages concurrently,
        # so that a ping could overwrite the node's context.
        self._first_ping_delay = _FIRST_PING_DELAY if is_deployment_runtime() else math.inf

    @abstractmethod
    def get_addresses(self) -> Collection[str]:
        """Return the nodes that Flower lists as online."""

    @abstractmethod
    def send_messages(self, kind: RoundKind, requests: Mapping[str, bytes]) -> dict[str, str]:
        """Send `requests` without blocking. Return the ids of the accepted messages by address."""

    @abstractmethod
    def receive_replies(self, message_ids: Collection[str], timeout: float) -> dict[str, bytes | DeliveryError]:
        """Return the available replies by message id, waiting up to `timeout` seconds for any."""

    def send_requests(self, kind: RoundKind, requests: Mapping[str, bytes]) -> None:
        message_ids = self.send_messages(kind, requests)
        for address in requests:
            self._pending[address] = _PendingRequest(message_ids.get(address), self._first_ping_delay)

    def cancel(self, address: str) -> None:
        """Stop waiting for the reply from `address`, which is reachable by other means."""
        self._pending.pop(address, None)
        self._crash_counts.pop(address, None)

    def collect_replies(self, timeout: float) -> dict[str, bytes | None]:
        # Checked first, so that a node's last reply is still received.
        offline_addresses = self._find_offline_addresses()
        message_ids = [
            message_id
            for request in self._pending.values()
            if request.message_id
            for message_id in (request.message_id, *request.ping_ids)
        ]
        received = self.receive_replies(message_ids, timeout)
        replies = {}
        for address, request in list(self._pending.items()):
            if any(isinstance(received.get(ping_id), bytes) for ping_id in request.ping_ids):
                request.crash_deadline = time.monotonic() + self.max_reply_reordering
            result = _match_reply(request, received, is_offline=address in offline_addresses)
            if result is None:
                self._send_ping_if_due(address, request)
            else:
                del self._pending[address]
                replies[address] = self._convert_result(address, result)
        return replies

    def _find_offline_addresses(self) -> set[str]:
        now = time.monotonic()
        if not self._pending or now - self._last_node_check_time < _NODE_CHECK_INTERVAL:
            return set()
        self._last_node_check_time = now
        offline_addresses = self._pending.keys() - self.get_addresses()
        for address in offline_addresses:
            log.warning("Node %s is offline.", address)
        return offline_addresses

    def _send_ping_if_due(self, address: str, request: _PendingRequest) -> None:
        if time.monotonic() - request.sent_at >= request.ping_delay:
            request.ping_delay *= _PING_BACKOFF_FACTOR
            ping_ids = self.send_messages("query", {address: ENCODED_PING_REQUEST})
            request.ping_ids.update(ping_ids.values())

    def _convert_result(self, address: str, result: bytes | DeliveryError) -> bytes | None:
        """Return a reply, None for a request to retry, or a failure after repeated crashes."""
        if isinstance(result, bytes):
            if not has_type(result, HandshakeReply):  # A handshake precedes each retry.
                self._crash_counts.pop(address, None)
            return result
        if result is DeliveryError.NODE_UNAVAILABLE:
            return None
        log.warning("The ClientApp process of node %s ended without a reply.", address)
        self._crash_counts[address] += 1
        if self._crash_counts[address] < _MAX_CONSECUTIVE_CRASHES:
            return None
        reason = (
            f"The node's ClientApp process crashed {_MAX_CONSECUTIVE_CRASHES} times in a row. "
            "Check the SuperNode's log and available memory."
        )
        return encode(ErrorReply(reason=reason))


def _match_reply(
    request: _PendingRequest, received: Mapping[str, bytes | DeliveryError], *, is_offline: bool
) -> bytes | DeliveryError | None:
    """Return the result of `request`, or None while it may still get a reply."""
    if request.message_id and request.message_id in received:
        return received[request.message_id]
    if request.message_id is None or is_offline:
        return DeliveryError.NODE_UNAVAILABLE
    if time.monotonic() >= request.crash_deadline:
        return DeliveryError.CLIENT_APP_CRASHED
    return None
