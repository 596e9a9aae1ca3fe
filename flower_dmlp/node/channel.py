"""The end-to-end encryption of a job."""

from flower_base.crypto.keys import compute_digest
from flower_base.crypto.secure_channel import SecureChannel
from flower_base.node.identity import NodeIdentity
from flower_base.protocol.serialization import encode
from flower_dmlp import messages as m

TrainingRequest = m.BeginGossipRequest | m.BeginEncryptedRequest
OpeningRequest = TrainingRequest | m.OpenGossipModelRequest | m.OpenEncryptedModelRequest


def create_channel(identity: NodeIdentity, request: OpeningRequest, label_secret: bytes = b"") -> SecureChannel:
    """Create a channel whose keys and masks two nodes share only if they have the same `request` and `label_secret`.

    So the server cannot give two nodes different peers, leaders, models, settings or rows, and a peer that only claims
    to have the labels can neither decrypt a vector nor remove a mask.
    """
    if isinstance(request, m.OpenEncryptedModelRequest):  # Only the label holder receives these fields.
        request = request.model_copy(update={"ids": None, "balanced": False, "explain": False})
    token = compute_digest(label_secret, encode(request))
    return SecureChannel(m.METHOD, identity.name, identity.key_pair, request.peers.model_copy(update={"token": token}))
