"""Sentinel values and outlier rows must neither reduce accuracy nor be recoverable from a model."""

import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import load_breast_cancer, load_digits

from flower_onoc import OnocClassifier, OnocConfig, Owner
from flower_onoc.encoders.basic import ReferenceEncoder
from flower_onoc.models.mixture import ColumnScaler
from flower_onoc.node.components import create_pipeline, get_component_fingerprints
from flower_onoc.outliers import find_outlier_cells
from flower_onoc.samples import Table
from tests.onoc.federation import create_runtime, generate_blobs, load_digit_images, run_job

CANCER = load_breast_cancer(return_X_y=True)
DIGITS = load_digits(n_class=4, return_X_y=True)


def insert_sentinels(x, values, seed=0, rate=0.01):
    rng = np.random.default_rng(seed)
    return np.where(rng.random(x.shape) < rate, rng.choice(values, x.shape), x)


def fit_class_model(x, decoder="mixture"):
    node = create_runtime("a", x, 0)
    run_job([node], config=OnocConfig(decoder=decoder))
    return node.node.models[0]


@pytest.mark.parametrize(
    ("inliers", "outliers"),
    [
        ([5.1, 4.8, 5.6, 5.3], [1e9]),
        (np.linspace(400, 2500, 50), [-1, -999, 9999, 1e9, -3.4e38]),
        (np.linspace(0, 1, 60), [-999] * 40),
        ([0] * 200 + [0.2, 0.3, 1.5], [9999] * 9),
        ([0] * 99 + [1], [8888]),
        (np.arange(19_000, 19_030), [0]),
        (np.random.default_rng(0).lognormal(0, 2, 500), []),
        ([*np.linspace(0, 1, 90), *np.linspace(500, 501, 10)], []),
        ([-1] + [0] * 50 + [1] * 50, []),
        ([0] * 60 + [5000] * 40, []),
        ([999] * 90 + list(range(10)), []),
        ([95, 96, 97, 97, 99], []),
    ],
)
def test_outlier_cells_are_sentinels_but_not_tails_modes_or_levels(inliers, outliers):
    column = np.array([*inliers, *outliers, np.nan])[:, None]
    assert column[find_outlier_cells(column, 5)].tolist() == outliers


@pytest.mark.parametrize("values", [[-999], [9999], [1e9], [-1], [-999.9, 8888, -3.4e38]])
@pytest.mark.parametrize(("data", "decoder"), [(CANCER, "mixture"), (DIGITS, "mixture"), (DIGITS, "subspace")])
def test_one_percent_sentinels_cost_under_two_accuracy_points(data, decoder, values):
    x, y = data
    corrupted = insert_sentinels(x, values)

    def compute_accuracies(train):
        """Return the accuracy on clean and on corrupted probes, by two-fold cross-validation."""
        scores = []
        for half in np.arange(len(y)) % 2 == [[0], [1]]:
            model = OnocClassifier(decoder=decoder).fit(train[half], y[half])
            scores.append([model.score(probes[~half], y[~half]) for probes in (x, corrupted)])
        return np.mean(scores, 0)

    accuracies = [compute_accuracies(train) for train in (x, corrupted, np.where(y[:, None] == 0, corrupted, x))]
    assert np.min(accuracies) > accuracies[0][0] - 0.02 > 0.9


@pytest.mark.parametrize("size", [5, 6, 12, 30, 150])
@pytest.mark.parametrize("value", [-999, -1, 1e9])
def test_row_of_sentinels_is_no_worse_than_omitting_it(size, value):
    x, y = CANCER
    rows = np.concatenate([np.flatnonzero(y == label)[20 : 20 + size] for label in range(2)])
    train = x[rows]
    train[0] = value
    accuracy_without_row = OnocClassifier().fit(train[1:], y[rows[1:]]).score(x, y)
    assert OnocClassifier().fit(train, y[rows]).score(x, y) > max(accuracy_without_row - 0.02, 0.8)


def test_sentinel_date_does_not_widen_its_class():
    days = pd.Series(pd.date_range("2024-01-01", periods=80))
    frame = pd.DataFrame({"day": days})
    y = np.arange(80) // 40
    corrupted = pd.DataFrame({"day": days.mask(days.index == 3, pd.Timestamp("1900-01-01"))})
    assert OnocClassifier().fit(corrupted, y).score(frame, y) > 0.95


