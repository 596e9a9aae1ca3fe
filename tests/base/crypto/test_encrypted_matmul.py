import math
import secrets
import tempfile
from compression import zstd

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from flower_base.crypto import bfv, encrypted_matmul
from flower_base.crypto.bfv import MODULUS, SLOT_COUNT, PublicKey, SecretKey
from flower_base.crypto.encrypted_matmul import (
    PlaintextMatrix,
    TileLayout,
    decrypt_product,
    derive_row_masks,
    encrypt_vectors,
    quantize_vectors,
    to_signed,
)
from flower_base.errors import RemoteSafeError, TemporaryDirectoryError
from flower_dmlp.node.encrypted.whitening import MAX_CATEGORY_FEATURES
from flower_dmlp.preprocessing.basis_expansion import MAX_WHITENED_DIMENSIONS

SECRET_KEY = SecretKey()
PUBLIC_KEY = PublicKey(SECRET_KEY.public_key)
ROW_SECRETS = np.random.default_rng(0).integers(256, size=(2000, 16), dtype=np.uint8)


def multiply_encrypted(matrix, right, left, row_masks=None, *, use_cache=False):
    """Return M v for the vectors `right` and Mᵀ u for the vectors `left`, and check the ciphertexts' sizes."""
    layout = TileLayout.from_shape(len(right), *matrix.shape)
    vectors = {"right": right, "left": left}
    queries = {side: encrypt_vectors(SECRET_KEY, layout, side, vectors[side]) for side in vectors}
    if row_masks is None:
        row_masks = np.zeros((len(right), len(matrix)), int)
    replies = PlaintextMatrix(matrix, layout, cache_tiles=use_cache).multiply(PUBLIC_KEY, queries, row_masks)
    assert {len(ciphertext) for query in queries.values() for ciphertext in query} <= {bfv.QUERY_CIPHERTEXT_BYTES}
    assert {len(ciphertext) for reply in replies.values() for ciphertext in reply} <= {bfv.REPLY_CIPHERTEXT_BYTES}
    return [decrypt_product(SECRET_KEY, layout, side, replies[side]) for side in vectors]


