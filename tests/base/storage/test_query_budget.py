import errno
import math
import os
from concurrent.futures import ThreadPoolExecutor
from datetime import date, timedelta

import pytest

from flower_base.errors import RemoteSafeError, UserError
from flower_base.storage import query_budget
from flower_base.storage.budget_kind import BudgetKind
from flower_base.storage.query_budget import QueryBudget
from flower_base.storage.store import Store

ROWS = BudgetKind("rows", window_days=30, flag="--max-rows", parameter="max_rows")
FIRST_DAY = date(2027, 3, 1)


@pytest.fixture
def set_day(monkeypatch):
    def set_day(day_index):
        monkeypatch.setattr(query_budget, "get_today", lambda: FIRST_DAY + timedelta(day_index))

    set_day(0)
    return set_day


def fail_writes(monkeypatch, error_number):
    def fail(*_):
        raise OSError(error_number, os.strerror(error_number))

    monkeypatch.setattr(Store, "save", fail)


def test_charges_are_stored_by_day_and_outlive_the_budget(tmp_path, set_day):
    QueryBudget(Store(tmp_path), ROWS, 9).charge(2, b"a")
    QueryBudget(Store(tmp_path), ROWS, 9).charge(3)
    set_day(1)
    QueryBudget(Store(tmp_path), ROWS, 9).charge(1)
    expected = {"limit": 9, "charges": {"2027-03-01": 5, "2027-03-02": 1}, "requests": ["61"]}
    assert Store(tmp_path).load("budget-rows").meta == expected


@pytest.mark.parametrize("method", [QueryBudget.require, QueryBudget.charge])
def test_request_over_the_limit_is_refused_with_the_required_limit(method):
    budget = QueryBudget(Store(), ROWS, 5)
    budget.charge(4)
    with pytest.raises(RemoteSafeError, match=r"5 rows in any 30 days.*spent 4.*--max-rows 6 .*Owner\(max_rows=6\)"):
        method(budget, 2)
    assert budget.get_status().spent == 4


def test_require_charges_nothing():
    budget = QueryBudget(Store(), ROWS, 5)
    budget.require(5)
    assert budget.charge(5) == 5


def test_retry_is_free_even_at_the_limit():
    budget = QueryBudget(Store(), ROWS, 5)
    assert [budget.charge(amount, key) for amount, key in [(4, b"a"), (1, b"b"), (4, b"a")]] == [4, 1, 0]


def test_charge_expires_only_after_a_whole_window(set_day):
    budget = QueryBudget(Store(), ROWS, 5)
    budget.charge(3)
    set_day(10)
    budget.charge(2)
    set_day(30)
    with pytest.raises(RemoteSafeError):
        budget.charge(1)
    assert budget.get_status().next_renewal == FIRST_DAY + timedelta(31)
    set_day(31)
    assert budget.get_status().remaining == 3


def test_clock_set_back_frees_nothing(set_day):
    budget = QueryBudget(Store(), ROWS, 5)
    budget.charge(5)
    set_day(-400)
    assert budget.get_status().remaining == 0


def test_status_has_the_limit_that_a_node_last_applied():
    store = Store()
    QueryBudget(store, ROWS, 50).charge(7)
    assert QueryBudget(store, ROWS, 5).get_status().remaining == 43
    with pytest.raises(RemoteSafeError):
        QueryBudget(store, ROWS, 6).require(1)
    status = QueryBudget(store, ROWS, 5).get_status()
    assert (status.limit, status.remaining) == (6, 0)


def test_node_warns_once_from_four_fifths_of_the_limit(caplog):
    budget = QueryBudget(Store(), ROWS, 10)
    budget.charge(7)
    assert not caplog.text
    budget.charge(1)
    budget.charge(1)
    log = "\n".join(record.message for record in caplog.records if record.name != "flwr")  # It may get a copy.
    assert log.count("has spent") == log.count("spent 8 of the 10 rows") == 1


def test_limit_holds_for_concurrent_users_of_one_store(tmp_path):
    def try_to_charge(_):
        try:
            return QueryBudget(Store(tmp_path), ROWS, 100).charge(10)
        except RemoteSafeError:
            return 0

    with ThreadPoolExecutor(8) as pool:
        assert sum(pool.map(try_to_charge, range(24))) == 100


def test_read_only_store_refuses_a_limited_request(monkeypatch):
    fail_writes(monkeypatch, errno.EROFS)
    with pytest.raises(RemoteSafeError, match=r"read-only.*--max-rows inf"):
        QueryBudget(Store(), ROWS, 5).charge(1)


def test_read_only_store_needs_no_count_without_a_limit(monkeypatch):
    fail_writes(monkeypatch, errno.EROFS)
    assert QueryBudget(Store(), ROWS, math.inf).charge(10**9) == 10**9


def test_full_disk_is_an_error_without_a_limit(monkeypatch):
    fail_writes(monkeypatch, errno.ENOSPC)
    with pytest.raises(OSError, match="No space"):
        QueryBudget(Store(), ROWS, math.inf).charge(1)


@pytest.mark.parametrize("limit", [-1, math.nan, None, "5"])
def test_invalid_limit_is_rejected(limit):
    with pytest.raises(UserError, match="`max_rows` must be a count"):
        ROWS.check_limit(limit)
