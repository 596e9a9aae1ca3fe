import numpy as np
import pandas as pd
import pytest
from scipy import sparse

from flower_base.errors import UserError
from flower_dmlp.config import DmlpConfig
from tests.dmlp.federation import make_node, make_nodes, make_table, predict_rows, train_model

X, Y = make_table()
IDS = np.array([f"{row:04d}" for row in range(len(X))])


def make_nodes_with_missing_rows(missing_counts, **owner_options):
    """Return nodes whose prediction data lacks the first `missing_counts[name]` rows."""
    nodes = []
    for index, (name, start) in enumerate(missing_counts.items()):
        x = X[:, index :: len(missing_counts)]
        nodes.append(make_node(name, (x, Y, IDS), (x[start:], None, IDS[start:]), **owner_options))
    return nodes


@pytest.fixture(scope="module")
def strict_federation():
    """A record and its nodes, which do not allow missing peers. Node c lacks the first ten rows."""
    nodes = make_nodes_with_missing_rows({"a": 0, "b": 0, "c": 10})
    return train_model(nodes), nodes


def test_every_requested_id_gets_row_with_status(strict_federation):
    training, nodes = strict_federation
    frame = predict_rows(training, nodes, ids=["0399", "0003", "unknown", "0399"]).frame()
    assert frame["id"].tolist() == ["0399", "0003", "unknown", "0399"]
    assert frame["status"].tolist() == ["ok", "missing at c", "missing at a, b, c", "ok"]
    assert frame["prediction"].isna().tolist() == [False, True, True, False]
    assert frame["p_1"][0] == pytest.approx(predict_rows(training, nodes).values[-1, 1], abs=1e-6)


@pytest.mark.parametrize(
    ("server_allows_missing", "message"), [(False, "c did not join"), (True, "each started with --allow-missing")]
)
def test_missing_node_is_rejected_without_consent_of_nodes(strict_federation, server_allows_missing, message):
    training, nodes = strict_federation
    with pytest.raises(UserError, match=message):
        predict_rows(training, nodes[:2], allow_missing=server_allows_missing)


def test_missing_node_is_accepted_with_consent_of_server_and_nodes():
    nodes = make_nodes_with_missing_rows({"a": 0, "b": 0, "c": 10}, allow_missing=True)
    prediction = predict_rows(train_model(nodes), nodes[:2], allow_missing=True)
    assert set(prediction.status) == {"without c"}
    assert (prediction.labels() == Y).mean() > 0.75


def test_row_below_min_peers_is_missing_and_others_are_predicted():
    nodes = make_nodes_with_missing_rows({"a": 0, "b": 0, "c": 1, "d": 2}, allow_missing=True, min_peers=2)
    prediction = predict_rows(train_model(nodes), nodes, ids=IDS[:3], allow_missing=True)
    assert [status.split(";")[0] for status in prediction.status] == ["missing at c, d", "without d", "ok"]


def test_node_with_only_another_model_is_rejected():
    nodes = make_nodes(X, Y, X)
    training = train_model(nodes)
    nodes[1].identity.store.delete(f"model-{training.model_id}")
    train_model(nodes)
    with pytest.raises(UserError, match=f"b: .* holds no part of model {training.model_id}"):
        predict_rows(training, nodes)


def test_renamed_record_of_another_model_is_rejected():
    nodes = make_nodes(X, Y, X)
    training = train_model(nodes)
    other_training = train_model(nodes)
    records = nodes[1].identity.store.serialized_records
    records[f"model-{training.model_id}"] = records[f"model-{other_training.model_id}"]
    with pytest.raises(UserError, match=f"b: The stored file `model-{training.model_id}` holds another record"):
        predict_rows(training, nodes)


@pytest.mark.parametrize("scale", [1e-9, 1e12])
def test_masked_regression_is_precise_at_any_scale(scale):
    targets = X.sum(axis=1) * scale
    nodes = make_nodes(X, targets, X)
    errors = predict_rows(train_model(nodes), nodes).values - targets
    assert np.sqrt(np.mean(errors**2)) < 0.2 * targets.std()


