"""Loading a dataset from the user's files."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from flower_base.errors import UserError
from flower_base.files.arrays import list_npz_members
from flower_base.files.input_files import get_format_extension
from flower_base.files.labels import MAX_INFERRED_CLASSES, Task, infer_task
from flower_base.files.samples import is_table, read_samples, read_table_samples
from flower_base.files.schema import schema_of
from sim.datasets.dataset import MAX_LISTED_NAMES, Dataset, InputData, apply_task, split_train_test

_DEFAULT_LABEL_COLUMNS = {"label", "class", "target", "y"}
_MIN_ROWS_PER_CLASS = 2


class TableOptions(NamedTuple):
    """The column options of `sim.datasets.load`."""

    label: str | None
    drop: Sequence[str]
    text: Sequence[str]
    encoding: str | None


def load_custom_dataset(
    path: Path, test_data: str | Path | None, options: TableOptions, task: Task | None, seed: int, prefer_classes: bool
) -> Dataset:
    """Read the table, arrays or image directory at `path`. If there is no test set, hold one out."""
    name = path.resolve().name
    test_path = Path(test_data) if test_data else None
    if (path / "train").is_dir():
        test_path = test_path or next(filter(Path.is_dir, (path / "test", path / "val")), None)
        path = path / "train"
    elif get_format_extension(path) == ".npz" and {"x_test", "test_images"} & set(list_npz_members(path)):
        test_path = test_path or path
    if (options.drop or options.text) and not is_table(path):
        raise UserError(f"{path} is not a table, so it has no named columns. Remove --drop and --text.")
    read_split = partial(_read_table, options, task) if is_table(path) else _read_arrays
    x, y = read_split(path, x_train=None)
    task = task or ("classification" if prefer_classes and _are_class_codes(y) else infer_task(y))
    if test_path is None:
        return apply_task(split_train_test(name, x, y, seed, task), task)
    if is_table(test_path) != is_table(path):
        raise UserError(f"Only one of {path} and {test_path} is a table. Pass two tables, or neither.")
    return apply_task(Dataset(name, x, y, *read_split(test_path, x_train=x)), task)


def _are_class_codes(y: NDArray[Any]) -> bool:
    """Test whether the labels `y` are integers that could be classes: there are few, or most of them recur."""
    _, counts = np.unique(y, return_counts=True)
    return y.dtype.kind in "iu" and bool(
        len(counts) <= MAX_INFERRED_CLASSES or np.median(counts) >= _MIN_ROWS_PER_CLASS
    )


def _read_arrays(path: Path, x_train: InputData | None) -> tuple[InputData, NDArray[Any]]:
    """Read images or arrays: the training set, or the test set if `x_train` is given."""
    x, y, _ = read_samples(path, split="train" if x_train is None else "test")
    if y is None:
        raise UserError(
            f"{path} has no labels. A directory requires one subdirectory per class, an npz file an array `y`, "
            "and an IDX file a labels file in the same directory."
        )
    if isinstance(x, list):
        x = _unify_images(x)
    row_shapes = {() if isinstance(data, list) else data.shape[1:] for data in (x, x_train) if data is not None}
    if len(row_shapes) > 1 and any(len(shape) == 1 for shape in row_shapes):  # Only images can be resized.
        raise UserError(f"The rows of {path} differ in shape from the training rows. Check --test-data.")
    return x, y


def _read_table(
    options: TableOptions, task: Task | None, path: Path, x_train: InputData | None
) -> tuple[InputData, NDArray[Any]]:
    """Read a table: the training set, or the test set with the schema of `x_train` if that is given."""
    label = options.label or partial(_find_label_column, path)
    kinds = dict.fromkeys(options.text, "text")
    x, y, _ = read_table_samples(
        path, label, drop=options.drop, kinds=kinds, schema=schema_of(x_train), task=task, encoding=options.encoding
    )
    assert y is not None
    if x_train is None:
        if x.columns.empty:
            raise UserError(f"{path} has no column other than the label. Check the file.")
        return x, y
    if missing_columns := [name for name in x_train if name not in x]:
        raise UserError(f"{path} lacks the training columns {missing_columns[:MAX_LISTED_NAMES]}. Add them.")
    return x[x_train.columns], y


def _find_label_column(path: Path, columns: list[str]) -> str:
    matches = [name for name in columns if name.lower() in _DEFAULT_LABEL_COLUMNS]
    # Next to a column x, a column y is probably a coordinate.
    if len(matches) != 1 or (matches[0].lower() == "y" and {"x", "X"} & set(columns)):
        raise UserError(f"Specify the label column of {path} with --label. Its last column is {columns[-1]!r}.")
    return matches[0]


def _unify_images(images: list[NDArray[Any]]) -> InputData:
    """Convert `images` to one bit depth and colour mode, and stack them if their sizes are equal."""
    if any(image.dtype != np.uint8 for image in images):
        images = [image / np.float32(255) if image.dtype == np.uint8 else image for image in images]
    if any(image.ndim == 3 for image in images):
        images = [np.dstack([image] * 3) if image.ndim == 2 else image for image in images]
    return np.stack(images) if len({image.shape for image in images}) == 1 else images
