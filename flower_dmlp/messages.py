"""The messages of the DMLP protocol.

Ciphertexts are encrypted end to end for one node. The server relays them and cannot read them.
"""

from enum import IntEnum
from typing import Annotated, NamedTuple

import numpy as np
from pydantic import Field

from flower_base.crypto.secure_channel import PeerKeys
from flower_base.protocol.serialization import ProtocolMessage
from flower_base.storage.store import StoredSchema
from flower_dmlp.config import DmlpConfig
from flower_dmlp.models.lower_bound import LowerBound

METHOD = "dmlp"
TRAIN_PURPOSE = "train"
CHECKPOINT_PREFIX = "checkpoint-"
CURRENT_MODEL_RECORD = "model.current"  # A service watches every record whose name starts with `model`.
ENCRYPTED_CHECKPOINT_ROUND = -1
"""The round in the checkpoint names of the encrypted mode, where the label holder tracks the actual position."""

HexId = Annotated[str, Field(pattern=r"^[0-9a-f]{16}$")]
ClassLabel = bool | int | float | str


def get_checkpoint_name(training_id: str, round_number: int) -> str:
    """Return the name of the record that holds a node's state just before its step in `round_number`."""
    return f"{CHECKPOINT_PREFIX}{training_id}-{round_number}"


def format_gossip_refusal(leader: str) -> str:
    """Return the error message for a node without labels whose owner does not accept those of `leader`."""
    return (
        f"The node has no labels, and its owner has not consented to gossip on those of {leader}, which discloses its "
        f"outputs for every row without noise or a budget. To consent, start the node with --accept-labels-from "
        f'{leader}, or pass `Owner(accept_labels_from=["{leader}"])`. Or train in the encrypted mode: omit '
        f"--share-labels-with (`share_labels_with`) at {leader}."
    )


def format_noise_cost(noise_cost: float, n_classes: int) -> str:
    """Describe the fraction `noise_cost` by which noise raises the loss of a model with `n_classes`."""
    metric = "log loss" if n_classes else "RMSE"
    return f"The passive parties' noise (--score-noise) raises the {metric} by about {noise_cost:.2%}."


class NodeMetadata(ProtocolMessage):
    """What a node declares in the handshake of a training job. For any other job it sends the defaults."""

    row_count: int = 0  # Rows that share an id count once.
    has_repeated_ids: bool = False
    has_custom_split: bool = False  # Whether a group or time column of the node selects the validation rows.
    has_ids: bool = False
    has_labels: bool = False
    shares_labels_with: list[str] = Field(default_factory=list)
    accepts_labels_from: list[str] = Field(default_factory=list)
    checkpoints: list[str] = Field(default_factory=list)
    has_test_data: bool = False


# Sample alignment, for gossip training and gossip prediction


class EncryptedReply(ProtocolMessage):
    """A ciphertext from a node, for the leader."""

    ciphertext: bytes = b""


class AlignmentRequest(ProtocolMessage):
    """Gives the leader the other nodes' id fingerprints and their responses to any intersection queries."""

    audit_name = "Compare"

    fingerprints: dict[str, bytes]
    responses: dict[str, bytes] | None = None


class AlignmentReply(ProtocolMessage):
    """The leader's intersection `queries` for nodes whose ids differ or, if there are none, the aligned rows."""

    queries: dict[str, bytes] = Field(default_factory=dict)
    overlap_counts: dict[str, int] = Field(default_factory=dict)
    common_id_count: int = 0
    row_count: int = 0  # Exceeds `common_id_count` if the leader has several rows for an id.
    n_classes: int = 0
    ciphertexts: dict[str, bytes] = Field(default_factory=dict)


class IntersectRequest(ProtocolMessage):
    """Gives a node the leader's blinded ids."""

    audit_name = "Intersect"

    ciphertext: bytes


# Gossip training


class BeginGossipRequest(ProtocolMessage):
    """Begins a training run. The leader is a node with labels, and determines the training rows."""

    audit_name = "Begin"

    training_id: HexId
    config: DmlpConfig
    peers: PeerKeys
    leader: str
    leader_row_count: int


class StartRequest(ProtocolMessage):
    """Gives a node the aligned rows, and the round of the checkpoint to resume from (0 for none)."""

    audit_name = "Start"

    ciphertext: bytes
    checkpoint_round: int = 0


