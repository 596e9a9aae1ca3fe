"""Reads samples, with their labels and ids, from a table, images or arrays."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from math import inf
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from flower_base.errors import UserError
from flower_base.files import images, limits
from flower_base.files.arrays import ArrayFile, is_array_file, iter_array_samples, list_npz_members
from flower_base.files.dicom import DicomScale
from flower_base.files.input_files import get_format_extension
from flower_base.files.labels import Task, validate_labels
from flower_base.files.schema import Schema
from flower_base.name_matching import find_column, match_columns


class Samples(NamedTuple):
    """Rows or images, with their labels and ids.

    `x` is an array (N, H, W), (N, H, W, 3) or (N, D), a list of images, or a DataFrame. Images are uint8, or float32
    from 0 to 1. `ids` come from the id columns, or are the images' relative paths.
    """

    x: Any
    y: np.ndarray | None
    ids: list[str] | None


class SampleBatch(NamedTuple):
    """A batch of a file's `Samples`, and the number of samples in the entire file."""

    x: Any
    y: np.ndarray | None
    ids: list[str] | None
    total_count: int


def is_table(path: Path) -> bool:
    """Test whether `path` is read as a table, which applies to any file that is neither an image nor an array."""
    return not (path.is_dir() or is_array_file(path) or images.is_image(path))


def read_table_samples(
    path: Path,
    label: str | Callable[[list[str]], str] | None = None,
    id_column: str | Sequence[str] | None = None,
    drop: Sequence[str] = (),
    kinds: Mapping[str, str] | None = None,
    schema: Schema | None = None,
    task: Task | None = None,
    encoding: str | None = None,
) -> Samples:
    """Read a table, and split it into features, labels and ids.

    `label` is a column name, or a function that selects one of the names. Several `id_column` names form one id. The
    columns in `drop` are not parsed, and may be absent if `schema` is given. `task` decides whether labels such as
    250.10 are class names or numbers. `kinds`, `schema` and `encoding` are as in `read_table`.
    """
    import pyarrow

    from flower_base.files.parsing.type_inference import are_labels_text
    from flower_base.files.tables import join_ids, parse_columns, read_raw_table, validate_kinds

    table = read_raw_table(Path(path), schema or kinds or (), encoding)
    resolve_name = partial(find_column, list(table.columns), source=str(path))
    kinds = validate_kinds(table, kinds)
    id_columns = [id_column] if isinstance(id_column, str) else id_column
    id_names = [resolve_name(name) for name in id_columns or () if name]
    dropped_names = set(match_columns(drop, table.columns).values() if schema else map(resolve_name, drop))
    names = [name for name in table.columns if name not in id_names and name not in dropped_names]
    label_name = None
    if label:
        label_name = resolve_name(label(names) if callable(label) else label)
        if label_name not in names:
            raise UserError(f"The label column {label_name!r} is also an id or dropped. Give it one role.")
        may_be_text = label_name not in kinds and task != "regression"
        if may_be_text and are_labels_text(table, label_name, is_classification=task == "classification"):
            kinds[label_name] = "text"
    feature_names = [name for name in names if name != label_name and (not schema or name in schema)]
    parsed_names = [*feature_names, *dict.fromkeys(id_names), *filter(None, [label_name])]
    frame = parse_columns(table, parsed_names, id_names, kinds, schema or {})
    ids = join_ids(path, frame[id_names]) if id_names else None
    y = validate_labels(frame[label_name], f"{path}, column {label_name!r}") if label_name else None
    del table
    pyarrow.default_memory_pool().release_unused()  # The pool would retain several times the file's size.
    return Samples(frame[feature_names], y, ids)


def read_samples(path: str | Path, **options: Any) -> Samples:
    """Read all samples at `path`. `options` are passed to `iter_samples`."""
    (batch,) = iter_samples(Path(path), limits.MAX_ROWS, **options)
    return Samples(batch.x, batch.y, batch.ids)


