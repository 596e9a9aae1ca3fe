"""Reproduce tables 2 to 4 and figures 1 to 3 of the DMLP paper, beside its published values and the default preset."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from math import ceil
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from flower_base.evaluation.html_page import ReportFigure, ReportSection
from flower_base.evaluation.metrics import compute_auc, compute_auc_interval
from flower_base.evaluation.report_table import ReportTable
from flower_dmlp.config import DmlpConfig
from flower_dmlp.messages import StepDirective
from flower_dmlp.node.gossip.learner import GossipLearner
from flower_dmlp.node.gossip.training_set import TrainingSet
from sim.reproduce.dmlp.experiments import (
    Experiment,
    ExperimentRunner,
    Result,
    SpecFields,
    compute_mean,
    score_pooled_model,
)
from sim.spec import RunSpec

_NODE_COUNT = 10
_OVERLAP_RATIOS = (0.0, 0.2, 0.4, 0.6, 0.8, 1.0)
_TABLE_4_OVERLAP = 0.2


class PublishedAucs(NamedTuple):
    centralized: float | None = None
    distributed: float | None = None
    with_overlap: float | None = None
    forest: float | None = None
    xgboost: float | None = None


@dataclass(frozen=True)
class PaperCase:
    """A data set with the paper's settings and published results. `hidden_units` is per node."""

    name: str
    hidden_units: int
    learning_rate: float
    centralized_iterations: int
    distributed_iterations: int
    published: PublishedAucs

    def get_spec(self) -> SpecFields:
        return {"dataset": self.name, "nodes": _NODE_COUNT}


_DEXTER = PaperCase("dexter", 2, 0.5, 29, 29, PublishedAucs(0.64, 0.86, 0.81, 0.93, 0.95))
PAPER_CASES = (
    PaperCase("arcene", 5, 0.01, 299, 366, PublishedAucs(0.93, 0.92, 0.92, 0.79, 0.84)),
    _DEXTER,
    PaperCase("dorothea-balanced", 10, 0.5, 42, 56, PublishedAucs(0.91, 0.92, 0.91, 0.88, 0.89)),
    PaperCase("gisette", 20, 0.05, 156, 182, PublishedAucs(0.99, 0.99, 0.99, 0.99, 0.99)),
    PaperCase("madelon", 5, 0.1, 462, 292, PublishedAucs(0.62, 0.63, 0.63, 0.77, 0.71)),
    PaperCase("mnist-balanced", 10, 0.5, 209, 189, PublishedAucs(0.98, 0.99, 0.99, 0.99, 0.99)),
    PaperCase("ht-sensor", 2, 0.1, 149, 206, PublishedAucs(0.99, 0.99, 0.99, 1.0, 0.99)),
    PaperCase("cifar10-ship", 40, 0.1, 145, 52, PublishedAucs(0.72, 0.71, 0.71, 0.67, 0.71)),
)
QUICK_CASES = (PaperCase("breast-cancer", 5, 0.5, 20, 10, PublishedAucs()),)

CaseResults = dict[str | float, list[Result]]
"""The results of one case, by experiment name, or by overlap ratio for the distributed paper preset."""


def run_paper_experiments(runner: ExperimentRunner, cases: Sequence[PaperCase]) -> ReportSection:
    """Run all experiments of `cases`, and create their tables and figures."""
    # The largest cases start first, so that the workers finish at about the same time.
    groups = {
        (case, key): group for case in reversed(cases) for key, group in _create_experiments(runner, case).items()
    }
    results: dict[PaperCase, CaseResults] = {case: {} for case in cases}
    for (case, key), group_results in runner.run("The paper's experiments", groups).items():
        results[case][key] = group_results
    notes = [f"{case.name}: {note}" for case in cases if (note := results[case]["default"][0]["note"])]
    if _DEXTER in cases:
        notes.append(
            "dexter: with the columns that are constant in training left in, unscaled, the "
            f"centralized network's AUC is {_format_mean_and_sd(results[_DEXTER]['constant columns'])}."
        )
    figures = [
        ReportFigure.from_matplotlib("Test score by round", _plot_panels(results, _plot_score_by_round)),
        ReportFigure.from_matplotlib("Test score by overlap", _plot_panels(results, _plot_score_by_overlap)),
        ReportFigure.from_matplotlib("Weight norms by round", _plot_panels(results, _plot_weight_norms)),
    ]
    tables = _create_tables(results)
    return ReportSection("The paper's data sets", " ".join(notes), tables, figures, figure_width_rem=60)


