"""What a model learns in the encrypted mode, on whole federations."""

import re
from functools import partial
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import sparse
from sklearn.datasets import load_iris

from flower_base.errors import UserError
from flower_base.evaluation.metrics import compute_auc
from flower_base.storage.store import Store
from flower_dmlp import DmlpClassifier, DmlpRegressor
from flower_dmlp.config import DmlpConfig
from flower_dmlp.inference.label_holder_record import add_label_holder_metadata, reject_degraded_model
from flower_dmlp.node.encrypted import messages
from flower_dmlp.node.encrypted.label_holder import exchange
from tests.dmlp.encrypted_federation import (
    DEFAULT_CONFIG,
    IDS,
    TEST_IDS,
    TWO_ROUND_CONFIG,
    X_TEST,
    Y_TEST,
    X,
    Y,
    compute_test_auc,
    create_encrypted_nodes,
)
from tests.dmlp.federation import make_node, make_table, predict_rows, train_model

GROUPS = {"bank": [0, 1, 2], "shop": [3, 4, 5]}


class TestDefaultTraining:
    @pytest.fixture(scope="class")
    @classmethod
    def run(cls):
        nodes = create_encrypted_nodes("abc")
        rounds = []
        training = train_model(nodes, DEFAULT_CONFIG, on_round=rounds.append)
        return SimpleNamespace(nodes=nodes, rounds=rounds, training=training)

    def test_takes_six_rounds_and_at_most_twenty_round_trips(self, run):
        assert run.training.is_encrypted
        assert run.training.rounds == 6
        assert [round_.kind for round_ in run.rounds].count("train") == 6
        assert 1 + len(run.rounds) <= 20  # With the handshake.

    def test_server_learns_no_contributions(self, run):
        assert run.training.contributions == {}

    def test_every_party_improves_validation_score(self, run):
        contributions = add_label_holder_metadata(run.training, run.nodes[0].identity).contributions
        assert contributions["a"].score > 0.95 > 0.85 > contributions["a"].score_alone
        assert all(contribution.loss_without > contribution.loss for contribution in contributions.values())

    def test_predicts_all_test_rows(self, run):
        prediction = predict_rows(run.training, run.nodes)
        assert prediction.ids == list(TEST_IDS)
        assert set(prediction.status) == {"ok"}
        assert compute_test_auc(prediction) > 0.97

    def test_deletes_checkpoints(self, run):
        assert not any(node.identity.store.list_names("checkpoint") for node in run.nodes)


class TestInvariance:
    @staticmethod
    def train_and_predict(**options):
        nodes = create_encrypted_nodes("abc", np.digitize(X.sum(axis=1), [-1, 1]), task="classification", **options)
        return predict_rows(train_model(nodes, TWO_ROUND_CONFIG), nodes).values

    @pytest.fixture(scope="class")
    @classmethod
    def expected(cls):
        return cls.train_and_predict()

    def test_row_order_does_not_change_predictions(self, expected):
        shuffled_rows = np.random.default_rng(0).permutation(len(X))
        values = self.train_and_predict(passive_rows=shuffled_rows, passive_test_rows=slice(None, None, -1))
        np.testing.assert_array_equal(values, expected)

    def test_chunk_size_changes_only_rounding(self, monkeypatch):
        expected = self.train_and_predict(score_noise=0)
        monkeypatch.setattr(messages, "BLOCK_ROWS", 350)
        monkeypatch.setattr(exchange, "MAX_SLICE_VALUES", 700)
        monkeypatch.setattr(exchange, "MAX_CHUNK_BYTES", 3_000_000)
        np.testing.assert_allclose(self.train_and_predict(score_noise=0), expected, atol=2e-3)


def test_multiclass_training_takes_four_rounds():
    x, y = load_iris(return_X_y=True)
    model = DmlpClassifier(groups={"a": [1], "b": [0, 2, 3]}, label_holder="a").fit(x[::2], y[::2])
    assert model.n_iter_ == 4
    assert model.training_.n_classes == 3
    assert model.score(x[1::2], y[1::2]) > 0.9


def test_regression_predicts_in_target_units():
    def compute_price(x):
        return 5000 + 300 * (x[:, 0] + np.sin(2 * x[:, 3]) + np.abs(x[:, 4]))

    model = DmlpRegressor(groups=GROUPS, label_holder="bank").fit(X, compute_price(X))
    assert model.score(X_TEST, compute_price(X_TEST)) > 0.93


