"""Encodes a table's numbers and dates as numeric values, and its categories and free text as term indicators."""

import re
from collections import Counter
from collections.abc import Iterable
from typing import TYPE_CHECKING

import numpy as np
from pydantic import Field

from flower_base.errors import UserError
from flower_base.files.schema import ColumnKind
from flower_base.name_matching import match_columns
from flower_base.storage.store import StoredSchema

if TYPE_CHECKING:
    import pandas as pd
    from scipy import sparse

MAX_FEW_CATEGORIES = 128  # More categories than this need more inputs than an ordinary table has.

_MAX_WORDS = 2000  # This limit and the next bound the inputs of one text column.
_MAX_CATEGORIES = 2**15
_MIN_TERM_ROWS = 3  # A term in fewer rows could only be memorized,
_MIN_ROWS_AMONG_MANY_CATEGORIES = 2  # except that many such categories together cover many rows.
_MAX_TEXT_NORM = 2  # A long text has the norm of a few categories, however many words it has.
_DAY_HOURS = 24
_WEEK_HOURS = 168
_YEAR_HOURS = 8766
_WORD_PATTERN = re.compile(r"\w+")


class ColumnEncoding(StoredSchema):
    """The encoding of one column, inferred from the training rows."""

    name: str = Field(alias="name")
    kind: ColumnKind = Field(alias="kind")
    terms: list[str] = Field(default=[], alias="terms")  # The categories or words with an input, most frequent first.
    is_tokenized: bool = Field(default=False, alias="words")  # Whether the terms are words and not whole values.
    periods: list[int] = Field(default=[], alias="cycles")  # A date's periods, in hours, whose phases are inputs.


def fit_column_encodings(table: pd.DataFrame) -> list[ColumnEncoding]:
    """Infer the encoding of each column of the training `table`."""
    from pandas.api.types import is_datetime64_any_dtype, is_numeric_dtype

    encodings = []
    for name, column in _get_columns_by_name(table).items():
        values = column.infer_objects()
        if is_numeric_dtype(values):
            encodings.append(ColumnEncoding(name=name, kind="number"))
        elif is_datetime64_any_dtype(values):
            encodings.append(_fit_date_encoding(name, values))
        else:
            encodings.append(_fit_text_encoding(name, values))
    return encodings


def encode_table(encodings: list[ColumnEncoding], table: pd.DataFrame) -> tuple[np.ndarray, sparse.csr_array | None]:
    """Return the (rows, values) numeric values, NaN where missing, and the (rows, terms) indicators, if any."""
    columns = _get_columns_by_name(table)
    table_names = match_columns((encoding.name for encoding in encodings), columns)
    if missing_names := [encoding.name for encoding in encodings if encoding.name not in table_names]:
        raise UserError(
            f"The model was trained on columns that this table lacks: {', '.join(missing_names[:10])}. "
            "Add them, or train again without them."
        )
    numeric_columns: list[np.ndarray] = []
    entries = []
    term_count = 0
    for encoding in encodings:
        values = columns[table_names[encoding.name]]
        if encoding.kind != "text":
            numeric_columns += _encode_numeric_column(encoding, values)
        elif encoding.terms:
            rows, term_indices, weights = _encode_text_column(encoding, values)
            entries.append((rows, term_indices + term_count, weights))
            term_count += len(encoding.terms)
    numbers = np.array(numeric_columns).reshape(len(numeric_columns), len(table)).T
    if not entries:
        return numbers, None
    from scipy import sparse

    # All columns go into one matrix, since constructing a SciPy matrix costs as much as encoding a row.
    rows, term_indices, weights = map(np.concatenate, zip(*entries, strict=True))
    return numbers, sparse.csr_array((weights, (rows, term_indices)), (len(table), term_count))


def _get_columns_by_name(table: pd.DataFrame) -> dict[str, pd.Series]:
    columns = {str(name): values for name, values in table.items()}
    if len(columns) < table.shape[1]:
        raise UserError("Two columns of the table have the same name. Rename one of them.")
    return columns


def to_epoch_hours(dates: pd.Series | np.ndarray) -> np.ndarray:
    """Return the hours since 1970 of each of `dates`, in its own time zone, with NaN where it is missing."""
    import pandas as pd

    if not (isinstance(dates.dtype, np.dtype) and dates.dtype.kind == "M"):
        dates = pd.to_datetime(dates).dt.tz_localize(None)
    timestamps = np.asarray(dates).astype("datetime64[s]")
    return (timestamps - np.datetime64(0, "s")) / np.timedelta64(1, "h")


