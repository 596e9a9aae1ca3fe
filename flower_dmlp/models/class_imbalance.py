"""Measures of class imbalance, which scale the step size, the penalties and the validation loss."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from flower_base.evaluation.metrics import compute_squared_error

_RARE_FRACTION = 0.2  # A class is rare below this fraction of a uniform prior: 10% of two classes, or 2% of ten.
_MIN_LEARNABLE_ROWS = 10  # A smaller class cannot be learned, so it must not affect how the others are trained.


@dataclass(frozen=True)
class ClassImbalance:
    """The row count of each class, empty for regression. The balance measures lie in (0, 1]: 1 if none is rare."""

    class_counts: tuple[int, ...] = ()

    @classmethod
    def from_targets(cls, targets: np.ndarray, n_classes: int) -> ClassImbalance:
        """Count the classes in (logits, rows) `targets`."""
        counts = np.count_nonzero(_expand_binary(targets), axis=1).tolist() if n_classes else []
        return cls(tuple(counts))

    @property
    def minority_row_count(self) -> int:
        """The number of rows outside the largest class, and at least 1."""
        return max(sum(self.class_counts) - max(self.class_counts, default=0), 1)

    @property
    def minority_balance(self) -> float:
        """min(1, 10 q), where q is the minority's fraction of the rows. The loss's curvature scales as q (1 − q)."""
        if not self.class_counts:
            return 1.0
        return min(1.0, 2 * self.minority_row_count / sum(self.class_counts) / _RARE_FRACTION)

    @cached_property
    def rarest_class_balance(self) -> float:
        """The reciprocal of the largest weight of a learnable class, and at most `minority_balance`."""
        learnable_weights = self._class_weights[np.array(self.class_counts) >= _MIN_LEARNABLE_ROWS]
        return min(self.minority_balance, 1 / float(learnable_weights.max(initial=1)))

    @property
    def mean_balance(self) -> float:
        """√(`minority_balance` × `rarest_class_balance`), which scales the lasso and the evidence thresholds."""
        return float((self.minority_balance * self.rarest_class_balance) ** 0.5)

    def compute_balanced_error(self, predictions: np.ndarray, targets: np.ndarray) -> float:
        """Return the mean squared error of (logits, rows) `predictions`, reweighted so that no class is rare.

        Without weights, a rare class hardly affects the score. The weight of a class multiplies both its rows and
        its probabilities, so the score remains a proper scoring rule.
        """
        if self.rarest_class_balance == 1:
            return compute_squared_error(predictions, targets)
        class_weights = np.minimum(self._class_weights, 1 / self.rarest_class_balance)
        weighted_probabilities = _expand_binary(predictions) * class_weights[:, None]
        one_hot = _expand_binary(targets)
        residuals = weighted_probabilities / weighted_probabilities.sum(axis=0) - one_hot
        errors = np.square(residuals)[: len(targets)].sum(axis=0)
        return float(np.average(errors, weights=class_weights @ one_hot))

    @property
    def _class_weights(self) -> np.ndarray:
        """max(1, 0.2 / (C × prior)) for each of the C classes."""
        counts = np.maximum(self.class_counts, 1)
        return np.maximum(1, _RARE_FRACTION * counts.sum() / max(len(counts), 1) / counts)


def _expand_binary(probabilities: np.ndarray) -> np.ndarray:
    """Convert (logits, rows) `probabilities` to (classes, rows), by appending a binary task's negative class."""
    return probabilities if len(probabilities) > 1 else np.vstack([probabilities, 1 - probabilities])
