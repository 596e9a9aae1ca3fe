"""Runs a `Node` on any transport: decoding, the handshake, error redaction, the audit log and heartbeats."""

import logging
import secrets
import threading
from collections.abc import Iterator
from concurrent.futures import Future, wait
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import KW_ONLY, dataclass, field
from datetime import UTC, datetime
from functools import cache
from queue import SimpleQueue

from threadpoolctl import ThreadpoolController

from flower_base.errors import RemoteSafeError, UserError, describe_resource_error
from flower_base.node.identity import NodeIdentity
from flower_base.node.readiness import ReadinessCheck
from flower_base.protocol.messages import (
    ENCODED_POLL_REQUEST,
    NONCE_BYTES,
    SERVE_PURPOSE,
    EmptyReply,
    ErrorReply,
    HandshakeRejection,
    HandshakeReply,
    HandshakeRequest,
    Heartbeat,
    PingRequest,
)
from flower_base.protocol.progress import CURRENT_TASK, TaskProgress
from flower_base.protocol.serialization import ProtocolMessage, decode, encode
from flower_base.protocol.workflow import Node, RequestHandler
from flower_base.storage.audit_log import AuditEntry, Disclosure, append_entry
from flower_base.storage.change_detector import FileChangeDetector
from flower_base.storage.store import Record

log = logging.getLogger(__name__)

_HEARTBEAT_INTERVAL = 0.5  # Half of the shortest reply timeout, that of a service with `--deadline 2`.
_SHUTDOWN_TIMEOUT = 3.0  # Lets a cancelled task stop, and remove any temporary file from the store.
_COMMON_REQUEST_TYPES: tuple[type[ProtocolMessage], ...] = (HandshakeRequest, HandshakeRejection, PingRequest)

# These are values of the audit log's format.
_JOB_ID_BYTES = 8
_ERROR_DISCLOSURE = Disclosure(description="a refusal")
_HANDSHAKE_DISCLOSURE = Disclosure(description="its name, public key and card")


