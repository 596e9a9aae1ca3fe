"""Gossip learners in a plain loop of rounds, without messages or a transport."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import sparse
from sklearn.datasets import load_digits
from sklearn.metrics import roc_auc_score

from flower_base.errors import RemoteSafeError, UserError
from flower_base.evaluation.metrics import compute_auc
from flower_base.storage.store import Record
from flower_dmlp.config import DmlpConfig
from flower_dmlp.messages import StepDirective
from flower_dmlp.models.head import predict_from_mean_outputs
from flower_dmlp.models.node_model import NodeModel
from flower_dmlp.node.validation import split_rows
from flower_dmlp.schedule import TrainingSchedule
from tests.dmlp.federation import make_learner, make_table


class Federation:
    """One learner for each of `partitions`, paired at random in each round."""

    def __init__(self, partitions, y, n_classes=2, modules=None, **settings):
        self.partitions = partitions
        self.y = y
        self.n_classes = n_classes
        self.modules = modules or {}
        self.config = DmlpConfig(**settings)
        self.learners = self.create_learners()
        self.schedule = TrainingSchedule.from_config(self.config)
        self.rng = np.random.default_rng(0)

    def create_learners(self):
        options = {"n_classes": self.n_classes, "n_nodes": len(self.partitions)}
        return [
            make_learner(self.config, x, self.y, private_seed=index, module=self.modules.get(index), **options)
            for index, x in enumerate(self.partitions)
        ]

    def run_round(self, drop_rate=0):
        """Run one round, dropping each vector with the probability `drop_rate`. Return the vectors and reports."""
        round_number = self.schedule.round + 1
        directive = self.schedule.get_directive()
        vectors, reports = zip(*(learner.step(round_number, directive) for learner in self.learners), strict=True)
        self.schedule.record_round(round_number, {str(index): report for index, report in enumerate(reports)})
        order = self.rng.permutation(len(vectors))
        for first, second in zip(order[::2], order[1::2], strict=False):
            for receiver, sender in ((first, second), (second, first)):
                if self.rng.random() >= drop_rate:
                    self.learners[receiver].average_with_peer(vectors[sender], self.schedule.momentum)
        return vectors, reports

    def fit(self, drop_rate=0):
        while not self.schedule.finished:
            self.run_round(drop_rate)
        return self

    def export_models(self):
        return [learner.export_model(self.schedule.get_directive()) for learner in self.learners]

    def predict(self, partitions):
        outputs = [model.compute_outputs(x) for model, x in zip(self.export_models(), partitions, strict=True)]
        return predict_from_mean_outputs(np.mean(outputs, axis=0), self.config, self.n_classes)

    def compute_auc(self, partitions, y):
        return compute_auc(y > 0, self.predict(partitions)[:, 1])


def make_linear_data(seed, row_count=1500, node_count=4):
    """Return two equally informative columns for each node, and binary labels."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(row_count, 2 * node_count))
    return np.hsplit(x, node_count), (x.sum(axis=1) + rng.logistic(size=row_count) / 2 > 0).astype(int)


def add_uninformative_nodes(partitions, seed):
    """Add a node with constant columns, one with no columns, and one with noise."""
    noise = np.random.default_rng(seed).normal(size=(1500, 30))
    return [*partitions, np.ones((1500, 3)), pd.DataFrame(index=range(1500)), noise]


def build_small_cnn(n_inputs, n_outputs):
    return torch.nn.Sequential(
        torch.nn.Conv2d(1, 8, 3),
        torch.nn.BatchNorm2d(8),
        torch.nn.ReLU(),
        torch.nn.Flatten(),
        torch.nn.Dropout(0.1),
        torch.nn.LazyLinear(n_outputs),
    )


@pytest.fixture(scope="module")
def linear_federation():
    return Federation(*make_linear_data(0)).fit()


@pytest.fixture(scope="module")
def linear_auc(linear_federation):
    return linear_federation.compute_auc(*make_linear_data(1))


@pytest.fixture(scope="module")
def padded_federation():
    partitions, y = make_linear_data(0)
    return Federation(add_uninformative_nodes(partitions, 2), y).fit()


@pytest.fixture(scope="module")
def digits():
    """A federation of a CNN on the upper half of each image and an MLP on the lower half, and its test data."""
    images, y = load_digits(return_X_y=True)
    images = images.reshape(-1, 1, 8, 8)
    partitions = [images[:, :, :4], pd.DataFrame(images[:, 0, 4:].reshape(-1, 32))]
    train_partitions = [x[:1200] for x in partitions]
    federation = Federation(train_partitions, y[:1200], 10, {0: build_small_cnn}, max_rounds=12, batch_size=128)
    return federation.fit(), [x[1200:] for x in partitions], y[1200:]


