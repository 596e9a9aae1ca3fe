"""Importing the user's code by module:name, reloading it after an edit, and reporting its errors."""

import importlib
import os
import pkgutil
import secrets
import sys
import sysconfig
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import cache_from_source
from pathlib import Path
from typing import Any

from flower_base.cli.command import PACKAGES
from flower_base.errors import UserError

_LIBRARY_DIRECTORIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
_PROJECT_DIRECTORIES = tuple(f"{Path(__file__).parents[1] / package}{os.sep}" for package in PACKAGES)
# By module name: the source, at import time, of that module and of the user modules that it imported.
_imported_sources: dict[str, dict[Path, bytes]] = {}


def import_user_object(name: str, description: str, usage: str) -> Any:
    """Import `name` from the installed packages or the working directory, reloading it if a source file changed.

    `description` and `usage` are for error messages: what `name` refers to, and its expected form.
    """
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    module = name.partition(":")[0]
    _unload_if_modified(module)
    previous_modules = set(sys.modules)
    with translate_user_errors(f"Importing {description} {name}"):
        try:
            result = pkgutil.resolve_name(name)
        except (ImportError, AttributeError, ValueError) as error:
            if _format_user_location(error):
                raise
            raise UserError(f"{description} {name} was not found: {error}. Write {usage}.") from error
    if module not in _imported_sources or module not in previous_modules:
        new_modules = (new for new in set(sys.modules) - previous_modules if new.split(".")[0] not in PACKAGES)
        paths = [path for path in map(_get_module_path, new_modules) if not str(path).startswith(_LIBRARY_DIRECTORIES)]
        _imported_sources[module] = {path: path.read_bytes() for path in [_get_module_path(module), *paths] if path}
    return result


def get_imported_sources(name: str) -> list[bytes]:
    """Return the source that was imported for `name`, or a random value if it has no file, as in a notebook."""
    return sorted(_imported_sources.get(name.partition(":")[0], {}).values()) or [secrets.token_bytes()]


@contextmanager
def translate_user_errors(subject: str) -> Iterator[None]:
    """Convert any exception from the user's code to a `UserError` that names `subject`, the file and the line."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        location = _format_user_location(error)
        raise UserError(f"{subject} failed{location}: {type(error).__name__}: {error}. Fix that code.") from error


def _format_user_location(error: Exception) -> str:
    """Describe the innermost traceback frame in the user's code. Return "" if there is none."""
    ignored_prefixes = (*_LIBRARY_DIRECTORIES, *_PROJECT_DIRECTORIES, "<")
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        if not frame.filename.startswith(ignored_prefixes):
            return f" at line {frame.lineno} of {Path(frame.filename).name}"
    return ""


def _get_module_path(module: str) -> Path | None:
    # Reading `__dict__` does not trigger the `__getattr__` of a lazy module.
    filename = getattr(sys.modules.get(module), "__dict__", {}).get("__file__")
    return Path(filename) if filename and Path(filename).is_file() else None


def _unload_if_modified(module: str) -> None:
    sources = _imported_sources.get(module, {})
    if module == "__main__" or all(path.is_file() and path.read_bytes() == code for path, code in sources.items()):
        return
    for name in [name for name in list(sys.modules) if _get_module_path(name) in sources]:
        del sys.modules[name]
    for path in sources:  # The bytecode cache misses an edit of equal size within the same second.
        Path(cache_from_source(str(path))).unlink(missing_ok=True)
    importlib.invalidate_caches()
