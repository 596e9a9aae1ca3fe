"""How a node updates its network in a round: `TrackingRule` for the default preset, and `PaperRule` for the paper's.

Outputs, offsets and estimates have shape (outputs, rows). `exchange.py` has the equations.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace

import numpy as np

from flower_dmlp.config import DmlpConfig
from flower_dmlp.exchange import compute_paper_gradient, compute_tracking_gradient
from flower_dmlp.models.additive_splines import SplineMlp
from flower_dmlp.models.feature_screening import compute_marginal_relevance, screen_features
from flower_dmlp.models.mlp import Mlp
from flower_dmlp.models.optimizer import RegularizedOptimizer
from flower_dmlp.node.gossip.checkpoints import TrackingRuleState
from flower_dmlp.node.gossip.spline_solver import SplineSolver
from flower_dmlp.node.gossip.training_set import TrainingSet
from flower_dmlp.preprocessing.arrays import Matrix, NamedArrays
from flower_dmlp.rows import split_into_batches

LOG2_PENALTY_SCALE_RANGE = (-2.0, 5.0)  # The penalties adapt between a quarter and 32 times their setting.
LOG2_PENALTY_STEP_RANGE = (-0.15, 1.0)  # In one round they fall slowly, but can double.
_HARM_THRESHOLD = 5  # Divided by √rows, it is subtracted from the t-statistic, so few rows need stronger evidence.
_SCREENING_INTERVAL = 4  # The rounds between searches for inputs that screening missed.
_OUTPUT_INIT_SCALE = 0.1  # Starts the logits near the prior.
_FULL_RATE_STEPS = 32  # A round of more steps takes smaller ones, which average out the batches' noise.
# On many batches a node converges long before a pass ends, and should gossip again. It then takes this many steps, or
# the batch count over the divisor if that is more. Splines make it converge sooner.
_STEP_LIMIT_AND_DIVISOR = (64, 4)
_SPLINE_STEP_LIMIT_AND_DIVISOR = (24, 8)
# A low-dimensional node decays its learning rate to zero within each round, so it moves further and yet sends little
# noise for momentum to amplify. The decay starts at this factor times the fourth root of the logit count.
_INITIAL_RATE_FACTOR = 3.0
_MAX_INITIAL_RATE_FACTOR = 5.0
# The noise that many MLPs fit outweighs what they add to the splines. So they slow down beyond this many nodes, or
# beyond more nodes if they have over this many rows.
_SLOWDOWN_NODES = 20
_SLOWDOWN_ROWS = 5000


@dataclass(frozen=True)
class StepConfig:
    """The parameters of one round, which trains on the first `row_count` rows."""

    round: int
    row_count: int
    node_count: int
    learning_rate_scale: float
    is_refit: bool
    rng: np.random.Generator


class UpdateRule(ABC):
    """Owns a node's `model`, and defines the outputs that nodes average and how the model learns from the offset."""

    def __init__(self, config: DmlpConfig, data: TrainingSet, seed: int) -> None:
        self.config = config
        self.data = data
        self.model = data.architecture.build_network(data.encoder, data.spline_basis, data.module, seed=seed)
        # The part of the model that backpropagation trains.
        self.network = self.model.mlp if isinstance(self.model, SplineMlp) else self.model

    @abstractmethod
    def compute_outputs(self, inputs: Matrix) -> np.ndarray:
        """Return the outputs for `inputs` that nodes average."""

    def compute_row_outputs(self, rows: slice) -> np.ndarray:
        """Return the outputs for `rows` of the training set."""
        return self.compute_outputs(self.data.inputs[rows])

    @abstractmethod
    def predict(self, estimate: np.ndarray) -> np.ndarray:
        """Convert an `estimate` of the mean outputs to (logits, rows) probabilities or standardized values."""

    @abstractmethod
    def train(self, offset: np.ndarray, step: StepConfig) -> np.ndarray | None:
        """Train for one round. Return the new estimate for all rows, if it was computed along the way."""

    def reset_optimizer(self) -> None:  # noqa: B027
        """Discard the optimizer's state after a round has diverged."""

    def get_state(self) -> NamedArrays:
        """Return the state that the rule keeps between rounds, apart from the weights."""
        return {}

    def set_state(self, state: NamedArrays) -> None:  # noqa: B027
        """Restore the `state` that `get_state` returned."""


