"""What the server and the peers can observe of a training by gossip, and of its predictions."""

import hashlib

import numpy as np
import pytest

from flower_base.crypto.secure_aggregation import sum_masked_outputs
from flower_base.errors import UserError
from flower_base.protocol.serialization import encode, has_type
from flower_dmlp import messages as m
from flower_dmlp.config import DmlpConfig
from flower_dmlp.node.gossip.learner import GossipLearner
from flower_dmlp.node.gossip.prediction_handler import GossipPredictionHandler
from flower_dmlp.node.gossip.training_handler import GossipTrainingHandler
from flower_dmlp.node.id_matching import IdFingerprint
from flower_dmlp.owner import Owner
from tests.dmlp.federation import (
    decode_messages,
    get_error_reason,
    make_node,
    make_nodes,
    make_table,
    predict_rows,
    record_traffic,
    train_model,
)

X, Y = make_table()
X_TEST, _ = make_table(seed=1)
ONE_ROUND_CONFIG = DmlpConfig(max_rounds=1)


def record_all(nodes, traffic):
    return [record_traffic(node, traffic) for node in nodes]


def make_nodes_with_test_ids(row_counts, allow_missing=""):
    """Return three labeled nodes, whose prediction data has the first `row_counts` ids."""
    nodes = []
    for index, (name, row_count) in enumerate(zip("abc", row_counts, strict=True)):
        prediction_data = (X[:row_count, index::3], None, list(map(str, range(row_count))))
        nodes.append(make_node(name, (X[:, index::3], Y), prediction_data, allow_missing=name in allow_missing))
    return nodes


@pytest.mark.parametrize("preset", ["default", "paper"])
def test_training_traffic_contains_no_id_label_or_vector(preset, monkeypatch):
    vectors = []
    step = GossipLearner.step

    def spy(learner, *arguments):
        vector, report = step(learner, *arguments)
        vectors.append(vector)
        return vector, report

    monkeypatch.setattr(GossipLearner, "step", spy)
    ids = [f"planted-id-{row:04d}" for row in range(len(X))]
    labels = np.array(["planted-no", "planted-yes"])[Y]
    nodes = [
        make_node("a", (X[:, :2], labels, ids), share_labels_with=["b", "c"]),
        make_node("b", (X[50:, 2:4], None, ids[50:]), accept_labels_from=["a"]),
        make_node("c", (X[:-50, 4:], None, ids[:-50]), accept_labels_from=["a"]),
    ]
    traffic = []
    training = train_model(record_all(nodes, traffic), DmlpConfig(preset=preset, max_rounds=4))
    server_view = b"".join(traffic) + training.model_dump_json().encode()
    assert training.row_count == 300
    assert b"planted" not in server_view
    for text in [*ids, "planted-no", "planted-yes"]:
        for algorithm in ("md5", "sha1", "sha256", "blake2b"):
            digest = hashlib.new(algorithm, text.encode())
            assert digest.digest()[:8] not in server_view
            assert digest.hexdigest()[:16].encode() not in server_view
    for dtype in ("i1", "i2", "i8", "f4", "f8"):
        assert Y[50:114].astype(dtype).tobytes() not in server_view
    assert len(vectors) == 12
    assert not any(vector.tobytes()[:32] in server_view for vector in vectors)


def test_replayed_peer_vector_is_rejected():
    a, b = make_nodes(X, Y, X_TEST, "ab")
    peer_vectors = []

    def replay_in_round_4(request):
        for step in decode_messages([request], m.StepRequest):
            peer_vectors.append(step.peer_vector)
            if step.round == 4:
                replayed = step.peer_vector.model_copy(update={"ciphertext": peer_vectors[1].ciphertext})
                request = encode(step.model_copy(update={"peer_vector": replayed}))
        return a(request)

    with pytest.raises(UserError, match="a: An encrypted message from b is altered, replayed"):
        train_model([replay_in_round_4, b])


def test_changed_peer_key_is_rejected_until_trusted():
    a, b = make_nodes(X, Y, X_TEST, "ab")
    train_model([a, b])
    _, new_b = make_nodes(X, Y, X_TEST, "ab")
    with pytest.raises(UserError, match=r"a: The node has pinned another key for b.*--trust"):
        train_model([a, new_b])
    a.identity.trusted_keys = {"b": new_b.identity.key_pair.public_key.hex()}
    assert train_model([a, new_b]).nodes == ["a", "b"]


