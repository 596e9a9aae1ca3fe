import openpyxl
import pandas as pd
import pytest

from flower_base.errors import UserError
from flower_base.files import json_rows
from flower_base.files.samples import read_table_samples


@pytest.fixture
def read_ids(tmp_path):
    def write_and_read(content, id_column="id"):
        (tmp_path / "a.csv").write_text(content)
        return read_table_samples(tmp_path / "a.csv", id_column=id_column).ids

    return write_and_read


def test_composite_ids_escape_the_separator(read_ids):
    assert read_ids("a,b\nx|,y\nx,|y\nx\\,|y\n", ["a", "b"]) == [r"x\||y", r"x|\|y", r"x\\|\|y"]


@pytest.mark.parametrize("content", ["B,A\n07,n\n", "a,b\nn,07\n"])
def test_composite_ids_follow_the_requested_column_order(read_ids, content):
    assert read_ids(content, ["a", "b"]) == ["n|07"]


@pytest.mark.parametrize(
    ("cells", "expected"),
    [("40.0 41.0", "40 41"), ("4.0 4.1", "4.0 4.1"), ("4.0 4", "4.0 4"), ("1E5 a|b", "1E5 a|b")],
)
def test_float_suffix_is_removed_only_from_distinct_integer_ids(read_ids, cells, expected):
    assert read_ids("id,x\n" + "".join(f"{id_},1\n" for id_ in cells.split())) == expected.split()


def test_rounded_ids_are_rejected_in_every_format(tmp_path):
    (tmp_path / "a.csv").write_text("id;x\n4,20117E+17;1\n")
    pd.DataFrame({"id": [4.20117e17], "x": 1}).to_parquet(tmp_path / "a.parquet")
    workbook = openpyxl.Workbook()
    workbook.active.append(["id", "x"])
    workbook.active.append([4.20117e17, 1])
    workbook.save(tmp_path / "a.xlsx")
    for path in tmp_path.iterdir():
        with pytest.raises(UserError, match=r"spreadsheet .* rounded"):
            read_table_samples(path, id_column="id")


@pytest.mark.parametrize("placeholder", ["", "NULL", "null", "NaN", "None", "NA", "N/A", "\\N", "#N/A"])
def test_placeholder_is_a_missing_id_in_files_and_requests(read_ids, placeholder):
    with pytest.raises(UserError, match="data row 2 has no id"):
        read_ids(f"id,x\na7,1\n{placeholder},5\nb8,2\n")
    with pytest.raises(UserError, match="data row 1 has no id"):
        json_rows.read_ids([{"id": placeholder}], ["id"])


def test_na_is_a_valid_country_or_region(read_ids):
    assert read_ids("id,x\nDE,1\nNA,2\n") == ["DE", "NA"]
    assert read_ids("a,b\nAPAC,1\nNA,2\n", ["a", "b"]) == ["APAC|1", "NA|2"]
