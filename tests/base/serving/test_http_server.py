"""The HTTP server on real sockets: idle and slow clients, IPv6, and the status of its own failures."""

import errno
import json
import socket
import ssl
import time
from contextlib import ExitStack, contextmanager, suppress

import httpx
import pytest
from starlette.requests import Request

from flower_base.errors import UserError
from flower_base.serving import connections
from flower_base.serving.api import create_app
from flower_base.serving.http_server import HttpServer
from flower_base.serving.request_queue import RequestQueue
from flower_base.transport.endpoint import Endpoint
from sim.transports.processes import find_free_port
from tests.base.serving.test_model_server import METADATA, create_client
from tests.support import TIMEOUT_SECONDS, ServiceClient

HEADER = b"POST /predict HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\nContent-Length: %d\r\n\r\n"
INCOMPLETE_REQUESTS = {
    "idle": b"",
    "header": b"GET /health HTTP/1.1\r\nX-Slow: ",
    "body": HEADER % 10**6,
    "second header": b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\nGET /",
}


class EchoQueue(RequestQueue):
    """Answers each request with `result`, by default its own rows."""

    def __init__(self, result=None):
        super().__init__()
        self.result = result
        self.mark_available(METADATA)

    def add_request(self, request):
        request.set_result(self.result or request.rows)


@contextmanager
def run_http_server(queue=None, host="127.0.0.1", **tls_paths):
    endpoint = Endpoint(f"{host}:{find_free_port()}", **tls_paths)
    server = HttpServer(endpoint, token_file=None, max_rate=1000, deadline=TIMEOUT_SECONDS)
    with server.serve_app(create_app("Test", queue or EchoQueue(), server, TIMEOUT_SECONDS)):
        yield endpoint.port


def connect_to_port(port):
    return socket.create_connection(("127.0.0.1", port), TIMEOUT_SECONDS)


@pytest.mark.parametrize("kind", INCOMPLETE_REQUESTS)
def test_slow_request_times_out(kind, monkeypatch):
    monkeypatch.setattr(connections, "_REQUEST_TIMEOUT", 0.2)
    with run_http_server() as port, connect_to_port(port) as client:
        client.sendall(INCOMPLETE_REQUESTS[kind])
        if kind == "idle":
            assert client.recv(1) == b""
            return
        with pytest.raises(ConnectionError):  # noqa: PT012
            for _ in range(TIMEOUT_SECONDS * 20):
                client.sendall(b"a")
                time.sleep(0.05)


def test_steady_body_and_slow_scoring_may_exceed_timeout(monkeypatch):
    monkeypatch.setattr(connections, "_REQUEST_TIMEOUT", 1)
    body = json.dumps({"rows": [{"a": "a" * 60_000}]}).encode()
    queue = RequestQueue()
    queue.mark_available(METADATA)
    with run_http_server(queue) as port, connect_to_port(port) as client:
        client.sendall(HEADER % len(body))
        for offset in range(0, len(body), 2000):
            client.sendall(body[offset : offset + 2000])
            time.sleep(0.05)
        (request,) = queue.take_batch(TIMEOUT_SECONDS)
        time.sleep(1.5)
        request.set_result([])
        assert client.recv(12) == b"HTTP/1.1 200"


@pytest.mark.parametrize("scheme", ["http", "https"])
def test_waiting_connections_are_evicted_at_limit(scheme, tls, monkeypatch):
    monkeypatch.setattr(connections, "_MAX_CONNECTIONS", 8)
    monkeypatch.setattr(connections, "_REQUEST_TIMEOUT", 10 * TIMEOUT_SECONDS)
    tls_paths = {"cert_path": tls.cert, "key_path": tls.key} if scheme == "https" else {}
    with run_http_server(**tls_paths) as port, ExitStack() as stack:
        clients = [stack.enter_context(connect_to_port(port)) for _ in range(32)]
        for index, client in enumerate([] if tls_paths else clients):
            with suppress(ConnectionError):
                client.sendall(list(INCOMPLETE_REQUESTS.values())[index % 4])
        client = stack.enter_context(ServiceClient(port, scheme, verify=ssl.create_default_context(cafile=tls.ca)))
        assert client.predict_rows([{"a": 1}]) == [{"a": 1}]
        assert clients[0].recv(1) == b""


def test_ipv6_loopback_is_served():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("IPv6 is not available")
    with run_http_server(host="[::1]") as port:
        assert httpx.get(f"http://[::1]:{port}/health", trust_env=False).status_code == 200


@pytest.mark.parametrize(
    ("host", "status_code"),
    [("[::1]:80", 200), ("LOCALHOST", 200), ("[::2]:80", 400), ("[::1", 400), ("", 400), ("127.0.0.1.invalid", 400)],
)
def test_service_without_token_accepts_only_loopback_hosts(host, status_code):
    assert create_client(EchoQueue()).get("/health", headers={"host": host}).status_code == status_code


def test_ipv6_address_requires_brackets():
    with pytest.raises(UserError, match=r"\[::1\]:8080"):
        Endpoint("::1:8000")


def create_translated_error(cause):
    error = UserError("/private/file cannot be read.")
    error.__context__ = cause
    return error


@pytest.mark.parametrize(
    ("error", "status_code", "detail"),
    [
        (OSError(errno.ENOSPC, "", "/private/file"), 503, "The server failed. No space left"),
        (create_translated_error(MemoryError()), 503, "The server failed. Out of memory"),
        (create_translated_error(OSError(errno.EMFILE, "")), 503, "The server failed. Too many open files"),
        (KeyError("/private/file"), 500, "The server failed. Its log has the traceback of a KeyError"),
        (create_translated_error(OSError("truncated")), 422, "/private/file cannot be read"),
    ],
)
def test_status_code_shows_whose_failure_it_is(error, status_code, detail):
    response = create_client(EchoQueue(error)).post("/predict", json={"rows": [{}]})
    assert response.status_code == status_code
    assert response.json()["detail"].startswith(detail)


def test_lack_of_memory_for_body_is_server_failure(monkeypatch):
    async def fail_to_parse(self):
        raise MemoryError

    monkeypatch.setattr(Request, "json", fail_to_parse)
    assert create_client(EchoQueue()).post("/predict", json={"rows": [{}]}).status_code == 503


def test_health_problem_does_not_stop_predictions():
    queue = EchoQueue()
    queue.get_health_problem = lambda: "Too few ids match."
    client = create_client(queue)
    assert client.get("/health").json() == {"ready": False, "detail": "Too few ids match."}
    assert client.post("/predict", json={"rows": [{}]}).status_code == 200
