"""Secure aggregation with pairwise masks: the server learns the sum of the nodes' outputs, but none of its terms."""

import hmac
from collections.abc import Iterable

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

from flower_base.crypto.secure_channel import SecureChannel

_MASK_DOMAIN = b"mask"  # Domain separation. These bytes are part of the format, and must not change.
_FRACTION_BITS = 32
_MAX_MAGNITUDE = 2.0**52  # The sum over the maximum number of nodes must fit in 63 bits.
_RING_RADIUS = 4  # A node shares masks with this many nodes on each side of a ring, which keeps the total cost linear.


def mask_outputs(
    outputs: np.ndarray, exponent: int, channel: SecureChannel, nodes: list[str], query_id: bytes
) -> np.ndarray:
    """Return `outputs / 2**exponent` in fixed point, plus one mask per neighbor, which that neighbor subtracts.

    `query_id` must identify the queried rows and `nodes`, so that no mask is used for two different queries.
    """
    fixed_point = np.clip(np.ldexp(outputs, _FRACTION_BITS - exponent), -_MAX_MAGNITUDE, _MAX_MAGNITUDE)
    masked = np.rint(fixed_point).astype(np.int64).view(np.uint64)
    index = nodes.index(channel.name)
    neighbors = {nodes[(index + offset) % len(nodes)] for offset in range(-_RING_RADIUS, _RING_RADIUS + 1)}
    for peer in neighbors - {channel.name}:
        key = hmac.digest(channel.get_shared_key(peer), _MASK_DOMAIN + query_id, "sha256")
        cipher = Cipher(algorithms.AES(key), modes.CTR(bytes(16))).encryptor()
        mask = np.frombuffer(cipher.update(bytes(masked.nbytes)), "<u8").reshape(masked.shape)
        masked = masked + mask if channel.name < peer else masked - mask
    return masked


def sum_masked_outputs(masked_outputs: Iterable[np.ndarray], exponent: int) -> np.ndarray:
    """Return the sum of the outputs, given the result of `mask_outputs` from every queried node."""
    total = np.sum(list(masked_outputs), axis=0, dtype=np.uint64)
    return np.ldexp(total.view(np.int64).astype(np.float64), exponent - _FRACTION_BITS)
