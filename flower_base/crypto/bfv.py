"""A wrapper of Microsoft SEAL's BFV homomorphic encryption, with fixed parameters, for arrays and bytes.

A ciphertext holds 8,192 integers modulo a 40-bit prime, at 128-bit security. SEAL draws keys and noise from the
operating system.
"""

from functools import cache, cached_property, lru_cache
from pathlib import Path
from tempfile import NamedTemporaryFile, TemporaryDirectory
from typing import Any

import numpy as np
import tenseal
from tenseal import sealapi as seal

from flower_base.errors import RemoteSafeError, TemporaryDirectoryError

# SEAL's Python binding has no type stubs.
type Ciphertext = Any
type Plaintext = Any

SLOT_COUNT = 8192
MODULUS: int = seal.PlainModulus.Batching(SLOT_COUNT, 40).value()
# Only keys have the last prime. Replies are modulus-switched down to the first prime, which must be at least 10 bits
# larger than MODULUS, or they cannot be decrypted.
PRIME_BITS = (50, 60, 60, 30)

# SEAL compresses its output, so sizes vary randomly. With padding, a message's size depends only on its counts.
QUERY_CIPHERTEXT_BYTES = 193_000
REPLY_CIPHERTEXT_BYTES = 120_000
_PUBLIC_KEY_BYTES = 470_000
_HEADER_SIZE_FIELD = slice(8, 16)  # The total size of a serialized object, in its `SEALHeader`.


def _create_context(primes: list[Any]) -> Any:
    parameters = seal.EncryptionParameters(seal.SCHEME_TYPE.BFV)
    parameters.set_poly_modulus_degree(SLOT_COUNT)
    parameters.set_coeff_modulus(primes)
    parameters.set_plain_modulus(MODULUS)
    expand_modulus_chain = True  # The binding accepts no keyword arguments.
    return seal.SEALContext(parameters, expand_modulus_chain, seal.SEC_LEVEL_TYPE.TC128)


class _Scheme:
    def __init__(self) -> None:
        primes = seal.CoeffModulus.Create(SLOT_COUNT, list(PRIME_BITS))
        self.context = _create_context(primes)
        self.reply_context = _create_context(primes[:-1])
        self.encoder = seal.BatchEncoder(self.context)
        self.evaluator = seal.Evaluator(self.context)


_get_scheme = cache(_Scheme)


class SecretKey:
    """The querier's key, which encrypts queries and decrypts replies. It is new unless `serialized` is given."""

    def __init__(self, serialized: bytes | None = None) -> None:
        # A TenSEAL context is the only way to serialize the key without writing it to a file.
        if serialized:
            key_context = tenseal.context_from(serialized, n_threads=1)
        else:
            parameters = tenseal.SCHEME_TYPE.BFV, SLOT_COUNT, MODULUS, list(PRIME_BITS)
            key_context = tenseal.context(*parameters, tenseal.ENCRYPTION_TYPE.SYMMETRIC, n_threads=1)
        self.serialized: bytes = serialized or key_context.serialize(save_secret_key=True, save_relin_keys=False)
        self._key = key_context.secret_key().data
        self._encryptor = seal.Encryptor(_get_scheme().context, self._key)
        self._decryptor = seal.Decryptor(_get_scheme().context, self._key)

    @cached_property
    def public_key(self) -> bytes:
        """The serialized public key, with which the responder encrypts."""
        public_key = seal.PublicKey()
        seal.KeyGenerator(_get_scheme().context, self._key).create_public_key(public_key)
        return _serialize(public_key, _PUBLIC_KEY_BYTES)

    def encrypt(self, values: np.ndarray) -> bytes:
        """Encrypt `values` into one ciphertext. Its random half is serialized as a seed."""
        return _serialize(self._encryptor.encrypt_symmetric(_encode(values)), QUERY_CIPHERTEXT_BYTES)

    def decrypt(self, ciphertext: bytes) -> np.ndarray:
        """Return the slots of `ciphertext`, as integers in [0, MODULUS)."""
        plaintext = seal.Plaintext()
        self._decryptor.decrypt(_deserialize(seal.Ciphertext, ciphertext), plaintext)
        return np.fromiter(_get_scheme().encoder.decode_uint64(plaintext), np.int64, SLOT_COUNT)


