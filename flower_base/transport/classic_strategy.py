"""A strategy of Flower's classic API that runs a job."""

from dataclasses import dataclass
from typing import Any

from flwr.common import Code, EvaluateIns, EvaluateRes, FitIns, FitRes, Parameters, Scalar, Status
from flwr.server import ClientManager
from flwr.server.strategy import Strategy

from flower_base.protocol.workflow import RoundKind
from flower_base.transport.base_strategy import BaseStrategy, require_positive
from flower_base.transport.classic_server import ClassicTransport
from flower_base.transport.flower_integration import create_empty_parameters


@dataclass(frozen=True)
class _NoOpClientProxy:
    """Represents a node whose round has run. Flower records no metrics of a round with no proxy."""

    cid: str

    def fit(self, ins: FitIns, timeout: float | None, group_id: int | None) -> FitRes:
        return FitRes(Status(Code.OK, ""), create_empty_parameters(), num_examples=0, metrics={})

    def evaluate(self, ins: EvaluateIns, timeout: float | None, group_id: int | None) -> EvaluateRes:
        return EvaluateRes(Status(Code.OK, ""), loss=0.0, num_examples=0, metrics={})


@dataclass(eq=False, repr=False, kw_only=True)
class ClassicJobStrategy[T](BaseStrategy[T], Strategy):
    """A classic strategy that runs a job. It sends and aggregates no parameters.

    Flower does not tell a classic strategy its round count. If that count is passed as `num_rounds`, the job finishes
    in that round with its best model so far. Otherwise the whole job runs in the first round.
    """

    num_rounds: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive("num_rounds", self.num_rounds)

    def initialize_parameters(self, client_manager: ClientManager) -> Parameters:
        """Run the handshake and the job's setup."""
        self._start_job(ClassicTransport(client_manager, self.job_spec.method))
        return create_empty_parameters()

    def configure_fit(
        self, server_round: int, parameters: Parameters, client_manager: ClientManager
    ) -> list[tuple[Any, FitIns]]:
        """Run a training round, if one is pending."""
        return [(proxy, FitIns(create_empty_parameters(), {})) for proxy in self._run_round_for_proxies("train")]

    def aggregate_fit(
        self, server_round: int, results: list[tuple[Any, FitRes]], failures: list[Any]
    ) -> tuple[None, dict[str, Scalar]]:
        """Return the training round's metrics."""
        return None, dict(self._latest_metrics.pop("train", {}))

    def evaluate(self, server_round: int, parameters: Parameters) -> None:
        """End the training at the round cap. There is no global model to evaluate."""
        if server_round == self.num_rounds:
            self._stop_training()
        elif server_round and self.num_rounds is None:
            with self._advance_job() as session:
                session.run_rounds("query", "train")

    def configure_evaluate(
        self, server_round: int, parameters: Parameters, client_manager: ClientManager
    ) -> list[tuple[Any, EvaluateIns]]:
        """Run the job's evaluation and prediction, once its training has ended."""
        proxies = self._run_round_for_proxies("evaluate")
        return [(proxy, EvaluateIns(create_empty_parameters(), {})) for proxy in proxies]

    def aggregate_evaluate(
        self, server_round: int, results: list[tuple[Any, EvaluateRes]], failures: list[Any]
    ) -> tuple[float | None, dict[str, Scalar]]:
        """Return the metrics of the nodes' test data. Flower keeps them only with a loss."""
        metrics = self._latest_metrics.pop("evaluate", {})
        return metrics.get("loss"), dict(metrics)

    def _run_round_for_proxies(self, kind: RoundKind) -> list[_NoOpClientProxy]:
        """Run a pending round of `kind`, and return a proxy for each node. Return none if there was no such round."""
        if not (self.session and self._is_pending(kind)):
            return []
        self._run_round(kind)
        return [_NoOpClientProxy(address) for address in self.session.registry.addresses.values()]
