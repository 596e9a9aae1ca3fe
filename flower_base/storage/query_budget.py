"""Persistent limits on how much a node discloses within a sliding window of days, summed over all jobs."""

import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, date, datetime, timedelta

from pydantic import Field

from flower_base.errors import RemoteSafeError
from flower_base.storage.budget_kind import BudgetKind
from flower_base.storage.store import Record, Store, StoredSchema, is_read_only_error

log = logging.getLogger(__name__)

_RECORD_PREFIX = "budget-"
_LOCK_NAME = "count"
_LOCK_TIMEOUT = 60.0  # Another process holds the lock for one read and one write.
_WARNING_FRACTION = 0.8
_MAX_REQUEST_KEYS = 64  # A retry follows its request closely, even if several processes share the store.


class BudgetStatus(StoredSchema):
    """One budget, as the `budget` command shows it. `limit` and `remaining` are None if it is unlimited."""

    name: str = Field(alias="budget")
    window_days: int = Field(alias="days")
    limit: int | None = Field(alias="limit")
    spent: int = Field(alias="spent")
    remaining: int | None = Field(alias="left")
    next_renewal: date | None = Field(alias="renews")  # The day on which the oldest charge leaves the window.
    undated: int = Field(alias="undated")  # What store formats 1 to 3 counted, without dates. It is not in `spent`.


class _Ledger(StoredSchema):
    limit: int | None = Field(alias="limit")  # The owner's limit at the latest request, for the `budget` command.
    charges: dict[date, int] = Field(default_factory=dict, alias="charges")  # By UTC day.
    request_keys: list[str] = Field(default_factory=list, alias="requests")  # Of the latest charges.

    @property
    def spent(self) -> int:
        return sum(self.charges.values())


def get_today() -> date:
    """Return the UTC date."""
    return datetime.now(UTC).date()


class QueryBudget:
    """The budget of `kind` in `store`. `limit` is a count, or `math.inf`.

    A caller calls `require` before it computes a reply, and `charge` before it sends the reply. So a request that fails
    is not charged, and a crash cannot lose a charge. A request with the `request_key` of a recent charge is a retry,
    and is free: the caller must ensure that equal keys mean replies that disclose the same.
    """

    def __init__(self, store: Store, kind: BudgetKind, limit: float) -> None:
        self._store = store
        self._kind = kind
        self._limit = None if limit == math.inf else int(limit)
        self._has_warned = False

    def require(self, amount: int, request_key: bytes = b"") -> None:
        """Raise `RemoteSafeError` if `charge` would, but charge nothing."""
        with self._handle_read_only_store(), self._lock_ledger() as ledger:
            self._compute_charge(ledger, amount, request_key)

    def require_writable(self) -> None:
        """Rewrite the ledger unchanged, to raise the error that storing a charge would."""
        with self._handle_read_only_store(), self._lock_ledger() as ledger:
            self._save_ledger(ledger)

    def charge(self, amount: int, request_key: bytes = b"") -> int:
        """Add `amount`, or raise `RemoteSafeError` if it exceeds the limit. Return what was added: 0 for a retry."""
        with self._handle_read_only_store(), self._lock_ledger() as ledger:
            amount = self._compute_charge(ledger, amount, request_key)
            if amount:
                today = get_today()
                ledger.charges[today] = ledger.charges.get(today, 0) + amount
                if request_key:
                    ledger.request_keys = [*ledger.request_keys, request_key.hex()][-_MAX_REQUEST_KEYS:]
                self._save_ledger(ledger)
                self._warn_near_limit(ledger.spent)
        return amount

    def get_status(self, undated: int = 0) -> BudgetStatus:
        """Return the usage under the limit that a node last applied or, if none has, under this budget's."""
        ledger = self._load_ledger()
        return BudgetStatus(
            name=self._kind.name,
            window_days=self._kind.window_days,
            limit=ledger.limit,
            spent=ledger.spent,
            remaining=None if ledger.limit is None else max(ledger.limit - ledger.spent, 0),
            next_renewal=self._get_expiry(min(ledger.charges)) if ledger.charges else None,
            undated=undated,
        )

    @property
    def _record_name(self) -> str:
        return _RECORD_PREFIX + self._kind.name

    def _get_expiry(self, charge_day: date) -> date:
        """Return the first day that starts a whole window after every moment of `charge_day`."""
        return charge_day + timedelta(self._kind.window_days + 1)

    def _load_ledger(self) -> _Ledger:
        if self._record_name not in self._store:
            return _Ledger(limit=self._limit)
        ledger = _Ledger.model_validate(self._store.load(self._record_name).meta)
        today = get_today()
        ledger.charges = {day: amount for day, amount in ledger.charges.items() if today < self._get_expiry(day)}
        return ledger

    def _save_ledger(self, ledger: _Ledger) -> None:
        self._store.save(self._record_name, Record(ledger.model_dump(mode="json")))

    @contextmanager
    def _handle_read_only_store(self) -> Iterator[None]:
        """Refuse a request that cannot be counted, since a restart would reset a count in memory, if it has a limit."""
        try:
            yield
        except OSError as error:
            if not is_read_only_error(error):
                raise
            if self._limit is not None:
                kind = self._kind
                raise RemoteSafeError(
                    f"The node's store is read-only, so the node cannot count the {kind.name} that it discloses. Make "
                    f"the store writable. Or, to agree to no limit, its owner starts it with {kind.flag} inf, or "
                    f"passes `Owner({kind.parameter}=math.inf)`."
                ) from None

    @contextmanager
    def _lock_ledger(self) -> Iterator[_Ledger]:
        """Yield the ledger, with this budget's limit in it, and exclude other processes."""
        with self._store.acquire_lock(_LOCK_NAME, timeout=_LOCK_TIMEOUT):
            ledger = self._load_ledger()
            if ledger.limit != self._limit or self._record_name not in self._store:
                ledger.limit = self._limit
                self._save_ledger(ledger)
            yield ledger

    def _compute_charge(self, ledger: _Ledger, amount: int, request_key: bytes) -> int:
        if not amount or request_key.hex() in ledger.request_keys:
            return 0
        required = ledger.spent + amount
        if self._limit is not None and required > self._limit:
            kind = self._kind
            raise RemoteSafeError(
                f"The node allows {self._limit:,} {kind.name} in any {kind.window_days} days. It has spent "
                f"{ledger.spent:,}, and this request needs {amount:,}. To agree, its owner starts it with "
                f"{kind.flag} {required} or more, or passes `Owner({kind.parameter}={required})`."
            )
        return amount

    def _warn_near_limit(self, spent: int) -> None:
        if self._limit is not None and spent >= _WARNING_FRACTION * self._limit and not self._has_warned:
            self._has_warned = True
            kind = self._kind
            log.warning(
                f"The node has spent {spent:,} of the {self._limit:,} {kind.name} that it allows in any "
                f"{kind.window_days} days. At the limit it refuses requests, unless its owner raises {kind.flag}."
            )
