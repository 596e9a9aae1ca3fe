"""A multi-layer perceptron in NumPy, whose weights are views of one flat buffer.

These networks are small, so a hand-written backward pass is faster than an autograd library, and avoids its import
time. Inputs have shape (rows, inputs) and are dense or sparse. Outputs have shape (outputs, rows).
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple, Protocol

import numpy as np

from flower_dmlp.config import Activation
from flower_dmlp.preprocessing.arrays import Matrix

CHUNK_ROWS = 2048  # The rows of one inference pass, whose activations fit a core's cache.


class Network(Protocol):
    """A network that gradient descent can train. Changing the flat `weights` in place changes the network."""

    weights: np.ndarray

    def compute_outputs(self, x: Matrix) -> np.ndarray:
        """Return the outputs for any number of rows, for inference."""

    def forward(self, x: Matrix, rng: np.random.Generator) -> np.ndarray:
        """Return the outputs for a training batch, and cache what `backward` needs. `rng` seeds any dropout."""

    def backward(self, gradient: np.ndarray) -> np.ndarray:
        """Convert a `gradient` with respect to the last batch's outputs to one with respect to `weights`."""


class Layer(NamedTuple):
    """Views of one layer's part of a flat buffer."""

    matrix: np.ndarray  # (fan_in, fan_out)
    bias: np.ndarray  # (fan_out, 1)


class Mlp:
    """A `Network` of fully connected layers. `sizes` lists the widths from the inputs to the linear outputs."""

    def __init__(self, sizes: Sequence[int], activation: Activation, dtype: type = np.float32) -> None:
        self.sizes = tuple(sizes)
        self.activation = activation
        weight_count = sum((fan_in + 1) * fan_out for fan_in, fan_out in pairwise(sizes))
        self.set_weight_buffer(np.zeros(weight_count, dtype))
        self._gradient: np.ndarray = np.zeros(weight_count, dtype)
        self.layer_gradients = self.split_layers(self._gradient)
        self._layer_inputs: list[Matrix] = []

    def set_weight_buffer(self, buffer: np.ndarray) -> None:
        """Use `buffer`, which may be a slice of a larger array, as the weights."""
        self.weights = buffer
        self.layers = self.split_layers(buffer)

    def split_layers(self, buffer: np.ndarray) -> list[Layer]:
        """Return each layer's views of a `buffer` that has the layout of `weights`."""
        layers = []
        start = 0
        for fan_in, fan_out in pairwise(self.sizes):
            block = buffer[start : start + (fan_in + 1) * fan_out].reshape(fan_in + 1, fan_out)
            layers.append(Layer(block[:-1], block[-1][:, None]))
            start += block.size
        return layers

    def compute_outputs(self, x: Matrix) -> np.ndarray:
        if x.shape[0] <= CHUNK_ROWS:
            return self.forward(x)
        starts = range(0, x.shape[0], CHUNK_ROWS)
        return np.concatenate([self.forward(x[start : start + CHUNK_ROWS]) for start in starts], axis=1)

    def forward(self, x: Matrix, rng: np.random.Generator | None = None) -> np.ndarray:
        self._layer_inputs = [x]
        values = self._apply_first_layer(x)
        for matrix, bias in self.layers[1:]:
            self._apply_activation(values)
            self._layer_inputs.append(values)
            values = matrix.T @ values
            values += bias
        return values

    def backward(self, gradient: np.ndarray) -> np.ndarray:
        ones = np.ones((gradient.shape[1], 1), np.float32)
        for index in range(len(self.layers) - 1, 0, -1):
            activations = self._layer_inputs[index]
            np.matmul(activations, gradient.T, out=self.layer_gradients[index].matrix)
            np.matmul(gradient, ones, out=self.layer_gradients[index].bias)
            # Unlike `@`, `np.dot` still calls BLAS when there is a single output.
            gradient = np.dot(self.layers[index].matrix, gradient)
            self._backpropagate_activation(gradient, activations)
        self.layer_gradients[0].matrix[:] = self._layer_inputs[0].T @ gradient.T
        np.matmul(gradient, ones, out=self.layer_gradients[0].bias)
        return self._gradient

    def _apply_first_layer(self, x: Matrix) -> np.ndarray:
        matrix, bias = self.layers[0]
        is_dense = isinstance(x, np.ndarray)
        if is_dense and len(matrix) < len(bias):
            # With fewer inputs than units, appending a row of ones to the inputs is cheaper than adding the bias.
            padded = np.ones((len(matrix) + 1, len(x)), matrix.dtype)
            padded[:-1] = x.T
            return self.weights[: matrix.size + bias.size].reshape(len(padded), -1).T @ padded
        values: np.ndarray = matrix.T @ x.T if is_dense else (x @ matrix).T
        values += bias
        return values

    def _apply_activation(self, values: np.ndarray) -> None:
        if self.activation == "relu":
            # NumPy compares with a row of zeros twice as fast as with a scalar.
            np.maximum(values, np.zeros(values.shape[1], np.float32), out=values)
        elif self.activation == "tanh":
            np.tanh(values, out=values)
        elif self.activation == "sigmoid":
            values[:] = 0.5 + 0.5 * np.tanh(0.5 * values)

    def _backpropagate_activation(self, gradient: np.ndarray, activations: np.ndarray) -> None:
        if self.activation == "relu":
            gradient *= activations > 0
        elif self.activation == "tanh":
            gradient *= 1 - activations * activations
        elif self.activation == "sigmoid":
            gradient *= activations * (1 - activations)
