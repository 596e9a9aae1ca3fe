"""Gossip training under seeded faults between the server and real nodes."""

import os
import signal
from types import MappingProxyType

import msgpack
import numpy as np
import pytest
from sklearn.datasets import load_digits

from flower_base.errors import UserError
from flower_base.node.runtime import NodeRuntime
from flower_base.server.session import Session
from flower_base.storage.pinned_keys import PinnedKeyStore
from flower_base.storage.store import Store
from flower_base.transport.local import LocalTransport, run_local_job
from flower_dmlp.config import DmlpConfig
from flower_dmlp.messages import StepRequest
from flower_dmlp.node.dispatcher import DmlpNode
from flower_dmlp.server.coordinator import Coordinator
from flower_dmlp.server.predictor import create_prediction_spec
from flower_dmlp.server.records import TrainingRecord
from tests.dmlp.federation import SHORT_CONFIG, make_nodes, make_table, predict_rows, train_model

X, Y = make_table()
LOW_ABSENCE_CONFIG = DmlpConfig(max_rounds=12, max_absence=2)
REQUEST_NUMBERS = range(1, 17)  # Each node's requests: the handshake, the alignment, 12 rounds, and the finish.


class ServerKilled(BaseException):
    pass


def get_round_number(request):
    """Return the round of an encoded `StepRequest`, or 0 for any other request."""
    _, type_name, fields = msgpack.unpackb(request)
    return fields["round"] if type_name == StepRequest.__name__ else 0


def disconnect_after_round(node, last_round):
    return lambda request: None if get_round_number(request) > last_round else node(request)


def interrupt_in_round_4(pending_round):
    if pending_round.progress[0] == 3:
        os.kill(os.getpid(), signal.SIGINT)


@pytest.fixture(scope="module")
def digits():
    x, y = load_digits(return_X_y=True)
    train, test = np.split(np.random.default_rng(0).permutation(len(y)), [1000])
    return x[train], y[train], x[test], y[test]


def train_on_digits(digits, wrap_node=lambda node: node, leave_after=None, return_after=None):
    """Return the record and the test accuracy. Node b is disconnected between the two given round counts."""
    x, y, x_test, y_test = digits
    nodes = make_nodes(x, y, x_test, "abcde")
    transport = LocalTransport([wrap_node(node) for node in nodes])
    node_b = transport.handlers["1"]

    def update_connection(pending_round):
        completed_rounds = pending_round.progress[0]
        if completed_rounds == leave_after:
            del transport.handlers["1"]
        if completed_rounds == return_after:
            transport.handlers["1"] = node_b

    spec = Coordinator(DmlpConfig(max_absence=8, max_rounds=60), 5).create_job_spec()
    training = Session(spec, transport, join_timeout=0, on_round=update_connection).run()
    return training, (predict_rows(training, nodes).labels() == y_test).mean()


@pytest.fixture(scope="module")
def fault_free_accuracy(digits):
    return train_on_digits(digits)[1]


@pytest.fixture(scope="module")
def fault_free_values():
    nodes = make_nodes(X, Y, X)
    return predict_rows(train_model(nodes), nodes).values


@pytest.fixture
def checkpoint_options(tmp_path):
    """Options of `Coordinator` that save a checkpoint in every round."""
    return {"store": Store(tmp_path), "checkpoint_every": 0}


@pytest.mark.parametrize("seed", range(3))
def test_lost_delayed_and_duplicated_messages_cost_under_one_point(digits, fault_free_accuracy, seed):
    rng = np.random.default_rng(seed)

    def inject_faults(node):
        delayed_requests = []

        def handle_request(request):
            if not get_round_number(request):
                return node(request)
            fault = rng.choice(["lost request", "lost reply", "delayed", "duplicated", "none"], p=[0.1] * 4 + [0.6])
            if fault == "delayed":
                delayed_requests.append(request)
            if fault in ("lost request", "delayed"):
                return None
            reply = node(request)
            while delayed_requests:  # They arrive after a later request.
                node(delayed_requests.pop())
            if fault == "duplicated":
                reply = node(request)
            return None if fault == "lost reply" else reply

        return handle_request

    training, accuracy = train_on_digits(digits, inject_faults)
    assert any("missed the round" in event for event in training.events)
    assert not training.removed
    assert accuracy > fault_free_accuracy - 0.01


