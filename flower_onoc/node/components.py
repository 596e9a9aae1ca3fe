"""Assembles a class model's pipeline from the public settings and the owner's custom components.

Heavy modules are imported only by the pipeline that needs them, so a node with tabular data does not load torch.
"""

from typing import Any, Protocol

import numpy as np

from flower_base.errors import RemoteSafeError
from flower_base.storage.store import Record
from flower_onoc.config import OnocConfig
from flower_onoc.encoders.basic import get_component_name
from flower_onoc.encoders.factory import create_custom_encoder, select_encoder
from flower_onoc.messages import AUTOENCODER_KEY, DECODER_KEY, DISTORTION_KEY, ENCODER_KEY, PRIVACY_KEY, QUANTIZER_KEY
from flower_onoc.models.holdout import HoldoutStatistics
from flower_onoc.models.mixture import MixturePipeline
from flower_onoc.models.subspace import SubspacePipeline
from flower_onoc.owner import Owner


class ClassModelPipeline(Protocol):
    """A fixed encoder, a quantizer, a decoder and a distortion."""

    def fit(
        self, samples: Any, counts: np.ndarray, min_cluster_size: int, rng: np.random.Generator, /
    ) -> tuple[Record, HoldoutStatistics]:
        """Fit one class to its distinct `samples`, each of which occurred `counts` times."""

    def encode(self, probes: Any, /) -> Any:
        """Return the features of `probes`, which are the same for all classes."""

    def compute_errors(self, fitted: Record, features: Any, /) -> np.ndarray:
        """Return the error of each probe under the model that `fit` returned as `fitted`."""


def create_pipeline(
    config: OnocConfig, owner: Owner, is_table: bool, stored_fingerprints: dict[str, str] | None = None
) -> ClassModelPipeline:
    """Create the pipeline for tables or images. `stored_fingerprints` selects the encoder of any stored models."""
    custom_encoder = create_custom_encoder(owner, stored_fingerprints)
    if owner.autoencoder is not None:
        if config.decoder != "auto":
            raise RemoteSafeError(f"A custom autoencoder requires decoder=auto, but the decoder is {config.decoder}.")
        from flower_onoc.models.custom_autoencoder import CustomAutoencoderPipeline

        return CustomAutoencoderPipeline(config, owner.autoencoder, custom_encoder, owner.device)
    decoder = config.resolve_decoder(is_table, has_custom_encoder=custom_encoder is not None)
    if owner.decoder and decoder != "subspace":
        raise RemoteSafeError(f"A custom decoder requires decoder=subspace, but the decoder is {decoder}.")
    if owner.distortion and decoder != "convolutional":
        raise RemoteSafeError(f"A custom distortion requires the paper preset, but the decoder is {decoder}.")
    uses_scattering = not is_table and custom_encoder is None
    if decoder == "convolutional":
        if not uses_scattering:
            raise RemoteSafeError("The paper's decoder takes only scattered images. Use the default preset.")
        from flower_onoc.models.autoencoder import AutoencoderPipeline

        return AutoencoderPipeline(config, owner)
    is_private = _is_private(owner, stored_fingerprints)
    encoder = select_encoder(config, custom_encoder, is_table, owner.device, is_private=is_private)
    if decoder == "mixture":
        return MixturePipeline(config, owner, None if is_table and custom_encoder is None else encoder)
    return SubspacePipeline(config, owner, encoder, config if uses_scattering else None, is_private)


def get_component_fingerprints(owner: Owner, stored_fingerprints: dict[str, str] | None = None) -> dict[str, str]:
    """Identify the custom components of `owner`: modules and reference tables by a hash, and code by its name."""
    components = {QUANTIZER_KEY: owner.quantizer, DECODER_KEY: owner.decoder, DISTORTION_KEY: owner.distortion}
    fingerprints = {key: get_component_name(value) for key, value in components.items() if value is not None}
    if encoder := create_custom_encoder(owner, stored_fingerprints):
        fingerprints[ENCODER_KEY] = encoder.name
    if owner.autoencoder is not None:
        from flower_onoc.models.custom_autoencoder import compute_autoencoder_fingerprint

        fingerprints[AUTOENCODER_KEY] = compute_autoencoder_fingerprint(owner.autoencoder)
    if _is_private(owner, stored_fingerprints):
        fingerprints[PRIVACY_KEY] = "on"
    return fingerprints


def _is_private(owner: Owner, stored_fingerprints: dict[str, str] | None) -> bool:
    """Test whether the models have differential privacy. Serving such models needs no `epsilon`."""
    return owner.epsilon is not None or PRIVACY_KEY in (stored_fingerprints or {})
