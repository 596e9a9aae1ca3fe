"""The default preset's initialization, penalties and step sizes, which adapt to the shape of the data."""

import numpy as np

from flower_dmlp.config import DmlpConfig
from flower_dmlp.models.class_imbalance import ClassImbalance
from flower_dmlp.models.mlp import Mlp, Network
from flower_dmlp.preprocessing.arrays import Matrix, NamedArrays

_MOMENTS_KEY = "moments"
_STEP_COUNT_KEY = "steps"

_MODULE_LEARNING_RATE_SCALE = 0.1  # Gives a custom module the rate 0.003 by default, which is usual in torch.
_MIN_EFFECTIVE_INPUTS = 60  # A ridge that is set for fewer inputs would let the irrelevant ones grow.
_NORM_SAMPLE_ROWS = 2048  # Enough rows to estimate the squared norm of the inputs.
_MAX_INPUT_SQUARED_NORM = 4  # Above this squared norm of its input, the first layer's step shrinks as 1 / norm.
_MAX_HIDDEN_SQUARED_NORM = 32  # The same limit for each later layer.
# Few rows cannot undo random weights on many inputs, so a wide first layer learns more slowly and starts smaller.
_WIDE_RATE_REDUCTION = 0.5  # The maximum relative reduction of its learning rate.
_WIDE_INIT_REDUCTION = 0.85  # The maximum relative reduction of its initial weights.
_BIAS_INIT_STD = 0.3  # Spreads the units' thresholds over the standardized inputs.
_RARE_CLASS_BIAS_ROWS = 60  # With a rare class of n rows, the initial ReLU biases rise by this value over n.
_MAX_RARE_CLASS_BIAS = 2.0  # The limit of that rise.
_FULL_PENALTY_RATE = 1e-3  # A category in a smaller fraction of the rows has proportionally smaller penalties.
_LASSO_SMOOTHING = 1e-6  # Makes the group lasso differentiable at zero.
_FLUSH_THRESHOLD = 1e-18  # The square of a smaller value is near float32's denormal range.


class Adam:
    """Adam (Kingma and Ba, 2015), in place, with a learning rate for each weight."""

    BETAS = (0.8, 0.99)  # Low decay rates, since each gossip exchange changes the objective.
    EPSILON = 1e-7

    def __init__(self, learning_rates: np.ndarray) -> None:
        self.learning_rates = learning_rates
        self.moments = np.zeros((2, learning_rates.size), np.float32)
        self.step_count = 0

    def step(self, weights: np.ndarray, gradient: np.ndarray, learning_rate_scale: float) -> None:
        """Update `weights` in place. `gradient` is overwritten."""
        self.step_count += 1
        first_moment, second_moment = self.moments
        beta1, beta2 = self.BETAS
        # The moments are plain decayed sums. Their (1 - beta) factors are folded into the bias corrections.
        first_moment *= beta1
        first_moment += gradient
        second_moment *= beta2
        second_moment += np.square(gradient, out=gradient)
        first_correction = (1 - beta1) / (1 - beta1**self.step_count)
        second_correction = ((1 - beta2) / (1 - beta2**self.step_count)) ** 0.5
        update = np.sqrt(second_moment, out=gradient)
        update += self.EPSILON / second_correction
        np.divide(first_moment, update, out=update)
        update *= self.learning_rates
        update *= learning_rate_scale * first_correction / second_correction
        weights -= update

    def reset(self) -> None:
        self.moments[:] = 0
        self.step_count = 0

    def get_state(self) -> NamedArrays:
        """Return a copy of the moments and the step count, by their stored names."""
        return {_MOMENTS_KEY: self.moments.copy(), _STEP_COUNT_KEY: np.array([self.step_count])}

    def set_state(self, state: NamedArrays) -> None:
        self.moments[:] = state[_MOMENTS_KEY]
        self.step_count = int(state[_STEP_COUNT_KEY][0])


