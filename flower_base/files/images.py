"""Lists, labels and reads the images in a directory tree."""

import logging
import os
import unicodedata
from collections import Counter, OrderedDict
from collections.abc import Iterator, Sequence
from pathlib import Path
from threading import Lock

import numpy as np

from flower_base.errors import UserError
from flower_base.files import dicom, limits
from flower_base.files.dicom import DicomScale
from flower_base.files.image_decoding import read_image
from flower_base.files.image_formats import SUPPORTED_FORMATS, detect_decoder, get_unsupported_format, read_prefix
from flower_base.files.input_files import get_format_extension, translate_read_errors

_IGNORED_DIRECTORY_PREFIXES = (".", "__MACOSX", "@eaDir")
_SPLIT_NAMES = {"train", "training", "test", "testing", "val", "valid", "validation"}
_MAX_LISTED_EXTENSIONS = 10
_CACHE_BYTES = 2**28  # Over 400 photographs, which covers any class that is small enough to be read repeatedly.

logger = logging.getLogger(__name__)


def is_image(path: Path) -> bool:
    """Test whether `path` is in an image format. Reading reports one that is unsupported."""
    prefix = read_prefix(path)
    return bool(detect_decoder(path, prefix) or get_unsupported_format(path, prefix))


def list_images(directory: Path) -> list[str]:
    """Return the sorted relative paths of the images under `directory`. Other files are skipped with a warning."""
    names = []
    skipped_paths = []
    unsupported_formats = {}
    for relative_path in sorted(_list_files(directory), key=Path.as_posix):
        path = directory / relative_path
        prefix = read_prefix(path)
        decoder = detect_decoder(path, prefix)
        if format_name := get_unsupported_format(path, prefix):
            unsupported_formats[relative_path] = format_name
        elif decoder == "pillow" or (decoder == "pydicom" and dicom.contains_image(path)):
            names.append(relative_path.as_posix())
        else:
            skipped_paths.append(relative_path)
    if unsupported_formats:
        example, format_name = next(iter(unsupported_formats.items()))
        raise UserError(
            f"{directory} holds {len(unsupported_formats):,} images in an unsupported format, such as {example} "
            f"({format_name}). Convert them to {SUPPORTED_FORMATS}, or remove them."
        )
    if not names:
        details = f", but only {_describe_files(skipped_paths)}" if skipped_paths else ""
        raise UserError(f"{directory} holds no {SUPPORTED_FORMATS} images{details}. Check the path and the format.")
    if skipped_paths:
        logger.warning("%s: skipped, as not images, %s.", directory, _describe_files(skipped_paths))
    return names


def _describe_files(paths: Sequence[Path]) -> str:
    """Give the count and an example of each of the most frequent extensions in `paths`."""
    examples = {get_format_extension(path): path for path in reversed(paths)}
    counts = Counter(map(get_format_extension, paths)).most_common(_MAX_LISTED_EXTENSIONS)
    groups = (f"{examples[extension]}" + f" and {count - 1:,} of its type" * (count > 1) for extension, count in counts)
    return f"{len(paths):,} files ({'; '.join(groups)})"


def get_directory_labels(directory: Path, names: Sequence[str]) -> np.ndarray | None:
    """Label each relative path in `names` with its top-level subdirectory. Return None if there are none."""
    top_level_names = [name for name in names if "/" not in name]
    if len(top_level_names) == len(names):
        return None
    if top_level_names:
        raise UserError(
            f"{directory} has a subdirectory for each class, but {top_level_names[0]} is in none of them. "
            "Move it into the directory of its class, or remove it."
        )
    labels = [unicodedata.normalize("NFC", name.split("/")[0]).strip() for name in names]
    if {label.lower() for label in labels} <= _SPLIT_NAMES:
        raise UserError(
            f"The subdirectories of {directory} are splits, not classes. "
            f"Specify one of them, such as {directory / labels[-1]}."
        )
    return np.array(labels)


def iter_image_batches(
    directory: Path,
    names: Sequence[str],
    batch_size: int,
    batch_bytes: float,
    longest_side: float,
    dicom_scale: DicomScale = "relative",
) -> Iterator[list[np.ndarray]]:
    """Yield the images at `names` in order, in batches of at most `batch_size` images and `batch_bytes` bytes."""
    batch: list[np.ndarray] = []
    byte_count = 0
    for name in names:
        image = read_image(directory / name, longest_side, dicom_scale)
        if len(batch) == batch_size or byte_count + image.nbytes > batch_bytes:
            yield batch
            batch = []
            byte_count = 0
        batch.append(image)
        byte_count += image.nbytes
        limits.check_limit(directory, "bytes of pixels", byte_count, limits.MAX_BYTES)
    yield batch


class CachedImageReader:
    """Reads the images at `names` on demand, and caches the most recently read ones. It is thread-safe."""

    def __init__(
        self, directory: Path, names: Sequence[str], longest_side: float, dicom_scale: DicomScale = "relative"
    ) -> None:
        self.directory = directory
        self.names = names
        self.longest_side = longest_side
        self.dicom_scale = dicom_scale
        self._cache: OrderedDict[int, np.ndarray] = OrderedDict()
        self._cached_bytes = 0
        self._lock = Lock()

    def read(self, index: int) -> np.ndarray:
        """Return the image at `names[index]`."""
        if (image := self._cache.get(index)) is not None:
            return image
        image = read_image(self.directory / self.names[index], self.longest_side, self.dicom_scale)
        with self._lock:
            if index not in self._cache:  # Another thread may have read the same image.
                self._cache[index] = image
                self._cached_bytes += image.nbytes
            while self._cached_bytes > _CACHE_BYTES:
                _, evicted = self._cache.popitem(last=False)
                self._cached_bytes -= evicted.nbytes
        return image


def _list_files(directory: Path) -> list[Path]:
    """Return the relative paths of the non-hidden files under `directory`. Symbolic links are followed."""
    paths: list[Path] = []
    visited = set()
    with translate_read_errors(directory, "a directory of images"):
        for parent, subdirectories, file_names in os.walk(directory, onerror=_raise_error, followlinks=True):
            visited.add(Path(parent).resolve())
            subdirectories[:] = [
                name
                for name in sorted(subdirectories)
                if not name.startswith(_IGNORED_DIRECTORY_PREFIXES) and Path(parent, name).resolve() not in visited
            ]
            relative_parent = Path(parent).relative_to(directory)
            paths += [relative_parent / name for name in file_names if not name.startswith(".")]
            limits.check_limit(directory, "files", len(paths), limits.MAX_ROWS)
    return paths


def _raise_error(error: OSError) -> None:
    raise error
