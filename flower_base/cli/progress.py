"""Displays a job's progress: a bar in a terminal, and periodic lines in a log."""

import time

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn

from flower_base.protocol.progress import ProgressEvent

_LOG_INTERVAL = 10.0  # Seconds. Shows that a job is alive without flooding a log.


class ProgressDisplay(Progress):
    """Shows the current activity, its step count and metrics, and an upper bound on the remaining time."""

    def __init__(self) -> None:
        console = Console(stderr=True)
        super().__init__(
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            TimeRemainingColumn(),
            console=console,
            transient=True,
            redirect_stdout=False,
            disable=not console.is_terminal,
        )
        self._task = self.add_task("Waiting for nodes", total=None)
        self._activity = ""
        self._last_log_time = 0.0

    def show_event(self, event: ProgressEvent) -> None:
        """Update the display. An `event` without an activity continues the previous one."""
        completed, total = event.progress
        is_new_activity = event.activity not in ("", self._activity)
        if is_new_activity:
            self._activity = event.activity
            self.remove_task(self._task)
            self._task = self.add_task("", total=total)
        fields = [f"{self._activity} {completed}/{total}" if total else self._activity]
        fields += [f"{key} {value:.4g}" for key, value in event.metrics.items()]
        if event.detail:
            fields.append(event.detail)
        self.update(self._task, description=", ".join(fields), completed=completed, total=total)

        if self.disable and (is_new_activity or time.monotonic() - self._last_log_time > _LOG_INTERVAL):
            self._last_log_time = time.monotonic()
            time_remaining = self.tasks[0].time_remaining
            if time_remaining is not None:
                fields.append(f"at most {time_remaining:.0f} s left")
            self.console.out(", ".join(fields), highlight=False)
