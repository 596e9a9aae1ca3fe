import numpy as np
import pytest

from flower_base.crypto.keys import KeyPair
from flower_base.crypto.secure_channel import PeerKeys, SecureChannel
from flower_base.errors import RemoteSafeError
from flower_base.protocol.serialization import ProtocolMessage

KEY_PAIRS = {name: KeyPair() for name in "abc"}
CONTEXT = (0, 7)
REJECTION = "altered, replayed or misdirected"


class VectorMessage(ProtocolMessage):
    values: np.ndarray


def create_channel(name, token=b"1", nonce=b"n"):
    public_keys = {peer: key_pair.public_key for peer, key_pair in KEY_PAIRS.items()}
    nonces = dict.fromkeys(KEY_PAIRS, b"n") | {name: nonce}
    return SecureChannel("echo", name, KEY_PAIRS[name], PeerKeys(token=token, keys=public_keys, nonces=nonces))


@pytest.fixture
def ciphertext():
    return create_channel("a").encrypt(VectorMessage(values=np.arange(3)), "b", CONTEXT)


def test_receiver_decrypts_message(ciphertext):
    assert create_channel("b").decrypt(ciphertext, VectorMessage, "a", CONTEXT).values.tolist() == [0, 1, 2]


@pytest.mark.parametrize("context", [(0, 8), (1, 7)])
def test_decrypt_rejects_other_context(ciphertext, context):
    with pytest.raises(RemoteSafeError, match=REJECTION):
        create_channel("b").decrypt(ciphertext, VectorMessage, "a", context)


@pytest.mark.parametrize(("sender", "receiver"), [("c", "b"), ("a", "c"), ("b", "a")])
def test_decrypt_rejects_other_sender_or_receiver(ciphertext, sender, receiver):
    with pytest.raises(RemoteSafeError, match=REJECTION):
        create_channel(receiver).decrypt(ciphertext, VectorMessage, sender, CONTEXT)


@pytest.mark.parametrize("options", [{"token": b"2"}, {"nonce": b"new"}], ids=["attempt", "job"])
def test_decrypt_rejects_replay_in_later_run(ciphertext, options):
    with pytest.raises(RemoteSafeError, match=REJECTION):
        create_channel("b", **options).decrypt(ciphertext, VectorMessage, "a", CONTEXT)


def test_decrypt_rejects_altered_ciphertext(ciphertext):
    altered = ciphertext[:-1] + bytes([ciphertext[-1] ^ 1])
    with pytest.raises(RemoteSafeError, match=REJECTION):
        create_channel("b").decrypt(altered, VectorMessage, "a", CONTEXT)


def test_decrypt_rejects_empty_ciphertext():
    with pytest.raises(RemoteSafeError, match=REJECTION):
        create_channel("b").decrypt(b"", VectorMessage, "a", CONTEXT)
