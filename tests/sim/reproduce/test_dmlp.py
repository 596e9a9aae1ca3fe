import shutil
from functools import partial

import pytest

from flower_base.storage.store import Record, Store
from sim.cache import RunCache
from sim.reproduce.dmlp import run_experiments
from sim.reproduce.dmlp.experiments import ExperimentRunner, run_with_curve
from sim.reproduce.dmlp.privacy import measure_gossip_leakage
from sim.run import run
from sim.spec import RunSpec


@pytest.fixture(scope="module")
def output_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("dmlp")
    run_experiments(directory, quick=True)
    return directory


@pytest.mark.parametrize("name", ["table-2", "table-3", "table-4", "the-default", "against-split-learning"])
def test_quick_run_writes_table(output_directory, name):
    assert "| breast" in (output_directory / f"{name}.md").read_text(encoding="utf-8")


def test_quick_run_writes_figure(output_directory):
    assert (output_directory / "test-score-by-round.png").read_bytes().startswith(b"\x89PNG")


def test_second_run_reads_cached_results(output_directory, tmp_path):
    shutil.copytree(output_directory / "runs", tmp_path / "runs")
    runs = Store(tmp_path / "runs")
    for name in runs.list_names("score_model-"):
        runs.save(name, Record(runs.load(name).meta | {"score": 0.123}))
    run_experiments(tmp_path, quick=True)
    assert "0.1230" in (tmp_path / "report.html").read_text(encoding="utf-8")


def test_cache_separates_functions_with_the_same_name(tmp_path):
    class First:
        def measure(spec):
            return {"score": 1}

    class Second:
        def measure(spec):
            return {"score": 2}

    runner = ExperimentRunner(RunCache(tmp_path), job_count=1)
    experiments = [partial(scope.measure, spec={"dataset": "breast-cancer"}) for scope in (First, Second)]
    assert runner.run("title", {"group": experiments}) == {"group": [{"score": 1}, {"score": 2}]}


@pytest.mark.parametrize("method", ["dmlp", "split"])
def test_recording_a_curve_does_not_change_the_run(method):
    spec = {"method": method, "nodes": 3, "settings": {"max_rounds": 15}}
    recorded = run_with_curve(spec)
    expected = run(RunSpec.parse(spec))
    assert recorded["score"] == expected.scores["auc"]
    assert recorded["validation"] == expected.outcome.validation
    assert [point["round"] for point in recorded["curve"]] == list(range(1, 16))


def test_gossip_vector_reveals_labels_unless_encrypted():
    result = measure_gossip_leakage({"dataset": "breast-cancer", "nodes": 3})
    assert result["unsealed"] > 0.98
    assert result["sealed"] == pytest.approx(0.5, abs=0.2)
