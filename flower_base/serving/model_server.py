"""Keeps a model loaded on its nodes, and scores the queued requests.

Every lost node and file change starts a new session, in which all nodes load the model again. So no prediction can mix
a node's old and new state.
"""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NoReturn

from flower_base.errors import UserError
from flower_base.evaluation.report_table import to_single_line
from flower_base.protocol.progress import report_progress
from flower_base.protocol.serialization import ProtocolMessage
from flower_base.protocol.workflow import JobSpec, NodeFailureError, Replies, Round
from flower_base.retry_timer import RetryTimer
from flower_base.server.node_registry import NodeRegistry
from flower_base.server.session import Session
from flower_base.serving.loaded_model import LoadedModel
from flower_base.serving.request_queue import RequestQueue, ServedModel, describe_server_error
from flower_base.storage.change_detector import FileChangeDetector
from flower_base.storage.pinned_keys import PinnedKeyStore
from flower_base.transport.grpc_server import GrpcTransport

log = logging.getLogger(__name__)

_LOADING_REASON = "The nodes are loading the model or their files."
_PING_INTERVAL = 0.5  # Bounds how long a lost node or a changed file goes unnoticed.
_OPTIONAL_NODE_JOIN_TIMEOUT = 1.0  # With `allow_missing`. Running nodes reconnect within this time.
_CONNECTION_POLL_INTERVAL = 0.05


@dataclass
class ModelServer:
    """Serves the requests in `queue`, on the calling thread."""

    create_job_spec: Callable[[], JobSpec[ServedModel]]
    """Returns the job that loads the model. It is called for each session."""
    transport: GrpcTransport
    pinned_keys: PinnedKeyStore
    change_detector: FileChangeDetector  # Covers the files that `create_job_spec` reads.
    queue: RequestQueue
    scoring_timeout: float  # Seconds without a reply or a heartbeat after which a scoring node counts as lost.
    loading_timeout: float  # The corresponding timeout while a node joins and loads the model.
    _load_error: str = field(default="", init=False)  # Why the last attempt to load the model failed, if it did.

    def run(self) -> NoReturn:
        """Run one session after another."""
        retry_timer = RetryTimer()
        while True:
            try:
                loaded_model = self._load_model()
            except Exception as error:
                self._report_load_error(error)
                retry_timer.record_failure()
                self._wait_for_retry(retry_timer)
                continue
            self._load_error = ""
            retry_timer = RetryTimer()
            try:
                log.info(self._serve_requests(loaded_model))
            except NodeFailureError as error:
                log.warning(to_single_line(str(error)))
            self.queue.mark_unavailable(lambda: _LOADING_REASON)

    def _load_model(self) -> LoadedModel:
        self.change_detector.record_baseline()
        job_spec = self.create_job_spec()
        failed_requests: dict[str, ProtocolMessage] = {}

        def record_failed_requests(round_: Round[Any], replies: Replies[Any]) -> None:
            failed_requests.update((name, round_.requests[name]) for name in replies.failures)

        self.transport.timeout = self.loading_timeout
        session = Session(
            job_spec,
            self.transport,
            timeout=self.loading_timeout,
            join_timeout=_OPTIONAL_NODE_JOIN_TIMEOUT if job_spec.allow_missing else self.loading_timeout,
            pinned_keys=self.pinned_keys,
            on_round=lambda _: report_progress("Scoring"),  # Raises once all requests of a batch are cancelled.
            on_replies=record_failed_requests,
        )
        registry = session.registry
        self.queue.mark_unavailable(lambda: self._describe_loading_status(registry))
        session.start()
        session.join_timeout = 0  # A lost node now ends the session.
        model = session.run()
        session.timeout = self.scoring_timeout
        self.transport.timeout = self.scoring_timeout
        self.queue.get_health_problem = lambda: model.health_problem
        log.info("Ready, with %s.", ", ".join(model.metadata.nodes))
        return LoadedModel(session, model, failed_requests, self.queue)

    def _describe_loading_status(self, registry: NodeRegistry) -> str:
        if self._load_error:
            return self._load_error
        missing_nodes = "" if registry.is_closed else registry.describe_missing_nodes()
        return f"Waiting for {missing_nodes} to join." if missing_nodes else _LOADING_REASON

    def _report_load_error(self, error: Exception) -> None:
        is_expected = isinstance(error, UserError | OSError)
        message = to_single_line(str(error)) if is_expected else describe_server_error(error)
        if message != self._load_error:
            log.warning(message, exc_info=None if is_expected else error)
        self._load_error = message
        self.queue.mark_unavailable(lambda: self._load_error)

    def _wait_for_retry(self, timer: RetryTimer) -> None:
        """Wait until `timer` is due, or a node opens a new connection."""
        known_addresses = set(self.transport.get_addresses())
        while not timer.is_due and known_addresses.issuperset(self.transport.get_addresses()):
            time.sleep(_CONNECTION_POLL_INTERVAL)

    def _serve_requests(self, model: LoadedModel) -> str:
        """Score batches until a new session is needed, and return the reason."""
        model.ping_nodes()
        next_ping_time = time.monotonic() + _PING_INTERVAL
        while True:
            batch = self.queue.take_batch(_PING_INTERVAL)
            try:
                if time.monotonic() >= next_ping_time:
                    model.ping_nodes()
                    next_ping_time = time.monotonic() + _PING_INTERVAL
                    if self.change_detector.has_changed():
                        return "The store has changed. Reloading the model."
                    if model.has_recovered_node:
                        return "A missing node may be available again. Reloading the model."
                if batch:
                    model.score_batch(batch)
            finally:
                self.queue.requeue_unfinished(batch)