@pytest.mark.parametrize("bits", [4, 8, 16, 32])
def test_offsets_sum_to_zero_and_estimates_reach_consensus(bits):
    federation = Federation(*make_linear_data(0, node_count=5), vector_bits=bits, refit=False).fit()
    offsets = np.array([learner.offset for learner in federation.learners])
    outputs = np.array([learner.rule.compute_outputs(learner.data.inputs) for learner in federation.learners])
    assert federation.schedule.momentum
    assert np.abs(offsets.sum(axis=0)).max() < 1e-3
    assert (outputs + offsets).std(axis=0).mean() < 0.1 * outputs.std(axis=0).mean()


def test_gossip_learns_difference_of_columns_that_independent_training_cannot():
    shared, signal = np.random.default_rng(0).normal(size=(2, 3000, 1))
    partitions = [3 * shared + signal, 3 * shared]
    y = (signal[:, 0] > 0).astype(int)
    assert Federation(partitions, y, gossip=True).fit().compute_auc(partitions, y) > 0.99
    assert Federation(partitions, y, gossip=False).fit().compute_auc(partitions, y) < 0.75


def test_joint_units_learn_interactions_between_nodes():
    x = np.random.default_rng(0).normal(size=(5000, 8))
    y = (x[:, 0] * x[:, 1] + x[:, 2] * x[:, 3] > 0).astype(int)
    train_data = np.hsplit(x[:4000], 8), y[:4000]
    test_data = np.hsplit(x[4000:], 8), y[4000:]
    assert Federation(*train_data, joint_units=0, max_rounds=60).fit().compute_auc(*test_data) < 0.56
    assert Federation(*train_data, joint_units=32, max_rounds=60).fit().compute_auc(*test_data) > 0.98


@pytest.mark.parametrize("joint_units", [0, 8])
def test_regression_predicts_in_target_units(joint_units):
    partitions, _ = make_linear_data(0)
    y = 5e6 + 1e4 * np.hstack(partitions).sum(axis=1)
    predictions = Federation(partitions, y, 0, joint_units=joint_units, max_rounds=40).fit().predict(partitions)
    assert np.sqrt(np.mean((predictions - y) ** 2)) < 0.05 * y.std()


def test_dropped_vectors_barely_lower_auc(linear_auc):
    assert linear_auc > 0.97
    assert Federation(*make_linear_data(0)).fit(drop_rate=0.2).compute_auc(*make_linear_data(1)) > linear_auc - 0.01


def test_uninformative_nodes_barely_lower_auc(padded_federation, linear_auc):
    partitions, y = make_linear_data(1)
    assert padded_federation.compute_auc(add_uninformative_nodes(partitions, 3), y) > linear_auc - 0.01


def test_uninformative_nodes_have_no_contribution(padded_federation):
    padded_federation.export_models()
    contributions = [learner.compute_contribution() for learner in padded_federation.learners]
    gains = np.array([contribution.loss_without - contribution.loss for contribution in contributions])
    assert gains[:4].min() > 0.1
    assert np.abs(gains[4:]).max() < 0.03


def test_contribution_compares_federation_with_local_baseline(linear_federation, linear_auc):
    partitions, y = make_linear_data(1)
    learner = linear_federation.learners[0]
    _, baseline_predictions = learner.train_without_peers()
    contribution = learner.compute_contribution(baseline_predictions)
    assert (contribution.held_out, contribution.metric) == (True, "auc")
    assert contribution.score == pytest.approx(linear_auc, abs=0.02)
    assert contribution.score_alone == pytest.approx(compute_auc(y > 0, partitions[0].sum(axis=1)), abs=0.08)
    assert 0.85 < contribution.accuracy < contribution.score
    assert contribution.loss_alone > 2 * contribution.loss


@pytest.mark.parametrize("corrupt_moment", [np.nan, 1e6])
def test_diverged_node_rolls_back_without_affecting_peers(corrupt_moment):
    federation = Federation(*make_linear_data(0))
    federation.run_round()
    state = federation.learners[0].get_state()
    state["moments"][0] = corrupt_moment
    federation.learners[0].set_state(state)
    _, reports = federation.run_round()
    assert [report.diverged for report in reports] == [True, False, False, False]
    assert federation.fit().compute_auc(*make_linear_data(1)) > 0.97


def test_excessive_learning_rate_is_lowered_until_training_converges():
    federation = Federation(*make_linear_data(0), learning_rate=100).fit()
    assert federation.compute_auc(*make_linear_data(1)) > 0.95


@pytest.mark.parametrize("options", [{}, {"preset": "paper"}, {"joint_units": 3}, {"modules": {0: build_small_cnn}}])
def test_restored_learner_continues_bit_for_bit(options):
    partitions, y = make_linear_data(0, row_count=200, node_count=2)
    partitions[0] = np.tile(partitions[0], 8).reshape(-1, 1, 4, 4)
    uninterrupted = Federation(partitions, y, max_rounds=12, **options)
    restored = Federation(partitions, y, max_rounds=12, **options)
    while not uninterrupted.schedule.finished:
        states = [learner.get_state() for learner in restored.learners]
        restored.learners = restored.create_learners()
        for learner, state in zip(restored.learners, states, strict=True):
            learner.set_state(state)
        np.testing.assert_array_equal(uninterrupted.run_round()[0], restored.run_round()[0])
    np.testing.assert_array_equal(uninterrupted.predict(partitions), restored.predict(partitions))


