"""Loaders of the built-in datasets. Each takes the seed for its random selection of rows."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from flower_base.files.arrays import ArrayFile
from flower_base.files.input_files import open_binary, translate_read_errors
from sim.datasets import sources
from sim.datasets.dataset import TEST_FRACTION, Dataset, Indices, InputData, split_holdout, split_train_test
from sim.datasets.download import fetch_files

_SPARSE_COLUMN_COUNTS = {"dexter": 20_000, "dorothea": 100_000}


def _load_digits(seed: int) -> Dataset:
    from sklearn.datasets import load_digits

    digits = load_digits()
    return split_train_test("digits", (digits.images / 16).astype(np.float32), digits.target, seed)


def _load_breast_cancer(seed: int) -> Dataset:
    from sklearn.datasets import load_breast_cancer

    table = load_breast_cancer(as_frame=True)
    return split_train_test("breast-cancer", table.data, table.target_names[table.target], seed)


def _load_idx(source: sources.Source, seed: int) -> Dataset:
    return _read_images([ArrayFile(path) for path in fetch_files(source)], published_row_count=60_000)


def _load_cifar10(seed: int) -> Dataset:
    (path,) = fetch_files(sources.CIFAR10)
    files = [ArrayFile(path, f"{name}.npy") for name in ("x_train", "y_train", "x_test", "y_test")]
    return _read_images(files, published_row_count=50_000)


def _read_images(files: list[ArrayFile], published_row_count: int) -> Dataset:
    x_train, y_train, x_test, y_test = (file.read() for file in files)
    dataset = Dataset("", x_train, y_train.astype(np.int64), x_test, y_test.astype(np.int64))
    if len(y_train) >= published_row_count:
        return dataset
    return dataset.append_note(
        f"A partial copy: {len(y_train):,} of the {published_row_count:,} published training rows, "
        f"and {len(y_test):,} test rows."
    )


def _load_nips_2003(name: str, seed: int) -> Dataset:
    """Load a NIPS 2003 dataset. Its validation split is the test set, because the test labels are not published."""
    *train_paths, data_path, labels_path = fetch_files(sources.NIPS_2003[name])
    x, y = _read_nips_2003_split(name, data_path, labels_path)
    if train_paths:
        return Dataset(name, *_read_nips_2003_split(name, *train_paths), x, y)
    return split_train_test(name, x, y, seed).append_note(
        "A partial copy: the published training rows are missing, so the "
        f"{len(y):,} validation rows were split into training and test rows."
    )


def _read_nips_2003_split(name: str, data_path: Path, labels_path: Path) -> tuple[InputData, NDArray[np.int64]]:
    with (
        translate_read_errors(data_path, "a dataset"),
        open_binary(data_path) as data_file,
        open_binary(labels_path) as labels_file,
    ):
        if name in _SPARSE_COLUMN_COUNTS:
            x = _parse_sparse_rows(data_file.readlines(), _SPARSE_COLUMN_COUNTS[name])
        else:
            x = np.loadtxt(data_file, dtype=np.int32).astype(np.float32)
        return x, (np.loadtxt(labels_file) > 0).astype(np.int64)


def _parse_sparse_rows(lines: list[bytes], column_count: int) -> InputData:
    """Parse lines of `column:value` pairs, or of the columns whose value is 1. Columns are numbered from 1."""
    from scipy.sparse import csr_matrix

    text = b" ".join(lines)
    numbers = np.fromstring(text.replace(b":", b" "), dtype=np.int32, sep=" ")
    columns, values = numbers.reshape(-1, 2).T if b":" in text else (numbers, np.ones_like(numbers))
    row_offsets = np.cumsum([0, *(len(line.split()) for line in lines)])
    return csr_matrix((values.astype(np.float32), columns - 1, row_offsets), (len(lines), column_count))


def _load_ht_sensor(seed: int) -> Dataset:
    """Hold out complete recordings, because the rows of one recording are near duplicates."""
    from flower_base.files.tables import read_table

    (path,) = fetch_files(sources.HT_SENSOR)
    table = read_table(path).dropna()
    x = table.drop(columns=["id", "minute", "class"])
    y = table["class"].to_numpy(dtype=str)
    recording_ids, first_rows = np.unique(table["id"], return_index=True)
    _, test_recordings = split_holdout(y[first_rows], TEST_FRACTION, seed)
    test_mask = np.isin(table["id"], recording_ids[test_recordings])
    dataset = Dataset("", x, y, x, y, note="One row per minute of the published series, split by recording.")
    return dataset.select_rows(np.flatnonzero(~test_mask), np.flatnonzero(test_mask))


def _binarize_labels(dataset: Dataset, positive_class: int) -> Dataset:
    y_train, y_test = ((y == positive_class).astype(np.int64) for y in (dataset.y_train, dataset.y_test))
    return replace(dataset, y_train=y_train, y_test=y_test)


def _undersample_negatives(dataset: Dataset, seed: int) -> Dataset:
    """Keep all positive rows and an equal number of negative rows."""
    rng = np.random.default_rng(seed)

    def sample_rows(y: NDArray[Any]) -> Indices:
        negatives = rng.permutation(np.flatnonzero(y == 0))[: y.sum()]
        return np.sort(np.concatenate([np.flatnonzero(y), negatives]))

    return dataset.select_rows(sample_rows(dataset.y_train), sample_rows(dataset.y_test))


def _load_balanced_mnist(seed: int) -> Dataset:
    return _undersample_negatives(_binarize_labels(_load_idx(sources.MNIST, seed), positive_class=8), seed)


LOADERS: dict[str, Callable[[int], Dataset]] = {
    "digits": _load_digits,
    "breast-cancer": _load_breast_cancer,
    "mnist": partial(_load_idx, sources.MNIST),
    "fashion-mnist": partial(_load_idx, sources.FASHION_MNIST),
    "cifar10": _load_cifar10,
    "arcene": partial(_load_nips_2003, "arcene"),
    "dexter": partial(_load_nips_2003, "dexter"),
    "dorothea": partial(_load_nips_2003, "dorothea"),
    "dorothea-balanced": lambda seed: _undersample_negatives(_load_nips_2003("dorothea", seed), seed),
    "gisette": partial(_load_nips_2003, "gisette"),
    "madelon": partial(_load_nips_2003, "madelon"),
    "mnist-balanced": _load_balanced_mnist,
    "ht-sensor": _load_ht_sensor,
    "cifar10-ship": lambda seed: _binarize_labels(_load_cifar10(seed), positive_class=8),
}
