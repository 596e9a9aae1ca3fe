"""The `Dataset` container, stratified holdout splits, and label validation."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from flower_base.errors import UserError
from flower_base.files.labels import Task
from flower_base.name_matching import normalize_label

TEST_FRACTION = 0.25
MAX_LISTED_NAMES = 10  # Keeps errors and notes readable when many labels or columns are affected.

Indices = NDArray[np.intp]
InputData = Any
"""An array of images or rows, a list of images of mixed sizes, a DataFrame, or a CSR matrix."""


@dataclass(frozen=True)
class Dataset:
    """Training and test rows, with their labels.

    Attributes
    ----------
    name : str
        The built-in name, or the name of the file or directory.
    x_train, x_test : ndarray, list of ndarray, DataFrame or CSR matrix
        The inputs. Only images of mixed sizes are a list.
    y_train, y_test : ndarray
        One class label or regression target per row.
    task : {"classification", "regression"}
        The type of the labels.
    note : str
        How the rows differ from the published dataset. Empty if they do not.
    """

    name: str
    x_train: InputData
    y_train: NDArray[Any]
    x_test: InputData
    y_test: NDArray[Any]
    task: Task = "classification"
    note: str = ""

    @property
    def is_table(self) -> bool:
        """Whether the inputs are tabular rather than images."""
        return not isinstance(self.x_train, list) and self.x_train.ndim == 2

    def select_rows(self, train_rows: Indices, test_rows: Indices) -> Self:
        """Return a copy that has only `train_rows` and `test_rows`."""
        return replace(
            self,
            x_train=take_rows(self.x_train, train_rows),
            y_train=self.y_train[train_rows],
            x_test=take_rows(self.x_test, test_rows),
            y_test=self.y_test[test_rows],
        )

    def append_note(self, note: str) -> Self:
        """Return a copy with `note` appended to the existing note."""
        return replace(self, note=f"{self.note} {note}".strip())

    def subsample(self, max_rows: int, seed: int) -> Self:
        """Return a stratified sample of about `max_rows` training rows and as many test rows."""
        if max(len(self.y_train), len(self.y_test)) <= max_rows:
            return self
        train_rows, test_rows = (
            split_holdout(y, max(0.0, 1 - max_rows / len(y)), seed, stratify=self.task == "classification")[0]
            for y in (self.y_train, self.y_test)
        )
        note = f"A sample of {len(train_rows):,} training and {len(test_rows):,} test rows."
        return self.select_rows(train_rows, test_rows).append_note(note)


def take_rows(x: InputData, rows: Indices) -> InputData:
    """Select `rows` of `x`, keeping its container type."""
    if isinstance(x, list):
        return [x[row] for row in rows]
    return x.iloc[rows].reset_index(drop=True) if hasattr(x, "iloc") else x[rows]


def shuffle_rows_by_class(y: NDArray[Any], rng: np.random.Generator) -> list[Indices]:
    """Return the shuffled row indices of each class of `y`."""
    _, class_indices, class_sizes = np.unique(y, return_inverse=True, return_counts=True)
    rows_by_class = np.split(np.argsort(class_indices, kind="stable"), np.cumsum(class_sizes)[:-1])
    return [rng.permutation(rows) for rows in rows_by_class]


def split_holdout(y: NDArray[Any], fraction: float, seed: int, stratify: bool = True) -> tuple[Indices, Indices]:
    """Return the training rows and a held-out `fraction` of the rows. Each class keeps at least one training row."""
    strata = y if stratify else np.zeros(len(y))
    holdout_mask = np.zeros(len(y), dtype=bool)
    for rows in shuffle_rows_by_class(strata, np.random.default_rng(seed)):
        holdout_count = min(round(fraction * len(rows)), len(rows) - 1)
        holdout_mask[rows[:holdout_count]] = True
    return np.flatnonzero(~holdout_mask), np.flatnonzero(holdout_mask)


def split_train_test(name: str, x: InputData, y: NDArray[Any], seed: int, task: Task = "classification") -> Dataset:
    """Create a dataset whose test set is `TEST_FRACTION` of the rows."""
    train_rows, test_rows = split_holdout(y, TEST_FRACTION, seed, stratify=task == "classification")
    if not len(test_rows):
        raise UserError(f"{name} has too few rows per label for a test set. Check --label, or pass --test-data.")
    return Dataset(name, x, y, x, y, task).select_rows(train_rows, test_rows)


def apply_task(dataset: Dataset, task: Task | None) -> Dataset:
    """Validate and convert the labels for `task`, which defaults to `dataset.task`."""
    task = task or dataset.task
    if task == "regression":
        if "U" in (dataset.y_train.dtype.kind, dataset.y_test.dtype.kind):
            raise UserError(f"Regression requires numeric labels, but the labels of {dataset.name} are text.")
        return replace(dataset, y_train=dataset.y_train.astype(float), y_test=dataset.y_test.astype(float), task=task)
    if task != "classification":
        raise UserError(f"`task` must be 'classification' or 'regression', but is {task!r}.")
    if len(np.unique(dataset.y_train)) < 2:
        raise UserError(f"{dataset.name} has only one class, but classification requires two. Check --label.")
    return _match_test_labels(replace(dataset, task=task))


def _match_test_labels(dataset: Dataset) -> Dataset:
    """Map the test labels to their training spelling, and drop the test rows of unseen classes."""
    classes = np.unique(dataset.y_train)
    test_labels, label_indices = np.unique(dataset.y_test, return_inverse=True)
    index_by_label = {_normalize(label): index for index, label in enumerate(classes)}
    index_by_label |= {str(label): index for index, label in enumerate(classes)}  # An exact match takes precedence.
    matches = np.array([index_by_label.get(str(y), index_by_label.get(_normalize(y), -1)) for y in test_labels])
    unseen_labels = _format_labels(test_labels[matches < 0])
    seen_mask = matches[label_indices] >= 0
    if not seen_mask.any():
        raise UserError(
            f"The test labels ({unseen_labels}) never occur in the training labels ({_format_labels(classes)}). "
            "Use the same spelling in both."
        )
    dataset = replace(dataset, y_test=classes[matches[label_indices]])
    renamed_labels = [
        f"{str(label)!r} as {str(classes[match])!r}"
        for label, match in zip(test_labels, matches, strict=True)
        if match >= 0 and label != classes[match]
    ]
    if renamed_labels:
        dataset = dataset.append_note(f"Read the test labels {', '.join(renamed_labels[:MAX_LISTED_NAMES])}.")
    if seen_mask.all():
        return dataset
    note = f"{(~seen_mask).sum():,} test rows are not scored: the training set lacks the labels {unseen_labels}."
    return dataset.select_rows(np.arange(len(dataset.y_train)), np.flatnonzero(seen_mask)).append_note(note)


def _normalize(label: object) -> str:
    # Some published test files end each label with a full stop.
    return normalize_label(str(label).removesuffix(".0").rstrip("."))


def _format_labels(labels: NDArray[Any]) -> str:
    return ", ".join(repr(str(label)) for label in labels[:MAX_LISTED_NAMES])
