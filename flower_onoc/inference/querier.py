"""The protocol rounds of a prediction: sending probes to the nodes in batches, and validating the replies."""

import logging
import operator
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import compress
from typing import TYPE_CHECKING, Any

import numpy as np

from flower_base.errors import UserError
from flower_base.evaluation.calibration import compute_negative_log_likelihood
from flower_base.files.drift import describe_column_drift, format_column_names, is_category_drift
from flower_base.files.labels import validate_labels
from flower_base.files.value_drift import describe_value_drift
from flower_base.name_matching import match_columns
from flower_base.protocol.messages import ErrorReply
from flower_base.protocol.serialization import ProtocolMessage
from flower_base.protocol.workflow import Job, Replies, Round
from flower_onoc.inference.degenerate_probes import find_degenerate_probes
from flower_onoc.inference.ensemble import Ensemble, NodeErrors, find_blank_rows
from flower_onoc.inference.prediction import Prediction
from flower_onoc.inference.value_drift import ValueDriftDetector
from flower_onoc.limits import PROBE_BUDGET
from flower_onoc.messages import EncryptedQueryReply, PlaintextQueryReply, ProbeUsage
from flower_onoc.samples import Samples, Table, to_samples

if TYPE_CHECKING:
    from flower_onoc.inference.encryption import QueryEncryptor

log = logging.getLogger(__name__)

# A batch stays well below the size limit of a message.
MAX_BATCH_ROWS = 5_000
MAX_BATCH_BYTES = 32 * 2**20

PLAINTEXT_REMEDY = "pass --open-probes (open_probes=True), which reveals every probe to every node."

_MIN_BLANK_PROBES = 10
"""If all of at least this many probes are blank, the input is faulty. Fewer are only predicted as unknown."""
_MAX_ENTROPY_RATIO = 0.7
"""Predictions are informative if their entropy is at most this fraction of the entropy of the class sizes."""
_DRIFT_THRESHOLD_RATE = 0.05
_SLOW_JOB_SECONDS = 60
_MALFORMED_REPLY = ErrorReply(reason="The shape of the node's errors does not match the probes and its classes.")


def retry_after_restart[P: ProtocolMessage](round_: Round[P], is_unchanged: Callable[[str], bool]) -> Job[Replies[P]]:
    """Run `round_`, and repeat it once for each restarted node for which `is_unchanged(name)` is true.

    This is safe because fitting and scoring depend on no run state.
    """
    replies: Replies[P] = yield round_
    requests = {
        name: round_.requests[name]
        for name, failure in replies.failures.items()
        if failure.code == "restarted" and is_unchanged(name)
    }
    if not requests:
        return replies
    retried: Replies[P] = yield replace(round_, requests=requests, kind="query")
    results = replies.results | retried.results
    failures = replies.failures | retried.failures
    return Replies(
        {name: results[name] for name in round_.requests if name in results},
        {name: failure for name, failure in failures.items() if name not in results},
    )


type CalibrationCache = dict[Hashable, tuple[np.ndarray, Samples | None]]  # The errors, and the first batch.


@dataclass
class _Progress:
    """The position in one pass over some probes."""

    activity: str = ""
    completed_count: int = 0
    total_count: int | None = None
    blank_count: int = 0


