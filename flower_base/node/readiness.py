"""Whether a node can answer a request now. A service asks first, so that no other node is charged in vain."""

from collections.abc import Callable
from dataclasses import dataclass, field
from tempfile import TemporaryFile
from typing import Protocol, runtime_checkable

from flower_base.errors import RemoteSafeError, TemporaryDirectoryError, UserError
from flower_base.protocol.messages import PingReply, PingRequest
from flower_base.retry_timer import RetryTimer
from flower_base.storage.query_budget import QueryBudget

_TEST_FILE_BYTES = 2**19  # More than the largest temporary file of a request, which is a public key.


@runtime_checkable
class QueryBudgetProvider(Protocol):
    """A node or a job handler whose predictions may count against a budget."""

    def get_query_budget(self) -> QueryBudget | None:
        """Return the budget that the current job's queries are charged to, if any."""


def find_query_budget(source: object) -> QueryBudget | None:
    """Return the budget of `source`, if it is a `QueryBudgetProvider`."""
    return source.get_query_budget() if isinstance(source, QueryBudgetProvider) else None


@dataclass
class ReadinessCheck:
    """After a failure of `node` itself, such as a full disk, refuses pings until the node can write its files again."""

    node: object
    write_audit_entry: Callable[[], None]
    _failure_reason: str = field(default="", init=False)
    _needs_temporary_directory: bool = field(default=False, init=False)
    _retry_timer: RetryTimer = field(default_factory=RetryTimer, init=False)

    def record_error(self, error: Exception, reason: str) -> None:
        """Record that a request raised `error`, unless it merely refuses that request. `reason` is its redaction."""
        if isinstance(error, UserError) and not isinstance(error.__context__, OSError):
            return
        self._failure_reason = reason
        self._needs_temporary_directory |= isinstance(error, TemporaryDirectoryError)
        self._retry_timer.record_failure()  # The write test cannot detect every cause, such as a lack of memory.

    def handle_ping(self, request: PingRequest) -> PingReply:
        """Raise an error unless the node can answer `request.query_count` queries."""
        if self._failure_reason and not self._retry_timer.is_due:
            raise RemoteSafeError(self._failure_reason)
        self.require_recovery()
        budget = find_query_budget(self.node)
        if budget is None:
            return PingReply()
        budget.require(request.query_count)
        return PingReply(remaining_queries=budget.get_status().remaining)

    def require_recovery(self) -> None:
        """If an error is recorded, perform the writes that a request needs. Clear the error unless one raises."""
        if not self._failure_reason:
            return
        if self._needs_temporary_directory:
            _write_temporary_file()
        if budget := find_query_budget(self.node):
            budget.require_writable()
        self.write_audit_entry()
        self._failure_reason = ""


def _write_temporary_file() -> None:
    try:
        with TemporaryFile() as file:
            file.write(bytes(_TEST_FILE_BYTES))
    except OSError as error:
        raise TemporaryDirectoryError from error
