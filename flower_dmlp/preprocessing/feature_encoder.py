"""Converts a node's raw columns to its network's float32 inputs, dense or sparse."""

from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
from pydantic import Field

from flower_base.errors import RemoteSafeError, UserError
from flower_base.files.schema import ColumnFormat, Schema
from flower_dmlp.preprocessing.arrays import Matrix, NamedArrays, RawFeatures, StoredArrays, to_dense
from flower_dmlp.preprocessing.scaling import (
    DenseScaler,
    ScalingMode,
    SparseScaler,
    find_columns_with_learned_missing,
    migrate_scaler_arrays,
)
from flower_dmlp.preprocessing.table_encoding import (
    MAX_FEW_CATEGORIES,
    ColumnEncoding,
    encode_table,
    fit_column_encodings,
)

_MIN_DENSE_DENSITY = 0.1  # Inputs with a smaller fraction of nonzero entries are faster as a sparse matrix,
_MAX_ALWAYS_DENSE_INPUTS = 64  # unless there are at most this many.
_MAX_IMPUTED_TERMS = 64  # An unknown text is imputed on at most this many terms, so that the inputs stay sparse.
_MAX_RARE_CATEGORY_RATE = 0.025  # A category in a smaller fraction of the rows is rare.
NO_COLUMNS = np.zeros(0, np.int64)


class Imputation(StoredArrays):
    """The training statistics that decide how unknown values are encoded."""

    learned_missing_columns: np.ndarray = Field(alias="learnt_gaps")
    term_means: np.ndarray | None = Field(default=None, alias="blend")  # (terms,), or None if there are no terms.


def migrate_imputation_arrays(arrays: NamedArrays, columns: list[ColumnEncoding] | None) -> NamedArrays:
    """Add the arrays that format 1 lacks. Its models encode an unknown text as zeros."""
    defaults = {"learnt_gaps": NO_COLUMNS}
    if term_count := sum(len(column.terms) for column in columns or []):
        defaults["blend"] = np.zeros(term_count, np.float32)
    return defaults | arrays


