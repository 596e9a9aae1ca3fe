import numpy as np
import pandas as pd
import pytest

from flower_base.errors import UserError
from flower_dmlp.config import DmlpConfig
from flower_dmlp.ids import find_unpadded_id, measure_padded_widths, normalize_id
from flower_dmlp.rows import Rows, compute_checksum, require_same_checksum
from tests.dmlp.federation import make_node, make_table, predict_rows, train_model

X, Y = make_table(row_count=100, column_count=2)
UUID = "123E4567-E89B-12D3-A456-426614174000"


@pytest.mark.parametrize(
    ("id_", "expected"),
    [
        ("Ann.Lee@Example.org", "ann.lee@example.org"),
        (f"North|{UUID}", f"North|{UUID.lower()}"),
        ("AB" * 16, "ab" * 16),
        ("0015000000Gv7qJ", "0015000000Gv7qJ"),
    ],
)
def test_only_case_insensitive_formats_are_folded(id_, expected):
    assert normalize_id(id_) == expected


@pytest.mark.parametrize("label_peers", [[], ["shop"]], ids=["encrypted", "gossip"])
def test_email_addresses_match_in_any_case_and_keep_their_spelling(label_peers):
    bank_ids = [f"{'User' if row % 2 else 'user'}{row}@example.org" for row in range(len(X))]
    shop_ids = [id_.upper() if row % 3 else id_.lower() for row, id_ in enumerate(bank_ids)]
    bank, shop = Rows(X[:, :1], Y, bank_ids), Rows(X[::-1, 1:], None, shop_ids[::-1])
    nodes = [
        make_node("bank", bank, Rows(bank.x, None, bank_ids), share_labels_with=label_peers, share_predictions=True),
        make_node("shop", shop, shop, accept_labels_from=["bank"]),
    ]
    training = train_model(nodes, DmlpConfig(max_rounds=20 if label_peers else 2))
    prediction = predict_rows(training, nodes).frame().set_index("id").loc[bank_ids]
    assert set(prediction["status"]) == {"ok"}
    assert np.mean(prediction["prediction"] == Y) > 0.85
    assert list(predict_rows(training, nodes, ids=shop_ids[:3]).status) == ["ok"] * 3


def test_address_in_two_cases_is_a_duplicate():
    with pytest.raises(UserError, match="duplicate ids"):
        Rows(X[:2], ids=["a@example.org", "A@example.org"]).require_distinct_ids()


@pytest.mark.parametrize(("prefixes", "is_logged"), [(["Cust", "cust"], True), (["cust", "shop"], False)])
def test_node_logs_other_ids_that_differ_in_case(prefixes, is_logged, caplog):
    Rows(X, ids=[f"{prefixes[row % 2]}{row}" for row in range(len(X))]).warn_of_case_variants()
    assert ("differ in letter case (Cust#, cust#" in caplog.text) == is_logged


@pytest.mark.parametrize("id_", [None, float("nan"), pd.NA, "NULL", ""])
def test_placeholder_is_a_missing_id(id_):
    with pytest.raises(UserError, match="1 rows have no id, first row 2"):
        Rows(X[:2], ids=["a", id_])


@pytest.mark.parametrize(
    ("training_ids", "ids", "expected"),
    [
        (["007", "120"], ["8", "121"], "8"),
        (["007", "120"], ["121", "1000"], None),
        (["7", "120"], ["8"], None),
        (["a|007", "5|120"], ["6|008"], None),
        (["a|007", "5|120"], ["a|8"], "8"),
    ],
)
def test_find_unpadded_id(training_ids, ids, expected):
    assert find_unpadded_id(ids, measure_padded_widths(training_ids)) == expected


def test_checkpoint_checksum_covers_column_names():
    stored = compute_checksum(pd.DataFrame(X, columns=["a", "b"]), b"")
    require_same_checksum(stored, stored)
    with pytest.raises(UserError, match="column names"):
        require_same_checksum(stored, compute_checksum(pd.DataFrame(X, columns=["b", "a"]), b""))
