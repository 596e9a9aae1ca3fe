"""The noise on what a passive party discloses, measured on the values that the label holder decrypts."""

from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

from flower_base.errors import UserError
from flower_base.node.identity import NodeIdentity, create_seeded_identity
from flower_dmlp import DmlpRegressor, Owner
from flower_dmlp.config import DmlpConfig
from flower_dmlp.node.encrypted import messages
from flower_dmlp.node.encrypted.feature_extractor import FeatureExtractor
from flower_dmlp.node.encrypted.label_holder.learner import LabelHolderLearner
from flower_dmlp.node.encrypted.label_holder.prediction_handler import LabelHolderPredictionHandler
from flower_dmlp.node.encrypted.label_holder.subspace import SearchSubspace
from flower_dmlp.node.encrypted.label_holder.training_handler import LabelHolderTrainingHandler
from tests.dmlp.encrypted_federation import IDS, TWO_ROUND_CONFIG, X, Y
from tests.dmlp.federation import make_node, predict_rows, train_model

PASSIVE_X = X[:, 1:]


def create_nodes(y=Y, weights=None, identity=None, **options):
    """Return nodes that predict their training rows."""
    passive_data = (PASSIVE_X, None, IDS)
    return [
        make_node("a", (X[:, :1], y, IDS, weights), (X[:, :1], None, IDS), share_predictions=True),
        make_node("b", passive_data, passive_data, identity=identity, **options),
    ]


