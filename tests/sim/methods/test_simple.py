"""Custom methods, which are referred to as module:name."""

import json
import sys
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

from flower_base.errors import UserError
from flower_base.transport.local import run_local_job
from sim.cli import app
from sim.compare.plan import ComparisonOptions
from sim.compare.runner import run_comparison
from sim.methods.simple import simple_method
from sim.run import run
from sim.spec import RunSpec
from tests.sim.methods.support import create_stateless_handlers
from tests.support import read_code_blocks

(MANUAL_EXAMPLE,) = (block for block in read_code_blocks("docs/compare.md", "py") if "simple_method" in block)
# The capital letters check that a custom method's name keeps its case.
TUNABLE_METHOD_NAME = "Tunable_method:One_column"
TUNABLE_METHOD_SOURCE = """
from sim.methods.features import FeatureConfig
from sim.methods.simple import simple_method
from Tunable_constants import SIGN

class Config(FeatureConfig):
    column_index: int = 0

def node(party, request):
    x = party.x_test.to_numpy()[:, party.config.column_index]
    return {"x": SIGN * (x - x.mean()) / x.std()}

def server(task):
    (reply,) = yield [{}, None]
    task.validation = abs(task.config.column_index - 1)
    return reply["x"][:, None] * [0, 1]

candidates = [{"column_index": index} for index in range(3)]
One_column = simple_method("One", "A column", server, node, Config, candidates, by_column=True)
"""


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    yield
    for path in tmp_path.glob("*.py"):
        sys.modules.pop(path.stem, None)


def compare_methods(methods, **options):
    options = ComparisonOptions.parse({"data": "breast-cancer", "methods": methods, "nodes": 2, "seeds": 1, **options})
    return run_comparison(options, Path("out"), lambda _: None).method_results


def compare_tunable_method(**options):
    (result,) = compare_methods([TUNABLE_METHOD_NAME], split="column", **options)
    return result


def test_manual_example_gives_same_result_in_compare_and_run():
    Path("mine.py").write_text(MANUAL_EXAMPLE)
    _, result = compare_methods(["onoc", "mine:medians"], split="iid", settings={"waves": 10})
    assert result.title == "Median of means"
    assert result.get_mean_score("auc") > 0.95

    command = "run mine:medians --data breast-cancer --split iid --nodes 2 --set waves=10 --json"
    summary = json.loads(CliRunner().invoke(app, command.split()).stdout)
    assert summary["auc"] == result.get_mean_score("auc")
    assert summary["bytes_up"] == result.get_median_cost("bytes_up")


class TestTunableMethod:
    @pytest.fixture(autouse=True)
    def source_files(self, working_directory):
        Path("Tunable_method.py").write_text(TUNABLE_METHOD_SOURCE)
        Path("Tunable_constants.py").write_text("SIGN = +1")

    def test_tuning_selects_lowest_validation_loss(self):
        assert compare_tunable_method().tuned_settings == {"column-index": 1}

    def test_custom_setting_can_be_overridden(self):
        result = compare_tunable_method(settings={f"{TUNABLE_METHOD_NAME}.column_index": 2})
        assert result.trials[0].settings["column-index"] == 2

    def test_cached_runs_are_reused_until_imported_module_changes(self):
        original = compare_tunable_method()
        assert compare_tunable_method().trials == original.trials  # This includes the durations.
        Path("Tunable_constants.py").write_text("SIGN = -1")
        expected_auc = 1 - original.get_mean_score("auc")
        assert compare_tunable_method().get_mean_score("auc") == pytest.approx(expected_auc, abs=0.01)


@pytest.mark.parametrize(
    ("old_code", "new_code", "message"),
    [
        ("medians =", "other =", "mine:medians was not found"),
        ("import numpy", "import absent_package", "line 1 of mine.py: ModuleNotFoundError"),
        ("as np", "as", "SyntaxError.*mine.py, line 1"),
        ("medians = ", "medians = node\n", "is a function, not a method"),
        ("yield {}", "[]", "must be a generator function"),
        ("yield {}", "yield [{}]", "must yield 2 requests, one per node, not 1"),
        ("party.features[:]", "1 / 0", "Node 0 failed at line 7 of mine.py: ZeroDivisionError"),
        ('"classes": classes', '"classes": "all"', "dict of numbers"),
        ("r[key]", "r[0]", r"The server failed at line \d+ of mine.py: KeyError"),
        ("return task.features @", "return ", r"must return an array of shape \(142, 2\)"),
        ("server, node)", "server, node, by_column=True)", "--split column"),
    ],
)
def test_error_in_custom_method_is_reported(old_code, new_code, message):
    Path("mine.py").write_text(MANUAL_EXAMPLE.replace(old_code, new_code))
    with pytest.raises(UserError, match=message):
        compare_methods(["mine:medians"], settings={"waves": 0})


def test_party_state_survives_new_processes_and_repeated_requests():
    last_replies = []

    def node(party, request):
        party.state["total"] = party.state.get("total", 0) + request["increment"]
        return {"total": party.state["total"], "row_count": len(party.x)}

    def server(task):
        for increment in (1, 2, 3):
            last_replies[:] = yield {"increment": increment}
        return np.zeros((len(task.x_test), 10))

    spec = RunSpec(nodes=2)
    method = simple_method("Counter", "A count", server, node)

    outcome = run_local_job(method.create_job_spec(spec), create_stateless_handlers(method, spec))

    assert [reply["total"].item() for reply in last_replies] == [6, 6]
    assert sum(reply["row_count"] for reply in last_replies) == len(spec.load_dataset().y_train)
    assert outcome.rounds == 3


def test_grpc_matches_local_transport():
    Path("mine.py").write_text(MANUAL_EXAMPLE)
    spec = RunSpec(method="mine:medians", dataset="breast-cancer", nodes=1, settings={"waves": 4})
    outcome = run(spec.model_copy(update={"link": "grpc"})).outcome
    np.testing.assert_allclose(outcome.probabilities, run(spec).outcome.probabilities, atol=1e-5)
