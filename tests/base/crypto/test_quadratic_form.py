import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from flower_base.crypto.bfv import MODULUS, PublicKey, SecretKey
from flower_base.crypto.encrypted_matmul import decrypt_product, load_query
from flower_base.crypto.quadratic_form import (
    ERROR_RANGE,
    SCALE,
    QuadraticForm,
    _multiply_masks,
    decrypt_errors,
    encrypt_probes,
    select_layout,
)

SECRET_KEY = SecretKey()
PUBLIC_KEY = PublicKey(SECRET_KEY.public_key)
MAX_NORM = int(ERROR_RANGE.stop**0.5 / SCALE)
EXTREME_PROBES = np.array([[MAX_NORM, 0], [0, MAX_NORM], [0, 0]])
ZERO_MEAN = np.zeros(2, int)


def query_form(form, mean, x, layout):
    blocks = [load_query(layout, "right", block) for block in encrypt_probes(SECRET_KEY, layout, x)]
    return list(form.evaluate_encrypted(PUBLIC_KEY, layout, mean, blocks, len(x)))


def compute_encrypted_errors(form, mean, x):
    layout = select_layout(len(x), len(form.matrix) + 1, x.shape[1])
    return decrypt_errors(SECRET_KEY, layout, np.square(x).sum(axis=1), query_form(form, mean, x, layout)).tolist()


@settings(max_examples=12)
@given(st.integers(1, 20), st.integers(1, 40), st.integers(40, 700), st.integers(0, 99))
def test_encrypted_errors_equal_plaintext_errors(probe_count, rank, column_count, seed):
    rng = np.random.default_rng(seed)
    form = QuadraticForm(np.rint(np.linalg.qr(rng.normal(size=(column_count, rank)))[0].T * SCALE))
    mean = rng.integers(-30, 30, column_count)
    x = rng.integers(-30, 30, (probe_count, column_count))
    centered = (x - mean).astype(object)
    expected = SCALE**2 * (centered**2).sum(axis=1) - ((centered @ form.matrix.astype(int).T) ** 2).sum(axis=1)
    assert compute_encrypted_errors(form, mean, x) == list(expected) == form.evaluate_plaintext(mean, x).tolist()


def test_zero_matrix_is_exact_at_upper_end_of_range():
    errors = compute_encrypted_errors(QuadraticForm(np.zeros((1, 2))), ZERO_MEAN, EXTREME_PROBES)
    assert errors == [(MAX_NORM * SCALE) ** 2, (MAX_NORM * SCALE) ** 2, 0]


def test_stretching_matrix_is_exact_at_lower_end_of_range():
    form = QuadraticForm(np.array([[SCALE + 15, 0]]))
    expected = form.evaluate_plaintext(ZERO_MEAN, EXTREME_PROBES)[0]
    assert compute_encrypted_errors(form, ZERO_MEAN, EXTREME_PROBES)[0] == expected < ERROR_RANGE.start * 0.8


def test_mask_product_is_exact_for_largest_operands():
    rng = np.random.default_rng(0)
    masks = MODULUS - rng.integers(1, 2**21, (2, 4000))
    matrix = SCALE + rng.integers(16, size=(4000, 2)) * [1, -1]
    assert _multiply_masks(masks, matrix).tolist() == (masks.astype(object) @ matrix).tolist()


class TestPartiallyFilledBlock:
    """Five probes that equal the mean, in a block with room for more."""

    layout = select_layout(16, 41, 64)

    @pytest.fixture(scope="class")
    @classmethod
    def replies(cls):
        form = QuadraticForm(np.eye(40, 64) * SCALE)
        return [query_form(form, np.ones(64, int), np.ones((5, 64), int), cls.layout) for _ in range(2)]

    def test_slots_are_uniform(self, replies):
        slots = np.concatenate([SECRET_KEY.decrypt(ciphertext) for ciphertext in replies[0][0]])
        assert np.histogram(slots, 4, (0, MODULUS))[0] / len(slots) == pytest.approx([0.25] * 4, abs=0.03)

    def test_products_are_masked_anew_in_each_reply(self, replies):
        first, second = (decrypt_product(SECRET_KEY, self.layout, "right", reply[0]) for reply in replies)
        assert not (first == second).any()

    def test_padding_decrypts_to_noise(self, replies):
        padding_count = self.layout.vector_count - 5
        errors = decrypt_errors(SECRET_KEY, self.layout, np.r_[[64] * 5, [0] * padding_count], replies[0])
        assert not errors[:5].any()
        assert len(set(errors[5:])) == padding_count > 1
