"""Compares a node's prediction data with its training data: the missing rates, the values, and the ids' spelling.

A value is *unreadable* if it is missing, or is text with none of the terms that the model was trained on.
"""

import math
import zlib
from functools import cached_property
from typing import TYPE_CHECKING, Protocol

import numpy as np
from pydantic import Field

from flower_base.errors import RemoteSafeError, UserError
from flower_base.files import drift
from flower_base.files.schema import ColumnKind
from flower_base.files.value_drift import ValueProfile, describe_value_drift
from flower_base.name_matching import match_columns
from flower_base.storage.store import StoredSchema
from flower_dmlp.ids import find_unpadded_id, measure_padded_widths
from flower_dmlp.owner import Owner
from flower_dmlp.preprocessing.arrays import RawFeatures
from flower_dmlp.preprocessing.feature_encoder import FeatureEncoder
from flower_dmlp.preprocessing.table_encoding import encode_table, to_epoch_hours
from flower_dmlp.rows import MAX_SAMPLE_ROWS, Rows, sample_features, subsample_evenly

if TYPE_CHECKING:
    import pandas as pd

_MIN_LEARNED_ROW_RATE = 0.01  # A model has learned to predict wholly unreadable rows if this fraction of rows were so.
_MAX_RELATIVE_OUTPUT_SHIFT = 0.25  # New categories are harmless below this shift, relative to the outputs' std.
_SUBSTITUTED_TERMS = 20  # That change is measured against this many of a column's most frequent terms.
_MAX_PROFILED_COLUMNS = 1024  # Bounds the size of a stored profile. Wider data is tested on evenly spaced columns.
_ZERO_CATEGORIES = frozenset({"0", "false", "n", "no"})  # An export's default, as 0 is for a number.
_DRIFT_OVERRIDE = "start it with --allow-drift, or pass `Owner(allow_drift=True)`"


class ColumnModel(Protocol):
    """A node's part of a model, in either mode."""

    @property
    def encoder(self) -> FeatureEncoder: ...

    def compute_outputs(self, x: RawFeatures) -> np.ndarray:
        """Return the (rows, outputs) outputs for `x`, as far as the node can compute them."""


