"""The Flower app that `flwr run` starts.

A user passes a flattened `RunSpec` as the run config, and the result is printed. `flower-sim` passes the keys `spec`
(a `RunSpec` as JSON), `result-directory` and `listen`, and the result is written to that directory.
"""

import sys
import time
from pathlib import Path

from flwr.app import Context, Message
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp

from flower_base.cli.command import configure_logging, open_progress_bar
from flower_base.errors import UserError, replace_control_characters
from sim.method import load_method, run_timed
from sim.partitions import DEFAULT_NODE_COUNT
from sim.registry import METHODS, SIMPLE_PROTOCOL
from sim.run import run_with_server
from sim.spec import Outcome, RunSpec
from sim.transports.result_directory import ResultDirectory

server = ServerApp()
client = ClientApp()

_JOIN_TIMEOUT = 120.0
_SIMULATION_JOIN_INTERVAL = 0.3  # The simulation engine registers its nodes in quick succession.


@server.main()
def main(grid: Grid, context: Context) -> None:
    """Run the method of the run config on the connected nodes."""
    configure_logging()
    result_path = context.run_config.get("result-directory")
    results = ResultDirectory(Path(str(result_path))) if result_path else None
    try:
        spec = _parse_spec(context)
        spec = spec.model_copy(update={"nodes": _wait_for_nodes(grid, spec)})
        if results:
            method = load_method(spec.method)
            listen = str(context.run_config["listen"]) or None
            results.write_outcome(run_timed(lambda: method.run_on_grid(spec, grid, results.write_progress, listen)))
        else:
            _run_and_print(spec, grid)
    except UserError as error:
        if results:
            results.write_error(error)
        sys.tracebacklimit = 0  # Flower prints the exception that ends a run, and its message is sufficient.
        raise UserError(replace_control_characters(str(error))) from None


def _parse_spec(context: Context) -> RunSpec:
    if "spec" in context.run_config:
        return RunSpec.model_validate_json(str(context.run_config["spec"]))
    return RunSpec.from_run_config({**context.run_config, "link": "simulation"})


def _run_and_print(spec: RunSpec, grid: Grid) -> None:
    from sim.output import print_results

    def run_server(spec: RunSpec) -> Outcome:
        with open_progress_bar() as on_progress:
            return run_timed(lambda: load_method(spec.method).run_on_grid(spec, grid, on_progress, listen=None))

    print_results([run_with_server(spec, run_server)])


def _wait_for_nodes(grid: Grid, spec: RunSpec) -> int:
    """Return the node count once it reaches `spec.nodes` or stops changing. Nodes register as the server starts."""
    join_interval = _SIMULATION_JOIN_INTERVAL if spec.link == "simulation" else _JOIN_TIMEOUT
    deadline = time.monotonic() + _JOIN_TIMEOUT
    node_count = 0
    while node_count != spec.nodes and time.monotonic() < deadline:
        time.sleep(0.02)
        current_count = len(list(grid.get_node_ids()))
        if current_count != node_count:
            node_count = current_count
            deadline = time.monotonic() + join_interval
    if not node_count or (spec.nodes and node_count != spec.nodes):
        raise UserError(
            f"The run requires {spec.nodes or 'one or more'} nodes, but Flower has {node_count}. "
            f"Add --federation-config 'num-supernodes={spec.nodes or DEFAULT_NODE_COUNT}' to `flwr run`."
        )
    return node_count


def _handle_message(message: Message, context: Context) -> Message:
    spec = _parse_spec(context).model_copy(update={"nodes": int(context.node_config["num-partitions"])})
    return load_method(spec.method).handle_message(spec, int(context.node_config["partition-id"]), message, context)


# Flower routes a message by its action, which is the protocol name, or "default" for the stock strategies.
for _register in (client.query, client.train, client.evaluate):
    for _action in filter(str.isidentifier, ("default", SIMPLE_PROTOCOL, *METHODS)):
        _register(_action)(_handle_message)
