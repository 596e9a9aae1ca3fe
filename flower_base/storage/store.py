"""The store: named records of JSON and arrays, each written atomically as one safetensors file."""

import errno
import json
import re
import zlib
from collections.abc import Iterator, Mapping, MutableMapping
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from pydantic import BaseModel, ConfigDict, Field
from safetensors import SafetensorError

from flower_base.errors import RemoteSafeError, UserError
from flower_base.storage.atomic_write import delete_temporary_files, write_atomically
from flower_base.storage.locks import acquire_lock

FORMAT = 4

_FILE_SUFFIX = ".safetensors"
_RECORD_NAME_PATTERN = re.compile(r"[a-z0-9][a-z0-9._-]*")  # Lower case only, for case-insensitive file systems.
_HEADER_LENGTH_BYTES = 8  # A safetensors file starts with the length of its JSON header.
_MAX_WRITE_ATTEMPTS = 5


class StoredSchema(BaseModel):
    """Base class of the JSON that is stored or printed for users.

    Every field declares its key with `Field(alias=...)`, so renaming a field cannot change the format.
    """

    model_config = ConfigDict(validate_by_name=True, validate_by_alias=True, serialize_by_alias=True)


@dataclass(frozen=True)
class Record:
    """JSON values in `meta`, and numeric `arrays`."""

    meta: dict[str, Any] = field(default_factory=dict)
    arrays: dict[str, np.ndarray] = field(default_factory=dict)
    format_version: int = FORMAT  # The format that the record was read from. It is always written in the current one.

    def to_bytes(self, name: str = "state") -> bytes:
        """Serialize the record as a safetensors file, with `meta` and `name` in its header."""
        arrays = {key: np.asarray(array, order="C") for key, array in self.arrays.items()}
        meta = json.dumps(self.meta)
        header = {"format": str(FORMAT), "meta": meta, "crc32": _compute_checksum(meta, arrays), "name": name}
        try:
            return safetensors.numpy.save(arrays, header)
        except SafetensorError as error:
            if "header too large" not in str(error):
                raise
            raise RemoteSafeError(
                f"The record `{name}` has {len(meta) / 1e6:,.0f} MB of metadata, such as column names and categories, "
                "but a safetensors header holds at most 100 MB. Drop columns of long text, or use fewer columns."
            ) from None

    @classmethod
    def from_bytes(cls, data: bytes, name: str = "state") -> Record:
        """Deserialize the record `name`. Raise `RemoteSafeError` if it is damaged, renamed or of a later format."""
        damaged_error = RemoteSafeError(f"The stored record `{name}` is damaged. Restore it from a backup.")
        try:
            arrays = safetensors.numpy.load(data)
            header = _read_header(data)
            version = int(header["format"])
            is_intact = 1 <= version <= FORMAT and header["crc32"] == _compute_checksum(header["meta"], arrays)
            stored_name = header["name"] if version > 1 else name  # Format 1 has no name.
        except (SafetensorError, ValueError, KeyError, TypeError) as error:
            raise damaged_error from error
        if version > FORMAT:
            raise RemoteSafeError(
                f"The stored record `{name}` has format {version}, but this version reads formats up to {FORMAT}. "
                "Upgrade flower-onoc-dmlp."
            )
        if not is_intact:
            raise damaged_error
        if stored_name != name:
            raise RemoteSafeError(
                f"The stored file `{name}` holds another record than its name says. "
                "Restore the correct file from a backup."
            )
        return cls(json.loads(header["meta"]), arrays, version)


def _read_header(data: bytes) -> dict[str, str]:
    """Parse the header of a safetensors file. The library exposes it only for files on disk."""
    length = int.from_bytes(data[:_HEADER_LENGTH_BYTES], "little")
    return json.loads(data[_HEADER_LENGTH_BYTES : _HEADER_LENGTH_BYTES + length])["__metadata__"]


def _compute_checksum(meta: str, arrays: dict[str, np.ndarray]) -> str:
    crc = zlib.crc32(meta.encode())
    for key, array in sorted(arrays.items()):
        crc = zlib.crc32(f"{key}{array.dtype.name}{array.shape}".encode(), crc)
        crc = zlib.crc32(array.reshape(-1).view(np.uint8).data, crc)
    return f"{crc:08x}"


