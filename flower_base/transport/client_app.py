"""The node's end of both Flower transports: a node in a `ClientApp`, where each message may reach a new process."""

import logging
import os
import secrets
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from flwr.app import ConfigRecord, Context, Message
from flwr.clientapp import ClientApp

from flower_base.errors import RemoteSafeError
from flower_base.node.identity import NodeIdentity
from flower_base.node.runtime import NodeRuntime, encode_redacted_error, log_error
from flower_base.protocol.messages import ENCODED_PING_REQUEST, ConnectReply, ConnectRequest, EmptyReply
from flower_base.protocol.serialization import decode, encode, has_type
from flower_base.protocol.workflow import Node
from flower_base.storage.pinned_keys import parse_keys
from flower_base.storage.store import Store
from flower_base.transport.direct_client import ConnectError, serve_direct_connection
from flower_base.transport.flower_integration import (
    forward_logs_to_flower,
    from_record_dict,
    is_deployment_runtime,
    to_record_dict,
)

log = logging.getLogger(__name__)

RuntimeFactory = Callable[[Context], NodeRuntime]


@dataclass
class _ContextState:
    """What a node keeps in `Context.state` between messages."""

    run_id: str
    context_id: bytes = field(default_factory=lambda: secrets.token_bytes(16))
    """Distinguishes contexts, since Flower's ids repeat between simulations."""
    snapshot_id: bytes = b""
    snapshot: bytes = b""


class _CachedRuntime(NamedTuple):
    runtime: NodeRuntime
    context_id: bytes
    snapshot_id: bytes  # Identifies the snapshot that equals the runtime's current state.


# By method and Flower node id. It saves a process that gets several messages from loading and encoding its data again.
_runtime_cache: dict[tuple[str, int], _CachedRuntime] = {}


def create_runtime_factory(method: str, create_node: Callable[[Context, NodeIdentity], Node]) -> RuntimeFactory:
    """Return a function that creates the runtime of a node, with the identity that its node config describes."""

    def create_runtime(context: Context) -> NodeRuntime:
        identity = _create_identity(context, method)
        return NodeRuntime(identity, create_node(context, identity))

    return create_runtime


def add_handlers(app: ClientApp, method: str, create_runtime: RuntimeFactory) -> None:
    """Make `app` handle `query.METHOD`, `train.METHOD` and `evaluate.METHOD`, in addition to its own message types."""

    def handle_method_message(message: Message, context: Context) -> Message:
        return handle_message(message, context, method, create_runtime)

    for decorator in (app.query, app.train, app.evaluate):
        decorator(method)(handle_method_message)


def handle_message(message: Message, context: Context, method: str, create_runtime: RuntimeFactory) -> Message:
    """Return the reply to a message of the Message API."""
    reply = handle_request(method, create_runtime, context, from_record_dict(method, message.content))
    return Message(to_record_dict(method, reply), reply_to=message)


def handle_request(method: str, create_runtime: RuntimeFactory, context: Context, request: bytes) -> bytes:
    """Handle one encoded request, or a whole job over a direct connection. Any exception becomes a reply."""
    forward_logs_to_flower()
    if request == ENCODED_PING_REQUEST:  # A liveness check, which needs no job state.
        return encode(EmptyReply())
    try:
        if has_type(request, ConnectRequest):
            connect_request = decode(request, [ConnectRequest])
            if server_address := context.node_config.get("server-address"):
                with _open_runtime(method, create_runtime, context, connect_request) as runtime:
                    serve_direct_connection(runtime, str(server_address), connect_request)
                return encode(ConnectReply(was_connected=True))
            request = connect_request.request
        with _open_runtime(method, create_runtime, context) as runtime:
            return runtime(request)
    except ConnectError as error:
        log.error("%s", error)
        return encode(ConnectReply(was_connected=False))
    except Exception as error:  # Flower would send its text, which may quote data values and paths, to the server.
        node_name = str(context.node_config.get("node-name", "a node"))
        log_error(node_name, error)
        return encode_redacted_error(node_name, error)


def _create_identity(context: Context, method: str) -> NodeIdentity:
    """Read `node-name`, `store-path` and `trust` from the node config.

    The name defaults to `node-PARTITION`. In a simulation, such a node's store lasts only as long as its context.
    """
    config = context.node_config
    if "node-name" not in config and "partition-id" not in config:
        raise RemoteSafeError("A node has no name. Start its SuperNode with --node-config 'node-name=\"NAME\"'.")
    identity = NodeIdentity(str(config.get("node-name", f"node-{config.get('partition-id')}")))  # Validates the name.
    identity.trusted_keys = parse_keys(str(config.get("trust", "")).replace(",", " ").split())
    if store_path := str(config.get("store-path", "")):
        identity.store = Store(store_path)
    elif is_deployment_runtime() or "node-name" in config:
        identity.store = Store(Path(os.environ.get("FLWR_HOME") or "~/.flwr", "stores", method, identity.name))
    return identity


@contextmanager
def _open_runtime(
    method: str, create_runtime: RuntimeFactory, context: Context, connect_request: ConnectRequest | None = None
) -> Iterator[NodeRuntime]:
    """Restore a runtime from `context.state`, and save it there unless the block raises."""
    records: dict[str, Any] = context.state.config_records  # type: ignore[assignment]
    state_key = f"{method}.state"
    store_key = f"{method}.store"
    state = _ContextState(**records[state_key]) if state_key in records else None
    if state is None or _is_stale(state, context, connect_request):
        state = _ContextState(str(context.run_id))

    cached = _runtime_cache.pop((method, context.node_id), None)
    if cached is None or cached.context_id != state.context_id:
        cached = _CachedRuntime(create_runtime(context), state.context_id, snapshot_id=b"")
    runtime = cached.runtime
    store = runtime.identity.store
    if not store.is_persistent and store_key in records:
        store.serialized_records = dict(records[store_key])
    if state.snapshot_id and state.snapshot_id != cached.snapshot_id:
        runtime.restore_snapshot(state.snapshot)

    yield runtime

    state.snapshot_id = connect_request.connection_id if connect_request else secrets.token_bytes(8)
    state.snapshot = runtime.save_snapshot()
    records[state_key] = ConfigRecord(asdict(state))
    if not store.is_persistent:
        records[store_key] = ConfigRecord(dict(store.serialized_records))
    _runtime_cache[method, context.node_id] = _CachedRuntime(runtime, state.context_id, state.snapshot_id)


def _is_stale(state: _ContextState, context: Context, connect_request: ConnectRequest | None) -> bool:
    """Return whether `state` belongs to another run, or predates the last direct connection.

    Flower saves a context only when the handler returns. So if the process of the previous direct connection died, the
    snapshot is older than the job's state.
    """
    if connect_request and state.snapshot_id != connect_request.previous_connection_id:
        return True
    return state.run_id != str(context.run_id)
