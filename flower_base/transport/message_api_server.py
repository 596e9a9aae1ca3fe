"""The server's end of the transport over Flower's Message API, which uses a `Grid`."""

import time
from collections.abc import Collection, Mapping

from flwr.app import Message
from flwr.serverapp import Grid

from flower_base.protocol.messages import ErrorReply
from flower_base.protocol.serialization import encode
from flower_base.protocol.workflow import RoundKind
from flower_base.transport.flower_integration import from_record_dict, to_record_dict
from flower_base.transport.flower_transport import DeliveryError, FlowerTransport

# The polling interval grows with the time since the last request, which leaves the CPU to the nodes
# and adds at most 5% to a round. `Grid.send_and_receive` sleeps 3 s on a SuperLink.
_POLL_INTERVAL_FRACTION = 0.05
_MIN_POLL_INTERVAL = 0.01
_MAX_POLL_INTERVAL = 0.5

# By `Error.code`, for which Flower has no public constants. Only Flower 1.42 sends 3, 4 and 8.
_DELIVERY_ERRORS = {
    3: DeliveryError.NODE_UNAVAILABLE,
    4: DeliveryError.NODE_UNAVAILABLE,
    5: DeliveryError.NODE_UNAVAILABLE,
    8: DeliveryError.CLIENT_APP_CRASHED,
}
_REMEDIES = {
    2: "Check that it calls `flower_{method}.register`. ",
    6: "A mod refused the message. Put mods on your own handlers, "
    "as in `@app.train(mods=[...])`, and not on the whole ClientApp. ",
}


class GridTransport(FlowerTransport):
    """Sends messages of the types `KIND.METHOD`, which an app's own handlers do not use."""

    def __init__(self, grid: Grid, method: str) -> None:
        super().__init__()
        self._grid = grid
        self._method = method
        self._last_send_time = self._next_poll_time = time.monotonic()

    def get_addresses(self) -> list[str]:
        return [str(node_id) for node_id in self._grid.get_node_ids()]

    def send_messages(self, kind: RoundKind, requests: Mapping[str, bytes]) -> dict[str, str]:
        messages = [
            Message(to_record_dict(self._method, data), int(address), f"{kind}.{self._method}")
            for address, data in requests.items()
        ]
        message_ids = self._grid.push_messages(messages) if messages else []
        self._last_send_time = self._next_poll_time = time.monotonic()
        # Flower returns an empty id for a message that it rejects, and no ids if all are too large.
        ids_by_address = zip(requests, message_ids, strict=False)
        return {address: message_id for address, message_id in ids_by_address if message_id}

    def receive_replies(self, message_ids: Collection[str], timeout: float) -> dict[str, bytes | DeliveryError]:
        delay = max(self._next_poll_time - time.monotonic(), 0)
        if not message_ids or delay > timeout:
            time.sleep(timeout)
            return {}
        time.sleep(delay)
        replies = list(self._grid.pull_messages(list(message_ids)))
        now = time.monotonic()
        interval = (now - self._last_send_time) * _POLL_INTERVAL_FRACTION
        self._next_poll_time = now + min(max(interval, _MIN_POLL_INTERVAL), _MAX_POLL_INTERVAL)
        return {reply.metadata.reply_to_message_id: self._read_reply(reply) for reply in replies}

    def _read_reply(self, reply: Message) -> bytes | DeliveryError:
        if not reply.has_error():
            return from_record_dict(self._method, reply.content)
        code = reply.error.code
        if code in _DELIVERY_ERRORS:
            return _DELIVERY_ERRORS[code]
        remedy = _REMEDIES.get(code, "").format(method=self._method)
        reason = f"The node's ClientApp failed with Flower's code {code}. {remedy}{reply.error.reason}"
        return encode(ErrorReply(reason=reason, code="broken"))
