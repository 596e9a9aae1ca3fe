"""Progress reporting and cooperative cancellation of long tasks.

The values passed to `report_progress` reach the server, so they must not depend on labels or feature values.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field

from flower_base.errors import RemoteSafeError


@dataclass(frozen=True, kw_only=True)
class ProgressEvent:
    """The progress of a job, for a progress bar or a log."""

    activity: str = ""
    progress: tuple[int, int | None] = (0, None)
    """The number of completed steps, and the maximum number of steps if it is known."""
    metrics: Mapping[str, float] = field(default_factory=dict)  # The metrics of the previous step.
    detail: str = ""  # The description of a node's long task.


ProgressCallback = Callable[[ProgressEvent], None]


@dataclass
class TaskProgress:
    """The progress of handling one request. A node sends heartbeats only once `activity` is set."""

    activity: str = ""
    progress: tuple[int, int | None] = (0, None)
    is_cancelled: bool = False  # Whether the result is no longer needed.


CURRENT_TASK: ContextVar[TaskProgress | None] = ContextVar("current_task", default=None)


def report_progress(activity: str, completed: int = 0, total: int | None = None) -> None:
    """Update the progress of the current task, if any. Raise `RemoteSafeError` if the task is cancelled."""
    task = CURRENT_TASK.get()
    if task is None:
        return
    if task.is_cancelled:
        raise RemoteSafeError("The node cancelled a task, because the server sent another request.")
    task.activity = activity
    task.progress = (completed, total)


def track_progress[T](items: Iterable[T], activity: str, total: int) -> Iterator[T]:
    """Yield `items`, and call `report_progress` before the first item and after each one."""
    report_progress(activity, 0, total)
    for completed, item in enumerate(items, 1):
        yield item
        report_progress(activity, completed, total)
