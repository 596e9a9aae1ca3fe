"""Momentum and the offsets' zero sum, through the whole protocol."""

import msgpack
import numpy as np
import pytest

from flower_dmlp.config import DmlpConfig
from flower_dmlp.messages import FinishRequest, StepRequest
from flower_dmlp.node.gossip.training_handler import GossipTrainingHandler
from tests.dmlp.federation import make_node, make_nodes, make_table, predict_rows, train_model


def get_learner(runtime):
    return runtime.node.get_handler(GossipTrainingHandler).learner


def compute_node_effect(x):
    return x[:, 0] + np.abs(x[:, 1])


def is_first_round(message_type, fields):
    return message_type == StepRequest.__name__ and fields["round"] == 1


def is_late_search_round(message_type, fields):
    return message_type == StepRequest.__name__ and fields["round"] > 4 and not fields["directive"]["refit"]


def is_finish(message_type, fields):
    return message_type == FinishRequest.__name__


@pytest.mark.parametrize(
    ("column_count", "topology", "expects_momentum"),
    [(5, "complete", True), (5, "star", False), (100, "complete", False)],
)
def test_momentum_requires_low_dimensional_nodes_that_are_mostly_paired(column_count, topology, expects_momentum):
    x, y = make_table(400, column_count)
    nodes = make_nodes(x, y, x, "abcde")
    train_model(nodes, DmlpConfig(max_rounds=2, refit=False, topology=topology))
    assert any(get_learner(node).velocity.any() for node in nodes) == expects_momentum


@pytest.mark.parametrize(
    ("absent_column_count", "should_drop"), [(30, is_first_round), (2, is_late_search_round), (2, is_finish)]
)
def test_absent_node_preserves_zero_sum_of_offsets_and_accuracy(absent_column_count, should_drop):
    rng = np.random.default_rng(0)
    partitions = [rng.normal(size=(2000, column_count)) for column_count in (absent_column_count, 2, 2, 2)]
    y = sum(map(compute_node_effect, partitions)) + 0.3 * rng.normal(size=2000)
    nodes = [make_node(name, (x, y), x, allow_new_peers=True) for name, x in zip("abcd", partitions, strict=True)]
    dropped_types = []

    def call_absent_node(request):
        _, message_type, fields = msgpack.unpackb(request)
        if should_drop(message_type, fields):
            dropped_types.append(message_type)
            return None
        return nodes[0](request)

    training = train_model([call_absent_node, *nodes[1:]], DmlpConfig())

    assert dropped_types
    remaining_nodes = [node for node in nodes if node.identity.name in training.nodes]
    assert np.abs(sum(get_learner(node).offset for node in remaining_nodes)).max() < 0.05
    expected = y - compute_node_effect(partitions[0]) if training.removed else y
    assert np.std(predict_rows(training, remaining_nodes).values - expected) < 0.42