class StepDirective(ProtocolMessage):
    """The server's instructions to every node, before each step and at the end of training."""

    best_round: int = 0  # The round whose weights to keep; 0 means the latest.
    refit: bool = False  # Whether to return to the best round, once, and to train on the validation rows too.
    learning_rate_scale: float = 1.0


class StepReport(ProtocolMessage):
    """The scalars that a node discloses after a step."""

    loss: float  # The training loss of the node's estimate of the federated model.
    validation_loss: float | None = None
    """The mean squared error of that estimate on the validation rows, with rare classes upweighted."""
    validation_row_count: int = 0
    relative_weight_change: float = 0.0  # The norm of the step, divided by the norm of the weights.
    diverged: bool = False  # Whether the step diverged, so that the node reverted it and lowered its learning rate.
    is_low_dimensional: bool = False  # Whether the node has enough rows per input to tolerate momentum.


class EncryptedVector(ProtocolMessage):
    """A peer's vector, from the round in which the two nodes were paired."""

    round: int
    ciphertext: bytes
    momentum: float = Field(0.0, ge=0, le=1)  # Equal for both nodes of the pair.


class StepRequest(ProtocolMessage):
    """Delivers the previous peer's vector, and names the peer of this round."""

    audit_name = "Step"

    membership_version: int
    """Incremented when a node is removed, which makes all nodes reset their offsets (see `exchange.py`)."""
    round: int = Field(ge=1)
    node_count: int = Field(ge=1)
    directive: StepDirective
    peer_vector: EncryptedVector | None
    peer: str | None
    checkpoint_after: int | None = None
    """If set, the node saves a checkpoint before the step, and also retains the checkpoint of this round."""


class StepReply(ProtocolMessage):
    """A node's losses, and its encrypted vector for its peer."""

    report: StepReport
    ciphertext: bytes


class FinishRequest(ProtocolMessage):
    """Asks a node to store its local model."""

    audit_name = "Finish"

    model_id: HexId
    nodes: list[str]
    directive: StepDirective
    peer_vector: EncryptedVector | None
    train_local_baseline: bool = False  # Whether to also train on the node's columns only, and to report both scores.


class Contribution(ProtocolMessage, StoredSchema):
    """How much one node contributes to a model. Only a node with labels reports the scores."""

    held_out: bool = Field(alias="held_out")
    """Whether the values were measured on the validation rows, as opposed to the training rows."""
    loss: float = Field(alias="loss")
    """The loss of the federated model, as this node estimates it."""
    loss_without: float = Field(alias="loss_without")
    """That loss with this node's outputs replaced by their mean over the rows."""
    metric: str = Field(alias="metric")
    """The metric of `score` and `score_alone`: auc, accuracy or rmse."""
    score: float | None = Field(default=None, alias="score")
    accuracy: float | None = Field(default=None, alias="accuracy")
    loss_alone: float | None = Field(default=None, alias="loss_alone")
    """The loss of the local baseline, which is trained on this node's columns only."""
    score_alone: float | None = Field(default=None, alias="score_alone")

    def get_scores(self) -> dict[str, float]:
        """Return the reported scores by their JSON key."""
        scores = {"accuracy": self.accuracy, self.metric: self.score, f"{self.metric}_alone": self.score_alone}
        return {name: score for name, score in scores.items() if score is not None}

    def headline(self, node: str) -> str:
        """Compare the federated score with the local baseline's in a sentence. `node` is this node's name."""
        split = "validation" if self.held_out else "training"
        metric = "Accuracy" if self.metric == "accuracy" else self.metric.upper()
        return f"{metric} on {split} rows: {self.score:.4f} together, {self.score_alone:.4f} for {node} alone."


class FinishReply(ProtocolMessage):
    """A node's contribution, and its mean output, which is imputed when the node is missing from a prediction."""

    contribution: Contribution
    mean_output: list[float]


class CommittedModel(ProtocolMessage, StoredSchema):
    """A model that all its nodes have stored, with what a node with labels needs to coordinate its predictions."""

    model_id: HexId = Field(alias="model_id")
    leader: str = Field(alias="leader")
    config: DmlpConfig = Field(alias="config")
    mean_outputs: dict[str, list[float]] = Field(alias="mean_outputs")  # Only in gossip, for a node with labels.


