"""The results of a comparison, and their tables."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from statistics import fmean, median, stdev
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
from pydantic import Field

from flower_base.evaluation.metrics import compute_auc_interval, compute_rmse_interval, compute_wilson_interval
from flower_base.evaluation.report_table import ReportTable
from flower_base.storage.store import StoredSchema
from sim.compare.plan import ComparisonOptions, PlanEntry
from sim.datasets import Dataset
from sim.methods.features import EncoderConfig
from sim.run import compute_test_scores
from sim.spec import Outcome

_MAX_CONFUSION_CLASSES = 100
EMPTY_CELL = "–"


class _MetricFormat(NamedTuple):
    title: str
    format_spec: str
    interval_name: str


# In order of preference for the primary metric.
_METRICS = {
    "auc": _MetricFormat("AUC", ".3f", "Hanley and McNeil's"),
    "accuracy": _MetricFormat("Accuracy", ".2%", "Wilson's"),
    "rmse": _MetricFormat("RMSE", ".4g", "normal, for the mean squared error,"),
}


def get_class_names(dataset: Dataset) -> list[str]:
    """Return the sorted classes as strings, or an empty list for regression."""
    return [] if dataset.task == "regression" else np.unique(dataset.y_train).astype(str).tolist()


class SkippedClass(StoredSchema):
    """A class that an ON-OC node did not train on, because the node had too few samples of it."""

    node_index: int = Field(alias="node")
    class_name: str = Field(alias="class")
    row_count: int = Field(alias="rows")


class Trial(StoredSchema):
    """The settings, test scores and costs of one run, as stored in the run cache."""

    settings: dict[str, Any] = Field(alias="settings")
    scores: dict[str, float] = Field(alias="scores")
    """`accuracy`, with `auc` for two classes; or `rmse`, with `spread`, the SD of the squared errors."""
    validation_loss: float | None = Field(alias="validation")
    round_count: int = Field(alias="rounds")
    seconds: float = Field(alias="seconds")
    bytes_up: int = Field(alias="bytes_up")
    bytes_down: int = Field(alias="bytes_down")
    history: list[dict[str, float]] = Field(alias="history")
    confusion_matrix: list[list[int]] = Field(alias="confusion")
    """Counts of test rows by true and predicted class, in the order of `get_class_names`."""
    encoder: str = Field(alias="encoder")
    tuned_settings: dict[str, Any] = Field(alias="chosen")
    """The settings for the final runs, from a method that does its own hyperparameter search."""
    skipped_classes: list[SkippedClass] = Field(alias="left_out")

    @classmethod
    def from_outcome(cls, dataset: Dataset, settings: dict[str, Any], outcome: Outcome) -> Self:
        """Score `outcome` on the test rows of `dataset`."""
        scores = compute_test_scores(dataset, outcome)
        scores.pop("recall", None)
        class_names = get_class_names(dataset)
        counts = []
        if dataset.task == "regression":
            scores["spread"] = np.square(outcome.predictions - dataset.y_test).std()
        elif len(class_names) <= _MAX_CONFUSION_CLASSES:
            from sklearn.metrics import confusion_matrix

            y_true, y_predicted = dataset.y_test.astype(str), outcome.predictions.astype(str)
            counts = confusion_matrix(y_true, y_predicted, labels=class_names).tolist()
        return cls(
            settings=settings,
            scores=scores,
            validation_loss=outcome.validation,
            round_count=outcome.rounds,
            seconds=outcome.seconds,
            bytes_up=outcome.bytes_up,
            bytes_down=outcome.bytes_down,
            history=outcome.history,
            confusion_matrix=counts,
            encoder=outcome.details.get("encoder", "none"),
            tuned_settings=outcome.details.get("chosen", {}),
            skipped_classes=outcome.details.get("left_out", []),
        )

    @property
    def costs(self) -> dict[str, float]:
        """The costs, by their column names in runs.csv."""
        traffic = {"bytes_up": self.bytes_up, "bytes_down": self.bytes_down}
        return {"rounds": self.round_count, "seconds": self.seconds, **traffic}

    @property
    def skipped_row_count(self) -> int:
        return sum(skipped.row_count for skipped in self.skipped_classes)


@dataclass(frozen=True)
class MethodResult:
    """The trials of one plan entry, one per seed, or the error message in `failure` if it could not run."""

    entry: PlanEntry
    tuned_settings: dict[str, Any] = field(default_factory=dict)
    trials: list[Trial] = field(default_factory=list)
    failure: str = ""

    @property
    def title(self) -> str:
        return self.entry.variant.title

    @property
    def caption(self) -> str:
        """The title, with the sweep point if there is one."""
        return f"{self.title} ({self.entry.sweep_label})" if self.entry.sweep_point else self.title

    @property
    def row_labels(self) -> list[str]:
        """The cells that identify this result in a table."""
        return [self.title, *map(str, self.entry.sweep_point.values())]

    @property
    def is_federated(self) -> bool:
        return self.entry.variant.fit is None

    def get_mean_score(self, name: str) -> float:
        return fmean(trial.scores[name] for trial in self.trials)

    def get_median_cost(self, name: str) -> float:
        return float(median(trial.costs[name] for trial in self.trials))

    def describe_tuning(self) -> str:
        """Describe how the settings were selected, or why the method did not run."""
        if self.failure:
            return f"Did not run. {self.failure}"
        settings = {key: value for key, value in self.tuned_settings.items() if key != "seed"}
        is_refitted = "validation-fraction" in settings and self.trials[0].settings.get("validation-fraction") == 0
        if is_refitted:
            del settings["validation-fraction"]
        description = ", ".join(f"{key}={value}" for key, value in settings.items())
        if is_refitted:
            description += "; then fitted to all rows"
        if self.tuned_settings not in self.entry.candidates:
            return f"Its own search: {description}"
        if len(self.entry.candidates) > 1:
            return f"Best of {len(self.entry.candidates)}: {description}"
        return f"None; {description}" if description else "None"


@dataclass(frozen=True)
class ComparisonResult:
    """The result of `compare`.

    Attributes
    ----------
    options : ComparisonOptions
        The validated options.
    dataset : Dataset
        The training and test rows that all methods shared.
    method_results : list of MethodResult
        One result per method and sweep point, including failed ones.
    """

    options: ComparisonOptions
    dataset: Dataset
    method_results: list[MethodResult]

    @property
    def successful_results(self) -> list[MethodResult]:
        return [result for result in self.method_results if result.trials]

    @property
    def sweep_keys(self) -> list[str]:
        return list(self.method_results[0].entry.sweep_point)

    @property
    def metric(self) -> str:
        """The primary metric: `auc` for two classes, `accuracy` for more, or `rmse` for regression."""
        trials = [trial for result in self.successful_results for trial in result.trials]
        return next(name for name in _METRICS if all(name in trial.scores for trial in trials))

    @property
    def metric_title(self) -> str:
        return _METRICS[self.metric].title

    @property
    def title(self) -> str:
        """The name of the data set, with the split and the node count unless they vary."""
        specs = [result.entry.spec for result in self.method_results if result.entry.variant.uses_split]
        parts = [self.dataset.name]
        if len({spec.split for spec in specs}) == 1:
            parts.append(f"split {specs[0].split}")
        if len({spec.nodes for spec in specs}) == 1:
            parts.append(f"{specs[0].nodes} nodes")
        return ", ".join(parts)

    def compute_interval(self, result: MethodResult) -> tuple[float, float]:
        """Compute the 95% confidence interval of the mean primary metric, from the size of the test set."""
        score = result.get_mean_score(self.metric)
        if self.metric == "auc":
            negative_count, positive_count = np.unique(self.dataset.y_test, return_counts=True)[1].tolist()
            return compute_auc_interval(score, positive_count, negative_count)
        if self.metric == "rmse":
            return compute_rmse_interval(score, result.get_mean_score("spread"), len(self.dataset.y_test))
        return compute_wilson_interval(score, len(self.dataset.y_test))

    def table(self) -> ReportTable:
        """Create the main table, as in results.md.

        Returns
        -------
        ReportTable
            The score, its 95% interval and the median costs, with one row per method and sweep point.
        """
        columns = list(self._format_cells(self.successful_results[0]))
        rows = []
        for result in self.method_results:
            cells = self._format_cells(result)
            rows.append([*result.row_labels, *(cells.get(column, EMPTY_CELL) for column in columns)])
        details = (
            f"Costs are the median, without tuning. The interval is {_METRICS[self.metric].interval_name} "
            "and reflects the number of test rows."
        )
        if any(issubclass(result.entry.variant.config, EncoderConfig) for result in self.successful_results):
            details += " Baselines share cached features, so their seconds may exclude the encoding."
        return ReportTable(self.title, ["Method", *self.sweep_keys, *columns], rows, self._create_note(details))

    def runs(self) -> pd.DataFrame:
        """Create the table of individual runs, as in runs.csv.

        Returns
        -------
        pandas.DataFrame
            The test scores, validation loss and costs, with one row per method, sweep point and seed.
        """
        rows = []
        for labels, trial in self._iter_trials():
            scores = {name: value for name, value in trial.scores.items() if name != "spread"}
            rows.append(labels | scores | {"validation": trial.validation_loss} | trial.costs)
        return pd.DataFrame(rows)

    def create_history_frame(self) -> pd.DataFrame:
        """Create a frame with one row per round of each run."""
        rows = [labels | metrics for labels, trial in self._iter_trials() for metrics in trial.history]
        frame = pd.DataFrame(rows) if rows else pd.DataFrame(columns=["method", *self.sweep_keys, "seed", "round"])
        return frame.astype({name: "Int64" for name in ("round", "bytes") if name in frame})

    def create_sweep_table(self) -> ReportTable | None:
        """Create a table with one row per method and one column per sweep point, or None without a sweep."""
        if not self.sweep_keys:
            return None
        scores_by_title: dict[str, dict[str, str]] = {}
        for result in self.method_results:
            cells = self._format_cells(result)
            score = cells.get(self.metric_title, EMPTY_CELL)
            if "SD" in cells:
                score += f" ± {cells['SD']}"
            point_label = ", ".join(map(str, result.entry.sweep_point.values()))
            scores_by_title.setdefault(result.title, {})[point_label] = score
        header = ["Method", *next(iter(scores_by_title.values()))]
        rows = [[title, *scores.values()] for title, scores in scores_by_title.items()]
        title = f"{self.metric_title} by {' and '.join(self.sweep_keys)}: {self.title}"
        return ReportTable(title, header, rows, self._create_note())

    def create_methods_table(self) -> ReportTable:
        """Create a table of what each method discloses, and how it was tuned."""
        header = ["Method", *self.sweep_keys, "What leaves a node", "Tuning"]
        rows = [
            [*result.row_labels, result.entry.variant.disclosure, result.describe_tuning()]
            for result in self.method_results
        ]
        note = "Tuning is on the first seed's validation rows, never on test rows."
        return ReportTable("Disclosure and tuning", header, rows, note)

    def create_privacy_table(self) -> ReportTable | None:
        """Create a table of each private method's guarantee and its limits, or None if no method is private."""
        rows = []
        for result in self.successful_results:
            if (budget := result.entry.privacy_budget) and (privacy := result.entry.variant.privacy):
                budget_cells = [f"{value:g}" for value in budget]
                rows.append([result.title, *budget_cells, privacy.trusted_parties, privacy.exclusions])
        distinct_rows = [list(row) for row in dict.fromkeys(map(tuple, rows))]
        header = ["Method", "Epsilon", "Delta", "A node must trust", "Not covered by epsilon"]
        note = "Each guarantee is for one run, and for one added or removed training sample. Class names are public."
        return ReportTable("Differential privacy", header, distinct_rows, note) if rows else None

    def _iter_trials(self) -> Iterator[tuple[dict[str, Any], Trial]]:
        for result in self.method_results:
            for seed, trial in enumerate(result.trials):
                yield {"method": result.entry.name, **result.entry.sweep_point, "seed": seed}, trial

    def _format_cells(self, result: MethodResult) -> dict[str, str]:
        """Format the scores and costs of `result` by column name. A failed result has no cells."""
        if not result.trials:
            return {}
        format_spec = _METRICS[self.metric].format_spec
        scores = [trial.scores[self.metric] for trial in result.trials]
        lower, upper = (format(bound, format_spec) for bound in self.compute_interval(result))
        cells = {self.metric_title: format(fmean(scores), format_spec), "95% interval": f"{lower.rstrip('%')}–{upper}"}
        if len(scores) > 1:
            cells["SD"] = format(stdev(scores), format_spec)
        if self.metric == "auc":
            cells["Accuracy"] = f"{result.get_mean_score('accuracy'):.2%}"
        communication = {
            "Rounds": f"{result.get_median_cost('rounds'):.0f}",
            "MB up": f"{result.get_median_cost('bytes_up') / 1e6:,.2f}",
            "MB down": f"{result.get_median_cost('bytes_down') / 1e6:,.2f}",
        }
        cells |= communication if result.is_federated else dict.fromkeys(communication, EMPTY_CELL)
        return cells | {"Seconds": f"{result.get_median_cost('seconds'):.1f}"}

    def _create_note(self, details: str = "") -> str:
        """Create the note that makes a table self-contained: row counts, seeds, encoders, privacy, skipped rows."""
        seed_count = len(self.successful_results[0].trials)
        seeds = f"{seed_count} seeds, with their standard deviation (SD)" if seed_count > 1 else "1 seed"
        sentences = [
            f"{len(self.dataset.y_train):,} training rows, and the same {len(self.dataset.y_test):,} test rows "
            f"for all. Scores are the mean of {seeds}.",
            details,
            self.dataset.note,
        ]
        titles_by_encoder: dict[str, list[str]] = {}
        for result in self.successful_results:
            titles_by_encoder.setdefault(result.trials[0].encoder, []).append(result.title)
        if set(titles_by_encoder) != {"none"}:
            for encoder, titles in titles_by_encoder.items():
                sentences.append(f"Encoder: {encoder}, for {'; '.join(dict.fromkeys(titles))}.")
        titles_by_budget: dict[tuple[float, float], list[str]] = {}
        for result in self.successful_results:
            if budget := result.entry.privacy_budget:
                titles_by_budget.setdefault(budget, []).append(result.title)
        for (epsilon, delta), titles in titles_by_budget.items():
            sentences.append(f"Private at epsilon={epsilon:g}, delta={delta:g}: {'; '.join(dict.fromkeys(titles))}.")
        if max_skipped := max(trial.skipped_row_count for _, trial in self._iter_trials()):
            sentences.append(f"ON-OC left out up to {max_skipped:,} rows, of classes too small at a node.")
        if self.options.quick:
            sentences.append("This quick run is a smoke test, and its scores are not representative.")
        return " ".join(filter(None, sentences))
