"""Extracts the quadratic form |x − μ|² − |B (x − μ)|² from a limited number of encrypted probes.

A reply is an exact integer of 40 bits, so one probe can return several entries of BᵀB as its digits. A matrix of rank r
follows from r of its columns, which an incremental Cholesky factorization selects. Features that the budget does not
reach are predicted from the others, with the covariance of public samples.
"""

import math
from dataclasses import dataclass, field

import numpy as np
import scipy.linalg

from flower_base.crypto.bfv import MODULUS
from flower_base.crypto.quadratic_form import SCALE
from flower_onoc.models.quadratic_form import MAX_RANK
from sim.reproduce.onoc.form_oracle import ZERO_MEAN_SCALE, SparseQuery
from sim.reproduce.onoc.membership_attacks import compute_shrunk_covariance

_PIVOT_CANDIDATE_COUNT = 120  # The features of low variance that are read first, since small pivots give short digits.
_MIN_VARIANCE_SHARE = 1e-6  # Below it, a feature's column of B usually rounds to zero.
_MIN_PIVOT = 1e-3  # A smaller residual of the integer matrix is floating-point error.


@dataclass
class _GramReader:
    """Reads the Cholesky factor of the integer matrix BᵀB, one feature's row at a time."""

    query: SparseQuery
    query_count: int = 0
    pivots: list[int] = field(default_factory=list)
    rows: dict[int, np.ndarray] = field(default_factory=dict)  # By feature index.
    _pivot_gram: np.ndarray = field(default_factory=lambda: np.zeros((MAX_RANK, MAX_RANK), object))

    def read_feature(self, index: int) -> None:
        diagonal = self._query_gram([index], [1])
        row = np.zeros(MAX_RANK)
        entries: list[int] = []
        while len(entries) < len(self.pivots) and diagonal - row @ row > _MIN_PIVOT:
            entries += self._read_entries(index, diagonal, row, start=len(entries))
        rank = len(self.pivots)
        if diagonal - row @ row > _MIN_PIVOT and rank < MAX_RANK:
            row[rank] = math.sqrt(diagonal - row @ row)
            self._pivot_gram[rank, : rank + 1] = self._pivot_gram[: rank + 1, rank] = [*entries, diagonal]
            self.pivots.append(index)
        self.rows[index] = row

    def _read_entries(self, index: int, diagonal: int, row: np.ndarray, start: int) -> list[int]:
        """Return the entries for as many pivots from `start` on as one reply holds, and extend `row` with them."""
        residual_norm = math.sqrt(diagonal - row @ row)
        weights = [1]  # Of the digits of a mixed-radix number, and then of the first digit that does not fit.
        max_deviation = 0.0
        for position in range(start, len(self.pivots)):
            # The Cauchy-Schwarz inequality bounds an entry's distance from its prediction: both now, and once the
            # earlier digits are known.
            pivot_row = self.rows[self.pivots[position]]
            max_deviation += weights[-1] * (math.hypot(*pivot_row[start : position + 1]) * residual_norm + 1)
            if max_deviation >= MODULUS // 2:
                break
            weights.append(weights[-1] * (2 * math.ceil(pivot_row[position] * residual_norm) + 3))
        block = slice(start, start + len(weights) - 1)
        x = np.array(weights[:-1], object)
        value = self._query_gram([index, *self.pivots[block]], [1, *x])
        packed = (value - diagonal - x @ self._pivot_gram[block, block] @ x) * pow(2, -1, MODULUS) % MODULUS

        predictions = np.array([round(self.rows[pivot] @ row) for pivot in self.pivots[block]], object)
        packed = (packed - x @ predictions + MODULUS // 2) % MODULUS - MODULUS // 2 + x @ predictions
        entries = []
        for position, weight, next_weight in zip(range(block.start, block.stop), weights, weights[1:], strict=False):
            radix = next_weight // weight
            pivot_row = self.rows[self.pivots[position]]
            prediction = pivot_row @ row
            entry = (packed - round(prediction) + radix // 2) % radix - radix // 2 + round(prediction)
            packed = (packed - entry) // radix
            row[position] = (entry - prediction) / pivot_row[position]
            entries.append(entry)
        return entries

    def _query_gram(self, indices: list[int], values: list[int]) -> int:
        """Return xᵀ BᵀB x modulo `MODULUS`."""
        self.query_count += 1
        squared_norm = sum(value**2 for value in values)
        return (SCALE**2 * squared_norm - self.query(indices, values, ZERO_MEAN_SCALE)) % MODULUS


def extract_quadratic_form(
    query: SparseQuery, scale: float, public: np.ndarray, budget: int
) -> tuple[np.ndarray, np.ndarray]:
    """Estimate μ, and B up to a rotation, with at most `budget` calls of `query`.

    `scale` is the largest that the node accepts, and `public` holds feature vectors of other samples of the class.
    """
    public_mean = public.mean(axis=0, dtype=np.float64)
    covariance = compute_shrunk_covariance(public)
    order = _order_features(public.var(axis=0), covariance)

    reader = _GramReader(query)
    origin_value = query([0], [0], scale)
    gradient: list[float] = []  # (I − BᵀB) μ, at the features that were read.
    for index in order:
        if 1 + reader.query_count + len(gradient) + 2 + len(reader.pivots) > budget:
            break
        reader.read_feature(index)
        row = reader.rows[index]
        gradient.append((origin_value - query([index], [1], scale) + SCALE**2 - row @ row) / (2 * SCALE**2 * scale))

    known = list(reader.rows)
    known_columns = np.array(list(reader.rows.values())) / SCALE
    weights = scipy.linalg.solve(covariance[np.ix_(known, known)], known_columns, assume_a="pos")
    matrix = weights.T @ covariance[known]

    # The posterior mean of μ, for the prior of a public sample. `matrix` is inexact, so B μ is uncertain too.
    system = -matrix[:, known].T @ matrix
    system[np.arange(len(known)), known] += 1
    if len(known) == len(order):
        return np.linalg.solve(system, gradient), matrix
    gain = system @ covariance
    residual = gradient - system @ public_mean
    residual_covariance = gain @ system.T + known_columns @ known_columns.T
    return public_mean + gain.T @ scipy.linalg.solve(residual_covariance, residual, assume_a="pos"), matrix


def _order_features(variances: np.ndarray, covariance: np.ndarray) -> list[int]:
    """Return all feature indices: the pivot candidates, and then each that the earlier ones predict worst."""
    ascending = np.argsort(variances)
    candidates = ascending[variances[ascending] > _MIN_VARIANCE_SHARE * variances.sum()][:_PIVOT_CANDIDATE_COUNT]
    _, informative, _, _ = scipy.linalg.lapack.dpstrf(covariance)
    return list(dict.fromkeys([*candidates.tolist(), *(informative - 1).tolist()]))
