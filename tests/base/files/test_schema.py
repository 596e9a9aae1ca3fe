import numpy as np
import openpyxl
import pandas as pd
import pytest
from pydantic import TypeAdapter

from flower_base.errors import UserError
from flower_base.files.samples import iter_samples, read_table_samples
from flower_base.files.schema import ColumnFormat, Schema, merge_schemas, schema_of
from flower_base.files.tables import read_table

FEBRUARY_3 = pd.Timestamp("2023-02-03")


@pytest.fixture
def save_csv(tmp_path):
    def write_content(content):
        (tmp_path / "a.csv").write_text(content, encoding="utf-8")
        return tmp_path / "a.csv"

    return write_content


@pytest.fixture
def read_with_training_schema(save_csv):
    def read_first_value(training_csv, later_csv):
        schema = schema_of(read_table(save_csv(training_csv)))
        return read_table(save_csv(later_csv), schema=schema)["a"].iloc[0]

    return read_first_value


def save_workbook(path, *number_formats):
    workbook = openpyxl.Workbook()
    workbook.active.append(["a", "b"])
    for row_number, (value, number_format) in enumerate(zip((0.07, 0.295), number_formats, strict=True), 2):
        workbook.active.append([value, "x"])
        workbook.active.cell(row_number, 1).number_format = number_format
    workbook.save(path)
    return path


@pytest.mark.parametrize(
    ("training_csv", "later_csv", "expected"),
    [
        ('a,b\n"0,5",x\n', 'a,b\n"3,125",x\n', 3.125),
        ("a,b\n0.5,x\n", 'a,b\n"3,125",x\n', 3125),
        ("a;b\n0,5;x\n", "a;b\n3.125;x\n", 3125),
        ("a;b\n0.5;x\n", "a;b\n3.125;x\n", 3.125),
        ("a;b\n4;0,5\n", "a;b\n3,125;1\n", 3.125),
        ("a;b\n0,5;0.5\n", "a;b\n3,125;1.5\n", 3.125),
        ("a;b\n0,5;x\n", "a,b\n3.125,x\n", 3.125),
        ("a;b\n0,5;x\n", "a\tb\n3,125\tx\n", 3.125),
        ("a,b\n0.5,x\n", "a;b\n3,5;x\n", 3.5),
        ("a,b\n2 kg,x\n", "a,b\n3kg,x\n", 3),
        ("a,b\n($2.50),x\n", "a,b\n3,x\n", 3),
        ("a,b\n25/12/2022,x\n", "a,b\n03/02/2023,x\n", FEBRUARY_3),
        ("a,b\n12/25/2022,x\n", "a;b\n02/03/2023;x\n", FEBRUARY_3),
        ("a,b\n12/25/2022,x\n", "a,b\n2023-02-03,x\n", FEBRUARY_3),
        ("a,b\n12/25/2022,x\n", "a,b\n03.02.2023,x\n", FEBRUARY_3),
        ("a,b\nX1,x\n", "A,b\n007,x\n", "007"),
    ],
)
def test_later_file_is_parsed_with_training_format(read_with_training_schema, training_csv, later_csv, expected):
    assert read_with_training_schema(training_csv, later_csv) == expected


@pytest.mark.parametrize(
    ("training_csv", "later_csv", "message"),
    [
        ("a,b\n2 km,x\n", "a,b\n300 m,x\n", "has the unit m, but had the unit km"),
        ("a,b\n2,x\n", "a,b\n300 m,x\n", "has the unit m, but had none"),
        ("a,b\n30%,x\n", "a,b\n0.3,x\n", "has no unit, but had the unit %"),
        ("a,b\n$2,x\n", "a,b\n2 €,x\n", "has the unit €"),
        ("a;b\n0,5;x\n", "a;b\n3.5;x\n", "another decimal mark"),
        ('a,b\n"0,5",x\n', "a,b\n3.000,x\n", "is ambiguous"),
        ("a,b\n0.5,x\n", "a;b\n3,125;x\n", "is ambiguous"),
        ("a;b\n0,5;x\n", 'a,b\n"3,125",x\n', "is ambiguous"),
        ("a,b\n25/12/2022,x\n", "a;b\n12/26/2022;x\n", "another order of day and month"),
        ("a,b\n25/12/2022,2022-01-01\n", "a,b\n2/3/2023,1/31/2023\n", "is ambiguous"),
        ("a,b\n2,x\n", "a,b\nlow,x\n", "not a number like those in training"),
    ],
)
def test_file_that_contradicts_training_format_is_rejected(read_with_training_schema, training_csv, later_csv, message):
    with pytest.raises(UserError, match=f"column 'a'.*{message}"):
        read_with_training_schema(training_csv, later_csv)