def test_temporary_absence_costs_under_one_point(digits, fault_free_accuracy):
    training, accuracy = train_on_digits(digits, leave_after=2, return_after=8)
    assert "b is back after missing 6 rounds" in training.events[-1]
    assert accuracy > fault_free_accuracy - 0.01


def test_training_continues_without_lost_node(digits, fault_free_accuracy):
    training, accuracy = train_on_digits(digits, leave_after=2)
    assert (training.nodes, training.removed) == (list("acde"), ["b"])
    assert "b is removed" in training.events[-1]
    assert accuracy > fault_free_accuracy - 0.04


def test_training_fails_with_one_node_left():
    a, b = make_nodes(X, Y, X, "ab")
    with pytest.raises(UserError, match=r"(?s)Too few nodes are left.*b: The node did not reply"):
        train_model([a, disconnect_after_round(b, 1)], DmlpConfig(max_absence=2))


@pytest.mark.parametrize("request_number", REQUEST_NUMBERS)
def test_resume_after_server_crash_reaches_same_result(request_number, fault_free_values, checkpoint_options):
    nodes = make_nodes(X, Y, X)
    replies = []

    def kill_server(request):
        replies.append(nodes[1](request))
        if len(replies) == request_number:
            raise ServerKilled
        return replies[-1]

    with pytest.raises(ServerKilled):
        train_model([nodes[0], kill_server, nodes[2]], **checkpoint_options)
    resumed_rounds = []
    training = train_model(nodes, on_round=resumed_rounds.append, resume=True, **checkpoint_options)
    np.testing.assert_array_equal(predict_rows(training, nodes).values, fault_free_values)
    assert sum(resumed.kind == "train" for resumed in resumed_rounds) <= min(12, 17 - request_number)
    assert not nodes[0].identity.store.list_names("checkpoint")


@pytest.mark.parametrize("request_number", REQUEST_NUMBERS[1:])
def test_node_restart_does_not_change_result(request_number, fault_free_values, checkpoint_options):
    nodes = make_nodes(X, Y, X)
    identity = nodes[0].identity
    replies = []

    def restart_node(request):
        replies.append(nodes[0](request))
        if len(replies) == request_number:
            nodes[0] = NodeRuntime(identity, DmlpNode(identity, lambda: (X[:, ::3], Y), lambda schema: X[:, ::3]))
            return None
        return replies[-1]

    training = train_model([restart_node, *nodes[1:]], **checkpoint_options)
    assert "a restarted" in training.events[0]
    np.testing.assert_array_equal(predict_rows(training, nodes).values, fault_free_values)


def test_resume_restores_removed_node(fault_free_values, checkpoint_options):
    nodes = make_nodes(X, Y, X)
    failing_nodes = [*nodes[:2], disconnect_after_round(nodes[2], 3)]
    assert train_model(failing_nodes, LOW_ABSENCE_CONFIG, **checkpoint_options).removed == ["c"]
    training = train_model(nodes, None, resume=True, **checkpoint_options)
    np.testing.assert_array_equal(predict_rows(training, nodes).values, fault_free_values)


def test_resume_rejects_changed_data(checkpoint_options):
    nodes = make_nodes(X, Y, X)

    def kill_server(request):
        if get_round_number(request) == 5:
            raise ServerKilled
        return nodes[0](request)

    with pytest.raises(ServerKilled):
        train_model([kill_server, *nodes[1:]], **checkpoint_options)
    nodes[1].node._load_training_data = lambda: (X[::-1, 1::3], Y)
    with pytest.raises(UserError, match="b: The node's rows, column names or labels have changed"):
        train_model(nodes, resume=True, **checkpoint_options)


def test_replacing_finished_model_requires_overwrite(tmp_path):
    nodes = make_nodes(X, Y, X)
    store = Store(tmp_path)
    first = train_model(nodes, store=store)
    for resume in (False, True):
        with pytest.raises(UserError, match="--overwrite"):
            train_model(nodes, store=store, resume=resume)
    assert train_model(nodes, store=store, overwrite=True).model_id != first.model_id


