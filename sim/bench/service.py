"""Benchmarks of `serve` from an HTTP client: single rows, batches, concurrent clients, and memory over time."""

import base64
import io
import json
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection
from pathlib import Path
from statistics import median

import numpy as np

from sim.bench.datasets import generate_images, generate_table
from sim.bench.measurement import BenchmarkGroup, BenchmarkRow, Measurement, get_executable_path, measure_seconds
from sim.transports.processes import ProcessGroup, find_free_port, open_process_group

JsonRows = Sequence[Mapping[str, object]]

_PARTIES = ("bank", "shop", "telco")  # The bank has the labels, and runs the server.
_CLIENT_COUNT = 16
_ROW_GOAL_SECONDS = 0.02


class _Deployment:
    """A server and its nodes, each started as a command of `program`."""

    def __init__(self, group: ProcessGroup, program: str) -> None:
        self.group = group
        self.program = get_executable_path(program)
        self.grpc_address = f"127.0.0.1:{find_free_port()}"
        self.http_port = find_free_port()

    def start_node(self, name: str, *flags: object) -> None:
        self.group.start(name, self.program, "node", "--server", self.grpc_address, *flags)

    def run_command(self, command: str, *flags: object) -> Measurement:
        start_time = time.perf_counter()
        if self.group.start(command, self.program, command, "--listen", self.grpc_address, *flags).wait():
            raise self.group.create_error(command)
        return Measurement(time.perf_counter() - start_time)

    def start_service(self, *flags: object) -> None:
        http_flags = "--http", f"127.0.0.1:{self.http_port}", "--max-rate", 1e6
        self.group.start("serve", self.program, "serve", "--listen", self.grpc_address, *http_flags, *flags)
        self.group.wait_until(self.is_ready, "serve")

    def is_ready(self) -> bool:
        connection = HTTPConnection("127.0.0.1", self.http_port)
        try:
            connection.request("GET", "/health")
            return connection.getresponse().status == 200
        except OSError:
            return False

    def measure_latency(
        self, rows: JsonRows, request_count: int, batch_size: int = 1, *, explain: bool = False
    ) -> Measurement:
        """Measure the median latency of sequential requests from one client."""
        latencies = self._send_requests(rows, request_count, batch_size, explain=explain)
        return Measurement(median(latencies), megabytes=self._get_total_megabytes())

    def measure_throughput(self, rows: JsonRows, request_count: int) -> Measurement:
        """Measure the wall time per single-row request from concurrent clients."""
        with ThreadPoolExecutor(_CLIENT_COUNT) as pool:
            client_rows = [rows[index::_CLIENT_COUNT] for index in range(_CLIENT_COUNT)]
            pending = pool.map(lambda rows: self._send_requests(rows, request_count // _CLIENT_COUNT), client_rows)
            seconds = measure_seconds(lambda: list(pending))
            return Measurement(seconds / request_count, megabytes=self._get_total_megabytes())

    def _send_requests(
        self, rows: JsonRows, request_count: int, batch_size: int = 1, *, explain: bool = False
    ) -> list[float]:
        """Send batches that cycle through `rows` on one connection, and return the latencies."""
        connection = HTTPConnection("127.0.0.1", self.http_port)
        latencies = []
        for offset in range(0, request_count * batch_size, batch_size):
            batch = [rows[index % len(rows)] for index in range(offset, offset + batch_size)]
            start_time = time.perf_counter()
            body = json.dumps({"rows": batch, "explain": explain})
            connection.request("POST", "/predict", body, {"Content-Type": "application/json"})
            if len(json.load(connection.getresponse()).get("rows", ())) != batch_size:
                raise self.group.create_error("serve")
            latencies.append(time.perf_counter() - start_time)
        return latencies

    def _get_total_megabytes(self) -> float:
        import psutil

        running = (child for child in self.group.children.values() if child.poll() is None)
        return sum(psutil.Process(child.pid).memory_info().rss for child in running) / 1e6


def _measure_service(quick: bool) -> Iterator[BenchmarkRow]:
    for mode in ["blind"] if quick else ["blind", "gossip"]:
        with open_process_group() as group:
            yield from _measure_dmlp(_Deployment(group, "flower-dmlp"), mode, quick)
    with open_process_group() as group:
        yield from _measure_onoc(_Deployment(group, "flower-onoc"), quick)


def _measure_dmlp(deployment: _Deployment, mode: str, quick: bool) -> Iterator[BenchmarkRow]:
    directory = deployment.group.home_directory
    new_count = 200 if quick else 100_000
    rows = _write_party_tables(directory, 600 if quick else 20_000, new_count)
    flags = {name: ["--name", name, "--id", "id", "--store", directory / name] for name in _PARTIES}
    new_paths = {name: directory / f"{name}-new.csv" for name in _PARTIES}
    for name in _PARTIES[1:]:
        data_flags = "--data", directory / f"{name}.csv", "--predict-data", new_paths[name]
        deployment.start_node(name, *flags[name], *data_flags, "--accept-labels-from", "bank")
    train_flags = ["--data", directory / "bank.csv", "--label", "y", "--nodes", 2]
    if mode == "gossip":
        train_flags += ["--share-labels-with", "shop,telco"]
    if quick:
        train_flags += ["--set", "max-rounds=1"]
    deployment.run_command("train", *flags["bank"], *train_flags)

    if not quick:
        script = f"import pandas; list(map(pandas.read_csv, {list(map(str, new_paths.values()))!r}))"
        for command, flag, value in [("predict", "--out", directory / "scores.csv"), ("evaluate", "--label", "y")]:
            ours = deployment.run_command(command, *flags["bank"], "--data", new_paths["bank"], flag, value)
            reference = Measurement(measure_seconds(lambda: subprocess.run([sys.executable, "-c", script], check=True)))
            yield BenchmarkRow(f"{mode}, `{command}`, {new_count:,} rows", ours, "reading the files", reference)

    deployment.start_service(*flags["bank"])
    request_count = 5 if quick else 500
    yield BenchmarkRow.from_goal(f"{mode}, one row", deployment.measure_latency(rows, request_count), _ROW_GOAL_SECONDS)
    ours = deployment.measure_latency(rows, request_count // 5, explain=True)
    yield BenchmarkRow(f"{mode}, one row, explained", ours, "the aim", Measurement(_ROW_GOAL_SECONDS))
    ours = deployment.measure_latency(rows, request_count // 50 + 1, batch_size=1000)
    yield BenchmarkRow.from_goal(f"{mode}, 1,000 rows", ours, goal_seconds=1)

    initial_count = 32 if quick else 5000
    sustained_count = 32 if quick else 100_000
    initial = deployment.measure_throughput(rows, initial_count)
    sustained = deployment.measure_throughput(rows, sustained_count)
    case = f"{mode}, each of {sustained_count:,} rows from {_CLIENT_COUNT} clients"
    yield BenchmarkRow(case, sustained, f"the {initial_count:,} before", initial)
    if not quick:
        ours = _time_reload(deployment, new_paths["shop"])
        yield BenchmarkRow(f"{mode}, a new file of {new_count:,} rows", ours, "the deadline", Measurement(5.0))


def _time_reload(deployment: _Deployment, path: Path) -> Measurement:
    """Delete the last row of a node's prediction data, and time until the service is ready again."""
    start_time = time.perf_counter()
    path.write_text(path.read_text().rsplit("\n", 2)[0] + "\n")
    deployment.group.wait_until(lambda: not deployment.is_ready(), "serve")
    deployment.group.wait_until(deployment.is_ready, "serve")
    return Measurement(time.perf_counter() - start_time)


def _write_party_tables(directory: Path, train_count: int, new_count: int) -> JsonRows:
    """Write NAME.csv and NAME-new.csv for each party, and return up to 20,000 of the bank's new rows."""
    import pandas as pd

    data = generate_table(train_count, 60, new_count)
    for x, y, suffix in ((data.x_train, data.y_train, ""), (data.x_test, data.y_test, "-new")):
        for name, values in zip(_PARTIES, np.split(x, 3, axis=1), strict=True):
            table = pd.DataFrame(values.round(3)).add_prefix("x").rename_axis("id")
            for column in table.columns[:4]:
                table[column] = "kind " + (table[column] // 2).astype(int).astype(str)
            table["x4"] = np.datetime64("2020-01-01") + (30 * values[:, 4]).astype("timedelta64[D]")
            if name == "bank":
                table["y"] = y
            table.to_csv(directory / f"{name}{suffix}.csv")
    return pd.read_csv(directory / "bank-new.csv", nrows=20_000).drop(columns="y").to_dict("records")


def _measure_onoc(deployment: _Deployment, quick: bool) -> Iterator[BenchmarkRow]:
    from PIL import Image

    x, y, probes, _ = generate_images(60 if quick else 3000, 28, test_count=100, class_count=3)
    node_count = 1 if quick else 3
    for index in range(node_count):
        name = f"node-{index}"
        store = deployment.group.home_directory / name
        row_mask = y % node_count == index
        np.savez(f"{store}.npz", x=x[row_mask], y=y[row_mask])
        deployment.start_node(name, "--name", name, "--store", store, "--data", f"{store}.npz")
    rows = []
    for probe in probes:
        png = io.BytesIO()
        Image.fromarray(probe).save(png, "PNG")
        rows.append({"image": base64.b64encode(png.getvalue()).decode()})
    deployment.start_service("--nodes", node_count, "--timeout", 600, "--open-probes")
    ours = deployment.measure_latency(rows, 2 if quick else 200)
    case = f"ON-OC, {'one node' if quick else 'three nodes'}, one open image"
    yield BenchmarkRow(case, ours, "DMLP's aim", Measurement(_ROW_GOAL_SECONDS))
    batch_size = 10 if quick else 1000
    ours = deployment.measure_latency(rows, 3, batch_size)
    yield BenchmarkRow(f"ON-OC, {batch_size:,} images", ours, "DMLP's aim", Measurement(batch_size / 1000))


SERVICE = BenchmarkGroup(
    "The service",
    _measure_service,
    "Medians, on loopback, with the client on the same cores. DMLP has three parties, each with 15 numeric "
    "columns, four categorical ones and a date. MB is the sum over all processes.",
)