class CommitRequest(ProtocolMessage):
    """Ends a training in either mode. It needs no job state, so a node that has restarted accepts it too."""

    audit_name = "Forget"

    models: list[CommittedModel]
    current_model_id: HexId | None  # None if the run was interrupted or lost a node.
    discarded_model_ids: list[HexId]  # Attempts that the server never recorded.
    is_complete: bool  # Whether the run will not be resumed, so that checkpoints and discarded models are obsolete.


# Gossip prediction


class OpenGossipModelRequest(ProtocolMessage):
    """Begins a prediction for `ids` or, if that is None, for the ids that the leader will list."""

    audit_name = "Open"

    model_id: HexId
    peers: PeerKeys
    ids: list[str] | None
    leader: str
    use_test_data: bool = False


class OpenGossipModelReply(ProtocolMessage):
    """Which of the requested ids a node has, and how to interpret the model's outputs."""

    row_count: int  # The size of the node's prediction data, if no ids were requested.
    has_ids: bool
    ids: list[str]  # An id is repeated for each of its rows.
    nodes: list[str]
    classes: list[ClassLabel]
    class_priors: list[float]
    exponent: int = Field(ge=-1000, le=1000)  # The outputs are of the order of 2 ** exponent.
    min_nodes: int  # The fewest nodes in a masked sum that this node's policy accepts.
    match_rate: float = 0.0  # At the leader, the fraction of its training rows that all nodes had. 0 allows any drift.
    lower_bound: LowerBound | None = None  # Of a regression's predictions.


class FingerprintRequest(ProtocolMessage):
    """Asks a node for the fingerprint of the ids in its prediction data."""

    audit_name = "Introduce"

    leader_row_count: int


class ListRowsRequest(AlignmentRequest):
    """Asks the leader which ids to predict."""

    audit_name = "ListRows"

    is_training_leader: bool
    min_nodes: dict[str, int]
    """Each node's `min_nodes`, or the model's node count if the server allows no missing node."""


class ListRowsReply(ProtocolMessage):
    """The leader's intersection `queries` for nodes whose ids differ or, if there are none, the ids to predict."""

    queries: dict[str, bytes] = Field(default_factory=dict)
    ids: list[str] = Field(default_factory=list)
    membership: np.ndarray | None = None
    """A mask of shape (ids, peers), with the peers in the order of the request's fingerprints."""


class FindIdsRequest(ProtocolMessage):
    """Asks a node of a service which of `ids` are in its prediction data."""

    audit_name = "Find"

    ids: list[str]


class FindIdsReply(ProtocolMessage):
    """For each requested id, whether the node has it."""

    membership: list[bool]


class MaskedOutputsRequest(ProtocolMessage):
    """Asks each of `nodes` for its outputs for the same rows: `ids`, or else the range from `start` to `stop`.

    For test data, the reply is encrypted for the leader.
    """

    audit_name = "Ask"

    nodes: list[str]
    ids: list[str] | None = None
    occurrences: list[int] = Field(default_factory=list)
    """For each id, the index among the leader's rows with that id. Empty if no id is repeated."""
    start: int = Field(0, ge=0)
    stop: int = Field(0, ge=0)


class MaskedOutputsReply(ProtocolMessage):
    """A node's outputs, under masks that cancel only in the sum over all requested nodes."""

    values: np.ndarray


class ReferenceOutputsRequest(ProtocolMessage):
    """Asks a node for its masked outputs for the reference rows, encrypted for the first of `nodes`."""

    audit_name = "AskReference"

    nodes: list[str]


class CalibrateRequest(ReferenceOutputsRequest):
    """Gives the first of `nodes` the others' reference outputs, and the sum of the missing nodes' mean outputs."""

    audit_name = "Calibrate"

    ciphertexts: dict[str, bytes]
    imputed_output: list[float]
    config: DmlpConfig


class CalibrateReply(ProtocolMessage):
    """The parameters of a `Calibration` or, for regression, a single bias."""

    temperature: float = Field(1.0, gt=0)
    bias: list[float] = Field(default_factory=lambda: [0.0])


# The encrypted mode


