"""The HTTP server of the `serve` commands. It listens beyond loopback only with both TLS and a token."""

import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from flower_base.errors import UserError
from flower_base.transport.endpoint import Endpoint

if TYPE_CHECKING:
    from starlette.types import ASGIApp

_MIN_TOKEN_LENGTH = 16  # Too long to guess online.
_LISTEN_BACKLOG = 2048
_SHUTDOWN_TIMEOUT = 2  # Lets pending requests receive their 503.


@dataclass(frozen=True)
class HttpServer:
    """The options of `serve` that concern HTTP clients."""

    endpoint: Endpoint
    token_file: Path | None
    max_rate: float  # The maximum number of requests per second.
    deadline: float  # Seconds that a request waits for a missing node.

    def __post_init__(self) -> None:
        endpoint = self.endpoint
        if bool(endpoint.cert_path) != bool(endpoint.key_path):
            raise UserError("HTTPS needs both --http-cert and --http-key.")
        is_secured = self.token is not None and endpoint.cert_path is not None
        if not (is_secured or endpoint.is_loopback):
            raise UserError(
                f"{endpoint.address} is not on loopback, so others could request predictions or intercept them. "
                "Pass --http-cert, --http-key and --token-file."
            )
        endpoint.read_key_pair()  # Validates the TLS files.

    @cached_property
    def token(self) -> str | None:
        """The bearer token that clients must send, if any."""
        if not self.token_file:
            return None
        token = self.token_file.read_text(encoding="utf-8-sig", errors="replace").strip()
        if len(token) < _MIN_TOKEN_LENGTH or not (token.isascii() and token.isprintable()):
            raise UserError(
                f"{self.token_file} must hold one line of {_MIN_TOKEN_LENGTH} or more ASCII characters. "
                "Generate a token with: openssl rand -hex 32"
            )
        return token

    @property
    def url(self) -> str:
        scheme = "https" if self.endpoint.cert_path else "http"
        return f"{scheme}://{self.endpoint.address}"

    @contextmanager
    def serve_app(self, app: ASGIApp) -> Iterator[None]:
        """Serve `app` on a background thread for the duration of the block."""
        import uvicorn

        from flower_base.serving.connections import BoundedServer

        config = uvicorn.Config(
            app,
            ssl_certfile=self.endpoint.cert_path,
            ssl_keyfile=self.endpoint.key_path,
            timeout_graceful_shutdown=_SHUTDOWN_TIMEOUT,
            log_level="warning",
            lifespan="off",
            ws="none",
        )
        with self._bind_socket() as server_socket:
            server = BoundedServer(config, server_socket)
            thread = threading.Thread(target=server.run, daemon=True)
            thread.start()
            try:
                yield
            finally:
                server.should_exit = True
                thread.join(_SHUTDOWN_TIMEOUT + 1)

    def _bind_socket(self) -> socket.socket:
        host = self.endpoint.host.strip("[]")
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        try:
            server_socket = socket.create_server((host, self.endpoint.port), family=family, backlog=_LISTEN_BACKLOG)
        except OSError:
            raise UserError(f"Cannot listen on {self.endpoint.address}. Choose a free port on this machine.") from None
        server_socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return server_socket
