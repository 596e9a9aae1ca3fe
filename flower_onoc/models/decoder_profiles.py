"""The constants with which a querier interprets each decoder's errors.

They are not in the decoders' modules because a server must not import those.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from flower_onoc.config import OnocConfig
from flower_onoc.models.quadratic_form import KERNEL_PRIOR_WEIGHT

MAX_INDEPENDENT_ZEROS = 30  # A mixture scales down the evidence of zeros in more columns, since they are correlated.

_LOG_ERROR_SOFTNESS = 0.07  # The pooling softness of the decoders that return log reconstruction errors.
# If no class explains half of a unit-length feature vector, as with photographs, the classes' log errors differ less.
_DIFFUSE_ERROR = 0.5
_DIFFUSE_TEMPERATURE_FACTOR = 0.4


@dataclass(frozen=True)
class DecoderProfile:
    """The scale of a decoder's errors, and their dependence on class size. See `inference.pooling.pool_errors`."""

    temperature: float  # The softmax temperature: an approximate calibration for when there are no labelled probes.
    pooling_softness: float  # T, the temperature of the soft minimum over the shards of a class.
    size_prior_weight: float = 0.0  # ρ, the weight with which the errors include the log of the class size as a prior.
    compute_size_penalty: Callable[[np.ndarray], np.ndarray] = np.zeros_like
    """L(n), the excess error of a model of n samples that its node does not correct for."""


def get_decoder_profile(
    decoder: str, config: OnocConfig, column_count: int, *, is_encrypted: bool, min_error: float = 0
) -> DecoderProfile:
    """Return the profile of `decoder` for a table of `column_count` columns, or for images if that is 0.

    `min_error` is the lowest `FeatureScale.min_error` of the nodes.
    """
    is_diffuse = config.whitening != "none" and min_error >= _DIFFUSE_ERROR
    temperature_factor = _DIFFUSE_TEMPERATURE_FACTOR if is_diffuse else 1.0
    match decoder:
        case "mixture":
            # The errors are negative log densities, whose scale grows with the number of columns.
            return DecoderProfile(
                temperature=max(1.0, column_count / 7) if column_count else 10.0,
                pooling_softness=1.0,
                size_prior_weight=1.0,
                compute_size_penalty=lambda size: 0.6 * column_count / np.sqrt(size),
            )
        case "kernel":
            # The penalty levels off, since a quadratic form of full rank gains little from more samples.
            return DecoderProfile(
                temperature=0.2,
                pooling_softness=_LOG_ERROR_SOFTNESS,
                size_prior_weight=KERNEL_PRIOR_WEIGHT,
                compute_size_penalty=lambda size: 0.45 * np.log1p(500 / size),
            )
        case "subspace" if is_encrypted:
            # Nodes measure their size correction on plaintext errors, but the quadratic form gains more from size.
            return DecoderProfile(
                temperature=0.07 * temperature_factor,
                pooling_softness=_LOG_ERROR_SOFTNESS,
                compute_size_penalty=lambda size: -0.01 * np.log(size),
            )
        case "subspace":
            return DecoderProfile(temperature=0.06 * temperature_factor, pooling_softness=_LOG_ERROR_SOFTNESS)
        case "autoencoder":
            return DecoderProfile(temperature=0.15, pooling_softness=_LOG_ERROR_SOFTNESS)
        case _:
            # The paper takes a hard minimum. Its l1 error is a mean over pixels, and d_t is a count of pixels.
            temperature = 0.003 if config.distortion == "l1" else config.image_size**2 / 200
            return DecoderProfile(temperature=temperature, pooling_softness=1e-9)