class PaperRule(UpdateRule):
    """Algorithm 1: nodes average predictions, and take one full-batch gradient step on the loss of a pair's mean."""

    def __init__(self, config: DmlpConfig, data: TrainingSet, seed: int) -> None:
        super().__init__(config, data, seed)
        if isinstance(self.network, Mlp):
            rng = np.random.default_rng(seed)
            # The paper specifies no initialization. This is Glorot and Bengio's.
            for matrix, _ in self.network.layers:
                bound = (6 / sum(matrix.shape)) ** 0.5
                matrix[:] = rng.uniform(-bound, bound, matrix.shape)

    def compute_outputs(self, inputs: Matrix) -> np.ndarray:
        return self.data.loss.predict(self.network.compute_outputs(inputs))

    def predict(self, estimate: np.ndarray) -> np.ndarray:
        return estimate

    def train(self, offset: np.ndarray, step: StepConfig) -> None:
        """Backpropagate the pair's loss, and clear `offset`, so that each exchange is used once."""
        data = self.data
        rows = slice(step.row_count)
        inputs = data.inputs if step.row_count == data.row_count else data.inputs[rows]
        logits = self.network.forward(inputs, step.rng)
        logit_gradient = compute_paper_gradient(logits, offset[:, rows], data.targets[:, rows], data.loss)
        gradient = self.network.backward(data.apply_row_weights(logit_gradient, rows))
        self.network.weights -= step.learning_rate_scale * self.config.learning_rate * gradient
        offset[:] = 0


