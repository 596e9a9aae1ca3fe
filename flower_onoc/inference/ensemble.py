"""The nodes' class models as one classifier. It turns the nodes' errors into a prediction, and sends no message."""

from collections.abc import Iterable, Mapping, Sequence
from statistics import median_low
from typing import Any

import numpy as np

from flower_base.errors import UserError
from flower_base.evaluation.calibration import Calibration
from flower_base.files.dicom import merge_dicom_scales
from flower_base.files.schema import merge_schemas
from flower_base.name_matching import normalize_label
from flower_onoc.config import OnocConfig
from flower_onoc.inference.pooling import PooledErrors, pool_errors
from flower_onoc.inference.prediction import Prediction
from flower_onoc.messages import ENCODER_KEY, Label, NodeMetadata, PlaintextQueryReply, PlaintextQueryRequest
from flower_onoc.models.decoder_profiles import get_decoder_profile
from flower_onoc.samples import ColumnTypes, Samples, Table, describe_columns, get_column_types, to_samples

_SMALL_CLASS_SIZE = 100
"""A few classes below this size do not lower the common size, since the correction is poor over so wide a range."""

NodeErrors = dict[str, PlaintextQueryReply]  # Each node's errors for one batch of probes.


class ClassIndex:
    """The sorted labels of all nodes' classes. Labels that differ only in letter case are one class."""

    def __init__(self, labels: Iterable[Label]) -> None:
        sortable_labels: list[Any] = list(labels)
        if any(isinstance(label, str) for label in sortable_labels):
            sortable_labels = list(map(str, sortable_labels))
        unique_labels = {normalize_label(label): label for label in sorted(sortable_labels, reverse=True)}
        self.labels = np.array(sorted(unique_labels.values()))
        self._indices = {normalize_label(label): index for index, label in enumerate(self.labels.tolist())}

    def get_indices(self, labels: Iterable[Label]) -> np.ndarray:
        """Return the index of each of `labels`, or -1 for one that no node has."""
        return np.array([self._indices.get(normalize_label(label), -1) for label in labels], np.intp)


