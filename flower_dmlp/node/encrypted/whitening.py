"""The last stage of a party's feature map, which makes its features uncorrelated, with mean 0 and variance 1."""

from collections.abc import Iterable

import numpy as np
from pydantic import Field

from flower_dmlp.node.encrypted.messages import BLOCK_ROWS
from flower_dmlp.preprocessing.arrays import Matrix, StoredArrays
from flower_dmlp.preprocessing.basis_expansion import MAX_WHITENED_DIMENSIONS, compute_whitening
from flower_dmlp.preprocessing.feature_encoder import FeatureEncoder

_MAX_EXACT_WHITENING_WIDTH = 1500  # Wider covariance matrices are too slow to decompose.
_SUBSPACE_OVERSAMPLING = 64  # Extra directions, which make subspace iteration accurate for the leading ones.
MAX_CATEGORY_FEATURES = 3072  # The time of the whitening is cubic in this, and that of a product is linear.
_MAX_BLOCK_CELLS = 2**28  # Bounds the memory of a block of the passive party's features, at two bytes each.


class Whitening(StoredArrays):
    """An affine map to white features. `variances` are those of its directions before whitening."""

    projection: np.ndarray = Field(alias="projection")
    center: np.ndarray = Field(alias="centre")
    variances: np.ndarray = Field(alias="variances")
    # At a passive party with rare categories: the indices of their inputs, and the projection of those inputs.
    category_inputs: np.ndarray | None = Field(default=None, alias="category_inputs")
    category_projection: np.ndarray | None = Field(default=None, alias="category_projection")

    def transform(self, features: Matrix, inputs: Matrix) -> np.ndarray:
        """Return the white features of rows that have the expanded `features` and the encoded `inputs`."""
        white_features: np.ndarray = features @ self.projection - self.center
        if self.category_inputs is not None:
            white_features += inputs[:, self.category_inputs] @ self.category_projection
        return white_features

    def add_categories(self, category_inputs: np.ndarray, batches: Iterable[tuple[Matrix, np.ndarray]]) -> Whitening:
        """Return the joint whitening of the present features and the indicators at `category_inputs`.

        `batches` has the encoded inputs and the white features of all rows: a sample would misjudge a rare category.
        """
        from scipy import sparse

        # The other features regain their variances, which are their priors. A constant feature gives the means.
        scales = np.sqrt(self.variances)
        dense_count = 1 + len(scales)
        dense_products = np.zeros((dense_count + len(category_inputs), dense_count))
        category_products = sparse.csr_array((len(category_inputs), len(category_inputs)))
        for inputs, features in batches:
            dense = np.column_stack([np.ones(len(features)), features * scales])
            indicators = sparse.csr_array(inputs[:, category_inputs], dtype=np.float64)
            dense_products += np.vstack([dense.T @ dense, indicators.T @ dense])
            category_products += indicators.T @ indicators
        moments = np.hstack([dense_products, np.vstack([dense_products[dense_count:].T, category_products.toarray()])])
        row_count = moments[0, 0]
        mean = moments[0, 1:] / row_count
        directions, variances = compute_whitening(
            moments[1:, 1:] / row_count - np.outer(mean, mean), max_count=len(mean)
        )
        dense_directions = scales[:, None] * directions[: len(scales)]
        return Whitening(
            projection=self.projection @ dense_directions,
            center=self.center @ dense_directions + mean @ directions,
            variances=variances,
            category_inputs=category_inputs,
            category_projection=directions[len(scales) :].astype(np.float32),
        )


def select_category_inputs(encoder: FeatureEncoder, row_count: int) -> np.ndarray:
    """Return the inputs of the most frequent rare categories, as many as a party with `row_count` rows can add."""
    max_count = _MAX_BLOCK_CELLS // min(row_count, BLOCK_ROWS) - MAX_WHITENED_DIMENSIONS
    return encoder.find_rare_categories()[: min(max_count, MAX_CATEGORY_FEATURES)]


def fit_whitening(features: Matrix, rng: np.random.Generator) -> Whitening:
    """Whiten the leading principal directions of dense or sparse `features`."""
    row_count, width = features.shape
    mean = np.asarray(features.mean(axis=0), np.float32)
    if width <= _MAX_EXACT_WHITENING_WIDTH and isinstance(features, np.ndarray):
        subspace = np.eye(width, dtype=np.float32)
        centered = features - mean
    else:  # Subspace iteration finds a subspace that nearly contains the leading directions.
        rank = min(MAX_WHITENED_DIMENSIONS + _SUBSPACE_OVERSAMPLING, row_count, width)
        subspace = rng.standard_normal((width, rank), np.float32)
        for _ in range(2):
            centered = features @ subspace - mean @ subspace
            subspace = np.linalg.qr(features.T @ centered - np.outer(mean, centered.sum(axis=0)))[0]
        centered = features @ subspace - mean @ subspace
    directions, variances = compute_whitening((centered.T @ centered).astype(np.float64) / row_count)
    projection = subspace @ directions.astype(np.float32)
    return Whitening(projection=projection, center=mean @ projection, variances=variances)
