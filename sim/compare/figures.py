"""The figures of a comparison, drawn with matplotlib's object API and without pyplot."""

from collections.abc import Sequence
from math import ceil

import numpy as np
from matplotlib.axis import Axis, XAxis
from matplotlib.colors import PowerNorm
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator, PercentFormatter

from flower_base.evaluation.report_table import to_single_line
from sim.compare.results import ComparisonResult, MethodResult

# In order of preference: a learning curve shows the first metric that its history has.
_CURVE_LABELS = {
    "validation_accuracy": "Validation accuracy",
    "validation_loss": "Validation loss",
    "loss": "Training loss",
}
_MARKERS = "osD^vP*Xh"
_MAX_TICK_LABELS = 30
_MAX_ANNOTATED_SIZE = 12  # The cells of a larger matrix are too small for text.


def plot_scores(comparison: ComparisonResult) -> Figure:
    """Plot each method's score and confidence interval, with one marker per sweep point."""
    titles = _list_titles(comparison)
    groups = group_by_sweep_point(comparison)
    figure = Figure((5.6, 1 + len(titles) * (0.14 + 0.2 * len(groups))))
    axes = figure.subplots()
    for index, (sweep_label, results) in enumerate(groups.items()):
        offset = (index - (len(groups) - 1) / 2) * 0.8 / len(groups)
        positions = [titles.index(result.title) + offset for result in results]
        means, margins = _compute_error_bars(comparison, results)
        axes.errorbar(means, positions, xerr=margins, fmt=_get_marker(index), label=_truncate(sweep_label, 40))
        for mean, upper_margin, position in zip(means, margins[1], positions, strict=True):
            text = f"{mean:.1%}" if comparison.metric == "accuracy" else f"{mean:#.3g}"
            bar_end = mean + upper_margin, position
            axes.annotate(text, bar_end, (6, 0), textcoords="offset points", va="center", size=8.5)
    axes.set_yticks(range(len(titles)), titles)
    axes.set_ylim(len(titles) - 0.5, -0.5)
    axes.hlines(np.arange(len(titles) - 1) + 0.5, 0, 1, "0.9", transform=axes.get_yaxis_transform())
    _format_score_axis(comparison, axes.xaxis)
    axes.set_xlabel(f"{axes.get_xlabel()} ({_truncate(comparison.title, 36)})")
    if len(groups) > 1:
        figure.legend(loc="outside upper center", ncols=2)
    return figure


def plot_sweep(comparison: ComparisonResult, key: str) -> Figure:
    """Plot each method's score against the values of the swept setting `key`."""
    figure = Figure((5.6, 3.8))
    axes = figure.subplots()
    values = list(dict.fromkeys(result.entry.sweep_point[key] for result in comparison.method_results))
    for index, title in enumerate(_list_titles(comparison)):
        results = [result for result in comparison.successful_results if result.title == title]
        means, margins = _compute_error_bars(comparison, results)
        positions = [values.index(result.entry.sweep_point[key]) for result in results]
        axes.errorbar(positions, means, margins, marker=_get_marker(index), label=title)
    axes.set_xticks(range(len(values)), [_truncate(str(value)) for value in values])
    axes.set_xlabel(key)
    _format_score_axis(comparison, axes.yaxis)
    figure.legend(loc="outside lower center", ncols=3, fontsize=9)
    return figure


def plot_traffic(comparison: ComparisonResult, results: Sequence[MethodResult]) -> Figure:
    """Plot score against bytes sent. Baselines that send no messages are dashed horizontal lines."""
    figure = Figure((5.6, 4))
    axes = figure.subplots()
    for result in results:
        index = _list_titles(comparison).index(result.title)
        (mean,), margins = _compute_error_bars(comparison, [result])
        if result.is_federated:
            byte_count = result.get_median_cost("bytes_up") + result.get_median_cost("bytes_down")
            axes.errorbar([byte_count], [mean], margins, fmt=_get_marker(index), color=f"C{index}", label=result.title)
        else:
            axes.axhline(mean, linestyle="--", linewidth=1, color=f"C{index}", label=result.title)
    axes.set(xscale="log", xlabel="Bytes sent, both ways")
    lower, upper = axes.get_xlim()
    axes.set_xlim(10 ** np.floor(np.log10(lower)), 10 ** np.ceil(np.log10(upper)))
    axes.xaxis.set_major_formatter(EngFormatter("B"))
    axes.tick_params(which="minor", labelbottom=False)
    _format_score_axis(comparison, axes.yaxis)
    figure.legend(loc="outside lower center", ncols=3, fontsize=8.5)
    return figure


def plot_learning_curves(results: Sequence[MethodResult]) -> list[tuple[str, Figure]]:
    """Plot each history, with its caption. All accuracies share a scale, and losses only within a method."""
    curves = []
    scale_groups: dict[tuple[str, str], list[Figure]] = {}
    for result in results:
        recorded_metrics = {name for metrics in result.trials[0].history for name in metrics}
        if "auc" in result.trials[0].scores:  # With two classes, the best round is selected by loss.
            recorded_metrics.discard("validation_accuracy")
        if metric := next((name for name in _CURVE_LABELS if name in recorded_metrics), None):
            figure = _plot_learning_curve(result, metric)
            curves.append((result.caption, figure))
            scope = "" if metric == "validation_accuracy" else result.title
            scale_groups.setdefault((metric, scope), []).append(figure)
    for figures in scale_groups.values():
        share_limits(figures)
    return curves


