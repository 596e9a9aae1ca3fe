"""One node's side of gossip training, without messages or storage: take a step, and average with a peer."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from flower_base.errors import RemoteSafeError
from flower_dmlp.config import DmlpConfig
from flower_dmlp.exchange import apply_momentum, average_with_peer
from flower_dmlp.messages import Contribution, StepDirective, StepReport
from flower_dmlp.models.lower_bound import LowerBound, bound_predictions
from flower_dmlp.models.node_model import NodeModel
from flower_dmlp.node.gossip.checkpoints import LearnerState
from flower_dmlp.node.gossip.missing_value_correction import fit_missing_value_correction
from flower_dmlp.node.gossip.quantization import MAX_ABS_VALUE, Quantizer
from flower_dmlp.node.gossip.training_set import BLOCK_VALUES, LOSS_SAMPLE_ROWS, TrainingSet
from flower_dmlp.node.gossip.update_rules import PaperRule, StepConfig, TrackingRule, UpdateRule
from flower_dmlp.node.validation import compute_contribution
from flower_dmlp.preprocessing.arrays import NamedArrays
from flower_dmlp.rows import MAX_SAMPLE_ROWS, split_into_batches, subsample_evenly
from flower_dmlp.schedule import TrainingSchedule

_MIN_REGRESSION_BITS = 16  # Fewer bits would limit the precision of a regression.
_DIVERGED_ABS_VALUE = 1e5  # On separable classes an estimate can reach the thousands, but never this.
_DIVERGED_LOSS_RATIO = 3  # A round has diverged if its loss is this many times the prior's and the last round's.
_DIVERGENCE_BACKOFF = 0.25  # Each divergence multiplies the learning rate by this, permanently.


class _EncodedEstimate(NamedTuple):
    """A quantized estimate, with the parts of the unquantized one that a report needs."""

    vector: np.ndarray
    max_abs_value: float
    leading_rows: np.ndarray  # (outputs, at most LOSS_SAMPLE_ROWS)
    validation_rows: np.ndarray


class GossipLearner:
    """Trains a node's network against its *estimate* of the federation's mean outputs.

    The estimate is the node's outputs plus an (outputs, rows) `offset`, which each exchange corrects. `seed` is the
    node's private seed.
    """

    def __init__(self, config: DmlpConfig, data: TrainingSet, node_count: int, seed: int) -> None:
        self.config = config
        self.data = data
        self.seed = seed
        self.node_count = node_count if config.gossip else 1
        rule_type = PaperRule if config.preset == "paper" else TrackingRule
        self.rule: UpdateRule = rule_type(config, data, seed)
        self.weights = self.rule.model.weights
        shape = (data.head.output_count, data.row_count)
        bits = config.vector_bits if data.loss.n_classes else max(config.vector_bits, _MIN_REGRESSION_BITS)
        self.quantizer = Quantizer(bits, shape)
        self.offset = np.zeros(shape, np.float32)
        self.velocity = np.zeros(shape if data.is_low_dimensional else (data.head.output_count, 0), np.float32)
        self.sent_vector = self._encode_estimate(lambda rows: self.offset[:, rows]).vector
        self.best_weights = self.weights.copy()
        self.best_offset = np.zeros(shape, np.float16)  # Only a short refit starts from it, so float16 suffices.
        self.round = 0
        self.best_round = 0
        self.divergence_count = 0
        self.is_refitting = False

    def step(self, round_number: int, directive: StepDirective) -> tuple[np.ndarray, StepReport]:
        """Train for one round, and undo it if it diverges. Return the vector to send, and the server's report."""
        data = self.data
        self._save_if_best(directive.best_round)
        if directive.refit and not self.is_refitting:
            self._start_refit()
        self._advance_to_round(round_number)
        step = StepConfig(
            round=round_number,
            row_count=data.row_count if self.is_refitting else data.train_row_count,
            node_count=self.node_count,
            learning_rate_scale=directive.learning_rate_scale * _DIVERGENCE_BACKOFF**self.divergence_count,
            is_refit=self.is_refitting,
            rng=np.random.default_rng([self.seed, round_number]),
        )
        previous_weights = self.weights.copy()
        with np.errstate(all="ignore"):
            computed = self.rule.train(self.offset, step)
            get_estimate = self._compute_estimate if computed is None else lambda rows: computed[:, rows]
            estimate = self._encode_estimate(get_estimate)
            weight_change = np.linalg.norm(self.weights - previous_weights) / (np.linalg.norm(previous_weights) + 1e-12)
            loss = self._compute_training_loss(estimate.leading_rows)
            diverged = not np.isfinite(weight_change) or self._has_diverged(estimate.max_abs_value, loss)
            if diverged:
                estimate = self._roll_back(previous_weights)
                loss = self._compute_training_loss(estimate.leading_rows)
        self.sent_vector = estimate.vector
        validation_row_count = data.row_count - step.row_count
        report = StepReport(
            loss=loss,
            validation_loss=self._compute_validation_loss(estimate.validation_rows) if validation_row_count else None,
            validation_row_count=validation_row_count,
            relative_weight_change=0.0 if diverged else float(weight_change),
            diverged=diverged,
            is_low_dimensional=data.is_low_dimensional,
        )
        return self.sent_vector, report

    def average_with_peer(self, peer_vector: np.ndarray, momentum: float = 0.0) -> None:
        """Move the estimate to the mean of `peer_vector` and the vector that the latest `step` returned."""
        if not self.config.gossip:
            return
        if not self.data.is_low_dimensional:
            momentum = 0.0
        output_count, row_count = self.quantizer.shape
        for outputs in split_into_batches(output_count, max(BLOCK_VALUES // row_count, 1)):
            local_estimate = self.quantizer.decode(self.sent_vector, outputs)
            peer_estimate = self.quantizer.decode(peer_vector, outputs)
            average_with_peer(self.offset[outputs], self.velocity[outputs], local_estimate, peer_estimate, momentum)

    def reset_offsets(self, node_count: int) -> None:
        """Restart the tracking with `node_count` nodes, since the offsets no longer sum to zero after a removal."""
        self.node_count = node_count if self.config.gossip else 1
        self.offset[:] = 0
        self.velocity[:] = 0
        if not self.is_refitting:
            self.best_round = 0

    def export_model(self, directive: StepDirective) -> NodeModel:
        """Return the refitted model, or else that of the best round so far. Training can continue afterwards."""
        self._save_if_best(directive.best_round)
        data = self.data
        with self._use_weights(after_refit=True) as offset:
            correction = fit_missing_value_correction(self.rule, offset, self.node_count)
            weights = self.weights.copy()
        return NodeModel(data.architecture, data.encoder, data.spline_basis, correction, weights, data.module)

    def compute_outputs(self, rows: np.ndarray, *, after_refit: bool) -> np.ndarray:
        """Return the (outputs, rows) outputs for `rows`, of the final model or of the best one before the refit."""
        with self._use_weights(after_refit=after_refit):
            return self.rule.compute_outputs(self.data.inputs[rows])

    def compute_contribution(self, baseline_predictions: np.ndarray | None = None) -> Contribution:
        """Evaluate the best round with and without this node's outputs, and any baseline for the same rows."""
        data = self.data
        estimate, outputs = self._compute_best_estimate()
        estimate_without_node = estimate - (outputs - outputs.mean(axis=1, keepdims=True)) / self.node_count
        target_mean, target_scale = data.architecture.target_scaling
        minimum = None if data.min_prediction is None else (data.min_prediction - target_mean) / target_scale
        has_validation_rows = data.train_row_count < data.row_count
        return compute_contribution(
            data.loss,
            data.targets[:, data.resampled_evaluation_rows],
            target_scale,
            has_validation_rows,
            bound_predictions(self.rule.predict(estimate), minimum),
            bound_predictions(self.rule.predict(estimate_without_node), minimum),
            None if baseline_predictions is None else bound_predictions(baseline_predictions, minimum),
        )

    def estimate_lower_bound(self) -> LowerBound | None:
        """Fit any lower bound to this node's estimate of the final model's predictions for a sample of the rows."""
        data = self.data
        if data.min_prediction is None:
            return None
        rows = np.arange(data.row_count)[data.resample_rows(slice(None), draws_per_row=1)]
        rows = subsample_evenly(rows, MAX_SAMPLE_ROWS)
        with self._use_weights(after_refit=True) as offset:
            estimate = self.rule.compute_outputs(data.inputs[rows]) + offset[:, rows]
        return data.fit_lower_bound(self.rule.predict(estimate))

    def train_without_peers(self) -> tuple[NodeModel, np.ndarray]:
        """Train the same network alone. Return it, and its predictions for `resampled_evaluation_rows`."""
        learner = GossipLearner(self.config, self.data, 1, self.seed)
        # One node converges sooner than a federation, so the federation's number of rounds is enough.
        config = self.config.model_copy(update={"refit": False, "max_rounds": max(self.round, 1)})
        schedule = TrainingSchedule.from_config(config)
        while not schedule.finished:
            round_number = schedule.round + 1
            _, report = learner.step(round_number, schedule.get_directive())
            schedule.record_round(round_number, {"local": report})
        model = learner.export_model(schedule.get_directive())
        estimate, _ = learner._compute_best_estimate()
        return model, learner.rule.predict(estimate)

    def get_state(self) -> NamedArrays:
        """Return everything that training changes, by stored name. The arrays are valid until the next update."""
        counters = [self.round, self.best_round, self.divergence_count, self.is_refitting, self.node_count]
        state = LearnerState(
            weights=self.weights,
            offset=self.offset,
            velocity=self.velocity,
            sent_vector=self.sent_vector,
            best_weights=self.best_weights,
            best_offset=self.best_offset,
            counters=np.array(counters, np.int64),
        )
        return state.to_arrays() | self.rule.get_state()

    def set_state(self, arrays: NamedArrays) -> None:
        """Continue exactly from the `arrays` that `get_state` returned."""
        state = LearnerState.from_arrays(arrays)
        if state.weights.size != self.weights.size:
            raise RemoteSafeError(
                f"The node's checkpoint is of another network, with {state.weights.size} weights and not "
                f"{self.weights.size}. Restore its `hidden` or `module`, or train again without --resume."
            )
        self.weights[:] = state.weights
        self.offset[:] = state.offset
        self.velocity[:] = state.velocity
        self.sent_vector = state.sent_vector.copy()  # Not in place: the caller of `step` may still hold the old one.
        self.best_weights[:] = state.best_weights
        self.best_offset[:] = state.best_offset
        self.round, self.best_round, self.divergence_count, is_refitting, self.node_count = state.counters.tolist()
        self.is_refitting = bool(is_refitting)
        self.rule.set_state(arrays)

    def _advance_to_round(self, round_number: int) -> None:
        if self.data.is_low_dimensional:
            apply_momentum(self.offset, self.velocity, self.node_count, round_number - self.round)
        self.round = round_number

    def _save_if_best(self, best_round: int) -> None:
        # A node that was absent in the best round still has the weights that it had in that round.
        if best_round >= self.round > self.best_round and not self.is_refitting:
            self._advance_to_round(best_round)
            self.best_round = best_round
            self.best_weights[:] = self.weights
            self.best_offset[:] = self.offset

    def _start_refit(self) -> None:
        self.is_refitting = True
        self.velocity[:] = 0
        if self.best_round:
            self.weights[:] = self.best_weights
            self.offset[:] = self.best_offset

    def _has_diverged(self, max_abs_value: float, loss: float) -> bool:
        if not max_abs_value <= _DIVERGED_ABS_VALUE:  # The negation catches NaN too.
            return True
        if loss <= _DIVERGED_LOSS_RATIO * self.data.prior_loss:
            return False
        return loss > _DIVERGED_LOSS_RATIO * self._compute_training_loss(self.quantizer.decode(self.sent_vector))

    def _roll_back(self, previous_weights: np.ndarray) -> _EncodedEstimate:
        """Undo a diverged round, and return a finite estimate that is safe to send."""
        self.weights[:] = previous_weights
        self.rule.reset_optimizer()
        self.divergence_count += 1
        return self._encode_estimate(
            lambda rows: np.nan_to_num(self._compute_estimate(rows)).clip(-MAX_ABS_VALUE, MAX_ABS_VALUE)
        )

    def _compute_estimate(self, rows: slice) -> np.ndarray:
        return self.rule.compute_row_outputs(rows) + self.offset[:, rows]

    def _encode_estimate(self, get_estimate: Callable[[slice], np.ndarray]) -> _EncodedEstimate:
        """Quantize the estimate of all rows, which `get_estimate` returns one block at a time to bound memory."""
        data = self.data
        leading_rows = np.empty((data.head.output_count, min(data.row_count, LOSS_SAMPLE_ROWS)), np.float32)
        validation_rows = np.empty((data.head.output_count, data.row_count - data.train_row_count), np.float32)
        encoded_blocks = []
        block_maxima = []
        for rows in data.split_into_blocks(data.row_count):
            block = get_estimate(rows)
            encoded_blocks.append(self.quantizer.encode(block))
            block_maxima.append(np.abs(block).max())
            leading_rows[:, rows] = block[:, : max(LOSS_SAMPLE_ROWS - rows.start, 0)]
            # The block's range relative to the first validation row.
            start = rows.start - data.train_row_count
            stop = rows.stop - data.train_row_count
            validation_rows[:, max(start, 0) : max(stop, 0)] = block[:, max(-start, 0) :]
        return _EncodedEstimate(np.hstack(encoded_blocks), np.max(block_maxima), leading_rows, validation_rows)

    def _compute_training_loss(self, estimate: np.ndarray) -> float:
        data = self.data
        rows = data.resample_rows(slice(min(data.train_row_count, LOSS_SAMPLE_ROWS)))
        return data.loss.compute_value(self.rule.predict(estimate[:, rows]), data.targets[:, rows])

    def _compute_validation_loss(self, validation_estimate: np.ndarray) -> float:
        data = self.data
        predictions = self.rule.predict(data.resample_evaluation_values(validation_estimate))
        return data.imbalance.compute_balanced_error(predictions, data.targets[:, data.resampled_evaluation_rows])

    def _compute_best_estimate(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the best round's estimate and outputs for `resampled_evaluation_rows`."""
        data = self.data
        with self._use_weights(after_refit=False) as offset:
            outputs = data.resample_evaluation_values(self.rule.compute_row_outputs(data.evaluation_rows))
            return outputs + offset[:, data.resampled_evaluation_rows], outputs

    @contextmanager
    def _use_weights(self, *, after_refit: bool) -> Iterator[np.ndarray]:
        """Temporarily load the best round's weights, or with `after_refit` any refitted ones. Yield their offset."""
        use_latest = (after_refit and self.is_refitting) or not self.best_round
        latest_weights = self.weights.copy()
        self.weights[:] = latest_weights if use_latest else self.best_weights
        try:
            yield self.offset if use_latest else self.best_offset
        finally:
            self.weights[:] = latest_weights
