"""A strategy of Flower's Message API that runs a job."""

import logging
import time
from collections.abc import Callable, Iterable
from itertools import count

from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Result, Strategy

from flower_base.errors import UserError
from flower_base.protocol.workflow import JobSpec, RoundKind
from flower_base.transport.base_strategy import BaseStrategy, require_positive
from flower_base.transport.message_api_server import GridTransport

log = logging.getLogger(__name__)


class JobStrategy[T](BaseStrategy[T], Strategy):
    """A Message API strategy that runs a job. It sends and aggregates no parameters."""

    @property
    def result(self) -> T:
        """The job's result. If Flower's loop ended first, the job is finished now."""
        if self.session and self.session.pending_round:
            self.session.is_interrupted = True  # Flower's loop reached `num_rounds`, by default 3.
            self._stop_training()
            with self._advance_job() as session:
                session.run_remaining_rounds()
        return super().result

    def _run_job[U](self, grid: Grid, job_spec: JobSpec[U]) -> U:
        """Run another job of the method, such as a prediction, outside Flower's loop."""
        return self._create_session(job_spec, GridTransport(grid, job_spec.method)).run()

    def summary(self) -> None:
        """Log the strategy's configuration."""
        *items, last_item = self._describe_configuration().items()
        for name, value in items:
            log.info("  ├──> %s: %s", name, value)
        log.info("  └──> %s: %s", *last_item)

    def _describe_configuration(self) -> dict[str, object]:
        nodes = self.job_spec.nodes
        return {
            "Nodes": f"at least {nodes}" if isinstance(nodes, int) else ", ".join(nodes),
            "Timeouts": f"reply ({self.timeout:g} s) | join ({self.join_timeout:g} s)",
            "Direct connections": self.listen or "off (`listen` is not set)",
        }

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> list[Message]:
        """Run a training round, if one is pending. No message is left for Flower's loop to send."""
        self._reject_config("train_config", config)
        if not self.session:
            self._start_job(GridTransport(grid, self.job_spec.method))
        assert self.session
        with self.session.stop_on_interrupt():
            self._run_round("train")
        return []

    def aggregate_train(self, server_round: int, replies: Iterable[Message]) -> tuple[None, MetricRecord | None]:
        """Return the training round's metrics."""
        return None, self._pop_metric_record("train")

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> list[Message]:
        """Run the job's evaluation and prediction, once its training has ended."""
        self._reject_config("evaluate_config", config)
        self._run_round("evaluate")
        return []

    def aggregate_evaluate(self, server_round: int, replies: Iterable[Message]) -> MetricRecord | None:
        """Return the metrics of the nodes' test data, if they have been evaluated."""
        return self._pop_metric_record("evaluate")

    def _pop_metric_record(self, kind: RoundKind) -> MetricRecord | None:
        metrics = self._latest_metrics.pop(kind, {})
        return MetricRecord(dict(metrics)) if metrics else None

    def _reject_config(self, name: str, config: ConfigRecord | None) -> None:
        if config:
            raise UserError(
                f"`{name}` has the keys {sorted(config)}, but {type(self).__name__} sends no ConfigRecord to its "
                f"nodes. Omit `{name}`, and pass settings in the strategy's `config`."
            )

    def start(
        self,
        grid: Grid,
        initial_arrays: ArrayRecord | None = None,
        num_rounds: int | None = None,
        timeout: float | None = None,
        train_config: ConfigRecord | None = None,
        evaluate_config: ConfigRecord | None = None,
        evaluate_fn: Callable[[int, ArrayRecord], MetricRecord | None] | None = None,
        should_stop: Callable[[int, Result], bool] | None = None,
    ) -> Result:
        """Run the job to its end. The job's result is then in the attribute `result`.

        Parameters
        ----------
        grid : Grid
            The grid of the `ServerApp`.
        initial_arrays : ArrayRecord, optional
            Passed to `evaluate_fn` and returned unchanged. The nodes keep their own models.
        num_rounds : int, optional
            The maximum number of training rounds. The job then keeps its best model so far.
        timeout : float, optional
            Seconds to wait for a reply. It replaces the constructor's `timeout`.
        train_config, evaluate_config : ConfigRecord, optional
            Must be empty, since the nodes get their settings from the strategy's `config`.
        evaluate_fn : callable, optional
            Called with the round's number and `initial_arrays`, before round 1 and after each.
        should_stop : callable, optional
            Called after each round with its number and the `Result` so far. If it returns true,
            training ends as it does at `num_rounds`.

        Returns
        -------
        Result
            The metrics of each round.

        Raises
        ------
        UserError
            If an argument is invalid, if too few nodes join, or if a node's failure stops the job.
        """
        self._reject_config("train_config", train_config)
        self._reject_config("evaluate_config", evaluate_config)
        require_positive("num_rounds", num_rounds)
        require_positive("timeout", timeout)
        self._release_job()
        self.session = None
        self.timeout = timeout or self.timeout

        log.info("Starting %s strategy:", type(self).__name__)
        self.summary()
        start_time = time.monotonic()
        result = Result(arrays=initial_arrays or ArrayRecord())
        try:
            _evaluate_on_server(evaluate_fn, 0, result)
            for server_round in count(1):
                log.info("[ROUND %d%s]", server_round, f"/{num_rounds}" if num_rounds else "")
                self._train_on_nodes(grid, server_round, result)
                self._evaluate_on_nodes(grid, server_round, result)
                _evaluate_on_server(evaluate_fn, server_round, result)
                if should_stop and should_stop(server_round, result):
                    self._stop_training("`should_stop` returned true.")
                    break
                if self.finished or server_round == num_rounds:
                    self._stop_training()
                    break
            self._evaluate_on_nodes(grid, server_round, result)  # If training was stopped.
        finally:
            self._release_job()
        log.info("Strategy execution finished in %.2fs", time.monotonic() - start_time)
        return result

    def _train_on_nodes(self, grid: Grid, server_round: int, result: Result) -> None:
        self.configure_train(server_round, result.arrays, ConfigRecord(), grid)
        _, metrics = self.aggregate_train(server_round, [])
        if metrics:
            log.info("  └──> Training metrics: %s", metrics)
            result.train_metrics_clientapp[server_round] = metrics

    def _evaluate_on_nodes(self, grid: Grid, server_round: int, result: Result) -> None:
        self.configure_evaluate(server_round, result.arrays, ConfigRecord(), grid)
        if metrics := self.aggregate_evaluate(server_round, []):
            log.info("  └──> Evaluation metrics: %s", metrics)
            result.evaluate_metrics_clientapp[server_round] = metrics


def _evaluate_on_server(
    evaluate_fn: Callable[[int, ArrayRecord], MetricRecord | None] | None, server_round: int, result: Result
) -> None:
    if evaluate_fn and (metrics := evaluate_fn(server_round, result.arrays)) is not None:
        log.info("  └──> Server-side metrics: %s", metrics)
        result.evaluate_metrics_serverapp[server_round] = metrics