def test_boosted_trees_learn_interactions_of_label_holder_columns():
    x = np.random.default_rng(0).uniform(-1, 1, (2400, 60))
    y = (x[:, 0] > 0.2) ^ (x[:, 1] > -0.3) ^ (x[:, 2] > 0.5)
    model = DmlpClassifier(groups={"a": range(58), "b": [58, 59]}, label_holder="a", max_rounds=2)
    assert model.fit(x[:2000], y[:2000]).score(x[2000:], y[2000:]) > 0.95


def test_sample_weights_act_like_repeated_rows():
    y = np.random.default_rng(0).random(len(X)) < 0.5
    model = DmlpClassifier(groups=GROUPS, label_holder="bank", max_rounds=2).fit(X, y, 1 + 3 * y)
    assert model.predict_proba(X_TEST)[:, 1].mean() == pytest.approx(0.8, abs=0.05)


def test_repeated_ids_do_not_make_noise_significant():
    random_labels = np.random.default_rng(0).random(len(X)) < 0.5
    rows = np.arange(len(X)).repeat(8)
    test_rows = np.arange(len(X_TEST)).repeat(2)
    data = (X[rows, :1], random_labels[rows], IDS[rows])
    label_holder = make_node("a", data, (X_TEST[test_rows, :1], None, TEST_IDS[test_rows]), share_predictions=True)
    nodes = [label_holder, create_encrypted_nodes()[1]]
    training = train_model(nodes, DEFAULT_CONFIG)
    assert add_label_holder_metadata(training, label_holder.identity).row_count == len(rows)
    prediction = predict_rows(training, nodes)
    assert prediction.ids == list(TEST_IDS[test_rows])
    assert prediction.values[:, 1].std() < 0.08


@pytest.mark.parametrize("empty_party", ["bank", "shop"])
def test_party_may_have_no_columns(empty_party):
    model = DmlpClassifier(groups={"bank": range(6), "shop": range(6)} | {empty_party: []}, label_holder="bank")
    assert model.fit(X, Y).score(X_TEST, Y_TEST) > 0.88


def to_mixed_type_table(x):
    return pd.DataFrame(
        {
            "balance": x[:, 0],
            "plan": np.array(["a", "b", "c"])[np.digitize(x[:, 1], [-0.5, 0.5])],
            "since": pd.Timestamp("2020") + pd.to_timedelta(x[:, 2:5].sum(axis=1) * 99, "D"),
            "spend": np.where(x[:, 5] > 1, np.nan, x[:, 5]),
        }
    )


def to_sparse_indicators(x):
    indices = np.clip(x * 30 + 100, 0, 199).astype(int) // 20 + np.arange(6) * 400
    return sparse.csr_array((np.ones(x.size), indices.ravel(), np.arange(0, x.size + 1, 6)), (len(x), 2400))


@pytest.mark.parametrize(("convert", "split_index"), [(to_mixed_type_table, 1), (to_sparse_indicators, 400)])
def test_learns_from_tables_and_sparse_matrices(convert, split_index):
    groups = {"a": slice(split_index), "b": slice(split_index, None)}
    model = DmlpClassifier(groups=groups, label_holder="a", max_rounds=3).fit(convert(X), Y)
    assert model.score(convert(X_TEST), Y_TEST) > 0.82


@pytest.mark.parametrize("label_holder", ["bank", None])
def test_fixed_module_receives_unscaled_inputs_and_is_required_to_predict(label_holder):
    class Sine(torch.nn.Module):
        def forward(self, x):
            return torch.sin(40 * x)

    x = np.random.default_rng(0).uniform(5, 9, (900, 6))
    y = np.sin(40 * x[:, 3:]).sum(axis=1) > 0
    model = DmlpClassifier(groups=GROUPS, label_holder=label_holder, modules={"shop": Sine()})
    assert model.fit(x[:600], y[:600]).score(x[600:], y[600:]) > 0.9
    model.modules = None
    with pytest.raises(UserError, match="same module"):
        model.predict(x)


def make_partial_overlap(select_rows, seed, row_count=4000):
    """Return both parties' data for a rare outcome, and the passive party's mask `select_rows(latent_risk)`."""
    x, _ = make_table(row_count, 2, seed)
    rng = np.random.default_rng(seed + 9)
    ids = np.array([f"{seed}-{row}" for row in range(row_count)])
    y = rng.random(row_count) < 1 / (1 + np.exp(2.5 - x[:, 0] - 2 * x[:, 1]))
    membership = select_rows(x[:, 1] + rng.normal(size=row_count))
    return (x[:, :1], y, ids), (x[membership, 1:], None, ids[membership]), membership


