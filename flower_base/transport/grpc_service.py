"""The definition of the gRPC service, shared by its server and its clients.

A node opens one bidirectional stream. The server writes a request, and the node writes exactly one
reply before it reads the next request. Both are messages of `flower_base.protocol.serialization`, without a wrapper.

A message is sent in chunks of `CHUNK_BYTES`, and a chunk of any other size ends it. While a node receives a long
request, it sends acknowledgements. So the server can tell a slow transfer in either direction from a silent node.
"""

import mmap
import os
from collections.abc import Callable, Iterator

from flower_base.protocol.limits import MAX_MESSAGE_BYTES

SERVICE_NAME = "flower_onoc_dmlp.Transport"
METHOD_NAME = "Connect"
TOKEN_METADATA_KEY = "token-bin"

CHUNK_BYTES = 2**16  # Takes a quarter of a second at 2 Mbit/s.
ACKNOWLEDGEMENT = b""

_THREAD_STACK_BYTES = 8 * 2**20
_MAX_POOL_THREADS = 16  # gRPC starts one for each core.
_OTHER_THREAD_COUNT = 8
_KEEPALIVE_INTERVAL_MS = 20_000
_KEEPALIVE_TIMEOUT_MS = 40_000
# An HTTP/2 ping waits behind the data in flight, which takes 8 s at 2 Mbit/s. gRPC's adaptive window grows too large.
_FLOW_CONTROL_WINDOW_BYTES = 2**21

# Both ends send HTTP/2 pings, so each detects an unreachable peer within a minute.
CHANNEL_OPTIONS = (
    ("grpc.max_send_message_length", MAX_MESSAGE_BYTES),
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    ("grpc.http2.bdp_probe", 0),
    ("grpc.http2.lookahead_bytes", _FLOW_CONTROL_WINDOW_BYTES),
    ("grpc.keepalive_time_ms", _KEEPALIVE_INTERVAL_MS),
    ("grpc.keepalive_timeout_ms", _KEEPALIVE_TIMEOUT_MS),
    ("grpc.http2.ping_timeout_ms", _KEEPALIVE_TIMEOUT_MS),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.http2.min_ping_interval_without_data_ms", _KEEPALIVE_INTERVAL_MS // 2),
)


def require_thread_memory() -> None:
    """Raise `OSError` if a memory limit leaves no room for the threads of gRPC, which would hang or abort."""
    thread_count = min(os.cpu_count() or 1, _MAX_POOL_THREADS) + _OTHER_THREAD_COUNT
    mmap.mmap(-1, thread_count * _THREAD_STACK_BYTES, access=mmap.ACCESS_COPY).close()


def split_message(message: bytes) -> Iterator[bytes]:
    """Yield the chunks of `message`. The last one may be empty."""
    return (message[offset : offset + CHUNK_BYTES] for offset in range(0, len(message) + 1, CHUNK_BYTES))


def receive_message(chunks: Iterator[bytes], on_partial_message: Callable[[], None]) -> bytes | None:
    """Read one message from `chunks`. Return None if the stream ends first, or exceeds `MAX_MESSAGE_BYTES`."""
    received = []
    for chunk in chunks:
        received.append(chunk)
        if len(chunk) != CHUNK_BYTES:
            return b"".join(received)
        if len(received) * CHUNK_BYTES > MAX_MESSAGE_BYTES:
            break
        on_partial_message()
    return None
