"""The gRPC server of the commands and of direct connections."""

import logging
import math
import threading
import time
from collections.abc import Callable, Generator, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import chain, count
from queue import Empty, SimpleQueue

import grpc

from flower_base.errors import UserError
from flower_base.protocol.limits import MAX_NODES
from flower_base.protocol.progress import ProgressCallback
from flower_base.protocol.workflow import LOCAL_ADDRESS, JobSpec, RequestHandler, RoundKind
from flower_base.server.session import Session
from flower_base.storage.pinned_keys import PinnedKeyStore
from flower_base.transport.endpoint import Endpoint
from flower_base.transport.grpc_service import (
    ACKNOWLEDGEMENT,
    CHANNEL_OPTIONS,
    CHUNK_BYTES,
    METHOD_NAME,
    SERVICE_NAME,
    TOKEN_METADATA_KEY,
    receive_message,
    require_thread_memory,
    split_message,
)

log = logging.getLogger(__name__)

_MAX_CONNECTIONS = 2 * MAX_NODES  # A restarted node's old connection may still be open.
_EXPIRY_CHECK_INTERVAL = 1.0  # Bounds how long an idle stream delays the process's exit.


@dataclass(eq=False)
class _Connection:
    """One node's stream. `None` in `requests` ends the thread that serves it."""

    cancel: Callable[[], object]
    requests: SimpleQueue[_Request | None] = field(default_factory=SimpleQueue)
    opened_at: float = field(default_factory=time.monotonic)
    reply_deadline: float = math.inf
    last_transfer_time: float = -math.inf  # When part of a long request or reply last arrived.


@dataclass(eq=False)
class _Request:
    address: str
    data: bytes
    connection: _Connection | None
    reply: bytes | None = None


@dataclass(eq=False, repr=False, kw_only=True)
class GrpcTransport:
    """A transport to the nodes that have opened a stream to `listen_for_nodes`.

    A stream is closed between two requests once `collect_replies` has not been called for `idle_timeout` seconds, or
    the stream is `max_connection_age` seconds old.
    """

    timeout: float = math.inf  # Seconds without a reply or part of a transfer before a node's stream is cancelled.
    local_handler: RequestHandler | None = None  # Handles the requests of a node in this process, at `LOCAL_ADDRESS`.
    authenticate: Callable[[bytes], str | None] | None = None
    """Maps a client's token to its address, or to None to refuse it. By default every client gets a new address."""
    idle_timeout: float = math.inf
    max_connection_age: float = math.inf

    def __post_init__(self) -> None:
        self._connection_numbers = count()
        self._last_collect_time = time.monotonic()
        self._connections: dict[str, _Connection] = {}
        self._connections_lock = threading.Lock()
        self._pending: dict[str, _Request] = {}
        self._state_changed = threading.Event()  # Set when a reply arrives, and when a stream opens or closes.

    def get_addresses(self) -> list[str]:
        return [*self._connections, *([LOCAL_ADDRESS] if self.local_handler else [])]

    def send_requests(self, kind: RoundKind, requests: Mapping[str, bytes]) -> None:
        for address, data in requests.items():
            connection = self._connections.get(address)
            request = self._pending[address] = _Request(address, data, connection)
            if connection:
                connection.requests.put(request)
            elif address == LOCAL_ADDRESS:
                threading.Thread(target=self._handle_local_request, args=[request], daemon=True).start()

    def cancel(self, address: str) -> None:
        """Stop waiting for the reply from `address`."""
        self._pending.pop(address, None)

    def collect_replies(self, timeout: float) -> dict[str, bytes | None]:
        self._last_collect_time = time.monotonic()
        self._state_changed.wait(timeout)
        self._state_changed.clear()
        completed = [
            address for address, request in self._pending.items() if request.reply is not None or self._is_lost(request)
        ]
        return {address: self._pending.pop(address).reply for address in completed}

    def get_last_transfer_time(self, address: str) -> float:
        connection = self._connections.get(address)
        return connection.last_transfer_time if connection else -math.inf

    def serve_stream(self, chunks: Iterator[bytes], context: grpc.ServicerContext) -> Iterator[bytes]:
        """Handle one node's RPC: yield each request for it, and read its reply."""
        token = dict(context.invocation_metadata()).get(TOKEN_METADATA_KEY, b"")
        address = self.authenticate(token) if self.authenticate else str(next(self._connection_numbers))
        if address is None:
            context.abort(grpc.StatusCode.UNAUTHENTICATED, "The token is missing or invalid.")
            return
        connection = _Connection(context.cancel)
        with self._connections_lock:
            self._connections[address] = connection
        self._state_changed.set()
        if not context.add_callback(lambda: self._close_connection(address, connection)):
            self._close_connection(address, connection)  # The RPC has already terminated.
        while request := self._wait_for_request(connection):
            connection.reply_deadline = time.monotonic() + self.timeout
            request.reply = yield from self._exchange_messages(connection, request.data, chunks)
            connection.reply_deadline = math.inf
            if request.reply is None or self._is_expired(connection):
                break
            self._state_changed.set()
        self._close_connection(address, connection)

    def _exchange_messages(
        self, connection: _Connection, request: bytes, chunks: Iterator[bytes]
    ) -> Generator[bytes, None, bytes | None]:
        """Yield the chunks of `request`, and return the reply in `chunks`, or None if the stream ends."""
        full_chunk_count = len(request) // CHUNK_BYTES
        if not full_chunk_count:
            yield request
            return self._receive_reply(connection, chunks, 0)
        with ThreadPoolExecutor(1) as executor:  # Reads acknowledgements while flow control blocks this thread.
            reply = executor.submit(self._receive_reply, connection, chunks, full_chunk_count)
            yield from split_message(request)
            return reply.result()

    def _receive_reply(
        self, connection: _Connection, chunks: Iterator[bytes], max_acknowledgements: int
    ) -> bytes | None:
        def record_transfer() -> None:
            connection.last_transfer_time = time.monotonic()
            connection.reply_deadline = connection.last_transfer_time + self.timeout

        with suppress(grpc.RpcError):
            for index, chunk in enumerate(chunks):
                if chunk != ACKNOWLEDGEMENT or index == max_acknowledgements:
                    return receive_message(chain([chunk], chunks), record_transfer)
                record_transfer()
        return None

    def _wait_for_request(self, connection: _Connection) -> _Request | None:
        while not self._is_expired(connection):
            with suppress(Empty):
                return connection.requests.get(timeout=_EXPIRY_CHECK_INTERVAL)
        return None

    def _is_expired(self, connection: _Connection) -> bool:
        now = time.monotonic()
        is_idle = now - self._last_collect_time > self.idle_timeout
        is_too_old = now - connection.opened_at > self.max_connection_age
        # The interpreter joins gRPC's threads at exit, before any finalizer can stop the server.
        return is_idle or is_too_old or not threading.main_thread().is_alive()

    def _close_connection(self, address: str, connection: _Connection) -> None:
        with self._connections_lock:
            if self._connections.get(address) is connection:
                del self._connections[address]
        connection.requests.put(None)
        self._state_changed.set()

    def _is_lost(self, request: _Request) -> bool:
        """Return whether `request` can no longer get a reply. Cancel its stream if it has timed out."""
        if request.address == LOCAL_ADDRESS:
            return False
        connection = request.connection
        if connection is None:
            return True
        if time.monotonic() > connection.reply_deadline:
            connection.cancel()
            return True
        return self._connections.get(request.address) is not connection

    def _handle_local_request(self, request: _Request) -> None:
        assert self.local_handler
        request.reply = self.local_handler(request.data)
        self._state_changed.set()


