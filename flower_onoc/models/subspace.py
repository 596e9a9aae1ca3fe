"""The default class model of images and embeddings: a codebook, and the subspaces that it spans."""

from dataclasses import dataclass
from itertools import chain

import numpy as np

from flower_base.node.runtime import use_single_blas_thread
from flower_base.storage.store import Record
from flower_onoc.config import OnocConfig
from flower_onoc.encoders.basic import AugmentingEncoder, Encoder, FunctionEncoder, ReferenceEncoder, encode_with_cache
from flower_onoc.models.holdout import MAX_TRAINING_SAMPLES, HoldoutStatistics, create_folds, cross_validate
from flower_onoc.models.quadratic_form import (
    FORM_ERRORS_KEY,
    compress_features,
    compute_log_errors,
    compute_quadratic_form,
)
from flower_onoc.models.quantizer import compute_centroids, quantize, reduce_dimensions
from flower_onoc.models.subspace_decoders import select_decoder
from flower_onoc.outliers import OutlierBounds, find_outlier_cells, find_outlier_rows, is_sentinel_like, remove_outliers
from flower_onoc.owner import Arrays, Owner
from flower_onoc.samples import Samples

_DEFAULT_CLUSTER_SIZE = 12
_WITHIN_CLUSTER_SAMPLES = 3000  # A class of this size also stores the within-cluster covariance of so many samples.
# A model of n images gets 400 / n pairs of warped copies, up to the four that exist. Large classes gain nothing.
_WARP_PAIR_BUDGET = 400
_MAX_WARP_PAIRS = 4
# What treating a cell as an outlier adds to the log error: see `_compute_batch_errors`.
_SENTINEL_COST = 0.2
_OUTLIER_COST = 3.0
_CHANCE_MATCH_COST = 8.0
_MAX_OUTLIER_SHARE = 0.25  # A probe with more cells out of bounds is scored as it is.
_MAX_ABS_VALUE = 1e15  # Squares stay finite in float32.
_VALUES_PER_BATCH = 2_000_000  # A batch fits in the CPU cache.


