"""Timeouts and a limit for HTTP connections, so that idle or slow clients cannot block the others.

uvicorn times a connection out only between two requests, and counts it only after its TLS handshake.
"""

import asyncio
import os
import socket
import time
from typing import Any

import uvicorn
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

_REQUEST_TIMEOUT = 10.0  # For the TLS handshake and the header, and for a body that is silent or too slow.
_RESPONSE_TIMEOUT = 300.0  # For reading a response. Once it is sent, uvicorn closes an idle connection after 5 s.
_MIN_BODY_BYTES_PER_SECOND = 4096
_MAX_CONNECTIONS = 1000
_MIN_EVICTION_DELAY = 0.1  # Gives the request of a new connection time to arrive.
_POLL_INTERVAL = 0.01


class _Connection(HttpToolsProtocol):
    """One client's connection, from its acceptance."""

    def __init__(self, server: BoundedServer, client_socket: socket.socket) -> None:
        super().__init__(server.config, server.server_state, app_state={})
        self._wait_start_time = time.monotonic()  # Each byte of a body advances it, up to the present.
        self._open_connections = server.open_connections
        self._open_connections.add(self)
        self._is_responding = False  # From the end of a response until the client sends more.
        self._handshake = asyncio.create_task(self._open_transport(client_socket))

    @property
    def client_delay(self) -> float:
        """The seconds for which the client has kept the server waiting, or 0 while its request is processed."""
        is_processing = self.cycle and not (self.cycle.more_body or self.cycle.response_started)
        return 0 if is_processing and not self.flow.write_paused else time.monotonic() - self._wait_start_time

    @property
    def has_timed_out(self) -> bool:
        is_responding = self._is_responding or (self.flow and self.flow.write_paused)
        return self.client_delay > (_RESPONSE_TIMEOUT if is_responding else _REQUEST_TIMEOUT)

    def abort(self) -> None:
        self._open_connections.discard(self)
        if self.transport:
            self.transport.abort()
        else:
            self._handshake.cancel()

    def data_received(self, data: bytes) -> None:
        self._is_responding = False
        super().data_received(data)

    def on_body(self, body: bytes) -> None:
        if not self.cycle.response_started:
            earned_time = len(body) / _MIN_BODY_BYTES_PER_SECOND
            self._wait_start_time = min(self._wait_start_time + earned_time, time.monotonic())
        super().on_body(body)

    def on_response_complete(self) -> None:
        self._wait_start_time = time.monotonic()
        self._is_responding = not self.pipeline
        super().on_response_complete()

    def connection_lost(self, exc: Exception | None) -> None:
        self._open_connections.discard(self)
        super().connection_lost(exc)

    async def _open_transport(self, client_socket: socket.socket) -> None:
        try:
            await self.loop.connect_accepted_socket(lambda: self, client_socket, ssl=self.config.ssl)
        except OSError:  # The TLS handshake failed.
            self._open_connections.discard(self)


class BoundedServer(uvicorn.Server):
    """Accepts connections on `listener`, and leaves half of the process's file descriptors for other uses.

    At its limit, it closes the connection whose client has kept it waiting the longest.
    """

    def __init__(self, config: uvicorn.Config, listener: socket.socket) -> None:
        super().__init__(config)
        self.open_connections: set[_Connection] = set()
        self._listener = listener
        self._max_connections = min(_MAX_CONNECTIONS, os.sysconf("SC_OPEN_MAX") // 2)

    async def startup(self, sockets: Any = None) -> None:
        await super().startup(sockets=[])
        self._listener.setblocking(False)
        self._accept_task = asyncio.create_task(self._accept_connections())

    async def on_tick(self, counter: int) -> bool:
        for connection in [connection for connection in self.open_connections if connection.has_timed_out]:
            connection.abort()
        return await super().on_tick(counter)

    async def shutdown(self, sockets: Any = None) -> None:
        self._accept_task.cancel()
        await super().shutdown()

    async def _accept_connections(self) -> None:
        while True:
            try:
                client_socket, _ = await asyncio.get_running_loop().sock_accept(self._listener)
            except OSError:  # The client has gone, or other code has used up the file descriptors.
                await asyncio.sleep(_POLL_INTERVAL)
                continue
            while len(self.open_connections) >= self._max_connections:
                await self._evict_connection()
            _Connection(self, client_socket)
            await asyncio.sleep(0)  # Serves the open connections during a flood of new ones.

    async def _evict_connection(self) -> None:
        slowest = max(self.open_connections, key=lambda connection: connection.client_delay)
        if slowest.client_delay >= _MIN_EVICTION_DELAY:
            slowest.abort()
        else:
            await asyncio.sleep(_POLL_INTERVAL)
