"""The output of `flower-dmlp check` and `flower-dmlp train`."""

from collections import Counter
from typing import Any

import pandas as pd
from rich.table import Table

from flower_base.cli.output import print_lines
from flower_base.errors import replace_control_characters
from flower_base.files.labels import Task, infer_task
from flower_base.files.schema import ColumnFormat, get_encoding, schema_of
from flower_dmlp.messages import format_noise_cost
from flower_dmlp.node.labels import Labels
from flower_dmlp.rows import Rows
from flower_dmlp.server.records import TrainingRecord

# These three keep the summary of a wide table readable in a terminal.
_MAX_COLUMNS = 200
_EXAMPLE_COUNT = 3
_MAX_EXAMPLES_LENGTH = 60


def print_data_summary(rows: Rows, task: Task | None) -> None:
    """Print how a table was parsed: its ids, weights and labels, and each feature column."""
    schema = schema_of(rows.x)
    print_lines(f"{len(rows):,} rows, and {len(schema):,} feature columns.")
    if encoding := get_encoding(rows.x):
        print_lines(f"The text encoding is {encoding}.")
    if rows.unique_ids:
        examples = ", ".join(map(repr, rows.unique_ids[:_EXAMPLE_COUNT]))
        repeated = f"repeated ({len(rows.unique_ids):,} are distinct), which only the node with labels may have"
        print_lines(f"Ids are {repeated if rows.has_repeated_ids else 'distinct'}, and begin {examples}.")
    if rows.weights is not None:
        print_lines(f"Weights range from {rows.weights.min():g} to {rows.weights.max():g}.")
    if rows.y is not None:
        is_regression = (task or infer_task(rows.y)) == "regression"
        print_lines(_describe_labels(Labels.from_array(rows.y, is_regression)))

    table = Table("column", "kind", "empty", "distinct", "values", box=None)
    for name, column_format in list(schema.items())[:_MAX_COLUMNS]:
        values = rows.x[name].dropna()
        counts = f"{len(rows) - len(values):,}", f"{values.nunique():,}"
        cells = name, column_format.describe(), *counts, _describe_values(values, column_format)
        table.add_row(*map(replace_control_characters, cells))
    if len(schema) > _MAX_COLUMNS:
        table.caption = f"The first {_MAX_COLUMNS} columns."
    print_lines(table)


def _describe_labels(labels: Labels) -> str:
    if not labels.classes:
        return f"Regression, on values from {labels.values.min():g} to {labels.values.max():g}."
    counts = Counter(labels.values.tolist())
    classes = ", ".join(f"{name} ({counts[index]:,})" for index, name in enumerate(labels.classes))
    return f"Classes: {classes}."


def _describe_values(values: pd.Series, column_format: ColumnFormat) -> str:
    if column_format.kind == "text" or values.empty:
        return ", ".join(sorted(values.unique())[:_EXAMPLE_COUNT])[:_MAX_EXAMPLES_LENGTH]
    if column_format.kind == "number":
        return f"{values.min():.8g} to {values.max():.8g}, mean {values.mean():.8g}"
    return f"{values.min():%Y-%m-%d} to {values.max():%Y-%m-%d}"


def print_disclosure(rows: Rows, max_values: float, score_noise: float) -> None:
    """Print an estimate of what a label holder could recover of each column of `rows`, as a passive party's."""
    from flower_dmlp import disclosure  # Imports scikit-learn.

    value_count = int(min(max_values, disclosure.MAX_SIMULATED_VALUES))
    columns = disclosure.estimate_disclosure(rows.x, value_count, score_noise)
    table = Table("column", "true labels", "made-up labels", box=None)
    for column in sorted(columns, key=lambda column: -column.with_made_up_labels)[:_MAX_COLUMNS]:
        name = replace_control_characters(column.column)
        table.add_row(name, f"{column.with_true_labels:.2f}", f"{column.with_made_up_labels:.2f}")
    if len(columns) > _MAX_COLUMNS:
        table.caption = f"The {_MAX_COLUMNS} most disclosed columns."
    limit = f"the first {value_count} values" if value_count < max_values else f"{value_count} values"
    print_lines(
        "",
        f"The share of each column's variance (R²) that a label holder could recover from {limit}, with a score noise "
        f"of {score_noise:g}, if it knows up to {disclosure.KNOWN_ROW_COUNT} of these rows:",
        table,
        "The true labels are simulated: a column on which the real ones depend most is disclosed more. The node cannot "
        "tell made-up labels from true ones. These aim at all columns, and a holder that aims at one needs a single "
        "value for it. The label holder's own columns, or a better attack, would add to both.",
    )


def get_training_fields(training: TrainingRecord) -> dict[str, Any]:
    """Return the output of `train --json`: the record's stored keys, the preset, and the leader's scores."""
    fields = training.model_dump(mode="json", exclude={"mean_outputs"})
    return fields | {"preset": training.config.preset} | training.get_scores()


def print_training_summary(training: TrainingRecord) -> None:
    """Print the model's id and size, and each node's contribution."""
    print_lines(
        f"Model {training.model_id}: {training.row_count:,} rows, {training.rounds} rounds, "
        f"roster {training.participants_fingerprint}."
    )
    if training.is_encrypted:
        print_lines(f"Training was encrypted: the labels stayed with {training.leader}.")
    leader = training.contributions.get(training.leader)
    if leader and leader.score is not None:
        print_lines(leader.headline(training.leader))
    if training.noise_cost:
        print_lines(format_noise_cost(training.noise_cost, training.n_classes))
    table = Table("node", "rows", "loss with it", "loss without it", box=None)
    for name, contribution in training.contributions.items():
        row_count = training.node_row_counts[name]
        table.add_row(name, f"{row_count:,}", f"{contribution.loss:.4f}", f"{contribution.loss_without:.4f}")
    if table.rows:
        print_lines(table)
    else:
        print_lines(f"The log of {training.leader} has the scores, and any problems with a passive party's data.")
    if training.removed:
        print_lines(
            f"The model lacks {', '.join(training.removed)}, lost during the run. "
            "To include all nodes, restart them and pass --resume."
        )
