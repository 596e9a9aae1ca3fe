"""The querier's side of encrypted probes: encoding, quantizing and encrypting them, and decrypting the errors."""

from collections.abc import Mapping
from functools import cached_property

import numpy as np

from flower_base.crypto.bfv import QUERY_CIPHERTEXT_BYTES, REPLY_CIPHERTEXT_BYTES, SecretKey
from flower_base.crypto.encrypted_matmul import TileLayout
from flower_base.crypto.quadratic_form import (
    ERROR_RANGE,
    SCALE,
    decrypt_errors,
    encrypt_probes,
    estimate_seconds,
    select_layout,
)
from flower_base.errors import RemoteSafeError
from flower_base.name_matching import match_columns
from flower_onoc.config import OnocConfig
from flower_onoc.encoders.basic import FunctionEncoder, ReferenceEncoder
from flower_onoc.encoders.factory import create_custom_encoder, select_encoder
from flower_onoc.inference.querier import PLAINTEXT_REMEDY
from flower_onoc.messages import (
    DECODER_KEY,
    ENCODER_KEY,
    EncryptedQueryReply,
    EncryptedQueryRequest,
    NodeMetadata,
    PlaintextQueryReply,
    uses_scattering,
)
from flower_onoc.models.quadratic_form import CLIP_RADIUS_FACTOR, compress_features, get_form_rank
from flower_onoc.owner import Owner
from flower_onoc.samples import Samples, Table

MAX_QUERY_BYTES = 2**26
_MAX_CHUNK_SIZE_LOG2 = 12
_MIN_QUANTIZATION_STEPS = 16
"""The minimum norm of a typical residual, in quantization steps. Its error is then accurate to 5%."""
_RANGE_FRACTION = 0.9  # The fraction of the representable norm that is used. The remainder absorbs rounding.
_CLIPPED_NORM_FRACTION = 0.98
"""A feature vector whose norm is above this fraction of the maximum after rounding was clipped."""


def check_encryption_support(
    node: NodeMetadata, training_config: OnocConfig | None, owner: Owner, remedy: str = PLAINTEXT_REMEDY
) -> None:
    """Check that `node`'s models are quadratic forms, and that `owner` has their encoder. Errors end with `remedy`."""
    fingerprints = node.component_fingerprints
    decoder = node.resolve_decoder(training_config or node.config or OnocConfig())
    # On a table's standardized columns, a quadratic form misclassifies up to four times as often as the full model.
    is_linear_table_model = decoder == "subspace" and fingerprints.get(ENCODER_KEY, "").startswith("reference ")
    if decoder == "mixture" or is_linear_table_model:
        raise RemoteSafeError(
            f"Models with decoder={decoder} cannot score encrypted probes. Fit them with a public --reference table "
            f"and --set decoder=kernel, or {remedy}"
        )
    if decoder == "autoencoder":
        raise RemoteSafeError(f"A custom autoencoder needs plaintext probes. Remove `autoencoder`, or {remedy}")
    if decoder not in ("subspace", "kernel") or DECODER_KEY in fingerprints:
        description = "a custom decoder" if DECODER_KEY in fingerprints else "the paper's decoder"
        raise RemoteSafeError(f"Encrypted probes cannot be scored with {description}. Use the default, or {remedy}")
    local_encoder = create_custom_encoder(owner, fingerprints)
    local_name = local_encoder.name if local_encoder else "the default"
    node_name = fingerprints.get(ENCODER_KEY, "the default")
    if local_name != node_name:
        raise RemoteSafeError(
            f"Encrypted probes are encoded locally, but the nodes' encoder is {node_name} and the local one is "
            f"{local_name}. Pass the nodes' --encoder or --reference (encoder= or reference=), or {remedy}"
        )