class Ensemble:
    """The models of the nodes that have classes, as their `metadata` describes them.

    `training_config` is needed if the nodes have yet to train. `missing_nodes` are reported with each prediction.
    """

    def __init__(
        self,
        metadata: Mapping[str, NodeMetadata],
        training_config: OnocConfig | None = None,
        *,
        is_encrypted: bool,
        rejection_rate: float | None = None,
        missing_nodes: Sequence[str] = (),
    ) -> None:
        self.nodes = {name: node for name, node in metadata.items() if node.classes}
        """The nodes at the start of the job."""
        self.rejection_rate = rejection_rate
        self.threshold_rate = rejection_rate
        """The rate for which the nodes return thresholds. The test for value drift sets one if there is none."""
        self.missing_nodes = list(missing_nodes)

        labels = [label for node in self.nodes.values() for label, _ in node.classes]
        sizes = [size for node in self.nodes.values() for _, size in node.classes]
        self.classes = ClassIndex(labels)
        self.class_sizes = np.bincount(self.classes.get_indices(labels), sizes)
        self.active_nodes = {
            name: self.classes.get_indices(label for label, _ in node.classes) for name, node in self.nodes.items()
        }
        """The class indices of each node that has not failed."""
        # A node can only measure its errors with fewer samples, so errors are corrected towards the smallest size.
        self.common_size = max(min(sizes), min(median_low(sizes), _SMALL_CLASS_SIZE))
        if effective_sizes := [node.privacy.min_effective_size for node in self.nodes.values() if node.privacy]:
            self.common_size = min(effective_sizes)  # So nodes may differ in epsilon.

        first_node = next(iter(self.nodes.values()))
        self.columns: ColumnTypes | None = dict(first_node.columns) if first_node.columns else None
        self.schema = merge_schemas({name: node.column_formats for name, node in self.nodes.items()})
        self.dicom_scale = merge_dicom_scales(node.dicom_scale for node in self.nodes.values())
        self._nodes_by_column_order: dict[tuple[tuple[str, str], ...], list[str]] = {}
        for name, node in self.nodes.items():
            self._nodes_by_column_order.setdefault(tuple((node.columns or {}).items()), []).append(name)

        config = training_config or first_node.config or OnocConfig()
        self.decoder = first_node.resolve_decoder(config)
        self.has_reference = first_node.component_fingerprints.get(ENCODER_KEY, "").startswith("reference ")
        min_error = min(node.feature_scale.min_error if node.feature_scale else 0 for node in self.nodes.values())
        self._profile = get_decoder_profile(
            self.decoder, config, len(self.columns or ()), is_encrypted=is_encrypted, min_error=min_error
        )
        self.calibration = Calibration(self._profile.temperature)

    @property
    def active_classes(self) -> np.ndarray:
        """The sorted indices of the classes of `active_nodes`."""
        return np.unique(np.concatenate(list(self.active_nodes.values())))

    def remove_node(self, name: str) -> None:
        """Exclude the node `name` from later queries, and report it as missing."""
        self.missing_nodes.append(name)
        del self.active_nodes[name]

    def validate_probes(self, x: Any) -> Samples:
        """Convert `x` to samples, and check that they have the format of the training data."""
        probes = to_samples(x, self.columns)
        if get_column_types(probes) != self.columns:
            raise UserError(
                f"The probes are {describe_columns(get_column_types(probes))}, but the models expect "
                f"{describe_columns(self.columns)}. Pass the probes in the format of the training data."
            )
        return probes

    def create_plaintext_requests(self, batch: Samples) -> dict[str, PlaintextQueryRequest]:
        """Create each active node's request for `batch`, in that node's column order."""
        requests: dict[str, PlaintextQueryRequest] = {}
        bound_kernel = any(node.has_bounded_kernel for node in self.nodes.values())
        for columns, names in self._nodes_by_column_order.items():
            probes = batch.reorder_columns(dict(columns)) if isinstance(batch, Table) else batch
            request = PlaintextQueryRequest.from_samples(probes, self.common_size, self.threshold_rate)
            request = request.model_copy(update={"bound_kernel": bound_kernel})
            requests |= {name: request for name in names if name in self.active_nodes}
        return requests

    def pool_errors(self, node_errors: NodeErrors) -> PooledErrors:
        """Compute one error per probe and class. The shards are in the order of `node_errors`."""
        return pool_errors(
            np.hstack([reply.errors for reply in node_errors.values()]),
            shard_classes=np.concatenate([self.active_nodes[name] for name in node_errors]),
            shard_sizes=[size for name in node_errors for _, size in self.nodes[name].classes],
            class_count=len(self.classes.labels),
            profile=self._profile,
        )

    def compute_novelty(self, node_errors: NodeErrors) -> np.ndarray:
        """Compute the margin by which each probe exceeds the thresholds in `node_errors`."""
        margins = np.hstack([_compute_margins(reply) for reply in node_errors.values()])
        return self.pool_errors(node_errors).compute_novelty(margins)

    def predict(self, node_errors: NodeErrors) -> Prediction:
        """Classify a batch among the classes of the nodes in `node_errors`."""
        pooled = self.pool_errors(node_errors)
        probe_count = len(pooled.errors)
        novelty = self.compute_novelty(node_errors) if self.rejection_rate else np.full(probe_count, -np.inf)
        probabilities = self.calibration.compute_probabilities(pooled.errors)
        blank_rows = find_blank_rows(node_errors)
        novelty[blank_rows] = np.inf
        if not self.columns:  # The errors of a blank image only tell which class has the least detail.
            is_scored = np.isfinite(pooled.errors[blank_rows])
            probabilities[blank_rows] = is_scored / is_scored.sum(axis=1, keepdims=True)
        return Prediction(
            self.classes.labels,
            errors=pooled.errors + self.calibration.bias,
            probabilities=probabilities,
            novelty=novelty,
            missing=np.full(probe_count, ", ".join(self.missing_nodes), object),
        )


def find_blank_rows(node_errors: NodeErrors) -> list[int]:
    """Return the indices of the probes that are blank at every node."""
    replies = list(node_errors.values())
    all_rows = set(range(len(replies[0].errors)))
    return list(all_rows.intersection(*(reply.blank_rows for reply in replies)))


def _compute_margins(reply: PlaintextQueryReply) -> np.ndarray:
    return reply.errors - [np.inf if threshold is None else threshold for threshold in reply.thresholds or ()]