@pytest.mark.parametrize("names", ["ab", "abcdefghijkl"])
def test_server_learns_only_sum_of_outputs(names):
    x, y = make_table(column_count=12)
    nodes = make_nodes(x, y, x, names)
    traffic = []
    predict_rows(train_model(nodes), record_all(nodes, traffic))
    terms = [reply.values for reply in decode_messages(traffic, m.MaskedOutputsReply)]
    outputs = [
        node.node.get_handler(GossipPredictionHandler).model.compute_outputs(x[:, index :: len(names)])
        for index, node in enumerate(nodes)
    ]
    exponent = decode_messages(traffic, m.OpenGossipModelReply)[0].exponent
    np.testing.assert_allclose(sum_masked_outputs(terms, exponent), sum(outputs), atol=1e-7)
    for subset in (slice(1), slice(1, None)):
        partial_sum = sum_masked_outputs(terms[subset], exponent)
        assert abs(np.corrcoef(partial_sum[:, 0], sum(outputs[subset])[:, 0])[0, 1]) < 0.3


@pytest.mark.parametrize(
    ("outputs_request", "allow_missing", "reason"),
    [
        (m.MaskedOutputsRequest(nodes=["a", "b"], stop=5), False, "only with all of its peers"),
        (m.MaskedOutputsRequest(nodes=["a", "a"], stop=5), True, "could read this node's outputs"),
        (m.ReferenceOutputsRequest(nodes=["b", "a", "c"]), False, "--allow-missing"),
        (m.MaskedOutputsRequest(nodes=["a", "b", "x"], stop=5), False, "not those of the model"),
        (m.MaskedOutputsRequest(nodes=["a", "b", "c"], stop=401), False, "not in the node's prediction data"),
        (m.MaskedOutputsRequest(nodes=["a", "b", "c"], ids=["7"]), False, "not in the node's prediction data"),
    ],
)
def test_node_rejects_request_that_would_expose_outputs(outputs_request, allow_missing, reason):
    nodes = make_nodes(X, Y, X_TEST, allow_missing=allow_missing)
    predict_rows(train_model(nodes, ONE_ROUND_CONFIG), nodes)
    assert reason in get_error_reason(nodes[0], outputs_request)


def test_peer_without_label_consent_selects_encrypted_mode():
    a = make_node("a", (X[:, :2], Y), share_labels_with=["b"])
    assert train_model([a, make_node("b", X[:, 2:4]), make_node("c", X[:, 4:])], ONE_ROUND_CONFIG).is_encrypted


@pytest.mark.parametrize(("first_names", "second_names"), [("abc", "ab"), ("ab", "abc"), ("ab", "ac")])
@pytest.mark.parametrize("settings", [{"gossip": False}, {"max_rounds": 1}, {}])
def test_second_peer_set_requires_consent_once(first_names, second_names, settings):
    config = DmlpConfig(**{"max_rounds": 3} | settings)
    nodes = dict(zip("abc", make_nodes(X, Y, X_TEST), strict=True))
    first_nodes = [nodes[name] for name in first_names]
    second_nodes = [nodes[name] for name in second_names]
    first_training = train_model(first_nodes, config)
    with pytest.raises(UserError, match=r"a: The node has a model with other nodes.*--allow-new-peers"):
        train_model(second_nodes, config)
    assert set(predict_rows(first_training, first_nodes).status) == {"ok"}
    for node in second_nodes:
        node.node.owner = Owner(allow_new_peers=True)
    second_training = train_model(second_nodes, config)
    for node in second_nodes:
        node.node.owner = Owner()
    assert set(predict_rows(second_training, second_nodes).status) == {"ok"}


class TestModelThatLostNode:
    @pytest.fixture(scope="class")
    @classmethod
    def federation(cls):
        """A model that lost a node, and its nodes, which have since answered for the complete model."""
        config = DmlpConfig(max_rounds=6, max_absence=1, gossip=False)
        a, b, c = make_nodes(X, Y, X_TEST)
        reduced = train_model([a, b, lambda request: None if has_type(request, m.StepRequest) else c(request)], config)
        assert reduced.removed == ["c"]
        assert set(predict_rows(train_model([a, b, c], config), [a, b, c]).status) == {"ok"}
        return reduced, [a, b]

    def test_prediction_requires_consent(self, federation):
        with pytest.raises(UserError, match="--allow-new-peers"):
            predict_rows(*federation)

    def test_node_gives_no_outputs_after_refusing_prediction(self, federation):
        training, nodes = federation
        with pytest.raises(UserError):
            predict_rows(training, nodes)
        assert "out of order" in get_error_reason(nodes[0], m.MaskedOutputsRequest(nodes=["a", "b"], stop=5))