def _fit_date_encoding(name: str, dates: pd.Series) -> ColumnEncoding:
    hours = to_epoch_hours(dates)
    duration = np.ptp(hours[~np.isnan(hours)]) if dates.notna().any() else 0
    has_time_of_day = np.any(hours % _DAY_HOURS > 0)
    periods = [_DAY_HOURS, _WEEK_HOURS, _YEAR_HOURS] if has_time_of_day else [_WEEK_HOURS, _YEAR_HOURS]
    # The phase of a period that the data covers less than once adds nothing to the date itself.
    return ColumnEncoding(name=name, kind="date", periods=[period for period in periods if duration > period])


def _encode_numeric_column(encoding: ColumnEncoding, values: pd.Series) -> list[np.ndarray]:
    """Return a number's values, or a date's time followed by the sines and the cosines of its phases."""
    try:
        if encoding.kind == "number":
            return [values.to_numpy(dtype=np.float64, na_value=np.nan)]
        hours = to_epoch_hours(values)
    except (TypeError, ValueError) as error:
        raise UserError(
            f"Column {encoding.name!r} held {encoding.kind}s in training, but has another type here: {error}."
        ) from error
    phases = [2 * np.pi * (hours % period) / period for period in encoding.periods]
    return [hours, *np.sin(phases), *np.cos(phases)]


def _factorize_text(values: pd.Series) -> tuple[np.ndarray, list[str]]:
    """Return each row's index into the normalized distinct values, and those. The last, "", is for missing values."""
    level_indices, distinct_values = values.factorize()
    levels = [str(value).strip().casefold() for value in distinct_values]
    return np.where(level_indices < 0, len(levels), level_indices), [*levels, ""]


def _extract_terms(level: str, is_tokenized: bool) -> Iterable[str]:
    return dict.fromkeys(_WORD_PATTERN.findall(level)) if is_tokenized and level else [level]


def _fit_text_encoding(name: str, values: pd.Series) -> ColumnEncoding:
    level_indices, levels = _factorize_text(values)
    level_counts = np.bincount(level_indices, minlength=len(levels))
    # The column is free text if most of its values are rare. Its words may still be frequent.
    present_counts = level_counts[:-1]
    is_tokenized = bool(present_counts[present_counts < _MIN_TERM_ROWS].sum() > present_counts.sum() / 2)
    is_tokenized = is_tokenized and not all(map(_WORD_PATTERN.fullmatch, levels[:-1]))  # Codes stay categories.
    term_counts: Counter[str] = Counter()
    for level, count in zip(levels, level_counts.tolist(), strict=True):
        for term in _extract_terms(level, is_tokenized):
            term_counts[term] += count
    has_many_categories = not is_tokenized and len(term_counts) > MAX_FEW_CATEGORIES
    min_count = _MIN_ROWS_AMONG_MANY_CATEGORIES if has_many_categories else _MIN_TERM_ROWS
    min_count = min(min_count, max(len(values) // 10, 1))  # In a tiny table, a tenth of the rows suffices.
    terms = [term for term, count in term_counts.items() if min_count <= count < len(values)]
    terms.sort(key=lambda term: (-term_counts[term], term))
    max_count = _MAX_WORDS if is_tokenized else _MAX_CATEGORIES
    return ColumnEncoding(name=name, kind="text", terms=terms[:max_count], is_tokenized=is_tokenized)


def _encode_text_column(encoding: ColumnEncoding, values: pd.Series) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the row index, the term index and the weight of each nonzero entry of a text column's indicators."""
    level_indices, levels = _factorize_text(values)
    vocabulary = {term: index for index, term in enumerate(encoding.terms)}
    terms_by_level = [
        [vocabulary[term] for term in _extract_terms(level, encoding.is_tokenized) if term in vocabulary]
        for level in levels
    ]
    level_sizes = np.array([len(terms) for terms in terms_by_level])
    level_weights = np.minimum(1, _MAX_TEXT_NORM / np.sqrt(np.maximum(level_sizes, 1))).astype(np.float32)
    level_terms = np.array([index for terms in terms_by_level for index in terms], np.int32)
    row_sizes = level_sizes[level_indices]
    rows = np.arange(len(level_indices), dtype=np.int32).repeat(row_sizes)
    # A row's entries are its level's slice of `level_terms`, located by the difference of their end offsets.
    offsets = (np.cumsum(level_sizes)[level_indices] - np.cumsum(row_sizes))[rows]
    return rows, level_terms[np.arange(len(rows)) + offsets], level_weights[level_indices][rows]
