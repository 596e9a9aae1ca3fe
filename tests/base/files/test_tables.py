import gzip
import tracemalloc
from datetime import datetime
from decimal import Decimal
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from flower_base.errors import UserError
from flower_base.files import limits
from flower_base.files.parsing.text_encoding import convert_to_utf8
from flower_base.files.schema import ColumnFormat, get_encoding
from flower_base.files.tables import column_kinds, read_table

HEADER = "id,name,amount,joined,label\n"
BODY = '007,"Lee, Zoë",1234.5,2024-01-31,yes\n7,Bob,,2023-12-05,no\n8,Cy,-17,2022-03-04,yes\n'
CLEAN = HEADER + BODY
SEMICOLONS = CLEAN.replace(",", ";").replace("Lee;", "Lee,")
EXPECTED = pd.DataFrame(
    {
        "id": ["007", "7", "8"],
        "name": ["Lee, Zoë", "Bob", "Cy"],
        "amount": [1234.5, np.nan, -17],
        "joined": np.array(["2024-01-31", "2023-12-05", "2022-03-04"], "datetime64[us]"),
        "label": ["yes", "no", "yes"],
    }
)


def replace_dates(first, second, third):
    return CLEAN.replace("2024-01-31", first).replace("2023-12-05", second).replace("2022-03-04", third)


VARIANTS = {
    "clean": CLEAN,
    "byte-order mark": "\ufeff" + CLEAN,
    "windows": CLEAN.replace("\n", "\r\n"),
    "old mac": CLEAN.replace("\n", "\r"),
    "tabs": SEMICOLONS.replace(";", "\t"),
    "decimal comma": SEMICOLONS.replace("1234.5", "1234,5"),
    "thousands points": SEMICOLONS.replace("1234.5", "1.234,5"),
    "thousands commas": CLEAN.replace("1234.5", '"1,234.5"'),
    "currency": CLEAN.replace("1234.5", "$1234.50").replace("-17", "($17.00)"),
    "currency after": SEMICOLONS.replace("1234.5", "1.234,50 €").replace("-17", "-17 €"),
    "spaces after commas": CLEAN.replace(",", ", ").replace("Lee,  ", "Lee, "),
    "title": "Customers, by date\n\n" + CLEAN,
    "padded title": "Customers,,,,\nExported,2024,,,\n,,,,\n" + CLEAN,
    "separator hint": "sep=;\n" + SEMICOLONS,
    "empty rows": CLEAN.replace("yes\n7", "yes\n\n  \n7") + "\n",
    "rows of separators": CLEAN + ",,,,\n",
    "trailing separator": CLEAN.replace("\n", ",\n"),
    "row of dashes": HEADER + "-,-,-,-,-\n" + BODY,
    "question mark": CLEAN.replace(",,", ",?,"),
    "not available": CLEAN.replace(",,", ",NA,"),
    "spreadsheet error": CLEAN.replace(",,", ",#DIV/0!,"),
    "label case": CLEAN.replace("04,yes", "04,YES"),
    "decomposed accent": CLEAN.replace("ë", "e\u0308"),
    "day first": replace_dates("31/01/2024", "05/12/2023", "04/03/2022"),
    "month first": replace_dates("1/31/24", "12/5/23", "3/4/22"),
    "dotted dates": replace_dates("31.01.2024", "05.12.2023", "04.03.2022"),
    "month names": replace_dates("31 Jan 2024", "5-Dec-23", '"March 4, 2022"'),
}


@pytest.fixture
def read_content(tmp_path):
    def write_and_read(content, name="table.csv", **options):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_table(path, **options)

    return write_and_read


@pytest.fixture
def workbook():
    """A cover sheet, and a sheet with a title, an empty column and an id in the number format 000."""
    workbook = openpyxl.Workbook()
    workbook.active.append(["About this export"])
    sheet = workbook.create_sheet("data")
    for row in (
        ["Customers"],
        [],
        [None, *EXPECTED],
        [None, 7, "Lee, Zoë", 1234.5, datetime(2024, 1, 31), "yes"],
        [None, 7, "Bob", None, datetime(2023, 12, 5), "no"],
        [None, 8.0, "Cy", -17, datetime(2022, 3, 4), "yes"],
    ):
        sheet.append(row)
    sheet["B4"].number_format = "000"
    return workbook


@pytest.fixture
def unevaluated_formula_path(tmp_path):
    workbook = openpyxl.Workbook()
    for row in (["a", "b", "half"], [4, None, 2], [6, 1, "=A3/2"]):
        workbook.active.append(row)
    workbook.active["B2"].number_format = "0.0"
    workbook.save(tmp_path / "book.xlsx")
    return tmp_path / "book.xlsx"


