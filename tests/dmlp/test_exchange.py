"""The gossip equations, against values that are derived in the comments."""

import numpy as np
import pytest

from flower_dmlp.config import DmlpConfig
from flower_dmlp.exchange import apply_momentum, average_with_peer
from flower_dmlp.messages import StepDirective
from tests.dmlp.federation import make_learner

NO_UPDATE = StepDirective(learning_rate_scale=0)


def make_linear_learner(config, x, *, weight, bias):
    """Return a learner with one input and no hidden layer, on two rows with the labels 0 and 1."""
    inputs = np.array(x, float)[:, None]
    learner = make_learner(config, inputs, np.array([0, 1]), n_classes=2, n_nodes=2, private_seed=0, hidden=())
    learner.weights[:] = weight, bias
    return learner


def exchange_vectors(first, second):
    """Run round 1 without updating the weights, and exchange the vectors."""
    first_vector, _ = first.step(1, NO_UPDATE)
    second_vector, _ = second.step(1, NO_UPDATE)
    first.average_with_peer(second_vector)
    second.average_with_peer(first_vector)


@pytest.fixture
def tracking_pair():
    """Two learners of the default preset whose constant outputs are 3 and -1, after one exchange."""
    config = DmlpConfig(vector_bits=32, validation_fraction=0)
    pair = [make_linear_learner(config, [0, 1], weight=0, bias=bias) for bias in (3, -1)]
    exchange_vectors(*pair)
    return pair


def test_paper_step_matches_derived_values():
    # Node a has the logits (0, ln 3), so it predicts (1/2, 3/4). Node b predicts (1/4, 1/4).
    config = DmlpConfig(preset="paper", loss="squared", learning_rate=1.0)
    a = make_linear_learner(config, [0, 1], weight=np.log(3), bias=0)
    b = make_linear_learner(config, [1, 0], weight=0, bias=-np.log(3))
    exchange_vectors(a, b)
    assert sorted(a.sent_vector[0]) == pytest.approx([1 / 2, 3 / 4])
    a.step(2, StepDirective())
    b.step(2, StepDirective())

    # The pair predicts (3/8, 1/2), with residuals (3/8, -1/2). A row's gradient with respect to a node's logit is
    # residual * p(1 - p) / 2, and the loss is a mean over the two rows:
    # a: (3/8 * 1/4, -1/2 * 3/16) / 4 = (3/128, -3/128);  b: (3/8, -1/2) * 3/16 / 4 = (9, -12) / 512
    assert a.weights == pytest.approx([np.log(3) + 3 / 128, 0], abs=1e-6)
    assert b.weights == pytest.approx([-9 / 512, -np.log(3) + 3 / 512], abs=1e-6)


def test_exchange_moves_both_estimates_to_their_mean(tracking_pair):
    a, b = tracking_pair
    assert a.offset.tolist() == [[-2, -2]]
    assert b.offset.tolist() == [[2, 2]]


def test_offset_persists_when_outputs_change(tracking_pair):
    a, b = tracking_pair
    a.weights[1] = 5
    assert a.step(2, NO_UPDATE)[0].tolist() == [[3, 3]]
    assert b.step(2, NO_UPDATE)[0].tolist() == [[1, 1]]


def test_offsets_sum_to_zero_after_absent_node_applies_missed_rounds():
    offsets = np.zeros((2, 1))
    velocities = np.zeros((2, 1))
    estimates = np.array([[1.0], [5.0]])
    average_with_peer(offsets[0], velocities[0], estimates[0], estimates[1], momentum=0.5)
    for _ in range(3):
        apply_momentum(offsets[0], velocities[0], node_count=10, round_count=1)
    average_with_peer(offsets[1], velocities[1], estimates[1], estimates[0], momentum=0.5)
    apply_momentum(offsets[1], velocities[1], node_count=10, round_count=3)
    # The correction φ is 2, and β is 0.8.
    assert offsets.ravel() == pytest.approx(np.array([1, -1]) * (2 + 1 + 0.8 + 0.64))
    assert velocities.ravel() == pytest.approx([0.512, -0.512])
