"""Long messages through a throttling proxy. The timeout covers silence, and not the transfer."""

import socket
import threading
import time
from contextlib import ExitStack, contextmanager, suppress

import pytest

from flower_base.node.identity import NodeIdentity
from flower_base.node.runtime import NodeRuntime
from flower_base.protocol.messages import EmptyReply
from flower_base.protocol.serialization import ProtocolMessage
from flower_base.protocol.workflow import JobSpec, Round
from flower_base.server.session import Session
from flower_base.transport import grpc_service
from flower_base.transport.endpoint import Endpoint
from flower_base.transport.grpc_service import CHUNK_BYTES, receive_message, split_message
from sim.transports.processes import find_free_port
from tests.base.echo import EchoNode
from tests.base.transport.test_grpc import open_transport, start_client

TIMEOUT = 1.5
BYTES_PER_SECOND = 2**19
LONG_MESSAGE_BYTES = int(1.5 * TIMEOUT * BYTES_PER_SECOND)


class BlobMessage(ProtocolMessage):
    data: bytes
    reply_size: int = 0


class BlobNode(EchoNode):
    request_types = (BlobMessage,)

    def handle_request(self, request):
        return BlobMessage(data=bytes(request.reply_size))


@contextmanager
def open_throttling_proxy(port, bytes_per_second, max_bytes=float("inf")):
    """Yield the address of a proxy for one connection to `port`. Each direction stalls after `max_bytes`."""

    def forward_bytes(source, target):
        byte_count = 0
        with suppress(OSError):
            while byte_count < max_bytes and (data := source.recv(2**14)):
                time.sleep(len(data) / bytes_per_second)
                target.sendall(data)
                byte_count += len(data)

    def accept_connection():
        client = sockets.enter_context(listener.accept()[0])
        server = sockets.enter_context(socket.create_connection(("127.0.0.1", port)))
        threading.Thread(target=forward_bytes, args=[server, client], daemon=True).start()
        forward_bytes(client, server)

    with socket.create_server(("127.0.0.1", 0)) as listener, ExitStack() as sockets:
        threading.Thread(target=accept_connection, daemon=True).start()
        yield f"127.0.0.1:{listener.getsockname()[1]}"


def exchange_through_proxy(request_size, reply_size, **proxy_options):
    def run_job(participants):
        session.timeout = transport.timeout = TIMEOUT
        session.join_timeout = 0
        return (yield Round({"a": BlobMessage(data=bytes(request_size), reply_size=reply_size)}, BlobMessage))

    endpoint = Endpoint(f"127.0.0.1:{find_free_port()}")
    with (
        open_transport(endpoint) as transport,
        open_throttling_proxy(endpoint.port, BYTES_PER_SECOND, **proxy_options) as proxy_address,
    ):
        start_client(NodeRuntime(NodeIdentity("a"), BlobNode()), Endpoint(proxy_address))
        session = Session(JobSpec("echo", EmptyReply, run_job), transport)
        return session.run()


def test_transfers_may_exceed_timeout():
    replies = exchange_through_proxy(LONG_MESSAGE_BYTES, LONG_MESSAGE_BYTES)
    assert len(replies.results["a"].data) == LONG_MESSAGE_BYTES


@pytest.mark.parametrize(("request_size", "reply_size"), [(LONG_MESSAGE_BYTES, 0), (0, LONG_MESSAGE_BYTES)])
def test_stalled_transfer_times_out(request_size, reply_size):
    replies = exchange_through_proxy(request_size, reply_size, max_bytes=2 * CHUNK_BYTES)
    assert replies.failures["a"].code == "absent"


@pytest.mark.parametrize("size", [1, CHUNK_BYTES - 1, CHUNK_BYTES, CHUNK_BYTES + 1, 2 * CHUNK_BYTES])
def test_consecutive_messages_are_reassembled(size):
    message = (bytes(range(251)) * 600)[:size]
    chunks = iter([*split_message(message), *split_message(b"next")])
    assert [receive_message(chunks, lambda: None) for _ in range(3)] == [message, b"next", None]


def test_message_over_size_limit_is_not_buffered(monkeypatch):
    monkeypatch.setattr(grpc_service, "MAX_MESSAGE_BYTES", 2 * CHUNK_BYTES)
    assert receive_message(split_message(bytes(3 * CHUNK_BYTES)), lambda: None) is None