def select_low_risk(risk):
    return risk < 0.4


@pytest.mark.parametrize(
    ("select_training_rows", "select_test_rows", "is_party_absent"),
    [
        pytest.param(select_low_risk, select_low_risk, False, id="informative"),
        pytest.param(np.isfinite, lambda risk: np.arange(len(risk)) % 2 == 0, False, id="unseen-in-training"),
        pytest.param(select_low_risk, select_low_risk, True, id="absent-party"),
    ],
)
def test_rows_missing_at_passive_party_get_calibrated_scores(select_training_rows, select_test_rows, is_party_absent):
    bank_data, shop_data, _ = make_partial_overlap(select_training_rows, seed=0)
    (x_test, y_test, test_ids), shop_test_data, membership = make_partial_overlap(select_test_rows, seed=1)
    nodes = [
        make_node("a", bank_data, (x_test, None, test_ids), share_predictions=True),
        make_node("b", shop_data, shop_test_data),
    ]
    training = train_model(nodes, DmlpConfig(max_rounds=4))
    assert add_label_holder_metadata(training, nodes[0].identity).row_count == 4000
    prediction = predict_rows(training, nodes[:1] if is_party_absent else nodes, allow_missing=is_party_absent)
    membership &= not is_party_absent
    assert list(prediction.status) == list(np.where(membership, "ok", "without b"))
    probabilities = prediction.values[:, 1]
    for mask in (membership, ~membership & (probabilities > 0.2), ~membership):
        assert not mask.any() or probabilities[mask].mean() == pytest.approx(y_test[mask].mean(), abs=0.035)
    assert compute_auc(y_test[~membership], probabilities[~membership]) > 0.63


class TestAbsentParties:
    @pytest.fixture(scope="class")
    @classmethod
    def federation(cls):
        nodes = create_encrypted_nodes("abc")
        return train_model(nodes, TWO_ROUND_CONFIG), nodes

    def test_present_party_improves_calibrated_prediction(self, federation):
        training, nodes = federation
        local = predict_rows(training, nodes[:1], allow_missing=True)
        joint = predict_rows(training, nodes[:2], allow_missing=True)
        assert set(local.status) == {"without b, c"}
        assert set(joint.status) == {"without c"}
        assert compute_test_auc(joint) > compute_test_auc(local) + 0.05
        assert joint.values.max(axis=1).mean() == pytest.approx((joint.labels() == Y_TEST).mean(), abs=0.05)

    def test_absent_passive_party_requires_allow_missing(self, federation):
        training, nodes = federation
        with pytest.raises(UserError, match="c did not join"):
            predict_rows(training, nodes[:2])

    def test_label_holder_is_always_required(self, federation):
        training, nodes = federation
        with pytest.raises(UserError, match="without a, which holds"):
            predict_rows(training, nodes[1:], allow_missing=True)


def test_requested_id_that_label_holder_lacks_is_reported_missing():
    nodes = create_encrypted_nodes()
    training = train_model(nodes, TWO_ROUND_CONFIG)
    prediction = predict_rows(training, nodes, ids=[TEST_IDS[7], "unknown"])
    assert list(prediction.status) == ["ok", "missing at a"]
    np.testing.assert_allclose(prediction.values, [predict_rows(training, nodes).values[7], [np.nan] * 2], atol=1e-6)


LEAKING_DATA = (np.c_[X[:, 2::3], Y], None, IDS)
UNUSABLE_PARTIES = [
    pytest.param(LEAKING_DATA, "columns of c give the label away.*--keep c", id="leakage"),
    pytest.param((X[:, 2::3], None, [*IDS[:5], *range(595)]), "knows 5 of the 600.*leading zeros", id="other-ids"),
]


def create_nodes_with_third_party(data, **options):
    return [*create_encrypted_nodes("abc", **options)[:2], make_node("c", data, (data[0][:400], None, TEST_IDS))]


@pytest.mark.parametrize(("data", "reason"), UNUSABLE_PARTIES)
def test_unusable_passive_party_is_excluded(data, reason, caplog):
    nodes = create_nodes_with_third_party(data)
    prediction = predict_rows(train_model(nodes, DEFAULT_CONFIG), nodes)
    assert re.search(reason, caplog.text)
    assert set(prediction.status) == {"without c"}
    assert compute_test_auc(prediction) > 0.87


