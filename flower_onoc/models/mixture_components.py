"""The components of the mixture model: one multivariate Student's t distribution for each centroid.

A component's covariance is diagonal plus low rank. The cost is therefore linear in the number of columns, and missing
values can be marginalized exactly. In shapes, K counts components, D columns and R factors.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from scipy.special import gammaln

from flower_onoc.models.quantizer import compute_centroids, sum_by_cluster
from flower_onoc.outliers import compute_relative_distances

_DEGREES_OF_FREEDOM = 15  # Tails heavy enough that one unusual cell does not determine the error.
_MAX_RANK = 12
_ROWS_PER_FACTOR = 3  # With fewer, a factor would follow single rows.
_MAX_NEIGHBOURS = 200  # Bounds the time for large clusters.
_RIDGE = 0.02  # The share of each column's variance that is added to the noise.
_CANDIDATE_COUNT = 6  # Components that are evaluated exactly for a row with missing values.
_CELLS_PER_BATCH = 20_000


class MixtureComponents(NamedTuple):
    """Centres (K, D), and scale matrices diag(noise) + factors @ factors.T, with noise (K, D) and factors (K, D, R)."""

    centres: np.ndarray
    noise: np.ndarray
    factors: np.ndarray

    @classmethod
    def fit(
        cls,
        x: np.ndarray,
        points: np.ndarray,
        clusters: np.ndarray,
        min_neighbours: int,
        min_noise: np.ndarray,
        min_cluster_size: int,
    ) -> MixtureComponents:
        """Fit each cluster's component to the rows of `x` whose `points` are nearest to the cluster's centroid."""
        mean_size = min(int(np.bincount(clusters).mean()), _MAX_NEIGHBOURS)
        neighbour_count = min(len(x), max(min_neighbours, 2 * min_cluster_size, mean_size))
        distances = compute_relative_distances(compute_centroids(points, clusters), points)
        distances[clusters, np.arange(len(x))] = -np.inf  # A cluster's own rows come first.
        neighbours = x[np.argpartition(distances, neighbour_count - 1, axis=1)[:, :neighbour_count]]
        observed_counts = np.isfinite(neighbours).sum(1)
        is_estimable = observed_counts >= min_cluster_size
        neighbour_means = np.where(is_estimable, np.nansum(neighbours, 1) / np.maximum(observed_counts, 1), 0)

        # A mean of fewer than `min_cluster_size` values would disclose them, so the neighbours' mean replaces it.
        member_counts = sum_by_cluster(np.isfinite(x).astype(x.dtype), clusters)
        cluster_means = sum_by_cluster(np.nan_to_num(x), clusters) / np.maximum(member_counts, 1)
        centres = np.where(member_counts >= min_cluster_size, cluster_means, neighbour_means)

        weights = is_estimable / np.sqrt(np.maximum(observed_counts, 1))
        deviations = np.nan_to_num(neighbours - neighbour_means[:, None]) * weights[:, None]
        variances = np.where(is_estimable, np.square(deviations).sum(1), 1)
        scales = np.sqrt(variances + min_noise)
        rank = max(min(_MAX_RANK, neighbour_count // _ROWS_PER_FACTOR, x.shape[1] - 1), 0)
        factors = _fit_factors(_downweight_outliers(deviations / scales[:, None]), rank) * scales[..., None]
        noise = np.maximum(variances - np.square(factors).sum(2), 0)
        noise += _RIDGE * variances + min_noise
        return cls(centres, noise, factors)

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray], prefix: str) -> MixtureComponents:
        return cls(arrays[f"{prefix}centres"], arrays[f"{prefix}noise"], arrays[f"{prefix}factors"])

    def to_arrays(self, prefix: str) -> dict[str, np.ndarray]:
        return {f"{prefix}centres": self.centres, f"{prefix}noise": self.noise, f"{prefix}factors": self.factors}

    @property
    def variances(self) -> np.ndarray:
        """The diagonal of each scale matrix, (K, D)."""
        return self.noise + np.square(self.factors).sum(2)

    def compute_marginal_log_density(self, row: np.ndarray) -> np.ndarray:
        """Compute the univariate log density of each cell of `row` under each component, (K, D)."""
        variances = self.variances
        return _compute_t_log_density(np.square(row - self.centres) / variances, np.log(variances), 1)

    def compute_log_density(self, x: np.ndarray, log_prior: np.ndarray) -> np.ndarray:
        """Compute `log_prior` plus the log density of each row's observed cells, (rows, K)."""
        is_complete = np.isfinite(x).all(1)
        log_density = np.full(log_prior.shape, -np.inf)
        if is_complete.any():
            log_density[is_complete] = self._evaluate_complete_rows(x[is_complete])
        incomplete_rows = np.flatnonzero(~is_complete)
        batch_size = _CELLS_PER_BATCH // max(x.shape[1], 1) + 1
        for start in range(0, len(incomplete_rows), batch_size):
            rows = incomplete_rows[start : start + batch_size]
            candidates, values = self._evaluate_incomplete_rows(x[rows], log_prior[rows])
            log_density[rows[:, None], candidates] = values
        return log_density + log_prior

    def _evaluate_complete_rows(self, x: np.ndarray) -> np.ndarray:
        component_count, column_count, rank = self.factors.shape
        scaled_factors = self.factors / self.noise[..., None]
        cholesky = np.linalg.cholesky(np.eye(rank) + self.factors.mT @ scaled_factors)
        # By Woodbury's identity, the inverse scale matrix is diag(1 / noise) - correction.T @ correction.
        correction = np.linalg.inv(cholesky) @ scaled_factors.mT
        projections = x @ correction.reshape(component_count * rank, column_count).T
        projections = projections.reshape(len(x), component_count, rank)
        projections -= np.einsum("krd,kd->kr", correction, self.centres)
        distances = self._compute_diagonal_distances(x, np.ones_like(x), self.noise)
        distances -= np.einsum("nkr,nkr->nk", projections, projections)
        log_determinants = np.log(self.noise).sum(1) + 2 * np.log(cholesky.diagonal(0, 1, 2)).sum(1)
        return _compute_t_log_density(distances, log_determinants, column_count)

    def _evaluate_incomplete_rows(self, x: np.ndarray, log_prior: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the indices of each row's likeliest components, and their exact log densities.

        Each row needs a matrix inverse of its own for each component, so a diagonal approximation selects a few.
        """
        is_observed = np.isfinite(x)
        x = np.nan_to_num(x)
        observed_counts = is_observed.sum(1, keepdims=True)
        variances = self.variances
        distances = self._compute_diagonal_distances(x, is_observed, variances)
        approximation = _compute_t_log_density(distances, is_observed @ np.log(variances).T, observed_counts)
        candidates = np.argsort(-(log_prior + approximation), axis=1)[:, :_CANDIDATE_COUNT]

        weights = is_observed[:, None] / np.sqrt(self.noise[candidates])
        offsets = (x[:, None] - self.centres[candidates]) * weights
        factors = self.factors[candidates] * weights[..., None]
        capacitance = np.eye(factors.shape[3]) + factors.mT @ factors
        projections = factors.mT @ offsets[..., None]
        distances = np.square(offsets).sum(2) - (projections * np.linalg.solve(capacitance, projections)).sum((2, 3))
        log_determinants = (is_observed[:, None] * np.log(self.noise)[candidates]).sum(2)
        log_determinants += np.linalg.slogdet(capacitance)[1]
        return candidates, _compute_t_log_density(distances, log_determinants, observed_counts)

    def _compute_diagonal_distances(self, x: np.ndarray, is_observed: np.ndarray, variances: np.ndarray) -> np.ndarray:
        """Compute Σ (x − centre)² / variance over the observed cells, (rows, K). Missing cells must be zero."""
        scaled = self.centres / variances
        return np.square(x) @ (1 / variances).T - 2 * x @ scaled.T + is_observed @ (self.centres * scaled).T


def _downweight_outliers(z: np.ndarray) -> np.ndarray:
    """Centre the deviations `z` (K, rows, D) with weights w², and scale them by w = min(1, 2 median |z|² / |z|²).

    A more distant row has less influence, so no factor follows a single row.
    """

    def compute_weights(z: np.ndarray) -> np.ndarray:
        squared_norms = np.einsum("knd,knd->kn", z, z)[..., None] + 1e-30
        return np.minimum(1, 2 * np.median(squared_norms, 1, keepdims=True) / squared_norms)

    squared_weights = np.square(compute_weights(z))
    z = z - squared_weights.mT @ z / squared_weights.sum(1, keepdims=True)
    return z * compute_weights(z)


def _fit_factors(z: np.ndarray, rank: int) -> np.ndarray:
    """Compute the loadings of probabilistic PCA for each matrix in `z` (K, rows, D), from its smaller Gram matrix."""
    row_count, column_count = z.shape[1:]
    eigenvalues, eigenvectors = np.linalg.eigh(z @ z.mT if row_count < column_count else z.mT @ z)
    discarded_count = eigenvalues.shape[1] - rank
    residual_variance = eigenvalues[:, :discarded_count].sum(1, keepdims=True) / max(column_count - rank, 1)
    eigenvalues = np.maximum(eigenvalues[:, None, discarded_count:], 1e-12)
    eigenvectors = eigenvectors[..., discarded_count:]
    if row_count < column_count:
        eigenvectors = z.mT @ eigenvectors / np.sqrt(eigenvalues)
    excess_variance: np.ndarray = eigenvalues - residual_variance[..., None]
    return eigenvectors * np.sqrt(np.maximum(excess_variance, 0))


def _compute_t_log_density(
    distance: np.ndarray, log_determinant: np.ndarray, dimension: int | np.ndarray
) -> np.ndarray:
    """Compute the log density of Student's t from the squared Mahalanobis `distance`."""
    exponent = (_DEGREES_OF_FREEDOM + dimension) / 2
    constant = (
        gammaln(exponent) - gammaln(_DEGREES_OF_FREEDOM / 2) - dimension / 2 * np.log(_DEGREES_OF_FREEDOM * np.pi)
    )
    return constant - log_determinant / 2 - exponent * np.log1p(np.maximum(distance, 0) / _DEGREES_OF_FREEDOM)
