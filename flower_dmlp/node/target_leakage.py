"""Detects target leakage: a column that is a copy of the label, or from which the label follows by a simple rule.

A model that is trained on such a column validates perfectly, and fails wherever the label is not yet known.
"""

from collections.abc import Sequence
from itertools import compress

import numpy as np

from flower_base.errors import RemoteSafeError, UserError
from flower_base.files.drift import format_column_names
from flower_base.name_matching import match_columns
from flower_dmlp.node.labels import Labels
from flower_dmlp.preprocessing.arrays import RawFeatures
from flower_dmlp.rows import Rows, enumerate_id_runs, subsample_evenly

_SAMPLE_ROWS = 600  # Enough to detect a copy, shared among the classes,
_MIN_SAMPLE_ROWS_PER_CLASS = 20  # though each class gets at least this many.
_MIN_CLASS_ROWS = 10  # A smaller class could match a column by chance.
_MIN_PAIR_AGREEMENT = 0.96  # The fraction of row pairs that must agree. It tolerates about 1% of stale values.
_MIN_R_SQUARED = 0.99999  # Tolerates the rounding of a target that is in other units.

_RULE_SAMPLE_CELLS = 2**19  # Bounds the time of the test for a rule,
_MAX_RULE_SAMPLE_ROWS = 10_000  # which is precise enough with this many rows.
_MIN_RULE_ROWS = 200  # In a smaller table, an honest column often separates the classes, as in the iris data.
_MIN_MONOTONE_VALUES = 20  # With this many regression targets, even a small table is not monotone by chance.
_MIN_ROWS_PER_LEVEL = 10  # A column with more levels may just identify near-duplicate rows.
_EXTRA_PIECES = 2  # A rule may have this many more intervals than classes, or monotone pieces beyond one.
_CLASS_TOLERANCE = 0.02  # Of the variation in a random order. It corresponds to an error rate of 0.5%.
_REGRESSION_TOLERANCE = 0.005  # The same, for an R² of 0.99997.


def check_target_leakage(data: Rows, rows: np.ndarray, labels: Labels, keep: Sequence[str]) -> None:
    """Raise an error if a column that is not in `keep` determines the `labels` of `rows`."""
    if hasattr(data.x, "tocsr"):
        return
    copies = list(dict.fromkeys(_list_copies(data, rows, labels) + _list_rule_columns(data, rows, labels)))
    allowed_names = match_columns(keep, copies).values()
    leaking_names = [name for name in copies if name not in allowed_names]
    if leaking_names:
        raise RemoteSafeError(
            f"{len(leaking_names)} of its columns leak the label, so the model would fail wherever the label is not "
            "yet known. The node's log names them. Exclude them with --drop or, if they are known before the label, "
            "allow them with --keep COLUMN or `Owner(keep=[COLUMN])`."
        ) from UserError(f"They are: {format_column_names(leaking_names)}.")


