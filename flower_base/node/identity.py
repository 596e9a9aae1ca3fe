"""A node's identity: its name, its store, its key pair, and the keys that it trusts."""

import re
import secrets
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Self

from pydantic import Field

from flower_base.crypto.keys import KeyPair, compute_digest
from flower_base.crypto.secure_channel import PeerKeys
from flower_base.errors import RemoteSafeError, UserError
from flower_base.protocol.limits import NODE_NAME_PATTERN
from flower_base.storage.pinned_keys import PinnedKeyStore, format_trust_remedy
from flower_base.storage.store import Record, Store, StoredSchema

_RECORD_NAME = "identity"
_SECRET_COUNT_RECORD_NAME = "secret-count"
_SECRET_BYTES = 32
_LOCK_TIMEOUT = 60.0  # Another process holds the lock for one write.

# Changing any of these changes the models that a node trains.
_PRIVATE_SEED_DOMAIN = b"private seed"
_PRIVATE_SEED_BYTES = 16
_NODE_INDEX_BITS = 20


class _StoredIdentity(StoredSchema):
    private_key_hex: str = Field(alias="secret")
    private_seed: int | None = Field(default=None, alias="seed")  # That of the first key, once the key is rotated.

    @classmethod
    def load(cls, store: Store) -> Self:
        return cls.model_validate(store.load(_RECORD_NAME).meta)

    def save(self, store: Store) -> None:
        store.save(_RECORD_NAME, Record(self.model_dump(exclude_none=True)))

    def create_key_pair(self) -> KeyPair:
        return KeyPair(bytes.fromhex(self.private_key_hex))

    def derive_private_seed(self) -> int:
        if self.private_seed is not None:
            return self.private_seed
        return int.from_bytes(self.create_key_pair().derive_local_secret(_PRIVATE_SEED_DOMAIN)[:_PRIVATE_SEED_BYTES])


class _SecretCount(StoredSchema):
    count: int = Field(default=0, alias="count")


@dataclass
class NodeIdentity:
    """The properties of a node that its owner chooses, and that the server cannot change."""

    name: str
    store: Store = field(default_factory=Store)
    trusted_keys: Mapping[str, str] = field(default_factory=dict)
    """Peers' hexadecimal public keys by name. They replace pinned keys."""
    seed: int | None = None  # Overrides `private_seed`, for reproducible runs.

    def __post_init__(self) -> None:
        if not re.fullmatch(NODE_NAME_PATTERN, self.name):
            raise UserError(f"{self.name!r} is not a valid node name. Use up to 64 letters, digits and `._-`.")

    @cached_property
    def key_pair(self) -> KeyPair:
        """The node's long-term key pair, which is generated and stored on first use."""
        return self._stored_identity.create_key_pair()

    @cached_property
    def _stored_identity(self) -> _StoredIdentity:
        if _RECORD_NAME not in self.store:
            # Two processes that start at the same time must end up with the same key.
            with self.store.acquire_lock(_RECORD_NAME, timeout=_LOCK_TIMEOUT):
                if _RECORD_NAME not in self.store:
                    _StoredIdentity(private_key_hex=KeyPair().private_key.hex()).save(self.store)
        return _StoredIdentity.load(self.store)

    @property
    def private_seed(self) -> int:
        """The secret seed of initial weights and k-means. It survives a restart and a key rotation."""
        return self._stored_identity.derive_private_seed() if self.seed is None else self.seed

    def generate_secret(self) -> bytes:
        """Return a new secret from the operating system.

        With a `seed`, it instead follows from that and a stored count: a new store repeats a run, but one store never
        repeats a secret.
        """
        if self.seed is None:
            return secrets.token_bytes(_SECRET_BYTES)
        name = _SECRET_COUNT_RECORD_NAME
        with self.store.acquire_lock(name, timeout=_LOCK_TIMEOUT):
            stored = _SecretCount.model_validate(self.store.load(name).meta if name in self.store else {})
            stored.count += 1
            self.store.save(name, Record(stored.model_dump()))
        return compute_digest(f"secret {stored.count} of seed {self.seed}".encode())

    def verify_peer_keys(self, peers: PeerKeys, nonce: bytes) -> None:
        """Check `peers`, which the server sent, against this node's `nonce` and pinned keys. Pin any new keys."""
        if peers.keys.get(self.name) != self.key_pair.public_key or peers.nonces.get(self.name) != nonce:
            raise RemoteSafeError("The list of participants has a wrong key or nonce for this node. Run the job again.")
        pinned_keys = PinnedKeyStore(self.store, self.trusted_keys)
        peer_keys = {name: key for name, key in peers.keys.items() if name != self.name}
        if mismatched_names := pinned_keys.find_mismatches(peer_keys):
            raise RemoteSafeError(
                f"The node has pinned another key for {', '.join(mismatched_names)}. "
                + format_trust_remedy(mismatched_names[0], self.name)
            )
        pinned_keys.pin_keys(peers.keys)


def rotate_key(store: Store) -> bytes:
    """Replace the node's key pair in `store`, and return the new public key.

    The private seed is retained, since a second clustering of the same samples would disclose more of them. The old key
    does not vouch for the new one, since whoever had stolen it could then replace the owner at every peer.
    """
    if _RECORD_NAME not in store:
        raise UserError("The store holds no node's key. Pass the store of a node that has run at least once.")
    with store.acquire_lock(_RECORD_NAME, timeout=_LOCK_TIMEOUT):
        previous = _StoredIdentity.load(store)
        key_pair = KeyPair()
        seed = previous.derive_private_seed()
        _StoredIdentity(private_key_hex=key_pair.private_key.hex(), private_seed=seed).save(store)
        PinnedKeyStore(store).replace_key(previous.create_key_pair().public_key, key_pair.public_key)
    return key_pair.public_key


def create_seeded_identity(name: str, public_seed: int, index: int, store: Store | None = None) -> NodeIdentity:
    """Return an identity whose private seed follows from `public_seed` and `index`, for one user's simulated nodes."""
    seed = (public_seed << _NODE_INDEX_BITS) + index + 1
    return NodeIdentity(name, Store() if store is None else store, seed=seed)
