"""Locates a table among a file's rows: detects the header, and skips titles and empty rows."""

import re
from array import array
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from flower_base.errors import UserError
from flower_base.files import limits
from flower_base.files.missing_values import MISSING_TOKENS
from flower_base.files.parsing.raw_table import PERCENT_MARKER, RawTable, assign_column_names

Row = tuple[int, list[str]]  # A row's number in its file, and its cells.
FastReader = Callable[[int, int], list[pa.ChunkedArray] | None]
"""Takes the first data row's number and the column count. Returns all columns, or None if the rows are irregular."""

HEAD_ROW_COUNT = 100  # The number of leading rows in which the header and the separator are detected.
_FILLER_CHARACTERS = " \t\xa0-=\x1a"
_MAX_PREAMBLE_ROWS = 10  # Further down, an empty row is more likely to be within the data than above the header.
_CELLS_PER_CHUNK = 1_000_000  # Bounds the number of Python strings in memory.
_MIN_MONOTONIC_STEPS = 10  # Fewer numbers could be monotonic by chance.
_NUMBER = re.compile(rf"[-+]?\d*[.,]?\d+(e[-+]?\d+)?{PERCENT_MARKER}?", re.IGNORECASE)


def extract_table(path: Path, rows: Iterable[Row], separator: str, fast_reader: FastReader | None = None) -> RawTable:
    """Find the header among `rows`, and collect the data below it by column. `separator` is empty for a workbook."""
    non_empty_rows = (row for row in rows if _has_content(row[1]))
    head = []
    for row in islice(non_empty_rows, HEAD_ROW_COUNT):
        limits.check_table_size(path, 0, len(row[1]))
        head.append(row)
    if not head:
        raise UserError(f"{path} is empty. Export it again.")
    header, *data_rows = head[_find_header_index(head) :]
    if not data_rows:
        raise UserError(f"{path} has a header but no rows of data. Export it again.")
    _check_header(path, header, data_rows[0])
    names = [name.strip() for name in header[1]]
    if separator and all(len(cells) == _count_non_empty(names) for _, cells in data_rows):
        names = [name for name in names if name]  # The header repeats separators to align its names.
    first_row_number = data_rows[0][0]
    columns = fast_reader(first_row_number, len(names)) if fast_reader and len(head) == HEAD_ROW_COUNT else None
    if columns and not _has_empty_row(columns):
        row_numbers: Sequence[int] = range(first_row_number, first_row_number + len(columns[0]))
    else:
        # A workbook omits a row's trailing empty cells, but a text file that omits them is truncated.
        min_width = max(index + 1 for index, name in enumerate(names) if name) if separator else 0
        columns, row_numbers = _collect_columns(path, chain(data_rows, non_empty_rows), len(names), min_width)
    return RawTable(path, assign_column_names(names, columns), row_numbers, separator)


def trim_cells(cells: pa.Array) -> pa.Array:
    """Strip the whitespace and invisible characters that exports leave around `cells`."""
    return pc.utf8_trim(cells, " \t\r\n\0\xa0\u200b\ufeff")


def _has_empty_row(columns: list[pa.ChunkedArray]) -> bool:
    is_empty = pa.scalar(True)
    for cells in columns:
        is_empty = pc.and_(is_empty, pc.equal(pc.utf8_trim(cells, _FILLER_CHARACTERS), ""))
        if not pc.any(is_empty).as_py():
            return False
    return True


def _has_content(cells: list[str]) -> bool:
    """Test whether a row is more than whitespace, a horizontal rule or a Markdown code fence."""
    for cell in cells:  # noqa: SIM110 (a generator for each row would double the cost)
        if cell.strip(_FILLER_CHARACTERS) and not cell.startswith("```"):
            return True
    return False


def _count_non_empty(cells: list[str]) -> int:
    return sum(map(bool, map(str.strip, cells)))


