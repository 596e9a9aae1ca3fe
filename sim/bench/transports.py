"""Benchmarks of the transports, beside an empty Flower round or app. Run as a script, this is an echo client."""

import json
import logging
import sys
import time
from collections.abc import Iterator
from statistics import median
from typing import TYPE_CHECKING, Any

import numpy as np

from sim.bench.measurement import BenchmarkGroup, BenchmarkRow, Measurement, run_isolated, time_simulation

if TYPE_CHECKING:
    from flower_base.protocol.progress import ProgressEvent

_ECHO_APP = """
import json, pathlib, time
from flwr.app import ConfigRecord, Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp

server = ServerApp()
client = ClientApp()

@client.train()
def echo(message, context):
    return Message(message.content, reply_to=message)

@server.main()
def main(grid, context):
    config = context.run_config
    while len(node_ids := list(grid.get_node_ids())) < config["nodes"]:
        time.sleep(0.02)
    durations = []
    for _ in range(config["rounds"]):
        start_time = time.perf_counter()
        content = RecordDict({"config": ConfigRecord({"data": bytes(config["size"])})})
        grid.send_and_receive([Message(content, node_id, "train") for node_id in node_ids])
        durations.append(time.perf_counter() - start_time)
    temporary_path = pathlib.Path(config["out"] + ".tmp")
    temporary_path.write_text(json.dumps(durations))
    temporary_path.replace(config["out"])
"""


def _measure_transports(quick: bool) -> Iterator[BenchmarkRow]:
    node_count = 2 if quick else 10
    round_count = 10 if quick else 300
    ours, message_size = run_isolated(_time_dmlp_round, "grpc", node_count, round_count)
    reference = run_isolated(_time_grpc_echo_round, node_count, round_count, message_size)
    yield BenchmarkRow(f"DMLP round, gRPC, {node_count} nodes", ours, "empty round", reference, max_ratio=2)
    if quick:
        return

    ours, message_size = run_isolated(_time_dmlp_round, "superlink", node_count=3, round_count=7)
    _, durations = run_isolated(_time_echo_app, node_count=3, round_count=7, message_size=message_size, simulate=False)
    reference = Measurement(median(durations))
    yield BenchmarkRow("DMLP round, SuperLink, 3 nodes", ours, "empty round", reference, max_ratio=1.3)

    for case, method, settings in [
        ("DMLP, blind partners", "dmlp-blind", {}),
        ("DMLP, 50 rounds of gossip", "dmlp", {"max-rounds": 50, "patience": 50}),
        ("ON-OC, digits", "onoc", {}),
    ]:
        ours = run_isolated(_time_job, method, settings, "direct")
        reference = run_isolated(_time_job, method, settings, "superlink")
        yield BenchmarkRow(f"{case}, direct, 2 SuperNodes", ours, "ordinary messages", reference, max_ratio=0.1)

    runs = [("dmlp", "breast-cancer"), ("dmlp", "mnist-balanced"), ("onoc", "digits"), ("onoc", "mnist")]
    for method, dataset in runs:
        seconds, round_count = run_isolated(_time_complete_run, method, dataset, "simulation")
        local_seconds, _ = run_isolated(_time_complete_run, method, dataset, "local")
        echo_seconds, _ = run_isolated(_time_echo_app, 10, round_count, message_size=0, simulate=True)
        reference = Measurement(echo_seconds + local_seconds, f"{echo_seconds:.1f} + {local_seconds:.1f}")
        case = f"flwr run, {method}, {dataset}, 10 nodes"
        yield BenchmarkRow(case, Measurement(seconds), "empty app + local", reference, max_ratio=1.3)