@pytest.mark.parametrize("decoder", ["mixture", "subspace"])
def test_stored_arrays_are_independent_of_sentinel_value(decoder):
    x = CANCER[0][:100].copy()
    x[0] = np.nan
    x[np.arange(1, 31), np.arange(30)] = np.nan
    first, second = (fit_class_model(np.nan_to_num(x, nan=v), decoder).to_record() for v in (-1e6, -1e12))
    for name, array in first.arrays.items():
        np.testing.assert_allclose(array, second.arrays[name], err_msg=name)


@pytest.mark.parametrize("decoder", ["mixture", "subspace"])
def test_training_sentinels_do_not_change_rejection_rate(decoder):
    x, probes = np.random.default_rng(0).normal(20, size=(2, 1000, 30))
    runtimes = [create_runtime("a", insert_sentinels(x, [-999, 1e9]), 0)]
    prediction = run_job(runtimes, probes, OnocConfig(decoder=decoder), reject=0.1)
    assert prediction.unknown.mean() == pytest.approx(0.1, abs=0.04)


@pytest.mark.parametrize("size", [8, 30, 200])
@pytest.mark.parametrize("factor", [3, 10, 1000])
def test_stored_vectors_do_not_correlate_with_outlier_row(size, factor):
    x = np.random.default_rng(0).normal(size=(size, 100))
    x[0] *= factor
    arrays = fit_class_model(x).fitted.arrays
    scaled, _ = ColumnScaler(arrays["centre"], arrays["scale"]).transform(x[0])
    stored = [(arrays[name], x[0]) for name in ("centre", "low", "high")]
    stored += [(arrays[name], np.abs(x[0])) for name in ("scale", "high")]
    for level in range(3):
        stored += [(row, scaled) for row in arrays[f"{level}.centres"]]
        stored += [(row, scaled) for row in np.vstack(arrays[f"{level}.factors"].mT)]
    arrays = fit_class_model(x, "subspace").fitted.arrays
    stored += [(row, x[0]) for row in (*arrays["basis"].T, *arrays["codebook"] @ arrays["basis"].T)]
    # A row at three times the distance may be kept, as a fifth of a centroid: 3 / √(3² + 4) = 0.83.
    assert max(abs(np.corrcoef(a, b)[0, 1]) for a, b in stored if a.std()) < (0.85 if factor < 10 else 0.5)


@pytest.mark.parametrize("decoder", ["mixture", "subspace"])
def test_one_distant_column_separates_classes_in_wide_table(decoder):
    x = np.random.default_rng(0).normal(size=(160, 200))
    y = np.arange(160) % 2
    x[:, 0] += 100 * y
    assert OnocClassifier(decoder=decoder).fit(x[:80], y[:80]).score(x[80:], y[80:]) == 1


def test_reference_sentinels_do_not_affect_scaling():
    x, y = CANCER
    corrupted = insert_sentinels(x, [-999, 1e9])
    model = OnocClassifier(reference=corrupted[::5]).fit(corrupted[::2], y[::2])
    clean = OnocClassifier(reference=x[::5]).fit(x[::2], y[::2])
    assert model.score(corrupted[1::2], y[1::2]) > clean.score(x[1::2], y[1::2]) - 0.02


def test_clean_reference_keeps_its_fingerprint():
    clean = generate_blobs(0)
    assert get_component_fingerprints(Owner(reference=clean)) == {"encoder": ReferenceEncoder(clean).name}


def test_stored_model_keeps_unfiltered_reference():
    probes = Table.from_array_like(generate_blobs(1))
    corrupted = np.vstack([generate_blobs(0), [-999, 0, 0, 0]])
    owner = Owner(reference=corrupted)
    unfiltered = ReferenceEncoder(corrupted)
    stored = {"encoder": unfiltered.name}
    assert get_component_fingerprints(owner, stored) == stored != get_component_fingerprints(owner)
    features = create_pipeline(OnocConfig(), owner, True, stored).encode(probes)
    np.testing.assert_array_equal(features, unfiltered(probes))


def test_one_noise_image_costs_under_two_accuracy_points():
    x = np.vstack([load_digit_images(label, slice(60)) for label in range(6)])
    y = np.arange(360) // 60
    train = np.arange(360) % 60 < 15
    clean = OnocClassifier(image_size=8).fit(x[train], y[train]).score(x[~train], y[~train])
    x[0] = 255 * np.random.default_rng(0).integers(2, size=(8, 8))
    corrupted = OnocClassifier(image_size=8).fit(x[train], y[train]).score(x[~train], y[~train])
    assert corrupted > clean - 0.02