class RegularizedOptimizer:
    """Initializes an MLP for its training `inputs`, and trains it by Adam with penalties on the first layer.

    The penalties are a ridge and a group lasso. An input's `relevance` g, from `screen_features`, multiplies its
    initial weights, their learning rate and its lasso, and its ridge is divided by g². A custom module keeps its
    own initialization and has no penalties. The inputs at the indices `rare_categories` are indicators, whose
    gradients are so small that full penalties would remove them.
    """

    def __init__(
        self,
        network: Network,
        inputs: Matrix,
        rng: np.random.Generator,
        config: DmlpConfig,
        imbalance: ClassImbalance,
        relevance: np.ndarray | None = None,
        rare_categories: np.ndarray | None = None,
    ) -> None:
        self._penalty_factors = np.ones(inputs.shape[1], np.float32)
        if rare_categories is not None and rare_categories.size:
            rates = inputs[:, rare_categories].mean(axis=0)
            self._penalty_factors[rare_categories] = np.clip(rates / _FULL_PENALTY_RATE, 1 / inputs.shape[0], 1)
        self.network = network
        self._config = config
        self._imbalance = imbalance
        self._row_count = inputs.shape[0]
        self._input_sample = inputs[:_NORM_SAMPLE_ROWS]
        self.adam = Adam(np.zeros_like(network.weights))
        self.set_relevance(np.ones(inputs.shape[1], np.float32) if relevance is None else relevance)
        if isinstance(network, Mlp):
            self._initialize_weights(network, rng)

    def set_relevance(self, relevance: np.ndarray) -> None:
        """Recompute the penalties and the learning rates for the (inputs,) `relevance`."""
        self.relevance = relevance
        # With many rows the useful inputs are identifiable, so a lasso can remove the others. With few rows that
        # selection would be noise, and a ridge, which spreads the weight, is safer.
        effective_input_count = max(float(relevance @ relevance), min(len(relevance), _MIN_EFFECTIVE_INPUTS))
        self._input_row_ratio = min(1.0, effective_input_count / self._row_count)
        self._ridge = self._config.weight_decay * self._input_row_ratio
        # A rare class's gradients are proportional to its prior, so a full lasso would remove every input. They are
        # also noisy, since a batch has few of its rows, so the learning rate is lower too.
        balance = self._imbalance.mean_balance
        self._lasso = self._config.sparsity * balance * (1 - self._input_row_ratio) / self._row_count**0.5
        learning_rates = self.adam.learning_rates
        learning_rates[:] = self._config.learning_rate * balance ** (1 / 3)
        if not isinstance(self.network, Mlp):
            learning_rates *= _MODULE_LEARNING_RATE_SCALE
            return

        # Each layer's initial weights and learning rate are scaled by the expected squared norm of its input.
        scaled_inputs = self._input_sample * relevance
        values = scaled_inputs if isinstance(scaled_inputs, np.ndarray) else scaled_inputs.data
        input_squared_norm = max(float(np.square(values).sum()) / scaled_inputs.shape[0], 1.0)
        self._squared_norms = [input_squared_norm, *(width / 2 for width in self.network.sizes[1:-1])]
        layer_rates = self.network.split_layers(learning_rates)
        for index, (matrix_rates, _) in enumerate(layer_rates):
            max_squared_norm = _MAX_HIDDEN_SQUARED_NORM if index else _MAX_INPUT_SQUARED_NORM
            matrix_rates *= min(1.0, (max_squared_norm / self._squared_norms[index]) ** 0.5)
        layer_rates[0].matrix[:] *= (1 - _WIDE_RATE_REDUCTION * self._input_row_ratio) * relevance[:, None]

    def step(self, output_gradient: np.ndarray, learning_rate_scale: float, penalty_scale: float = 1.0) -> None:
        """Take one step, given the loss's gradient with respect to the outputs of the last batch.

        `penalty_scale` multiplies the lasso and, if above 1, the ridge. For a custom module, it then divides the
        learning rate instead.
        """
        gradient = self.network.backward(output_gradient)
        ridge_scale = max(penalty_scale, 1.0)
        if isinstance(self.network, Mlp):
            matrix = self.network.layers[0].matrix
            # Inputs of low relevance are shrunk mainly by the ridge, since a lasso would remove them.
            decay = ridge_scale * self._ridge / self.relevance**2
            if self._lasso:
                norms = np.sqrt(np.vecdot(matrix, matrix) + _LASSO_SMOOTHING * self.relevance**2)
                decay += penalty_scale * self._lasso * self.relevance / norms
            matrix_gradient = self.network.layer_gradients[0].matrix  # A view of `gradient`.
            matrix_gradient += matrix * (decay * self._penalty_factors)[:, None]
        else:
            learning_rate_scale /= ridge_scale
        self.adam.step(self.network.weights, gradient, learning_rate_scale)

    def flush_denormals(self) -> None:
        """Zero the tiny weights and moments of inactive units before they decay to denormal numbers, which are slow."""
        for array in (self.network.weights, self.adam.moments):
            array *= np.abs(array) > _FLUSH_THRESHOLD

    def _initialize_weights(self, mlp: Mlp, rng: np.random.Generator) -> None:
        for (matrix, bias), squared_norm in zip(mlp.layers, self._squared_norms, strict=True):
            matrix[:] = rng.standard_normal(matrix.shape, np.float32) / squared_norm**0.5
            bias[:] = _BIAS_INIT_STD * rng.standard_normal(bias.shape)
        mlp.layers[0].matrix[:] *= (1 - _WIDE_INIT_REDUCTION * self._input_row_ratio) * self.relevance[:, None]
        if mlp.activation == "relu" and len(mlp.layers) > 1:
            # A few rows of a rare class can determine a linear function only, so the units start in their linear range.
            max_shift = min(_MAX_RARE_CLASS_BIAS, _RARE_CLASS_BIAS_ROWS / self._imbalance.minority_row_count)
            mlp.layers[0].bias[:] += (1 - self._imbalance.minority_balance) * max_shift
