"""Infers whether each column holds numbers, dates or text, and raises an error where that is ambiguous."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from flower_base.errors import RemoteSafeError, UserError
from flower_base.files.currencies import is_currency
from flower_base.files.labels import MAX_INFERRED_CLASSES, are_exact_integers
from flower_base.files.parsing.dates import parse_dates
from flower_base.files.parsing.numbers import are_prefixed_codes, parse_numbers
from flower_base.files.parsing.raw_table import RawTable
from flower_base.files.parsing.values import check_not_sparse, get_non_missing_mask, normalize_text
from flower_base.files.schema import ColumnFormat, Schema, are_units_compatible

type Convention = str | None
"""A decimal mark or a date order. None means that every convention gives the same values."""

_ALPHANUMERIC_CODE = r"[A-Z\d][A-Z\d ./-]*"
_MAX_CATEGORY_COUNT = 20  # A column with more distinct numbers is not a list of categories such as 1, 2, 3+.
_SAMPLE_SIZE = 1000  # Parsing a sample first avoids parsing all of a large text column as numbers and as dates.
_EMPTY_STRING = pa.scalar("", pa.large_string())
_NULL_STRING = pa.scalar(None, pa.large_string())
_AMBIGUITY_REMEDIES = {
    "number": "It could contain a decimal mark or a thousands separator. Save the column without thousands "
    "separators, or the file with commas between cells and decimal points.",
    "date": "It could begin with the day, the month or the year. Write the dates as YYYY-MM-DD.",
}


@dataclass
class _ParsedColumn:
    """A column's values under each convention that parses all of its cells."""

    kind: str
    candidates: dict[Convention, Any]
    unit: str | None = None


def convert_columns(
    table: RawTable, names: Iterable[str], kinds: Mapping[str, str], schema: Schema
) -> tuple[dict[str, Any], Schema]:
    """Return the values and formats of the columns `names`. The user's `kinds` override the training `schema`."""
    schema = {name: column for name, column in schema.items() if kinds.get(name, column.kind) == column.kind}
    parsed = {name: _parse_column(table, name, kinds.get(name), schema.get(name)) for name in names}
    expected = {name: _get_expected_convention(table, schema.get(name)) for name in parsed}
    unambiguous = {
        name: next(iter(column.candidates)) for name, column in parsed.items() if len(column.candidates) == 1
    }
    # A column may differ from the other columns as it did in training, unless their convention has changed.
    changed_conventions = {convention for name, convention in unambiguous.items() if convention != expected[name]}
    all_conventions = changed_conventions | set(expected.values())
    values = {}
    formats = {}
    for name, column in parsed.items():
        if name in schema:
            _check_training_format(table, name, column, schema[name])
        file_conventions = changed_conventions if expected[name] else all_conventions
        convention = _resolve_convention(table, name, column, file_conventions, schema.get(name))
        details_by_kind: dict[str, dict[str, Any]] = {
            "number": {"decimal_mark": convention, "unit": column.unit, "separator": table.separator},
            "date": {"date_order": convention},
            "text": {"unit": ""},
        }
        values[name] = column.candidates[convention]
        formats[name] = ColumnFormat.model_validate({"kind": column.kind} | details_by_kind[column.kind])
    return values, formats


def are_labels_text(table: RawTable, name: str, *, is_classification: bool) -> bool:
    """Test whether the label column `name` holds class names, even if they look like numbers.

    Plain integers are never text, so that one party's 1.0 equals another party's 1.
    """
    values = pd.Series(table.get_text(name).unique(), dtype="str")
    values = values[get_non_missing_mask(values)]
    if are_prefixed_codes(values):
        return True
    numbers_by_mark, unit = parse_numbers(values)
    numbers = max(numbers_by_mark.values(), key=lambda candidate: np.isfinite(candidate).sum())
    if not np.isfinite(numbers).all():
        return is_classification or not np.isfinite(numbers).any()
    are_integers = are_exact_integers(numbers)
    spelling_count = values.str.replace(r"[.,]0$", "", regex=True).nunique()
    # As codes, 038.9 differs from 38.9, and 250.10 differs from 250.1.
    are_zero_padded = values.str.match(r"0\d").any() or len(np.unique(numbers)) < spelling_count
    are_ordinals = unit.isalpha() and not unit.isascii() and not is_currency(unit)  # Such as 1级, "grade 1".
    if is_classification or len(values) <= 2 or (are_ordinals and are_integers and len(values) <= MAX_INFERRED_CLASSES):
        return bool(are_zero_padded or unit or not are_integers or values.str.fullmatch(r"\d+[.,]\d{3}").any())
    if not are_zero_padded or len(values) > max(MAX_INFERRED_CLASSES, len(table.row_numbers) / 2):
        return False
    if are_integers or len(values) > MAX_INFERRED_CLASSES:
        raise RemoteSafeError(
            "The labels are numbers, but have leading or trailing zeros, like codes. "
            "Pass --task classification or --task regression (task= in Python)."
        )
    return True