def test_set_state_rejects_checkpoint_of_smaller_network():
    small = Federation(*make_linear_data(0, row_count=50), hidden_units=4).learners[0]
    large = Federation(*make_linear_data(0, row_count=50), hidden_units=8).learners[0]
    with pytest.raises(RemoteSafeError, match="another network"):
        large.set_state(small.get_state())


def test_export_uses_weights_of_best_round_even_if_node_missed_it():
    learner = Federation(*make_linear_data(0, row_count=100)).learners[0]
    learner.step(1, StepDirective())
    learner.step(2, StepDirective(best_round=1))
    round_2_weights = learner.weights.copy()
    learner.step(6, StepDirective(best_round=4))
    assert not np.array_equal(learner.weights, round_2_weights)
    np.testing.assert_array_equal(learner.export_model(StepDirective(best_round=4)).weights, round_2_weights)
    np.testing.assert_array_equal(learner.export_model(StepDirective(best_round=6)).weights, learner.weights)


@pytest.mark.parametrize("bits", [4, 16])
def test_block_size_does_not_affect_results(bits, monkeypatch):
    x, _ = make_table(2501, 50)
    y = np.arange(2501) % 3
    row_weights = 1 + np.arange(2501) % 4

    def run_two_rounds():
        config = DmlpConfig(vector_bits=bits)
        learner = make_learner(config, x, y, n_classes=3, n_nodes=2, private_seed=0, row_weights=row_weights)
        vector, _ = learner.step(1, StepDirective())
        learner.average_with_peer(vector[::-1])
        vector, report = learner.step(2, StepDirective(best_round=1))
        return learner.quantizer.decode(vector), [report.loss, report.validation_loss]

    expected_estimate, expected_losses = run_two_rounds()
    monkeypatch.setattr("flower_dmlp.node.gossip.learner.BLOCK_VALUES", 1000)
    monkeypatch.setattr("flower_dmlp.node.gossip.training_set.BLOCK_VALUES", 1000)
    estimate, losses = run_two_rounds()
    assert np.mean(np.abs(estimate - expected_estimate) < 0.01) > 0.999
    assert losses == pytest.approx(expected_losses, rel=1e-4)


def test_validation_split_is_stratified_and_trains_on_singleton_class():
    y = np.repeat([0, 1, 2], [900, 99, 1])
    order, train_row_count = split_rows(y, 3, DmlpConfig(validation_fraction=0.2))
    assert sorted(order) == list(range(1000))
    assert np.bincount(y[order[train_row_count:]], minlength=3).tolist() == [180, 20, 0]


def test_cnn_and_mlp_train_together(digits):
    federation, partitions, y = digits
    assert (federation.predict(partitions).argmax(axis=1) == y).mean() > 0.88


def test_stored_models_reproduce_their_outputs(digits):
    federation, partitions, _ = digits
    for model, x in zip(federation.export_models(), partitions, strict=True):
        loaded = NodeModel.from_record(Record.from_bytes(model.to_record().to_bytes()), model.module)
        np.testing.assert_array_equal(loaded.compute_outputs(x), model.compute_outputs(x))


def test_stored_model_requires_its_custom_module(digits):
    federation, partitions, _ = digits
    loaded = NodeModel.from_record(federation.export_models()[0].to_record(), module=None)
    with pytest.raises(RemoteSafeError, match="Pass the same module"):
        loaded.compute_outputs(partitions[0])


def test_module_with_wrong_output_count_is_rejected():
    with pytest.raises(RemoteSafeError, match="must return 1 values for each row, but returns 2"):
        Federation(*make_linear_data(0, row_count=50), modules={0: torch.nn.Linear(2, 2)})


def test_module_with_wrong_input_shape_is_rejected():
    with pytest.raises(UserError, match=r"rows of shape \(2,\)"):
        Federation(*make_linear_data(0, row_count=50), modules={0: torch.nn.Linear(5, 1)})


def test_wide_sparse_inputs_are_never_densified():
    x = sparse.random_array((800, 100_000), density=0.002, rng=0, format="csr")
    tracemalloc.start()
    Federation([x[:, :50_000], x[:, 50_000:]], np.arange(800) % 2, max_rounds=1).fit()
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    dense_bytes = 800 * 100_000 * 4
    assert peak_bytes < dense_bytes / 2


def test_auc_counts_ties_like_scikit_learn():
    rng = np.random.default_rng(0)
    is_positive = rng.random(200) < 0.3
    scores = rng.integers(0, 5, 200)
    assert compute_auc(is_positive, scores) == pytest.approx(roc_auc_score(is_positive, scores))
