"""Access control for the HTTP service: the bearer token or the host name, and limits on request rate and body size."""

import secrets
import time
from contextlib import suppress
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from flower_base.transport.endpoint import is_loopback_host

MAX_BODY_BYTES = 16 * 2**20
RETRY_HEADERS = {"Retry-After": "1"}

_MAX_PENDING_BYTES = 8 * MAX_BODY_BYTES  # Bounds the memory of all unfinished requests.


def is_authorized(headers: Headers, token: str | None) -> bool:
    """Return whether `headers` carry the bearer token `token`. If that is None, every request is authorized."""
    if token is None:
        return True
    scheme, _, credentials = headers.get("authorization", "").partition(" ")
    return scheme.lower() == "bearer" and secrets.compare_digest(credentials.encode(), token.encode())


def _check_host(headers: Headers) -> None:
    """Prevent DNS rebinding, by which any web page could reach a loopback port. Starlette's check rejects IPv6."""
    with suppress(ValueError):
        if is_loopback_host(urlsplit("//" + headers.get("host", "")).hostname or ""):
            return
    raise HTTPException(400, "Invalid host header. Without a token, use localhost or a loopback address.")


class AccessControlMiddleware:
    """Checks a request before its body is read. `max_rate` is in POSTs per second, and also the largest burst."""

    def __init__(self, app: ASGIApp, token: str | None, max_rate: float) -> None:
        self._app = app
        self._token = token
        self._max_rate = max_rate
        self._max_burst = max(max_rate, 1)
        self._allowance = self._max_burst  # The number of requests that may be accepted now: a token bucket's level.
        self._last_refill_time = time.monotonic()
        self._pending_bytes = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        is_post = scope["method"] == "POST"
        try:
            headers = Headers(scope=scope)
            if self._token is None:
                _check_host(headers)
            if is_post:
                self._check_request(headers)
        except HTTPException as error:
            response = JSONResponse({"detail": error.detail}, error.status_code, error.headers)
            return await response(scope, receive, send)
        if not is_post:
            return await self._app(scope, receive, send)
        body_bytes = 0

        async def receive_with_size_check() -> Message:
            nonlocal body_bytes
            message = await receive()
            chunk_bytes = len(message.get("body", b""))
            body_bytes += chunk_bytes
            self._pending_bytes += chunk_bytes
            self._check_size(body_bytes)
            return message

        try:
            await self._app(scope, receive_with_size_check, send)
        finally:
            self._pending_bytes -= body_bytes

    def _check_request(self, headers: Headers) -> None:
        if not is_authorized(headers, self._token):
            detail = "Send the service's token, as `Authorization: Bearer TOKEN`."
            raise HTTPException(401, detail, {"WWW-Authenticate": "Bearer"})
        self._consume_allowance()
        if "content-length" in headers:
            self._check_size(int(headers["content-length"]))

    def _consume_allowance(self) -> None:
        now = time.monotonic()
        self._allowance = min(self._allowance + (now - self._last_refill_time) * self._max_rate, self._max_burst)
        self._last_refill_time = now
        if self._allowance < 1:
            detail = f"Over {self._max_rate:g} requests per second. Send several rows per request, or raise --max-rate."
            raise HTTPException(429, detail, RETRY_HEADERS)
        self._allowance -= 1

    def _check_size(self, body_bytes: int) -> None:
        if body_bytes > MAX_BODY_BYTES:
            raise HTTPException(413, f"A request may have at most {MAX_BODY_BYTES >> 20} MiB. Send fewer rows.")
        if self._pending_bytes > _MAX_PENDING_BYTES:
            raise HTTPException(429, "Too many rows are waiting. Retry later.", RETRY_HEADERS)
