"""Private set intersection by an oblivious PRF, which also gives the querier the index of each matching id.

The responder has a key k. The PRF value of an id is the SHA-256 digest of H(id)ᵏ and the id, where H hashes onto
Curve25519. The querier sends H(id)ᵃ, receives H(id)ᵃᵏ, and removes a. It thus learns the PRF values of its own ids and
of no others, and the responder learns only their count.

The first half of a PRF value is its tag, and the responder sends the sorted tags of its rows. The second half is the
row's secret, which seeds `encrypted_matmul.derive_row_masks`.
"""

import hashlib
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import gmpy2
import numpy as np
from nacl.bindings import crypto_scalarmult
from nacl.exceptions import RuntimeError as SodiumError

from flower_base.errors import RemoteSafeError
from flower_base.protocol.progress import track_progress

# Domain separation. These bytes are part of the format, and must not change.
_HASH_TO_CURVE_DOMAIN = b"intersection point %d "
_PRF_VALUE_DOMAIN = b"intersection value "

_FIELD_PRIME = gmpy2.mpz(2**255 - 19)
_GROUP_ORDER = 2**252 + 27742317777372353535851937790883648493
_TAG_BYTES = 16
_CHUNK_SIZE = 1024  # Ids per thread task: enough to amortize the scheduling, and few enough for progress reports.
_MAX_THREADS = 8


def blind_ids(ids: Sequence[str], secret: bytes) -> np.ndarray:
    """Return the querier's request: H(id)ᵃ for each of its `ids`, which must be distinct. `secret` is a."""
    return _map_in_parallel(lambda index: _multiply_point(secret, _hash_to_curve(ids[index])), len(ids))


def evaluate_blinded_ids(blinded_ids: np.ndarray, key: bytes) -> np.ndarray:
    """Return the responder's reply: each of `blinded_ids` to the power k. `key` is k."""
    _check_points(blinded_ids, len(blinded_ids))
    return _map_in_parallel(lambda index: _multiply_point(key, blinded_ids[index].tobytes()), len(blinded_ids))


def unblind_ids(ids: Sequence[str], points: np.ndarray, secret: bytes) -> np.ndarray:
    """Return the PRF values (ids, 32) of the querier's `ids`, given the `points` that the responder returned."""
    _check_points(points, len(ids))
    inverse = _invert_scalar(secret)
    return _map_in_parallel(lambda index: _compute_prf_value(ids[index], points[index].tobytes(), inverse), len(ids))


def evaluate_local_ids(ids: Sequence[str], key: bytes) -> tuple[np.ndarray, np.ndarray]:
    """Return the PRF values of the responder's `ids`, sorted by tag, and the index of each in `ids`."""
    values = _map_in_parallel(lambda index: _compute_prf_value(ids[index], _hash_to_curve(ids[index]), key), len(ids))
    order = np.argsort(_to_byte_strings(get_tags(values)))
    return values[order], order


def get_tags(prf_values: np.ndarray) -> np.ndarray:
    """Return the half of each PRF value that may be sent."""
    return prf_values[:, :_TAG_BYTES]


def get_row_secrets(prf_values: np.ndarray) -> np.ndarray:
    """Return the half of each PRF value that must remain secret."""
    return prf_values[:, _TAG_BYTES:]


def find_matches(prf_values: np.ndarray, sorted_tags: np.ndarray) -> np.ndarray:
    """Return the index of each of the querier's `prf_values` in the responder's `sorted_tags`, or -1 if absent."""
    if not len(sorted_tags):
        return np.full(len(prf_values), -1)
    querier_tags = _to_byte_strings(get_tags(prf_values))
    responder_tags = _to_byte_strings(sorted_tags)
    indices = np.searchsorted(responder_tags, querier_tags).clip(max=len(responder_tags) - 1)
    is_match = responder_tags[indices] == querier_tags
    return np.where(is_match, indices, -1)


def _hash_to_curve(id_: str) -> bytes:
    """Return the first hash of `id_` that is the u coordinate of a point on v² = u³ + 486662 u² + u.

    X25519 also accepts the other half of all u, which lie on the twist and remain there when blinded. Allowing them
    would leak one bit of each hash.
    """
    encoded_id = id_.encode(errors="surrogatepass")
    for attempt in count():
        digest = hashlib.sha256(_HASH_TO_CURVE_DOMAIN % attempt + encoded_id).digest()
        u = gmpy2.mpz(int.from_bytes(digest, "little") % 2**255)  # X25519 ignores the top bit.
        if gmpy2.jacobi(u * (u * (u + 486662) + 1), _FIELD_PRIME) == 1:
            break
    return digest


def _multiply_point(scalar: bytes, point: bytes) -> bytes:
    try:
        return crypto_scalarmult(scalar, point)
    except SodiumError:
        raise RemoteSafeError(
            "A peer's blinded ids include a low-order curve point, such as zero, which no id maps to. "
            "Check its version."
        ) from None


def _compute_prf_value(id_: str, point: bytes, scalar: bytes) -> bytes:
    encoded_id = id_.encode(errors="surrogatepass")
    return hashlib.sha256(_PRF_VALUE_DOMAIN + _multiply_point(scalar, point) + encoded_id).digest()


def _invert_scalar(secret: bytes) -> bytes:
    """Return the scalar that undoes a multiplication by `secret`.

    X25519 clamps every scalar to a multiple of 8 between 2²⁵⁴ and 2²⁵⁵. It cannot distinguish z from −z, and one of the
    two, times 8, is in that range except with probability 2⁻¹²⁶.
    """
    scalar = int.from_bytes(secret, "little") & (2**254 - 8) | 2**254
    z = pow(8 * scalar, -1, _GROUP_ORDER)
    return (8 * max(z, _GROUP_ORDER - z)).to_bytes(32, "little")


def _map_in_parallel(compute_row: Callable[[int], bytes], row_count: int) -> np.ndarray:
    """Return `compute_row(index)` for each index as a (row_count, 32) array. libsodium releases the GIL."""

    def compute_chunk(start: int) -> bytes:
        return b"".join(map(compute_row, range(start, min(start + _CHUNK_SIZE, row_count))))

    if row_count <= _CHUNK_SIZE:
        data = compute_chunk(0)
    else:
        starts = range(0, row_count, _CHUNK_SIZE)
        pool = ThreadPoolExecutor(min(os.process_cpu_count() or 1, _MAX_THREADS))
        try:
            data = b"".join(track_progress(pool.map(compute_chunk, starts), "Matching ids", len(starts)))
        finally:
            pool.shutdown(cancel_futures=True)
    return np.frombuffer(data, np.uint8).reshape(row_count, 32)


def _check_points(points: np.ndarray, expected_count: int) -> None:
    if points.shape != (expected_count, 32) or points.dtype != np.uint8:
        raise RemoteSafeError(
            f"A peer's blinded ids must be uint8 of shape ({expected_count}, 32), but are {points.dtype} of shape "
            f"{points.shape}. Check its version."
        )


def _to_byte_strings(tags: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(tags).view(f"S{_TAG_BYTES}")[:, 0]
