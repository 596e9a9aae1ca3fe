"""Reads the one sheet of an Excel workbook that contains a table."""

import re
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, closing
from itertools import islice
from pathlib import Path
from typing import Any

from flower_base.errors import UserError
from flower_base.files import limits
from flower_base.files.input_files import translate_read_errors
from flower_base.files.parsing.layout import HEAD_ROW_COUNT, Row, extract_table
from flower_base.files.parsing.raw_table import FORMULA_MARKER, PERCENT_MARKER, RawTable


def read_excel(path: Path) -> RawTable:
    """Read the table in the workbook at `path`."""
    import openpyxl

    with translate_read_errors(path, "an Excel workbook"), warnings.catch_warnings(), ExitStack() as stack:
        warnings.filterwarnings("ignore", module="openpyxl")  # It warns about styles that it does not support.
        with zipfile.ZipFile(path) as archive:
            uncompressed_size = sum(member.file_size for member in archive.infolist())
            if "[Content_Types].xml" not in archive.namelist():
                raise ValueError("it is a ZIP archive, but not a workbook")
        limits.check_limit(path, "bytes", uncompressed_size, limits.MAX_TABLE_BYTES)

        def load_workbook(*, data_only: bool) -> Any:
            return stack.enter_context(closing(openpyxl.load_workbook(path, read_only=True, data_only=data_only)))

        def iter_formula_rows() -> Iterator[tuple[int, Any]]:
            yield from _enumerate_rows(load_workbook(data_only=False)[sheet.title])

        sheet = _select_sheet(path, load_workbook(data_only=True).worksheets)
        return extract_table(path, _iter_rows(sheet, iter_formula_rows()), separator="")


def _select_sheet(path: Path, sheets: list[Any]) -> Any:
    """Skip hidden sheets, and also cover sheets and notes, which have a single column."""
    widths = {
        sheet: max((sum(map(bool, cells)) for _, cells in islice(_iter_rows(sheet), HEAD_ROW_COUNT)), default=0)
        for sheet in sheets
        if sheet.sheet_state == "visible"
    }
    candidates = [sheet for sheet, width in widths.items() if width > 1]
    candidates = candidates or [sheet for sheet, width in widths.items() if width]
    if len(candidates) > 1:
        raise UserError(
            f"{path} has tables on several sheets ({', '.join(repr(sheet.title) for sheet in candidates)}). "
            "Hide the other sheets, or save the intended sheet as a separate file."
        )
    if not candidates:
        raise UserError(f"{path} is empty. Export it again.")
    return candidates[0]


def _enumerate_rows(sheet: Any) -> Iterator[tuple[int, Any]]:
    sheet.reset_dimensions()  # Some programs declare wrong dimensions, and any further rows would be lost.
    return enumerate(sheet.iter_rows(), 1)


def _iter_rows(sheet: Any, formula_rows: Iterator[tuple[int, Any]] | None = None) -> Iterator[Row]:
    """Yield the rows as text. `formula_rows` lazily rereads the sheet, only as far as there are cells with no value."""
    for row_number, cells in _enumerate_rows(sheet):
        texts = [_format_cell(cell) for cell in cells]
        if formula_rows and any(map(_has_no_value, cells)):
            formula_cells = next(row for number, row in formula_rows if number == row_number)
            for index, cell in enumerate(cells):
                if _has_no_value(cell) and formula_cells[index].data_type == "f":
                    texts[index] = FORMULA_MARKER
        yield row_number, texts


def _has_no_value(cell: Any) -> bool:
    """Test whether `cell` exists in the file, but has no value, not even an empty string."""
    return cell.value is None and cell.data_type == "n" and hasattr(cell, "row")


def _format_cell(cell: Any) -> str:
    value = cell.value
    if value is None:
        return ""
    if cell.data_type != "n":
        return str(value)
    number_format = cell.number_format
    if "%" in number_format and "%" in re.sub(r'"[^"]*"|[\\_].', "", number_format):  # A quoted % is only a literal.
        return f"{value}{PERCENT_MARKER}"
    if isinstance(value, int) or (value.is_integer() and abs(value) < 2**53):
        # An id that is displayed as 007 is stored as 7 with the format 000.
        return str(int(value)).zfill(len(number_format) if set(number_format) == {"0"} else 0)
    return str(value)
