"""The encoder interface, the encoders that need no PyTorch, and a cache of the latest probes' features."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

import numpy as np

from flower_base.crypto.keys import compute_digest, compute_stream_digest
from flower_base.errors import RemoteSafeError, UserError
from flower_onoc.samples import Images, Table

_MAX_CATEGORIES = 200  # One-hot columns for each categorical column of a reference table.
_MAX_Z_SCORE = 1e6  # Squares and their sums stay finite in float32.
_FOURIER_FREQUENCIES = 512
_LINEAR_RANGE = 1.5  # Beyond this z-score, values are compressed logarithmically, so that no single cell dominates.


class Encoder(Protocol):
    """Maps images or a table to one float32 feature vector for each sample."""

    name: str  # Stored with a model and compared in the handshake, so it must not change between versions.

    def __call__(self, data: Any) -> np.ndarray: ...


@runtime_checkable
class AugmentingEncoder(Encoder, Protocol):
    """An encoder of images that can also encode slightly warped copies of them."""

    def encode_with_warps(self, data: Any, pair_count: int) -> np.ndarray:
        """Return the features (images, 1 + 2 `pair_count`, D) of each image and then of its warped copies."""


_feature_cache: list[tuple[object, bytes, Any]] = []  # At most one entry: the encoder, a digest, and the features.
clear_feature_cache = _feature_cache.clear


def encode_with_cache[T](encoder: Callable[[Any], T], data: Images | Table) -> T:
    """Encode `data`, or reuse the features if another node of this process has just encoded the same images."""
    if isinstance(data, Table):
        return encoder(data)
    digest = compute_stream_digest(f"{x.shape}{x.dtype}".encode() + x.tobytes() for x in data.iter_batches())
    for cached_encoder, cached_digest, features in _feature_cache:
        if cached_encoder == encoder and cached_digest == digest:
            return features
    _feature_cache.clear()  # Before encoding, so that memory never holds two batches.
    features = encoder(data)
    _feature_cache[:] = [(encoder, digest, features)]
    return features


def get_component_name(component: object) -> str:
    """Return the name of a function, or of an object's class."""
    return str(getattr(component, "__name__", type(component).__name__))


class FunctionEncoder:
    """Wraps a function from a batch of samples to their feature vectors, and validates its results."""

    def __init__(self, function: Callable[[Any], Any]) -> None:
        self.function = function
        self.name = get_component_name(function)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, FunctionEncoder) and other.function == self.function

    def __call__(self, data: Images | Table) -> np.ndarray:
        batches = [self.function(batch) for batch in data.iter_batches()]
        batches = [batch.detach().cpu() if hasattr(batch, "detach") else batch for batch in batches]
        batches = [np.asarray(batch, np.float32).reshape(len(batch), -1) for batch in batches]
        if sum(map(len, batches)) != len(data) or len({batch.shape[1] for batch in batches}) > 1:
            raise RemoteSafeError(
                f"`encoder` must return one vector of a fixed length for each of {len(data)} samples."
            )
        features = np.concatenate(batches)
        if not np.isfinite(features).all():
            raise RemoteSafeError("`encoder` returned NaN or infinity. Fix it, or impute the missing values.")
        return features


class ReferenceEncoder:
    """Standardizes numbers and one-hot encodes categories with the statistics of a public reference table.

    Standardizing with a node's own statistics would remove what distinguishes its class.
    """

    def __init__(self, reference: Any) -> None:
        if isinstance(reference, str | Path):
            from flower_base.files.samples import read_samples

            reference = read_samples(reference).x
        self.reference = reference
        table = Table.from_array_like(reference)
        if len(table) < 2:
            raise UserError(f"`reference` must have at least 2 rows, but has {len(table)}. Use a larger table.")
        column_types = [(name.casefold(), column_type) for name, column_type in table.columns.items()]
        content = repr((column_types, table.texts.tolist())).encode() + table.numbers.tobytes()
        self.name = f"reference {compute_digest(content).hex()[:16]}"

    def __call__(self, data: Images | Table) -> np.ndarray:
        if not isinstance(data, Table):
            raise RemoteSafeError("A reference table does not apply to images. Remove `reference`.")
        reference = Table.from_array_like(self.reference, data.columns)
        observed = np.ma.masked_invalid(reference.numbers)
        mean = observed.mean(0).filled(0)
        std = observed.std(0).filled(0)
        z_scores = np.nan_to_num((data.numbers - mean) / np.where(std > 0, std, 1))
        missing_indicators = np.isnan(data.numbers[:, np.isnan(reference.numbers).any(0)])
        blocks = [z_scores, missing_indicators]
        for reference_cells, cells in zip(reference.texts.T, data.texts.T, strict=True):
            categories, counts = np.unique(reference_cells, return_counts=True)
            blocks.append(cells[:, None] == categories[np.argsort(-counts)[:_MAX_CATEGORIES]])
        return np.hstack(blocks).clip(-_MAX_Z_SCORE, _MAX_Z_SCORE).astype(np.float32)


class FourierFeatureEncoder:
    """Maps standardized rows to random Fourier features, whose inner products approximate a Gaussian kernel.

    The features have unit norm. The kernel's width is the total standard deviation of the reference table.
    """

    def __init__(self, standardizer: ReferenceEncoder) -> None:
        self.standardizer = standardizer
        self.name = standardizer.name
        self._kernels_by_columns: dict[tuple[tuple[str, str], ...], tuple[np.ndarray, float]] = {}

    def __call__(self, data: Images | Table) -> np.ndarray:
        x = self._standardize(data)
        assert isinstance(data, Table)
        columns = tuple(data.columns.items())
        if columns not in self._kernels_by_columns:
            reference = Table.from_array_like(self.standardizer.reference, data.columns)
            width = self._standardize(reference).var(0).sum() ** 0.5
            # Unlike a `Generator`'s, this stream is the same in every version of NumPy.
            frequencies = np.random.RandomState(0).normal(size=(x.shape[1], _FOURIER_FREQUENCIES))
            self._kernels_by_columns[columns] = frequencies, width or 1
        frequencies, width = self._kernels_by_columns[columns]
        phases = x @ frequencies / width
        return (np.hstack([np.cos(phases), np.sin(phases)]) / _FOURIER_FREQUENCIES**0.5).astype(np.float32)

    def _standardize(self, data: Images | Table) -> np.ndarray:
        return np.asarray(_LINEAR_RANGE * np.arcsinh(self.standardizer(data).astype(np.float64) / _LINEAR_RANGE))
