"""Deterministic partitioning of a dataset's rows or columns among nodes."""

import ast
import inspect
import math
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from flower_base.errors import UserError, import_optional_dependency
from flower_base.protocol.limits import MAX_NODES
from flower_dmlp.column_groups import partition_columns
from sim.datasets.dataset import Dataset, Indices, InputData, shuffle_rows_by_class

DEFAULT_NODE_COUNT = 10

_ROW_SCHEMES = "class, class:K, iid, dirichlet:ALPHA or flwr:PARTITIONER:KEY=VALUE:..."
_MIN_DIRICHLET_ROWS = 10  # The conventional minimum partition size for a Dirichlet split.
_MAX_DIRICHLET_ATTEMPTS = 100  # With a small alpha, no sample may reach that minimum.


def partition_dataset(
    dataset: Dataset, split: str, node_count: int | None, overlap_ratio: float = 0.0, seed: int = 0
) -> list[Indices]:
    """Return each node's training rows, or its columns if `split` is "column".

    `node_count` defaults to the number of classes for the "class" split, and otherwise to `DEFAULT_NODE_COUNT`.
    """
    if split == "column":
        column_count = count_columns(dataset.x_train)
        return split_columns(column_count, node_count or min(DEFAULT_NODE_COUNT, column_count), overlap_ratio, seed)
    if dataset.task == "regression" and split != "iid":
        raise UserError(
            f"The split {split} requires classes, but {dataset.name} has a regression target. "
            "Use --split iid, --split column or --task classification."
        )
    default_count = min(len(np.unique(dataset.y_train)), MAX_NODES) if split == "class" else DEFAULT_NODE_COUNT
    return split_rows(dataset.y_train, split, node_count or default_count, seed)


def get_default_split(dataset: Dataset) -> str:
    """Return the row split to use if none is specified."""
    return "class" if dataset.task == "classification" else "iid"


def split_rows(y: NDArray[Any], scheme: str, nodes: int, seed: int) -> list[Indices]:
    """Partition rows among nodes, so that each row belongs to one node and no node is empty.

    Parameters
    ----------
    y : ndarray of shape (n_rows,)
        The labels.
    scheme : str
        `iid` shuffles the rows. `class` assigns complete classes round-robin, and divides a class only if there are
        more nodes than classes. `class:K` assigns K classes to each node. `dirichlet:ALPHA` divides each class in
        proportions sampled from Dirichlet(ALPHA). `flwr:PARTITIONER:KEY=VALUE:...` uses a flwr-datasets partitioner.
    nodes : int
        The number of nodes.
    seed : int
        Seed of the random assignment.

    Returns
    -------
    list of ndarray
        The sorted row indices of each node.

    Raises
    ------
    UserError
        If `scheme` is invalid, or would leave a node without rows.
    """
    if not 1 <= nodes <= len(y):
        raise UserError(f"`nodes` must be between 1 and the number of rows ({len(y):,}), but is {nodes}.")
    rng = np.random.default_rng(seed)
    name, _, argument = scheme.partition(":")
    if scheme == "iid":
        partitions = np.array_split(rng.permutation(len(y)), nodes)
    elif name == "class":
        classes_per_node = _parse_positive_argument(scheme, int) if argument else None
        partitions = _split_by_class(shuffle_rows_by_class(y, rng), nodes, classes_per_node)
    elif name == "dirichlet":
        alpha = _parse_positive_argument(scheme, float)
        partitions = _split_by_dirichlet(shuffle_rows_by_class(y, rng), nodes, alpha, rng)
    elif name == "flwr":
        partitions = _split_by_partitioner(y, argument, nodes, seed)
    else:
        raise UserError(f"The split {scheme!r} is unknown. To split rows, use {_ROW_SCHEMES}.")
    if not all(map(len, partitions)):
        raise UserError(f"The split {scheme} leaves a node with no rows. Use fewer than {nodes} nodes.")
    return [np.sort(rows) for rows in partitions]


def split_columns(column_count: int, node_count: int, overlap_ratio: float, seed: int) -> list[Indices]:
    """Partition columns among nodes at random. The fraction `overlap_ratio` of the columns goes to every node."""
    if not 0 <= overlap_ratio <= 1:
        raise UserError(f"`overlap-ratio` must be between 0 and 1, but is {overlap_ratio}.")
    shared_count = round(overlap_ratio * column_count)
    if node_count < 1 or (not shared_count and column_count < node_count):
        raise UserError(f"Cannot split {column_count} columns {node_count} ways. Use at most {column_count} nodes.")
    return partition_columns(column_count, node_count, overlap_ratio, seed)


def count_columns(x: InputData) -> int:
    """Count the columns of `x`. For images, each channel of each pixel is a column."""
    if isinstance(x, list):
        raise UserError("Images of mixed sizes have no common columns. Resize them to one size.")
    return int(np.prod(x.shape[1:]))


