"""A request that the server repeats, delays or alters discloses nothing new."""

import numpy as np
import pytest

from flower_base.crypto.secure_aggregation import sum_masked_outputs
from flower_base.errors import RemoteSafeError, UserError
from flower_base.node.runtime import NodeRuntime
from flower_base.protocol.messages import ErrorReply
from flower_base.protocol.serialization import decode, encode, has_type
from flower_dmlp import messages as m
from flower_dmlp.config import DmlpConfig
from flower_dmlp.node.dispatcher import DmlpNode
from tests.dmlp.encrypted_federation import create_encrypted_nodes
from tests.dmlp.federation import (
    decode_messages,
    get_error_reason,
    make_node,
    make_nodes,
    make_table,
    predict_rows,
    record_traffic,
    rewrite_requests,
    train_model,
)

X, Y = make_table(120)
CONFIG = DmlpConfig(max_rounds=2)
USED_TOKEN = "its token was used"


def move_to_new_process(node, prediction_data=None):
    """Return a runtime that shares only the store and a snapshot with `node`."""
    dispatcher = DmlpNode(node.identity, load_offer=lambda schema: prediction_data)
    restored = NodeRuntime(node.identity, dispatcher)
    restored.restore_snapshot(node.save_snapshot())
    return restored


@pytest.fixture(scope="module")
def gossip_federation():
    nodes = make_nodes(X, Y, X, "ab")
    return train_model(nodes, CONFIG), nodes


@pytest.fixture
def open_prediction(gossip_federation):
    """A node whose job has predicted, and the request that opened the model."""
    training, (a, b) = gossip_federation
    traffic = []
    predict_rows(training, [record_traffic(a, traffic), b])
    return a, decode_messages(traffic, m.OpenGossipModelRequest)[0]


def test_opening_request_is_not_repeated_after_later_request(open_prediction):
    node, request = open_prediction
    assert USED_TOKEN in get_error_reason(node, request)
    assert has_type(node(encode(m.MaskedOutputsRequest(nodes=["a", "b"], stop=5))), m.MaskedOutputsReply)


def test_snapshot_keeps_used_tokens(open_prediction):
    node, request = open_prediction
    assert USED_TOKEN in get_error_reason(move_to_new_process(node, X[:, ::2]), request)


def test_only_latest_opening_request_may_be_retried_unchanged(open_prediction):
    node, old_request = open_prediction
    request = old_request.model_copy(update={"peers": old_request.peers.model_copy(update={"token": b"new"})})
    reply = node(encode(request))
    assert has_type(reply, m.OpenGossipModelReply)
    assert move_to_new_process(node, X[:, ::2])(encode(request)) == reply
    assert USED_TOKEN in get_error_reason(node, request.model_copy(update={"leader": "b"}))
    assert USED_TOKEN in get_error_reason(node, old_request)


def test_encrypted_mode_rejects_used_tokens():
    nodes = create_encrypted_nodes()
    traffic = []
    recorded_nodes = [record_traffic(node, traffic) for node in nodes]
    training = train_model(recorded_nodes, DmlpConfig(max_rounds=1))
    for node in nodes:
        assert USED_TOKEN in get_error_reason(node, decode_messages(traffic, m.BeginEncryptedRequest)[0])
    predict_rows(training, recorded_nodes)
    for node in nodes:
        assert USED_TOKEN in get_error_reason(node, decode_messages(traffic, m.OpenEncryptedModelRequest)[0])


def test_masks_are_not_reused_for_changed_rows(open_prediction):
    node, _ = open_prediction
    with pytest.raises(RemoteSafeError, match="rows changed during the prediction"):
        move_to_new_process(node, X[::-1, ::2])


def test_masks_do_not_cancel_between_different_opening_requests(gossip_federation):
    training, (a, b) = gossip_federation

    def compute_sum(second_node):
        traffic = []
        predict_rows(training, [record_traffic(a, traffic), record_traffic(second_node, traffic)])
        return sum_masked_outputs([reply.values for reply in decode_messages(traffic, m.MaskedOutputsReply)], 0)

    expected = compute_sum(b)
    assert not np.isclose(compute_sum(rewrite_requests(b, m.OpenGossipModelRequest, leader="b")), expected).any()


@pytest.mark.parametrize("fields", [{"config": DmlpConfig(max_rounds=2, seed=1)}, {"training_id": "0" * 16}])
def test_nodes_with_different_opening_requests_cannot_train(fields):
    a, b = make_nodes(X, Y, X, "ab")
    with pytest.raises(UserError, match="a: An encrypted message from b is altered"):
        train_model([a, rewrite_requests(b, m.BeginGossipRequest, **fields)], CONFIG)


class TestAfterLastRound:
    @pytest.fixture(scope="class")
    @classmethod
    def federation(cls):
        """A node without labels that has matched its ids and trained, and its traffic."""
        a = make_node("a", (X[:, :3], Y, range(120)), share_labels_with=["b"])
        b = make_node("b", (X[:100, 3:], None, range(100)), accept_labels_from=["a"])
        traffic = []
        train_model([a, record_traffic(b, traffic)], CONFIG)
        return b, traffic

    @pytest.mark.parametrize(
        ("request_type", "reason"),
        [
            (m.BeginGossipRequest, USED_TOKEN),
            (m.IntersectRequest, "out of order"),
            (m.StartRequest, "out of order"),
            (m.StepRequest, "a round that has passed"),
        ],
    )
    def test_earlier_request_is_rejected(self, federation, request_type, reason):
        node, traffic = federation
        assert reason in get_error_reason(node, decode_messages(traffic, request_type)[0])

    def test_last_step_gets_same_reply_under_another_directive(self, federation):
        node, traffic = federation
        step = decode_messages(traffic, m.StepRequest)[-1]
        altered = step.model_copy(update={"directive": m.StepDirective(learning_rate_scale=5)})
        assert decode(node(encode(altered)), [m.StepReply, ErrorReply]) == decode_messages(traffic, m.StepReply)[-1]

    def test_last_step_is_rejected_for_another_peer(self, federation):
        node, traffic = federation
        step = decode_messages(traffic, m.StepRequest)[-1]
        assert "a round that has passed" in get_error_reason(node, step.model_copy(update={"peer": None}))
