"""Benchmark data. No default was tuned on the generated data sets."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

_SEED = 7
_MAX_LATENT_DIMENSIONS = 20
_WORDS_PER_ROW = 60
_DISTRACTOR_COUNT = 200


class DataSplit(NamedTuple):
    """Training and test rows. `x_train` and `x_test` are arrays or sparse matrices."""

    x_train: Any
    y_train: np.ndarray
    x_test: Any
    y_test: np.ndarray


DataLoader = Callable[[], DataSplit]
"""Sent to a measured process in place of the data, so that the process creates its own input."""


def _split_rows(x: Any, y: np.ndarray, test_count: int) -> DataSplit:
    return DataSplit(x[test_count:], y[test_count:], x[:test_count], y[:test_count])


def generate_table(row_count: int, column_count: int, test_count: int = 2000, class_count: int = 2) -> DataSplit:
    """Generate Gaussian classes in a latent space, projected randomly to the columns, with added noise."""
    rng = np.random.default_rng(_SEED)
    latent_size = min(column_count, _MAX_LATENT_DIMENSIONS)
    y = rng.permutation(np.arange(row_count + test_count) % class_count)
    means = rng.normal(size=(class_count, latent_size)) * (0.4 if class_count == 2 else 1)
    scales = rng.uniform(0.8, 1.25, (class_count, latent_size))
    latent = means[y] + scales[y] * rng.normal(size=(len(y), latent_size))
    x = latent.astype(np.float32) @ rng.standard_normal((latent_size, column_count), np.float32)
    x += 2 * rng.standard_normal(x.shape, np.float32)
    return _split_rows(x, y, test_count)


def generate_word_counts(row_count: int, column_count: int, test_count: int = 2000) -> DataSplit:
    """Generate sparse word counts for two classes with slightly different word frequencies."""
    from scipy.sparse import csr_array

    rng = np.random.default_rng(_SEED)
    y = rng.permutation(np.arange(row_count + test_count) % 2)
    frequencies = np.exp(0.25 * rng.normal(size=(2, column_count))) / (np.arange(column_count) + 20)
    words = np.empty((len(y), _WORDS_PER_ROW), np.int32)
    for label, weights in enumerate(frequencies):
        words[y == label] = rng.choice(column_count, ((y == label).sum(), _WORDS_PER_ROW), p=weights / weights.sum())
    coordinates = np.arange(len(y), dtype=np.int32).repeat(_WORDS_PER_ROW), words.ravel()
    x = csr_array((np.ones(words.size, np.float32), coordinates), (len(y), column_count))
    return _split_rows(x, y, test_count)


def generate_images(row_count: int, size: int, test_count: int = 500, class_count: int = 5) -> DataSplit:
    """Generate square images: the class's smooth pattern, shifted, plus a distractor pattern and noise."""
    from scipy.ndimage import gaussian_filter

    rng = np.random.default_rng(_SEED)
    y = rng.permutation(np.arange(row_count + test_count) % class_count)
    patterns = gaussian_filter(
        rng.normal(size=(class_count + _DISTRACTOR_COUNT, size, size)), (0, size / 14, size / 14)
    )
    patterns /= patterns.std()
    x = np.empty((len(y), size, size), np.uint8)
    for row, label in enumerate(y):
        shift = rng.integers(-size // 8, size // 8 + 1, 2).tolist()
        distractor = patterns[class_count + rng.integers(_DISTRACTOR_COUNT)]
        image = np.roll(patterns[label], shift, (0, 1)) + distractor + rng.normal(size=(size, size))
        x[row] = np.clip(128 + 35 * image, 0, 255)
    return _split_rows(x, y, test_count)


def load_builtin(name: str, *, flatten: bool = False, max_rows: int | None = None) -> DataSplit:
    """Load a built-in data set. With `flatten`, each image becomes a row of floats."""
    from sim.datasets import load

    dataset = load(name, max_rows=max_rows)
    x_train, x_test = dataset.x_train, dataset.x_test
    if flatten:
        x_train, x_test = (images.reshape(len(images), -1).astype("float32") for images in (x_train, x_test))
    return DataSplit(x_train, dataset.y_train, x_test, dataset.y_test)