def take_columns(x: InputData, columns: Indices) -> InputData:
    """Select `columns` of `x`, as `count_columns` defines them. Pixels are returned as floats from 0 to 1."""
    if hasattr(x, "iloc"):
        return x.iloc[:, columns]
    if x.ndim == 2:
        return x[:, columns]
    pixels = x.reshape(len(x), -1).take(columns, axis=1)
    return pixels / np.float32(255) if pixels.dtype == np.uint8 else pixels


def _parse_positive_argument[T: (int, float)](scheme: str, number_type: type[T]) -> T:
    with suppress(ValueError):
        value = number_type(scheme.partition(":")[2])
        if 0 < value < np.inf:
            return value
    raise UserError(f"The split {scheme!r} requires a positive number, as in class:2 or dirichlet:0.5.")


def _split_by_class(rows_by_class: list[Indices], node_count: int, classes_per_node: int | None) -> list[Indices]:
    class_count = len(rows_by_class)
    if classes_per_node is None:
        assignments = [(i % node_count, i % class_count) for i in range(max(node_count, class_count))]
    elif classes_per_node <= class_count <= classes_per_node * node_count:
        assignments = [(i // classes_per_node, i % class_count) for i in range(classes_per_node * node_count)]
    else:
        raise UserError(
            f"Cannot assign {class_count} classes to {node_count} nodes with {classes_per_node} classes each. "
            f"Use class:K with K from {math.ceil(class_count / node_count)} to {class_count}."
        )
    chunks_by_node: list[list[Indices]] = [[] for _ in range(node_count)]
    for class_index, rows in enumerate(rows_by_class):
        nodes = [node for node, assigned_class in assignments if assigned_class == class_index]
        for node, chunk in zip(nodes, np.array_split(rows, len(nodes)), strict=True):
            chunks_by_node[node].append(chunk)
    return [np.concatenate(chunks) for chunks in chunks_by_node]


def _split_by_dirichlet(
    rows_by_class: list[Indices], node_count: int, alpha: float, rng: np.random.Generator
) -> list[Indices]:
    """Resample until each node has `_MIN_DIRICHLET_ROWS` rows, and keep the sample with the largest smallest node."""
    class_sizes = np.array([[len(rows)] for rows in rows_by_class])
    best_ends = np.zeros((len(rows_by_class), node_count), int)
    best_min_size = -1
    for _ in range(_MAX_DIRICHLET_ATTEMPTS):
        proportions = rng.dirichlet(np.full(node_count, alpha), len(rows_by_class))
        ends = np.rint(proportions.cumsum(axis=1) * class_sizes).astype(int)
        min_size = np.diff(ends, prepend=0).sum(axis=0).min()
        if min_size > best_min_size:
            best_ends, best_min_size = ends, min_size
        if best_min_size >= _MIN_DIRICHLET_ROWS:
            break
    chunks_by_class = [np.split(rows, ends[:-1]) for rows, ends in zip(rows_by_class, best_ends, strict=True)]
    return [np.concatenate(chunks) for chunks in zip(*chunks_by_class, strict=True)]


def _split_by_partitioner(y: NDArray[Any], description: str, node_count: int, seed: int) -> list[Indices]:
    """Split with the flwr-datasets partitioner that `description` specifies as PARTITIONER:KEY=VALUE:..."""
    partitioners = import_optional_dependency("flwr_datasets.partitioner", "partitioners")
    datasets = import_optional_dependency("datasets", "partitioners")
    name, *pairs = description.split(":")
    if name not in partitioners.__all__:
        raise UserError(f"The partitioner {name!r} is unknown. Choose from {', '.join(partitioners.__all__)}.")
    partitioner_class = getattr(partitioners, name)
    defaults = {"num_partitions": node_count, "partition_by": "label", "seed": seed}
    arguments = {key: defaults[key] for key in inspect.signature(partitioner_class).parameters if key in defaults}
    # Shuffle first, because partitioners such as `IidPartitioner` split the rows in their given order.
    order = np.random.default_rng(seed).permutation(len(y))
    class_indices = np.unique(y, return_inverse=True)[1]
    try:
        for pair in pairs:
            key, _, value = pair.partition("=")
            is_bare_string = value.islower() and value[0].isalpha()
            arguments[key] = value if is_bare_string else ast.literal_eval(value)
        partitioner = partitioner_class(**arguments)
        partitioner.dataset = datasets.Dataset.from_dict({"label": class_indices[order], "row": order})
        if partitioner.num_partitions != node_count:
            raise ValueError(f"it creates {partitioner.num_partitions} partitions for {node_count} nodes")
        return [np.array(partitioner.load_partition(node)[:]["row"], np.intp) for node in range(node_count)]
    except (TypeError, ValueError, SyntaxError) as error:
        raise UserError(f"{name} cannot split these rows: {error}. Check its arguments.") from error
