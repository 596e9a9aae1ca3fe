import numpy as np
import pandas as pd
import pytest

from flower_base.errors import UserError
from flower_base.files.independent_rows import read_independent_rows
from flower_base.files.samples import read_samples
from flower_base.files.schema import ColumnFormat

SCHEMA = {"mass": ColumnFormat(kind="number"), "firm": ColumnFormat(kind="text"), "day": ColumnFormat(kind="date")}
TEXT = "Mass;firm;day;kind\n5,123;Acmé Inc;2026-01-02;a\nn/a;Acmé Inc.;;b\n"


def read_bytes(tmp_path, content):
    (tmp_path / "rows.csv").write_bytes(content)
    return read_independent_rows(tmp_path / "rows.csv", SCHEMA, "kind")


@pytest.mark.parametrize("extra_row", ["", "1,5;Acmé Inc.;2026-01-13;a", "5,123;Total;;a", "1.25;x;;a"])
def test_added_row_does_not_change_others(tmp_path, extra_row):
    frame, labels = read_bytes(tmp_path, (TEXT + extra_row).encode())
    np.testing.assert_equal(frame["mass"][:2].to_numpy(), [5.123, np.nan])
    assert frame["firm"][:2].tolist() == ["Acmé Inc", "Acmé Inc."]
    assert frame["day"][:2].tolist() == [pd.Timestamp("2026-01-02"), pd.NaT]
    assert labels.tolist() == ["a", "b", "a"][: 2 + bool(extra_row)]


@pytest.mark.parametrize(
    ("extra_row", "message"),
    [
        (b"1.500;x;;a", "row 4, column 'mass': '1.500' is not a number with the decimal mark ','"),
        (b"1;x;01/02/2026;a", "is not a date as YYYY-MM-DD"),
        ("1;é;;a".encode("cp1252"), "(?i)utf-8"),
    ],
)
def test_cell_in_another_format_is_refused(tmp_path, extra_row, message):
    with pytest.raises(UserError, match=message):
        read_bytes(tmp_path, TEXT.encode() + extra_row)


def test_numeric_class_names_are_integers(tmp_path):
    frame, labels = read_bytes(tmp_path, b"mass,kind\n1.5,1.0\n2,2\n")
    assert (frame["mass"].tolist(), labels.tolist()) == ([1.5, 2], [1, 2])


def test_column_outside_schema_is_refused(tmp_path):
    with pytest.raises(UserError, match="'age' is not in the reference table"):
        read_bytes(tmp_path, b"mass,age,kind\n1,2,a\n")


def test_one_pixel_does_not_rescale_an_array_file(tmp_path):
    images = np.full((3, 4, 4), 0.5)
    np.save(tmp_path / "x.npy", images)
    assert read_samples(tmp_path / "x.npy", infer_range=False).x.max() == 0.5
    images[0, 0, 0] = 2
    np.save(tmp_path / "x.npy", images)
    with pytest.raises(UserError, match="range is not inferred"):
        read_samples(tmp_path / "x.npy", infer_range=False)
