"""The node with the labels has several rows for an id, such as one for each of a customer's loans."""

import numpy as np
import pytest

from flower_dmlp.config import DmlpConfig
from flower_dmlp.node.gossip.training_handler import GossipTrainingHandler
from tests.dmlp.federation import make_node, predict_rows, train_model

RNG = np.random.default_rng(0)
CUSTOMERS = RNG.normal(size=(300, 1))
BORROWER_IDS = RNG.integers(320, size=900)  # The shop knows only those below 300.
LOANS = RNG.normal(size=(900, 1))
Y = (LOANS[:, 0] + CUSTOMERS[BORROWER_IDS % 300, 0] > 0).astype(int)
FREQUENT_ID = np.bincount(BORROWER_IDS)[:300].argmax()


def make_bank_and_shop(y=Y, customers=CUSTOMERS):
    shop_data = customers, None, range(300)
    return [
        make_node("bank", (LOANS, y, BORROWER_IDS), (LOANS, None, BORROWER_IDS), share_labels_with=["a"]),
        make_node("a", shop_data, shop_data, accept_labels_from=["bank"]),
    ]


@pytest.fixture(scope="module")
def federation():
    nodes = make_bank_and_shop()
    return train_model(nodes, DmlpConfig(max_rounds=30)), nodes


def test_each_row_is_joined_with_its_customer(federation):
    training, nodes = federation
    assert training.row_count == (BORROWER_IDS < 300).sum()
    prediction = predict_rows(training, nodes)
    order = np.argsort(BORROWER_IDS.astype(str), kind="stable")
    assert prediction.ids == BORROWER_IDS[order].astype(str).tolist()
    is_known = BORROWER_IDS[order] < 300
    assert (prediction.status == np.where(is_known, "ok", "missing at a")).all()
    assert (prediction.labels()[is_known] == Y[order][is_known]).mean() > 0.95


def test_requested_id_returns_all_its_rows(federation):
    training, nodes = federation
    prediction = predict_rows(training, nodes)
    expected = prediction.values[np.array(prediction.ids) == str(FREQUENT_ID)]
    requested = predict_rows(training, nodes, ids=[FREQUENT_ID, "unknown", FREQUENT_ID])
    np.testing.assert_allclose(requested.values, np.r_[expected, [[np.nan] * 2], expected], atol=1e-6)


def test_id_with_one_unreadable_row_is_missing(federation):
    training, (bank, shop) = federation
    loans = LOANS.copy()
    loans[np.argmax(BORROWER_IDS == FREQUENT_ID)] = np.nan
    bank = make_node("bank", None, (loans, None, BORROWER_IDS), identity=bank.identity)
    assert predict_rows(training, [bank, shop], ids=[FREQUENT_ID]).status.tolist() == ["missing at bank"]


def test_validation_split_keeps_rows_of_one_id_together():
    rng = np.random.default_rng(1)
    nodes = make_bank_and_shop(rng.integers(2, size=320)[BORROWER_IDS], rng.normal(size=(300, 15)))
    training = train_model(nodes, DmlpConfig(max_rounds=40), alone=True)
    assert training.contributions["bank"].score < 0.7  # Only memorization could predict these labels.
    bank, shop = (runtime.node.get_handler(GossipTrainingHandler).learner.data for runtime in nodes)
    assert (bank.targets == shop.targets).all()
    training_rows, validation_rows = (
        {row.tobytes() for row in rows} for rows in np.split(shop.inputs, [shop.train_row_count])
    )
    assert validation_rows
    assert training_rows.isdisjoint(validation_rows)
