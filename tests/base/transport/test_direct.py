"""Direct connections over real gRPC with TLS, beside a grid in this process."""

import gc
from itertools import count

import grpc
import numpy as np
import pytest
from flwr.app import ArrayRecord
from flwr.clientapp import ClientApp
from flwr.serverapp.strategy import Strategy

import flower_dmlp
import flower_onoc
from flower_base.crypto.keys import create_self_signed_certificate
from flower_base.errors import UserError
from flower_base.node.runtime import NodeRuntime
from flower_base.protocol.messages import DIRECT_HOST_NAME, ConnectRequest
from flower_base.protocol.serialization import decode
from flower_base.transport import direct_server
from flower_base.transport.direct_client import ConnectError, serve_direct_connection
from flower_base.transport.direct_server import open_direct_transport
from flower_base.transport.endpoint import Endpoint
from flower_base.transport.grpc_client import open_channel, serve_requests
from flower_base.transport.grpc_service import METHOD_NAME, SERVICE_NAME
from flower_base.transport.message_api_server import GridTransport
from flower_dmlp import DmlpConfig, DmlpStrategy
from flower_onoc import OnocStrategy
from sim.transports.processes import find_free_port, is_listening
from tests.dmlp.federation import make_table
from tests.onoc.federation import TINY_CONFIG, load_digit_images
from tests.support import TIMEOUT_SECONDS, wait_until
from tests.threaded_grid import Crash, ThreadedGrid

X, Y = make_table()
GOSSIP_CONFIG = DmlpConfig(max_rounds=6)


@pytest.fixture
def address():
    return f"127.0.0.1:{find_free_port()}"


@pytest.fixture
def create_grid(tmp_path):
    """Grids of the same nodes. They share keys, and so private seeds, but not models."""
    grid_numbers = count()

    def create_grid(server_addresses, encrypted=False):
        def load_columns(context):
            index = context.node_config["partition-id"]
            return X[:, index::2], None if encrypted and index else Y

        def load_class(context):
            index = context.node_config["partition-id"]
            return load_digit_images(index), index

        app = ClientApp()
        owner = flower_dmlp.Owner(share_predictions=True, score_noise=0)  # Noise is new in every training.
        flower_dmlp.register(app, load_columns, load_columns, owner)
        flower_onoc.register(app, load_class)
        directory = tmp_path / str(next(grid_numbers))
        for path in tmp_path.glob("0/*/identity.safetensors"):
            (directory / path.parent.name).mkdir(parents=True)
            path.copy_into(directory / path.parent.name)
        node_configs = [
            {"server-address": server_address, "store-path": str(directory / str(index))}
            for index, server_address in enumerate(server_addresses)
        ]
        return ThreadedGrid(app, node_configs)

    return create_grid


def train_and_predict(grid, config=GOSSIP_CONFIG, **options):
    strategy = DmlpStrategy(config, **options)
    strategy.start(grid)
    return strategy.result, strategy.predict(grid).values


@pytest.mark.parametrize("encrypted", [False, True])
def test_dmlp_result_equals_that_of_ordinary_messages(create_grid, address, encrypted):
    config = DmlpConfig(max_rounds=2)
    _, expected = train_and_predict(create_grid(["", ""], encrypted), config)
    grid = create_grid([address, address], encrypted)
    _, values = train_and_predict(grid, config, listen=address)
    np.testing.assert_array_equal(values, expected)
    assert grid.message_counts == {0: 2, 1: 2}  # One for each job.


def test_onoc_result_equals_that_of_ordinary_messages(create_grid, address):
    probes = load_digit_images(1, slice(50, 55))
    ordinary = OnocStrategy(TINY_CONFIG, probes=probes, open_probes=True)
    ordinary.start(create_grid(["", ""]))
    strategy = OnocStrategy(TINY_CONFIG, probes=probes, open_probes=True, listen=address)
    grid = create_grid([address, address])
    strategy.start(grid)
    np.testing.assert_array_equal(strategy.result.errors, ordinary.result.errors)
    assert grid.message_counts == {0: 1, 1: 1}


