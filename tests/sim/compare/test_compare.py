import inspect
import json
import signal
from annotationlib import Format

import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

from flower_base.errors import UserError
from sim.cli import app
from sim.compare import compare, figures
from sim.compare.plan import ComparisonOptions, create_plan, list_variants
from sim.compare.runner import run_comparison
from sim.partitions import partition_dataset
from sim.registry import METHODS
from sim.spec import RunSpec
from tests.support import open_browser_page

# Class names that must be escaped in HTML, LaTeX, Markdown and CSV.
CLASSES = ["<img src=x onerror=alert(1)>", "$\\frac$ & co", "=cmd|x"]


def write_table(path, labels=CLASSES, seed=0):
    rng = np.random.default_rng(seed)
    class_indices = np.arange(180) % len(labels)
    frame = pd.DataFrame(rng.normal(size=(180, 4)) + 1.5 * class_indices[:, None]).add_prefix("x")
    frame["shop"] = rng.choice(["north", "south"], 180)
    frame["label"] = np.array(labels)[class_indices]
    frame.to_csv(path, index=False)
    return path


def run_without_report(data, output_directory, on_progress=lambda _: None, **options):
    options = ComparisonOptions.parse({"data": data, **options})
    return run_comparison(options, output_directory, on_progress).method_results


def get_cached_run_times(output_directory):
    return {path.name: path.stat().st_mtime_ns for path in (output_directory / "runs").iterdir()}


def read_text(path):
    return path.read_text(encoding="utf-8")


class TestColumnSplit:
    @pytest.fixture(scope="class")
    @classmethod
    def directory(cls, tmp_path_factory):
        return tmp_path_factory.mktemp("columns")

    @pytest.fixture(scope="class", autouse=True)
    @classmethod
    def comparison(cls, directory):
        return compare(write_table(directory / "<b>shop.csv"), directory, split="column", nodes=2, quick=True)

    @pytest.fixture
    def runs(self, directory):
        return pd.read_csv(directory / "runs.csv", index_col="method")

    def test_every_method_runs(self, runs):
        assert list(runs.index) == list(list_variants(by_column=True))
        assert (runs.loc[["dmlp", "dmlp-blind", "mlp", "forest", "xgboost"], "accuracy"] > 2 / 3).all()

    def test_no_gossip_receives_fewer_bytes_than_dmlp(self, runs):
        assert runs.loc["no-gossip", "bytes_down"] < runs.loc["dmlp", "bytes_down"]

    def test_every_method_is_scored_on_all_test_rows(self, comparison):
        assert {np.sum(result.trials[0].confusion_matrix) for result in comparison.method_results} == {45}

    def test_history_has_cumulative_bytes_by_round(self, directory, runs):
        history = pd.read_csv(directory / "history.csv").query("method == 'fedavg'")
        assert history["round"].tolist() == [1, 2, 3, 4, 5]
        assert history["bytes"].iloc[-1] == runs.loc["fedavg", ["bytes_up", "bytes_down"]].sum()

    def test_markdown_table_matches_runs(self, directory, runs):
        assert f"| DMLP | {runs.loc['dmlp', 'accuracy']:.2%} |" in read_text(directory / "results.md")

    def test_latex_table_escapes_file_name(self, directory):
        assert r"\textless{}b\textgreater{}shop" in read_text(directory / "results.tex")

    def test_config_records_versions(self, directory):
        assert "flwr" in json.loads(read_text(directory / "config.json"))["versions"]

    def test_accuracies_share_a_scale_and_losses_do_not(self, comparison):
        all_axes = [figure.axes[0] for _, figure in figures.plot_learning_curves(comparison.successful_results)]
        accuracy_limits = [axes.get_ylim() for axes in all_axes if "accuracy" in axes.get_ylabel()]
        loss_limits = [axes.get_ylim() for axes in all_axes if "loss" in axes.get_ylabel()]
        assert len(accuracy_limits) > 1
        assert len(set(accuracy_limits)) == 1
        assert len(set(loss_limits)) > 1

    @pytest.mark.parametrize("width", [1280, 360])
    def test_report_renders_offline_within_viewport(self, directory, width):
        url = (directory / "report.html").as_uri()
        with open_browser_page(width, offline=True) as (page, requests):
            page.goto(url)
            assert requests == [url]
            assert page.evaluate("document.documentElement.scrollWidth") <= width
            images = page.evaluate("[...document.images].map(image => [image.naturalWidth, image.width, image.alt])")
            assert len(images) >= 2 + 7 + 9  # Overview figures, learning curves and confusion matrices.
            assert all(natural > 0 and 250 <= displayed <= width and alt for natural, displayed, alt in images)
            assert page.locator("h1").inner_text().startswith("Comparison: <b>shop.csv")
            recall_table = page.get_by_role("region", name="Recall by class")
            assert recall_table.locator("td:first-child").all_inner_texts() == sorted(CLASSES)
            partition_table = page.get_by_role("region", name="Split column, 2 nodes", exact=True)
            columns = ", ".join(partition_table.locator("td:last-child").all_inner_texts()).split(", ")
            assert sorted(columns) == ["shop", "x0", "x1", "x2", "x3"]
            last_header = page.get_by_role("columnheader", name="Seconds")
            last_header.scroll_into_view_if_needed()
            assert last_header.bounding_box()["x"] < width - 40


