"""ON-OC in a simulation. Each node has some of the rows, by default those of one class."""

import math
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import Field

from flower_base.errors import UserError
from flower_base.files.labels import validate_labels
from flower_base.node.identity import NodeIdentity
from flower_base.protocol.workflow import Job, JobSpec, Node, Participants
from flower_onoc.config import OnocConfig, Whitening
from flower_onoc.limits import DEFAULT_DELTA, MIN_CLUSTER_SIZE
from flower_onoc.messages import NodeMetadata
from flower_onoc.owner import Owner
from flower_onoc.server.coordinator import Coordinator, QueryMode
from sim.datasets.dataset import Dataset, Indices, InputData, take_rows
from sim.method import JobMethod, MethodMetadata, MethodVariant, PrivacyModel, get_node_name
from sim.partitions import partition_dataset
from sim.spec import Outcome, RunSpec


class SimulatedOnocConfig(OnocConfig):
    """ON-OC's settings plus the local options of its nodes, which one user owns. No message contains those options."""

    encoder: str | None = Field(None, description="The name or directory of a pretrained image model.")
    reference: str | None = Field(None, description="A public table from which the column scales are computed.")
    floor: int = Field(MIN_CLUSTER_SIZE, ge=MIN_CLUSTER_SIZE, description="Minimum distinct samples per centroid.")
    grain: int | None = Field(
        None, ge=MIN_CLUSTER_SIZE, description="Target samples per centroid. By default 12, or 20 in a mixture."
    )
    device: str = Field("cpu", description="`cpu` or `cuda`.")
    epsilon: float | None = Field(None, description="The ε of differential privacy, for one added or removed sample.")
    delta: float = Field(DEFAULT_DELTA, description="The δ of differential privacy. It requires `epsilon`.")
    probes: QueryMode = Field(
        "open", description="`hidden` encrypts the probes. `rounded` uses the same arithmetic in plaintext."
    )

    def to_owner(self) -> Owner:
        """Return the nodes' local options. Small classes are skipped, because a split can create them."""
        options = self.model_dump(include={"encoder", "reference", "floor", "grain", "device", "epsilon", "delta"})
        return Owner(small_classes="skip", max_probes=math.inf, allow_paper_decoder=True, **options)


def get_whitening(config: SimulatedOnocConfig, dataset: Dataset) -> Whitening:
    """Return the version of the whitening that `config` applies to `dataset`, or "none"."""
    return config.resolve_whitening(uses_scattering=not dataset.is_table and config.encoder is None).whitening


def describe_encoder(config: SimulatedOnocConfig, dataset: Dataset) -> str:
    """Describe the encoder for a report. Reports are shared, so paths are reduced to file names."""
    if config.reference is not None:
        suffix = ", as random Fourier features" if config.decoder == "kernel" else ""
        return f"columns scaled by {Path(config.reference).name}{suffix}"
    if config.encoder is not None:
        return f"pretrained {Path(config.encoder).name}"
    if dataset.is_table:
        return "none"
    parameters = f"{config.image_size} px, J={config.scales}, L={config.angles}"
    if config.decoder == "convolutional":
        return f"the paper's scattering ({parameters})"
    prefix = "" if get_whitening(config, dataset) == "none" else "whitened "
    return f"{prefix}scattering ({parameters}, colour {config.colour})"


def _partition_rows(spec: RunSpec) -> list[Indices]:
    seed = SimulatedOnocConfig.parse(spec.settings).seed
    return partition_dataset(spec.load_dataset(), spec.split or "class", spec.nodes, seed=seed)


def _find_skipped_classes(spec: RunSpec, trained_nodes: dict[str, NodeMetadata]) -> list[dict[str, Any]]:
    """List the classes in a node's partition that it has no model of. Only a simulation knows both."""
    labels = validate_labels(spec.load_dataset().y_train, "The labels")
    skipped = []
    for index, rows in enumerate(_partition_rows(spec)):
        metadata = trained_nodes.get(get_node_name(index))
        trained_classes = {label for label, _ in metadata.classes} if metadata else set()
        classes, class_sizes = np.unique(labels[rows], return_counts=True)
        for label, row_count in zip(classes.tolist(), class_sizes.tolist(), strict=True):
            if label not in trained_classes:
                skipped.append({"node": index, "class": str(label), "rows": row_count})
    return skipped


def _prepare(spec: RunSpec) -> tuple[SimulatedOnocConfig, int]:
    config = SimulatedOnocConfig.parse(spec.settings)
    if spec.model or spec.split == "column":
        raise UserError("ON-OC splits by row and trains its own models. Remove --split and --model.")
    if spec.load_dataset().task != "classification":
        raise UserError(
            "ON-OC is a classifier, but the labels were read as a regression target. "
            "If they are classes, pass --task classification. Otherwise, use DMLP."
        )
    config.to_owner()  # Validates the local options.
    return config, len(_partition_rows(spec))


def _create_node(spec: RunSpec, index: int, identity: NodeIdentity) -> Node:
    from flower_onoc.node.handler import OnocNode

    def load_partition() -> tuple[InputData, np.ndarray]:
        dataset = spec.load_dataset()
        rows = _partition_rows(spec)[index]
        return take_rows(dataset.x_train, rows), dataset.y_train[rows]

    return OnocNode(identity, load_partition, SimulatedOnocConfig.parse(spec.settings).to_owner())


def _create_job_spec(spec: RunSpec) -> JobSpec[Outcome]:
    config = SimulatedOnocConfig.parse(spec.settings)
    dataset = spec.load_dataset()
    public_config = OnocConfig(**config.model_dump(include=set(OnocConfig.model_fields)))
    coordinator = Coordinator(
        public_config,
        spec.nodes or 0,
        dataset.x_test,
        allow_gaps=True,
        allow_drift=True,
        query_mode=config.probes,
        owner=config.to_owner(),
    )

    def train_and_predict(participants: Participants[Any]) -> Job[Outcome]:
        # The coordinator's own job would not return the nodes' metadata after training.
        querier = yield from coordinator.prepare_querier(participants)
        prediction, _ = yield from querier.classify_all(dataset.x_test, "Scoring probes")
        trained_nodes = querier.ensemble.nodes
        details: dict[str, Any] = {
            "encoder": describe_encoder(config, dataset),
            "left_out": _find_skipped_classes(spec, trained_nodes),
        }
        if spent := [node.privacy for node in trained_nodes.values() if node.privacy]:
            details |= {"epsilon": max(node.epsilon for node in spent), "delta": max(node.delta for node in spent)}
        return Outcome(
            predictions=prediction.labels,
            rounds=1,
            probabilities=prediction.probabilities,
            classes=prediction.classes.tolist(),
            details=details,
        )

    return coordinator.create_job_spec().replace_job(train_and_predict)


_DISCLOSURE = "A reconstruction error for each probe and class"
_VARIANTS = {
    "onoc": MethodVariant(
        "ON-OC", _DISCLOSURE, SimulatedOnocConfig, privacy=PrivacyModel("No one", "The duration of the fit")
    ),
    "onoc-paper": MethodVariant(
        "ON-OC, paper",
        _DISCLOSURE,
        SimulatedOnocConfig,
        {"preset": "paper"},
        supported_settings=set(SimulatedOnocConfig.model_fields) - {"epsilon", "delta"},
    ),
}
_METADATA = MethodMetadata("ON-OC", SimulatedOnocConfig, by_row=_VARIANTS)
METHOD = JobMethod(_METADATA, _prepare, _create_job_spec, _create_node, "onoc")