def _find_header_index(head: list[Row]) -> int:
    """Return the index of the first row that spans the table. Titles and group names fill fewer cells."""
    row_numbers = [row_number for row_number, _ in head]
    rows = [cells for _, cells in head]
    counts = [_count_non_empty(cells) for cells in rows]
    typical_length, _ = Counter(map(len, rows[len(rows) // 2 :])).most_common(1)[0]
    table_width = max(count for count, cells in zip(counts, rows, strict=True) if len(cells) <= typical_length)
    # A preamble can be as wide as a narrow table, in which case an empty row separates the two.
    for index in range(1, min(_MAX_PREAMBLE_ROWS, len(rows) - 1)):
        follows_empty_row = row_numbers[index] > row_numbers[index - 1] + 1
        has_only_names = all(_is_column_name(cell) for cell in rows[index] if cell)
        if follows_empty_row and counts[index] >= table_width and has_only_names and _has_numbers(rows[index + 1]):
            return index
    for index, cells in enumerate(rows):
        # The first name may be empty, because pandas and R do not name their index column.
        has_unnamed_index = not cells[0].strip() and (table_width > 2 or index == 0)
        if counts[index] + has_unnamed_index >= table_width:
            break
    # A row with numbers is data, so the row above it may be a header with some empty names.
    if index and counts[index - 1] > table_width / 2 and _has_numbers(rows[index]):
        return index if _has_numbers(rows[index - 1]) else index - 1
    return index


def _is_column_name(cell: str) -> bool:
    return cell.strip()[:1].isalpha() and cell.strip().lower() not in MISSING_TOKENS


def _has_numbers(cells: list[str]) -> bool:
    return any(_NUMBER.fullmatch(cell.strip()) for cell in cells)


def _check_header(path: Path, header: Row, first_data_row: Row) -> None:
    """Raise a `UserError` if `header` is data. Ordered numbers, such as years or wavelengths, are valid names."""
    row_number, names = header
    numeric_column_names = [
        name.strip()
        for name, cell in zip(names, first_data_row[1], strict=False)
        if name.strip() and _NUMBER.fullmatch(cell.strip())
    ]
    if not numeric_column_names or not all(map(_NUMBER.fullmatch, numeric_column_names)):
        return
    steps = np.diff([float(name.replace(",", ".").rstrip(PERCENT_MARKER)) for name in numeric_column_names])
    are_years = all(re.fullmatch(r"(19|20)\d\d", name) for name in numeric_column_names)
    are_consecutive = len(steps) > 0 and (steps == 1).all()
    are_monotonic = len(steps) >= _MIN_MONOTONIC_STEPS and ((steps > 0).all() or (steps < 0).all())
    if not (are_years or are_consecutive or are_monotonic):
        raise UserError(
            f"{path}, row {row_number}: this looks like data, not like a header. Add a row of column names above it."
        )


def _collect_columns(
    path: Path, rows: Iterator[Row], width: int, min_width: int
) -> tuple[list[pa.ChunkedArray], Sequence[int]]:
    """Transpose `rows` into `width` columns, and return them and the row numbers. A row needs `min_width` cells."""
    row_numbers = array("q")
    column_chunks: list[list[pa.Array]] = [[] for _ in range(width)]
    while True:
        flat_cells: list[str] = []
        for row_number, cells in islice(rows, max(100, _CELLS_PER_CHUNK // width)):
            if len(cells) != width:
                if len(cells) < min_width or _count_non_empty(cells[width:]):
                    raise UserError(
                        f"{path}, row {row_number}: {len(cells)} cells, but the header has {width}. "
                        "Correct or delete the row; a cell that contains the separator needs quotes."
                    )
                cells = cells[:width] + [""] * (width - len(cells))
            row_numbers.append(row_number)
            flat_cells += cells
        if not flat_cells:
            return [pa.chunked_array(chunks) for chunks in column_chunks], row_numbers
        limits.check_table_size(path, len(row_numbers), width)
        column_major_order = np.arange(len(flat_cells)).reshape(-1, width).T.ravel()
        transposed = trim_cells(pa.array(flat_cells, pa.large_string())).take(column_major_order)
        height = len(flat_cells) // width
        for index, chunks in enumerate(column_chunks):
            chunks.append(transposed.slice(index * height, height))
