"""Runs one job over any transport: the handshake, the rounds, retries, and the detection of lost nodes."""

import logging
import signal
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any, cast

from flower_base.errors import RemoteSafeError
from flower_base.protocol.messages import ENCODED_POLL_REQUEST, ErrorReply, Heartbeat
from flower_base.protocol.progress import ProgressCallback
from flower_base.protocol.serialization import ProtocolMessage, decode, encode, has_type
from flower_base.protocol.workflow import (
    LOCAL_ADDRESS,
    Job,
    JobSpec,
    Replies,
    Round,
    RoundCallback,
    RoundKind,
    RoundMetrics,
    Transport,
)
from flower_base.server.node_registry import NodeRegistry
from flower_base.storage.pinned_keys import PinnedKeyStore

log = logging.getLogger(__name__)

_POLL_INTERVAL = 0.05
# How long each round waits for an already absent node. A round may take milliseconds, too few to reconnect in.
_ABSENT_NODE_TIMEOUT = 2.0
# How long a client that never replies to the handshake can delay a job that has all its required nodes.
_EXTRA_HANDSHAKE_TIMEOUT = 5.0

_ABSENT_REPLY = ErrorReply(reason="The node did not reply. Check that it is running and connected.", code="absent")
_RESTARTED_REPLY = ErrorReply(reason="The node restarted during the job. Run the job again.", code="restarted")


