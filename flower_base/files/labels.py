"""Validates labels, and infers whether they are classes or a regression target."""

from collections import Counter
from numbers import Real
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from flower_base.errors import RemoteSafeError, UserError
from flower_base.files.limits import MAX_LABEL_CHARACTERS
from flower_base.name_matching import normalize_label

Task = Literal["classification", "regression"]

MAX_INFERRED_CLASSES = 20  # Numeric labels with more distinct values than this are never assumed to be classes.


def validate_labels(values: ArrayLike, source: str) -> np.ndarray:
    """Return `values` as an array of integers, floats or strings. `source` names their origin in error messages.

    Integral floats become integers, so that the label 1.0 is the class 1.
    """
    labels = np.asarray(values)
    if labels.dtype.kind == "O" and not any(isinstance(label, str) for label in labels):
        labels = np.array([label if isinstance(label, Real | np.bool_) else np.nan for label in labels])
    if labels.dtype.kind == "O":
        is_missing = np.array([not isinstance(label, str) for label in labels], dtype=bool)
    else:
        is_missing = ~np.isfinite(labels) if labels.dtype.kind in "fM" else np.zeros(0, dtype=bool)
    if is_missing.any():
        raise UserError(
            f"{source}: {is_missing.sum():,} of {len(labels):,} rows have no label, the first being data row "
            f"{is_missing.argmax() + 1}. Fill them in, or delete those rows."
        )
    if labels.dtype.kind in "iub":
        return labels.astype(np.int64)
    if labels.dtype.kind == "f":
        return labels.astype(np.int64 if are_exact_integers(labels) else np.float64)
    if labels.dtype.kind == "M":
        return np.asarray(np.datetime_as_string(labels, unit="auto"))
    _check_class_names(labels, source)
    return labels.astype(str)


def are_exact_integers(values: np.ndarray) -> bool:
    """Test whether all `values` are integers that float64 represents exactly."""
    return bool(np.all(values % 1 == 0) and np.all(np.abs(values) < 2**53))


def infer_task(y: np.ndarray) -> Task:
    """Infer the task from the labels `y`, or raise a `RemoteSafeError` if they are ambiguous.

    Strings, any two values, and balanced consecutive codes (from 0 to at most 9, or 1, 2 and 3) are classes. Fractional
    numbers, and integers with many distinct values, are a regression target.
    """
    if y.dtype.kind not in "iuf":
        return "classification"
    values, counts = np.unique(y, return_counts=True)
    if len(values) <= 2:
        return "classification"
    if np.any(values % 1):
        return "regression"
    value_range = float(values[-1]) - float(values[0])
    is_balanced = counts.min() > 1 and counts.max() <= 2 * counts.min()
    are_codes = is_balanced and values[0] in (0, 1) and value_range == len(values) - 1
    if are_codes and values[-1] <= (9 if values[0] == 0 else 3):
        return "classification"
    is_sparse = value_range > MAX_INFERRED_CLASSES and counts.max() == 1
    if not are_codes and (len(values) > MAX_INFERRED_CLASSES or is_sparse):
        return "regression"
    raise RemoteSafeError(
        "The labels are integers, which could be classes, or a regression target such as a count or a grade. "
        "Pass --task classification or --task regression (task= in Python)."
    )


def _check_class_names(labels: np.ndarray, source: str) -> None:
    names = set(labels.ravel().tolist() if labels.dtype.kind == "O" else np.unique(labels).astype(str).tolist())
    if max(map(len, names), default=0) > MAX_LABEL_CHARACTERS:
        raise UserError(f"{source}: a label is longer than {MAX_LABEL_CHARACTERS} characters. Check the label column.")
    counts = Counter(map(normalize_label, names))
    if collisions := sorted(name for name in names if counts[normalize_label(name)] > 1):
        raise UserError(
            f"{source}: the labels {', '.join(map(repr, collisions[:6]))} differ only in letter case, and could be one "
            "class or two. Use one spelling, or give them distinct names."
        )
