"""The node's end of a direct connection: one ClientApp call that serves a whole job."""

import logging

import grpc
from flwr.app import DEFAULT_TTL

from flower_base.errors import RemoteSafeError, UserError
from flower_base.protocol.messages import DIRECT_HOST_NAME, ConnectRequest, HandshakeRejection
from flower_base.protocol.serialization import has_type
from flower_base.protocol.workflow import RequestHandler
from flower_base.transport.endpoint import Endpoint
from flower_base.transport.grpc_client import open_channel, serve_requests

log = logging.getLogger(__name__)

# The server closes a connection earlier. This frees the SuperNode even if it does not.
_CONNECTION_TIMEOUT = 0.95 * DEFAULT_TTL


class ConnectError(UserError):
    """The direct connection could not be opened."""


def serve_direct_connection(handle_request: RequestHandler, server_address: str, request: ConnectRequest) -> None:
    """Handle requests until the connection ends. Raise `ConnectError` if it does not open."""
    try:
        endpoint = Endpoint(server_address)
    except UserError as error:
        raise RemoteSafeError("`server-address` in the node config must be HOST:PORT.") from error
    request_count = 0
    log.info("Connecting directly to %s.", server_address)
    try:
        with open_channel(endpoint, request.certificate, DIRECT_HOST_NAME) as channel:
            for handled_request in serve_requests(
                channel, handle_request, token=request.token, timeout=_CONNECTION_TIMEOUT
            ):
                request_count += 1
                if has_type(handled_request, HandshakeRejection):  # Free the SuperNode for other runs.
                    break
    except grpc.RpcError as error:
        if not request_count:
            raise ConnectError(f"Cannot connect to server-address {server_address}: {error.details()}") from error
    log.info("The direct connection ended after %d requests.", request_count)
