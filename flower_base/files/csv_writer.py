"""Writes CSV files atomically, with protection against formula injection."""

import codecs
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO

import pandas as pd

from flower_base.errors import UserError
from flower_base.storage.atomic_write import write_atomically

_FORMULA_PREFIX = r"\s*[=+\-@＝＋－＠]|[\t\r]"
_PLAIN_NUMBER = r"[-+]?\d+(?:\.\d+)?"


def write_csv(path: str | Path, frame: pd.DataFrame) -> None:
    """Write `frame` to `path`."""
    with open_csv_writer(Path(path)) as append_rows:
        append_rows(frame)


@contextmanager
def open_csv_writer(path: Path) -> Iterator[Callable[[pd.DataFrame], None]]:
    """Yield a function that appends a DataFrame's rows. `path` is replaced if the block raises no exception."""
    with create_temporary_sibling(path) as buffer:

        def append_rows(frame: pd.DataFrame) -> None:
            is_first_batch = buffer.tell() == 0
            header = _escape_formulas(pd.Series(frame.columns.map(str))).tolist() if is_first_batch else False
            escaped = pd.concat([_escape_formulas(column) for _, column in frame.items()], axis=1)
            # The csv module quotes only the characters of its own line terminator, so CRLF covers both.
            escaped.to_csv(buffer, header=header, index=False, lineterminator="\r\n")

        yield append_rows
        buffer.seek(0)
        is_ascii = all(map(bytes.isascii, iter(partial(buffer.read, 2**20), b"")))
        buffer.seek(0)
        with write_atomically(path) as output_file:
            if not is_ascii:  # Without a byte-order mark, Excel assumes the system's code page.
                output_file.write(codecs.BOM_UTF8)
            shutil.copyfileobj(buffer, output_file)


def require_writable(path: Path, *input_paths: Path | None) -> None:
    """Raise a `UserError`, before a job starts, if `path` is not writable or is one of `input_paths`."""
    for input_path in filter(None, input_paths):
        if path.exists() and input_path.exists() and path.samefile(input_path):
            raise UserError(f"The output would replace {input_path}. Specify another file.")
    create_temporary_sibling(path).close()


def create_temporary_sibling(path: Path) -> IO[bytes]:
    """Create an anonymous file in the directory of `path`. Not even a killed process leaves it behind."""
    try:
        if path.is_dir():
            raise IsADirectoryError(0, "it is a directory")
        path.parent.mkdir(parents=True, exist_ok=True)
        return TemporaryFile(dir=path.parent)
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror}. Specify another file.") from None


def _escape_formulas(column: pd.Series) -> pd.Series:
    """Prefix an apostrophe to each text that a spreadsheet would evaluate as a formula."""
    if column.dtype.kind in "biufM":
        return column
    text = column.astype("str")
    return text.mask(text.str.match(_FORMULA_PREFIX) & ~text.str.fullmatch(_PLAIN_NUMBER), "'" + text)
