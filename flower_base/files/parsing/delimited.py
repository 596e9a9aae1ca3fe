"""Reads a delimited text file, such as CSV or TSV, and detects its separator."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import chain, islice
from pathlib import Path

import numpy as np
import pyarrow as pa
from pyarrow import csv as arrow_csv

from flower_base.errors import UserError
from flower_base.files import limits
from flower_base.files.input_files import open_binary, translate_read_errors
from flower_base.files.parsing.layout import HEAD_ROW_COUNT, Row, extract_table, trim_cells
from flower_base.files.parsing.raw_table import RawTable
from flower_base.files.parsing.text_encoding import convert_to_utf8
from flower_base.files.parsing.values import check_not_sparse

# In order of precedence for ties: commas also occur within numbers and names, and tabs almost never do.
_SEPARATORS = "\t;|,"
_SCAN_BLOCK_BYTES = 2**18


def read_delimited(path: Path, encoding: str | None) -> RawTable:
    """Read the delimited text file at `path`. If `encoding` is None, it is detected."""
    with translate_read_errors(path, "a table"):
        _check_size_limits(path)
        with open_binary(path) as stream:
            content, encoding = convert_to_utf8(path, stream.read(), encoding)
        lines = io.TextIOWrapper(io.BytesIO(content), encoding="utf-8-sig", newline="")
        head = list(islice(lines, HEAD_ROW_COUNT))
        if head and re.fullmatch(r"sep=.\s*", head[0]):  # Excel's separator hint is not a row.
            head[0] = "\n"
        check_not_sparse([line for line in head if line[0] not in "#\r\n"][:1], str(path))
        separator = max(_SEPARATORS, key=lambda candidate: _score_separator(head, candidate))
        rows = _iter_rows(path, chain(head, lines), separator)
        table = extract_table(path, rows, separator, partial(_read_with_arrow, content, separator))
    return replace(table, encoding=encoding)


def _check_size_limits(path: Path) -> None:
    """Count the bytes, lines and separators of `path` in constant memory."""
    counts = dict.fromkeys(f"\n\r{_SEPARATORS}", 0)
    line_length = 0
    with open_binary(path) as stream:
        for block in iter(lambda: stream.read(min(_SCAN_BLOCK_BYTES, limits.MAX_LINE_CHARACTERS)), b""):
            byte_values = np.frombuffer(block, np.uint8)
            for character in counts:
                counts[character] += int(np.count_nonzero(byte_values == ord(character)))
            # A block is no longer than the limit, so only its first and last lines can exceed the limit.
            line_ends = [index for end in b"\n\r" for index in (block.find(end), block.rfind(end)) if index >= 0]
            line_length += min(line_ends, default=len(block))
            limits.check_limit(path, "characters per line", line_length, limits.MAX_LINE_CHARACTERS)
            if line_ends:
                line_length = len(block) - 1 - max(line_ends)
            line_count = max(counts["\n"], counts["\r"])
            cell_count = line_count + max(counts[separator] for separator in _SEPARATORS)
            limits.check_limit(path, "rows", line_count - 1, limits.MAX_ROWS)
            limits.check_limit(path, "cells", cell_count, limits.MAX_CELLS)
            limits.check_limit(path, "bytes", stream.tell(), limits.MAX_TABLE_BYTES)


def _score_separator(lines: list[str], separator: str) -> tuple[int, bool]:
    """Return a sort key: how many `lines` split into the same number of cells. A comma wins if none splits."""
    line_counts_by_width: Counter[int] = Counter()
    with suppress(csv.Error):  # With the wrong separator, an entire line can be one oversized cell.
        for cells in csv.reader(lines, delimiter=separator, skipinitialspace=True):
            line_counts_by_width[len(cells)] += len(cells) > 1
    line_count = max(line_counts_by_width.values(), default=0)
    return line_count, line_count == 0 and separator == ","


def _iter_rows(path: Path, lines: Iterable[str], separator: str) -> Iterator[Row]:
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    row_number = 1
    try:
        for cells in reader:
            yield row_number, cells
            row_number = reader.line_num + 1
    except csv.Error as error:
        raise UserError(
            f"{path}, row {row_number}: a quotation mark is not closed or is misplaced, or a cell is too long "
            f"({error}). Correct that row."
        ) from None


def _read_with_arrow(
    content: bytes, separator: str, first_row_number: int, column_count: int
) -> list[pa.ChunkedArray] | None:
    """Read the columns many times faster than `csv` does. Return None unless each line is one regular row."""
    # Arrow tolerates an unclosed quote, and keeps quotes that follow a space.
    if b'"' in content and (content.count(b'"') % 2 or f'{separator} "'.encode() in content):
        return None
    names = list(map(str, range(column_count)))
    try:
        table = arrow_csv.read_csv(
            pa.py_buffer(content),
            arrow_csv.ReadOptions(column_names=names, skip_rows=first_row_number - 1, block_size=2**24),
            arrow_csv.ParseOptions(delimiter=separator),
            arrow_csv.ConvertOptions(column_types=dict.fromkeys(names, pa.large_string())),
        )
    except pa.ArrowInvalid:
        return None
    # Ignore trailing empty lines, without copying all of `content`.
    line_count = content.count(b"\n", 0, -100) + content[-100:].rstrip(b"\r\n").count(b"\n") + 1
    return list(map(trim_cells, table.columns)) if table.num_rows == line_count - first_row_number + 1 else None