def _parse_column(table: RawTable, name: str, kind: str | None, training_format: ColumnFormat | None) -> _ParsedColumn:
    """Parse the column `name` as `kind`, or else as in training, or else as the first kind that fits."""
    if kind is None and training_format:
        kind = training_format.kind
    if native := table.get_native_values(name):
        native_kind, values = native
        if kind in (None, native_kind):
            return _ParsedColumn(native_kind, {None: values}, "" if np.isfinite(values).any() else None)
    # A model that recorded no unit was trained on a workbook's 12% as 0.12.
    text = table.get_text(name, format_percentages=training_format is None or training_format.unit is not None)
    if kind in (None, "number") and _get_expected_convention(table, training_format) != ",":
        parsed = _parse_plain_numbers(text, table.separator)
        if parsed:
            return parsed
    return _parse_distinct_values(table, name, text, kind, is_trained=training_format is not None)


def _parse_plain_numbers(text: pa.ChunkedArray, separator: str) -> _ParsedColumn | None:
    """Parse numbers quickly, if they have no unit and no point that could be a thousands separator."""
    try:
        for cells in (text[:20], text):  # A failed cast costs as much as a successful one, so try a prefix first.
            numbers = pc.if_else(pc.equal(cells, _EMPTY_STRING), _NULL_STRING, cells).cast(pa.float64()).to_numpy()
    except pa.ArrowInvalid:
        return None
    if np.isinf(numbers).any():
        return None
    if separator == ",":
        has_decimal_point = bool((numbers > np.floor(numbers)).any())
    else:
        cells_with_point = text.filter(pc.match_substring(text, "."))
        if pc.all(pc.match_substring_regex(cells_with_point, r"^[-+]?[1-9]\d{0,2}\.\d{3}$")).as_py():
            return None
        has_decimal_point = len(cells_with_point) > 0
    convention = "." if has_decimal_point and separator else None
    return _ParsedColumn("number", {convention: numbers}, None if np.isnan(numbers).all() else "")


def _parse_distinct_values(
    table: RawTable, name: str, text: pa.ChunkedArray, kind: str | None, *, is_trained: bool
) -> _ParsedColumn:
    """Parse each distinct value of `text` once: as a number, or else as a date, or else as text."""
    value_indices, distinct_values = pd.factorize(pd.Series(text, dtype="str"))
    values = pd.Series(distinct_values)
    counts = np.bincount(value_indices)
    is_present = get_non_missing_mask(values)
    sample = values[is_present].sample(min(is_present.sum(), _SAMPLE_SIZE), random_state=0)
    are_codes = kind is None and are_prefixed_codes(sample)
    for candidate_kind, parse_values in (("number", parse_numbers), ("date", parse_dates)):
        if are_codes or kind not in (None, candidate_kind):
            continue
        if kind is None and is_present.sum() > _SAMPLE_SIZE:
            sample_results, _ = parse_values(sample)
            if not any(np.isfinite(result).any() for result in sample_results.values()):
                continue
        present_results, unit = parse_values(values[is_present])
        results = {convention: _insert_missing(result, is_present) for convention, result in present_results.items()}
        invalid_masks = {convention: is_present & ~np.isfinite(result) for convention, result in results.items()}
        if valid := {convention: results[convention] for convention in results if not invalid_masks[convention].any()}:
            candidates = _expand_candidates(valid, value_indices)
            return _ParsedColumn(candidate_kind, candidates, unit if is_present.any() else None)
        is_invalid = min(invalid_masks.values(), key=np.count_nonzero)
        if kind or _are_typos(values, counts, is_invalid, is_present & ~is_invalid):
            problem = _describe_invalid_value(candidate_kind, is_inferred=kind is None, is_trained=is_trained)
            raise table.create_cell_error(name, int(np.argmax(is_invalid[value_indices])), problem)
    if kind is None:
        check_not_sparse(sample[:20].tolist(), f"{table.path}, column {name!r}", remedy="Or declare it as text.")
    # Index with NumPy: Arrow's `take` would allocate the mean length of the distinct values for every row.
    texts = normalize_text(values, counts).to_numpy(object)[value_indices]
    return _ParsedColumn("text", {None: pd.array(texts, dtype="str")})


def _insert_missing(present_values: np.ndarray, is_present: np.ndarray) -> np.ndarray:
    """Return an array with `present_values` where `is_present` is true, and NaN or NaT elsewhere."""
    values = np.full(len(is_present), None, dtype=present_values.dtype)
    values[is_present] = present_values
    return values


