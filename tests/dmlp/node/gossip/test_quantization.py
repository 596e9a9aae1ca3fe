"""The quantization of the vectors that peers exchange."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from flower_base.errors import RemoteSafeError
from flower_dmlp.config import DmlpConfig
from flower_dmlp.node.gossip.quantization import Quantizer


@settings(derandomize=True, deadline=None, max_examples=50)
@given(st.lists(st.floats(-60, 60, width=32), min_size=1, max_size=20))
def test_eight_bit_error_is_at_most_two_percent(logits):
    values = np.array([logits], np.float32)
    quantizer = Quantizer(8, values.shape)
    vector = quantizer.encode(values)
    assert vector.nbytes == len(logits)
    assert np.all(np.abs(quantizer.decode(vector) - values) <= 0.02 * np.hypot(1, values))


def test_four_bits_pack_two_values_per_byte_with_odd_row_count():
    values = np.array([[-8, 0, 8], [100, 0.4, -0.4]], np.float32)
    quantizer = Quantizer(4, values.shape)
    vector = quantizer.encode(values)
    assert vector.nbytes == 4
    np.testing.assert_allclose(quantizer.decode(vector), values.clip(-8, 8), atol=0.01)


@pytest.mark.parametrize("bits", [8, 16, 32])
def test_huge_values_are_clipped_with_their_sign(bits):
    quantizer = Quantizer(bits, (1, 2))
    negative, positive = quantizer.decode(quantizer.encode(np.array([[-1e30, 1e30]], np.float32)))[0]
    assert -1001 < negative < -60
    assert 60 < positive < 1001


@pytest.mark.parametrize("vector", [np.zeros((1, 3), np.float16), np.zeros((1, 2), np.float32)])
def test_decode_rejects_wrong_shape_or_dtype(vector):
    with pytest.raises(RemoteSafeError, match=r"must be float16 \(1, 2\), but is"):
        Quantizer(16, (1, 2)).decode(vector)


@pytest.mark.parametrize("value", [np.nan, 60_000])
def test_decode_rejects_value_out_of_range(value):
    with pytest.raises(RemoteSafeError, match="out of range"):
        Quantizer(16, (1, 2)).decode(np.array([[0, value]], np.float16))


def test_vector_bits_is_parsed_from_text():
    assert DmlpConfig.parse({"vector-bits": "16"}).vector_bits == 16
