"""Gaussian noise that cannot be predicted without a secret, and that is the same whenever its context is."""

import hashlib
from collections.abc import Iterable

import msgpack
import numpy as np

_SAMPLE_BYTES = 8  # Two uniform 32-bit integers, for the Box-Muller transform.


def derive_noise(secret: bytes, context: tuple[object, ...], shape: tuple[int, int], rows: np.ndarray) -> np.ndarray:
    """Return the `rows` of a standard normal matrix of `shape`, which is pseudorandom for each `context`."""
    stream = hashlib.shake_256(msgpack.packb([secret, context])).digest(_SAMPLE_BYTES * shape[0] * shape[1])
    return _to_gaussian(np.frombuffer(stream, "<u4").reshape(*shape, 2)[rows])


def derive_row_noise(secret: bytes, row_contexts: Iterable[tuple[object, ...]], column_count: int) -> np.ndarray:
    """Return (rows, `column_count`) standard normal values. Each row depends only on `secret` and its own context."""
    stream = b"".join(
        hashlib.shake_256(msgpack.packb([secret, context])).digest(_SAMPLE_BYTES * column_count)
        for context in row_contexts
    )
    return _to_gaussian(np.frombuffer(stream, "<u4").reshape(-1, column_count, 2))


def _to_gaussian(integer_pairs: np.ndarray) -> np.ndarray:
    uniform = (integer_pairs + 0.5) / 2**32
    return np.asarray(np.sqrt(-2 * np.log(uniform[..., 0])) * np.cos(2 * np.pi * uniform[..., 1]))
