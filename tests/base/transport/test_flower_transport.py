"""The detection of lost requests. tests/test_node_failures.py repeats it with real processes."""

import threading
import time
from types import SimpleNamespace

import pytest
from flwr.clientapp import ClientApp
from flwr.common.constant import ErrorCode
from flwr.server import SimpleClientManager

import flower_dmlp
from flower_base.errors import UserError
from flower_base.transport import flower_transport, message_api_server
from flower_base.transport.classic_server import ClassicTransport
from flower_base.transport.flower_transport import DeliveryError
from flower_dmlp import DmlpConfig, DmlpStrategy
from tests.dmlp.federation import make_table
from tests.threaded_grid import Crash, ThreadedGrid

X, Y = make_table()


@pytest.fixture(autouse=True)
def enable_early_pings(monkeypatch):
    monkeypatch.setattr(flower_transport, "_FIRST_PING_DELAY", 0.05)
    monkeypatch.setattr(flower_transport, "is_deployment_runtime", lambda: True)


def train_model(before_step):
    """Train for two rounds, and call `before_step` when node 1 gets a training message."""

    def call_before_step(message, context, call_next):
        if message.metadata.message_type == "train.dmlp" and context.node_config["partition-id"]:
            before_step()
        return call_next(message, context)

    app = ClientApp(mods=[call_before_step])
    flower_dmlp.register(app, lambda context: (X[:, context.node_config["partition-id"] :: 2], Y))
    strategy = DmlpStrategy(DmlpConfig(max_rounds=2))
    strategy.start(ThreadedGrid(app, [{}, {}]))
    return strategy.result


def test_slow_request_is_not_reported_as_a_crash(caplog):
    training = train_model(lambda: time.sleep(0.5))
    assert (training.rounds, training.events) == (2, [])
    assert "ended without a reply" not in caplog.text


def test_request_is_repeated_after_a_crash(caplog):
    crashes = [Crash()]

    def crash_once():
        if crashes:
            raise crashes.pop()

    training = train_model(crash_once)
    assert (training.rounds, training.events) == (2, [])
    assert "ended without a reply" in caplog.text


def test_repeated_crashes_stop_the_job():
    def always_crash():
        raise Crash

    with pytest.raises(UserError, match="node-1: The node's ClientApp process crashed 3 times in a row"):
        train_model(always_crash)


def test_classic_reply_that_arrives_after_that_of_a_ping_is_accepted():
    ping_answered = threading.Event()

    def get_properties(ins, timeout, group_id):
        if ins.config["echo"] == b"request":
            ping_answered.wait()
            time.sleep(0.3)
        ping_answered.set()
        return SimpleNamespace(properties=ins.config)

    client_manager = SimpleClientManager()
    client_manager.register(SimpleNamespace(cid="1", get_properties=get_properties))
    transport = ClassicTransport(client_manager, "echo")
    transport.send_requests("query", {"1": b"request"})
    while not (replies := transport.collect_replies(0.05)):
        pass
    assert replies == {"1": b"request"}


def test_error_codes_match_flowers():
    assert message_api_server._DELIVERY_ERRORS[ErrorCode.NODE_UNAVAILABLE] is DeliveryError.NODE_UNAVAILABLE
    assert "register" in message_api_server._REMEDIES[ErrorCode.CLIENT_APP_RAISED_EXCEPTION]
    assert "mod" in message_api_server._REMEDIES[ErrorCode.MOD_FAILED_PRECONDITION]
