"""The mixture model of tables, and public reference tables."""

import numpy as np
import pandas as pd
import pytest
from scipy.stats import multivariate_t
from sklearn.datasets import load_wine

from flower_base.errors import UserError
from flower_onoc import OnocClassifier, Owner
from flower_onoc.models.mixture_components import MixtureComponents
from tests.onoc.federation import create_runtime, generate_blobs, run_job

WINE, CULTIVARS = load_wine(return_X_y=True, as_frame=True)


def compute_wine_accuracy(frame, **params):
    return OnocClassifier(**params).fit(frame[::2], CULTIVARS[::2]).score(frame[1::2], CULTIVARS[1::2])


def test_component_density_is_students_t_of_observed_cells():
    rng = np.random.default_rng(0)
    components = MixtureComponents(rng.normal(size=(3, 4)), rng.random((3, 4)) + 0.1, rng.normal(size=(3, 4, 2)))
    x = rng.normal(size=(3, 4))
    x[1, 0] = x[2, 1:3] = np.nan
    log_density = components.compute_log_density(x, np.zeros((3, 3)))
    for k, (centre, noise, factors) in enumerate(zip(*components, strict=True)):
        for row, is_observed in enumerate(np.isfinite(x)):
            shape = (np.diag(noise) + factors @ factors.T)[np.ix_(is_observed, is_observed)]
            expected = multivariate_t(centre[is_observed], shape, df=15).logpdf(x[row, is_observed])
            assert log_density[row, k] == pytest.approx(expected)


def test_error_is_negative_log_density_that_integrates_to_class_size():
    x = np.random.default_rng(0).gamma(2, 300, (200, 1))
    grid = np.arange(-3000.5, 9000)[:, None]
    errors = run_job([create_runtime("a", x, 0)], grid, allow_drift=True).errors
    assert np.exp(-errors).sum() == pytest.approx(200, rel=0.1)


def test_accuracy_is_independent_of_column_units():
    rescaled = WINE * np.logspace(-8, 8, WINE.shape[1])
    assert compute_wine_accuracy(rescaled) == pytest.approx(compute_wine_accuracy(WINE), abs=0.012)
    assert compute_wine_accuracy(WINE) > 0.95


def test_accuracy_is_robust_to_missing_values():
    incomplete = WINE.mask(np.random.default_rng(0).random(WINE.shape) < 0.2)
    assert compute_wine_accuracy(incomplete.assign(empty=np.nan, constant=3.5, zero=0)) > 0.92


def test_categories_and_dates_match_in_any_column_order_and_case():
    def create_visits(ward, start):
        days = pd.date_range(start, periods=30)
        return pd.DataFrame({"Ward": ward, "day": days, "note": [f"{ward}{d}" for d in days]})

    runtimes = [
        create_runtime("a", create_visits("East", "2020-01-01"), "a"),
        create_runtime("b", create_visits("west", "2020-01-01").rename(columns=str.upper), "b"),
        create_runtime("c", create_visits("west", "2024-01-01")[["note", "day", "Ward"]], "c"),
    ]
    days = pd.to_datetime(["2020-01-09", "2020-01-09", "2024-01-09", "2024-01-09"])
    probes = pd.DataFrame({"note": None, "ward": ["EAST", "West ", "west", "new"], "Day": days})
    assert run_job(runtimes, probes.assign(extra=1)).labels.tolist() == ["a", "b", "c", "c"]


def test_categorical_table_is_classified_by_frequencies():
    rng = np.random.default_rng(0)
    y = np.arange(2000) % 2
    frame = pd.DataFrame(np.where(rng.random((2000, 4)) < 0.2 + 0.6 * y[:, None], "yes", "no"))
    assert OnocClassifier().fit(frame, y).score(frame, y) > 0.87  # The best possible is 0.896.


def test_reference_table_provides_column_scales(tmp_path):
    WINE[::7].to_csv(tmp_path / "public.csv", index=False)
    assert compute_wine_accuracy(WINE, reference=tmp_path / "public.csv") > 0.9
    assert compute_wine_accuracy(WINE, decoder="subspace") < 0.9


def test_nodes_with_different_reference_tables_are_rejected():
    runtimes = [
        create_runtime(f"n{i}", generate_blobs(i), i, Owner(reference=generate_blobs(3, seed=i))) for i in range(2)
    ]
    with pytest.raises(UserError, match=r"encoder is reference \w+ at n0"):
        run_job(runtimes)


def test_columns_align_when_their_spellings_sort_differently():
    def create_frame(label, names):
        return pd.DataFrame(generate_blobs(label)[:, :2], columns=names)

    runtimes = [
        create_runtime("a", create_frame(0, ["a_b_c", "wxyz"]), 0),
        create_runtime("b", create_frame(1, ["ABC", "w_x_y_z"]), 1),
    ]
    probes = pd.DataFrame({"abc": [6.0, 0], "wxyz": [0, 6.0]})
    assert run_job(runtimes, probes).labels.tolist() == [0, 1]
