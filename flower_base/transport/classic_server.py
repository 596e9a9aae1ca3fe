"""The server's end of the transport over Flower's classic API, which uses a `ClientManager`."""

import logging
import threading
from collections.abc import Collection, Mapping
from contextlib import suppress
from itertools import count
from queue import Empty, SimpleQueue
from typing import Any

from flwr.common import EvaluateIns, FitIns, GetPropertiesIns, Scalar
from flwr.server import ClientManager

from flower_base.protocol.workflow import RoundKind
from flower_base.transport.flower_integration import create_empty_parameters, from_fields
from flower_base.transport.flower_transport import DeliveryError, FlowerTransport

log = logging.getLogger(__name__)


class ClassicTransport(FlowerTransport):
    """Calls each client's proxy on a separate thread, since proxies block."""

    max_reply_reordering = 15.0  # Each proxy call polls the SuperLink by itself, every 3 s.

    def __init__(self, client_manager: ClientManager, method: str) -> None:
        super().__init__()
        self._client_manager = client_manager
        self._method = method
        self._message_ids = map(str, count())
        self._results: SimpleQueue[tuple[str, bytes | DeliveryError]] = SimpleQueue()

    def get_addresses(self) -> list[str]:
        return list(self._client_manager.all())

    def send_messages(self, kind: RoundKind, requests: Mapping[str, bytes]) -> dict[str, str]:
        proxies = dict(self._client_manager.all())
        message_ids = {address: next(self._message_ids) for address in requests.keys() & proxies}
        for address, message_id in message_ids.items():
            arguments = proxies[address], kind, requests[address], message_id
            # A daemon, since a call to a dead SuperNode never returns.
            threading.Thread(target=self._call_proxy, args=arguments, daemon=True).start()
        return message_ids

    def receive_replies(self, message_ids: Collection[str], timeout: float) -> dict[str, bytes | DeliveryError]:
        results: dict[str, bytes | DeliveryError] = {}
        with suppress(Empty):
            while True:
                message_id, result = self._results.get(timeout=0 if results else timeout)
                results[message_id] = result
        return results

    def _call_proxy(self, proxy: Any, kind: RoundKind, request: bytes, message_id: str) -> None:
        config: dict[str, Scalar] = {self._method: request}
        # A proxy's timeout is only its message's time to live. The session limits the wait.
        options = {"timeout": None, "group_id": None}
        try:
            if kind == "train":
                fields = proxy.fit(FitIns(create_empty_parameters(), config), **options).metrics
            elif kind == "evaluate":
                fields = proxy.evaluate(EvaluateIns(create_empty_parameters(), config), **options).metrics
            else:
                fields = proxy.get_properties(GetPropertiesIns(config), **options).properties
        except Exception as error:  # Proxies raise errors of many types for a lost client.
            log.warning("The message to node %s failed: %r", proxy.cid, error)
            self._results.put((message_id, DeliveryError.NODE_UNAVAILABLE))
        else:
            self._results.put((message_id, from_fields(self._method, fields)))
