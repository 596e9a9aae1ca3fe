"""The gRPC client of a node: long-lived in the commands, and per job in a direct connection."""

import logging
import re
import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import chain
from queue import SimpleQueue
from typing import NoReturn

import grpc

from flower_base.errors import UserError
from flower_base.node.identity import NodeIdentity
from flower_base.node.runtime import NodeRuntime, create_handshake_reply, encode_redacted_error, run_in_background
from flower_base.protocol.messages import NONCE_BYTES, HandshakeRejection, HandshakeRequest
from flower_base.protocol.serialization import decode, encode
from flower_base.protocol.workflow import RequestHandler
from flower_base.transport.endpoint import Endpoint
from flower_base.transport.grpc_service import (
    ACKNOWLEDGEMENT,
    CHANNEL_OPTIONS,
    METHOD_NAME,
    SERVICE_NAME,
    TOKEN_METADATA_KEY,
    receive_message,
    require_thread_memory,
    split_message,
)

log = logging.getLogger(__name__)

_RETRY_INTERVAL = 0.25  # Also the most that a new job waits for this node to reconnect.
_ERROR_REPORT_TIMEOUT = 10.0  # Long enough for a server that was started at the same time.
_MIN_ACKNOWLEDGEMENT_INTERVAL = 0.1  # A fast transfer needs none.


def serve_node(runtime: NodeRuntime, endpoint: Endpoint, timeout: float | None = None) -> NoReturn:
    """Serve any number of jobs, with heartbeats. Raise `UserError` after `timeout` seconds without a server."""
    log.info("Node %s, with key %s.", runtime.identity.name, runtime.identity.key_pair.public_key.hex())
    with run_in_background(runtime) as handle_request:
        run_client(handle_request, endpoint, timeout)


@contextmanager
def report_startup_errors(identity: NodeIdentity, endpoint: Endpoint, timeout: float | None) -> Iterator[None]:
    """If the block cannot read the node's files, tell a waiting server through the handshake, and then re-raise."""
    try:
        yield
    except (UserError, OSError) as error:
        encoded_error = encode_redacted_error(identity.name, error)

        def reply_with_error(encoded_request: bytes) -> bytes:
            request = decode(encoded_request, (HandshakeRequest, HandshakeRejection))
            if not isinstance(request, HandshakeRequest):
                raise UserError("The server has received the error.")  # Ends `run_client`.
            return encode(create_handshake_reply(identity, request, secrets.token_bytes(NONCE_BYTES), encoded_error))

        log.info("The node cannot start. Connecting to the server to report this.")
        report_timeout = _ERROR_REPORT_TIMEOUT if timeout is None else min(timeout, _ERROR_REPORT_TIMEOUT)
        with suppress(UserError, OSError):
            run_client(reply_with_error, endpoint, report_timeout)
        raise


def run_client(handle_request: RequestHandler, endpoint: Endpoint, timeout: float | None = None) -> NoReturn:
    """Handle requests, and reconnect after each job. Raise `UserError` after `timeout` seconds without a server."""
    require_thread_memory()
    root_certificate = endpoint.read_root_certificate()
    last_contact_time = time.monotonic()
    last_status = ""
    while True:
        status = f"Waiting for a server on {endpoint.address}."
        try:
            with open_channel(endpoint, root_certificate) as channel:
                for _ in serve_requests(channel, handle_request):
                    last_status = ""
        except grpc.RpcError as error:
            status = _describe_connection_error(error, endpoint.address) or status
        if not last_status:  # A server was connected until now, or this was the first attempt.
            last_contact_time = time.monotonic()
        if timeout is not None and time.monotonic() - last_contact_time >= timeout:
            raise UserError(f"{status} Timed out after {timeout:g} s. To wait longer, raise --timeout.")
        if status != last_status:
            log.info(status)
            last_status = status
        time.sleep(_RETRY_INTERVAL)


def open_channel(endpoint: Endpoint, root_certificate: bytes | None, host_name: str | None = None) -> grpc.Channel:
    """Open a channel, with TLS if there is a `root_certificate`.

    The server's certificate must name `host_name`, which defaults to the endpoint's host.
    """
    # gRPC would use `http_proxy` for any address. Only encrypted traffic may go to a proxy.
    use_proxy = root_certificate is not None and not endpoint.is_loopback
    options: list[tuple[str, int | str]] = [*CHANNEL_OPTIONS, ("grpc.enable_http_proxy", use_proxy)]
    if root_certificate is None:
        return grpc.insecure_channel(endpoint.address, options)
    if host_name:
        options.append(("grpc.ssl_target_name_override", host_name))
    return grpc.secure_channel(endpoint.address, grpc.ssl_channel_credentials(root_certificate), options)


def serve_requests(
    channel: grpc.Channel, handle_request: RequestHandler, *, token: bytes = b"", timeout: float | None = None
) -> Iterator[bytes]:
    """Open a stream for at most `timeout` seconds, and yield each request after replying to it."""
    replies: SimpleQueue[bytes | None] = SimpleQueue()
    last_send_time = time.monotonic()

    def acknowledge_chunk() -> None:
        nonlocal last_send_time
        if time.monotonic() - last_send_time >= _MIN_ACKNOWLEDGEMENT_INTERVAL:
            replies.put(ACKNOWLEDGEMENT)
            last_send_time = time.monotonic()

    connect = channel.stream_stream(f"/{SERVICE_NAME}/{METHOD_NAME}")
    reply_chunks = chain.from_iterable(map(split_message, iter(replies.get, None)))
    try:
        request_chunks = connect(reply_chunks, timeout=timeout, metadata=[(TOKEN_METADATA_KEY, token)])
        while (request := receive_message(request_chunks, acknowledge_chunk)) is not None:
            replies.put(handle_request(request))
            last_send_time = time.monotonic()
            yield request
    finally:
        replies.put(None)  # Ends gRPC's thread that reads `replies`.


def _describe_connection_error(error: grpc.RpcError, address: str) -> str | None:
    """Return the cause and remedy of `error`, unless the server is merely absent."""
    if error.code() == grpc.StatusCode.UNIMPLEMENTED:
        return (
            f"The server on {address} is of another program or version. Check --server, and "
            "install the same version of flower-onoc-dmlp everywhere."
        )
    if validity := re.search("certificate (has expired|is not yet valid)", str(error)):
        return (
            f"TLS with {address} failed: the server's or the CA's {validity[0]}. "
            "Renew the certificate, or check this machine's clock."
        )
    if re.search("handshake|verif|peer name", str(error), re.IGNORECASE):
        return (
            f"TLS with {address} failed. Check that both ends use TLS, that "
            "--tls-ca signed the server's certificate, and that it names this host."
        )
    return None
