"""The server in split learning, which has the labels and the top network, and drives every step."""

import math
from dataclasses import replace

import numpy as np

from flower_base.errors import UserError
from flower_base.protocol.messages import EmptyReply
from flower_base.protocol.workflow import Job, JobSpec, Participants, Replies, Round
from flower_dmlp.config import DmlpConfig
from flower_dmlp.messages import StepReport
from flower_dmlp.models.class_imbalance import ClassImbalance
from flower_dmlp.models.head import predict_from_mean_outputs
from flower_dmlp.models.losses import Loss, count_logits
from flower_dmlp.models.mlp import Mlp
from flower_dmlp.models.optimizer import RegularizedOptimizer
from flower_dmlp.node.gossip.update_rules import LOG2_PENALTY_SCALE_RANGE, LOG2_PENALTY_STEP_RANGE
from flower_dmlp.node.validation import split_rows
from flower_dmlp.rows import split_into_batches
from flower_dmlp.schedule import TrainingSchedule
from sim.methods.inputs import TargetTransform
from sim.methods.split.messages import PredictRequest, QuantizedMatrix, SetupRequest, SplitConfig, StepRequest
from sim.methods.split.node import SplitNode
from sim.spec import Outcome, RunSpec

_MIN_VALIDATION_INTERVAL = 10  # In steps. On a small dataset, validating after each epoch would be too frequent.
_TYPICAL_EMBEDDING_VALUE = 0.7  # No embedding exists yet when the initial weights and the step size are scaled.
_OUTPUT_LAYER_INIT_SCALE = 0.1  # The initial predictions then stay close to the prior.
_EVIDENCE_THRESHOLD = 5  # As in DMLP. It is divided by √(effective rows), so few rows need stronger evidence.


def create_outcome_from_outputs(outputs: np.ndarray, config: DmlpConfig, target: TargetTransform) -> Outcome:
    """Create an `Outcome` from the (rows, outputs) array of a network with DMLP's output layer."""
    predictions = predict_from_mean_outputs(outputs, config, target.n_classes)
    return target.create_outcome(predictions if target.n_classes else target.decode(predictions[:, None]))


