"""Scores batches in one session, with those of its nodes that can answer each."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import islice
from typing import Any

import numpy as np

from flower_base.errors import UserError
from flower_base.evaluation.report_table import to_single_line
from flower_base.protocol.progress import CURRENT_TASK, TaskProgress
from flower_base.protocol.serialization import ProtocolMessage
from flower_base.protocol.workflow import NodeFailureError
from flower_base.server.session import Session
from flower_base.serving.node_monitor import Failures, MissingNodeMonitor, NodeMonitor
from flower_base.serving.request_queue import PendingRequest, RequestQueue, ServedModel, ServiceUnavailableError
from flower_base.serving.schemas import Rows


class LoadedModel:
    """`model`, as `session` loaded it. `failed_requests` has the loading request that each node failed, if any.

    A method raises `NodeFailureError` if a node is lost, or its files have changed.
    """

    def __init__(
        self,
        session: Session[ServedModel],
        model: ServedModel,
        failed_requests: Mapping[str, ProtocolMessage],
        queue: RequestQueue,
    ) -> None:
        self._session = session
        self._queue = queue
        self._model = model
        self._metadata = model.metadata
        self._nodes = NodeMonitor(session, self._metadata.nodes)
        self._missing_nodes = MissingNodeMonitor(session, model, failed_requests)

    @property
    def has_recovered_node(self) -> bool:
        """Whether a new session may include a node that this one lacks."""
        return self._session.registry.has_late_node or self._missing_nodes.has_recovered_node

    def ping_nodes(self) -> None:
        """Retry the nodes that did not load the model, and tell `queue` which of the others can answer."""
        self._missing_nodes.send_requests()
        self._nodes.ping_nodes()
        failures = self._nodes.failures
        if reason := self._describe_outage(failures):
            self._queue.mark_unavailable(lambda: reason)
            return
        nodes = [name for name in self._metadata.nodes if name not in failures]
        missing_nodes = [*self._metadata.missing_nodes, *failures]
        self._queue.mark_available(self._metadata.model_copy(update={"nodes": nodes, "missing_nodes": missing_nodes}))

    def score_batch(self, batch: Sequence[PendingRequest]) -> None:
        """Set the result of each request in `batch`. After a `NodeFailureError`, some are left to be retried."""
        results: Sequence[Rows | Exception]
        try:
            with _run_as_cancellable_task(batch):
                results = _split_rows(self._compute_columns(batch), batch)
        except NodeFailureError as error:
            if not error.is_transient:
                for request in batch:
                    request.set_result(ServiceUnavailableError(error))
            raise  # Loading the model again shows whether the failed node can continue.
        except Exception as error:
            results = [error] if len(batch) == 1 else []
        try:
            if self._nodes.is_stale:  # First, so that `GET /health` agrees with the response.
                self.ping_nodes()
        finally:
            for request, result in zip(batch, results, strict=False):
                request.set_result(result)
        if not results:  # Scored separately, an invalid or oversized request cannot affect the others.
            for request in batch:
                self.score_batch([request])

    def _compute_columns(self, batch: Sequence[PendingRequest]) -> Mapping[str, Any]:
        """Score `batch` without the nodes that cannot answer it. If they are required, charge no node."""
        model = self._model
        explain = batch[0].explain
        parsed_requests = [model.parse_rows(request.rows) for request in batch]
        query_count = model.count_queries(parsed_requests, explain)
        failures = self._nodes.find_failures(query_count)
        if len(batch) > 1 and len(failures) > len(self._nodes.failures):
            raise ServiceUnavailableError("The batch exceeds a node's budget, but some of its requests may not.")
        while not (reason := self._describe_outage(failures)):
            self._nodes.record_queries(query_count, failures)
            try:
                job = model.score_requests(parsed_requests, explain, batch[0].is_large, failures.keys())
                return self._session.run_next_job(job)
            except UserError as error:
                is_node_lost = isinstance(error, NodeFailureError) and error.is_transient
                if is_node_lost or self._nodes.refusals.keys() <= failures.keys():
                    raise
                failures |= self._nodes.refusals
        raise ServiceUnavailableError(reason)

    def _describe_outage(self, failures: Failures) -> str:
        """Return why no row can be scored without the nodes in `failures`, or "" if rows can be."""
        if not failures or self._model.can_score_without(failures.keys()):
            return ""
        return to_single_line(str(NodeFailureError("A required node cannot answer:", failures)))


def _split_rows(columns: Mapping[str, Any], batch: Sequence[PendingRequest]) -> list[Rows]:
    """Convert `columns` to the rows of each request in `batch`."""
    row_values = zip(*(np.asarray(column).tolist() for column in columns.values()), strict=True)
    rows = (dict(zip(columns, values, strict=True)) for values in row_values)
    return [list(islice(rows, len(request.rows))) for request in batch]


@contextmanager
def _run_as_cancellable_task(batch: Sequence[PendingRequest]) -> Iterator[None]:
    """Make `report_progress` raise in the block once no request in `batch` is waiting for a result."""
    task = TaskProgress()
    # The callback holds ids only. A reference cycle would delay freeing the requests' rows.
    pending_future_ids = {id(request.future) for request in batch}

    def mark_done(future: object) -> None:
        pending_future_ids.discard(id(future))
        task.is_cancelled = not pending_future_ids

    for request in batch:
        request.future.add_done_callback(mark_done)
    CURRENT_TASK.set(task)
    try:
        yield
    finally:
        CURRENT_TASK.set(None)