def test_local_baseline_is_reported():
    contribution = train_model(make_nodes(X, Y, X, "ab"), alone=True).contributions["a"]
    assert contribution.score > contribution.score_alone > 0.5


def test_local_baseline_timeout_keeps_model():
    a, b = make_nodes(X, Y, X, "ab")

    def ignore_baseline_request(request):
        _, _, fields = msgpack.unpackb(request)
        return None if fields.get("train_local_baseline") else a(request)

    training = train_model([ignore_baseline_request, b], alone=True)
    assert training.nodes == ["a", "b"]
    assert training.contributions["a"].score_alone is None


def test_interrupt_stores_best_model_so_far():
    nodes = make_nodes(X, Y, X)
    training = train_model(nodes, DmlpConfig(), interrupt_in_round_4)
    assert training.rounds == 4
    assert (predict_rows(training, nodes).labels() == Y).mean() > 0.9


@pytest.mark.parametrize("cause", ["interrupted", "c is lost"])
def test_incomplete_run_keeps_finished_model_and_resumes(cause, fault_free_values, tmp_path):
    nodes = make_nodes(X, Y, X)
    store = Store(tmp_path)
    finished = train_model(nodes, DmlpConfig(max_rounds=5), store=store)
    spec = Coordinator(LOW_ABSENCE_CONFIG, 3, store, overwrite=True, checkpoint_every=0).create_job_spec()
    on_round = interrupt_in_round_4 if cause == "interrupted" else None
    last_node = disconnect_after_round(nodes[2], 3) if cause == "c is lost" else nodes[2]
    with pytest.raises(UserError, match=f"{cause}, so the store keeps its earlier model"):
        run_local_job(spec, [*nodes[:2], last_node], on_round)
    assert TrainingRecord.load_if_exists(store) == finished
    resumed = train_model(nodes, None, store=store, resume=True)
    np.testing.assert_array_equal(predict_rows(resumed, nodes).values, fault_free_values)


def test_run_stopped_by_full_disk_resumes_to_same_result(fault_free_values, checkpoint_options):
    class Disk(dict):
        is_full = True

        def __setitem__(self, name, data):
            if self.is_full and name.endswith("-5"):
                raise OSError("No space left on device")
            super().__setitem__(name, data)

    nodes = make_nodes(X, Y, X)
    disk = Disk()
    nodes[1].identity.store.serialized_records = disk
    with pytest.raises(UserError, match=r"(?s)Training stopped.*`b` cannot use its data or store"):
        train_model(nodes, **checkpoint_options)
    assert not TrainingRecord.load_if_exists(checkpoint_options["store"])
    disk.is_full = False
    training = train_model(nodes, resume=True, **checkpoint_options)
    np.testing.assert_array_equal(predict_rows(training, nodes).values, fault_free_values)


def test_prediction_works_with_read_only_stores(fault_free_values):
    nodes = make_nodes(X, Y, X)
    server_store = Store()

    def run_with_pinned_keys(spec):
        return Session(spec, LocalTransport(nodes), join_timeout=0, pinned_keys=PinnedKeyStore(server_store)).run()

    training = run_with_pinned_keys(Coordinator(SHORT_CONFIG, 3, server_store).create_job_spec())
    for store in (server_store, *(node.identity.store for node in nodes)):
        store.serialized_records = MappingProxyType(store.serialized_records)
    np.testing.assert_array_equal(run_with_pinned_keys(create_prediction_spec(training)).values, fault_free_values)


def test_find_finished_training_requires_matching_options(tmp_path):
    store = Store(tmp_path)
    training = train_model(make_nodes(X, Y, X), store=store)
    assert Coordinator(SHORT_CONFIG, list("abc"), store, resume=True).find_finished_training() == training
    assert not Coordinator(None, list("ab"), store, resume=True).find_finished_training()
    assert not Coordinator(None, 4, store, resume=True).find_finished_training()
    assert not Coordinator(DmlpConfig(), 3, store, resume=True).find_finished_training()
    assert not Coordinator(SHORT_CONFIG, 3, store, resume=True, overwrite=True).find_finished_training()
