"""Training a network on one node's rows, and keeping the weights of the best round."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn import functional

from flower_base.errors import UserError
from flower_base.evaluation.metrics import compute_accuracy
from flower_dmlp.rows import split_into_batches
from sim.datasets.dataset import Indices, split_holdout
from sim.methods.fedavg.config import AveragingConfig, FedAvgConfig, PrivateHeadConfig
from sim.methods.fedavg.networks import CentredHead, build_network, build_uncentred_head
from sim.methods.inputs import EncodedInputs, TargetTransform
from sim.spec import Outcome

Weights = list[NDArray[Any]]

_MAX_GRADIENT_NORM = 5.0
_EVALUATION_BATCH_SIZE = 256


class SharedNetwork:
    """A torch network whose weights are read and written as NumPy arrays."""

    def __init__(
        self, config: AveragingConfig, input_shape: tuple[int, ...], output_count: int, factory: str | None
    ) -> None:
        hidden_units = config.hidden_units if isinstance(config, FedAvgConfig) else 0
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(config.seed)
            if isinstance(config, PrivateHeadConfig):
                self.network = build_uncentred_head(input_shape[0], output_count)
            else:
                self.network = build_network(input_shape, output_count, hidden_units, factory)
        # Integer buffers, such as the batch counter of batch normalization, cannot be averaged.
        self._tensors = [tensor for tensor in self.network.state_dict().values() if tensor.is_floating_point()]

    def get_weights(self) -> Weights:
        """Return a copy of the weights."""
        return [np.atleast_1d(tensor.numpy()).copy() for tensor in self._tensors]

    def set_weights(self, weights: Weights) -> None:
        for tensor, array in zip(self._tensors, weights, strict=True):
            tensor.numpy()[...] = array.reshape(tensor.shape)

    @torch.no_grad()
    def compute_outputs(self, inputs: EncodedInputs) -> NDArray[np.float32]:
        """Apply the network to all rows of `inputs`."""
        self.network.eval()
        rows = np.arange(len(inputs.y))
        batches = np.split(rows, rows[_EVALUATION_BATCH_SIZE::_EVALUATION_BATCH_SIZE])
        return torch.cat([self.network(torch.from_numpy(inputs.get_batch(batch))) for batch in batches]).numpy()


class LocalTrainer:
    """Trains and validates `model` on one node's `inputs`, of which it holds out the validation rows."""

    def __init__(self, config: AveragingConfig, model: SharedNetwork, inputs: EncodedInputs, node_index: int) -> None:
        self.config = config
        self.model = model
        self.inputs = inputs
        self.node_index = node_index
        self.is_classification = inputs.y.dtype.kind == "i"
        self.train_rows, validation_rows = split_holdout(
            inputs.y, config.validation_fraction, config.seed, stratify=self.is_classification
        )
        self.validation_inputs = inputs.select_rows(validation_rows if len(validation_rows) else self.train_rows)

    def create_optimizer(self) -> torch.optim.Optimizer:
        config = self.config
        options: dict[str, Any] = {"lr": config.learning_rate, "weight_decay": config.weight_decay, "fused": True}
        if config.optimizer == "adam":
            return torch.optim.Adam(self.model.network.parameters(), **options)
        return torch.optim.SGD(self.model.network.parameters(), momentum=config.momentum, **options)

    def train(
        self, round_number: int, optimizer: torch.optim.Optimizer | None = None, proximal_mu: float = 0.0
    ) -> dict[str, float]:
        """Train for one round, and return the mean `loss`. `proximal_mu` is the weight of FedProx's proximal term."""
        network = self.model.network
        if round_number == 1 and isinstance(network, CentredHead):
            # FedAvg weights these local means by row count, which gives the mean of all nodes' rows.
            batches = split_into_batches(len(self.train_rows), _EVALUATION_BATCH_SIZE)
            input_sum = sum(self.inputs.get_batch(self.train_rows[batch]).sum(axis=0) for batch in batches)
            network.centre.numpy()[:] = input_sum / len(self.train_rows)
            return {"loss": self.validate()["validation_loss"]}
        optimizer = optimizer or self.create_optimizer()
        network.train()
        rng = np.random.default_rng([self.config.seed, self.node_index, round_number])
        steps_per_epoch = max(1, round(len(self.train_rows) / self.config.batch_size))
        step_count = max(self.config.min_steps, self.config.local_epochs * steps_per_epoch)
        global_weights = {weight: weight.detach().clone() for weight in network.parameters()} if proximal_mu else {}
        total_loss = 0.0
        with torch.random.fork_rng(devices=[]):  # Seeds the dropout of a custom network.
            torch.manual_seed(rng.integers(2**63))
            for rows in islice(self._iterate_batches(steps_per_epoch, rng), step_count):
                optimizer.zero_grad()
                loss = self._compute_loss(network(torch.from_numpy(self.inputs.get_batch(rows))), self.inputs.y[rows])
                loss.backward()
                for weight, global_weight in global_weights.items():
                    if weight.grad is not None:
                        weight.grad.add_(weight.detach() - global_weight, alpha=proximal_mu)
                torch.nn.utils.clip_grad_norm_(network.parameters(), _MAX_GRADIENT_NORM)
                optimizer.step()
                total_loss += loss.item()
        return {"loss": total_loss / step_count}

    def validate(self) -> dict[str, float]:
        """Return the `validation_loss` of the current weights, and for classification `validation_accuracy`."""
        outputs = self.model.compute_outputs(self.validation_inputs)
        metrics = {"validation_loss": self._compute_loss(torch.from_numpy(outputs), self.validation_inputs.y).item()}
        if self.is_classification:
            metrics["validation_accuracy"] = compute_accuracy(self.validation_inputs.y, outputs.argmax(axis=1))
        return metrics

    def _iterate_batches(self, steps_per_epoch: int, rng: np.random.Generator) -> Iterator[Indices]:
        while True:
            yield from np.array_split(rng.permutation(self.train_rows), steps_per_epoch)

    def _compute_loss(self, outputs: torch.Tensor, y: NDArray[Any]) -> torch.Tensor:
        if self.is_classification:
            return functional.cross_entropy(outputs, torch.from_numpy(y))
        return functional.mse_loss(outputs[:, 0], torch.from_numpy(y))


@dataclass
class BestCheckpoint:
    """The weights with the lowest validation error: the error rate for more than two classes, or else the loss."""

    output_count: int
    weights: Weights
    round_number: int = 0
    error: float = np.inf
    loss: float = np.inf

    def update(self, round_number: int, weights: Weights, metrics: Mapping[str, float]) -> None:
        """Keep `weights` if their `metrics` are the best so far. The loss breaks ties."""
        loss = metrics["validation_loss"]
        error = 1 - metrics["validation_accuracy"] if self.output_count > 2 else loss
        if np.isfinite(loss) and (error, loss) < (self.error, self.loss):
            self.weights = weights
            self.round_number = round_number
            self.error, self.loss = error, loss

    def create_outcome(self, model: SharedNetwork, target: TargetTransform, test_inputs: EncodedInputs) -> Outcome:
        """Load the best weights into `model`, and predict `test_inputs`."""
        if not self.round_number:
            raise UserError("The network diverged in its first round. Decrease `learning-rate`.")
        model.set_weights(self.weights)
        outcome = target.create_outcome(target.decode(model.compute_outputs(test_inputs)))
        return replace(outcome, validation=self.error, details={"best_round": self.round_number})
