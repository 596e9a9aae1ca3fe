"""The decoders that reconstruct a feature vector from the subspaces that a codebook spans."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from flower_onoc.config import OnocConfig
from flower_onoc.models.quadratic_form import NOISE_KEY, compute_log_errors, compute_quadratic_form, estimate_form_noise
from flower_onoc.owner import Arrays

_LOCAL_RIDGE = 0.1  # As a share of the squared distance to the nearest centroid.
_MAX_KERNEL_NOISE = 0.003  # Times the centroids' total variance.
_MIN_WHITENED_NOISE = 0.006  # Times the square of the variance that the centroids leave unexplained.


@dataclass(eq=False)
class SubspaceDecoder:
    """Reconstructs a feature vector globally, from the codebook's principal directions, and locally, from centroids.

    The global error models how the class varies, and the local error where it lies. Their logarithms are averaged,
    so the result needs no scale or kernel width.
    """

    rank: int
    local_neighbour_count: ClassVar[int] = 8
    local_weight: ClassVar[float] = 0.75  # Of the local log error, against 1 for the global one.

    def fit(self, centroids: np.ndarray, sizes: np.ndarray) -> Arrays:
        weights = (sizes / sizes.sum()).astype(np.float32)
        mean = weights @ centroids
        centred = centroids - mean
        weighted = centred * np.sqrt(weights)[:, None]
        # There are fewer centroids than features, so PCA is cheaper through their Gram matrix.
        eigenvalues, eigenvectors = np.linalg.eigh((weighted @ weighted.T).astype(np.float64))
        rank = self.rank if len(centroids) > 1 else 0
        leading = np.flatnonzero(eigenvalues > 1e-5 * eigenvalues[-1])[::-1][:rank]
        variances = eigenvalues[leading]
        basis = weighted.T @ (eigenvectors[:, leading] / np.sqrt(variances)).astype(np.float32)
        return {"mean": mean, "basis": basis, "codebook": centred @ basis, "variances": variances.astype(np.float32)}

    def errors(self, arrays: Mapping[str, np.ndarray], features: np.ndarray) -> np.ndarray:
        projection = _Projection(arrays, features)
        # A subspace that filled most of the feature space would reconstruct any probe.
        max_rank = min(self.rank, features.shape[1] // 4)
        log_residuals = [np.log(projection.compute_residuals(max_rank // divisor)) for divisor in (1, 2, 4)]
        return self._add_local_errors(np.mean(log_residuals, 0), arrays, projection)

    def _add_local_errors(
        self, global_errors: np.ndarray, arrays: Mapping[str, np.ndarray], projection: _Projection
    ) -> np.ndarray:
        """Return the weighted mean of `global_errors` and the log distances to the nearest centroids' affine hull."""
        residuals = projection.compute_residuals(self.rank)
        codebook = arrays["codebook"].astype(np.float64)
        distances = _compute_hull_distances(projection.coordinates, codebook, residuals, self.local_neighbour_count)
        weighted_sum = global_errors + self.local_weight * np.log(distances + residuals)
        return np.asarray(weighted_sum / (1 + self.local_weight), np.float32)


class _Projection:
    """The coordinates of `features` in the basis of a class's `arrays`."""

    def __init__(self, arrays: Mapping[str, np.ndarray], features: np.ndarray) -> None:
        centred = features - arrays["mean"]
        self.coordinates = (centred @ arrays["basis"]).astype(np.float64)
        self._squared_norms = np.einsum("ij,ij->i", centred, centred).astype(np.float64)

    def compute_residuals(self, rank: int) -> np.ndarray:
        """Return the squared distances to the span of the first `rank` directions."""
        residuals = self._squared_norms - np.square(self.coordinates[:, :rank]).sum(1)
        return np.asarray(np.maximum(residuals, 1e-5 * self._squared_norms + 1e-30))


