"""Evaluates a node's models, as quadratic forms, on encrypted probes."""

import numpy as np

from flower_base.crypto.bfv import MODULUS, PublicKey
from flower_base.crypto.encrypted_matmul import load_query
from flower_base.crypto.quadratic_form import ERROR_RANGE, SCALE, QuadraticForm, select_layout
from flower_base.errors import RemoteSafeError
from flower_onoc.messages import EncryptedQueryReply, EncryptedQueryRequest
from flower_onoc.models.quadratic_form import CLIP_RADIUS_FACTOR, FORM_ERRORS_KEY, compute_quadratic_form, get_form_rank
from flower_onoc.node.model_records import ClassModel, compute_feature_scale


class EncryptedScorer:
    """The quadratic forms e = |x − μ|² − |B (x − μ)|² of `models`, with B in fixed point."""

    def __init__(self, models: list[ClassModel]) -> None:
        feature_scale = compute_feature_scale(models)
        if feature_scale is None:
            raise RemoteSafeError("The node's models cannot score encrypted probes. Run the job again.")
        self._models = models
        self._radius = feature_scale.radius
        self._forms: list[tuple[np.ndarray, QuadraticForm]] = []
        for model in models:
            mean, matrix = compute_quadratic_form(model.fitted.arrays, model.scattering_config)
            self._forms.append((mean, QuadraticForm(np.rint(matrix * SCALE).astype(np.int16))))

    def score(self, request: EncryptedQueryRequest, mask_seed: bytes) -> EncryptedQueryReply:
        """Return the value of each form for each probe, encrypted unless the request is plaintext.

        `mask_seed` must be secret, and differ between any two different requests.
        """
        # A refusal is free, so it depends on the radius in the node's metadata, and not on the exact norm of μ.
        if self._radius * request.scale * (1 + CLIP_RADIUS_FACTOR) * SCALE > (2 * ERROR_RANGE.stop) ** 0.5:
            raise RemoteSafeError("The request's `scale` is too large for the node's models. Run the job again.")
        offsets = [model.compute_offset(request.common_size, is_encrypted=True) for model in self._models]
        thresholds = None
        if request.rejection_rate:
            thresholds = [
                _compute_threshold(model, request.rejection_rate, offset)
                for model, offset in zip(self._models, offsets, strict=True)
            ]
        forms = [(np.rint(mean * request.scale).astype(np.int64), form) for mean, form in self._forms]
        feature_count = len(forms[0][0])

        if request.plaintext is not None:
            expected_shape = request.probe_count, feature_count
            if request.plaintext.shape != expected_shape:
                raise RemoteSafeError(
                    f"The features must have shape {expected_shape}, but have shape {request.plaintext.shape}. "
                    "Check the encoder."
                )
            values = np.column_stack([form.evaluate_plaintext(mean, request.plaintext) for mean, form in forms])
            values = (values - ERROR_RANGE.start) % MODULUS + ERROR_RANGE.start  # No more bits than a ciphertext has.
            return EncryptedQueryReply(plaintext=values, offsets=offsets, thresholds=thresholds)

        layout = select_layout(request.probe_count, get_form_rank(feature_count) + 1, feature_count)
        public_key = PublicKey(request.public_key)
        block_count = -(-request.probe_count // layout.vector_count)
        if len(request.blocks) != block_count:
            raise RemoteSafeError(
                f"The request must have {block_count} blocks of ciphertexts, but has {len(request.blocks)}. "
                "Install the same version everywhere."
            )
        queries = [load_query(layout, "right", block) for block in request.blocks]
        blocks = []
        for index, (mean, form) in enumerate(forms):
            form_seed = mask_seed + index.to_bytes(4)
            blocks.append(
                list(form.evaluate_encrypted(public_key, layout, mean, queries, request.probe_count, form_seed))
            )
        return EncryptedQueryReply(blocks=blocks, offsets=offsets, thresholds=thresholds)


def _compute_threshold(model: ClassModel, rejection_rate: float, offset: float) -> float | None:
    """Return the rejection threshold, from the form's errors on held-out samples."""
    # These errors need the training data, so a migration cannot add them to an older record.
    if FORM_ERRORS_KEY not in model.fitted.arrays:
        raise RemoteSafeError(
            "The node's models are too old to reject encrypted probes. Fit them again with --overwrite, "
            "or pass --open-probes."
        )
    form_holdout = model.holdout._replace(errors=model.fitted.arrays[FORM_ERRORS_KEY])
    threshold = form_holdout.compute_rejection_threshold(rejection_rate)
    return None if threshold is None else threshold + offset
