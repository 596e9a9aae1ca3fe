"""The `local` transport: nodes in this process, which exchange the same encoded messages as remote ones."""

from collections.abc import Callable, Mapping, Sequence

from flower_base.protocol.workflow import JobSpec, RoundCallback, RoundKind, Transport
from flower_base.server.session import Session

LocalHandler = Callable[[bytes], bytes | None]  # A `RequestHandler` that may return None to simulate a lost message.


class LocalTransport(Transport):
    """Calls `handlers` one after another. A handler's address is its index."""

    def __init__(self, handlers: Sequence[LocalHandler]) -> None:
        self.handlers = {str(index): handler for index, handler in enumerate(handlers)}
        self._replies: dict[str, bytes | None] = {}

    def get_addresses(self) -> list[str]:
        return list(self.handlers)

    def send_requests(self, kind: RoundKind, requests: Mapping[str, bytes]) -> None:
        for address, request in requests.items():
            self._replies[address] = self.handlers[address](request)

    def collect_replies(self, timeout: float) -> dict[str, bytes | None]:
        replies = self._replies
        self._replies = {}
        return replies


def run_local_job[T](
    job_spec: JobSpec[T], handlers: Sequence[LocalHandler], on_round: RoundCallback | None = None
) -> T:
    """Run a job on the nodes in `handlers`, and return its result."""
    return Session(job_spec, LocalTransport(handlers), join_timeout=0, on_round=on_round).run()
