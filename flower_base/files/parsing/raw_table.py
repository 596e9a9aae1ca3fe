"""A table's named columns before type inference."""

import unicodedata
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from flower_base.errors import UserError
from flower_base.files.parsing.values import get_non_missing_mask

PERCENT_MARKER = "\x01"  # Follows a number that a workbook displays as a percentage.
FORMULA_MARKER = "\x02"  # Replaces a workbook formula that has no stored value.


@dataclass(frozen=True)
class RawTable:
    """A table whose columns are not parsed yet."""

    path: Path
    columns: dict[str, pa.ChunkedArray | None]  # None for a duplicate name, an error only if the column is used.
    row_numbers: Sequence[int]  # Each row's number in the file, for error messages.
    separator: str = ""  # Empty for Excel and Parquet, which store numbers natively.
    encoding: str | None = None

    def get_native_values(self, name: str) -> tuple[str, np.ndarray] | None:
        """Return the kind and values of the column `name`, if the file stores it as dates or as finite numbers."""
        column = self._get_column(name)
        if pa.types.is_timestamp(column.type) or pa.types.is_date(column.type):
            return "date", column.cast(pa.timestamp("us"), safe=False).to_numpy()
        if pa.types.is_integer(column.type) or pa.types.is_floating(column.type) or pa.types.is_decimal(column.type):
            numbers = column.cast(pa.float64(), safe=False).to_numpy()
            return None if np.isinf(numbers).any() else ("number", numbers)
        return None

    def get_text(self, name: str, *, format_percentages: bool = True) -> pa.ChunkedArray:
        """Return the column `name` as text. Without `format_percentages`, a workbook's 12% is the stored 0.12."""
        column = self._get_column(name)
        if self.separator:
            return column
        if pa.types.is_floating(column.type) and (pc.max(pc.abs(column)).as_py() or 0) < 2**53:
            with suppress(pa.ArrowInvalid):  # Restores ids that pandas converted to floats, such as 1e+10.
                column = column.cast(pa.int64())
        try:
            column = pc.utf8_trim_whitespace(column.cast(pa.large_string()).fill_null(""))
        except MemoryError:  # Arrow's is also an `ArrowException`.
            raise
        except pa.ArrowException:
            raise UserError(
                f"{self.path}, column {name!r} holds {column.type}, not numbers, dates or text. Flatten or drop it."
            ) from None
        formula_index = pc.index(column, FORMULA_MARKER).as_py()
        if formula_index >= 0:
            raise UserError(
                f"{self.path}, row {self.row_numbers[formula_index]}, column {name!r}: a formula has no stored value, "
                "as when a program wrote the workbook. Open it in Excel and save it."
            )
        if not pc.any(pc.ends_with(column, PERCENT_MARKER)).as_py():
            return column
        values = pd.Series(column, dtype="str")
        is_marked = values.str.endswith(PERCENT_MARKER)
        values = values.str.removesuffix(PERCENT_MARKER)
        if format_percentages and (is_marked | values.str.endswith("%"))[get_non_missing_mask(values)].all():
            values[is_marked] = values[is_marked].map(lambda value: f"{Decimal(value).scaleb(2):f}%")
        return pa.chunked_array([values.tolist()], pa.large_string())

    def create_cell_error(self, name: str, row_index: int, problem: str) -> UserError:
        """Return an error that locates and quotes one cell. `problem` continues the sentence."""
        cell = self.get_text(name)[row_index].as_py()[:60]
        return UserError(f"{self.path}, row {self.row_numbers[row_index]}, column {name!r}: {cell!r} {problem}")

    def _get_column(self, name: str) -> pa.ChunkedArray:
        column = self.columns[name]
        if column is None:
            raise UserError(
                f"{self.path} has two columns named {name!r}. Rename or delete one; the header must be a single row."
            )
        return column


def assign_column_names(names: list[str], columns: list[pa.ChunkedArray]) -> dict[str, pa.ChunkedArray | None]:
    """Return `columns` by normalized name. An unnamed column is omitted if it is empty or is a row index."""
    named_columns: dict[str, pa.ChunkedArray | None] = {}
    for column_number, (name, cells) in enumerate(zip(names, columns, strict=True), 1):
        name = " ".join(unicodedata.normalize("NFC", name).rstrip(PERCENT_MARKER + FORMULA_MARKER).split())
        if not name:
            unique_values = cells.unique().to_pylist()
            if unique_values == [""] or (column_number == 1 and len(unique_values) == len(cells)):
                continue
            name = f"column {column_number}"
        named_columns[name] = None if name in named_columns else cells
    return named_columns
