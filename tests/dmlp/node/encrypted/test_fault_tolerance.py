"""Lost messages, restarts and interruptions in the encrypted mode."""

import os
import signal
from functools import cache
from itertools import count

import numpy as np
import pytest

from flower_base.errors import UserError
from flower_base.protocol.messages import HandshakeRequest
from flower_base.protocol.serialization import has_type
from flower_base.storage.store import Store
from flower_dmlp.config import DmlpConfig
from flower_dmlp.node.encrypted.label_holder import exchange
from flower_dmlp.server.records import load_training_record
from tests.dmlp.encrypted_federation import Y, compute_test_auc, create_encrypted_nodes, load_spent
from tests.dmlp.federation import predict_rows, train_model

CONFIG = DmlpConfig(max_rounds=3, max_absence=1)


@pytest.fixture
def store(tmp_path):
    return Store(tmp_path / "server")


@cache
def compute_fault_free_values(names):
    nodes = create_encrypted_nodes(names)
    return predict_rows(train_model(nodes, CONFIG), nodes).values


def assert_fault_free_predictions(training, nodes, names="ab"):
    np.testing.assert_array_equal(predict_rows(training, nodes).values, compute_fault_free_values(names))


def inject_fault(node, request_index, handle_faultily):
    """Wrap `node` so that `handle_faultily` answers the request with `request_index`."""
    indices = count()
    return lambda request: handle_faultily(request) if next(indices) == request_index else node(request)


def disconnect_at(node, request_index):
    indices = count()
    return lambda request: node(request) if next(indices) < request_index else None


def send_sigint_at(node, request_index):
    def interrupt_and_reply(request):
        os.kill(os.getpid(), signal.SIGINT)
        return node(request)

    return inject_fault(node, request_index, interrupt_and_reply)


def abort_training(directory, store, request_index):
    """Start a training, and kill the server and all nodes at the passive party's request `request_index`."""

    def kill(request):
        raise KeyboardInterrupt

    a, b = create_encrypted_nodes(directory=directory)
    with pytest.raises(KeyboardInterrupt):
        train_model([a, inject_fault(b, request_index, kill)], CONFIG, store=store)


@pytest.mark.parametrize("node_index", [0, 1])
def test_lost_replies_are_retried_and_counted_once(tmp_path, node_index):
    nodes = create_encrypted_nodes(directory=tmp_path)
    seen_requests = set()

    def drop_first_reply(request):
        reply = nodes[node_index](request)
        is_retry = request in seen_requests
        seen_requests.add(request)
        return reply if is_retry or has_type(request, HandshakeRequest) else None

    lossy_nodes = [drop_first_reply, nodes[1 - node_index]]
    training = train_model(lossy_nodes, CONFIG)
    assert load_spent(Store(tmp_path / "b")) == {"values": 3, "ids": 600}
    assert_fault_free_predictions(training, lossy_nodes)


@pytest.mark.parametrize(("node_index", "request_index"), [(0, 2), (0, 4), (0, 6), (1, 2), (1, 5), (1, 7)])
def test_restarted_node_reaches_same_result(tmp_path, node_index, request_index):
    nodes = create_encrypted_nodes(directory=tmp_path)

    def restart(request):
        nodes[node_index](request)
        nodes[node_index] = create_encrypted_nodes(directory=tmp_path)[node_index]

    restarting_node = inject_fault(lambda request: nodes[node_index](request), request_index, restart)
    training = train_model([restarting_node, nodes[1 - node_index]], CONFIG)
    assert "restarted" in training.events[0]
    assert load_spent(Store(tmp_path / "b")) == {"values": 3, "ids": 600}
    assert_fault_free_predictions(training, nodes)


def test_each_request_may_go_to_new_process(tmp_path):
    def create_stateless_node(node_index):
        snapshots = []

        def handle_request(request):
            node = create_encrypted_nodes(directory=tmp_path)[node_index]
            if snapshots:
                node.restore_snapshot(snapshots.pop())
            reply = node(request)
            snapshots.append(node.save_snapshot())
            return reply

        return handle_request

    nodes = [create_stateless_node(0), create_stateless_node(1)]
    assert_fault_free_predictions(train_model(nodes, CONFIG), nodes)