def _plot_learning_curve(result: MethodResult, metric: str) -> Figure:
    figure = Figure((3.6, 2.6))
    axes = figure.subplots()
    for trial in result.trials:
        rounds = [metrics["round"] for metrics in trial.history if metric in metrics]
        values = [metrics[metric] for metrics in trial.history if metric in metrics]
        axes.plot(rounds, values, color="C0", alpha=0.75, marker="." if len(rounds) < 10 else "")
    axes.set(xlabel="Round" if result.is_federated else "Epoch", ylabel=_CURVE_LABELS[metric])
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1))
    if metric == "validation_accuracy":
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    return figure


def plot_confusion_matrix(result: MethodResult, class_names: Sequence[str]) -> Figure:
    """Plot the confusion matrix, summed over the seeds and normalized by true class."""
    counts = np.sum([trial.confusion_matrix for trial in result.trials], axis=0)
    fractions = counts / np.maximum(counts.sum(axis=1, keepdims=True), 1)
    figure = Figure((3.6, 3.6))
    axes = figure.subplots()
    axes.imshow(fractions, cmap="Blues", vmin=0, vmax=1)
    axes.set(xlabel="Predicted", ylabel="True")
    _set_tick_labels(axes.xaxis, class_names)
    _set_tick_labels(axes.yaxis, class_names)
    if len(class_names) <= _MAX_ANNOTATED_SIZE:
        font_size = 11 if len(class_names) < 5 else 7
        for (row, column), fraction in np.ndenumerate(fractions):
            if fraction >= 0.005:
                color = "white" if fraction > 0.5 else "black"
                axes.text(column, row, f"{100 * fraction:.0f}", ha="center", va="center", size=font_size, color=color)
    return figure


def plot_partition(counts: np.ndarray, names: Sequence[str], x_label: str, max_count: int) -> Figure:
    """Plot `counts` of shape (nodes, names): rows per class, or 1 for each column that a node has."""
    label_height = 0.6 if max(map(len, names)) > 5 else 0
    figure = Figure((4.4, 1.4 + 0.22 * min(len(counts), 14) + label_height))
    axes = figure.subplots()
    # A square-root scale keeps small counts distinguishable from zero.
    norm = PowerNorm(0.5, 0, max_count)
    image = axes.imshow(counts, aspect="auto", interpolation="nearest", cmap="Blues", norm=norm)
    axes.set(xlabel=x_label, ylabel="Node")
    _set_tick_labels(axes.xaxis, names)
    _set_tick_labels(axes.yaxis, [str(index) for index in range(len(counts))])
    if x_label == "Column":
        return figure
    if max(counts.shape) > _MAX_ANNOTATED_SIZE:
        figure.colorbar(image, label="Rows", ticks=MaxNLocator(5, integer=True))
    else:
        for row, column in np.argwhere(counts).tolist():
            color = "white" if counts[row, column] > 0.35 * max_count else "black"
            axes.text(column, row, counts[row, column], ha="center", va="center", size=7, color=color)
    return figure


def group_by_sweep_point(comparison: ComparisonResult) -> dict[str, list[MethodResult]]:
    """Group the successful results by the label of their sweep point."""
    groups: dict[str, list[MethodResult]] = {}
    for result in comparison.successful_results:
        groups.setdefault(result.entry.sweep_label, []).append(result)
    return groups


def share_limits(figures: Sequence[Figure], *, include_x: bool = False) -> None:
    """Give `figures` the same y limits, and optionally the same x limits."""
    all_axes = [figure.axes[0] for figure in figures]
    x_limits = [axes.get_xlim() for axes in all_axes]
    y_limits = [axes.get_ylim() for axes in all_axes]
    for axes in all_axes:
        axes.set_ylim(np.min(y_limits), np.max(y_limits))
        if include_x:
            axes.set_xlim(np.min(x_limits), np.max(x_limits))


def _set_tick_labels(axis: Axis, names: Sequence[str]) -> None:
    indices = range(0, len(names), ceil(len(names) / _MAX_TICK_LABELS))
    labels = [_truncate(names[index]) for index in indices]
    would_overlap = isinstance(axis, XAxis) and max(map(len, labels)) > max(2, 28 / len(labels))
    font_size = 9 if len(names) <= _MAX_ANNOTATED_SIZE else 6
    axis.set_ticks(indices, labels, size=font_size, rotation=90 if would_overlap else 0)


def _compute_error_bars(comparison: ComparisonResult, results: Sequence[MethodResult]) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean scores, and their distances to the interval bounds with shape (2, results)."""
    means = np.array([result.get_mean_score(comparison.metric) for result in results])
    bounds = np.array([comparison.compute_interval(result) for result in results]).T
    return means, np.abs(bounds - means)


def _list_titles(comparison: ComparisonResult) -> list[str]:
    """List the distinct method titles. A title's index determines its color and marker in every figure."""
    return list(dict.fromkeys(result.title for result in comparison.successful_results))


def _format_score_axis(comparison: ComparisonResult, axis: Axis) -> None:
    axis.set_label_text(f"Test {comparison.metric_title.replace('Accuracy', 'accuracy')}")
    axis.grid(color="0.92")
    if comparison.metric == "accuracy":
        axis.set_major_formatter(PercentFormatter(1))


def _get_marker(index: int) -> str:
    return _MARKERS[index % len(_MARKERS)]


def _truncate(text: str, max_length: int = 14) -> str:
    text = to_single_line(text)
    return text if len(text) <= max_length else f"{text[: max_length - 1]}…"