@pytest.mark.parametrize("variant", VARIANTS)
def test_format_variant_equals_clean_file(read_content, variant):
    pd.testing.assert_frame_equal(read_content(VARIANTS[variant], text=["ID"]), EXPECTED)


@pytest.mark.parametrize("variant", VARIANTS)
def test_long_format_variant_equals_clean_file(read_content, variant):
    content = VARIANTS[variant]
    body_offset = content.index("007")
    frame = read_content(content[:body_offset] + content[body_offset:] * 50, text=["id"])
    pd.testing.assert_frame_equal(frame, pd.concat([EXPECTED] * 50, ignore_index=True))


@pytest.mark.parametrize("repeat_count", [1, 50])
def test_totals_row_is_skipped(read_content, repeat_count):
    assert len(read_content(HEADER + BODY * repeat_count + "Total,,1217.5,,\n")) == 3 * repeat_count


@pytest.mark.parametrize(
    ("rows", "expected_row_count"),
    [
        ("north,1\nsouth,2\nTotal,3\n", 2),
        ('north,"1.000,5"\nsouth,"2,5"\nGesamt,"1.003,0"\n', 2),
        ("Shell,1\nEni,2\nTotal,7\n", 3),
        ("total,1\npartial,2\ntotal,3\n", 3),
        ("1,partial\n2,partial\n3,total\n", 3),
    ],
)
def test_last_row_is_skipped_only_if_it_holds_totals(read_content, rows, expected_row_count):
    assert len(read_content("a,b\n" + rows)) == expected_row_count


def test_gzip_file_with_uppercase_extension_is_read(read_content):
    pd.testing.assert_frame_equal(read_content(gzip.compress(CLEAN.encode()), "TABLE.CSV.GZ", text=["id"]), EXPECTED)


def test_pandas_index_column_is_skipped(read_content):
    pd.testing.assert_frame_equal(read_content(EXPECTED.to_csv(), text=["id"]), EXPECTED)


def test_workbook_keeps_displayed_leading_zeros_and_skips_cover_sheet(workbook, tmp_path):
    workbook.save(tmp_path / "book.xlsx")
    pd.testing.assert_frame_equal(read_table(tmp_path / "book.xlsx", text=["id"]), EXPECTED)


def test_workbook_with_several_tables_is_rejected(workbook, tmp_path):
    workbook.copy_worksheet(workbook["data"])
    workbook.save(tmp_path / "book.xlsx")
    with pytest.raises(UserError, match="several sheets"):
        read_table(tmp_path / "book.xlsx")


def test_point_in_workbook_is_a_decimal_mark(tmp_path):
    pd.DataFrame({"a": [1.234], "b": ["0.5"]}).to_excel(tmp_path / "book.xlsx", index=False)
    assert read_table(tmp_path / "book.xlsx")["a"][0] == 1.234


def test_point_in_workbook_with_decimal_commas_is_ambiguous(tmp_path):
    pd.DataFrame({"a": ["1.500"], "b": ["0,5"]}).to_excel(tmp_path / "book.xlsx", index=False)
    with pytest.raises(UserError, match="is ambiguous"):
        read_table(tmp_path / "book.xlsx")


def test_unevaluated_formula_is_rejected(unevaluated_formula_path):
    with pytest.raises(UserError, match="row 3, column 'half': a formula has no stored value"):
        read_table(unevaluated_formula_path)


def test_unevaluated_formula_in_unused_column_is_ignored(unevaluated_formula_path):
    frame = read_table(unevaluated_formula_path, schema={"b": ColumnFormat(kind="number")})
    assert frame["b"].isna().tolist() == [True, False]


def test_parquet_with_categories_and_index_equals_clean_file(tmp_path):
    EXPECTED.astype({"label": "category"}).set_axis([5, 3, 9]).to_parquet(tmp_path / "a.parquet")
    pd.testing.assert_frame_equal(read_table(tmp_path / "a.parquet", text=["id"]), EXPECTED)


def test_parquet_float_ids_decimals_and_booleans_are_converted(tmp_path):
    pq.write_table(pa.table({"id": [1e10], "sum": [Decimal("1.5")], "vip": [True]}), tmp_path / "a.parquet")
    assert read_table(tmp_path / "a.parquet", text=["id"]).iloc[0].tolist() == ["10000000000", 1.5, "true"]


