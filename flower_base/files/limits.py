"""Size limits for input files. Each limit is checked before the memory is allocated."""

from pathlib import Path

from flower_base.errors import UserError

MAX_ROWS = 50_000_000
MAX_COLUMNS = 200_000
MAX_CELLS = 400_000_000
MAX_LINE_CHARACTERS = 16_000_000
MAX_LABEL_CHARACTERS = 200
MAX_IMAGE_PIXELS = 64_000_000
MAX_TABLE_BYTES = 4 * 2**30
MAX_BYTES = 16 * 2**30


def create_limit_error(path: Path, unit: str, limit: int) -> UserError:
    """Return the error for a file that exceeds `limit`. `unit` is a plural noun, such as "rows"."""
    return UserError(f"{path} holds more than {limit:,} {unit}, which is the limit. Shrink or split it.")


def check_limit(path: Path, unit: str, count: int, limit: int) -> None:
    """Raise a `UserError` if `count` exceeds `limit`."""
    if count > limit:
        raise create_limit_error(path, unit, limit)


def check_table_size(path: Path, row_count: int, column_count: int) -> None:
    """Raise a `UserError` if a table has too many rows, columns or cells."""
    check_limit(path, "rows", row_count, MAX_ROWS)
    check_limit(path, "columns", column_count, MAX_COLUMNS)
    check_limit(path, "cells", row_count * column_count, MAX_CELLS)