class TestRowSplitSweepCommand:
    @pytest.fixture(scope="class")
    @classmethod
    def directory(cls, tmp_path_factory):
        return tmp_path_factory.mktemp("rows")

    @pytest.fixture(scope="class", autouse=True)
    @classmethod
    def runs(cls, directory):
        flags = ["--data", "digits", "--nodes", "3", "--sweep", "split=class,dirichlet:0.2"]
        flags += ["--set", "angles=2", "--set", "kept-from=5", "--set", "max-rounds=3", "--quick"]
        result = CliRunner().invoke(app, ["compare", *flags, "--json", "--out", str(directory)])
        assert result.exit_code == 0, result.output
        return pd.DataFrame(json.loads(result.stdout)["runs"]).set_index(["split", "method"])

    @pytest.mark.parametrize("split", ["class", "dirichlet:0.2"])
    def test_every_method_runs(self, runs, split):
        assert list(runs.loc[split].index) == [
            name for name in list_variants(by_column=False) if name not in ("dp-fedavg", "dp-gd")
        ]

    def test_fedavg_is_least_accurate_under_label_skew(self, runs):
        accuracy = runs.loc["class", "accuracy"]
        assert accuracy[["onoc", "fedavg-head", "ridge-head", "pooled"]].min() > accuracy["fedavg"]

    def test_splits_share_pooled_search_and_refit(self, directory):
        assert sum(name.startswith("pooled") for name in get_cached_run_times(directory)) == 2

    def test_sweep_table_has_one_column_per_split(self, directory, runs):
        table = read_text(directory / "sweep.md")
        assert "| Method | class | dirichlet:0.2 |" in table
        assert "| Ridge head | {:.2%} | {:.2%} |".format(*runs.xs("ridge-head", level="method")["accuracy"]) in table

    def test_note_names_encoder(self, directory):
        expected = "scattering (28 px, J=2, L=2, colour coarse), for ON-OC; FedAvg, linear head;"
        assert expected in read_text(directory / "sweep.md")

    def test_skipped_classes_are_listed(self, directory):
        dataset = RunSpec(max_rows=300).load_dataset()
        partitions = partition_dataset(dataset, "dirichlet:0.2", 3)
        counts = np.array([np.bincount(dataset.y_train[rows], minlength=10) for rows in partitions])
        is_too_small = (counts > 0) & (counts < 5)
        table = read_text(directory / "left-out.md")
        assert f"| ON-OC | dirichlet:0.2 | 0 | {counts[is_too_small].sum()} |" in table
        for node_index, label in np.argwhere(is_too_small):
            assert f"class {label} at node {node_index} ({counts[node_index, label]})" in table

    def test_report_shows_partition(self, directory):
        assert "Split dirichlet:0.2, 3 nodes." in read_text(directory / "report.html")


class TestPrivateComparison:
    @pytest.fixture(scope="class")
    @classmethod
    def comparison(cls, tmp_path_factory):
        directory = tmp_path_factory.mktemp("private")
        options = ComparisonOptions(
            data=write_table(directory / "data.csv"),
            methods=("dp-fedavg", "dp-gd", "class-means"),
            settings={"epsilon": 2, "dp-gd.delta": 1e-6},
            quick=True,
        )
        return run_comparison(options, directory, lambda _: None)

    def test_method_without_guarantee_is_marked(self, comparison):
        titles = [row[0] for row in comparison.table().rows]
        assert titles == ["FedAvg with Flower's DP", "DP gradient descent", "Class means (not private)"]

    def test_privacy_table_lists_each_budget_and_trusted_party(self, comparison):
        assert [row[:4] for row in comparison.create_privacy_table().rows] == [
            ["FedAvg with Flower's DP", "2", "1e-05", "The server, which adds the noise"],
            ["DP gradient descent", "2", "1e-06", "No one"],
        ]

    def test_note_states_budget(self, comparison):
        assert "Private at epsilon=2, delta=1e-06: DP gradient descent." in comparison.table().note

    def test_reported_gradient_descent_run_has_no_validation_round(self, comparison):
        (trial,) = comparison.method_results[1].trials
        assert trial.settings["validation-fraction"] == 0
        assert trial.validation_loss is None