@dataclass(eq=False, repr=False)
class NodeRuntime:
    """A `RequestHandler` that performs the handshake for `node`, and passes it all other requests.

    With `redact_errors=False`, which is for one user's nodes in one process, only a `RemoteSafeError` becomes a reply,
    and other exceptions propagate. `change_detector` covers the files that a service's replies depend on.
    """

    identity: NodeIdentity
    node: Node
    _: KW_ONLY
    redact_errors: bool = True
    change_detector: FileChangeDetector = field(default_factory=FileChangeDetector)

    def __post_init__(self) -> None:
        self._is_serving = False
        self._session_id = b""  # Empty unless the node has started a job.
        self._nonce = b""
        self._encoded_metadata = b""
        self._readiness = ReadinessCheck(self.node, lambda: self._write_audit_entry(PingRequest(), EmptyReply(), 0, 0))

    def __call__(self, encoded_request: bytes) -> bytes:
        """Return the encoded reply. An exception becomes an `ErrorReply`, since it would end a gRPC client."""
        request = None
        try:
            request = decode(encoded_request, [*_COMMON_REQUEST_TYPES, *self.node.request_types])
            reply = self._handle_request(request)
            encoded_reply = encode(reply)
            if not isinstance(request, PingRequest):  # If this fails, the reply is not sent.
                self._write_audit_entry(request, reply, len(encoded_request), len(encoded_reply))
        except Exception as error:
            if isinstance(request, PingRequest):  # Not logged, since a service sends two per second.
                return encode_redacted_error(self.identity.name, error)
            encoded_reply = self._handle_error(error)
            if self._is_serving:
                self._readiness.record_error(error, _redact_error(self.identity.name, error))
            with suppress(OSError):  # Writing the audit log may be what failed.
                self._write_audit_entry(request, None, len(encoded_request), len(encoded_reply))
        return encoded_reply

    def save_snapshot(self) -> bytes:
        """Serialize the state of the handshake and of the node's job."""
        node_state = self.node.get_state() if self._session_id else Record()
        meta = {
            "session_id": self._session_id.hex(),
            "nonce": self._nonce.hex(),
            "metadata": self._encoded_metadata.hex(),
            "node": node_state.meta,
        }
        return Record(meta, node_state.arrays).to_bytes()

    def restore_snapshot(self, snapshot: bytes) -> None:
        """Continue from the result of `save_snapshot`."""
        state = Record.from_bytes(snapshot)
        self._session_id = bytes.fromhex(state.meta["session_id"])
        self._nonce = bytes.fromhex(state.meta["nonce"])
        self._encoded_metadata = bytes.fromhex(state.meta["metadata"])
        if self._session_id:
            self.node.set_state(Record(state.meta["node"], state.arrays))

    def _handle_request(self, request: ProtocolMessage) -> ProtocolMessage:
        if isinstance(request, HandshakeRequest):
            return self._handle_handshake(request)
        if isinstance(request, HandshakeRejection):
            log.error("The server refused this node. %s", request.reason)
            return EmptyReply()
        if not self._session_id:
            return ErrorReply(reason="The node restarted, and lost the job's state.", code="absent")
        if self._is_serving and self.change_detector.has_changed():
            return ErrorReply(reason="The node's files have changed.", code="restarted")
        if isinstance(request, PingRequest):
            return self._readiness.handle_ping(request)
        return self.node.handle_request(request)

    def _handle_handshake(self, request: HandshakeRequest) -> HandshakeReply:
        if request.method != self.node.method:
            raise RemoteSafeError(f"The node runs {self.node.method}. Connect it to a server of that method.")
        if request.session_id != self._session_id:
            self._start_job(request)
        return create_handshake_reply(self.identity, request, self._nonce, self._encoded_metadata)

    def _start_job(self, request: HandshakeRequest) -> None:
        self._session_id = b""
        self._nonce = secrets.token_bytes(NONCE_BYTES)
        self._is_serving = request.purpose == SERVE_PURPOSE
        try:
            if self._is_serving:
                self._readiness.require_recovery()
                self.change_detector.record_baseline()
            self._encoded_metadata = encode(self.node.start_job(self._nonce, request.purpose))
            self._session_id = request.session_id
        except Exception as error:
            self._encoded_metadata = self._handle_error(error)

    def _handle_error(self, error: Exception) -> bytes:
        if not self.redact_errors and not isinstance(error, RemoteSafeError):
            raise error
        log_error(self.identity.name, error)
        return encode_redacted_error(self.identity.name, error)

    def _write_audit_entry(
        self, request: ProtocolMessage | None, reply: ProtocolMessage | None, bytes_in: int, bytes_out: int
    ) -> None:
        """Record a reply. `request` is None if it was malformed, and `reply` is None after an exception."""
        directory = self.identity.store.directory
        if directory is None:
            return
        disclosure = self._describe_disclosure(request, reply)
        session_id = request.session_id if isinstance(request, HandshakeRequest) else self._session_id
        entry = AuditEntry(
            time=datetime.now(UTC),
            node=self.identity.name,
            method=self.node.method,
            job=session_id[:_JOB_ID_BYTES].hex(),
            message=request.audit_name if request else "malformed",
            bytes_in=bytes_in,
            bytes_out=bytes_out,
            **disclosure.model_dump(),
        )
        append_entry(directory, entry)

    def _describe_disclosure(self, request: ProtocolMessage | None, reply: ProtocolMessage | None) -> Disclosure:
        if reply is None or isinstance(reply, ErrorReply):
            return _ERROR_DISCLOSURE
        if isinstance(reply, HandshakeReply):
            return _HANDSHAKE_DISCLOSURE
        if isinstance(request, HandshakeRejection | PingRequest):
            return Disclosure()
        return self.node.describe_disclosure(request, reply)


