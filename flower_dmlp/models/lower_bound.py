"""The lower bound on a regression's predictions, so that a quantity such as an amount is never negative.

There is no upper bound, since a sum of trends may rightly exceed every training label.
"""

import math

import numpy as np
from pydantic import Field

from flower_base.protocol.serialization import ProtocolMessage
from flower_base.storage.store import StoredSchema

_GRID_STEPS = 64  # Between the least label and the median. A coarser grid would bias the lowest predictions.


class LowerBound(ProtocolMessage, StoredSchema):
    """Maps a prediction p to max(p − `shift`, `minimum`). Without the shift, clipping would raise the mean."""

    minimum: float = Field(alias="minimum")
    shift: float = Field(alias="shift")

    @classmethod
    def fit(cls, minimum: float, predictions: np.ndarray, mean: float | None = None) -> LowerBound:
        """Return the bound at `minimum` under which `predictions` have the `mean`, by default their present one."""
        excess = np.sort(predictions, axis=None)[::-1].astype(np.float64) - minimum
        total = excess.sum() if mean is None else len(excess) * (mean - minimum)
        # This is the Euclidean projection onto a simplex.
        return cls(minimum=minimum, shift=float(((excess.cumsum() - total) / np.arange(1, len(excess) + 1)).max()))

    def compute_bias(self, predictions: np.ndarray, mean: float) -> float:
        """Return the constant to add to `predictions`, so that they have the `mean` once they are bounded."""
        return self.shift - self.fit(self.minimum, predictions, mean).shift

    def apply(self, predictions: np.ndarray) -> np.ndarray:
        """Return the bounded `predictions`. NaN is preserved."""
        shifted = predictions - self.shift
        bounded: np.ndarray = np.maximum(shifted, self.minimum)
        return bounded


def compute_min_prediction(labels: np.ndarray, weights: np.ndarray | None) -> float:
    """Return the least of the regression `labels`, rounded up so that a prediction does not show its exact value."""
    values = np.unique(labels if weights is None else labels[weights > 0])
    minimum = float(values[0])
    step = 2.0 ** (math.frexp(float(np.median(values) - minimum) / _GRID_STEPS)[1] - 1)
    return minimum if len(values) == 1 else math.ceil(minimum / step) * step


def bound_predictions(predictions: np.ndarray, minimum: float | None) -> np.ndarray:
    """Return `predictions` with the same mean and none below `minimum`, or unchanged if that is None."""
    return predictions if minimum is None else LowerBound.fit(minimum, predictions).apply(predictions)