class DataProfile(StoredSchema):
    """Statistics of a node's training rows. The defaults stand in for the formats that lack them."""

    column_rates: dict[int, float] = Field(default={}, alias="columns")  # By the index of each non-constant column.
    unreadable_row_rate: float = Field(default=0.8, alias="unread_rows")  # Of rows with only unreadable values.
    output_std: float = Field(default=0.0, alias="spread")
    profiled_columns: list[int] = Field(default=[], alias="profiled_columns")  # The indices of those in `values`.
    values: ValueProfile = Field(default_factory=ValueProfile, alias="values")
    padded_id_widths: dict[int, int] = Field(default={}, alias="padded_id_widths")
    match_rate: float = Field(default=0.0, alias="match_rate")  # In gossip, the fraction of rows that all nodes had.

    @classmethod
    def from_training_data(
        cls,
        model: ColumnModel,
        x: RawFeatures,
        output_std: float,
        *,
        ids: list[str] | None = None,
        matched_count: int = 0,
    ) -> DataProfile:
        """Measure the training rows `x`, on which the model's outputs have the standard deviation `output_std`."""
        values = _RawValues(model.encoder, x)
        columns = values.find_informative_columns()
        is_unreadable = values.is_unreadable[:, columns]
        profiled_columns = subsample_evenly(columns, _MAX_PROFILED_COLUMNS).tolist()
        kinds = [values.kinds[index] for index in profiled_columns]
        profile = cls(
            column_rates=dict(zip(columns.tolist(), is_unreadable.mean(axis=0).tolist(), strict=True)),
            unreadable_row_rate=is_unreadable.all(axis=1).mean(),
            output_std=output_std,
            profiled_columns=profiled_columns,
            values=ValueProfile.from_values(values.to_numbers(profiled_columns), kinds),
            match_rate=matched_count / len(ids) if ids else 0.0,
        )
        profile.record_ids(ids)
        return profile

    def record_ids(self, ids: list[str] | None) -> None:
        """Record how the training `ids` are spelled."""
        self.padded_id_widths = measure_padded_widths(ids or ())

    def check_drift(self, model: ColumnModel, data: Rows, owner: Owner) -> None:
        """Raise `RemoteSafeError` if `data` differs from the training rows in a way that `owner` does not allow."""
        self._check_missing_rates(model, sample_features(data), owner.allow_gaps)
        if owner.allow_drift or not len(data):
            return
        self._check_ids(data.ids or [])
        if self.profiled_columns:
            # The rows of one id are not independent, so only one of them counts.
            last_rows = {id_: row for row, id_ in enumerate(data.ids or range(len(data)))}
            rows = subsample_evenly(np.fromiter(last_rows.values(), int), MAX_SAMPLE_ROWS)
            numbers = _RawValues(model.encoder, data.take_features(rows)).to_numbers(self.profiled_columns)
            is_drifted = self.values.find_shifted_cells(numbers).any(axis=0)
            is_drifted[self.values.find_swapped_columns(numbers)] = True
            self.require_no_drift(model.encoder, is_drifted)

    def _check_ids(self, ids: list[str]) -> None:
        """Raise `RemoteSafeError` if `ids` have lost the leading zeros that the training ids had."""
        if unpadded_id := find_unpadded_id(ids, self.padded_id_widths):
            raise RemoteSafeError(
                "Its ids had leading zeros in training, and have lost them. Export the ids as text or, if every "
                f"party's ids have changed alike, {_DRIFT_OVERRIDE}."
            ) from UserError(f"The first is {unpadded_id!r}.")

    def require_no_drift(self, encoder: FeatureEncoder, is_drifted: np.ndarray) -> None:
        """Raise `RemoteSafeError` if `is_drifted` marks any of the `profiled_columns`. Only its cause names them."""
        if indices := np.compress(is_drifted, self.profiled_columns).tolist():
            names = [encoder.columns[index].name if encoder.columns else str(index) for index in indices]
            raise RemoteSafeError(
                describe_value_drift(f"{len(names)} of its columns", override=_DRIFT_OVERRIDE)
            ) from UserError(f"They are: {drift.format_column_names(names)}.")

    def _check_missing_rates(self, model: ColumnModel, x: RawFeatures, allow_gaps: bool) -> None:
        """Raise an error if `x` has significantly more unreadable rows, or values in a column, than training had.

        With `allow_gaps`, only wholly unreadable rows are tested, and only if the model has not learned such rows.
        """
        row_count = x.shape[0]
        if not row_count or (allow_gaps and self.unreadable_row_rate >= _MIN_LEARNED_ROW_RATE):
            return
        outputs = model.compute_outputs(x)  # This comes first, since its error names an absent column.
        values = _RawValues(model.encoder, x)
        unreadable_count = int(values.is_unreadable[:, list(self.column_rates) or slice(None)].all(axis=1).sum())
        has_inputs = len(model.encoder.source_columns) > 0
        if has_inputs and drift.has_row_drift(unreadable_count, row_count, self.unreadable_row_rate):
            raise RemoteSafeError(
                f"{unreadable_count / row_count:.0%} of its rows have only missing values, or categories that did not "
                "occur in training. Check the export, and exclude the rows for which the node has no data."
            )
        if allow_gaps:
            return
        drifted_columns = drift.find_drifted_columns(values.is_unreadable, self.column_rates)
        if not drifted_columns:
            return
        # New categories, such as the name of a new month, are acceptable if the known ones hardly affect the outputs.
        if all(values.has_new_categories(index) for index in drifted_columns):
            output_shift = model.compute_outputs(values.substitute_known_terms(drifted_columns)) - outputs
            if compute_pooled_std(output_shift) < _MAX_RELATIVE_OUTPUT_SHIFT * self.output_std:
                return
        names = drift.format_column_names([values.names[index] for index in drifted_columns])
        override = "start it with --allow-gaps, or pass `Owner(allow_gaps=True)`"
        raise RemoteSafeError(
            drift.describe_column_drift(f"{len(drifted_columns)} of its columns", override=override)
        ) from UserError(f"They are: {names}.")

    def find_scorable_rows(self, model: ColumnModel, x: RawFeatures) -> np.ndarray:
        """Return a mask of the rows of `x` with a readable value, or of all rows if unreadable rows were learned."""
        if self.unreadable_row_rate >= _MIN_LEARNED_ROW_RATE:
            return np.ones(x.shape[0], bool)
        encodings = model.encoder.columns
        if encodings and hasattr(x, "columns"):  # A fast path: one complete numeric column suffices.
            numeric_names = (encodings[index].name for index in self.column_rates if encodings[index].kind != "text")
            if any(name in x and not x[name].hasnans for name in numeric_names):
                return np.ones(len(x), bool)
        return np.asarray(~_RawValues(model.encoder, x).is_unreadable[:, list(self.column_rates)].all(axis=1))


def compute_pooled_std(outputs: np.ndarray) -> float:
    """Return the standard deviation of (rows, outputs) `outputs`, pooled over the outputs."""
    return float(np.sqrt(outputs.var(axis=0).mean()))


