"""Low-order points of Curve25519, at each function that takes another party's point."""

import numpy as np
import pytest

from flower_base.crypto import psi
from flower_base.crypto.keys import KeyPair
from flower_base.crypto.secure_channel import PeerKeys, SecureChannel
from flower_base.errors import RemoteSafeError

ORDER_8_POINT = bytes.fromhex("e0eb7a7c3b41b8ae1656e3faf19fc46ada098deb9c32b1fd866205165f49b800")
LOW_ORDER_POINTS = [u.to_bytes(32, "little") for u in (0, 1, 2**255 - 20, 2**255 - 19)] + [ORDER_8_POINT]
SCALAR = bytes(range(32))

pytestmark = pytest.mark.parametrize("point", LOW_ORDER_POINTS, ids=["0", "1", "p-1", "p", "order 8"])


def test_handshake_rejects_low_order_challenge(point):
    with pytest.raises(RemoteSafeError, match="low-order point"):
        KeyPair().create_proof(point, "a")


def test_proof_of_low_order_key_is_invalid(point):
    assert not KeyPair().verify_proof(bytes(32), point, "a")


def test_channel_rejects_low_order_peer_key(point):
    peers = PeerKeys(token=b"", keys={"b": point}, nonces={"a": b"", "b": b""})
    with pytest.raises(RemoteSafeError, match="low-order point"):
        SecureChannel("dmlp", "a", KeyPair(), peers).get_shared_key("b")


def test_intersection_rejects_low_order_point_in_both_directions(point):
    points = np.frombuffer(point, np.uint8).reshape(1, 32)
    with pytest.raises(RemoteSafeError, match="low-order curve point"):
        psi.evaluate_blinded_ids(points, SCALAR)
    with pytest.raises(RemoteSafeError, match="low-order curve point"):
        psi.unblind_ids(["x"], points, SCALAR)
