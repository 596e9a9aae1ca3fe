"""End-to-end encryption between nodes with AES-GCM, so that the server can neither read nor replay what it relays."""

import secrets
from collections.abc import Collection, Mapping
from typing import Any

import msgpack
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from flower_base.crypto.keys import KeyPair
from flower_base.errors import RemoteSafeError
from flower_base.protocol.serialization import ProtocolMessage, decode, encode
from flower_base.protocol.workflow import Participant

type MessageContext = tuple[int | str, ...]
"""A message's position in the protocol. It is authenticated, so a message decrypts only at that position."""

# Domain separation, appended to the method's name. These strings are part of the format, and must not change.
_SHARED_KEY_DOMAIN = " pair"
_LOCAL_SECRET_DOMAIN = " secret"
_NONCE_BYTES = 12


class PeerKeys(ProtocolMessage):
    """Each node's public key and nonce, and a token that is unique to one attempt at a job."""

    token: bytes
    keys: dict[str, bytes]
    nonces: dict[str, bytes]

    @classmethod
    def from_participants(cls, participants: Mapping[str, Participant[Any]], names: Collection[str]) -> PeerKeys:
        """Create the keys of a new attempt among the `participants` with these `names`."""
        return cls(
            token=secrets.token_bytes(16),
            keys={name: participants[name].public_key for name in names},
            nonces={name: participants[name].nonce for name in names},
        )


class SecureChannel:
    """The node `name`'s end of its channels to `peers`, with keys from X25519 and HKDF for one attempt at one job."""

    def __init__(self, method: str, name: str, key_pair: KeyPair, peers: PeerKeys) -> None:
        self.method = method
        self.name = name
        self.key_pair = key_pair
        self.peers = peers
        self._shared_keys: dict[str, bytes] = {}

    def get_shared_key(self, peer: str) -> bytes:
        """Return the key shared with `peer`. It depends on both nodes' nonces, so no earlier job had the same key."""
        if peer not in self._shared_keys:
            if peer not in self.peers.keys or peer == self.name:
                raise RemoteSafeError("The server named a node that is not among this node's peers.")
            nonces = [(name, self.peers.nonces[name]) for name in sorted([self.name, peer])]
            context = msgpack.packb([self.method + _SHARED_KEY_DOMAIN, self.peers.token, nonces])
            self._shared_keys[peer] = self.key_pair.derive_shared_secret(self.peers.keys[peer], context)
        return self._shared_keys[peer]

    def derive_local_secret(self, purpose: str) -> bytes:
        """Return 32 bytes that only this node can derive, in any of its processes, for `purpose` in this attempt."""
        context = [self.method + _LOCAL_SECRET_DOMAIN, purpose, self.peers.token, self.peers.nonces[self.name]]
        return self.key_pair.derive_local_secret(msgpack.packb(context))

    def encrypt(self, message: ProtocolMessage, receiver: str, context: MessageContext = ()) -> bytes:
        """Encrypt `message` for `receiver`, who must decrypt it with the same `context`."""
        nonce = secrets.token_bytes(_NONCE_BYTES)
        associated_data = msgpack.packb([self.name, receiver, context])
        return nonce + AESGCM(self.get_shared_key(receiver)).encrypt(nonce, encode(message), associated_data)

    def decrypt[M: ProtocolMessage](
        self, ciphertext: bytes, message_type: type[M], sender: str, context: MessageContext = ()
    ) -> M:
        """Decrypt a message that `sender` encrypted for this node with the same `context`."""
        cipher = AESGCM(self.get_shared_key(sender))
        associated_data = msgpack.packb([sender, self.name, context])
        try:
            data = cipher.decrypt(ciphertext[:_NONCE_BYTES], memoryview(ciphertext)[_NONCE_BYTES:], associated_data)
        except InvalidTag, ValueError:
            raise RemoteSafeError(f"An encrypted message from {sender} is altered, replayed or misdirected.") from None
        return decode(data, [message_type])
