"""The two validated forms of ON-OC's samples, `Images` and `Table`, and the conversion of user input to them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby, islice
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from flower_base.errors import RemoteSafeError, UserError
from flower_base.files.drift import find_drifted_columns
from flower_base.files.schema import KIND_BY_DTYPE
from flower_base.name_matching import find_column, match_columns

if TYPE_CHECKING:
    import pandas as pd

type SamplesLike = ArrayLike | pd.DataFrame | Sequence[ArrayLike]
"""User input: a matrix, a DataFrame, a stack of images or a list of images."""
ColumnTypes = dict[str, str]  # Maps each column name to `number`, `date` or `text`.

MAX_IMAGE_SIDE = 512
"""Image files are downscaled to this size on reading. No built-in encoder uses a higher resolution."""

_PIXELS_PER_BATCH = 200_000  # Bounds an encoder's memory use.
_MAX_MAGNITUDE = 1e100  # Squares and sums of squares stay finite.
_MAX_LISTED_COLUMNS = 5


@dataclass(frozen=True)
class LazyImages(Sequence[np.ndarray]):
    """A sequence of images that are read on each access, so that only a few are in memory."""

    read_image: Callable[[int], np.ndarray]
    indices: np.ndarray

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, selection: Any) -> Any:
        indices = self.indices[selection]
        return LazyImages(self.read_image, indices) if indices.ndim else self.read_image(int(indices))

    def __iter__(self) -> Iterator[np.ndarray]:
        return map(self.read_image, self.indices.tolist())


@dataclass(frozen=True)
class Images:
    """Greyscale (H, W) or colour (H, W, 3) images of any sizes, as uint8, or as float32 in [0, 1]."""

    items: Sequence[np.ndarray]

    @classmethod
    def from_arrays(cls, x: np.ndarray | Sequence[ArrayLike]) -> Images:
        """Validate `x`, a stack or a list of images."""
        if isinstance(x, np.ndarray):
            return cls(list(_validate_image_stack(x)))
        return cls([_validate_image_stack(np.asarray(image)[None])[0] for image in x])

    def __len__(self) -> int:
        return len(self.items)

    def __getitem__(self, selection: slice | np.ndarray) -> Images:
        if isinstance(self.items, LazyImages):
            return Images(self.items[selection])
        if isinstance(selection, slice):
            return Images(self.items[selection])
        return Images([self.items[index] for index in selection])

    @property
    def nbytes(self) -> int:
        return sum(image.nbytes for image in self.items)

    def iter_sample_keys(self) -> Iterator[np.ndarray]:
        """Yield one array per sample. Duplicate samples have equal arrays."""
        return iter(self.items)

    def iter_batches(self) -> Iterator[np.ndarray]:
        """Yield the images in order, in small stacks of one shape and dtype."""
        for (shape, _), group in groupby(self.items, lambda image: (image.shape, image.dtype)):
            batch_size = _PIXELS_PER_BATCH // (shape[0] * shape[1]) + 1
            while batch := list(islice(group, batch_size)):
                yield np.stack(batch)


def _validate_image_stack(stack: np.ndarray) -> np.ndarray:
    """Return `stack` with shape (N, H, W) or (N, H, W, 3), as uint8 or float32."""
    if stack.ndim == 4 and stack.shape[3] not in (1, 3) and stack.shape[1] in (1, 3):
        stack = np.moveaxis(stack, 1, 3)
    if stack.ndim == 4 and stack.shape[3] == 1:
        stack = stack[..., 0]
    if stack.ndim < 3 or stack.shape[3:] not in ((), (3,)) or 0 in stack.shape[1:]:
        raise RemoteSafeError(f"Images must have shape (H, W) or (H, W, 3), but one has shape {stack.shape[1:]}.")
    is_integer = stack.dtype.kind in "iu"
    max_value = 255 if is_integer else 1
    if not (stack.min(initial=0) >= 0 and stack.max(initial=0) <= max_value):
        raise RemoteSafeError(
            "Pixels must be integers from 0 to 255, or floats from 0 to 1. Rescale them, or leave out any "
            "normalizing transform, such as torchvision's Normalize."
        )
    return stack.astype(np.uint8 if is_integer else np.float32, copy=False)


@dataclass(frozen=True)
class Table:
    """Tabular samples. Columns are sorted by name, so that their order in a party's file does not matter."""

    columns: ColumnTypes
    numbers: np.ndarray  # The number and date columns. Dates are days since 1970, and missing values are NaN.
    texts: np.ndarray  # The text columns, case-folded. Missing values are empty strings.

    @classmethod
    def from_array_like(cls, x: Any, columns: Mapping[str, str] | None = None) -> Table:
        """Validate `x`, a matrix or a DataFrame. If `columns` is given, select those columns with those types."""
        if isinstance(x, np.ndarray) and x.dtype.kind in "biuf":
            array_columns = dict.fromkeys(map(str, range(x.shape[1])), "number")
            if columns is not None and array_columns != columns:
                raise UserError(
                    f"The probes are an array of {len(array_columns)} columns, but the models expect "
                    f"{describe_columns(columns)}. Pass the probes in the format of the training data."
                )
            table = cls(array_columns, x.astype(np.float64, copy=False), np.empty((len(x), 0), object))
        else:
            table = _convert_frame(x, columns)
        if not table.columns:
            raise RemoteSafeError("The table has no columns besides its labels and ids. Add feature columns.")
        if (np.abs(table.numbers) > _MAX_MAGNITUDE).any():
            raise RemoteSafeError(
                f"The table has an infinite or huge value (above {_MAX_MAGNITUDE:g}). Clear or correct that cell."
            )
        return table

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, selection: slice | np.ndarray) -> Table:
        return Table(self.columns, self.numbers[selection], self.texts[selection])

    @property
    def nbytes(self) -> int:
        return self.numbers.nbytes + sum(map(len, self.texts.flat))

    @property
    def text_mask(self) -> np.ndarray:
        """For each of `columns`, whether it is in `texts` rather than in `numbers`."""
        return np.array([column_type == "text" for column_type in self.columns.values()])

    def reorder_columns(self, columns: ColumnTypes) -> Table:
        """Return the table in the order of `columns`, whose names may differ in case or punctuation."""
        if list(columns) == list(self.columns):
            return self
        local_names = match_columns(columns, self.columns)
        positions = {name: position for position, name in enumerate(self.columns)}
        order = np.array([positions[local_names[name]] for name in columns])
        is_text = self.text_mask
        number_indices = (np.cumsum(~is_text) - 1)[order[~is_text[order]]]
        text_indices = (np.cumsum(is_text) - 1)[order[is_text[order]]]
        return Table(columns, self.numbers[:, number_indices], self.texts[:, text_indices])

    def find_missing_cells(self, known_categories: Sequence[set[str]] = ()) -> np.ndarray:
        """Return a (rows, columns) mask of the empty cells, and of text outside its column's `known_categories`."""
        is_text = self.text_mask
        is_missing = np.empty((len(self), len(is_text)), bool)
        is_missing[:, ~is_text] = np.isnan(self.numbers)
        is_missing[:, is_text] = self.texts == ""
        for index, cells, categories in zip(np.flatnonzero(is_text), self.texts.T, known_categories, strict=False):
            is_missing[:, index] |= np.array([cell not in categories for cell in cells], bool)
        return is_missing

    def find_drifted_columns(self, is_missing: np.ndarray, training_rates: np.ndarray) -> list[str]:
        """Return the columns whose rate of `is_missing` cells is far above their `training_rates`."""
        names = list(self.columns)
        return [names[index] for index in find_drifted_columns(is_missing, dict(enumerate(training_rates)))]

    def iter_sample_keys(self) -> Iterator[np.ndarray]:
        """Yield one array per sample. Duplicate samples have equal arrays."""
        category_indices = [np.unique(column, return_inverse=True)[1] for column in self.texts.T]
        # Give all NaNs one bit pattern, and turn -0 into 0.
        numbers = np.nan_to_num(self.numbers, nan=np.inf) + 0.0
        return iter(np.column_stack([numbers, *category_indices]))

    def iter_batches(self) -> Iterator[np.ndarray | pd.DataFrame]:
        """Yield all rows as a custom encoder receives them: as an array if they came as one, else as a DataFrame."""
        if all(name.isdecimal() for name in self.columns) and not self.texts.size:
            yield self.numbers
            return
        import pandas as pd

        texts = iter(self.texts.T)
        numbers = iter(self.numbers.T)
        yield pd.DataFrame({name: next(texts if type_ == "text" else numbers) for name, type_ in self.columns.items()})


