"""DMLP in a simulation. Each node has some of the columns. In encrypted mode, only the first node has the labels."""

from typing import Any

from flower_base.errors import UserError
from flower_base.node.identity import NodeIdentity
from flower_base.protocol.workflow import Job, JobSpec, Participants
from flower_dmlp.config import ENCRYPTED_MODE_SETTINGS, DmlpConfig
from flower_dmlp.node.dispatcher import DmlpNode
from flower_dmlp.owner import SINGLE_OWNER_POLICY, Owner
from flower_dmlp.server.coordinator import Coordinator
from flower_dmlp.server.predictor import run_prediction
from flower_dmlp.server.topology import Topology
from sim.datasets.dataset import Indices
from sim.method import JobMethod, MethodMetadata, MethodVariant, get_node_name
from sim.partitions import partition_dataset, take_columns
from sim.spec import Outcome, RunSpec

_DEFAULT_ENCRYPTED_NODE_COUNT = 3


def _partition_columns(spec: RunSpec, config: DmlpConfig) -> list[Indices]:
    return partition_dataset(spec.load_dataset(), "column", spec.nodes, config.overlap_ratio, config.seed)


def _prepare(spec: RunSpec) -> tuple[DmlpConfig, int]:
    config = DmlpConfig.parse(spec.settings)
    if spec.split not in (None, "column") or spec.model:
        raise UserError("DMLP splits by column and trains its own networks. Remove --split and --model.")
    node_count = len(_partition_columns(spec, config))
    if node_count < 2:
        raise UserError(f"DMLP requires at least 2 nodes with one column each, but has {node_count}. Increase --nodes.")
    Topology(config.topology, [get_node_name(index) for index in range(node_count)], config.seed)  # Validates it.
    return config, node_count


def _prepare_encrypted(spec: RunSpec) -> tuple[DmlpConfig, int]:
    config, node_count = _prepare(spec.model_copy(update={"nodes": spec.nodes or _DEFAULT_ENCRYPTED_NODE_COUNT}))
    config.check_encrypted_mode_settings()
    return config, node_count


def _create_node(spec: RunSpec, index: int, identity: NodeIdentity) -> DmlpNode:
    config = DmlpConfig.parse(spec.settings)
    dataset = spec.load_dataset()
    columns = _partition_columns(spec, config)[index]
    is_passive_party = spec.method == "dmlp-blind" and index > 0
    return DmlpNode(
        identity,
        lambda: (take_columns(dataset.x_train, columns), None if is_passive_party else dataset.y_train),
        lambda _schema: take_columns(dataset.x_test, columns),
        Owner(task=dataset.task, max_joint_units=config.joint_units, **SINGLE_OWNER_POLICY),
    )


def _create_job_spec(spec: RunSpec) -> JobSpec[Outcome]:
    training_spec = Coordinator(DmlpConfig.parse(spec.settings), spec.nodes or 0).create_job_spec()

    def train_and_predict(participants: Participants[Any]) -> Job[Outcome]:
        training = yield from training_spec.create_job(participants)
        prediction = yield from run_prediction(training, participants)
        contributions = {
            name: {"loss": contribution.loss, "loss_without": contribution.loss_without}
            for name, contribution in training.contributions.items()
        }
        return Outcome(
            predictions=prediction.labels(),
            rounds=training.rounds,
            probabilities=prediction.values if prediction.classes else None,
            classes=prediction.classes,
            validation=training.history[training.best_round - 1].get("validation_loss"),
            history=training.history,
            details={"best_round": training.best_round, "events": training.events, "contributions": contributions},
        )

    return training_spec.replace_job(train_and_predict)


_GOSSIP_DISCLOSURE = "Encrypted outputs for each row, to a peer"
_GOSSIP_VARIANTS = {
    "dmlp": MethodVariant("DMLP", _GOSSIP_DISCLOSURE, DmlpConfig),
    "dmlp-paper": MethodVariant("DMLP, paper", _GOSSIP_DISCLOSURE, DmlpConfig, {"preset": "paper"}),
    "no-gossip": MethodVariant("No gossip", "Masked outputs at prediction", DmlpConfig, {"gossip": False}),
}
_ENCRYPTED_VARIANT = MethodVariant(
    "DMLP, blind partners", "Encrypted products, and no label", DmlpConfig, supported_settings=ENCRYPTED_MODE_SETTINGS
)
_GOSSIP_METADATA = MethodMetadata("DMLP", DmlpConfig, by_column=_GOSSIP_VARIANTS)
_ENCRYPTED_METADATA = MethodMetadata("DMLP", DmlpConfig, by_column={"dmlp-blind": _ENCRYPTED_VARIANT})
METHOD = JobMethod(_GOSSIP_METADATA, _prepare, _create_job_spec, _create_node, "dmlp")
ENCRYPTED_METHOD = JobMethod(_ENCRYPTED_METADATA, _prepare_encrypted, _create_job_spec, _create_node, "dmlp")
