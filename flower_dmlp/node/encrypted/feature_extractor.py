"""A party's whitened feature map, fitted without labels: a basis expansion or the owner's fixed torch module."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from flower_base.errors import RemoteSafeError
from flower_base.files.schema import Schema, schema_of
from flower_base.node.identity import NodeIdentity
from flower_base.protocol.progress import report_progress
from flower_base.storage.store import Record
from flower_dmlp.models.mlp import Network
from flower_dmlp.models.node_model import MISSING_MODULE_MESSAGE, is_module_instance, load_weights
from flower_dmlp.node.data_profile import DataProfile, compute_pooled_std
from flower_dmlp.node.encrypted.whitening import Whitening, fit_whitening, select_category_inputs
from flower_dmlp.node.model_records import ENCODER_ARRAY_PREFIX, FeatureExtractorMetadata, add_prefix, select_prefixed
from flower_dmlp.owner import Owner
from flower_dmlp.preprocessing.arrays import Matrix, RawFeatures
from flower_dmlp.preprocessing.basis_expansion import (
    MAX_WHITENED_DIMENSIONS,
    IndicatorBasis,
    PiecewiseLinearBasis,
    compute_total_variance,
)
from flower_dmlp.preprocessing.feature_encoder import NO_COLUMNS, FeatureEncoder, omit_inputs
from flower_dmlp.rows import Rows, sample_features, split_into_batches, subsample_evenly

_MAX_PIECEWISE_LINEAR_FEATURES = 640
_FOURIER_FEATURE_COUNT = 256
_FOURIER_VARIANCE_RATIO = 0.5  # Relative to the total variance of the other features.
_FOURIER_FADE_COLUMNS = 32  # With more columns, Fourier features are mostly noise, so their variance is reduced.
_MAX_FIT_ROWS = 65_536  # More rows would give the same quantiles and directions.
_MAX_FIT_CELLS = 2**26  # Bounds the memory of a dense sample.
_BATCH_CELLS = 2**21  # Bounds the memory of one batch of expanded features.
_MIN_BATCH_ROWS = 256  # Amortizes the encoder's overhead per batch.
_BASIS_ARRAY_PREFIX = "basis"
_MODULE_WEIGHTS_KEY = "module"


@dataclass
class _BasisExpansion:
    """Piecewise-linear functions and value indicators of each number, and random Fourier features for interactions."""

    encoder: FeatureEncoder
    piecewise_linear: PiecewiseLinearBasis
    indicators: IndicatorBasis
    piecewise_linear_means: np.ndarray
    indicator_means: np.ndarray
    frequencies: np.ndarray
    phases_and_amplitudes: np.ndarray
    omitted_inputs: np.ndarray  # The rare categories, which would displace the other features.

    @classmethod
    def fit(cls, encoder: FeatureEncoder, inputs: Matrix, rng: np.random.Generator) -> _BasisExpansion:
        omitted_inputs = encoder.find_rare_categories()
        numbers, categories = encoder.split_inputs(omit_inputs(inputs, omitted_inputs))
        piecewise_linear = PiecewiseLinearBasis.fit(numbers, _MAX_PIECEWISE_LINEAR_FEATURES)
        indicators = IndicatorBasis.fit(numbers)
        linear_features = piecewise_linear.transform(numbers)
        return cls(
            encoder,
            piecewise_linear,
            indicators,
            linear_features.mean(axis=0),
            indicators.transform(numbers).mean(axis=0, dtype=np.float32),
            *_draw_fourier_features(linear_features, piecewise_linear.columns, categories, rng),
            omitted_inputs,
        )

    @classmethod
    def from_arrays(cls, encoder: FeatureEncoder, arrays: dict[str, np.ndarray]) -> _BasisExpansion:
        bases = PiecewiseLinearBasis.from_arrays(arrays), IndicatorBasis.from_arrays(arrays)
        means = arrays["mean_ramps"], arrays["mean_marks"]
        omitted_inputs = arrays.get("omitted", NO_COLUMNS)  # Formats 2 and 3 omit none.
        return cls(encoder, *bases, *means, arrays["frequencies"], arrays["waves"], omitted_inputs)

    def to_arrays(self) -> dict[str, np.ndarray]:
        return {
            **self.piecewise_linear.to_arrays(),
            **self.indicators.to_arrays(),
            "mean_ramps": self.piecewise_linear_means,
            "mean_marks": self.indicator_means,
            "frequencies": self.frequencies,
            "waves": self.phases_and_amplitudes,
            "omitted": self.omitted_inputs,
        }

    def transform(self, x: RawFeatures, dtype: type) -> tuple[Matrix, Matrix]:
        """Return the encoded inputs of the raw rows `x`, and their features in the precision `dtype`."""
        numeric_columns = self.encoder.retained_columns[: len(np.unique(self.piecewise_linear.columns))]
        inputs, missing_mask = self.encoder.transform_with_missing(x, numeric_columns)
        return inputs, self._expand(omit_inputs(inputs, self.omitted_inputs).astype(dtype, copy=False), missing_mask)

    def _expand(self, inputs: Matrix, missing_mask: np.ndarray) -> Matrix:
        """Return the features of encoded `inputs`. A missing value gets the mean features, not those of the mean."""
        numbers, categories = self.encoder.split_inputs(inputs)
        linear = self.piecewise_linear.transform(numbers)
        indicators = self.indicators.transform(numbers)
        if missing_mask.any():
            linear = np.where(missing_mask[:, self.piecewise_linear.columns], self.piecewise_linear_means, linear)
            indicators = np.where(missing_mask[:, self.indicators.columns], self.indicator_means, indicators)
        phases, amplitudes = self.phases_and_amplitudes
        fourier = linear @ self.frequencies[: linear.shape[1]] + categories @ self.frequencies[linear.shape[1] :]
        fourier += phases
        np.cos(fourier, out=fourier)
        fourier *= amplitudes
        if not hasattr(categories, "tocsr"):
            return np.hstack([linear, indicators, fourier, categories], dtype=inputs.dtype)
        from scipy import sparse

        dense_features = sparse.csr_array(np.hstack([linear, indicators, fourier], dtype=inputs.dtype))
        return sparse.hstack([dense_features, categories], format="csr")


@dataclass
class _ModuleExpansion:
    """The outputs of the owner's torch `module`, with fixed `weights`."""

    encoder: FeatureEncoder
    module: Any
    weights: np.ndarray

    def to_arrays(self) -> dict[str, np.ndarray]:
        return {_MODULE_WEIGHTS_KEY: self.weights}

    def transform(self, x: RawFeatures, dtype: type) -> tuple[Matrix, Matrix]:
        """As in `_BasisExpansion`, but the module sets the precision."""
        inputs = self.encoder.transform(x)
        return inputs, self._network.compute_outputs(inputs).T

    @cached_property
    def _network(self) -> Network:
        return load_weights(_create_network(self.module, self.encoder, seed=0), self.weights)


