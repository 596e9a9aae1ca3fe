"""Opens input files, and reports the read errors of every format in the same way."""

import gzip
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, cast

from flower_base.errors import UserError

_CORRUPT_FILE_ERRORS = (OSError, EOFError, ValueError, SyntaxError, zlib.error, zipfile.BadZipFile)


def get_format_extension(path: Path) -> str:
    """Return the lowercase extension that identifies the format, such as `.csv` for `Export.CSV.gz`."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def open_binary(path: Path) -> IO[bytes]:
    """Open `path` for reading, and decompress it if its name ends in `.gz`."""
    return cast(IO[bytes], gzip.open(path)) if path.suffix.lower() == ".gz" else path.open("rb")


@contextmanager
def translate_read_errors(path: Path, file_type: str) -> Iterator[None]:
    """Convert errors from reading `path` into `UserError`. `file_type` is a phrase such as "a table"."""
    try:
        yield
    except UserError:
        raise
    except FileNotFoundError:
        raise UserError(f"{path} does not exist. Check the path.") from None
    except IsADirectoryError:
        raise UserError(f"{path} is a directory, but {file_type} is required. Specify the file.") from None
    except PermissionError:
        raise UserError(f"{path} is not readable by this user. Check its permissions.") from None
    except MemoryError:
        raise UserError(
            f"{path} does not fit in the memory that this process may use. Shrink or split it, or allow more memory."
        ) from None
    except _CORRUPT_FILE_ERRORS as error:
        raise UserError(
            f"{path} cannot be read as {file_type}: {error}. If it is damaged or in another format, "
            "save or copy it again."
        ) from error
