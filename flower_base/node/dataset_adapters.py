"""Conversion of a flwr-datasets partition, a torch `Dataset` or a `DataLoader` to plain samples and labels.

Neither library is imported at module level. A node that has such an object has already imported its library.
"""

import sys
from collections.abc import Iterator, Mapping
from itertools import chain
from typing import Any

import numpy as np

from flower_base.errors import RemoteSafeError
from flower_base.name_matching import match_columns

# Both are in order of precedence.
_LABEL_COLUMNS = ("label", "labels", "target", "y")
_IMAGE_COLUMNS = ("image", "img", "pixel_values")
_TUPLE_COLUMNS = ("image", "label", "id")  # The names given to the elements of an item `(x, y, id)`.
_BATCH_SIZE = 256  # Affects only the speed of reading.

type _Columns = dict[str, list[Any]]


def is_dataset(data: object) -> bool:
    """Return whether `data` is a flwr-datasets partition, a torch `Dataset` or a `DataLoader`."""
    torch_data = sys.modules.get("torch.utils.data")
    if torch_data and isinstance(data, torch_data.Dataset | torch_data.DataLoader):
        return True
    return hasattr(type(data), "column_names") and hasattr(data, "features")


def to_samples_and_labels(data: Any) -> tuple[Any, Any]:
    """Return `(x, y)` from a loader's result, which is a data set or a pair whose `x` may be a data set."""
    if is_dataset(data):
        return unpack_dataset(data)[:2]
    if not isinstance(data, tuple | list) or len(data) < 2:
        raise RemoteSafeError("The node's loader must return (x, y), a data set or a DataLoader.")
    x, y = data[:2]
    if is_dataset(x):
        x = unpack_dataset(x)[0]
    return x, y


def unpack_dataset(dataset: Any) -> tuple[Any, list[Any] | None, list[Any] | None]:
    """Return the samples, labels and ids of `dataset`, in its own order. Absent labels or ids are None."""
    columns: _Columns = {}
    for batch in _iterate_batches(dataset):
        for name, values in batch.items():
            converted = values.detach().cpu().numpy() if hasattr(values, "detach") else map(_convert_value, values)
            columns.setdefault(name, []).extend(converted)
    spellings = match_columns([*_LABEL_COLUMNS, "id", *_IMAGE_COLUMNS], columns)
    label_column = _find_label_column(dataset, columns, spellings)
    labels = None if label_column is None else columns.pop(label_column)
    ids = columns.pop(spellings["id"], None) if "id" in spellings else None
    return _extract_samples(columns, spellings), labels, ids


def _find_label_column(dataset: Any, columns: _Columns, spellings: Mapping[str, str]) -> str | None:
    """Prefer `label`, then a `ClassLabel` column with a usual name, then the only one, then any usual name."""
    if "label" in spellings:
        return spellings["label"]
    features = _get_features(dataset)
    class_label_columns = [name for name in columns if hasattr(features.get(name), "names")]
    usual_columns = [spellings[name] for name in _LABEL_COLUMNS if name in spellings]
    for name in usual_columns:
        if name in class_label_columns:
            return name
    if len(class_label_columns) > 1:
        raise RemoteSafeError(
            f"The data set has {len(class_label_columns)} columns of class labels. Rename the target to `label`."
        )
    return next(chain(class_label_columns, usual_columns), None)


def _extract_samples(columns: _Columns, spellings: Mapping[str, str]) -> Any:
    """Return the image column or the only column of arrays, stacked if possible. Otherwise return a data frame."""
    if not columns:
        raise RemoteSafeError("The data set is empty, or has only labels. Check the node's loader.")
    image_columns = [spellings[name] for name in _IMAGE_COLUMNS if name in spellings]
    array_columns = [name for name, values in columns.items() if np.ndim(values[0])]
    if not image_columns and not array_columns:
        import pandas as pd

        return pd.DataFrame(columns)
    if not image_columns and len(columns) > 1:
        raise RemoteSafeError(
            "The data set has a column of arrays beside other columns. Remove the others, or rename that column to "
            "`image` to have them ignored."
        )
    samples = columns[(image_columns or array_columns)[0]]
    has_uniform_shape = len(set(map(np.shape, samples))) == 1
    return np.stack(samples) if has_uniform_shape else samples


def _get_features(dataset: Any) -> Mapping[str, Any]:
    """Return the `features` of a partition, which may be wrapped in any number of `DataLoader`s and `Subset`s."""
    while hasattr(dataset, "dataset"):
        dataset = dataset.dataset
    features = getattr(dataset, "features", {})
    return features if isinstance(features, Mapping) else {}


def _iterate_batches(dataset: Any) -> Iterator[Mapping[str, Any]]:
    """Yield batches, each of which maps column names to values."""
    if hasattr(dataset, "column_names"):
        yield from dataset.iter(_BATCH_SIZE)
        return
    from torch.utils import data as torch_data

    if isinstance(dataset, torch_data.DataLoader):
        yield from map(_to_named_columns, _create_sequential_loader(dataset))
        return
    is_iterable = isinstance(dataset, torch_data.IterableDataset)
    items = dataset if is_iterable else (dataset[index] for index in range(len(dataset)))
    for item in items:  # One at a time, since samples may differ in shape.
        yield {name: [value] for name, value in _to_named_columns(item).items()}


def _create_sequential_loader(loader: Any) -> Any:
    """Return a `DataLoader` that yields each row of `loader` once, in the data set's order.

    Shuffling would misalign the parties' rows, and `drop_last` would lose some.
    """
    from torch.utils import data as torch_data

    if loader.batch_sampler is None:
        raise RemoteSafeError("The DataLoader has batch_size=None. Set `batch_size`, or return its data set.")
    if isinstance(loader.dataset, torch_data.IterableDataset):
        return loader
    sampler = getattr(loader.batch_sampler, "sampler", chain.from_iterable(loader.batch_sampler))
    is_random = isinstance(sampler, torch_data.RandomSampler | torch_data.WeightedRandomSampler)
    indices = range(len(loader.dataset)) if is_random else sorted(set(map(int, sampler)))
    batch_size = loader.batch_size or _BATCH_SIZE
    return torch_data.DataLoader(loader.dataset, batch_size, sampler=indices, collate_fn=loader.collate_fn)


def _to_named_columns(item: Any) -> Mapping[str, Any]:
    if isinstance(item, Mapping):
        return item
    elements = item if isinstance(item, tuple | list) else [item]
    return dict(zip(_TUPLE_COLUMNS, elements, strict=False))


def _convert_value(value: Any) -> Any:
    """Convert a Pillow image or a tensor to NumPy, and return any other value unchanged."""
    if hasattr(value, "getbands"):
        is_grayscale = value.mode == "L" or value.mode.startswith(("I", "F"))
        return np.asarray(value if is_grayscale else value.convert("RGB"))  # Also resolves palette indices.
    if hasattr(value, "detach"):
        return value.detach().cpu().numpy()[()]
    return value
