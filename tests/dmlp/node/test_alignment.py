"""How the nodes of a gossip training agree on rows and labels."""

import numpy as np
import pytest

from flower_base.errors import UserError
from flower_dmlp.node.gossip.training_handler import GossipTrainingHandler
from tests.dmlp.federation import make_node, make_table, predict_rows, train_model

X, Y = make_table()
IDS = np.array([f"{row:04d}" for row in range(len(X))])
WEIGHTS = 1 + 3 * Y


def train_and_predict(rows_by_node):
    nodes = []
    for index, (name, rows) in enumerate(zip("abc", rows_by_node, strict=True)):
        data = (X[rows, index::3], None if index else Y[rows], IDS[rows])
        prediction_data = (X[:, index::3], None, IDS)
        nodes.append(make_node(name, data, prediction_data, share_labels_with=["b", "c"], accept_labels_from=["a"]))
    training = train_model(nodes)
    return training, predict_rows(training, nodes).values


def test_row_order_and_unmatched_rows_do_not_change_model():
    rng = np.random.default_rng(0)
    _, expected = train_and_predict([np.arange(100, 300)] * 3)
    ranges = [(0, 350), (100, 400), (50, 300)]
    training, values = train_and_predict([rng.permutation(np.arange(start, stop)) for start, stop in ranges])
    np.testing.assert_array_equal(values, expected)
    assert training.row_count == 200
    assert training.node_row_counts == {"a": 350, "b": 300, "c": 250}


@pytest.mark.parametrize("common_count", [0, 5])
def test_tiny_overlap_error_suggests_leading_zeros(common_count):
    unpadded_ids = [*IDS[:common_count], *(str(int(id_)) for id_ in IDS[common_count:])]
    a = make_node("a", (X[:, :3], Y, IDS), share_labels_with=["b"])
    b = make_node("b", (X[:, 3:], None, unpadded_ids), accept_labels_from=["a"])
    with pytest.raises(UserError, match=rf"Only {common_count} ids.*leading zeros"):
        train_model([a, b])


def test_duplicate_ids_are_named_only_in_node_log(caplog):
    duplicate_ids = ["secret-id", "secret-id", *IDS[2:]]
    a = make_node("a", (X[:, :3], Y, IDS), share_labels_with=["b"])
    with pytest.raises(UserError, match="duplicate ids") as error:
        train_model([a, make_node("b", (X[:, 3:], None, duplicate_ids), accept_labels_from=["a"])])
    assert "secret-id" not in str(error.value)
    assert "secret-id" in caplog.text


def test_disagreeing_labels_are_rejected():
    other_y = np.concatenate([1 - Y[:1], Y[1:]])
    with pytest.raises(UserError, match="b: The node's labels disagree with those of a"):
        train_model([make_node("a", (X[:, :3], Y)), make_node("b", (X[:, 3:], other_y))])


def test_labels_are_compared_case_insensitively():
    a_labels = np.array(["no", "Yes"])[Y]
    b_labels = np.array(["NO", "YES"])[Y]
    nodes = [make_node("a", (X[:, :3], a_labels), X[:, :3]), make_node("b", (X[:, 3:], b_labels), X[:, 3:])]
    assert (predict_rows(train_model(nodes), nodes).labels() == a_labels).mean() > 0.9


def test_all_metadata_mismatches_are_reported_together():
    with pytest.raises(UserError, match=r"(?s)No node has labels.*a 400, b 399"):
        train_model([make_node("a", X), make_node("b", X[1:])])


def test_weights_are_shared_with_labels():
    a = make_node("a", (X[:, :3], Y, IDS, WEIGHTS), share_labels_with=["b"])
    b = make_node("b", (X[::-1, 3:], None, IDS[::-1]), accept_labels_from=["a"])
    train_model([a, b])
    samples = b.node.get_handler(GossipTrainingHandler).state.aligned_samples
    np.testing.assert_allclose(samples.labels.weights, WEIGHTS / WEIGHTS.mean())


def test_disagreeing_weights_are_rejected():
    with pytest.raises(UserError, match="with the same weights"):
        train_model([make_node("a", (X[:, :3], Y, IDS, WEIGHTS)), make_node("b", (X[:, 3:], Y, IDS))])
