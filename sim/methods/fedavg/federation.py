"""The partitions of a FedAvg run, and its server and node logic on Flower's Message API."""

from functools import cached_property
from typing import Any, cast

import numpy as np
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.serverapp import Grid
from flwr.serverapp.strategy import DifferentialPrivacyServerSideFixedClipping, FedAvg, FedProx, Strategy

from flower_base.errors import UserError
from flower_base.protocol.progress import ProgressCallback, ProgressEvent
from sim.method import REPLY_TIMEOUT
from sim.methods.features import FeatureConfig, FeatureView, get_shared_features
from sim.methods.fedavg.config import AveragingConfig, FedAvgConfig, FedProxConfig, HeadConfig, PrivateHeadConfig
from sim.methods.fedavg.training import BestCheckpoint, LocalTrainer, SharedNetwork
from sim.methods.inputs import EncodedInputs, TargetTransform, encode_column_partitions, encode_rows
from sim.partitions import get_default_split, partition_dataset
from sim.spec import Outcome, RunSpec

_CONFIG_TYPES: dict[str, type[AveragingConfig]] = {
    "fedprox": FedProxConfig,
    "fedavg-head": HeadConfig,
    "dp-fedavg": PrivateHeadConfig,
}
_ROW_COUNT_KEY = "num-examples"  # The stock strategies weight each reply by this metric.


class Federation:
    """The settings, partitions and nodes of a run. The data is encoded on first use."""

    def __init__(self, spec: RunSpec) -> None:
        self.config = _CONFIG_TYPES.get(spec.method, FedAvgConfig).parse(spec.settings)
        self.dataset = spec.load_dataset()
        self.target = TargetTransform.from_dataset(self.dataset)
        self.features = None
        self._factory = spec.model
        self._split = spec.split or get_default_split(self.dataset)
        self._trainers: dict[int, LocalTrainer] = {}
        if isinstance(self.config, FeatureConfig):
            if self._split == "column" or spec.model:
                raise UserError(f"{spec.method} splits by row and takes no model. Remove --split and --model.")
            self.features = get_shared_features(self.dataset, self.config)
        overlap_ratio = self.config.overlap_ratio if isinstance(self.config, FedAvgConfig) else 0.0
        self.partitions = partition_dataset(self.dataset, self._split, spec.nodes, overlap_ratio, self.config.seed)

    @cached_property
    def _inputs(self) -> tuple[list[EncodedInputs], EncodedInputs]:
        """The training inputs of each node, and the test inputs."""
        if self._split == "column":
            return encode_column_partitions(self.dataset, self.target, self.partitions)
        if self.features:
            y = self.target.encode(self.dataset.y_train)
            node_inputs = [EncodedInputs(FeatureView(self.features, rows), y[rows]) for rows in self.partitions]
            return node_inputs, EncodedInputs(self.features.test_features, np.zeros(len(self.dataset.y_test)))
        train_inputs, test_inputs = encode_rows(self.dataset, self.target)
        return [train_inputs.select_rows(rows) for rows in self.partitions], test_inputs

    @property
    def test_inputs(self) -> EncodedInputs:
        """The encoded test rows."""
        return self._inputs[1]

    @cached_property
    def model(self) -> SharedNetwork:
        """The network that all nodes of this process share. Each message carries the weights to load into it."""
        return SharedNetwork(self.config, self.test_inputs.shape, self.target.n_outputs, self._factory)

    def get_trainer(self, index: int) -> LocalTrainer:
        """Return the trainer of node `index`, which has only that node's partition."""
        if index not in self._trainers:
            node_inputs, _ = self._inputs
            self._trainers[index] = LocalTrainer(self.config, self.model, node_inputs[index], index)
        return self._trainers[index]


def handle_node_message(trainer: LocalTrainer, message: Message) -> Message:
    """Reply to a train or evaluate `message` of a stock strategy."""
    trainer.model.set_weights(message.content.array_records["arrays"].to_numpy_ndarrays())
    config = cast(dict[str, Any], message.content["config"])
    content = RecordDict()
    if message.metadata.message_type == "train":
        metrics = trainer.train(config["server-round"], proximal_mu=config.get("proximal-mu", 0.0))
        content["arrays"] = ArrayRecord(trainer.model.get_weights())
        # Flower calibrates its noise for equal weights. Row counts would raise the sensitivity of the largest node.
        weight = 1 if isinstance(trainer.config, PrivateHeadConfig) else len(trainer.train_rows)
        content["metrics"] = MetricRecord({_ROW_COUNT_KEY: weight, **metrics})
    else:
        content["metrics"] = MetricRecord({_ROW_COUNT_KEY: len(trainer.validation_inputs.y), **trainer.validate()})
    return Message(content, reply_to=message)