class _RawValues:
    """Raw features in the training column order, with (rows, columns) masks of missing and unreadable values."""

    def __init__(self, encoder: FeatureEncoder, x: RawFeatures) -> None:
        self._encodings = encoder.columns or []
        if encoder.columns is None:
            self._x = _to_float_matrix(x)
            self.names = [str(index) for index in range(self._x.shape[1])]
            self.kinds: list[ColumnKind] = ["number"] * len(self.names)
        else:
            self.names = [encoding.name for encoding in encoder.columns]
            table_names = match_columns(self.names, map(str, x.columns))
            self.kinds = [encoding.kind for encoding in encoder.columns]
            self._x = x.rename(columns=str)[[table_names[name] for name in self.names]]

    @cached_property
    def _is_missing(self) -> np.ndarray:
        return np.asarray(~np.isfinite(self._x) if isinstance(self._x, np.ndarray) else self._x.isna().to_numpy(bool))

    def to_numbers(self, column_indices: list[int]) -> np.ndarray:
        """Return these columns as a matrix of the results of `convert_to_numbers`."""
        if isinstance(self._x, np.ndarray):
            numbers = self._x[:, column_indices].astype(np.float64)
        else:
            columns = [column for _, column in self._x.items()]
            rows = [_convert_series(columns[index], self.kinds[index]) for index in column_indices]
            numbers = np.array(rows).reshape(len(rows), len(self._x)).T
        return np.where(np.isfinite(numbers), numbers, np.nan)

    @cached_property
    def is_unreadable(self) -> np.ndarray:
        is_unreadable: np.ndarray = self._is_missing.copy()
        for index, encoding in enumerate(self._encodings):
            if encoding.kind == "text":
                _, terms = encode_table([encoding], self._x.iloc[:, [index]])
                is_unreadable[:, index] |= terms is None or terms.sum(axis=1) == 0
        return is_unreadable

    def find_informative_columns(self) -> np.ndarray:
        """Return the indices of the readable columns that vary between rows, if only in being missing."""
        if isinstance(self._x, np.ndarray):
            has_distinct_values = np.fmax.reduce(self._x) > np.fmin.reduce(self._x)
        else:
            has_distinct_values = (self._x.nunique() > 1).to_numpy(bool)
        return np.flatnonzero((has_distinct_values | self._is_missing.any(axis=0)) & ~self.is_unreadable.all(axis=0))

    def has_new_categories(self, index: int) -> bool:
        """Return whether the drifted column at `index` has unknown terms, rather than missing values."""
        has_terms = bool(self._encodings and self._encodings[index].terms)
        return has_terms and drift.is_category_drift(self._is_missing[:, index])

    def substitute_known_terms(self, column_indices: list[int]) -> RawFeatures:
        """Return the table with each of the columns replaced by a cycle through its most frequent training terms."""
        terms = {self.names[index]: self._encodings[index].terms[:_SUBSTITUTED_TERMS] for index in column_indices}
        return self._x.assign(**{name: np.resize(cycle, len(self._x)) for name, cycle in terms.items()})


def convert_to_numbers(column: np.ndarray, kind: ColumnKind) -> np.ndarray:
    """Return `column` as floats for a `ValueProfile`: dates in hours, categories as codes, and NaN or None as NaN."""
    if kind == "text":
        codes = {value: _compute_category_code(value) for value in set(column)}
        return np.array([codes[value] for value in column], float)
    return to_epoch_hours(column) if kind == "date" else np.asarray(column, float)


def _compute_category_code(category: object) -> float:
    if category is None:
        return math.nan
    text = str(category).strip().casefold()
    return 0 if text in _ZERO_CATEGORIES else 1 + zlib.crc32(ascii(text).encode())


def _convert_series(column: pd.Series, kind: ColumnKind) -> np.ndarray:
    """Apply `convert_to_numbers` to a column of any pandas dtype."""
    if kind == "date":
        return to_epoch_hours(column)
    if kind == "text":
        return convert_to_numbers(column.to_numpy(object, na_value=None), kind)
    return convert_to_numbers(column.to_numpy(float, na_value=np.nan), kind)


def _to_float_matrix(x: RawFeatures) -> RawFeatures:
    """Return an array as (rows, columns) floats. A sparse matrix becomes one column, missing in all-zero rows."""
    if hasattr(x, "tocsr"):
        magnitudes = abs(x)
        magnitudes.data = np.nan_to_num(magnitudes.data)
        x = np.asarray(magnitudes.sum(axis=1), float)
        x[x == 0] = np.nan
    array = np.asarray(x)
    if array.dtype.kind != "f":
        array = array.astype(np.float64)
    return array.reshape(len(array), math.prod(array.shape[1:]))