def test_parquet_list_column_is_rejected(tmp_path):
    pq.write_table(pa.table({"tags": [[1, 2]]}), tmp_path / "a.parquet")
    with pytest.raises(UserError, match="'tags' holds list"):
        read_table(tmp_path / "a.parquet")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a;b\n1.234;x\n2.500;y\n", r"row 2, column 'a': '1.234' is ambiguous"),
        ("a\tb\n1,234\tx\n2\ty\n", "decimal mark"),
        ("d,b\n01/02/2024,x\n03/04/2024,y\n", "the day, the month or the year"),
        ("d,b\n24-01-31,x\n23-12-05,y\n", "the day, the month or the year"),
        ("a,b\n1.5,x\nabout 2,y\n3.5,z\n", "row 3, column 'a': 'about 2' is not a number"),
        ("a,b\n1.5,x\ninf,y\n3.5,z\n", "'inf' is not a number"),
        ("d,b\n2024-01-31,x\n2024-02-31,y\n2024-03-01,z\n", "'2024-02-31' is not a date"),
        ("a,b\nkg,\n1,x\n2,y\n", "row of units"),
        ("5.1,3.5,1.4,iris\n4.9,3.0,1.4,iris\n", "looks like data"),
        ("a,a\n1,2\n", "two columns named 'a'"),
        ("a,b\n1,2\n3,4\n5,6,7\n8,9\n", "row 4: 3 cells"),
        ("a,b,c\n" + "1,2,3\n" * 200 + "4,5", "row 202: 2 cells"),
        ("a,b\n" + "1,x\n" * 200 + '2,"y\n3,z\n', "row 202: a quotation mark"),
        ("a,b\n" + "1,x\n" * 200 + "?!,y\n", "row 202, column 'a'"),
        ("a,b\n", "no rows"),
        ("", "is empty"),
        (b"\xef\xbb\xbfa,b\n\xe9,1\n", "row 2 is not text in UTF-8. Specify the encoding"),
        ("# made by hand\n1 2:0.5 7:1\n0 3:-2\n", "sparse svmlight"),
        ("4,f0:0.5;f1:2\n5,f0:1;f2:-3\n", "sparse tag:value"),
        ("id,pairs\n4,f0:0.5;f1:2\n5,f0:1;f2:-3\n", "'pairs' is in the sparse tag:value"),
    ],
    ids=lambda value: repr(value)[:24],
)
def test_ambiguous_or_malformed_file_is_rejected(read_content, content, message):
    with pytest.raises(UserError, match=message):
        read_content(content)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("a.xlsx", "as an Excel workbook"),
        ("a.parquet", "as a Parquet table"),
        ("a.csv.gz", "Not a gzipped file"),
        ("a.xls", "files are not supported"),
    ],
)
def test_file_with_wrong_extension_is_rejected(read_content, name, message):
    with pytest.raises(UserError, match=f"{name}.*{message}"):
        read_content(CLEAN, name)


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("a;b\n1.234;0,5\n2.500;7\n", [1234, 2500]),
        ("a;b\n1.234;0.5\n2.500;7\n", [1.234, 2.5]),
        ('a,b\n"1,234","0,5"\n', [1.234]),
        ("a,b\n01/02/2024,31/01/2024\n", [pd.Timestamp("2024-02-01")]),
    ],
)
def test_other_columns_resolve_an_ambiguous_column(read_content, content, expected):
    assert read_content(content)["a"].tolist() == expected


def test_categories_and_codes_that_resemble_numbers_remain_text(read_content):
    codes = [f"C{index}" if index % 20 == 0 else str(index) for index in range(100)]
    frame = pd.DataFrame({"children": ["0", "1", "2", "3+"] * 25, "invoice": codes})
    pd.testing.assert_frame_equal(read_content(frame.to_csv(index=False)), frame)


def test_preamble_as_wide_as_the_table_is_skipped(read_content):
    assert list(read_content("Exported,2024-01-05\nBy,Ann\n\nid,label\n1,a\n2,b\n")) == ["id", "label"]


def test_rows_above_an_empty_row_are_not_mistaken_for_a_preamble(read_content):
    assert len(read_content("id,label\n1,a\n\nNA,b\n3,a\n")) == 3


def test_unit_is_stripped_only_if_all_cells_share_it(read_content):
    frame = read_content("a,b,c\n5kg,5 kg,1.2.10\n6.5kg,500 g,1.3.11\n")
    assert frame.iloc[1].tolist() == [6.5, "500 g", "1.3.11"]


def test_years_are_valid_column_names(read_content):
    assert list(read_content("country,2022,2023\nChile,4,5\n")) == ["country", "2022", "2023"]


def test_kinds_determine_column_types_and_names(read_content):
    kinds = {"Post code": "text", "amount": "number", "joined": "date"}
    frame = read_content("POST_CODE,Amount,joined\n0123,,\n", kinds=kinds)
    assert column_kinds(frame) == kinds
    assert frame["Post code"][0] == "0123"