def _time_dmlp_round(link: str, node_count: int, round_count: int) -> tuple[Measurement, int]:
    """Return the median duration of a gossip round, and the mean size of its messages in bytes."""
    start_times = []

    def record_start(event: ProgressEvent) -> None:
        if event.activity == "Training":
            start_times.append(time.perf_counter())

    settings = {"max-rounds": round_count, "patience": round_count, "local-steps": 1, "refit": False}
    result, _ = time_simulation(record_start, method="dmlp", link=link, nodes=node_count, settings=settings)
    last_round_bytes = result.outcome.history[-1]["bytes"] - result.outcome.history[-2]["bytes"]
    return Measurement(float(np.median(np.diff(start_times)))), int(last_round_bytes) // (2 * node_count)


def _time_job(method: str, settings: dict[str, int], link: str) -> Measurement:
    result, _ = time_simulation(method=method, link=link, nodes=2, settings=settings)
    return Measurement(result.outcome.seconds, f"{result.scores['accuracy']:.1%}")


def _time_complete_run(method: str, dataset: str, link: str) -> tuple[float, int]:
    """Return the seconds from launch to result, and the number of rounds."""
    result, seconds = time_simulation(method=method, dataset=dataset, link=link, nodes=10)
    return seconds, result.outcome.rounds


def _time_echo_app(
    node_count: int, round_count: int, message_size: int, *, simulate: bool
) -> tuple[float, list[float]]:
    """Run `_ECHO_APP` with `flwr run`. Return the total seconds, and the seconds of each round."""
    from sim.transports.flwr_run import start_run
    from sim.transports.processes import open_process_group

    start_time = time.perf_counter()
    with open_process_group() as group:
        output_path = group.home_directory / "durations.json"
        config = {"nodes": node_count, "rounds": round_count, "size": message_size, "out": str(output_path)}
        start_run(group, _ECHO_APP, config, node_count, simulate)
        group.wait_until(output_path.exists, *group.children)
        durations = json.loads(output_path.read_text())
    return time.perf_counter() - start_time, durations


def _time_grpc_echo_round(node_count: int, round_count: int, message_size: int) -> Measurement:
    """Time a round of Flower's own gRPC transport, with `start_server` and `start_client`."""
    from flwr.common import FitIns, Parameters
    from flwr.server import ServerConfig, start_server
    from flwr.server.strategy import FedAvg

    from sim.transports.processes import find_free_port, open_process_group

    start_times = []

    class EchoStrategy(FedAvg):
        def configure_fit(self, server_round: int, parameters: Any, client_manager: Any) -> Any:
            client_manager.wait_for(node_count)
            start_times.append(time.perf_counter())
            request = FitIns(Parameters([], "none"), {"empty": bytes(message_size)})
            return [(client, request) for client in client_manager.all().values()]

        def aggregate_fit(self, server_round: int, results: Any, failures: Any) -> Any:
            assert len(results) == node_count
            return None, {}

    logging.getLogger("flwr").setLevel(logging.ERROR)
    address = f"127.0.0.1:{find_free_port()}"
    strategy = EchoStrategy(fraction_evaluate=0, initial_parameters=Parameters([], "none"))
    with open_process_group() as group:
        for index in range(node_count):
            group.start(str(index), sys.executable, "-m", __name__, address)
        start_server(server_address=address, config=ServerConfig(round_count), strategy=strategy)
    return Measurement(float(np.median(np.diff(start_times))))


def _run_echo_client(address: str) -> None:
    from flwr.client import start_client

    from flower_base.transport.classic_client import JobClient
    from sim.transports.processes import is_listening

    logging.getLogger("flwr").setLevel(logging.ERROR)
    while not is_listening(int(address.rpartition(":")[2])):
        time.sleep(0.05)
    start_client(server_address=address, client=JobClient("empty", lambda data: data))


TRANSPORTS = BenchmarkGroup(
    "Links",
    _measure_transports,
    "A round is the median one, and includes the nodes' training: one step on breast-cancer. An empty round echoes "
    "as many bytes through Flower's stock calls. `flwr run` is timed from the launch to the result, beside an empty "
    "app with as many rounds plus a local run. A job on SuperNodes trains and predicts, and is timed from the "
    "server's first message to its last.",
)

if __name__ == "__main__":
    _run_echo_client(sys.argv[1])