def observe_training(nodes, config=TWO_ROUND_CONFIG):
    """Train, and return what the label holder got, with its errors relative to the passive party's true features."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        residuals = []
        gradients = []
        complete_step = LabelHolderLearner.complete_step

        def record_step(learner):
            residuals.append(learner.compute_residuals()[0])
            gradients.append(learner.subspaces["b"].gradient[0].copy())
            complete_step(learner)

        monkeypatch.setattr(LabelHolderLearner, "complete_step", record_step)
        training = train_model(nodes, config)
    subspace = nodes[0].node.get_handler(LabelHolderTrainingHandler).training_state.learner.subspaces["b"]
    extractor = FeatureExtractor.from_record(nodes[1].identity.store.load(f"model-{training.model_id}"), None)
    features = np.vstack([batch for _, _, batch in extractor.iter_batches(PASSIVE_X)])
    return SimpleNamespace(
        training=training,
        features=features,
        subspace=subspace,
        residuals=np.array(residuals[:-1]),
        gradient_noise=np.array(gradients[:-1]) - np.array(residuals[:-1]) @ features,
        score_noise=subspace.scores - features @ subspace.directions.T,
    )


def predict_scores(training, nodes):
    predict_rows(training, nodes)
    return nodes[0].node.get_handler(LabelHolderPredictionHandler).scored_rows.scores["b"][0]


@pytest.fixture(scope="module")
def run():
    nodes = create_nodes()
    run = observe_training(nodes)
    run.nodes = nodes
    run.scores = predict_scores(run.training, nodes)
    return run


def test_features_are_white_with_missing_values():
    """The noise is calibrated on that."""
    is_present = np.arange(len(X)) % 25 > 0
    notes = [f"{'late' if value > 0 else 'paid'} call{row % 9} {row}" for row, value in enumerate(X[:, 1])]
    x = pd.DataFrame({"amount": X[:, 0], "note": notes}).where(np.c_[is_present, np.roll(is_present, 1)])
    extractor = FeatureExtractor.fit(create_seeded_identity("b", 0, 1), x, "a", None)
    features = np.vstack([batch for _, _, batch in extractor.iter_batches(x)])
    np.testing.assert_allclose(np.linalg.eigvalsh(features.T @ features / len(x)), 1, atol=0.1)


def test_training_scores_have_independent_noise_of_three_times_the_setting(run):
    assert np.linalg.norm(run.subspace.directions, axis=1).max() <= 1 + 1e-9
    np.testing.assert_allclose(run.score_noise.std(axis=0), 0.15, rtol=0.1)
    assert abs(np.corrcoef(run.score_noise.T)[0, 1]) < 0.15


@pytest.mark.parametrize("block_rows", [600, 150])
def test_gradient_noise_is_relative_to_the_residuals_for_any_block_count(monkeypatch, block_rows):
    monkeypatch.setattr(messages, "BLOCK_ROWS", block_rows)
    run = observe_training(create_nodes(), DmlpConfig(max_rounds=1))
    assert run.gradient_noise.std() == pytest.approx(0.15 * np.linalg.norm(run.residuals), rel=0.15)


@pytest.mark.parametrize("block_count", [1, 4])
def test_noise_of_each_block_hides_a_row_that_dominates_the_residuals(monkeypatch, block_count):
    monkeypatch.setattr(messages, "BLOCK_ROWS", len(X) // block_count)
    run = observe_training(create_nodes(weights=np.where(np.arange(len(X)) == 7, 90, 1)), DmlpConfig(max_rounds=1))
    largest_residual = np.abs(run.residuals).max()
    assert largest_residual > 0.8 * np.linalg.norm(run.residuals)
    assert run.gradient_noise.std() / block_count**0.5 > 0.7 * largest_residual


def test_prediction_has_the_noise_of_the_setting(run):
    exact = run.features @ run.subspace.weights[0]
    assert (run.scores - exact).std() == pytest.approx(0.05 * exact.std(), rel=0.1)


def test_prediction_noise_is_fixed_by_the_model_the_id_and_the_row(run):
    x = PASSIVE_X.copy()
    x[:100, 0] += 0.01
    x[100:200] = PASSIVE_X[200:300]
    restarted = make_node("b", None, (x[::-1], None, IDS[::-1]), identity=run.nodes[1].identity, score_noise=0.5)
    scores = predict_scores(run.training, [run.nodes[0], restarted])
    np.testing.assert_array_equal(scores[200:], run.scores[200:])
    expected_std = 2**0.5 * 0.05 * run.scores.std()
    assert (scores[:100] - run.scores[:100]).std() == pytest.approx(expected_std, rel=0.25)
    assert (scores[100:200] - run.scores[200:300]).std() == pytest.approx(expected_std, rel=0.25)


def test_retraining_draws_new_noise_even_with_a_private_seed(run):
    second = observe_training(run.nodes)
    assert abs(np.corrcoef(run.score_noise.ravel(), second.score_noise.ravel())[0, 1]) < 0.12
    first_noise = run.scores - run.features @ run.subspace.weights[0]
    second_noise = predict_scores(second.training, run.nodes) - second.features @ second.subspace.weights[0]
    assert abs(np.corrcoef(first_noise, second_noise)[0, 1]) < 0.15


def test_only_a_seeded_identity_repeats_its_secrets_in_a_new_store():
    assert create_seeded_identity("b", 0, 1).generate_secret() == create_seeded_identity("b", 0, 1).generate_secret()
    identity = NodeIdentity("b")
    assert identity.generate_secret() != identity.generate_secret()
    assert not identity.store.list_names()


def test_zero_turns_all_noise_off():
    nodes = create_nodes(score_noise=0)
    run = observe_training(nodes, DmlpConfig(max_rounds=1))
    exact = run.features @ run.subspace.weights[0]
    assert run.score_noise.std() < 0.01  # The features are rounded to 1 / 64.
    assert run.gradient_noise.std() < 0.01 * np.linalg.norm(run.residuals)
    assert (predict_scores(run.training, nodes) - exact).std() < 0.01 * exact.std()


def test_random_labels_get_scores_that_are_largely_noise():
    y = np.random.default_rng(0).random(len(X)) < 0.5
    run = observe_training(create_nodes(y), DmlpConfig(max_rounds=3))
    assert np.linalg.norm(run.subspace.directions, axis=1).max() < 0.25  # The noise is 0.15.


def test_estimator_has_the_noise_and_reports_its_cost():
    rng = np.random.default_rng(0)
    x = rng.uniform(-1, 1, (4000, 2))
    y = x[:, 1] + 0.058 * rng.normal(size=len(x))  # An R² of 0.99.
    models = [DmlpRegressor(groups={"a": [], "b": [1]}, label_holder="a", score_noise=noise) for noise in (0, 0.05)]
    exact, noisy = (np.std(model.fit(x[:2000], y[:2000]).predict(x[2000:]) - y[2000:]) for model in models)
    assert noisy / exact - 1 == pytest.approx(0.12, abs=0.04)
    assert models[1].contributions_["a"].score == pytest.approx(noisy, rel=0.1)
    assert [model.training_.noise_cost for model in models] == [0, pytest.approx(0.12, abs=0.04)]


@pytest.mark.parametrize("score_noise", [-0.1, 1.5, float("nan")])
def test_invalid_score_noise_is_rejected(score_noise):
    with pytest.raises(UserError, match="`score_noise` must be between 0 and 1"):
        Owner(score_noise=score_noise)


@pytest.mark.parametrize(("gradient", "expected_norm"), [(15.0, 0.01), (90.0, 1 / 3)], ids=["chance", "signal"])
def test_weak_signal_gets_at_most_three_times_the_noise(gradient, expected_norm):
    subspace = SearchSubspace.create_empty(np.ones(1), np.ones(400, bool), output_count=1)
    subspace.gradient[:] = gradient  # Its standard deviation by chance is 10.
    subspace.select_next_directions(subspace.consume_gradient(100), 100, min_norm=8, max_noise_factor=3)
    assert np.linalg.norm(subspace.pending_directions) == pytest.approx(expected_norm, rel=0.1)