@pytest.mark.parametrize(
    ("kinds", "message"),
    [
        ({"joined": "date"}, "'45322' is not a date"),
        ({"zip": "text"}, "no column 'zip'"),
        ({"id": "string"}, "must be 'number', 'date' or 'text', but is 'string'"),
    ],
)
def test_invalid_kinds_are_rejected(read_content, kinds, message):
    with pytest.raises(UserError, match=message):
        read_content("joined,id\n45322,1\n", kinds=kinds)


@pytest.mark.parametrize(
    ("codec", "encoding_name"),
    [("utf-8", "UTF-8"), ("utf-8-sig", "UTF-8"), ("utf-16", "UTF-16"), ("cp1252", "Windows-1252")],
)
@pytest.mark.parametrize("text", ["Peña", "5 € net", "°µ½", "coding: cp1250 é"])
@pytest.mark.parametrize("ascii_row_count", [0, 20_000])
def test_encoding_is_detected_from_the_entire_file(read_content, codec, encoding_name, text, ascii_row_count):
    content = "a\tb\r\n" + "x\t1\r\n" * ascii_row_count + f"{text}\t2\r\n"
    frame = read_content(content.encode(codec), text=["a"])
    assert (list(frame), frame["a"].iloc[-1], get_encoding(frame)) == (["a", "b"], text, encoding_name)


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(st.text(st.characters(codec="utf-8"), min_size=1))
def test_utf8_is_never_detected_as_another_encoding(text):
    assert convert_to_utf8(Path("any.csv"), text.encode(), None) == (text.encode(), "UTF-8")


def test_one_long_cell_does_not_allocate_its_length_for_every_row(read_content):
    initial_peak_bytes = pa.default_memory_pool().max_memory()
    frame = read_content("a,note\n" + "1,\n" * 100_000 + "2," + "x" * 30_000 + "\n")
    assert len(frame["note"].iloc[-1]) == 30_000
    assert pa.default_memory_pool().max_memory() - initial_peak_bytes < 10**8


def test_times_of_day_are_not_detected_as_sparse_pairs(read_content):
    assert read_content("id,open\n1,08:00;09:30\n2,10:00;11:30\n")["open"][1] == "10:00;11:30"


def test_line_at_length_limit_is_accepted(read_content, monkeypatch):
    monkeypatch.setattr(limits, "MAX_LINE_CHARACTERS", 64)
    assert len(read_content(HEADER + BODY * 50 + "9,,,," + "x" * 59 + "\n" + BODY)) == 154


def test_line_above_length_limit_is_rejected_in_mid_file(read_content, monkeypatch):
    monkeypatch.setattr(limits, "MAX_LINE_CHARACTERS", 64)
    with pytest.raises(UserError, match="more than 64 characters per line"):
        read_content(HEADER + BODY * 50 + "9,,,," + "x" * 60 + "\n" + BODY)


@pytest.mark.parametrize("limit_name", ["MAX_TABLE_BYTES", "MAX_CELLS"])
def test_oversized_gzip_file_is_rejected_without_being_loaded(read_content, monkeypatch, limit_name):
    monkeypatch.setattr(limits, limit_name, 10**7)
    compressed = gzip.compress(b"a,b\n" + b"1,2\n" * 6 * 10**6, 1)
    tracemalloc.start()
    with pytest.raises(UserError, match="more than 10,000,000"):
        read_content(compressed, "table.csv.gz")
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < 3 * 10**6


@pytest.mark.parametrize("limit_name", ["MAX_ROWS", "MAX_COLUMNS", "MAX_CELLS", "MAX_LINE_CHARACTERS"])
@pytest.mark.parametrize("repeat_count", [2, 50])
def test_table_above_a_limit_is_rejected(read_content, monkeypatch, limit_name, repeat_count):
    monkeypatch.setattr(limits, limit_name, 4)
    unit = limit_name.rsplit("_")[-1].lower()
    with pytest.raises(UserError, match=f"more than 4 {unit}.* the limit"):
        read_content(HEADER + BODY * repeat_count)


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(st.text('ab1 2,,;.\n\n"-/\t\r%', max_size=40))
def test_arbitrary_text_gives_a_table_or_a_specific_error(tmp_path_factory, text):
    path = tmp_path_factory.getbasetemp() / "fuzz.csv"
    path.write_bytes(text.encode())
    try:
        frame = read_table(path)
    except UserError as error:
        message = str(error)
    else:
        assert len(frame) <= len(text.splitlines())
        return
    assert "fuzz.csv" in message
    assert "cannot be read as" not in message
