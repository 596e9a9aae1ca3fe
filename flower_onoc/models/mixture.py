"""The default class model of tables: a mixture density, whose negative logarithm is the error.

The density integrates to one in the columns' original units. Each node can therefore standardize its columns
independently, and the errors of different nodes remain comparable.
"""

from collections import Counter
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy.special import logsumexp

from flower_base.storage.store import Record
from flower_onoc.config import OnocConfig
from flower_onoc.encoders.basic import Encoder, encode_with_cache
from flower_onoc.limits import MIN_CLUSTER_SIZE
from flower_onoc.models.decoder_profiles import MAX_INDEPENDENT_ZEROS
from flower_onoc.models.holdout import MAX_TRAINING_SAMPLES, HoldoutStatistics, cross_validate
from flower_onoc.models.mixture_components import MixtureComponents
from flower_onoc.models.quantizer import quantize
from flower_onoc.outliers import OutlierBounds, find_outlier_cells, find_outlier_rows, is_sentinel_like, remove_outliers
from flower_onoc.owner import Arrays, Owner
from flower_onoc.samples import Samples, Table


class _Level(NamedTuple):
    """The resolution of one mixture."""

    min_rows_per_centroid: int
    min_neighbours: int  # Rows that a component's covariance is fitted to.
    neighbour_factor: int  # The same minimum, as a multiple of the target cluster size.


_LEVELS = (_Level(20, 60, 3), _Level(5, 24, 3), _Level(5, 12, 2))  # Coarse to fine. Their log densities are averaged.
_DEFAULT_CLUSTER_SIZE = 20
_MAX_CODEBOOK_CELLS = 60_000  # Bounds the size of a wide table's model.
_MAX_BATCH_ROWS = 500
_MAX_BATCH_CELLS = 5_000_000

_LINEAR_RANGE = 8.0  # Standardization is linear within this many scales of the centre, and logarithmic beyond.
_STD_PER_MEAN_DEVIATION = 1.25  # √(π / 2), as for a normal distribution.
_RESOLUTION_FACTOR = 0.6  # A discrete column's minimum scale, as a share of the step between its values.
_MIN_VARIANCE = 0.005  # Of a component, in standardized units.
_WIDE_TABLE_COLUMNS = 300  # From this width on, the pooled minimum scale has its full weight.

_MAX_CATEGORIES = 500
_MAX_CLUSTERED_CATEGORIES = 16  # Only the most frequent categories of a column affect the clustering.
_UNKNOWN_CATEGORY_COUNT = 30  # Unknown categories share their probability as if there were this many.
_CATEGORY_PRIOR_ROWS = 10.0  # The weight of the class's category frequencies in each component's.

_MISSING_RATE_PRIOR = 0.01  # Keeps the cost of a missing value finite in a column that had none.
_MAX_ROW_Z_SCORE = 5.0  # So that a few cells in a long tail, such as a rare word's count, do not isolate a row.
_FREQUENT_SENTINEL_RATE = 0.1  # A more frequent sentinel is expected in probes too.
# The weight of an outlier cell: see `_compute_log_density`.
_SENTINEL_BASE_WEIGHT = 0.002
_SENTINEL_RATE_FACTOR = 30
_OUTLIER_BASE_COST = 4
_OUTLIER_MAX_COST = 55