def _compute_hull_distances(
    x: np.ndarray, codebook: np.ndarray, residuals: np.ndarray, neighbour_count: int
) -> np.ndarray:
    """Minimize |x − Σ w_i c_i|² + ridge |w|² over the weights w that sum to 1, for the centroids c_i nearest to x."""
    products = x @ codebook.T
    gram = codebook @ codebook.T
    squared_norms = np.square(x).sum(1)
    distances = squared_norms[:, None] - 2 * products + gram.diagonal()
    count = min(neighbour_count, len(codebook))
    nearest = np.argpartition(distances, count - 1, axis=1)[:, :count]
    products = np.take_along_axis(products, nearest, 1)
    local_gram = gram[nearest[:, :, None], nearest[:, None]] - products[:, None] - products[:, :, None]
    ridge = _LOCAL_RIDGE * (np.maximum(distances.min(1), 0) + residuals) + 1e-12 * gram.max()
    local_gram += squared_norms[:, None, None] + ridge[:, None, None] * np.eye(count)
    return 1 / np.linalg.solve(local_gram, np.ones(count)).sum(1)


class QuadraticFormDecoder(SubspaceDecoder):
    """Scores with the quadratic form alone, so that plaintext and encrypted probes get the same errors."""

    def __init__(self, rank: int) -> None:
        super().__init__(rank)
        # Keyed by `id(arrays)`. Each entry also holds the arrays, so that their id cannot be reused.
        self._form_cache: dict[int, tuple[object, tuple[np.ndarray, np.ndarray]]] = {}

    def errors(self, arrays: Mapping[str, np.ndarray], features: np.ndarray) -> np.ndarray:
        if id(arrays) not in self._form_cache:
            self._form_cache[id(arrays)] = arrays, compute_quadratic_form(arrays, None)
        _, (mean, matrix) = self._form_cache[id(arrays)]
        return compute_log_errors(mean, matrix, features).astype(np.float32)


class KernelDecoder(QuadraticFormDecoder):
    """Bounds the form's noise variance, since with few centroids the last direction's variance is not noise."""

    def fit(self, centroids: np.ndarray, sizes: np.ndarray) -> Arrays:
        return bound_kernel_noise(super().fit(centroids, sizes))


def bound_kernel_noise(arrays: Arrays) -> Arrays:
    """Return the `arrays` of a kernel model with the noise variance of `KernelDecoder`."""
    max_noise = _MAX_KERNEL_NOISE * float(arrays["variances"].sum())
    return arrays | {NOISE_KEY: np.asarray(min(estimate_form_noise(arrays), max_noise))}


class WhitenedDecoder(QuadraticFormDecoder):
    """`SubspaceDecoder` for whitened features, whose global error is the quadratic form."""

    local_neighbour_count = 16
    local_weight = 1.5

    def fit(self, centroids: np.ndarray, sizes: np.ndarray) -> Arrays:
        arrays = super().fit(centroids, sizes)
        # Warped copies add directions of tiny variance, so the last one is far below the centroids' sampling noise.
        unexplained_variance = float(1 - arrays["mean"] @ arrays["mean"] - arrays["variances"].sum())
        min_noise = _MIN_WHITENED_NOISE * unexplained_variance**2
        return arrays | {NOISE_KEY: np.asarray(max(estimate_form_noise(arrays), min_noise))}

    def errors(self, arrays: Mapping[str, np.ndarray], features: np.ndarray) -> np.ndarray:
        return self._add_local_errors(super().errors(arrays, features), arrays, _Projection(arrays, features))


def select_decoder(config: OnocConfig, *, is_private: bool) -> SubspaceDecoder:
    """Return the built-in decoder for `config`, whose whitening must be resolved."""
    if is_private:
        return QuadraticFormDecoder(config.rank)
    if config.decoder == "kernel":
        return KernelDecoder(config.rank)
    return SubspaceDecoder(config.rank) if config.whitening == "none" else WhitenedDecoder(config.rank)
