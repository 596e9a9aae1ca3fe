"""The server's job: check the nodes, train them, run federated evaluation, and classify probes."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from operator import attrgetter
from typing import Any, Literal, get_args

from flower_base.crypto.secure_channel import PeerKeys
from flower_base.errors import UserError
from flower_base.evaluation.metrics import compute_flower_metrics_from_counts
from flower_base.files.dicom import DicomScale
from flower_base.files.schema import Schema
from flower_base.protocol.workflow import Job, JobSpec, Participants, Round, RoundMetrics
from flower_onoc.config import OnocConfig
from flower_onoc.inference.compatibility import check_compatibility
from flower_onoc.inference.ensemble import Ensemble
from flower_onoc.inference.explanation import classify_and_explain
from flower_onoc.inference.prediction import Prediction
from flower_onoc.inference.querier import CalibrationCache, Querier, retry_after_restart
from flower_onoc.messages import (
    METHOD,
    PREDICT_PURPOSE,
    TRAIN_PURPOSE,
    EvaluateReply,
    EvaluateRequest,
    NodeMetadata,
    TrainRequest,
    uses_scattering,
)
from flower_onoc.owner import Owner

QueryMode = Literal["open", "hidden", "rounded"]
"""Plaintext probes, encrypted probes, or the encrypted mode's arithmetic on plaintext, to measure it quickly."""
CalibrationData = tuple[Any, Any] | Callable[[Schema, DicomScale], tuple[Any, Any]]
"""Probes and their labels, or a function that reads them with the models' schema and DICOM scale."""

_get_data_fields = attrgetter("classes", "columns", "column_formats", "component_fingerprints")
"""Returns the fields of a `NodeMetadata` that a fit does not change."""


@dataclass(frozen=True)
class Coordinator:
    """The options of one job, most of which `OnocStrategy` documents. Without a `config`, the job does not train."""

    config: OnocConfig | None = None
    nodes: int | Collection[str] = 2
    probes: Any = None  # Anything that `Querier.iter_batches` accepts.
    labelled: CalibrationData | None = None
    reject: float | None = None
    allow_missing: bool = False
    allow_gaps: bool = False
    allow_drift: bool = False
    on_batch: Callable[[Prediction], None] | None = None
    known_nodes: Collection[str] = ()
    """The participants of earlier jobs, which are required even if `nodes` is a count."""
    explain: bool = False  # Add `attributions` to the prediction of each batch.
    query_mode: QueryMode = "open"
    owner: Owner = field(default_factory=Owner)
    """The server's copy of the nodes' encoder or reference table, for encrypted probes."""
    calibration_cache: CalibrationCache = field(default_factory=dict)
    """Outlives a service's sessions, so that loading the same models again does not charge the nodes."""

    def create_job_spec(self) -> JobSpec[Prediction]:
        """Validate the options, and return the job for any transport."""
        if self.reject is not None and not 0 < self.reject < 1:
            raise UserError(f"The false-rejection rate `reject` must be between 0 and 1, but is {self.reject}.")
        if self.query_mode not in get_args(QueryMode):
            raise UserError(f"`probes` must be 'open', 'hidden' or 'rounded', but is {self.query_mode!r}.")
        purpose = TRAIN_PURPOSE if self.config else PREDICT_PURPOSE
        return JobSpec(METHOD, NodeMetadata, self._run_job, self.nodes, self.allow_missing, purpose)

    def prepare_querier(self, participants: Participants[NodeMetadata], is_service: bool = False) -> Job[Querier]:
        """Run any training, federated evaluation and calibration. A service receives its probes later."""
        metadata = {name: participant.metadata for name, participant in participants.items()}
        config = _resolve_whitening(self.config, metadata) if self.config else None
        check_compatibility(metadata, config)
        has_probes = is_service or self.probes is not None or bool(self.labelled)
        is_encrypted = has_probes and self.query_mode != "open"
        if is_encrypted:
            from flower_onoc.inference.encryption import QueryEncryptor, check_encryption_support  # Imports SEAL.

            # Fail before training rather than after it.
            check_encryption_support(next(node for node in metadata.values() if node.classes), config, self.owner)
        absent_nodes, missing_nodes = self._find_missing_nodes(metadata)
        create_ensemble = partial(
            Ensemble, is_encrypted=is_encrypted, rejection_rate=self.reject, missing_nodes=missing_nodes
        )
        ensemble = create_ensemble(metadata, config)

        if config:
            request = TrainRequest(config=config, nodes=sorted([*metadata, *absent_nodes]))
            metadata = yield from _train_nodes(request, participants, metadata)
            check_compatibility(metadata, config)
            ensemble = create_ensemble(metadata)  # A private node knows its classes and their sizes only now.
            class_sizes = ensemble.class_sizes
            yield RoundMetrics("train", 1, {"classes": len(class_sizes), "num-examples": class_sizes.sum()})
            if any(node.has_test_data for node in metadata.values()):
                yield from _run_federated_evaluation(participants, metadata)

        def has_same_models(name: str) -> bool:
            # A service starts a new session instead of retrying, so that every node reloads its models.
            current = participants[name].metadata.model_copy(update={"probe_usage": metadata[name].probe_usage})
            return not is_service and current == metadata[name]

        encryptor = None
        if is_encrypted:
            encryptor = QueryEncryptor(ensemble.nodes, self.owner, encrypt=self.query_mode == "hidden")
        probe_usage = {name: node.probe_usage for name, node in metadata.items() if node.probe_usage}
        querier = Querier(
            ensemble, encryptor, self.allow_missing, self.allow_gaps, self.allow_drift, has_same_models, probe_usage
        )
        if self.labelled:
            x, y = self.labelled(ensemble.schema, ensemble.dicom_scale) if callable(self.labelled) else self.labelled
            yield from querier.calibrate(x, y, self.calibration_cache if is_service else {})
        return querier

    def _run_job(self, participants: Participants[NodeMetadata]) -> Job[Prediction]:
        querier = yield from self.prepare_querier(participants)
        predictions: list[Prediction] = []
        on_batch = self.on_batch or predictions.append
        for batch in querier.iter_batches(self.probes, "Scoring probes"):
            if self.explain:
                prediction = yield from classify_and_explain(querier, batch)
            else:
                prediction, _ = yield from querier.classify(batch)
            on_batch(prediction)
        return Prediction.concatenate(querier.ensemble.classes.labels, predictions)

    def _find_missing_nodes(self, metadata: dict[str, NodeMetadata]) -> tuple[list[str], list[str]]:
        """Return the expected nodes that did not join, and the same list with a note on any unnamed shortfall."""
        if isinstance(self.nodes, int):
            expected = set(self.known_nodes).union(*(node.trained_with for node in metadata.values()))
            shortfall = self.nodes - len(expected | set(metadata))
        else:
            expected = set(self.nodes)
            shortfall = 0
        absent = sorted(expected - set(metadata))
        if absent and not self.allow_missing:
            raise UserError(
                f"{', '.join(absent)} took part before but did not join, so their classes could not be predicted. "
                "List the nodes by name instead of by count, or pass --allow-missing."
            )
        notes = [f"{shortfall} of {self.nodes} nodes"] if shortfall > 0 else []
        return absent, absent + notes


