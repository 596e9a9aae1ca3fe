"""A node in split learning, which sends embeddings and backpropagates their gradients."""

from functools import cached_property

import numpy as np

from flower_base.errors import RemoteSafeError
from flower_base.node.identity import NodeIdentity
from flower_base.protocol.messages import EmptyReply
from flower_base.protocol.serialization import ProtocolMessage
from flower_base.storage.audit_log import Disclosure
from flower_base.storage.store import Record
from flower_dmlp.config import DmlpConfig
from flower_dmlp.models.class_imbalance import ClassImbalance
from flower_dmlp.models.feature_screening import screen_features
from flower_dmlp.models.losses import Loss
from flower_dmlp.models.mlp import Mlp
from flower_dmlp.models.optimizer import RegularizedOptimizer
from flower_dmlp.preprocessing.feature_encoder import FeatureEncoder
from sim.datasets.dataset import InputData
from sim.methods.inputs import TargetTransform
from sim.methods.split.messages import PredictRequest, QuantizedMatrix, SetupRequest, SplitConfig, StepRequest
from sim.partitions import count_columns, split_columns, take_columns
from sim.spec import RunSpec


def select_node_columns(x: InputData, index: int, node_count: int, config: SplitConfig | DmlpConfig) -> InputData:
    """Return the columns of `x` that belong to node `index`. Split learning and DMLP use the same partition."""
    partitions = split_columns(count_columns(x), node_count, config.overlap_ratio, config.seed)
    return take_columns(x, partitions[index])


class SplitNode:
    """The bottom network, on one party's columns."""

    method = "split"
    request_types: tuple[type[ProtocolMessage], ...] = (SetupRequest, StepRequest, PredictRequest)

    def __init__(self, spec: RunSpec, index: int, identity: NodeIdentity) -> None:
        self._spec = spec
        self._index = index
        self._seed = identity.private_seed
        self._config = SplitConfig.parse(spec.settings)
        self._setup: SetupRequest | None = None
        self._step = 0
        self._batch: tuple[int, ...] = (0, 0)

    @cached_property
    def test_inputs(self) -> InputData:
        """This node's encoded columns of the test rows."""
        return self._encoder.transform(self._select_columns(self._spec.load_dataset().x_test))

    def start_job(self, nonce: bytes, purpose: str) -> EmptyReply:
        self._setup = None
        return EmptyReply()

    def handle_request(self, request: SetupRequest | StepRequest | PredictRequest) -> ProtocolMessage:
        if isinstance(request, SetupRequest):
            self._initialize(request)
            return EmptyReply()
        if not self._setup:
            raise RemoteSafeError(f"A {type(request).__name__} arrived before the SetupRequest. Run the job again.")
        if isinstance(request, PredictRequest):
            if request.load_best:
                self.network.weights[:] = self._best_weights
            return QuantizedMatrix.from_array(self.network.compute_outputs(self.test_inputs), self._config.vector_bits)
        if request.step > self._step:  # A repeated request must not update the weights twice.
            self._update_weights(request)
        self._step = request.step
        self._batch = request.batch
        # The batch comes last, because its gradient needs the activations of the latest forward pass.
        validation_rows = slice(self._setup.train_count, None)
        validation = [self.network.compute_outputs(self._inputs[validation_rows])] if request.validates else []
        return QuantizedMatrix.from_array(np.hstack([self._forward_batch(), *validation]), self._config.vector_bits)

    def describe_disclosure(self, request: ProtocolMessage, reply: ProtocolMessage) -> Disclosure:
        return Disclosure(description="embeddings of its rows")

    def get_state(self) -> Record:
        if not self._setup:
            return Record()
        meta = {"train_count": self._setup.train_count, "step": self._step, "batch": self._batch}
        arrays = {"rows": self._setup.rows, "weights": self.network.weights, "best_weights": self._best_weights}
        return Record(meta, arrays | self._optimizer.adam.get_state())

    def set_state(self, state: Record) -> None:
        if not state.meta:
            return
        if not self._setup or not np.array_equal(self._setup.rows, state.arrays["rows"]):
            self._initialize(SetupRequest(rows=state.arrays["rows"], train_count=state.meta["train_count"]))
        self._step = state.meta["step"]
        self._batch = tuple(state.meta["batch"])
        self.network.weights[:] = state.arrays["weights"]
        self._best_weights[:] = state.arrays["best_weights"]
        self._optimizer.adam.set_state(state.arrays)
        self._forward_batch()  # The next gradient needs the activations of this batch.

    def _select_columns(self, x: InputData) -> InputData:
        return select_node_columns(x, self._index, self._spec.nodes or 0, self._config)

    def _forward_batch(self) -> np.ndarray:
        return self.network.forward(self._inputs[slice(*self._batch)])

    def _update_weights(self, request: StepRequest) -> None:
        if request.save_best:
            self._best_weights[:] = self.network.weights
        if request.load_best:
            self.network.weights[:] = self._best_weights
        if request.gradient:
            gradient = request.gradient.to_array(self._config.vector_bits)
            self._optimizer.step(gradient, request.lr_scale, request.penalty_scale)
            self._optimizer.flush_denormals()

    def _initialize(self, setup: SetupRequest) -> None:
        """Encode this node's columns in the row order of `setup`, and create the network and its optimizer."""
        dataset = self._spec.load_dataset()
        self._setup = setup
        self._encoder, inputs = FeatureEncoder.fit(self._select_columns(dataset.x_train), "robust")
        self._inputs = inputs[setup.rows]
        self.network = Mlp((inputs.shape[1], self._config.hidden_units, self._config.embedding), "relu")

        target = TargetTransform.from_dataset(dataset)
        train_inputs = self._inputs[: setup.train_count]
        targets = Loss(target.n_classes).encode_targets(target.encode(dataset.y_train[setup.rows[: setup.train_count]]))
        imbalance = ClassImbalance.from_targets(targets, target.n_classes)
        relevance = screen_features(train_inputs, targets, joint=True)
        dmlp_config = DmlpConfig(**self._config.model_dump(include={"learning_rate", "weight_decay", "sparsity"}))
        rng = np.random.default_rng(self._seed)
        self._optimizer = RegularizedOptimizer(self.network, train_inputs, rng, dmlp_config, imbalance, relevance)
        self._best_weights = self.network.weights.copy()
        self._step = 0
        self._batch = (0, 0)
