"""The four Gaussian releases of a differentially private fit. Nothing else reads a private class's features.

Adjacent data sets differ by one added or removed sample. Each statistic is a sum over samples of a term of L2 norm at
most 1, whatever the features, and a term depends on other samples only through earlier releases.
"""

import numpy as np

from flower_base.crypto.gaussian_mechanism import add_gaussian_noise
from flower_onoc.models.quadratic_form import compute_log_errors


def clip_norms(vectors: np.ndarray, radius: float = 1.0) -> np.ndarray:
    """Divide `vectors` by `radius`, and shorten those longer than 1. A vector that is not finite becomes zero."""
    vectors = np.asarray(vectors, np.float64)
    norms = np.linalg.norm(vectors, axis=1, keepdims=True)
    return np.divide(vectors, np.maximum(norms, radius), out=np.zeros_like(vectors), where=np.isfinite(norms))


class PrivateStatistics:
    """Releases statistics of one class's `features`. Each call spends a `share` of the budget of `noise_scale`.

    The shares may depend on earlier releases, and must sum to at most 1.
    """

    def __init__(self, features: np.ndarray, noise_scale: float) -> None:
        self.feature_count: int = features.shape[1]
        self.remaining_share = 1.0
        self._features = clip_norms(features)
        self.noise_scale = noise_scale

    def release_count(self, share: float) -> float:
        """Return the number of samples."""
        return float(self._release(np.asarray(len(self._features), np.float64), share))

    def release_sum(self, share: float) -> np.ndarray:
        """Return the sum of the feature vectors."""
        return self._release(self._features.sum(axis=0), share)

    def release_scatter(self, centre: np.ndarray, radius: float, share: float) -> np.ndarray:
        """Return the sum of u uᵀ, where u is a sample's deviation from `centre` over `radius`, clipped to norm 1."""
        deviations = clip_norms(self._features - centre, radius)
        scatter = self._release(deviations.T @ deviations, share)
        return np.asarray((scatter + scatter.T) / 2)

    def release_error_histogram(
        self, mean: np.ndarray, matrix: np.ndarray, bin_edges: np.ndarray, share: float
    ) -> np.ndarray:
        """Count the samples in each bin of their log errors under a quadratic form. The outer bins are unbounded."""
        log_errors = compute_log_errors(mean, matrix, self._features)
        counts = np.bincount(np.digitize(log_errors, bin_edges), minlength=len(bin_edges) + 1)
        return self._release(counts.astype(np.float64), share)

    def _release(self, statistic: np.ndarray, share: float) -> np.ndarray:
        if not 0 < share <= self.remaining_share:
            raise ValueError(f"`share` must be between 0 and {self.remaining_share}, but is {share}.")
        self.remaining_share -= share
        return add_gaussian_noise(statistic, self.noise_scale / share**0.5)
