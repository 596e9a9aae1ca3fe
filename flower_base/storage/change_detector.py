"""Detection of changes to the files that a long-running job depends on."""

import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from flower_base.errors import RemoteSafeError

_MIN_FILE_AGE = 1.0  # A file that was modified more recently, in seconds, may be only partly written.

type _FileSignature = tuple[float, int, int]  # The modification time, size and inode.


class FileChangeDetector:
    """Polls the files that `list_files` returns. By default there are none."""

    def __init__(self, list_files: Callable[[], Iterable[Path]] = tuple) -> None:
        self._list_files = list_files
        self._baseline: dict[Path, _FileSignature] = {}

    def record_baseline(self) -> None:
        """Record the files' state, and wait until each is a second old. Raise `RemoteSafeError` if one changes."""
        self._baseline = self._read_signatures()
        ages = (abs(time.time() - modified_time) for modified_time, _, _ in self._baseline.values())
        youngest_age = min(ages, default=_MIN_FILE_AGE)
        time.sleep(max(_MIN_FILE_AGE - youngest_age, 0))
        if self.has_changed():
            raise RemoteSafeError("The model's or the data's files are being written. The service will retry shortly.")

    def has_changed(self) -> bool:
        """Return whether a file was added, removed or modified since `record_baseline`."""
        return self._read_signatures() != self._baseline

    def _read_signatures(self) -> dict[Path, _FileSignature]:
        signatures = {}
        for path in self._list_files():
            with suppress(OSError):  # The code that reads the file reports the error.
                status = path.stat()
                signatures[path] = (status.st_mtime, status.st_size, status.st_ino)
        return signatures
