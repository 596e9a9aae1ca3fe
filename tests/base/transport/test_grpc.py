"""The gRPC transport with real clients on loopback, including faulty ones."""

import re
import threading
import time
from contextlib import contextmanager, suppress

import pytest

from flower_base.crypto.keys import KeyPair
from flower_base.errors import UserError
from flower_base.node.identity import NodeIdentity
from flower_base.node.runtime import NodeRuntime, run_in_background
from flower_base.protocol.messages import ENCODED_POLL_REQUEST, HandshakeRequest, Heartbeat
from flower_base.protocol.progress import track_progress
from flower_base.protocol.serialization import decode, encode, has_type
from flower_base.server.session import Session
from flower_base.transport import grpc_client, grpc_server
from flower_base.transport.endpoint import Endpoint
from flower_base.transport.grpc_client import run_client
from flower_base.transport.grpc_server import GrpcTransport, listen_for_nodes, run_grpc_job
from sim.transports.processes import find_free_port
from tests.base.echo import EchoMessage, EchoNode, create_job_spec, create_runtime
from tests.support import create_certificates, wait_until


@pytest.fixture
def endpoint():
    return Endpoint(f"127.0.0.1:{find_free_port()}")


class BlockingHandler:
    """Does not reply until `unblock` is called."""

    def __init__(self):
        self._event = threading.Event()
        self.unblock = self._event.set

    def __call__(self, request):
        self._event.wait()
        return b""


class SlowNode(EchoNode):
    def __init__(self, duration, *, reports_progress=True):
        super().__init__()
        self.duration = duration
        self.reports_progress = reports_progress
        self.completed_request_count = 0

    def handle_request(self, request):
        steps = range(int(self.duration * 20))
        if self.reports_progress:
            steps = track_progress(steps, "Counting", len(steps))
        for _ in steps:
            time.sleep(0.05)
        self.completed_request_count += 1
        return request


@contextmanager
def open_transport(endpoint, **options):
    transport = GrpcTransport(**options)
    with listen_for_nodes(transport, endpoint.address, endpoint.read_key_pair()):
        yield transport


def start_client(handle_request, endpoint):
    def run_until_timeout():
        with suppress(UserError):  # It times out soon after the test's last server stops.
            run_client(handle_request, endpoint, timeout=5)

    threading.Thread(target=run_until_timeout, daemon=True).start()


def get_replying_nodes(session):
    (replies,) = session.result
    return list(replies.results)


def test_client_serves_consecutive_jobs(endpoint):
    start_client(create_runtime("a"), endpoint)
    for _ in range(2):
        assert get_replying_nodes(run_grpc_job(create_job_spec(1), endpoint, timeout=60)) == ["a"]


def test_faulty_clients_do_not_end_job(endpoint, monkeypatch):
    faulty_handlers = {
        "malformed": lambda request: b"\xc1",
        "oversized": lambda request: bytes(2**20),
        "duplicate name": create_runtime("a"),
        "unresponsive": BlockingHandler(),
    }
    called_handlers = set()

    def start_faulty_client(name):
        def handle_request(request):
            called_handlers.add(name)
            return faulty_handlers[name](request)

        start_client(handle_request, endpoint)

    def before_round(round_index):
        if round_index == 1:
            for name in faulty_handlers:
                start_faulty_client(name)
            wait_until(lambda: len(transport.get_addresses()) == 5)
        if round_index == 2:
            wait_until(lambda: called_handlers == set(faulty_handlers))
        if round_index > 2 and len(session.registry.rejections) < 2:
            time.sleep(0.1)  # The session reads their replies only during rounds.

    options = dict(grpc_server.CHANNEL_OPTIONS) | {"grpc.max_receive_message_length": 2**16}
    monkeypatch.setattr(grpc_server, "CHANNEL_OPTIONS", options.items())
    with open_transport(endpoint) as transport:
        start_client(create_runtime("a"), endpoint)
        session = Session(create_job_spec(1, round_count=200, before_round=before_round), transport)
        all_replies = session.run()
        faulty_handlers["unresponsive"].unblock()
    assert all(list(replies.results) == ["a"] for replies in all_replies)
    reasons = " ".join(session.registry.rejections.values())
    assert "malformed" in reasons
    assert "is taken" in reasons


def test_client_reports_certificate_of_another_ca(endpoint, tls, tmp_path):
    client = Endpoint(endpoint.address, ca_path=create_certificates(tmp_path).ca)
    server = Endpoint(endpoint.address, cert_path=tls.cert, key_path=tls.key)
    with open_transport(server), pytest.raises(UserError, match="TLS with"):
        run_client(create_runtime("a"), client, timeout=0)


