"""What a passive party has spent and has left of its budgets."""

from pydantic import Field

from flower_base.storage.query_budget import BudgetStatus, QueryBudget
from flower_base.storage.store import Record, Store, StoredSchema
from flower_dmlp.owner import ID_BUDGET, VALUE_BUDGET, Owner

_UNDATED_RECORD_NAME = "released"


class _UndatedUsage(StoredSchema):
    """The counters of formats 2 and 3."""

    id_count: int = Field(default=0, alias="ids")
    vector_counts: dict[str, dict[str, int]] = Field(default_factory=dict, alias="vectors")
    """By training, and then by side and block, the number of vectors that were multiplied."""


def load_budgets(store: Store) -> list[BudgetStatus]:
    """Return the budgets of values and of ids in `store`. One that no node has used has the default limit."""
    record = store.load(_UNDATED_RECORD_NAME) if _UNDATED_RECORD_NAME in store else Record()
    undated = _UndatedUsage.model_validate(record.meta)
    undated_value_count = sum(max(counts.values()) for counts in undated.vector_counts.values())
    return [
        QueryBudget(store, VALUE_BUDGET, Owner.max_values).get_status(undated_value_count),
        QueryBudget(store, ID_BUDGET, Owner.max_ids).get_status(undated.id_count),
    ]