@dataclass(eq=False, repr=False)
class Session[T]:
    """One job on one transport.

    `run` runs the whole job. A Flower strategy instead calls `start`, and then `run_round` from Flower's loop.
    A caller that abandons a job must close `resources`. The timeouts may be changed between rounds.
    """

    job_spec: JobSpec[T]
    transport: Transport
    _: KW_ONLY
    timeout: float = 3600  # Seconds to wait for a reply. A participant's heartbeat or ongoing transfer restarts it.
    join_timeout: float = 120  # Seconds to wait for a node to connect or reconnect.
    pinned_keys: PinnedKeyStore | None = None
    on_round: RoundCallback | None = None  # Called before each round.
    on_progress: ProgressCallback | None = None  # Called for each heartbeat.
    on_replies: Callable[[Round[Any], Replies[Any]], None] | None = None  # Called before the job gets the replies.
    on_metrics: Callable[[RoundMetrics], None] | None = None
    result: T = field(init=False)  # The job's return value, once `finished` is true.
    _job: Job[T] = field(init=False)

    def __post_init__(self) -> None:
        self.registry = NodeRegistry(self.job_spec, self.pinned_keys or PinnedKeyStore())
        self.pending_round: Round[Any] | None = None  # None before `start`, and after the job has ended.
        self.finished = False
        self.stop_requested = False
        self.is_interrupted = False  # Tells the job, as `Replies.interrupted`, that a stop was not planned.
        self.bytes_up = 0
        self.bytes_down = 0
        self._expected_nonces: dict[str, bytes] = {}
        self._absent_nodes: set[str] = set()
        self._background_callbacks: dict[str, Callable[[ErrorReply | None], None]] = {}  # By address.
        self._last_activity_time = 0.0  # When the current round started, or its last heartbeat or chunk arrived.
        # Closed when the job ends. A finalizer can hold this without keeping the session's callbacks alive.
        self.resources = ExitStack()
        self.resources.enter_context(self.job_spec.acquire_lock())

    def run(self) -> T:
        """Run the job, or the rest of it, and return its result."""
        with self.resources:
            self.start()
            with self.stop_on_interrupt():
                self.run_remaining_rounds()
        return self.result

    def run_next_job[U](self, job: Job[U]) -> U:
        """Run `job` on the same participants, after the previous job has ended, and return its result."""
        self._job = cast(Job[T], job)
        self._advance_job(None)
        self.run_remaining_rounds()
        return cast(U, self.result)

    def start(self) -> None:
        """Wait for the nodes and advance the job to its first round, unless the session has already started."""
        if self.registry.is_closed:
            return
        self._wait_for_nodes(self.registry.should_wait, self.join_timeout, self.timeout)
        self.registry.check_enough_nodes(self.join_timeout)
        self.registry.close()
        participants = self.registry.participants
        self._expected_nonces = {name: participant.nonce for name, participant in participants.items()}
        self._job = self.job_spec.create_job(participants)
        self._advance_job(None)

    def run_remaining_rounds(self) -> None:
        while self.pending_round:
            self.run_round()

    def run_rounds(self, *kinds: RoundKind) -> None:
        """Run rounds for as long as the pending one is of one of `kinds`."""
        while self.pending_round and self.pending_round.kind in kinds:
            self.run_round()

    def run_round(self) -> None:
        """Send the pending round's requests, retry once for absent nodes, and pass the replies to the job."""
        round_ = self.pending_round
        assert round_
        if self.on_round:
            self.on_round(round_)
        self._send_handshakes()
        if self.registry.pending_challenges:
            self._collect_replies(0)
        self._last_activity_time = time.monotonic()
        requests = _encode_requests(round_.requests)
        replies = self._exchange_messages(round_, requests)
        for name, reply in replies.items():
            if _is_absent(reply):
                self.registry.mark_disconnected(name)
        replies = dict.fromkeys(requests, _ABSENT_REPLY) | replies
        unanswered_requests = {name: requests[name] for name, reply in replies.items() if _is_absent(reply)}
        if unanswered_requests:
            replies |= self._retry_requests(round_, unanswered_requests)
        self._finish_round(round_, replies)

    def send_in_background(
        self, name: str, request: ProtocolMessage, on_reply: Callable[[ErrorReply | None], None]
    ) -> None:
        """Send `request` to a participant that no round includes. A later round passes any failure to `on_reply`."""
        if self._has_restarted(name):
            on_reply(_RESTARTED_REPLY)
        elif address := self.registry.addresses.get(name):
            self._background_callbacks[address] = on_reply
            self._send_requests("query", {address: encode(request)})
        else:
            on_reply(_ABSENT_REPLY)

    def request_stop(self) -> None:
        """Ask the job to finish with its best model so far. A pending round that is stoppable is skipped."""
        self.stop_requested = True
        if self.pending_round and self.pending_round.is_stoppable:
            self._advance_job(Replies({}, {}, stop_requested=True, interrupted=self.is_interrupted))

    @contextmanager
    def stop_on_interrupt(self) -> Iterator[None]:
        """In this block, the first Ctrl-C during a stoppable round requests a stop instead of raising."""

        def handle_interrupt(*_: object) -> None:
            if self.stop_requested or not (self.pending_round and self.pending_round.is_stoppable):
                raise KeyboardInterrupt
            self.stop_requested = True
            self.is_interrupted = True
            log.warning("Stopping after this round. Press Ctrl-C again to quit immediately.")

        if threading.current_thread() is not threading.main_thread():
            yield
            return
        previous_handler = signal.signal(signal.SIGINT, handle_interrupt)
        try:
            yield
        finally:
            signal.signal(signal.SIGINT, previous_handler)

    def _finish_round(self, round_: Round[Any], replies: dict[str, ProtocolMessage]) -> None:
        """Replace the replies of restarted nodes with errors, and advance the job."""
        for name in replies:
            if self._has_restarted(name):
                self._expected_nonces[name] = self.registry.participants[name].nonce
                replies[name] = _RESTARTED_REPLY
        self._absent_nodes -= replies.keys()
        self._absent_nodes |= {name for name, reply in replies.items() if _is_absent(reply)}
        failures = {name: reply for name, reply in replies.items() if isinstance(reply, ErrorReply)}
        results = {name: reply for name, reply in replies.items() if name not in failures}
        outcome = Replies(results, failures, self.stop_requested, self.is_interrupted)
        if self.on_replies:
            self.on_replies(round_, outcome)
        self._advance_job(outcome)

    def _advance_job(self, replies: Replies[Any] | None) -> None:
        """Resume the job's generator until it yields a round or returns."""
        self.pending_round = None
        try:
            step = next(self._job) if replies is None else self._job.send(replies)
            while isinstance(step, RoundMetrics):
                if self.on_metrics:
                    self.on_metrics(step)
                step = next(self._job)
            self.pending_round = step
        except StopIteration as stop:
            self.finished = True
            self.result = stop.value
            self.resources.close()

    def _has_restarted(self, name: str) -> bool:
        return self.registry.participants[name].nonce != self._expected_nonces[name]

    def _exchange_messages(self, round_: Round[Any], requests: Mapping[str, bytes]) -> dict[str, ProtocolMessage]:
        """Send `requests` to the nodes that are connected and have the job's state. Return those nodes' replies."""
        addresses = {
            name: self.registry.addresses[name]
            for name in requests
            if name in self.registry.addresses and not self._has_restarted(name)
        }
        send_time = time.monotonic()
        self._send_requests(round_.kind, {address: requests[name] for name, address in addresses.items()})
        expected_addresses = set(addresses.values())
        replies: dict[str, bytes | None] = {}
        while pending_addresses := expected_addresses - replies.keys():
            transfer_times = map(self.transport.get_last_transfer_time, pending_addresses)
            self._last_activity_time = max(self._last_activity_time, *transfer_times)
            if time.monotonic() >= max(send_time, self._last_activity_time) + self.timeout:
                break
            replies |= self._collect_replies(_POLL_INTERVAL)
        return {name: self._decode_reply(round_, address, replies.get(address)) for name, address in addresses.items()}

    def _decode_reply(self, round_: Round[Any], address: str, encoded_reply: bytes | None) -> ProtocolMessage:
        if encoded_reply is None:
            return _ABSENT_REPLY
        self.bytes_up += _count_network_bytes(address, encoded_reply)
        try:
            return decode(encoded_reply, (round_.reply_type, ErrorReply))
        except RemoteSafeError as error:
            return ErrorReply(reason=str(error))

    def _retry_requests(self, round_: Round[Any], requests: Mapping[str, bytes]) -> dict[str, ProtocolMessage]:
        """Wait for absent nodes to reconnect, briefly if all were absent before, and send `requests` once more."""
        timeout = min(self.join_timeout, self._last_activity_time + self.timeout - time.monotonic())
        if timeout < 0:
            return {}
        awaited_names = [name for name in requests if name not in self._absent_nodes]
        if awaited_names:
            log.info("Waiting up to %.0f s for %s to reconnect.", timeout, ", ".join(awaited_names))
        else:
            awaited_names = list(requests)
            timeout = min(timeout, _ABSENT_NODE_TIMEOUT)
        self._wait_for_nodes(
            lambda: any(name not in self.registry.addresses for name in awaited_names), timeout, timeout
        )
        return self._exchange_messages(round_, requests)

    def _wait_for_nodes(self, should_wait: Callable[[], bool], join_timeout: float, reply_timeout: float) -> None:
        """Run handshakes while `should_wait()`. Nodes have `join_timeout` s to connect, `reply_timeout` s to reply."""
        start_time = time.monotonic()
        self._send_handshakes()
        while True:
            self._collect_replies(_POLL_INTERVAL if self.registry.pending_challenges or should_wait() else 0)
            elapsed_time = time.monotonic() - start_time
            handshake_timeout = reply_timeout if self.registry.pending_challenges else 0
            if should_wait():
                timeout = max(join_timeout, handshake_timeout)
            else:
                timeout = min(handshake_timeout, _EXTRA_HANDSHAKE_TIMEOUT)
            if elapsed_time >= timeout:
                return
            if elapsed_time < join_timeout:
                if self.registry.has_lost_handshake:  # Some transports fail immediately, which would flood the node.
                    time.sleep(_POLL_INTERVAL)
                self._send_handshakes()

    def _send_handshakes(self) -> None:
        if handshakes := self.registry.create_handshakes(set(self.transport.get_addresses())):
            self._send_requests("query", handshakes)

    def _send_requests(self, kind: RoundKind, requests: Mapping[str, bytes]) -> None:
        self.bytes_down += sum(_count_network_bytes(address, request) for address, request in requests.items())
        self.transport.send_requests(kind, requests)

    def _collect_replies(self, timeout: float) -> dict[str, bytes | None]:
        """Handle heartbeats, and replies to handshakes and background requests. Return the others by address."""
        replies = self.transport.collect_replies(timeout)
        for address, reply in list(replies.items()):
            if heartbeat := _decode_reply_as(reply, Heartbeat):
                del replies[address]
                self._handle_heartbeat(address, heartbeat)
        for address in replies.keys() & self._background_callbacks.keys():
            reply = replies.pop(address)
            failure = _decode_reply_as(reply, ErrorReply) if reply else _ABSENT_REPLY
            self._background_callbacks.pop(address)(failure)
        for address in replies.keys() & self.registry.pending_challenges.keys():
            reply = replies.pop(address)
            self.bytes_up += _count_network_bytes(address, reply or b"")
            if rejection := self.registry.handle_handshake_reply(address, reply):
                self.transport.send_requests("query", {address: rejection})
        return replies

    def _handle_heartbeat(self, address: str, heartbeat: Heartbeat) -> None:
        self.transport.send_requests("query", {address: ENCODED_POLL_REQUEST})
        name = next((name for name, node_address in self.registry.addresses.items() if node_address == address), None)
        if name is None:  # An unauthenticated client must not extend the timeout.
            return
        self._last_activity_time = time.monotonic()
        if self.pending_round and self.on_progress:
            completed, total = heartbeat.progress
            percentage = f" ({completed / total:.0%})" if total else ""
            self.on_progress(replace(self.pending_round, detail=f"{name} is {heartbeat.activity.lower()}{percentage}"))


def _encode_requests(requests: Mapping[str, ProtocolMessage]) -> dict[str, bytes]:
    """Encode `requests`, and each distinct request object only once."""
    distinct_requests = {id(request): request for request in requests.values()}
    encoded_requests = {object_id: encode(request) for object_id, request in distinct_requests.items()}
    return {name: encoded_requests[id(request)] for name, request in requests.items()}


def _decode_reply_as[P: ProtocolMessage](reply: bytes | None, reply_type: type[P]) -> P | None:
    if reply and has_type(reply, reply_type):
        with suppress(RemoteSafeError):
            return decode(reply, [reply_type])
    return None


def _count_network_bytes(address: str, message: bytes) -> int:
    return 0 if address == LOCAL_ADDRESS else len(message)


def _is_absent(reply: ProtocolMessage) -> bool:
    return isinstance(reply, ErrorReply) and reply.code == "absent"
