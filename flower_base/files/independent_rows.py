"""Reads a table so that no row affects how another is parsed, as differential privacy requires.

`read_table` infers the encoding, types, formats, spellings and total rows from all rows. Here the types come from a
public schema, and the decimal mark from that and the file's separator.
"""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from flower_base.errors import UserError
from flower_base.files.labels import validate_labels
from flower_base.files.parsing.raw_table import RawTable
from flower_base.files.parsing.type_inference import are_labels_text, convert_columns
from flower_base.files.parsing.values import get_non_missing_mask, normalize_text
from flower_base.files.schema import ColumnFormat, Schema
from flower_base.files.tables import read_raw_table
from flower_base.name_matching import find_column


def read_independent_rows(
    path: Path, schema: Schema, label: str | None, drop: Sequence[str] = (), encoding: str | None = None
) -> tuple[pd.DataFrame, np.ndarray | None]:
    """Return the features, all of which must be in `schema`, and the class names in the column `label`."""
    table = read_raw_table(path, schema, encoding or "utf-8", keep_total_rows=True)
    resolve_name = partial(find_column, list(table.columns), source=str(path))
    label_name = resolve_name(label) if label else None
    excluded_names = {label_name, *map(resolve_name, drop)}
    columns = {}
    for name in table.columns:
        if name in excluded_names:
            continue
        if name not in schema:
            raise UserError(f"{path}, column {name!r} is not in the reference table. Add it there, or drop it.")
        columns[name] = _parse_cells(table, name, schema[name])
    if label_name is None:
        return pd.DataFrame(columns), None
    # The set of class names is public, so it may decide whether they are numbers.
    if are_labels_text(table, label_name, is_classification=True):
        labels = _parse_cells(table, label_name, ColumnFormat(kind="text"))
    else:
        values, _ = convert_columns(table, [label_name], {label_name: "number"}, {})
        labels = values[label_name]
    return pd.DataFrame(columns), validate_labels(labels, f"{path}, column {label_name!r}")


def _parse_cells(table: RawTable, name: str, column_format: ColumnFormat) -> pd.Series:
    """Parse the column `name`. A number or a date in any other format is an error, and never a guess."""
    cells = pd.Series(table.get_text(name, format_percentages=False), dtype="str")
    if column_format.kind == "text":
        return normalize_text(cells)
    present_cells = cells.where(get_non_missing_mask(cells))
    if column_format.kind == "date":
        values = pd.to_datetime(present_cells, format="ISO8601", errors="coerce", utc=True).dt.tz_localize(None)
        expected = "a date as YYYY-MM-DD"
    else:
        mark = column_format.decimal_mark if column_format.separator == table.separator else None
        mark = mark or ("," if table.separator == ";" else ".")
        other_mark = "," if mark == "." else "."
        may_be_thousands = present_cells.str.fullmatch(rf"[-+]?[1-9]\d{{0,2}}[{other_mark}]\d{{3}}")
        decimals = present_cells.mask(may_be_thousands).str.replace(",", ".")
        values = pd.to_numeric(decimals, errors="coerce").astype(float)
        expected = f"a number with the decimal mark {mark!r}, and no unit or thousands separator"
    is_invalid = values.isna() & present_cells.notna()
    if is_invalid.any():
        problem = f"is not {expected}. With --epsilon, no format is inferred from other rows, so write it that way."
        raise table.create_cell_error(name, int(is_invalid.argmax()), problem)
    return values
