"""A node's data, and functions on row indices and ids."""

import logging
import operator
import zlib
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from functools import cached_property
from math import ceil
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from flower_base.errors import RemoteSafeError, UserError
from flower_base.files.missing_values import find_missing_ids
from flower_dmlp.ids import find_case_variants, normalize_ids

if TYPE_CHECKING:
    import pandas as pd
    from scipy.sparse import sparray, spmatrix

log = logging.getLogger(__name__)

type TableLike = ArrayLike | pd.DataFrame | sparray | spmatrix

MAX_SAMPLE_ROWS = 4096  # Enough rows to estimate a mean or a fraction.

ID_MISMATCH_HINT = (
    "Ids are compared as text, so check for a different id column, leading zeros (007 is not 7), "
    "a prefix, a different letter case, or exports from different periods."
)
DATA_CHANGED_MESSAGE = (
    "The node's rows, column names or labels have changed since the run began. Restore the data, or train again "
    "without --resume."
)

_VALUE_CHECKSUM_BITS = 32


class Rows:
    """A node's feature columns, with optional labels, ids and validation split.

    Parameters
    ----------
    x : array-like, DataFrame or sparse matrix
        The features, with one row per sample.
    y : array-like of shape (rows,), optional
        The labels. `weights`, `groups` and `times` require them.
    ids : collection, optional
        The ids by which the nodes' rows are matched, as text. Without ids, rows are matched by position. Only the node
        with the labels may have several rows for an id.
    weights : array-like of shape (rows,), optional
        Non-negative sample weights.
    groups : array-like of shape (rows,), optional
        Hold out whole groups for validation.
    times : array-like of shape (rows,), optional
        Hold out the latest rows for validation. Excludes `groups`.

    Raises
    ------
    UserError
        If an argument has the wrong shape, an id is missing, or a weight is invalid.
    """

    def __init__(
        self,
        x: TableLike,
        y: ArrayLike | None = None,
        ids: Collection[object] | None = None,
        weights: ArrayLike | None = None,
        groups: ArrayLike | None = None,
        times: ArrayLike | None = None,
    ) -> None:
        self.x: Any = _convert_features(x)
        self.y: Any = y
        self.groups: Any = groups
        self.times: Any = times
        columns: dict[str, Any] = {"y": y, "ids": ids, "weights": weights, "groups": groups, "times": times}
        for name, column in columns.items():
            if column is None:
                continue
            shape = tuple(column.shape) if hasattr(column, "shape") else (len(column),)
            if shape != (len(self),):
                raise RemoteSafeError(f"`{name}` must have shape {(len(self),)}, but has shape {shape}.")
            if y is None and name != "ids":
                raise RemoteSafeError(f"`{name}` is set, but `y` is None. Pass `{name}` at the node with the labels.")
        if groups is not None and times is not None:
            raise RemoteSafeError("Both `groups` and `times` are set to select the validation rows. Choose one.")
        self.ids = None if ids is None else _convert_ids(ids)
        self.weights = None if weights is None else _convert_weights(weights)

    def __len__(self) -> int:
        return int(self.x.shape[0])

    @classmethod
    def from_loader_result(cls, result: Rows | TableLike | tuple[Any, ...]) -> Rows:
        """Convert what a loader returns: `Rows`, `x`, or a tuple of the arguments of `Rows`."""
        if isinstance(result, Rows):
            return result
        return cls(*result) if isinstance(result, tuple) else cls(result)

    @cached_property
    def unique_ids(self) -> list[str] | None:
        """The distinct ids, in order of first occurrence."""
        return None if self.ids is None else list(dict.fromkeys(self.ids))

    @property
    def has_repeated_ids(self) -> bool:
        """Whether any id has several rows."""
        return self.unique_ids is not None and len(self.unique_ids) < len(self)

    @property
    def has_custom_split(self) -> bool:
        """Whether `groups` or `times` selects the validation rows."""
        return self.groups is not None or self.times is not None

    def require_distinct_ids(self) -> None:
        """Raise if an id is repeated. Only the leader may repeat ids: two nodes' repeats could not be paired."""
        ids = normalize_ids(self.ids or ())
        if len(set(ids)) < len(ids):
            repeated = [id_ for id_, count in Counter(ids).items() if count > 1]
            raise RemoteSafeError(
                f"The node has duplicate ids ({len(repeated)} of them), which only the node with the labels may have. "
                "The export may hold a row for each order or month, or this may not be the id column. Keep one row "
                "for each id, or specify more id columns."
            ) from UserError(f"The first duplicate is {repeated[0]!r}.")

    def warn_of_case_variants(self) -> None:
        """Log a warning if the ids are spelled in several letter cases, which `normalize_ids` cannot safely fold."""
        if variants := find_case_variants(self.get_ids(subsample_evenly(np.arange(len(self)), MAX_SAMPLE_ROWS)) or []):
            log.warning(
                "The ids differ in letter case (%s, where # is a number), and match only ids in the same case. If the "
                "case has no meaning, convert every party's ids to lower case, as with LOWER() or `str.lower`.",
                ", ".join(variants[:4]),
            )

    @cached_property
    def checksum(self) -> np.ndarray:
        """An array with one element: the checksum of the features, their names and the ids, in their order."""
        return np.array([compute_checksum(self.x, repr(self.ids).encode())])

    def require_unchanged(self, checksum: np.ndarray) -> None:
        """Raise if the rows differ from those with `checksum`, which another process loaded for this prediction."""
        if checksum != self.checksum:
            raise RemoteSafeError("The node's rows changed during the prediction. Run the job again.")

    def sort_by_id(self, indices: np.ndarray) -> np.ndarray:
        """Sort row `indices` by id, so that results do not depend on the order of a file."""
        ids = self.ids
        return indices if ids is None else np.array(sorted(indices.tolist(), key=ids.__getitem__), int)

    def get_ids(self, indices: np.ndarray) -> list[str] | None:
        """Return the ids of the rows at `indices`, or None if rows have no ids."""
        return None if self.ids is None else [self.ids[index] for index in indices.tolist()]

    def take_features(self, indices: np.ndarray | slice) -> Any:
        """Return the rows of `x` at `indices`."""
        return self.x.iloc[indices] if hasattr(self.x, "iloc") else self.x[indices]