@pytest.mark.parametrize(("data", "reason"), UNUSABLE_PARTIES)
def test_unusable_passive_party_fails_training_run_by_label_holder(data, reason):
    nodes = create_nodes_with_third_party(data)
    validate_model = partial(reject_degraded_model, nodes[0].identity)
    store = Store()
    with pytest.raises(UserError, match=reason):
        train_model(nodes, TWO_ROUND_CONFIG, store=store, validate_model=validate_model)
    assert not store.list_names()


def test_keep_exempts_passive_party_from_leakage_check():
    nodes = create_nodes_with_third_party(LEAKING_DATA, keep=["c"])
    assert train_model(nodes, TWO_ROUND_CONFIG, validate_model=partial(reject_degraded_model, nodes[0].identity))


@pytest.mark.parametrize(
    ("create_nodes", "config", "message"),
    [
        (create_encrypted_nodes, DmlpConfig(preset="paper"), "have no use: preset"),
        (
            lambda: [*create_encrypted_nodes(), make_node("c", (X, 1 - Y, IDS))],
            TWO_ROUND_CONFIG,
            "a, c each have labels",
        ),
        (create_encrypted_nodes, DmlpConfig(hidden_units=5), "hidden-units.*--share-labels-with"),
        (
            lambda: create_encrypted_nodes(y=np.arange(600) % 150, task="classification"),
            TWO_ROUND_CONFIG,
            "may have 100 classes",
        ),
        (
            lambda: [create_encrypted_nodes()[0], make_node("b", (X, None, IDS[np.arange(600) // 2]))],
            TWO_ROUND_CONFIG,
            "duplicate ids",
        ),
    ],
)
def test_invalid_setup_is_rejected(create_nodes, config, message):
    with pytest.raises(UserError, match=message):
        train_model(create_nodes(), config)


@pytest.mark.parametrize(("y", "noise_column_count"), [(Y, 42), (X.sum(axis=1), 2)], ids=["wide", "regression"])
def test_leakage_is_detected_among_noise_columns(y, noise_column_count, caplog):
    noise = np.random.default_rng(5).normal(size=(len(y), noise_column_count))
    train_model([create_encrypted_nodes(y=y)[0], make_node("b", (np.c_[noise, y], None, IDS))], DEFAULT_CONFIG)
    assert re.search("b give the label away|b alone (explains 9|classifies)", caplog.text)


@pytest.mark.parametrize(("error_std", "is_excluded"), [(0, True), (0.1, False)])
def test_noise_does_not_confuse_a_strong_predictor_with_a_copy(error_std, is_excluded, caplog):
    rng = np.random.default_rng(5)
    column = rng.uniform(-1.7, 1.7, len(X))
    y = column + error_std * rng.normal(size=len(X))
    train_model([create_encrypted_nodes(y=y)[0], make_node("b", (column[:, None], None, IDS))], DEFAULT_CONFIG)
    assert ("b give the label away" if is_excluded else "b alone explains 9") in caplog.text


@pytest.mark.parametrize(
    ("x", "is_excluded"),
    [
        (np.c_[X[:, 1], np.where(Y, 1.2 + 10 * np.abs(X[:, 2]), X[:, 3] % 1)], True),
        (np.random.default_rng(5).normal(size=(len(Y), 8)) + 2 * Y[:, None], False),
    ],
    ids=["threshold on one column", "many columns together"],
)
def test_separation_of_classes_excludes_only_narrow_party(x, is_excluded, caplog):
    train_model([create_encrypted_nodes()[0], make_node("b", (x, None, IDS))], DEFAULT_CONFIG)
    assert ("b give the label away" in caplog.text) == is_excluded


def test_noise_party_with_missing_rows_gets_no_contribution():
    noise = np.random.default_rng(5).normal(size=(180, 3))
    nodes = [make_node("a", (X, Y, IDS)), make_node("b", (noise, None, IDS[:180]))]
    a, b = add_label_holder_metadata(train_model(nodes, TWO_ROUND_CONFIG), nodes[0].identity).contributions.values()
    assert b.loss_without - b.loss < 0.01 < 0.3 < a.loss_without - a.loss


def test_passive_party_rejects_empty_column_in_prediction():
    nodes = create_encrypted_nodes()
    training = train_model(nodes, TWO_ROUND_CONFIG)
    nodes[1].node._load_prediction_data = lambda schema: (X_TEST[:, 1::2] * [1, np.nan, 1], None, TEST_IDS)
    with pytest.raises(UserError, match=r"b: .*1 of its columns.*--allow-gaps"):
        predict_rows(training, nodes)
