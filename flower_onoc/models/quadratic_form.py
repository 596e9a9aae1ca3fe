"""A class's error as one quadratic form, which a node can evaluate on an encrypted feature vector x.

    e = |x − μ|² − |B (x − μ)|²

The rows of B are the codebook's leading directions, each shrunk by √(λ / (λ + 4 λ_last)) for its variance λ. In a
large class, a direction in which samples also vary within their clusters is shrunk more. The querier and the node
both use this module, so that they agree on the features and the rank.
"""

from collections.abc import Mapping
from functools import cache

import numpy as np

from flower_onoc.config import FINE_DETAIL_FEATURES, OnocConfig

CLIP_RADIUS_FACTOR = 2.0  # A feature vector's norm is clipped to this multiple of the largest class radius.
KERNEL_PRIOR_WEIGHT = 0.1
"""The kernel decoder subtracts this multiple of the logarithm of the class size from each error."""
FORM_ERRORS_KEY = "form-errors"  # The stored array of held-out errors under the quadratic form.
NOISE_KEY = "noise"  # The stored noise variance that replaces 4 λ_last, if a model has one.

MAX_RANK = 95  # Together with the value that cancels the mask, this fills whole ciphertexts.
_ISOTROPIC_NOISE = 4  # The noise variance, in units of the last direction's variance.
_WITHIN_CLUSTER_WEIGHT = 0.3  # The weight of the within-cluster covariance in a large class's noise.
_MAX_DIRECTION_WEIGHT = 1.05  # Clipping at 1 would undo the gain from the within-cluster covariance.


def get_form_rank(feature_count: int) -> int:
    """Return the number of rows of B. A subspace that filled the feature space would reconstruct any probe."""
    return min(MAX_RANK, max(feature_count // 4, 1))


def estimate_form_noise(arrays: Mapping[str, np.ndarray]) -> float:
    """Return 4 λ_last for the `arrays` of uncompressed features, or 0 if they span no subspace."""
    variances = arrays["variances"][: get_form_rank(len(arrays["mean"]))]
    return _ISOTROPIC_NOISE * float(variances[-1]) if len(variances) else 0.0


def compress_features(features: np.ndarray, config: OnocConfig | None) -> np.ndarray:
    """Drop the upper half of the spatial frequencies of second-order scattering features.

    They hold little information and cause a third of the cost. Whitened features are kept, and so are those of other
    encoders, for which `config` is None.
    """
    if config is None or config.whitening != "none":
        return features
    plane_count = 3 if config.colour == "full" else 1
    first_order_maps = plane_count * config.scales * config.angles
    second_order_maps = plane_count * config.angles**2 * config.scales * (config.scales - 1) // 2
    colour_maps = 0 if config.colour == "none" else 2
    map_size = (features.shape[1] - FINE_DETAIL_FEATURES) // (1 + first_order_maps + second_order_maps + colour_maps)
    start = (1 + first_order_maps) * map_size
    head, second_order, tail = np.split(features, [start, start + second_order_maps * map_size], 1)
    compressed = second_order.reshape(-1, map_size) @ _create_low_frequency_basis(round(map_size**0.5))
    return np.hstack([head, compressed.reshape(len(features), second_order_maps * compressed.shape[1]), tail])


@cache
def _create_low_frequency_basis(side: int) -> np.ndarray:
    """Return the lower half of the two-dimensional cosine transform, (side², frequencies)."""
    indices = np.arange(side)
    cosines = np.cos(np.pi * np.outer(indices + 0.5, indices) / side)
    cosines /= np.linalg.norm(cosines, axis=0)
    order = np.argsort(np.add.outer(indices**2, indices**2).ravel(), stable=True)
    return np.kron(cosines, cosines)[:, order[: max(side**2 // 2, 1)]].astype(np.float32)


def compute_quadratic_form(
    arrays: Mapping[str, np.ndarray], scattering_config: OnocConfig | None
) -> tuple[np.ndarray, np.ndarray]:
    """Compute μ and B, for compressed features, from the `arrays` of a subspace decoder."""
    basis = compress_features(arrays["basis"].T, scattering_config)
    mean = compress_features(arrays["mean"][None], scattering_config)[0]
    rank = get_form_rank(len(mean))
    # Compression makes the basis non-orthogonal, so its principal directions are computed again.
    loadings = basis * np.sqrt(arrays["variances"])[:, None]
    eigenvalues, eigenvectors = np.linalg.eigh((loadings @ loadings.T).astype(np.float64))
    leading = np.flatnonzero(eigenvalues > 1e-6 * eigenvalues.max(initial=0))[::-1][:rank]
    matrix = np.zeros((rank, len(mean)))
    if not len(leading):
        return mean.astype(np.float64), matrix
    variances = eigenvalues[leading]
    directions = (eigenvectors[:, leading] / np.sqrt(variances)).T @ loadings
    identity = np.eye(len(leading))
    noise = float(arrays.get(NOISE_KEY, _ISOTROPIC_NOISE * variances[-1])) / variances[-1] * identity
    if "within" in arrays:
        rotation = directions @ basis.T
        within = rotation @ arrays["within"] @ rotation.T
        tail_variance = within.diagonal()[-len(leading) // 5 :].mean() + 1e-30
        noise = (1 - _WITHIN_CLUSTER_WEIGHT) * identity + _WITHIN_CLUSTER_WEIGHT * within / tail_variance
    shrinkage = variances[:, None] * np.linalg.inv(np.diag(variances) + variances[-1] * noise)
    weights, axes = np.linalg.eigh((shrinkage + shrinkage.T) / 2)
    matrix[: len(leading)] = (axes * np.sqrt(weights.clip(0, _MAX_DIRECTION_WEIGHT))).T @ directions
    return mean.astype(np.float64), matrix


def compute_log_errors(mean: np.ndarray, matrix: np.ndarray, features: np.ndarray) -> np.ndarray:
    """Compute log e of compressed `features`, without the rounding that encryption needs."""
    centred = features - mean
    squared_norms = np.einsum("ij,ij->i", centred, centred)
    errors = squared_norms - np.square(centred @ matrix.T).sum(1)
    min_errors = 1e-5 * squared_norms + 1e-30
    bounded_errors = np.maximum(errors, min_errors)
    return np.asarray(np.log(bounded_errors))
