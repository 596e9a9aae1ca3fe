"""Measure ON-OC's accuracy with encrypted probes."""

import copy
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from flower_base.evaluation.html_page import ReportSection
from flower_onoc.estimator import OnocClassifier
from sim.datasets import Dataset
from sim.datasets.dataset import take_rows
from sim.reproduce import create_table_section

FitFunction = Callable[..., OnocClassifier]
"""Takes a data set, optionally the indices of its training rows to use, and settings as keywords."""
Datasets = Mapping[str, Dataset]
Classifiers = Mapping[str, OnocClassifier]

_MAX_REFERENCE_ROWS = 300


def sample_per_class(y: np.ndarray, rows: np.ndarray, sizes: Sequence[int]) -> np.ndarray:
    """Sample from `rows` without replacement. The maximum sizes of successive classes cycle through `sizes`."""
    rows = np.random.default_rng(0).permutation(rows)
    row_labels = y[rows]
    rows_by_class = [rows[row_labels == label] for label in np.unique(y)]
    return np.concatenate([class_rows[: sizes[index % len(sizes)]] for index, class_rows in enumerate(rows_by_class)])


def split_reference_rows(row_count: int) -> list[np.ndarray]:
    """Return the indices of the rows that serve as a public reference, and those of the remaining rows."""
    return np.split(np.random.default_rng(0).permutation(row_count), [min(_MAX_REFERENCE_ROWS, row_count // 7)])


def format_error_rate(classifier: OnocClassifier, dataset: Dataset) -> str:
    return f"{1 - classifier.score(dataset.x_test, dataset.y_test):.2%}"


def evaluate_encrypted_probes(fit: FitFunction, classifiers: Classifiers, datasets: Datasets) -> ReportSection:
    """Compare the test error of plaintext probes with that of the fixed-point arithmetic of encrypted ones."""
    rows = []
    for name, dataset in datasets.items():
        if dataset.is_table:
            reference_rows, train_rows = split_reference_rows(len(dataset.y_train))
            rounded = fit(dataset, train_rows, decoder="kernel", reference=take_rows(dataset.x_train, reference_rows))
        else:
            rounded = copy.copy(classifiers[name])
        rounded.set_params(probes="rounded")
        rows.append([name, format_error_rate(classifiers[name], dataset), format_error_rate(rounded, dataset)])
    note = (
        f"Test error. For a table, hidden probes use the kernel decoder, for which {_MAX_REFERENCE_ROWS} training "
        "rows, or a seventh if that is fewer, are set aside without their labels as the reference."
    )
    return create_table_section("Hidden probes", ["Data", "Open", "Hidden"], rows, note)
