import msgpack
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as numpy_st

from flower_base.errors import RemoteSafeError
from flower_base.protocol import serialization
from flower_base.protocol.serialization import PROTOCOL_VERSION, ProtocolMessage, decode, encode, unpack_message


class SampleMessage(ProtocolMessage):
    values: np.ndarray
    weight: float = 1.0
    blob: bytes = b""


ENCODED_SAMPLE = encode(SampleMessage(values=np.arange(6, dtype=np.float32).reshape(2, 3), blob=b"abc"))
ARBITRARY_VALUES = st.recursive(
    st.none() | st.integers(-(2**63), 2**63) | st.floats() | st.text() | st.binary(),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=8,
)


def pack_fields(fields, protocol_version=PROTOCOL_VERSION):
    return msgpack.packb([protocol_version, "SampleMessage", fields])


def assert_valid_or_rejected(data):
    try:
        message = decode(data, [SampleMessage])
    except RemoteSafeError:
        return
    assert np.isfinite(message.values).all()
    assert np.isfinite(message.weight)


@given(
    numpy_st.arrays(
        st.sampled_from(["?", "u1", "<i2", ">i4", "u8", "f2", ">f4", "f8"]),
        numpy_st.array_shapes(min_dims=0, min_side=0),
        elements={"allow_nan": False, "allow_infinity": False},
    )
)
def test_array_round_trip_preserves_dtype_shape_and_values(values):
    decoded = decode(encode(SampleMessage(values=values.T)), [SampleMessage]).values
    assert decoded.dtype.name == values.dtype.name
    assert decoded.shape == values.T.shape
    np.testing.assert_array_equal(decoded, values.T, strict=False)


@given(st.integers(0, len(ENCODED_SAMPLE)), st.integers(0, 8), st.binary(max_size=8))
def test_corrupted_bytes_are_valid_or_rejected(offset, length, replacement):
    assert_valid_or_rejected(ENCODED_SAMPLE[:offset] + replacement + ENCODED_SAMPLE[offset + length :])


@given(ARBITRARY_VALUES, ARBITRARY_VALUES, ARBITRARY_VALUES)
def test_well_formed_msgpack_with_arbitrary_content_is_valid_or_rejected(dtype, shape, other):
    for values in (other, {"\0array": other}, {"\0array": [dtype, shape, bytes(8)]}):
        assert_valid_or_rejected(pack_fields({"values": values, "weight": other}))
    assert_valid_or_rejected(msgpack.packb([dtype, shape, other]))


def test_encode_rejects_nan():
    with pytest.raises(RemoteSafeError, match="not finite"):
        encode(SampleMessage(values=np.array([np.nan])))


def test_decode_rejects_infinity():
    data = ENCODED_SAMPLE.replace(np.float32(5).tobytes(), np.float32("inf").tobytes())
    with pytest.raises(RemoteSafeError, match="not finite"):
        decode(data, [SampleMessage])


def test_decode_rejects_object_array():
    with pytest.raises(RemoteSafeError, match="malformed"):
        decode(pack_fields({"values": {"\0array": ["object", [1], bytes(8)]}}), [SampleMessage])


def test_decode_reports_other_protocol_version():
    with pytest.raises(RemoteSafeError, match=f"protocol version 1, but {PROTOCOL_VERSION} is expected"):
        decode(pack_fields({}, protocol_version=1), [SampleMessage])


def test_unpack_message_accepts_other_protocol_version_and_decodes_arrays():
    message = unpack_message(pack_fields({"other": {"\0array": ["uint8", [2], b"\1\2"]}}, protocol_version=1))
    assert (message.protocol_version, message.type_name) == (1, "SampleMessage")
    assert message.fields["other"].tolist() == [1, 2]


def test_encode_rejects_oversized_message(monkeypatch):
    monkeypatch.setattr(serialization, "MAX_MESSAGE_BYTES", len(ENCODED_SAMPLE) - 1)
    with pytest.raises(RemoteSafeError, match="over the limit"):
        encode(SampleMessage(values=np.zeros(100)))


def test_decode_rejects_oversized_message(monkeypatch):
    monkeypatch.setattr(serialization, "MAX_MESSAGE_BYTES", len(ENCODED_SAMPLE) - 1)
    with pytest.raises(RemoteSafeError, match="over the limit"):
        decode(ENCODED_SAMPLE, [SampleMessage])
