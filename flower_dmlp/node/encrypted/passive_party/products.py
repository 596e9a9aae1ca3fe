"""What a passive party computes in both training and prediction: its rows' tags, and noisy, masked products.

The rows of F are sorted by their tags, which hides their original order.
"""

import secrets
from collections.abc import Mapping, Sequence

import numpy as np

from flower_base.crypto import psi
from flower_base.crypto.bfv import PublicKey
from flower_base.crypto.encrypted_matmul import PlaintextMatrix, Side, derive_row_masks
from flower_base.crypto.keys import compute_digest
from flower_base.errors import RemoteSafeError
from flower_base.storage.query_budget import QueryBudget
from flower_dmlp.ids import normalize_ids
from flower_dmlp.node.encrypted import messages
from flower_dmlp.node.encrypted.feature_extractor import FeatureExtractor
from flower_dmlp.node.encrypted.messages import MatchReply, MatchRequest, ProductReply
from flower_dmlp.preprocessing.arrays import RawFeatures

_NONCE_BYTES = 16
_MAX_FEATURE_VALUE = 2**15 - 1

STALE_MESSAGE_ERROR = "The server sent an encrypted message again after a later one. Run the job again."


def sort_by_tag(ids: Sequence[str] | None, row_count: int, oprf_key: bytes) -> tuple[np.ndarray, np.ndarray]:
    """Return the sorted OPRF values of `ids`, and their order. Rows matched by position have empty values."""
    if ids is None:
        return np.zeros((row_count, 0), np.uint8), np.arange(row_count)
    return psi.evaluate_local_ids(normalize_ids(ids), oprf_key)


def answer_match(
    request: MatchRequest | None, oprf_values: np.ndarray, oprf_key: bytes, id_budget: QueryBudget
) -> tuple[MatchReply, int]:
    """Return the reply to `request`, and the number of ids that it charged to `id_budget`.

    If rows are matched by position, all rows count as ids. The same blinded ids under the same key are a retry.
    """
    if request is None:
        raise RemoteSafeError("The label holder's message lacks its blinded ids. Check its version.")
    blinded_ids = request.blinded_ids
    if (oprf_values.shape[1] > 0) != (blinded_ids is not None):
        raise RemoteSafeError("Only one of this node and the label holder has ids. Give ids at every node.")
    if blinded_ids is None:
        return MatchReply(row_count=len(oprf_values)), id_budget.charge(len(oprf_values), compute_digest(oprf_key))
    request_key = compute_digest(oprf_key, blinded_ids.tobytes())
    id_budget.require(len(blinded_ids), request_key)
    reply = MatchReply(
        row_count=len(oprf_values),
        evaluated_ids=psi.evaluate_blinded_ids(blinded_ids, oprf_key),
        tags=psi.get_tags(oprf_values) if request.include_tags else None,
    )
    return reply, id_budget.charge(len(blinded_ids), request_key)


def quantize_features(extractor: FeatureExtractor, x: RawFeatures) -> np.ndarray:
    """Return the rows of F for the raw rows `x`."""
    quantized = np.empty((x.shape[0], len(extractor.variances)), np.int16)
    for batch, _, features in extractor.iter_batches(x):
        quantized[batch] = np.rint(features * messages.FEATURE_SCALE).clip(-_MAX_FEATURE_VALUE, _MAX_FEATURE_VALUE)
    return quantized


def multiply_with_noise(
    matrix: PlaintextMatrix,
    public_key: PublicKey,
    operands: Mapping[Side, list[bytes]],
    noise: Mapping[Side, np.ndarray],
    oprf_values: np.ndarray,
) -> ProductReply:
    """Multiply `matrix` by `operands`, and add to each side its (vectors, results) `noise`, in the operands' units.

    Each row's result also gets a mask that only a party with its id can remove.
    """
    nonce = secrets.token_bytes(_NONCE_BYTES)
    offsets = {side: np.rint(noise[side] * messages.FEATURE_SCALE).astype(np.int64) for side in operands}
    row_masks = derive_row_masks(psi.get_row_secrets(oprf_values), nonce, matrix.layout.vector_count)
    row_offsets = offsets.get("right", 0) + row_masks
    return ProductReply(nonce=nonce, results=matrix.multiply(public_key, operands, row_offsets, offsets.get("left", 0)))