def test_percentages_are_equal_in_csv_and_workbook(save_csv, tmp_path):
    csv_path = save_csv("a,b\n7%,x\n29.5%,x\n")
    workbook_path = save_workbook(tmp_path / "a.xlsx", "0%", "0.0%")
    for training_path, later_path in ((csv_path, workbook_path), (workbook_path, csv_path)):
        frame = read_table(training_path)
        assert frame["a"].tolist() == [7, 29.5]
        pd.testing.assert_frame_equal(read_table(later_path, schema=schema_of(frame)), frame)


def test_schema_without_unit_keeps_stored_percentage_values(save_csv, tmp_path):
    schema = {"a": ColumnFormat(kind="number")}
    assert read_table(save_csv("a,b\n7%,x\n"), schema=schema)["a"][0] == 7
    assert read_table(save_workbook(tmp_path / "a.xlsx", "0%", "0%"), schema=schema)["a"][0] == 0.07


@pytest.mark.parametrize("number_formats", [("0%", "General"), ('0.0"%"', r"0.0\%")])
def test_workbook_column_is_not_scaled_unless_all_cells_are_percentages(tmp_path, number_formats):
    assert read_table(save_workbook(tmp_path / "a.xlsx", *number_formats))["a"].tolist() == [0.07, 0.295]


class TestInvalidUnusedColumns:
    @pytest.fixture
    def path(self, save_csv):
        return save_csv("id,a,typo,duplicate,duplicate,y\n1,5,1,1,1,p\n2,6,oops,2,2,q\n3,7,3,3,3,p\n")

    def test_columns_outside_the_schema_are_not_parsed(self, path):
        x, y, ids = read_table_samples(path, "y", "id", ["absent"], schema={"A": ColumnFormat(kind="number")})
        assert (list(x), y.tolist(), ids) == (["A"], ["p", "q", "p"], ["1", "2", "3"])

    def test_dropped_columns_are_not_parsed(self, path):
        assert list(read_table_samples(path, "y", "id", ["typo", "duplicate"]).x) == ["a"]

    def test_dropping_an_absent_column_fails_without_a_schema(self, path):
        with pytest.raises(UserError, match="no column 'absent'"):
            read_table_samples(path, drop=["absent"])


def test_batches_carry_a_serializable_schema_without_cell_values(save_csv, tmp_path):
    path = save_csv("id;a;d;t;y\n1;0,5 kg;25/12/2022;Ann;p\n2;2 kg;;Bob;q\n")
    for batch in iter_samples(path, 1, label="y", id_column="id"):
        descriptions = [column_format.describe() for column_format in schema_of(batch.x).values()]
        assert descriptions == ["number in kg, decimal comma", "date, day first", "text"]
        assert "Ann" not in repr(batch.x.attrs)
        batch.x.to_parquet(tmp_path / "a.parquet")


def test_column_format_keeps_its_stored_keys():
    stored = {"kind": "number", "decimal": ",", "unit": "kg", "order": "day", "separator": ";"}
    column_format = ColumnFormat(kind="number", decimal_mark=",", unit="kg", date_order="day", separator=";")
    assert ColumnFormat.model_validate(stored) == column_format
    assert TypeAdapter(Schema).dump_python({"a": column_format}) == {"a": stored}


def test_schema_of_other_dataframe_has_only_kinds():
    frame = pd.DataFrame({0: [1], "d": [FEBRUARY_3], "t": ["x"]})
    kinds = {"0": "number", "d": "date", "t": "text"}
    assert schema_of(frame) == {name: ColumnFormat(kind=kind) for name, kind in kinds.items()}


@pytest.mark.parametrize("data", [np.eye(2), None])
def test_schema_of_non_dataframe_is_empty(data):
    assert schema_of(data) == {}


def test_merge_schemas_keeps_details_that_no_node_contradicts():
    schemas = {
        "north": {"Net weight": ColumnFormat(kind="number", unit="kg", decimal_mark=",", separator=";")},
        "south": {"net_weight": ColumnFormat(kind="number", unit="kg", decimal_mark=".", separator=";")},
        "legacy": {"NET WEIGHT": ColumnFormat(kind="number")},
    }
    assert merge_schemas(schemas) == {"Net weight": ColumnFormat(kind="number", unit="kg", separator=";")}


@pytest.mark.parametrize(("north_unit", "south_unit"), [("kg", "g"), ("kg", ""), ("$", "€"), ("%", None)])
def test_merge_schemas_rejects_different_units(north_unit, south_unit):
    units = {"north": north_unit, "south": south_unit}
    with pytest.raises(UserError, match=r"'a'.*north.*south"):
        merge_schemas({node: {"a": ColumnFormat(kind="number", unit=unit)} for node, unit in units.items()})