def create_handshake_reply(
    identity: NodeIdentity, request: HandshakeRequest, nonce: bytes, metadata: bytes
) -> HandshakeReply:
    """Return a reply that proves `identity` for the challenge in `request`."""
    public_key = identity.key_pair.public_key
    proof = identity.key_pair.create_proof(request.challenge, identity.name)
    return HandshakeReply(name=identity.name, public_key=public_key, proof=proof, nonce=nonce, metadata=metadata)


def log_error(node_name: str, error: Exception) -> None:
    """Log `error` in full on the node, with a traceback if it is unexpected."""
    cause = f" {error.__cause__}" if isinstance(error.__cause__, UserError) else ""
    is_expected = isinstance(error, UserError | OSError)
    log.error("%s: %s%s", node_name, error, cause, exc_info=None if is_expected else error)


def encode_redacted_error(node_name: str, error: Exception) -> bytes:
    """Encode `error` as an `ErrorReply` that contains no data value or path."""
    return encode(ErrorReply(reason=_redact_error(node_name, error)))


def _redact_error(node_name: str, error: Exception) -> str:
    if isinstance(error, RemoteSafeError):
        return str(error)
    if isinstance(error, UserError | OSError):
        cause = describe_resource_error(error) or "The node's log has the cause and the remedy."
        return f"`{node_name}` cannot use its data or store. {cause}"
    return f"`{node_name}` failed with {type(error).__name__}. The node's log has the traceback."


@contextmanager
def run_in_background(handle_request: RequestHandler) -> Iterator[RequestHandler]:
    """Run `handle_request` on a worker thread, and yield a handler that sends heartbeats during its long tasks."""
    worker = _BackgroundWorker(handle_request)
    try:
        yield worker.handle_request
    finally:
        worker.shut_down()


@dataclass(frozen=True)
class _Task:
    request: bytes
    status: TaskProgress = field(default_factory=TaskProgress)
    reply: Future[bytes] = field(default_factory=Future)


class _BackgroundWorker:
    """Handles requests in order on one thread. A new request cancels the previous one."""

    def __init__(self, handle_request: RequestHandler) -> None:
        self._queue: SimpleQueue[_Task | None] = SimpleQueue()
        self._latest_task = self._running_task = _Task(b"")
        self._latest_task.reply.set_result(encode(ErrorReply(reason="The node has no running task.", code="absent")))
        self._thread = threading.Thread(target=self._run_tasks, args=[handle_request], daemon=True)
        self._thread.start()

    def handle_request(self, request: bytes) -> bytes:
        """Return the reply to the latest request, or a `Heartbeat` while a task that reports progress is running."""
        if request != ENCODED_POLL_REQUEST:
            self._latest_task.status.is_cancelled = True
            self._latest_task = _Task(request)
            self._queue.put(self._latest_task)
        reply = self._latest_task.reply
        while not wait([reply], _HEARTBEAT_INTERVAL).done:
            status = self._running_task.status
            if status.activity:
                return encode(Heartbeat(activity=status.activity, progress=status.progress))
        return reply.result()

    def shut_down(self) -> None:
        self._latest_task.status.is_cancelled = True
        self._queue.put(None)
        self._thread.join(_SHUTDOWN_TIMEOUT)

    def _run_tasks(self, handle_request: RequestHandler) -> None:
        for task in iter(self._queue.get, None):
            self._running_task = task
            CURRENT_TASK.set(task.status)
            task.reply.set_result(handle_request(task.request))


@cache
def _get_blas_controller() -> ThreadpoolController:
    # The controller finds only loaded libraries. This module's imports have loaded NumPy.
    return ThreadpoolController().select(internal_api="openblas")


def use_single_blas_thread() -> AbstractContextManager[object]:
    """Limit NumPy to one thread in a block, since more would slow small products. PyTorch is not affected."""
    return _get_blas_controller().limit(limits=1)