def test_node_without_server_address_gets_ordinary_messages(create_grid, address, caplog):
    _, expected = train_and_predict(create_grid(["", ""]))
    grid = create_grid([address, ""])
    _, values = train_and_predict(grid, listen=address)
    np.testing.assert_array_equal(values, expected)
    assert grid.message_counts[0] == 2
    assert grid.message_counts[1] > GOSSIP_CONFIG.max_rounds
    assert "has no `server-address`" in caplog.text


def test_node_does_not_connect_to_a_strategy_without_listen(create_grid, address):
    training, _ = train_and_predict(create_grid([address, address]))
    assert training.rounds == GOSSIP_CONFIG.max_rounds


def set_max_connection_age(strategy, seconds):
    strategy.session.transport.grpc_transport.max_connection_age = seconds


def test_expired_connection_is_renewed_without_losing_state(create_grid, address):
    _, expected = train_and_predict(create_grid(["", ""]))

    def expire_connections_after_round_2(server_round, metrics):
        set_max_connection_age(strategy, 0 if server_round == 2 else 3600)

    grid = create_grid([address, address])
    strategy = DmlpStrategy(GOSSIP_CONFIG, listen=address, on_metrics=expire_connections_after_round_2)
    strategy.start(grid)
    assert strategy.result.events == []
    assert grid.message_counts == {0: 2, 1: 2}
    np.testing.assert_array_equal(strategy.predict(grid).values, expected)


def test_snapshot_from_before_a_crashed_connection_is_not_restored(create_grid, address, monkeypatch):
    _, expected = train_and_predict(create_grid(["", ""]))
    handle_request = NodeRuntime.__call__
    completed_rounds = []
    crashes = [Crash()]

    def crash_in_round_5(runtime, request):
        if runtime.identity.name == "node-1" and 4 in completed_rounds and crashes:
            raise crashes.pop()
        return handle_request(runtime, request)

    def save_snapshots_in_round_3(server_round, metrics):
        completed_rounds.append(server_round)
        set_max_connection_age(strategy, 0 if server_round == 2 and crashes else 3600)

    monkeypatch.setattr(NodeRuntime, "__call__", crash_in_round_5)
    grid = create_grid([address, address])
    strategy = DmlpStrategy(GOSSIP_CONFIG, listen=address, on_metrics=save_snapshots_in_round_3)
    strategy.start(grid)
    assert "node-1 restarted" in strategy.result.events[0]
    np.testing.assert_array_equal(strategy.predict(grid).values, expected)


@pytest.mark.parametrize(
    ("server_address", "expected"),
    [("127.0.0.1:{port}", "cannot connect to the `server-address`"), ("{port}", "HOST:PORT")],
)
def test_unusable_server_address_is_reported_without_waiting(create_grid, address, server_address, expected):
    grid = create_grid([address, server_address.format(port=find_free_port())])
    with pytest.raises(UserError, match=f"(?s)The app failed on 1 of the nodes.*{expected}"):
        DmlpStrategy(listen=address).start(grid)


def test_node_outside_the_job_is_released_before_the_job_ends(create_grid, address):
    grid = create_grid([address] * 3)
    strategy = DmlpStrategy(GOSSIP_CONFIG, ["node-0", "node-1"], listen=address)
    Strategy.start(strategy, grid, ArrayRecord(), num_rounds=2)
    grid.wait_until_idle(2, TIMEOUT_SECONDS)
    assert len(strategy.session.transport.grpc_transport.get_addresses()) >= 2
    assert strategy.result.nodes == ["node-0", "node-1"]


def test_nodes_are_released_when_flowers_loop_ends_before_the_job(create_grid, address, monkeypatch):
    monkeypatch.setattr(direct_server, "_IDLE_TIMEOUT", 2)
    grid = create_grid([address, address])
    strategy = DmlpStrategy(GOSSIP_CONFIG, listen=address)
    Strategy.start(strategy, grid, ArrayRecord(), num_rounds=2)
    grid.wait_until_idle(0, TIMEOUT_SECONDS)
    grid.wait_until_idle(1, TIMEOUT_SECONDS)
    assert (strategy.result.rounds, strategy.result.events) == (2, [])


