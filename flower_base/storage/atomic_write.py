"""Atomic writes of files that only their owner can read."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO


@contextmanager
def write_atomically(path: Path) -> Iterator[BinaryIO]:
    """Yield a hidden temporary file next to `path`, which replaces `path` if the block raises no exception."""
    descriptor, temporary_name = tempfile.mkstemp(dir=path.parent, prefix=f".{path.name}.")
    try:
        with os.fdopen(descriptor, "wb") as file:
            yield file
            file.flush()
            os.fsync(descriptor)
        Path(temporary_name).replace(path)
    finally:
        Path(temporary_name).unlink(missing_ok=True)


def delete_temporary_files(directory: Path, pattern: str) -> None:
    """Delete what killed processes left of their writes to the files in `directory` that match the glob `pattern`.

    A concurrent `write_atomically` of such a file raises `FileNotFoundError`, and leaves its target unchanged.
    """
    for path in directory.glob(f".{pattern}.*"):
        with suppress(OSError):  # Windows cannot delete a file that is being written.
            path.unlink()
