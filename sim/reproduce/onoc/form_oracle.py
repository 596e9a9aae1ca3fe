"""What a node replies to crafted encrypted probes, computed exactly but without the cost of encryption."""

from collections.abc import Callable, Sequence

import numpy as np

from flower_base.crypto.bfv import MODULUS
from flower_base.crypto.quadratic_form import SCALE, QuadraticForm
from flower_onoc.models.quadratic_form import compute_quadratic_form
from flower_onoc.node.model_records import ClassModel, compute_feature_scale

DenseQuery = Callable[[np.ndarray, float], np.ndarray]
"""Maps integer vectors (probes, features), and a request's `scale`, to the values of the form."""
SparseQuery = Callable[[Sequence[int], Sequence[int], float], int]
"""Maps the indices and values of one vector's non-zero features, and a request's `scale`, to the form's value."""

ZERO_MEAN_SCALE = 1e-30  # At this `scale` a node rounds μ to zero, which leaves xᵀ (s² I − BᵀB) x.
_MAX_SCALED_RADIUS = 900  # A node refuses a `scale` that makes its radius longer than about 935.


class FormOracle:
    """The quadratic form of `model`. An attack may use `scale` and the queries, but not `mean` or `matrix`."""

    def __init__(self, model: ClassModel) -> None:
        feature_scale = compute_feature_scale([model])
        assert feature_scale
        self.scale = _MAX_SCALED_RADIUS / feature_scale.radius
        self.mean, matrix = compute_quadratic_form(model.fitted.arrays, model.scattering_config)
        self._form = QuadraticForm(np.rint(matrix * SCALE).astype(np.int64))
        self.matrix = self._form.matrix / SCALE
        self.query_count = 0

    def query_errors(self, features: np.ndarray) -> np.ndarray:
        """Return the log errors of real feature vectors, up to a constant that is the same for all."""
        return np.asarray(np.log(np.maximum(self.query_dense(np.rint(features * self.scale), self.scale), 1)))

    def query_dense(self, vectors: np.ndarray, scale: float) -> np.ndarray:
        """Implement `DenseQuery`."""
        self.query_count += len(vectors)
        return self._form.evaluate_plaintext(np.rint(self.mean * scale), vectors)

    def query_sparse(self, indices: Sequence[int], values: Sequence[int], scale: float) -> int:
        """Implement `SparseQuery`, modulo `MODULUS`. The `values` may be as large as a ciphertext's slots allow."""
        self.query_count += 1
        columns = self._form.matrix[:, indices]
        x = np.array(values, object)
        result = SCALE**2 * (x @ x) - x @ (columns.T @ columns).astype(object) @ x
        if scale != ZERO_MEAN_SCALE:
            mean = np.rint(self.mean * scale).astype(np.int64)
            projected = self._form.matrix @ mean
            result -= 2 * (x @ (SCALE**2 * mean[indices] - projected @ columns).astype(object))
            result += int(SCALE**2 * (mean @ mean) - projected @ projected)
        return int(result % MODULUS)