def _create_experiments(runner: ExperimentRunner, case: PaperCase) -> dict[str | float, list[Experiment]]:
    spec = case.get_spec()
    create_runs = partial(runner.create_seeded_runs, preset="paper", learning_rate=case.learning_rate)
    # In one of the paper's iterations, a node gossips twice on average: once as initiator, and once as peer.
    create_distributed_runs = partial(
        create_runs, spec, hidden_units=case.hidden_units, max_rounds=2 * case.distributed_iterations
    )
    groups: dict[str | float, list[Experiment]] = {}
    groups["centralized"] = create_runs(
        spec | {"nodes": 1}, hidden_units=case.hidden_units * _NODE_COUNT, max_rounds=case.centralized_iterations
    )
    for overlap in _OVERLAP_RATIOS:
        runs = create_distributed_runs(overlap_ratio=overlap)
        groups[overlap] = runs if overlap <= _TABLE_4_OVERLAP else runs[:1]  # The figure needs only one seed.
    if case.learning_rate < 0.5:
        groups["large step"] = create_distributed_runs(overlap_ratio=0.0, learning_rate=case.learning_rate * 10)
    groups["default"] = runner.create_seeded_runs(spec)
    groups["no gossip"] = runner.create_seeded_runs(spec, gossip=False)
    groups["forest"] = [partial(score_pooled_model, spec=spec, model="forest")]
    groups["xgboost"] = [partial(score_pooled_model, spec=spec, model="xgboost")]
    if case == _DEXTER:
        seeds = range(runner.seed_count)
        groups["constant columns"] = [partial(score_with_constant_columns, spec=spec, seed=seed) for seed in seeds]
    return groups


def score_with_constant_columns(spec: SpecFields, seed: int) -> Result:
    """Score Dexter's centralized network as if it had kept the columns that are constant in training.

    Min-max scaling leaves such a column unchanged, and its weights keep their random initial values.
    """
    dataset = RunSpec.parse(spec).load_dataset()
    hidden_units = _DEXTER.hidden_units * _NODE_COUNT
    config = DmlpConfig(preset="paper", hidden_units=hidden_units, learning_rate=_DEXTER.learning_rate)
    learner = GossipLearner(config, TrainingSet.from_data(config, dataset.x_train, dataset.y_train, 2), 1, seed)
    for round_number in range(1, _DEXTER.centralized_iterations + 1):
        learner.step(round_number, StepDirective())
    encoder = learner.data.encoder
    column_count = dataset.x_train.shape[1]
    constant_columns = np.setdiff1d(np.arange(column_count), encoder.retained_columns)
    bound = (6 / (column_count + hidden_units)) ** 0.5  # Glorot uniform initialization.
    initial_weights = np.random.default_rng(seed).uniform(-bound, bound, (len(constant_columns), hidden_units))
    (hidden_weights, hidden_bias), (output_weights, _) = learner.rule.network.layers  # type: ignore[attr-defined]
    preactivations = encoder.transform(dataset.x_test) @ hidden_weights + hidden_bias.T
    preactivations = preactivations + dataset.x_test[:, constant_columns] @ initial_weights
    return {"score": compute_auc(dataset.y_test == 1, (np.maximum(preactivations, 0) @ output_weights)[:, 0])}


def _create_tables(results: dict[PaperCase, CaseResults]) -> list[ReportTable]:
    def create_table(
        title: str, format_row: Callable[[PaperCase, CaseResults], list[tuple[str, str]]], note: str = ""
    ) -> ReportTable:
        rows = [[("Data", _get_label(case, runs)), *format_row(case, runs)] for case, runs in results.items()]
        return ReportTable(title, [column for column, _ in rows[0]], [[cell for _, cell in row] for row in rows], note)

    default_note = "Test AUC, 10 nodes, mean and deviation over column splits; Hanley–McNeil intervals."
    preset_note = "The paper preset with the paper's units, step and iterations, after the last round."
    return [
        create_table("The default", _format_default_row, default_note),
        create_table("Table 2: centralized and distributed", _format_table_2_row, preset_note),
        create_table("Table 3: trees on pooled columns", _format_table_3_row, "Trees: one trial."),
        create_table("Table 4: overlapping columns", _format_table_4_row),
    ]


def _format_default_row(case: PaperCase, results: CaseResults) -> list[tuple[str, str]]:
    rounds, scores = _compute_mean_curve(results["default"])
    # The paper gives two decimals, so its 0.99 is any value from 0.985.
    threshold = case.published.distributed - 0.005 if case.published.distributed else np.inf
    reached_indices = np.flatnonzero(scores >= threshold)
    return [
        ("Default", _format_mean_and_sd(results["default"], digits=4)),
        ("95% interval", _format_interval(results["default"])),
        ("No gossip", f"{compute_mean(results['no gossip']):.4f}"),
        ("Rounds", f"{compute_mean(results['default'], 'round'):.0f}"),
        ("Paper's AUC", _format_published(case.published.distributed)),
        ("Reached in round", str(rounds[reached_indices[0]]) if len(reached_indices) else "–"),
        ("Paper's iterations", str(case.distributed_iterations)),
    ]


