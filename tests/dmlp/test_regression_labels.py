"""Regression labels that are sentinels, heavy-tailed, or bounded below."""

import numpy as np
import pytest

from flower_base.errors import UserError
from flower_base.transport.local import run_local_job
from flower_dmlp import DmlpRegressor
from flower_dmlp.config import DmlpConfig
from flower_dmlp.inference.querier import create_querier_spec
from flower_dmlp.models.lower_bound import compute_min_prediction
from flower_dmlp.node.labels import encode_labels
from flower_dmlp.rows import Rows
from tests.dmlp.federation import make_node, predict_rows, train_model
from tests.dmlp.inference.customer_federation import MODES, make_customers

ROW_COUNT = 1000
RNG = np.random.default_rng(0)
AGES = RNG.normal(50, 9, ROW_COUNT).round()
INCOMES = RNG.lognormal(10, 0.7, ROW_COUNT).round()
GRADES = RNG.integers(1, 6, ROW_COUNT)
TABLE, _ = make_customers(ROW_COUNT, 0, class_count=0)
CLAIMS = (2 * TABLE["b"] + TABLE["c"] + RNG.logistic(size=ROW_COUNT) > 2.5).to_numpy() * RNG.gamma(2, 400, ROW_COUNT)


def replace_labels(y, values):
    """Return a copy of `y` with `values` from the eighth row on."""
    return np.r_[y[:7], values, y[7 + len(values) :]]


def encode_regression_labels(y, weights=None):
    return encode_labels(Rows(np.zeros((len(y), 0)), y, weights=weights), np.arange(len(y)), "regression")


def create_nodes(mode, y, **bank_options):
    """Return a bank with the labels `y` and two peers, which predict their training rows."""
    bank_options |= {"share_labels_with": ["shop", "telco"] if mode == "gossip" else (), "share_predictions": True}
    nodes = []
    for name, column in {"bank": "a", "shop": "b", "telco": "c"}.items():
        options = bank_options if name == "bank" else {"accept_labels_from": ["bank"]}
        data = Rows(TABLE[[column]], y if name == "bank" else None, TABLE.index)
        nodes.append(make_node(name, data, data, allow_missing=True, **options))
    return nodes


@pytest.mark.parametrize(
    ("y", "values"),
    [
        (AGES, [999999]),
        (AGES, [-1] * 50),
        (AGES, [-999] * 200),
        (AGES, [1985, 1990]),
        (AGES, [999999, -99999, 999, -12345678]),
        (AGES[:15], [123456]),
        (INCOMES, [9999999]),
        (INCOMES, [2**31 - 1]),
        (GRADES, [99]),
        (CLAIMS, [999999]),
        (AGES - 50, [-999.9]),
    ],
)
def test_outlier_labels_are_counted(y, values):
    with pytest.raises(UserError, match=f"^{len(values)} of its labels lie far outside"):
        encode_regression_labels(replace_labels(y, values))


@pytest.mark.parametrize("row_count", [30, 300, 3000])
def test_heavy_tailed_labels_are_accepted(row_count):
    rng = np.random.default_rng(0)
    for _ in range(20):
        pareto = rng.pareto(1.2, row_count)
        samples = [
            pareto,
            pareto * (rng.random(row_count) < 0.1),
            np.minimum(rng.lognormal(10, 1, row_count), 99999),
            rng.lognormal(0, 2, row_count),
            rng.standard_t(2, row_count),
            rng.negative_binomial(0.3, 0.05, row_count),
            rng.integers(-1, 5, row_count),
        ]
        for y in samples:
            np.testing.assert_array_equal(encode_regression_labels(y).values, y)


def test_outlier_with_weight_zero_is_accepted():
    labels = encode_regression_labels(replace_labels(AGES, [-999]), weights=np.arange(ROW_COUNT) != 7)
    assert labels.min_prediction == AGES.min()


@pytest.mark.parametrize("mode", MODES)
def test_sentinel_stops_training_and_is_named_only_in_local_log(mode, caplog):
    with pytest.raises(UserError, match=r"bank: 1 of its labels.*--keep labels") as raised:
        train_model(create_nodes(mode, replace_labels(AGES, [999999])), DmlpConfig())
    assert "999999" not in str(raised.value)
    assert "999999 in data row 8 (id '0-0007')" in caplog.text


def test_estimator_accepts_sentinel_only_with_keep():
    x, y = TABLE[["a", "b"]], replace_labels(AGES, [-999])
    with pytest.raises(UserError, match="1 of its labels"):
        DmlpRegressor(max_rounds=2).fit(x, y)
    assert DmlpRegressor(max_rounds=2, keep=["labels"]).fit(x, y).n_iter_ == 2


@pytest.mark.parametrize("mode", MODES)
def test_predictions_are_bounded_below_and_unbiased(mode):
    nodes = create_nodes(mode, CLAIMS)
    training = train_model(nodes, DmlpConfig(max_rounds=2 if mode == "encrypted" else 25))
    spec = create_querier_spec(
        training, nodes[0].node, lambda querier: querier.predict_with_attributions(None, balanced=False)
    )
    explained = run_local_job(spec, nodes)
    np.testing.assert_allclose(explained.attributions["score"], explained.values, atol=1e-3)
    for prediction in (explained, predict_rows(training, nodes[:2], allow_missing=True)):
        assert prediction.values.min() == 0
        assert prediction.values.mean() == pytest.approx(CLAIMS.mean(), rel=0.07)


def test_min_prediction_is_just_above_least_label():
    assert 1234.56 < compute_min_prediction(np.r_[1234.56, INCOMES], None) < 1234.56 + np.median(INCOMES) / 64
