"""Detects a broken export of a table from errors alone, since the querier has no statistics of the training data.

High errors are no evidence by themselves: a batch may be of a class that no node holds. A column has drifted only if
a simple repair makes the nodes recognize the rows again: another unit, or an exchange with another column.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np

from flower_base.files.drift import MIN_LOG_EVIDENCE, compute_log_evidence
from flower_base.protocol.workflow import Job
from flower_onoc.inference.ensemble import Ensemble, NodeErrors
from flower_onoc.models.decoder_profiles import MAX_INDEPENDENT_ZEROS
from flower_onoc.samples import Table

_MIN_ROWS = 12
_MAX_COLUMNS = 100  # The test sends about six probes for each column.

_MIN_BASELINE_RATE = 0.1  # Of unrecognized rows in ordinary data.
_MIN_UNRECOGNIZED_FRACTION = 0.2
_SCREENING_ROWS = 2
_CONFIRMATION_ROWS = 16
_CONFIRMED_REPAIRS = 3
_SUSPECT_COUNT = 4
_SWAP_SUSPECT_COUNT = 2  # Each is exchanged with every other column.
_UNIT_FACTORS = (1e-2, 1e-3, 1e2, 1e3)
_MILD_FACTOR = 5
_MAX_UNREPAIRED_FRACTION = 0.3
_MAX_MINOR_CLASS_SHARE = 0.7  # A class with no larger share of the training rows rarely fills an ordinary batch.
_MIN_SPARSE_COLUMNS = 5  # Where this many columns are rightly all zero, a new class may add another.
_MAX_REFERENCE_ZERO_RATE = 0.02
_NEARLY_ZERO = 1e-30
_MAX_ZERO_COST = -1.5
"""The error of a zero, less that of a missing value, is −log(rate of zeros) − 4.6 in a column that had no gaps."""


class _Repair(NamedTuple):
    """Multiplies the numeric `columns` by `factor`, or without one exchanges the two. NaN empties them."""

    columns: list[int]
    factor: float | None = None

    def apply(self, numbers: np.ndarray) -> np.ndarray:
        repaired = numbers.copy()
        cells = numbers[:, self.columns]
        repaired[:, self.columns] = cells[:, ::-1] if self.factor is None else cells * self.factor
        return repaired


@dataclass
class ValueDriftDetector:
    """Tests batches of a table for `ensemble`. `query_nodes` scores the altered rows, which count as probes."""

    ensemble: Ensemble
    query_nodes: Callable[[Table], Job[NodeErrors]]
    reference: Any  # The nodes' public reference table, if the querier has it.
    passed_zero_columns: set[int]  # The numeric columns that have passed the test for zeros, which adds to it.

    def find_drifted_columns(self, batch: Table, node_errors: NodeErrors) -> Job[list[str]]:
        """Return the names of the broken columns of `batch`, for which the nodes returned `node_errors`."""
        types = {name: column_type for name, column_type in batch.columns.items() if column_type != "text"}
        columns = np.flatnonzero([column_type == "number" for column_type in types.values()]).tolist()
        if len(batch) < _MIN_ROWS or not 0 < len(columns) <= _MAX_COLUMNS:
            return []
        zero_columns = [column for column in columns if not batch.numbers[:, column].any()]
        drifted = []
        if self.ensemble.decoder == "mixture":
            drifted = yield from self._find_unexpected_zeros(batch, zero_columns)
        elif self.reference is not None:
            zero_rates = (Table.from_array_like(self.reference, batch.columns).numbers == 0).mean(axis=0)
            drifted = [column for column in zero_columns if zero_rates[column] <= _MAX_REFERENCE_ZERO_RATE]
        if len(zero_columns) - len(drifted) >= _MIN_SPARSE_COLUMNS:
            drifted = []
        novelty = self.ensemble.compute_novelty(node_errors)
        if not drifted and self._has_excess_novelty(novelty):
            drifted = yield from self._find_repairable_columns(batch, novelty, columns, zero_columns)
        return [list(types)[column] for column in sorted(drifted)]

    def _find_unexpected_zeros(self, batch: Table, zero_columns: list[int]) -> Job[list[int]]:
        """Return the `zero_columns` that are rarely zero in every class. A mixture's errors include that rate."""
        columns = [column for column in zero_columns if column not in self.passed_zero_columns]
        if not columns:
            return []
        # All other cells are missing, so that the errors are those of each column's marginal distribution.
        row = replace(batch[:1], numbers=np.full_like(batch.numbers[:1], np.nan))
        is_altered = np.arange(row.numbers.shape[1]) == np.array(columns)[:, None, None]
        variants = [np.where(mask, value, row.numbers) for value in (0, _NEARLY_ZERO) for mask in is_altered]
        errors, _ = yield from self._score_variants(row, [row.numbers, *variants])
        zero_costs, nearly_zero_costs = np.split(errors[1:, 0] - errors[0], 2)
        zero_weight = min(MAX_INDEPENDENT_ZEROS / row.numbers.shape[1], 1)  # A wide table's model discounts zeros.
        zero_costs = nearly_zero_costs + (zero_costs - nearly_zero_costs) / zero_weight
        is_unexpected = zero_costs.min(axis=1) > _MAX_ZERO_COST
        self.passed_zero_columns.update(np.compress(~is_unexpected, columns).tolist())
        return np.compress(is_unexpected, columns).tolist()

    def _has_excess_novelty(self, novelty: np.ndarray) -> bool:
        count = int((novelty > 0).sum())
        baseline_rate = max(_MIN_BASELINE_RATE, self.ensemble.threshold_rate or 0)
        is_large = count >= _MIN_UNRECOGNIZED_FRACTION * len(novelty)
        return is_large and compute_log_evidence(count, len(novelty), baseline_rate) > MIN_LOG_EVIDENCE

    def _find_repairable_columns(
        self, batch: Table, novelty: np.ndarray, columns: list[int], zero_columns: list[int]
    ) -> Job[list[int]]:
        """Screen many repairs on a few unrecognized rows, and confirm the best ones on other rows."""
        order = np.argsort(novelty)
        unrecognized = order[novelty[order] > 0]
        rows = batch[_select_evenly(unrecognized[len(unrecognized) // 2 :], _SCREENING_ROWS)]
        suspects = yield from self._rank_columns(batch, rows, columns)
        repairs = _list_repairs(suspects)
        if self.ensemble.has_reference:  # Its encoder replaces a missing value with the mean.
            repairs += [_Repair([column], np.nan) for column in zero_columns]
        _, screened = yield from self._score_variants(rows, [repair.apply(rows.numbers) for repair in repairs])
        rows = batch[_select_evenly(unrecognized, _CONFIRMATION_ROWS)]
        # Among the repairs that suffice, prefer those of few columns.
        sort_keys = screened.mean(axis=1), [len(repair.columns) for repair in repairs], screened.clip(min=0).sum(axis=1)
        for index in np.lexsort(sort_keys)[:_CONFIRMED_REPAIRS]:
            if screened[index].min() <= 0 and (yield from self._confirm_repair(repairs[index], rows)):
                return repairs[index].columns
        return []

    def _rank_columns(self, batch: Table, rows: Table, columns: list[int]) -> Job[list[int]]:
        """Sort `columns` by how much the errors of `rows` fall without them."""
        is_mixture = self.ensemble.decoder == "mixture"
        accepts_missing = is_mixture or self.ensemble.has_reference
        fill = np.nan if accepts_missing else np.median(rows.numbers, axis=1, keepdims=True)
        variants = [np.where(np.arange(rows.numbers.shape[1]) == column, fill, rows.numbers) for column in columns]
        errors, _ = yield from self._score_variants(rows, variants)
        remaining_errors = errors.min(axis=2).mean(axis=1)
        if is_mixture:  # A density depends on the unit of each column that it includes.
            cells = np.ma.masked_invalid(batch.numbers[:, columns])
            spreads = abs(cells - cells.mean(axis=0)).mean(axis=0).filled(0)
            remaining_errors += np.log(np.where(spreads > 0, spreads, 1))
        return [columns[index] for index in np.argsort(remaining_errors)]

    def _confirm_repair(self, repair: _Repair, rows: Table) -> Job[bool]:
        """Test whether `repair` makes the nodes recognize `rows`, and a new class is a less likely cause."""
        errors, novelty = yield from self._score_variants(rows, [repair.apply(rows.numbers)])
        if np.mean(novelty > 0) > _MAX_UNREPAIRED_FRACTION:
            return False
        if repair.factor is not None and not np.isnan(repair.factor):
            # Shrinking also repairs a column that is merely large, but then a milder factor does as well.
            mild_factor = _MILD_FACTOR if repair.factor > 1 else 1 / _MILD_FACTOR
            mild_numbers = repair._replace(factor=mild_factor).apply(rows.numbers)
            _, mild_novelty = yield from self._score_variants(rows, [mild_numbers])
            # A heavy tail accepts both, so a mixture also compares their likelihoods, with the change of variables.
            log_jacobian = len(repair.columns) * np.log(repair.factor / mild_factor)
            is_likelier = self.ensemble.decoder == "mixture" and np.median(mild_novelty - novelty) + log_jacobian > 1
            return bool(is_likelier or np.mean(mild_novelty <= 0) < _MAX_UNREPAIRED_FRACTION)
        # A new class may differ from one known class in only these columns.
        sizes = self.ensemble.class_sizes[self.ensemble.active_classes]
        classes = np.unique(errors[0, novelty[0] <= 0].argmin(axis=1))
        return bool(len(classes) > 1 or _MAX_MINOR_CLASS_SHARE < sizes[classes[0]] / sizes.sum() < 1)

    def _score_variants(self, rows: Table, variants: list[np.ndarray]) -> Job[tuple[np.ndarray, np.ndarray]]:
        """Score `rows` with each of `variants` as their numbers.

        Return the errors (variants, rows, active classes), and the novelty (variants, rows).
        """
        table = replace(rows, numbers=np.vstack(variants), texts=np.tile(rows.texts, (len(variants), 1)))
        node_errors = yield from self.query_nodes(table)
        errors = self.ensemble.pool_errors(node_errors).errors[:, self.ensemble.active_classes]
        shape = len(variants), len(rows)
        return errors.reshape(*shape, -1), self.ensemble.compute_novelty(node_errors).reshape(shape)


def _list_repairs(ranked_columns: list[int]) -> list[_Repair]:
    """List the repairs of the first of `ranked_columns`. Several columns may have the same wrong unit."""
    suspects = ranked_columns[:_SUSPECT_COUNT]
    groups = [suspects[:count] for count in range(2, len(suspects) + 1)] + [[column] for column in suspects]
    pairs = [
        [first, second]
        for first, second in combinations(ranked_columns, 2)
        if first in suspects[:_SWAP_SUSPECT_COUNT] or second in suspects
    ]
    return [_Repair(group, factor) for group in groups for factor in _UNIT_FACTORS] + list(map(_Repair, pairs))


def _select_evenly(indices: np.ndarray, count: int) -> np.ndarray:
    """Return the middle element of each of at most `count` equal parts of `indices`."""
    return np.array([part[len(part) // 2] for part in np.array_split(indices, min(count, len(indices)))])