class _AugmentedFeatures:
    """A class's feature vectors, and those of warped copies: for each image, as many as its smallest fold needs."""

    def __init__(self, encoder: Encoder, data: Samples, *, augment: bool, with_learning_curve: bool) -> None:
        self._pair_budget = _WARP_PAIR_BUDGET if augment and isinstance(encoder, AugmentingEncoder) else 0
        pair_counts = np.full(len(data), self._get_pair_count(len(data)))
        for rows, _ in chain(*create_folds(len(data), with_learning_curve=with_learning_curve).values()):
            previous_counts = pair_counts[rows]
            pair_counts[rows] = np.maximum(previous_counts, self._get_pair_count(len(rows)))
        warped_count = np.count_nonzero(pair_counts)
        self._views = np.empty(0, np.float32)  # (warped images, views, features). View 0 is the original.
        self._view_indices = np.cumsum(pair_counts > 0) - 1
        for pair_count in sorted(set(pair_counts.tolist()) - {0}, reverse=True):
            assert isinstance(encoder, AugmentingEncoder)
            rows = np.flatnonzero(pair_counts == pair_count)
            views = encoder.encode_with_warps(data[rows], pair_count)
            if len(rows) == warped_count:
                self._views = views
                break
            if not len(self._views):
                self._views = np.zeros((warped_count, *views.shape[1:]), np.float32)
            self._views[self._view_indices[rows], : views.shape[1]] = views
        self.features: np.ndarray = self._views[:, 0].copy() if pair_counts.all() else encoder(data)

    def compute_codebook(self, features: np.ndarray, clusters: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """Return the centroids (clusters, views, features). Each view averages the same samples as the original."""
        pair_count = self._get_pair_count(len(rows))
        if not pair_count:
            return compute_centroids(features, clusters, rows)[:, None]
        centroids = compute_centroids(self._views.reshape(len(self._views), -1), clusters, self._view_indices[rows])
        return centroids.reshape(-1, *self._views.shape[1:])[:, : 1 + 2 * pair_count]

    def _get_pair_count(self, sample_count: int) -> int:
        return min(self._pair_budget // sample_count, _MAX_WARP_PAIRS)


@dataclass(eq=False)
class SubspacePipeline:
    """Encodes and quantizes a class, and fits a decoder that receives only the centroids."""

    config: OnocConfig
    owner: Owner
    encoder: Encoder
    scattering_config: OnocConfig | None  # None unless `encoder` is the scattering encoder.
    is_private: bool = False  # Whether it scores the models of `PrivateTrainer`.

    def __post_init__(self) -> None:
        self.decoder = self.owner.decoder or select_decoder(self.config, is_private=self.is_private)

    def encode(self, data: Samples) -> np.ndarray:
        return encode_with_cache(self.encoder, data)

    def fit(
        self, data: Samples, counts: np.ndarray, min_cluster_size: int, rng: np.random.Generator
    ) -> tuple[Record, HoldoutStatistics]:
        assert not self.is_private
        # NumPy and PyTorch calls alternate, and the idle library's threads would spin meanwhile.
        with use_single_blas_thread():
            return self._fit(data[rng.permutation(len(data))[:MAX_TRAINING_SAMPLES]], min_cluster_size, rng)

    def _fit(self, data: Samples, min_cluster_size: int, rng: np.random.Generator) -> tuple[Record, HoldoutStatistics]:
        with_learning_curve = self.config.balance and self.config.decoder != "kernel"
        augmented = _AugmentedFeatures(
            self.encoder, data, augment=self.config.augment, with_learning_curve=with_learning_curve
        )
        features = augmented.features
        extra_arrays: Arrays = {}
        # The built-in image encoders give vectors of bounded norm. Other encoders may give any values.
        if isinstance(self.encoder, FunctionEncoder | ReferenceEncoder):
            features = _remove_feature_outliers(features, min_cluster_size)
            if not self.owner.decoder:
                extra_arrays = OutlierBounds.fit(features, features.var(0).mean() ** 0.5, min_cluster_size).to_arrays()
        points = features if self.owner.quantizer else reduce_dimensions(features, rng)
        form_errors = [np.zeros(0)]

        def fit_rows(rows: np.ndarray) -> Arrays:
            cluster_size = self._select_cluster_size(len(rows), min_cluster_size)
            max_clusters = self.owner.limit_cluster_count(self.config.centroids, len(rows))
            clusters = quantize(points[rows], max_clusters, cluster_size, rng, self.owner.quantizer)
            codebook = augmented.compute_codebook(features, clusters, rows)
            sizes = np.bincount(clusters).repeat(codebook.shape[1])
            arrays = self.decoder.fit(codebook.reshape(len(sizes), -1), sizes)
            if len(rows) < _WITHIN_CLUSTER_SAMPLES or self.owner.decoder:
                return arrays
            deviations = (features[rows[:_WITHIN_CLUSTER_SAMPLES]] - arrays["mean"]) @ arrays["basis"]
            deviations -= arrays["codebook"][clusters[:_WITHIN_CLUSTER_SAMPLES]]
            return arrays | {"within": deviations.T @ deviations / _WITHIN_CLUSTER_SAMPLES}

        def compute_fold_errors(rows: np.ndarray, holdout: np.ndarray) -> np.ndarray:
            arrays = fit_rows(rows)
            if len(rows) + len(holdout) == len(features) and not self.owner.decoder:
                mean, matrix = compute_quadratic_form(arrays, self.scattering_config)
                compressed = compress_features(features[holdout], self.scattering_config)
                form_errors.append(compute_log_errors(mean, matrix, compressed))
            return self.decoder.errors(arrays, features[holdout])

        statistics = cross_validate(len(features), compute_fold_errors, with_learning_curve=with_learning_curve)
        if not self.owner.decoder:
            extra_arrays[FORM_ERRORS_KEY] = np.sort(np.concatenate(form_errors))
        return Record({}, fit_rows(np.arange(len(features))) | extra_arrays), statistics

    def _select_cluster_size(self, sample_count: int, min_cluster_size: int) -> int:
        """Return the minimum size to enforce. A class that fills all centroids reaches the target size on average."""
        size = min(min_cluster_size, sample_count)
        target_size = self.owner.grain or _DEFAULT_CLUSTER_SIZE
        # A server must not relax the minimum by asking for fewer centroids than the default.
        centroid_count = max(self.config.centroids, OnocConfig.model_fields["centroids"].default)
        if self.owner.quantizer or sample_count >= centroid_count * target_size:
            return size
        return self.owner.compute_cluster_size(sample_count, size, _DEFAULT_CLUSTER_SIZE)

    def compute_errors(self, model: Record, features: np.ndarray) -> np.ndarray:
        batches = np.array_split(features, features.size // _VALUES_PER_BATCH + 1)
        return np.concatenate([self._compute_batch_errors(model.arrays, batch) for batch in batches])

    def _compute_batch_errors(self, arrays: Arrays, features: np.ndarray) -> np.ndarray:
        """Compute min(e(x), e(x with the mean in its out-of-bounds cells) + Σ (cost + 8 / D) over those cells).

        The last term offsets that the remaining cells of a few columns D may match the mean by chance.
        """
        if self.owner.decoder or "low" not in arrays:  # Only features of unbounded norm have outlier bounds.
            return self.decoder.errors(arrays, features)
        errors = self.decoder.errors(arrays, features.clip(-_MAX_ABS_VALUE, _MAX_ABS_VALUE))
        outlier_cells = OutlierBounds.from_arrays(arrays).find_violations(features)
        rows = np.flatnonzero(outlier_cells.any(1) & (outlier_cells.mean(1) <= _MAX_OUTLIER_SHARE))
        if len(rows):
            features = features[rows]
            outlier_cells = outlier_cells[rows]
            costs = np.where(is_sentinel_like(features), _SENTINEL_COST, _OUTLIER_COST)
            imputed_errors = self.decoder.errors(arrays, np.where(outlier_cells, arrays["mean"], features))
            imputed_errors += (costs + _CHANCE_MATCH_COST / features.shape[1]).sum(1, where=outlier_cells)
            row_errors = errors[rows]
            min_errors = np.minimum(row_errors, imputed_errors)
            errors[rows] = min_errors
        return errors


def _remove_feature_outliers(features: np.ndarray, min_cluster_size: int) -> np.ndarray:
    """Replace outlier cells by their column's median, and drop outlier rows."""
    outlier_cells = find_outlier_cells(features, min_cluster_size)
    columns = outlier_cells.any(0)
    if columns.any():
        cells = np.ma.masked_array(features[:, columns], outlier_cells[:, columns])
        features = features.copy()
        features[:, columns] = np.where(cells.mask, np.ma.median(cells, 0).filled(0), cells.data)
    outlier_rows = find_outlier_rows(features, outlier_cells, min_cluster_size)
    features, _ = remove_outliers(features, np.zeros_like(outlier_cells), outlier_rows, min_cluster_size)
    return features
