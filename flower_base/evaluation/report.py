"""Formats an evaluation as terminal tables, and as an HTML page with plots.

`summary` is always the output of `EvaluationResult.to_json`.
"""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from flower_base.evaluation.html_page import PLOT_STYLE, ReportFigure, ReportSection, save_page
from flower_base.evaluation.metrics import LabeledPredictions
from flower_base.evaluation.report_table import ReportTable, to_single_line
from flower_base.evaluation.result import EvaluationResult

if TYPE_CHECKING:
    from matplotlib.axes import Axes

type JsonObject = Mapping[str, Any]

_METRIC_TITLES = {
    "auc": "AUC",
    "ks": "KS",
    "average_precision": "Average precision",
    "rmse": "RMSE",
    "mae": "MAE",
    "bias": "Mean error",
    "accuracy": "Accuracy",
    "log_loss": "Log loss",
    "calibration_error": "Calibration error",
}
_CLASS_METRIC_TITLES = {"recall": "Recall", "precision": "Precision", "average_precision": "Average precision"}
_MAX_PLOTTED_CLASSES = 30
_MAX_TICK_LABEL_LENGTH = 24


def create_report_tables(summary: JsonObject) -> list[ReportTable]:
    """Return the tables of an evaluation. The first one holds the overall metrics."""
    tables = [_create_metrics_table(summary)]
    if class_metrics := summary.get("by_class"):
        rows = [
            [name, f"{metrics['rows']:,}", *(_format_value(metrics, key) for key in _CLASS_METRIC_TITLES)]
            for name, metrics in class_metrics.items()
        ]
        tables.append(ReportTable("By class", ["Class", "Rows", *_CLASS_METRIC_TITLES.values()], rows))
    gain_note = ""
    if comparison := summary["comparison"]:
        metric = summary["metric"]
        gain_note = f"A gain is over {_describe_model(comparison[0], summary)}, on the same rows."
        rows = [
            [_describe_model(entry, summary), _format_value(entry, metric), _format_value(entry, "gain")]
            for entry in comparison
        ]
        tables.append(ReportTable("What the parties add", ["Model", _METRIC_TITLES[metric], "Gain"], rows, gain_note))
    return [*tables, _create_party_group_table(summary, gain_note)]


def save_report(path: Path, title: str, result: EvaluationResult, summary: JsonObject) -> None:
    """Write the tables and plots of `result` to one HTML page at `path`."""
    import matplotlib

    with matplotlib.rc_context(PLOT_STYLE):
        figures = list(_create_figures(result, summary))
    calibration_rows = [
        [f"{bin_['rows']:,}", _format_value(bin_, "predicted"), _format_value(bin_, "observed")]
        for bin_ in summary["calibration"]
    ]
    calibration_table = ReportTable("Calibration", ["Rows", "Mean prediction", "Mean outcome"], calibration_rows)
    metrics_table, *detail_tables = create_report_tables(summary)
    parties = f"Parties: {', '.join(summary['nodes'])}."
    sections = [
        ReportSection("Scores", parties, [metrics_table], figures, figure_width_rem=24),
        ReportSection("In detail", tables=[*detail_tables, calibration_table]),
    ]
    save_page(path, title, sections)


def _create_metrics_table(summary: JsonObject) -> ReportTable:
    notes = ["Brackets hold 95% confidence intervals.", *summary["notes"]]
    if unscored_count := summary["unscored"]:
        notes.append(f"{unscored_count:,} more rows got no prediction, and are excluded.")
    if "positive" in summary:
        notes.append(f"Average precision and calibration are of the class {summary['positive']}.")
    rows = [[title, _format_value(summary, key)] for key, title in _METRIC_TITLES.items() if key in summary]
    return ReportTable(f"On {summary['rows']:,} rows", ["Score", "Value"], rows, " ".join(notes))


def _create_party_group_table(summary: JsonObject, gain_note: str) -> ReportTable:
    groups = summary["by_parties"]
    loss_key = "mae" if summary["metric"] == "rmse" else "log_loss"
    titles = {
        key: _METRIC_TITLES[key]
        for key in (summary["metric"], "accuracy", loss_key)
        if any(key in group for group in groups)
    }
    if any(group.get("gain") for group in groups):
        titles["gain"] = "Gain"
    rows = [
        [", ".join(group["parties"]) or "nobody", f"{group['rows']:,}", *(_format_value(group, key) for key in titles)]
        for group in groups
    ]
    note = gain_note if "gain" in titles else ""
    return ReportTable("By the parties that have the row", ["Parties", "Rows", *titles.values()], rows, note)


