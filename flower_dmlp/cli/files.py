"""Reads a node's rows, and the ids to predict, from table files."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from flower_base.errors import UserError
from flower_base.files.labels import Task, infer_task
from flower_base.files.samples import read_table_samples
from flower_base.files.schema import ColumnFormat, Schema
from flower_base.files.tables import join_ids, mask_missing_ids, parse_columns, read_raw_table
from flower_base.name_matching import find_column, match_columns
from flower_dmlp.cli.options import TableOptions
from flower_dmlp.rows import Rows


def read_training_table(path: Path, id_columns: Sequence[str] | None, options: TableOptions) -> Rows:
    """Read a table to train on, as a command's `options` specify."""
    return read_training_data(
        path,
        options.label,
        id_columns,
        options.drop or (),
        options.get_column_types(),
        options.task,
        weight_column=options.weight,
        group_column=options.validate_groups,
        time_column=options.validate_latest,
        encoding=options.encoding,
    )


def read_training_data(
    path: Path,
    label_column: str | None,
    id_columns: Sequence[str] | None,
    drop: Sequence[str],
    column_types: Mapping[str, str],
    task: Task | None,
    weight_column: str | None,
    group_column: str | None = None,
    time_column: str | None = None,
    encoding: str | None = None,
) -> Rows:
    """Read a table to train on. The weight, group and time columns are not features."""
    column_types = dict(column_types)
    if weight_column:
        column_types[weight_column] = "number"
    if group_column:
        column_types[group_column] = "text"
    x, y, ids = read_table_samples(path, label_column, id_columns, drop, column_types, task=task, encoding=encoding)
    weights = _pop_column(x, weight_column, path)
    groups = _pop_column(x, group_column, path)
    times = _pop_column(x, time_column, path)
    if times is not None and times.dtype.kind not in "fM":
        raise UserError(f"{path}, column {time_column!r} holds text. --validate-latest needs dates or numbers.")
    if y is not None and not task:
        infer_task(y)  # Reports an ambiguous task now, and not during a job.
    return Rows(x, y, ids, weights, groups, times)


def _pop_column(table: pd.DataFrame, name: str | None, path: Path) -> np.ndarray | None:
    return table.pop(find_column(table, name, str(path))).to_numpy() if name else None


def read_prediction_data(
    path: Path, id_columns: Sequence[str] | None, drop: Sequence[str], schema: Schema, encoding: str | None = None
) -> Rows:
    """Read a table to predict, with the `schema` of the model's training table."""
    return Rows(*read_table_samples(path, None, id_columns, drop, schema=schema, encoding=encoding))


def read_evaluation_data(
    path: Path,
    label_column: str,
    id_columns: Sequence[str],
    weight_column: str | None,
    schema: Schema,
    task: Task,
    encoding: str | None = None,
) -> Rows:
    """Read a table to evaluate on. Only the named columns and those in the model's `schema` are parsed."""
    extra_columns = [name for name in (*id_columns, weight_column) if name and not match_columns([name], schema)]
    schema = schema | dict.fromkeys(extra_columns, ColumnFormat(kind="number"))
    x, y, ids = read_table_samples(path, label_column, id_columns, schema=schema, task=task, encoding=encoding)
    weights = x[find_column(x, weight_column, str(path))].to_numpy() if weight_column else None
    return Rows(x, y, ids, weights)


def read_ids(path: Path, id_columns: Sequence[str], encoding: str | None = None) -> list[str]:
    """Read the ids in `id_columns` of a table or, if none are named, in its only column."""
    table = read_raw_table(path, encoding=encoding)
    if not id_columns and len(table.columns) > 1:
        raise UserError(f"{path} has several columns. Specify the id column with --id.")
    names = [find_column(table.columns, name, str(path)) for name in id_columns or table.columns]
    return join_ids(path, mask_missing_ids(parse_columns(table, names, names, {}, {})).dropna(how="all"))