def test_abandoned_strategy_closes_its_port(create_grid, address):
    port = int(address.rpartition(":")[2])
    strategy = DmlpStrategy(GOSSIP_CONFIG, listen=address)
    Strategy.start(strategy, create_grid([address, address]), ArrayRecord(), num_rounds=1)
    assert is_listening(port)
    del strategy
    gc.collect()
    assert not is_listening(port)


class RecordingGrid(ThreadedGrid):
    """Keeps each `ConnectRequest`, so that a test can act as the node."""

    def __init__(self):
        super().__init__(None, [{}])
        self.connect_requests = []

    def _deliver_messages(self, messages):
        for message in messages:
            data = message.content["config"]["echo"]
            self.connect_requests.append(decode(data, [ConnectRequest]))
        return []


@pytest.fixture
def invitation(address):
    """A listening transport, and a function that invites its only node."""
    grid = RecordingGrid()
    with open_direct_transport(GridTransport(grid, "echo"), address) as transport:

        def invite_node():
            transport.send_requests("query", dict.fromkeys(transport.get_addresses(), b"request"))
            return grid.connect_requests[-1]

        yield transport, invite_node


def get_connection_status(address, certificate, token):
    """Return the status of a stream that is open for at most a second."""
    channel = open_channel(Endpoint(address), certificate, DIRECT_HOST_NAME)
    with channel, pytest.raises(grpc.RpcError) as raised:
        list(serve_requests(channel, bytes, token=token, timeout=1))
    return raised.value.code()


@pytest.mark.parametrize("token", [b"", bytes(32)], ids=["empty", "wrong"])
def test_client_with_invalid_token_is_refused(invitation, address, token):
    _, invite_node = invitation
    assert get_connection_status(address, invite_node().certificate, token) == grpc.StatusCode.UNAUTHENTICATED


def test_client_without_token_is_refused(invitation, address):
    _, invite_node = invitation
    channel = open_channel(Endpoint(address), invite_node().certificate, DIRECT_HOST_NAME)
    with channel, pytest.raises(grpc.RpcError, match="UNAUTHENTICATED"):
        next(channel.stream_stream(f"/{SERVICE_NAME}/{METHOD_NAME}")(iter([])))


def test_token_is_valid_once(invitation, address):
    transport, invite_node = invitation
    request = invite_node()
    assert get_connection_status(address, request.certificate, request.token) == grpc.StatusCode.DEADLINE_EXCEEDED
    wait_until(lambda: not transport.grpc_transport.get_addresses())
    assert get_connection_status(address, request.certificate, request.token) == grpc.StatusCode.UNAUTHENTICATED


def test_new_invitation_revokes_the_previous_token(invitation, address):
    _, invite_node = invitation
    request = invite_node()
    invite_node()
    assert get_connection_status(address, request.certificate, request.token) == grpc.StatusCode.UNAUTHENTICATED


def test_connection_that_got_no_request_is_still_named_as_the_previous_one(invitation, address):
    transport, invite_node = invitation
    request = invite_node()
    get_connection_status(address, request.certificate, request.token)
    wait_until(lambda: not transport.grpc_transport.get_addresses())
    assert invite_node().previous_connection_id == request.connection_id


def test_client_without_tls_is_refused(invitation, address):
    _, invite_node = invitation
    assert get_connection_status(address, None, invite_node().token) == grpc.StatusCode.UNAVAILABLE


def test_node_sends_no_token_to_a_server_with_another_certificate(invitation, address):
    _, invite_node = invitation
    request = invite_node()
    other_certificate, _ = create_self_signed_certificate(DIRECT_HOST_NAME)
    with pytest.raises(ConnectError, match="Cannot connect"):
        serve_direct_connection(bytes, address, request.model_copy(update={"certificate": other_certificate}))
    assert get_connection_status(address, request.certificate, request.token) == grpc.StatusCode.DEADLINE_EXCEEDED
