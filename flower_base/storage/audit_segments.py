"""The files of the audit log: `audit.jsonl`, which grows, and the closed, compressed segments in `audit/`.

Rotation renames the active file, writes its compressed copy atomically, and only then deletes the original. So each
line is in a complete file at every moment. No segment is ever deleted.
"""

import gzip
import logging
import os
import shutil
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import IO

from flower_base.storage.atomic_write import delete_temporary_files, write_atomically
from flower_base.storage.locks import acquire_lock

log = logging.getLogger(__name__)

MAX_SEGMENT_BYTES = 16 * 2**20  # Small enough to compress between two replies of a service.

_ACTIVE_FILE_NAME = "audit.jsonl"
_SEGMENT_DIRECTORY_NAME = "audit"
_APPEND_LOCK = "audit"
_COMPRESSION_LOCK = "audit-compression"
_LOCK_TIMEOUT = 60.0  # Another process holds the lock for one write.
_COMPRESSION_LEVEL = 4


def append_line(directory: Path, line: bytes) -> None:
    """Append `line` to the audit log of the store `directory` in one write, and rotate the log if it is full."""
    path = directory / _ACTIVE_FILE_NAME
    with acquire_lock(directory, _APPEND_LOCK, _LOCK_TIMEOUT), open(path, "ab+", opener=_open_private_file) as file:
        file_size = file.seek(0, os.SEEK_END)
        if file_size:
            file.seek(-1, os.SEEK_END)
            if file.read(1) != b"\n":  # A full disk truncated the last line.
                line = b"\n" + line
        file.write(line)
    if file_size + len(line) >= MAX_SEGMENT_BYTES:
        try:
            _rotate_log(directory)
        except OSError as error:
            log.warning("The audit log is complete, but its rotation failed and will be repeated: %s", error)


def _rotate_log(directory: Path) -> None:
    """Close the active file, and compress each closed segment, including any that an interrupted rotation left."""
    path = directory / _ACTIVE_FILE_NAME
    segment_directory = directory / _SEGMENT_DIRECTORY_NAME
    segment_directory.mkdir(mode=0o700, exist_ok=True)
    with acquire_lock(directory, _APPEND_LOCK, _LOCK_TIMEOUT):
        if not path.exists() or path.stat().st_size < MAX_SEGMENT_BYTES:  # Another process has rotated it.
            return
        path.rename(segment_directory / f"{datetime.now(UTC):%Y%m%dT%H%M%S.%fZ}.jsonl")
        os.close(_open_private_file(str(path), os.O_CREAT | os.O_WRONLY))
    with acquire_lock(directory, _COMPRESSION_LOCK, _LOCK_TIMEOUT):
        delete_temporary_files(segment_directory, "*.jsonl.gz")
        for segment_path in segment_directory.glob("*.jsonl"):
            with (
                segment_path.open("rb") as source,
                write_atomically(_get_compressed_path(segment_path)) as target,
                gzip.GzipFile(segment_path.name, "wb", _COMPRESSION_LEVEL, target) as compressor,
            ):
                shutil.copyfileobj(source, compressor)
            segment_path.unlink()


def read_lines(directory: Path) -> Iterator[tuple[Path, int, bytes]]:
    """Yield the file, the line number and the text of each line in the store `directory`, oldest first."""
    active_path = directory / _ACTIVE_FILE_NAME
    segment_directory = directory / _SEGMENT_DIRECTORY_NAME
    with ExitStack() as open_files:
        active_file = None
        with ExitStack() as lock:  # A rotation between these two steps would omit a segment.
            with suppress(OSError):  # A copy on a read-only or full disk, or on one without locks, is still readable.
                lock.enter_context(acquire_lock(directory, _APPEND_LOCK, _LOCK_TIMEOUT))
            with suppress(FileNotFoundError):
                active_file = open_files.enter_context(active_path.open("rb"))
            names = {path.name for path in segment_directory.glob("*.jsonl")}
            names |= {path.stem for path in segment_directory.glob("*.jsonl.gz")}
        for name in sorted(names):
            yield from _read_segment(segment_directory / name)
        for line_number, line in enumerate(active_file or (), 1):
            yield active_path, line_number, line


def _read_segment(path: Path) -> Iterator[tuple[Path, int, bytes]]:
    """Read the closed segment `path` or, if it has been compressed, its compressed copy."""
    file: IO[bytes] | gzip.GzipFile
    try:
        file = path.open("rb")
    except FileNotFoundError:
        path = _get_compressed_path(path)
        file = gzip.GzipFile(path)
    with file:
        try:
            for line_number, line in enumerate(file, 1):
                yield path, line_number, line
        except EOFError, gzip.BadGzipFile, zlib.error:
            log.warning("%s is damaged, so some of its lines may be missing. Restore it from a backup.", path)


def _get_compressed_path(path: Path) -> Path:
    return path.with_name(f"{path.name}.gz")


def _open_private_file(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)