@pytest.mark.parametrize("request_index", [1, 4, 7])
def test_resume_after_abort_reaches_same_result(tmp_path, store, request_index):
    abort_training(tmp_path, store, request_index)
    nodes = create_encrypted_nodes(directory=tmp_path)
    training = train_model(nodes, None, store=store, resume=True)
    assert load_spent(Store(tmp_path / "b")) == {"values": 3, "ids": 600}
    assert_fault_free_predictions(training, nodes)


@pytest.mark.parametrize("change", [{"y": 1 - Y}, {"passive_rows": slice(1, None)}])
def test_unfinished_run_with_changed_data_requires_overwrite(tmp_path, store, change):
    abort_training(tmp_path, store, request_index=4)
    with pytest.raises(UserError, match="--resume, or --overwrite"):
        train_model(create_encrypted_nodes(directory=tmp_path), CONFIG, store=store)
    with pytest.raises(UserError, match="have changed since the run began"):
        train_model(create_encrypted_nodes(directory=tmp_path, **change), None, store=store, resume=True)
    training = train_model(create_encrypted_nodes(directory=tmp_path, **change), CONFIG, store=store, overwrite=True)
    assert training.rounds == 3


@pytest.mark.parametrize("node_index", [0, 1])
def test_sigint_stores_resumable_model_but_replaces_none(tmp_path, store, node_index):
    nodes = create_encrypted_nodes(directory=tmp_path)
    interrupted = train_model([send_sigint_at(nodes[node_index], 4), nodes[1 - node_index]], CONFIG, store=store)
    assert 0 < interrupted.rounds < 3
    assert compute_test_auc(predict_rows(interrupted, nodes)) > 0.9
    resumed = train_model(nodes, None, store=store, resume=True)
    assert_fault_free_predictions(resumed, nodes)
    with pytest.raises(UserError, match="keeps its earlier model"):
        train_model([send_sigint_at(nodes[node_index], 4), nodes[1 - node_index]], CONFIG, store=store, overwrite=True)
    assert load_training_record(store) == resumed


@pytest.mark.parametrize("request_index", [2, 5, 7])
def test_disconnected_passive_party_is_removed_until_resume(tmp_path, store, request_index):
    nodes = create_encrypted_nodes("abc", directory=tmp_path)
    reduced = train_model([*nodes[:2], disconnect_at(nodes[2], request_index)], CONFIG, store=store)
    assert (reduced.nodes, reduced.removed, reduced.rounds) == (["a", "b"], ["c"], 3)
    prediction = predict_rows(reduced, nodes[:2])
    assert set(prediction.status) == {"ok"}
    assert compute_test_auc(prediction) > 0.85
    assert_fault_free_predictions(train_model(nodes, None, store=store, resume=True), nodes, "abc")


@pytest.mark.parametrize(("names", "lost_index"), [("ab", 1), ("abc", 0)])
def test_training_requires_label_holder_and_one_passive_party(names, lost_index):
    nodes = create_encrypted_nodes(names)
    nodes[lost_index] = disconnect_at(nodes[lost_index], 4)
    with pytest.raises(UserError, match="Too few nodes are left"):
        train_model(nodes, CONFIG)


def test_resume_after_sigint_within_the_last_step_stores_the_final_weights(tmp_path, store, monkeypatch):
    monkeypatch.setattr(exchange, "MAX_CHUNK_BYTES", 1)  # Each passive party gets its own chunk.
    config = DmlpConfig(max_rounds=1)
    expected_nodes = create_encrypted_nodes("abc")
    expected = predict_rows(train_model(expected_nodes, config), expected_nodes).values
    a, b, c = nodes = create_encrypted_nodes("abc", directory=tmp_path)
    assert train_model([a, send_sigint_at(b, 4), c], config, store=store).rounds == 0
    resumed = train_model(nodes, None, store=store, resume=True)
    np.testing.assert_array_equal(predict_rows(resumed, nodes).values, expected)
