"""Errors that a user can fix, and functions that format them. Each message gives the cause and a remedy."""

import errno
import importlib
import os
from collections.abc import Iterable
from types import ModuleType

_RESOURCE_ERRNOS = {errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EMFILE, errno.ENFILE, errno.ENOMEM}


class UserError(ValueError):
    """An error that is shown only to the user of this process, so it may quote paths and data values."""


class RemoteSafeError(UserError):
    """An error that quotes no path or data value, so a node may send it to the server."""


class TemporaryDirectoryError(OSError):
    """A temporary file cannot be written. The message has no path, so a node may send it to the server."""

    def __str__(self) -> str:
        return "The temporary directory is full or not writable. Free space in it, or set TMPDIR to another."


def describe_resource_error(error: BaseException | None) -> str:
    """Describe, without a path, any lack of memory, disk space or file descriptors that caused `error`."""
    while error:
        if isinstance(error, TemporaryDirectoryError):
            return str(error)
        if isinstance(error, MemoryError):
            return "Out of memory. Allow the process more memory, or use fewer rows."
        if isinstance(error, OSError) and error.errno in _RESOURCE_ERRNOS:
            return f"{os.strerror(error.errno)}. Free that resource, or raise its limit."
        error = error.__cause__ or error.__context__
    return ""


def format_bullet_list(headline: str, problems: Iterable[str]) -> str:
    """Return `headline`, followed by one line for each of `problems`."""
    return "\n".join([headline, *(f"  - {problem}" for problem in problems)])


def replace_control_characters(text: str) -> str:
    """Replace each non-printable character except newline with a space, to prevent terminal escape injection."""
    return "".join(character if character.isprintable() or character == "\n" else " " for character in text)


def import_optional_dependency(module: str, extra: str) -> ModuleType:
    """Import `module`, or raise an error with the command that installs the package extra `extra`."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise RemoteSafeError(
            f"This feature needs `{module}`, which is not installed. "
            f'In a clone of flower-onoc-dmlp, run: pip install ".[{extra}]"'
        ) from error


def to_unique_dict[T](pairs: Iterable[tuple[str, T]]) -> dict[str, T]:
    """Convert `pairs` to a dict. Raise `UserError` if a key has two different values."""
    result: dict[str, T] = {}
    for key, value in pairs:
        previous_value = result.setdefault(key, value)
        if previous_value != value:
            raise UserError(f"{key!r} is given as {previous_value} and as {value}. Give it once.")
    return result
