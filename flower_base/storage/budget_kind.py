"""Declares a query budget. This module imports no library, so the commands can use it without slowing `--help`."""

from dataclasses import dataclass
from numbers import Real

from flower_base.errors import UserError


@dataclass(frozen=True)
class BudgetKind:
    """What a budget counts, and the command-line `flag` and the `Owner` `parameter` that set its limit."""

    name: str  # A plural noun. It is also stored, in the record's name and in the audit log.
    window_days: int
    flag: str
    parameter: str

    def check_limit(self, limit: float) -> None:
        """Raise `UserError` unless `limit` is a count or `math.inf`."""
        if not isinstance(limit, Real) or not limit >= 0:
            raise UserError(f"`{self.parameter}` must be a count of at least 0, or `math.inf`, but is {limit!r}.")