class ColumnScaler(NamedTuple):
    """A class's standardization of each column, with logarithmic tails so that no single cell dominates."""

    centre: np.ndarray
    scale: np.ndarray

    @classmethod
    def fit(cls, x: np.ndarray, min_cluster_size: int) -> tuple[ColumnScaler, np.ndarray]:
        """Return the scaler, and each column's resolution in standardized units."""
        observed_counts = np.isfinite(x).sum(0)
        is_estimable = observed_counts >= min_cluster_size
        centre = np.where(is_estimable, np.nansum(x, 0) / np.maximum(observed_counts, 1), 0)
        deviations = np.nan_to_num(np.abs(x - centre))
        std = _STD_PER_MEAN_DEVIATION * deviations.sum(0) / np.maximum(observed_counts, 1)
        # A column with too few values discloses only their order of magnitude.
        magnitude = 10 ** np.log10(np.where(std > 0, std, 1)).round()
        std = np.where(is_estimable, std, magnitude)

        differences = np.diff(np.sort(x, 0), axis=0)
        min_difference = np.where(differences > 0, differences, np.inf).min(0, initial=np.inf)
        step = np.where(np.isfinite(min_difference), min_difference / 2, np.abs(centre) / 100)
        step = np.where((np.nan_to_num(x) % 1 == 0).all(0), 1, step)
        resolution = _RESOLUTION_FACTOR * np.maximum(np.where(is_estimable, step, 0), 1e-100)
        resolution = np.maximum(resolution, _compute_pooled_resolution(deviations))
        scale = np.hypot(std, resolution)
        return cls(centre, scale), resolution / scale

    def transform(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the standardized cells, and the logarithm of the transform's derivative at each."""
        z = (x - self.centre) / (self.scale * _LINEAR_RANGE)
        return _LINEAR_RANGE * np.arcsinh(z), -np.log(self.scale * np.hypot(1, z))


def _compute_pooled_resolution(deviations: np.ndarray) -> np.ndarray:
    """Compute a minimum scale for the nearly constant columns of a wide table, from the other columns.

    Without it, hundreds of sharp peaks, such as the background pixels of flattened images, would dominate the error.
    """
    mean = deviations.mean(0)
    mean_square = np.square(deviations).mean(0)
    varies = mean_square > 0
    if not varies.any():
        return np.zeros(len(mean))
    nonzero_deviation = mean_square[varies] / mean[varies]  # The typical size of a deviation that is not zero.
    max_resolution = np.full(len(mean), np.inf)
    max_resolution[varies] = nonzero_deviation**2 / (_STD_PER_MEAN_DEVIATION * mean[varies])
    weight = 0.5 * min(1, len(mean) / _WIDE_TABLE_COLUMNS)
    return weight * np.minimum(np.quantile(nonzero_deviation, 0.25), max_resolution)


@dataclass(eq=False)
class MixturePipeline:
    """Fits mixtures of Student's t components to the numeric columns, each with its own category frequencies."""

    config: OnocConfig
    owner: Owner
    encoder: Encoder | None

    def encode(self, data: Samples) -> Table:
        if self.encoder:
            return Table.from_array_like(encode_with_cache(self.encoder, data))
        assert isinstance(data, Table)
        return data

    def fit(
        self, data: Samples, counts: np.ndarray, min_cluster_size: int, rng: np.random.Generator
    ) -> tuple[Record, HoldoutStatistics]:
        # Duplicate rows are normal in a table of few categories, so they count, up to a limit.
        weights = np.minimum(counts, min_cluster_size * np.median(counts))
        total_weight = float(weights.sum())
        order = rng.permutation(len(data))[:MAX_TRAINING_SAMPLES]
        table = self.encode(data[order])
        missing_rates = (np.isnan(table.numbers).mean(0) + _MISSING_RATE_PRIOR) / (1 + 2 * _MISSING_RATE_PRIOR)

        inliers, row_indices, is_removed = _remove_table_outliers(table, min_cluster_size)
        weights = weights[order][row_indices]
        # Fewer than `min_cluster_size` outliers in a column must not be detectable from the model.
        outlier_rates = np.maximum(is_removed.sum(0) - min_cluster_size + 1, 0) / (len(inliers) + 1)
        # Probes will contain a frequent sentinel too, so the rows that set the rejection threshold keep it.
        is_restored = is_removed & (outlier_rates > _FREQUENT_SENTINEL_RATE)
        probes = replace(inliers, numbers=np.where(is_restored, table.numbers[row_indices], inliers.numbers))

        def fit_rows(rows: np.ndarray) -> Record:
            categories, arrays = self._fit_density(inliers[rows], weights[rows], min(min_cluster_size, len(rows)), rng)
            arrays |= {"gaps": missing_rates, "wild": outlier_rates}
            return Record({"categories": categories, "mass": total_weight}, arrays)

        def compute_fold_errors(rows: np.ndarray, holdout: np.ndarray) -> np.ndarray:
            model = fit_rows(rows)
            # A removed outlier should cost as much as a typical value, and not as much as a missing one.
            corrections = np.log(missing_rates * model.arrays["scale"] * np.e)
            is_corrected = is_removed[holdout] & ~is_restored[holdout]
            return self.compute_errors(model, probes[holdout]) + is_corrected @ corrections

        statistics = cross_validate(len(inliers), compute_fold_errors, with_learning_curve=False)
        return fit_rows(np.arange(len(inliers))), statistics

    def _fit_density(
        self, table: Table, weights: np.ndarray, min_cluster_size: int, rng: np.random.Generator
    ) -> tuple[list[list[str]], Arrays]:
        """Return the categories of each text column, and the arrays of all levels."""
        scaler, resolution = ColumnScaler.fit(table.numbers, min_cluster_size)
        x, _ = scaler.transform(table.numbers)
        categories = [_select_categories(cells, min_cluster_size) for cells in table.texts.T]
        category_indices = _encode_categories(table.texts, categories)
        one_hot = [c[:, None] == np.arange(1, min(c.max(), _MAX_CLUSTERED_CATEGORIES) + 1) for c in category_indices]
        points = np.hstack([np.nan_to_num(x), *one_hot]).astype(np.float32)
        arrays = {"centre": scaler.centre, "scale": scaler.scale}
        arrays |= OutlierBounds.fit(table.numbers, scaler.scale, min_cluster_size).to_arrays()

        target_size = self.owner.compute_cluster_size(len(x), min_cluster_size, _DEFAULT_CLUSTER_SIZE)
        max_centroids = min(self.config.centroids, _MAX_CODEBOOK_CELLS // max(x.shape[1], 1))
        row_budget = min(max_centroids * _LEVELS[-1].min_rows_per_centroid, len(x))
        min_noise = _MIN_VARIANCE + resolution**2
        zero, log_derivative = scaler.transform(np.zeros(x.shape[1]))
        zero_log_densities = []
        for index, level in enumerate(_LEVELS):
            max_clusters = max(1, min(row_budget // level.min_rows_per_centroid, len(x) // target_size))
            min_neighbours = max(level.min_neighbours, level.neighbour_factor * target_size)
            clusters = quantize(points, max_clusters, min_cluster_size, rng, self.owner.quantizer)
            components = MixtureComponents.fit(x, points, clusters, min_neighbours, min_noise, min_cluster_size)
            log_weights = np.log(np.bincount(clusters, weights) / weights.sum())
            marginals = components.compute_marginal_log_density(zero) + log_weights[:, None]
            zero_log_densities.append(logsumexp(marginals, 0) + log_derivative)
            arrays |= components.to_arrays(f"{index}.") | {f"{index}.shares": log_weights}
            for column, (indices, names) in enumerate(zip(category_indices, categories, strict=True)):
                arrays[f"{index}.text{column}"] = _fit_category_frequencies(indices, len(names), clusters, weights)
        arrays["zeros"] = _compute_zero_corrections(table.numbers, scaler.scale, np.mean(zero_log_densities, 0))
        return categories, arrays

    def compute_errors(self, model: Record, features: Table) -> np.ndarray:
        batch_size = min(_MAX_BATCH_ROWS, _MAX_BATCH_CELLS // len(features.columns))
        starts = range(0, len(features), batch_size)
        return np.concatenate([_compute_errors(model, features[start : start + batch_size]) for start in starts])


def _remove_table_outliers(table: Table, min_cluster_size: int) -> tuple[Table, np.ndarray, np.ndarray]:
    """Return the table without outliers, the indices of its rows, and a mask of its cells that were set to NaN."""
    outlier_cells = find_outlier_cells(table.numbers, min_cluster_size)
    x = np.where(outlier_cells, np.nan, table.numbers)
    scaler, _ = ColumnScaler.fit(x, min_cluster_size)
    z, _ = scaler.transform(x)
    z = np.nan_to_num(z).clip(-_MAX_ROW_Z_SCORE, _MAX_ROW_Z_SCORE)
    outlier_rows = find_outlier_rows(z, outlier_cells, min_cluster_size)
    x, row_indices = remove_outliers(table.numbers, outlier_cells, outlier_rows, min_cluster_size)
    return replace(table[row_indices], numbers=x), row_indices, np.isnan(x) & outlier_cells[row_indices]


def _select_categories(cells: np.ndarray, min_cluster_size: int) -> list[str]:
    """Return the categories that enough rows share. Rare ones, such as people's names, are not stored."""
    min_count = min(min_cluster_size, max(2, len(cells) // MIN_CLUSTER_SIZE))
    return [name for name, count in Counter(cells).most_common(_MAX_CATEGORIES) if count >= min_count]


def _encode_categories(texts: np.ndarray, categories: list[list[str]]) -> list[np.ndarray]:
    """Return each column's category indices, which start at 1. An unknown category is 0."""
    lookups = ({name: index for index, name in enumerate(names, 1)} for names in categories)
    return [
        np.array([lookup.get(cell, 0) for cell in cells], np.intp)
        for lookup, cells in zip(lookups, texts.T, strict=True)
    ]


def _fit_category_frequencies(
    indices: np.ndarray, category_count: int, clusters: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    """Return the log frequencies (1 + categories, components), shrunk toward those of the whole class."""
    counts = np.zeros((category_count + 1, clusters.max() + 1))
    np.add.at(counts, (indices, clusters), weights)
    class_counts = counts.sum(1, keepdims=True) + 0.5
    prior_counts = _CATEGORY_PRIOR_ROWS * class_counts / class_counts.sum()
    frequencies = (counts + prior_counts) / (counts.sum(0) + _CATEGORY_PRIOR_ROWS)
    frequencies[0] /= _UNKNOWN_CATEGORY_COUNT
    return np.log(frequencies)


def _compute_zero_corrections(x: np.ndarray, scale: np.ndarray, zero_log_density: np.ndarray) -> np.ndarray:
    """Compute, for each column, what to add to the log density of a cell that is exactly zero.

    Many columns are zero in most rows. A smooth density would rate that peak by the spread of the other values, so
    the observed frequency of zeros replaces it.
    """
    zero_rates = (x == 0).sum(0) / np.maximum(np.isfinite(x).sum(0), 1)
    unobserved = np.minimum(zero_log_density + np.log(scale), -np.log(2 * len(x)))
    log_zero_rates = np.log(np.maximum(zero_rates, 1e-9))
    corrections = np.where(zero_rates > 0, log_zero_rates, unobserved) - zero_log_density
    return corrections * MAX_INDEPENDENT_ZEROS / max(x.shape[1], MAX_INDEPENDENT_ZEROS)


def _compute_errors(model: Record, table: Table) -> np.ndarray:
    """Compute e = −log n (p(x) + p(x with its out-of-bounds cells as outliers)), for a class of n rows.

    The class size acts as the prior, so the smallest error belongs to the most probable class.
    """
    x = table.numbers
    category_indices = _encode_categories(table.texts, model.meta["categories"])
    log_density = _compute_log_density(model.arrays, x, category_indices, np.zeros(x.shape, bool))
    outlier_cells = OutlierBounds.from_arrays(model.arrays).find_violations(x)
    rows = np.flatnonzero(outlier_cells.any(1))
    if len(rows):
        row_categories = [indices[rows] for indices in category_indices]
        as_outliers = _compute_log_density(model.arrays, x[rows], row_categories, outlier_cells[rows])
        as_inliers = log_density[rows]
        combined = np.logaddexp(as_inliers, as_outliers)
        log_density[rows] = combined
    return -(log_density + np.log(model.meta["mass"]))


def _compute_log_density(
    arrays: Arrays, numbers: np.ndarray, category_indices: list[np.ndarray], outlier_cells: np.ndarray
) -> np.ndarray:
    """Compute the log density of each row, with its `outlier_cells` independent of its other cells.

    An outlier's density is w / |x − centre|. If it looks like a sentinel, w = 0.002 + 30 s², for the column's outlier
    rate s in training, which approximates the peak that a component would fit to a frequent one. Otherwise
    w = exp(−min(4 + D, 55)) for D columns, which is small enough that a distant value still separates classes.
    """
    missing_rates = arrays["gaps"]
    outlier_rates = arrays["wild"]
    x, log_derivatives = ColumnScaler(arrays["centre"], arrays["scale"]).transform(numbers)
    cell_terms = np.where(np.isnan(x), np.log(missing_rates), np.log1p(-missing_rates) + log_derivatives)
    cell_terms += (numbers == 0) * arrays["zeros"]
    cell_terms += np.log1p(-outlier_rates)
    if outlier_cells.any():
        distances = np.hypot(numbers - arrays["centre"], arrays["scale"])
        sentinel_log_weights = np.log(_SENTINEL_BASE_WEIGHT + _SENTINEL_RATE_FACTOR * outlier_rates**2)
        cost = min(_OUTLIER_BASE_COST + x.shape[1], _OUTLIER_MAX_COST)
        log_weights = np.where(is_sentinel_like(numbers), sentinel_log_weights, -cost)
        cell_terms[outlier_cells] = (log_weights - np.log(distances))[outlier_cells]
        x[outlier_cells] = np.nan
    level_densities = []
    for index in range(len(_LEVELS)):
        log_prior = np.tile(arrays[f"{index}.shares"], (len(x), 1))
        for column, indices in enumerate(category_indices):
            log_prior += arrays[f"{index}.text{column}"][indices]
        components = MixtureComponents.from_arrays(arrays, f"{index}.")
        level_densities.append(np.logaddexp.reduce(components.compute_log_density(x, log_prior), 1))
    return np.mean(level_densities, 0) + cell_terms.sum(1)