class TrackingRule(UpdateRule):
    """Nodes average logits and joint units, and minimize loss(outputs + offset), where that sum tracks the mean."""

    def __init__(self, config: DmlpConfig, data: TrainingSet, seed: int) -> None:
        super().__init__(config, data, seed)
        self._batches: list[tuple[slice, Matrix]] = []
        self._log2_penalty_scale = 0.0
        self._splines = SplineSolver(self.model, data) if isinstance(self.model, SplineMlp) else None
        rows = slice(data.train_row_count)
        inputs = data.inputs[rows]
        relevance = None
        if isinstance(self.network, Mlp):
            relevance = screen_features(inputs, data.targets[:, rows], joint=data.head.joint_unit_count > 0)
        rng = np.random.default_rng(seed)
        rare_categories = data.encoder.find_rare_categories()
        self._optimizer = RegularizedOptimizer(
            self.network, inputs, rng, config, data.imbalance, relevance, rare_categories
        )
        if isinstance(self.network, Mlp):
            matrix, bias = self.network.layers[-1]
            logit_count = data.head.logit_count
            matrix[:, :logit_count] *= _OUTPUT_INIT_SCALE
            bias[:logit_count] = data.prior_logits
            bias[logit_count:] = 0

    def compute_outputs(self, inputs: Matrix) -> np.ndarray:
        return self.model.compute_outputs(inputs)

    def compute_row_outputs(self, rows: slice) -> np.ndarray:
        outputs = self.network.compute_outputs(self.data.inputs[rows])
        if self._splines:  # The solver has cached these rows' features.
            outputs[: self.data.head.logit_count] += self._splines.compute_logits(rows)
        return outputs

    def predict(self, estimate: np.ndarray) -> np.ndarray:
        return self.data.loss.predict(self.data.head.forward(estimate))

    def train(self, offset: np.ndarray, step: StepConfig) -> np.ndarray | None:
        """Adapt the regularization, take Adam steps on the network, and then a Newton step on any splines."""
        data = self.data
        if step.row_count < data.row_count:
            self._adapt_penalties(offset, step.node_count)
        if step.round % _SCREENING_INTERVAL == 0 and not step.is_refit:
            self._rescreen_features(offset)
        if not self._splines:
            self._take_adam_steps(offset, step)
            return None
        estimate = offset.copy()
        logits = estimate[: data.head.logit_count]  # A view.
        logits += self._splines.compute_logits(slice(None))
        slowdown = 1 + (step.node_count / _SLOWDOWN_NODES) ** 4 * min(1, _SLOWDOWN_ROWS / step.row_count)
        self._take_adam_steps(estimate, replace(step, learning_rate_scale=step.learning_rate_scale / slowdown))
        estimate += self.network.compute_outputs(data.inputs)
        training_logits = data.head.forward(estimate[:, : step.row_count])
        logits += self._splines.step(training_logits, step.node_count, step.learning_rate_scale)
        return estimate

    def reset_optimizer(self) -> None:
        self._optimizer.adam.reset()
        if self._splines and not self._splines.coefficients.any():  # The ridge was selected in the diverged round.
            self._splines.ridge = 0.0

    def get_state(self) -> NamedArrays:
        state = TrackingRuleState(
            relevance=self._optimizer.relevance.copy(),
            log2_penalty_scale=np.array([self._log2_penalty_scale]),
            spline_ridge=np.array([self._splines.ridge]) if self._splines else None,
        )
        return self._optimizer.adam.get_state() | state.to_arrays()

    def set_state(self, state: NamedArrays) -> None:
        rule_state = TrackingRuleState.from_arrays(state)
        self._optimizer.adam.set_state(state)
        self._optimizer.set_relevance(rule_state.relevance.copy())
        self._log2_penalty_scale = float(rule_state.log2_penalty_scale[0])
        if self._splines and rule_state.spline_ridge is not None:
            self._splines.ridge = float(rule_state.spline_ridge[0])

    def _take_adam_steps(self, offset: np.ndarray, step: StepConfig) -> None:
        """Minimize loss(network + `offset`) for `local_steps` steps, or on many rows for up to one pass."""
        data = self.data
        batches = self._get_batches(step.row_count)
        step_limit, divisor = _SPLINE_STEP_LIMIT_AND_DIVISOR if self._splines else _STEP_LIMIT_AND_DIVISOR
        step_count = max(self.config.local_steps, min(len(batches), step_limit), len(batches) // divisor)
        rate_scale = step.learning_rate_scale * min(1.0, (_FULL_RATE_STEPS / step_count) ** 0.5)
        rate_factors = np.ones(step_count)
        if data.is_low_dimensional:
            initial_factor = min(_INITIAL_RATE_FACTOR * data.head.logit_count**0.25, _MAX_INITIAL_RATE_FACTOR)
            rate_factors = np.linspace(initial_factor, 0, step_count, endpoint=False)
        batch_indices = np.resize(step.rng.permutation(len(batches)), step_count)
        for batch_index, rate_factor in zip(batch_indices, rate_factors.tolist(), strict=True):
            rows, inputs = batches[batch_index]
            outputs = self.network.forward(inputs, step.rng)
            gradient = compute_tracking_gradient(outputs, offset[:, rows], data.targets[:, rows], data.loss, data.head)
            gradient = data.apply_row_weights(gradient, rows)
            self._optimizer.step(gradient, rate_scale * rate_factor, 2**self._log2_penalty_scale)
        self._optimizer.flush_denormals()

    def _get_batches(self, row_count: int) -> list[tuple[slice, Matrix]]:
        """Return the rows and inputs of each batch. They are cached, since slicing a sparse matrix copies it."""
        if not self._batches or self._batches[-1][0].stop != row_count:
            slices = split_into_batches(row_count, self.config.batch_size)
            self._batches = [(rows, self.data.inputs[rows]) for rows in slices]
        return self._batches

    def _adapt_penalties(self, offset: np.ndarray, node_count: int) -> None:
        """Raise the penalties if this node's outputs increase the validation loss, and otherwise lower them.

        A node with noisy columns would otherwise memorize the other nodes' residuals. Each row's *harm* is its
        loss's derivative along this node's centered outputs, at the estimate with half of their contribution removed.
        """
        data = self.data
        first_row = data.evaluation_rows.start
        outputs = self.compute_row_outputs(data.evaluation_rows)
        mean_output = outputs.mean(axis=1, keepdims=True)
        block_harms = []
        for block in data.split_into_blocks(outputs.shape[1]):
            rows = slice(first_row + block.start, first_row + block.stop)
            centered = outputs[:, block] - mean_output
            block_outputs, row_offset = outputs[:, block], offset[:, rows]
            estimate = block_outputs + row_offset - centered / (2 * node_count)
            logit_gradient = data.loss.compute_gradient(data.head.forward(estimate), data.targets[:, rows])
            gradient = data.head.backward(estimate, data.apply_row_weights(logit_gradient, rows)) * estimate.shape[1]
            block_harms.append((gradient * centered).sum(axis=0, dtype=np.float64))
        harms = np.concatenate(block_harms)
        # With a rare class, few rows are informative.
        effective_row_count = len(harms) * data.imbalance.mean_balance**1.5
        t_statistic = harms.sum() / (np.linalg.norm(harms) + 1e-30)
        evidence = t_statistic - _HARM_THRESHOLD / effective_row_count**0.5
        change = np.clip(np.nan_to_num(evidence), *LOG2_PENALTY_STEP_RANGE)
        self._log2_penalty_scale = float(np.clip(self._log2_penalty_scale + change, *LOG2_PENALTY_SCALE_RANGE))

    def _rescreen_features(self, offset: np.ndarray) -> None:
        """Raise the relevance of inputs that are correlated with the federation's residuals.

        A weak input, or one that corrects another node's, is detectable only after the other inputs are fitted.
        """
        relevance = self._optimizer.relevance
        if not (relevance < 1).any():
            return
        data = self.data
        rows = slice(data.train_row_count)
        predictions = self.predict(self.compute_row_outputs(rows) + offset[:, rows])
        residuals = data.apply_row_weights(data.targets[:, rows] - predictions, rows)
        self._optimizer.set_relevance(np.fmax(relevance, compute_marginal_relevance(data.inputs[rows], residuals)))
