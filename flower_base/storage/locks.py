"""Inter-process locks on a store's directory."""

import errno
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from flower_base.errors import RemoteSafeError

_POLL_INTERVAL = 0.005
_UNSUPPORTED_ERRNOS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, errno.ENOTSUP)


class LockError(RemoteSafeError, OSError):
    """A lock cannot be acquired. Callers that tolerate a failed write catch it as an `OSError`."""


@contextmanager
def acquire_lock(directory: Path, name: str, timeout: float = 0) -> Iterator[None]:
    """Hold the lock `name` in `directory`. The operating system releases it if this process dies."""
    # `FileLock` takes 25 times as long, which every reply would pay, and may fall back to a marker file.
    from filelock import lock_descriptor, unlock_descriptor

    directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    deadline = time.monotonic() + timeout
    descriptor = os.open(directory / f".{name}.lock", os.O_RDWR | os.O_CREAT, 0o600)
    try:
        while not lock_descriptor(descriptor, blocking=False):
            if time.monotonic() >= deadline:
                raise LockError(f"Another {name} is using the store. Wait for it to end, or use another store.")
            time.sleep(_POLL_INTERVAL)
    except OSError as error:
        if error.errno not in _UNSUPPORTED_ERRNOS:
            raise
        raise LockError(
            "The store's file system does not support file locks (flock), which keep its budgets, keys and audit log "
            "consistent. Move the store to a local disk, or mount the file system with locking enabled."
        ) from None
    else:
        try:
            yield
        finally:
            unlock_descriptor(descriptor)
    finally:
        os.close(descriptor)