def _format_table_2_row(case: PaperCase, results: CaseResults) -> list[tuple[str, str]]:
    return [
        ("Centralized", _format_mean_and_sd(results["centralized"])),
        ("Printed", _format_published(case.published.centralized)),
        ("Distributed", _format_mean_and_sd(results[0.0])),
        ("95% interval", _format_interval(results[0.0])),
        ("Printed", _format_published(case.published.distributed)),
        ("Step × 10", f"{compute_mean(results['large step']):.3f}" if "large step" in results else "–"),
    ]


def _format_table_3_row(case: PaperCase, results: CaseResults) -> list[tuple[str, str]]:
    return [
        ("Random forest", f"{compute_mean(results['forest']):.3f}"),
        ("Printed", _format_published(case.published.forest)),
        ("XGBoost", f"{compute_mean(results['xgboost']):.3f}"),
        ("Printed", _format_published(case.published.xgboost)),
        ("Paper preset", f"{compute_mean(results[0.0]):.3f}"),
        ("Default", f"{compute_mean(results['default']):.3f}"),
    ]


def _format_table_4_row(case: PaperCase, results: CaseResults) -> list[tuple[str, str]]:
    return [
        ("No overlap", f"{compute_mean(results[0.0]):.3f}"),
        ("20% overlap", _format_mean_and_sd(results[_TABLE_4_OVERLAP])),
        ("95% interval", _format_interval(results[_TABLE_4_OVERLAP])),
        ("Printed", _format_published(case.published.with_overlap)),
    ]


def _get_label(case: PaperCase, results: CaseResults) -> str:
    return case.name if results["default"][0]["metric"] == "auc" else f"{case.name} (accuracy)"


def _format_published(auc: float | None) -> str:
    return "–" if auc is None else f"{auc:.2f}"


def _format_mean_and_sd(runs: Sequence[Result], digits: int = 3) -> str:
    return f"{compute_mean(runs):.{digits}f} ± {np.std([run['score'] for run in runs]):.{digits}f}"


def _format_interval(runs: Sequence[Result]) -> str:
    if runs[0]["metric"] != "auc":
        return "–"
    negative_count, positive_count = runs[0]["class_counts"]
    lower, upper = compute_auc_interval(compute_mean(runs), positive_count, negative_count)
    return f"[{lower:.3f}, {upper:.3f}]"


def _compute_mean_curve(runs: Sequence[Result], key: str = "score") -> tuple[list[int], np.ndarray]:
    """Return the rounds that all runs completed, and the mean of `key` at each."""
    points_by_round = list(zip(*(run["curve"] for run in runs), strict=False))
    means = np.array([compute_mean(points, key) for points in points_by_round])
    return [points[0]["round"] for points in points_by_round], means


def _plot_panels(
    results: dict[PaperCase, CaseResults], plot_panel: Callable[[Axes, PaperCase, CaseResults], None]
) -> Figure:
    column_count = min(len(results), 4)
    row_count = ceil(len(results) / column_count)
    figure = Figure(figsize=(max(2.2 * column_count, 5), 1.9 * row_count + 0.4), layout="constrained")
    for axes, case in zip(figure.subplots(row_count, column_count, squeeze=False).flat, results, strict=False):
        plot_panel(axes, case, results[case])
        axes.set_title(_get_label(case, results[case]), fontsize=9)
        axes.tick_params(labelsize=7)
        axes.xaxis.label.set_fontsize(8)
        axes.spines[["top", "right"]].set_visible(False)
    handles, labels = figure.axes[0].get_legend_handles_labels()
    figure.legend(handles, labels, loc="outside lower center", ncols=4, frameon=False, fontsize=8)
    return figure


def _plot_score_by_round(axes: Axes, case: PaperCase, results: CaseResults) -> None:
    axes.plot(*_compute_mean_curve(results["centralized"]), label="centralized")
    axes.plot(*_compute_mean_curve(results[0.0]), label="paper preset")
    axes.plot(*_compute_mean_curve(results["default"]), label="default")
    if case.published.distributed:
        axes.axhline(case.published.distributed, color="grey", linestyle=":", label="printed, distributed")
    axes.set(xscale="log", xlabel="round")


def _plot_score_by_overlap(axes: Axes, case: PaperCase, results: CaseResults) -> None:
    scores = [results[overlap][0]["score"] for overlap in _OVERLAP_RATIOS]
    axes.plot(_OVERLAP_RATIOS, scores, "o-", color="C1", markersize=3, label="paper preset, one trial")
    axes.set(xlabel="overlap ratio")


def _plot_weight_norms(axes: Axes, case: PaperCase, results: CaseResults) -> None:
    axes.plot(*_compute_mean_curve(results["centralized"], "weight_rms"), label="RMS weight, centralized")
    axes.plot(*_compute_mean_curve(results[0.0], "weight_rms"), label="RMS weight, distributed")
    axes.set(xlabel="round", ylim=(0, None))