def _convert_features(x: Any) -> Any:
    """Convert lists and tensors to arrays, and sparse matrices to CSR, without importing their libraries."""
    if not hasattr(x, "shape") or hasattr(x, "detach"):
        return np.asarray(x)
    return x.tocsr() if hasattr(x, "tocsr") else x


def _convert_ids(ids: Collection[object]) -> list[str]:
    texts = list(map(str, ids))
    if missing_rows := find_missing_ids(texts):
        first_row = missing_rows[0]
        raise UserError(
            f"{len(missing_rows)} rows have no id, first row {first_row + 1} ({texts[first_row]!r}). "
            "Fill or delete them."
        )
    return texts


def _convert_weights(weights: ArrayLike) -> np.ndarray:
    array = np.asarray(weights, np.float64)
    if not (np.isfinite(array).all() and (array >= 0).all() and array.any()):
        raise RemoteSafeError("`weights` must be finite numbers, none negative and not all zero.")
    return array


def enumerate_id_runs(ids: Sequence[str]) -> np.ndarray:
    """Number the runs of equal consecutive `ids` from 0, and return each row's number."""
    return np.cumsum([0, *map(operator.ne, ids[:-1], ids[1:], strict=True)])


def group_rows_by_id(ids: Sequence[str]) -> dict[str, list[int]]:
    """Return the row indices of each id."""
    indices_by_id: dict[str, list[int]] = {}
    for index, id_ in enumerate(ids):
        indices_by_id.setdefault(id_, []).append(index)
    return indices_by_id


def group_rows_by_membership[T](membership: np.ndarray, nodes: Sequence[T]) -> Iterator[tuple[list[T], np.ndarray]]:
    """Yield each distinct set of nodes in the (rows, nodes) mask `membership`, with the indices of its rows."""
    if len(membership) and membership.all():
        yield list(nodes), np.arange(len(membership))
        return
    packed = np.ascontiguousarray(np.packbits(membership, axis=1))
    row_keys = packed.view(f"V{packed.shape[1]}")[:, 0]
    _, group_indices, group_sizes = np.unique(row_keys, return_inverse=True, return_counts=True)
    for indices in np.split(np.argsort(group_indices, stable=True), np.cumsum(group_sizes))[:-1]:
        yield [node for node, has_row in zip(nodes, membership[indices[0]], strict=True) if has_row], indices


def subsample_evenly(rows: np.ndarray, max_count: int) -> np.ndarray:
    """Return at most `max_count` evenly spaced elements of `rows`."""
    return rows[:: max(1, ceil(rows.shape[0] / max_count))]


def sample_features(data: Rows) -> Any:
    """Return the features of at most `MAX_SAMPLE_ROWS` evenly spaced rows."""
    return data.take_features(subsample_evenly(np.arange(len(data)), MAX_SAMPLE_ROWS))


def split_into_batches(row_count: int, max_size: int) -> list[slice]:
    """Split `row_count` rows into batches of nearly equal size, none larger than `max_size`."""
    count = ceil(row_count / max_size)
    return [slice(row_count * index // count, row_count * (index + 1) // count) for index in range(count)]


def compute_checksum(x: Any, extra: bytes) -> int:
    """Return the CRC-32 of `extra` and the raw features `x`, with a nonzero checksum of any column names above it.

    Encoded features would vary with the processor.
    """
    value_checksum = zlib.crc32(_to_numeric_array(x).data, zlib.crc32(extra))
    if not hasattr(x, "columns"):
        return value_checksum
    name_checksum = zlib.crc32(ascii(list(map(str, x.columns))).encode()) // 2 | 1  # The result fits an int64.
    return name_checksum << _VALUE_CHECKSUM_BITS | value_checksum


def require_same_checksum(stored: int, current: int) -> None:
    """Raise unless a checkpoint's checksum is that of the `current` data. Formats 1 to 3 omit the column names."""
    if stored not in (current, current % 2**_VALUE_CHECKSUM_BITS):
        raise RemoteSafeError(DATA_CHANGED_MESSAGE)


def _to_numeric_array(x: Any) -> np.ndarray:
    if hasattr(x, "indptr"):
        return np.concatenate([x.indptr, x.indices, x.data], dtype=np.float64)
    if isinstance(x, np.ndarray) and x.dtype.kind in "biuf":
        return np.ascontiguousarray(x)
    import pandas as pd

    return np.ascontiguousarray(pd.util.hash_pandas_object(pd.DataFrame(x), index=False))
