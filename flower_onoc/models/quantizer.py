"""k-means with a minimum cluster size, so that no centroid equals a sample."""

from collections.abc import Iterable

import numpy as np
from scipy.sparse import csr_array

from flower_base.crypto.keys import compute_digest
from flower_base.errors import RemoteSafeError
from flower_onoc.outliers import compute_relative_distances
from flower_onoc.owner import Quantizer

_PROJECTION_DIMENSIONS = 48  # Enough to find neighbours, at a fraction of the cost of all features.
_ITERATIONS = 5
_CONSTRAINED_ITERATIONS = 2  # Only the last iterations enforce the minimum size, which is the expensive step.
_FIT_SAMPLES_PER_CLUSTER = 30  # Centres are fitted to a subset, and the other samples are then assigned to them.
_ASSIGNMENT_BATCH_SIZE = 10_000
_MAX_DENSE_PRODUCTS = 1_000_000  # Up to this size, a dense product takes less time than building a sparse matrix.


def find_unique_samples(samples: Iterable[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Return the index of each unique sample's first occurrence, and its number of occurrences."""
    digests = np.array([compute_digest(sample.tobytes()) for sample in samples])
    _, first_indices, counts = np.unique(digests, return_index=True, return_counts=True)
    return np.sort(first_indices), counts[np.argsort(first_indices)]


def sum_by_cluster(x: np.ndarray, clusters: np.ndarray, rows: np.ndarray | None = None) -> np.ndarray:
    """Sum `x[rows]` by cluster, without copying it. `clusters` has one cluster index for each of `rows`."""
    rows = np.arange(len(x)) if rows is None else rows
    shape = clusters.max() + 1, len(x)
    if shape[0] * x.size > _MAX_DENSE_PRODUCTS:
        return csr_array((np.ones(len(rows), x.dtype), (clusters, rows)), shape) @ x
    membership = np.zeros(shape, x.dtype)
    membership[clusters, rows] = 1
    return membership @ x


def compute_centroids(x: np.ndarray, clusters: np.ndarray, rows: np.ndarray | None = None) -> np.ndarray:
    """Compute the mean of `x[rows]` in each cluster, or zero for an empty cluster."""
    sizes = np.maximum(np.bincount(clusters), 1).astype(x.dtype)
    return sum_by_cluster(x, clusters, rows) / sizes[:, None]


def reduce_dimensions(x: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Centre `x`, and project it on an approximation of its leading principal directions."""
    if x.shape[1] <= 2 * _PROJECTION_DIMENSIONS:
        return x - x.mean(0)
    subset = x[rng.permutation(len(x))[: 20 * _PROJECTION_DIMENSIONS]]
    mean = subset.mean(0)
    subset -= mean
    if len(x) <= 2 * _PROJECTION_DIMENSIONS:  # With so few rows, the Gram matrix is faster.
        x = x - mean
        eigenvalues, eigenvectors = np.linalg.eigh((x @ x.T).astype(np.float64))
        return (eigenvectors * np.sqrt(eigenvalues.clip(0)))[:, -_PROJECTION_DIMENSIONS:].astype(x.dtype)
    basis, _ = np.linalg.qr(subset @ subset[:_PROJECTION_DIMENSIONS].T)
    basis, _ = np.linalg.qr(subset.T @ basis)
    return x @ basis - mean @ basis


def fit_constrained_k_means(
    x: np.ndarray, max_clusters: int, min_cluster_size: int, rng: np.random.Generator
) -> np.ndarray:
    """Return the cluster index of each row. `x` must have at least `min_cluster_size` rows."""
    cluster_count = max(1, min(max_clusters, len(x) // min_cluster_size))
    subset_size = cluster_count * max(_FIT_SAMPLES_PER_CLUSTER, min_cluster_size)
    subset_rows, other_rows = np.split(rng.permutation(len(x)), [subset_size])
    subset = x[subset_rows]
    centres = x[subset_rows[:cluster_count]]
    for iteration in range(_ITERATIONS):
        distances = compute_relative_distances(subset, centres)
        assignments = distances.argmin(1)
        if iteration >= _ITERATIONS - _CONSTRAINED_ITERATIONS:
            _fill_small_clusters(assignments, distances, np.einsum("ij,ij->i", subset, subset), min_cluster_size)
        nonempty = np.unique(assignments)
        centres[nonempty] = compute_centroids(subset, assignments)[nonempty]
    clusters = np.empty(len(x), np.intp)
    clusters[subset_rows] = assignments
    for rows in np.array_split(other_rows, len(other_rows) // _ASSIGNMENT_BATCH_SIZE + 1):
        clusters[rows] = compute_relative_distances(x[rows], centres).argmin(1)
    return clusters


def _fill_small_clusters(
    assignments: np.ndarray, distances: np.ndarray, squared_norms: np.ndarray, min_cluster_size: int
) -> None:
    """Update `assignments` so that each cluster has `min_cluster_size` rows, at the least increase in distance.

    Each cluster that is large enough keeps its `min_cluster_size` nearest rows. All other rows may move.
    """
    from scipy.optimize import linear_sum_assignment  # Slow to import, and only a fit needs it.

    sizes = np.bincount(assignments, minlength=distances.shape[1])
    current_distances = distances[np.arange(len(distances)), assignments]
    order = np.lexsort((current_distances + squared_norms, assignments))
    rank_in_cluster = np.arange(len(order)) - (sizes.cumsum() - sizes).repeat(sizes)
    movable_rows = order[(rank_in_cluster >= min_cluster_size) | (sizes < min_cluster_size).repeat(sizes)]
    small_clusters = np.flatnonzero(sizes < min_cluster_size)
    move_costs = distances[np.ix_(movable_rows, small_clusters)] - current_distances[movable_rows, None]
    slots, selected = linear_sum_assignment(move_costs.T.repeat(min_cluster_size, 0))
    assignments[movable_rows[selected]] = small_clusters[slots // min_cluster_size]


def quantize(
    x: np.ndarray, max_clusters: int, min_cluster_size: int, rng: np.random.Generator, custom: Quantizer | None = None
) -> np.ndarray:
    """Return consecutive cluster indices from the `custom` quantizer or k-means, and check the clusters' sizes."""
    labels = (custom or fit_constrained_k_means)(x, max_clusters, min_cluster_size, rng)
    _, clusters, sizes = np.unique(labels, return_inverse=True, return_counts=True)
    if clusters.shape != (len(x),) or sizes.min() < min_cluster_size:
        raise RemoteSafeError(f"`quantizer` must put each sample in a cluster of at least {min_cluster_size} samples.")
    return clusters