@dataclass
class FeatureEncoder:
    """The encoding of a node's columns, fitted to its training rows.

    A value is *unknown* if it is missing, or is text with none of its column's terms, and training had too few such
    values to learn from. It is imputed with a typical value. A *column index* counts the numeric values first, of
    which a date has several, and then the text columns that have terms.
    """

    columns: list[ColumnEncoding] | None  # None unless the training data was a table.
    row_shape: tuple[int, ...]  # The shape of one row's numeric values.
    scaler: DenseScaler | SparseScaler
    imputation: Imputation

    @classmethod
    def fit(cls, x: RawFeatures, mode: ScalingMode) -> tuple[FeatureEncoder, Matrix]:
        """Fit an encoder to `x` with the scaling `mode`. Return the encoder and the (rows, inputs) inputs of `x`."""
        columns = fit_column_encodings(x) if hasattr(x, "columns") else None
        numbers, terms, row_shape = _extract_values(columns, x)
        scaler: DenseScaler | SparseScaler
        if isinstance(numbers, np.ndarray):
            scaler, missing_counts = DenseScaler.fit(numbers, mode, is_image=len(row_shape) > 1)
        else:
            scaler, missing_counts = SparseScaler.fit(numbers, mode)
        term_means = None
        if terms is not None:
            missing_counts = np.r_[missing_counts, _find_texts_without_terms(columns, terms).sum(axis=0)]
            term_means = terms.mean(axis=0).astype(np.float32)
        learned_columns = find_columns_with_learned_missing(missing_counts, numbers.shape[0])
        imputation = Imputation(learned_missing_columns=learned_columns, term_means=term_means)
        encoder = cls(columns, row_shape, scaler, imputation)
        return encoder, encoder._assemble_inputs(numbers, terms)

    @classmethod
    def from_arrays(
        cls, columns: list[ColumnEncoding] | None, row_shape: tuple[int, ...], arrays: NamedArrays
    ) -> FeatureEncoder:
        """Rebuild an encoder from its stored `columns`, `row_shape` and `arrays`, of any format."""
        scaler_type = DenseScaler if "center" in arrays else SparseScaler  # Only a dense scaler stores a center.
        imputation = Imputation.from_arrays(migrate_imputation_arrays(arrays, columns))
        return cls(columns, row_shape, scaler_type.from_arrays(migrate_scaler_arrays(arrays)), imputation)

    def to_arrays(self) -> NamedArrays:
        return self.scaler.to_arrays() | self.imputation.to_arrays()

    @property
    def retained_columns(self) -> np.ndarray:
        """The indices of the numeric columns that are inputs."""
        return self.scaler.retained_columns

    @property
    def source_columns(self) -> np.ndarray:
        """The index of the column that each input is derived from."""
        return np.concatenate([self.scaler.source_columns, self._numeric_count + _map_terms_to_texts(self.columns)])

    @property
    def input_shape(self) -> tuple[int, ...]:
        """The shape of one row as a custom module receives it."""
        return self.row_shape if self.columns is None and self.row_shape else (len(self.source_columns),)

    @property
    def _numeric_count(self) -> int:
        return int(np.prod(self.row_shape))

    def find_rare_categories(self) -> np.ndarray:
        """Return the indices of the inputs for rare categories, most frequent first, or none if they are few."""
        rates = self.imputation.term_means
        if rates is None:
            return NO_COLUMNS
        is_word = np.concatenate([np.full(len(column.terms), column.is_tokenized) for column in self.columns or []])
        terms = np.flatnonzero(~is_word & (rates < _MAX_RARE_CATEGORY_RATE))
        if len(terms) <= MAX_FEW_CATEGORIES:
            return NO_COLUMNS
        return len(self.scaler.source_columns) + terms[np.argsort(-rates[terms], stable=True)]

    def get_schema(self, training_schema: Schema) -> Schema:
        """Return the schema for parsing later files: each column's format in `training_schema`, or else its type."""
        return {
            column.name: training_schema.get(column.name) or ColumnFormat(kind=column.kind)
            for column in self.columns or []
        }

    def transform(self, x: RawFeatures) -> Matrix:
        """Return the (rows, inputs) inputs of `x`."""
        return self.transform_with_missing(x, NO_COLUMNS)[0]

    def transform_with_missing(
        self, x: RawFeatures, column_indices: np.ndarray, outlier_columns: np.ndarray = NO_COLUMNS
    ) -> tuple[Matrix, np.ndarray]:
        """Return the inputs of `x`, and a (rows, column_indices) mask of the values that are missing or have no term.

        In dense `outlier_columns`, a value far outside the training range counts as missing.
        """
        if self.columns is not None and not hasattr(x, "columns"):
            raise RemoteSafeError("The model was trained on named columns. Pass a table with those columns.")
        numbers, terms, row_shape = _extract_values(self.columns, x)
        if np.prod(row_shape) != self._numeric_count:
            raise RemoteSafeError(
                f"The model was trained on rows of shape {self.row_shape}, but these rows have shape {row_shape}. "
                "Pass the same columns, in the same order."
            )
        if outlier_columns.size and isinstance(self.scaler, DenseScaler):
            numbers = self.scaler.mask_outliers(to_dense(numbers), outlier_columns)
        is_missing = np.zeros((numbers.shape[0], len(column_indices)), bool)
        is_text = column_indices >= self._numeric_count
        is_missing[:, ~is_text] = ~np.isfinite(to_dense(numbers[:, column_indices[~is_text]]))
        if terms is not None:
            has_no_terms = _find_texts_without_terms(self.columns, terms)
            is_missing[:, is_text] = has_no_terms[:, column_indices[is_text] - self._numeric_count]
            terms = terms + self._impute_terms(has_no_terms)
        return self._assemble_inputs(numbers, terms), is_missing

    def split_inputs(self, inputs: Matrix) -> tuple[np.ndarray, Matrix]:
        """Split `inputs` into dense (rows, retained columns) numeric values and the remaining indicators."""
        return self.scaler.split_inputs(inputs)

    def get_typical_row(self) -> dict[str, Any]:
        """Return each named column's typical value: its mean or median, or its most frequent term."""
        row: dict[str, Any] = {}
        fill_values = iter(self.scaler.fill_values.tolist())
        for column in self.columns or []:
            if column.kind == "text":
                row[column.name] = next(iter(column.terms), None) or None
            elif column.kind == "number":
                row[column.name] = next(fill_values)
            else:
                hours, *_phases = islice(fill_values, 1 + 2 * len(column.periods))
                row[column.name] = np.datetime64(round(hours / 24), "D")
        return row

    def encode_missing_row(self) -> np.ndarray:
        """Return the (inputs,) inputs of a row in which every value is missing."""
        text_count = _count_texts(self.columns)
        terms = self._impute_terms(np.ones((1, text_count), bool)) if text_count else None
        return to_dense(self._assemble_inputs(np.full((1, self._numeric_count), np.nan), terms))[0]

    def _impute_terms(self, has_no_terms: np.ndarray) -> Matrix:
        """Return (rows, terms) training means for the unknown values in the (rows, texts) mask `has_no_terms`."""
        from scipy import sparse

        assert self.imputation.term_means is not None
        text_indices = _map_terms_to_texts(self.columns)
        frequency_ranks = np.arange(len(text_indices)) - np.searchsorted(text_indices, text_indices)
        is_learned = np.isin(self._numeric_count + text_indices, self.imputation.learned_missing_columns)
        imputed_terms = np.flatnonzero((frequency_ranks < _MAX_IMPUTED_TERMS) & ~is_learned)
        means_by_text = sparse.csr_array(
            (self.imputation.term_means[imputed_terms], (text_indices[imputed_terms], imputed_terms)),
            shape=(has_no_terms.shape[1], len(text_indices)),
        )
        return sparse.csr_array(has_no_terms, dtype=np.float32) @ means_by_text

    def _assemble_inputs(self, numbers: Matrix, terms: Matrix | None) -> Matrix:
        """Scale `numbers` and append `terms`, as a dense or a sparse matrix according to the density."""
        if isinstance(self.scaler, SparseScaler):
            inputs = self.scaler.transform(numbers)
            return inputs.toarray() if _should_be_dense(inputs.nnz, *inputs.shape) else inputs
        scaled = self.scaler.transform(to_dense(numbers))
        if terms is None:
            return scaled
        if _should_be_dense(scaled.size + terms.nnz, len(scaled), scaled.shape[1] + terms.shape[1]):
            return np.hstack([scaled, terms.toarray()])
        from scipy import sparse

        return sparse.hstack([sparse.csr_array(scaled), terms], format="csr")