def test_epsilon_selects_private_methods_by_default():
    entries = create_plan(ComparisonOptions(data="digits", sweep={"epsilon": ["1"]}))
    assert {entry.name: entry.privacy_budget for entry in entries} == dict.fromkeys(
        ["onoc", "dp-fedavg", "dp-gd"], (1, 1e-5)
    )


def test_epsilon_does_not_reach_paper_preset():
    options = ComparisonOptions(data="digits", methods=("onoc", "onoc-paper"), settings={"epsilon": 1})
    _, paper = create_plan(options)
    assert paper.variant.title == "ON-OC, paper (not private)"
    assert "epsilon" not in paper.spec.settings


def test_tuning_ignores_test_labels(tmp_path):
    train_path = write_table(tmp_path / "train.csv")

    def run_with_test_labels(labels):
        test_path = write_table(tmp_path / "test.csv", labels, seed=1)
        options = {"split": "iid", "nodes": 2, "settings": {"max-rounds": 1}, "seeds": 2}
        return run_without_report(
            train_path, tmp_path, methods=["fedavg", "ridge-head"], test_data=test_path, **options
        )

    correct_results = run_with_test_labels(CLASSES)
    permuted_results = run_with_test_labels(CLASSES[::-1])
    for correct, permuted in zip(correct_results, permuted_results, strict=True):
        assert correct.tuned_settings == permuted.tuned_settings
        assert correct.get_mean_score("accuracy") > 0.6 > permuted.get_mean_score("accuracy")
    _, ridge_head = correct_results
    assert set(ridge_head.tuned_settings) == {"kernel-width", "ridge", "validation-fraction"}
    assert ridge_head.get_median_cost("rounds") == 1
    # Each method has three candidates. FedAvg reuses its best one for seed 0, and the ridge head refits both seeds.
    assert len(get_cached_run_times(tmp_path)) == 2 * ((3 + 1) + (3 + 2))


def run_pooled_baseline(directory, compute_labels, **options):
    x = np.random.default_rng(0).normal(size=(400, 30))
    np.savez(directory / "data.npz", x=x, y=compute_labels(x))
    options |= {"split": "iid", "methods": ["pooled"], "seeds": 1, "settings": {"max-rounds": 1}}
    (result,) = run_without_report(directory / "data.npz", directory, **options)
    return result


def test_pooled_selects_trees_for_step_function(tmp_path):
    result = run_pooled_baseline(tmp_path, lambda x: np.abs(x[:, 0]) > 0.7)
    assert result.tuned_settings["learner"] in ("forest", "boosting")
    assert result.get_mean_score("auc") > 0.95


def test_pooled_selects_kernel_for_linear_function(tmp_path):
    result = run_pooled_baseline(tmp_path, lambda x: x.sum(axis=1) * 10 + 1000)
    assert result.tuned_settings["learner"] == "kernel"
    assert result.get_mean_score("rmse") < 5