class QueryEncryptor:
    """Creates encrypted requests for `nodes`, and decrypts their replies.

    `owner` supplies the querier's copy of the encoder. If `encrypt` is false, the same integer arithmetic runs on
    plaintext. The secret key is new for each instance, unless `serialized_key` restores one.
    """

    def __init__(
        self, nodes: Mapping[str, NodeMetadata], owner: Owner, *, encrypt: bool, serialized_key: bytes | None = None
    ) -> None:
        self.encrypt = encrypt
        self._serialized_key = serialized_key
        first_node = next(iter(nodes.values()))
        if first_node.columns:
            _check_column_order(nodes, list(first_node.columns))
        config = first_node.config or OnocConfig()
        is_table = first_node.columns is not None
        custom_encoder = create_custom_encoder(owner, first_node.component_fingerprints)
        is_private = first_node.privacy is not None
        self._encoder = select_encoder(config, custom_encoder, is_table, owner.device, is_private=is_private)
        self.reference = custom_encoder.reference if isinstance(custom_encoder, ReferenceEncoder) else None
        self._scattering_config = (
            config if uses_scattering(first_node.columns, first_node.component_fingerprints) else None
        )
        self._bound_kernel = any(node.has_bounded_kernel for node in nodes.values())
        self._max_class_count = max(len(node.classes) for node in nodes.values())

        feature_scales = [node.feature_scale for node in nodes.values() if node.feature_scale]
        self._radius = max(feature_scale.radius for feature_scale in feature_scales)
        self._min_error = min(feature_scale.min_error for feature_scale in feature_scales)
        # No error exceeds |x − μ|², where |x| is clipped and |μ| is at most the radius.
        max_distance = (1 + CLIP_RADIUS_FACTOR) * self._radius
        self._scale = _RANGE_FRACTION * ERROR_RANGE.stop**0.5 / SCALE / max_distance

    @cached_property
    def secret_key(self) -> SecretKey:
        return SecretKey(self._serialized_key)

    def encode(self, probes: Samples) -> np.ndarray:
        """Return the feature vectors of `probes`, clipped to the norm that the nodes allow, and quantized to int16."""
        features = compress_features(self._encoder(probes), self._scattering_config).astype(np.float64)
        # The built-in encoders return features that are centred near zero.
        if isinstance(self._encoder, FunctionEncoder) and self._min_error < self._get_resolution(features.shape[1]):
            raise RemoteSafeError(
                "The feature vectors are too far from zero, relative to their spread, to be quantized accurately. "
                f"Centre them at the nodes, as a reference table does, or {PLAINTEXT_REMEDY}"
            )
        max_norm = CLIP_RADIUS_FACTOR * self._radius
        norms = np.maximum(np.linalg.norm(features, axis=1, keepdims=True), max_norm)
        return np.asarray(np.rint(features * (self._scale * max_norm / norms)), np.int16)

    def estimate_seconds(self, probe_count: int, feature_count: int) -> float:
        """Estimate the time that a node takes to score `probe_count` probes for one class."""
        chunk_size = min(self.compute_chunk_size(feature_count), probe_count)
        layout = _select_layout(chunk_size, feature_count)
        return estimate_seconds(layout, chunk_size) * probe_count / chunk_size

    def compute_chunk_size(self, feature_count: int, peer_count: int = 1) -> int:
        """Return the number of probes per request for which `peer_count` requests or replies fit in one message."""
        if not self.encrypt:
            return max(MAX_QUERY_BYTES // peer_count // (np.int16().itemsize * feature_count), 1)
        for exponent in range(_MAX_CHUNK_SIZE_LOG2, 0, -1):
            chunk_size: int = 2**exponent
            layout = _select_layout(chunk_size, feature_count)
            tile_rows, tile_columns = layout.grid_shape
            request_bytes = tile_columns * QUERY_CIPHERTEXT_BYTES
            reply_bytes = tile_rows * REPLY_CIPHERTEXT_BYTES * self._max_class_count
            block_count = -(-chunk_size // layout.vector_count)
            if block_count * max(request_bytes, reply_bytes) * peer_count <= MAX_QUERY_BYTES:
                return chunk_size
        return 1

    def create_request(
        self, features: np.ndarray, common_size: int, rejection_rate: float | None = None, *, is_local: bool = False
    ) -> EncryptedQueryRequest:
        """Create the request for `features` from `encode`. A request that `is_local` to this node is not encrypted."""
        is_encrypted = self.encrypt and not is_local
        return EncryptedQueryRequest(
            common_size=common_size,
            rejection_rate=rejection_rate,
            bound_kernel=self._bound_kernel,
            scale=self._scale,
            probe_count=len(features),
            public_key=self.secret_key.public_key if is_encrypted else b"",
            blocks=encrypt_probes(self.secret_key, _select_layout(*features.shape), features) if is_encrypted else [],
            plaintext=None if is_encrypted else features,
        )

    def decrypt_reply(self, reply: EncryptedQueryReply, features: np.ndarray) -> PlaintextQueryReply:
        """Convert a node's `reply` for `features` to log errors, as in a reply to plaintext probes."""
        feature_count = features.shape[1]
        form_values = reply.plaintext
        if form_values is None:
            layout = _select_layout(*features.shape)
            squared_norms = np.square(features, dtype=np.int64).sum(axis=1)
            form_values = np.column_stack(
                [decrypt_errors(self.secret_key, layout, squared_norms, class_blocks) for class_blocks in reply.blocks]
            )
        # Rounding x and rounding μ each add a variance of 1/12 per feature.
        errors = (form_values / SCALE**2 - feature_count / 6) / self._scale**2
        resolution = self._get_resolution(feature_count)
        thresholds = None
        if reply.thresholds:
            thresholds = [
                None if threshold is None else max(threshold, np.log(resolution) + offset)
                for threshold, offset in zip(reply.thresholds, reply.offsets, strict=True)
            ]
        # Rounding can make an error negative.
        log_errors = np.log(np.maximum(errors, resolution / 10))
        return PlaintextQueryReply(errors=log_errors + reply.offsets, thresholds=thresholds)

    def find_unusable_data(self, probes: Samples, features: np.ndarray) -> tuple[list[int], list[str]]:
        """Return the `blank_rows` and `drifted_columns` of `probes`, which the nodes cannot see.

        Cells are compared with the reference table, if there is one. A probe whose `features` were clipped counts as
        blank, since its errors are those of a different vector.
        """
        clipped_norm = _CLIPPED_NORM_FRACTION * CLIP_RADIUS_FACTOR * self._radius * self._scale
        is_clipped = np.linalg.norm(features, axis=1) > clipped_norm
        if not isinstance(probes, Table):
            return np.flatnonzero(is_clipped).tolist(), []
        baseline = probes if self.reference is None else Table.from_array_like(self.reference, probes.columns)
        known_categories = list(map(set, baseline.texts.T))
        is_missing = probes.find_missing_cells(known_categories)
        baseline_rates = baseline.find_missing_cells(known_categories).mean(axis=0)
        blank_rows = np.flatnonzero(is_clipped | is_missing.all(axis=1)).tolist()
        return blank_rows, probes.find_drifted_columns(is_missing, baseline_rates)

    def _get_resolution(self, feature_count: int) -> float:
        """Return the lowest error that quantization leaves almost unchanged."""
        return float(max(_MIN_QUANTIZATION_STEPS**2, feature_count / 3) / self._scale**2)


def _select_layout(probe_count: int, feature_count: int) -> TileLayout:
    """Return the ciphertext layout, which the nodes derive in the same way."""
    return select_layout(probe_count, get_form_rank(feature_count) + 1, feature_count)


def _check_column_order(nodes: Mapping[str, NodeMetadata], expected_names: list[str]) -> None:
    """Check that all `nodes` order their columns alike, since they all receive the same feature vectors."""
    for node in nodes.values():
        names = list(node.columns or ())
        common_names = match_columns(names, expected_names)
        if [common_names[name] for name in names] != expected_names:
            raise RemoteSafeError(
                "The nodes spell their column names differently, which gives them different column orders. "
                f"Fit them with the same names, or {PLAINTEXT_REMEDY}"
            )
