"""Training stops if a column determines the label."""

import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import load_breast_cancer, load_iris, load_wine

from flower_base.errors import UserError
from flower_dmlp.node.labels import Labels
from flower_dmlp.node.target_leakage import check_target_leakage
from flower_dmlp.rows import Rows
from tests.dmlp.federation import make_node, make_table, train_model

X, Y = make_table()
IDS = np.arange(len(X))
IS_STALE = IDS % 200 == 0
LEAKING_COLUMNS = [
    pytest.param(Y, Y, id="exact copy"),
    pytest.param(np.where(Y ^ IS_STALE, "left", "stayed"), Y, id="text with stale values"),
    pytest.param(np.where(Y, X[:, 4], np.nan), Y, id="missingness"),
    pytest.param(np.array(list("cab"))[IDS % 3], np.array(list("xyz"))[IDS % 3], id="renamed classes"),
    pytest.param((1000 * X[:, 5] + 7).round(), X[:, 5], id="target in other units"),
    pytest.param(X.sum(axis=1), (X.sum(axis=1) > 1).astype(int), id="threshold"),
]


def train_with_column(column, y=Y, **owner_options):
    """Train a bank that has the labels `y` with a shop that has `column`, under the name "secret"."""
    shop_table = pd.DataFrame({"spend": X[:, 3], "secret": column})
    bank = make_node("bank", (X[:, :3], y, IDS), share_labels_with=["shop"])
    shop = make_node("shop", (shop_table, None, IDS), accept_labels_from=["bank"], **owner_options)
    return train_model([bank, shop])


@pytest.mark.parametrize(("column", "y"), LEAKING_COLUMNS)
def test_leaking_column_stops_training_and_is_named_only_in_local_log(column, y, caplog):
    with pytest.raises(UserError, match=r"shop: 1 of its columns leak the label.*--drop") as raised:
        train_with_column(column, y)
    assert "secret" not in str(raised.value)
    assert "They are: 'secret'" in caplog.text


@pytest.mark.parametrize(("column", "y"), LEAKING_COLUMNS)
def test_keep_allows_leaking_column(column, y):
    assert train_with_column(column, y, keep=["Secret"]).rounds


@pytest.mark.parametrize(
    "column",
    [X.sum(axis=1), Y ^ (IDS % 10 == 0), IDS * 0, IDS * np.nan],
    ids=["strong predictor", "noisy copy", "constant", "all missing"],
)
def test_column_that_is_not_a_copy_is_accepted(column):
    assert train_with_column(column).rounds


def find_leakage(x, y, regression=False):
    """Return whether the check rejects the table `x` with the labels `y`."""
    try:
        check_target_leakage(Rows(x), np.arange(len(y)), Labels.from_array(np.asarray(y), regression), keep=())
    except UserError:
        return True
    return False


RNG = np.random.default_rng(0)
NUMBERS = RNG.normal(size=2000)
CODES = RNG.integers(40, size=2000)
CLASS_BY_CODE = RNG.integers(3, size=40)


@pytest.mark.parametrize(
    ("column", "y", "regression"),
    [
        pytest.param(NUMBERS, NUMBERS > 2, False, id="rare class"),
        pytest.param(NUMBERS, (NUMBERS > 0) ^ (np.arange(2000) % 500 == 0), False, id="stale values"),
        pytest.param(NUMBERS, np.abs(NUMBERS) > 1, False, id="interval"),
        pytest.param(NUMBERS, np.digitize(NUMBERS, [-1, 0, 1]), False, id="four classes"),
        pytest.param(pd.to_datetime(NUMBERS * 99, unit="D"), NUMBERS > 0, False, id="date"),
        pytest.param(np.where(NUMBERS > 1, np.nan, NUMBERS), NUMBERS > 0, False, id="threshold or missing"),
        pytest.param(CODES.astype(str), CLASS_BY_CODE[CODES], False, id="categories"),
        pytest.param(CODES, NUMBERS[CODES], True, id="price list"),
        pytest.param(NUMBERS[:60], np.exp(NUMBERS[:60]), True, id="logarithm"),
        pytest.param(NUMBERS, np.abs(NUMBERS).round(1), True, id="rounded magnitude"),
        pytest.param(np.where(NUMBERS > 1, NUMBERS, np.nan), (NUMBERS > 1) * NUMBERS**2, True, id="missing for zero"),
    ],
)
def test_column_that_determines_label_is_rejected(column, y, regression):
    assert find_leakage(pd.DataFrame({"column": column}), y, regression)


@pytest.mark.parametrize(
    ("column", "y", "regression"),
    [
        pytest.param(CODES, (CODES < 20) ^ (RNG.random(2000) < 0.015), False, id="98.5% accurate"),
        pytest.param(NUMBERS, NUMBERS + 0.05 * RNG.normal(size=2000), True, id="R2 of 0.9975"),
        pytest.param(np.arange(2000).astype(str), CODES < 20, False, id="unique text"),
        pytest.param(NUMBERS[:500].repeat(4), (CODES[:500] < 20).repeat(4), False, id="duplicate rows"),
        pytest.param(NUMBERS, NUMBERS * 0, True, id="constant target"),
    ],
)
def test_honest_column_is_accepted(column, y, regression):
    assert not find_leakage(pd.DataFrame({"column": column}), y, regression)


@pytest.mark.parametrize("load_dataset", [load_iris, load_wine, load_breast_cancer])
def test_easy_dataset_is_accepted(load_dataset):
    x, y = load_dataset(return_X_y=True)
    assert not find_leakage(x, y)
    assert not find_leakage(x, y == 0)
