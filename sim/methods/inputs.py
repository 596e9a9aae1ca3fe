"""Preprocessing of the inputs and targets for the baselines.

Weight averaging requires all nodes to scale their inputs identically, which real parties would have to agree on first.
A simulation fits the scaling to all training rows, at no cost to the baselines.
"""

import math
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from flower_dmlp.preprocessing.feature_encoder import FeatureEncoder
from sim.datasets.dataset import Dataset, Indices, InputData
from sim.partitions import take_columns
from sim.spec import Outcome

_IMAGE_SAMPLE_SIZE = 2000  # Enough images to estimate their typical size and their pixel statistics.


@dataclass(frozen=True)
class EncodedInputs:
    """Network inputs `x`, as (N, C, H, W) images or as dense or sparse rows, with their encoded targets `y`."""

    x: InputData
    y: NDArray[Any]
    pixel_mean: float = 0.0
    pixel_std: float = 1.0
    padding: tuple[int, int] = (0, 0)  # The number of zero columns before and after `x`, for other parties' columns.

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of one input."""
        return (self.x.shape[1] + sum(self.padding), *self.x.shape[2:])

    def select_rows(self, rows: Indices) -> Self:
        return replace(self, x=self.x[rows], y=self.y[rows])

    def get_batch(self, rows: Indices) -> NDArray[np.float32]:
        """Return `rows` as a dense, scaled and padded array. Converting per batch saves memory."""
        x = self.x[rows]
        x = (x if isinstance(x, np.ndarray) else x.toarray()).astype(np.float32, copy=False)
        if x.ndim > 2:
            return (x - self.pixel_mean) / self.pixel_std
        return np.pad(x, [(0, 0), self.padding]) if any(self.padding) else x


@dataclass(frozen=True)
class TargetTransform:
    """Converts between labels and network targets. `classes` is None for regression."""

    classes: NDArray[Any] | None
    mean: float = 0.0
    std: float = 1.0

    @classmethod
    def from_dataset(cls, dataset: Dataset) -> Self:
        if dataset.task == "classification":
            return cls(np.unique(dataset.y_train))
        return cls(None, float(dataset.y_train.mean()), float(dataset.y_train.std()) or 1.0)

    @property
    def n_classes(self) -> int:
        """The number of classes, or 0 for regression."""
        return 0 if self.classes is None else len(self.classes)

    @property
    def n_outputs(self) -> int:
        return self.n_classes or 1

    def encode(self, y: NDArray[Any]) -> NDArray[Any]:
        """Convert labels to class indices or standardized values."""
        if self.classes is None:
            return ((y - self.mean) / self.std).astype(np.float32)
        return np.searchsorted(self.classes, y)

    def decode(self, outputs: NDArray[Any]) -> NDArray[Any]:
        """Convert network outputs to probabilities, or to values in the units of the labels."""
        from scipy.special import softmax

        if self.classes is None:
            return outputs[:, 0].astype(float) * self.std + self.mean
        return softmax(outputs.astype(float), axis=1)

    def to_target_matrix(self, y: NDArray[Any]) -> NDArray[Any]:
        """Convert encoded labels to the (rows, outputs) targets of a least-squares fit. Classes become one-hot."""
        return y[:, None] == np.arange(self.n_classes) if self.n_classes else y[:, None]

    def create_outcome(self, predictions: NDArray[Any]) -> Outcome:
        """Create an `Outcome` from decoded probabilities or values."""
        if self.classes is None:
            return Outcome(predictions, rounds=0)
        labels = self.classes[predictions.argmax(axis=1)]
        return Outcome(labels, rounds=0, probabilities=predictions, classes=self.classes.tolist())


def encode_rows(dataset: Dataset, target: TargetTransform) -> tuple[EncodedInputs, EncodedInputs]:
    """Return the training inputs, and the test inputs with placeholder labels."""
    y_train = target.encode(dataset.y_train)
    y_test = np.zeros(len(dataset.y_test))
    if dataset.is_table:
        encoder, x_train = FeatureEncoder.fit(dataset.x_train, "robust")
        return EncodedInputs(x_train, y_train), EncodedInputs(encoder.transform(dataset.x_test), y_test)
    median_shape = np.median([image.shape for image in dataset.x_train[:_IMAGE_SAMPLE_SIZE]], axis=0)
    shape = tuple(median_shape.astype(int).tolist())
    x_train, x_test = _to_channels_first(dataset.x_train, shape), _to_channels_first(dataset.x_test, shape)
    train_range, test_range = _get_pixel_range(x_train), _get_pixel_range(x_test)
    sample = x_train[:: math.ceil(len(x_train) / _IMAGE_SAMPLE_SIZE)] / train_range
    mean, std = float(sample.mean()), float(sample.std()) or 1.0
    return (
        EncodedInputs(x_train, y_train, mean * train_range, std * train_range),
        EncodedInputs(x_test, y_test, mean * test_range, std * test_range),
    )


def encode_column_partitions(
    dataset: Dataset, target: TargetTransform, partitions: list[Indices]
) -> tuple[list[EncodedInputs], EncodedInputs]:
    """Return each party's training inputs, zero-padded to the full width, and the test inputs with all columns."""
    from scipy import sparse

    train_blocks, test_blocks = [], []
    for columns in partitions:
        encoder, block = FeatureEncoder.fit(take_columns(dataset.x_train, columns), "robust")
        train_blocks.append(block)
        test_blocks.append(encoder.transform(take_columns(dataset.x_test, columns)))
    ends = np.cumsum([block.shape[1] for block in train_blocks]).tolist()
    y_train = target.encode(dataset.y_train)
    party_inputs = [
        EncodedInputs(block, y_train, padding=(end - block.shape[1], ends[-1] - end))
        for block, end in zip(train_blocks, ends, strict=True)
    ]
    if any(map(sparse.issparse, test_blocks)):
        x_test = sparse.hstack([sparse.csr_array(block) for block in test_blocks], format="csr")
    else:
        x_test = np.hstack(test_blocks)
    return party_inputs, EncodedInputs(x_test, np.zeros(len(dataset.y_test)))


def _get_pixel_range(images: NDArray[Any]) -> int:
    return 255 if images.dtype == np.uint8 else 1


def _to_channels_first(images: InputData, shape: tuple[int, ...]) -> NDArray[Any]:
    """Convert `images` to the size and colour mode of `shape`, as an (N, C, H, W) array."""
    if isinstance(images, list) or images.shape[1:] != shape:
        images = np.stack([_resize_image(image, shape) for image in images])
    return np.moveaxis(images.reshape(*images.shape[:3], -1), 3, 1)


def _resize_image(pixels: NDArray[Any], shape: tuple[int, ...]) -> NDArray[Any]:
    from PIL import Image

    image = Image.fromarray((pixels * (255 / _get_pixel_range(pixels))).round().astype(np.uint8))
    return np.asarray(image.convert("L" if len(shape) == 2 else "RGB").resize((shape[1], shape[0])))
