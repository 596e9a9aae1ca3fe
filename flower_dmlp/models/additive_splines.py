"""An MLP with an additive shortcut: a linear spline of each numeric column, added to the logits.

In a few Adam steps an MLP learns only smooth functions. The splines have knots at the quantiles and are linear in
their coefficients, so one whitened Newton step fits them (`node/gossip/spline_solver.py`).
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from flower_dmlp.models.mlp import CHUNK_ROWS, Mlp
from flower_dmlp.preprocessing.arrays import Matrix, NamedArrays
from flower_dmlp.preprocessing.basis_expansion import IndicatorBasis, PiecewiseLinearBasis
from flower_dmlp.preprocessing.feature_encoder import FeatureEncoder
from flower_dmlp.preprocessing.scaling import DenseScaler
from flower_dmlp.rows import split_into_batches, subsample_evenly

SPLINE_SAMPLE_ROWS = 8192  # Enough rows to estimate the knots and the whitening.
_INDICATOR_SAMPLE_ROWS = 65_536  # Indicators are for single values, which need more rows.
_MAX_SPLINE_COLUMNS = 40  # A node with more numeric columns has no splines.
_DEFAULT_SEGMENTS = 48  # For all of a node's columns together.
_MIN_SEGMENTS_PER_COLUMN = 4  # Fewer would add nothing to the MLP.
_MAX_BASIS_VALUES = 2**24  # Bounds rows × segments and rows × indicators, which stay in memory during training.
_FEATURE_MEANS_KEY = "levels"


@dataclass(frozen=True)
class SplineBasis:
    """The splines' features: a constant, the numeric columns, their linear segments, and their value indicators."""

    segments: PiecewiseLinearBasis
    indicators: IndicatorBasis
    feature_means: np.ndarray  # (features,), with 0 for the constant so that centering preserves it.

    @classmethod
    def fit(cls, encoder: FeatureEncoder, inputs: Matrix, logit_count: int) -> SplineBasis | None:
        """Fit a basis to the encoded `inputs`. Return None if there are too many columns, rows or logits, or none."""
        max_size = _MAX_BASIS_VALUES // inputs.shape[0]
        column_count = len(encoder.retained_columns) if isinstance(encoder.scaler, DenseScaler) else 0
        fits_memory = _MIN_SEGMENTS_PER_COLUMN * max(column_count, logit_count) <= max_size
        if not (0 < column_count <= _MAX_SPLINE_COLUMNS and fits_memory):
            return None
        numbers, _ = encoder.split_inputs(subsample_evenly(inputs, _INDICATOR_SAMPLE_ROWS))
        sample = subsample_evenly(numbers, SPLINE_SAMPLE_ROWS)
        segment_count = max(min(_DEFAULT_SEGMENTS, max_size), _MIN_SEGMENTS_PER_COLUMN * column_count)
        segments = PiecewiseLinearBasis.fit(sample, segment_count)
        indicators = IndicatorBasis.fit(numbers, max_size)
        feature_means = _expand_numbers(sample, segments, indicators).mean(axis=1)
        feature_means[0] = 0
        return cls(segments, indicators, feature_means)

    @classmethod
    def from_arrays(cls, arrays: NamedArrays) -> SplineBasis | None:
        """Return the basis that is stored in `arrays`, or None if the model has no splines."""
        if _FEATURE_MEANS_KEY not in arrays:
            return None
        segments = PiecewiseLinearBasis.from_arrays(arrays)
        return cls(segments, IndicatorBasis.from_arrays(arrays), arrays[_FEATURE_MEANS_KEY])

    def to_arrays(self) -> NamedArrays:
        return self.segments.to_arrays() | self.indicators.to_arrays() | {_FEATURE_MEANS_KEY: self.feature_means}


def _expand_numbers(numbers: np.ndarray, segments: PiecewiseLinearBasis, indicators: IndicatorBasis) -> np.ndarray:
    """Return the uncentered (features, rows) features of (rows, columns) `numbers`."""
    segments_start = 1 + numbers.shape[1]
    indicators_start = segments_start + len(segments.columns)
    features = np.empty((indicators_start + len(indicators.columns), len(numbers)), numbers.dtype)
    features[0] = 1
    features[1:segments_start] = numbers.T
    segments.transform_into(features[1:segments_start].T, features[segments_start:indicators_start])
    features[indicators_start:] = indicators.transform(numbers).T
    return features


class SplineMlp:
    """The sum of an MLP and splines. `weights` holds the MLP's weights, then the (logits, features) `coefficients`."""

    def __init__(self, mlp: Mlp, encoder: FeatureEncoder, basis: SplineBasis, logit_count: int) -> None:
        self.mlp = mlp
        self._encoder = encoder
        self._basis = basis
        mlp_size = mlp.weights.size
        self.weights = np.pad(mlp.weights, (0, logit_count * len(basis.feature_means)))
        mlp.set_weight_buffer(self.weights[:mlp_size])
        self.coefficients = self.weights[mlp_size:].reshape(logit_count, -1)

    def compute_features(self, x: Matrix) -> np.ndarray:
        """Return the centered (features, rows) spline features of the inputs `x`."""
        features = np.empty((len(self._basis.feature_means), x.shape[0]), self.weights.dtype)
        for rows, chunk in self._iter_feature_chunks(x):
            features[:, rows] = chunk
        features -= self._basis.feature_means[:, None]
        return features

    def compute_outputs(self, x: Matrix) -> np.ndarray:
        outputs = self.mlp.compute_outputs(x)
        logits = outputs[: len(self.coefficients)]
        logits -= self.coefficients @ self._basis.feature_means[:, None]
        for rows, chunk in self._iter_feature_chunks(x):
            logits[:, rows] += self.coefficients @ chunk.astype(logits.dtype, copy=False)
        return outputs

    def _iter_feature_chunks(self, x: Matrix) -> Iterator[tuple[slice, np.ndarray]]:
        numbers, _ = self._encoder.split_inputs(x)
        for rows in split_into_batches(len(numbers), CHUNK_ROWS):
            yield rows, _expand_numbers(numbers[rows], self._basis.segments, self._basis.indicators)
