"""Exponential backoff for the operations that a service repeats until they succeed."""

import math
import time

_DELAY_INCREMENT = 0.5
_MAX_DELAY = 8.0
_RESET_INTERVAL = 3 * _MAX_DELAY  # A failure this long after the previous retry counts as a first failure.


class RetryTimer:
    """Schedules retries: the first one immediately, and later ones after up to `_MAX_DELAY` seconds."""

    def __init__(self) -> None:
        self._retry_time = -math.inf
        self._delay = 0.0

    @property
    def is_due(self) -> bool:
        return time.monotonic() >= self._retry_time

    def record_failure(self) -> None:
        """Schedule the next retry."""
        now = time.monotonic()
        is_repeated = now < self._retry_time + _RESET_INTERVAL
        self._delay = min(2 * self._delay + _DELAY_INCREMENT, _MAX_DELAY) if is_repeated else 0.0
        self._retry_time = now + self._delay