def _extract_values(
    columns: list[ColumnEncoding] | None, x: RawFeatures
) -> tuple[Matrix, Matrix | None, tuple[int, ...]]:
    """Return the numeric values of `x` as a matrix, its term indicators if any, and the shape of a row."""
    if columns is not None:
        numbers, terms = encode_table(columns, x)
        return numbers, terms, numbers.shape[1:]
    if hasattr(x, "tocsr"):
        return x.tocsr(), None, x.shape[1:]
    try:
        array = np.asarray(x)
        # Wide integers and doubles keep their precision until they are centered.
        dtype = array.dtype if array.dtype.kind in "biuf" else np.float64
        array = array.astype(np.result_type(dtype, np.float32), order="C", copy=False)
    except (TypeError, ValueError) as error:
        raise UserError(
            f"The features are not an array of numbers: {error}. Pass text and dates in a DataFrame, and resize "
            "images to one size."
        ) from error
    return array.reshape(len(array), int(np.prod(array.shape[1:]))), None, array.shape[1:]


def omit_inputs(inputs: Matrix, input_indices: np.ndarray) -> Matrix:
    """Return encoded `inputs` without those at `input_indices`, as a dense matrix if few remain."""
    if not input_indices.size:
        return inputs
    remaining = inputs[:, np.delete(np.arange(inputs.shape[1]), input_indices)]
    return to_dense(remaining) if remaining.shape[1] <= _MAX_ALWAYS_DENSE_INPUTS else remaining


def _count_texts(columns: list[ColumnEncoding] | None) -> int:
    return sum(bool(column.terms) for column in columns or [])


def _map_terms_to_texts(columns: list[ColumnEncoding] | None) -> np.ndarray:
    """Return each term's index among the text columns that have terms."""
    term_counts = [len(column.terms) for column in columns or [] if column.terms]
    return np.repeat(np.arange(len(term_counts)), np.array(term_counts, np.int64))


def _find_texts_without_terms(columns: list[ColumnEncoding] | None, terms: Matrix) -> np.ndarray:
    """Return a (rows, texts) mask of the values that set none of the (rows, terms) indicators `terms`."""
    has_no_terms = np.ones((terms.shape[0], _count_texts(columns)), bool)
    rows, term_indices = terms.nonzero()
    has_no_terms[rows, _map_terms_to_texts(columns)[term_indices]] = False
    return has_no_terms


def _should_be_dense(nonzero_count: int, row_count: int, input_count: int) -> bool:
    return input_count <= _MAX_ALWAYS_DENSE_INPUTS or nonzero_count >= _MIN_DENSE_DENSITY * row_count * input_count