def _expand_candidates(results: Mapping[str, np.ndarray], value_indices: np.ndarray) -> dict[Convention, np.ndarray]:
    """Expand the `results` for distinct values to all rows. If several conventions agree, they merge into None."""
    first, *others = results.values()
    if others and all(np.array_equal(first, other, equal_nan=True) for other in others):
        return {None: first[value_indices]}
    return {convention: result[value_indices] for convention, result in results.items()}


def _are_typos(values: pd.Series, counts: np.ndarray, is_invalid: np.ndarray, is_valid: np.ndarray) -> bool:
    """Test whether the invalid `values` are a few errors, and not categories (1, 2, 3+) or codes (1045, C1046)."""
    invalid_row_count = counts[is_invalid].sum()
    if counts[is_valid].sum() <= invalid_row_count:
        return False
    if is_invalid.sum() > max(1, is_valid.sum() / 10) and invalid_row_count > counts.sum() / 20:
        return False
    are_categories = is_valid.sum() <= _MAX_CATEGORY_COUNT and counts[is_invalid].min() > 1
    are_codes = (
        is_invalid.sum() > 2
        and values[is_invalid].str.fullmatch(_ALPHANUMERIC_CODE).mean() > 0.5
        and values[is_valid].str.isdigit().all()
    )
    return not (are_categories or are_codes)


def _describe_invalid_value(kind: str, *, is_inferred: bool, is_trained: bool) -> str:
    remedy = "Correct or empty the cell, write every cell in one unit, and delete any row of units, notes or totals."
    if is_inferred:
        return f"is not a {kind} like the others. {remedy} If the column holds codes, declare it as text."
    return f"is not a {kind}{' like those in training' if is_trained else ''}. {remedy}"


def _get_expected_convention(table: RawTable, training_format: ColumnFormat | None) -> Convention:
    """Return the convention of training. A date order applies to any file, but a decimal mark only to one separator."""
    if training_format is None:
        return None
    if table.separator and training_format.separator == table.separator:
        return training_format.decimal_mark
    return training_format.date_order


def _check_training_format(table: RawTable, name: str, column: _ParsedColumn, training_format: ColumnFormat) -> None:
    """Raise a `UserError` if the unit or the convention of `column` contradicts `training_format`."""
    training_unit = training_format.unit
    if column.unit is not None and training_unit is not None and not are_units_compatible(column.unit, training_unit):
        actual = f"the unit {column.unit}" if column.unit else "no unit"
        expected = f"the unit {training_unit}" if training_unit else "none"
        raise UserError(
            f"{table.path}, column {name!r} has {actual}, but had {expected} in training. Convert its numbers if "
            "necessary, and write them as in training."
        )
    expected_convention = _get_expected_convention(table, training_format)
    if expected_convention and column.candidates.keys().isdisjoint({None, expected_convention}):
        convention_name = "order of day and month" if training_format.date_order else "decimal mark"
        alternative = ", or as YYYY-MM-DD" if training_format.date_order else ""
        raise UserError(
            f"{table.path}, column {name!r} has another {convention_name} than in training "
            f"({training_format.describe()}). Write it as in training{alternative}."
        )


def _resolve_convention(
    table: RawTable,
    name: str,
    column: _ParsedColumn,
    file_conventions: set[Convention],
    training_format: ColumnFormat | None,
) -> Convention:
    """Choose among the candidates of `column`, by `training_format` and the other columns' `file_conventions`."""
    if len(column.candidates) == 1:
        return next(iter(column.candidates))
    first, *others = column.candidates.values()
    ambiguous_row = int(np.argmax(np.isfinite(first) & np.any([first != other for other in others], axis=0)))
    mark = "." if "." in table.get_text(name)[ambiguous_row].as_py() else ","
    plausible = set(column.candidates) & file_conventions
    if expected_convention := _get_expected_convention(table, training_format):
        plausible.add(expected_convention)
        if column.kind == "number" and table.separator == "," and mark == ".":
            plausible.add(".")  # In a comma-separated file, a point is almost never a thousands separator.
    elif column.kind == "number":
        if not plausible and training_format and training_format.decimal_mark == mark:
            # Another separator may mean another locale, so training is evidence only for a decimal mark.
            plausible = {mark}
        if table.separator in (",", "") and not ("," in file_conventions and mark == ","):
            plausible.add(".")
        elif not plausible and table.separator != ";" and mark == ".":
            plausible = {"."}
    if len(plausible) != 1:
        raise table.create_cell_error(name, ambiguous_row, f"is ambiguous. {_AMBIGUITY_REMEDIES[column.kind]}")
    return plausible.pop()