@settings(max_examples=25)
@given(st.integers(1, 5), st.integers(0, 700), st.integers(0, 40), st.booleans(), st.integers(0, 99))
def test_encrypted_product_equals_plaintext_product(vector_count, row_count, column_count, use_cache, seed):
    rng = np.random.default_rng(seed)
    matrix = rng.integers(-(2**15), 2**15, (row_count, column_count), np.int16)
    matrix[: row_count // 2] *= seed % 2  # Even seeds give all-zero tiles.
    right = rng.integers(-9999, 9999, (vector_count, column_count))
    left = rng.integers(-9999, 9999, (vector_count, row_count))
    right_product, left_product = multiply_encrypted(matrix, right, left, use_cache=use_cache)
    np.testing.assert_array_equal(right_product, right @ matrix.T.astype(int))
    np.testing.assert_array_equal(left_product, left @ matrix.astype(int))


def test_zero_matrix_gives_complete_replies():
    matrix = np.zeros((9000, 3), np.int16)
    right_product, left_product = multiply_encrypted(matrix, np.ones((1, 3), int), np.ones((1, 9000), int))
    np.testing.assert_array_equal(right_product, np.zeros((1, 9000), np.int64), strict=True)
    np.testing.assert_array_equal(left_product, np.zeros((1, 3), np.int64), strict=True)


def test_product_is_exact_at_half_modulus():
    extremes = np.array([[MODULUS // 2], [-(MODULUS // 2)]])
    for product in multiply_encrypted(np.ones((1, 1), np.int16), extremes, extremes):
        assert product.tolist() == extremes.tolist()


def test_product_is_exact_at_cauchy_schwarz_bound():
    max_entry = 2**15 - 1
    row_signs = np.random.default_rng(0).choice([-1, 1], 3000)
    column_signs = np.resize([1, -1, -1], 256)
    matrix = (np.outer(row_signs, column_signs) * max_entry).astype(np.int16)
    left, _ = quantize_vectors(row_signs[None] * 1e-3, max_entry * len(row_signs) ** 0.5)
    right, _ = quantize_vectors(column_signs[None] * 1e-3, max_entry * len(column_signs) ** 0.5)
    right_product, left_product = multiply_encrypted(matrix, right, left)
    np.testing.assert_array_equal(right_product, right @ matrix.T.astype(int))
    np.testing.assert_array_equal(left_product, left @ matrix.astype(int))
    assert abs(left_product).min() > 0.99 * MODULUS / 4


@given(st.integers(1, 2000), st.floats(1, 1e12), st.integers(0, 99))
def test_quantized_vectors_cannot_overflow_modulus(size, max_operand_norm, seed):
    vectors = np.random.default_rng(seed).normal(size=(2, size)) * [[1e-9], [0]]
    quantized, _ = quantize_vectors(vectors, max_operand_norm)
    assert (np.linalg.norm(quantized, axis=1) * max_operand_norm < MODULUS / 2).all()


def test_noise_budget_keeps_40_bits_after_longest_sum():
    """The longest sums are those of a passive party with the most features that its row count allows."""
    max_feature_count = MAX_WHITENED_DIMENSIONS + MAX_CATEGORY_FEATURES
    shapes = [(100, 2**20 // 100, max_feature_count), (4, 2**18, 1024)]
    layouts = [TileLayout.from_shape(*shape) for shape in shapes]
    max_product_count = max(max(layout.grid_shape) for layout in layouts)
    rng = np.random.default_rng(0)
    total = None
    for _ in range(max_product_count):
        query = bfv.load_ciphertext(SECRET_KEY.encrypt(rng.integers(-(2**38), 2**38, SLOT_COUNT)))
        total = bfv.add_product(total, query, bfv.encode_factor(rng.integers(-(2**15), 2**15, SLOT_COUNT)))
    reply = PUBLIC_KEY.encrypt_reply(total, np.zeros(SLOT_COUNT, int))  # Also takes `total` out of NTT form.
    get_noise_budget = SECRET_KEY._decryptor.invariant_noise_budget
    assert get_noise_budget(total) - math.log2(2 ** bfv.PRIME_BITS[0] / MODULUS) - 13 >= 40
    switched = bfv._deserialize(bfv.seal.Ciphertext, reply)
    assert switched.coeff_modulus_size() == 1
    assert get_noise_budget(switched) >= 1


def test_reply_slots_are_fresh_and_uniform():
    layout = TileLayout(1, 512, 16, 16)
    matrix = PlaintextMatrix(np.arange(SLOT_COUNT, dtype=np.int16).reshape(512, 16), layout)
    queries = {"right": encrypt_vectors(SECRET_KEY, layout, "right", np.ones((1, 16), int))}
    replies = [matrix.multiply(PUBLIC_KEY, queries, np.zeros((1, 512), int))["right"] for _ in range(2)]
    first, second = (SECRET_KEY.decrypt(reply[0]).reshape(512, 16) for reply in replies)
    assert not (first == second).any()
    for slots in (first, first[:, 0], first[:, 1:].sum(axis=1) % MODULUS):
        assert np.histogram(slots, 4, (0, MODULUS))[0].min() > 0.15 * slots.size


def test_masked_product_is_uniform_until_row_masks_are_subtracted():
    matrix = np.full((2000, 1), 7, np.int16)
    row_masks = derive_row_masks(ROW_SECRETS, b"nonce", 2)
    masked, _ = multiply_encrypted(matrix, np.array([[1], [2]]), np.zeros((2, 2000), int), row_masks)
    assert np.histogram(masked, 4, (-MODULUS / 2, MODULUS / 2))[0].min() > 850
    assert (to_signed(masked - derive_row_masks(ROW_SECRETS, b"nonce", 2)).T == [7, 14]).all()


def test_row_masks_differ_between_nonces_and_vectors():
    row_masks = derive_row_masks(ROW_SECRETS, b"nonce", 2)
    assert not (row_masks == derive_row_masks(ROW_SECRETS, b"other", 2)).any()
    assert not (row_masks[0] == row_masks[1]).any()


def test_only_the_same_secret_key_decrypts():
    values = np.arange(SLOT_COUNT)
    reply = PUBLIC_KEY.encrypt_reply(None, values)
    assert (SecretKey(SECRET_KEY.serialized).decrypt(reply) == values).all()
    assert not (SecretKey().decrypt(reply) == values).any()


@pytest.mark.parametrize(
    "query", [[], [b"invalid"], [SECRET_KEY.encrypt(np.ones(1, int))[:999]]], ids=["empty", "invalid", "truncated"]
)
def test_multiply_rejects_malformed_query(query):
    matrix = PlaintextMatrix(np.ones((1, 1), np.int16), TileLayout.from_shape(1, 1, 1))
    with pytest.raises(RemoteSafeError, match="version"):
        matrix.multiply(PUBLIC_KEY, {"right": query}, np.zeros((1, 1), int))


def test_zero_public_key_is_rejected():
    key = SECRET_KEY.public_key
    body = zstd.decompress(key[16 : int.from_bytes(key[8:16], "little")])
    coefficient_bytes = 2 * len(bfv.PRIME_BITS) * SLOT_COUNT * 8
    uncompressed_header = key[:5] + b"\0" + key[6:8] + (16 + len(body)).to_bytes(8, "little")
    with pytest.raises(RemoteSafeError, match="public key is malformed"):
        bfv.PublicKey(uncompressed_header + body[:-coefficient_bytes] + bytes(coefficient_bytes))


def test_reply_is_rerandomized():
    query = SECRET_KEY.encrypt(np.arange(SLOT_COUNT))
    factor = bfv.encode_factor(np.arange(SLOT_COUNT))
    totals = [bfv.add_product(None, bfv.load_ciphertext(query), factor) for _ in range(2)]
    replies = [PUBLIC_KEY.encrypt_reply(total, np.ones(SLOT_COUNT, int)) for total in totals]
    first, second = (np.frombuffer(reply, np.uint8) for reply in replies)
    assert (first != second)[100_000:110_000].mean() > 0.5  # This range lies in the half that holds no message.


def test_replies_use_the_current_public_key():
    values = np.arange(SLOT_COUNT)
    for key in (SECRET_KEY, SecretKey(), SECRET_KEY):
        assert (key.decrypt(PublicKey(key.public_key).encrypt_reply(None, values)) == values).all()


def test_unusable_temporary_directory_is_not_reported_as_malformed_ciphertext(monkeypatch, tmp_path):
    query = SECRET_KEY.encrypt(np.ones(1, int))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "absent"))
    with pytest.raises(TemporaryDirectoryError):
        bfv.load_ciphertext(query)
    with pytest.raises(TemporaryDirectoryError):
        SECRET_KEY.encrypt(np.ones(1, int))


def test_slot_masks_come_from_system_randomness_by_rejection_sampling(monkeypatch):
    draws = iter([np.array([MODULUS, 11, 2**40 - 1, 22 + 2**50]), np.array([33, 44, 55, 66])])
    monkeypatch.setattr(secrets, "token_bytes", lambda count: next(draws).tobytes())
    masks = encrypted_matmul._sample_slot_masks((1, 1, 4), 2, np.array([[100]]))
    assert masks.ravel().tolist() == [1, 22, 33, 44]


def test_secret_key_is_never_written_to_a_file(monkeypatch):
    monkeypatch.setattr(bfv, "TemporaryDirectory", None)
    monkeypatch.setattr(bfv, "NamedTemporaryFile", None)
    assert SecretKey(SecretKey().serialized).serialized != SECRET_KEY.serialized
