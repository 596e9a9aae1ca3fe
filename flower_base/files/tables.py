"""Reads a table (CSV or TSV, optionally gzipped; Excel; or Parquet) into typed columns, and builds its row ids."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import get_args

import pandas as pd

from flower_base.errors import UserError
from flower_base.files import limits
from flower_base.files.input_files import get_format_extension, translate_read_errors
from flower_base.files.missing_values import MISSING_ID_TOKENS, find_missing_ids
from flower_base.files.parsing.delimited import read_delimited
from flower_base.files.parsing.excel import read_excel
from flower_base.files.parsing.raw_table import RawTable, assign_column_names
from flower_base.files.parsing.totals import drop_total_rows
from flower_base.files.parsing.type_inference import convert_columns
from flower_base.files.schema import ColumnKind, Schema, attach_schema, schema_of
from flower_base.name_matching import find_column, match_columns

_UNSUPPORTED_EXTENSIONS = {".xls", ".xlsb", ".ods", ".numbers", ".json", ".jsonl", ".pkl", ".zip", ".pdf"}


def read_table(
    path: str | Path,
    *,
    text: Iterable[str] = (),
    kinds: Mapping[str, str] | None = None,
    schema: Schema | None = None,
    encoding: str | None = None,
) -> pd.DataFrame:
    """Read a table, and infer the type and format of each column.

    Parameters
    ----------
    path : str or pathlib.Path
        A CSV or TSV file (optionally gzipped), an Excel workbook or a Parquet file.
    text : iterable of str, default=()
        Columns to keep verbatim, such as ids, where `007` differs from `7`.
    kinds : mapping of str to {"number", "date", "text"}, default=None
        The types of some columns, which must be present.
    schema : dict of str to ColumnFormat, default=None
        The result of `schema_of` for the training table. Its columns, where present, are parsed in the same way, and
        no others are read except `text`. Column names are spelled as in `schema`, or else as in `kinds`.
    encoding : str, default=None
        The encoding of a text file, such as "gbk". By default it is detected.

    Returns
    -------
    pandas.DataFrame
        Columns of float64, datetime64 or text, with NaN or NaT for missing values. `schema_of` and `get_encoding`, in
        `flower_base.files.schema`, return its column formats and the encoding of a text file.

    Raises
    ------
    UserError
        If the file is unreadable, exceeds a size limit, is ambiguous, or contradicts `kinds` or `schema`.
    """
    table = read_raw_table(Path(path), schema or kinds or (), encoding)
    verbatim_names = [find_column(table.columns, name, str(path)) for name in text]
    names = [name for name in table.columns if not schema or name in schema or name in verbatim_names]
    return parse_columns(table, names, verbatim_names, validate_kinds(table, kinds), schema or {})


def column_kinds(frame: pd.DataFrame) -> dict[str, str]:
    """Return the type of each column.

    Parameters
    ----------
    frame : pandas.DataFrame
        Any table, such as the result of `read_table`.

    Returns
    -------
    dict of str to {"number", "date", "text"}
        The types by column name.
    """
    return {name: column_format.kind for name, column_format in schema_of(frame).items()}


def read_raw_table(
    path: Path, expected_names: Iterable[str] = (), encoding: str | None = None, *, keep_total_rows: bool = False
) -> RawTable:
    """Read a table without parsing its columns. Columns that match `expected_names` take that spelling."""
    extension = get_format_extension(path)
    if extension in _UNSUPPORTED_EXTENSIONS:
        raise UserError(f"{path}: {extension} files are not supported. Save it as CSV, xlsx or Parquet.")
    if extension in (".xlsx", ".xlsm"):
        table = read_excel(path)
    elif extension in (".parquet", ".pq"):
        table = _read_parquet(path)
    else:
        table = read_delimited(path, encoding)
    if not keep_total_rows:
        with translate_read_errors(path, "a table"):
            table = drop_total_rows(table)
    new_names = {actual: expected for expected, actual in match_columns(expected_names, table.columns).items()}
    return replace(table, columns={new_names.get(name, name): cells for name, cells in table.columns.items()})


def validate_kinds(table: RawTable, kinds: Mapping[str, str] | None) -> dict[str, str]:
    """Validate the user's `kinds`, and return them with the column names spelled as in `table`."""
    validated = {}
    for name, kind in (kinds or {}).items():
        if kind not in get_args(ColumnKind):
            raise UserError(f"`kinds[{name!r}]` must be 'number', 'date' or 'text', but is {kind!r}.")
        validated[name if name in table.columns else find_column(table.columns, name, str(table.path))] = kind
    return validated


