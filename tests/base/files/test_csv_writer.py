import codecs
import csv

import pandas as pd
import pytest

from flower_base.errors import UserError
from flower_base.files.csv_writer import open_csv_writer
from flower_base.files.tables import read_table


def test_writer_escapes_formulas_but_not_numbers(tmp_path):
    formulas = ["=1+1", "@SUM(A1)", "-2+3", " +cmd"]
    frame = pd.DataFrame({"id": [*formulas, "a\r=1", "-1", "007", None], "=p": -0.5})
    path = tmp_path / "new" / "out.csv"
    with open_csv_writer(path) as append_rows:
        append_rows(frame[:3])
        append_rows(frame[3:])
    with path.open(newline="") as file:
        header, *rows = csv.reader(file)
    assert header == ["id", "'=p"]
    assert [row[0] for row in rows] == [*(f"'{formula}" for formula in formulas), "a\r=1", "-1", "007", ""]
    assert {row[1] for row in rows} == {"-0.5"}


def test_interrupted_write_keeps_old_file_and_leaves_no_temporary_file(tmp_path):
    def write_and_interrupt():
        with open_csv_writer(path) as append_rows:
            append_rows(pd.DataFrame({"id": ["a"]}))
            raise KeyboardInterrupt

    path = tmp_path / "out.csv"
    path.write_text("old")
    with pytest.raises(KeyboardInterrupt):
        write_and_interrupt()
    assert path.read_text() == "old"
    assert list(tmp_path.iterdir()) == [path]


def test_writer_rejects_directory_on_entry(tmp_path):
    with pytest.raises(UserError, match="is a directory"), open_csv_writer(tmp_path):
        pytest.fail("The block must not run.")


@pytest.mark.parametrize(("label", "has_mark"), [("late", False), ("违约", True)])
def test_only_non_ascii_output_has_a_byte_order_mark(tmp_path, label, has_mark):
    path = tmp_path / "out.csv"
    frame = pd.DataFrame({"id": ["a", "b"], "label": ["paid", label]})
    with open_csv_writer(path) as append_rows:
        append_rows(frame[:1])
        append_rows(frame[1:])
    assert path.read_bytes().startswith(codecs.BOM_UTF8) == has_mark
    pd.testing.assert_frame_equal(pd.read_csv(path), frame)
    pd.testing.assert_frame_equal(read_table(path, encoding="gbk"), frame)