@contextmanager
def listen_for_nodes(transport: GrpcTransport, address: str, key_pair: tuple[bytes, bytes] | None) -> Iterator[None]:
    """Accept nodes for `transport` on `address`. `key_pair` is a TLS certificate and its private key."""
    require_thread_memory()
    handler = grpc.stream_stream_rpc_method_handler(transport.serve_stream)
    server = grpc.server(
        ThreadPoolExecutor(_MAX_CONNECTIONS),  # Threads start on demand.
        handlers=[grpc.method_handlers_generic_handler(SERVICE_NAME, {METHOD_NAME: handler})],
        # With SO_REUSEPORT, two servers could bind one port and each get some of the nodes.
        options=[*CHANNEL_OPTIONS, ("grpc.so_reuseport", 0)],
        maximum_concurrent_rpcs=_MAX_CONNECTIONS,
    )
    try:
        if key_pair:
            certificate, private_key = key_pair
            server.add_secure_port(address, grpc.ssl_server_credentials([(private_key, certificate)]))
        else:
            server.add_insecure_port(address)
    except RuntimeError:
        raise UserError(f"Cannot listen on {address}. Choose a free port on this machine.") from None
    server.start()
    try:
        yield
    finally:
        server.stop(grace=0).wait()


def run_grpc_job[T](
    job_spec: JobSpec[T],
    endpoint: Endpoint,
    timeout: float,
    pinned_keys: PinnedKeyStore | None = None,
    on_progress: ProgressCallback | None = None,
    local_handler: RequestHandler | None = None,
) -> Session[T]:
    """Listen on `endpoint` and run one job. Return the session, which has the job's `result` and byte counts."""
    transport = GrpcTransport(timeout=timeout, local_handler=local_handler)
    with listen_for_nodes(transport, endpoint.address, endpoint.read_key_pair()):
        session = Session(
            job_spec,
            transport,
            timeout=timeout,
            join_timeout=timeout,
            pinned_keys=pinned_keys,
            on_round=on_progress,
            on_progress=on_progress,
        )
        log.info("Listening on %s.", endpoint.address)
        session.run()
    return session
