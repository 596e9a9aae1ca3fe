"""Running one method on one dataset over any transport, and scoring its predictions."""

from collections.abc import Callable
from typing import Any

from flower_base.evaluation.metrics import compute_accuracy, compute_auc, compute_class_recalls, compute_rmse
from flower_base.protocol.progress import ProgressCallback
from sim.datasets import Dataset
from sim.method import load_method, run_timed
from sim.spec import Outcome, RunResult, RunSpec, invalidate_stale_dataset


def run(spec: RunSpec, on_progress: ProgressCallback = lambda _: None) -> RunResult:
    """Train a method, predict the test rows, and score the predictions.

    Parameters
    ----------
    spec : RunSpec
        The method, dataset, partitioning, transport and settings.
    on_progress : callable, optional
        Called with a `ProgressEvent` for each round.

    Returns
    -------
    RunResult
        The test scores, the predictions and the costs.

    Raises
    ------
    UserError
        If `spec` is invalid for the method, or a node fails.
    """
    return run_with_server(spec, lambda resolved_spec: _run_server(resolved_spec, on_progress))


def run_with_server(spec: RunSpec, run_server: Callable[[RunSpec], Outcome]) -> RunResult:
    """Validate `spec` before any process starts, pass it to `run_server`, and score the outcome."""
    invalidate_stale_dataset(spec)
    config, node_count = load_method(spec.method).prepare(spec)
    spec = spec.model_copy(update={"nodes": node_count})
    outcome = run_server(spec)
    dataset = spec.load_dataset()
    return RunResult(spec, config, dataset, outcome, compute_test_scores(dataset, outcome))


def _run_server(spec: RunSpec, on_progress: ProgressCallback) -> Outcome:
    if spec.link == "local":
        return run_timed(lambda: load_method(spec.method).run_locally(spec, on_progress))
    if spec.link == "grpc":
        from sim.transports.grpc import run_over_grpc

        return run_over_grpc(spec, on_progress)
    from sim.transports.flwr_run import run_flower_app

    return run_flower_app(spec, on_progress)


def compute_test_scores(dataset: Dataset, outcome: Outcome) -> dict[str, Any]:
    """Return `rmse` for regression, or else `accuracy`, per-class `recall`, and with two classes `auc`."""
    if dataset.task == "regression":
        return {"rmse": compute_rmse(dataset.y_test, outcome.predictions)}
    y_true, y_pred = dataset.y_test.astype(str), outcome.predictions.astype(str)  # A method may stringify its classes.
    scores: dict[str, Any] = {"accuracy": compute_accuracy(y_true, y_pred)}
    if len(outcome.classes) == 2 and outcome.probabilities is not None and len(set(y_true)) == 2:
        scores["auc"] = compute_auc(y_true == str(outcome.classes[1]), outcome.probabilities[:, 1])
    scores["recall"] = compute_class_recalls(y_true, y_pred)
    return scores
