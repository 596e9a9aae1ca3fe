import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from flower_base.errors import UserError
from flower_base.files.json_rows import concatenate_columns, read_columns, read_ids
from flower_base.files.parsing.values import is_normalized_text, normalize_text
from flower_base.files.schema import schema_of
from flower_base.files.tables import read_table

TRAINING_CSV = """\
Net Income;weight;since;plan;code;paid
1,5;70 kg;31/01/2020;Gold;10997;TRUE
;80,5 kg;01/02/2020;gold  plus;A7;FALSE
3;;;;;
"""
VALID_ROW = {"Net Income": 1, "weight": "1 kg", "since": None, "plan": "a", "code": 1, "paid": True}


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    path = tmp_path_factory.mktemp("json_rows") / "a.csv"
    path.write_text(TRAINING_CSV)
    return read_table(path, kinds={"code": "text"})


@pytest.mark.parametrize("batch_size", [1, 3])
def test_json_rows_equal_file_rows(table, batch_size):
    keys = ["net_income", "WEIGHT", "since", "plan", "code", "paid", "unused"]
    values = [
        [1.5, "70 kg", "2020-01-31", " Gold", 10997.0, True, [1]],
        [float("nan"), "80,5 kg", "01/02/2020", "gold\xa0 plus", "A7", False, 0],
        ["3", None, "", "N/A", None, None, 0],
    ]
    rows = [dict(zip(keys, row, strict=True)) for row in values]
    batches = [read_columns(rows[start : start + batch_size], schema_of(table)) for start in range(0, 3, batch_size)]
    pd.testing.assert_frame_equal(concatenate_columns(batches, 3).astype(table.dtypes), table)


@pytest.mark.parametrize(("cells", "expected"), [([81.125, "5.000,50"], [81.125, 5000.5]), (["81.000"], [81_000])])
def test_training_decimal_mark_applies_only_to_strings(table, cells, expected):
    schema = {"Net Income": schema_of(table)["Net Income"]}
    assert read_columns([{"Net Income": cell} for cell in cells], schema)["Net Income"].tolist() == expected


@given(st.text("aB .’\xa0\tﬁé\u0301n/?", max_size=5))
def test_text_fast_path_agrees_with_normalize_text(text):
    if is_normalized_text(text):
        assert normalize_text(pd.Series([text], dtype="str"), [1])[0].lower() == text.lower()


@pytest.mark.parametrize(
    ("invalid_cell", "message"),
    [
        ({"Net Income": "lots"}, "row 2, column 'Net Income': 'lots' is not a number"),
        ({"Net Income": float("inf")}, "is not a number"),
        ({"Net Income": 10**400}, "is not a number"),
        ({"Net Income": True}, "is not a number"),
        ({"weight": 3}, "has no unit, but had the unit kg"),
        ({"weight": "3 lb"}, "in one unit|had the unit kg"),
        ({"since": "2020-13-45"}, "is not a date"),
        ({"since": 20}, "is not a date"),
        ({"plan": {"a": 1}}, "Row 2: 'plan' must be a number, a string or null"),
        ({"plan": "\ud800"}, "cannot be read"),
    ],
)
def test_read_columns_rejects_invalid_cell(table, invalid_cell, message):
    with pytest.raises(UserError, match=message):
        read_columns([VALID_ROW, VALID_ROW | invalid_cell], schema_of(table))


def test_read_columns_rejects_absent_key(table):
    with pytest.raises(UserError, match=r"Row 2 lacks 'weight'.* Send null"):
        read_columns([VALID_ROW, {"Net Income": 1}], schema_of(table))


@pytest.mark.parametrize(("row", "expected"), [({"a": 7, "b": "007"}, "7|007"), ({"a": 8.0, "b": "x|y"}, "8|x\\|y")])
def test_json_ids_equal_file_ids(row, expected):
    assert read_ids([row], ["a", "b"]) == [expected]


@pytest.mark.parametrize(
    ("id_", "message"),
    [(None, "has no id"), (1.2345e18, "rounded"), ("\ud800", "cannot be read")],
    ids=["null", "rounded", "surrogate"],
)
def test_read_ids_rejects_invalid_id(id_, message):
    with pytest.raises(UserError, match=message):
        read_ids([{"a": id_}], ["a"])