@dataclass
class FeatureExtractor:
    """A party's hidden layer: a map from raw columns to uncorrelated features with mean 0 and variance 1."""

    expansion: _BasisExpansion | _ModuleExpansion
    whitening: Whitening
    metadata: FeatureExtractorMetadata

    @classmethod
    def fit(cls, identity: NodeIdentity, x: RawFeatures, label_holder: str, module: Any) -> FeatureExtractor:
        """Fit the extractor to all rows `x` of the node `identity`, for a training with `label_holder`."""
        expansion, whitening = _fit_feature_map(x, identity.private_seed, module)
        metadata = FeatureExtractorMetadata(
            node=identity.name,
            label_holder=label_holder,
            columns=expansion.encoder.columns,
            row_shape=expansion.encoder.row_shape,
            training_schema=schema_of(x),
        )
        extractor = cls(expansion, whitening, metadata)
        category_inputs = select_category_inputs(expansion.encoder, x.shape[0])
        # The label holder fits `CategoryEffects` instead.
        if category_inputs.size and module is None and identity.name != label_holder:
            batches = ((inputs, features) for _, inputs, features in extractor.iter_batches(x))
            extractor.whitening = whitening.add_categories(category_inputs, batches)
        sample = sample_features(Rows(x))
        output_std = compute_pooled_std(extractor.compute_outputs(sample))
        metadata.data_profile = DataProfile.from_training_data(extractor, sample, output_std)
        return extractor

    @classmethod
    def from_record(cls, record: Record, module: Any) -> FeatureExtractor:
        metadata = FeatureExtractorMetadata.model_validate(record.meta)
        encoder = metadata.create_encoder(record.arrays)
        arrays = select_prefixed(_BASIS_ARRAY_PREFIX, record.arrays)
        whitening = Whitening.from_arrays(arrays)
        if _MODULE_WEIGHTS_KEY in arrays:
            return cls(_ModuleExpansion(encoder, module, arrays[_MODULE_WEIGHTS_KEY]), whitening, metadata)
        return cls(_BasisExpansion.from_arrays(encoder, arrays), whitening, metadata)

    def to_record(self) -> Record:
        arrays = add_prefix(ENCODER_ARRAY_PREFIX, self.encoder.to_arrays())
        arrays |= add_prefix(_BASIS_ARRAY_PREFIX, self.expansion.to_arrays() | self.whitening.to_arrays())
        return Record(self.metadata.model_dump(mode="json"), arrays)

    @property
    def encoder(self) -> FeatureEncoder:
        return self.expansion.encoder

    @property
    def variances(self) -> np.ndarray:
        """The variance of each feature before whitening. The ridge penalty favours the larger ones."""
        return self.whitening.variances

    @property
    def schema(self) -> Schema:
        """The column formats with which to read prediction data."""
        return self.encoder.get_schema(self.metadata.training_schema)

    def compute_outputs(self, x: RawFeatures) -> np.ndarray:
        """Return zeros: a party cannot know which columns matter, so `DataProfile` must assume that all do."""
        self.encoder.transform(x)  # Raises an error that names any absent column.
        return np.zeros((x.shape[0], 1))

    def find_readable_rows(self, data: Rows, owner: Owner) -> np.ndarray:
        """Return a mask of the rows that can be scored, or raise `RemoteSafeError` if `data` has drifted."""
        self.metadata.data_profile.check_drift(self, data, owner)
        return self.metadata.data_profile.find_scorable_rows(self, data.x)

    def iter_batches(self, x: RawFeatures) -> Iterator[tuple[slice, Matrix, np.ndarray]]:
        """Yield for each batch of `x` its slice, its encoded inputs, and its (rows, features) whitened features."""
        data = Rows(x)
        batch_size = max(_BATCH_CELLS // max(*self.whitening.projection.shape, 1), _MIN_BATCH_ROWS)
        for batch in split_into_batches(x.shape[0], batch_size):
            report_progress("Encoding its rows", 10 * batch.start // x.shape[0], 10)
            # In double precision, a row's features do not depend on the other rows of its batch.
            inputs, features = self.expansion.transform(data.take_features(batch), np.float64)
            yield batch, inputs, self.whitening.transform(features, inputs)


def _fit_feature_map(x: RawFeatures, seed: int, module: Any) -> tuple[_BasisExpansion | _ModuleExpansion, Whitening]:
    """Fit both stages to the rows `x`. A torch `module`, if given, replaces the basis expansion."""
    if module is None:
        encoder, inputs = FeatureEncoder.fit(x, "robust")
    else:
        encoder, inputs = FeatureEncoder.fit(x, "raw" if is_module_instance(module) else "plain")
    max_rows = _MAX_FIT_ROWS if hasattr(inputs, "tocsr") else _MAX_FIT_CELLS // max(inputs.shape[1], 1)
    sample = subsample_evenly(np.arange(inputs.shape[0]), min(max_rows, _MAX_FIT_ROWS))
    inputs = inputs[sample]
    rng = np.random.default_rng(seed)
    expansion: _BasisExpansion | _ModuleExpansion
    if module is None:
        expansion = _BasisExpansion.fit(encoder, inputs, rng)
    else:
        expansion = _ModuleExpansion(encoder, module, _create_network(module, encoder, seed).weights)
    # The learner and the noise assume that the features are white, including those of rows with missing values.
    _, features = expansion.transform(Rows(x).take_features(sample), np.float32)
    return expansion, fit_whitening(features, rng)


def _create_network(module: Any, encoder: FeatureEncoder, seed: int) -> Network:
    if module is None:
        raise RemoteSafeError(MISSING_MODULE_MESSAGE)
    from flower_dmlp.models.torch_network import TorchNetwork

    return TorchNetwork(module, encoder.input_shape, MAX_WHITENED_DIMENSIONS, seed, is_feature_extractor=True)


def _draw_fourier_features(
    linear_features: np.ndarray, source_columns: np.ndarray, categories: Matrix, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Draw the frequencies, and the phases and amplitudes, of Fourier features of numbers' ranks and `categories`."""
    count = _FOURIER_FEATURE_COUNT
    # The piecewise-linear features of one number add up to its rank, so they share one frequency.
    starts = np.flatnonzero(np.diff(source_columns, prepend=-1))
    rank_std = np.add.reduceat(linear_features, starts, axis=1).std(axis=0) if len(starts) else np.ones(0)
    number_frequencies = rng.normal(size=(len(starts), count)) / (rank_std[:, None] + 1e-6)
    category_frequencies = rng.normal(size=(categories.shape[1], count)) * 2**0.5
    category_variance = compute_total_variance(categories)
    effective_column_count = max(len(starts) + 2 * category_variance, 1)
    frequencies = np.vstack([number_frequencies[source_columns], category_frequencies])
    frequencies /= effective_column_count**0.5
    variance_ratio = _FOURIER_VARIANCE_RATIO * min(_FOURIER_FADE_COLUMNS / effective_column_count, 1) ** 2
    total_variance = compute_total_variance(linear_features) + category_variance
    # If its argument has a variance of about 1, a cosine of amplitude a has the variance a² (1 − 1 / e) / 2.
    amplitude = (2 * variance_ratio * total_variance / count / (1 - 1 / np.e)) ** 0.5
    phases = rng.uniform(0, 2 * np.pi, count)
    return frequencies.astype(np.float32), np.array([phases, np.full(count, amplitude)], np.float32)
