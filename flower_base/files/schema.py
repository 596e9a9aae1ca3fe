"""The schema of a table: how each column was parsed, so that later files are parsed in the same way."""

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Literal, TypeGuard

from pydantic import ConfigDict, Field, TypeAdapter

from flower_base.errors import UserError
from flower_base.files.currencies import is_currency
from flower_base.name_matching import match_columns
from flower_base.storage.store import StoredSchema

if TYPE_CHECKING:
    import pandas as pd

ColumnKind = Literal["number", "date", "text"]

KIND_BY_DTYPE: dict[str, ColumnKind] = {"b": "number", "i": "number", "u": "number", "f": "number", "M": "date"}
"""The column kind for each NumPy `dtype.kind`. Any other dtype is text."""

# Keys of `DataFrame.attrs`. pandas saves them in Parquet files, so they must not change.
_SCHEMA_ATTRIBUTE = "flower_schema"
_ENCODING_ATTRIBUTE = "encoding"


class ColumnFormat(StoredSchema):
    """The format of one column. It is stored in models, and contains no cell value. None means unknown.

    `unit` accompanied the numbers, such as `kg`, `%` or `€`, and is empty if they had none. `date_order` is the first
    component of a date such as 01/02/03. `separator` is the field separator of the file that the numbers came from, and
    is empty for Excel and Parquet.
    """

    model_config = ConfigDict(frozen=True)

    kind: ColumnKind = Field(alias="kind")
    decimal_mark: Literal[".", ","] | None = Field(default=None, alias="decimal")
    unit: str | None = Field(default=None, alias="unit", max_length=60)
    date_order: Literal["day", "month", "year"] | None = Field(default=None, alias="order")
    separator: str | None = Field(default=None, alias="separator", max_length=1)

    def describe(self) -> str:
        """Return a description such as `number in kg, decimal comma`."""
        description = f"{self.kind} in {self.unit}" if self.unit else self.kind
        description += {".": ", decimal point", ",": ", decimal comma", None: ""}[self.decimal_mark]
        return f"{description}, {self.date_order} first" if self.date_order else description


Schema = dict[str, ColumnFormat]

_SCHEMA_ADAPTER = TypeAdapter(Schema)


def schema_of(frame: object) -> Schema:
    """Return the schema of a table, with which `read_table` can parse later files in the same way.

    Parameters
    ----------
    frame : pandas.DataFrame or array-like
        The table. A DataFrame from `read_table` carries the format of each column.

    Returns
    -------
    dict of str to ColumnFormat
        The formats by column name. They hold only the kinds if `frame` is a DataFrame from another source, and the
        result is empty if `frame` is not a DataFrame.
    """
    if not _is_dataframe(frame):
        return {}
    attached_schema = _SCHEMA_ADAPTER.validate_json(frame.attrs.get(_SCHEMA_ATTRIBUTE, "{}"))
    schema = {}
    for name, dtype in frame.infer_objects().dtypes.items():
        kind = KIND_BY_DTYPE.get(dtype.kind, "text")
        attached = attached_schema.get(name)
        schema[str(name)] = attached if attached and attached.kind == kind else ColumnFormat(kind=kind)
    return schema


def attach_schema(frame: pd.DataFrame, schema: Schema, encoding: str | None) -> None:
    """Record `schema` and the file's `encoding` in `frame.attrs`."""
    # The schema is one string, because pandas deep-copies `attrs` in every operation and saves them as JSON.
    schema_json = _SCHEMA_ADAPTER.dump_json(schema, exclude_none=True).decode()
    frame.attrs |= {_SCHEMA_ATTRIBUTE: schema_json, _ENCODING_ATTRIBUTE: encoding}


def get_encoding(frame: object) -> str | None:
    """Return the encoding of the text file that `frame` was read from, such as `Windows-1252`, or None."""
    return frame.attrs.get(_ENCODING_ATTRIBUTE) if _is_dataframe(frame) else None


def are_units_compatible(first: str, second: str) -> bool:
    """Test whether numbers in two units are comparable. Excel and Parquet store money without a currency sign."""
    if first and second:
        return first == second
    return first == second or is_currency(first + second)


def merge_schemas(schemas: Mapping[str, Schema]) -> Schema:
    """Merge `schemas`, which are keyed by node name. A column's name is spelled as in the first schema that has it.

    A format detail is kept if all nodes that know it agree. Different kinds or units raise a `UserError`.
    """
    formats_by_column: dict[str, dict[str, ColumnFormat]] = {}
    for node, schema in schemas.items():
        merged_names = match_columns(schema, formats_by_column)
        for name, column_format in schema.items():
            formats_by_column.setdefault(merged_names.get(name, name), {})[node] = column_format
    return {name: _merge_formats(name, formats) for name, formats in formats_by_column.items()}


def _merge_formats(name: str, formats_by_node: dict[str, ColumnFormat]) -> ColumnFormat:
    formats = set(formats_by_node.values())
    if len(formats) == 1:
        return formats.pop()
    kinds = {column.kind for column in formats}
    units = {column.unit for column in formats if column.unit is not None}
    unit = max(units, default=None)
    # A model without a schema may have been trained on 12% as 12 or as 0.12.
    is_scale_unknown = unit == "%" and ColumnFormat(kind="number") in formats
    if len(kinds) > 1 or is_scale_unknown or not all(are_units_compatible(other, unit or "") for other in units):
        descriptions = "; ".join(f"{node}: {column.describe()}" for node, column in formats_by_node.items())
        raise UserError(
            f"The nodes hold the column {name!r} in different kinds or units ({descriptions}). "
            "Have their owners use the same format, and train again from those files."
        )
    return ColumnFormat(
        kind=kinds.pop(),
        decimal_mark=_get_unanimous_value(column.decimal_mark for column in formats),
        unit=unit,
        date_order=_get_unanimous_value(column.date_order for column in formats),
        separator=_get_unanimous_value(column.separator for column in formats),
    )


def _get_unanimous_value[T](values: Iterable[T | None]) -> T | None:
    """Return the only distinct value other than None, or None if there is not exactly one."""
    known_values = set(values) - {None}
    return known_values.pop() if len(known_values) == 1 else None


def _is_dataframe(value: object) -> TypeGuard[pd.DataFrame]:
    """Test by duck typing, so that nodes with array data need not import pandas."""
    return hasattr(value, "columns") and hasattr(value, "attrs")