def _sample_by_class(labels: Labels, candidates: np.ndarray, row_count: int) -> np.ndarray:
    """Return about `row_count` of the indices `candidates`, sorted by class, or none unless two classes are large."""
    y = labels.values[candidates]
    strata = [candidates[y == index] for index in range(len(labels.classes))] or [candidates]
    stratum_size = max(row_count // len(strata), _MIN_SAMPLE_ROWS_PER_CLASS)
    samples = [subsample_evenly(stratum, stratum_size) for stratum in strata if len(stratum) >= _MIN_CLASS_ROWS]
    return np.concatenate(samples) if len(samples) >= min(len(strata), 2) else candidates[:0]


def _list_copies(data: Rows, rows: np.ndarray, labels: Labels) -> list[str]:
    """List the columns whose values or missingness copy the `labels` of `rows`."""
    sample = _sample_by_class(labels, np.arange(len(rows)), _SAMPLE_ROWS)
    if not len(sample):
        return []
    names, values = _to_numeric(data.take_features(rows[sample]))
    y = labels.values[sample]
    if not labels.classes:
        return list(compress(names, _find_affine_copies(values, y)))
    return list(compress(names, _find_class_copies(values, y) | _find_class_copies(np.isnan(values), y)))


def _list_rule_columns(data: Rows, rows: np.ndarray, labels: Labels) -> list[str]:
    """List the columns from which the `labels` of `rows` follow by thresholds, monotone pieces or a map of categories.

    In the order of such a column, the label hardly varies between successive rows, as in Chatterjee's correlation.
    """
    ids = data.get_ids(rows)  # The rows of an id may be copies of each other, so only its first counts.
    candidates = np.flatnonzero(np.diff(enumerate_id_runs(ids), prepend=-1)) if ids else np.arange(len(rows))
    row_count = np.clip(_RULE_SAMPLE_CELLS // max(np.prod(data.x.shape[1:]), 1), _SAMPLE_ROWS, _MAX_RULE_SAMPLE_ROWS)
    sample = np.random.default_rng(0).permutation(_sample_by_class(labels, candidates, int(row_count)))
    distinct_labels, y = np.unique(labels.values[sample], return_inverse=True)
    is_small = len(sample) < _MIN_RULE_ROWS
    if len(distinct_labels) < 2 or (is_small and (labels.classes or len(distinct_labels) < _MIN_MONOTONE_VALUES)):
        return []

    def compute_steps(ordered_y: np.ndarray) -> np.ndarray:
        """Return 1 for each change of class, or each change of a regression target's rank, of which the range is 1."""
        steps = np.abs(np.diff(ordered_y))
        return steps > 0 if labels.classes else steps / (len(distinct_labels) - 1)

    names, values = _to_numeric(data.take_features(rows[sample]))
    values = np.where(np.isnan(values.T), np.inf, values.T)  # Missing values become one level.
    order = np.argsort(values, stable=True)  # Ties keep their random order.
    values = np.take_along_axis(values, order, axis=1)
    is_tie = values[:, 1:] == values[:, :-1]
    steps = compute_steps(y[order])
    tolerance = compute_steps(y).sum() * (_CLASS_TOLERANCE if labels.classes else _REGRESSION_TOLERANCE)
    if labels.classes:  # A strong but honest predictor must not be reported by chance.
        tolerance = max(tolerance - 2 * tolerance**0.5, 0)
    piece_count = (len(distinct_labels) - 1 if labels.classes else 1) + (0 if is_small else _EXTRA_PIECES)
    is_piecewise = steps.sum(axis=1) <= piece_count + tolerance
    has_few_levels = (~is_tie).sum(axis=1) < len(sample) / _MIN_ROWS_PER_LEVEL
    is_level_map = has_few_levels & ((steps * is_tie).sum(axis=1) <= tolerance)
    return list(compress(names, is_piecewise | is_level_map))


def _to_numeric(x: RawFeatures) -> tuple[list[str], np.ndarray]:
    """Return the column names, and (rows, columns) values with NaN where missing and an integer code for each text."""
    if not hasattr(x, "columns"):
        values = np.asarray(x, np.float64).reshape(len(x), -1)
        return [str(index) for index in range(values.shape[1])], values
    values = np.empty(x.shape)
    for index, (_, column) in enumerate(x.items()):
        if column.dtype.kind in "biuf":
            values[:, index] = column.to_numpy(np.float64, na_value=np.nan)
        else:
            values[:, index] = np.where(column.isna(), np.nan, column.factorize(sort=column.dtype.kind in "mM")[0])
    return [str(name) for name in x.columns], values


def _find_class_copies(values: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Return a mask of the columns in which two rows are equal exactly if their classes are. `y` is sorted."""
    values = np.nan_to_num(values, nan=np.inf)  # Makes missing values equal to each other.
    previous_rows = np.roll(np.arange(len(y)), 1)
    random_rows = np.random.default_rng(0).permutation(len(y))
    same_class = y == y[previous_rows]
    other_class = y != y[random_rows]
    equal_rate = (values[same_class] == values[previous_rows[same_class]]).mean(axis=0)
    unequal_rate = (values[other_class] != values[random_rows[other_class]]).mean(axis=0)
    return np.asarray((equal_rate >= _MIN_PAIR_AGREEMENT) & (unequal_rate >= _MIN_PAIR_AGREEMENT))


def _find_affine_copies(values: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Return a mask of the columns that are an affine function of the regression target `y`, up to rounding."""
    values = values - values.mean(axis=0)
    y = y - y.mean()
    return np.asarray((y @ values) ** 2 > _MIN_R_SQUARED * (y @ y) * np.square(values).sum(axis=0))
