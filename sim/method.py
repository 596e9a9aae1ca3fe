"""The interface through which a method runs on every transport of a simulation."""

import time
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, Protocol

from flower_base.errors import UserError
from flower_base.node.identity import NodeIdentity, create_seeded_identity
from flower_base.node.runtime import NodeRuntime
from flower_base.protocol.progress import ProgressCallback
from flower_base.protocol.workflow import JobSpec, Node, Round, Transport
from flower_base.server.session import Session
from flower_base.settings import Settings
from flower_base.transport.local import LocalTransport
from sim.datasets import Dataset
from sim.registry import METHODS, is_custom_method
from sim.spec import Outcome, RunSpec
from sim.user_code import import_user_object

if TYPE_CHECKING:
    from flwr.app import Context, Message
    from flwr.serverapp import Grid

REPLY_TIMEOUT = 6 * 3600.0  # In seconds. A simulated node may share one core with all other nodes.

Candidates = Sequence[Mapping[str, Any]] | Callable[[Dataset], Sequence[Mapping[str, Any]]]


@dataclass(frozen=True)
class PrivacyModel:
    """The limits of a method's differential privacy for one added or removed sample, as a report states them."""

    trusted_parties: str  # Those outside a node against whom `epsilon` does not hold.
    exclusions: str  # The uses of the training rows that `epsilon` does not account for.


@dataclass(frozen=True)
class MethodVariant:
    """A configuration of a method that forms one row of a comparison."""

    title: str
    disclosure: str  # The data that a node sends, as the report describes it.
    config: type[Settings]
    fixed_settings: Mapping[str, Any] = field(default_factory=dict)
    candidates: Candidates = ({},)
    """Settings to try, most promising first. A method that tunes itself reports its choice in `details["chosen"]`."""
    fit: Callable[[RunSpec, Any], Outcome] | None = None  # Replaces a `Method`, for a baseline that sends no messages.
    uses_split: bool = True
    takes_model: bool = False
    supported_settings: Collection[str] = ()  # The fields of `config` that apply. Empty if all do.
    privacy: PrivacyModel | None = None  # Declares that the settings `epsilon` and `delta` give differential privacy.

    def get_privacy_budget(self, settings: Mapping[str, Any]) -> tuple[float, float] | None:
        """Return the (epsilon, delta) of a run with `settings`, or None if it is not differentially private."""
        if not self.privacy:
            return None
        values = self.config.parse(settings).model_dump()
        return None if values["epsilon"] is None else (values["epsilon"], values["delta"])

    def has_setting(self, key: str) -> bool:
        """Return whether a user may override the setting `key`."""
        names = set(self.supported_settings or self.config.model_fields) - {"seed", "preset"}
        return key.replace("-", "_") in names


@dataclass(frozen=True)
class MethodMetadata:
    """A method's section of the settings page, and its variants for row splits and for column splits, by name."""

    title: str
    config: type[Settings]
    by_row: Mapping[str, MethodVariant] = field(default_factory=dict)
    by_column: Mapping[str, MethodVariant] = field(default_factory=dict)


class Method(Protocol):
    """The server and node entry points for each transport. In every call after `prepare`, `spec.nodes` is set."""

    metadata: MethodMetadata

    def prepare(self, spec: RunSpec) -> tuple[Settings, int]:
        """Validate `spec`, and return the parsed settings and the node count: `spec.nodes`, or else a default."""

    def run_locally(self, spec: RunSpec, on_progress: ProgressCallback) -> Outcome:
        """Run the server and all nodes in this process."""

    def run_on_grid(self, spec: RunSpec, grid: Grid, on_progress: ProgressCallback, listen: str | None) -> Outcome:
        """Run the server in a `ServerApp`, accepting direct connections on the address `listen`."""

    def handle_message(self, spec: RunSpec, index: int, message: Message, context: Context) -> Message:
        """Reply to `message` as node `index`, in a `ClientApp`."""

    def run_on_transport(self, spec: RunSpec, transport: Transport, on_progress: ProgressCallback) -> Outcome:
        """Run the server on a `transport` to which all nodes are connected."""

    def create_request_handler(self, spec: RunSpec, index: int) -> Callable[[bytes], bytes]:
        """Create the handler of serialized requests for node `index`, in a long-lived process."""