def test_pooled_uses_custom_network(tmp_path, monkeypatch):
    source = "from torch import nn\nbuild = lambda shape, outputs: nn.Linear(*shape, outputs)\n"
    (tmp_path / "linear_net.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    result = run_pooled_baseline(tmp_path, lambda x: np.abs(x[:, 0]) > 0.7, model="linear_net:build")
    assert list(result.tuned_settings) == ["learning-rate"]
    assert result.get_mean_score("auc") < 0.75  # The classes are not linearly separable.


def test_interrupted_comparison_resumes_from_completed_runs(tmp_path):
    path = write_table(tmp_path / "data.csv")
    options = {"split": "column", "nodes": 2, "methods": ["forest", "dmlp"], "quick": True}

    def interrupt_second_round(event):
        if event.activity == "Training" and event.progress[0] == 2:
            signal.raise_signal(signal.SIGINT)

    with pytest.raises(KeyboardInterrupt):
        run_without_report(path, tmp_path, interrupt_second_round, **options)
    completed_runs = get_cached_run_times(tmp_path)
    assert [name.split("-")[0] for name in completed_runs] == ["forest"]
    run_without_report(path, tmp_path, **options)
    assert len(get_cached_run_times(tmp_path)) == 2
    assert completed_runs.items() <= get_cached_run_times(tmp_path).items()


def test_changed_data_invalidates_cached_runs(tmp_path):
    options = {"split": "column", "nodes": 2, "methods": ["forest", "dmlp"], "quick": True}
    for seed in (0, 5):
        run_without_report(write_table(tmp_path / "data.csv", seed=seed), tmp_path, **options)
    assert len(get_cached_run_times(tmp_path)) == 4


def test_setting_applies_to_methods_that_have_it_and_is_not_tuned():
    options = ComparisonOptions(
        data="breast-cancer",
        split="column",
        methods=("dmlp", "fedavg", "forest"),
        settings={"fedavg.learning_rate": 0.5, "max-rounds": 7},
        sweep={"nodes": ["2", "3"], "topology": ["ring", "star"]},
    )
    entries = create_plan(options)
    assert len(entries) == 12
    dmlp, fedavg, forest = entries[-3:]
    assert dmlp.spec.nodes == 3
    assert dmlp.spec.settings == {"max-rounds": 7, "topology": "star"}
    assert fedavg.spec.settings == {"max-rounds": 7, "learning-rate": 0.5}
    assert fedavg.candidates == [{}]
    assert forest.spec.settings == {}
    assert len(forest.candidates) == 3


@pytest.mark.parametrize(
    ("data", "settings", "expected"),
    [
        ("digits", {}, {"v1", "none"}),
        ("digits", {"whitening": "v1"}, {None}),
        ("digits", {"angles": 4}, {None}),
        ("breast-cancer", {}, {None}),
    ],
)
def test_baselines_on_whitened_features_try_both_encodings(data, settings, expected):
    baselines = ("fedavg-head", "class-means", "ridge-head", "dp-fedavg", "dp-gd", "pooled")
    entries = create_plan(ComparisonOptions(data=data, methods=("onoc", *baselines), settings=settings))
    encodings = {entry.name: {candidate.get("whitening") for candidate in entry.candidates} for entry in entries}
    assert encodings == {"onoc": {None}} | dict.fromkeys(baselines, expected)


def test_compare_has_a_parameter_for_every_option():
    parameters = inspect.signature(compare, annotation_format=Format.STRING).parameters
    assert set(ComparisonOptions.model_fields) == set(parameters) - {"out", "on_stage"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"methods": ["dmlp"]}, "--split column takes"),
        ({"settings": {"max-round": 2}}, "Did you mean `max-rounds`"),
        ({"settings": {"split.max-rounds": 2}}, "names no method"),
        ({"sweep": {"max-rounds": [5, "many"]}}, "max-rounds='many'"),
        ({"sweep": {"split": ["iid", "column"]}}, "Compare them separately"),
        ({"sweep": {"nodes": []}}, "`nodes` has no values"),
        ({"split": "dirichlet"}, "positive number"),
        ({"model": "absent:build"}, "was not found"),
        ({"seeds": 0}, "seeds=0"),
        ({"settings": {"epsilon": 0}}, "epsilon=0"),
        ({"settings": {"epsilon": 3}, "split": "column"}, "No method of the column split has differential privacy"),
    ],
)
def test_invalid_option_is_rejected_before_any_run(tmp_path, options, message):
    with pytest.raises(UserError, match=message):
        compare("digits", tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


def test_failed_method_is_reported_and_others_continue(tmp_path):
    x = np.random.default_rng(0).normal(size=(200, 4))
    np.savez(tmp_path / "regression.npz", x=x, y=100 + 10 * x[:, 0])
    flags = ["--data", str(tmp_path / "regression.npz"), "--split", "iid", "--methods", "onoc,pooled"]
    result = CliRunner().invoke(app, ["compare", *flags, "--quick", "--out", str(tmp_path)])
    assert "onoc did not run" in str(result.exception)
    assert "Did not run" in read_text(tmp_path / "methods.md")
    assert pd.read_csv(tmp_path / "runs.csv")["rmse"].item() < 5


def test_registered_baseline_is_compared(tmp_path, monkeypatch):
    (tmp_path / "narrow_split.py").write_text(
        "from dataclasses import replace\n"
        "from sim.method import MethodMetadata, MethodVariant\n"
        "from sim.methods.split import METHOD as SPLIT, SplitConfig\n"
        "variant = MethodVariant('Narrow', 'One value per row', SplitConfig, {'embedding': 1})\n"
        "METHOD = replace(SPLIT, metadata=MethodMetadata('Narrow', SplitConfig, {}, {'narrow': variant}))\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(METHODS, "narrow", ("narrow_split:METHOD", "breast-cancer"))
    options = {"split": "column", "methods": ["narrow", "split"], "quick": True}
    narrow, default = run_without_report("breast-cancer", tmp_path, **options)
    assert narrow.entry.spec.method == "narrow"
    assert narrow.get_median_cost("bytes_up") < default.get_median_cost("bytes_up") / 2
