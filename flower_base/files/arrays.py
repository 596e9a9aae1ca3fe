"""Reads arrays from npz, npy and IDX files in batches, without unpickling."""

import math
import re
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
from numpy.lib import format as npy

from flower_base.errors import UserError
from flower_base.files import limits
from flower_base.files.input_files import get_format_extension, open_binary, translate_read_errors

_NUMPY_EXTENSIONS = (".npz", ".npy")
_IDX_DTYPES = {8: "u1", 9: "i1", 11: ">i2", 12: ">i4", 13: ">f4", 14: ">f8"}
_READ_CHUNK_BYTES = 2**22
_MAX_UNIT_RANGE_PIXEL = 1.001  # Pixels from 0 to 1 may exceed 1 by rounding error.


class ArrayHeader(NamedTuple):
    """The layout of an array in a file, in the order in which NumPy's header readers return it."""

    shape: tuple[int, ...]
    is_fortran_order: bool
    dtype: np.dtype


@dataclass(frozen=True)
class ArrayFile:
    """An array on disk: an npy or IDX file, or a `member` of an npz file."""

    path: Path
    member: str | None = None

    def read(self) -> np.ndarray:
        """Read the entire array."""
        (array,) = self.iter_batches(limits.MAX_ROWS)
        return array

    def read_header(self) -> ArrayHeader:
        """Read and validate the header, without reading any data."""
        with self._open() as (_, header):
            return header

    def iter_batches(self, batch_size: int) -> Iterator[np.ndarray]:
        """Yield the array in batches of up to `batch_size` rows."""
        with self._open() as (stream, (shape, is_fortran_order, dtype)):
            starts = range(0, shape[0], batch_size)
            if is_fortran_order:  # A row is not contiguous in the file, so the array is read at once.
                array = _read_array(stream, shape[::-1], dtype).T
                yield from (array[start : start + batch_size] for start in starts)
                return
            for start in starts:
                yield _read_array(stream, (min(batch_size, shape[0] - start), *shape[1:]), dtype)

    @contextmanager
    def _open(self) -> Iterator[tuple[IO[bytes], ArrayHeader]]:
        with translate_read_errors(self.path, "an array"), ExitStack() as stack:
            if self.member:
                stream = stack.enter_context(zipfile.ZipFile(self.path)).open(self.member)
            else:
                stream = open_binary(self.path)
            stack.enter_context(stream)
            is_numpy = get_format_extension(self.path) in _NUMPY_EXTENSIONS
            header = _read_npy_header(stream) if is_numpy else _read_idx_header(stream)
            if header.dtype.kind not in "biufUS":
                raise UserError(
                    f"{self.path} holds an array of the unsupported dtype {header.dtype} (objects would need "
                    "unpickling). Save it with .astype(float) or .astype(str)."
                )
            if not header.shape or min(header.shape) < 1:
                raise UserError(f"{self.path} holds an empty array. Save it again, with rows.")
            limits.check_limit(self.path, "rows", header.shape[0], limits.MAX_ROWS)
            limits.check_limit(self.path, "bytes", math.prod(header.shape) * header.dtype.itemsize, limits.MAX_BYTES)
            yield stream, header


def is_array_file(path: Path) -> bool:
    """Test whether `path` is named like a NumPy file, or like an IDX file such as `train-images-idx3-ubyte.gz`."""
    is_idx = re.search(r"[-.]idx\d?([-.]\w*(byte|int|float))?(\.gz)?$", path.name.lower()) is not None
    return is_idx or get_format_extension(path) in _NUMPY_EXTENSIONS


def list_npz_members(path: Path) -> dict[str, str]:
    """Return the archive member of each array in an npz file, by the array's lowercase name."""
    with translate_read_errors(path, "an npz file"), zipfile.ZipFile(path) as archive:
        return {member.lower().removesuffix(".npy"): member for member in archive.namelist()}


