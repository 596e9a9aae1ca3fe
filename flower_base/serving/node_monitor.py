"""Tracks which nodes of a service's session can answer, without charging or delaying the others."""

import logging
import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from functools import partial

from flower_base.protocol.messages import ErrorReply, PingReply, PingRequest
from flower_base.protocol.serialization import ProtocolMessage
from flower_base.protocol.workflow import Job, Replies, Round
from flower_base.retry_timer import RetryTimer
from flower_base.server.session import Session
from flower_base.serving.request_queue import ServedModel

log = logging.getLogger(__name__)

type Failures = dict[str, ErrorReply]  # By node name.


class NodeMonitor:
    """The state of the nodes `names`, which have loaded the model. A lost node raises `NodeFailureError`."""

    def __init__(self, session: Session[ServedModel], names: Collection[str]) -> None:
        self.failures: Failures = {}  # The nodes that could not answer even one query at the last `ping_nodes`.
        self.refusals: Failures = {}  # The nodes that have refused a request since the last `ping_nodes`.
        self._session = session
        self._remaining_queries: dict[str, float] = dict.fromkeys(names, 0)
        """A lower bound for each node, unless another process has charged its budget since the last ping."""
        session.on_replies = self._check_replies

    @property
    def is_stale(self) -> bool:
        """Whether a node that is not in `failures` may be unable to answer."""
        remaining = self._remaining_queries
        return bool(self.refusals) or any(remaining[name] < 1 for name in remaining.keys() - self.failures.keys())

    def ping_nodes(self) -> None:
        """Update `failures`."""
        failures = self._session.run_next_job(self._request_capacity(self._remaining_queries, 1))
        for name in failures.keys() - self.failures.keys():
            log.warning("%s cannot answer. %s", name, failures[name].reason)
        for name in self.failures.keys() - failures.keys():
            log.info("%s can answer again.", name)
        self.failures = failures
        self.refusals = {}

    def find_failures(self, query_count: int) -> Failures:
        """Return the nodes that cannot answer `query_count` queries. Only those near their limit are contacted."""
        remaining = self._remaining_queries
        names = [name for name in remaining if remaining[name] < query_count and name not in self.failures]
        return self.failures | self._session.run_next_job(self._request_capacity(names, query_count))

    def record_queries(self, query_count: int, excluded_nodes: Collection[str]) -> None:
        """Record that the nodes other than `excluded_nodes` may be charged `query_count` queries."""
        for name in self._remaining_queries.keys() - excluded_nodes:
            self._remaining_queries[name] -= query_count

    def _request_capacity(self, names: Collection[str], query_count: int) -> Job[Failures]:
        if not names:
            return {}
        replies = yield Round(dict.fromkeys(names, PingRequest(query_count=query_count)), PingReply)
        for name, reply in replies.results.items():
            remaining = reply.remaining_queries
            self._remaining_queries[name] = math.inf if remaining is None else max(remaining, query_count)
        return replies.failures

    def _check_replies(self, round_: Round[ProtocolMessage], replies: Replies[ProtocolMessage]) -> None:
        if any(failure.is_transient for failure in replies.failures.values()):
            replies.require_all("The service is starting a new session:")
        if round_.reply_type is not PingReply:
            self.refusals |= replies.failures


@dataclass
class _MissingNode:
    retry_requests: list[ProtocolMessage]  # The node can load the model once it answers all of these, in order.
    has_failed: bool  # If not, the server excluded the node for a reason that no retry can test.
    answered_count: int = 0
    is_busy: bool = False
    timer: RetryTimer = field(default_factory=RetryTimer)


class MissingNodeMonitor:
    """Retries, in the background, the participants that did not load `model`.

    `failed_requests` has the request that each of them failed, if any.
    """

    def __init__(
        self, session: Session[ServedModel], model: ServedModel, failed_requests: Mapping[str, ProtocolMessage]
    ) -> None:
        self.has_recovered_node = False  # Whether one may now be able to load the model.
        self._session = session
        self._nodes: dict[str, _MissingNode] = {}
        for name in session.registry.participants.keys() - model.metadata.nodes:
            requests: list[ProtocolMessage] = [PingRequest(query_count=model.loading_query_count + 1)]
            if name in failed_requests:
                requests.append(failed_requests[name])
            self._nodes[name] = _MissingNode(requests, has_failed=name in failed_requests)

    def send_requests(self) -> None:
        """Send each idle node its next retry if that is due, or else a ping, which detects a changed file."""
        for name, node in self._nodes.items():
            if node.is_busy:
                continue
            node.is_busy = True
            is_retry = node.timer.is_due and node.answered_count < len(node.retry_requests)
            request = node.retry_requests[node.answered_count] if is_retry else PingRequest()
            self._session.send_in_background(name, request, partial(self._handle_reply, node, is_retry))

    def _handle_reply(self, node: _MissingNode, is_retry: bool, failure: ErrorReply | None) -> None:
        node.is_busy = False
        if failure and failure.code == "restarted":
            self.has_recovered_node = True
        elif is_retry and failure:
            node.has_failed = True
            node.answered_count = 0
            node.timer.record_failure()
        elif is_retry:
            node.answered_count += 1
            self.has_recovered_node |= node.has_failed and node.answered_count == len(node.retry_requests)