def make_imbalanced_table(row_count, seed, class_count):
    """Return four correlated columns, and labels of which class 0 is the majority."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(row_count, 4)) + 0.6 * rng.normal(size=(row_count, 1))
    logits = np.c_[np.zeros(row_count), 1.2 * x.sum(axis=1) - 3, 2 * (x[:, 2] - x[:, 0]) - 3][:, :class_count]
    return x, (logits + rng.gumbel(size=logits.shape)).argmax(axis=1)


@pytest.mark.parametrize(
    ("class_count", "settings"),
    [(2, {}), (3, {}), (2, {"joint_units": 4}), (2, {"preset": "paper", "max_rounds": 200})],
)
def test_probabilities_stay_calibrated_with_missing_nodes(class_count, settings):
    x, y = make_imbalanced_table(6000, 0, class_count)
    x_test, y_test = make_imbalanced_table(8000, 1, class_count)
    nodes = make_nodes(x, y, x_test, "abcd", allow_missing=True, max_joint_units=4, task="classification")
    training = train_model(nodes, DmlpConfig(**{"max_rounds": 30} | settings))
    tolerance = 0.04 if class_count == 2 else 0.06  # All classes share one temperature.
    for present_nodes in (nodes[:3], nodes[1:3]):
        values = predict_rows(training, present_nodes, allow_missing=True).values
        assert values.mean(axis=0) == pytest.approx(np.bincount(y_test) / 8000, abs=0.015)
        for quintile in np.array_split(values[:, 1].argsort(), 5):
            assert values[quintile, 1].mean() == pytest.approx((y_test[quintile] == 1).mean(), abs=tolerance)


def test_overfitted_nodes_are_not_overconfident_with_missing_peer():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(5000, 201))
    y = (rng.logistic(size=5000) < x[:, 0] + x[:, 100] + 2 * x[:, 200]).astype(int)
    nodes = [
        make_node(name, (columns[:1000], y[:1000]), columns[1000:], allow_missing=True)
        for name, columns in zip("abc", np.hsplit(x, [100, 200]), strict=True)
    ]
    values = predict_rows(train_model(nodes, DmlpConfig()), nodes[:2], allow_missing=True).values
    assert -np.log(values[np.arange(4000), y[1000:]]).mean() < np.log(2)


def test_regression_with_joint_units_keeps_mean_with_missing_node():
    x = np.random.default_rng(0).normal(size=(3000, 3))
    targets = np.abs(x[:, 0] + 2 * x[:, 2])
    nodes = make_nodes(x, targets, x, allow_missing=True, max_joint_units=16)
    training = train_model(nodes, DmlpConfig(max_rounds=30, joint_units=16))
    values = predict_rows(training, nodes[:2], allow_missing=True).values
    assert values.mean() == pytest.approx(targets.mean(), rel=0.02)


SHOP = pd.DataFrame(
    {
        "spend": X[:, 1],
        "plan": np.where(X[:, 2] > 0, "gold", "basic"),
        "visits": np.where(np.arange(400) % 10, X[:, 3], np.nan),
        "branch": "north",
        "month": np.resize(["May", "June"], 400),
        "noise": np.resize([0, 0, 0, 1e-3, 0, 0, 0], 400),
        "seldom": np.where(np.arange(400) % 5, np.nan, X[:, 4]),
        "note": np.nan,
        "flag": np.where(X[:, 5] > 0, "Y", None),
    }
)
ALL_ROWS_UNREADABLE = "100% of its rows"
HALF_OF_ROWS_UNREADABLE = "50% of its rows"
ONE_COLUMN_DRIFTED = "In 1 of its columns"


def predict_with_shop(training_columns, prediction_data, **owner_options):
    owner_options["accept_labels_from"] = ["bank"]
    nodes = [
        make_node("bank", (X[:, :1], Y, IDS), (X[:, :1], None, IDS), share_labels_with=["shop"]),
        make_node("shop", (SHOP[training_columns], None, IDS), (prediction_data, None, IDS), **owner_options),
    ]
    return predict_rows(train_model(nodes, DmlpConfig(max_rounds=15)), nodes)


@pytest.mark.parametrize(
    ("training_columns", "prediction_data", "message"),
    [
        (list(SHOP)[:4], SHOP.assign(spend=np.nan, plan=None, visits=np.nan), ALL_ROWS_UNREADABLE),
        (list(SHOP)[:4], SHOP.assign(spend=np.nan, plan="new", visits=np.nan), ALL_ROWS_UNREADABLE),
        (["plan", "branch"], SHOP.assign(plan="new"), ALL_ROWS_UNREADABLE),
        (list(SHOP), SHOP.where(pd.Series(np.arange(400) % 2 > 0), axis=0), HALF_OF_ROWS_UNREADABLE),
        (list(SHOP), SHOP.assign(visits=np.nan), ONE_COLUMN_DRIFTED),
        (list(SHOP), SHOP.assign(spend=SHOP["spend"][:3]), ONE_COLUMN_DRIFTED),
        (["plan", "noise"], SHOP.assign(plan="UNKNOWN"), ONE_COLUMN_DRIFTED),
        (["flag", "spend"], SHOP.assign(flag=None), ONE_COLUMN_DRIFTED),
        (["seldom"], SHOP.assign(seldom=np.nan), ALL_ROWS_UNREADABLE),
        (["seldom", "spend"], SHOP.assign(seldom=np.nan), ONE_COLUMN_DRIFTED),
        (list(SHOP), SHOP.assign(plan=SHOP["plan"].str[0]), ONE_COLUMN_DRIFTED),
    ],
)
def test_missing_rate_drift_stops_prediction(training_columns, prediction_data, message):
    with pytest.raises(UserError, match=f"shop: {message}"):
        predict_with_shop(training_columns, prediction_data)


def test_allow_gaps_accepts_empty_column():
    assert set(predict_with_shop(["spend", "plan"], SHOP.assign(plan=None), allow_gaps=True).status) == {"ok"}


def test_allow_gaps_rejects_empty_rows():
    with pytest.raises(UserError, match=f"shop: {ALL_ROWS_UNREADABLE}"):
        predict_with_shop(["spend", "plan"], SHOP.assign(plan=None, spend=np.nan), allow_gaps=True)


def test_only_unreadable_row_is_missing_despite_changes_in_unused_columns():
    prediction_data = SHOP.assign(month=np.resize(["July", "August", "July", "August", None], 400), branch=None)
    prediction_data.loc[7, ["spend", "visits", "noise", "seldom", "flag"]] = np.nan
    prediction_data.loc[7, "plan"] = "new"
    expected = ["missing at shop" if row == 7 else "ok" for row in range(400)]
    assert predict_with_shop(list(SHOP), prediction_data).status.tolist() == expected


@pytest.mark.parametrize(("convert", "empty_value"), [(np.asarray, np.nan), (sparse.csr_array, 0)])
def test_empty_array_stops_prediction(convert, empty_value):
    nodes = [make_node("a", (X, Y), X), make_node("b", (convert(X), Y), convert(np.full_like(X, empty_value)))]
    with pytest.raises(UserError, match=f"b: {ALL_ROWS_UNREADABLE}"):
        predict_rows(train_model(nodes), nodes)
