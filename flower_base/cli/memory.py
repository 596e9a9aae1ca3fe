"""Reports a command's failure under a memory limit, such as that of `ulimit -v`."""

import os
import subprocess
import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

# The shell prints its argument if its input ends without a line, that is, once the command has died without one.
_WATCHDOG_SCRIPT = 'read -r line || echo "$0" >&2'
_GLIBC_M_ARENA_MAX = -8


def _describe_limits() -> str:
    """Return this process's limits on memory, or "" if it has none."""
    if sys.platform != "linux":  # Other systems do not enforce them.
        return ""
    import resource

    names = {resource.RLIMIT_AS: "address space (ulimit -v)", resource.RLIMIT_DATA: "data (ulimit -d)"}
    limits = {name: resource.getrlimit(kind)[0] for kind, name in names.items()}
    return " and ".join(
        f"{limit >> 20:,} MiB of {name}" for name, limit in limits.items() if limit != resource.RLIM_INFINITY
    )


@contextmanager
def report_memory_limit() -> Iterator[None]:
    """Under a memory limit, end any unexpected failure of the block with a message that names the limit.

    A native library that cannot allocate memory or start a thread may abort the process, which then prints nothing. So
    the message comes from a child process.
    """
    limits = _describe_limits()
    if not limits:
        yield
        return
    message = (
        f"Error: The command failed, probably for lack of memory: the process is limited to {limits}. Raise the limit."
    )
    watchdog = subprocess.Popen(
        ["/bin/sh", "-c", _WATCHDOG_SCRIPT, message], stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, process_group=0
    )

    def exit_with_report(error: BaseException | None) -> NoReturn:
        try:
            traceback.print_exception(error)
            watchdog.communicate()
        finally:
            os._exit(1)  # A library whose start failed may hang or crash when the interpreter exits.

    threading.excepthook = lambda failure: exit_with_report(failure.exc_value)  # Others would wait for that thread.
    _limit_reservations()
    try:
        yield
    except SystemExit, KeyboardInterrupt:
        watchdog.communicate(b"\n")
        raise
    except BaseException as error:  # A panic in a Rust library is not an `Exception`.
        exit_with_report(error)
    watchdog.communicate(b"\n")


def _limit_reservations() -> None:
    """Stop Arrow's allocator, and glibc's for each thread, from reserving memory that counts against the limit."""
    import ctypes

    os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_GLIBC_M_ARENA_MAX, 1)