class Phase(IntEnum):
    """What the label holder and the passive parties exchange. The values are stored in checkpoints.

    A job runs MATCHING, then PRODUCTS, and then STORING in training or any number of LOOKUPs in a service.
    """

    LOOKUP = -2  # In a service: blinded ids, and the keys to the cached scores of those ids.
    STORING = -1  # At the end of training: each passive party's encrypted weights.
    MATCHING = 0  # The private set intersection of the ids.
    PRODUCTS = 1  # Encrypted products with the passive parties' features: many steps in training, one in a prediction.


class ProtocolPosition(NamedTuple):
    """Identifies one chunk of the exchange. Each ciphertext is authenticated with its position.

    The tasks of a step are sent in chunks that each fit in one message.
    """

    step: int = Phase.MATCHING  # The value of a `Phase`. Successive steps of `Phase.PRODUCTS` count up from that value.
    task_index: int = 0  # The index of the chunk's first task, or the sequence number of a lookup.

    @property
    def phase(self) -> Phase:
        """The phase that `step` belongs to."""
        return Phase(min(self.step, Phase.PRODUCTS))

    def next_step(self) -> ProtocolPosition:
        """Return the position of the first chunk of the following step."""
        return ProtocolPosition(self.step + 1)

    def advance(self, completed_count: int, task_count: int) -> ProtocolPosition:
        """Return the position after a chunk of `completed_count` tasks, in a step of `task_count` tasks."""
        task_index = self.task_index + completed_count
        return ProtocolPosition(self.step, task_index) if task_index < task_count else self.next_step()


class BeginEncryptedRequest(ProtocolMessage):
    """Begins a training run, or resumes the run `training_id` from the nodes' checkpoints."""

    audit_name = "BeginBlind"

    training_id: HexId
    model_id: HexId
    config: DmlpConfig
    peers: PeerKeys
    label_holder: str
    row_counts: dict[str, int]


class OpenEncryptedModelRequest(ProtocolMessage):
    """Begins a prediction. Only the label holder receives `ids`, and `balanced` and `explain` for its output file."""

    audit_name = "OpenBlind"

    model_id: HexId
    peers: PeerKeys
    ids: list[str] | None = None
    balanced: bool = False
    explain: bool = False
    use_test_data: bool = False  # If set, the label holder outputs no prediction, and waits for an `EvaluateRequest`.


class LookupRequest(ProtocolMessage):
    """Asks the label holder of a service to look up its pending ids at the passive parties."""

    audit_name = "Lookup"


class RelayRequest(ProtocolMessage):
    """Delivers the ciphertexts of one chunk, by sender."""

    audit_name = "Relay"

    position: ProtocolPosition
    ciphertexts: dict[str, bytes]
    stop: bool = False  # Whether the label holder must end training with the current model.


class SharedPrediction(ProtocolMessage):
    """The prediction of a label holder that has `Owner.share_predictions` set."""

    ids: list[str] | None
    values: np.ndarray
    is_scored: np.ndarray
    status: list[str]
    classes: list[ClassLabel]
    class_priors: list[float]


class RelayReply(ProtocolMessage):
    """The ciphertexts of one chunk, by recipient. Of the other fields, a passive party sets only `remaining_ids`."""

    ciphertexts: dict[str, bytes] = Field(default_factory=dict)
    position: ProtocolPosition = ProtocolPosition()
    rounds: int = 0  # The round that the chunk belongs to or, in `Phase.STORING`, the number of completed rounds.
    planned_rounds: int = 0
    ends_round: bool = False
    is_final: bool = False  # Whether the label holder needs no response to this chunk.
    prediction: SharedPrediction | None = None
    # When a prediction opens: the number of blinded ids in `ciphertexts`, and what a budget with a limit has left.
    id_count: int = 0
    remaining_ids: int | None = None


# Federated evaluation


class EvaluateRequest(ProtocolMessage):
    """Asks the leader to score its test rows.

    For a gossip model it carries the other nodes' replies to `outputs_request`, which are encrypted for the leader.
    In the encrypted mode the label holder already has the predictions.
    """

    audit_name = "Judge"

    outputs_request: MaskedOutputsRequest | None = None
    ciphertexts: dict[str, bytes] = Field(default_factory=dict)
    config: DmlpConfig


class EvaluateReply(ProtocolMessage):
    """The leader's metrics on its test rows."""

    metrics: dict[str, float]
