"""Finds the rows of totals and subtotals that reports add to a table."""

import re
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from flower_base.files.parsing.numbers import parse_numbers
from flower_base.files.parsing.raw_table import PERCENT_MARKER, RawTable

# Each pattern is valid in both `re` and Arrow's RE2.
_WORDS = (
    r"(?:sub)?tota(?:l|ls|le|li|les|is|ux|al|lt)|sum|sum[am]a?|summe|somm[ae]|soma|insgesamt|ergebnis|eindtotaal"
    r"|(?:gesamt|zwischen|end)(?:summe|ergebnis|betrag)|gesamt|i alt|yhteensä|kokku|razem|ogółem|łącznie|celkem|spolu"
    r"|(?:vég)?összese[nk]|ukupno|skupaj|toplam|jumlah|tổng(?: cộng)?|σύνολο|итого?|всего|сумма|всього|усього|разом"
    r"|общо|укупно|(?:ال)?(?:مجموع|إجمالي)|جمع|סה\"כ|סה״כ|कुल|योग|รวม"
)
_CJK_WORDS = r"[合总總小共累]\s*[计計]|総合?計|[总總合][和数數额額]|汇总|彙總|集計|[합총소누]\s*계|총합"
_EXACT_LABEL = re.compile(rf"(?i)(?:grand |gran |genel |общий )?(?:{_WORDS}|{_CJK_WORDS}|[计計계])\s*[:：]?")
_PARTIAL_LABEL = rf"(?i)(?:^|[\s(\[*-])(?:{_WORDS})(?:$|[\s:(),.*\]])|{_CJK_WORDS}|^[计計계]$"  # Such as "North total".
_NUMBER = re.compile(r"[-+\d.,\s]*")
_RELATIVE_TOLERANCE = 1e-3  # The cells may be rounded more than the values that were summed.


def drop_total_rows(table: RawTable) -> RawTable:
    """Return `table` without its rows of totals."""
    columns = [cells for cells in table.columns.values() if cells is not None and not pa.types.is_nested(cells.type)]
    if len(columns) < 2 or len(table.row_numbers) < 2:
        return table
    total_indices = _find_last_totals(columns) or _find_first_total(columns)
    if not total_indices:
        return table
    is_data = np.ones(len(table.row_numbers), bool)
    is_data[total_indices] = False
    return replace(
        table,
        columns={name: cells if cells is None else cells.filter(is_data) for name, cells in table.columns.items()},
        row_numbers=np.asarray(table.row_numbers)[is_data].tolist(),
    )


def _find_last_totals(columns: list[pa.ChunkedArray]) -> list[int]:
    """Return the indices of a last row of totals and of any subtotals. A word such as "Total" alone is no evidence."""
    last_index = len(columns[0]) - 1
    last_row = _get_row(columns, last_index)
    label_index, label = _find_label(last_row)
    if not re.search(_PARTIAL_LABEL, label):
        if last_row[0] or last_index < 2 or not _is_last_unique(columns[0]):
            return []
        are_sums = [_are_sums(cells, [last_index]) for cells, cell in zip(columns, last_row, strict=True) if cell]
        return [last_index] if sum(are_sums) > len(are_sums) / 2 else []
    value_columns = columns[label_index + 1 :]
    is_label_new = _is_last_unique(columns[label_index])
    if is_label_new and any(_are_sums(cells, [last_index]) for cells in value_columns):
        return [last_index]
    label_masks = [_get_text(cells).str.contains(_PARTIAL_LABEL) for cells in columns[: label_index + 2]]
    labelled_indices = np.flatnonzero(np.any(label_masks, axis=0)).tolist()
    if len(labelled_indices) > 1 and any(_are_sums(cells, labelled_indices) for cells in value_columns):
        return labelled_indices
    empty_columns = (cells for cells, cell in zip(value_columns, last_row[label_index + 1 :], strict=True) if not cell)
    is_total = is_label_new and _EXACT_LABEL.fullmatch(label) and any(map(_is_last_unique, empty_columns))
    return [last_index] if is_total else []


def _find_first_total(columns: list[pa.ChunkedArray]) -> list[int]:
    """Return the index of a row of totals directly below the header."""
    label_index, label = _find_label(_get_row(columns, 0))
    if len(columns[0]) < 3 or not _EXACT_LABEL.fullmatch(label) or not _is_last_unique(columns[label_index][::-1]):
        return []
    return [0] if any(_are_sums(cells[::-1], [len(cells) - 1]) for cells in columns[label_index + 1 :]) else []


def _get_row(columns: list[pa.ChunkedArray], index: int) -> list[str]:
    values = (cells[index].as_py() for cells in columns)
    return ["" if value is None else str(value) for value in values]


def _find_label(row: list[str]) -> tuple[int, str]:
    """Return the index and text of the first cell that is neither empty nor a number."""
    return next(((index, cell) for index, cell in enumerate(row) if not _NUMBER.fullmatch(cell)), (0, ""))


def _get_text(cells: pa.ChunkedArray) -> pd.Series:
    return pd.Series(pc.fill_null(cells.cast(pa.large_string()), ""), dtype="str").str.removesuffix(PERCENT_MARKER)


def _is_last_unique(cells: pa.ChunkedArray) -> bool:
    values = _get_text(cells).str.lower()
    return bool((values.iloc[:-1] != values.iloc[-1]).all())


def _are_sums(cells: pa.ChunkedArray, indices: Sequence[int]) -> bool:
    """Test whether each cell at `indices` is the sum of the other rows: all above it, or those since the previous."""
    values = _get_text(cells)
    is_present = (values != "").to_numpy()
    for present_numbers in parse_numbers(values[is_present])[0].values():
        numbers = np.full(len(values), np.nan)
        numbers[is_present] = present_numbers
        totals = numbers[indices]
        numbers[indices] = 0
        running_sums = np.nancumsum(numbers)[indices]
        sums = [running_sums, np.diff(running_sums, prepend=0)]
        if totals[-1] and np.isclose(sums, totals, rtol=_RELATIVE_TOLERANCE, atol=0).any(axis=0).all():
            return True
    return False
