"""What a method is: a job on the server and a node at each party. Neither knows its link.

A job is a generator: `replies = yield Round(requests, ...)`, and its return value is the result.
"""

from collections.abc import Callable, Collection, Generator, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, Literal, Protocol

from flower_base.errors import UserError, format_bullet_list
from flower_base.protocol.messages import ErrorReply
from flower_base.protocol.progress import ProgressEvent
from flower_base.protocol.serialization import ProtocolMessage
from flower_base.storage.audit_log import Disclosure
from flower_base.storage.store import Record

RoundKind = Literal["query", "train", "evaluate"]
"""`train` and `evaluate` go through those hooks of a strategy; `query` is set-up and uncounted."""


LOCAL_ADDRESS = "own"
"""The address of a node in the server's own process, whose bytes cross no network."""


@dataclass(frozen=True)
class Round[P: ProtocolMessage](ProgressEvent):
    """Requests by node name. One request object given to many nodes is encoded once."""

    requests: Mapping[str, ProtocolMessage]
    reply_type: type[P]
    kind: RoundKind = "query"
    is_stoppable: bool = False
    """Whether the job heeds `Replies.stopping`, even if this round is then not sent at all."""


@dataclass(frozen=True)
class RoundMetrics:
    """What a job yields in place of a `Round`, to report a round's metrics. Nothing is sent."""

    kind: RoundKind
    round_number: int
    metrics: Mapping[str, float]


RoundCallback = Callable[[Round[Any]], None]


class NodeFailureError(UserError):
    """Some nodes gave no answer. It is `passing` if one was lost, so a new job may succeed."""

    is_transient = False


@dataclass(frozen=True)
class Replies[P: ProtocolMessage]:
    """Each node that was asked is in `answers` or in `failures`."""

    results: dict[str, P]
    failures: dict[str, ErrorReply]
    stop_requested: bool = False
    """Ctrl-C was pressed or the round cap is reached: wrap up with the best so far."""
    interrupted: bool = False
    """It was Ctrl-C, or a loop that ended with no cap named."""

    def require_all(self, headline: str) -> dict[str, P]:
        """The answers, provided that every node gave one."""
        if self.failures:
            problems = (f"{name}: {failure.reason}" for name, failure in self.failures.items())
            error = NodeFailureError(format_bullet_list(headline, problems))
            error.is_transient = any(failure.code in ("absent", "restarted") for failure in self.failures.values())
            raise error
        return self.results


type Job[T] = Generator[Round[Any] | RoundMetrics, Replies[Any], T]


@dataclass(frozen=True)
class Participant[P: ProtocolMessage]:
    """A node that passed the handshake."""

    public_key: bytes
    nonce: bytes
    """Drawn by the node at each handshake, so a new one shows that it lost its run state."""
    metadata: P


type Participants[P: ProtocolMessage] = Mapping[str, Participant[P]]
"""Members by name, sorted. It is live: a node that restarts gets a new entry."""


@dataclass(frozen=True)
class JobSpec[T]:
    """A job, and the nodes that it needs."""

    method: str
    metadata_type: type[ProtocolMessage]
    create_job: Callable[[Participants[Any]], Job[T]]
    nodes: int | Collection[str] = 1
    """Wait for at least this many nodes, or for exactly these."""
    allow_missing: bool = False
    """After the wait, start with the nodes that came."""
    purpose: str = ""
    """Tells nodes what to prepare for, so that they load no more than the job needs."""
    acquire_lock: Callable[[], AbstractContextManager[object]] = nullcontext
    """Entered before anyone waits for nodes, and left when the job ends."""

    def replace_job[U](self, job: Callable[[Participants[Any]], Job[U]]) -> JobSpec[U]:
        """The same plan, for a job that runs this one's and goes on."""
        fields: dict[str, Any] = vars(self) | {"create_job": job}
        return JobSpec(**fields)


class Node(Protocol):
    """A party's side of a method. It raises `Refusal` for what the server may be told."""

    method: str
    request_types: tuple[type[ProtocolMessage], ...]

    def start_job(self, nonce: bytes, purpose: str) -> ProtocolMessage:
        """Forget the run state, and return the card that the handshake shows the server."""

    def handle_request(self, request: Any) -> ProtocolMessage:
        """Answer a request. After a lost reply, the same request may come again."""

    def describe_disclosure(self, request: Any, reply: Any) -> Disclosure:
        """For its audit: what it has just answered."""

    def get_state(self) -> Record:
        """The run state, for links that give each message to another process."""

    def set_state(self, state: Record) -> None:
        """Continue from a snapshot, in place of `open`."""


class Transport(Protocol):
    """Carries bytes to the addresses of connected nodes, and back."""

    def get_addresses(self) -> Collection[str]:
        """Who is connected now."""

    def send_requests(self, kind: RoundKind, requests: Mapping[str, bytes]) -> None:
        """Send, without waiting."""

    def collect_replies(self, wait: float) -> dict[str, bytes | None]:
        """Replies that have come, or None for a lost one. Waits at most `wait` seconds for any."""
