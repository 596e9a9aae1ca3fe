"""Assigns the columns of a single table to nodes, for estimators and simulations."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from flower_base.errors import UserError

type ColumnSelector = str | int | slice | Iterable[str | int]
"""One column, a slice, column names or indices, or a boolean mask."""
type ColumnGroups = Mapping[str, ColumnSelector] | Sequence[ColumnSelector]


def partition_columns(column_count: int, node_count: int, overlap_ratio: float, seed: int) -> list[np.ndarray]:
    """Partition the column indices at random. The fraction `overlap_ratio` of them goes to every node."""
    order = np.random.default_rng(seed).permutation(column_count)
    shared, exclusive = np.split(order, [round(overlap_ratio * column_count)])
    return [np.sort(np.concatenate([shared, partition])) for partition in np.array_split(exclusive, node_count)]


def assign_node_names[T](groups: Sequence[T]) -> dict[str, T]:
    """Name `groups` `node-0`, `node-1` and so on, zero-padded so that the names sort in order."""
    digit_count = len(str(len(groups) - 1))
    return {f"node-{index:0{digit_count}}": group for index, group in enumerate(groups)}


def resolve_column_groups(
    groups: ColumnGroups, column_names: Iterable[str], column_count: int
) -> dict[str, np.ndarray]:
    """Return each node's column indices. `column_names` is empty if the columns have no names."""
    selectors = groups if isinstance(groups, Mapping) else assign_node_names(groups)
    if not selectors:
        raise UserError("`groups` is empty. List each node's columns, as in {'bank': ['age'], ...}.")
    indices_by_name = {name: index for index, name in enumerate(column_names)}
    resolved = {}
    for node, selector in selectors.items():
        indexer = selector if isinstance(selector, slice) else _replace_names(node, selector, indices_by_name)
        try:
            resolved[str(node)] = np.arange(column_count)[indexer]
        except IndexError as error:
            raise UserError(f"Group {node!r} does not fit the columns of X: {error}.") from error
    return resolved


def _replace_names(node: str, selector: str | int | Iterable[str | int], indices: Mapping[str, int]) -> list[Any]:
    columns = [selector] if isinstance(selector, str) or not isinstance(selector, Iterable) else list(selector)
    unknown = [column for column in columns if isinstance(column, str) and column not in indices]
    if unknown:
        remedy = "Check the spelling" if indices else "Pass a DataFrame, or use column indices"
        raise UserError(f"Group {node!r} names columns that X lacks: {unknown}. {remedy}.")
    return [indices[column] if isinstance(column, str) else column for column in columns]