class SplitServer:
    """Trains the top network, and sends each node the gradient of its embeddings. An instance runs one job."""

    def __init__(self, spec: RunSpec) -> None:
        self.config = SplitConfig.parse(spec.settings)
        self.node_count = spec.nodes or 0
        dataset = spec.load_dataset()
        self._target = TargetTransform.from_dataset(dataset)
        class_count = self._target.n_classes
        y = self._target.encode(dataset.y_train) if class_count else dataset.y_train
        rows, train_count = split_rows(y, class_count, DmlpConfig(seed=self.config.seed))
        if train_count == len(rows):
            raise UserError(f"The {len(rows)} training rows are too few to hold out a validation set. Add rows.")
        self._setup = SetupRequest(rows=rows.astype(np.int32), train_count=train_count)
        self._loss = Loss(class_count)
        self._targets = self._loss.encode_targets(self._target.encode(dataset.y_train[rows]))
        self._imbalance = ClassImbalance.from_targets(self._targets[:, :train_count], class_count)
        self._rng = np.random.default_rng(self.config.seed)
        self._initialize_network()

        self._batches = split_into_batches(train_count, self.config.batch_size)
        self._pending_batches: list[int] = []
        self._best_weights = self._network.weights.copy()
        self._log2_penalty_scales = np.zeros(self.node_count)
        self._node_gradients: list[QuantizedMatrix | None] = [None] * self.node_count

    def _initialize_network(self) -> None:
        input_count = self.node_count * self.config.embedding
        self._network = Mlp((input_count, self.config.server_units, count_logits(self._target.n_classes)), "relu")
        typical_inputs = np.broadcast_to(np.float32(_TYPICAL_EMBEDDING_VALUE), (100 * input_count, input_count))
        dmlp_config = DmlpConfig(learning_rate=self.config.learning_rate, weight_decay=0, sparsity=0)
        self._optimizer = RegularizedOptimizer(self._network, typical_inputs, self._rng, dmlp_config, self._imbalance)
        output_weights, output_bias = self._network.layers[-1]
        output_weights *= _OUTPUT_LAYER_INIT_SCALE
        output_bias[:, 0] = self._loss.compute_prior_logits(self._targets[:, : self._setup.train_count])

    def create_job_spec(self) -> JobSpec[Outcome]:
        """Create the job that trains and then predicts the test rows."""
        return JobSpec(SplitNode.method, EmptyReply, self._run_job, self.node_count)

    def create_outcome(self, embeddings: np.ndarray) -> Outcome:
        """Predict from the stacked `embeddings` of all nodes."""
        return create_outcome_from_outputs(self._network.compute_outputs(embeddings.T).T, DmlpConfig(), self._target)

    def _run_job(self, participants: Participants[EmptyReply]) -> Job[Outcome]:
        names = list(participants)
        (yield Round(dict.fromkeys(names, self._setup), EmptyReply)).require_all("Training cannot start:")
        # One round of the schedule consists of the steps between two validations.
        interval = max(_MIN_VALIDATION_INTERVAL, len(self._batches))
        max_steps = self.config.max_rounds
        max_rounds = math.ceil(max_steps / interval)
        schedule_config = DmlpConfig(patience=self.config.patience, max_rounds=max_rounds, refit=self.config.refit)
        schedule = TrainingSchedule.from_config(schedule_config)
        history: list[dict[str, float]] = []
        is_refitting = is_best_step = False
        lr_scale = 1.0
        for step in range(1, max_steps + 1):
            starts_refit = schedule.get_directive().refit and not is_refitting
            if starts_refit:
                self._start_refit()
                is_refitting = True
            rows = self._sample_batch()
            ends_round = step % interval == 0 or step == max_steps
            validates = ends_round and not is_refitting
            requests = {
                name: StepRequest(
                    step=step,
                    gradient=self._node_gradients[index],
                    lr_scale=lr_scale,
                    penalty_scale=2 ** self._log2_penalty_scales[index],
                    batch=(rows.start, rows.stop),
                    validates=validates,
                    save_best=is_best_step,
                    load_best=starts_refit,
                )
                for index, name in enumerate(names)
            }
            progress = (step - 1, max_steps)
            replies = yield Round(requests, QuantizedMatrix, "train", activity="Training", progress=progress)
            embeddings, validation_embeddings = np.hsplit(self._stack_embeddings(replies), [rows.stop - rows.start])

            lr_scale = schedule.get_directive().learning_rate_scale
            metrics: dict[str, float] = {"round": step}
            history.append(metrics)
            if validates:
                metrics["validation_loss"] = self._compute_validation_loss(validation_embeddings)
                self._adapt_penalties(validation_embeddings)
            if ends_round:
                validation_loss = metrics.get("validation_loss")
                row_count = validation_embeddings.shape[1]
                report = StepReport(loss=0, validation_loss=validation_loss, validation_row_count=row_count)
                schedule.record_round(schedule.round + 1, {"server": report})
            is_best_step = validates and schedule.best_round == schedule.round
            if is_best_step:
                self._best_weights[:] = self._network.weights

            logits, logit_gradient, embedding_gradient = self._compute_gradients(embeddings, rows)
            metrics["loss"] = self._loss.compute_value(self._loss.predict(logits), self._targets[:, rows])
            if schedule.finished:
                break
            blocks = np.vsplit(embedding_gradient, self.node_count)
            self._node_gradients = [QuantizedMatrix.from_array(block, self.config.vector_bits) for block in blocks]
            self._optimizer.step(logit_gradient, lr_scale)

        if not is_refitting:
            self._network.weights[:] = self._best_weights
        request = PredictRequest(load_best=not (is_best_step or is_refitting))
        replies = yield Round(dict.fromkeys(names, request), QuantizedMatrix, "evaluate", activity="Predicting")
        outcome = self.create_outcome(self._stack_embeddings(replies))
        return replace(outcome, rounds=len(history), history=history, validation=schedule.best_loss)

    def _start_refit(self) -> None:
        """Restore the best weights, and sample the following batches from all rows."""
        self._network.weights[:] = self._best_weights
        self._node_gradients = [None] * self.node_count
        self._batches = split_into_batches(len(self._setup.rows), self.config.batch_size)
        self._pending_batches = []

    def _sample_batch(self) -> slice:
        if not self._pending_batches:
            self._pending_batches = self._rng.permutation(len(self._batches)).tolist()
        return self._batches[self._pending_batches.pop()]

    def _stack_embeddings(self, replies: Replies[QuantizedMatrix]) -> np.ndarray:
        results = replies.require_all("Split learning requires every node in every step:")
        return np.vstack([results[name].to_array(self.config.vector_bits) for name in sorted(results)])

    def _compute_gradients(self, embeddings: np.ndarray, rows: slice) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the logits of `rows`, and the gradients of the loss with respect to them and to `embeddings`."""
        logits = self._network.forward(embeddings.T)
        logit_gradient = self._loss.compute_gradient(logits, self._targets[:, rows])
        (hidden_weights, hidden_bias), (output_weights, _) = self._network.layers
        is_active = hidden_weights.T @ embeddings + hidden_bias > 0
        return logits, logit_gradient, hidden_weights @ (np.dot(output_weights, logit_gradient) * is_active)

    def _compute_validation_loss(self, embeddings: np.ndarray) -> float:
        predictions = self._loss.predict(self._network.compute_outputs(embeddings.T))
        return self._imbalance.compute_balanced_error(predictions, self._targets[:, self._setup.train_count :])

    def _adapt_penalties(self, embeddings: np.ndarray) -> None:
        """Adjust each node's penalty by DMLP's evidence that its validation `embeddings` increase the loss.

        The evidence is the t-statistic of the loss's derivative along the node's centred embeddings, at half scale.
        """
        validation_rows = slice(self._setup.train_count, None)
        threshold = _EVIDENCE_THRESHOLD / (embeddings.shape[1] * self._imbalance.mean_balance**1.5) ** 0.5
        evidence = []
        for units in split_into_batches(len(embeddings), self.config.embedding):
            centred = embeddings[units] - embeddings[units].mean(axis=1, keepdims=True)
            shrunk = embeddings.copy()
            shrunk[units] -= centred / 2
            _, _, gradient = self._compute_gradients(shrunk, validation_rows)
            derivatives = (gradient[units] * centred).sum(axis=0, dtype=np.float64)
            evidence.append(derivatives.sum() / (np.linalg.norm(derivatives) + 1e-30) - threshold)
        steps = np.clip(np.array(evidence), *LOG2_PENALTY_STEP_RANGE)
        self._log2_penalty_scales = np.clip(self._log2_penalty_scales + steps, *LOG2_PENALTY_SCALE_RANGE)
