"""Write the output files of a comparison: CSV, Markdown, LaTeX, config.json and the HTML report."""

import warnings
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import matplotlib
import numpy as np
import pandas as pd

from flower_base.evaluation.html_page import PLOT_STYLE, ReportFigure, ReportSection, save_page
from flower_base.evaluation.report_table import ReportTable
from flower_base.files.csv_writer import write_csv
from flower_onoc.limits import MIN_CLUSTER_SIZE
from sim.compare import figures
from sim.compare.results import EMPTY_CELL, ComparisonResult, get_class_names
from sim.datasets import Dataset
from sim.output import get_versions, save_config
from sim.partitions import count_columns, partition_dataset

_SMALL_FIGURE_REM = 16
_MAX_LISTED_ITEMS = 30
_MAX_UNWRAPPED_CHARACTERS = 30
_LATEX_SHRINK_BOX = r"\ifdefined\resizebox\ifdim\wd0>\linewidth\sbox0{\resizebox{\linewidth}{!}{\box0}}\fi\fi"


def save_comparison(comparison: ComparisonResult, output_directory: Path) -> None:
    """Write all tables, the config and the report to `output_directory`."""
    write_csv(output_directory / "runs.csv", comparison.runs())
    write_csv(output_directory / "history.csv", comparison.create_history_frame())
    tables = {
        "sweep": comparison.create_sweep_table(),
        "results": comparison.table(),
        "privacy": comparison.create_privacy_table(),
        "methods": comparison.create_methods_table(),
        "left-out": _create_skipped_classes_table(comparison),
    }
    for name, table in tables.items():
        _save_table(table, output_directory / name)
    used_settings = [
        {
            "method": result.entry.name,
            **result.entry.sweep_point,
            "tried": result.entry.candidates,
            "settings": result.trials[0].settings,
        }
        for result in comparison.successful_results
    ]
    save_config(output_directory, comparison.options.model_dump(by_alias=True) | {"used": used_settings})
    with matplotlib.rc_context(PLOT_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # The tables still show such class names.
        overview = _create_overview_section(comparison, [table for table in tables.values() if table])
        details = [_create_partition_section(comparison), *_create_detail_sections(comparison)]
    sections = [overview, *(section for section in details if section.figures), _create_provenance_section(comparison)]
    (output_directory / "scores.png").write_bytes(overview.figures[0].png)
    save_page(output_directory / "report.html", f"Comparison: {comparison.title}", sections)


def _save_table(table: ReportTable | None, stem: Path) -> None:
    """Write `table` as Markdown and LaTeX. If it is None, delete the files of an earlier comparison."""
    if table:
        stem.with_suffix(".md").write_text(table.markdown(), encoding="utf-8")
        stem.with_suffix(".tex").write_text(_to_fitted_latex(table), encoding="utf-8")
    else:
        stem.with_suffix(".md").unlink(missing_ok=True)
        stem.with_suffix(".tex").unlink(missing_ok=True)


def _to_fitted_latex(table: ReportTable) -> str:
    """Format `table` to fit the line width: long text wraps, and with graphicx a wide table is scaled down."""
    alignment = ""
    for index, is_numeric in enumerate(table.get_numeric_mask()):
        is_short = all(len(row[index]) <= _MAX_UNWRAPPED_CHARACTERS for row in table.rows)
        text_alignment = "l" if is_short else "p{14em}"
        alignment += "r" if is_numeric else text_alignment
    lines = []
    for line in table.to_latex().split("\n"):
        if line.startswith(r"\begin{tabular}"):
            lines.append(rf"\sbox0{{\begin{{tabular}}{{{alignment}}}")
        elif line.startswith(r"\end{tabular}"):
            lines += [r"\end{tabular}}", _LATEX_SHRINK_BOX, r"\usebox0"]
        else:
            lines.append(line)
    return "\n".join(lines)


def _create_skipped_classes_table(comparison: ComparisonResult) -> ReportTable | None:
    """Create a table of the training rows that each run skipped, or None if no run skipped any."""
    class_sizes = Counter(comparison.dataset.y_train.astype(str).tolist())
    rows = []
    for result in comparison.successful_results:
        for seed, trial in enumerate(result.trials):
            skipped_counts = Counter[str]()
            details = []
            for skipped in trial.skipped_classes:
                skipped_counts[skipped.class_name] += skipped.row_count
                details.append(f"class {skipped.class_name} at node {skipped.node_index} ({skipped.row_count})")
            if details:
                untrained = [f"class {name}" for name, count in skipped_counts.items() if count == class_sizes[name]]
                cells = [f"{trial.skipped_row_count:,}", _format_list(details), _format_list(untrained) or "None"]
                rows.append([*result.row_labels, str(seed), *cells])
    header = ["Method", *comparison.sweep_keys, "Seed", "Rows", "Which, and how many rows", "Never predicted"]
    note = (
        "An ON-OC node leaves out a class of which it has fewer distinct samples than its floor, "
        f"by default {MIN_CLUSTER_SIZE}, since queries could recover them. "
        "With `epsilon`, it leaves out a class that is too small for the noise. "
        "The baselines use these rows, and all test rows count."
    )
    return ReportTable("Classes left out", header, rows, note) if rows else None


def _create_overview_section(comparison: ComparisonResult, tables: list[ReportTable]) -> ReportSection:
    metric = comparison.metric_title
    plots = {f"{metric} on the test rows, with its 95% interval.": figures.plot_scores(comparison)}
    if len(comparison.sweep_keys) == 1:
        (key,) = comparison.sweep_keys
        plots[f"{metric} by {key}."] = figures.plot_sweep(comparison, key)
    traffic_plots = {}
    for sweep_label, results in figures.group_by_sweep_point(comparison).items():
        if any(result.is_federated for result in results):
            suffix = f" ({sweep_label})" if sweep_label else ""
            traffic_plots[f"{metric} against bytes{suffix}."] = figures.plot_traffic(comparison, results)
    figures.share_limits(list(traffic_plots.values()), include_x=True)
    images = [ReportFigure.from_matplotlib(caption, plot) for caption, plot in (plots | traffic_plots).items()]
    return ReportSection("Results", tables=tables, figures=images)


def _create_partition_section(comparison: ComparisonResult) -> ReportSection:
    """Show each distinct partition of the first seed."""
    dataset = comparison.dataset
    layouts = dict.fromkeys(
        (result.entry.spec.split, result.entry.spec.nodes, result.trials[0].settings.get("overlap-ratio", 0.0))
        for result in comparison.successful_results
        if result.entry.spec.split
    )
    heatmaps = {}
    tables = []
    for split, node_count, overlap in layouts:
        title = f"Split {split}, {node_count} nodes" + (f", overlap {overlap}" if overlap else "")
        partitions = partition_dataset(dataset, split, node_count, overlap)
        x_label, names, categories = _get_partition_categories(dataset, split)
        counts = np.array([np.bincount(categories[indices], minlength=len(names)) for indices in partitions])
        heatmaps[f"{title}."] = counts, names, x_label
        if split == "column" and isinstance(dataset.x_train, pd.DataFrame):
            column_lists = (_format_list([names[index] for index in indices]) for indices in partitions)
            rows = [[str(node_index), columns] for node_index, columns in enumerate(column_lists)]
            tables.append(ReportTable(title, ["Node", "Columns"], rows))
    max_count = max((int(counts.max()) for counts, _, _ in heatmaps.values()), default=1)
    images = [
        ReportFigure.from_matplotlib(caption, figures.plot_partition(*heatmap, max_count))
        for caption, heatmap in heatmaps.items()
    ]
    text = "Each node's data with the first seed. Every seed has its own partition, which all methods share."
    return ReportSection("Partition", text, tables, images, figure_width_rem=21)


def _get_partition_categories(dataset: Dataset, split: str) -> tuple[str, list[str], np.ndarray]:
    """Return the axis label, the category names, and the category index of each partitioned row or column."""
    if split == "column":
        x = dataset.x_train
        columns = x.columns if isinstance(x, pd.DataFrame) else range(count_columns(x))
        return "Column", list(map(str, columns)), np.arange(len(columns))
    if dataset.task == "regression":
        return "Rows", ["all"], np.zeros(len(dataset.y_train), int)
    return "Class", get_class_names(dataset), np.unique(dataset.y_train, return_inverse=True)[1]


def _create_detail_sections(comparison: ComparisonResult) -> Iterator[ReportSection]:
    results = comparison.successful_results
    curves = [ReportFigure.from_matplotlib(caption, plot) for caption, plot in figures.plot_learning_curves(results)]
    text = (
        "One line per seed. All accuracies share one scale. Each method has its own loss, so "
        "losses share a scale only within a method."
    )
    yield ReportSection("Learning curves", text, [], curves, _SMALL_FIGURE_REM)
    if results[0].trials[0].confusion_matrix:
        class_names = get_class_names(comparison.dataset)
        matrices = [
            ReportFigure.from_matplotlib(result.caption, figures.plot_confusion_matrix(result, class_names))
            for result in results
        ]
        text = "In percent of each true class's test rows, over all seeds."
        yield ReportSection("Confusion matrices", text, [_create_recall_table(comparison)], matrices, _SMALL_FIGURE_REM)


def _create_recall_table(comparison: ComparisonResult) -> ReportTable:
    results = comparison.successful_results
    mean_matrices = [np.mean([trial.confusion_matrix for trial in result.trials], axis=0) for result in results]
    rows = []
    for index, name in enumerate(get_class_names(comparison.dataset)):
        row_count = sum(results[0].trials[0].confusion_matrix[index])
        recalls = (f"{matrix[index, index] / row_count:.1%}" if row_count else EMPTY_CELL for matrix in mean_matrices)
        rows.append([name, f"{row_count:,}", *recalls])
    return ReportTable("Recall by class", ["Class", "Test rows", *(result.caption for result in results)], rows)


def _create_provenance_section(comparison: ComparisonResult) -> ReportSection:
    options = comparison.options.model_dump(by_alias=True)
    # Reports are shared, so they name files without their directories.
    options |= {key: Path(options[key]).name for key in ("data", "test-data") if options[key]}
    option_rows = [[key, str(value)] for key, value in options.items() if value]
    tables = [
        ReportTable("Options", ["Option", "Value"], option_rows, "config.json has every setting of each run."),
        ReportTable("Versions", ["Part", "Version"], list(get_versions().items())),
    ]
    return ReportSection("How this was run", tables=tables)


def _format_list(items: list[str]) -> str:
    text = ", ".join(items[:_MAX_LISTED_ITEMS])
    omitted_count = len(items) - _MAX_LISTED_ITEMS
    return f"{text}, and {omitted_count:,} more" if omitted_count > 0 else text
