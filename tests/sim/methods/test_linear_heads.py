"""The baselines that train a linear head on ON-OC's encoder."""

import numpy as np
import pytest
from sklearn.datasets import make_circles
from sklearn.linear_model import Ridge
from sklearn.metrics import pairwise_distances_argmin

from flower_base.errors import UserError
from flower_onoc.encoders.factory import create_custom_encoder
from flower_onoc.encoders.images import get_scattering_encoder
from flower_onoc.owner import Owner
from flower_onoc.samples import Images, Table
from sim.datasets import Dataset, load
from sim.methods import closed_form
from sim.methods.features import FeatureConfig, get_shared_features
from sim.methods.fedavg.federation import Federation
from sim.run import run
from sim.spec import RunSpec

SMALL_ENCODER = {"image_size": 8, "scales": 1, "angles": 4, "colour": "none"}


def run_on_digits(method, split="class", **settings):
    return run(RunSpec(method=method, split=split, nodes=4, settings=SMALL_ENCODER | settings))


@pytest.fixture(scope="module")
def encoded_digits():
    digits = load("digits")
    encoder = get_scattering_encoder(8, 1, 4, "none", "cpu")
    x_train, x_test = (encoder(Images.from_arrays(x)) for x in (digits.x_train, digits.x_test))
    return Dataset("encoded", x_train, digits.y_train, x_test, digits.y_test)


@pytest.fixture
def wide_regression_path(tmp_path):
    rng = np.random.default_rng(0)
    factors = rng.normal(size=(300, 3))
    np.savez(tmp_path / "wide.npz", x=factors @ rng.normal(size=(3, 200)), y=1000 + 50 * factors[:, 0])
    return str(tmp_path / "wide.npz")


@pytest.mark.parametrize(("split", "max_reply_bytes"), [("class", 1e9), ("dirichlet:0.1", 1)])
def test_ridge_head_matches_pooled_ridge(encoded_digits, split, max_reply_bytes, monkeypatch):
    monkeypatch.setattr(closed_form, "_MAX_REPLY_BYTES_PER_ROUND", max_reply_bytes)
    x = encoded_digits.x_train
    pooled_ridge = Ridge(0.3 * len(x) * x.var(axis=0).mean()).fit(x.astype(float), np.eye(10)[encoded_digits.y_train])
    expected_logits = pooled_ridge.predict(encoded_digits.x_test)

    outcome = run_on_digits("ridge-head", split, ridge=0.3, validation_fraction=0).outcome

    np.testing.assert_allclose(np.diff(np.log(outcome.probabilities)), np.diff(expected_logits), atol=1e-3)
    assert outcome.rounds == 1
    gram_bytes = 4 * 4 * x.shape[1] ** 2 / 2  # 4 nodes each send one triangle, with 4 bytes per value.
    assert gram_bytes <= outcome.bytes_up < 1.3 * gram_bytes


def test_class_means_match_pooled_means(encoded_digits):
    outcome = run_on_digits("class-means", "iid", distance="euclidean", validation_fraction=0).outcome
    means = [encoded_digits.x_train[encoded_digits.y_train == digit].mean(axis=0) for digit in range(10)]
    np.testing.assert_array_equal(outcome.predictions, pairwise_distances_argmin(encoded_digits.x_test, means))


def test_ridge_search_selects_lowest_validation_error():
    outcome = run_on_digits("ridge-head").outcome
    errors = {
        ridge: run_on_digits("ridge-head", ridge=ridge).outcome.validation for ridge in closed_form.RIDGE_CANDIDATES
    }
    assert outcome.validation == errors[outcome.details["chosen"]["ridge"]] == min(errors.values())
    assert outcome.validation < errors[100]


def test_fedavg_head_computes_feature_mean_in_first_round(encoded_digits):
    federation = Federation(RunSpec(method="fedavg-head", nodes=3, settings=SMALL_ENCODER))
    centres, row_counts = [], []
    for trainer in map(federation.get_trainer, range(3)):
        trainer.train(1)
        centres.append(federation.model.get_weights()[-1])
        row_counts.append(len(trainer.train_rows))
    np.testing.assert_allclose(np.average(centres, 0, row_counts), encoded_digits.x_train.mean(axis=0), atol=0.005)


def test_fedavg_head_is_accurate_under_label_skew():
    assert run_on_digits("fedavg-head", max_rounds=5, learning_rate=0.1).scores["accuracy"] > 0.85


@pytest.mark.parametrize("method", ["class-means", "ridge-head"])
def test_fourier_features_give_nonlinear_decision_boundary(method, tmp_path):
    x, y = make_circles(200, noise=0.05, factor=0.4, random_state=0)
    np.savez(tmp_path / "circles.npz", x=x, y=y)
    linear, nonlinear = (
        run(RunSpec(method=method, dataset=str(tmp_path / "circles.npz"), settings={"waves": frequency_count}))
        for frequency_count in (0, 32)
    )
    assert linear.scores["auc"] < 0.7 < 0.95 < nonlinear.scores["auc"]
    assert nonlinear.outcome.validation < 0.05 < linear.outcome.validation


def test_reference_table_scales_columns_as_in_onoc(tmp_path):
    dataset = load("breast-cancer")
    reference_path = tmp_path / "public.csv"
    dataset.x_test.to_csv(reference_path, index=False)
    expected = create_custom_encoder(Owner(reference=reference_path), None)(Table.from_array_like(dataset.x_test))

    features = get_shared_features(dataset, FeatureConfig(reference=str(reference_path), waves=0))

    actual = features.test_features
    np.testing.assert_allclose(actual / actual.std(), expected / expected.std(), atol=1e-4)
    assert features.description == "columns scaled by public.csv"


def test_both_encodings_of_images_stay_cached():
    digits = load("digits")
    whitened = get_shared_features(digits, FeatureConfig())
    unwhitened = get_shared_features(digits, FeatureConfig(whitening="none"))
    assert whitened.feature_count < unwhitened.feature_count
    assert whitened.description == f"whitened {unwhitened.description}"
    assert get_shared_features(digits, FeatureConfig(whitening="v1")) is whitened


def test_ridge_head_hashes_wide_regression_inputs(wide_regression_path, monkeypatch):
    monkeypatch.setattr(closed_form, "MAX_GRAM_FEATURES", 20)
    result = run(RunSpec(method="ridge-head", dataset=wide_regression_path, nodes=2, settings={"waves": 0}))
    assert result.scores["rmse"] < 5
    assert result.outcome.bytes_up < 5000


def test_class_means_reject_regression(wide_regression_path):
    with pytest.raises(UserError, match="class-means requires classes"):
        run(RunSpec(method="class-means", dataset=wide_regression_path, nodes=2, settings={"waves": 0}))


@pytest.mark.parametrize("method", ["fedavg-head", "ridge-head"])
@pytest.mark.parametrize(
    ("options", "message"),
    [({"split": "column"}, "splits by row"), ({"settings": {"image-size": 8, "scales": 4}}, "image-size.*scales")],
)
def test_head_rejects_invalid_spec(method, options, message):
    with pytest.raises(UserError, match=message):
        run(RunSpec(method=method, **options))
