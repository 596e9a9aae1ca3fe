"""X25519 key pairs, SHA-256 digests, and self-signed TLS certificates."""

import hashlib
import hmac
import secrets
from collections.abc import Iterable, Mapping
from datetime import UTC, datetime

import msgpack
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from flower_base.errors import RemoteSafeError

_HANDSHAKE_DOMAIN = b"handshake "  # Domain separation. These bytes are part of the format, and must not change.

# A node trusts only the certificate of the current job, and the key ends with the job. An expiry date would therefore
# add nothing but failures from clock skew. RFC 5280 reserves the second date for this case.
_NOT_VALID_BEFORE = datetime(2000, 1, 1, tzinfo=UTC)
_NOT_VALID_AFTER = datetime(9999, 12, 31, 23, 59, 59, tzinfo=UTC)


class KeyPair:
    """An X25519 key pair. It is new unless `private_key` is given."""

    def __init__(self, private_key: bytes | None = None) -> None:
        self.private_key = private_key or secrets.token_bytes(32)
        self._key = X25519PrivateKey.from_private_bytes(self.private_key)
        self.public_key = self._key.public_key().public_bytes_raw()

    def __reduce__(self) -> tuple[type, tuple[bytes]]:
        return KeyPair, (self.private_key,)  # scikit-learn copies fitted estimators.

    def derive_shared_secret(self, peer_key: bytes, context: bytes) -> bytes:
        """Return 32 bytes, specific to `context`, that only the holders of this key and of `peer_key` can derive."""
        try:
            shared_secret = self._key.exchange(X25519PublicKey.from_public_bytes(peer_key))
        except ValueError:
            raise RemoteSafeError(
                "Another party's public key is invalid: it is not 32 bytes long, or is a low-order point such as "
                "zero. Check that party's version and store."
            ) from None
        return HKDF(SHA256(), 32, salt=None, info=context).derive(shared_secret)

    def derive_local_secret(self, context: bytes) -> bytes:
        """Return 32 bytes, specific to `context`, that only the holder of this key can derive."""
        return self.derive_shared_secret(self.public_key, context)

    def create_proof(self, challenge: bytes, name: str) -> bytes:
        """Prove to the holder of the ephemeral public key `challenge` that the node `name` holds this key."""
        return self.derive_shared_secret(challenge, _HANDSHAKE_DOMAIN + name.encode())

    def verify_proof(self, proof: bytes, peer_key: bytes, name: str) -> bool:
        """Test whether `proof`, a response to this ephemeral key, shows that the node `name` holds `peer_key`."""
        try:
            return hmac.compare_digest(proof, self.create_proof(peer_key, name))
        except RemoteSafeError:  # `peer_key` is not a valid public key.
            return False


def compute_digest(*parts: bytes) -> bytes:
    """Return the SHA-256 digest of the concatenated `parts`."""
    return compute_stream_digest(parts)


def compute_stream_digest(parts: Iterable[bytes]) -> bytes:
    """Return the SHA-256 digest of the concatenated `parts`, which need not all be in memory at once."""
    hasher = hashlib.sha256()
    for part in parts:
        hasher.update(part)
    return hasher.digest()


def compute_participants_fingerprint(public_keys: Mapping[str, bytes]) -> str:
    """Return a short digest of node names and their `public_keys`, for node owners to compare out of band."""
    return compute_digest(msgpack.packb(sorted(public_keys.items())))[:16].hex("-", 4)


def create_self_signed_certificate(host_name: str) -> tuple[bytes, bytes]:
    """Return a certificate for `host_name` and its new private key, both in PEM format."""
    from cryptography import x509  # Slow to import, and needed only for direct connections.
    from cryptography.hazmat.primitives.asymmetric import ec
    from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

    private_key = ec.generate_private_key(ec.SECP256R1())
    subject = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, host_name)])
    certificate = (
        x509.CertificateBuilder()
        .subject_name(subject)
        .issuer_name(subject)
        .public_key(private_key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(_NOT_VALID_BEFORE)
        .not_valid_after(_NOT_VALID_AFTER)
        .add_extension(x509.SubjectAlternativeName([x509.DNSName(host_name)]), critical=False)
        .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
        .sign(private_key, SHA256())
    )
    key_pem = private_key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
    return certificate.public_bytes(Encoding.PEM), key_pem
