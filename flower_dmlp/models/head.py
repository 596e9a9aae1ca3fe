"""The output head, which converts the mean of the nodes' outputs to a prediction."""

import math

import numpy as np

from flower_dmlp.config import DmlpConfig
from flower_dmlp.models.losses import Loss, count_logits

_MIXING_STREAM = 1  # Separates the mixing matrix's random stream from the other uses of the public seed.
_MIN_CORRECTED_FRACTION = 1e-3  # A lower bound proportional to the probability preserves the ranking of the rows.


class OutputHead:
    """The fixed, public map from (outputs, rows) values s to logits: ``s[:C] + V @ relu(s[C:])``.

    The first C outputs are logits. The others are joint units, which model interactions between nodes.
    """

    def __init__(self, config: DmlpConfig, n_classes: int) -> None:
        self.logit_count = count_logits(n_classes)
        self.joint_unit_count = 0 if config.preset == "paper" else config.joint_units
        self.output_count = self.logit_count + self.joint_unit_count
        # Each logit has as many positive as negative coefficients, so it can be convex or concave.
        signs = np.tile(np.resize([1, -1], self.joint_unit_count), (self.logit_count, 1))
        signs = np.random.default_rng([config.seed, _MIXING_STREAM]).permuted(signs, axis=1)
        self._mixing_matrix = (signs / np.sqrt(max(self.joint_unit_count, 1))).astype(np.float32)

    def forward(self, outputs: np.ndarray) -> np.ndarray:
        """Return the (logits, rows) logits of `outputs`."""
        if not self.joint_unit_count:
            return outputs
        logits, joint_units = outputs[: self.logit_count], outputs[self.logit_count :]
        activations = np.maximum(joint_units, 0)
        return logits + self._mixing_matrix @ activations

    def backward(self, outputs: np.ndarray, gradient: np.ndarray) -> np.ndarray:
        """Convert a `gradient` with respect to the logits to one with respect to `outputs`."""
        if not self.joint_unit_count:
            return gradient
        joint_gradient = np.dot(self._mixing_matrix.T, gradient)
        joint_gradient *= outputs[self.logit_count :] > 0
        return np.concatenate([gradient, joint_gradient])


def predict_from_mean_outputs(mean_outputs: np.ndarray, config: DmlpConfig, n_classes: int) -> np.ndarray:
    """Convert the nodes' (rows, outputs) `mean_outputs` to predictions, shaped as by `format_predictions`."""
    outputs = np.asarray(mean_outputs, dtype=np.float64).T
    if config.preset == "paper":
        # Secure aggregation rounds the sum, so a mean of probabilities can lie just outside [0, 1].
        predictions = np.clip(outputs, 0, 1) if n_classes else outputs
    else:
        predictions = Loss(n_classes).predict(OutputHead(config, n_classes).forward(outputs))
    return format_predictions(predictions, n_classes)


def format_predictions(predictions: np.ndarray, n_classes: int) -> np.ndarray:
    """Convert (logits, rows) `predictions` to (rows, n_classes) probabilities, or to (rows,) regression values."""
    if n_classes == 0:
        return predictions[0]
    if n_classes == 2:
        predictions = np.concatenate([1 - predictions, predictions])
    return (predictions / predictions.sum(axis=0)).T


def correct_randomized_response(probabilities: np.ndarray, epsilon: float) -> np.ndarray:
    """Return the true classes' probabilities for a model of format 1 that was trained with `--label-epsilon`.

    Randomized response replaced a label by each other class with probability 1 / (e^ε + C − 1).
    """
    excess = probabilities - 1 / (math.exp(epsilon) + probabilities.shape[-1] - 1)
    excess = np.maximum(excess, _MIN_CORRECTED_FRACTION * probabilities)
    return np.asarray(excess / excess.sum(axis=-1, keepdims=True))
