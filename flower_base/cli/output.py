"""Terminal output that the commands share: a store's models, audit log and budgets, and the result of an evaluation."""

import json
from collections.abc import Mapping, Sequence
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING

from pydantic import BaseModel
from rich.console import Console, RenderableType
from rich.table import Table

from flower_base.errors import UserError, replace_control_characters
from flower_base.storage.audit_log import read_summaries
from flower_base.storage.query_budget import BudgetStatus
from flower_base.storage.store import ModelVersion, Store

if TYPE_CHECKING:
    from flower_base.evaluation.result import EvaluationResult

_TIME_FORMAT = "%Y-%m-%d %H:%M:%S UTC"


def print_lines(*items: RenderableType) -> None:
    """Print lines and tables. Control characters in lines are replaced; a table's cells must be sanitized already."""
    console = Console(markup=False, highlight=False, emoji=False)
    for item in items:
        if isinstance(item, str):
            console.print(replace_control_characters(item), soft_wrap=True)
        else:
            console.print(item)


def open_existing_store(directory: Path) -> Store:
    """Open the store in `directory`, which must exist, so that a mistyped path is not reported as an empty store."""
    if not directory.expanduser().is_dir():
        raise UserError(f"There is no store {directory}. Pass an existing directory as --store.")
    return Store(directory)


def print_model_versions(versions: Sequence[ModelVersion], as_json: bool) -> None:
    """Print one line for each model, and mark the current model with an asterisk."""
    if as_json:
        _print_json_list(versions)
        return
    if not versions:
        print_lines("The store holds no model.")
    for version in versions:
        marker = "*" if version.is_current else " "
        date = version.date.strftime(_TIME_FORMAT) if version.date else "undated"
        scores = ", ".join(f"{name} {score:.4g}" for name, score in version.scores.items())
        privacy = format_privacy(version.epsilon, version.delta)
        details = "; ".join(filter(None, [version.description, ", ".join(version.parties), scores, privacy]))
        print_lines(f"{marker} {version.id}  {date}  {details}")


def print_audit_log(store: Store, as_json: bool) -> None:
    """Print one table for each job in the audit log of `store`, with a row for each type of message."""
    assert store.directory
    summaries = read_summaries(store.directory)
    if as_json:
        _print_json_list(summaries)
        return
    if not summaries:
        print_lines("No node has sent a reply from this store.")
    for (node, job), group in groupby(summaries, lambda summary: (summary.node, summary.job)):
        entries = list(group)
        title = f"{entries[0].time:{_TIME_FORMAT}}: {node} in the {entries[0].method} job {job}"
        model_ids = ", ".join(dict.fromkeys(entry.model_id for entry in entries if entry.model_id))
        table = Table("released", "to", "replies", "rows", "spent", "bytes", box=None)
        for entry in entries:
            texts = map(replace_control_characters, (entry.description, ", ".join(entry.peers)))
            spent = ", ".join(f"{amount:,} {name}" for name, amount in entry.spent.items())
            table.add_row(*texts, f"{entry.message_count:,}", f"{entry.row_count:,}", spent, f"{entry.bytes_out:,}")
        privacy = format_privacy(entries[-1].epsilon, entries[-1].delta)
        print_lines(", ".join(filter(None, [title, model_ids and f"model {model_ids}", privacy])), table, "")


def format_privacy(epsilon: float | None, delta: float | None) -> str:
    """Describe the differential privacy that is spent, or return an empty string if there is none."""
    return "" if epsilon is None else f"epsilon {epsilon:g} and delta {delta:g} spent"


def print_budgets(budgets: Sequence[BudgetStatus], as_json: bool) -> None:
    """Print what is spent and left of each of `budgets`."""
    if as_json:
        _print_json_list(budgets)
        return
    for budget in budgets:
        remainder = "no limit" if budget.limit is None else f"{budget.remaining:,} of {budget.limit:,} left"
        line = f"{budget.name}: {budget.spent:,} spent in the last {budget.window_days} days, {remainder}."
        if budget.next_renewal:
            line += f" The oldest charge expires on {budget.next_renewal}."
        if budget.undated:
            line += f" An earlier version counted {budget.undated:,} more, which have no date and do not count."
        print_lines(line)


def _print_json_list(items: Sequence[BaseModel]) -> None:
    print(json.dumps([item.model_dump(mode="json") for item in items]))


def print_evaluation(
    result: EvaluationResult, title: str, report_path: Path | None, as_json: bool, cost_fields: Mapping[str, float]
) -> None:
    """Print `result` as tables, or as JSON with `cost_fields`, and write an HTML report to any `report_path`."""
    from flower_base.evaluation.report import create_report_tables, save_report

    fields = result.to_json()
    if report_path:
        save_report(report_path, title, result, fields)
    if as_json:
        print(json.dumps(fields | dict(cost_fields), default=str))
        return
    print_lines(title)
    for table in create_report_tables(fields):
        print_lines("", table)
    if report_path:
        print_lines("", f"Wrote {report_path}.")