def _format_value(entry: JsonObject, key: str) -> str:
    """Format `entry[key]` with its confidence interval, if it has one."""
    value = entry.get(key)
    if value is None:
        return "–"
    if key == "gain":
        format_spec = "+,.4f"
    elif key in ("rmse", "mae", "bias") and abs(value) < 0.01:
        format_spec = ".4g"
    else:
        format_spec = ",.4f"
    if f"{key}_interval" not in entry:
        return format(value, format_spec)
    lower, upper = entry[f"{key}_interval"]
    return f"{value:{format_spec}} [{lower:{format_spec}}, {upper:{format_spec}}]"


def _describe_model(entry: JsonObject, summary: JsonObject) -> str:
    """Name an entry of `comparison` by the parties that it includes or omits."""
    parties = entry["parties"]
    omitted = [name for name in summary["nodes"] if name not in parties]
    if not omitted:
        return "all parties"
    if len(parties) == 1:
        return f"{parties[0]} alone"
    return " and ".join(parties) if len(parties) == 2 else f"all but {', '.join(omitted)}"


def _create_figures(result: EvaluationResult, summary: JsonObject) -> Iterator[ReportFigure]:
    predictions = result.predictions
    models = {"all parties": predictions}
    if result.baseline is not None:
        models.setdefault(to_single_line(_describe_model(summary["comparison"][0], summary)), result.baseline)
    if predictions.primary_metric == "auc":
        yield from _plot_binary_curves(models)
    elif predictions.classes:
        yield _plot_recalls(summary["recall"])
    else:
        yield _plot_regression(predictions)
    yield _plot_calibration(models)


def _plot_binary_curves(models: Mapping[str, LabeledPredictions]) -> Iterator[ReportFigure]:
    from sklearn.metrics import precision_recall_curve

    roc_axes = _create_axes("False positive rate", "True positive rate")
    precision_axes = _create_axes("Recall", "Precision")
    ks_axes = _create_axes("Fraction of the rows, from the highest score", "TPR − FPR")
    for name, model in models.items():
        fpr, tpr = model.compute_roc_curve()
        positive_rate = model.compute_weighted_mean(model.y_true)
        roc_axes.plot(fpr, tpr, label=name)
        ks_axes.plot(positive_rate * tpr + (1 - positive_rate) * fpr, tpr - fpr, label=name)
        precision, recall, _ = precision_recall_curve(model.y_true, model.y_pred[:, 1], sample_weight=model.weights)
        precision_axes.plot(recall[:-1], precision[:-1], label=name)
    roc_axes.plot([0, 1], [0, 1], color="grey", ls=":")
    for axes, caption in (
        (roc_axes, "The ROC curve. The AUC is the area under it."),
        (precision_axes, "Precision against recall."),
        (ks_axes, "The true positive rate minus the false positive rate. KS is the maximum."),
    ):
        axes.legend()
        yield ReportFigure.from_matplotlib(caption, axes.figure)


def _plot_recalls(recalls: Mapping[str, float]) -> ReportFigure:
    names = sorted(recalls, key=lambda name: recalls[name])[:_MAX_PLOTTED_CLASSES]
    axes = _create_axes("Recall", "", height=1 + 0.22 * len(names))
    axes.barh(range(len(names)), [recalls[name] for name in names])
    axes.set_yticks(range(len(names)), [to_single_line(name)[:_MAX_TICK_LABEL_LENGTH] for name in names])
    return ReportFigure.from_matplotlib(f"The {len(names)} classes with the lowest recall.", axes.figure)


def _plot_regression(predictions: LabeledPredictions) -> ReportFigure:
    axes = _create_axes("Prediction", "Outcome")
    axes.hexbin(predictions.y_pred, predictions.y_true, gridsize=40, mincnt=1, cmap="viridis_r")
    mean = predictions.y_true.mean()
    axes.axline((mean, mean), slope=1, color="grey", ls=":")
    return ReportFigure.from_matplotlib("Outcomes against predictions. Darker cells hold more rows.", axes.figure)


def _plot_calibration(models: Mapping[str, LabeledPredictions]) -> ReportFigure:
    axes = _create_axes("Mean prediction", "Mean outcome")
    for name, model in models.items():
        bins = model.compute_calibration_bins()
        predicted = [bin_["predicted"] for bin_ in bins]
        axes.plot(predicted, [bin_["observed"] for bin_ in bins], "o-", label=name)
    axes.axline((predicted[0], predicted[0]), slope=1, color="grey", ls=":")
    axes.legend()
    return ReportFigure.from_matplotlib("Calibration by decile. The dotted line is perfect calibration.", axes.figure)


def _create_axes(x_label: str, y_label: str, height: float = 3.6) -> Axes:
    from matplotlib.figure import Figure

    return Figure((4.4, height)).subplots(subplot_kw={"xlabel": x_label, "ylabel": y_label})