class AveragingServer:
    """Runs a stock strategy, and uses its hooks to record the history, the bytes sent and the best round."""

    def __init__(self, federation: Federation, on_progress: ProgressCallback) -> None:
        self._federation = federation
        self._on_progress = on_progress
        self._node_count = len(federation.partitions)
        self._best = BestCheckpoint(federation.target.n_outputs, federation.model.get_weights())
        self._broadcast_size = self._node_count * sum(array.nbytes for array in self._best.weights)
        self._bytes_up = self._bytes_down = 0
        self._history: list[dict[str, float]] = []
        self._round_metrics: dict[str, float] = {}

    def run(self, grid: Grid) -> Outcome:
        """Train on the nodes of `grid`, and predict the test rows with the weights of the best round."""
        federation = self._federation
        config = federation.config
        strategy = self._create_strategy()
        self._report_progress()
        initial_arrays = ArrayRecord(self._best.weights)
        strategy.start(grid, initial_arrays, config.max_rounds, REPLY_TIMEOUT, evaluate_fn=self._finish_round)
        self._require_all_nodes(len(self._history) == config.max_rounds)
        outcome = self._best.create_outcome(federation.model, federation.target, federation.test_inputs)
        outcome.rounds = len(self._history)
        outcome.history = self._history
        outcome.bytes_up, outcome.bytes_down = self._bytes_up, self._bytes_down
        if federation.features:
            outcome.details["encoder"] = federation.features.description
        if isinstance(config, PrivateHeadConfig):
            outcome.details |= {"epsilon": config.epsilon, "delta": config.delta}
        return outcome

    def _create_strategy(self) -> Strategy:
        config = self._federation.config
        options: dict[str, Any] = {
            "min_train_nodes": self._node_count,
            "min_evaluate_nodes": self._node_count,
            "min_available_nodes": self._node_count,
            "train_metrics_aggr_fn": self._record_training,
            "evaluate_metrics_aggr_fn": self._record_replies,
        }
        if isinstance(config, FedProxConfig):
            return FedProx(proximal_mu=config.proximal_mu, **options)
        if isinstance(config, PrivateHeadConfig):
            # Flower clips a node's whole update, and scales the noise for a sensitivity of one clipping norm. One
            # sample can reverse that update, so the sensitivity is twice the norm.
            noise_multiplier = 2 * config.compute_noise_multiplier(config.max_rounds)
            return DifferentialPrivacyServerSideFixedClipping(
                FedAvg(**options), noise_multiplier, config.clipping_norm, self._node_count
            )
        return FedAvg(**options)

    def _record_training(self, replies: list[RecordDict], weighting_key: str) -> MetricRecord:
        self._bytes_up += self._broadcast_size
        return self._record_replies(replies, weighting_key)

    def _record_replies(self, replies: list[RecordDict], weighting_key: str) -> MetricRecord:
        """Count the weights that were sent for `replies`, and record the weighted means of their metrics."""
        self._require_all_nodes(len(replies) == self._node_count)
        self._bytes_down += self._broadcast_size
        node_metrics = [cast(dict[str, float], reply["metrics"]) for reply in replies]
        row_counts = [metrics[weighting_key] for metrics in node_metrics]
        for key in node_metrics[0]:
            if key != weighting_key:
                values = [metrics[key] for metrics in node_metrics]
                self._round_metrics[key] = float(np.average(values, weights=row_counts))
        return MetricRecord()

    def _finish_round(self, round_number: int, arrays: ArrayRecord) -> None:
        """Record the averaged weights `arrays`. Flower calls this after both metric hooks, and once for round 0."""
        if round_number == 0:
            return
        self._require_all_nodes(round_number == len(self._history) + 1)
        self._require_all_nodes({"loss", "validation_loss"} <= self._round_metrics.keys())
        self._history.append(self._round_metrics | {"round": round_number, "bytes": self._bytes_up + self._bytes_down})
        self._best.update(round_number, arrays.to_numpy_ndarrays(), self._round_metrics)
        self._round_metrics = {}
        self._report_progress()

    def _report_progress(self) -> None:
        last_entry = self._history[-1] if self._history else {}
        metrics = {key: value for key, value in last_entry.items() if key.startswith("validation")}
        progress = (len(self._history), self._federation.config.max_rounds)
        self._on_progress(ProgressEvent(activity="Training", progress=progress, metrics=metrics))

    def _require_all_nodes(self, have_all_replied: bool) -> None:
        # The stock strategies would continue without a failed node, which would give a misleading result.
        if not have_all_replied:
            round_number = len(self._history) + 1
            raise UserError(f"A node failed in round {round_number} of FedAvg. Use --link local to see its error.")
