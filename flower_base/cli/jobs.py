"""Runs a coordinator over gRPC for a command: either one job, or an HTTP service."""

import logging
from collections.abc import Callable
from contextlib import nullcontext
from typing import NoReturn

from flower_base.cli.command import open_progress_bar
from flower_base.cli.options import ServerOptions, ServiceOptions
from flower_base.node.runtime import NodeRuntime, run_in_background
from flower_base.protocol.workflow import JobSpec
from flower_base.server.session import Session
from flower_base.serving.request_queue import RequestQueue, ServedModel
from flower_base.storage.change_detector import FileChangeDetector
from flower_base.storage.pinned_keys import PinnedKeyStore, parse_keys
from flower_base.storage.store import Store
from flower_base.transport.endpoint import Endpoint
from flower_base.transport.grpc_server import GrpcTransport, listen_for_nodes, run_grpc_job

log = logging.getLogger(__name__)


def run_job[T](
    spec: JobSpec[T], options: ServerOptions, store: Store, local_node: NodeRuntime | None = None
) -> Session[T]:
    """Listen for nodes, and run one job to completion with a progress bar.

    `store` holds the nodes' pinned keys. `local_node` is a node that participates from within this process.
    """
    pinned_keys = PinnedKeyStore(store, parse_keys(options.trust or ()))
    with (
        run_in_background(local_node) if local_node else nullcontext() as local_handler,
        open_progress_bar() as on_progress,
    ):
        return run_grpc_job(spec, options.create_endpoint(), options.timeout, pinned_keys, on_progress, local_handler)


def run_service(
    title: str,
    create_spec: Callable[[], JobSpec[ServedModel]],
    options: ServiceOptions,
    store: Store,
    change_detector: FileChangeDetector,
    local_node: NodeRuntime | None = None,
) -> NoReturn:
    """Serve a model over HTTP until the process is stopped.

    `create_spec` returns the job that opens the model, and is called again whenever a node is lost or
    `change_detector` reports a change. `store` and `local_node` are as in `run_job`.
    """
    from flower_base.serving.api import create_app
    from flower_base.serving.http_server import HttpServer
    from flower_base.serving.model_server import ModelServer

    http_endpoint = Endpoint(options.http_address, cert_path=options.http_cert, key_path=options.http_key)
    http_server = HttpServer(http_endpoint, options.token_file, options.max_rate, options.deadline)
    create_spec()  # An invalid model or option raises here, before any port is opened.
    pinned_keys = PinnedKeyStore(store, parse_keys(options.trust or ()))
    queue = RequestQueue()
    scoring_timeout = options.deadline / 2  # Leaves a request time to be retried without an unresponsive node.
    with run_in_background(local_node) if local_node else nullcontext() as local_handler:
        transport = GrpcTransport(timeout=options.timeout, local_handler=local_handler)
        with (
            listen_for_nodes(transport, options.address, options.create_endpoint().read_key_pair()),
            http_server.serve_app(create_app(title, queue, http_server, options.timeout)),
        ):
            log.info("Listening for nodes on %s. See %s/docs", options.address, http_server.url)
            server = ModelServer(
                create_spec, transport, pinned_keys, change_detector, queue, scoring_timeout, options.timeout
            )
            try:
                server.run()
            finally:
                queue.shut_down()
