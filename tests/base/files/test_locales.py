"""Amounts, dates, encodings and totals as programs write them in other countries."""

from datetime import date

import pandas as pd
import pytest
from babel.dates import format_date

from flower_base.errors import UserError
from flower_base.files.json_rows import read_columns
from flower_base.files.samples import read_table_samples
from flower_base.files.schema import ColumnFormat, get_encoding, schema_of
from flower_base.files.tables import read_table

AMOUNTS = [17182, -950, 3]
DAYS = [date(2018, month, 28 - month) for month in range(1, 13)]


@pytest.fixture
def save_table(tmp_path):
    def write_columns(columns, extension="csv", encoding="utf-8"):
        path = tmp_path / f"table.{extension}"
        frame = pd.DataFrame(columns)
        if extension == "csv":
            frame.to_csv(path, index=False, encoding=encoding)
        else:
            (frame.to_excel if extension == "xlsx" else frame.to_parquet)(path, index=False)
        return path

    return write_columns


@pytest.fixture
def read_cells(save_table):
    def write_and_read(cells, **options):
        return read_table(save_table({"a": cells, "b": "x"}), **options)

    return write_and_read


@pytest.mark.parametrize(
    ("template", "unit"),
    [
        ("{}元", "元"),
        ("{:,}円", "円"),
        ("{}원", "원"),
        ("{} ₽", "₽"),
        ("₩{:,}", "₩"),
        ("￥{}", "¥"),
        ("{} руб.", "руб."),
        ("{}zł", "zł"),
        ("USD {}", "USD"),
        ("EUR{}", "EUR"),
        ("{} USD", "USD"),
        ("R$ {}", "R$"),
        ("Rs. {:,}", "Rs."),
        ("CHF {}.-", "CHF"),
    ],
)
def test_amounts_are_numbers_in_files_and_requests(read_cells, template, unit):
    cells = list(map(template.format, AMOUNTS))
    frame = read_cells(cells)
    schema = {"a": schema_of(frame)["a"]}
    assert (frame["a"].tolist(), schema["a"].unit) == (AMOUNTS, unit)
    assert read_columns([{"a": cells[1]}, {"a": 5}], schema)["a"].tolist() == [-950, 5]


@pytest.mark.parametrize("extension", ["xlsx", "parquet"])
def test_amounts_and_dates_are_parsed_in_other_formats(save_table, extension):
    frame = read_table(save_table({"a": ["12元", "7.5元"], "b": ["2018年9月18日", "2019年1月2日"]}, extension))
    assert frame.iloc[1].tolist() == [7.5, pd.Timestamp("2019-01-02")]


@pytest.mark.parametrize(
    ("cell", "unit"), [("5 k€", "k k"), ("$5 million", "$ million"), ("5 кг", "кг"), ("5 €", "€"), ("5 m2", "m2")]
)
def test_units_match_those_in_stored_schemas(read_cells, cell, unit):
    assert read_cells([cell], schema={"a": ColumnFormat(kind="number", unit=unit)})["a"][0] == 5


@pytest.mark.parametrize(("cell", "message"), [("5円", "has the unit 円"), ("3万元", "has the unit 万")])
def test_request_in_another_currency_or_scale_is_rejected(cell, message):
    with pytest.raises(UserError, match=message):
        read_columns([{"a": cell}], {"a": ColumnFormat(kind="number", unit="元")})


def test_one_cell_in_another_currency_is_rejected(read_cells):
    with pytest.raises(UserError, match="'EUR 4' is not a number"):
        read_cells(["USD 1", "USD 20", "USD 3", "EUR 4"])


@pytest.mark.parametrize(
    "cells",
    [
        ["PEN001", "PEN002"],
        ["CAD1042", "CAD2077"],
        ["R100", "R25"],
        ["Room 2019", "Room 2020"],
        ["SET2001", "SET2002"],
        ["12 Market 45", "3 Market 17"],
        ["5 out of 10", "7 out of 10"],
        ["Jan 1 - Feb 15", "Mar 2 - Apr 16"],
        ["1200/10", "1400/12"],
        ["2019 10 11", "2020 12 12"],
        ["Jan-23", "Feb-23"],
        ["18年9月18日", "19年1月12日"],
    ],
    ids=lambda cells: cells[0],
)
def test_codes_and_names_remain_text(read_cells, cells):
    assert read_cells(cells)["a"].tolist() == cells


def test_ordinal_labels_remain_class_names(save_table):
    labels = ["1级", "2级", "3级"]
    assert read_table_samples(save_table({"x": [1, 2, 3], "y": labels}), "y").y.tolist() == labels


