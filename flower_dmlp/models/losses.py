"""Loss functions and output activations. Arrays have shape (logits, rows), which NumPy reduces fastest.

To add a classification loss for gossip, implement `Criterion`, register it in `CRITERIA`, and add its name to
`DmlpConfig.loss`. docs/architecture.md lists what a regression loss or the encrypted mode needs besides.
"""

from dataclasses import dataclass
from typing import Protocol

import numpy as np

from flower_base.evaluation.metrics import compute_squared_error

EPSILON = 1e-7  # Keeps logarithms and quotients finite in float32.
_MIN_RELATIVE_LOGIT = -30  # Keeps denormal numbers, which are very slow, out of the softmax's backward pass.
_MIN_PRIOR = 1e-4  # Keeps the logit of a class with no rows finite.


def count_logits(n_classes: int) -> int:
    """Return the number of logits: one for regression (`n_classes` = 0) or two classes, else one for each class."""
    return n_classes if n_classes > 2 else 1


class Criterion(Protocol):
    """A loss as a function of predictions, which are probabilities or regression values."""

    def compute_value(self, predictions: np.ndarray, targets: np.ndarray) -> float:
        """Return the mean loss over rows."""

    def compute_gradient(self, predictions: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """Return the gradient of each row's loss with respect to that row's predictions."""


class SquaredError:
    """Half the squared distance between the predictions and the targets."""

    def compute_value(self, predictions: np.ndarray, targets: np.ndarray) -> float:
        return 0.5 * compute_squared_error(predictions, targets)

    def compute_gradient(self, predictions: np.ndarray, targets: np.ndarray) -> np.ndarray:
        return predictions - targets


class CrossEntropy:
    """The negative log-likelihood of the true class."""

    def compute_value(self, predictions: np.ndarray, targets: np.ndarray) -> float:
        return float(-np.log(self._compute_likelihood(predictions, targets)).mean())

    def compute_gradient(self, predictions: np.ndarray, targets: np.ndarray) -> np.ndarray:
        signs = targets if len(targets) > 1 else 2 * targets - 1
        return -signs / self._compute_likelihood(predictions, targets)

    def _compute_likelihood(self, predictions: np.ndarray, targets: np.ndarray) -> np.ndarray:
        if len(targets) > 1:
            return np.maximum((predictions * targets).sum(axis=0), EPSILON)
        differences = 1 - targets[0] - predictions[0]
        probabilities = np.abs(differences)
        return np.maximum(probabilities, EPSILON)


CRITERIA: dict[str, Criterion] = {"cross-entropy": CrossEntropy(), "squared": SquaredError()}


@dataclass(frozen=True)
class Loss:
    """The output activation for `n_classes` classes (0 for regression), followed by the criterion called `name`."""

    n_classes: int
    name: str = "cross-entropy"

    @property
    def criterion(self) -> Criterion:
        """The loss on predictions. Regression always uses the squared error."""
        return CRITERIA[self.name if self.n_classes else "squared"]

    @property
    def is_canonical(self) -> bool:
        """Whether the activation is the criterion's canonical link, so that the logits' gradient is ŷ − y."""
        return self.n_classes == 0 or self.name == "cross-entropy"

    def encode_targets(self, y: np.ndarray, one_hot_dtype: type = np.float32) -> np.ndarray:
        """Convert (rows,) class indices or values to (logits, rows) targets, one-hot for more than two classes."""
        if self.n_classes > 2:
            return (np.arange(self.n_classes)[:, None] == y).astype(one_hot_dtype)
        return y.astype(np.float32)[None]

    def predict(self, logits: np.ndarray) -> np.ndarray:
        """Apply the output activation: the identity for regression, a sigmoid for two classes, else a softmax."""
        if self.n_classes == 0:
            return logits.copy()
        if self.n_classes <= 2:
            return 0.5 + 0.5 * np.tanh(0.5 * logits)
        probabilities = np.exp(np.maximum(logits - logits.max(axis=0), _MIN_RELATIVE_LOGIT))
        probabilities /= probabilities.sum(axis=0)
        return probabilities

    def compute_prior_logits(self, targets: np.ndarray) -> np.ndarray:
        """Return the (logits,) constants whose prediction is the mean of `targets`."""
        mean = targets.mean(axis=1, dtype=np.result_type(targets, np.float32))
        if self.n_classes == 0:
            return mean
        mean = np.clip(mean, _MIN_PRIOR, 1 - _MIN_PRIOR)
        if self.n_classes <= 2:
            return np.log(mean / (1 - mean))
        logits = np.log(mean)
        return logits - logits.mean()

    def compute_value(self, predictions: np.ndarray, targets: np.ndarray) -> float:
        return self.criterion.compute_value(predictions, targets)

    def compute_gradient(self, logits: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """Return the gradient of the mean loss with respect to `logits`."""
        predictions = self.predict(logits)
        if not self.is_canonical:
            return self.backpropagate(predictions, self.criterion.compute_gradient(predictions, targets))
        gradient = predictions  # The buffer is reused in place.
        gradient -= targets
        gradient /= targets.shape[1]
        return gradient

    def backpropagate(self, predictions: np.ndarray, gradient: np.ndarray) -> np.ndarray:
        """Convert each row's `gradient` with respect to `predictions` to the mean's gradient with respect to logits."""
        if self.n_classes > 2:
            gradient = predictions * (gradient - (gradient * predictions).sum(axis=0))
        elif self.n_classes:
            gradient = gradient * predictions * (1 - predictions)
        return gradient / gradient.shape[1]
