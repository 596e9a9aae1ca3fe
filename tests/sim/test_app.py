"""The root Flower app under a plain `flwr run`, and the `flower-sim run` command."""

import json
import re

import pandas as pd
import pytest

from sim.reference import render_settings_page, replace_run_config
from sim.transports.flwr_run import start_superlink
from sim.transports.processes import open_process_group
from tests.support import ROOT, run_command


@pytest.mark.ray
class TestFlwrRun:
    @pytest.fixture(scope="class")
    @classmethod
    def run_app(cls):
        """A function that runs the app on a shared SuperLink, and returns its log."""
        with open_process_group() as group:
            start_superlink(group, "--simulation")
            yield lambda *options: run_command(group, "flwr", "run", ".", "--stream", *options, cwd=ROOT).stdout

    def test_default_run_config_trains_onoc(self, run_app):
        log = run_app()
        accuracy_match = re.search(r"onoc +digits +2 +([\d.]+)%", log)
        assert accuracy_match, log
        assert float(accuracy_match[1]) > 95

    def test_run_config_selects_method_and_settings(self, run_app):
        run_config = 'method="dmlp" preset="paper" max-rounds=5'
        federation_config = "num-supernodes=3 client-resources-num-cpus=1 init-args-num-cpus=1"
        log = run_app("--run-config", run_config, "--federation-config", federation_config)
        assert re.search(r"dmlp \(paper\) +breast-cancer +3 .* 5 ", log), log

    def test_node_count_mismatch_is_reported_without_traceback(self, run_app):
        log = run_app("--run-config", "nodes=10")
        assert "num-supernodes=10" in log
        assert "Traceback" not in log


def test_run_prints_json_and_saves_predictions(group, tmp_path):
    summary = json.loads(run_command(group, "flower-sim", "run", "dmlp", "--json", "--out", tmp_path).stdout)
    assert {"preset", "auc", "rounds", "seconds", "bytes_up", "bytes_down"} <= set(summary)
    predictions = pd.read_csv(tmp_path / "predictions.csv")
    assert (predictions["prediction"] == predictions["label"]).mean() == summary["accuracy"] > 0.9
    assert pd.read_csv(tmp_path / "history.csv")["bytes"].is_monotonic_increasing


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("dmlp --set patients=3", "Did you mean `patience`"),
        ("dmlp-blind --preset paper", ": preset"),
        ("dmlp --nodes 1", "at least 2 nodes"),
        ("dmlp --nodes 3 --set topology=0-1", "disconnected"),
        ("onoc --data minst", "Did you mean mnist"),
        ("fedsgd", "'onoc', 'dmlp', 'dmlp-blind', 'fedavg'"),
    ],
)
def test_run_reports_invalid_arguments_without_traceback(group, arguments, message):
    process = run_command(group, "flower-sim", "run", *arguments.split(), "--link", "simulation", expected_status=1)
    assert message in process.stderr
    assert "Traceback" not in process.stderr
    assert not process.stdout


def test_run_config_is_up_to_date():
    pyproject = (ROOT / "pyproject.toml").read_text()
    assert pyproject == replace_run_config(pyproject), "Run: python -m sim.reference"


def test_settings_page_is_up_to_date():
    assert (ROOT / "docs/settings.md").read_text() == render_settings_page(), "Run: python -m sim.reference"