@pytest.mark.parametrize(("days_ago", "cause"), [(5, "has expired"), (-5, "is not yet valid")])
def test_client_reports_certificate_outside_validity_period(endpoint, tmp_path, days_ago, cause):
    tls = create_certificates(tmp_path, days_ago)
    server = Endpoint(endpoint.address, cert_path=tls.cert, key_path=tls.key)
    with open_transport(server), pytest.raises(UserError, match=f"certificate {cause}"):
        run_client(create_runtime("a"), Endpoint(endpoint.address, ca_path=tls.ca), timeout=0)


def test_reconnecting_client_leaks_no_threads(endpoint, monkeypatch):
    monkeypatch.setattr(grpc_client, "_RETRY_INTERVAL", 0.001)
    initial_thread_count = threading.active_count()
    with pytest.raises(UserError, match="Waiting for a server"):
        run_client(create_runtime("a"), endpoint, timeout=0.5)
    wait_until(lambda: threading.active_count() <= initial_thread_count + 5)


def test_client_reports_server_of_another_service(endpoint, monkeypatch):
    monkeypatch.setattr(grpc_server, "SERVICE_NAME", "other.Service")
    with open_transport(endpoint), pytest.raises(UserError, match="another program or version"):
        run_client(create_runtime("a"), endpoint, timeout=0)


def test_node_that_exceeds_reply_timeout_is_disconnected(endpoint):
    handler = BlockingHandler()
    with open_transport(endpoint, timeout=0.1) as transport:
        start_client(handler, endpoint)
        wait_until(transport.get_addresses)
        (address,) = transport.get_addresses()
        transport.send_requests("query", {address: b"request"})
        wait_until(lambda: transport.collect_replies(0.05) == {address: None})
        wait_until(lambda: not transport.get_addresses())
        handler.unblock()


def test_server_reports_port_in_use(endpoint):
    with open_transport(endpoint), pytest.raises(UserError, match="Choose a free port"):
        run_grpc_job(create_job_spec(1), endpoint, timeout=0)


@pytest.mark.parametrize("variable", ["http_proxy", "https_proxy", "grpc_proxy"])
def test_loopback_traffic_bypasses_proxy(endpoint, proxy, monkeypatch, variable):
    monkeypatch.setenv(variable, proxy.address)
    start_client(create_runtime("a"), endpoint)
    assert get_replying_nodes(run_grpc_job(create_job_spec(1), endpoint, timeout=20)) == ["a"]
    assert not proxy.called()


@pytest.mark.parametrize(("reports_progress", "expected_nodes"), [(True, ["a"]), (False, [])])
def test_long_task_may_exceed_timeout_only_if_it_reports_progress(endpoint, reports_progress, expected_nodes):
    events = []
    node = SlowNode(duration=4, reports_progress=reports_progress)
    with (
        run_in_background(NodeRuntime(NodeIdentity("a"), node)) as handle_request,
        open_transport(endpoint, timeout=2) as transport,
    ):
        start_client(handle_request, endpoint)
        wait_until(transport.get_addresses)
        session = Session(create_job_spec(1), transport, timeout=2, join_timeout=0, on_progress=events.append)
        session.run()
    assert get_replying_nodes(session) == expected_nodes
    assert node.completed_request_count == 1
    assert any(re.fullmatch(r"a is counting \([1-9]\d%\)", event.detail) for event in events) == reports_progress


def test_new_request_cancels_long_task():
    node = SlowNode(duration=400)
    handshake = HandshakeRequest(method="echo", purpose="", session_id=b"1", challenge=KeyPair().public_key)
    with run_in_background(NodeRuntime(NodeIdentity("a"), node)) as handle_request:
        handle_request(encode(handshake))
        heartbeat = decode(handle_request(encode(EchoMessage(value=1))), [Heartbeat])
        node.duration = 0
        reply = handle_request(encode(EchoMessage(value=2)))
        while has_type(reply, Heartbeat):
            reply = handle_request(ENCODED_POLL_REQUEST)
    assert heartbeat.activity == "Counting"
    assert decode(reply, [EchoMessage]).value == 2
    assert node.completed_request_count == 1


def test_local_node_takes_part_without_network_traffic(endpoint):
    session = run_grpc_job(create_job_spec(1), endpoint, timeout=60, local_handler=create_runtime("a"))
    assert get_replying_nodes(session) == ["a"]
    assert (session.bytes_up, session.bytes_down) == (0, 0)