@dataclass
class JobMethod:
    """A `Method` that consists of a job and a `Node`. Only the transports that use Flower import it."""

    metadata: MethodMetadata
    prepare: Callable[[RunSpec], tuple[Settings, int]]
    create_job_spec: Callable[[RunSpec], JobSpec[Outcome]]
    create_node: Callable[[RunSpec, int, NodeIdentity], Node]
    """Creates the node with the given index, which loads its own partition lazily."""
    protocol_name: str  # The `method` attribute of the job spec and of the nodes.

    def create_runtime(self, spec: RunSpec, index: int) -> NodeRuntime:
        """Create the runtime of node `index`, with an identity derived from the run's seed."""
        identity = create_seeded_identity(get_node_name(index), int(spec.settings.get("seed", 0)), index)
        return NodeRuntime(identity, self.create_node(spec, index, identity), redact_errors=spec.link != "local")

    def run_locally(self, spec: RunSpec, on_progress: ProgressCallback) -> Outcome:
        runtimes = [self.create_runtime(spec, index) for index in range(spec.nodes or 0)]
        return self.run_on_transport(spec, LocalTransport(runtimes), on_progress)

    def run_on_grid(self, spec: RunSpec, grid: Grid, on_progress: ProgressCallback, listen: str | None) -> Outcome:
        from flower_base.transport.message_api_strategy import JobStrategy

        meter = _TrafficMeter(on_progress, lambda: strategy.session)
        strategy: JobStrategy[Outcome] = JobStrategy(
            listen=listen, timeout=REPLY_TIMEOUT, join_timeout=0, on_round=meter.record_round
        )
        strategy.job_spec = self.create_job_spec(spec)
        strategy.start(grid)
        return meter.add_traffic(strategy.result)

    def handle_message(self, spec: RunSpec, index: int, message: Message, context: Context) -> Message:
        from flower_base.transport.client_app import handle_message

        return handle_message(message, context, self.protocol_name, lambda _: self.create_runtime(spec, index))

    def run_on_transport(self, spec: RunSpec, transport: Transport, on_progress: ProgressCallback) -> Outcome:
        meter = _TrafficMeter(on_progress, lambda: session)
        session: Session[Outcome] = Session(
            self.create_job_spec(spec), transport, timeout=REPLY_TIMEOUT, join_timeout=0, on_round=meter.record_round
        )
        return meter.add_traffic(session.run())

    def create_request_handler(self, spec: RunSpec, index: int) -> Callable[[bytes], bytes]:
        return self.create_runtime(spec, index)


@dataclass
class _TrafficMeter:
    """Records a session's cumulative bytes after each training round."""

    on_progress: ProgressCallback
    get_session: Callable[[], Any]
    byte_totals: list[int] = field(default_factory=list)
    was_training: bool = False

    def record_round(self, next_round: Round[Any]) -> None:
        if self.was_training:
            session = self.get_session()
            self.byte_totals.append(session.bytes_up + session.bytes_down)
        self.was_training = next_round.kind == "train"
        self.on_progress(next_round)

    def add_traffic(self, outcome: Outcome) -> Outcome:
        session = self.get_session()
        outcome.bytes_up, outcome.bytes_down = session.bytes_up, session.bytes_down
        if session.stop_requested:
            outcome.details["interrupted"] = True
        for entry, byte_total in zip(outcome.history, self.byte_totals, strict=False):
            entry["bytes"] = byte_total
        return outcome


def load_method(name: str) -> Method:
    """Import the method `name`. Methods are imported on demand, because some import torch."""
    if is_custom_method(name):
        usage = "module:name, as in mine:means for the method `means` in ./mine.py"
        method: Method = import_user_object(name, "The method", usage)
    else:
        method = resolve_name(METHODS[name][0])
    if not hasattr(method, "metadata"):
        raise UserError(
            f"{name} is a {type(method).__name__}, not a method. "
            "Pass the name of an object that sim.methods.simple.simple_method returned."
        )
    return method


def get_node_name(index: int) -> str:
    """Return the name of node `index`. Names sort in index order."""
    return f"node-{index:03d}"


def run_timed(run_server: Callable[[], Outcome]) -> Outcome:
    """Call `run_server`, and store its duration in the outcome."""
    start_time = time.perf_counter()
    outcome = run_server()
    outcome.seconds = time.perf_counter() - start_time
    return outcome