def _convert_frame(x: Any, columns: Mapping[str, str] | None) -> Table:
    import pandas as pd

    frame = pd.DataFrame(x).infer_objects().rename(columns=str)
    if frame.columns.has_duplicates:
        raise UserError("The table has duplicate column names. Rename one of the columns.")
    if columns is None:
        names = sorted(frame.columns, key=lambda name: (len(name), name.casefold(), name))
        columns = {name: KIND_BY_DTYPE.get(frame[name].dtype.kind, "text") for name in names}
    numbers: list[np.ndarray] = [np.empty((len(frame), 0))]
    texts: list[np.ndarray] = [np.empty((len(frame), 0), object)]
    frame_names = match_columns(columns, frame.columns)
    for name, expected_type in columns.items():
        # For an unmatched name, `find_column` raises an error that suggests one of the unused columns.
        cells = frame[frame_names.get(name) or find_column(frame.columns.difference(list(frame_names.values())), name)]
        actual_type = KIND_BY_DTYPE.get(cells.dtype.kind, "text")
        if expected_type == "text":
            text = (cells if actual_type == "text" else cells.convert_dtypes()).astype("str")
            texts.append(text.fillna("").str.strip().str.casefold().to_numpy(object))
        elif cells.isna().all():
            numbers.append(np.full(len(frame), np.nan))
        elif actual_type != expected_type:
            raise UserError(
                f"The column {name!r} held {expected_type}s in training, but has type {actual_type}. Convert it."
            )
        elif expected_type == "date":
            since_epoch = pd.to_datetime(cells, utc=True) - pd.Timestamp(0, tz="UTC")
            numbers.append((since_epoch / pd.Timedelta(days=1)).to_numpy(np.float64))
        else:
            numbers.append(cells.to_numpy(np.float64, na_value=np.nan))
    return Table(dict(columns), np.column_stack(numbers), np.column_stack(texts))


