"""The `grpc` transport: one long-lived process per node, on loopback. Each of them runs this module as a script."""

import sys

from flower_base.protocol.progress import ProgressCallback
from flower_base.transport.endpoint import Endpoint
from flower_base.transport.grpc_client import run_client
from flower_base.transport.grpc_server import GrpcTransport, listen_for_nodes
from sim.method import REPLY_TIMEOUT, get_node_name, load_method, run_timed
from sim.spec import Outcome, RunSpec
from sim.transports.processes import find_free_port, get_thread_limit_env, open_process_group

_RECONNECT_TIMEOUT = 10.0  # Seconds without a server after which an orphaned node exits.


def run_over_grpc(spec: RunSpec, on_progress: ProgressCallback) -> Outcome:
    """Start the node processes, and run the server in this process."""
    node_count = spec.nodes or 0
    address = f"127.0.0.1:{find_free_port()}"
    transport = GrpcTransport(timeout=REPLY_TIMEOUT)
    with listen_for_nodes(transport, address, key_pair=None), open_process_group() as group:
        for index in range(node_count):
            command = [sys.executable, "-m", __name__, spec.model_dump_json(), index, address]
            group.start(get_node_name(index), *command, **get_thread_limit_env(node_count))
        group.wait_until(lambda: len(transport.get_addresses()) >= node_count, *group.children)
        return run_timed(lambda: load_method(spec.method).run_on_transport(spec, transport, on_progress))


def _run_node(spec_json: str, index: str, server_address: str) -> None:
    spec = RunSpec.model_validate_json(spec_json)
    handle_request = load_method(spec.method).create_request_handler(spec, int(index))
    run_client(handle_request, Endpoint(server_address), _RECONNECT_TIMEOUT)


if __name__ == "__main__":
    _run_node(*sys.argv[1:])
