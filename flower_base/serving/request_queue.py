"""The queue between the HTTP server's thread and the `ModelServer`, and the interface of the model that serves it."""

import math
import threading
import time
from collections import deque
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Protocol

from flower_base.errors import describe_resource_error
from flower_base.protocol.workflow import Job
from flower_base.serving.schemas import Rows, ServedModelMetadata

_LARGE_REQUEST_ROWS = 12  # Smaller requests are batched, and are not tested for drift.
_MAX_BATCH_REQUESTS = math.ceil(1000 / _LARGE_REQUEST_ROWS)  # Keeps a batch under 1,000 rows.


class ServedModel(Protocol):
    """A model that is loaded on its nodes."""

    @property
    def metadata(self) -> ServedModelMetadata:
        """What `GET /health` reports about the model."""

    @property
    def health_problem(self) -> str:
        """Why `GET /health` must fail although requests are scored, or "". It is read on the HTTP server's thread."""

    @property
    def loading_query_count(self) -> int:
        """The number of queries that loading the model charged to each node's budget."""

    def can_score_without(self, names: Collection[str], /) -> bool:
        """Return whether rows can be scored without the nodes `names`, which have loaded the model."""

    def parse_rows(self, rows: Rows, /) -> Any:
        """Convert the rows of one request for `score_requests`, or raise `UserError`."""

    def count_queries(self, parsed_requests: list[Any], explain: bool, /) -> int:
        """Return the number of queries that `score_requests` charges to each node's budget."""

    def score_requests(
        self, parsed_requests: list[Any], explain: bool, check_drift: bool, excluded_nodes: Collection[str], /
    ) -> Job[Mapping[str, Any]]:
        """Return a job that computes the columns of a prediction file for the rows of all `parsed_requests`.

        With `check_drift`, the job fails if a column's missing rate is significantly higher than in training.
        It sends nothing to `excluded_nodes`, which satisfy `can_score_without`, and reports them as missing.
        """


class ServiceUnavailableError(Exception):
    """A valid request cannot be served at present."""


def describe_server_error(error: Exception) -> str:
    """Describe a failure of the server itself for a client, without a path or another request's data."""
    cause = describe_resource_error(error) or f"Its log has the traceback of a {type(error).__name__}."
    return f"The server failed. {cause}"


@dataclass(eq=False)
class PendingRequest:
    """One HTTP request that waits for its predictions."""

    rows: Rows
    explain: bool
    future: Future[Rows] = field(default_factory=Future)  # The HTTP handler cancels it when it stops waiting.

    @property
    def is_large(self) -> bool:
        """Whether the request is scored separately, and tested for missing-rate drift."""
        return len(self.rows) >= _LARGE_REQUEST_ROWS

    def can_batch_with(self, other: PendingRequest) -> bool:
        return not self.is_large and not other.is_large and self.explain == other.explain

    def set_result(self, result: Rows | Exception) -> None:
        """Complete `future` with rows or with an error, unless it is already done or cancelled."""
        with suppress(InvalidStateError):
            if isinstance(result, Exception):
                self.future.set_exception(result)
            else:
                self.future.set_result(result)


class RequestQueue:
    """A thread-safe queue of requests, with the availability of the service."""

    model_metadata: ServedModelMetadata  # Set by `mark_available`.

    def __init__(self) -> None:
        self.unavailable_since: float | None = time.monotonic()
        """The monotonic time at which the current outage began, or None if the service is available."""
        self.get_unavailable_reason: Callable[[], str] = lambda: "The service is starting."
        self.get_health_problem: Callable[[], str] = lambda: ""  # See `ServedModel.health_problem`.
        self._requests: deque[PendingRequest] = deque()
        self._condition = threading.Condition()

    def mark_available(self, model_metadata: ServedModelMetadata) -> None:
        """Record that the nodes have loaded the model."""
        self.model_metadata = model_metadata
        self.unavailable_since = None

    def mark_unavailable(self, get_reason: Callable[[], str]) -> None:
        """Begin or continue an outage. `get_reason` is a function, since the reason may change during the outage."""
        self.get_unavailable_reason = get_reason
        if self.unavailable_since is None:
            self.unavailable_since = time.monotonic()

    def shut_down(self) -> None:
        """Make all pending and later requests fail without waiting for their deadline."""
        self.get_unavailable_reason = lambda: "The service is stopping."
        self.unavailable_since = -math.inf

    def add_request(self, request: PendingRequest) -> None:
        with self._condition:
            self._requests.append(request)
            self._condition.notify()

    def requeue_unfinished(self, batch: Sequence[PendingRequest]) -> None:
        """Return the requests in `batch` that have no result to the front of the queue, in their order."""
        with self._condition:
            self._requests.extendleft(request for request in reversed(batch) if not request.future.done())
            self._condition.notify()

    def cancel_request(self, request: PendingRequest) -> None:
        """Cancel `request` unless it is done, and remove it from the queue."""
        request.future.cancel()
        with self._condition, suppress(ValueError):
            self._requests.remove(request)

    def take_batch(self, timeout: float) -> list[PendingRequest]:
        """Wait up to `timeout` seconds for a request. Return it with the queued successors that can share its batch."""
        with self._condition:
            requests = self._requests
            if not self._condition.wait_for(lambda: requests, timeout):
                return []
            batch = [requests.popleft()]
            while requests and len(batch) < _MAX_BATCH_REQUESTS and batch[0].can_batch_with(requests[0]):
                batch.append(requests.popleft())
        return [request for request in batch if not request.future.done()]