class PublicKey:
    """The querier's public key, as the responder holds it."""

    def __init__(self, serialized: bytes) -> None:
        self._encryptor = _load_reply_encryptor(serialized)

    def encrypt_reply(self, total: Ciphertext | None, masks: np.ndarray) -> bytes:
        """Return `total + masks` in a ciphertext that reveals its slots, but not how they were computed.

        Adding a fresh encryption rerandomizes the ciphertext. Its noise still depends on the plaintext factors, so it
        is switched to the last modulus, where rounding removes that noise.
        """
        scheme = _get_scheme()
        ciphertext = seal.Ciphertext()
        self._encryptor.encrypt_zero(scheme.context.first_parms_id(), ciphertext)
        scheme.evaluator.add_plain_inplace(ciphertext, _encode(masks))
        if total is not None:
            scheme.evaluator.transform_from_ntt_inplace(total)
            scheme.evaluator.add_inplace(ciphertext, total)
        scheme.evaluator.mod_switch_to_inplace(ciphertext, scheme.context.last_parms_id())
        return _serialize(ciphertext, REPLY_CIPHERTEXT_BYTES)


@lru_cache(maxsize=1)  # All requests of a job have the same key.
def _load_reply_encryptor(public_key: bytes) -> Any:
    """Return an encryptor that omits the last prime of `public_key`, which saves a quarter of each encryption's time.

    A public key is an encryption of zero in NTT form. A ciphertext lacks the last prime, so a fresh encryption of zero
    is a public key for the same secret key under the remaining primes.
    """
    scheme = _get_scheme()
    encrypted_zero = seal.Ciphertext()
    seal.Encryptor(scheme.context, _deserialize(seal.PublicKey, public_key)).encrypt_zero(encrypted_zero)
    if encrypted_zero.is_transparent():
        raise RemoteSafeError("A public key is malformed. Check the peers' versions.")
    derived_key = seal.PublicKey()
    scheme.evaluator.transform_to_ntt(encrypted_zero, derived_key.data())
    return seal.Encryptor(scheme.reply_context, derived_key)


def encode_factor(values: np.ndarray, repeat_count: int = 1) -> Plaintext | None:
    """Encode `repeat_count` copies of `values` in NTT form for `add_product`.

    Return None for all zeros, by which SEAL cannot multiply.
    """
    if not values.any():
        return None
    scheme = _get_scheme()
    plaintext = _encode(values, repeat_count)
    scheme.evaluator.transform_to_ntt_inplace(plaintext, scheme.context.first_parms_id())
    return plaintext


def load_ciphertext(serialized: bytes) -> Ciphertext:
    """Deserialize a ciphertext, and transform it to NTT form for `add_product`."""
    ciphertext = _deserialize(seal.Ciphertext, serialized)
    _get_scheme().evaluator.transform_to_ntt_inplace(ciphertext)
    return ciphertext


def add_product(total: Ciphertext | None, ciphertext: Ciphertext, factor: Plaintext | None) -> Ciphertext | None:
    """Return `total + ciphertext × factor`, slot by slot. None stands for zero."""
    if factor is None:
        return total
    evaluator = _get_scheme().evaluator
    product = seal.Ciphertext()
    evaluator.multiply_plain(ciphertext, factor, product)
    if total is not None:
        evaluator.add_inplace(product, total)
    return product


def _encode(values: np.ndarray, repeat_count: int = 1) -> Plaintext:
    """Encode `repeat_count` copies of the integer `values`, within ±MODULUS / 2. The remaining slots are zero."""
    plaintext = seal.Plaintext()
    _get_scheme().encoder.encode(values.ravel().tolist() * repeat_count, plaintext)
    return plaintext


def _serialize(seal_object: Any, padded_size: int) -> bytes:
    """Serialize a public `seal_object`. TenSEAL's binding saves and loads only by file name."""
    try:
        # The binding truncates an existing file, which makes ext4 write it to disk, so the file must be new.
        with TemporaryDirectory() as directory:
            path = Path(directory, "object")
            seal_object.save(str(path))
            data = path.read_bytes()
    except (OSError, RuntimeError) as error:
        raise TemporaryDirectoryError from error
    if not data or len(data) != int.from_bytes(data[_HEADER_SIZE_FIELD], "little"):
        raise TemporaryDirectoryError  # The binding ignores an error in the final flush.
    return data.ljust(padded_size, b"\0")


def _deserialize(seal_type: type, data: bytes) -> Any:
    seal_object = seal_type()
    try:
        with NamedTemporaryFile(delete_on_close=False) as file:
            file.write(data)
            file.close()  # Windows cannot open it again until it is closed.
            seal_object.load(_get_scheme().context, file.name)
    except OSError as error:
        raise TemporaryDirectoryError from error
    except RuntimeError, ValueError:
        raise RemoteSafeError("A key or a ciphertext is malformed. Check the peers' versions.") from None
    return seal_object