@pytest.mark.parametrize("label_holders", ["b", "abc"])
def test_prediction_without_ids_discloses_no_unshared_ids(label_holders):
    common_ids = [f"common-{row}" for row in range(50)]
    unshared_ids = {name: [f"only-{name}-{row}" for row in range(9)] for name in "abc"}
    nodes = []
    for index, name in enumerate("abc"):
        data = (X[:, index::3], Y if name in label_holders else None)
        prediction_data = (X_TEST[:59, index::3], None, common_ids + unshared_ids[name])
        nodes.append(make_node(name, data, prediction_data, share_labels_with=["a", "c"], accept_labels_from=["b"]))
    traffic_by_node = {name: [] for name in "abc"}
    recorded_nodes = list(map(record_traffic, nodes, traffic_by_node.values(), strict=True))
    prediction = predict_rows(train_model(nodes), recorded_nodes)
    expected_status = dict.fromkeys(common_ids, "ok")
    if label_holders == "b":  # A sole label holder is the querier, so all its ids are listed.
        expected_status |= dict.fromkeys(unshared_ids["b"], "missing at a, c")
    assert dict(zip(prediction.ids, prediction.status, strict=True)) == expected_status
    for name, traffic in traffic_by_node.items():
        assert (b"only-" in b"".join(traffic)) == (name == label_holders)
        assert b"only-a" not in b"".join(traffic)
        assert b"only-c" not in b"".join(traffic)


def test_calibration_discloses_no_reference_row_to_server():
    nodes = make_nodes(X, Y, X_TEST[:7], allow_missing=True)
    traffic = []
    predict_rows(train_model(nodes), record_all(nodes[1:], traffic), allow_missing=True)
    assert [len(reply.values) for reply in decode_messages(traffic, m.MaskedOutputsReply)] == [7, 7]
    (calibration,) = decode_messages(traffic, m.CalibrateReply)
    assert len(calibration.bias) == 2
    (encrypted,) = decode_messages(traffic, m.EncryptedReply)
    channel = nodes[1].node.get_handler(GossipPredictionHandler).channel
    term = channel.decrypt(encrypted.ciphertext, m.MaskedOutputsReply, "c", ("b", "c")).values
    assert len(term) == len(X) * DmlpConfig().validation_fraction
    assert term.tobytes()[:16] not in b"".join(traffic)


def test_id_matching_without_node_requires_allow_missing():
    nodes = make_nodes_with_test_ids((50, 400, 300))
    traffic = []
    with pytest.raises(UserError, match="No row can be predicted without a"):
        predict_rows(train_model(nodes), record_all(nodes[1:], traffic), allow_missing=True)
    assert not decode_messages(traffic, m.FingerprintRequest)
    for request in (m.FingerprintRequest(leader_row_count=400), m.IntersectRequest(ciphertext=b"")):
        assert "only with all of its peers" in get_error_reason(nodes[2], request)


@pytest.mark.parametrize(("allow_missing", "listed_count"), [("a", 20), ("ab", 30)])
def test_leader_among_several_label_holders_lists_only_predictable_ids(allow_missing, listed_count):
    nodes = make_nodes_with_test_ids((40, 30, 20), allow_missing)
    prediction = predict_rows(train_model(nodes), nodes, allow_missing=True)
    assert sorted(prediction.ids) == sorted(map(str, range(listed_count)))


def test_substitute_leader_lists_no_unshared_ids():
    nodes = []
    for name in "abc":
        data = (X[:, :2], Y if name == "a" else None)
        prediction_data = (X[:21, :2], None, [*map(str, range(20)), f"only-{name}"])
        options = {"share_labels_with": ["b", "c"], "accept_labels_from": ["a"], "allow_missing": True}
        nodes.append(make_node(name, data, prediction_data, **options))
    assert len(predict_rows(train_model(nodes), nodes[1:], allow_missing=True).ids) == 20


def test_fingerprint_has_no_digest_if_row_counts_differ():
    a = make_node("a", (X[:399], Y[:399], range(399)), share_labels_with=["b"])
    b = make_node("b", (X, Y, range(400)), share_labels_with=["a"])
    traffic = []
    train_model([a, record_traffic(b, traffic)])
    ciphertext = decode_messages(traffic, m.EncryptedReply)[0].ciphertext
    assert a.node.get_handler(GossipTrainingHandler).channel.decrypt(ciphertext, IdFingerprint, "b").digest == b""