def parse_columns(
    table: RawTable, names: list[str], verbatim_names: list[str], kinds: Mapping[str, str], schema: Schema
) -> pd.DataFrame:
    """Parse the columns `names` into a DataFrame with an attached schema. Those in `verbatim_names` remain text."""
    with translate_read_errors(table.path, "a table"):
        parsed_names = [name for name in names if name not in verbatim_names]
        columns, parsed_schema = convert_columns(table, parsed_names, kinds, schema)
        for name in verbatim_names:
            columns[name] = pd.Series(table.get_text(name), dtype="str").replace("", None)
        frame = pd.DataFrame({name: columns[name] for name in names}, pd.RangeIndex(len(table.row_numbers)))
    attach_schema(frame, parsed_schema, table.encoding)
    return frame


def join_ids(path: Path, id_columns: pd.DataFrame) -> list[str]:
    """Validate the text in `id_columns`, and join each row's values with `|`, which is escaped within a value."""
    columns = [_validate_ids(path, column) for _, column in mask_missing_ids(id_columns).items()]
    if len(columns) == 1:
        return columns[0].tolist()
    first, *others = (column.str.replace("\\", "\\\\").str.replace("|", "\\|") for column in columns)
    return first.str.cat(others, sep="|").tolist()


def mask_missing_ids(id_columns: pd.DataFrame) -> pd.DataFrame:
    """Return `id_columns` with NaN in place of `NULL` and the other spellings of a missing id."""
    masked = id_columns.copy()
    for index, (_, ids) in enumerate(id_columns.items()):
        if ids.str.lower().isin(MISSING_ID_TOKENS).any():
            texts = ids.fillna("").tolist()
            may_be_regions = id_columns.shape[1] > 1 and not ids.str.contains(r"\d").any()  # NA is North America.
            rows = [row for row in find_missing_ids(texts) if not (may_be_regions and texts[row] == "NA")]
            masked.iloc[rows, index] = None
    return masked


def _validate_ids(path: Path, ids: pd.Series) -> pd.Series:
    if ids.hasnans:
        raise UserError(
            f"{path}: data row {ids.isna().argmax() + 1} has no id in {ids.name!r}: the cell is empty, or holds a "
            "placeholder such as NULL. Fill it in, or delete the row."
        )
    is_rounded = ids.str.fullmatch(r"\d(?:[.,]\d+)?[eE]\+\d+")
    if is_rounded.any():
        raise UserError(
            f"{path}, column {ids.name!r}: a spreadsheet or another program rounded long ids, as in "
            f"{ids[is_rounded].iloc[0]!r}, and their last digits are lost. Export them again from their source, and "
            "keep that column as text."
        )
    # pandas writes integers as 1000.0 once their column has contained a missing value.
    if ids.str.endswith(".0").any() and ids.str.fullmatch(r"-?\d+(?:\.0)?").all():
        integer_ids = ids.str.removesuffix(".0")
        return integer_ids if integer_ids.nunique() == ids.nunique() else ids
    return ids


def _read_parquet(path: Path) -> RawTable:
    from pyarrow.parquet import ParquetFile

    with translate_read_errors(path, "a Parquet table"), path.open("rb") as stream:
        file = ParquetFile(stream)
        limits.check_table_size(path, file.metadata.num_rows, file.metadata.num_columns)
        table = file.read()
    if not table.num_rows:
        raise UserError(f"{path} has no rows of data. Export it again.")
    table = table.drop_columns([name for name in table.column_names if name.startswith("__index_level_")])
    return RawTable(path, assign_column_names(table.column_names, table.columns), range(1, table.num_rows + 1))
