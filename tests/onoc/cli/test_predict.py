"""`flower-onoc predict`, with nodes in separate processes."""

import csv
import json
import signal

import numpy as np
import pytest

from flower_base.cli.options import ServerOptions
from flower_base.errors import UserError
from flower_base.protocol.serialization import has_type
from flower_base.storage.store import Store
from flower_base.transport.endpoint import Endpoint
from flower_base.transport.grpc_client import run_client
from flower_onoc.cli.options import QueryOptions
from flower_onoc.cli.server_commands import predict_command
from flower_onoc.messages import PlaintextQueryRequest
from sim.transports.processes import find_free_port
from tests.onoc.cli.support import create_blob_table, fit_table, save_images
from tests.onoc.federation import create_runtime, generate_blobs, load_digit_images, run_job
from tests.support import TIMEOUT_SECONDS, override_options, read_tutorial_commands, run_command, wait_until

ONOC = "flower-onoc"
FORMULA_LABEL = "=cmd"
ESCAPED_FORMULA_LABEL = "'=cmd"


@pytest.fixture
def address():
    return f"127.0.0.1:{find_free_port()}"


def read_csv_rows(path):
    with path.open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


def test_new_node_joins_over_tls_without_retraining_others(group, tls, tmp_path):
    address = f"localhost:{find_free_port()}"
    output_path = tmp_path / "out.csv"
    diseases = ["flu", "gout", "pox"]
    for digit, disease in enumerate(diseases):
        save_images(tmp_path / disease, load_digit_images(digit, slice(0, 120, 4)))
        save_images(tmp_path / "probes", load_digit_images(digit, slice(1, 120, 12)), prefix=f"{disease}-")

    def start_node(name, *options):
        transport = "--server", address, "--tls-ca", tls.ca
        group.start(name, ONOC, "node", "--name", name, "--store", tmp_path / name, *transport, *options)

    def predict(nodes, *options, expected_status=0):
        transport = "--listen", address, "--tls-cert", tls.cert, "--tls-key", tls.key
        job = "--nodes", nodes, "--probes", tmp_path / "probes", "--out", output_path
        return run_command(group, ONOC, "predict", *transport, *job, *options, expected_status=expected_status)

    def read_stored_records(node_name):
        records = Store(tmp_path / node_name).serialized_records
        return {name: data for name, data in records.items() if name != "budget-probes"}

    def run_json_command(command):
        return json.loads(run_command(group, ONOC, command, "--store", tmp_path / "north", "--json").stdout)

    # Two nodes predict their classes, and reject the third. One of them no longer has its training data.
    run_command(group, ONOC, "fit", "--data", tmp_path / "flu", "--store", tmp_path / "north")
    (tmp_path / "flu").rename(tmp_path / "archived")
    start_node("north")
    start_node("south", "--data", tmp_path / "gout")
    predict("north,south", "--reject", 0.1, "--timeout", TIMEOUT_SECONDS)
    rows = read_csv_rows(output_path)
    assert list(rows[0])[:4] == ["id", "prediction", "error_flu", "error_gout"]
    assert len(rows) == 30
    assert np.mean([row["prediction"] == row["id"].split("-")[0].replace("pox", "unknown") for row in rows]) > 0.8
    expected_records = {name: read_stored_records(name) for name in ("north", "south")}

    # A job that requires the third node before it has started fails, and leaves the output unchanged.
    assert "east" in predict("north,south,east", "--timeout", 0, expected_status=1).stderr
    assert read_csv_rows(output_path) == rows

    start_node("east", "--data", tmp_path / "pox")
    summary = json.loads(predict(3, "--json", "--timeout", TIMEOUT_SECONDS).stdout)
    assert summary["classes"] == diseases
    assert summary["probes"] == 30
    assert sum(row["id"].startswith(row["prediction"]) for row in read_csv_rows(output_path)) >= 29
    assert {name: read_stored_records(name) for name in ("north", "south")} == expected_records

    # The audit log attributes both predictions to the only model.
    (model,) = run_json_command("models")
    queries = [entry for entry in run_json_command("log") if entry["message"] == "Codes"]
    assert [(entry["rows"], entry["model"]) for entry in queries] == [(30, model["id"])] * 2


def test_output_preserves_ids_and_escapes_formula_label(group, address, tmp_path):
    table_path = tmp_path / "rows.csv"
    output_path = tmp_path / "out.csv"
    ids = [f"{index:03}" for index in range(80)]
    create_blob_table(FORMULA_LABEL, "b").assign(code=ids).to_csv(table_path, index=False)
    fit_table(table_path, tmp_path / "store", drop=["code"])
    group.start("a", ONOC, "node", "--name", "a", "--store", tmp_path / "store", "--server", address)
    options = "--probes", table_path, "--id", "code", "--calibrate", table_path, "--label", "kind", "--out", output_path
    run_command(group, ONOC, "predict", "--listen", address, "--nodes", 1, "--open-probes", *options)
    rows = read_csv_rows(output_path)
    assert [row["id"] for row in rows] == ids
    assert [row["prediction"] for row in rows] == [ESCAPED_FORMULA_LABEL] * 40 + ["b"] * 40