@pytest.mark.parametrize(
    ("cell", "expected"),
    [
        ("2018年09月18日", "2018-09-18"),
        ("2018年9月", "2018-09-01"),
        ("2018年9月18日 8时5分7秒", "2018-09-18 08:05:07"),
        ("2018-09-18 오후 3:05:00", "2018-09-18 15:05"),
        ("18-SEP-18", "2018-09-18"),
        ("18-OKT-18", "2018-10-18"),
        ("18-SEP-18 03.05.00.000000 PM", "2018-09-18 15:05"),
        ("18SEP2018:08:05:00", "2018-09-18 08:05"),
        ("Tue Sep 18 08:05:00 2018", "2018-09-18 08:05"),
        ("Sept 18th, 2018 at 3:05 PM", "2018-09-18 15:05"),
        ("2023/01", "2023-01-01"),
        ("01/2023", "2023-01-01"),
        ("March 2023", "2023-03-01"),
        ("13.01.2023 08:05:00 +03:00", "2023-01-13 05:05"),
        ("13/01/2023 01:05:00.5+0300", "2023-01-12 22:05:00.5"),
        ("1/13/2023 8:05 AM UTC", "2023-01-13 08:05"),
    ],
)
def test_dates_are_parsed_in_files_and_requests(read_cells, cell, expected):
    frame = read_cells([cell])
    assert frame["a"][0] == pd.Timestamp(expected)
    assert read_columns([{"a": cell}], {"a": schema_of(frame)["a"]})["a"][0] == pd.Timestamp(expected)


@pytest.mark.parametrize("locale", ["ja", "ko", "de", "fr", "es", "pt", "ru", "pl", "cs", "hu", "tr", "fi"])
@pytest.mark.parametrize("width", ["medium", "full"])
def test_every_month_is_parsed_in_other_languages(read_cells, locale, width):
    assert read_cells([format_date(day, width, locale) for day in DAYS])["a"].dt.date.tolist() == DAYS


def test_compact_dates_are_numbers_unless_declared(read_cells):
    assert read_cells(["20180918"])["a"][0] == 20180918
    assert read_cells(["20180918"], kinds={"a": "date"})["a"][0] == pd.Timestamp("2018-09-18")


@pytest.mark.parametrize("cell", ["01/02/2023 08:05:00 +03:00", "1.234元"])
def test_ambiguous_cell_is_rejected(tmp_path, cell):
    (tmp_path / "a.csv").write_text(f"a;b\n{cell};x\n", encoding="utf-8")
    with pytest.raises(UserError, match="is ambiguous"):
        read_table(tmp_path / "a.csv")


@pytest.mark.parametrize(
    ("encoding", "words"),
    [
        ("gbk", ["正常", "违约"]),
        ("big5", ["正常", "違約"]),
        ("shift_jis", ["東京", "大阪", "名古屋"]),
        ("euc_kr", ["정상", "연체"]),
        ("cp1250", ["spłacony", "zaległy"]),
        ("cp1251", ["норма", "дефолт"]),
        ("cp1252", ["España", "Logroño"]),
        ("cp1252", ["Crème", "Tromsø"]),
        ("cp1252", ["£5", "20°C"]),
        ("utf-16", ["正常", "违约"]),
    ],
)
def test_encoding_of_a_small_file_is_detected(save_table, encoding, words):
    assert read_table(save_table({"id": 1, "a": words}, encoding=encoding), text=["a"])["a"].tolist() == words


def test_specified_encoding_replaces_detection(save_table):
    frame = read_table(save_table({"id": 1, "a": ["ναι"]}, encoding="cp1253"), encoding="cp1253")
    assert (frame["a"][0], get_encoding(frame)) == ("ναι", "cp1253")


@pytest.mark.parametrize(("encoding", "message"), [("utf-8", "row 2 is not text in"), ("hex", "not a text encoding")])
def test_wrong_encoding_is_rejected(save_table, encoding, message):
    with pytest.raises(UserError, match=message):
        read_table(save_table({"id": 1, "a": ["正常"]}, encoding="gbk"), encoding=encoding)


@pytest.mark.parametrize("label", ["合计", "合 計", "합계", "Итого:", "Summe", "Total général", "Total (3)", None])
@pytest.mark.parametrize("extension", ["csv", "xlsx", "parquet"])
def test_total_row_is_skipped(save_table, label, extension):
    path = save_table({"id": ["a", "b", "c", label], "amount": [10, 20, 35, 65]}, extension)
    assert read_table_samples(path, id_column="id").ids == ["a", "b", "c"]


@pytest.mark.parametrize(
    ("ids", "amounts", "expected"),
    [
        ("a|b|North total|c|小计|Grand Total", [1, 2, 3, 5, 5, 8], "a|b|c"),
        ("合计|a|b", [3, 1, 2], "a|b"),
        ("a|Total Energies|b|Total", [1, 2, 4, 7], "a|Total Energies|b"),
        ("a|b|Total Energies", [1, 2, None], "a|b|Total Energies"),
        ("a|b|c", [1, 2, 3], "a|b|c"),
    ],
)
def test_only_labelled_sums_are_skipped(save_table, ids, amounts, expected):
    assert "|".join(read_table(save_table({"id": ids.split("|"), "amount": amounts}))["id"]) == expected
