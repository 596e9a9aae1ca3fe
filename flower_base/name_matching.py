"""Matching of column names and class labels that differ only in spelling."""

import re
import unicodedata
from collections.abc import Iterable
from difflib import get_close_matches

from flower_base.errors import UserError

# These keep the error for a missing column fast and short, even for a very wide table.
_MAX_SEARCHED_COLUMNS = 2000
_MAX_LISTED_COLUMNS = 20
_MAX_LISTED_NAME_LENGTH = 60


def normalize_label(label: object) -> str:
    """Return a key that is equal for all labels of one class: case is ignored, and 1.0 equals 1."""
    if isinstance(label, float) and label.is_integer():
        label = int(label)
    return str(label).casefold()


def _normalize_column_name(name: str) -> str:
    return re.sub(r"[\s_.-]", "", unicodedata.normalize("NFC", name).casefold())


def match_columns(expected: Iterable[str], available: Iterable[str]) -> dict[str, str]:
    """Map the names in `expected` to their spellings in `available`. Each available name is used at most once.

    Exact matches take precedence. The remaining names are compared without case, white space and `_.-`.
    """
    expected = list(expected)
    available_names = dict.fromkeys(available)
    matches = {name: name for name in expected if name in available_names}
    unmatched_names = [name for name in expected if name not in matches]
    if not unmatched_names:
        return matches
    # Reversed, so that the first of several equivalent names is kept.
    candidates = {_normalize_column_name(name): name for name in reversed(available_names) if name not in matches}
    for name in unmatched_names:
        spelling = candidates.pop(_normalize_column_name(name), None)
        if spelling:
            matches[name] = spelling
    return matches


def find_column(available: Iterable[str], name: str, source: str = "The table") -> str:
    """Return the spelling of `name` in `available`, or raise a `UserError` that names `source` and similar columns."""
    available = list(available)
    if matches := match_columns([name], available):
        return matches[name]
    candidates = {_normalize_column_name(column): column for column in available[:_MAX_SEARCHED_COLUMNS]}
    similar_columns = [candidates[key] for key in get_close_matches(_normalize_column_name(name), candidates)]
    listed_columns = similar_columns or available[:_MAX_LISTED_COLUMNS]
    listing = ", ".join(repr(column[:_MAX_LISTED_NAME_LENGTH]) for column in listed_columns)
    hint = f"Did you mean {listing}?" if similar_columns else f"Name one of its columns: {listing}."
    raise UserError(f"{source} has no column {name!r}. {hint}")