def test_output_cannot_overwrite_probes(address, tmp_path):
    table_path = tmp_path / "rows.csv"
    create_blob_table("a", "b").to_csv(table_path, index=False)
    with pytest.raises(UserError, match="would replace"):
        predict_command(ServerOptions(address=address), table_path, table_path, QueryOptions(nodes="1"))


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGKILL])
def test_terminated_prediction_leaves_no_rows_on_disk(group, address, tmp_path, signal_number):
    output_directory = tmp_path / "output"
    output_directory.mkdir()
    np.save(tmp_path / "probes.npy", generate_blobs(0, 6000))
    runtime = create_runtime("a", generate_blobs(0), 0)
    run_job([runtime])
    query_count = 0

    def terminate_server_on_second_batch(request):
        nonlocal query_count
        query_count += has_type(request, PlaintextQueryRequest)
        if query_count == 2:
            server.send_signal(signal_number)
            server.wait()
        return runtime(request)

    options = "--nodes", 1, "--probes", tmp_path / "probes.npy", "--out", output_directory / "out.csv", "--open-probes"
    server = group.start("server", ONOC, "predict", "--listen", address, *options, TMPDIR=str(output_directory))
    wait_until(lambda: "Listening" in group.read_log("server"))
    with pytest.raises(UserError, match="Waiting for a server"):
        run_client(terminate_server_on_second_batch, Endpoint(address), timeout=0.5)
    assert query_count == 2
    assert list(output_directory.iterdir()) == []
    assert server.returncode


class TestColumnFormats:
    """A model whose training file has decimal commas, and masses in kilograms."""

    ROWS = tuple(
        f'"{dose + index / 100:.2f}",{index} kg,{label}'.replace(".", ",")
        for dose, label in ((2, "low"), (900, "high"))
        for index in range(30)
    )

    @staticmethod
    def write_table(path, rows):
        path.write_text("\n".join(["dose,mass,kind", *rows]))
        return path

    @pytest.fixture(autouse=True)
    def fit_model(self, tmp_path):
        fit_table(self.write_table(tmp_path / "training.csv", self.ROWS), tmp_path / "store")

    @pytest.fixture
    def grams_path(self, tmp_path):
        rows = [row.replace("kg", "g").replace("low", "new") for row in self.ROWS]
        return self.write_table(tmp_path / "grams.csv", rows)

    def test_added_class_with_other_unit_is_refused(self, grams_path, tmp_path):
        with pytest.raises(UserError, match="'mass' in different kinds or units"):
            fit_table(grams_path, tmp_path / "store")

    def test_probes_are_parsed_with_training_formats(self, group, address, grams_path, tmp_path):
        group.start("a", ONOC, "node", "--name", "a", "--store", tmp_path / "store", "--server", address)
        predict = ONOC, "predict", "--listen", address, "--nodes", 1, "--out", tmp_path / "out.csv"
        result = run_command(group, *predict, "--probes", grams_path, expected_status=1)
        assert "pass --open-probes" in result.stderr

        ambiguous_path = self.write_table(tmp_path / "ambiguous.csv", ['"2,250",5 kg,01/02/2024'])
        run_command(group, *predict, "--open-probes", "--probes", ambiguous_path, "--drop", "kind")
        assert read_csv_rows(tmp_path / "out.csv")[0]["prediction"] == "low"

        result = run_command(group, *predict, "--open-probes", "--probes", grams_path, expected_status=1)
        assert "'mass' has the unit g" in result.stderr


def test_encrypted_table_tutorial(group, address, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    table = create_blob_table(FORMULA_LABEL, "b").rename(columns={"kind": "diagnosis"})
    table.to_csv("patients.csv", index=False)
    table[::3].drop(columns="diagnosis").to_csv("public.csv", index=False)
    table[::20].drop(columns="diagnosis").to_csv("new.csv", index=False)
    ((fit, node, predict),) = read_tutorial_commands("docs/hidden.md")
    run_command(group, *fit)
    group.start("north", *override_options(node, "--server", address))
    run_command(group, *override_options(predict, "--listen", address, "--nodes", "north"))
    predictions = [row["prediction"] for row in read_csv_rows(tmp_path / "diagnoses.csv")]
    assert predictions == [ESCAPED_FORMULA_LABEL] * 2 + ["b"] * 2
    assert "each hidden probe" in (tmp_path / "north-store" / "audit.jsonl").read_text()