@dataclass
class Querier:
    """Queries the nodes of `ensemble`. Probes are sent as plaintext unless there is an `encryptor`."""

    ensemble: Ensemble
    encryptor: QueryEncryptor | None
    allow_missing: bool  # Continue without a node that fails.
    allow_gaps: bool  # Accept a column with missing-rate drift.
    allow_drift: bool  # Accept a column with value drift.
    is_unchanged: Callable[[str], bool]
    """Whether a restarted node still has the same models, so that its request can be repeated."""
    probe_usage: Mapping[str, ProbeUsage]  # Of the nodes that have a limit, before the first query.
    query_count: int = field(default=0, init=False)  # The probes sent to each node since `probe_usage` was reported.
    first_batch: Samples | None = field(default=None, init=False)
    """The first batch of calibration probes if there are any, or else the first batch of probes."""
    _progress: _Progress = field(default_factory=_Progress, init=False)
    _has_warned_of_duration: bool = field(default=False, init=False)
    _passed_zero_columns: set[int] = field(default_factory=set, init=False)

    def __post_init__(self) -> None:
        ensemble = self.ensemble
        # A subspace model of store format 1 has no thresholds for encrypted probes.
        has_thresholds = not self.encryptor or ensemble.decoder == "kernel"
        if ensemble.columns and has_thresholds and not self.allow_drift:
            ensemble.threshold_rate = ensemble.rejection_rate or _DRIFT_THRESHOLD_RATE

    def calibrate(self, x: Any, y: Any, cache: CalibrationCache) -> Job[None]:
        """Fit the temperature and the class biases to the probes `x` and their labels `y`.

        The probes are not sent if `cache` has their errors under the same models.
        """
        ensemble = self.ensemble
        labels = validate_labels(y, "The calibration labels")

        def get_cache_key() -> Hashable:
            model_ids = tuple((name, node.model_id) for name, node in ensemble.nodes.items())
            return model_ids, tuple(ensemble.active_nodes), tuple(labels.tolist())

        if get_cache_key() in cache:
            errors, self.first_batch = cache[get_cache_key()]
            self.query_count += len(errors)  # What a node that joins later must be able to answer.
        else:
            prediction, _ = yield from self.classify_all(x, "Calibrating")
            errors = prediction.errors
            cache[get_cache_key()] = errors, self.first_batch  # The key omits any node that has failed meanwhile.
        if len(labels) != len(errors):
            raise UserError(f"There are {len(labels)} calibration labels for {len(errors)} probes. Pass one per probe.")
        class_indices = ensemble.classes.get_indices(labels.tolist())
        is_known = class_indices >= 0
        if ensemble.missing_nodes and is_known.any():  # The other labels may belong to a missing node.
            errors = errors[is_known]
            class_indices = class_indices[is_known]
        elif not is_known.all():
            raise UserError(
                f"No node has the calibration label {labels[is_known.argmin()].item()!r}. "
                "Remove those probes, or spell the label as the nodes do."
            )
        ensemble.calibration = ensemble.calibration.fit(errors, class_indices)

    def classify_all(self, probes: Any, activity: str) -> Job[tuple[Prediction, list[NodeErrors]]]:
        """Return the prediction for all `probes`, and the nodes' errors for each batch."""
        predictions = []
        batch_errors = []
        for batch in self.iter_batches(probes, activity):
            prediction, node_errors = yield from self.classify(batch)
            predictions.append(prediction)
            batch_errors.append(node_errors)
        return Prediction.concatenate(self.ensemble.classes.labels, predictions), batch_errors

    def iter_batches(self, probes: Any, activity: str) -> Iterator[Samples]:
        """Yield `probes` in batches, which the caller classifies while progress is reported as `activity`.

        `probes` is None, samples, an iterator of samples, or a function that reads one of these, given the models'
        schema and DICOM scale.
        """
        progress = self._progress = _Progress(activity)
        if callable(probes):
            probes = probes(self.ensemble.schema, self.ensemble.dicom_scale)
        if probes is None:
            return
        chunks: Iterable[Any] = probes
        if not isinstance(probes, Iterator):
            samples = to_samples(probes, self.ensemble.columns)
            progress.total_count = len(samples)
            chunks = [samples]
        for batch in self.split_into_batches(chunks):
            # A file reader knows its length only after its first batch.
            progress.total_count = progress.total_count or operator.length_hint(chunks) or None
            self.first_batch = self.first_batch or batch
            yield batch
            progress.completed_count += len(batch)
        if progress.blank_count == progress.completed_count >= _MIN_BLANK_PROBES:
            raise UserError(
                "Every probe has only missing values or categories that no node knows. Check the export, and spell "
                "its categories as in the training data."
            )

    def split_into_batches(self, chunks: Iterable[Any]) -> Iterator[Samples]:
        """Validate each of `chunks` as probes, and split it into batches that fit in a message."""
        for chunk in chunks:
            probes = self.ensemble.validate_probes(chunk)
            batch_size = max(1, min(MAX_BATCH_ROWS, MAX_BATCH_BYTES * len(probes) // max(probes.nbytes, 1)))
            for start in range(0, len(probes), batch_size):
                yield probes[start : start + batch_size]

    def require_budget(self, batch_size: int, queries_per_probe: int = 1, extra_count: int = 0) -> None:
        """Fail, before any node is charged, if one cannot answer the next batch and the probes known to follow it.

        An explanation sends `queries_per_probe` for each of them, and `extra_count` more.
        """
        pending_count = max((self._progress.total_count or 0) - self._progress.completed_count, batch_size)
        required_count = self.query_count + pending_count * queries_per_probe + extra_count
        failures = {
            name: _describe_budget_shortfall(usage, required_count)
            for name, usage in self.probe_usage.items()
            if name in self.ensemble.active_nodes and usage.spent + required_count > usage.limit
        }
        self._handle_failures(failures, "Some nodes' query budgets are too small for this job")

    def classify(self, batch: Samples, *, check_drift: bool = True) -> Job[tuple[Prediction, NodeErrors]]:
        """Return the prediction for `batch` and the nodes' errors. `check_drift=False` skips the drift test."""
        self.require_budget(len(batch))
        node_errors = yield from self.query_nodes(batch)
        self._progress.blank_count += len(find_blank_rows(node_errors))
        degenerate_rows = find_degenerate_probes(batch)
        node_errors = {
            name: reply.model_copy(update={"blank_rows": reply.blank_rows + degenerate_rows})
            for name, reply in node_errors.items()
        }
        prediction = self.ensemble.predict(node_errors)
        if check_drift and not self.allow_gaps and isinstance(batch, Table):
            _check_column_drift(batch, node_errors, prediction.probabilities, self.ensemble.class_sizes)
        if check_drift and not self.allow_drift and self.ensemble.threshold_rate and isinstance(batch, Table):
            reference = self.encryptor.reference if self.encryptor else None
            detector = ValueDriftDetector(self.ensemble, self._query_altered_rows, reference, self._passed_zero_columns)
            drifted = yield from detector.find_drifted_columns(batch, node_errors)
            if drifted:
                raise UserError(describe_value_drift(f"the probes' columns {format_column_names(drifted)}"))
        return prediction, node_errors

    def _query_altered_rows(self, rows: Table) -> Job[NodeErrors]:
        """Query `rows` for the value drift test. `allow_missing` does not apply, since the batch is already scored."""
        for name, usage in self.probe_usage.items():
            required_count = self.query_count + len(rows)
            if name in self.ensemble.active_nodes and usage.spent + required_count > usage.limit:
                reason = _describe_budget_shortfall(usage, required_count).reason
                raise UserError(
                    f"The probes look unusual, and {name} cannot score the further probes that would test their "
                    f"columns. {reason} To skip the test, pass --allow-drift."
                )
        active_count = len(self.ensemble.active_nodes)
        node_errors = yield from self.query_nodes(rows)
        if len(node_errors) < active_count:
            raise UserError("A node failed during the test of the probes' columns. Run the job again.")
        return node_errors

    def query_nodes(self, batch: Samples) -> Job[NodeErrors]:
        """Return the nodes' errors for `batch`. Plaintext takes one round, and ciphertexts may take several."""
        self.query_count += len(batch)
        if self.encryptor:
            return (yield from self._query_encrypted(self.encryptor, batch))
        requests = self.ensemble.create_plaintext_requests(batch)
        replies = yield from self._run_round(requests, PlaintextQueryReply)
        return self._validate_replies(replies, len(batch))

    def _query_encrypted(self, encryptor: QueryEncryptor, batch: Samples) -> Job[NodeErrors]:
        features = encryptor.encode(batch)
        feature_count = features.shape[1]
        if encryptor.encrypt and not self._progress.completed_count and not self._has_warned_of_duration:
            self._warn_if_slow(encryptor.estimate_seconds(self._progress.total_count or len(batch), feature_count))
        chunk_size = encryptor.compute_chunk_size(feature_count)
        chunk_errors = []
        for start in range(0, len(features), chunk_size):
            chunk = features[start : start + chunk_size]
            request = encryptor.create_request(chunk, self.ensemble.common_size, self.ensemble.threshold_rate)
            requests = dict.fromkeys(self.ensemble.active_nodes, request)
            replies = yield from self._run_round(requests, EncryptedQueryReply, progress_offset=start)
            decrypted = {name: encryptor.decrypt_reply(reply, chunk) for name, reply in replies.results.items()}
            chunk_errors.append(self._validate_replies(Replies(decrypted, replies.failures), len(chunk)))
        blank_rows, drifted_columns = encryptor.find_unusable_data(batch, features)
        return {
            name: PlaintextQueryReply(
                errors=np.vstack([node_errors[name].errors for node_errors in chunk_errors]),
                thresholds=last_reply.thresholds,
                blank_rows=blank_rows,
                drifted_columns=drifted_columns,
            )
            for name, last_reply in chunk_errors[-1].items()
        }

    def _run_round[P: ProtocolMessage](
        self, requests: Mapping[str, ProtocolMessage], reply_type: type[P], progress_offset: int = 0
    ) -> Job[Replies[P]]:
        progress = self._progress.completed_count + progress_offset, self._progress.total_count
        round_ = Round(requests, reply_type, "evaluate", activity=self._progress.activity, progress=progress)
        return retry_after_restart(round_, self.is_unchanged)

    def _warn_if_slow(self, seconds_per_class: float) -> None:
        class_counts = list(map(len, self.ensemble.active_nodes.values()))
        # The nodes work in parallel. The querier does about a sixth as much work for each class, sequentially.
        seconds = seconds_per_class * (max(class_counts) + sum(class_counts) / 6)
        if seconds > _SLOW_JOB_SECONDS:
            self._has_warned_of_duration = True
            minutes = seconds / 60
            log.warning("Encrypted probes will take about %.0f min. For a faster job, %s", minutes, PLAINTEXT_REMEDY)

    def _validate_replies(self, replies: Replies[PlaintextQueryReply], probe_count: int) -> NodeErrors:
        """Return the well-formed replies. Any other node fails the job, or is removed if `allow_missing` is set."""
        failures = dict(replies.failures)
        node_errors = {}
        for name, reply in replies.results.items():
            class_count = len(self.ensemble.active_nodes[name])
            threshold_count = class_count if self.ensemble.threshold_rate else 0
            if reply.errors.shape == (probe_count, class_count) and len(reply.thresholds or ()) == threshold_count:
                node_errors[name] = reply
            else:
                failures[name] = _MALFORMED_REPLY
        self._handle_failures(failures, "Some nodes did not score the probes")
        return node_errors

    def _handle_failures(self, failures: dict[str, ErrorReply], summary: str) -> None:
        """Fail the job with `summary` or, if `allow_missing` is set and a node remains, remove the failed nodes."""
        has_remaining_node = len(failures) < len(self.ensemble.active_nodes)
        if not (self.allow_missing and has_remaining_node):
            remedy = "Fix them, or pass --allow-missing" if has_remaining_node else "Fix them"
            Replies[ProtocolMessage]({}, failures).require_all(f"{summary}. {remedy}:")
        for name, failure in failures.items():
            log.warning("Continuing without %s. %s", name, failure.reason)
            self.ensemble.remove_node(name)


def _describe_budget_shortfall(usage: ProbeUsage, required_count: int) -> ErrorReply:
    required_limit = usage.spent + required_count
    return ErrorReply(
        reason=f"The node allows {usage.limit:,} probes in any {PROBE_BUDGET.window_days} days. It had spent "
        f"{usage.spent:,}, and this job needs {required_count:,}. To agree, its owner starts it with "
        f"{PROBE_BUDGET.flag} {required_limit} or more, or passes `Owner({PROBE_BUDGET.parameter}={required_limit})`."
    )


def _check_column_drift(
    probes: Table, node_errors: NodeErrors, probabilities: np.ndarray, class_sizes: np.ndarray
) -> None:
    """Raise a `UserError` for columns that every node reports as drifted.

    One node's report is not enough, since the missing values may be normal for another node's class. A text column
    that is filled with new categories, such as the current month, is accepted if the predictions are informative.
    """
    drifted = list(probes.columns)
    for reply in node_errors.values():
        drifted = list(match_columns(drifted, reply.drifted_columns))
    prior_entropy = _compute_mean_entropy(class_sizes / class_sizes.sum())
    if _compute_mean_entropy(probabilities) <= _MAX_ENTROPY_RATIO * prior_entropy:
        for name, cells in zip(compress(probes.columns, probes.text_mask), probes.texts.T, strict=True):
            if name in drifted and is_category_drift(cells == ""):
                drifted.remove(name)
    if drifted:
        raise UserError(describe_column_drift(f"the probes' columns {format_column_names(drifted)}"))


def _compute_mean_entropy(probabilities: np.ndarray) -> float:
    return float((probabilities * compute_negative_log_likelihood(probabilities)).sum(axis=-1).mean())