def iter_array_samples(array_file: ArrayFile, batch_size: int, *, infer_range: bool = True) -> Iterator[np.ndarray]:
    """Yield batches of numeric rows, or of channels-last images as uint8 or as float32 from 0 to 1.

    Without `infer_range`, the pixel value of white must follow from the dtype, so that no image rescales the others.
    """
    path = array_file.path
    shape, _, dtype = array_file.read_header()
    if dtype.kind in "US" or len(shape) > 4:
        raise UserError(
            f"{path} holds {dtype} of shape {shape}. Samples must be numbers of shape "
            "(rows, columns), (images, height, width) or (images, height, width, 3)."
        )
    if len(shape) <= 2:
        limits.check_table_size(path, shape[0], math.prod(shape[1:]))
        for batch in array_file.iter_batches(batch_size):
            if np.isinf(batch).any():
                raise UserError(f"{path} holds infinite values. Replace them, with NaN for a missing value.")
            yield batch.reshape(len(batch), -1).astype(np.promote_types(dtype, np.float32))
        return
    limits.check_limit(path, "pixels per image", math.prod(shape[1:3]), limits.MAX_IMAGE_PIXELS)
    white_level = 255 if dtype == np.uint8 else _infer_white_level(array_file, dtype)
    if not infer_range and dtype != np.uint16 and white_level != (1 if dtype.kind in "fb" else 255):
        raise UserError(
            f"{path}: with --epsilon, the pixels' range is not inferred. Save them as uint8, or as floats from 0 to 1."
        )
    for batch in array_file.iter_batches(batch_size):
        images = _move_channels_last(path, batch)
        if white_level == 255 and dtype.kind != "f":
            yield np.ascontiguousarray(images, dtype=np.uint8)
        else:
            yield np.ascontiguousarray(images, dtype=np.float32) / np.float32(white_level)


def _read_npy_header(stream: IO[bytes]) -> ArrayHeader:
    read_header = npy.read_array_header_1_0 if npy.read_magic(stream) == (1, 0) else npy.read_array_header_2_0
    return ArrayHeader(*read_header(stream))


def _read_idx_header(stream: IO[bytes]) -> ArrayHeader:
    magic = stream.read(4)
    if len(magic) < 4 or magic[:2] != b"\0\0" or magic[2] not in _IDX_DTYPES:
        raise ValueError("it has no IDX header")
    shape = _read_array(stream, (magic[3],), np.dtype(">u4"))
    return ArrayHeader(tuple(shape.tolist()), is_fortran_order=False, dtype=np.dtype(_IDX_DTYPES[magic[2]]))


def _read_array(stream: IO[bytes], shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Read in chunks, so that a header that overstates `shape` cannot cause a large allocation."""
    size = math.prod(shape) * dtype.itemsize
    data = bytearray()
    while len(data) < size:
        chunk = stream.read(min(size - len(data), _READ_CHUNK_BYTES))
        if not chunk:
            raise EOFError("it is truncated")
        data += chunk
    return np.frombuffer(data, dtype).reshape(shape).astype(dtype.newbyteorder("="), copy=False)


def _infer_white_level(array_file: ArrayFile, dtype: np.dtype) -> int:
    """Infer the pixel value of white from the entire file, so that all batches have the same scale."""
    ranges = np.array([(batch.min(), batch.max()) for batch in array_file.iter_batches(256)], dtype=float)
    min_pixel = ranges.min()
    max_pixel = ranges.max()
    if not 0 <= min_pixel <= max_pixel <= 65535:
        raise UserError(
            f"{array_file.path}: the pixels range from {min_pixel:g} to {max_pixel:g}. "
            "Save the images unnormalized, from 0 to 1 or from 0 to 255."
        )
    if dtype == np.uint16 or max_pixel > 255:
        return 65535
    return 1 if max_pixel <= _MAX_UNIT_RANGE_PIXEL else 255


def _move_channels_last(path: Path, images: np.ndarray) -> np.ndarray:
    if images.ndim == 3:
        return images
    if images.shape[3] not in (1, 3):
        if images.shape[1] not in (1, 3):
            raise UserError(f"{path} holds images of shape {images.shape[1:]}. Save them with 1 or 3 channels.")
        images = np.moveaxis(images, 1, 3)
    return images[..., 0] if images.shape[3] == 1 else images