def iter_samples(
    path: Path,
    batch_size: int,
    *,
    split: str = "train",
    use_directory_labels: bool = True,
    batch_bytes: float = inf,
    longest_side: float = inf,
    dicom_scale: DicomScale = "relative",
    infer_range: bool = True,
    **table_options: Any,
) -> Iterator[SampleBatch]:
    """Yield the samples at `path` in batches. Images and arrays are read one batch at a time, and a table at once.

    `split` selects `x_train` or `x_test` from an npz file that has no `x`. With `use_directory_labels`, subdirectory
    names are labels. Image files are downscaled to `longest_side`, and a batch of them holds at most `batch_bytes`.
    `dicom_scale` is that of the models, and `infer_range` is as in `iter_array_samples`.
    `table_options` are passed to `read_table_samples`.
    """
    x_batches: Iterator[Any]
    if is_table(path):
        frame, y, ids = read_table_samples(path, **table_options)
        total_count = len(frame)
        starts = range(0, total_count, batch_size)
        x_batches = (frame.iloc[start : start + batch_size].reset_index(drop=True) for start in starts)
    elif is_array_file(path):
        is_npz = get_format_extension(path) == ".npz"
        x_file, y_file = _find_npz_arrays(path, split) if is_npz else _find_sibling_arrays(path)
        total_count = x_file.read_header().shape[0]
        y = _read_array_labels(y_file, total_count) if y_file else None
        ids = None
        x_batches = iter_array_samples(x_file, batch_size, infer_range=infer_range)
    else:
        directory = path if path.is_dir() else path.parent
        ids = images.list_images(path) if path.is_dir() else [path.name]
        total_count = len(ids)
        y = images.get_directory_labels(directory, ids) if use_directory_labels else None
        x_batches = images.iter_image_batches(directory, ids, batch_size, batch_bytes, longest_side, dicom_scale)
    offset = 0
    for x in x_batches:
        rows = slice(offset, offset + len(x))
        yield SampleBatch(x, None if y is None else y[rows], None if ids is None else ids[rows], total_count)
        offset = rows.stop


def _find_npz_arrays(path: Path, split: str) -> tuple[ArrayFile, ArrayFile | None]:
    """Return the samples and any labels in an npz file."""
    members = list_npz_members(path)
    for x_name, y_name in [("x", "y"), (f"x_{split}", f"y_{split}"), (f"{split}_images", f"{split}_labels")]:
        if x_name in members:
            return ArrayFile(path, members[x_name]), ArrayFile(path, members[y_name]) if y_name in members else None
    if len(members) == 1:
        return ArrayFile(path, *members.values()), None
    raise UserError(
        f"{path} holds the arrays {', '.join(list(members)[:10])}, but neither x nor x_{split}. "
        "Save it with numpy.savez(path, x=samples, y=labels)."
    )


def _find_sibling_arrays(path: Path) -> tuple[ArrayFile, ArrayFile | None]:
    """Pair a file such as `train-images-idx3-ubyte` with `train-labels-idx1-ubyte` in the same directory."""
    labels_path = path.with_name(re.sub(r"images([-.]idx)\d", r"labels\g<1>1", path.name))
    return ArrayFile(path), ArrayFile(labels_path) if labels_path != path and labels_path.exists() else None


def _read_array_labels(array_file: ArrayFile, sample_count: int) -> np.ndarray:
    y = array_file.read()
    if y.ndim == 2 and y.shape[1] == 1:
        y = y[:, 0]
    elif y.ndim == 2 and y.dtype.kind not in "US" and _is_one_hot(y):
        y = y.argmax(axis=1)
    if y.shape != (sample_count,):
        raise UserError(
            f"{array_file.path} holds labels of shape {y.shape} for {sample_count:,} samples. "
            "Save one label for each sample."
        )
    return validate_labels(y, str(array_file.path))


def _is_one_hot(y: np.ndarray) -> bool:
    return bool(((y == 0) | (y == 1)).all() and (y.sum(axis=1) == 1).all())
