"""Printing and saving results, with the package versions that produced them."""

import json
import os
import platform
from collections.abc import Mapping, Sequence
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

from rich.console import Console

from flower_base.evaluation.report_table import ReportTable
from sim.spec import RunResult

_REPORTED_PACKAGES = "flower-onoc-dmlp flwr flwr-datasets torch numpy scipy scikit-learn pandas kymatio"


def print_results(results: Sequence[RunResult]) -> None:
    """Print a table with one row per run."""
    header = ["method", "data", "nodes", "test score", "rounds", "MB", "seconds"]
    notes = " ".join(dict.fromkeys(result.dataset.note for result in results)).strip()
    rows = []
    for summary in map(RunResult.get_summary, results):
        method = summary["method"] if summary["preset"] == "default" else f"{summary['method']} ({summary['preset']})"
        if "epsilon" in summary:
            method += f" (epsilon {summary['epsilon']:g})"
        score = f"RMSE {summary['rmse']:.4g}" if "rmse" in summary else f"{summary['accuracy']:.2%}"
        if "auc" in summary:
            score += f", AUC {summary['auc']:.3f}"
        megabytes = (summary["bytes_up"] + summary["bytes_down"]) / 1e6
        costs = [str(summary["rounds"]), f"{megabytes:.1f}", f"{summary['seconds']:.1f}"]
        rows.append([method, summary["dataset"], str(summary["nodes"]), score, *costs])
    Console().print(ReportTable("", header, rows, notes))


def save_result(result: RunResult, output_directory: Path) -> None:
    """Write `result.json`, `predictions.csv` and, if the run has a history, `history.csv`."""
    import pandas as pd

    from flower_base.files.csv_writer import write_csv

    outcome = result.outcome
    columns = {"id": range(len(outcome.predictions)), "prediction": outcome.predictions}
    if outcome.probabilities is not None:
        for label, probabilities in zip(outcome.classes, outcome.probabilities.T, strict=True):
            columns[f"p_{label}"] = probabilities
    write_csv(output_directory / "predictions.csv", pd.DataFrame(columns | {"label": result.dataset.y_test}))
    if outcome.history:
        write_csv(output_directory / "history.csv", pd.DataFrame(outcome.history))
    (output_directory / "result.json").write_text(json.dumps(result.get_summary(), indent=2) + "\n")


def get_versions() -> dict[str, str]:
    """Return the machine, the Python version, and the versions of the installed packages that can affect a result."""
    versions = {
        "machine": f"{platform.system()} {platform.machine()}, {os.cpu_count()} cores",
        "python": platform.python_version(),
    }
    for package in [*_REPORTED_PACKAGES.split(), "xgboost", "xgboost-cpu"]:
        with suppress(PackageNotFoundError):
            versions[package] = version(package)
    return versions


def save_config(output_directory: Path, config: Mapping[str, Any]) -> None:
    """Write `config.json`, with `config` and the versions."""
    text = json.dumps({"config": config, "versions": get_versions()}, indent=2, default=str)
    (output_directory / "config.json").write_text(text + "\n", encoding="utf-8")
