import pytest

from flower_base.errors import UserError
from flower_base.name_matching import find_column, match_columns, normalize_label


def test_find_column_ignores_case():
    assert find_column(["amount", "label"], "AMOUNT") == "amount"


def test_find_column_suggests_similar_name():
    with pytest.raises(UserError, match="Did you mean 'label'"):
        find_column(["amount", "label"], "lable")


def test_match_columns_prefers_exact_name_and_uses_each_column_once():
    assert match_columns(["x_12", "x_1_2", "Post code"], ["x_1_2", "POST_CODE"]) == {
        "x_1_2": "x_1_2",
        "Post code": "POST_CODE",
    }


def test_normalize_label_ignores_case():
    assert normalize_label("Cat") == normalize_label("CAT") != normalize_label("cat.")


def test_normalize_label_ignores_numeric_type():
    assert normalize_label(1.0) == normalize_label(1) == normalize_label("1") != normalize_label(1.5)
