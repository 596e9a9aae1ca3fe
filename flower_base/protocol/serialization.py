"""The wire format: typed messages of scalars, bytes and numeric arrays, serialized with MessagePack."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, ClassVar, NamedTuple

import msgpack
import numpy as np
from pydantic import BaseModel, ConfigDict

from flower_base.errors import RemoteSafeError
from flower_base.protocol.limits import MAX_MESSAGE_BYTES

PROTOCOL_VERSION = 6

_ARRAY_KEY = "\0array"  # Marks a map as an array. Stored messages contain it, so it must not change.
_DTYPES = {dtype.name: dtype.newbyteorder("<") for dtype in map(np.dtype, "?bhiqBHIQefd")}


class ProtocolMessage(BaseModel):
    """Base class of all messages. The fields are all that leaves the sender, and may not hold NaN or infinity.

    The class name identifies a message on the wire. Decoded arrays are read-only.
    """

    model_config = ConfigDict(frozen=True, extra="forbid", arbitrary_types_allowed=True, allow_inf_nan=False)

    audit_name: ClassVar[str] = "request"
    """The `message` value of this request in a node's audit log. Users filter on it, so it must not change."""


class RawMessage(NamedTuple):
    """A deserialized message whose protocol version, type and fields have not been validated."""

    protocol_version: int
    type_name: str
    fields: dict[str, Any]


def encode(message: ProtocolMessage) -> bytes:
    """Serialize `message`."""
    raw_message = RawMessage(PROTOCOL_VERSION, type(message).__name__, message.model_dump())
    data: bytes = msgpack.packb(raw_message, default=_pack_array)
    _check_size(data)
    return data


def decode[P: ProtocolMessage](data: bytes, message_types: Iterable[type[P]]) -> P:
    """Deserialize and validate a message of one of `message_types`, or raise `RemoteSafeError`."""
    protocol_version, type_name, fields = unpack_message(data)
    if protocol_version != PROTOCOL_VERSION:
        raise RemoteSafeError(
            f"A message has protocol version {protocol_version}, but {PROTOCOL_VERSION} is expected. "
            "Install the same version of flower-onoc-dmlp everywhere."
        )
    types_by_name = {message_type.__name__: message_type for message_type in message_types}
    with _convert_decoding_errors():
        return types_by_name[type_name].model_validate(fields)


def unpack_message(data: bytes) -> RawMessage:
    """Deserialize a message of any protocol version and type, such as a stored one, or raise `RemoteSafeError`."""
    _check_size(data)
    with _convert_decoding_errors():
        protocol_version, type_name, fields = msgpack.unpackb(data, object_hook=_unpack_array)
        return RawMessage(int(protocol_version), type_name, fields)


def has_type(data: bytes, message_type: type[ProtocolMessage]) -> bool:
    """Return whether `data` is a message of `message_type`, without decoding its fields."""
    message_without_fields = msgpack.packb([PROTOCOL_VERSION, message_type.__name__, None])
    return data.startswith(message_without_fields.removesuffix(msgpack.packb(None)))


@contextmanager
def _convert_decoding_errors() -> Iterator[None]:
    """Replace the parsers' errors, which may quote the message's values."""
    try:
        yield
    except RemoteSafeError:
        raise
    except (ValueError, TypeError, KeyError, OverflowError, msgpack.UnpackException) as error:
        raise RemoteSafeError(
            "A message is malformed or unexpected. Check that both ends run the same method and version."
        ) from error


def _check_size(data: bytes) -> None:
    if len(data) > MAX_MESSAGE_BYTES:
        raise RemoteSafeError(
            f"A message of {len(data) >> 20} MiB is over the limit of {MAX_MESSAGE_BYTES >> 20} MiB. "
            "Use fewer rows or smaller batches."
        )


def _check_finite(array: np.ndarray) -> None:
    if array.dtype.kind == "f" and not np.isfinite(array).all():
        raise RemoteSafeError("A message holds values that are not finite. Check the data for NaN and infinity.")


def _pack_array(array: np.ndarray) -> dict[str, Any]:
    dtype = _DTYPES[array.dtype.name]
    _check_finite(array)
    buffer = np.ascontiguousarray(array, dtype).reshape(-1).view(np.uint8).data
    return {_ARRAY_KEY: [dtype.name, array.shape, buffer]}


def _unpack_array(fields: dict[str, Any]) -> np.ndarray | dict[str, Any]:
    if _ARRAY_KEY not in fields:
        return fields
    dtype_name, shape, buffer = fields[_ARRAY_KEY]
    array = np.frombuffer(buffer, _DTYPES[dtype_name]).reshape(shape)
    _check_finite(array)
    return array