def _resolve_whitening(config: OnocConfig, metadata: dict[str, NodeMetadata]) -> OnocConfig:
    """Return `config` with the whitening of any node's stored models, so that new nodes and classes can join them."""
    nodes = metadata.values()
    is_scattering = any(uses_scattering(node.columns, node.component_fingerprints) for node in nodes)
    stored_versions = [node.whitening for node in nodes if node.whitening != "auto"]
    return config.resolve_whitening(is_scattering, *stored_versions[:1])


def _train_nodes(
    request: TrainRequest, participants: Participants[NodeMetadata], metadata: dict[str, NodeMetadata]
) -> Job[dict[str, NodeMetadata]]:
    """Send `request` to the nodes whose handshake gave `metadata`, and return their metadata after training."""

    def has_same_data(name: str) -> bool:
        return _get_data_fields(participants[name].metadata) == _get_data_fields(metadata[name])

    round_ = Round(dict.fromkeys(metadata, request), NodeMetadata, "train", activity="Training")
    replies = yield from retry_after_restart(round_, has_same_data)
    return replies.require_all("Some nodes could not train:")


def _run_federated_evaluation(participants: Participants[NodeMetadata], metadata: dict[str, NodeMetadata]) -> Job[None]:
    """Relay encrypted messages until every node has classified its test data, and report the total accuracy."""
    peers = PeerKeys.from_participants(participants, metadata)
    outboxes: dict[str, EvaluateReply] = {}
    for step in count():
        requests = {
            name: EvaluateRequest(
                peers=peers,
                metadata=metadata,
                step=step,
                queries={sender: outbox.queries[name] for sender, outbox in outboxes.items() if name in outbox.queries},
                replies={sender: outbox.replies[name] for sender, outbox in outboxes.items() if name in outbox.replies},
            )
            for name in metadata
        }
        replies = yield Round(requests, EvaluateReply, "evaluate", activity="Testing", progress=(step, None))
        outboxes = replies.require_all("The models are stored, but the nodes could not test them:")
        if all(outbox.is_complete for outbox in outboxes.values()):
            break
    if row_count := sum(outbox.row_count for outbox in outboxes.values()):
        correct_count = sum(outbox.correct_count for outbox in outboxes.values())
        yield RoundMetrics("evaluate", 1, compute_flower_metrics_from_counts(correct_count, row_count))