Samples = Images | Table


def is_image_list(x: Any) -> bool:
    return isinstance(x, list | tuple) and len(x) > 0 and np.ndim(x[0]) > 1


def to_samples(x: Any, columns: Mapping[str, str] | None = None) -> Samples:
    """Convert a stack or list of images to `Images`, or a matrix or DataFrame to a `Table` with `columns`."""
    if isinstance(x, Images | Table):
        return x
    if hasattr(x, "toarray"):
        x = x.toarray()
    if is_image_list(x):
        return Images.from_arrays(x)
    if not hasattr(x, "columns"):
        x = np.asarray(x)
    if x.ndim < 2:
        raise UserError(f"Samples must be a list of images, a stack of images or a table, but have shape {x.shape}.")
    return Table.from_array_like(x, columns) if x.ndim == 2 else Images.from_arrays(x)


def get_column_types(samples: Samples) -> ColumnTypes | None:
    """Return the column types of a table, or None for images."""
    return samples.columns if isinstance(samples, Table) else None


def describe_columns(columns: Mapping[str, str] | None) -> str:
    """Summarize the result of `get_column_types` for an error message."""
    if columns is None:
        return "images"
    ellipsis = ", ..." if len(columns) > _MAX_LISTED_COLUMNS else ""
    return f"{len(columns)} columns ({', '.join(list(columns)[:_MAX_LISTED_COLUMNS])}{ellipsis})"
