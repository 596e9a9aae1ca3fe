"""Reads training data and probes from files, and writes predictions to a file."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import count, islice
from pathlib import Path
from typing import Any

import numpy as np

from flower_base.errors import UserError
from flower_base.files.dicom import DicomScale
from flower_base.files.images import CachedImageReader, get_directory_labels, list_images
from flower_base.files.samples import SampleBatch, is_table, iter_samples, read_samples
from flower_base.files.schema import Schema
from flower_onoc.inference.prediction import Prediction
from flower_onoc.inference.querier import MAX_BATCH_BYTES, MAX_BATCH_ROWS
from flower_onoc.samples import MAX_IMAGE_SIDE, Images, LazyImages
from flower_onoc.server.coordinator import CalibrationData


def read_labelled_samples(
    path: Path,
    label_column: str | None = None,
    *,
    class_name: str | None = None,
    drop: Sequence[str] = (),
    column_types: Mapping[str, str] | None = None,
    schema: Schema | None = None,
    dicom_scale: DicomScale = "relative",
    encoding: str | None = None,
    is_private: bool = False,
) -> tuple[Any, Any]:
    """Return `(x, y)` from `path`. A directory without subdirectories is one class, with the directory's name.

    If `is_private`, no sample affects how another is read, and a table needs the `schema` of its public reference.
    """
    if label_column and class_name:
        raise UserError("--label and --class both specify the classes. Pass only one of them.")
    if path.is_dir():
        file_names = list_images(path)
        reader = CachedImageReader(path, file_names, MAX_IMAGE_SIDE, dicom_scale)
        images = Images(LazyImages(reader.read, np.arange(len(file_names))))
        labels = class_name or get_directory_labels(path, file_names)
        return images, path.resolve().name if labels is None else labels
    if is_private and is_table(path):
        from flower_base.files.independent_rows import read_independent_rows

        if not schema or column_types:
            raise UserError(
                "With --epsilon, a table's column types come only from a --reference table. Pass one, and no types."
            )
        x, y = read_independent_rows(path, schema, label_column, drop, encoding)
    else:
        x, y, _ = read_samples(
            path,
            longest_side=MAX_IMAGE_SIDE,
            infer_range=not is_private,
            task="classification",
            label=label_column,
            drop=drop,
            kinds=column_types,
            schema=schema,
            encoding=encoding,
        )
    if y is None and not class_name:
        raise UserError(f"{path} has no labels. Name their column with --label, or its only class with --class.")
    return x, class_name or y


def read_calibration_data(
    path: Path, label_column: str | None = None, drop: Sequence[str] = (), encoding: str | None = None
) -> CalibrationData:
    """Return labelled probes from `path`. For files, return a function that reads them as the models require."""
    if is_table(path):
        return lambda schema, _: read_labelled_samples(path, label_column, drop=drop, schema=schema, encoding=encoding)
    x, y = read_labelled_samples(path, label_column)
    if isinstance(y, str):
        raise UserError(f"{path} has no class labels. Put its images in one subdirectory per class.")
    if isinstance(x, Images):
        for _ in x.items:  # Report a corrupt file before waiting for nodes.
            pass
        return lambda _, dicom_scale: read_labelled_samples(path, dicom_scale=dicom_scale)
    return x, y


class _ProbeIterator(Iterator[Any]):
    """Reads `path` in batches that fit in a message. `on_batch` receives each one with its labels and ids."""

    def __init__(self, path: Path, schema: Schema, on_batch: Callable[[SampleBatch], None], **options: Any) -> None:
        self._batches = iter_samples(
            path,
            MAX_BATCH_ROWS,
            split="test",
            batch_bytes=MAX_BATCH_BYTES,
            longest_side=MAX_IMAGE_SIDE,
            schema=schema,
            **options,
        )
        self._on_batch = on_batch
        self._total_count = 0

    def __next__(self) -> Any:
        batch = next(self._batches)
        self._on_batch(batch)
        self._total_count = batch.total_count
        return batch.x

    def __length_hint__(self) -> int:
        """Return the total number of probes, which is known once the first batch has been read."""
        return self._total_count


class LabelledProbeReader:
    """Reads the probes of an evaluation from `path`, and collects their `labels`."""

    def __init__(self, path: Path, label_column: str | None, encoding: str | None = None) -> None:
        if not label_column and is_table(path):
            raise UserError(f"Name the label column of {path} with --label.")
        self._path = path
        self._label_column = label_column
        self._encoding = encoding
        self.labels: list[Any] = []

    def iter_probes(self, schema: Schema, dicom_scale: DicomScale = "relative") -> Iterator[Any]:
        """Read the probes in batches, with the models' `schema`."""
        return _ProbeIterator(
            self._path,
            schema,
            self._collect_labels,
            label=self._label_column,
            task="classification",
            dicom_scale=dicom_scale,
            encoding=self._encoding,
        )

    def _collect_labels(self, batch: SampleBatch) -> None:
        if batch.y is None:
            raise UserError(
                f"{self._path} has no class labels. Put images in one subdirectory per class, or save arrays with "
                "their labels."
            )
        self.labels += batch.y.tolist()


@dataclass
class PredictionStream:
    """Reads probes from `path`, and passes each batch's prediction, with the probes' ids, to `write_frame`."""

    path: Path
    id_columns: Sequence[str]
    drop: Sequence[str]
    write_frame: Callable[[Any], None]
    encoding: str | None = None
    probe_count: int = 0
    unknown_count: int = 0
    missing_nodes: str = ""
    _pending_ids: deque[str] = field(default_factory=deque)

    def iter_probes(self, schema: Schema, dicom_scale: DicomScale = "relative") -> Iterator[Any]:
        """Read the probes in batches, with the models' `schema`. Probes without ids are numbered from 1."""
        default_ids = map(str, count(1))

        def collect_ids(batch: SampleBatch) -> None:
            self._pending_ids.extend(batch.ids or islice(default_ids, len(batch.x)))

        return _ProbeIterator(
            self.path,
            schema,
            collect_ids,
            use_directory_labels=False,
            id_column=self.id_columns,
            drop=self.drop,
            dicom_scale=dicom_scale,
            encoding=self.encoding,
        )

    def write_prediction(self, prediction: Prediction) -> None:
        ids = [self._pending_ids.popleft() for _ in range(len(prediction.errors))]
        self.write_frame(prediction.frame(ids))
        self.probe_count += len(ids)
        self.unknown_count += int(prediction.unknown.sum())
        self.missing_nodes = prediction.missing[-1]
