import sys

import numpy as np
import pandas as pd
import pytest
from scipy.sparse import csr_matrix

from flower_base.errors import UserError
from sim.partitions import count_columns, split_columns, split_rows, take_columns

Y = np.repeat(list("abcdef"), [40, 30, 30, 20, 20, 20])
X = np.arange(8, dtype=np.uint8).reshape(2, 4)
ODD_COLUMNS = np.array([1, 3])


def get_classes_by_node(scheme, node_count):
    return ["".join(np.unique(Y[rows])) for rows in split_rows(Y, scheme, node_count, seed=0)]


@pytest.mark.parametrize("scheme", ["class", "class:3", "iid", "dirichlet:0.3"])
@pytest.mark.parametrize("node_count", [2, 6, 9])
def test_split_rows_is_deterministic_partition(scheme, node_count):
    partitions = split_rows(Y, scheme, node_count, seed=1)
    assert len(partitions) == node_count
    assert sorted(np.concatenate(partitions)) == list(range(len(Y)))
    assert all(map(np.array_equal, partitions, split_rows(Y, scheme, node_count, seed=1), strict=True))


@pytest.mark.parametrize(
    ("scheme", "expected"),
    [("class", ["ae", "bf", "c", "d"]), ("class", list("abcdefa")), ("class:2", ["ab", "cd", "ef", "ab"])],
)
def test_class_split_assigns_classes_round_robin(scheme, expected):
    assert get_classes_by_node(scheme, len(expected)) == expected


def test_smaller_dirichlet_alpha_increases_label_skew():
    assert get_classes_by_node("dirichlet:100", 4) == ["abcdef"] * 4
    assert len("".join(get_classes_by_node("dirichlet:0.05", 4))) <= 12


@pytest.mark.parametrize(
    ("scheme", "node_count", "message"),
    [
        ("rows", 2, "unknown"),
        ("dirichlet", 2, "positive number"),
        ("dirichlet:nan", 2, "positive number"),
        ("class:2", 2, "K from 3 to 6"),
        ("class", 150, "no rows"),
        ("iid", 500, r"between 1 and the number of rows \(160\), but is 500"),
    ],
)
def test_split_rows_rejects_invalid_arguments(scheme, node_count, message):
    with pytest.raises(UserError, match=message):
        split_rows(Y, scheme, node_count, seed=0)


def test_partitioner_receives_scheme_arguments():
    pytest.importorskip("flwr_datasets")
    scheme = "flwr:PathologicalPartitioner:num_classes_per_partition=2:class_assignment_mode=deterministic"
    assert get_classes_by_node(scheme, 6) == ["ab", "bc", "cd", "de", "ef", "af"]


def test_partitioner_receives_shuffled_rows():
    pytest.importorskip("flwr_datasets")
    assert get_classes_by_node("flwr:IidPartitioner", 2) == ["abcdef"] * 2


def test_partitioner_reports_missing_argument():
    pytest.importorskip("flwr_datasets")
    with pytest.raises(UserError, match="alpha"):
        split_rows(Y, "flwr:DirichletPartitioner", 2, seed=0)


def test_partitioner_reports_missing_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "flwr_datasets.partitioner", None)
    with pytest.raises(UserError, match=r"pip install .*partitioners"):
        split_rows(Y, "flwr:IidPartitioner", 2, seed=0)


def test_split_columns_assigns_overlap_to_every_node():
    node_counts = np.bincount(np.concatenate(split_columns(50, 4, overlap_ratio=0.2, seed=0)))
    assert sorted(node_counts) == [1] * 40 + [4] * 10


def test_split_columns_rejects_more_nodes_than_columns():
    with pytest.raises(UserError, match="at most 3 nodes"):
        split_columns(3, 4, overlap_ratio=0, seed=0)


def test_take_columns_of_sparse_matrix():
    assert take_columns(csr_matrix(X), ODD_COLUMNS).toarray().tolist() == [[1, 3], [5, 7]]


def test_take_columns_of_data_frame():
    assert list(take_columns(pd.DataFrame(X, columns=list("abcd")), ODD_COLUMNS)) == ["b", "d"]


def test_take_columns_of_images_returns_scaled_pixels():
    images = X.reshape(2, 2, 2)
    assert count_columns(images) == 4
    np.testing.assert_allclose(take_columns(images, ODD_COLUMNS), X[:, ODD_COLUMNS] / 255)
