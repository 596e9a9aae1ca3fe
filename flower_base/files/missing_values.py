"""The strings that stand for a missing value. This module imports no third-party library."""

import re
from collections.abc import Sequence

MISSING_TOKENS = ["", "?", "na", "n/a", "#n/a", "nan", "null", "<na>", "\\n"]
"""The lowercase strings that are missing values in any column."""

_NULL_TOKENS = ["none", "nil", "<nil>", "n.a.", "(null)", "<null>", "[null]", "(blank)", "undefined", "unknown"]
_PLACEHOLDERS = ["missing", "-", "--", "–", "—", ".", "#ref!", "#value!", "#name?", "#div/0!", "#null!", "#num!"]
MISSING_ID_TOKENS = frozenset(MISSING_TOKENS + _NULL_TOKENS + _PLACEHOLDERS)
"""The lowercase strings that are missing ids. As ids, they would join the rows of unrelated entities."""


def find_missing_ids(ids: Sequence[str]) -> list[int]:
    """Return the indices of the `ids` that are empty, or are placeholders such as `NULL`, `NaN` or `\\N`."""
    indices = [index for index, id_ in enumerate(ids) if id_.strip().lower() in MISSING_ID_TOKENS]
    are_country_codes = len(indices) < len(ids) and all(re.fullmatch("[A-Z]{2}", id_) for id_ in ids)  # NA is Namibia.
    return [] if are_country_codes else indices