class Store:
    """Records by name. `location` is a directory, a mapping of serialized records, or None for a new mapping."""

    def __init__(self, location: str | Path | MutableMapping[str, Any] | None = None) -> None:
        self.directory: Path | None = None
        if isinstance(location, str | Path):
            self.directory = Path(location).expanduser()
            location = _DirectoryBackend(self.directory)
        self.serialized_records: MutableMapping[str, bytes] = {} if location is None else location

    @property
    def is_persistent(self) -> bool:
        """Whether the records outlive the process."""
        return self.directory is not None

    def list_names(self, prefix: str = "") -> list[str]:
        return sorted(name for name in self.serialized_records if name.startswith(prefix))

    def list_paths(self, prefix: str) -> list[Path]:
        """Return the files of the records whose names start with the glob `prefix`; none for an in-memory store."""
        return list(self.directory.glob(f"{prefix}*{_FILE_SUFFIX}")) if self.directory else []

    def __contains__(self, name: str) -> bool:
        return name in self.serialized_records

    def load(self, name: str) -> Record:
        """Read the record `name`, or raise `KeyError`."""
        return Record.from_bytes(self.serialized_records[name], name)

    def save(self, name: str, record: Record) -> None:
        """Write `record` atomically."""
        if not _RECORD_NAME_PATTERN.fullmatch(name):
            raise ValueError(f"`name` must consist of lower-case letters, digits and `._-`, but is {name!r}.")
        self.serialized_records[name] = record.to_bytes(name)

    def delete(self, name: str) -> None:
        """Remove the record `name`, if it exists."""
        if name in self:
            del self.serialized_records[name]

    def get_modified_time(self, name: str) -> datetime:
        """Return the modification time of a record's file, which dates a record that stores no date."""
        assert self.directory
        path = self.directory / f"{name}{_FILE_SUFFIX}"
        return datetime.fromtimestamp(path.stat().st_mtime, UTC)

    def acquire_lock(self, name: str, timeout: float = 0) -> AbstractContextManager[None]:
        """Hold the inter-process lock `name`. An in-memory store needs none."""
        return acquire_lock(self.directory, name, timeout) if self.directory else nullcontext()


class _DirectoryBackend(MutableMapping[str, bytes]):
    """Serialized records as files that only their owner can read.

    The first write creates the directory, and deletes the temporary files that killed processes left in it.
    """

    def __init__(self, directory: Path) -> None:
        if directory.exists() and not directory.is_dir():
            raise UserError(f"The store {directory} is a file. Pass a directory.")
        self._directory = directory
        self._has_written = False

    def _get_path(self, name: str) -> Path:
        if not _RECORD_NAME_PATTERN.fullmatch(name):
            raise KeyError(name)
        return self._directory / f"{name}{_FILE_SUFFIX}"

    def __getitem__(self, name: str) -> bytes:
        try:
            return self._get_path(name).read_bytes()
        except FileNotFoundError:
            raise KeyError(name) from None

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and bool(_RECORD_NAME_PATTERN.fullmatch(name)) and self._get_path(name).exists()

    def __setitem__(self, name: str, data: bytes) -> None:
        self._directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        if not self._has_written:
            self._has_written = True
            delete_temporary_files(self._directory, f"*{_FILE_SUFFIX}")
        for _ in range(_MAX_WRITE_ATTEMPTS - 1):
            with suppress(FileNotFoundError):  # Another process's first write has deleted the temporary file.
                return self._write_file(name, data)
        return self._write_file(name, data)

    def _write_file(self, name: str, data: bytes) -> None:
        with write_atomically(self._get_path(name)) as file:
            file.write(data)

    def __delitem__(self, name: str) -> None:
        self._get_path(name).unlink()

    def __iter__(self) -> Iterator[str]:
        names = (path.name.removesuffix(_FILE_SUFFIX) for path in self._directory.glob(f"*{_FILE_SUFFIX}"))
        return filter(_RECORD_NAME_PATTERN.fullmatch, names)

    def __len__(self) -> int:
        return sum(1 for _ in self)


def is_read_only_error(error: OSError) -> bool:
    """Return whether `error` means that writing is not permitted, as opposed to a failure such as a full disk."""
    return error.errno in (errno.EROFS, errno.EACCES, errno.EPERM)


@contextmanager
def suppress_read_only_errors() -> Iterator[None]:
    """Leave the block without an error if the store is read-only."""
    try:
        yield
    except OSError as error:
        if not is_read_only_error(error):
            raise


class ModelVersion(StoredSchema):
    """One stored model, as the `models` command lists it."""

    id: str = Field(alias="id")
    date: datetime | None = Field(alias="date")
    is_current: bool = Field(alias="current")
    parties: list[str] = Field(alias="parties")
    description: str = Field(alias="about")
    scores: dict[str, float] = Field(default={}, alias="scores")  # The validation metrics, if this store has them.
    # What the store has spent on the model's classes, if the model has differential privacy.
    epsilon: float | None = Field(default=None, alias="epsilon", exclude_if=lambda value: value is None)
    delta: float | None = Field(default=None, alias="delta", exclude_if=lambda value: value is None)


def select_model[T](models: Mapping[str, T], model_id: str) -> T:
    """Return `models[model_id]`, or raise a `UserError` that lists the available ids."""
    if model_id not in models:
        raise UserError(f"The store has no model {model_id!r}. It has: {', '.join(models) or 'none'}.")
    return models[model_id]
