"""Parses the JSON rows of an HTTP request by the same rules as the cells of a file."""

import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from flower_base.errors import UserError
from flower_base.files.input_files import translate_read_errors
from flower_base.files.missing_values import MISSING_ID_TOKENS
from flower_base.files.parsing.raw_table import RawTable
from flower_base.files.parsing.type_inference import convert_columns
from flower_base.files.parsing.values import is_normalized_text
from flower_base.files.schema import ColumnFormat, Schema, are_units_compatible
from flower_base.files.tables import join_ids
from flower_base.name_matching import match_columns

JsonRows = Sequence[Mapping[str, Any]]
Columns = dict[str, np.ndarray]

REQUEST_SOURCE = Path("The request")  # Replaces a file's path in error messages.
_PLAIN_ID = re.compile(r"[\w-]+")
_ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d")


def read_columns(rows: JsonRows, schema: Schema) -> Columns:
    """Parse the columns of `schema`, which all `rows` must have. Other keys are ignored."""
    with translate_read_errors(REQUEST_SOURCE, "rows"):
        return {name: _parse_column(name, cells, schema[name]) for name, cells in collect_cells(rows, schema).items()}


def concatenate_columns(batches: Sequence[Columns], row_count: int) -> pd.DataFrame:
    """Concatenate results of `read_columns`, which have `row_count` rows in total, into a DataFrame."""
    columns = {name: np.concatenate([batch[name] for batch in batches]) for name in batches[0]}
    texts = {name: pd.Series(values, dtype=object) for name, values in columns.items() if values.dtype == object}
    return pd.DataFrame(columns | texts, pd.RangeIndex(row_count))


def read_ids(rows: JsonRows, names: Sequence[str]) -> list[str]:
    """Return one id per row, from the columns `names`."""
    with translate_read_errors(REQUEST_SOURCE, "rows"):
        columns = {name: list(map(format_cell, cells)) for name, cells in collect_cells(rows, names).items()}
        parts = [part for column in columns.values() for part in column]
        if all(_PLAIN_ID.fullmatch(part) and part.lower() not in MISSING_ID_TOKENS for part in parts):
            return list(map("|".join, zip(*columns.values(), strict=True)))
        return join_ids(REQUEST_SOURCE, pd.DataFrame(columns, dtype="str").replace("", None))


def collect_cells(rows: JsonRows, names: Iterable[str]) -> dict[str, list[Any]]:
    """Transpose `rows` into the columns `names`. NaN, which Python's JSON encoder emits, becomes None."""
    columns: dict[str, list[Any]] = {name: [] for name in names}
    previous_keys = None
    key_by_name = {}
    for row_number, row in enumerate(rows, 1):
        if row.keys() != previous_keys:
            previous_keys = row.keys()
            key_by_name = match_columns(columns, row)
        if len(key_by_name) < len(columns):
            missing_names = ", ".join(repr(name) for name in columns if name not in key_by_name)
            raise UserError(f"Row {row_number} lacks {missing_names[:500]}. Send null for a missing value.")
        for name, cells in columns.items():
            cell = row[key_by_name[name]]
            if isinstance(cell, list | dict):
                raise UserError(f"Row {row_number}: {name!r} must be a number, a string or null.")
            cells.append(None if cell != cell else cell)
    return columns


def _parse_column(name: str, cells: list[Any], column_format: ColumnFormat) -> np.ndarray:
    """Parse `cells`. The file parser takes milliseconds per column, so canonical values bypass it."""
    if column_format.kind == "number":
        return _parse_numbers(name, cells, column_format)
    texts = [format_cell(cell) or None for cell in cells]
    is_canonical = is_normalized_text if column_format.kind == "text" else _ISO_DATE.fullmatch
    if all(is_canonical(text) for text in set(texts) if text):
        with suppress(ValueError):
            return np.array(texts, object if column_format.kind == "text" else "datetime64[us]")
    return _parse_as_text_file(name, cells, column_format)


def _parse_numbers(name: str, cells: list[Any], column_format: ColumnFormat) -> np.ndarray:
    """Take JSON numbers as they are, and parse strings with the decimal mark of the training file."""
    number_cells = [cell if type(cell) in (int, float) and abs(cell) < 1e308 else None for cell in cells]
    numbers = np.array(number_cells, np.float64)
    if not are_units_compatible("", column_format.unit or ""):  # Raises an error for any number, since it has no unit.
        _convert_column(name, pa.array(numbers, from_pandas=True), column_format, separator="")
    if number_cells == cells:
        return numbers
    other_cells = [cell if number is None else None for cell, number in zip(cells, number_cells, strict=True)]
    return np.where(np.isnan(numbers), _parse_as_text_file(name, other_cells, column_format), numbers)


def _parse_as_text_file(name: str, cells: list[Any], column_format: ColumnFormat) -> np.ndarray:
    texts = pa.array(list(map(format_cell, cells)), pa.large_string())
    return _convert_column(name, texts, column_format, column_format.separator or "")


def _convert_column(name: str, values: pa.Array, column_format: ColumnFormat, separator: str) -> np.ndarray:
    table = RawTable(REQUEST_SOURCE, {name: pa.chunked_array([values])}, range(1, len(values) + 1), separator)
    columns, _ = convert_columns(table, [name], {}, {name: column_format})
    return np.asarray(columns[name])


def format_cell(cell: Any) -> str:
    """Format a JSON scalar as it would appear in a text file."""
    if cell is None:
        return ""
    if isinstance(cell, bool):
        return str(cell).lower()
    if isinstance(cell, float) and cell.is_integer() and abs(cell) < 2**53:
        return str(int(cell))
    return str(cell).strip()
