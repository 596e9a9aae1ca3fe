"""Runs a job from the hooks of a Flower strategy, in either of Flower's APIs.

The hooks send a round's messages themselves. Flower's loops would wait for a crashed ClientApp
until their timeout, and cannot use a direct connection.
"""

import logging
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial

from flower_base.errors import UserError
from flower_base.protocol.workflow import JobSpec, RoundCallback, RoundKind, RoundMetrics, Transport
from flower_base.server.session import Session
from flower_base.storage.pinned_keys import PinnedKeyStore, parse_keys
from flower_base.storage.store import Store
from flower_base.transport.direct_server import open_direct_transport
from flower_base.transport.endpoint import Endpoint
from flower_base.transport.flower_integration import forward_logs_to_flower
from flower_base.transport.flower_transport import FlowerTransport

log = logging.getLogger(__name__)

Metrics = dict[str, float]


@dataclass(eq=False, repr=False, kw_only=True)
class BaseStrategy[T]:
    """The options and the job control that all strategies share.

    It is a dataclass, so that each subclass has an `__init__` that names all of its options.
    A subclass sets `job_spec` in `__post_init__`.
    """

    listen: str | None = None
    timeout: float = 3600
    join_timeout: float = 120
    trust: Mapping[str, str] | None = None
    on_round: RoundCallback | None = None
    on_result: Callable[[T], None] | None = None
    on_metrics: Callable[[int, Metrics], None] | None = None
    job_spec: JobSpec[T] = field(init=False)

    def __post_init__(self) -> None:
        if self.listen is not None:
            Endpoint(self.listen)  # Validates HOST:PORT.
        require_positive("timeout", self.timeout)
        if not self.join_timeout >= 0:
            raise UserError(f"`join_timeout` must be at least 0, but is {self.join_timeout}.")
        forward_logs_to_flower()
        trusted_keys = parse_keys(f"{name}={key}" for name, key in (self.trust or {}).items())
        self._pinned_keys = PinnedKeyStore(self._open_store(), trusted_keys)
        self.session: Session[T] | None = None
        self._latest_metrics: dict[RoundKind, Metrics] = {}
        self._finalizer: weakref.finalize[..., BaseStrategy[T]] | None = None

    def _open_store(self) -> Store:
        """Return the store in which the nodes' keys are pinned."""
        return Store()

    @property
    def finished(self) -> bool:
        """Whether the job has its result. A finished strategy sends nothing."""
        return bool(self.session and self.session.finished)

    @property
    def result(self) -> T:
        """The job's result."""
        if not (self.session and self.finished):
            raise UserError(self._describe_unfinished_job())
        return self.session.result

    def _describe_unfinished_job(self) -> str:
        return (
            f"{type(self).__name__} has no result, because its job has not finished. "
            "If Flower's loop ended first, allow more rounds with `num_rounds`."
        )

    def _create_session[U](
        self,
        job_spec: JobSpec[U],
        flower_transport: FlowerTransport,
        on_metrics: Callable[[RoundMetrics], None] | None = None,
    ) -> Session[U]:
        """Return a session that holds the listening socket, if any, until its job ends."""
        with ExitStack() as resources:
            transport: Transport = flower_transport
            if self.listen:
                transport = resources.enter_context(open_direct_transport(flower_transport, self.listen))
            session = Session(
                job_spec,
                transport,
                timeout=self.timeout,
                join_timeout=self.join_timeout,
                pinned_keys=self._pinned_keys,
                on_round=self.on_round,
                on_metrics=on_metrics,
            )
            session.resources.enter_context(resources.pop_all())
        return session

    def _start_job(self, flower_transport: FlowerTransport) -> None:
        """Run the handshake and the job's setup."""
        self._release_job()
        self._latest_metrics = {}
        record_metrics = partial(_record_metrics, self._latest_metrics, self.on_metrics)
        self.session = self._create_session(self.job_spec, flower_transport, record_metrics)
        # The arguments must not refer to `self`, or an abandoned strategy would never be finalized.
        self._finalizer = weakref.finalize(self, _abandon_job, self.session.resources, self._describe_unfinished_job())
        with self._advance_job() as session:
            session.start()
            session.run_rounds("query")

    def _release_job(self) -> None:
        """Discard an unfinished job, and release its lock on the store and its socket."""
        if self.session and self._finalizer:
            self._finalizer.detach()
            self.session.resources.close()
        if not self.finished:
            self.session = None

    def _is_pending(self, kind: RoundKind) -> bool:
        return bool(self.session and self.session.pending_round and self.session.pending_round.kind == kind)

    def _run_round(self, kind: RoundKind) -> None:
        """If a round of `kind` is pending, run it and the uncounted rounds that follow it."""
        if not self._is_pending(kind):
            return
        with self._advance_job() as session:
            session.run_round()
            if kind == "train":
                session.run_rounds("query")
            else:  # Batches of predictions are not training rounds, so no cap applies to them.
                session.run_rounds("query", "evaluate")

    def _stop_training(self, reason: str = "Reached the round cap, `num_rounds`.") -> None:
        """If the job is still training, have it store its best model so far."""
        if self.session and self.session.pending_round and not self._is_pending("evaluate"):
            log.warning("%s Finishing with the best model so far.", reason)
            with self._advance_job() as session:
                session.request_stop()
                session.run_rounds("query", "train")

    @contextmanager
    def _advance_job(self) -> Iterator[Session[T]]:
        """Release the job if the block raises, and call `on_result` if it finishes the job."""
        assert self.session
        assert self._finalizer
        try:
            yield self.session
        except BaseException:
            self._release_job()
            raise
        if self.finished and self._finalizer.detach() and self.on_result:
            self.on_result(self.session.result)


def require_positive(name: str, value: float | None) -> None:
    """Raise `UserError` unless the option `name` is None or greater than 0."""
    if value is not None and not value > 0:
        raise UserError(f"`{name}` must be greater than 0, but is {value}.")


def reject_unused_options(explanation: str, **is_set_by_name: bool) -> None:
    """Raise `UserError` if an option is set. `explanation` gives the cause and the remedy."""
    for name, is_set in is_set_by_name.items():
        if is_set:
            raise UserError(f"`{name}` has no effect {explanation}.")


def _abandon_job(resources: ExitStack, message: str) -> None:
    log.error(message)
    resources.close()


def _record_metrics(
    latest_metrics: dict[RoundKind, Metrics],
    on_metrics: Callable[[int, Metrics], None] | None,
    round_metrics: RoundMetrics,
) -> None:
    """Keep the metrics for Flower's loop, and pass them to `on_metrics`."""
    metrics = {name: float(value) for name, value in round_metrics.metrics.items()}
    latest_metrics[round_metrics.kind] = metrics
    if on_metrics:
        prefix = "test_" if round_metrics.kind == "evaluate" else ""
        on_metrics(round_metrics.round_number, {prefix + name: value for name, value in metrics.items()})
